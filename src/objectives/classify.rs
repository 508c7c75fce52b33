//! Sequence classification, with the losses of transformers' `ForSequenceClassification` models.
//! For a text with the scores `s` and the targets `y`, of which there are `K` each, the loss is
//!
//! ```text
//! single-label   -Σ y log softmax(s)                          y = (1 - ε) one_hot(label) + ε / K
//! multi-label    -Σ (y log σ(s) + (1 - y) log σ(-s)) / K
//! regression      Σ (s - y)² / K
//! ```

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::{
    expr::Formula,
    forward::ForwardPass,
    metrics::{ExampleSums, MetricSums},
    objective::{Objective, TargetToken},
    predictions::{Predictions, targets},
    sequences::sequence_feeds,
};
use ft_data::{Example, ProblemType};
use ft_graph::{Builder, Feeds, Reduce, Shape, Value};

/// The feed with each row's target for each output, before smoothing.
const TARGETS: &str = "classifier targets";

/// The objective of transformers' `Trainer` on a sequence classifier.
#[derive(Clone, Copy, PartialEq)]
pub struct Classify {
    pub problem_type: ProblemType,
    pub num_labels: usize,
    /// `ε`, which only single-label classification has.
    pub label_smoothing: f64,
}

impl Objective for Classify {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        examples.chunks(1).collect()
    }

    fn pools(&self) -> bool {
        true
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (scores, once) = (model.scores(g), model.example_weight(g));
        let targets = g.feed(TARGETS, Shape::new(DType::F32, g.dims(scores)));
        let once = g.reshape(once, &[model.rows(), 1]);
        let loss = Formula::on(g, |f| {
            let (s, y, labels) = (f.of(scores), f.of(targets), self.num_labels as f64);
            let terms = match self.problem_type {
                ProblemType::SingleLabel => {
                    let y = y * (1.0 - self.label_smoothing) + self.label_smoothing / labels;
                    -y * f.of(f.build(|g| log_softmax(g, scores)))
                }
                ProblemType::MultiLabel => {
                    -(y * s.log_sigmoid() + (1.0 - y) * (-s).log_sigmoid()) / labels
                }
                ProblemType::Regression => (s - y).square() / labels,
            };
            (terms * f.of(once)).sum().value
        });
        Ok(vec![loss, model.per_example(g, &[scores])])
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let width = self.num_labels;
        let of_row = |row: &Option<TargetToken>| {
            row.map_or(vec![0.0; width], |row| targets(&row.example.label, width))
        };
        let targets = rows.iter().flat_map(of_row).collect();
        let mut feeds = sequence_feeds(rows)?;
        feeds.insert(
            TARGETS,
            Tensor::from_vec::<_, f32>(targets, (rows.len(), width), &Device::Cpu)?,
        );
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn batch_metrics(&self, examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        vec![Predictions::new(self.problem_type, examples).main_metric()]
    }

    fn split_metrics(&self, split: &MetricSums) -> Vec<(&'static str, f64)> {
        Predictions::new(self.problem_type, &split.examples).metrics()
    }
}

/// The log-softmax of each row. Subtracting the largest score keeps the exponentials finite.
fn log_softmax(g: &mut Builder, scores: Value) -> Value {
    let constant = g.detach(scores);
    let largest = g.reduce(Reduce::Max, constant, 1);
    Formula::on(g, |f| {
        let shifted = f.of(scores) - f.of(largest);
        let powers = shifted.exp().value;
        (shifted - f.of(f.build(|g| g.reduce(Reduce::Sum, powers, 1))).log()).value
    })
}
