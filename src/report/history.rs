//! A run's curves, in memory that does not grow with the run.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::{EvalRow, MEASURES, Measure, Metrics, MetricsLine, TrainRow};

const MAX_POINTS: usize = 512;

/// A run's metrics so far, as one curve for each charted metric.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) loss: Curve,
    pub(super) accuracy: Curve,
    pub(super) learning_rate: Curve,
    pub(super) grad_norm: Curve,
    pub(super) speed: Curve,
    pub(super) eval_loss: Curve,
    pub(super) eval_accuracy: Curve,
    pub(super) exact_match: Curve,
    /// The training and the held-out curve of each of [`MEASURES`].
    pub(super) measures: [[Curve; 2]; MEASURES.len()],
    /// The same two curves for each reward function and each teacher, by title.
    pub(super) parts: BTreeMap<String, [Curve; 2]>,
    /// The last training row.
    pub train: Option<TrainRow>,
    /// The last evaluation.
    pub eval: Option<EvalRow>,
}

impl History {
    /// The history of the run in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut history = Self::default();
        for row in Metrics::read(folder)? {
            history.add(row?);
        }
        Ok(history)
    }

    /// Appends a row's metrics to their curves.
    pub fn add(&mut self, row: MetricsLine) {
        let step = row.step();
        match row {
            MetricsLine::Train(row) => {
                self.loss.add(step, row.loss);
                self.accuracy.add(step, 100.0 * row.mean_token_accuracy);
                self.learning_rate.add(step, row.learning_rate);
                self.grad_norm.add(step, row.grad_norm);
                self.speed.add(step, row.tokens_per_second);
                self.add_measures(step, false, |name| row.metrics.get(name).copied());
                self.add_parts(step, false, &row.metrics);
                self.train = Some(row);
            }
            MetricsLine::Eval(row) => {
                self.eval_loss.add(step, row.eval_loss);
                self.eval_accuracy
                    .add(step, 100.0 * row.eval_mean_token_accuracy);
                if let Some(share) = row.eval_exact_match {
                    self.exact_match.add(step, 100.0 * share);
                }
                self.add_measures(step, true, |name| row.get(name));
                self.add_parts(step, true, &row.metrics);
                self.eval = Some(row);
            }
        }
    }

    fn add_measures(&mut self, step: usize, is_held_out: bool, get: impl Fn(&str) -> Option<f64>) {
        for (measure, curves) in MEASURES.iter().zip(&mut self.measures) {
            if let Some(value) = get(measure.name) {
                let scale = if measure.is_share { 100.0 } else { 1.0 };
                curves[usize::from(is_held_out)].add(step, scale * value);
            }
        }
    }

    fn add_parts(&mut self, step: usize, is_held_out: bool, metrics: &BTreeMap<String, f64>) {
        for (name, &value) in metrics {
            if let Some(title) = Measure::title_of_part(name) {
                self.parts.entry(title).or_default()[usize::from(is_held_out)].add(step, value);
            }
        }
    }

    /// The step of the last row.
    pub fn step(&self) -> usize {
        let train = self.train.as_ref().map_or(0, |row| row.step);
        train.max(self.eval.as_ref().map_or(0, |row| row.step))
    }
}

/// One metric by step. When the curve exceeds its limit of points, neighbours are merged in pairs.
#[derive(Clone, Debug, Default)]
pub(super) struct Curve {
    pub points: Vec<Point>,
    /// How often the points have been merged. Each but the last summarises `2^merges` rows.
    merges: u32,
}

/// A summary of consecutive rows. Their extremes are kept, so that a spike is never averaged away.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    /// The first row's step and the last's.
    pub steps: [usize; 2],
    pub mean: f64,
    pub low: f64,
    pub high: f64,
    rows: usize,
}

impl Curve {
    fn add(&mut self, step: usize, value: f64) {
        // Metrics are computed in f32, so a value outside its range is as unplottable as a NaN.
        if !(value as f32).is_finite() {
            return;
        }
        let new = Point {
            steps: [step; 2],
            mean: value,
            low: value,
            high: value,
            rows: 1,
        };
        match self.points.last_mut() {
            Some(last) if last.rows < 1 << self.merges => *last = last.merge(new),
            _ => self.points.push(new),
        }
        if self.points.len() > MAX_POINTS {
            let pairs = self.points.chunks(2);
            self.points = pairs
                .filter_map(|pair| pair.iter().copied().reduce(Point::merge))
                .collect();
            self.merges += 1;
        }
    }

    pub fn is_merged(&self) -> bool {
        self.merges > 0
    }
}

impl Point {
    fn merge(self, next: Self) -> Self {
        let rows = self.rows + next.rows;
        Self {
            steps: [self.steps[0], next.steps[1]],
            mean: self.mean + (next.mean - self.mean) * next.rows as f64 / rows as f64,
            low: self.low.min(next.low),
            high: self.high.max(next.high),
            rows,
        }
    }

    /// The step at which the point is drawn: the middle of its rows' steps.
    pub fn step(&self) -> f64 {
        (self.steps[0] as f64).midpoint(self.steps[1] as f64)
    }
}
