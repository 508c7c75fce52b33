//! `ft generate --input`, and the flags that it shares with single prompts.

mod formats;
mod parity;
mod resuming;
mod rows;

use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, json_lines, read_text};

/// Runs `ft generate` in f32 with the words of a shell's line.
fn generate(sandbox: &Sandbox, line: &str) -> Finished {
    sandbox.ft(words(line))
}

fn words(line: &str) -> Vec<String> {
    shlex::split(&format!("generate {line} dtype=float32 bf16=false")).unwrap()
}

/// The rows that a command prints.
fn printed(sandbox: &Sandbox, line: &str) -> Vec<Value> {
    json_lines(&generate(sandbox, line).succeeds().stdout)
}

fn written(sandbox: &Sandbox, file: &str) -> Vec<Value> {
    json_lines(&read_text(sandbox.path(file)))
}

fn write_rows(sandbox: &Sandbox, file: &str, rows: &[Value]) {
    sandbox.write(
        file,
        String::from_iter(rows.iter().map(|row| format!("{row}\n"))),
    );
}

/// Rows whose prompts differ in length.
fn questions(count: usize) -> Vec<Value> {
    let row = |id: usize| json!({"id": id, "prompt": format!("Who{} hides {id}?", " else".repeat(id % 7))});
    (0..count).map(row).collect()
}

fn completions(rows: &[Value]) -> Vec<&Value> {
    rows.iter().map(|row| &row["completion"]).collect()
}

/// Asserts that a command is refused as bad input, with each of `words` in its message.
#[track_caller]
fn refuses(sandbox: &Sandbox, line: &str, words: &[&str]) {
    let finished = generate(sandbox, line);
    assert_eq!(finished.code, Some(2), "{line}: {}", finished.stderr);
    finished.fails_with(words);
}
