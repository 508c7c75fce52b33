//! Supervised fine-tuning: the mean negative log-likelihood of the tokens that the loss mask keeps.
//!
//! ```text
//! loss = -(1 / |T|) * sum over t in T of log p(x[t] | x[..t])
//! ```
//!
//! `T` is the set of target tokens in the whole batch, so each token weighs the same.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{
    forward::ForwardPass,
    metrics::{TOKEN_ACCURACY, count_targets},
    objective::{Objective, TargetToken},
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value, ops::LinearCrossEntropy};

/// Next-token cross-entropy, as in TRL's `SFTTrainer`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sft {
    /// The share of each target's probability that is spread evenly over the vocabulary.
    pub label_smoothing: f32,
}

impl Sft {
    /// The feed of the token id that each row predicts, or [`LinearCrossEntropy::IGNORED`].
    pub const LABELS: &str = "labels";
}

impl Objective for Sft {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        examples.chunks(1).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.iter().map(count_targets).sum()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let labels = (rows.iter()).map(|row| row.map_or(LinearCrossEntropy::IGNORED, |it| it.id()));
        Ok([(Self::LABELS, Tensor::from_iter(labels, &Device::Cpu)?)].into())
    }

    fn metrics(&self) -> &[&'static str] {
        &[TOKEN_ACCURACY]
    }

    // `passes::fuse_cross_entropy` rewrites this graph into the one op `LinearCrossEntropy`.
    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let tokens = model.log_probs(g, Self::LABELS, self.label_smoothing);
        let log_likelihood = g.sum_all(tokens.log_prob);
        let loss = g.scale(log_likelihood, -1.0);
        Ok(vec![loss, g.sum_all(tokens.is_top1)])
    }
}
