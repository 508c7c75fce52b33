//! A reward model, trained with the Bradley-Terry loss on pairs. With the rewards `r₊` of the chosen
//! text and `r₋` of the rejected one, a pair's loss is
//!
//! ```text
//! -log σ(r₊ - r₋ - margin) + center_rewards_coefficient * (r₊ + r₋)²
//! ```
//!
//! The first term depends only on differences. The second keeps the rewards around zero.

use anyhow::Result;

use super::{
    expr::Formula,
    forward::ForwardPass,
    metrics::ExampleSums,
    objective::{Objective, TargetToken, batch_rows},
    sequences::{pair_feeds, row_feed},
};
use ft_data::{Example, Label};
use ft_graph::{Builder, Feeds, Value};

/// The feed with a pair's margin on the row of its rejected text.
const MARGIN: &str = "margin";

/// The objective of TRL's `RewardTrainer`.
#[derive(Clone, Copy, PartialEq)]
pub struct Reward {
    pub center_rewards_coefficient: f64,
}

impl Objective for Reward {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        batch_rows(examples).collect()
    }

    fn pools(&self) -> bool {
        true
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        batch_rows(examples).count()
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let scores = model.scores(g);
        let rewards = g.flatten(scores);
        let (pair, once) = (model.pair_sums(g, rewards), model.pair_weight(g));
        let loss = Formula::on(g, |f| {
            let [chosen, rejected] = pair.map(|reward| f.of(reward));
            let margins = f.feed(MARGIN, model.rows()).value;
            let [_, margin] = f.build(|g| model.pair_sums(g, margins));
            let loss = -(chosen - rejected - f.of(margin)).log_sigmoid()
                + self.center_rewards_coefficient * (chosen + rejected).square();
            (loss * f.of(once)).sum().value
        });
        Ok(vec![loss, model.per_example(g, &[rewards])])
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let margin = |row: TargetToken| match row.example.label {
            Label::Rejected { margin } => margin,
            _ => 0.0,
        };
        let mut feeds = pair_feeds(rows)?;
        feeds.insert(MARGIN, row_feed(rows, margin)?);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn batch_metrics(&self, examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        let rewards = Vec::from_iter(examples.iter().map(|it| f64::from(it.sums[0])));
        let each = || rewards.iter().copied();
        let margins = || rewards.chunks_exact(2).map(|pair| pair[0] - pair[1]);
        let (wins, pairs) = (margins().filter(|&it| it > 0.0), margins().len() as f64);
        vec![
            ("min_reward", each().fold(f64::INFINITY, f64::min)),
            ("mean_reward", each().sum::<f64>() / (2.0 * pairs)),
            ("max_reward", each().fold(f64::NEG_INFINITY, f64::max)),
            ("accuracy", wins.count() as f64 / pairs),
            ("margin", margins().sum::<f64>() / pairs),
        ]
    }
}
