//! Turns an objective's named metrics into the rows of `metrics.jsonl`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::learner::StepResult;
use crate::{
    checkpoint::{LogWindow, Progress},
    objectives::{MetricSums, TOKEN_ACCURACY},
    report::{EvalRow, TrainRow},
};

/// A line of `metrics.jsonl`: a [`TrainRow`] or an [`EvalRow`], and then each of the objective's
/// metrics for which that type has no field. A field that the objective does not measure is NaN.
#[derive(Serialize)]
pub struct MetricsRow<R> {
    #[serde(flatten)]
    pub fields: R,
    #[serde(flatten)]
    named: BTreeMap<String, f64>,
}

/// What a step took, over all ranks.
#[derive(Clone, Copy)]
pub struct StepCost {
    /// Input tokens.
    pub tokens: u64,
    /// Wall time, data loading included.
    pub seconds: f64,
    /// The mean seconds that a rank waited for collectives, if that is measured.
    pub collective_wait: Option<f64>,
}

/// Adds a step to the sums for the next training row.
pub fn add_step(window: &mut LogWindow, step: &StepResult, cost: StepCost) {
    window.steps += 1;
    window.losses += step.sums.mean_loss();
    for (name, sum) in &step.sums.metrics {
        *window.metric_sum(name) += sum;
    }
    window.normalizer += step.sums.normalizer;
    window.tokens += cost.tokens;
    window.seconds += cost.seconds;
    if let Some(seconds) = cost.collective_wait {
        *window.collective_wait.get_or_insert_default() += seconds;
    }
    (window.grad_norm, window.learning_rate) = (step.grad_norm, step.learning_rate);
}

/// The row for the steps since the last one, with the metrics of these names. It resets the sums.
pub fn take_train_row(
    progress: &mut Progress,
    metrics: &[&str],
    epoch: f64,
    peak_memory: u64,
) -> MetricsRow<TrainRow> {
    let mut window = std::mem::take(&mut progress.window);
    let (steps, normalizer) = (window.steps as f64, window.normalizer.max(1) as f64);
    let mut named: BTreeMap<String, f64> = (metrics.iter())
        .map(|&name| (name.into(), *window.metric_sum(name) / normalizer))
        .collect();
    let fields = TrainRow {
        step: progress.step,
        epoch,
        loss: window.losses / steps,
        grad_norm: window.grad_norm,
        learning_rate: window.learning_rate,
        mean_token_accuracy: named.remove(TOKEN_ACCURACY).unwrap_or(f64::NAN),
        num_tokens: progress.num_tokens,
        step_time: window.seconds / steps,
        tokens_per_second: window.tokens as f64 / window.seconds,
        peak_memory,
        mfu: None,
        collective_wait: window.collective_wait.map(|seconds| seconds / steps),
    };
    MetricsRow { fields, named }
}

/// The row for an evaluation that gave these sums after `step`.
pub fn eval_row(step: usize, epoch: f64, sums: &MetricSums) -> MetricsRow<EvalRow> {
    let mut means = sums.means();
    let accuracy = means.remove(TOKEN_ACCURACY).unwrap_or(f64::NAN);
    let named = (means.into_iter()).map(|(name, mean)| (format!("eval_{name}"), mean));
    MetricsRow {
        fields: EvalRow::new(step, epoch, sums.mean_loss(), accuracy),
        named: named.collect(),
    }
}
