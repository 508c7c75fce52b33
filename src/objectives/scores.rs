//! A score head's outputs for each example, with no label and no loss.

use anyhow::Result;

use super::{
    forward::ForwardPass,
    objective::{Objective, TargetToken, batch_rows},
    sequences::sequence_feeds,
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

/// A forward-only objective. An example's sums are its scores. The examples of one row, such as
/// several answers to a prompt, share the pass over their common start.
#[derive(Clone, Copy, PartialEq)]
pub struct Scores;

impl Objective for Scores {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn pools(&self) -> bool {
        true
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        sequence_feeds(rows)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let scores = model.scores(g);
        Ok(vec![g.sum_all(scores), model.per_example(g, &[scores])])
    }
}
