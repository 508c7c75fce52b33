//! GRPO and RLOO against the runs of TRL that `scripts/fixtures/on_policy.py` recorded. TRL trained on
//! the completions that `ft` samples, which are the same on every mesh and backend.
//!
//! The tests of meshes take a sample. `FT_TEST_MESHES=all` runs every case on every mesh.

use std::fs::{self, File};

use arrow_array::{cast::AsArray, types::Int64Type};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::preference::{ONE_REPLICA, TWO_REPLICAS, assert_close, for_sampled_meshes, rows};
use crate::resuming::{assert_same, resumes, rewind, train};
use crate::support::{Metrics, Sandbox, column, fixture, json_lines, read_json, read_text};

fn recorded() -> Vec<Value> {
    json_lines(&read_text(fixture("models/on_policy.jsonl")))
}

fn case(name: &str) -> Value {
    recorded()
        .into_iter()
        .find(|it| it["name"] == name)
        .unwrap()
}

/// A sandbox with a case's config as `config.yaml`, whose models also stop at the case's tokens.
pub fn sandbox_for(case: &Value) -> Sandbox {
    let sandbox = Sandbox::offline().with_models();
    sandbox.write("config.yaml", case["config"].to_string());
    for model in fs::read_dir(sandbox.path("")).unwrap() {
        let path = model.unwrap().path().join("generation_config.json");
        if path.exists() {
            let (mut config, mut stops) = (read_json(&path), case["stop_tokens"].clone());
            let own = config["eos_token_id"].take();
            let own = own.as_array().cloned().unwrap_or(vec![own]);
            (stops.as_array_mut().unwrap()).splice(..0, own.into_iter().filter(Value::is_u64));
            config["eos_token_id"] = stops;
            sandbox.write(path, config.to_string());
        }
    }
    sandbox
}

/// The hash of a run's completions: those for training in order, and then the held-out ones.
fn fingerprint(sandbox: &Sandbox, run: &str) -> String {
    let files = fs::read_dir(sandbox.path(run).join("completions")).unwrap();
    let (mut files, mut completions) = (Vec::from_iter(files.map(|it| it.unwrap().path())), vec![]);
    files.sort();
    for file in files {
        for batch in ParquetRecordBatchReader::try_new(File::open(file).unwrap(), 1024).unwrap() {
            let batch = batch.unwrap();
            let [step, sampled_at] =
                ["step", "sampled_at"].map(|it| batch[it].as_primitive::<Int64Type>());
            let ids = batch["completion_ids"].as_list::<i32>();
            let fresh =
                (0..batch.num_rows()).filter(|&row| step.value(row) == sampled_at.value(row));
            completions.extend(
                fresh.map(|row| ids.value(row).as_primitive::<Int64Type>().values().to_vec()),
            );
        }
    }
    format!("{:016x}", xxh3_64(format!("{completions:?}").as_bytes()))
}

/// Trains a recorded case with further settings, and compares every metric with TRL's.
#[track_caller]
pub fn follows(case: &Value, settings: &str) {
    let (mut sandbox, what) = (sandbox_for(case), format!("{} {settings}", case["name"]));
    (sandbox.variables).push(("XLA_FLAGS", crate::support::QUICK_TO_COMPILE));
    train(&sandbox, "run", settings).succeeds();
    let expected = case["metrics"].as_array().unwrap();
    if fingerprint(&sandbox, "run") != case["completions"] {
        eprintln!(
            "{what} samples other completions than TRL trained on. If the sampler has changed, record the case again"
        );
    }
    assert_close(&what, &rows(&sandbox, "run"), expected);
    assert_eq!(fingerprint(&sandbox, "run"), case["completions"], "{what}");
}

#[track_caller]
fn follows_trl(name: &str, settings: &str) {
    follows(&case(name), settings);
}

/// Gives each case a test, so that a failure names it.
macro_rules! test_each {
    ($($case:ident)*) => {
        const ON_ONE_RANK: &[&str] = &[$(stringify!($case)),*];

        $(#[test]
        fn $case() {
            follows_trl(stringify!($case), "");
        })*
    };
}
pub(crate) use test_each;

test_each! {
    grpo_default grpo_dapo grpo_grpo grpo_bnpo grpo_dr_grpo grpo_luspo grpo_cispo grpo_sapo grpo_vespo
    grpo_gspo grpo_gdpo grpo_unscored grpo_plain_kl grpo_two_steps grpo_straddling grpo_two_generations
    grpo_off_policy_mask grpo_top_entropy grpo_entropy_bonus grpo_adaptive_entropy grpo_no_advantage
    grpo_filtered grpo_soft_cap grpo_synced grpo_recurrent grpo_qlora grpo_images grpo_images_full
    rloo_default rloo_clipped rloo_normalized rloo_unscored rloo_full rloo_images
}

const ON_TWO_RANKS: [&str; 3] = [
    "grpo_two_ranks_lora",
    "grpo_two_ranks_full",
    "rloo_two_ranks",
];

#[test]
fn every_recorded_case_and_every_loss_type_has_a_test() {
    let tested = [ON_ONE_RANK, &ON_TWO_RANKS].concat();
    assert_eq!(recorded().len(), tested.len());
    for loss in ft::TrainerKind::Grpo.losses() {
        assert!(tested.contains(&&*format!("grpo_{loss}")), "{loss}");
    }
}

/// With one token as the budget, a micro-batch holds little more than one completion.
#[test]
fn no_normaliser_depends_on_micro_batches_recomputation_or_backend() {
    for name in ["grpo_bnpo", "grpo_top_entropy", "rloo_normalized"] {
        follows_trl(name, "micro_batch_tokens=1 remat_policy=full");
    }
    follows_trl("grpo_entropy_bonus", "backend=reference");
}

#[cfg(target_os = "linux")]
#[test]
fn several_ranks_follow_trl() {
    for_sampled_meshes(&ON_TWO_RANKS, &TWO_REPLICAS, 2, follows_trl);
    let names = ["grpo_soft_cap", "grpo_gspo", "grpo_top_entropy"];
    for_sampled_meshes(&names, &ONE_REPLICA, 0, follows_trl);
}

/// Weight decay and Adam's moments move the weights in a step that has no gradient, and the next
/// completions come from those weights.
#[cfg(target_os = "linux")]
#[test]
fn a_step_without_a_gradient_updates_the_weights_on_any_mesh() {
    let steps = case("grpo_no_advantage")["metrics"].clone();
    let norms = column(&steps.as_array().unwrap()[..4], "grad_norm");
    assert!(norms.windows(2).any(|it| it[0] > 0.0 && it[1] == 0.0));
    // These figures do not depend on how the completions are divided between the devices.
    for_sampled_meshes(&["grpo_no_advantage"], &TWO_REPLICAS, 1, |name, mesh| {
        let sandbox = sandbox_for(&case(name));
        let halves = "per_device_train_batch_size=3 per_device_eval_batch_size=3";
        train(&sandbox, "run", &format!("{mesh} {halves}")).succeeds();
        let [found, expected] = [&rows(&sandbox, "run"), steps.as_array().unwrap()].map(|rows| {
            let kept = |row: &Value| serde_json::json!({"loss": row["grad_norm"].as_f64().or(row["eval_entropy"].as_f64())});
            Vec::from_iter(rows.iter().map(kept))
        });
        assert_close(mesh, &found, &expected);
    });
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn pjrt_follows_trl() {
    let on_pjrt = |name: &str, mesh: &str| follows_trl(name, &format!("backend=pjrt {mesh}"));
    for_sampled_meshes(&["grpo_two_ranks_full"], &TWO_REPLICAS, 0, on_pjrt);
    if crate::support::tests_every_mesh() {
        for name in [
            "grpo_entropy_bonus",
            "grpo_no_advantage",
            "grpo_vespo",
            "rloo_full",
        ] {
            on_pjrt(name, "");
        }
        for_sampled_meshes(&["grpo_gspo"], &ONE_REPLICA, 0, on_pjrt);
    }
}

/// TRL draws other initial values, so its runs begin from an adapter, whose copy is the reference.
/// A new adapter must give what such a run gives from that adapter's first values.
#[test]
fn a_new_adapter_has_the_base_as_its_reference() {
    let sandbox = sandbox_for(&case("grpo_gspo"));
    let new = "model_name_or_path=llama use_peft=true lora_r=3 lora_dropout=0";
    // The first step of a warm-up has the rate 0.
    train(
        &sandbox,
        "untrained",
        &format!("{new} max_steps=1 warmup_steps=1"),
    )
    .succeeds();
    train(&sandbox, "new", &format!("{new} learning_rate=0.02")).succeeds();
    train(
        &sandbox,
        "continued",
        "model_name_or_path=untrained learning_rate=0.02",
    )
    .succeeds();
    assert_close("", &rows(&sandbox, "new"), &rows(&sandbox, "continued"));
    assert!(column(&Metrics::read(sandbox.path("new")).train, "kl")[3] > 1e-3);
}

/// The frozen copy is in no checkpoint unless it is synchronised, and the entropy coefficient always is.
#[test]
fn the_reference_model_and_the_entropy_coefficient_survive_a_resume() {
    let settings = "save_strategy=steps save_steps=1";
    for (name, step) in [
        ("grpo_grpo", 1),
        ("rloo_full", 3),
        ("grpo_adaptive_entropy", 2),
    ] {
        let sandbox = sandbox_for(&case(name));
        train(&sandbox, "whole", settings).succeeds();
        rewind(&sandbox, "whole", "resumed", step);
        resumes(&sandbox, "resumed", settings, step);
        assert_same(&sandbox, "resumed", "whole");
    }
}

/// These sample other completions than f32 does, so only the size of each figure is compared.
#[test]
fn lower_precisions_start_at_the_reference_and_stay_near_it() {
    for (name, precision) in [
        ("grpo_filtered", "int8=true"),
        ("grpo_soft_cap", "int8=true"),
        ("grpo_filtered", "bf16=true"),
    ] {
        let (case, run) = (case(name), format!("{name} {precision}"));
        let sandbox = sandbox_for(&case);
        train(&sandbox, "run", precision).succeeds();
        let found = Metrics::read(sandbox.path("run")).train;
        let expected = &case["metrics"].as_array().unwrap()[..found.len()];
        assert_eq!(found[0]["kl"], 0.0);
        for (metric, factor) in [("entropy", 1.1), ("grad_norm", 2.0), ("kl", 3.0)] {
            let [a, b] = [&found, expected].map(|rows| column(rows, metric).iter().sum::<f64>());
            assert!(
                a < b * factor && b < a * factor,
                "{run}: {metric} is {a}, and not {b}"
            );
        }
    }
}
