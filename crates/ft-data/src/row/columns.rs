//! The column names that row formats read, and finding a row's column by name.

use anyhow::{Result, bail};

use super::Fields;
use super::cell::same_name;

/// The columns that row formats read and that `dataset_columns` may have as keys.
pub const TARGETS: [&str; 18] = [
    "text",
    "prompt",
    "completion",
    "messages",
    "tools",
    "system",
    "instruction",
    "input",
    "output",
    "input_ids",
    "labels",
    "image",
    "images",
    "prefix",
    "suffix",
    "question",
    "answers",
    "multiple_choice_answer",
];

/// The further keys of `dataset_columns`, for the preference trainers, classifiers and rewards.
pub const LABELLED_TARGETS: [&str; 6] = [
    "chosen",
    "rejected",
    "label",
    "margin",
    "text_pair",
    "solution",
];

/// The columns that row formats read but that `dataset_columns` cannot produce.
const UNMAPPED: [&str; 12] = [
    "conversations",
    "contents",
    "system_instruction",
    "history",
    "chat_template_kwargs",
    "answer",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
    "seq_lengths",
    "file_name",
    "file_names",
];

/// Whether a column of this name may be read without any setting naming it.
pub fn has_meaning(name: &str) -> bool {
    TARGETS
        .iter()
        .chain(&UNMAPPED)
        .any(|known| same_name(known, name))
}

/// The column called `name`, in any case and with any spacing.
pub fn find<'f>(fields: &'f Fields, name: &str) -> Result<Option<&'f String>> {
    if let Some((key, _)) = fields.get_key_value(name) {
        return Ok(Some(key));
    }
    let mut alike = fields.keys().filter(|key| same_name(key, name));
    match (alike.next(), alike.next()) {
        (Some(a), Some(b)) => {
            bail!("both `{a}` and `{b}` could be the column `{name}`; rename one")
        }
        (found, _) => Ok(found),
    }
}

/// A clause that lists a row's columns, for an error message.
pub fn list(fields: &Fields) -> String {
    let names: Vec<_> = fields
        .keys()
        .take(40)
        .map(|name| format!("`{name:.60}`"))
        .collect();
    format!("the row's columns are {}", names.join(", "))
}
