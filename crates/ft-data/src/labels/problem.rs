//! Infers a classifier's problem type from its labels, and refuses to guess where they are ambiguous.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::cell::{ClassKey, LabelCell, SeenLabel};
use super::number::WrittenNumber;
use crate::task::ProblemType::{self, MultiLabel, Regression, SingleLabel};

/// With more classes than this, labels that look like measurements or free text are questioned.
const FEW_CLASSES: usize = 20;

/// The characters that separate several labels in one cell. A comma counts only in a column that has
/// neither of the others, since a label may contain one.
pub fn separators(seen: &[SeenLabel]) -> &'static [char] {
    const RARE: &[char] = &[';', '|'];
    let has_rare = |it: &SeenLabel| matches!(it.cell, LabelCell::One(text) if text.contains(RARE));
    if seen.iter().any(has_rare) {
        RARE
    } else {
        &[',']
    }
}

/// The number that a label stands for, if any.
pub fn value_of(text: &str) -> Option<f64> {
    match ClassKey::of(text) {
        ClassKey::Number(value) => Some(value as f64),
        ClassKey::Word(_) => WrittenNumber::parse(text).map(|it| it.value),
    }
}

fn is_whole(text: &str) -> bool {
    matches!(ClassKey::of(text), ClassKey::Number(_))
}

pub fn infer(seen: &[SeenLabel]) -> Result<ProblemType> {
    let items = || seen.iter().flat_map(|it| it.cell.items(&[]));
    let texts = seen.iter().map(|it| match it.cell {
        LabelCell::One(text) => Some((text.as_str(), it)),
        _ => None,
    });
    if let Some(texts) = texts.collect::<Option<Vec<_>>>() {
        return of_single_values(&texts, seen);
    }
    let is_measure = |text| match seen[0].cell {
        LabelCell::Named(_) => !matches!(ClassKey::of(text), ClassKey::Number(0 | 1)),
        _ => !is_whole(text),
    };
    match items().all(|it| value_of(it).is_some()) && items().any(is_measure) {
        true => Ok(Regression),
        false => Ok(MultiLabel),
    }
}

fn of_single_values(texts: &[(&str, &SeenLabel)], seen: &[SeenLabel]) -> Result<ProblemType> {
    let find = |test: &dyn Fn(&str) -> bool| texts.iter().find(|(text, _)| test(text));
    let keys = BTreeSet::from_iter(texts.iter().map(|(text, _)| ClassKey::of(text)));
    let separators = separators(seen);
    let is_list = |text: &str| {
        let is_class = |part: &str| keys.contains(&ClassKey::of(part.trim()));
        value_of(text).is_none()
            && text.contains(separators)
            && (separators != [','] || text.split(separators).any(is_class))
    };
    if let Some((text, SeenLabel { origin, .. })) = find(&is_list) {
        bail!(
            "{origin}: the label `{text:.60}` may be one class or several; set \
             problem_type={MultiLabel} to split it, or problem_type={SingleLabel} to keep it whole"
        );
    }
    let word = find(&|text| value_of(text).is_none());
    let fraction = find(&|text| value_of(text).is_some() && !is_whole(text));
    if let (Some((word, at)), Some((number, other))) = (word, find(&|it| value_of(it).is_some())) {
        bail!(
            "{}: the label `{word:.60}` is a word, and `{number:.60}` at {} is not; correct one of \
             them, or set problem_type={SingleLabel} if both are classes. With \
             problem_type={Regression}, skip_bad_rows=true leaves the words out",
            at.origin,
            other.origin
        );
    }
    if fraction.is_some() {
        // A list of class ids has no sign, no point and no leading zero.
        let may_be_ids = |text: &str| {
            let is_id = |part: &str| part.parse::<u32>().is_ok_and(|id| id.to_string() == part);
            text.split(',').all(is_id)
        };
        if let (Some((text, at)), None) = (fraction, find(&|text| !may_be_ids(text))) {
            bail!(
                "{}: the label `{text}` may be a number with a decimal comma or a list of classes; \
                 set problem_type={Regression} or problem_type={MultiLabel}",
                at.origin
            );
        }
        return Ok(Regression);
    }
    // GLUE and SNLI mark a row that has no label with -1, and transformers with -100. A scale such as
    // -1, 0, 1 is symmetric.
    let mut ascending = keys.iter();
    if let (
        Some(&ClassKey::Number(low @ ..0)),
        Some(ClassKey::Number(0)),
        Some(&ClassKey::Number(high)),
    ) = (ascending.next(), ascending.next(), ascending.next_back())
        && low != -high
        && let Some((text, at)) = find(&|text| ClassKey::of(text) == ClassKey::Number(low))
    {
        bail!(
            "{}: the label `{text}` may be a class, or mark a row that has none; remove such rows, \
             or set problem_type={SingleLabel} if it is a class",
            at.origin
        );
    }
    let (classes, rows) = (keys.len(), seen.iter().map(|it| it.rows).sum::<u64>());
    let is_sparse = match (keys.first(), keys.last()) {
        (Some(ClassKey::Number(low)), Some(ClassKey::Number(high))) => {
            high.abs_diff(*low) > 2 * classes as u64
        }
        _ => false,
    };
    if classes > FEW_CLASSES && (is_sparse || 2 * classes as u64 > rows) {
        let other = match word {
            None => format!("set problem_type={Regression} if they are quantities"),
            Some(_) => "name the column of the labels in dataset_columns if this is not it".into(),
        };
        bail!(
            "{}: the {rows} rows have {classes} different labels, such as `{:.60}`, which is unlike \
             classes; {other}, or set problem_type={SingleLabel}",
            texts[0].1.origin,
            texts[0].0
        );
    }
    Ok(SingleLabel)
}
