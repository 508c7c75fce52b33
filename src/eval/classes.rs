//! Counts answers by class, for as long as the expected answers look like the labels of a classifier.

use std::collections::{BTreeMap, HashMap};

use crate::report::ConfusionMatrix;

/// The most classes that a confusion matrix can show.
const MOST_CLASSES: usize = 32;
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

#[cfg(test)]
mod tests {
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
