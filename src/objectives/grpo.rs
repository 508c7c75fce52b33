//! Group relative policy optimisation (Shao et al., arXiv 2402.03300) and its variants. A token's loss is
//!
//! ```text
//! policy loss(r, A) + β KL(π ‖ π_ref)
//! ```
//!
//! `grpo_loss.rs` has the policy losses. The variants also differ in how they average over the tokens of
//! one of TRL's batches. Here that is a weight for each completion, found before the step, so the
//! completions may then go to any micro-batch on any rank.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;

use super::{
    advantages::RewardTable,
    expr::{Expr, Formula},
    forward::ForwardPass,
    grpo_entropy::{EntropyBonus, high_entropy_masks},
    grpo_loss::{GrpoConstants, TokenValues, kl_estimate},
    metrics::{ExampleSums, MetricSums},
    objective::{Fed, Objective, OnPolicy, StepWork, TargetToken, batch_rows},
    policy_gradient::{
        ADVANTAGE, Column, PolicyGradient, StepExperience, all_gather, all_lengths, clip_metrics,
        old_log_prob, reference_log_prob, token_feed,
    },
    rollouts::{
        Assessment, ForwardPasses, GenerationBatch, PolicyState, Rollout, RolloutStep, ScoredBy,
    },
    sequences::row_feed,
    sft::Sft,
};
use crate::config::{Aggregation, GrpoLoss, ImportanceLevel, RewardScaling, Settings};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

// The feeds with the fields of each row's `CompletionWeights`.
const LOSS_WEIGHT: &str = "token loss weight";
const BONUS_WEIGHT: &str = "entropy bonus weight";
const MEAN_WEIGHT: &str = "weight in the completion's mean";
const IS_KEPT: &str = "has high entropy";

/// The objective of TRL's `GRPOTrainer`.
#[derive(Clone, PartialEq)]
pub struct Grpo {
    policy: PolicyGradient,
    constants: GrpoConstants,
    aggregation: Aggregation,
    scale_rewards: RewardScaling,
    /// Whether each token has an importance ratio of its own.
    is_per_token: bool,
    use_bias_correction_kl: bool,
    off_policy_mask_threshold: Option<f64>,
    top_entropy_quantile: f64,
    bonus: Option<EntropyBonus>,
    max_completion_length: usize,
    step: Fed<FedStep>,
}

/// What the loss and the metrics need to know of a step.
#[derive(Clone, Default)]
struct FedStep {
    experience: StepExperience,
    /// The weights of this rank's completions, by their index.
    weights: HashMap<u64, CompletionWeights>,
    /// The number of all ranks' completions.
    completions: usize,
    /// The number of all ranks' tokens that `top_entropy_quantile` keeps.
    kept_tokens: f64,
}

/// The weights of a completion's tokens. The step's loss is their weighted sum, over its completions.
#[derive(Clone)]
struct CompletionWeights {
    loss: f64,
    bonus: f64,
    mean: f64,
    /// Which tokens `top_entropy_quantile` keeps, unless it keeps all.
    kept: Option<Vec<bool>>,
}

impl Grpo {
    pub fn new(settings: &Settings) -> Self {
        Self {
            policy: PolicyGradient::new(settings),
            constants: GrpoConstants::new(settings),
            aggregation: settings.multi_objective_aggregation,
            scale_rewards: settings.scale_rewards,
            is_per_token: settings.importance_sampling_level == ImportanceLevel::Token,
            use_bias_correction_kl: settings.use_bias_correction_kl,
            off_policy_mask_threshold: settings.off_policy_mask_threshold,
            top_entropy_quantile: settings.top_entropy_quantile,
            bonus: EntropyBonus::of(settings),
            max_completion_length: settings.max_completion_length.unwrap_or(1),
            step: Fed::default(),
        }
    }

    /// The length by which a completion's summed loss is divided. `device_mean` is the mean length in
    /// the batch of its device.
    fn divisor(&self, rollout: &Rollout, length: f64, device_mean: f64) -> f64 {
        match self.constants.loss {
            GrpoLoss::Grpo | GrpoLoss::Sapo => length.max(1.0),
            GrpoLoss::Bnpo => device_mean,
            GrpoLoss::DrGrpo => self.max_completion_length as f64,
            GrpoLoss::Dapo | GrpoLoss::Cispo | GrpoLoss::Vespo => rollout.experience.mean_length,
            GrpoLoss::Luspo => 1.0,
        }
    }

    /// For each rollout, which tokens `top_entropy_quantile` keeps, unless it keeps all.
    fn kept_tokens(
        &self,
        step: &RolloutStep,
        lengths: &[f64],
        passes: &mut dyn ForwardPasses,
    ) -> Result<Vec<Option<Vec<bool>>>> {
        if self.top_entropy_quantile >= 1.0 {
            return Ok(vec![None; step.rollouts.len()]);
        }
        let examples = Vec::from_iter(step.rollouts.iter().map(Rollout::unlabelled));
        let scores = passes.token_scores(ScoredBy::Policy, self.policy.temperature, &examples)?;
        let (size, share) = (step.sizes.all_devices, self.top_entropy_quantile);
        let masks = high_entropy_masks(passes, (step.rollouts, &scores), lengths, size, share)?;
        Ok(masks.into_iter().map(Some).collect())
    }

    /// The table's row for a completion without a gradient, if no forward pass is needed to find it.
    /// Its ratio is then 1.
    fn known_sums(&self, rollout: &Rollout, is_training: bool) -> Option<Vec<f32>> {
        let entropy = self.policy.known_entropy(rollout, is_training)?;
        let needs_each_token = self.bonus.is_some() && self.top_entropy_quantile < 1.0;
        let is_high = self.constants.loss == GrpoLoss::Cispo
            && !self.is_per_token
            && self.policy.epsilon_high < 1.0
            && rollout.experience.advantage > 0.0;
        (!needs_each_token || entropy == 0.0)
            .then(|| vec![entropy, 0.0, is_high.into(), 0.0, 0.0, entropy, 1.0])
    }
}

impl Objective for Grpo {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (rows, temperature) = (model.rows(), self.policy.temperature);
        let [log_prob, entropy] = match self.bonus {
            Some(_) => model.with_entropy(g, Sft::LABELS, temperature),
            None => {
                let (tokens, moments) = model.at_temperature(g, Sft::LABELS, temperature);
                [tokens.log_prob, moments.entropy]
            }
        };
        let once = model.example_weight(g);
        Ok(Formula::on(g, |f| {
            let sum = |x: Expr| f.of(f.build(|g| model.example_sum(g, x.value)));
            let mean = |x: Expr| sum(x) * f.feed(MEAN_WEIGHT, rows);
            let (log_prob, entropy) = (f.of(log_prob), f.of(entropy));
            let (advantage, is_kept) = (f.feed(ADVANTAGE, rows), f.feed(IS_KEPT, rows));
            let old = old_log_prob(f, rows, log_prob);
            let log_ratio = log_prob - old;

            let ratio = match self.is_per_token {
                true => log_ratio.exp(),
                // GSPO, arXiv 2507.18071.
                false => mean(log_ratio).exp(),
            };
            let phi = (self.constants.loss == GrpoLoss::Vespo)
                .then(|| (self.constants).phi(sum(log_ratio.clamp(-20.0, 20.0)), advantage));
            let values = TokenValues {
                log_prob,
                ratio,
                advantage,
                phi,
            };
            let surrogate = self.constants.token_loss(&self.policy, values);
            let mut loss = surrogate.loss * is_kept;
            if let Some(threshold) = self.off_policy_mask_threshold {
                // DeepSeek-V3.2 drops a bad completion from which the policy has already moved away.
                let has_drifted = (-mean(log_ratio.detach()) - threshold).is_positive();
                loss = loss * (1.0 - has_drifted * (-advantage).is_positive());
            }

            let kl = (self.policy.beta != 0.0).then(|| {
                let kl = kl_estimate(log_prob, reference_log_prob(f, rows, old));
                match self.use_bias_correction_kl {
                    true => kl * log_ratio.exp(),
                    false => kl,
                }
            });
            let loss = kl.map_or(loss, |kl| loss + self.policy.beta * kl);
            let policy_loss = loss * f.feed(LOSS_WEIGHT, rows);
            let loss = match self.bonus {
                Some(_) => policy_loss - entropy * is_kept * f.feed(BONUS_WEIGHT, rows),
                None => policy_loss,
            };

            let [low, high] =
                [surrogate.is_low, surrogate.is_high].map(|it| match self.is_per_token {
                    true => it,
                    false => it * f.of(once),
                });
            let zero = advantage * 0.0;
            let (kl, phi) = (kl.unwrap_or(zero), phi.map_or(zero, |it| it * f.of(once)));
            let columns = [entropy, low, high, policy_loss, kl, entropy * is_kept, phi];
            let table = f.build(|g| model.per_example(g, &columns.map(|it| it.value)));
            vec![loss.sum().value, table]
        }))
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let (mut feeds, weights) = (self.step.0.experience.feeds(rows)?, &self.step.0.weights);
        let weight = |field: fn(&CompletionWeights) -> f64| {
            row_feed(rows, |row| field(&weights[&row.example.id]) as f32)
        };
        let is_kept = token_feed(rows, |example, at| {
            (weights[&example.id].kept.as_ref())
                .is_none_or(|kept| kept[at])
                .into()
        })?;
        feeds.extend([
            (LOSS_WEIGHT, weight(|it| it.loss)?),
            (BONUS_WEIGHT, weight(|it| it.bonus)?),
            (MEAN_WEIGHT, weight(|it| it.mean)?),
            (IS_KEPT, is_kept),
        ]);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn batch_metrics(&self, examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        let mut metrics = vec![("entropy", Column::Entropy.per_token(examples))];
        if self.policy.beta != 0.0 {
            metrics.push(("kl", Column::Kl.per_token(examples)));
        }
        if self.bonus.is_some() {
            // TRL logs these three losses after it has divided them by the number of accumulated batches.
            let completions = match self.constants.loss {
                GrpoLoss::Dapo | GrpoLoss::Cispo | GrpoLoss::Vespo => self.step.0.completions,
                _ => examples.len(),
            };
            let loss = Column::PolicyLoss.total(examples) / completions as f64;
            metrics.push(("policy_loss", loss));
        }
        match self.constants.loss {
            GrpoLoss::Sapo => {}
            GrpoLoss::Cispo => {
                let share = Column::High.mean(examples, self.is_per_token);
                metrics.push(("cispo_clip_ratio", share));
            }
            GrpoLoss::Vespo => {
                metrics.push(("vespo/phi_seq_mean", Column::Phi.mean(examples, false)))
            }
            _ => metrics.extend(clip_metrics(examples, self.is_per_token)),
        }
        metrics
    }

    fn on_policy(&self) -> Option<&dyn OnPolicy> {
        Some(self)
    }
}

impl OnPolicy for Grpo {
    fn assess(&self, batch: GenerationBatch, passes: &mut dyn ForwardPasses) -> Result<Assessment> {
        let table = RewardTable::of(&batch, &self.policy.reward_weights);
        let assessment = table.group_relative(self.aggregation, self.scale_rewards);
        let (policy, rollouts) = (&self.policy, batch.rollouts);
        let mean_length = mean_length(&all_lengths(passes, rollouts)?);
        for rollout in rollouts.iter_mut() {
            rollout.experience.advantage = assessment.advantages[rollout.index()] as f32;
            rollout.experience.mean_length = mean_length;
        }
        if policy.is_off_policy(batch.is_training) {
            // Without an advantage, only the KL term and VESPO's metric read the ratio.
            let reads_all = policy.beta != 0.0 || self.constants.loss == GrpoLoss::Vespo;
            let wanted = |it: &Rollout| reads_all || it.experience.advantage != 0.0;
            let old = policy.log_probs(passes, ScoredBy::Policy, rollouts, wanted)?;
            (rollouts.iter_mut().zip(old)).for_each(|(it, old)| it.experience.old_log_probs = old);
        }
        if policy.beta != 0.0 && !passes.is_at_reference() {
            let found = policy.log_probs(passes, ScoredBy::Reference, rollouts, |_| true)?;
            for (rollout, log_probs) in rollouts.iter_mut().zip(found) {
                rollout.experience.reference_log_probs = log_probs;
            }
        }
        Ok(assessment)
    }

    fn for_step(&self, step: RolloutStep, passes: &mut dyn ForwardPasses) -> Result<StepWork> {
        let (rollouts, lengths) = &self.policy.in_batches(&step, passes)?;
        let step = RolloutStep { rollouts, ..step };
        let masks = self.kept_tokens(&step, lengths, passes)?;
        let own = (rollouts.iter().zip(&masks)).map(|(rollout, mask)| match mask {
            Some(mask) => mask.iter().filter(|&&is_kept| is_kept).count() as f64,
            None => lengths[rollout.index()],
        });
        let kept = all_gather(passes, rollouts, lengths.len(), own)?;

        let [device_lengths, device_kept] = [lengths, &kept]
            .map(|counts| Vec::from_iter(counts.chunks(step.sizes.device).map(mean_length)));
        let coefficient = self.bonus.map_or(0.0, |bonus| bonus.applied(step.state));
        let weights = rollouts.iter().zip(masks).map(|(rollout, kept)| {
            let (length, device) = (
                lengths[rollout.index()],
                rollout.index() / step.sizes.device,
            );
            let weights = CompletionWeights {
                loss: self
                    .divisor(rollout, length, device_lengths[device])
                    .recip(),
                bonus: coefficient / device_kept[device],
                mean: length.max(1.0).recip(),
                kept,
            };
            (rollout.example.id, weights)
        });
        let fed = FedStep {
            experience: StepExperience::of(rollouts),
            weights: weights.collect(),
            completions: lengths.len(),
            kept_tokens: kept.iter().sum(),
        };
        let fed = Self {
            step: Fed(fed),
            ..self.clone()
        };

        let mut work = StepWork::new(Arc::new(fed), lengths.len());
        for rollout in rollouts {
            // With neither log-probabilities, the policy is the reference model, where KL is least.
            let experience = &rollout.experience;
            let may_differ =
                experience.old_log_probs.is_some() || experience.reference_log_probs.is_some();
            let has_gradient = experience.advantage != 0.0
                || coefficient != 0.0
                || (self.policy.beta != 0.0 && may_differ);
            work.add(
                rollout,
                has_gradient,
                self.known_sums(rollout, step.is_training),
            );
        }
        Ok(work)
    }

    fn after_step(&self, sums: &mut MetricSums, state: &mut PolicyState) {
        if let Some(bonus) = self.bonus {
            let entropy =
                Column::KeptEntropy.total(&sums.examples) / self.step.0.kept_tokens.max(1.0);
            (sums.batch_metrics).insert("entropy_coef".into(), (bonus.update(entropy, state), 1));
        }
    }
}

/// The mean of these counts of tokens, with their sum taken as at least 1.
fn mean_length(lengths: &[f64]) -> f64 {
    lengths.iter().sum::<f64>().max(1.0) / lengths.len().max(1) as f64
}
