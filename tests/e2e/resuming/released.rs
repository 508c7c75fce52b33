//! Runs and token shards that the last release wrote (`scripts/fixtures/released_runs.sh`).

use std::process::Command;

use super::checkpoints;
use crate::support::{Metrics, Sandbox, column, fixture, json_lines, read_json, read_text, run};

const UNCHANGED: [&str; 4] = [
    "lora-finished",
    "lora-interrupted",
    "full-finished",
    "full-interrupted",
];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::offline();
    sandbox.copy(fixture("released-runs"), "");
    sandbox.copy(fixture("checkpoint-format-1/llama"), "llama");
    sandbox
}

fn command(sandbox: &Sandbox, name: &str, settings: &str) -> Command {
    let line = format!("train --config {name}.yaml output_dir={name} {settings}");
    let mut command = sandbox.command();
    command.args(line.split_whitespace());
    command
}

/// A run's losses, and the losses that the released binary logged when it resumed the same folder.
fn losses(sandbox: &Sandbox, name: &str) -> [Vec<f64>; 2] {
    let expected = json_lines(&read_text(sandbox.path(format!("{name}.metrics.jsonl"))));
    [Metrics::read(sandbox.path(name)).train, expected].map(|rows| column(&rows, "loss"))
}

#[track_caller]
fn assert_goes_on_as_released(sandbox: &Sandbox, name: &str, command: &mut Command) {
    let log = run(command).succeeds().stderr;
    assert!(log.contains("Resuming from"), "{log}");
    let [found, expected] = losses(sandbox, name);
    let is_close = |(found, expected): (&f64, &f64)| (found - expected).abs() < 1e-5 * expected;
    assert!(
        found.len() == 16 && found.iter().zip(&expected).all(is_close),
        "{name}: {found:?} against {expected:?}"
    );
}

#[test]
fn released_runs_resume_with_the_releases_losses() {
    let sandbox = sandbox();
    for name in ["lora-finished", "full-finished"] {
        let log = run(&mut command(&sandbox, name, "max_steps=4")).succeeds();
        assert!(log.stderr.contains("already finished"), "{}", log.stderr);
    }
    for name in UNCHANGED {
        assert_goes_on_as_released(&sandbox, name, &mut command(&sandbox, name, ""));
    }
}

#[test]
fn released_runs_resume_on_several_ranks() {
    for mesh in [
        "--devices 2",
        "--devices 3 fsdp_parallelism=-1",
        "--devices 4 context_parallelism=2",
        "--nodes 2 --local --devices 2 fsdp_parallelism=2",
    ] {
        let sandbox = sandbox();
        for name in ["lora-interrupted", "full-interrupted"] {
            assert_goes_on_as_released(&sandbox, name, &mut command(&sandbox, name, mesh));
        }
    }
}

#[test]
fn released_results_and_checkpoints_export_and_report() {
    let sandbox = sandbox();
    for name in UNCHANGED {
        let model = match name.ends_with("finished") {
            true => name.to_owned(),
            false => format!("{name}/checkpoint-{}", checkpoints(&sandbox.path(name))[0]),
        };
        // The fixture's adapter names its base model by an absolute path that does not exist here.
        let config = sandbox.path(&model).join("adapter_config.json");
        if config.exists() {
            let mut adapter = read_json(&config);
            adapter["base_model_name_or_path"] = "llama".into();
            sandbox.write(config, adapter.to_string());
        }
        let out = format!("{name}-exported");
        sandbox.ft(["export", &model, &out]).succeeds();
        assert!(sandbox.path(out).join("model.safetensors").exists());

        sandbox.ft(["report", name]).succeeds();
        let page = read_text(sandbox.path(name).join("report.html"));
        assert!(page.contains("<svg") && page.contains("lr_scheduler_type"));
    }
}

#[test]
fn a_released_run_that_printed_the_date_resumes_in_any_time_zone() {
    for zone in ["Etc/GMT+12", "Etc/GMT-14"] {
        let sandbox = sandbox();
        let mut command = command(&sandbox, "dated", "");
        assert_goes_on_as_released(&sandbox, "dated", command.env("TZ", zone));
    }
}

#[test]
fn a_checkpoint_that_lacks_rows_for_new_tokens_is_refused_before_the_run_is_changed() {
    let sandbox = sandbox();
    let markers: String = (0..20).map(|n| format!("<|marker{n}|>")).collect();
    let template = format!("{{% for m in messages %}}{{{{ m.content }}}}{markers}{{% endfor %}}");
    std::fs::write(sandbox.path("new.jinja"), template).unwrap();
    std::fs::write(sandbox.path("text.jsonl"), r#"{"text": "abc"}"#).unwrap();
    let train = |settings: &str| {
        let line = format!(
            "train model_name_or_path=llama dataset_name=text.jsonl chat_template_path=new.jinja \
             output_dir=run {settings}"
        );
        run(sandbox.command().args(line.split_whitespace()))
    };
    train("max_steps=1 train_chat_markers=false").succeeds();
    let record = || read_text(sandbox.path("run/ft-run.json"));
    let before = record();
    train("max_steps=2").fails_with(&["embed_tokens", "train_chat_markers=false"]);
    assert_eq!(record(), before);
}

#[test]
fn a_released_run_whose_labels_have_changed_says_how_to_resume() {
    let (sandbox, name) = (sandbox(), "system-column");
    let step = checkpoints(&sandbox.path(name))[0];
    // The released binary ignored the `system` column, so the same rows tokenise differently here.
    let refused = run(&mut command(&sandbox, name, ""));
    assert_eq!(refused.code, Some(2));
    refused.fails_with(&["may label the same rows", "resume_relabelled=true"]);

    run(&mut command(&sandbox, name, "resume_relabelled=true")).succeeds();
    let [found, released] = losses(&sandbox, name);
    assert_eq!((found.len(), &found[..step]), (16, &released[..step]));
    assert!((found[step] - released[step]).abs() > 1e-4);

    // `resume_relabelled` applies only to a run saved under older labelling rules. This run has
    // been saved under the current ones, so other data is refused.
    let other = "resume_relabelled=true dataset_name=chats.jsonl max_steps=17";
    run(&mut command(&sandbox, name, other)).fails_with(&["other data", "undo the change"]);
}
