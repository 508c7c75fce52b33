//! A forward-only objective that returns each target's log-probability and entropy.

use anyhow::Result;

use super::{
    forward::ForwardPass,
    objective::{Objective, TargetToken, batch_rows},
    sequences::target_feeds,
    sft::Sft,
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

/// Its table has a row for each target, with the log-probability and then the entropy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerTokenScores {
    pub temperature: f64,
}

impl Objective for PerTokenScores {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn divides_groups(&self) -> bool {
        true
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.extend(target_feeds(rows)?);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (tokens, moments) = model.at_temperature(g, Sft::LABELS, self.temperature);
        let table = model.per_target(g, &[tokens.log_prob, moments.entropy]);
        Ok(vec![g.sum_all(tokens.log_prob), table])
    }
}
