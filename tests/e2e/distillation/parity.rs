//! Distillation against TRL, which trained on the completions that `ft` samples.
//!
//! The tests of meshes take a sample. `FT_TEST_MESHES=all` runs every case on every mesh.

use super::{case, cases, sandbox};
use crate::on_policy_parity::follows;
use crate::preference::{ONE_REPLICA, TWO_REPLICAS, assert_close, for_sampled_meshes, rows};
use crate::resuming::train;
use crate::support::{Metrics, column};

#[track_caller]
fn follows_trl(name: &str, settings: &str) {
    follows(&case(name), settings);
}

crate::on_policy_parity::test_each! {
    reverse_kl forward_kl jsd soft_caps adapted_head recurrent qlora several_teachers images images_full
}

const ON_TWO_RANKS: [&str; 2] = ["two_ranks_full", "two_ranks_lora"];

#[test]
fn every_recorded_case_has_a_test() {
    assert_eq!(cases().len(), ON_ONE_RANK.len() + ON_TWO_RANKS.len());
}

#[test]
fn the_loss_does_not_depend_on_micro_batches_recomputation_or_backend() {
    follows_trl("several_teachers", "micro_batch_tokens=1 remat_policy=full");
    follows_trl("soft_caps", "backend=reference");
}

#[cfg(target_os = "linux")]
#[test]
fn several_ranks_follow_trl() {
    for_sampled_meshes(&ON_TWO_RANKS, &TWO_REPLICAS, 3, follows_trl);
    let names = ["adapted_head", "images", "soft_caps"];
    for_sampled_meshes(&names, &ONE_REPLICA, 0, follows_trl);
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn pjrt_follows_trl() {
    let on_pjrt = |name: &str, mesh: &str| follows_trl(name, &format!("backend=pjrt {mesh}"));
    for_sampled_meshes(&["two_ranks_full"], &TWO_REPLICAS, 3, on_pjrt);
    if crate::support::tests_every_mesh() {
        for_sampled_meshes(&["several_teachers"], &ONE_REPLICA, 0, on_pjrt);
    }
}

/// TRL cannot train these, so each starts where its merged model does, which TRL's cases cover.
#[cfg(target_os = "linux")]
#[test]
fn a_student_trains_an_adapter_or_single_rows_of_its_head() {
    for name in ["lora_on_head", "tied_token_rows"] {
        let (sandbox, adapter) = (sandbox("jsd"), format!("cases/{name}/adapter"));
        sandbox.ft(["export", &adapter, "merged"]).succeeds();
        let run = |run: &str, settings: &str| {
            train(&sandbox, run, &format!("max_steps=2 {settings}")).succeeds();
            rows(&sandbox, run)
        };
        let merged = run("full", "model_name_or_path=merged");
        let alone = run("alone", &format!("model_name_or_path={adapter}"));
        for metric in ["loss", "entropy"] {
            let [a, b] = [&alone, &merged].map(|rows| column(&rows[..1], metric)[0]);
            assert!((a - b).abs() < 1e-4, "{name}: {metric} is {a}, and not {b}");
        }
        let mesh = "--devices 2 tensor_parallelism=2";
        let sharded = run("sharded", &format!("model_name_or_path={adapter} {mesh}"));
        assert_close(name, &sharded, &alone);
    }
}

/// These sample other completions than f32 does, so only the size of each figure is compared.
#[test]
fn lower_precisions_stay_near_trl() {
    for (name, precision) in [("reverse_kl", "int8=true"), ("jsd", "bf16=true")] {
        let (case, sandbox) = (case(name), sandbox(name));
        train(&sandbox, "run", precision).succeeds();
        let found = Metrics::read(sandbox.path("run")).train;
        let expected = &case["metrics"].as_array().unwrap()[..found.len()];
        for (metric, factor) in [("entropy", 1.1), ("loss", 1.2), ("grad_norm", 1.5)] {
            let [a, b] = [&found, expected].map(|rows| column(rows, metric).iter().sum::<f64>());
            let is_near = a < b * factor && b < a * factor;
            assert!(is_near, "{precision}: {metric} is {a}, and not {b}");
        }
    }
}
