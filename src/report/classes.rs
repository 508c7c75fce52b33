//! The scores of a classifier: a confusion matrix, and each class's precision and recall.

use serde::{Deserialize, Serialize};

/// How the held-out rows of each class were answered, where the expected answers are few.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfusionMatrix {
    /// The distinct expected answers, in their normal form and in alphabetical order.
    pub classes: Vec<String>,
    /// A row for each expected class, and a column for each generated one. A last column counts the
    /// generated answers that are no class.
    pub counts: Vec<Vec<usize>>,
}

/// One class's scores, as scikit-learn's `precision_recall_fscore_support` gives them with
/// `zero_division=0`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassScore {
    /// The expected answer.
    pub answer: String,
    /// Of the rows that got this answer, the share that expected it.
    pub precision: f64,
    /// Of the rows that expected this answer, the share that got it.
    pub recall: f64,
    /// The harmonic mean of precision and recall.
    pub f1: f64,
    /// The number of rows that expected this answer.
    pub support: usize,
    /// The class's row of [`ConfusionMatrix::counts`]. A classifier's has no column for other
    /// answers, and is empty if rows have several labels or the classes are many.
    pub generated: Vec<usize>,
}

impl ClassScore {
    /// The scores of a class that `support` rows expected, `given` rows got, and `right` rows did both.
    pub(crate) fn new(answer: &str, [right, given, support]: [usize; 3], row: Vec<usize>) -> Self {
        let ratio = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        Self {
            answer: answer.into(),
            precision: ratio(right, given),
            recall: ratio(right, support),
            f1: ratio(2 * right, given + support),
            support,
            generated: row,
        }
    }
}

impl ConfusionMatrix {
    /// The most classes that a confusion matrix can show.
    pub(crate) const MOST_CLASSES: usize = 32;

    /// The scores of each class.
    pub fn scores(&self) -> Vec<ClassScore> {
        let score = |(index, (answer, row)): (usize, (&String, &Vec<usize>))| {
            let (right, support) = (row.get(index).copied().unwrap_or(0), row.iter().sum());
            let given = self.counts.iter().filter_map(|row| row.get(index)).sum();
            ClassScore::new(answer, [right, given, support], row.clone())
        };
        let rows = self.classes.iter().zip(&self.counts);
        rows.enumerate().map(score).collect()
    }

    /// The mean of the classes' F1 scores, in which a rare class weighs as much as a common one.
    pub fn macro_f1(&self) -> f64 {
        self.scores().iter().map(|it| it.f1).sum::<f64>() / self.classes.len().max(1) as f64
    }
}
