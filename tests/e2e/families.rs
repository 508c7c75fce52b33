//! Every family with every feature, against the runs of TRL that `tests/fixtures/models` records.
//!
//! Each test takes a sample of the families. `FT_TEST_FAMILIES` gives `all`, or some of their names with
//! commas between them.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use candle_core::{Device, safetensors};
use ft_models::DecoderConfig;
use serde_json::Value;

use crate::parity::{assert_follows_trl, assert_same_greedy_text};
use crate::plan::plan;
use crate::support::{Metrics, Sandbox, column, fixture, read_json};

/// A family's tiny model.
struct Family {
    /// Its folder.
    model: &'static str,
    /// What the names of its cases start with.
    cases: &'static str,
    /// A number of tensor-parallel ranks that divides its heads.
    ranks: usize,
}

const fn family(model: &'static str, ranks: usize) -> Family {
    Family {
        model,
        cases: model,
        ranks,
    }
}

const FAMILIES: &[Family] = &[
    family("gemma", 3),
    family("gemma2", 2),
    Family {
        cases: "gemma3",
        ..family("gemma3_text", 3)
    },
    family("gemma4_text", 2),
    family("gemma4_unified_text", 2),
    family("llama", 2),
    family("ministral", 2),
    family("ministral3", 2),
    family("mistral", 2),
    family("olmo3", 2),
    family("phi3", 2),
    family("qwen2", 3),
    family("qwen3", 2),
    family("qwen3_5_text", 2),
    family("smollm3", 2),
    Family {
        cases: "gemma3_vision",
        ..family("gemma3", 3)
    },
    family("gemma4", 2),
    family("gemma4_unified", 2),
    family("idefics3", 2),
    family("mistral3", 2),
    family("paligemma2", 2),
    family("qwen2_5_vl", 2),
    family("qwen3_5", 2),
    family("qwen3_vl", 2),
    family("smolvlm", 2),
];

/// Without `FT_TEST_FAMILIES`, a test takes one family in this many.
const SAMPLING: usize = 5;
const METHODS: [&str; 2] = ["lora", "full"];

/// One family in a sandbox that holds the fixtures.
struct Trial<'a> {
    family: &'a Family,
    sandbox: &'a Sandbox,
}

impl Trial<'_> {
    fn case(&self, method: &str) -> String {
        format!("{}_{method}", self.family.cases)
    }

    /// Trains one of the family's cases with further settings, and returns the run's folder.
    fn train(&self, method: &str, settings: &str) -> String {
        let case = self.case(method);
        let words = Vec::from_iter(settings.split_whitespace());
        let run = format!("runs/{case}/{}", words.join(",").replace('/', "-"));
        let run = String::from_iter(run.chars().take(200)) + "-run";
        let output = format!("output_dir={run}");
        let settings = [&words[..], &[&output]].concat();
        self.sandbox.train(&case, &settings).succeeds();
        run
    }

    /// Asserts that the settings leave the case's metrics as TRL has them.
    fn follows_trl(&self, method: &str, settings: &str) -> String {
        let run = self.train(method, settings);
        assert_follows_trl(self.sandbox, &self.case(method), &run);
        run
    }

    fn metrics(&self, run: &str) -> Metrics {
        Metrics::read(self.sandbox.path(run))
    }

    fn trls_metrics(&self, method: &str) -> Metrics {
        self.metrics(&format!("cases/{}", self.case(method)))
    }

    /// The tensors of the adapter that PEFT made for the family's LoRA case.
    fn pefts_adapter(&self) -> BTreeMap<String, Vec<usize>> {
        let folder = format!("cases/{}/adapter", self.case("lora"));
        adapter_shapes(&self.sandbox.path(folder))
    }
}

/// The shape of each tensor of an adapter. PEFT also adapts Gemma 4's audio layers, which never run.
fn adapter_shapes(folder: &Path) -> BTreeMap<String, Vec<usize>> {
    let tensors = safetensors::load(folder.join("adapter_model.safetensors"), &Device::Cpu);
    (tensors.unwrap().into_iter())
        .filter(|(name, _)| !name.contains("audio"))
        .map(|(name, tensor)| (name, tensor.dims().to_vec()))
        .collect()
}

/// Runs a check on the chosen families, and names each that fails. `turn` picks the sample.
fn for_families(turn: usize, check: impl Fn(&Trial)) {
    let choice = std::env::var("FT_TEST_FAMILIES").ok();
    let is_chosen = |(index, family): &(usize, &Family)| match choice.as_deref() {
        None => (index + turn).is_multiple_of(SAMPLING),
        Some("all") => true,
        Some(names) => names.split(',').any(|name| name == family.model),
    };
    let chosen = Vec::from_iter(FAMILIES.iter().enumerate().filter(is_chosen));
    assert!(!chosen.is_empty(), "FT_TEST_FAMILIES names no family");
    let sandbox = &Sandbox::offline().with_models();
    let failed = chosen.into_iter().filter_map(|(_, family)| {
        eprintln!("-- {}", family.model);
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&Trial { family, sandbox })));
        outcome.is_err().then_some(family.model)
    });
    let failed = Vec::from_iter(failed);
    assert!(failed.is_empty(), "these families failed: {failed:?}");
}

#[track_caller]
fn assert_close(what: &str, found: f64, expected: f64, within: f64) {
    let gap = (found - expected).abs();
    assert!(gap <= within, "{what} is {found}, not {expected}");
}

#[test]
fn every_model_type_has_a_row() {
    let mut covered = BTreeSet::new();
    for family in FAMILIES {
        let json = read_json(fixture("models").join(family.model).join("config.json"));
        let text = DecoderConfig::from_json(&json).unwrap().family.model_type;
        covered.extend([json["model_type"].as_str().unwrap(), text].map(String::from));
    }
    let supported = BTreeSet::from_iter(ft_models::model_types().map(String::from));
    assert_eq!(Vec::from_iter(supported.difference(&covered)), [""; 0]);
}

#[test]
fn a_new_adapter_has_pefts_tensors() {
    for_families(0, |trial| {
        let settings = format!("model_name_or_path={} max_steps=1", trial.family.model);
        let run = trial.train("lora", &settings);
        let found = adapter_shapes(&trial.sandbox.path(run));
        assert_eq!(found, trial.pefts_adapter());
    });
}

#[test]
fn a_part_of_a_fused_projection_is_refused_with_the_name_of_the_whole() {
    let train = "train --config cases/phi3_full/config.yaml use_peft=true output_dir=run \
        lora_target_modules=[q_proj]";
    let printed = Sandbox::offline()
        .with_models()
        .ft(train.split_whitespace());
    assert!(
        printed.stderr.contains("it is part of `qkv_proj`"),
        "{}",
        printed.stderr
    );
}

#[test]
fn int8_stays_near_trls_curve() {
    for_families(1, |trial| {
        for method in METHODS {
            let found = trial.metrics(&trial.train(method, "int8=true"));
            let [found, expected] =
                [found, trial.trls_metrics(method)].map(|it| column(&it.train, "loss"));
            assert_eq!(found.len(), expected.len());
            // Only the first epoch is compared. After it, the tiny DeltaNet's curve moves by several
            // percent with any rounding, even bf16's.
            let first_epoch = found.iter().zip(&expected).take(3);
            let gaps = first_epoch.map(|(a, b)| (a / b - 1.0).abs());
            let gap = gaps.max_by(f64::total_cmp).unwrap();
            // The lower bound shows that something was quantised.
            assert!((2e-5..0.02).contains(&gap), "{found:?}\n{expected:?}");
            // The third epoch starts with the same batch as the first.
            assert!(found[6] < found[0], "{found:?}");
        }
    });
}

#[test]
fn qlora_follows_trl_with_bitsandbytes() {
    for_families(2, |trial| drop(trial.follows_trl("qlora", "")));
}

#[test]
fn packed_examples_do_not_see_each_other() {
    for_families(3, |trial| {
        // PaliGemma reads no row without an image. `src/train/tests/vision.rs` batches its rows.
        if trial.family.model == "paligemma2" {
            return;
        }
        let still = "dataset_name=data/long_text max_length=250 learning_rate=0 num_train_epochs=1 \
            gradient_accumulation_steps=1 assistant_only_loss=false eval_strategy=no";
        let run = |more: &str| trial.metrics(&trial.train("full", &format!("{more} {still}")));
        let alone = run("per_device_train_batch_size=1").train;
        let packed = run("packing=true per_device_train_batch_size=16").train;
        assert_eq!((alone.len(), packed.len()), (10, 1));

        // Every token of a row but its first is a target.
        let (mut tokens, mut loss) = (0.0, 0.0);
        for (row, so_far) in column(&alone, "loss")
            .iter()
            .zip(column(&alone, "num_tokens"))
        {
            (loss, tokens) = (loss + row * (so_far - tokens - 1.0), so_far);
        }
        let expected = loss / (tokens - alone.len() as f64);
        assert_close("the loss", column(&packed, "loss")[0], expected, 1e-5);
    });
}

#[test]
fn recomputation_changes_nothing() {
    for_families(4, |trial| {
        for (method, policies) in [
            ("lora", ["minimal", "chunked", "offloaded"]),
            ("full", ["full", "qkv_proj_offloaded", "nested"]),
        ] {
            for policy in policies {
                trial.follows_trl(method, &format!("remat_policy={policy}"));
            }
        }
    });
}

/// Asserts that a family follows TRL when two ranks share each batch, and `fsdp` of them each weight.
#[cfg(target_os = "linux")]
fn assert_two_ranks_follow_trl(trial: &Trial, fsdp: usize) {
    for method in METHODS {
        let config = format!("cases/{}/config.yaml", trial.case(method));
        let config = std::fs::read_to_string(trial.sandbox.path(config)).unwrap();
        let config: Value = serde_saphyr::from_str(&config).unwrap();
        let rows = config["per_device_train_batch_size"].as_u64().unwrap() / 2;
        let mesh = format!("--devices 2 fsdp_parallelism={fsdp}");
        trial.follows_trl(
            method,
            &format!("{mesh} per_device_train_batch_size={rows}"),
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn data_parallelism_follows_trl() {
    for_families(0, |trial| assert_two_ranks_follow_trl(trial, 1));
}

#[test]
#[cfg(target_os = "linux")]
fn fsdp_follows_trl() {
    for_families(1, |trial| assert_two_ranks_follow_trl(trial, 2));
}

#[test]
#[cfg(target_os = "linux")]
fn tensor_parallelism_follows_trl_and_saves_the_same_model() {
    for_families(2, |trial| {
        let ranks = trial.family.ranks;
        let mesh = format!("--devices {ranks} tensor_parallelism={ranks}");
        for method in METHODS {
            let run = trial.follows_trl(method, &mesh);
            assert_has_trls_held_out_loss(trial, method, &run);
        }
    });
}

#[test]
#[cfg(target_os = "linux")]
fn context_parallelism_follows_trl() {
    for_families(3, |trial| {
        for method in METHODS {
            let run = trial.follows_trl(method, "--devices 3 context_parallelism=3");
            assert_has_trls_held_out_loss(trial, method, &run);
        }
    });
}

#[test]
#[cfg(feature = "pjrt")]
#[ignore = "needs XLA's CPU plugin"]
fn pjrt_follows_trl_and_generates() {
    const ON_XLA: &str = "backend=pjrt compile_cache_dir=compiled";
    for_families(3, |trial| {
        let mut sandbox = Sandbox::offline().with_models();
        sandbox.variables = vec![("XLA_FLAGS", crate::support::QUICK_TO_COMPILE)];
        let trial = Trial {
            sandbox: &sandbox,
            ..*trial
        };
        for method in METHODS {
            trial.follows_trl(method, ON_XLA);
        }
        assert_same_greedy_text(&sandbox, |model| model == trial.family.model, ON_XLA);
    });
}

#[test]
fn a_plan_counts_pefts_parameters_on_each_kind_of_hardware() {
    for_families(4, |trial| {
        let shapes = trial.pefts_adapter().into_values();
        let expected: usize = shapes.map(|dims| dims.iter().product::<usize>()).sum();
        let config = format!("--config cases/{}/config.yaml", trial.case("lora"));
        for hardware in ["", "compile_topology=h100-1", "compile_topology=v5e-4"] {
            let plan = plan(trial.sandbox, &format!("{config} {hardware}"));
            assert_eq!(plan["trainable_parameters"], expected, "{plan}");
            assert_eq!(plan["fits"], true, "{plan}");
            assert!(plan["flops_per_step"].as_f64().unwrap() > 0.0, "{plan}");
        }
    });
}

#[test]
fn generation_with_the_cache_gives_transformers_text() {
    for_families(0, |trial| {
        assert_same_greedy_text(trial.sandbox, |model| model == trial.family.model, "");
    });
}

/// Asserts that `ft eval` gives a saved model the loss that TRL measured after its last step.
fn assert_has_trls_held_out_loss(trial: &Trial, method: &str, model: &str) {
    let config = format!("cases/{}/config.yaml", trial.case(method));
    let model = format!("model_name_or_path={model}");
    let eval = [
        "eval",
        "--json",
        "--no-answers",
        "--config",
        &config,
        &model,
    ];
    let printed = trial.sandbox.ft(eval).succeeds().stdout;
    let found = column(
        &[serde_json::from_str::<Value>(&printed).unwrap()],
        "eval_loss",
    );
    let expected = column(&trial.trls_metrics(method).eval, "eval_loss");
    assert_close("eval_loss", found[0], *expected.last().unwrap(), 1e-4);
}

#[test]
fn a_merged_export_is_the_model_that_trl_trained() {
    for_families(1, |trial| {
        for method in METHODS {
            let run = trial.follows_trl(method, "");
            let out = format!("exports/{}", trial.case(method));
            let export = ["export", &run, &out, "--dtype", "f32"];
            trial.sandbox.ft(export).succeeds();
            assert_has_trls_held_out_loss(trial, method, &out);
        }
    });
}
