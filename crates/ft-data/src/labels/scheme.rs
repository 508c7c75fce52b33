//! Builds a classifier's label map from its training labels, and gives each cell its label.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};

use super::cell::{ClassKey, LabelCell, SeenLabel, truth};
use super::number::{self, DecimalMarks};
use super::problem;
use crate::task::ProblemType::{self, MultiLabel, Regression, SingleLabel};
use crate::task::{Label, LabelMap};

/// The most outputs that a classifier may have.
const MAX_LABELS: usize = 100_000;

/// What is known of the labels apart from the rows.
#[derive(Clone, Copy)]
pub struct KnownLabels<'a> {
    /// The setting `problem_type`.
    pub problem_type: Option<ProblemType>,
    /// The label map of the classifier that training continues from.
    pub saved: Option<&'a LabelMap>,
    /// The names of a `ClassLabel` column.
    pub declared: &'a [String],
}

impl KnownLabels<'_> {
    /// The problem type, if the settings or the model fix it.
    pub fn fixed_problem(&self) -> Result<Option<ProblemType>> {
        let saved = self.saved.map(|it| it.problem_type);
        if let (Some(given), Some(saved)) = (self.problem_type, saved) {
            ensure!(
                given == saved,
                "problem_type={given}, but the model is a classifier for {saved}; unset it, or start \
                 from the base model"
            );
        }
        Ok(saved.or(self.problem_type))
    }
}

/// A label map, with the way in which the data writes its labels.
pub struct LabelScheme {
    pub map: LabelMap,
    /// Whether a cell has a value for each label, and not the names of those that apply.
    is_vector: bool,
    separators: &'static [char],
    marks: DecimalMarks,
    by_name: HashMap<String, u32>,
    by_key: BTreeMap<ClassKey, u32>,
    /// Whether a whole number is an index into names that came from elsewhere.
    takes_indices: bool,
    is_saved: bool,
}

impl LabelScheme {
    /// `seen` has the training labels in order of first appearance, and is not empty.
    pub fn new(seen: &[SeenLabel], known: KnownLabels) -> Result<Self> {
        let is_single = |it: &SeenLabel| matches!(it.cell, LabelCell::One(_));
        let problem_type = match known.fixed_problem()? {
            Some(fixed) => fixed,
            None if known.declared.is_empty() => problem::infer(seen)?,
            None if seen.iter().all(is_single) => SingleLabel,
            None => MultiLabel,
        };
        let separators = match problem_type {
            MultiLabel => problem::separators(seen),
            _ => &[],
        };
        let given = (known.saved.map(|it| &it.names[..]))
            .or(Some(known.declared).filter(|it| !it.is_empty() && problem_type != Regression));
        let width = match problem_type {
            Regression => Some(seen[0].cell.items(&[]).len()),
            _ => {
                vector_width(seen, separators).filter(|&it| given.is_none_or(|all| all.len() == it))
            }
        };
        let names = match (given, seen[0].cell, width) {
            (Some(names), ..) => names.to_vec(),
            (_, LabelCell::Named(values), _) => values.iter().map(|it| it.0.clone()).collect(),
            (_, _, Some(width)) => (0..width).map(|index| format!("LABEL_{index}")).collect(),
            _ => class_names(seen, separators),
        };
        ensure!(
            !names.is_empty(),
            "{}: no row has a label; fill in the column",
            seen[0].origin
        );
        ensure!(
            names.len() <= MAX_LABELS,
            "the data has {} different labels, and the limit is {MAX_LABELS}",
            names.len()
        );
        let indexed = || names.iter().zip(0..);
        let by_key = BTreeMap::from_iter(indexed().map(|(name, at)| (ClassKey::of(name), at)));
        Ok(Self {
            is_vector: width.is_some(),
            separators,
            marks: DecimalMarks::of(seen.iter().flat_map(|it| it.cell.items(separators))),
            by_name: indexed().map(|(name, at)| (name.clone(), at)).collect(),
            takes_indices: given.is_some()
                && by_key.keys().all(|it| matches!(it, ClassKey::Word(_))),
            by_key,
            is_saved: known.saved.is_some(),
            map: LabelMap {
                names,
                problem_type,
            },
        })
    }

    pub fn label(&self, cell: &LabelCell) -> Result<Label> {
        let (items, problem) = (cell.items(self.separators), self.map.problem_type);
        let count = self.map.names.len();
        if let (SingleLabel, false, LabelCell::One(_) | LabelCell::List(_), [name]) =
            (problem, self.is_vector, cell, &items[..])
        {
            return self.index(name).map(Label::Class);
        }
        let mut values = vec![0.0; count];
        if let LabelCell::Named(named) = cell {
            self.check_width(named.len())?;
            for (name, value) in named {
                values[self.index(name)? as usize] = self.value(value)?;
            }
        } else if self.is_vector && (problem == Regression || !items.is_empty()) {
            self.check_width(items.len())?;
            values = items
                .iter()
                .map(|it| self.value(it))
                .collect::<Result<_>>()?;
        } else {
            for name in items {
                values[self.index(name)? as usize] = 1.0;
            }
        }
        if problem != SingleLabel {
            return Ok(Label::Values(values));
        }
        match Vec::from_iter((0..count).filter(|&at| values[at] != 0.0))[..] {
            [class] if values[class] == 1.0 => Ok(Label::Class(class as u32)),
            _ => bail!(
                "the row does not have exactly one class; correct it, or set \
                 problem_type={MultiLabel}"
            ),
        }
    }

    /// The classes that a label names. Regression has none.
    pub fn classes(&self, label: &Label) -> Vec<usize> {
        match label {
            Label::Class(class) => vec![*class as usize],
            Label::Values(values) if self.map.problem_type == MultiLabel => {
                (0..values.len()).filter(|&at| values[at] > 0.0).collect()
            }
            _ => Vec::new(),
        }
    }

    fn check_width(&self, width: usize) -> Result<()> {
        let count = self.map.names.len();
        ensure!(
            width == count || width == 0 && self.map.problem_type == MultiLabel,
            "the label has {width} values, and the classifier has {count} outputs"
        );
        Ok(())
    }

    fn value(&self, text: &str) -> Result<f32> {
        let value =
            truth(text).map_or_else(|| self.marks.read(text), |it| Ok(u8::from(it).into()))?;
        ensure!(
            self.map.problem_type == Regression || (0.0..=1.0).contains(&value),
            "`{text}` is not between 0 and 1; correct it, or set problem_type={Regression}"
        );
        Ok(value)
    }

    fn index(&self, name: &str) -> Result<u32> {
        let (key, names) = (ClassKey::of(name), &self.map.names);
        let by_index = number::whole(name).and_then(|(index, _)| u32::try_from(index).ok());
        let by_index = by_index.filter(|&it| self.takes_indices && (it as usize) < names.len());
        let found = self.by_name.get(name).or(self.by_key.get(&key)).copied();
        found.or(by_index).with_context(|| {
            let shown = Vec::from_iter(names.iter().take(20).map(|it| format!("`{it:.60}`")));
            let shown = shown.join(", ") + if names.len() > 20 { ", …" } else { "" };
            match self.is_saved {
                true => format!(
                    "the label `{name:.60}` is not one of the classifier's ({shown}); correct it, or \
                     start from the base model to train on new classes"
                ),
                false => format!(
                    "the label `{name:.60}` is in no training row, whose labels are {shown}; correct \
                     it, or add training rows that have it"
                ),
            }
        })
    }
}

/// The length of the lists, if all have the same and hold only values from 0 to 1.
fn vector_width(seen: &[SeenLabel], separators: &[char]) -> Option<usize> {
    let is_share =
        |text: &&str| problem::value_of(text).is_some_and(|it| (0.0..=1.0).contains(&it));
    let lists = seen.iter().map(|it| it.cell.items(separators));
    let mut lists = lists.filter(|items| !items.is_empty()).peekable();
    let width = lists.peek()?.len();
    let fits = lists.all(|items| items.len() == width && items.iter().all(is_share));
    (fits && width > 1).then_some(width)
}

/// One name for each class, in the order of their keys. It is the class's commonest spelling.
fn class_names(seen: &[SeenLabel], separators: &[char]) -> Vec<String> {
    let mut classes = BTreeMap::<_, BTreeMap<String, u64>>::new();
    for label in seen {
        for text in label.cell.items(separators) {
            let spelling = match (number::whole(text), truth(text)) {
                (Some((_, digits)), _) => digits,
                (_, Some(value)) => value.to_string(),
                _ => text.into(),
            };
            let spellings = classes.entry(ClassKey::of(text)).or_default();
            *spellings.entry(spelling).or_default() += label.rows;
        }
    }
    let mut merged = classes.values().filter(|spellings| spellings.len() > 1);
    if let Some(first) = merged.next() {
        let spellings = Vec::from_iter(first.keys().take(5).map(|it| format!("`{it:.60}`")));
        let more = match merged.count() {
            0 => String::new(),
            count => format!(", and {count} more classes have several spellings"),
        };
        log::warn!(
            "the labels {} are read as one class{more}",
            spellings.join(" and ")
        );
    }
    let commonest = |spellings: BTreeMap<String, u64>| {
        let by_rows = spellings.into_iter().min_by_key(|(_, rows)| Reverse(*rows));
        by_rows.map(|(name, _)| name)
    };
    classes.into_values().filter_map(commonest).collect()
}
