//! Gives each guide's shell blocks to bash, from top to bottom, on tiny stand-in models.

use std::env;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use super::page::Page;
use super::stand_ins::with_models_and_chats;
use crate::support::{Sandbox, fixture, read_text, repository, run};

struct Guide {
    name: &'static str,
    /// Writes the files that the guide expects its reader to have.
    prepare: fn(&Sandbox, &Page),
    /// Settings that are added to each training command, so that it ends at once.
    shorten: &'static str,
    /// Text that the commands must print, on either stream.
    prints: &'static [&'static str],
    writes: &'static [&'static str],
}

const GUIDES: [Guide; 17] = [
    Guide {
        name: "chat-model",
        prepare: |sandbox, page| write_sample(sandbox, page, "jsonl", "chats.jsonl"),
        shorten: "sample_max_new_tokens=4",
        prints: &["⟦Lima.<|im_end|>⟧", "Stop token"],
        writes: &["chat-model/model.safetensors"],
    },
    Guide {
        name: "classifier",
        prepare: |sandbox, page| write_sample(sandbox, page, "csv", "tickets.csv"),
        shorten: "",
        prints: &["Macro F1", "Expected \\ predicted"],
        writes: &["classified.csv", "tickets-model/config.json"],
    },
    Guide {
        name: "classify-csv",
        prepare: |sandbox, page| write_sample(sandbox, page, "csv", "tickets.csv"),
        shorten: "",
        prints: &["⟦bug<end>", "Exact match"],
        writes: &[
            "predictions.jsonl",
            "runs/tickets/report.html",
            "classified.csv",
        ],
    },
    Guide {
        name: "distillation",
        prepare: |sandbox, page| write_sample(sandbox, page, "jsonl", "prompts.jsonl"),
        shorten: "max_steps=2 max_completion_length=4 sample_max_new_tokens=4",
        prints: &["Teacher: ", "Teacher for sums: "],
        writes: &["distilled/config.json", "runs/mixed/adapter_config.json"],
    },
    Guide {
        name: "dpo",
        prepare: |sandbox, page| write_sample(sandbox, page, "jsonl", "pairs.jsonl"),
        shorten: "max_steps=2 sample_max_new_tokens=4",
        prints: &["⟦I will", "Reward accuracy", "KL divergence"],
        writes: &["dpo-model/config.json", "scored.jsonl"],
    },
    Guide {
        name: "export-gguf",
        prepare: |_, _| (),
        shorten: "max_steps=8 eval_exact_match=false",
        prints: &["Read back", "llama-"],
        writes: &["dates.gguf", "dates-q8_0.gguf", "dates-model/config.json"],
    },
    Guide {
        name: "from-trl",
        prepare: |sandbox, page| write_sample(sandbox, page, "yaml", "sft.yaml"),
        shorten: "",
        prints: &["Training loss"],
        writes: &["runs/sft/adapter_config.json", "runs/compare/metrics.jsonl"],
    },
    Guide {
        name: "gke",
        prepare: |sandbox, _| {
            sandbox.copy(fixture("images/wide.jpg"), "table.jpg");
            sandbox.copy(fixture("models/paligemma2"), "paligemma2");
        },
        shorten: "",
        prints: &["32 × ", "gs://my-project-ft-runs/paligemma2"],
        writes: &[],
    },
    Guide {
        name: "grpo",
        prepare: |sandbox, page| write_sample(sandbox, page, "jsonl", "problems.jsonl"),
        shorten: "max_steps=2 max_completion_length=4 num_generations_eval=2 sample_max_new_tokens=4",
        prints: &[
            "answer: ",
            "numeric_answer",
            "Using the run's system_prompt",
        ],
        writes: &["grpo-model/config.json", "runs/rloo/adapter_config.json"],
    },
    Guide {
        name: "less-memory",
        prepare: |_, _| (),
        shorten: "max_steps=2",
        prints: &["Checked int8", "the weights that training saw"],
        writes: &["as-trained/config.json", "on-original/config.json"],
    },
    Guide {
        name: "multi-gpu",
        prepare: |_, _| (),
        shorten: "--devices 2",
        prints: &["FSDP 8", "Training loss"],
        writes: &["runs/full/model.safetensors"],
    },
    Guide {
        name: "pretrain",
        prepare: |sandbox, _| {
            let numbers = String::from_iter((0..300).map(|n| format!("{n} follows {}. ", n - 1)));
            sandbox.write("corpus/train/0001.txt", &numbers);
            sandbox.write("corpus/test/0001.txt", &numbers);
        },
        shorten: "preset=tiny config_overrides.vocab_size=640 max_length=32 max_steps=2 sample_max_new_tokens=4",
        prints: &["Read and checked", "Training loss"],
        writes: &["shards/train-00000.npy", "runs/pretrain/tokenizer.json"],
    },
    Guide {
        name: "resume",
        prepare: |_, _| (),
        shorten: "dataset_train_split=train[:16]",
        prints: &["at step 2,", "at step 4,"],
        writes: &["runs/dates-slower/adapter_config.json", "both.html"],
    },
    Guide {
        name: "rust",
        prepare: |_, _| (),
        shorten: "",
        prints: &[],
        writes: &[],
    },
    Guide {
        name: "serve",
        prepare: |_, _| (),
        shorten: "max_steps=8 eval_exact_match=false",
        prints: &["http://127.0.0.1:"],
        writes: &["dates.gguf", "dates-model/config.json", "Modelfile"],
    },
    Guide {
        name: "tpu",
        prepare: |sandbox, _| drop(sandbox.copy(fixture("models/llama"), "shakespeare")),
        shorten: "--debug backend=cpu bf16=false max_steps=2 sample_max_new_tokens=4",
        prints: &["TPU v5e", "Training loss", "gs://BUCKET/shakespeare"],
        writes: &[],
    },
    Guide {
        name: "vqa",
        prepare: |sandbox, page| {
            for split in ["photos/train", "photos/test"] {
                write_sample(sandbox, page, "jsonl", &format!("{split}/metadata.jsonl"));
                sandbox.copy(fixture("images/wide.jpg"), format!("{split}/0001.jpg"));
                sandbox.copy(fixture("images/turned.jpg"), format!("{split}/0002.jpg"));
            }
            sandbox.copy(fixture("images/wide.jpg"), "table.jpg");
        },
        shorten: "max_steps=2 sample_max_new_tokens=4",
        prints: &["⟦a teapot", "VQA accuracy"],
        writes: &["answers.jsonl", "photo-answers.csv"],
    },
];

/// Saves the guide's first code block in `language` as the reader's file, so the sample is tested too.
fn write_sample(sandbox: &Sandbox, page: &Page, language: &str, file: &str) {
    sandbox.write(file, page.code(language).next().unwrap());
}

fn find_program(name: &str) -> PathBuf {
    let folders = env::var_os("PATH").unwrap();
    let mut paths = env::split_paths(&folders).map(|folder| folder.join(name));
    (paths.find(|path| path.is_file())).unwrap_or_else(|| panic!("{name} is not on PATH"))
}

impl Guide {
    /// Runs the guide and checks its results. Without Helm, a dry run prints settings, not manifests.
    fn follow(&self, with_helm: bool) -> String {
        println!("{}", self.name);
        let page = Page::read(repository(&format!("docs/guides/{}.md", self.name)));
        let sandbox = with_models_and_chats();
        (self.prepare)(&sandbox, &page);

        let programs = sandbox.path("programs");
        fs::create_dir(&programs).unwrap();
        for name in ["cat", "mkdir"]
            .into_iter()
            .chain(with_helm.then_some("helm"))
        {
            symlink(find_program(name), programs.join(name)).unwrap();
        }
        let script = String::from_iter(
            [include_str!("shell.bash")]
                .into_iter()
                .chain(page.code("sh")),
        );
        let mut bash = sandbox.enter(Command::new(find_program("bash")));
        bash.arg("-c").arg(script).envs([
            ("FT", env!("CARGO_BIN_EXE_ft")),
            ("PATH", programs.to_str().unwrap()),
            ("SHORTEN", self.shorten),
            (
                "DRY_RUN",
                if with_helm {
                    "--dry-run"
                } else {
                    "--dry-run --local"
                },
            ),
            ("CUDA_VISIBLE_DEVICES", ""),
        ]);
        let printed = run(bash.env_remove("PJRT_LIBRARY_PATH")).succeeds();
        let printed = printed.stdout + &printed.stderr;
        for text in self.prints {
            assert!(printed.contains(text), "no {text:?} in:\n{printed}");
        }
        for file in self.writes {
            assert!(sandbox.path(file).is_file(), "{file} is missing");
        }
        printed
    }
}

#[test]
fn every_guide_works_from_start_to_finish() {
    let pages = Page::in_folder("docs/guides");
    let names = pages.iter().map(|page| page.path.file_stem().unwrap());
    assert_eq!(
        Vec::from_iter(names),
        GUIDES.each_ref().map(|guide| guide.name)
    );
    for guide in GUIDES {
        guide.follow(false);
    }
}

#[test]
#[ignore = "needs helm"]
fn the_gke_guide_gives_pods_that_can_use_workload_identity() {
    let guide = GUIDES.iter().find(|guide| guide.name == "gke").unwrap();
    let manifests = guide.follow(true);
    for text in [
        "kind: JobSet",
        "serviceAccountName: \"ft\"",
        "rdma-7",
        "ft/ft:b200",
    ] {
        assert!(manifests.contains(text), "no {text:?} in:\n{manifests}");
    }
    assert!(!manifests.contains("hostNetwork: true"), "{manifests}");
}

/// Cargo compiles the examples, so code that is quoted from them compiles too.
#[test]
fn the_rust_guide_quotes_the_examples() {
    let files = fs::read_dir(repository("examples")).unwrap();
    let examples = String::from_iter(files.map(|file| read_text(file.unwrap().path())));
    let without_spaces = |code: &str| String::from_iter(code.split_whitespace());
    let page = Page::read(repository("docs/guides/rust.md"));
    assert!(page.code("rust").count() > 1);
    for code in page.code("rust") {
        let is_quoted = without_spaces(&examples).contains(&without_spaces(code));
        assert!(is_quoted, "no example has this code:\n{code}");
    }
}
