//! TRL's rewards for a right answer in mathematics. The package math-verify judges each answer, in
//! the Python worker, since only it gives TRL's verdicts.

use std::f64::consts::PI;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{
    call::RewardCall,
    completion::{DecodedCompletion, ReferenceColumn},
};

pub struct Accuracy {
    pub column: ReferenceColumn,
    kind: AccuracyKind,
}

enum AccuracyKind {
    Whole,
    /// Only the text after the first of these delimiters that occurs is judged.
    AfterReasoning(Vec<String>),
    /// The rewards of a right and a wrong answer, at no length and at `max_len` tokens.
    CosineScaled {
        max_len: usize,
        right: [f64; 2],
        wrong: [f64; 2],
    },
}

/// A verdict, or `None` for a solution that cannot be parsed, and then both as they were parsed.
#[derive(Deserialize)]
pub struct Grade(Option<f64>, String, String);

/// The rewards, and the columns that TRL adds to the table of completions.
pub type Graded = (Vec<Option<f64>>, Vec<(&'static str, Vec<Value>)>);

impl Accuracy {
    pub const NAMES: [&str; 3] = [
        "accuracy_reward",
        "reasoning_accuracy_reward",
        "get_cosine_scaled_reward",
    ];

    /// The reward that `call` names, if it names one of these.
    pub fn of(call: &mut RewardCall) -> Result<Option<Self>> {
        let kind = match call.function.as_str() {
            "accuracy_reward" => AccuracyKind::Whole,
            "reasoning_accuracy_reward" => {
                let delimiters = call.take("reasoning_delimiters")?;
                AccuracyKind::AfterReasoning(delimiters.unwrap_or(vec!["</think>".into()]))
            }
            "get_cosine_scaled_reward" => {
                let max_len = call.take("max_len")?;
                let max_len = max_len.context("it needs the option max_len=TOKENS")?;
                ensure!(max_len > 0, "`max_len` must be 1 or more");
                let mut or = |key, default| anyhow::Ok(call.take(key)?.unwrap_or(default));
                AccuracyKind::CosineScaled {
                    max_len,
                    right: [or("max_value_correct", 1.0)?, or("min_value_correct", 0.5)?],
                    wrong: [or("min_value_wrong", -1.0)?, or("max_value_wrong", -0.5)?],
                }
            }
            _ => return Ok(None),
        };
        let column = ReferenceColumn::new(call.take("column")?, "solution");
        Ok(Some(Self { column, kind }))
    }

    /// The name that TRL's metrics give the reward, where it is not the one that is called.
    pub fn metric_name(&self) -> Option<&'static str> {
        matches!(self.kind, AccuracyKind::CosineScaled { .. }).then_some("cosine_scaled_reward")
    }

    /// `grade` judges pairs of a solution and an answer.
    pub fn score(
        &self,
        completions: &[DecodedCompletion],
        grade: impl FnOnce(Vec<(&str, &str)>) -> Result<Vec<Grade>>,
    ) -> Result<Graded> {
        let solution = |it: &DecodedCompletion| self.column.answers(&it.row).into_iter().next();
        let solutions = Vec::from_iter(completions.iter().map(solution));
        let answers = Vec::from_iter(completions.iter().map(|it| self.answer(it.content())));
        let pairs = (solutions.iter().zip(&answers))
            .filter_map(|(solution, &answer)| Some((solution.as_deref().unwrap_or(""), answer?)));
        let mut grades = grade(pairs.collect())?.into_iter();
        let (mut rewards, mut parsed_solutions, mut parsed_answers) = (vec![], vec![], vec![]);
        for (completion, answer) in completions.iter().zip(answers) {
            let unfinished = || String::from("[incomplete reasoning]");
            let Grade(verdict, solution, answer) = match answer {
                Some(_) => grades.next().context("an answer was not graded")?,
                None => Grade(Some(0.0), unfinished(), unfinished()),
            };
            rewards.push(verdict.map(|it| self.reward(it, completion.ids.len())));
            parsed_solutions.push(solution.into());
            parsed_answers.push(answer.into());
        }
        let columns = match self.kind {
            AccuracyKind::CosineScaled { .. } => Vec::new(),
            _ => vec![
                ("solution", solutions.into_iter().map(Value::from).collect()),
                ("gold_parsed", parsed_solutions),
                ("answer_parsed", parsed_answers),
            ],
        };
        Ok((rewards, columns))
    }

    fn answer<'c>(&self, content: &'c str) -> Option<&'c str> {
        let AccuracyKind::AfterReasoning(delimiters) = &self.kind else {
            return Some(content);
        };
        (delimiters.iter()).find_map(|it| Some(content.rsplit_once(it.as_str())?.1))
    }

    fn reward(&self, verdict: f64, tokens: usize) -> f64 {
        let AccuracyKind::CosineScaled {
            max_len,
            right,
            wrong,
        } = self.kind
        else {
            return verdict;
        };
        let [short, long] = if verdict == 0.0 { wrong } else { right };
        let progress = (tokens as f64 / max_len as f64).min(1.0);
        long + 0.5 * (short - long) * (1.0 + (progress * PI).cos())
    }
}
