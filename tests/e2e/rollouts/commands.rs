//! What surrounds a run that samples: evaluation, plans, quantisation and refusals.

use serde_json::Value;

use super::{EVALUATES, sandbox};
use crate::resuming::train;
use crate::support::{Metrics, Sandbox, column, read_text};

fn json(sandbox: &Sandbox, command: &str) -> Value {
    let printed = sandbox.ft(command.split_whitespace()).succeeds().stdout;
    serde_json::from_str(&printed).unwrap()
}

#[test]
fn ft_eval_repeats_the_evaluation_of_the_best_checkpoint() {
    for variant in ["", "trainer=rloo use_peft=false learning_rate=1e-3"] {
        let sandbox = sandbox(9);
        let settings = format!(
            "{EVALUATES} eval_steps=2 save_steps=2 num_generations_eval=8 \
             load_best_model_at_end=true {variant}"
        );
        train(&sandbox, "run", &settings).succeeds();
        let rows = Metrics::read(sandbox.path("run")).eval;
        let rewards = column(&rows, "eval_reward");
        let best = rewards.iter().copied().fold(f64::MIN, f64::max);
        let best = &rows[rewards.iter().position(|&it| it == best).unwrap()];
        assert!(best["eval_kl"].as_f64().unwrap().abs() > 1e-3);
        let found = json(&sandbox, "eval run --json");
        for key in ["eval_reward", "eval_kl", "eval_loss", "eval_entropy"] {
            let gap = found[key].as_f64().unwrap() - best[key].as_f64().unwrap();
            assert!(gap.abs() < 1e-4, "{key}: {found} and {best}");
        }
        assert!(read_text(sandbox.path("run/README.md")).contains("| Held-out reward |"));
    }
}

#[test]
fn a_plan_counts_the_larger_of_the_kv_cache_and_the_activations() {
    let sandbox = sandbox(0);
    let plan = |settings: &str| {
        let command = format!(
            "plan --json trainer=grpo model_name_or_path=scratch:llama-2.1b compile_topology=h100-8 \
             fsdp_parallelism=8 max_length=256 max_completion_length=1024 \
             gradient_accumulation_steps=8 {settings}"
        );
        json(&sandbox, &command)
    };
    let bytes = |plan: &Value, part: &str| plan["memory_per_device"][part].as_u64().unwrap();
    let plain = plan("");
    assert_eq!(plain["longest_example"], 256 + 1024);
    // Each of 32 layers has 2,048 keys and values in bf16 for a token, and a device samples 64 completions.
    assert!(bytes(&plain, "kv_cache") >= 64 * 1280 * 32 * 2 * 2048 * 2);
    let held = ["weights", "gradients", "optimizer", "sampling", "other"];
    let held: u64 = held.iter().map(|part| bytes(&plain, part)).sum();
    let shared = bytes(&plain, "activations").max(bytes(&plain, "kv_cache"));
    assert_eq!(bytes(&plain, "total"), held + shared);

    // Sampling is a forward pass, of about two operations for each weight and new token.
    let sampled = plain["sampling"]["flops"].as_f64().unwrap() / (512.0 * 1024.0);
    let ratio = sampled / plain["parameters"].as_f64().unwrap();
    assert!((1.8..2.4).contains(&ratio), "{ratio}");
    let with_reference = plan("beta=0.1");
    assert!(plain["reference"].is_null() && with_reference["reference"].is_object());
    assert!(bytes(&with_reference, "weights") >= bytes(&plain, "weights") + (1 << 30));
}

#[test]
fn quantised_models_sample_and_train() {
    let sandbox = sandbox(3);
    for (output, format) in [("int8", "int8=true"), ("nf4", "load_in_4bit=true")] {
        let settings = format!("{format} model_name_or_path=debug:llama");
        let log = train(&sandbox, output, &settings).succeeds().stderr;
        assert_eq!(log.contains("Checked int8"), output == "int8");
        let norms = column(&Metrics::read(sandbox.path(output)).train, "grad_norm");
        assert!(norms.iter().any(|&norm| norm > 0.0));
    }
}

#[test]
fn a_run_that_cannot_start_is_refused_before_it_samples() {
    let sandbox = sandbox(3);
    for (settings, word) in [
        ("num_generations=5", "not a multiple of num_generations=5"),
        (
            "num_generations=5 --devices 1 --dry-run",
            "not a multiple of num_generations=5",
        ),
        ("reward_funcs=[] --dry-run", "needs a reward"),
        ("reward_funcs=exact_mach --dry-run", "exact_mach"),
    ] {
        let refused = train(&sandbox, "run", settings);
        assert_eq!(refused.code, Some(2), "{settings}: {}", refused.stderr);
        refused.fails_with(&[word]);
    }
}
