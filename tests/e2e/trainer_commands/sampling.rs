//! `ft grpo`, `ft rloo` and `ft distillation`.

use std::fs;

use super::{assert_has, ft, sandbox};
use crate::support::{Metrics, column, read_json, read_text};

const PROMPTS: &str = "model_name_or_path=llama dataset_name=builtin:dates \
    dataset_train_split=train[:32] dataset_test_split=test[:4] max_completion_length=6";
/// Rewards that differ between the completions of a model with random weights.
const REWARDS: &str =
    "reward_funcs=[regex_match(pattern='e',name='e'),regex_match(pattern='t',name='t')]";

#[test]
fn a_run_shows_its_rewards_and_keeps_its_groups_when_it_goes_on() {
    let sandbox = sandbox();
    let run = format!(
        "grpo {PROMPTS} {REWARDS} output_dir=run bf16=false logging_steps=1 num_generations=4 \
         eval_strategy=steps eval_on_start=true log_completions=true num_completions_to_print=3 \
         metric_for_best_model=rewards/t/mean"
    );
    let printed = ft(&sandbox, &format!("{run} max_steps=2"));
    assert_has(
        &printed.stderr,
        &[
            "Sampling: 2 prompts × 4 completions",
            "step 2/2  reward ",
            "eval reward ",
        ],
    );
    assert_eq!(printed.stderr.matches("  advantage ").count(), 2 * 3);
    assert_has(
        &printed.stdout,
        &["Reward  ", "\n  t  ", " before, ", "Completion length"],
    );

    ft(&sandbox, &format!("{run} max_steps=3"));
    let groups = read_json(sandbox.path("run/report.json"))["groups"].take();
    assert_eq!(column(groups.as_array().unwrap(), "step"), [1.0, 2.0, 3.0]);
    let files = fs::read_dir(sandbox.path("run/completions")).unwrap();
    assert_eq!(files.count(), 3 + 4);
    fs::remove_file(sandbox.path("run/report.html")).unwrap();
    ft(&sandbox, "report run");
    assert_has(
        &read_text(sandbox.path("run/report.html")),
        &[
            "<h3>Reward from e",
            "<h3>Entropy",
            "<h3>Truncated",
            "<h3>No advantage",
            "<b>Step 1<",
        ],
    );

    for (change, expected) in [
        ("temperature=0.5", "temperature was 1, and is now 0.5"),
        (
            "output_dir=b num_generations=3",
            "not a multiple of num_generations=3",
        ),
        (
            "output_dir=b metric_for_best_model=rewards/x/mean",
            "names no reward",
        ),
        ("output_dir=b reward_funcs=[]", "needs a reward"),
    ] {
        let ended = sandbox.ft(format!("{run} max_steps=4 {change}").split_whitespace());
        assert_eq!(ended.code, Some(2), "{change}");
        ended.fails_with(&[expected]);
    }
}

#[test]
fn a_run_that_learns_nothing_says_why() {
    let sandbox = sandbox();
    let run = "reward_funcs=exact_match max_completion_length=1 max_steps=10 save_strategy=no";
    let printed = ft(&sandbox, &format!("rloo {PROMPTS} {run}"));
    assert_has(
        &printed.stderr,
        &["all had the same reward", "were cut off"],
    );
}

/// The flags are those of TRL's example scripts and its docs. The model, the data and the rewards
/// that go with the data are changed, and the runs are shortened.
#[test]
fn trls_example_command_lines_run() {
    let examples = [
        "grpo --config example.yaml",
        "rloo --num_processes 2 --accelerate_config zero2",
        "grpo --num_generations 32 --per_device_train_batch_size 32 --use_peft --log_completions \
         --use_transformers_continuous_batching",
        "grpo --learning_rate 1e-5 --dtype bfloat16 --use_vllm --vllm_mode colocate --use_peft \
         --lora_target_modules q_proj, v_proj --log_completions",
        "grpo --learning_rate 1e-5 --dtype bfloat16 --use_peft --lora_target_modules q_proj, v_proj \
         --log_completions --per_device_train_batch_size 8 --num_generations 8 \
         --importance_sampling_level sequence --epsilon 3e-4 --epsilon_high 4e-4 --beta 0.0 \
         --loss_type grpo --gradient_accumulation_steps 2 --steps_per_generation 8",
        "rloo --learning_rate 1e-5 --dtype bfloat16 --use_vllm --vllm_mode colocate --use_peft \
         --lora_target_modules q_proj, v_proj --log_completions",
        "distillation --learning_rate 2e-5 --per_device_train_batch_size 4 \
         --gradient_accumulation_steps 8 --num_train_epochs 1",
        "distillation --learning_rate 2e-4 --per_device_train_batch_size 4 \
         --gradient_accumulation_steps 8 --num_train_epochs 1 --use_peft --lora_r 64 --lora_alpha 16",
    ];
    let sandbox = sandbox();
    let config = "num_processes: 2\naccelerate_config: zero3\n";
    sandbox.write("example.yaml", config);
    let tuning = "max_steps=2 learning_rate=1e-2 output_dir=teacher dataset_name=builtin:dates";
    ft(
        &sandbox,
        &format!("train model_name_or_path=llama {tuning}"),
    );
    for (index, example) in examples.iter().enumerate() {
        let feedback = match example.starts_with("distillation") {
            true => "--teacher_model_name_or_path teacher",
            false => REWARDS,
        };
        let own = format!("{PROMPTS} {feedback} --max_steps 1 --output_dir run-{index}");
        ft(&sandbox, &format!("{example} {own}"));
        let steps = Metrics::read(sandbox.path(format!("run-{index}"))).train;
        assert!(column(&steps, "grad_norm")[0] > 0.0, "{example}");
    }
}

#[test]
fn the_help_and_a_dry_run_show_each_trainers_own_keys() {
    let sandbox = sandbox();
    let teacher = "teacher_model_name_or_path=llama";
    for (trainer, feedback, own, other) in [
        ("grpo", REWARDS, "loss_type=dapo", "teacher_model"),
        ("rloo", REWARDS, "num_generations=2", "scale_rewards"),
        ("distillation", teacher, "beta=1", "reward_funcs"),
    ] {
        let help = ft(&sandbox, &format!("{trainer} --help")).stdout;
        assert_has(&help, &[own, "--nodes"]);
        let dry_run = ft(
            &sandbox,
            &format!("{trainer} {PROMPTS} {feedback} --dry-run"),
        )
        .stdout;
        assert_has(&dry_run, &["max_completion_length: 6\n"]);
        assert!(!dry_run.contains(&format!("\n{other}")), "{dry_run}");
    }
}
