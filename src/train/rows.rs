//! Turns an objective's named metrics into the rows of `metrics.jsonl`.

use std::collections::BTreeMap;

use super::learner::StepResult;
use crate::{
    checkpoint::{LogWindow, Progress},
    config::TrainerKind,
    objectives::{MetricSums, TOKEN_ACCURACY},
    report::{EvalRow, TrainRow},
};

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
    for (name, &sum) in &step.sums.batch_metrics {
        window.add_batch_metric(name.to_string(), sum);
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
) -> TrainRow {
    let mut window = std::mem::take(&mut progress.window);
    let (steps, normalizer) = (window.steps as f64, window.normalizer.max(1) as f64);
    let mut named: BTreeMap<String, f64> = (metrics.iter())
        .map(|&name| (name.into(), *window.metric_sum(name) / normalizer))
        .collect();
    let of_batches = window.batch_metrics.into_iter();
    named.extend(of_batches.map(|(name, (sum, count))| (name, sum / count as f64)));
    TrainRow {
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
        metrics: named,
    }
}

/// The row for an evaluation that gave these sums after `step`.
pub fn eval_row(trainer: TrainerKind, step: usize, epoch: f64, sums: &MetricSums) -> EvalRow {
    let mut row = EvalRow::new(step, epoch, sums.mean_loss(), f64::NAN);
    if trainer != TrainerKind::Sft {
        row.eval_perplexity = f64::NAN;
    }
    for (name, mean) in sums.means() {
        row.set(&name, mean);
    }
    row
}
