//! Turns a generation batch's rewards into advantages, as GRPO and RLOO define them.
//!
//! A reward is `None` where its function did not apply. A completion with no reward at all is left out
//! of every mean, and has no advantage. A group whose rewards are equal has advantages of exactly 0.

use super::rollouts::{Assessment, GenerationBatch};
use crate::config::{Aggregation, RewardScaling};

/// What TRL adds to a standard deviation before it divides by it.
const EPSILON: f64 = 1e-4;

/// A reward at the precision of f32, in which TRL holds it. Two that differ by less are equal, which
/// matters because Adam scales even the gradient of a rounding error up to a whole step.
fn rounded(reward: Option<f64>) -> Option<f64> {
    let narrow = reward.map(|it| f64::from(it as f32));
    narrow.filter(|it| it.is_finite()).or(reward)
}

/// The mean, which is exact for equal values.
fn mean(values: &[Option<f64>]) -> Option<f64> {
    let first = values.iter().flatten().next()?;
    let offsets = values.iter().flatten().map(|value| value - first);
    Some(first + offsets.sum::<f64>() / count(values))
}

/// The standard deviation with Bessel's correction, which needs two values.
fn std(values: &[Option<f64>]) -> Option<f64> {
    let (mean, count) = (mean(values)?, count(values));
    let squares = values.iter().flatten().map(|value| (value - mean).powi(2));
    (count > 1.0).then(|| (squares.sum::<f64>() / (count - 1.0)).sqrt())
}

fn count(values: &[Option<f64>]) -> f64 {
    values.iter().flatten().count() as f64
}

/// Applies `of` to each group of this size, and joins the results.
fn by_group(
    values: &[Option<f64>],
    size: usize,
    of: impl Fn(&[Option<f64>]) -> Vec<Option<f64>>,
) -> Vec<Option<f64>> {
    values.chunks(size).flat_map(of).collect()
}

fn centred(values: &[Option<f64>]) -> Vec<Option<f64>> {
    let mean = mean(values);
    values.iter().map(|&value| Some(value? - mean?)).collect()
}

/// `values` over the standard deviation of `spread`. A single value has none, and is centred to 0.
fn scaled(values: &[Option<f64>], spread: &[Option<f64>]) -> Vec<Option<f64>> {
    let divisor = std(spread).unwrap_or(0.0) + EPSILON;
    values.iter().map(|&it| Some(it? / divisor)).collect()
}

fn standardized(values: &[Option<f64>]) -> Vec<Option<f64>> {
    scaled(&centred(values), values)
}

/// The weighted sum of each row of `columns`. A column without a weight weighs 1.
fn weighted_sums(columns: &[Vec<Option<f64>>], weights: &[f64]) -> Vec<Option<f64>> {
    let weights = weights.iter().chain(std::iter::repeat(&1.0));
    let sum = |index: usize| {
        let terms = columns.iter().zip(weights.clone());
        let terms = terms.filter_map(|(column, weight)| Some(column[index]? * weight));
        terms.reduce(|sum, term| sum + term)
    };
    (0..columns.first().map_or(0, Vec::len)).map(sum).collect()
}

/// The rewards of all ranks' completions.
pub struct RewardTable<'a> {
    /// Each function's rewards.
    columns: Vec<Vec<Option<f64>>>,
    /// Each completion's weighted sum of its rewards.
    totals: Vec<Option<f64>>,
    names: &'a [String],
    /// The weight of each function, or nothing if all weigh 1.
    weights: &'a [f64],
    group: usize,
}

impl<'a> RewardTable<'a> {
    pub fn of(batch: &GenerationBatch<'a>, weights: &'a [f64]) -> Self {
        let column = |index| Vec::from_iter(batch.rewards.iter().map(|row| row[index]));
        let exact = Vec::from_iter((0..batch.reward_names.len()).map(column));
        let round = |values: Vec<_>| Vec::from_iter(values.into_iter().map(rounded));
        Self {
            // Rounding the terms first would set 0.1 + 0.7 apart from 0.3 + 0.5.
            totals: round(weighted_sums(&exact, weights)),
            columns: exact.into_iter().map(round).collect(),
            names: batch.reward_names,
            weights,
            group: batch.num_generations,
        }
    }

    /// Each completion's weighted sum of its rewards.
    pub fn totals(&self) -> Vec<Option<f64>> {
        self.totals.clone()
    }

    /// GRPO's advantages: `(r - mean of the group) / standard deviation`.
    pub fn group_relative(&self, aggregation: Aggregation, scaling: RewardScaling) -> Assessment {
        if aggregation == Aggregation::NormalizeThenSum {
            // GDPO, arXiv 2601.05242. Every group's sum is 0, so the batch needs no centring.
            let columns = self.columns.iter();
            let columns = Vec::from_iter(columns.map(|it| by_group(it, self.group, standardized)));
            let sums = weighted_sums(&columns, self.weights);
            return self.assessment(scaled(&sums, &sums), &sums, sums.len());
        }
        let rewards = self.totals();
        let differences = by_group(&rewards, self.group, centred);
        let (advantages, compared) = match scaling {
            RewardScaling::Group => (by_group(&rewards, self.group, standardized), self.group),
            RewardScaling::Batch => (scaled(&differences, &rewards), rewards.len()),
            RewardScaling::None => (differences, self.group),
        };
        self.assessment(advantages, &rewards, compared)
    }

    /// RLOO's advantages: each of `rewards` less the mean of the others of its group.
    pub fn leave_one_out(&self, rewards: &[Option<f64>], normalizes: bool) -> Assessment {
        // Of n rewards, `r - mean of the others` is `(r - mean) * n / (n - 1)`.
        let advantages = by_group(rewards, self.group, |group| {
            let count = count(group);
            let factor = (count > 1.0).then(|| count / (count - 1.0));
            Vec::from_iter(centred(group).into_iter().map(|it| Some(it? * factor?)))
        });
        let advantages = match normalizes {
            true => scaled(&advantages, &advantages),
            false => advantages,
        };
        self.assessment(advantages, rewards, self.group)
    }

    /// The advantages with the metrics. They came from comparing runs of `compared` of the `rewards`.
    fn assessment(
        &self,
        advantages: Vec<Option<f64>>,
        rewards: &[Option<f64>],
        compared: usize,
    ) -> Assessment {
        let is_flat = |run: &[_]| compared == 1 || std(run).is_some_and(|std| std <= 1e-8);
        let flat = (rewards.chunks(compared.max(1))).map(|run| Some(f64::from(is_flat(run))));
        let totals = self.totals();
        let mut metrics = vec![
            ("reward".into(), mean(&totals)),
            ("reward_std".into(), std(&totals)),
            ("frac_reward_zero_std".into(), mean(&Vec::from_iter(flat))),
        ];
        for (name, column) in self.names.iter().zip(&self.columns) {
            metrics.push((format!("rewards/{name}/mean"), mean(column)));
            metrics.push((format!("rewards/{name}/std"), std(column)));
        }
        let defined = |(name, value): (String, Option<f64>)| Some((name, value?));
        Assessment {
            advantages: advantages.iter().map(|it| it.unwrap_or(0.0)).collect(),
            metrics: metrics.into_iter().filter_map(defined).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_that_differ_only_by_rounding_have_no_advantage() {
        let rewards = [[0.1, 0.7], [0.3, 0.5], [0.2, 0.6]].map(|row| row.map(Some).to_vec());
        let batch = GenerationBatch {
            rollouts: &mut [],
            rewards: &rewards,
            reward_names: &["a".into(), "b".into()],
            num_generations: 3,
            is_training: true,
        };
        let table = RewardTable::of(&batch, &[]);
        let grpo = table.group_relative(Aggregation::SumThenNormalize, RewardScaling::Group);
        for assessment in [grpo, table.leave_one_out(&table.totals(), false)] {
            assert_eq!(assessment.advantages, [0.0; 3]);
            assert!((assessment.metrics).contains(&("frac_reward_zero_std".into(), 1.0)));
        }
    }
}
