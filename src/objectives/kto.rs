//! Kahneman-Tversky optimisation (Ethayarajh et al., arXiv 2402.01306), on single answers that are
//! desirable or not. With the log-ratio `ρ = log π(y|x) - log π_ref(y|x)`, a row's loss is
//!
//! ```text
//! desirable_weight   * (1 - σ(β (ρ - z)))     if y is desirable
//! undesirable_weight * (1 - σ(β (z - ρ)))     if it is not
//! ```
//!
//! `z` estimates KL(π ‖ π_ref), and has no gradient. It is the mean `ρ` of the batch's prompts with
//! other rows' answers, or 0 if that is negative. The loss `apo_zero_unpaired` has `z = 0`.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;

use super::{
    completions::{self, Column, is_chosen},
    expr::Formula,
    forward::ForwardPass,
    log_probs::{CompletionLogProbs, IS_AT_REFERENCE, log_ratio},
    metrics::{ExampleSums, MetricSums},
    objective::{Fed, Objective, ReferenceBatch, TargetToken, UsesReference, batch_rows},
    sequences::{row_feed, sequence_feeds},
    sft::Sft,
};
use crate::config::Settings;
use ft_data::{Example, Label};
use ft_graph::{Builder, Feeds, Value};

// The feeds, each with a value for each row's example.
const REFERENCE: &str = "reference log-probability";
const KL: &str = "kl";
const IS_DESIRABLE: &str = "is desirable";

/// The objective of TRL's `KTOTrainer`. The data has mismatched examples only if the loss needs `z`.
#[derive(Clone, PartialEq)]
pub struct Kto {
    beta: f64,
    desirable_weight: f64,
    undesirable_weight: f64,
    /// The reference model's log-probability and `z`, for each row of the batch.
    rows: Fed<HashMap<usize, [f32; 2]>>,
    is_at_reference: Fed<bool>,
}

impl Kto {
    pub fn new(settings: &Settings) -> Self {
        Self {
            beta: settings.beta,
            desirable_weight: settings.desirable_weight,
            undesirable_weight: settings.undesirable_weight,
            rows: Fed::default(),
            is_at_reference: Fed::default(),
        }
    }
}

impl Objective for Kto {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).map(|row| &row[..1]).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        batch_rows(examples).count()
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (tokens, moments) = model.log_probs_and_moments(g, Sft::LABELS);
        let (policy, once) = (
            model.example_sum(g, tokens.log_prob),
            model.example_weight(g),
        );
        Ok(Formula::on(g, |f| {
            let (beta, once) = (self.beta, f.of(once));
            let (ratio, z) = (
                log_ratio(f, model, policy, REFERENCE),
                f.feed(KL, model.rows()),
            );
            let desirable = self.desirable_weight * (1.0 - (beta * (ratio - z)).sigmoid());
            let undesirable = self.undesirable_weight * (1.0 - (beta * (z - ratio)).sigmoid());
            let loss = (f.feed(IS_DESIRABLE, model.rows())).select(desirable, undesirable);

            let columns = [
                tokens.log_prob,
                (beta * ratio * once).value,
                moments.entropy,
                moments.mean_logit,
                (z * once).value,
            ];
            let table = f.build(|g| model.per_example(g, &columns));
            vec![(loss * once).sum().value, table]
        }))
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let constant = |at: usize| row_feed(rows, |row| self.rows.0[&row.example.batch_row][at]);
        let is_desirable = row_feed(rows, |row| is_chosen(&row.example.label).into())?;
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.extend(sequence_feeds(rows)?);
        feeds.extend([
            (REFERENCE, constant(0)?),
            (KL, constant(1)?),
            (IS_DESIRABLE, is_desirable),
            (
                IS_AT_REFERENCE,
                row_feed(rows, |_| self.is_at_reference.0.into())?,
            ),
        ]);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn batch_metrics(&self, examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        let mut metrics = completions::metrics(examples);
        metrics.push((KL, Column::Own.per_example(&Vec::from_iter(examples))));
        metrics
    }

    /// TRL takes the margin of batches that have both labels, and held-out rows are often sorted by
    /// label. If few rows are in such batches, the margin is that of the whole split.
    fn split_metrics(&self, split: &MetricSums) -> Vec<(&'static str, f64)> {
        let names = ["rewards/chosen", "rewards/rejected", "rewards/margins"];
        let [with_chosen, with_rejected, with_both] =
            names.map(|name| split.batch_metrics.get(name).map_or(0, |it| it.1));
        let (means, rows) = (split.means(), with_chosen + with_rejected - with_both);
        match names.map(|name| means.get(name)) {
            [Some(chosen), Some(rejected), _] if 4 * with_both < rows => {
                vec![(names[2], chosen - rejected)]
            }
            _ => Vec::new(),
        }
    }

    fn uses_reference(&self) -> Option<&dyn UsesReference> {
        Some(self)
    }
}

impl UsesReference for Kto {
    fn scoring(&self) -> Arc<dyn Objective> {
        Arc::new(CompletionLogProbs::default())
    }

    fn for_batch(&self, batch: ReferenceBatch) -> Result<Arc<dyn Objective>> {
        let (mismatched, matched): (Vec<_>, Vec<_>) =
            (batch.reference.iter()).partition(|it| it.label == Label::Mismatched);
        let mut log_ratios = vec![0.0; matched.len()];
        if !mismatched.is_empty() && !batch.is_at_reference {
            let own = (batch.examples.iter()).filter(|it| it.label == Label::Mismatched);
            let policy = (batch.policy)(self.scoring(), &Vec::from_iter(own.cloned()))?;
            let pairs = policy.iter().zip(mismatched);
            log_ratios =
                Vec::from_iter(pairs.map(|(own, reference)| own.sums[0] - reference.sums[0]));
        }
        // As in TRL, one estimate serves the rows that all devices take in one forward pass.
        let estimates = log_ratios
            .chunks(batch.sizes.all_devices)
            .flat_map(|ratios| {
                let mean = ratios.iter().sum::<f32>() / ratios.len() as f32;
                std::iter::repeat_n(mean.clamp(0.0, f32::INFINITY), ratios.len())
            });
        let rows = (matched.iter().zip(estimates)).map(|(it, z)| (it.batch_row, [it.sums[0], z]));
        Ok(Arc::new(Self {
            rows: Fed(rows.collect()),
            is_at_reference: Fed(batch.is_at_reference),
            ..self.clone()
        }))
    }
}
