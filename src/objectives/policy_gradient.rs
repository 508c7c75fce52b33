//! What GRPO and RLOO share: the importance ratio, its clipping, and the metrics of both.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::Tensor;

use super::{
    expr::{Expr, Formula},
    metrics::{BatchSizes, ExampleSums, count_targets},
    objective::{Objective, TargetToken},
    rollouts::{Experience, ForwardPasses, Rollout, RolloutStep, ScoredBy},
    sequences::{row_feed, sequence_feeds},
    sft::Sft,
};
use crate::config::Settings;
use ft_data::Example;
use ft_graph::Feeds;

pub const ADVANTAGE: &str = "advantage";
/// The feeds with each row's old log-probability, and with whether it has one.
const OLD: [&str; 2] = ["old log-probability", "has old log-probability"];
/// The same two for the reference model.
const REFERENCE: [&str; 2] = ["reference log-probability", "has reference log-probability"];

/// The first columns of the table that both objectives return.
#[derive(Clone, Copy)]
pub enum Column {
    Entropy,
    /// How often the ratio is clipped below: the number of tokens, or 1 for a whole completion's.
    Low,
    High,
    /// GRPO's loss before the entropy bonus.
    PolicyLoss,
    Kl,
    /// The entropy of the tokens that `top_entropy_quantile` keeps.
    KeptEntropy,
    /// VESPO's weight of the completion.
    Phi,
}

impl Column {
    pub fn of(self, example: &ExampleSums) -> f64 {
        example.sums[self as usize].into()
    }

    pub fn total(self, examples: &[ExampleSums]) -> f64 {
        examples.iter().map(|example| self.of(example)).sum()
    }

    /// The mean over these examples' tokens.
    pub fn per_token(self, examples: &[ExampleSums]) -> f64 {
        let tokens: usize = examples.iter().map(|it| it.targets).sum();
        self.total(examples) / tokens.max(1) as f64
    }

    /// The mean over these examples' tokens, or else over the examples.
    pub fn mean(self, examples: &[ExampleSums], is_per_token: bool) -> f64 {
        match is_per_token {
            true => self.per_token(examples),
            false => self.total(examples) / examples.len() as f64,
        }
    }
}

/// TRL's `clip_ratio` metrics of one forward pass, whose ratios are of tokens or of whole completions.
pub fn clip_metrics(examples: &[ExampleSums], is_per_token: bool) -> Vec<(&'static str, f64)> {
    let [low, high] = [Column::Low, Column::High].map(|it| it.mean(examples, is_per_token));
    let shares = |column: Column| {
        let counted = (examples.chunks(1)).filter(move |one| !is_per_token || one[0].targets > 0);
        counted.map(move |one| column.mean(one, is_per_token))
    };
    let least = shares(Column::Low).reduce(f64::min).unwrap_or(0.0);
    vec![
        ("clip_ratio/low_mean", low),
        ("clip_ratio/high_mean", high),
        ("clip_ratio/region_mean", low + high),
        ("clip_ratio/low_min", least),
        (
            "clip_ratio/high_max",
            shares(Column::High).fold(0.0, f64::max),
        ),
    ]
}

/// The settings that both objectives have.
#[derive(Clone, PartialEq)]
pub struct PolicyGradient {
    pub temperature: f64,
    pub beta: f64,
    pub epsilon_low: f64,
    pub epsilon_high: f64,
    pub reward_weights: Vec<f64>,
    /// Whether an update may come between the sampling of a completion and a step that takes it.
    trains_off_policy: bool,
    /// The number of adjacent batches that are sampled together and always trained on in one step.
    sorted_batches: usize,
}

impl PolicyGradient {
    pub fn new(settings: &Settings) -> Self {
        let (sampled, accumulated) = (settings.steps_per_generation(), settings.batches_per_step());
        let uses = sampled.saturating_mul(settings.num_iterations);
        Self {
            temperature: settings.temperature,
            beta: settings.beta,
            epsilon_low: settings.epsilon,
            epsilon_high: settings.epsilon_high(),
            reward_weights: settings.reward_weights.clone(),
            trains_off_policy: !accumulated.is_multiple_of(uses),
            sorted_batches: settings.undivided_batches(),
        }
    }

    /// Whether the loss may be taken with other weights than those that sampled the completions.
    pub fn is_off_policy(&self, is_training: bool) -> bool {
        self.trains_off_policy && is_training
    }

    /// The step's rollouts, numbered by the places that TRL gives them, and the length of the completion
    /// in each place. A device of TRL sorts its completions by length before it cuts them into batches,
    /// which matters to whatever is averaged over a batch.
    pub fn in_batches(
        &self,
        step: &RolloutStep,
        passes: &dyn ForwardPasses,
    ) -> Result<(Vec<Rollout>, Vec<f64>)> {
        let (lengths, mut rollouts) = (all_lengths(passes, step.rollouts)?, step.rollouts.to_vec());
        let BatchSizes {
            device,
            all_devices,
        } = step.sizes;
        let (run, share) = (
            self.sorted_batches * all_devices,
            self.sorted_batches * device,
        );
        let is_regular = lengths.len().is_multiple_of(run) && all_devices.is_multiple_of(device);
        if !step.is_training || !is_regular {
            return Ok((rollouts, lengths));
        }
        let mut order = Vec::from_iter(0..lengths.len());
        (order.chunks_mut(share)).for_each(|it| it.sort_by_key(|&index| lengths[index] as usize));
        let (mut places, mut placed) = (vec![0; lengths.len()], vec![0.0; lengths.len()]);
        for (at, index) in order.into_iter().enumerate() {
            let (first, owner, own) = (at / run * run, at % run / share, at % share);
            places[index] = first + own / device * all_devices + owner * device + own % device;
            placed[places[index]] = lengths[index];
        }
        (rollouts.iter_mut()).for_each(|it| it.example.id = places[it.index()] as u64);
        Ok((rollouts, placed))
    }

    /// A model's log-probabilities for each of the rollouts that is `wanted`.
    pub fn log_probs(
        &self,
        passes: &mut dyn ForwardPasses,
        model: ScoredBy,
        rollouts: &[Rollout],
        wanted: impl Fn(&Rollout) -> bool,
    ) -> Result<Vec<Option<Vec<f32>>>> {
        let examples = rollouts.iter().filter(|it| wanted(it));
        let examples = Vec::from_iter(examples.map(Rollout::unlabelled));
        let mut scores = (passes.token_scores(model, self.temperature, &examples)?).into_iter();
        let own = |it| wanted(it).then(|| scores.next()).flatten();
        Ok(rollouts
            .iter()
            .map(own)
            .map(|it| Some(it?.log_probs))
            .collect())
    }

    /// The sum of a completion's entropies, if it is known without a forward pass.
    pub fn known_entropy(&self, rollout: &Rollout, is_training: bool) -> Option<f32> {
        match count_targets(&rollout.example) {
            0 => Some(0.0),
            _ => (rollout.experience.sampled_entropy).filter(|_| !self.is_off_policy(is_training)),
        }
    }

    /// PPO's clipped surrogate (Schulman et al., arXiv 1707.06347), `-min(r A, clip(r, 1 - ε, 1 + ε) A)`.
    /// The first `r` is cut off at `delta`, as in INTELLECT-2 (arXiv 2505.07291).
    pub fn clipped<'f>(
        &self,
        r: Expr<'f>,
        advantage: Expr<'f>,
        delta: Option<f64>,
    ) -> Surrogate<'f> {
        let (low, high) = (1.0 - self.epsilon_low, 1.0 + self.epsilon_high);
        let bounded = delta.map_or(r, |delta| r.at_most(delta));
        Surrogate {
            loss: -(bounded * advantage).min(r.clamp(low, high) * advantage),
            is_low: (low - bounded).is_positive() * (-advantage).is_positive(),
            is_high: (bounded - high).is_positive() * advantage.is_positive(),
        }
    }
}

/// A policy loss for each row, and 1 on the rows whose ratio is clipped below or above.
pub struct Surrogate<'f> {
    pub loss: Expr<'f>,
    pub is_low: Expr<'f>,
    pub is_high: Expr<'f>,
}

/// The old policy's log-probabilities. On-policy they are the policy's own, so the ratio is exactly 1.
pub fn old_log_prob<'f>(f: &'f Formula, rows: usize, log_prob: Expr<'f>) -> Expr<'f> {
    (f.feed(OLD[1], rows)).select(f.feed(OLD[0], rows), log_prob.detach())
}

/// The reference model's log-probabilities, which are the `old` ones until the first update.
pub fn reference_log_prob<'f>(f: &'f Formula, rows: usize, old: Expr<'f>) -> Expr<'f> {
    (f.feed(REFERENCE[1], rows)).select(f.feed(REFERENCE[0], rows), old)
}

/// The experience of one rank's completions of a step, by their index.
#[derive(Clone, Default)]
pub struct StepExperience(HashMap<u64, Experience>);

impl StepExperience {
    pub fn of(rollouts: &[Rollout]) -> Self {
        let entry = |it: &Rollout| (it.example.id, it.experience.clone());
        Self(rollouts.iter().map(entry).collect())
    }

    /// The labels, the advantages, and the feeds of the functions above and of sums over an example.
    pub fn feeds(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.extend(sequence_feeds(rows)?);
        let advantages = row_feed(rows, |row| self.0[&row.example.id].advantage)?;
        feeds.insert(ADVANTAGE, advantages);
        for names in [OLD, REFERENCE] {
            let of = |example: &Example| match (&self.0[&example.id], names == OLD) {
                (experience, true) => experience.old_log_probs.as_ref(),
                (experience, false) => experience.reference_log_probs.as_ref(),
            };
            let values = token_feed(rows, |example, at| of(example).map_or(0.0, |it| it[at]))?;
            let is_given = row_feed(rows, |row| of(row.example).is_some().into())?;
            feeds.extend(names.into_iter().zip([values, is_given]));
        }
        Ok(feeds)
    }
}

/// An f32 feed with `of` for each row's example and the row's index among that example's targets.
pub fn token_feed(
    rows: &[Option<TargetToken>],
    of: impl Fn(&Example, usize) -> f32,
) -> Result<Tensor> {
    let mut previous = None;
    row_feed(rows, |TargetToken { example, .. }| {
        let same = previous.filter(|&(id, _)| id == example.id);
        let index = same.map_or(0, |(_, index)| index + 1);
        previous = Some((example.id, index));
        of(example, index)
    })
}

/// A figure for each of all ranks' `count` completions, given those of this rank's `own`.
pub fn all_gather(
    passes: &dyn ForwardPasses,
    rollouts: &[Rollout],
    count: usize,
    own: impl IntoIterator<Item = f64>,
) -> Result<Vec<f64>> {
    let mut figures = vec![0.0; count];
    for (rollout, figure) in rollouts.iter().zip(own) {
        figures[rollout.index()] = figure;
    }
    passes.sum_over_ranks(&figures)
}

/// The number of targets of each of all ranks' completions.
pub fn all_lengths(passes: &dyn ForwardPasses, rollouts: &[Rollout]) -> Result<Vec<f64>> {
    let count = passes.sum_over_ranks(&[rollouts.len() as f64])?[0] as usize;
    let own = rollouts.iter().map(|it| count_targets(&it.example) as f64);
    all_gather(passes, rollouts, count, own)
}
