//! The log-probability of each example's completion, which is all that a reference model gives.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::Tensor;

use super::{
    expr::{Expr, Formula},
    forward::ForwardPass,
    metrics::count_targets,
    objective::{Objective, TargetToken, batch_rows},
    sequences::{row_feed, sequence_feeds},
    sft::Sft,
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

/// The feed with the weight of each token in its completion's log-probability.
pub const TOKEN_WEIGHTS: &str = "token weights";

/// A forward-only objective. An example's first sum is its completion's log-probability.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CompletionLogProbs {
    /// LD-DPO's weight of the tokens by which an answer is longer than the other of its pair.
    pub ld_alpha: Option<f64>,
    /// Whether a second sum follows: that of WPO's aligned log-probabilities, `log(p / sum of p²)`.
    pub aligned: bool,
}

impl CompletionLogProbs {
    /// The feed [`TOKEN_WEIGHTS`].
    pub fn token_weights(self, rows: &[Option<TargetToken>]) -> Result<Tensor> {
        let Some(alpha) = self.ld_alpha else {
            return row_feed(rows, |_| 1.0);
        };
        let mut shorter: HashMap<usize, usize> = HashMap::new();
        for rows in rows.chunk_by(|a, b| a.map(|it| it.example.id) == b.map(|it| it.example.id)) {
            if let Some(TargetToken { example, .. }) = rows[0] {
                let length = shorter.entry(example.batch_row).or_insert(usize::MAX);
                *length = count_targets(example).min(*length);
            }
        }
        let mut counts: HashMap<u64, usize> = HashMap::new();
        row_feed(rows, |TargetToken { example, .. }| {
            let count = counts.entry(example.id).or_default();
            *count += 1;
            match *count <= shorter[&example.batch_row] {
                true => 1.0,
                false => alpha as f32,
            }
        })
    }
}

impl Objective for CompletionLogProbs {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.extend(sequence_feeds(rows)?);
        feeds.insert(TOKEN_WEIGHTS, self.token_weights(rows)?);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (tokens, moments) = match self.aligned {
            true => {
                let (tokens, moments) = model.log_probs_and_moments(g, Sft::LABELS);
                (tokens, Some(moments))
            }
            false => (model.log_probs(g, Sft::LABELS, 0.0), None),
        };
        Ok(Formula::on(g, |f| {
            let log_prob = f.of(tokens.log_prob);
            let weighted = log_prob * f.feed(TOKEN_WEIGHTS, model.rows());
            let aligned = moments.map(|it| log_prob - f.of(it.log_sum_sq_probs));
            let columns = Vec::from_iter([weighted].iter().chain(&aligned).map(|it| it.value));
            let table = f.build(|g| model.per_example(g, &columns));
            vec![(-weighted).sum().value, table]
        }))
    }
}

/// The feed that is 1 while the policy still is the reference model, and 0 after that.
pub const IS_AT_REFERENCE: &str = "is at reference";

/// `log π(y|x) - log π_ref(y|x)`, with the reference's log-probability in the feed of this name.
///
/// Until its first update the policy is the reference model, and the ratio is then exactly 0. Two
/// passes that are packed differently would leave rounding errors, whose signs would count as wins.
pub fn log_ratio<'f>(f: &'f Formula, model: ForwardPass, policy: Value, feed: &str) -> Expr<'f> {
    let (policy, rows) = (f.of(policy), model.rows());
    policy - (f.feed(IS_AT_REFERENCE, rows)).select(policy.detach(), f.feed(feed, rows))
}
