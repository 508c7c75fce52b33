//! Direct preference optimisation: the mean over a batch's pairs of a weighted sum of losses.
//! `dpo_loss.rs` has their formulas.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;

use super::{
    completions::{self, Column, is_chosen},
    dpo_batch::{PairConstants, pair_constants},
    dpo_loss::{DpoConstants, PairValues},
    expr::Formula,
    forward::ForwardPass,
    log_probs::{CompletionLogProbs, IS_AT_REFERENCE, TOKEN_WEIGHTS, log_ratio},
    metrics::{ExampleSums, TOKEN_ACCURACY},
    objective::{Fed, Objective, ReferenceBatch, TargetToken, UsesReference, batch_rows},
    sequences::{pair_feeds, row_feed},
    sft::Sft,
};
use crate::config::{DpoLoss, Settings};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

// The feeds with the fields of each row's `PairConstants`.
const REFERENCE: [&str; 2] = ["chosen reference", "rejected reference"];
const LENGTHS: [&str; 2] = ["chosen length", "rejected length"];
const RIVALS: [&str; 2] = ["chosen rival", "rejected rival"];
const MARGIN_SHIFT: &str = "margin shift";
const SFT_WEIGHT: &str = "sft weight";
const IS_CHOSEN: &str = "is chosen";

/// The objective of TRL's `DPOTrainer`.
#[derive(Clone, PartialEq)]
pub struct Dpo {
    /// Each loss, with its weight.
    losses: Vec<(DpoLoss, f64)>,
    constants: DpoConstants,
    /// How a completion is scored. Its `aligned` is the setting `use_weighting`.
    scoring: CompletionLogProbs,
    /// The batch's constants, by row.
    pairs: Fed<HashMap<usize, PairConstants>>,
    is_at_reference: Fed<bool>,
}

impl Dpo {
    pub fn new(settings: &Settings) -> Self {
        Self {
            losses: settings.dpo_losses(),
            constants: DpoConstants {
                beta: settings.beta,
                label_smoothing: settings.label_smoothing,
                divergence: settings.f_divergence_type,
                alpha: settings.f_alpha_divergence_coef,
                discopop_tau: settings.discopop_tau,
            },
            scoring: CompletionLogProbs {
                ld_alpha: settings.ld_alpha,
                aligned: settings.use_weighting,
            },
            pairs: Fed::default(),
            is_at_reference: Fed::default(),
        }
    }

    fn has(&self, loss: DpoLoss) -> bool {
        self.losses.iter().any(|&(own, _)| own == loss)
    }
}

impl Objective for Dpo {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        batch_rows(examples).count()
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (tokens, moments) = model.log_probs_and_moments(g, Sft::LABELS);
        Ok(Formula::on(g, |f| {
            let feed = |name| f.feed(name, model.rows());
            let pair_sums = |x| f.build(|g| model.pair_sums(g, x));
            let token_log_prob = f.of(tokens.log_prob);
            let log_prob = token_log_prob * feed(TOKEN_WEIGHTS);
            let policy = pair_sums(log_prob.value);
            let pair = PairValues {
                log_ratios: [0, 1].map(|side| log_ratio(f, model, policy[side], REFERENCE[side])),
                // Padding rows have no pair, and must not divide by 0.
                lengths: LENGTHS.map(|name| (feed(name) - 1.0).relu() + 1.0),
                margin_shift: feed(MARGIN_SHIFT),
                rivals: RIVALS.map(feed),
            };

            let mut pair_weight = f.of(f.build(|g| model.pair_weight(g)));
            if self.scoring.aligned {
                // Equation 2 of WPO, arXiv 2406.11827.
                let aligned = (token_log_prob - f.of(moments.log_sum_sq_probs)).detach();
                let [chosen, rejected] = pair_sums(aligned.value).map(|sum| f.of(sum));
                let means = chosen / pair.lengths[0] + rejected / pair.lengths[1];
                pair_weight = pair_weight * means.exp();
            }
            let terms = self.losses.iter().map(|&(loss, weight)| {
                weight
                    * match self.constants.pair_loss(loss, pair) {
                        Some(loss) => loss * pair_weight,
                        None => -token_log_prob * feed(IS_CHOSEN) * feed(SFT_WEIGHT),
                    }
            });
            let loss = terms.reduce(|sum, term| sum + term);
            let loss = loss.expect("the settings name a loss").sum();

            let own_ratio = feed(IS_CHOSEN).select(pair.log_ratios[0], pair.log_ratios[1]);
            let reward =
                self.constants.beta * own_ratio * f.of(f.build(|g| model.example_weight(g)));
            let columns = [
                log_prob.value,
                reward.value,
                moments.entropy,
                moments.mean_logit,
                tokens.is_top1,
            ];
            vec![loss.value, f.build(|g| model.per_example(g, &columns))]
        }))
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let of_pair = |field: &dyn Fn(&PairConstants) -> f32| {
            row_feed(rows, |row| field(&self.pairs.0[&row.example.batch_row]))
        };
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.extend(pair_feeds(rows)?);
        for side in [0, 1] {
            feeds.insert(REFERENCE[side], of_pair(&|it| it.reference[side])?);
            feeds.insert(LENGTHS[side], of_pair(&|it| it.lengths[side])?);
            feeds.insert(RIVALS[side], of_pair(&|it| it.rivals[side])?);
        }
        let chosen = row_feed(rows, |row| is_chosen(&row.example.label).into())?;
        feeds.extend([
            (MARGIN_SHIFT, of_pair(&|it| it.margin_shift)?),
            (SFT_WEIGHT, of_pair(&|it| it.sft_weight)?),
            (
                IS_AT_REFERENCE,
                of_pair(&|_| self.is_at_reference.0.into())?,
            ),
            (TOKEN_WEIGHTS, self.scoring.token_weights(rows)?),
            (IS_CHOSEN, chosen),
        ]);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn batch_metrics(&self, examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        let [chosen, rejected] = completions::sides(examples);
        let pairs = chosen.iter().zip(&rejected);
        let wins = pairs.filter(|(w, l)| Column::Reward.of(w) > Column::Reward.of(l));
        let mut metrics = completions::metrics(examples);
        metrics.extend([
            (
                "rewards/accuracies",
                wins.count() as f64 / chosen.len() as f64,
            ),
            (TOKEN_ACCURACY, Column::Own.per_token(&chosen)),
        ]);
        metrics
    }

    fn uses_reference(&self) -> Option<&dyn UsesReference> {
        Some(self)
    }
}

impl UsesReference for Dpo {
    fn scoring(&self) -> Arc<dyn Objective> {
        Arc::new(CompletionLogProbs {
            aligned: false,
            ..self.scoring
        })
    }

    fn for_batch(&self, batch: ReferenceBatch) -> Result<Arc<dyn Objective>> {
        let sorts = self.has(DpoLoss::Aot) || self.has(DpoLoss::AotUnpaired);
        let weighs_sft = self.scoring.aligned && self.has(DpoLoss::Sft);
        let policy = match weighs_sft || (sorts && !batch.is_at_reference) {
            true => (batch.policy)(Arc::new(self.scoring), batch.examples)?,
            false => batch.reference.clone(),
        };
        Ok(Arc::new(Self {
            pairs: Fed(pair_constants(
                &batch.reference,
                &policy,
                batch.sizes.device,
            )),
            is_at_reference: Fed(batch.is_at_reference),
            ..self.clone()
        }))
    }
}
