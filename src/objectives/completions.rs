//! The metrics that DPO and KTO both report of chosen and rejected completions.

use super::metrics::ExampleSums;
use ft_data::Label;

/// The columns of the table that both objectives return, in order.
#[derive(Clone, Copy)]
pub enum Column {
    LogProb,
    Reward,
    Entropy,
    MeanLogit,
    /// DPO's count of tokens that ranked first, or KTO's estimate of the KL divergence.
    Own,
}

/// Whether an example is a pair's chosen answer, or a desirable one.
pub fn is_chosen(label: &Label) -> bool {
    matches!(label, Label::Chosen | Label::Desirable(true))
}

impl Column {
    pub fn of(self, example: &ExampleSums) -> f64 {
        example.sums[self as usize].into()
    }

    /// The mean over these examples.
    pub fn per_example(self, examples: &[&ExampleSums]) -> f64 {
        self.total(examples) / examples.len() as f64
    }

    /// The mean over these examples' tokens.
    pub fn per_token(self, examples: &[&ExampleSums]) -> f64 {
        let tokens: usize = examples.iter().map(|it| it.targets).sum();
        self.total(examples) / tokens.max(1) as f64
    }

    fn total(self, examples: &[&ExampleSums]) -> f64 {
        examples.iter().map(|example| self.of(example)).sum()
    }
}

/// The chosen examples, and the rejected ones.
pub fn sides(examples: &[ExampleSums]) -> [Vec<&ExampleSums>; 2] {
    let (chosen, rejected) = examples.iter().partition(|it| is_chosen(&it.label));
    [chosen, rejected]
}

/// The shared metrics of one batch, under TRL's names. A side that the batch lacks has none.
pub fn metrics(examples: &[ExampleSums]) -> Vec<(&'static str, f64)> {
    const NAMES: [[&str; 3]; 2] = [
        ["rewards/chosen", "logps/chosen", "logits/chosen"],
        ["rewards/rejected", "logps/rejected", "logits/rejected"],
    ];
    let (sides, all) = (sides(examples), Vec::from_iter(examples));
    let mut metrics = vec![("entropy", Column::Entropy.per_token(&all))];
    for (names, side) in NAMES.into_iter().zip(&sides) {
        if !side.is_empty() {
            metrics.extend(names.into_iter().zip([
                Column::Reward.per_example(side),
                Column::LogProb.per_example(side),
                Column::MeanLogit.per_token(side),
            ]));
        }
    }
    if sides.iter().all(|side| !side.is_empty()) {
        let [chosen, rejected] = sides.map(|side| Column::Reward.per_example(&side));
        metrics.push(("rewards/margins", chosen - rejected));
    }
    metrics
}
