//! Everything that a command writes to standard output.
//!
//! Text may come from a dataset, a file name or a model, so its control characters are escaped
//! before it reaches a terminal. Colours are added after escaping.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result};
use console::Style;
use serde::Serialize;

use crate::report::{escape_controls, escape_controls_in_json};

/// Prints text for a person. It is escaped even in a pipe, since saved logs end up on terminals.
pub(super) fn print(text: impl Display) -> Result<()> {
    print_styled(Style::new(), text)
}

/// Like [`print`], in `style` if standard output supports colour.
pub(super) fn print_styled(style: Style, text: impl Display) -> Result<()> {
    write(style.apply_to(escape_controls(&text.to_string())))
}

/// Prints a row of a table: the label in bold, padded to `width`, and then `text`.
pub(super) fn print_labelled(label: &str, width: usize, text: impl Display) -> Result<()> {
    print_styled(Style::new().bold(), format_args!("{label:width$}"))?;
    print(text)
}

/// Prints text that a program may read, such as generated text. It is escaped only on a terminal.
pub(super) fn print_data(text: impl Display) -> Result<()> {
    match io::stdout().is_terminal() {
        true => print(text),
        false => write(text),
    }
}

/// Prints a value as one line of JSON.
pub(super) fn print_json(value: &impl Serialize) -> Result<()> {
    print_json_line(&serde_json::to_string(value)?)
}

/// Prints JSON text that has no line end in it.
pub(super) fn print_json_line(json: &str) -> Result<()> {
    write(format_args!("{}\n", escape_controls_in_json(json)))
}

/// Writes and flushes. If the pipe's reader has exited, as `head` does, returns [`BrokenPipe`].
fn write(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(anyhow::Error::msg(BrokenPipe)),
        written => written.context("cannot write to standard output"),
    }
}

/// Standard output was closed, which ends the command quietly with status 0.
///
/// `io::ErrorKind::BrokenPipe` cannot serve, since a dropped connection to the Hub has that kind too.
#[derive(Debug)]
pub(super) struct BrokenPipe;

impl Display for BrokenPipe {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("standard output is closed")
    }
}
