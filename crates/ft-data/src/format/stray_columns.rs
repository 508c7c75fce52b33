//! Finds the columns of a file to answer that would enter its prompts only because of their names.
//!
//! A sheet may well have a column `input` or `system` that means something else. What tells them
//! apart is whether the run's training data had a column of that name.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::row::{Fields, cell, columns};

/// The columns that add to a prompt without any setting naming them.
pub const OPTIONAL_COLUMNS: [&str; 7] = [
    "input",
    "history",
    "system",
    "system_instruction",
    "tools",
    "functions",
    "chat_template_kwargs",
];

/// The columns that are each a whole prompt, of which a row's first is read.
const RIVALS: [&str; 6] = [
    "input_ids",
    "messages",
    "conversations",
    "instruction",
    "contents",
    "prompt",
];

const MAX_SAMPLES: usize = 256;

/// The first row of a file for each combination of filled columns whose names have a meaning.
#[derive(Default)]
pub struct RowSamples(BTreeMap<Vec<String>, Fields>);

impl RowSamples {
    /// Keeps the row if it is the first of its kind.
    pub fn add(&mut self, fields: &Fields) {
        let has_meaning =
            |name: &str| columns::has_meaning(name) || cell::is_among(&OPTIONAL_COLUMNS, name);
        // White space in an optional column would still change the prompt.
        let is_filled = |name: &str, value: &Value| match cell::is_among(&RIVALS, name) {
            true => cell::is_filled(value),
            false => !value.is_null() && value != "",
        };
        let filled = (fields.iter()).filter(|(name, it)| is_filled(name, it) && has_meaning(name));
        if self.0.len() < MAX_SAMPLES {
            let kind = filled.map(|(name, _)| name.clone()).collect();
            self.0.entry(kind).or_insert_with(|| fields.clone());
        }
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = &Fields> {
        self.0.values()
    }

    /// The columns to leave out of the prompts. `trained` gives the columns of the training data, and
    /// is called only if they matter. The result is `None` if they do and are not known.
    pub fn strays(&self, trained: impl FnOnce() -> Option<Vec<String>>) -> Option<Vec<String>> {
        let names = BTreeSet::from_iter(self.0.keys().flatten());
        let among = |known: &[&str]| {
            Vec::from_iter((names.iter().copied()).filter(|name| cell::is_among(known, name)))
        };
        let (mut suspects, rivals) = (among(&OPTIONAL_COLUMNS), among(&RIVALS));
        if suspects.is_empty() && rivals.len() < 2 {
            return Some(Vec::new());
        }
        let trained = trained()?;
        // A prompt may come in another form than in training, so a rival gives way only to a column
        // that training had and that every one of its rows fills.
        let was_trained = |name: &String| cell::is_among(&trained, name);
        let has_trained_rival = |kind: &Vec<String>| {
            (kind.iter()).any(|name| rivals.contains(&name) && was_trained(name))
        };
        suspects.extend(rivals.iter().filter(|rival| {
            (self.0.keys().filter(|kind| kind.contains(rival))).all(has_trained_rival)
        }));
        suspects.retain(|name| !was_trained(name));
        Some(suspects.into_iter().cloned().collect())
    }
}
