//! `ft data`.

#[cfg(target_os = "linux")]
mod labelled;
mod memory;

use std::fs;

use serde_json::json;

use crate::support::{Printed, Sandbox, fixture, json_lines, run};

/// A sandbox with a tiny model's config and tokenizer (no weights), and `rows` in rows.jsonl.
fn sandbox(rows: &str) -> Sandbox {
    let sandbox = Sandbox::offline();
    let model = sandbox.copy(fixture("models/llama"), "model");
    fs::remove_file(model.join("model.safetensors")).unwrap();
    sandbox.write("rows.jsonl", rows);
    sandbox
}

const COMMAND: [&str; 3] = [
    "data",
    "model_name_or_path=model",
    "dataset_name=rows.jsonl",
];

fn data(sandbox: &Sandbox, more: &[&str]) -> Printed {
    sandbox.ft(COMMAND.iter().chain(more)).succeeds()
}

#[test]
fn json_has_one_unshifted_example_a_line_in_file_order() {
    let rows = "{\"input_ids\": [9, 8], \"labels\": [-100, 8]}\n{\"input_ids\": [5, 6, 7]}\n";
    let expected = [
        json!({"input_ids": [9, 8], "labels": [-100, 8]}),
        json!({"input_ids": [5, 6, 7], "labels": [5, 6, 7]}),
    ];
    for more in ["packing=false", "packing=true", "shuffle_dataset=true"] {
        assert_eq!(
            json_lines(&data(&sandbox(rows), &["--json", more]).stdout),
            expected
        );
    }
}

#[test]
fn the_view_shows_the_loss_mask_and_the_row_counts() {
    let rows = [
        ("Hi\n", "é\u{1b}[2J"),
        ("Hi\n", "é\u{1b}[2J"),
        (&*"x".repeat(30), "y"),
    ]
    .map(|(q, a)| format!("{}\n", json!({"Q": q, "A": a})));
    let sandbox = sandbox(&rows.concat());
    let settings = [
        "dataset_columns={prompt: q, completion: a}",
        "max_length=20",
    ];
    let view = data(&sandbox, &settings).stdout;
    let words = view.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "rows.jsonl:1: 11 tokens, 7 supervised <bos>Hi↵ ⟦é\\u{1b}[2J<eos>⟧",
        "11 to 11 │████",
        "rows 3 tokens 22 supervised tokens 14 rows cut 0",
        "rows dropped 1 first at rows.jsonl:3 rows duplicated 1",
    ] {
        assert!(words.contains(expected), "{view}\nlacks {expected}");
    }
    assert!(!view.contains('\u{1b}'));

    let coloured = run(sandbox
        .command()
        .env("CLICOLOR_FORCE", "1")
        .args(COMMAND)
        .args(settings));
    assert!(coloured.succeeds().stdout.contains("\u{1b}[32m⟦é"));
}

#[test]
fn the_evaluation_split_can_be_listed() {
    let rows: String = (10..20)
        .map(|id| format!("{}\n", json!({"input_ids": [5, id]})))
        .collect();
    let held_out = data(
        &sandbox(&rows),
        &["--eval-split", "--json", "test_split_size=3"],
    );
    assert_eq!(json_lines(&held_out.stdout).len(), 3);
}

#[test]
fn a_faulty_row_prints_no_example() {
    let failed = sandbox("{\"text\": \"a\"}\n{\"text\": null, \"id\": 2}\n")
        .ft(COMMAND.iter().chain(&["--json"]))
        .fails_with(&["rows.jsonl:2", "`text`", "null"]);
    assert_eq!(failed.stdout, "");
}

#[test]
fn a_debug_recipe_needs_no_files() {
    let view = Sandbox::offline()
        .ft(["data", "--recipe", "quickstart", "--debug"])
        .succeeds();
    assert!(view.stdout.contains("Evaluation split"));
}

#[test]
fn a_debug_model_is_opened_as_training_opens_it() {
    let sandbox = sandbox("{\"text\": \"a\"}\n");
    let view = data(
        &sandbox,
        &["model_name_or_path=debug:llama", "eos_token=<bos>"],
    )
    .stdout;
    assert!(view.contains("⟦a<bos>⟧"), "{view}");
    sandbox
        .ft(COMMAND.iter().chain(&["model_name_or_path=debug:lama"]))
        .fails_with(&["debug:llama"]);
}

#[test]
fn a_file_that_cannot_be_read_exits_with_2() {
    assert_eq!(sandbox("").ft(COMMAND).code, Some(2));
}
