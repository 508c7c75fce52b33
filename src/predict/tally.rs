//! Counts a job's rows, for its progress bar and its closing note.

use std::time::{Duration, Instant};

use anyhow::Error;
use indicatif::{HumanDuration, ProgressBar};

use super::task::Answer;
use crate::report::counter;

/// Without a terminal for the bar, the progress is logged this often.
const LOG_EVERY: Duration = Duration::from_secs(30);
/// The most skipped rows that are named.
const NAMED_BAD_ROWS: u64 = 20;

pub(super) struct Tally {
    bar: ProgressBar,
    total: u64,
    pub rows: u64,
    /// The rows that an earlier run answered.
    earlier: u64,
    cut_short: u64,
    unanswered: u64,
    skipped: u64,
    tokens: usize,
    started: Instant,
    logged: Instant,
}

impl Tally {
    /// The bar is hidden without `has_bar`, for rows that are printed on the same terminal.
    pub fn new(total: u64, has_bar: bool) -> Self {
        Self {
            bar: match has_bar {
                true => counter("rows", total),
                false => ProgressBar::hidden(),
            },
            total,
            rows: 0,
            earlier: 0,
            cut_short: 0,
            unanswered: 0,
            skipped: 0,
            tokens: 0,
            started: Instant::now(),
            logged: Instant::now(),
        }
    }

    pub fn add(&mut self, answer: &Answer, tokens: usize) {
        self.rows += 1;
        self.cut_short += u64::from(answer.is_cut_short);
        self.unanswered += u64::from(answer.cells.is_empty());
        self.tokens += tokens;
        self.bar.inc(1);
    }

    /// Takes the rows so far for those of an earlier run, and starts the clock.
    pub fn resume(&mut self) {
        (self.earlier, self.started) = (self.rows, Instant::now());
        if (1..self.total).contains(&self.earlier) {
            log::info!("Going on after row {} of {}", self.earlier, self.total);
        }
    }

    pub fn skip(&mut self, error: &Error) {
        self.skipped += 1;
        if self.skipped <= NAMED_BAD_ROWS {
            log::warn!("skipped {error:#}");
        }
    }

    pub fn show(&mut self) {
        let (new, elapsed) = (self.rows - self.earlier, self.started.elapsed());
        if new > 0 {
            let left = elapsed.mul_f64(self.total.saturating_sub(self.rows) as f64 / new as f64);
            (self.bar).set_message(format!("rows, {} left", HumanDuration(left)));
        }
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_EVERY {
            log::info!("{}/{} {}", self.rows, self.total, self.bar.message());
            self.logged = Instant::now();
        }
    }

    /// Logs what was done. `place` says where the rows are, and `column` has their answers.
    pub fn close(self, place: &str, column: &str) {
        self.bar.finish_and_clear();
        let (total, seconds) = (self.rows, self.started.elapsed().as_secs_f64());
        let speed = match self.tokens {
            0 => String::new(),
            tokens => format!(
                " ({tokens} tokens, {:.1} a second)",
                tokens as f64 / seconds
            ),
        };
        match total - self.earlier {
            0 => log::info!("All {total} rows were already answered{place}"),
            new => log::info!("Answered {new} rows in {seconds:.2} s{speed}{place}"),
        }
        if self.cut_short > 0 {
            log::warn!(
                "{} of {total} answers were cut short by --max-new-tokens or by the model's context",
                self.cut_short
            );
        }
        if self.unanswered > 0 {
            log::warn!(
                "{} of {total} rows are empty or were skipped, and their `{column}` is null",
                self.unanswered
            );
        }
    }
}
