//! An objective's loss and named metrics, summed over examples.

use std::{collections::BTreeMap, ops::AddAssign};

use crate::config::{Settings, TrainerKind};
use ft_data::{Example, Label};

/// The metric for the share of targets that were the model's most likely token.
pub const TOKEN_ACCURACY: &str = "mean_token_accuracy";

/// The number of an example's tokens that are targets. The first token is never one, whatever the
/// loss mask says, since nothing precedes it.
pub fn count_targets(example: &Example) -> usize {
    let loss_mask = example.loss_mask.iter().skip(1);
    loss_mask.filter(|&&has_loss| has_loss).count()
}

/// The rows in one of TRL's forward passes. They never decide how the engine cuts a batch, but TRL
/// averages its metrics over such passes, and a few losses relate the rows of one to each other.
#[derive(Clone, Copy, Debug)]
pub struct BatchSizes {
    pub device: usize,
    pub all_devices: usize,
}

impl BatchSizes {
    pub fn training(settings: &Settings) -> Self {
        Self {
            device: settings.device_batch_size(),
            all_devices: (settings.global_batch_size)
                .unwrap_or(settings.per_device_train_batch_size),
        }
    }

    pub fn evaluation(settings: &Settings) -> Self {
        // SFT's loss and metrics are means over tokens, so its held-out rows may be read in any batches.
        if settings.trainer == TrainerKind::Sft {
            return Self {
                device: 1,
                all_devices: 1,
            };
        }
        Self {
            device: settings.device_eval_batch_size(),
            all_devices: settings.per_device_eval_batch_size,
        }
    }
}

/// One example's row of an objective's [table](super::ForwardPass::per_example).
#[derive(Clone, Debug)]
pub struct ExampleSums {
    pub id: u64,
    pub batch_row: usize,
    pub label: Label,
    /// The number of tokens that are predicted.
    pub targets: usize,
    /// Each column's sum over the example's rows.
    pub sums: Vec<f32>,
}

impl ExampleSums {
    pub fn of(example: &Example, sums: Vec<f32>) -> Self {
        Self {
            id: example.id,
            batch_row: example.batch_row,
            label: example.label.clone(),
            targets: count_targets(example),
            sums,
        }
    }
}

/// Sums over some examples, not yet divided by their normaliser, so that they can be added up.
#[derive(Clone, Debug, Default)]
pub struct MetricSums {
    pub loss: f64,
    /// The sum of each of the objective's metrics, by name.
    pub metrics: BTreeMap<&'static str, f64>,
    /// The divisor of the sums. For SFT it is the number of targets.
    pub normalizer: usize,
    /// The metrics that are taken of whole batches: each one's sum over the batches' rows, and their number.
    pub batch_metrics: BTreeMap<String, (f64, usize)>,
    /// All ranks' examples in the order of the data, if the objective returns a table of them.
    pub examples: Vec<ExampleSums>,
}

impl MetricSums {
    pub fn mean_loss(&self) -> f64 {
        self.loss / self.normalizer.max(1) as f64
    }

    /// Each metric's mean, by name.
    pub fn means(&self) -> BTreeMap<String, f64> {
        let normalizer = self.normalizer.max(1) as f64;
        let mean = |(name, sum): (&&str, &f64)| (name.to_string(), sum / normalizer);
        let of_batches = self.batch_metrics.iter();
        let of_batches = of_batches.map(|(name, &(sum, count))| (name.clone(), sum / count as f64));
        self.metrics.iter().map(mean).chain(of_batches).collect()
    }

    /// Adds the `metrics` of each of TRL's forward passes over the examples, which are one batch's.
    /// A pass weighs as much as its rows, so that those of a short last one count once too.
    pub fn add_batch_metrics(
        &mut self,
        metrics: impl Fn(&[ExampleSums]) -> Vec<(&'static str, f64)>,
        sizes: BatchSizes,
    ) {
        let pass = |example: &ExampleSums| example.batch_row / sizes.all_devices;
        let passes = self.examples.chunk_by(|a, b| pass(a) == pass(b));
        let weighted = passes.flat_map(|pass| {
            let rows = pass.chunk_by(|a, b| a.batch_row == b.batch_row).count();
            (metrics(pass).into_iter()).map(move |(name, value)| (name, value, rows))
        });
        for (name, value, rows) in Vec::from_iter(weighted) {
            self.add_rows(name, value * rows as f64, rows);
        }
    }

    /// Adds a sum over this many rows to a metric that is taken of whole batches.
    pub fn add_rows(&mut self, name: impl Into<String>, sum: f64, rows: usize) {
        let total = self.batch_metrics.entry(name.into()).or_default();
        *total = (total.0 + sum, total.1 + rows);
    }
}

impl AddAssign for MetricSums {
    fn add_assign(&mut self, other: Self) {
        self.loss += other.loss;
        self.normalizer += other.normalizer;
        for (name, sum) in other.metrics {
            *self.metrics.entry(name).or_default() += sum;
        }
        for (name, (sum, rows)) in other.batch_metrics {
            self.add_rows(name, sum, rows);
        }
        self.examples.extend(other.examples);
    }
}
