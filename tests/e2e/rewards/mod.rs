//! Reward functions in Python, and reward models, in whole runs.

mod failures;
mod functions;
mod processes;

use std::process::Command;

use serde_json::json;

use crate::resuming::command;
use crate::support::{Metrics, Sandbox, column, fixture, run, tests_every_mesh};

const CONFIG: &str = "
trainer: grpo
model_name_or_path: llama
dataset_name: rows.jsonl
reward_funcs: [mine.reward]
use_peft: true
lora_r: 2
bf16: false
learning_rate: 0.01
num_generations: 2
per_device_train_batch_size: 4
max_completion_length: 6
max_steps: 3
logging_steps: 1
";

/// A run of three steps, whose reward is `reward` in a module with this source.
pub fn sandbox(source: &str) -> Sandbox {
    let sandbox = Sandbox::offline();
    sandbox.copy(fixture("models/llama"), "llama");
    let row = |at: usize| {
        let prompt = [json!({"role": "user", "content": format!("Say {at}")})];
        json!({"prompt": prompt, "answer": at, "tags": {"odd": at % 2 == 1}}).to_string() + "\n"
    };
    sandbox.write("rows.jsonl", String::from_iter((0..8).map(row)));
    sandbox.write("config.yaml", CONFIG);
    sandbox.write("mine.py", source);
    sandbox
}

/// The run's command, with the tests' Python as the active virtual environment's.
fn grpo(sandbox: &Sandbox, output: &str, settings: &str) -> Command {
    let python = crate::support::python();
    let environment = std::path::Path::new(python.get_program())
        .ancestors()
        .nth(2);
    let mut command = command(sandbox, output, settings);
    command.env("VIRTUAL_ENV", environment.unwrap());
    command
}

/// The mean reward of each step of a run with a reward model and a rule.
fn by_model(sandbox: &Sandbox, output: &str, settings: &str) -> Vec<f64> {
    let rewards = "reward_model_name_or_path=judge reward_funcs=length_reward(target=3) \
                   reward_weights=[1,0] max_steps=2 model_name_or_path=qwen2";
    let mut command = command(sandbox, output, &format!("{rewards} {settings}"));
    run(command.env("XLA_FLAGS", crate::support::QUICK_TO_COMPILE)).succeeds();
    let rows = Metrics::read(sandbox.path(output)).train;
    let means = column(&rows, "rewards/judge/mean");
    assert_close(&means, &column(&rows, "reward"));
    assert!(column(&rows, "grad_norm").iter().all(|&norm| norm > 0.0));
    means
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    let is_close = (found.iter().zip(expected)).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(
        is_close && found.len() == expected.len(),
        "{found:?} is not {expected:?}"
    );
}

fn with_judge() -> Sandbox {
    let sandbox = sandbox("");
    sandbox.copy(fixture("models/qwen2"), "qwen2");
    sandbox.copy(fixture("models/heads/qwen2_1"), "judge");
    sandbox
}

#[test]
fn a_reward_model_trains_alike_on_every_mesh() {
    let sandbox = with_judge();
    let alone = by_model(&sandbox, "alone", "");
    let meshes = [
        "3 tensor_parallelism=3",
        "2 fsdp_parallelism=2 per_device_train_batch_size=2",
        "2 context_parallelism=2",
        "2 per_device_train_batch_size=2",
    ];
    let count = if tests_every_mesh() { meshes.len() } else { 2 };
    for (at, mesh) in meshes[..count].iter().enumerate() {
        let settings = format!("--devices {mesh}");
        assert_close(&by_model(&sandbox, &format!("mesh{at}"), &settings), &alone);
    }

    let not_one = "reward_model_name_or_path=llama reward_funcs=valid_json";
    run(&mut command(&sandbox, "refused", not_one)).fails_with(&["not a reward model"]);
}

#[test]
#[cfg(feature = "pjrt")]
#[ignore = "needs a PJRT plugin"]
fn a_reward_model_shares_the_pjrt_backend() {
    let sandbox = with_judge();
    let sharded = "backend=pjrt --devices 2 fsdp_parallelism=2 per_device_train_batch_size=2";
    let expected = by_model(&sandbox, "cpu", "");
    assert_close(&by_model(&sandbox, "pjrt", sharded), &expected);
}
