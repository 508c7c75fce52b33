//! Loads exported models in transformers, candle-transformers and llama.cpp.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use candle_core::{DType, Device, Tensor, quantized::gguf_file::Content};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use ft::{Decoding, Generator, Message, Tokenizer};
use serde_json::{Value, json};

use crate::export::{OWN_HEADS, gap, generator, load, names, tiny_model, train_and_export};
use crate::export_llama_cpp::{Server, check_each, llama_cpp, recent_server};
use crate::quantization::edit_weights;
use crate::support::{Sandbox, json_lines, python, read_json, repository, run};

const NEW_TOKENS: usize = 24;

pub fn greedy_in_llama_cpp(sandbox: &Sandbox, model: &str, prompt: &[&str]) -> String {
    let mut command = llama_cpp(sandbox, "llama-completion", model);
    command.args(["--temp", "0", "--no-display-prompt", "--simple-io"]);
    command.args(["--n-predict", &NEW_TOKENS.to_string()]);
    command.args(prompt);
    // llama.cpp prints from a thread that it does not wait for at exit, so on a busy machine it may
    // lose the end of its output. The timings come after the text, and show that none was lost.
    let mut runs = (0..50).map(|_| run(&mut command).succeeds());
    let whole = runs.find(|printed| printed.stderr.contains("eval time"));
    whole.expect("llama.cpp never printed its timings").stdout
}

#[test]
#[ignore = "needs Python"]
fn merged_exports_give_trls_logits_in_transformers() {
    let sandbox = Sandbox::offline().with_models();
    // Every family has a LoRA case and a full one. The `smol_` cases need the Hub.
    let is_exhaustive = std::env::var("FT_TEST_FAMILIES").is_ok_and(|choice| choice == "all");
    let mut cases = names(&sandbox.path("cases"));
    cases.retain(|case| {
        let is_chosen = case.ends_with("_lora") || is_exhaustive && case.ends_with("_full");
        is_chosen && !case.starts_with("smol_") || OWN_HEADS.contains(&&**case)
    });
    // An adapter with trained audio factors is not merged, and a real run leaves them at zero.
    let adapter = sandbox.path("cases/gemma4_unified_lora/adapter/adapter_model.safetensors");
    let mut factors = load(&adapter);
    for (name, factor) in &mut factors {
        if name.contains("audio") && name.contains("lora_B") {
            *factor = factor.zeros_like().unwrap();
        }
    }
    candle_core::safetensors::save(&factors, adapter).unwrap();
    for case in &cases {
        train_and_export(&sandbox, case);
    }
    let values = |it: &Tensor| {
        let flat = it.flatten_all().unwrap().to_dtype(DType::F32).unwrap();
        flat.to_vec1::<f32>().unwrap()
    };
    for (family, part) in [
        ("gemma4", "audio"),
        ("gemma4_unified", "audio"),
        ("qwen3_5", "mtp."),
    ] {
        let unused = |folder: &str| {
            let tensors = load(&sandbox.path(folder).join("model.safetensors"));
            let unused = tensors.into_iter().filter(|(name, _)| name.contains(part));
            BTreeMap::from_iter(unused.map(|(name, it)| (name, (it.dtype(), values(&it)))))
        };
        let (base, merged) = (unused(family), unused(&format!("exports/{family}_lora")));
        assert!(!base.is_empty() && base == merged, "{family}");
    }
    // The script fails on a missing or an unexpected tensor, and uses the export's own processor.
    let mut script = sandbox.enter(python());
    script
        .arg(repository("scripts/fixtures/models.py"))
        .arg("logits");
    let printed = run(script.args(cases.iter().map(|case| format!("exports/{case}")))).succeeds();
    let found = json_lines(&printed.stdout);
    assert_eq!(found.len(), cases.len());
    let gaps = cases.iter().zip(found).map(|(case, found)| {
        let expected = read_json(sandbox.path("cases").join(case).join("logits.json"));
        let [found, expected] =
            [found, expected].map(|list| serde_json::from_value::<Vec<f32>>(list).unwrap());
        (case, gap(&found, &expected))
    });
    let gaps = Vec::from_iter(gaps);
    println!("{gaps:?}");
    assert!(gaps.iter().all(|(_, gap)| *gap < 1e-3));
}

/// Asserts that each token that `server` generates greedily is ft's choice, or within `noise` of it,
/// and that they end only at a stop token or at the limit.
fn assert_greedy(model: &mut Generator, mut server: Server, prompt: &str, noise: f32) {
    let prompt_ids = model.tokenizer().text_prompt(prompt).unwrap();
    // The server fails to return invalid UTF-8, so both choose among the tokens that are ASCII.
    let is_ascii = |id: &u32| model.tokenizer().decode(&[*id]).unwrap().is_ascii();
    let ids = 0..model.tokenizer().vocabulary() as u32;
    let (allowed, banned): (Vec<_>, Vec<_>) = ids.partition(is_ascii);
    let bias = Vec::from_iter(banned.iter().map(|id| json!([id, false])));
    let request = json!({"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0,
        "return_tokens": true, "logit_bias": bias});
    let mut reply = server.post("/completion", &request);
    let generated: Vec<u32> = serde_json::from_value(reply["tokens"].take()).unwrap();

    let logits = model
        .logits([&prompt_ids[..], &generated].concat())
        .unwrap();
    let rows = logits.to_vec2::<f32>().unwrap();
    for (step, (row, &token)) in rows[prompt_ids.len() - 1..]
        .iter()
        .zip(&generated)
        .enumerate()
    {
        let best = (allowed.iter().map(|&id| row[id as usize])).fold(f32::MIN, f32::max);
        let lead = best - row[token as usize];
        assert!(lead <= noise, "token {step} is {lead} behind ft's choice");
    }
    let stops = model.tokenizer().stop_tokens();
    let is_stop = Vec::from_iter(generated.iter().map(|token| stops.contains(token)));
    let end = is_stop
        .iter()
        .position(|&it| it)
        .map_or(NEW_TOKENS, |at| at + 1);
    assert_eq!(generated.len(), end, "{generated:?}");
}

/// A tiny model of each architecture and variant: its name, the fixtures of its config and of its
/// tokenizer, and the changes to that config.
#[rustfmt::skip]
fn tiny_models() -> [(&'static str, &'static str, &'static str, Value); 18] {
    let phi = |original: usize| json!({"sliding_window": null, "partial_rotary_factor": 0.375,
        "original_max_position_embeddings": original});
    let [sliding, full] = ["sliding_attention", "full_attention"];
    [
        ("gemma", "gemma", "gemma", json!({"head_dim": 32})),
        ("gemma2", "gemma2", "gemma", json!({})),
        ("gemma3", "gemma3_text", "gemma", json!({})),
        ("gemma3-sixth", "gemma3_text", "gemma",
            json!({"sliding_window_pattern": 6, "num_hidden_layers": 7, "tie_word_embeddings": false})),
        ("gemma4", "gemma4_text", "gemma",
            json!({"layer_types": [sliding, sliding, full, sliding, full], "global_head_dim": 32})),
        ("gemma4-unified", "gemma4_unified_text", "gemma", json!({"global_head_dim": 32})),
        ("llama2", "llama", "llama2", json!({"attention_bias": false, "mlp_bias": false, "rope_scaling": null})),
        ("llama3", "llama", "llama3", json!({})),
        ("mistral", "mistral", "llama3", json!({"sliding_window": 128})),
        ("ministral", "ministral", "llama3", json!({"sliding_window": 256, "head_dim": 32})),
        ("ministral3", "ministral3", "llama3", json!({})),
        ("olmo3", "olmo3", "llama3", json!({"tie_word_embeddings": true})),
        // llama.cpp picks LongRoPE's factors by its context of 256, and ft by the prompt's length.
        ("phi3-short", "phi3", "llama3", phi(256)),
        ("phi3-long", "phi3", "llama3", phi(16)),
        ("qwen2", "qwen2", "qwen2", json!({"use_sliding_window": false})),
        ("qwen3", "qwen3", "digits", json!({"head_dim": 32})),
        ("qwen3.5", "qwen3_5_text", "qwen2",
            json!({"head_dim": 20, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "rms_norm_eps": 1e-6})),
        ("smollm3", "smollm3", "llama3",
            json!({"num_hidden_layers": 5, "no_rope_layers": null, "use_sliding_window": false})),
    ]
}

fn tokens_in_llama_cpp(sandbox: &Sandbox, model: &str, text: &str) -> Vec<u32> {
    let mut command = llama_cpp(sandbox, "llama-tokenize", model);
    let printed = run(command.args(["--ids", "--prompt", text])).succeeds();
    serde_json::from_str(&printed.stdout).unwrap()
}

#[test]
#[ignore = "needs llama.cpp"]
fn published_ways_of_splitting_text_give_our_tokens_in_llama_cpp() {
    const TEXT: &str =
        "The heron's 12345 acornsAnd THE user/\n/the cafe\u{20d7}s,  the\tend\n\nof it";
    const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let sandbox = Sandbox::offline();
    for (name, pattern, behavior) in [
        ("tekken", TEKKEN, "Isolated"),
        ("gpt-4o", O200K, "Removed"),
        ("qwen35", QWEN35, "Isolated"),
    ] {
        tiny_model(&sandbox, name, "llama", "llama3", &json!({}));
        let path = sandbox.path(name).join("tokenizer.json");
        let mut tokenizer = read_json(&path);
        tokenizer["model"]["ignore_merges"] = (name == "tekken").into();
        tokenizer["pre_tokenizer"]["pretokenizers"][0] = json!({"type": "Split",
            "pattern": {"Regex": pattern}, "behavior": behavior, "invert": behavior == "Removed"});
        sandbox.write(path, tokenizer.to_string());
        let file = format!("{name}.gguf");
        sandbox.ft(["export", name, &file]).succeeds();

        let content = Content::read(&mut File::open(sandbox.path(&file)).unwrap()).unwrap();
        assert_eq!(
            content.metadata["tokenizer.ggml.pre"].to_string().unwrap(),
            name
        );
        let ours = generator(&sandbox.path(name)).tokenizer().text_prompt(TEXT);
        assert_eq!(
            tokens_in_llama_cpp(&sandbox, &file, TEXT),
            ours.unwrap(),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs llama.cpp"]
fn phi3s_special_tokens_strip_the_spaces_after_them_in_llama_cpp() {
    const TEXT: &str = "<|user|>\nthe heron<|end|>\n<|assistant|>\n";
    let sandbox = Sandbox::offline();
    let changes =
        json!({"sliding_window": null, "partial_rotary_factor": 0.375, "vocab_size": 1024});
    tiny_model(&sandbox, "tuned", "phi3", "llama2", &changes);
    sandbox.write(
        "tuned/chat_template.jinja",
        "{% for it in messages %}<|{{ it.role }}|>\n{{ it.content }}<|end|>\n{% endfor %}",
    );
    sandbox.write(
        "tuned/tokenizer_config.json",
        r#"{"bos_token": "<s>", "eos_token": "<|endoftext|>", "unk_token": "<unk>"}"#,
    );
    let mut tokenizer = read_json(sandbox.path("tuned/tokenizer.json"));
    let vocabulary = tokenizer["model"]["vocab"].as_object().unwrap().clone();
    let mut new_ids = vocabulary.len()..;
    let tokens = [
        "<unk>",
        "<s>",
        "<|endoftext|>",
        "</s>",
        "<|user|>",
        "<|assistant|>",
        "<|end|>",
    ];
    let added = tokens.into_iter().enumerate().map(|(index, text)| {
        let id = (vocabulary.get(text).cloned()).unwrap_or_else(|| new_ids.next().into());
        json!({"id": id, "content": text, "special": true, "rstrip": index >= 3, "lstrip": false,
            "single_word": false, "normalized": false})
    });
    tokenizer["added_tokens"] = added.collect();
    sandbox.write("tuned/tokenizer.json", tokenizer.to_string());
    sandbox.ft(["export", "tuned", "tuned.gguf"]).succeeds();
    // The template has no BOS, so llama.cpp must add none.
    let ours = generator(&sandbox.path("tuned")).tokenizer().encode(TEXT);
    assert_eq!(
        tokens_in_llama_cpp(&sandbox, "tuned.gguf", TEXT),
        ours.unwrap()
    );

    // No rule of llama.cpp fits this tokenizer, and the template has a newline for it to strip.
    tokenizer["added_tokens"][3]["rstrip"] = false.into();
    sandbox.write("tuned/tokenizer.json", tokenizer.to_string());
    (sandbox.ft(["export", "tuned", "other.gguf"])).fails_with(&["rstrip"]);
    sandbox.write(
        "tuned/chat_template.jinja",
        "{% for it in messages %}<|{{ it.role }}|>{{ it.content }}<|end|>{% endfor %}",
    );
    sandbox.ft(["export", "tuned", "other.gguf"]).succeeds();
}

#[test]
#[ignore = "needs llama.cpp"]
fn tiny_ggufs_give_our_tokens_logits_and_text_in_llama_cpp() {
    // The prompt is longer than every sliding window that llama.cpp applies.
    const PROMPT: &str =
        "The heron's 1234 acorns,  the user\tand <eats> two words:\n\nthe café 🦀 of the";
    let sandbox = Sandbox::offline();
    let models =
        tiny_models().map(|(name, family, tokens, changes)| (name, (family, tokens, changes)));
    check_each(models, |name, (family, tokens, changes)| {
        tiny_model(&sandbox, name, family, tokens, &changes);
        if name == "llama2" {
            fs::remove_file(sandbox.path("llama2/chat_template.jinja")).unwrap();
        }
        let file = format!("{name}.gguf");
        (sandbox.ft(["export", name, &file, "--dtype", "f32"])).succeeds();
        let mut ours = generator(&sandbox.path(name));
        // Llama 2 puts no space after an added token, and llama.cpp does.
        let prompt = match name {
            "llama2" => PROMPT.replace("<eats> two words", ""),
            _ => PROMPT.into(),
        };
        let ids = ours.tokenizer().text_prompt(&prompt).unwrap();

        assert_eq!(tokens_in_llama_cpp(&sandbox, &file, &prompt), ids, "{name}");

        let mut command = llama_cpp(&sandbox, "llama-debug", &file);
        command.args(["--save-logits", "--logits-output-dir", "."]);
        run(command.args(["--prompt", &prompt])).succeeds();
        let bytes = fs::read(sandbox.path(format!("llamacpp-{name}.bin"))).unwrap();
        let theirs = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        let logits = ours.logits(ids.clone()).unwrap().to_vec2::<f32>().unwrap();
        let difference = gap(logits.last().unwrap(), &theirs);
        println!("{name}: {difference}");
        // llama.cpp computes GELU from an f16 lookup table, so Gemma needs a looser tolerance.
        let bound = if name.starts_with("gemma") {
            1e-2
        } else {
            1e-4
        };
        assert!(difference < bound, "{name}: logits differ by {difference}");

        // The server keeps to a file's context, which here ends where the long factors begin.
        let options = match name {
            "phi3-long" => &["--override-kv", "phi3.context_length=int:256"][..],
            _ => &[],
        };
        for program in ["llama-server".into()].into_iter().chain(recent_server()) {
            let server = Server::start(&sandbox, &program, name, options);
            assert_greedy(&mut ours, server, &prompt, bound);
        }
    });
}

fn greedy_in_candle(
    folder: &Path,
    tokenizer: &Tokenizer,
    prompt: &[u32],
) -> anyhow::Result<String> {
    let config: LlamaConfig = serde_json::from_value(read_json(folder.join("config.json")))?;
    let (config, cpu) = (config.into_config(false), &Device::Cpu);
    let weights = candle_core::safetensors::load(folder.join("model.safetensors"), cpu)?;
    let model = Llama::load(VarBuilder::from_tensors(weights, DType::F32, cpu), &config)?;
    let mut cache = Cache::new(true, DType::F32, &config, cpu)?;
    let (mut ids, mut read) = (prompt.to_vec(), 0);
    for _ in 0..NEW_TOKENS {
        let logits = model.forward(
            &Tensor::new(&ids[read..], cpu)?.unsqueeze(0)?,
            read,
            &mut cache,
        )?;
        let next = logits.flatten_all()?.argmax(0)?.to_scalar()?;
        if tokenizer.stop_tokens().contains(&next) {
            break;
        }
        read = ids.len();
        ids.push(next);
    }
    tokenizer.decode(&ids[prompt.len()..])
}

#[test]
#[ignore = "needs Python, llama.cpp and the Hub"]
fn a_tuned_smol_gives_the_same_text_everywhere() {
    const TRANSFORMERS: &str = "import sys, transformers
chat = [{'role': 'system', 'content': sys.argv[1]}, {'role': 'user', 'content': sys.argv[2]}]
write = transformers.pipeline('text-generation', 'merged')
print(write(chat, do_sample=False, max_new_tokens=int(sys.argv[3]))[0]['generated_text'][-1]['content'])";
    let (system, user) = ("ISO date", "7 June 2029");
    let sandbox = Sandbox::online();
    let brief = ["output_dir=run", "max_steps=16", "eval_exact_match=false"];
    (sandbox.ft([&["recipe", "quickstart"], &brief[..]].concat())).succeeds();
    let chat = [Message::new("system", system), Message::new("user", user)];
    let answer = |model: &Path| {
        let mut model = generator(model);
        let ids = model.tokenizer().chat_prompt(&chat).unwrap();
        let text = model.generate(ids.clone(), &Decoding::greedy(NEW_TOKENS), |_| Ok(()));
        (model, ids, text.unwrap())
    };
    let (tuned, ids, expected) = answer(&sandbox.path("run"));
    let (.., before) = answer(Path::new("HuggingFaceTB/SmolLM2-135M-Instruct"));
    assert!(
        expected.starts_with("2029-") && expected != before,
        "{expected}"
    );

    println!(
        "{}",
        sandbox.ft(["export", "run", "merged"]).succeeds().stdout
    );
    let merged = sandbox.path("merged");
    assert_eq!(
        greedy_in_candle(&merged, tuned.tokenizer(), &ids).unwrap(),
        expected
    );
    let mut script = sandbox.enter(python());
    script.args(["-c", TRANSFORMERS, system, user, &NEW_TOKENS.to_string()]);
    assert_eq!(run(&mut script).succeeds().stdout.trim(), expected);

    for dtype in ["f16", "bf16", "q8_0"] {
        let file = format!("{dtype}.gguf");
        println!(
            "{}",
            (sandbox.ft(["export", "run", &file, "--dtype", dtype]))
                .succeeds()
                .stdout
        );
        // llama.cpp renders the file's own template, and must stop by itself.
        let turn = [
            "--jinja",
            "--single-turn",
            "--system-prompt",
            system,
            "--prompt",
            user,
        ];
        let text = greedy_in_llama_cpp(&sandbox, &file, &turn);
        assert_eq!(text.trim(), format!("{expected} [end of text]"), "{dtype}");
    }
}

#[test]
#[ignore = "needs llama.cpp"]
fn q4_k_m_gives_each_tensor_the_type_that_llama_quantize_does() {
    let sandbox = Sandbox::offline();
    let types = |file: &str| {
        let content = Content::read(&mut File::open(sandbox.path(file)).unwrap()).unwrap();
        let infos = content.tensor_infos.into_iter();
        HashMap::<_, _>::from_iter(infos.map(|(name, info)| (name, info.ggml_dtype)))
    };
    // The rows of the down and output projections are no multiple of a K-quant's 256.
    for (name, is_tied) in [("tied", true), ("untied", false)] {
        let sizes =
            json!({"hidden_size": 256, "num_hidden_layers": 9, "tie_word_embeddings": is_tied});
        tiny_model(&sandbox, name, "llama", "llama3", &sizes);
        // At this width the drawn layers would magnify any rounding, and the export's check would fail.
        edit_weights(&sandbox, name, |tensors| {
            for (_, weight) in tensors
                .iter_mut()
                .filter(|(name, _)| name.contains("_proj."))
            {
                *weight = (&*weight * 0.1).unwrap();
            }
        });
        let [exact, ours, theirs] =
            ["f16", "ours", "theirs"].map(|kind| format!("{name}-{kind}.gguf"));
        sandbox.ft(["export", name, &exact]).succeeds();
        sandbox
            .ft(["export", name, &ours, "--dtype", "q4_k_m"])
            .succeeds();
        run(sandbox
            .enter(Command::new("llama-quantize"))
            .args([&exact, &theirs, "Q4_K_M"]))
        .succeeds();
        assert_eq!(types(&ours), types(&theirs), "{name}");
        let stem = ours.trim_end_matches(".gguf");
        let server = Server::start(&sandbox, "llama-server", stem, &[]);
        assert_greedy(&mut generator(&sandbox.path(name)), server, "the", 0.5);
    }
}
