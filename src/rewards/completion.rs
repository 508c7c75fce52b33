//! A completion with its data row, in the forms in which rewards read it.

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value, json};

use super::response_template::ResponseTemplate;
use ft_data::{Tokenizer, same_name};

pub type Row = Map<String, Value>;

/// Enough tokens to spell `<think>` and the line ends after it.
const TAG_TOKENS: usize = 16;

/// One completion to score.
#[derive(Clone, Copy, Debug)]
pub struct RewardInput<'a> {
    /// The data row as a JSON object, with its `prompt`.
    pub row: &'a str,
    pub prompt_ids: &'a [u32],
    /// The completion with its stop token, if it has one.
    pub completion_ids: &'a [u32],
}

pub struct DecodedCompletion<'a> {
    pub row: Row,
    pub ids: &'a [u32],
    /// The text without special tokens.
    pub text: String,
    /// The assistant's message, if the prompt is a chat.
    pub message: Option<Value>,
    /// Whether the prompt ends by opening the reasoning, as some chat templates do.
    starts_in_reasoning: bool,
}

impl<'a> DecodedCompletion<'a> {
    pub fn new(
        input: &RewardInput<'a>,
        tokenizer: &Tokenizer,
        template: Option<&ResponseTemplate>,
    ) -> Result<Self> {
        let (row, ids) = (parse_row(input.row)?, input.completion_ids);
        let decode = |ids| (tokenizer.as_ref().decode(ids, true)).map_err(|error| anyhow!(error));
        let text = decode(ids)?;
        let prompt_end = &input.prompt_ids[input.prompt_ids.len().saturating_sub(TAG_TOKENS)..];
        let starts_in_reasoning = decode(prompt_end)?.trim_end().ends_with("<think>");
        let message = row.get("prompt").is_some_and(Value::is_array).then(|| {
            let parsed = template.and_then(|it| it.message(tokenizer, input.prompt_ids, ids));
            parsed.unwrap_or_else(|| json!({"role": "assistant", "content": text}))
        });
        Ok(Self {
            row,
            ids,
            text,
            message,
            starts_in_reasoning,
        })
    }

    /// An item of TRL's `completions`: the text, or a list of one message.
    pub fn shaped(&self) -> Value {
        (self.message.as_ref()).map_or_else(|| json!(self.text), |message| json!([message]))
    }

    /// The message's content, or else the text.
    pub fn content(&self) -> &str {
        let content = self.message.as_ref().and_then(|it| it["content"].as_str());
        content.unwrap_or(&self.text)
    }

    /// The content after any reasoning. Reasoning that does not end leaves no answer.
    pub fn answer(&self) -> &str {
        match self.content().rsplit_once("</think>") {
            Some((_, answer)) => answer,
            None if self.content().contains("<think>") => "",
            None if self.starts_in_reasoning && !self.text.contains("</think>") => "",
            None => self.content(),
        }
    }
}

pub fn parse_row(json: &str) -> Result<Row> {
    serde_json::from_str(json).context("a prompt's row is not a JSON object")
}

/// The column that holds the right answers.
#[derive(Debug)]
pub struct ReferenceColumn {
    /// The first of these that a row has is used.
    names: Vec<String>,
}

impl ReferenceColumn {
    const USUAL: [&str; 7] = [
        "answer",
        "solution",
        "ground_truth",
        "reference",
        "target",
        "completion",
        "label",
    ];
    /// The usual names that can mean nothing but a right answer.
    const SYNONYMS: [&str; 3] = ["answer", "solution", "ground_truth"];

    /// The column `given`, or else one of the usual names, of which `preferred` is tried first.
    pub fn new(given: Option<String>, preferred: &str) -> Self {
        let others = Self::USUAL.into_iter().filter(|&it| it != preferred);
        let usual = [preferred].into_iter().chain(others).map(String::from);
        Self {
            names: given.map_or_else(|| usual.collect(), |given| vec![given]),
        }
    }

    fn cell<'r>(&self, row: &'r Row) -> Option<&'r Value> {
        let cells = self.names.iter().flat_map(|name| {
            let spellings = row.iter().filter(|(key, _)| same_name(key, name));
            let cells = row.get(name).into_iter().chain(spellings.map(|it| it.1));
            cells.map(move |cell| (name, cell))
        });
        let (first, cell) = cells.clone().next()?;
        // In a mixture, a row has null for the columns of the other data sets.
        let may_stand_in = |name: &String| name == first || Self::SYNONYMS.contains(&&**name);
        let mut filled = cells.filter(|(name, cell)| may_stand_in(name) && !cell.is_null());
        Some(filled.next().map_or(cell, |it| it.1))
    }

    /// A row's right answers: one, or several if the cell is a list. An empty cell has none.
    pub fn answers(&self, row: &Row) -> Vec<String> {
        match self.cell(row) {
            // A list of messages is a chat's completion.
            Some(Value::Array(items)) if items.iter().any(|it| it.get("role").is_some()) => {
                Vec::from_iter(items.last().map(ft_data::text_of))
            }
            Some(Value::Array(items)) => items.iter().filter_map(text).collect(),
            cell => Vec::from_iter(cell.and_then(text)),
        }
    }

    /// Refuses rows of which none has the column.
    pub fn check(&self, rows: &[Row]) -> Result<()> {
        if rows.iter().any(|row| self.cell(row).is_some()) {
            return Ok(());
        }
        Err(anyhow!(
            "it needs the right answers in a column named {}, but the data's columns are {}: \
             name the column with the option column='NAME'",
            self.names.join(" or "),
            columns_of(rows).join(", ")
        ))
    }
}

/// Every column of the rows, in the order in which they first appear.
pub fn columns_of<'r>(rows: impl IntoIterator<Item = &'r Row>) -> Vec<&'r str> {
    let mut columns = Vec::new();
    for key in rows.into_iter().flat_map(Map::keys) {
        if !columns.contains(&key.as_str()) {
            columns.push(key.as_str());
        }
    }
    columns
}

fn text(cell: &Value) -> Option<String> {
    match cell {
        Value::Null => None,
        Value::String(text) => (!text.trim().is_empty()).then(|| text.clone()),
        other => Some(other.to_string()),
    }
}
