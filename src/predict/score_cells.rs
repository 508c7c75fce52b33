//! The cells that a reward model's or a classifier's outputs add to a row.

use serde_json::json;

use super::task::{COMPLETION, short};
use crate::{checkpoint::ScoreConfig, objectives::predicted_labels};
use ft_data::{ProblemType, source::Fields};

const SCORE: &str = "score";

/// The cells for the outputs of a row's one input, or of its chosen and its rejected one. With
/// `logits`, a classifier's outputs are also given as they are.
pub(crate) fn score_cells(head: &ScoreConfig, outputs: &[Vec<f32>], logits: bool) -> Fields {
    let cell = |name: String, number: f64| (name, short(number));
    if let [chosen, rejected] = outputs {
        let sides = [("chosen", chosen), ("rejected", rejected)].into_iter();
        return (sides.map(|(side, it)| cell(format!("{side}_{SCORE}"), it[0].into()))).collect();
    }
    let (raw, problem_type) = (&outputs[0], head.labels().problem_type);
    let named = |prefix: &str, numbers: &[f64]| {
        let each = head.names.iter().zip(numbers);
        Vec::from_iter(each.map(|(name, &number)| cell(format!("{prefix}_{name}"), number)))
    };
    let scores = Vec::from_iter(raw.iter().copied().map(f64::from));
    let is_predicted = predicted_labels(problem_type, raw);
    let mut predicted = (0..scores.len()).filter(|&at| is_predicted[at]);
    let mut cells = Fields::new();
    let probabilities = match (problem_type, &scores[..]) {
        (ProblemType::Regression, &[only]) => return Fields::from_iter([cell(SCORE.into(), only)]),
        (ProblemType::Regression, _) => return Fields::from_iter(named(SCORE, &scores)),
        (ProblemType::MultiLabel, _) => {
            let names = predicted.map(|at| json!(head.names[at]));
            cells.insert(COMPLETION.into(), names.collect());
            Vec::from_iter(scores.iter().map(|score| 1.0 / (1.0 + (-score).exp())))
        }
        (ProblemType::SingleLabel, _) => {
            let best = predicted.next().unwrap_or(0);
            let powers = || scores.iter().map(|score| (score - scores[best]).exp());
            let total: f64 = powers().sum();
            cells.insert(COMPLETION.into(), json!(head.names[best]));
            cells.extend([cell(SCORE.into(), 1.0 / total)]);
            powers().map(|power| power / total).collect()
        }
    };
    cells.extend(named("probability", &probabilities));
    if logits {
        cells.extend(named("logit", &scores));
    }
    cells
}
