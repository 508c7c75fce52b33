//! Sums an objective's loss and metrics over a whole split, in training and in `ft eval` alike.

use std::sync::Arc;

use anyhow::Result;

use crate::{
    engine::{Engine, Scoring, held_out_rows_at_once},
    objectives::{BatchSizes, MetricSums, Objective},
};
use ft_data::{Batch, Dataset, Example};

/// How many rows of a split each rank reads at a time.
pub fn rows_at_once(data: &Dataset) -> usize {
    held_out_rows_at_once(data.counts().images > 0)
}

/// The sum of `measure` over the batches of a split. `measure` is also given a failed read, so that
/// it can tell the other ranks.
pub fn sum_over_split(
    data: &Dataset,
    mut measure: impl FnMut(Result<Vec<Example>>) -> Result<MetricSums>,
) -> Result<MetricSums> {
    let mut total = MetricSums::default();
    for batch in data.in_order(rows_at_once(data) * data.dp_shard().size) {
        total += measure(batch.map(|batch| batch.examples))?;
    }
    Ok(total)
}

/// The batches in which a split is read for [`evaluate_split`]. Each holds a whole number of TRL's
/// batches, since its metrics and some of its losses are taken of those.
pub fn held_out_batches(data: &Dataset, sizes: BatchSizes) -> impl Iterator<Item = Result<Batch>> {
    let rows = rows_at_once(data) * data.dp_shard().size;
    data.in_order(rows.next_multiple_of(sizes.all_devices))
}

/// Any objective's loss and metrics over a whole split. `on_batch` sees the sums of each batch.
/// Every rank must call it.
pub fn evaluate_split(
    engine: &mut Engine,
    objective: &Arc<dyn Objective>,
    data: &Dataset,
    scoring: Scoring,
    mut on_batch: impl FnMut(&MetricSums),
) -> Result<MetricSums> {
    let mut total = MetricSums::default();
    for batch in held_out_batches(data, scoring.sizes) {
        let examples = engine.check_read(batch)?.examples;
        let sums = engine.evaluate_held_out(objective, &examples, scoring)?;
        on_batch(&sums);
        total += sums;
    }
    for (name, value) in objective.split_metrics(&total) {
        total.batch_metrics.insert(name.into(), (value, 1));
    }
    Ok(total)
}
