//! Checks the columns that a row's format does not read, so that nothing important is ignored
//! silently.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::mapping::ColumnMapping;
use super::record::Record;
use super::task_format::ANSWER_PAIRS;
use crate::chat::role_of;
use crate::row::Fields;
use crate::row::cell::{self, is_among, same_name};

/// The columns on which a reply may depend, each with advice on how to get it read.
const CONTEXT_COLUMNS: [(&str, &str); 5] = [
    ("system", "put it in the prompt, or give the row as a chat"),
    (
        "tools",
        "give the row as a chat, since only a chat has tools",
    ),
    ("functions", "give it as `tools`, beside a chat"),
    ("history", "give the whole chat as `messages`"),
    (
        "context",
        "map it with dataset_columns, as `input` beside `instruction` or in a prompt's template",
    ),
];

/// The columns of media that no supported model reads, with LLaMA-Factory's marker for each.
const MEDIA: [([&str; 2], &str); 2] = [
    (["videos", "video"], "<video>"),
    (["audios", "audio"], "<audio>"),
];

const PAIRS: &str = "the row is a preference pair, which is for DPO (`ft dpo`), `ft kto` or \
                     `ft reward`, and not for SFT; to learn the chosen answers alone, map them with \
                     dataset_columns, as in '{prompt: COLUMN, completion: chosen}'";

/// The checks on the columns of one data set that its row format does not read.
#[derive(Default)]
pub struct IgnoredColumns {
    /// Whether the rows have a prompt and a reply, which may depend on other columns.
    has_replies: bool,
    /// Whether every reply is learnt, so that one which is marked as worse is refused.
    learns_replies: bool,
    refuses_media: bool,
    /// The columns that `dataset_columns` reads, if it is set. Setting it shows that the user chose
    /// the columns, which turns most errors into warnings.
    mapped: Option<Vec<String>>,
    /// A `dataset_columns` setting that changes nothing. Errors suggest it, as the way to confirm
    /// that other columns are to be ignored.
    same_mapping: String,
    /// Whether `dataset_columns` already is the mapping in `same_mapping`.
    is_explicit: bool,
    /// Columns that would have decided the format, had the first row filled them.
    competing: Vec<String>,
}

impl IgnoredColumns {
    /// The checks for rows with a reply, whose format was recognised by `column`.
    pub fn for_replies(mapping: &ColumnMapping, column: &str) -> Self {
        let is_mapped = mapping.targets().next().is_some();
        let target = match column {
            "conversations" | "contents" => "messages",
            other => other,
        };
        Self {
            has_replies: true,
            learns_replies: true,
            refuses_media: true,
            mapped: is_mapped.then(|| mapping.inputs().map(String::from).collect()),
            same_mapping: format!("dataset_columns='{{{target}: {column}}}'"),
            is_explicit: mapping.targets().eq([target]),
            competing: Vec::new(),
        }
    }

    /// The checks for the plain text in `column`, for a model whose maker has it read audio or
    /// video, so that a user may expect those to be trained on.
    pub fn for_media(mapping: &ColumnMapping, column: &str) -> Self {
        Self {
            has_replies: false,
            learns_replies: false,
            same_mapping: format!("dataset_columns='{{text: {column}}}'"),
            ..Self::for_replies(mapping, column)
        }
    }

    /// The checks for rows whose replies are compared, rated or classified.
    pub fn for_labelled(mapping: &ColumnMapping, column: &str) -> Self {
        Self {
            learns_replies: false,
            ..Self::for_replies(mapping, column)
        }
    }

    pub fn watch_competing(&mut self, column: &str) {
        self.competing.push(column.into());
    }

    /// Checks the cells that are `left` after `record` was read from the row, and returns any
    /// warnings.
    pub fn check(&self, left: &Fields, record: &Record) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for (key, value) in left.iter().filter(|(_, value)| cell::is_filled(value)) {
            if is_among(&self.competing, key) {
                warnings.push(format!(
                    "the column `{key}` is not read (the first row leaves it empty; give rows of \
                     each format a file of their own)"
                ));
            }
            if self.mapped.iter().any(|read| is_among(read, key)) {
                continue;
            }
            if self.refuses_media {
                self.check_media(key, record)?;
            }
            if self.learns_replies {
                self.check_preference(key, value, left, record)?;
            }
            if self.has_replies {
                warnings.extend(self.check_context(key, value, record)?);
            }
        }
        Ok(warnings)
    }

    fn check_context(&self, key: &str, value: &Value, record: &Record) -> Result<Option<String>> {
        let Some((column, remedy)) = CONTEXT_COLUMNS.iter().find(|(it, _)| same_name(it, key))
        else {
            return Ok(None);
        };
        // Chats are often built from other columns that stay in the file. Nothing is lost if the
        // record has their text.
        let text = record.text();
        if texts_in(value)
            .iter()
            .all(|part| text.contains(part.trim()))
        {
            return Ok(None);
        }
        if *column == "system" && matches!(record, Record::Chat { .. }) {
            return Ok(Some(format!(
                "the chat has a system turn of its own, which takes the place of the column `{key}`"
            )));
        }
        ensure!(
            self.mapped.is_some(),
            "the reply would be learnt without the row's `{key}`; {remedy}. To leave it out, set {}",
            self.same_mapping
        );
        Ok(Some(format!("the column `{key}` is not read ({remedy})")))
    }

    fn check_media(&self, key: &str, record: &Record) -> Result<()> {
        let Some(([_, medium], marker)) = MEDIA.iter().find(|(it, _)| is_among(it, key)) else {
            return Ok(());
        };
        let refusal = format!("the row has {medium} (`{key}`), which is not supported");
        ensure!(
            !record.text().contains(marker),
            "{refusal}, and its `{marker}` would be learnt as text; remove such rows"
        );
        ensure!(
            self.mapped.is_some(),
            "{refusal}; remove such rows, or set {} to train on the text alone",
            self.same_mapping
        );
        Ok(())
    }

    /// Refuses a reply that the data marks as the worse one.
    fn check_preference(
        &self,
        key: &str,
        value: &Value,
        row: &Fields,
        record: &Record,
    ) -> Result<()> {
        if is_rejected(key) && self.mapped.is_none() {
            // Some data sets of pairs repeat the chosen chat as `messages`, for SFT.
            let chosen = row
                .iter()
                .filter(|(key, _)| is_among(&ANSWER_PAIRS.map(|it| it[0]), key));
            let mut chosen = chosen.flat_map(|(_, value)| texts_in(value));
            let reply = record.reply();
            ensure!(
                reply.is_some_and(|reply| chosen.any(|text| text.trim() == reply.trim())),
                PAIRS
            );
        }
        // A number under `label` is usually a class, and KTO's labels are true or false.
        let is_number =
            value.is_number() || value.as_str().is_some_and(|it| it.parse::<f64>().is_ok());
        let is_rating = same_name(key, "kto_tag") || same_name(key, "label") && !is_number;
        ensure!(
            !is_rating || self.is_explicit || cell::truth(value) != Some(false),
            "its `{key}` is false, which marks an answer to avoid. Such rows are for the KTO trainer \
             (`ft kto`), and SFT would learn the answer; remove them, or if `{key}` means something \
             else, {}",
            match self.mapped {
                None => format!("set {}", self.same_mapping),
                Some(_) => "list the other `columns` in an entry of `datasets`".into(),
            }
        );
        Ok(())
    }
}

fn is_rejected(column: &str) -> bool {
    is_among(&ANSWER_PAIRS.map(|it| it[1]), column)
}

/// The strings of a cell, at any depth.
fn texts_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts_in).collect(),
        Value::Object(fields) => fields.values().flat_map(texts_in).collect(),
        _ => Vec::new(),
    }
}

/// Refuses a first row that is a whole table, column by column.
pub fn check_not_by_column(first: &Fields) -> Result<()> {
    let is_by_index = |column: &Value| {
        let cells = column.as_object().filter(|cells| !cells.is_empty());
        cells.is_some_and(|cells| cells.keys().all(|key| key.parse::<u64>().is_ok()))
    };
    ensure!(
        !first.values().all(is_by_index),
        "this is a whole table by column, as pandas' to_json() writes by default; save it with \
         to_json(orient=\"records\", lines=True)"
    );
    Ok(())
}

/// Gives a specific error for a first row of no known format, if it is a preference pair or wraps
/// the real rows, as `{"data": [...]}` does.
pub fn explain_unknown_format(first: &Fields) -> Result<()> {
    if first.keys().any(|key| is_rejected(key)) {
        bail!(PAIRS);
    }
    for (key, value) in first {
        ensure!(
            !value[0].is_object() || role_of(&value[0]).is_some(),
            "cannot tell what to train on. If the rows are the items of `{key:.60}`, save that list \
             alone, as `jq .data` does for a list named `data`; if not, map the row's columns with \
             dataset_columns"
        );
    }
    Ok(())
}
