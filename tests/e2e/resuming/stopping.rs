//! Runs that are killed or signalled.

use std::fs;

use super::{
    Running, WEIGHTS, after_shell, assert_same, checkpoints, command, resumes, rows, sandbox,
    signal, survives_random_kills, train,
};
use crate::support::{Metrics, Sandbox, column, fixture, read_text};

/// The number of lines in `run/metrics.jsonl` so far.
fn logged(sandbox: &Sandbox) -> usize {
    fs::read_to_string(sandbox.path("run/metrics.jsonl")).map_or(0, |text| text.lines().count())
}

/// Trains into `run`, sends SIGTERM once `holds` is true, and returns the steps of the checkpoints.
#[track_caller]
fn stop_once(sandbox: &Sandbox, settings: &str, holds: impl FnMut() -> bool) -> Vec<usize> {
    let mut running = Running::start(&mut command(sandbox, "run", settings));
    running.until(holds);
    signal(running.0.id(), "TERM");
    assert_eq!(running.0.wait().unwrap().code(), Some(143));
    checkpoints(&sandbox.path("run"))
}

#[test]
fn a_run_killed_at_random_moments_ends_bit_for_bit_with_each_step_once() {
    let settings =
        "save_steps=2 save_total_limit=2 eval_strategy=steps eval_steps=5 test_split_size=2";
    let sandbox = sandbox();
    survives_random_kills(&sandbox, settings, 8, [22, 24]);
    let steps = column(&Metrics::read(sandbox.path("whole")).train, "step");
    assert_eq!(steps, Vec::from_iter((1..=24).map(f64::from)));
}

#[test]
#[cfg(unix)]
fn a_signal_finishes_the_step_and_saves_while_a_second_process_is_refused() {
    let sandbox = sandbox();
    let endless =
        "lr_scheduler_type=constant max_steps=1000000 save_strategy=no save_only_model=true";
    let mut reached = 0;
    for (name, status) in [("TERM", 143), ("INT", 130), ("HUP", 129)] {
        let mut running = Running::start(&mut command(&sandbox, "run", endless));
        running.until(|| logged(&sandbox) > reached + 2);
        train(&sandbox, "run", endless).fails_with(&["another run is using it"]);
        signal(running.0.id(), name);
        assert_eq!(running.0.wait().unwrap().code(), Some(status));
        reached = logged(&sandbox);
        assert_eq!(checkpoints(&sandbox.path("run")).last(), Some(&reached));
        assert!(!sandbox.path("run").join(WEIGHTS).exists());
    }
    train(&sandbox, "whole", &format!("{endless} max_steps={reached}")).succeeds();
    assert_same(&sandbox, &format!("run/checkpoint-{reached}"), "whole");
}

#[test]
#[cfg(unix)]
fn a_hangup_is_ignored_under_nohup() {
    let sandbox = sandbox();
    let ft = command(&sandbox, "run", "max_steps=1000000");
    let mut running = Running::start(&mut after_shell(&sandbox, "trap '' HUP", ft));
    running.until(|| logged(&sandbox) > 0);
    signal(running.0.id(), "HUP");
    let reached = logged(&sandbox);
    running.until(|| logged(&sandbox) > reached + 5);
}

#[test]
#[cfg(unix)]
fn a_signal_cuts_an_evaluation_short_and_the_resumed_run_makes_up_for_it() {
    for devices in ["", "--devices 2"] {
        let sandbox = sandbox();
        sandbox.write("rows.jsonl", rows(4010));
        let settings = format!(
            "max_steps=2 eval_strategy=steps eval_steps=2 test_split_size=4000 \
             load_best_model_at_end=true micro_batch_tokens=128 {devices}"
        );
        assert_eq!(
            stop_once(&sandbox, &settings, || logged(&sandbox) == 2),
            [2]
        );
        assert!(Metrics::read(sandbox.path("run")).eval.is_empty());
        resumes(&sandbox, "run", &settings, 2);
        train(&sandbox, "whole", &settings).succeeds();
        assert_same(&sandbox, "run", "whole");
    }
}

#[test]
#[cfg(unix)]
fn a_signal_cuts_sampling_short_before_the_first_step_and_after_the_last() {
    let sandbox = sandbox();
    let settings = "max_steps=3 save_strategy=no eval_on_start=true test_split_size=2";
    let prompts = ["the"; 20_000].join(",");
    let slow = format!("{settings} sample_max_new_tokens=200 sample_prompts=[{prompts}]");
    assert_eq!(stop_once(&sandbox, &slow, || logged(&sandbox) == 1), [0]);
    resumes(&sandbox, "run", settings, 0);
    train(&sandbox, "whole", settings).succeeds();
    assert_same(&sandbox, "run", "whole");

    fs::remove_dir_all(sandbox.path("run")).unwrap();
    train(
        &sandbox,
        "run",
        "max_steps=1 eval_on_start=true test_split_size=2",
    )
    .succeeds();
    let result = || fs::read(sandbox.path("run").join(WEIGHTS)).unwrap();
    let short = result();
    assert_eq!(stop_once(&sandbox, &slow, || result() != short), [1, 3]);
    resumes(&sandbox, "run", settings, 3);
    assert_same(&sandbox, "run", "whole");
}

#[test]
#[cfg(unix)]
fn an_image_that_vanishes_ends_the_run_with_a_checkpoint() {
    for devices in ["", "--devices 2"] {
        let sandbox = sandbox().with_models();
        let endless = format!(
            "model_name_or_path=paligemma dataset_name=data/captions max_steps=1000000 \
             save_strategy=no {devices}"
        );
        let log = fs::File::create(sandbox.path("log")).unwrap();
        let mut ft = command(&sandbox, "run", &endless);
        let mut running = Running(ft.stderr(log).spawn().unwrap());
        running.until(|| logged(&sandbox) > 0);
        fs::remove_file(sandbox.path("data/pictures/3.png")).unwrap();
        let status = running.0.wait().unwrap().code();
        let (log, reached) = (read_text(sandbox.path("log")), logged(&sandbox));
        let saved = format!("saved checkpoint-{reached}");
        assert!(
            status == Some(2) && log.contains("3.png") && log.contains(&saved),
            "{log}"
        );

        sandbox.copy(fixture("models/data/pictures"), "data/pictures");
        let steps = stop_once(&sandbox, &endless, || logged(&sandbox) > reached);
        assert_eq!((steps.len(), steps[0]), (2, reached));
    }
}

#[test]
#[cfg(unix)]
fn a_signal_removes_the_hidden_folder_of_an_export_or_of_shards() {
    let sandbox = sandbox();
    // A FIFO in place of the weights blocks the export after it has created its temporary folder.
    sandbox.copy(sandbox.path("llama"), "stuck");
    fs::remove_file(sandbox.path("stuck/model.safetensors")).unwrap();
    let mut mkfifo = sandbox.enter(std::process::Command::new("mkfifo"));
    crate::support::run(mkfifo.arg("stuck/model.safetensors")).succeeds();
    sandbox.write("long.txt", "the otters swim\n".repeat(2_000_000));
    let tokenize =
        "tokenize --out out model_name_or_path=llama dataset_name=long.txt --shard-tokens 100";
    for (line, name, status) in [
        ("export stuck out", "INT", 130),
        ("export stuck out.gguf", "HUP", 129),
        (tokenize, "TERM", 143),
    ] {
        let entries = || sandbox.path("").read_dir().unwrap().count();
        let before = entries();
        let mut running = Running::start(sandbox.command().args(line.split(' ')));
        running.until(|| entries() > before);
        signal(running.0.id(), name);
        assert_eq!(running.0.wait().unwrap().code(), Some(status));
        assert_eq!(entries(), before, "{line}");
    }
}
