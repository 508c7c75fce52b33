//! A checkpoint's `state.json`. These types are a stored format: keep their serialised names, and
//! add only fields with defaults.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RunIdentity;
use crate::config::Settings;
use ft_data::Position;

/// The trainer's state after a step. It has no RNG state, since every random draw is derived from
/// the seed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainerState {
    /// The run that the state belongs to.
    pub run: RunIdentity,
    /// Rows in a step, over all ranks.
    pub batch_rows: usize,
    /// A description of the mesh that the run used, unless that was one device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<String>,
    /// The token budget of a micro-batch. It decides the order of sums, so a bit-exact resume
    /// reuses it.
    pub micro_batch_tokens: usize,
    /// The `remat_policy` in use.
    pub remat_policy: String,
    /// The weights that an int8 run keeps unquantised, because they quantise badly.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unquantized: Vec<String>,
    /// The bytes of the KV cache in which completions are sampled. They decide which are decoded
    /// together, so a bit-exact resume reuses them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv_cache_bytes: Option<usize>,
    /// A hash of each file of the reward functions. They may be corrected between starts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reward_files: BTreeMap<String, String>,
    /// How far the run has come.
    #[serde(rename = "reached")]
    pub progress: Progress,
}

impl TrainerState {
    /// The progress that `run` resumes with. If its held-out data differs, the best evaluation and
    /// the early-stopping count are reset, since the scores are not comparable.
    pub fn progress_for(&self, run: &RunIdentity) -> Progress {
        let mut progress = self.progress.clone();
        if !self.run.has_eval_data_of(run) {
            progress.early_stopping = EarlyStopping::default();
        }
        progress
    }
}

/// The counters and running sums that training steps change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The number of optimiser steps taken.
    pub step: usize,
    /// Where the next batch starts in the training data.
    pub position: Position,
    /// Input tokens so far, over all ranks.
    pub num_tokens: u64,
    /// Sums over the steps that are not yet logged.
    pub window: LogWindow,
    /// The best evaluation so far, and the early-stopping count.
    #[serde(rename = "standing")]
    pub early_stopping: EarlyStopping,
    /// The answers that `eval_exact_match` got before training. They are only displayed, so their
    /// form may change.
    pub first_answers: Value,
    /// Whether this step's evaluation was deferred until after the checkpoint, whose logs therefore
    /// lack it.
    #[serde(default)]
    pub owes_evaluation: bool,
    /// Whether the run stopped before it had finished an evaluation that was due at this step.
    #[serde(default)]
    pub is_evaluating: bool,
    /// The generation batch that later steps still train on. The checkpoint holds its completions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<OpenGeneration>,
    /// What an on-policy objective carries from one step to the next.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: PolicyState,
}

/// What GRPO's entropy bonus carries from one step to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PolicyState {
    /// The adaptive entropy coefficient, once a step has moved it.
    pub entropy_coef: Option<f64>,
    /// Whether the last step's entropy was at most its target.
    pub is_entropy_low: bool,
}

fn is_default(state: &PolicyState) -> bool {
    *state == PolicyState::default()
}

/// A generation batch that has been sampled, and is not yet used up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenGeneration {
    /// Where its prompts start in the training data.
    pub position: Position,
    /// The batches that steps have taken from it, over all iterations.
    pub used: usize,
}

impl Progress {
    /// Whether the run has taken its `total_steps`, or has run out of early-stopping patience.
    pub fn is_over(&self, settings: &Settings, total_steps: usize) -> bool {
        let patience = settings.early_stopping_patience.unwrap_or(usize::MAX);
        self.step >= total_steps || self.early_stopping.misses >= patience
    }
}

/// Sums over the steps since the last row of metrics.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogWindow {
    /// The number of steps summed.
    pub steps: usize,
    /// The sum of each step's mean loss.
    pub losses: f64,
    /// The sum for the metric `mean_token_accuracy`, which the format stores under this name.
    correct: f64,
    /// The sums for the objective's other metrics, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    metrics: BTreeMap<String, f64>,
    /// For each metric that is taken of whole batches, its sum over the batches' rows and their number.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub batch_metrics: BTreeMap<String, (f64, usize)>,
    /// The divisor of the metrics' sums. For SFT it is the number of targets.
    #[serde(rename = "targets")]
    pub normalizer: usize,
    /// The number of input tokens.
    pub tokens: u64,
    /// Wall time, data loading included.
    pub seconds: f64,
    /// The seconds that a rank waited for collectives, if that was measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collective_wait: Option<f64>,
    /// The last step's gradient norm, before clipping.
    #[serde(default)]
    pub grad_norm: f64,
    /// The last step's learning rate.
    #[serde(default)]
    pub learning_rate: f64,
}

impl LogWindow {
    /// Adds a sum and its number of terms to a metric that is taken of whole batches.
    pub fn add_batch_metric(&mut self, name: String, (sum, count): (f64, usize)) {
        let total = self.batch_metrics.entry(name).or_default();
        *total = (total.0 + sum, total.1 + count);
    }

    /// The running sum for the objective's metric of this name.
    pub fn metric_sum(&mut self, name: &str) -> &mut f64 {
        match name {
            "mean_token_accuracy" => &mut self.correct,
            _ => self.metrics.entry(name.into()).or_default(),
        }
    }
}

/// The best evaluation so far, and how many evaluations since have failed to beat it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EarlyStopping {
    /// The best evaluation. It is unset before the first, and if no metric ranks evaluations.
    pub best: Option<BestEval>,
    /// The number of consecutive evaluations that did not beat the best by the threshold.
    pub misses: usize,
}

/// The evaluation with the best `metric_for_best_model`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BestEval {
    /// The step after which the evaluation ran.
    pub step: usize,
    /// The evaluation's value of `metric_for_best_model`.
    pub value: f64,
}

impl EarlyStopping {
    /// Records an evaluation, as transformers' `EarlyStoppingCallback` does. A NaN is never the
    /// best.
    pub fn record(&mut self, step: usize, value: f64, greater_is_better: bool, threshold: f64) {
        let gain = match self.best {
            _ if !value.is_finite() => f64::NEG_INFINITY,
            None => f64::INFINITY,
            Some(best) if greater_is_better => value - best.value,
            Some(best) => best.value - value,
        };
        self.misses = if gain > threshold { 0 } else { self.misses + 1 };
        if gain > 0.0 {
            self.best = Some(BestEval { step, value });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_gain_is_the_best_and_still_a_miss() {
        for sign in [1.0, -1.0] {
            let mut early_stopping = EarlyStopping::default();
            let seen: Vec<_> = (1..)
                .zip([f64::NAN, 2.0, 1.95, 1.95, 3.0, 1.5])
                .map(|(step, loss)| {
                    early_stopping.record(step, sign * loss, sign < 0.0, 0.1);
                    (
                        early_stopping.best.map_or(0, |best| best.step),
                        early_stopping.misses,
                    )
                })
                .collect();
            assert_eq!(seen, [(0, 1), (2, 0), (3, 1), (3, 2), (3, 3), (6, 0)]);
        }
    }
}
