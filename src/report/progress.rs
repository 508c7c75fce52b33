//! A run's progress: a log line for each row of metrics, above a bar where there is a terminal.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use log::info;

use super::{EvalRow, Measure, TrainRow, measures::REWARD};
use ft_graph::Mesh;

/// Without a terminal for the bar, a line is logged this often even if no row of metrics is due.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// The longest log line, so that none wraps in a standard terminal.
const COLUMNS: usize = 80;
/// What separates the fields of a line.
const GAP: &str = "  ";

/// Shows how far training has come. The bar is cleared when this is dropped.
pub struct ProgressDisplay {
    bar: ProgressBar,
    /// Steps taken before this process began.
    steps_done: usize,
    total_steps: usize,
    last_line: Instant,
    /// The last logged reward, which the bar shows in place of the loss.
    reward: Option<f64>,
}

impl ProgressDisplay {
    /// `steps_done` is not zero for a resumed run.
    pub fn new(steps_done: usize, total_steps: usize) -> Self {
        let bar = counter("", total_steps as u64).with_position(steps_done as u64);
        Self {
            bar,
            steps_done,
            total_steps,
            last_line: Instant::now(),
            reward: None,
        }
    }

    /// Starts the clock, so that setup time does not count towards the estimate of the time left.
    pub fn begin(&mut self) {
        self.bar.reset_elapsed();
    }

    /// Advances the bar by one step, and shows that step's loss and speed.
    pub fn step(&mut self, loss: f64, tokens_per_second: f64) {
        self.bar.inc(1);
        let (name, value) = self.reward.map_or(("loss", loss), |it| (REWARD, it));
        let pace = self.pace(tokens_per_second);
        let status = format!("{name} {}  {pace}", figure(value, 6));
        self.bar.set_message(status);
    }

    /// Logs the bar's status if there is no terminal and nothing has been logged for 30 seconds.
    pub fn break_silence(&mut self) {
        if self.bar.is_hidden() && self.last_line.elapsed() >= LONGEST_SILENCE {
            self.say(self.bar.position() as usize, &self.bar.message());
        }
    }

    /// Logs a training row.
    pub fn train(&mut self, row: &TrainRow) {
        let own = Measure::in_brief(|name| row.metrics.get(name).copied());
        let pace = self.pace(row.tokens_per_second);
        let norm = format!("grad norm {}", figure(row.grad_norm, 5));
        // A long line loses its last fields, and the trainer's metrics and the pace matter most.
        let middle = match own.is_empty() {
            true => [norm, pace].join(GAP),
            false => [own.join(GAP), pace, norm].join(GAP),
        };
        let (loss, rate) = (figure(row.loss, 6), row.learning_rate);
        self.reward = row.metrics.get(REWARD).copied();
        // Advantages cancel within each group, so a loss on rewards stays near 0 and tells little.
        let status = match self.reward {
            Some(_) => format!("{middle}  loss {loss}  lr {rate:.1e}"),
            None => format!("loss {loss}  {middle}  lr {rate:.1e}"),
        };
        self.say(row.step, &status);
    }

    /// Logs an evaluation row.
    pub fn eval(&mut self, row: &EvalRow) {
        if !row.metrics.is_empty() {
            let own = Measure::in_brief(|name| row.get(name)).join(GAP);
            let loss = figure(row.eval_loss, 6);
            let status = match row.get(REWARD) {
                Some(_) => format!("eval {own}  loss {loss}"),
                None => format!("eval loss {loss}  {own}"),
            };
            return self.say(row.step, &status);
        }
        let status = format!(
            "eval loss {}  token accuracy {:.1}%  perplexity {}",
            figure(row.eval_loss, 6),
            100.0 * row.eval_mean_token_accuracy,
            figure(row.eval_perplexity, 5),
        );
        self.say(row.step, &status);
        if let Some(share) = row.eval_exact_match {
            let mut status = format!("eval exact match {:.1}%", 100.0 * share);
            let others = [
                ("macro F1", row.eval_macro_f1),
                ("VQA accuracy", row.eval_vqa_accuracy),
            ];
            status.extend(others.iter().filter_map(|&(name, share)| {
                share.map(|share| format!("  {name} {:.1}%", 100.0 * share))
            }));
            self.say(row.step, &status);
        }
    }

    fn pace(&self, tokens_per_second: f64) -> String {
        let speed = match tokens_per_second {
            ..9999.5 => format!("{tokens_per_second:.0}"),
            ..999_500.0 => format!("{:.0}k", tokens_per_second / 1e3),
            _ => format!("{}M", figure(tokens_per_second / 1e6, 3)),
        };
        let left = time_left(
            self.bar.elapsed(),
            self.bar.position() - self.steps_done as u64,
            self.total_steps.saturating_sub(self.steps_done) as u64,
        );
        format!("{speed} tok/s  {} left", countdown(left))
    }

    fn say(&mut self, step: usize, status: &str) {
        info!("{}", step_line(step, self.total_steps, status));
        self.last_line = Instant::now();
    }
}

/// A step's log line. The last fields of `status` are dropped if the line would be too long.
fn step_line(step: usize, total_steps: usize, status: &str) -> String {
    let width = total_steps.to_string().len();
    let mut line = format!("step {step:>width$}/{total_steps}{GAP}{status}");
    while let Some(last) = line.rfind(GAP).filter(|_| line.len() > COLUMNS) {
        line.truncate(last);
    }
    line
}

/// `value` with as many decimals as fit in `width` characters, or else with an exponent.
fn figure(value: f64, width: usize) -> String {
    let mut fixed = (0..width - 1)
        .rev()
        .map(|decimals| format!("{value:.decimals$}"));
    let is_exact_enough = |text: &String| value == 0.0 || text.parse() != Ok(0.0);
    (fixed.find(|text| text.len() <= width))
        .filter(is_exact_enough)
        .unwrap_or_else(|| format!("{value:.0e}"))
}

/// A duration in its two largest units, such as `1h05m`.
fn countdown(time: Duration) -> String {
    let seconds = time.as_secs();
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match hours {
        0 => format!("{minutes}m{:02}s", seconds % 60),
        1..100 => format!("{hours}h{:02}m", minutes % 60),
        _ => format!("{}d{:02}h", hours / 24, hours % 24),
    }
}

/// A progress bar that counts to `total`, labelled `things`. It is cleared when it is dropped.
pub fn counter(things: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}")
        .expect("the template is valid");
    let bar = ProgressBar::new(total)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
        .with_message(things);
    if !bar.is_hidden() {
        // The bar redraws on a timer, since a log line erases it and the next step may take
        // minutes.
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

/// The devices of a job in words, given a description of one.
pub fn describe_devices(mesh: Mesh, device: &str) -> String {
    match mesh {
        Mesh::ALONE => device.into(),
        mesh => format!("{} devices as {mesh}, each {device}", mesh.ranks()),
    }
}

/// Estimates the time left from the mean time of the steps so far, evaluations included.
fn time_left(elapsed: Duration, done: u64, total: u64) -> Duration {
    let seconds = elapsed.as_secs_f64() / done.max(1) as f64 * total.saturating_sub(done) as f64;
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_fits_its_width_and_is_never_rounded_to_zero() {
        let values = [0.0, 1.23456, 9.99999, 1234.56, 1e30, 3e-6, f64::NAN];
        let shown = ["0.000", "1.235", "10.00", "1235", "1e30", "3e-6", "NaN"];
        assert_eq!(values.map(|value| figure(value, 5)), shown);
        let times = [59, 3600, 360_000].map(|seconds| countdown(Duration::from_secs(seconds)));
        assert_eq!(times, ["0m59s", "1h00m", "4d04h"]);
    }

    #[test]
    fn a_step_line_fits_eighty_columns() {
        let status = "loss 10.123  grad norm 123.4  105k tok/s  12h05m left  lr 1.0e-4";
        assert!(step_line(1, 5000, status).ends_with("lr 1.0e-4"));
        let line = step_line(1, 500_000, status);
        assert!(line.len() <= 80 && line.ends_with("left"), "{line}");
    }

    #[test]
    fn the_time_left_follows_the_mean_step() {
        let minute = Duration::from_secs(60);
        assert_eq!(time_left(minute, 10, 40), 3 * minute);
        assert_eq!(time_left(minute, 40, 40), Duration::ZERO);
        assert_eq!(time_left(minute, 0, u64::MAX), Duration::MAX);
    }
}
