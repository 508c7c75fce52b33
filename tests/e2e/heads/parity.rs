//! Training against TRL's `RewardTrainer` and transformers' `Trainer`.

use std::fs;

use super::{
    LORA, assert_near, flattened, ft, outputs, sandbox, scored_rows, train_case, train_new,
};
use crate::preference::assert_close;
use crate::resuming::{assert_same, rewind};
use crate::support::{Metrics, Sandbox, column, json_lines, read_json, read_text};

/// Trains a case into `run`, and compares every figure that the fixture has.
#[track_caller]
fn follows(sandbox: &Sandbox, case: &str, settings: &str) {
    let _ = fs::remove_dir_all(sandbox.path("run"));
    train_case(sandbox, case, "run", settings).succeeds();
    let [mut found, mut expected] = ["run", &format!("heads/cases/{case}")]
        .map(|folder| json_lines(&read_text(sandbox.path(folder).join("metrics.jsonl"))));
    for (found, expected) in found.iter_mut().zip(&mut expected) {
        let expected = expected.as_object_mut().unwrap();
        // TRL repeats the training rows' count of tokens in an evaluation's row.
        expected.remove("eval_num_tokens");
        (found.as_object_mut().unwrap()).retain(|key, _| expected.contains_key(key));
    }
    assert_close(&format!("{case} {settings}"), &found, &expected);
}

/// Asserts that a model gives the held-out rows the scores that the peer's trained model gave them.
#[track_caller]
fn scores_as_recorded(sandbox: &Sandbox, case: &str, model: &str, settings: &str) {
    let folder = sandbox.path("heads/cases").join(case);
    let config = read_text(folder.join("config.yaml"));
    let data = config
        .lines()
        .find_map(|it| it.strip_prefix("dataset_name: "));
    let rows = scored_rows(
        sandbox,
        model,
        &format!("{}/test.jsonl", data.unwrap()),
        settings,
    );
    let expected = flattened(&read_json(folder.join("scores.json")));
    assert_near(
        &format!("{case}: {model}"),
        &outputs(&rows),
        &expected,
        1e-3,
    );
}

macro_rules! cases {
    ($($case:ident)*) => {
        $(#[test]
        fn $case() {
            let (sandbox, case) = (sandbox(), stringify!($case));
            follows(&sandbox, case, "");
            scores_as_recorded(&sandbox, case, "run", "");
            ft(&sandbox, "export run exported").succeeds();
            scores_as_recorded(&sandbox, case, "exported", "");
        })*
    };
}

cases! {
    reward_lora reward_full reward_eos_pads reward_recurrent
    single_label_lora single_label_full single_label_images
    multi_label_lora multi_label_full regression_lora regression_full
}

#[test]
fn micro_batches_recomputation_and_the_backend_change_nothing() {
    let sandbox = sandbox();
    follows(
        &sandbox,
        "reward_full",
        "micro_batch_tokens=1 remat_policy=full",
    );
    for case in ["reward_lora", "single_label_full", "multi_label_lora"] {
        follows(&sandbox, case, "backend=reference");
    }
}

/// Two replicas take one row each, so that a forward pass on all devices has the fixture's two.
const REPLICAS: &str = "--devices 2 per_device_train_batch_size=1 per_device_eval_batch_size=3";

#[test]
fn every_mesh_follows_the_peers() {
    let sandbox = sandbox();
    let meshes = [
        ("reward_lora", "--devices 2 context_parallelism=2"),
        ("reward_eos_pads", "--devices 2 tensor_parallelism=2"),
        ("single_label_lora", "--devices 2 tensor_parallelism=2"),
        ("regression_full", "--devices 2 context_parallelism=2"),
        ("multi_label_full", REPLICAS),
        (
            "single_label_full",
            &format!("{REPLICAS} fsdp_parallelism=2"),
        ),
    ];
    for (case, mesh) in meshes {
        follows(&sandbox, case, mesh);
        scores_as_recorded(
            &sandbox,
            case,
            "run",
            &mesh.replace(REPLICAS, "--devices 2"),
        );
    }
}

/// The held-out split is left out, since no batch size on two devices gives TRL's batches of three.
#[test]
fn a_reward_model_follows_trl_on_two_replicas() {
    let sandbox = sandbox();
    for (case, mesh) in [("reward_lora", ""), ("reward_full", "fsdp_parallelism=2")] {
        train_case(&sandbox, case, case, &format!("{REPLICAS} {mesh}")).succeeds();
        let [found, expected] = [case, &format!("heads/cases/{case}")]
            .map(|folder| Metrics::read(sandbox.path(folder)).train);
        for key in expected[0].as_object().unwrap().keys() {
            assert_near(key, &column(&found, key), &column(&expected, key), 1e-4);
        }
        scores_as_recorded(&sandbox, case, case, "");
    }
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn pjrt_follows_the_peers() {
    let mut sandbox = sandbox();
    (sandbox.variables).push(("XLA_FLAGS", crate::support::QUICK_TO_COMPILE));
    let pjrt = "backend=pjrt compile_cache_dir=compiled";
    let cases = [
        ("single_label_lora", "--devices 1"),
        ("reward_lora", "--devices 2 context_parallelism=2"),
        ("reward_eos_pads", "--devices 2 tensor_parallelism=2"),
        (
            "multi_label_full",
            &format!("{REPLICAS} fsdp_parallelism=2"),
        ),
        ("regression_full", "--devices 1"),
    ];
    let count = if super::tests_all("FT_TEST_MESHES") {
        cases.len()
    } else {
        1
    };
    for &(case, mesh) in &cases[..count] {
        follows(&sandbox, case, &format!("{mesh} {pjrt}"));
        let mesh = mesh.replace(REPLICAS, "--devices 2");
        scores_as_recorded(&sandbox, case, "run", &format!("{mesh} {pjrt}"));
    }
}

#[test]
fn ft_eval_gives_the_last_evaluation() {
    let sandbox = sandbox();
    for case in ["reward_eos_pads", "multi_label_lora", "regression_full"] {
        train_case(&sandbox, case, case, "").succeeds();
        let printed = ft(&sandbox, &format!("eval {case} --json"))
            .succeeds()
            .stdout;
        let found = json_lines(&printed);
        let expected = Metrics::read(sandbox.path("heads/cases").join(case)).eval;
        let last = &expected[expected.len() - 1..];
        let keys = last[0].as_object().unwrap().keys();
        for key in keys.filter(|key| key.starts_with("eval_") && *key != "eval_num_tokens") {
            assert_near(key, &column(&found, key), &column(last, key), 1e-4);
        }
    }
}

#[test]
fn a_resumed_run_ends_bit_for_bit_as_the_unbroken_one() {
    let with_dropout = format!("{LORA} lora_dropout=0.1");
    for (data, method) in [("topics", &*with_dropout), ("pairs", ""), ("numbers", "")] {
        let sandbox = sandbox();
        let settings = format!("{method} max_steps=6 save_steps=3 logging_steps=2");
        train_new(&sandbox, "llama", data, "whole", &settings).succeeds();
        rewind(&sandbox, "whole", "resumed", 3);
        let log = train_new(&sandbox, "llama", data, "resumed", &settings).succeeds();
        assert!(log.stderr.contains("Resuming from"), "{}", log.stderr);
        assert_same(&sandbox, "resumed", "whole");
    }
}

#[test]
fn quantised_runs_stay_near_the_peers_and_export() {
    let sandbox = sandbox();
    for (case, setting, bound) in [
        ("reward_lora", "int8=true", 0.1),
        ("single_label_full", "int8=true", 0.1),
        ("single_label_lora", "load_in_4bit=true", 0.5),
    ] {
        train_case(&sandbox, case, case, setting).succeeds();
        let [found, expected] = [case, &format!("heads/cases/{case}")]
            .map(|folder| column(&Metrics::read(sandbox.path(folder)).train, "loss"));
        assert_near(case, &found, &expected, bound);
        assert_ne!(
            found[0] as f32, expected[0] as f32,
            "{case} is not quantised"
        );
        ft(&sandbox, &format!("export {case} {case}-merged")).succeeds();
    }
}
