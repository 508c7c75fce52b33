//! What a classifier's scores predict, and how well, in scikit-learn's measures.

use super::metrics::ExampleSums;
use ft_data::{Label, ProblemType};

/// A label as one number for each of `width` outputs.
pub fn targets(label: &Label, width: usize) -> Vec<f32> {
    match label {
        Label::Values(values) => values.clone(),
        label => Vec::from_iter((0..width as u32).map(|at| f32::from(*label == Label::Class(at)))),
    }
}

/// Whether each label is predicted: the first with the highest score, or with several labels a text
/// each one whose probability is over a half.
pub fn predicted_labels(problem_type: ProblemType, scores: &[f32]) -> Vec<bool> {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let best = scores.iter().position(|&score| score == highest);
    let is_predicted = |at: usize| match problem_type {
        ProblemType::SingleLabel => best == Some(at),
        _ => scores[at] > 0.0,
    };
    (0..scores.len()).map(is_predicted).collect()
}

/// A classifier's scores of some examples, with their labels.
pub(super) struct Predictions<'a> {
    problem_type: ProblemType,
    examples: &'a [ExampleSums],
    width: usize,
}

impl<'a> Predictions<'a> {
    pub fn new(problem_type: ProblemType, examples: &'a [ExampleSums]) -> Self {
        Self {
            problem_type,
            examples,
            width: examples.first().map_or(0, |example| example.sums.len()),
        }
    }

    /// The one measure that also means something for a few examples.
    pub fn main_metric(&self) -> (&'static str, f64) {
        self.metrics()[0]
    }

    /// Every measure that is defined for these examples.
    pub fn metrics(&self) -> Vec<(&'static str, f64)> {
        match self.problem_type {
            ProblemType::Regression => self.of_regression(),
            _ => self.of_classes(),
        }
    }

    fn of_classes(&self) -> Vec<(&'static str, f64)> {
        // For each label, F1 is twice its hits, over how often it is predicted or expected.
        let (mut counts, mut exact) = (vec![[0.0; 2]; self.width], 0.0);
        for example in self.examples {
            let predicted = predicted_labels(self.problem_type, &example.sums);
            let expected = targets(&example.label, self.width).into_iter();
            let expected = Vec::from_iter(expected.map(|target| target >= 0.5));
            exact += f64::from(predicted == expected);
            for (at, [hits, mentions]) in counts.iter_mut().enumerate() {
                *hits += f64::from(predicted[at] && expected[at]);
                *mentions += f64::from(predicted[at]) + f64::from(expected[at]);
            }
        }
        let is_single = self.problem_type == ProblemType::SingleLabel;
        // As in scikit-learn, a class that is never expected or predicted is not one of the classes.
        counts.retain(|&[_, mentions]| mentions > 0.0 || !is_single);
        let f1 = |[hits, mentions]: [f64; 2]| 2.0 * hits / mentions.max(1.0);
        let total = [0, 1].map(|at| counts.iter().map(|count| count[at]).sum());
        let mut metrics = vec![
            ("accuracy", exact / self.examples.len() as f64),
            ("macro_f1", mean(counts.iter().copied().map(f1))),
        ];
        metrics.extend((!is_single).then_some(("micro_f1", f1(total))));
        metrics
    }

    /// With several outputs, each measure is the mean over them.
    fn of_regression(&self) -> Vec<(&'static str, f64)> {
        let mut columns = vec![Vec::new(); self.width];
        for example in self.examples {
            let pairs = example.sums.iter().zip(targets(&example.label, self.width));
            for (column, (&score, target)) in columns.iter_mut().zip(pairs) {
                column.push([score, target].map(f64::from));
            }
        }
        let outputs = Vec::from_iter(columns.iter().map(|column| {
            let centres = [0, 1].map(|at| mean(column.iter().map(|pair| pair[at])));
            let covariance = |a: usize, b: usize| {
                mean((column.iter()).map(|pair| (pair[a] - centres[a]) * (pair[b] - centres[b])))
            };
            let errors = || column.iter().map(|[score, target]| score - target);
            let mse = mean(errors().map(|error| error * error));
            let pearson = covariance(0, 1) / (covariance(0, 0) * covariance(1, 1)).sqrt();
            let r2 = 1.0 - mse / covariance(1, 1);
            [mean(errors().map(f64::abs)), mse, r2, pearson]
        }));
        let [mae, mse, r2, pearson] = [0, 1, 2, 3].map(|at| mean(outputs.iter().map(|it| it[at])));
        let mut metrics = vec![("mae", mae), ("mse", mse), ("rmse", mse.sqrt())];
        // These two are undefined if the targets or the scores are all alike.
        let relative = [("r2", r2), ("pearson", pearson)].into_iter();
        metrics.extend(relative.filter(|(_, value)| value.is_finite()));
        metrics
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}
