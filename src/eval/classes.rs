//! Counts a classifier's predictions by class, and generated answers for as long as the expected
//! ones look like the labels of a classifier.

use std::collections::{BTreeMap, HashMap};

use crate::{
    objectives::{ExampleSums, predicted_labels, targets},
    report::{ClassScore, ConfusionMatrix},
};
use ft_data::{LabelMap, ProblemType};

const MOST_CLASSES: usize = ConfusionMatrix::MOST_CLASSES;
/// The most characters in the name of a class.
const LONGEST_CLASS: usize = 80;

#[derive(Default)]
pub struct ClassCounter {
    /// For each expected answer, how often each answer was generated. One that is too long to be a
    /// class is counted under `None`.
    counts: BTreeMap<String, HashMap<Option<String>, usize>>,
    is_free_text: bool,
}

impl ClassCounter {
    /// Counts one row, by the normal forms of its answers.
    pub fn add(&mut self, expected: String, generated: Option<String>) {
        let is_short = |text: &String| text.chars().count() <= LONGEST_CLASS;
        self.is_free_text |= !is_short(&expected) || self.counts.len() > MOST_CLASSES;
        if !self.is_free_text {
            let row = self.counts.entry(expected).or_default();
            *row.entry(generated.filter(is_short)).or_default() += 1;
        }
    }

    /// The matrix, unless the expected answers are too many or too long, or are seldom repeated.
    pub fn finish(self) -> Option<ConfusionMatrix> {
        let classes = Vec::from_iter(self.counts.keys().cloned());
        let row = |generated: &HashMap<Option<String>, usize>| {
            let mut row = vec![0; classes.len() + 1];
            for (answer, count) in generated {
                let class = answer
                    .as_ref()
                    .and_then(|it| classes.binary_search(it).ok());
                row[class.unwrap_or(classes.len())] += count;
            }
            row
        };
        let counts = Vec::from_iter(self.counts.values().map(row));
        let most = MOST_CLASSES.min(counts.iter().flatten().sum::<usize>() / 2);
        let are_few = !self.is_free_text && (2..=most).contains(&classes.len());
        are_few.then_some(ConfusionMatrix { classes, counts })
    }
}

/// Each class's scores, from a classifier's outputs for some examples. Other models have none.
pub fn class_scores(labels: Option<&LabelMap>, examples: &[ExampleSums]) -> Vec<ClassScore> {
    let Some(labels) = labels.filter(|it| it.problem_type != ProblemType::Regression) else {
        return Vec::new();
    };
    let width = labels.names.len();
    let has_matrix = labels.problem_type == ProblemType::SingleLabel && width <= MOST_CLASSES;
    let mut matrix = vec![vec![0; if has_matrix { width } else { 0 }]; width];
    let mut tallies = vec![[0; 3]; width];
    for example in examples {
        let predicted = predicted_labels(labels.problem_type, &example.sums);
        for (class, target) in targets(&example.label, width).into_iter().enumerate() {
            let (is_given, is_expected) = (predicted[class], target >= 0.5);
            let counted = [is_given && is_expected, is_given, is_expected];
            for (tally, is_counted) in tallies[class].iter_mut().zip(counted) {
                *tally += usize::from(is_counted);
            }
            for (count, &is_given) in matrix[class].iter_mut().zip(&predicted) {
                *count += usize::from(is_given && is_expected);
            }
        }
    }
    let classes = labels.names.iter().zip(tallies).zip(matrix);
    (classes.map(|((name, tally), row)| ClassScore::new(name, tally, row))).collect()
}

#[cfg(test)]
mod tests {
    use ft_data::Label;
    use serde::Deserialize;

    use super::*;
    use crate::{report::ClassScore, test_support::fixture};

    #[derive(Deserialize)]
    struct Case {
        expected: Vec<String>,
        generated: Vec<String>,
        classes: Vec<ClassScore>,
        macro_f1: f64,
    }

    fn count(rows: impl Iterator<Item = (String, String)>) -> Option<ConfusionMatrix> {
        let mut counter = ClassCounter::default();
        rows.for_each(|(expected, generated)| counter.add(expected, Some(generated)));
        counter.finish()
    }

    #[test]
    fn the_scores_are_those_of_scikit_learn() {
        let cases = std::fs::read(fixture("../classes.json")).unwrap();
        for case in serde_json::from_slice::<Vec<Case>>(&cases).unwrap() {
            let matrix = count(case.expected.into_iter().zip(case.generated)).unwrap();
            assert!((matrix.macro_f1() - case.macro_f1).abs() < 1e-12);
            assert_eq!(matrix.classes.len(), case.classes.len());
            for (found, expected) in matrix.scores().into_iter().zip(case.classes) {
                let [a, b] = [&found, &expected].map(|it| [it.precision, it.recall, it.f1]);
                assert!(
                    a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-12),
                    "{found:?}"
                );
                let [a, b] = [found, expected].map(|it| (it.answer, it.support, it.generated));
                assert_eq!(a, b);
            }
        }
    }

    fn scores_of(problem_type: ProblemType, rows: Vec<(Label, [f32; 2])>) -> Vec<ClassScore> {
        let names = vec!["a".into(), "b".into()];
        let example = |(label, sums): (Label, [f32; 2])| ExampleSums {
            id: 0,
            batch_row: 0,
            label,
            targets: 1,
            sums: sums.into(),
        };
        let examples = Vec::from_iter(rows.into_iter().map(example));
        class_scores(
            Some(&LabelMap {
                names,
                problem_type,
            }),
            &examples,
        )
    }

    #[test]
    fn a_classifier_is_scored_by_its_highest_output_or_by_each_outputs_sign() {
        let rows = [(0, [-1., -2.]), (0, [1., 2.]), (0, [1., 2.]), (1, [0., 3.])];
        let rows = rows.map(|(class, scores)| (Label::Class(class), scores));
        let [a, b] = &scores_of(ProblemType::SingleLabel, rows.into())[..] else {
            panic!()
        };
        assert_eq!(
            (a.precision, a.recall, a.f1, &a.generated[..]),
            (1.0, 1.0 / 3.0, 0.5, &[1, 2][..])
        );
        assert_eq!(
            (b.precision, b.recall, &b.generated[..]),
            (1.0 / 3.0, 1.0, &[0, 1][..])
        );

        let rows = [([1., 1.], [2., -1.]), ([0., 1.], [1., 1.])];
        let rows = rows.map(|(labels, scores)| (Label::Values(labels.into()), scores));
        let [a, b] = &scores_of(ProblemType::MultiLabel, rows.into())[..] else {
            panic!()
        };
        assert_eq!(
            [a.precision, a.recall, b.precision, b.recall],
            [0.5, 1.0, 1.0, 0.5]
        );
        assert!(a.generated.is_empty());
    }

    #[test]
    fn only_a_few_short_and_repeated_answers_are_classes() {
        let are_classes = |classes: usize, rows: usize, width: usize| {
            let answers = (0..rows).map(|row| format!("{:é>width$}", row % classes));
            count(answers.map(|it| (it.clone(), it))).is_some()
        };
        assert!(are_classes(2, 4, 80) && are_classes(32, 64, 2));
        assert!(!are_classes(1, 9, 2) && !are_classes(33, 99, 2));
        assert!(!are_classes(3, 5, 2) && !are_classes(2, 4, 81));
    }
}
