//! The part of GRPO, RLOO and distillation that samples: its schedule, meshes, checkpoints and plans.

mod commands;
#[cfg(target_os = "linux")]
mod meshes;
mod resuming;

use crate::resuming::train;
use crate::support::{Metrics, Sandbox, column};

/// A generation batch has three groups and lasts for three steps, which divide it in two ways.
const CONFIG: &str = r#"
trainer: grpo
model_name_or_path: llama
dataset_name: rows.jsonl
reward_funcs: ["regex_match(pattern='^.{0,9}[a-m]$')", "regex_match(pattern='e.*t', name='pair')"]
use_peft: true
lora_r: 2
learning_rate: 0.01
adam_epsilon: 1e-3
bf16: false
dtype: float32
num_generations: 4
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
steps_per_generation: 3
num_iterations: 2
beta: 0.1
max_completion_length: 8
num_train_epochs: 1
logging_steps: 1
"#;
const DISTILLATION: &str = "
trainer: distillation
model_name_or_path: llama
teacher_model_name_or_path: llama
dataset_name: rows.jsonl
use_peft: true
per_device_train_batch_size: 4
max_completion_length: 8
logging_steps: 1
";
const EVALUATES: &str = "eval_strategy=steps eval_steps=4 test_split_size=3";

/// The tiny models, the config, and this many prompts.
fn sandbox(prompts: usize) -> Sandbox {
    let sandbox = Sandbox::offline().with_models();
    let row = |index: usize| {
        let prompt = format!("the {index} otters ").repeat(1 + index % 3);
        format!("{{\"prompt\": \"{prompt}\"}}\n")
    };
    sandbox.write("rows.jsonl", String::from_iter((0..prompts).map(row)));
    sandbox.write("config.yaml", CONFIG);
    sandbox
}

#[test]
fn a_reward_for_tags_that_are_special_tokens_is_warned_of() {
    let settings = "additional_special_tokens=[<think>,</think>,<stop>] eos_token=<stop> \
                    reward_funcs=think_format_reward max_steps=1";
    let printed = train(&sandbox(3), "run", settings).succeeds();
    for warning in ["not see <think> </think>. ", "all had the same reward"] {
        assert!(printed.stderr.contains(warning), "{}", printed.stderr);
    }
}

/// The figures are those of TRL's `GRPOTrainer` on seven prompts, with completions of one length.
#[test]
fn generation_batches_and_epochs_follow_trl_in_every_ratio() {
    let sandbox = sandbox(7);
    // Accumulation, `steps_per_generation` and `num_iterations`. Then the batches in an epoch, and after
    // each step the batches that were trained on and the prompts that were sampled for.
    let cases: [(_, f64, &[(u8, u8)]); 4] = [
        ([4, 3, 1], 6.0, &[(4, 6), (6, 6), (10, 12), (12, 12)]),
        (
            [3, 1, 2],
            14.0,
            &[(3, 2), (6, 3), (9, 5), (12, 6), (14, 7), (17, 9)],
        ),
        (
            [2, 3, 2],
            12.0,
            &[(2, 3), (4, 3), (6, 3), (8, 6), (10, 6), (12, 6), (14, 9)],
        ),
        (
            [1, 2, 1],
            6.0,
            &[(1, 2), (2, 2), (3, 4), (4, 4), (5, 6), (6, 6), (7, 8)],
        ),
    ];
    sandbox.write("rows.jsonl", "{\"prompt\": \"the\"}\n".repeat(7));
    for (run, ([accumulation, batches, iterations], per_epoch, steps)) in (0..).zip(cases) {
        let settings = format!(
            "gradient_accumulation_steps={accumulation} steps_per_generation={batches} \
             num_iterations={iterations} max_steps={} min_completion_length=8",
            steps.len()
        );
        let output = format!("run{run}");
        train(&sandbox, &output, &settings).succeeds();
        let rows = Metrics::read(sandbox.path(output)).train;
        let (epochs, tokens) = (column(&rows, "epoch"), column(&rows, "num_tokens"));
        assert_eq!(rows.len(), steps.len());
        let (per_prompt, mut before) = (tokens[0] / f64::from(steps[0].1), 0);
        for (step, &(trained, sampled)) in steps.iter().enumerate() {
            assert!((epochs[step] - f64::from(trained) / per_epoch).abs() < 1e-12);
            assert_eq!(tokens[step], per_prompt * f64::from(sampled), "{settings}");
            let length = rows[step]["completions/min_length"].as_f64();
            assert_eq!(length, (sampled > before).then_some(8.0));
            before = sampled;
        }
    }
}
