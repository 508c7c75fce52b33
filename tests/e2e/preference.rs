//! DPO and KTO against the runs of TRL that `scripts/fixtures/preference.py` recorded.
//!
//! The tests of meshes take a sample. `FT_TEST_MESHES=all` runs every case on every mesh.

use std::fs;

use serde_json::Value;

use crate::resuming::{assert_same, resumes, rewind, train};
use crate::support::{
    Metrics, Sandbox, column, fixture, json_lines, read_json, read_text, tests_every_mesh,
};

/// How far a figure may lie from TRL's: by this much, or by this share of it if it exceeds 1.
const TOLERANCE: f64 = 1e-4;
/// What ft logs beside TRL's metrics.
const TIMES: &str = "step_time tokens_per_second peak_memory mfu collective_wait";
const CACHE: &str = "reference_log_probs.cache";
const COMPUTING: &str = "Computing the reference model's log-probabilities";
const NEW_ADAPTER: &str = "model_name_or_path=llama use_peft=true lora_r=3 learning_rate=0.01";

fn cases() -> Vec<Value> {
    json_lines(&read_text(fixture("models/preference.jsonl")))
}

/// Writes a case's config as the sandbox's `config.yaml`, and returns TRL's rows.
fn choose(sandbox: &Sandbox, name: &str) -> Vec<Value> {
    let case = cases().into_iter().find(|it| it["name"] == name).unwrap();
    sandbox.write("config.yaml", case["config"].to_string());
    case["metrics"].as_array().unwrap().clone()
}

fn sandbox_for(name: &str) -> Sandbox {
    let sandbox = Sandbox::offline().with_models();
    choose(&sandbox, name);
    sandbox
}

pub fn rows(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    json_lines(&read_text(sandbox.path(run).join("metrics.jsonl")))
}

/// Asserts that the rows have the same metrics, with the same values to the precision of f32.
#[track_caller]
pub fn assert_close(what: &str, found: &[Value], expected: &[Value]) {
    assert!(
        !expected.is_empty() && found.len() == expected.len(),
        "{what}: {found:?}"
    );
    let mut differences = Vec::new();
    for (found, expected) in found.iter().zip(expected) {
        let keys = [found, expected].map(|row| row.as_object().unwrap().keys());
        for key in keys
            .into_iter()
            .flatten()
            .filter(|key| !TIMES.split(' ').any(|it| it == *key))
        {
            let is_close = (found[key].as_f64().zip(expected[key].as_f64()))
                .is_some_and(|(a, b)| (a - b).abs() <= TOLERANCE * b.abs().max(1.0));
            let (step, [a, b]) = (&expected["step"], [&found[key], &expected[key]]);
            let difference = format!("{what}, step {step}: {key} is {a}, and not {b}");
            if !is_close && !differences.contains(&difference) {
                differences.push(difference);
            }
        }
    }
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}

/// Trains a case with further settings, and compares every metric with TRL's.
#[track_caller]
fn follows_trl(sandbox: &Sandbox, name: &str, settings: &str) {
    let expected = choose(sandbox, name);
    train(sandbox, "run", settings).succeeds();
    assert_close(
        &format!("{name} {settings}"),
        &rows(sandbox, "run"),
        &expected,
    );
    fs::remove_dir_all(sandbox.path("run")).unwrap();
}

/// Gives each case a test, so that a failure names it.
macro_rules! cases {
    ($($case:ident)*) => {
        const ON_ONE_RANK: &[&str] = &[$(stringify!($case)),*];

        $(#[test]
        fn $case() {
            follows_trl(&Sandbox::offline().with_models(), stringify!($case), "");
        })*
    };
}

cases! {
    dpo_sigmoid dpo_hinge dpo_ipo dpo_nca_pair dpo_bco_pair dpo_sppo_hard dpo_apo_zero dpo_apo_down
    dpo_discopop dpo_sft dpo_sigmoid_norm dpo_exo_pair dpo_robust dpo_aot dpo_aot_unpaired dpo_udpo
    dpo_full dpo_mix dpo_forward_kl dpo_js_divergence dpo_alpha_divergence dpo_ld_alpha dpo_weighting
    dpo_truncated dpo_soft_cap dpo_recurrent dpo_dora dpo_saved_modules dpo_qlora dpo_images
    dpo_images_full dpo_synced kto_lora kto_full kto_apo_zero kto_on_pairs kto_images
}

const ON_TWO_RANKS: [&str; 5] = [
    "dpo_two_ranks_lora",
    "dpo_two_ranks_full",
    "kto_two_ranks_lora",
    "kto_two_ranks_full",
    "kto_two_ranks_synced",
];

#[test]
fn every_recorded_case_and_every_loss_type_has_a_test() {
    let tested = [ON_ONE_RANK, &ON_TWO_RANKS].concat();
    assert_eq!(cases().len(), tested.len());
    for loss in ft::TrainerKind::Dpo.losses() {
        assert!(tested.contains(&&*format!("dpo_{loss}")), "{loss}");
    }
}

/// With one token as the budget, each row has a micro-batch to itself.
#[test]
fn losses_that_relate_rows_do_not_depend_on_micro_batches_recomputation_or_backend() {
    let sandbox = Sandbox::offline().with_models();
    for name in ["dpo_aot_unpaired", "dpo_weighting", "kto_lora"] {
        follows_trl(&sandbox, name, "micro_batch_tokens=1 remat_policy=full");
    }
    follows_trl(&sandbox, "dpo_ld_alpha", "backend=reference");
}

/// Meshes with two data-parallel ranks, and meshes with one.
pub const TWO_REPLICAS: [&str; 4] = [
    "--devices 2",
    "--devices 2 fsdp_parallelism=2 reshard_after_forward=false",
    "--devices 4 context_parallelism=2",
    "--devices 4 fsdp_parallelism=2 tensor_parallelism=2 reshard_after_forward=true",
];
pub const ONE_REPLICA: [&str; 3] = [
    "--devices 2 tensor_parallelism=2",
    "--devices 3 context_parallelism=3",
    "--devices 4 context_parallelism=2 tensor_parallelism=2",
];

/// Each case with each mesh, or else with one mesh, in turn from the mesh `first`.
pub fn for_sampled_meshes(
    names: &[&str],
    meshes: &[&str],
    first: usize,
    test: impl Fn(&str, &str),
) {
    for (turn, name) in (first..).zip(names) {
        for (index, mesh) in meshes.iter().enumerate() {
            if tests_every_mesh() || index == turn % meshes.len() {
                test(name, mesh);
            }
        }
    }
}

fn on_meshes(sandbox: &Sandbox, names: &[&str], meshes: &[&str], first: usize, settings: &str) {
    for_sampled_meshes(names, meshes, first, |name, mesh| {
        follows_trl(sandbox, name, &format!("{mesh} {settings}"));
    });
}

#[cfg(target_os = "linux")]
#[test]
fn several_ranks_follow_trl() {
    let sandbox = Sandbox::offline().with_models();
    on_meshes(&sandbox, &ON_TWO_RANKS, &TWO_REPLICAS, 1, "");
    let names = ["dpo_weighting", "dpo_aot_unpaired", "kto_lora"];
    on_meshes(&sandbox, &names, &ONE_REPLICA, 0, "");
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn pjrt_follows_trl() {
    let mut sandbox = Sandbox::offline().with_models();
    (sandbox.variables).push(("XLA_FLAGS", crate::support::QUICK_TO_COMPILE));
    let pjrt = "backend=pjrt compile_cache_dir=compiled";
    on_meshes(&sandbox, &["dpo_two_ranks_lora"], &TWO_REPLICAS, 2, pjrt);
    if tests_every_mesh() {
        follows_trl(&sandbox, "kto_full", pjrt);
        follows_trl(&sandbox, "dpo_synced", pjrt);
        on_meshes(&sandbox, &["kto_lora"], &ONE_REPLICA, 0, pjrt);
    }
}

/// Five rows on three ranks leave a rank idle in the short last step, and in evaluation.
#[cfg(target_os = "linux")]
#[test]
fn each_pair_counts_once_however_a_step_is_divided() {
    let sandbox = sandbox_for("dpo_sigmoid");
    let pairs = read_text(sandbox.path("data/pairs/train.jsonl"));
    let first = |count| Vec::from_iter(pairs.lines().take(count)).join("\n");
    sandbox.write("few/train.jsonl", first(5));
    sandbox.write("few/test.jsonl", first(1));
    let losses = |run: &str, [batch, accumulation]: [usize; 2], devices: usize| {
        let settings = format!(
            "dataset_name=few per_device_train_batch_size={batch} \
             gradient_accumulation_steps={accumulation} --devices {devices}"
        );
        train(&sandbox, run, &settings).succeeds();
        let mut rows = rows(&sandbox, run);
        let keys = ["step", "loss", "grad_norm", "num_tokens", "eval_loss"];
        for row in &mut rows {
            (row.as_object_mut().unwrap()).retain(|key, _| keys.contains(&key.as_str()));
        }
        rows
    };
    let expected = losses("plain", [3, 1], 1);
    assert_close("accumulated", &losses("accumulated", [1, 3], 1), &expected);
    assert_close("ranks", &losses("ranks", [1, 1], 3), &expected);
    let uneven = losses("uneven", [2, 3], 1);
    assert_close("uneven", &uneven, &losses("one batch", [6, 1], 1));
}

/// TRL draws other initial values, so its runs begin from an adapter, whose copy is the reference.
/// A new adapter must give what such a run gives from that adapter's first values.
#[test]
fn a_new_adapter_has_the_base_as_its_reference() {
    let variants = [
        ("dpo_sigmoid", ""),
        ("kto_lora", "use_dora=true"),
        ("dpo_ipo", "lora_modules_to_save=lm_head"),
    ];
    for (name, variant) in variants {
        let (sandbox, new) = (sandbox_for(name), format!("{NEW_ADAPTER} {variant}"));
        // The first step of a warm-up has the rate 0.
        train(
            &sandbox,
            "untrained",
            &format!("{new} max_steps=1 warmup_steps=1"),
        )
        .succeeds();
        train(&sandbox, "new", &new).succeeds();
        train(
            &sandbox,
            "continued",
            "model_name_or_path=untrained learning_rate=0.01",
        )
        .succeeds();
        assert_close(
            variant,
            &rows(&sandbox, "new"),
            &rows(&sandbox, "continued"),
        );
    }
}

/// The reference must be the SFT model, so an adapter and its merged export have the same one.
#[test]
fn dpo_after_sft_compares_with_the_sft_model() {
    let sandbox = sandbox_for("dpo_sigmoid");
    sandbox.train("llama_lora", &["output_dir=sft"]).succeeds();
    sandbox
        .ft(["export", "sft", "merged", "--dtype", "float32"])
        .succeeds();
    let references = ["sft", "merged", "llama"].map(|start| {
        let run = format!("after_{start}");
        train(&sandbox, &run, &format!("model_name_or_path={start}")).succeeds();
        let Metrics { train, .. } = Metrics::read(sandbox.path(run));
        assert_eq!(column(&train, "rewards/margins")[0], 0.0);
        // Steps 1 and 3 have the same rows.
        let [log_probs, rewards] = ["logps/chosen", "rewards/chosen"].map(|it| column(&train, it));
        let reference = log_probs[2] - rewards[2] / 0.3;
        let is_kept =
            column(&train, "rewards/margins")[2] > 0.1 && (reference - log_probs[0]).abs() < 1e-3;
        assert!(is_kept, "{start}: {log_probs:?} {rewards:?}");
        reference
    });
    let [adapter, merged, base] = references;
    assert!(
        (adapter - merged).abs() < 1e-2 && adapter > base + 1.0,
        "{references:?}"
    );
}

#[test]
fn a_resumed_run_ends_bit_for_bit_as_the_unbroken_one() {
    let shared =
        "save_strategy=steps save_steps=1 logging_steps=2 num_train_epochs=3 warmup_steps=1";
    let shuffled = "train_sampling_strategy=random gradient_accumulation_steps=1";
    let dropout = format!("{NEW_ADAPTER} lora_dropout=0.1 disable_dropout=false");
    let variants = [
        (
            "dpo_aot",
            format!("{shuffled} per_device_train_batch_size=5 dataloader_drop_last=true"),
            5,
        ),
        ("dpo_sigmoid", format!("{shuffled} {dropout}"), 5),
        ("kto_lora", String::new(), 1),
        ("dpo_synced", "optim=adamw_8bit".into(), 3),
    ];
    for (name, variant, step) in variants {
        let (sandbox, settings) = (sandbox_for(name), format!("{shared} {variant}"));
        train(&sandbox, "whole", &settings).succeeds();
        rewind(&sandbox, "whole", "resumed", step);
        let log = resumes(&sandbox, "resumed", &settings, step);
        assert!(!log.contains(COMPUTING), "{log}");
        assert_same(&sandbox, "resumed", "whole");
    }
}

#[test]
fn a_damaged_or_stale_cache_of_the_reference_is_computed_again() {
    let (sandbox, settings) = (sandbox_for("kto_full"), "save_strategy=steps save_steps=3");
    train(&sandbox, "whole", settings).succeeds();
    train(&sandbox, "other", "model_name_or_path=qwen2").succeeds();
    let [own, other] = ["whole", "other"].map(|it| fs::read(sandbox.path(it).join(CACHE)).unwrap());
    for (run, cache) in [("cut", &own[..own.len() - 12]), ("stale", &other)] {
        rewind(&sandbox, "whole", run, 3);
        sandbox.write(format!("{run}/{CACHE}"), cache);
        assert!(resumes(&sandbox, run, settings, 3).contains(COMPUTING));
        assert_same(&sandbox, run, "whole");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_of_two_ranks_resumes_on_others_with_trls_batches_and_reference() {
    for (name, devices) in [("kto_two_ranks_full", 1), ("kto_two_ranks_synced", 3)] {
        let (sandbox, saves) = (Sandbox::offline().with_models(), "save_strategy=epoch");
        let expected = choose(&sandbox, name);
        train(&sandbox, "whole", &format!("{saves} --devices 2")).succeeds();
        rewind(&sandbox, "whole", "resumed", 2);
        let log = resumes(
            &sandbox,
            "resumed",
            &format!("{saves} --devices {devices}"),
            2,
        );
        assert!(!log.contains(COMPUTING), "{log}");
        assert_close(name, &rows(&sandbox, "resumed"), &expected);
    }
}

#[test]
fn an_adapters_reference_can_be_cached_but_not_synchronised() {
    let sandbox = Sandbox::offline().with_models();
    follows_trl(&sandbox, "dpo_mix", "precompute_ref_log_probs=true");
    let refused = train(&sandbox, "run", "sync_ref_model=true");
    assert_eq!(refused.code, Some(2));
    refused.fails_with(&["sync_ref_model", "adapter"]);
}

#[test]
fn dropout_is_off_unless_it_is_asked_for() {
    let sandbox = sandbox_for("dpo_sigmoid");
    let runs = [
        ("none", "lora_dropout=0"),
        ("disabled", "lora_dropout=0.3"),
        ("enabled", "lora_dropout=0.3 disable_dropout=false"),
    ];
    let [none, disabled, enabled] = runs.map(|(run, settings)| {
        train(&sandbox, run, &format!("{NEW_ADAPTER} {settings}")).succeeds();
        column(&Metrics::read(sandbox.path(run)).train, "grad_norm")
    });
    assert!(none == disabled && none != enabled);
    let saved = read_json(sandbox.path("disabled/adapter_config.json"));
    assert_eq!(saved["lora_dropout"], 0.3);
}

#[test]
fn lower_precisions_start_at_the_reference_and_stay_near_trl() {
    let sandbox = Sandbox::offline().with_models();
    for name in ["dpo_two_ranks_full", "dpo_dora", "kto_lora"] {
        let expected = choose(&sandbox, name);
        let batch = if name.contains("ranks") {
            "per_device_train_batch_size=4"
        } else {
            ""
        };
        for precision in ["bf16=true", "int8=true"] {
            let run = format!("{name} {precision}");
            let log = train(&sandbox, &run, &format!("{precision} {batch}"))
                .succeeds()
                .stderr;
            assert_eq!(log.contains("Checked int8"), precision == "int8=true");
            let found = rows(&sandbox, &run);
            assert_eq!(found[0]["rewards/margins"], 0.0);
            for (found, expected) in found.iter().zip(&expected) {
                let [a, b] =
                    [found, expected].map(|row| row["loss"].as_f64().or(row["eval_loss"].as_f64()));
                assert!(
                    (a.unwrap() - b.unwrap()).abs() < 0.05,
                    "{run}: {found} for {expected}"
                );
            }
        }
    }
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_names_its_rows() {
    let sandbox = sandbox_for("dpo_sppo_hard");
    let failed = train(&sandbox, "run", "beta=1e-30");
    failed.fails_with(&["step 1 stopped before its update", "train.jsonl"]);
}
