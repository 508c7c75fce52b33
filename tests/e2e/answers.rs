//! Generated answers as the measure of a run: the best checkpoint, normalisation and classes.

use std::fs;

use serde_json::{Value, json};

use crate::resuming::{WEIGHTS, assert_same, resumes, rewind, sandbox, train};
use crate::support::{Metrics, Sandbox, column, read_text};

const PROMPTS: [&str; 4] = ["the otter", "a newt", "the mill", "5 paints"];
const SETTINGS: &str = "dataset_name=labels bf16=false lora_r=8 lora_dropout=0 \
    lora_target_modules=all-linear lora_modules_to_save=lm_head lr_scheduler_type=constant \
    global_batch_size=4 max_steps=200 sample_max_new_tokens=4 eval_strategy=steps eval_steps=4 \
    save_steps=4 early_stopping_patience=5 load_best_model_at_end=true";

fn write_rows(sandbox: &Sandbox, path: &str, answers: [&str; 4]) {
    let row = |(prompt, answer)| format!("{}\n", json!({"prompt": prompt, "completion": answer}));
    let rows = PROMPTS.into_iter().zip(answers).map(row);
    sandbox.write(path, String::from_iter(rows));
}

/// A sandbox whose held-out rows are its training rows, so that a model can get them all right.
fn labelled(answers: [&str; 4]) -> Sandbox {
    let sandbox = sandbox();
    write_rows(&sandbox, "labels/train.jsonl", answers);
    write_rows(&sandbox, "labels/test.jsonl", answers);
    sandbox
}

#[test]
fn exact_match_chooses_the_result_also_after_a_resume_and_on_two_ranks() {
    let sandbox = labelled([" maps", " roof", " maps", " roof"]);
    let settings = format!("{SETTINGS} metric_for_best_model=exact_match");
    let summary = train(&sandbox, "whole", &settings).succeeds().stdout;
    assert!(summary.contains("0.0% before, 100.0% after"), "{summary}");

    // The loss goes on falling after the first perfect score, which no later one can beat.
    let eval = Metrics::read(sandbox.path("whole")).eval;
    let [scores, losses] = ["eval_exact_match", "eval_loss"].map(|key| column(&eval, key));
    let best = scores.iter().position(|&score| score == 1.0).unwrap();
    assert_eq!((scores[0], scores.len()), (0.0, best + 6));
    assert!(losses[best + 5] < losses[best]);
    let weights = |folder: &str| fs::read(sandbox.path(folder).join(WEIGHTS)).unwrap();
    assert!(weights("whole") == weights(&format!("whole/checkpoint-{}", 4 * best)));
    let page = read_text(sandbox.path("whole/report.html"));
    assert!(page.contains(&format!("answers at step {}<", 4 * best)));

    rewind(&sandbox, "whole", "resumed", 4 * best + 8);
    let changed = format!("{settings} eval_answer_normalization=case");
    train(&sandbox, "resumed", &changed).fails_with(&["eval_answer_normalization was strip"]);
    resumes(&sandbox, "resumed", &settings, 4 * best + 8);
    assert_same(&sandbox, "resumed", "whole");

    if cfg!(target_os = "linux") {
        train(&sandbox, "ranks", &format!("{settings} --devices 2")).succeeds();
        let eval = Metrics::read(sandbox.path("ranks")).eval;
        assert_eq!(column(&eval, "eval_exact_match"), scores);
    }
}

#[test]
fn classes_are_scored_by_ft_eval_and_runs_are_compared_by_ft_report() {
    let sandbox = labelled([" maps", " roof", " maps", " roof"]);
    let settings = format!("{SETTINGS} metric_for_best_model=macro_f1");
    train(&sandbox, "long", &settings).succeeds();
    train(&sandbox, "short", "max_steps=1").succeeds();

    // The model answers maps, roof, maps and roof.
    write_rows(&sandbox, "new.jsonl", [" Maps", " Roof", " Roof", " Roof"]);
    let evaluate = |more: &str| {
        let words = format!("eval long dataset_name=new.jsonl {more}");
        sandbox.ft(words.split_whitespace()).succeeds().stdout
    };
    let strict: Value = serde_json::from_str(&evaluate("--json")).unwrap();
    assert_eq!(strict["eval_macro_f1"], 0.0);
    assert_eq!(strict["classes"][1]["generated"], json!([0, 0, 3]));
    let printed = evaluate("eval_answer_normalization=case");
    let tables = "Exact match       75% (3/4)
Macro F1          73.3%

Class  Precision  Recall     F1  Support
maps       50.0%  100.0%  66.7%        1
roof      100.0%   66.7%  80.0%        3

Expected \\ generated  maps  roof  (other)
maps                     1     0        0
roof                     1     2        0
";
    assert!(printed.contains(tables), "{printed}");

    let table = sandbox.ft(["report", "long", "short"]).succeeds().stderr;
    let rows = Vec::from_iter(table.lines().map(|line| {
        let cells = line.split("  ").map(str::trim);
        Vec::from_iter(cells.filter(|cell| !cell.is_empty()))
    }));
    let expected = [
        ["Run", "long", "short"],
        ["Exact match", "100%", "–"],
        ["lora_r", "8", "2"],
    ];
    assert!(
        expected.iter().all(|row| rows.contains(&row.into())),
        "{table}"
    );
    assert!(!table.contains("VQA") && !table.contains("learning_rate"));
}

#[test]
fn a_metric_that_the_rows_cannot_give_is_refused_before_the_first_step() {
    let sandbox = labelled([" maps", " roof", " mill", " newt"]);
    for metric in ["macro_f1", "vqa_accuracy"] {
        let setting = format!("metric_for_best_model={metric}");
        train(&sandbox, metric, &format!("{SETTINGS} {setting}")).fails_with(&[&setting, "needs"]);
        assert!(Metrics::read(sandbox.path(metric)).train.is_empty());
    }
}
