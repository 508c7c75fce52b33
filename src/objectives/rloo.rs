//! REINFORCE leave-one-out (Ahmadian et al., arXiv 2402.14740), which takes a whole completion as one
//! action. For the completions `y[1..=k]` of a prompt `x`:
//!
//! ```text
//! R[i] = reward(x, y[i]) - β (log π_old(y[i]|x) - log π_ref(y[i]|x))
//! A[i] = R[i] - mean of R[j] over j ≠ i
//! loss = -mean of min(r A, clip(r, 1 - ε, 1 + ε) A),   where r = π(y|x) / π_old(y|x)
//! ```
//!
//! On-policy `r` is 1, and the gradient is REINFORCE's, `-A ∇ log π(y|x)`.

use std::sync::Arc;

use anyhow::Result;

use super::{
    advantages::RewardTable,
    expr::Formula,
    forward::ForwardPass,
    metrics::{ExampleSums, count_targets},
    objective::{Fed, Objective, OnPolicy, StepWork, TargetToken, batch_rows},
    policy_gradient::{
        ADVANTAGE, Column, PolicyGradient, StepExperience, all_gather, all_lengths, clip_metrics,
        old_log_prob,
    },
    rollouts::{Assessment, ForwardPasses, GenerationBatch, Rollout, RolloutStep, ScoredBy},
    sft::Sft,
};
use crate::config::Settings;
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

/// The objective of TRL's `RLOOTrainer`.
#[derive(Clone, PartialEq)]
pub struct Rloo {
    policy: PolicyGradient,
    reward_clip_range: Option<[f64; 2]>,
    normalize_advantages: bool,
    experience: Fed<StepExperience>,
}

impl Rloo {
    pub fn new(settings: &Settings) -> Self {
        Self {
            policy: PolicyGradient::new(settings),
            reward_clip_range: (settings.reward_clip_range.as_ref()).map(|it| [it.low, it.high]),
            normalize_advantages: settings.normalize_advantages,
            experience: Fed::default(),
        }
    }

    /// `log π_old(y|x) - log π_ref(y|x)` for each rollout, which must have its old log-probabilities.
    fn log_ratios(&self, rollouts: &[Rollout], passes: &mut dyn ForwardPasses) -> Result<Vec<f64>> {
        let reference = (self.policy).log_probs(passes, ScoredBy::Reference, rollouts, |_| true)?;
        let sum = |(rollout, reference): (&Rollout, Option<Vec<f32>>)| {
            let old = rollout.experience.old_log_probs.iter().flatten();
            let pairs = old.zip(reference.iter().flatten());
            pairs
                .map(|(old, reference)| f64::from(old - reference))
                .sum()
        };
        Ok(rollouts.iter().zip(reference).map(sum).collect())
    }

    fn score_old(
        &self,
        rollouts: &mut [Rollout],
        passes: &mut dyn ForwardPasses,
        wanted: impl Fn(&Rollout) -> bool,
    ) -> Result<()> {
        let old = (self.policy).log_probs(passes, ScoredBy::Policy, rollouts, wanted)?;
        (rollouts.iter_mut().zip(old)).for_each(|(it, old)| it.experience.old_log_probs = old);
        Ok(())
    }
}

impl Objective for Rloo {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (tokens, moments) = model.at_temperature(g, Sft::LABELS, self.policy.temperature);
        let once = model.example_weight(g);
        Ok(Formula::on(g, |f| {
            let (log_prob, once) = (f.of(tokens.log_prob), f.of(once));
            let log_ratio = log_prob - old_log_prob(f, model.rows(), log_prob);
            let ratio = f
                .of(f.build(|g| model.example_sum(g, log_ratio.value)))
                .exp();
            let surrogate = (self.policy).clipped(ratio, f.feed(ADVANTAGE, model.rows()), None);

            let [low, high] = [surrogate.is_low, surrogate.is_high].map(|it| (it * once).value);
            let table = f.build(|g| model.per_example(g, &[moments.entropy, low, high]));
            vec![(surrogate.loss * once).sum().value, table]
        }))
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        self.experience.0.feeds(rows)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn batch_metrics(&self, examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        let mut metrics = clip_metrics(examples, false);
        metrics.push(("entropy", Column::Entropy.per_token(examples)));
        metrics
    }

    fn on_policy(&self) -> Option<&dyn OnPolicy> {
        Some(self)
    }
}

impl OnPolicy for Rloo {
    fn assess(&self, batch: GenerationBatch, passes: &mut dyn ForwardPasses) -> Result<Assessment> {
        let (table, beta) = (
            RewardTable::of(&batch, &self.policy.reward_weights),
            self.policy.beta,
        );
        let (rollouts, count) = (batch.rollouts, batch.rewards.len());
        let has_penalty = beta != 0.0 && !passes.is_at_reference();
        let mut log_ratios = vec![0.0; count];
        if has_penalty {
            self.score_old(rollouts, passes, |_| true)?;
            let own = self.log_ratios(rollouts, passes)?;
            log_ratios = all_gather(passes, rollouts, count, own)?;
        }

        let [low, high] = (self.reward_clip_range).unwrap_or([f64::NEG_INFINITY, f64::INFINITY]);
        let rewards = table.totals().into_iter().zip(&log_ratios);
        let rewards =
            rewards.map(|(reward, ratio)| Some(reward?.max(low).min(high) - beta * ratio));
        let mut assessment =
            table.leave_one_out(&Vec::from_iter(rewards), self.normalize_advantages);
        if beta != 0.0 {
            let tokens: f64 = all_lengths(passes, rollouts)?.iter().sum();
            let kl = log_ratios.iter().sum::<f64>() / tokens.max(1.0);
            assessment.metrics.push(("kl".into(), kl));
        }

        for rollout in rollouts.iter_mut() {
            rollout.experience.advantage = assessment.advantages[rollout.index()] as f32;
        }
        if !self.policy.is_off_policy(batch.is_training) {
            (rollouts.iter_mut()).for_each(|it| it.experience.old_log_probs = None);
        } else if !has_penalty {
            self.score_old(rollouts, passes, |it| it.experience.advantage != 0.0)?;
        }
        Ok(assessment)
    }

    fn for_step(&self, step: RolloutStep, passes: &mut dyn ForwardPasses) -> Result<StepWork> {
        let (rollouts, lengths) = &self.policy.in_batches(&step, passes)?;
        // A masked completion has the ratio 1, so TRL's loss counts it although it has no gradient.
        let masked = rollouts.iter().filter(|it| count_targets(&it.example) == 0);
        let masked_loss = masked.map(|it| -f64::from(it.experience.advantage)).sum();
        let fed = Self {
            experience: Fed(StepExperience::of(rollouts)),
            ..self.clone()
        };
        let mut work = StepWork::new(Arc::new(fed), lengths.len());
        work.known_loss = passes.sum_over_ranks(&[masked_loss])?[0];
        for rollout in rollouts {
            let entropy = self.policy.known_entropy(rollout, step.is_training);
            let known = entropy.map(|entropy| vec![entropy, 0.0, 0.0]);
            work.add(rollout, rollout.experience.advantage != 0.0, known);
        }
        Ok(work)
    }
}
