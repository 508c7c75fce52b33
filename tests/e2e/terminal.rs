//! What reaches a terminal: no control codes from data, no step line that wraps, and line editing.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::resuming::Running;
use crate::support::{Sandbox, json_lines, read_text, run};

/// Control codes that clear the screen (in C0 and C1 form), and a right-to-left override.
const CODES: &str = "\u{1b}[2J\u{9b}2J\u{202e}";
const SHOWN: &str = r"\u{1b}[2J\u{9b}2J\u{202e}";

#[track_caller]
fn assert_shown_as_text(printed: &str) {
    let is_raw = printed.contains(['\u{1b}', '\u{9b}', '\u{202e}']);
    assert!(printed.contains(SHOWN) && !is_raw, "{printed:?}");
}

/// What `ft` writes when its standard output is a terminal, which util-linux's `script` gives it.
fn on_terminal(sandbox: &Sandbox, args: &[&str]) -> String {
    let words = [&[env!("CARGO_BIN_EXE_ft")], args].concat();
    let line = shlex::try_join(words).unwrap() + " 2>/dev/null";
    let mut script = sandbox.enter(Command::new("script"));
    script.args(["--quiet", "--command", &line, "/dev/null"]);
    run(script.env("SHELL", "/bin/sh")).succeeds().stdout
}

#[test]
fn control_codes_in_rows_and_names_are_shown_as_text_and_kept_in_data() {
    let sandbox = Sandbox::offline().with_models();
    let (file, reply) = ("rows/train.jsonl", format!("{CODES} ok"));
    let row = json!({"prompt": "Say:", "completion": reply});
    sandbox.write(file, format!("{row}\n"));
    sandbox.copy(sandbox.path(file), "rows/test.jsonl");
    let train = "train model_name_or_path=llama dataset_name=rows output_dir=run max_steps=80 \
                 learning_rate=0.01 eval_exact_match=true bf16=false";
    let trained = sandbox.ft(train.split(' ')).succeeds();
    assert_shown_as_text(&trained.stdout);
    let steps = Vec::from_iter(trained.stderr.lines().filter(|it| it.starts_with("step ")));
    assert!(!steps.is_empty() && steps.iter().all(|line| line.len() <= 80));
    let log = trained.stdout + &trained.stderr;
    assert!(!log.replace("token accuracy", "").contains("accuracy"));

    assert_shown_as_text(&sandbox.ft(["eval", "run"]).succeeds().stdout);
    let generate = ["generate", "run", "Say:", "bf16=false"];
    assert_shown_as_text(&on_terminal(&sandbox, &generate));
    assert_eq!(sandbox.ft(generate).succeeds().stdout.trim(), reply);
    let results = sandbox.ft(["eval", "run", "--json", "sample_prompts=['Say:']"]);
    let results = results.succeeds().stdout;
    assert!(!results.contains('\u{9b}'));
    assert_eq!(json_lines(&results)[0]["samples"][0]["text"], reply);

    let data = |name: &str, row: serde_json::Value| {
        sandbox.write(name, format!("{row}\n"));
        sandbox.ft([
            "data",
            "--model_name_or_path=llama",
            "--dataset_name",
            "named",
        ])
    };
    let name = "named/\u{9b}\u{1b}.jsonl";
    let shown = data(name, row).succeeds().stdout;
    assert_shown_as_text(&shown);
    assert!(shown.contains(r"\u{9b}\u{1b}.jsonl"), "{shown}");
    assert_shown_as_text(&data(name, json!({CODES: 1})).fails_with(&["column"]).stderr);
    let mistyped = sandbox.ft([CODES]).fails_with(&["subcommand"]).stderr;
    assert!(
        !mistyped.contains(['\u{1b}', '\u{9b}', '\u{202e}']),
        "{mistyped:?}"
    );
}

#[test]
fn a_typed_line_can_be_edited_and_recalled_and_only_answers_are_printed() {
    let sandbox = Sandbox::offline().with_models();
    let chat = [
        "generate",
        "llama",
        "--raw",
        "--max-new-tokens=5",
        "bf16=false",
    ];
    let one = [&chat[..2], &["the otter"], &chat[2..]].concat();
    let expected = sandbox.ft(one).succeeds().stdout;

    let words = [&[env!("CARGO_BIN_EXE_ft")], &chat[..]].concat();
    let line = shlex::try_join(words).unwrap() + " >answers";
    let mut script = sandbox.enter(Command::new("script"));
    script.args(["--quiet", "--flush", "--command", &line, "screen"]);
    script.envs([("SHELL", "/bin/sh"), ("TERM", "xterm")]);
    let mut terminal = Running::start(script.stdin(Stdio::piped()));
    let mut keyboard = terminal.0.stdin.take().unwrap();
    // Ctrl-A goes to the line's start, the up arrow recalls the line, and Ctrl-D ends the chat.
    for (earlier, keys) in ["otter\x01the \r", "\x1b[A\r", "\x04"].iter().enumerate() {
        // The editor turns bracketed paste on each time that it starts to read a line.
        let is_reading = |screen: String| screen.matches("\x1b[?2004h").count() > earlier;
        terminal.until(|| fs::read_to_string(sandbox.path("screen")).is_ok_and(is_reading));
        keyboard.write_all(keys.as_bytes()).unwrap();
    }
    assert!(terminal.0.wait().unwrap().success());
    assert_eq!(read_text(sandbox.path("answers")), expected.repeat(2));
}
