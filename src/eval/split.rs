//! Sums an objective's loss and metrics over a whole split, in training and in `ft eval` alike.

use anyhow::Result;

use crate::{engine::held_out_rows_at_once, objectives::MetricSums};
use ft_data::{Dataset, Example};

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
