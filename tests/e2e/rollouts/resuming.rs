//! A run that stops anywhere in a generation batch ends bit for bit as an unbroken one.

use std::fs;

use super::{DISTILLATION, EVALUATES, sandbox};
use crate::resuming::{
    Running, assert_same, checkpoints, command, resumes, rewind, signal, survives_random_kills,
    train,
};
use crate::support::{Metrics, column, read_json, run};

#[test]
fn a_run_killed_at_random_moments_ends_bit_for_bit() {
    let sandbox = sandbox(9);
    let settings = format!(
        "{EVALUATES} num_train_epochs=2 save_steps=1 save_total_limit=2 logging_steps=2 \
         lora_dropout=0.1"
    );
    survives_random_kills(&sandbox, &settings, 5, [11, 12]);
    let rows = Metrics::read(sandbox.path("whole")).train;
    assert!(column(&rows, "kl").iter().all(|&kl| kl > 0.0));
}

#[test]
fn each_trainer_resumes_from_each_step_of_a_generation_batch() {
    let variants = [
        "use_peft=false sync_ref_model=true ref_model_sync_steps=2 use_adaptive_entropy=true \
         entropy_coef=0.01 entropy_target=9",
        // Step 2 ends one generation batch and begins the next.
        "trainer=rloo use_peft=false steps_per_generation=3 num_iterations=1",
        "",
    ];
    for variant in variants {
        let sandbox = sandbox(9);
        if variant.is_empty() {
            sandbox.write(
                "config.yaml",
                DISTILLATION.replace("path: llama\nd", "path: mistral\nd"),
            );
        }
        let settings = format!("max_steps=4 save_steps=1 logging_steps=3 {variant}");
        train(&sandbox, "whole", &settings).succeeds();
        for step in 1..=3 {
            let output = format!("from{step}");
            rewind(&sandbox, "whole", &output, step);
            let buffer = sandbox.path(format!("{output}/checkpoint-{step}/rollouts.json"));
            assert_eq!(buffer.exists(), step < 3 && !variant.is_empty());
            resumes(&sandbox, &output, &settings, step);
            assert_same(&sandbox, &output, "whole");
        }
    }
}

#[test]
fn a_checkpoint_whose_completions_are_damaged_is_passed_over() {
    let (sandbox, settings) = (sandbox(6), "max_steps=4 save_steps=1");
    train(&sandbox, "whole", settings).succeeds();
    rewind(&sandbox, "whole", "run", 2);
    let path = sandbox.path("run/checkpoint-2/rollouts.json");
    let mut saved = read_json(&path);
    saved[5]["experience"]["advantage"] = 7.into();
    fs::write(path, saved.to_string()).unwrap();
    resumes(&sandbox, "run", settings, 1);
    assert_same(&sandbox, "run", "whole");
}

#[test]
#[cfg(unix)]
fn a_signal_abandons_the_sampling_and_saves_the_last_step() {
    // The evaluation after step 1 takes minutes, since its completions are decoded one at a time.
    let settings = format!(
        "{EVALUATES} eval_steps=1 num_generations_eval=50000 per_device_eval_batch_size=50000 \
         max_num_seqs=1 min_completion_length=8"
    );
    let sandbox = sandbox(6);
    let mut running = Running::start(&mut command(&sandbox, "run", &settings));
    running.until(|| fs::metadata(sandbox.path("run/metrics.jsonl")).is_ok_and(|it| it.len() > 0));
    signal(running.0.id(), "TERM");
    assert_eq!(running.0.wait().unwrap().code(), Some(143));
    assert_eq!(checkpoints(&sandbox.path("run")), [1]);
    assert!(sandbox.path("run/checkpoint-1/rollouts.json").exists());
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs Python"]
fn a_reward_that_fails_on_one_rank_stops_both_and_the_run_resumes_exactly() {
    let sandbox = sandbox(9);
    // Only the second rank's share of the second generation batch fails. Step 2 begins with the first.
    let reward = "
import os

def odd(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1 and not trainer_state.is_world_process_zero:
        assert os.path.exists('mended'), 'the judge is away'
    return [sum(ids) % 5 for ids in completion_ids]
";
    sandbox.write("judge.py", reward);
    let python = std::env::var("FT_TEST_PYTHON").unwrap();
    let settings = format!(
        "--devices 2 per_device_train_batch_size=2 num_iterations=1 reward_funcs=judge.odd \
         max_steps=4 python={python}"
    );
    let failed = run(&mut command(&sandbox, "run", &settings));
    failed.fails_with(&[
        "odd",
        "Traceback",
        "the judge is away",
        "saved checkpoint-1",
    ]);
    sandbox.write("mended", "");
    resumes(&sandbox, "run", &settings, 1);
    train(&sandbox, "whole", &settings).succeeds();
    assert_same(&sandbox, "run", "whole");
}
