//! Sums an objective's loss and metrics over a whole split, in training and in `ft eval` alike.

use std::sync::Arc;

use anyhow::Result;

use crate::{
    config::Settings,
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
    for (name, value) in objective.split_metrics(&total.examples) {
        total.batch_metrics.insert(name, (value, 1));
    }
    // TRL takes KTO's margin of batches that have both labels, and held-out rows are often sorted by label.
    const MARGINS: &str = "rewards/margins";
    let names = ["rewards/chosen", "rewards/rejected", MARGINS];
    let [with_chosen, with_rejected, with_both] =
        names.map(|name| total.batch_metrics.get(name).map_or(0, |it| it.1));
    let means = total.means();
    if let [Some(chosen), Some(rejected), _] = names.map(|name| means.get(name))
        && 4 * with_both < with_chosen + with_rejected - with_both
    {
        total.batch_metrics.insert(MARGINS, (chosen - rejected, 1));
    }
    Ok(total)
}

/// Warns if the rows of a short last batch have much more than their share of the metrics, which are
/// means over batches as in TRL.
pub fn warn_of_short_last_batch(settings: &Settings, data: &Dataset) {
    let size = BatchSizes::evaluation(settings).all_devices as u64;
    let (rows, last) = (data.rows(), data.rows() % size);
    let share = 1.0 / rows.div_ceil(size) as f64;
    if settings.trainer.reads_preferences() && last > 0 && share > last as f64 / rows as f64 + 0.05
    {
        log::warn!(
            "the held-out accuracy and rewards are means over batches, as in TRL, so the last {last} \
             of the {rows} rows make up {:.0}% of them: per_device_eval_batch_size={rows} weighs all \
             rows alike",
            100.0 * share
        );
    }
}
