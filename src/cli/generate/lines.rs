//! Reads the turns of a chat from standard input, with line editing and history on a terminal.

use std::fs::File;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

pub(super) const CANNOT_READ: &str = "cannot read standard input";
const PROMPT: &str = "> ";
/// The terminals on which rustyline cannot edit, and would write its prompt to standard output.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

/// The lines of standard input. Nothing is written to standard output, which holds only answers.
pub(super) struct Lines(Option<DefaultEditor>);

impl Lines {
    pub fn new() -> Result<Self> {
        let terminal = std::env::var("TERM").unwrap_or_default().to_lowercase();
        let can_edit = io::stdin().is_terminal()
            && !PLAIN_TERMINALS.contains(&terminal.as_str())
            && File::options().write(true).open("/dev/tty").is_ok();
        let config = Config::builder().behavior(Behavior::PreferTerm);
        let config = config.auto_add_history(true).build();
        let editor = can_edit.then(|| DefaultEditor::with_config(config));
        Ok(Self(editor.transpose().context(CANNOT_READ)?))
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(editor) = &mut self.0 else {
            if io::stdin().is_terminal() {
                eprint!("{PROMPT}");
            }
            return Some(io::stdin().lines().next()?.context(CANNOT_READ));
        };
        match editor.readline(PROMPT) {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => None,
            line => Some(line.context(CANNOT_READ)),
        }
    }
}
