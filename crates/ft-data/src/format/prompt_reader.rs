//! Reads a row as a prompt, in the row formats of training but with no need of an answer.
//!
//! The row's answer is replaced by one that the caller gives, and the row is then read by the code
//! that reads training rows. That is what keeps the two prompts the same.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cells::{RowCells, messages_in};
use super::mapping::ColumnMapping;
use super::reader::{ALPACA_INSTRUCTION, ALPACA_RESPONSE, alpaca, tokens};
use super::record::Record;
use super::row_format::RowFormat;
use super::task_format::{ANSWER_PAIRS, PROMPT_COLUMNS, QUESTION_COLUMNS};
use super::{ignored_columns, image_column, pairs};
use crate::chat::{role_of, turn};
use crate::image::ImageSource;
use crate::row::{Fields, Row, cell, columns};
use crate::settings::DataSettings;
use crate::tokenizer::Tokenizer;

/// The keys of `dataset_columns` that make a row's answer.
const ANSWERS: [&str; 11] = [
    "solution",
    "chosen",
    "rejected",
    "label",
    "margin",
    "completion",
    "output",
    "suffix",
    "multiple_choice_answer",
    "answers",
    "labels",
];

/// The row formats in order of precedence. Training reads `prompt` only beside `completion`, so by itself
/// it comes late. A `text` beside another format's columns is usually the whole example, answer included.
const FORMATS: [RowFormat; 9] = [
    RowFormat::Tokens,
    RowFormat::Messages("messages"),
    RowFormat::Messages("conversations"),
    RowFormat::Prefix,
    RowFormat::Question("answer"),
    RowFormat::Alpaca,
    RowFormat::Messages("contents"),
    RowFormat::Completion,
    RowFormat::Text,
];

/// The value of `dataset_columns`.
pub type ColumnSources = BTreeMap<String, String>;

/// What a prompt that is plain text becomes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TextPrompt {
    /// The text is continued as it is.
    #[default]
    Unchanged,
    /// The text is a user's message.
    UserTurn,
    /// The text goes between Alpaca's headings.
    Alpaca,
}

/// How the rows of a file become prompts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PromptRules {
    /// The column mappings that the model was trained with. The first that fits the rows applies.
    pub mappings: Vec<ColumnSources>,
    /// A system message, in place of the rows' `system` column.
    pub system: Option<String>,
    /// Whether the model may have been trained on rows that are plain text, and not chats.
    pub may_be_plain: bool,
    /// The rows' columns that are read only by a mapping that names them.
    pub left_out: Vec<String>,
    /// Whether the model was trained on sampled completions, where a bare question is a prompt too.
    pub reads_questions: bool,
}

impl PromptRules {
    /// The rules for a prompt that is given whole, so that only its answer is mapped.
    pub fn for_answers_only(&self) -> Self {
        let mut mappings = self.mappings.clone();
        for mapping in &mut mappings {
            mapping.retain(|target, _| cell::is_among(&ANSWERS, target));
        }
        Self {
            mappings,
            ..Self::default()
        }
    }

    /// The columns that the prompts are made from, which help to find a CSV file's header.
    pub fn columns(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for sources in &self.mappings {
            names.extend(ColumnMapping::new(sources, None, None)?.inputs().cloned());
        }
        Ok(names)
    }
}

/// Reads the rows of one file as prompts.
pub struct PromptReader {
    mapping: ColumnMapping,
    /// The column that the lines of a text file stand for.
    line_column: Option<String>,
    /// The text that the mapping puts before and after an answer.
    answer_frame: [String; 2],
    /// The pairs of columns that may hold a chosen and a rejected answer.
    answer_pairs: Vec<[String; 2]>,
    text_field: String,
    text_prompt: TextPrompt,
    system: Option<String>,
    may_be_plain: bool,
    left_out: Vec<String>,
    reads_questions: bool,
    /// The text before a reply, if the rows are chats that are already rendered.
    reply_marker: Option<String>,
    image_columns: Vec<String>,
    reads_images: bool,
    task_prefix: &'static str,
}

impl PromptReader {
    /// `reply_marker` is what the chat template writes between a user's message and the reply.
    pub fn new(
        first: &Row,
        rules: &PromptRules,
        settings: &DataSettings,
        (text_prompt, reply_marker): (TextPrompt, Option<String>),
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        ignored_columns::check_not_by_column(&first.fields)?;
        let (mapping, answer_frame, line_column) = choose_mapping(&first.fields, rules, settings)?;
        let reads_images = !matches!(tokenizer.processor(), Ok(None));
        let processor = tokenizer.processor().ok().flatten();
        let maps_text = mapping.targets().any(|target| target == "text");
        let renamed = (rules.mappings.iter())
            .filter_map(|it| Some([it.get("chosen")?.clone(), it.get("rejected")?.clone()]));
        let usual = ANSWER_PAIRS.map(|names| names.map(String::from));
        let mut reader = Self {
            answer_pairs: renamed.chain(usual).collect(),
            mapping,
            line_column,
            answer_frame,
            text_field: match maps_text || first.fields.keys().eq(["text"]) {
                true => "text".into(),
                false => settings.dataset_text_field.clone(),
            },
            text_prompt,
            system: rules.system.clone(),
            may_be_plain: rules.may_be_plain,
            left_out: rules.left_out.clone(),
            reads_questions: rules.reads_questions,
            reply_marker: None,
            image_columns: Vec::new(),
            reads_images,
            task_prefix: processor.map_or("", |processor| processor.task_prefix()),
        };
        // A first row that the mapping fails on is reported when it is read, like any other.
        let mut fields = first.fields.clone();
        reader.map(&mut fields).ok();
        let is_metadata = first.origin.is_in_metadata_file();
        reader.image_columns =
            image_column::choose(&fields, &reader.mapping, is_metadata, reads_images)?;
        let is_rendered = |marker: &String| {
            let texts = ["prompt", &reader.text_field].map(|name| get(&fields, name)?.as_str());
            rules.may_be_plain && texts.iter().flatten().any(|text| text.contains(marker))
        };
        reader.reply_marker = reply_marker.filter(is_rendered);
        Ok(reader)
    }

    /// An answer as the column mapping would have written it in training.
    pub fn frame(&self, answer: &str) -> String {
        let [before, after] = &self.answer_frame;
        match answer.starts_with(before) && answer.ends_with(after) {
            true => answer.into(),
            false => format!("{before}{answer}{after}"),
        }
    }

    /// The row as a training example whose answer is `answer`, and its images. In a chat, `answer`
    /// is the last message, and in tokens it is left out.
    pub fn read(&self, mut fields: Fields, answer: &str) -> Result<(Record, Vec<ImageSource>)> {
        self.map(&mut fields)?;
        let mapping = &self.mapping;
        self.take(&mut RowCells { fields, mapping }, answer)
    }

    /// The row's columns that its prompt is made from, in the row's order.
    pub fn columns_read(&self, own: &Fields) -> Vec<String> {
        let (mut fields, mapping) = (own.clone(), &self.mapping);
        self.map(&mut fields).ok();
        let mut row = RowCells { fields, mapping };
        self.take(&mut row, "").ok();
        let sources = mapping.columns();
        let is_read = |(name, value): &(&String, &Value)| {
            let is_replaced = mapping.targets().any(|target| target == *name)
                || self.system.is_some() && *name == "system";
            let is_taken = cell::is_filled(value) && row.fields.get(*name) == Some(&Value::Null);
            self.line_column.is_some() || cell::is_among(&sources, name) || is_taken && !is_replaced
        };
        (own.iter().filter(is_read).map(|(name, _)| name.clone())).collect()
    }

    /// Reads a mapped row, which leaves a null in each cell that is read.
    fn take(&self, row: &mut RowCells, answer: &str) -> Result<(Record, Vec<ImageSource>)> {
        let has_images = self.reads_images
            && (self.image_columns.iter()).any(|name| get(&row.fields, name).is_some());
        let format = self.format(&row.fields, has_images)?;
        let is_chat = matches!(format, RowFormat::Messages(_));
        let mut images = row.images(&self.image_columns, is_chat || !has_images)?;
        if let Some(system) = &self.system {
            (row.fields).retain(|key, _| !cell::is_among(&["system", "system_instruction"], key));
            row.fields.insert("system".into(), system.as_str().into());
        } else if self.may_be_plain
            && self.mapping.targets().next().is_some()
            && !(images.is_empty() || is_chat || format == RowFormat::Alpaca)
            && !get(&row.fields, "prompt").is_some_and(Value::is_array)
        {
            // Training gives a plain prompt about an image no system message.
            row.fields.retain(|key, _| !cell::same_name(key, "system"));
        }
        let mut record = match format {
            RowFormat::Tokens => tokens(row, true, false),
            RowFormat::Messages(column) => {
                let messages = row.need(column, cell::list)?;
                chat(row, messages, answer)
            }
            RowFormat::Completion => {
                match row.need("prompt", |side| Ok(messages_in(&side)?.unwrap_or(side)))? {
                    Value::Array(messages) => chat(row, messages, answer),
                    side => {
                        let text = cell::text(side).with_context(|| row.column("prompt"))?;
                        self.text(row, text, answer)
                    }
                }
            }
            RowFormat::Prefix => {
                let text = row.need("prefix", cell::text)?;
                self.text(row, text, answer)
            }
            RowFormat::Question(_) => {
                let text = self.task_prefix.to_owned() + &row.need("question", cell::text)?;
                self.text(row, text, answer)
            }
            RowFormat::Alpaca => {
                let as_chat = self.text_prompt == TextPrompt::UserTurn;
                alpaca(row, Some(answer), as_chat, true)
            }
            RowFormat::Text => {
                let text = row.need(&self.text_field, cell::text)?;
                let text = self.without_reply(text);
                self.text(row, text, answer)
            }
        }?;
        if let Record::Chat {
            conversation,
            prompt,
        } = &mut record
        {
            *prompt = Some(conversation.messages.len() - 1);
            images = image_column::all_in_chat(conversation, images)?;
        }
        if self.reads_images && images.is_empty() {
            image_column::refuse_unnamed(&row.fields)?;
        }
        Ok((record, images))
    }

    fn map(&self, fields: &mut Fields) -> Result<()> {
        if let Some(column) = &self.line_column
            && let Some(line) = fields.shift_remove("text")
        {
            fields.insert(column.clone(), line);
        }
        self.mapping.apply(fields)?;
        let is_made = |name: &str| self.mapping.targets().any(|target| target == name);
        fields.retain(|name, _| !self.left_out.contains(name) || is_made(name));
        if !is_made("prompt") {
            self.move_prompt_out_of_answers(fields);
        }
        if self.reads_questions {
            self.move_question_to_prompt(fields);
        }
        Ok(())
    }

    /// Makes a bare question the row's `prompt`, in the form that it had when it was sampled from.
    fn move_question_to_prompt(&self, fields: &mut Fields) -> Option<()> {
        let mut names = PROMPT_COLUMNS.into_iter();
        let name = names.find(|name| get(fields, name).is_some_and(cell::is_filled))?;
        let has_images = (image_column::NAMES.iter()).any(|name| get(fields, name).is_some());
        if QUESTION_COLUMNS.contains(&name) && !(has_images && name == "question") {
            let key = columns::find(fields, name).ok()??.clone();
            let end = if self.text_prompt == TextPrompt::UserTurn {
                ""
            } else {
                "\n"
            };
            let question = cell::text(fields[&key].take()).ok()?;
            fields.insert("prompt".into(), (question + end).into());
        }
        Some(())
    }

    /// Gives a preference pair the `prompt` that its answers start with, if training would read that.
    fn move_prompt_out_of_answers(&self, fields: &mut Fields) -> Option<()> {
        let (names, answers) = self
            .answer_pairs
            .iter()
            .find_map(|names| Some((names, [get(fields, &names[0])?, get(fields, &names[1])?])))?;
        let given = get(fields, "prompt");
        if given.is_none() && self.format(fields, self.reads_images).is_ok() {
            return None;
        }
        let prompt = pairs::prompt_within(answers, given)?;
        fields.retain(|name, _| !cell::same_name(name, "prompt"));
        fields.insert("prompt".into(), prompt);
        // A null marks a cell as read.
        for (_, answer) in (fields.iter_mut()).filter(|(name, _)| cell::is_among(names, name)) {
            *answer = Value::Null;
        }
        Some(())
    }

    /// The first format whose prompt the row has, and that has the columns which the mapping makes.
    fn format(&self, fields: &Fields, has_images: bool) -> Result<RowFormat> {
        let prompt = |format: &RowFormat| get(fields, format.columns(&self.text_field).0[0]);
        let fits = |format: &RowFormat| {
            let (needed, optional) = format.columns(&self.text_field);
            let is_read = |target: &str| {
                [&needed[..], optional, &image_column::NAMES, &["system"]]
                    .iter()
                    .any(|names| names.contains(&target))
            };
            prompt(format).is_some()
                && (has_images || !format.needs_images())
                && self.mapping.targets().all(is_read)
        };
        // The trained format tells which columns training read, where the row's own do not.
        let text = get(fields, "text").and_then(Value::as_str);
        let is_alpaca_text = self.text_prompt == TextPrompt::Alpaca
            && text.is_some_and(|text| text.contains(ALPACA_RESPONSE));
        let is_plain = self.text_prompt == TextPrompt::Unchanged && !has_images;
        let first = if self.text_field != "text" || is_alpaca_text {
            Some(RowFormat::Text)
        } else {
            (is_plain || get(fields, "completion").is_some()).then_some(RowFormat::Completion)
        };
        let fitting = Vec::from_iter(first.into_iter().chain(FORMATS).filter(fits));
        let is_filled = |format: &&RowFormat| {
            **format != RowFormat::Text && prompt(format).is_some_and(cell::is_filled)
        };
        let chosen = match fitting.first() {
            Some(RowFormat::Text) => fitting.first(),
            first => fitting.iter().find(is_filled).or(first),
        };
        chosen.copied().with_context(|| {
            format!(
                "cannot tell what the prompt is: {}. A row needs `prompt`, `messages`, \
                 `instruction`, `{}`, or `question` beside `image`. Name your column, as in \
                 dataset_columns='{{prompt: COLUMN}}'",
                columns::list(fields),
                self.text_field
            )
        })
    }

    /// A rendered chat or an Alpaca text, up to where its last reply starts.
    fn without_reply(&self, mut text: String) -> String {
        let marker = match self.text_prompt {
            TextPrompt::Alpaca => Some(ALPACA_RESPONSE),
            _ => self.reply_marker.as_deref(),
        };
        if let Some((_, reply)) = marker.and_then(|marker| text.rsplit_once(marker)) {
            text.truncate(text.len() - reply.trim_start_matches('\n').len());
        }
        text
    }

    fn text(&self, row: &mut RowCells, prompt: String, answer: &str) -> Result<Record> {
        match self.text_prompt {
            TextPrompt::UserTurn if self.reply_marker.is_none() => {
                chat(row, vec![turn("user", &prompt)], answer)
            }
            TextPrompt::Alpaca if !prompt.contains(ALPACA_INSTRUCTION) => {
                let cells = json!({"system": row.optional_text("system")?, "instruction": prompt});
                let (fields, mapping) = (serde_json::from_value(cells)?, row.mapping);
                alpaca(&mut RowCells { fields, mapping }, Some(answer), false, true)
            }
            _ => Ok(Record::Completion {
                prompt,
                completion: answer.into(),
            }),
        }
    }
}

fn get<'f>(fields: &'f Fields, name: &str) -> Option<&'f Value> {
    let mut entries = fields.iter();
    entries.find_map(|(key, value)| cell::same_name(key, name).then_some(value))
}

/// A chat in which `answer` takes the place of any replies that end `messages`.
fn chat(row: &mut RowCells, mut messages: Vec<Value>, answer: &str) -> Result<Record> {
    while (messages.pop_if(|last| role_of(last) == Some("assistant"))).is_some() {}
    ensure!(!messages.is_empty(), "the chat has no message to answer");
    row.chat(messages, vec![turn("assistant", answer)])
}

/// The mapping of the prompt's columns that fits the `first` row, the text that it puts around an
/// answer, and the column that a text file's lines stand for.
fn choose_mapping(
    first: &Fields,
    rules: &PromptRules,
    settings: &DataSettings,
) -> Result<(ColumnMapping, [String; 2], Option<String>)> {
    let compile =
        |sources: &ColumnSources| ColumnMapping::new(sources, None, settings.template_date);
    let mut unfit = Vec::new();
    for sources in &rules.mappings {
        let [prompts, answers] = [false, true].map(|is_answer| {
            let mut part = sources.clone();
            part.retain(|target, _| cell::is_among(&ANSWERS, target) == is_answer);
            compile(&part)
        });
        let (mapping, frame) = (prompts?, answers?.frame().unwrap_or_default());
        let mut missing = mapping.columns();
        let is_line = missing.len() == 1 && first.keys().eq(["text"]);
        missing.retain(|name| get(first, name).is_none());
        // A template may test for a column that only some rows have.
        let renders = || mapping.check(first).is_ok() && mapping.apply(&mut first.clone()).is_ok();
        if missing.is_empty() || is_line || renders() {
            return Ok((mapping, frame, missing.pop().filter(|_| is_line)));
        }
        unfit.push((mapping, frame, missing));
    }
    // Where training only renamed its columns, rows that have the usual names lose nothing.
    let has_usual_names = ["prompt", "messages", "instruction"]
        .iter()
        .any(|name| get(first, name).is_some());
    let only_renames = |(mapping, _, missing): &(ColumnMapping, _, Vec<String>)| {
        mapping.only_renames() && *missing == mapping.columns()
    };
    match unfit.first() {
        Some((_, _, missing)) if !has_usual_names || !unfit.iter().all(only_renames) => bail!(
            "the prompt is made from the column `{}`, but {}. Rename yours, or say how they make \
             the prompt, as in dataset_columns='{{prompt: COLUMN}}'",
            missing.join("` and `"),
            columns::list(first)
        ),
        other => {
            let frame = other.map(|(_, frame, _)| frame.clone());
            let unmapped = compile(&ColumnSources::new())?;
            Ok((unmapped, frame.unwrap_or_default(), None))
        }
    }
}
