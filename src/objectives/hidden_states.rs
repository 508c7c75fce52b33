//! A forward-only objective that returns the final hidden states, which is all that a teacher gives.

use anyhow::Result;

use super::{
    forward::ForwardPass,
    objective::{Objective, TargetToken},
    sequences::target_feeds,
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Reduce, Value};

/// Its table has the hidden state that predicts each target. In place of a loss it has their sum, which
/// is finite if they all are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HiddenStates;

impl Objective for HiddenStates {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        examples.chunks(1).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        target_feeds(rows)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let hidden = model.model.decoder.hidden(g, &model.pass);
        let hidden = g.to_f32(hidden);
        let sums = g.reduce(Reduce::Sum, hidden, 0);
        Ok(vec![g.sum_all(sums), model.per_target(g, &[hidden])])
    }
}
