//! Reward models and classifiers, on the runs that `scripts/fixtures/heads.py` recorded.

mod loading;
mod parity;
mod peers;
mod scoring;

use serde_json::Value;

use crate::support::{Finished, Sandbox, json_lines};

/// The settings of a short run from a language model, whose head is therefore new.
const SHORT: &str = "max_steps=3 per_device_train_batch_size=4 learning_rate=0.01 bf16=false";
const LORA: &str = "use_peft=true lora_r=2 lora_target_modules=all-linear";

/// Whether an environment variable asks for every case, and not for a sample.
fn tests_all(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|cases| cases == "all")
}

fn sandbox() -> Sandbox {
    Sandbox::offline().with_models()
}

fn ft(sandbox: &Sandbox, words: &str) -> Finished {
    sandbox.ft(words.split_whitespace())
}

/// Trains a recorded case into the folder `run`.
fn train_case(sandbox: &Sandbox, case: &str, run: &str, settings: &str) -> Finished {
    let config = format!("heads/cases/{case}/config.yaml");
    ft(
        sandbox,
        &format!("train --config {config} output_dir={run} {settings}"),
    )
}

/// Trains `model` briefly on one of the data sets, with the trainer that it is for.
fn train_new(sandbox: &Sandbox, model: &str, data: &str, run: &str, settings: &str) -> Finished {
    let command = if data.starts_with("pairs") {
        "reward"
    } else {
        "classify"
    };
    let names =
        format!("model_name_or_path={model} dataset_name=heads/data/{data} output_dir={run}");
    ft(sandbox, &format!("{command} {names} {SHORT} {settings}"))
}

fn test_file(data: &str) -> String {
    format!("heads/data/{data}/test.jsonl")
}

/// The rows that `ft generate` prints for a file, with a classifier's logits.
fn scored_rows(sandbox: &Sandbox, model: &str, input: &str, settings: &str) -> Vec<Value> {
    let command = format!("generate {model} --input {input} --logprobs bf16=false {settings}");
    json_lines(&ft(sandbox, &command).succeeds().stdout)
}

/// The head's outputs in all these rows: the logits if there are any, and otherwise the scores.
fn outputs(rows: &[Value]) -> Vec<f64> {
    let cells = || rows.iter().flat_map(|row| row.as_object().unwrap());
    let has_logits = cells().any(|(name, _)| name.starts_with("logit_"));
    let part = if has_logits { "logit_" } else { "score" };
    let picked = cells().filter(|(name, _)| name.contains(part));
    picked.map(|(_, cell)| cell.as_f64().unwrap()).collect()
}

fn flattened(table: &Value) -> Vec<f64> {
    let rows: Vec<Vec<f64>> = serde_json::from_value(table.clone()).unwrap();
    rows.concat()
}

#[track_caller]
fn assert_near(what: &str, found: &[f64], expected: &[f64], bound: f64) {
    let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= bound;
    assert!(
        !found.is_empty()
            && found.len() == expected.len()
            && found.iter().zip(expected).all(is_near),
        "{what}\n  found:    {found:?}\n  expected: {expected:?}"
    );
}
