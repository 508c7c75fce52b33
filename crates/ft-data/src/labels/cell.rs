//! Reads one cell of a label column, before the column's meaning is known.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::NormalizedString;

use super::number::{self, WrittenNumber};
use crate::row::{Origin, cell};
use crate::task::ProblemType;

/// What pandas, databases and spreadsheets write in place of a missing value.
const MISSING: [&str; 9] = [
    "nan", "null", "<na>", "#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!",
];

/// The longest label, in bytes.
const MAX_LABEL_BYTES: usize = 1000;

/// A label as its row gives it, with white space tidied.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LabelCell {
    One(String),
    List(Vec<String>),
    /// A value for each name: an object, or one column for each label.
    Named(Vec<(String, String)>),
}

/// One distinct cell of a label column, with the number of rows that have it and the first of them.
pub struct SeenLabel<'c> {
    pub cell: &'c LabelCell,
    pub rows: u64,
    pub origin: Origin,
}

impl LabelCell {
    /// `classes` are the names of a `ClassLabel` column, and `problem` is the problem type if it is
    /// known before the data is read.
    pub fn read(value: Value, classes: &[String], problem: Option<ProblemType>) -> Result<Self> {
        let item = |value: Value| item(value, classes, problem);
        let is_blank = |value: &Value| value.is_null() || cell::is_blank(value);
        let may_be_blank = problem == Some(ProblemType::MultiLabel);
        Ok(match value.as_str().and_then(nested).unwrap_or(value) {
            blank if may_be_blank && is_blank(&blank) => Self::List(Vec::new()),
            Value::Array(items) => Self::List(items.into_iter().map(item).collect::<Result<_>>()?),
            Value::Object(values) => {
                let named = values.into_iter().map(|(name, value)| {
                    let value = match may_be_blank && is_blank(&value) {
                        true => "0".into(),
                        false => item(value).with_context(|| format!("`{name:.60}`"))?,
                    };
                    Ok((name, value))
                });
                Self::Named(named.collect::<Result<_>>()?)
            }
            one => Self::One(item(one)?),
        })
    }

    /// The cell's values. Text is split at any of the `separators`.
    pub fn items(&self, separators: &[char]) -> Vec<&str> {
        match self {
            Self::One(text) if separators.is_empty() => vec![text],
            Self::One(text) => {
                let parts = bracketed(text).unwrap_or(text).split(separators);
                parts.map(str::trim).filter(|it| !it.is_empty()).collect()
            }
            Self::List(items) => items.iter().map(String::as_str).collect(),
            Self::Named(values) => values.iter().map(|(_, value)| value.as_str()).collect(),
        }
    }
}

fn item(value: Value, classes: &[String], problem: Option<ProblemType>) -> Result<String> {
    if let (Some(index), false) = (value.as_i64(), classes.is_empty()) {
        let name = usize::try_from(index).ok().and_then(|it| classes.get(it));
        return name.cloned().with_context(|| {
            format!(
                "the label is {index}, which is none of the column's {} classes; a split whose \
                 labels are hidden cannot be used, so name another, as in \
                 dataset_test_split=validation",
                classes.len()
            )
        });
    }
    let text = if value.is_null() {
        String::new()
    } else {
        cell::text(value)?
    };
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    ensure!(
        !text.is_empty(),
        "the label is blank; fill it in, or if that means that no class applies, set \
         problem_type=multi_label_classification"
    );
    ensure!(
        text.len() <= MAX_LABEL_BYTES,
        "the label has {} bytes, and the limit is {MAX_LABEL_BYTES}; name the column of the labels, \
         as in dataset_columns='{{label: COLUMN}}'",
        text.len()
    );
    ensure!(
        !MISSING.contains(&text.to_lowercase().as_str()),
        "the label is `{text}`, which stands for a missing value; fill it in"
    );
    ensure!(
        problem != Some(ProblemType::Regression)
            || WrittenNumber::parse(&text).is_some()
            || truth(&text).is_some(),
        "regression needs a number, and the label is `{text:.60}`"
    );
    Ok(text)
}

fn bracketed(text: &str) -> Option<&str> {
    text.trim().strip_prefix('[')?.strip_suffix(']')
}

/// The list or the object that `text` spells, in JSON or as Python and NumPy print a list.
fn nested(text: &str) -> Option<Value> {
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"'[^']*'|"[^"]*""#).expect("a valid pattern"));
    if text.trim_start().starts_with(['[', '{'])
        && let Ok(value) = serde_json::from_str(text)
    {
        return Some(value);
    }
    let inner = bracketed(text)?;
    let is_gap = |it: char| it == ',' || it.is_whitespace();
    if QUOTED.replace_all(inner, "").chars().all(is_gap) {
        let quoted = QUOTED.find_iter(inner).map(|it| it.as_str());
        return Some(quoted.map(|it| &it[1..it.len() - 1]).collect());
    }
    let words = || inner.split(is_gap).filter(|it| !it.is_empty());
    match words().all(|it| WrittenNumber::parse(it).is_some() || truth(it).is_some()) {
        true => Some(words().collect()),
        false => inner.contains(',').then(|| inner.split(',').collect()),
    }
}

/// The value of `true` or `false`, in any case.
pub fn truth(text: &str) -> Option<bool> {
    text.to_lowercase().parse().ok()
}

/// What all the spellings of one class share. The order of keys is the order of the classes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClassKey {
    /// A whole number. False is 0 and true is 1.
    Number(i64),
    /// Text in lower case and in Unicode's NFKC form, without a final full stop.
    Word(String),
}

impl ClassKey {
    pub fn of(text: &str) -> Self {
        match (number::whole(text), truth(text)) {
            (Some((value, _)), _) => Self::Number(value),
            (_, Some(value)) => Self::Number(value.into()),
            _ => {
                let mut word = NormalizedString::from(text);
                let word = word.nfkc().get().to_lowercase();
                Self::Word(word.strip_suffix('.').unwrap_or(&word).into())
            }
        }
    }
}
