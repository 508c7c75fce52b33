//! Detects a data set's row format from its first row, and reads every row in that format.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::cells::RowCells;
use super::ignored_columns::{self, IgnoredColumns};
use super::image_column;
use super::mapped_row::MappedRow;
use super::mapping::ColumnMapping;
use super::record::{Attachment, Record};
use super::row_format::RowFormat;
use super::task_format::other_command;
use crate::chat::turn;
use crate::row::{Fields, Row, cell, columns};
use crate::settings::DataSettings;
use crate::task::DataTask;
use crate::tokenizer::Tokenizer;

/// The label of a token that has no loss.
pub const IGNORED_LABEL: i64 = -100;
/// The heading before the request in an Alpaca prompt that is plain text.
pub const ALPACA_INSTRUCTION: &str = "### Instruction:\n";
/// The heading that ends an Alpaca prompt that is plain text.
pub const ALPACA_RESPONSE: &str = "\n\n### Response:\n";

/// The result of reading one row.
pub struct ParsedRow {
    pub record: Record,
    pub attachment: Attachment,
    /// Warnings about the row, which is still trained on.
    pub warnings: Vec<String>,
}

/// Reads the rows of one data set, which must all have the format of its first row.
pub struct RowReader {
    format: RowFormat,
    mapping: ColumnMapping,
    text_field: String,
    ignored_columns: IgnoredColumns,
    image_columns: Vec<String>,
    /// Whether the model reads images and the first row has one of `image_columns`.
    has_images: bool,
    reads_images: bool,
    /// What precedes a row's `question`.
    task_prefix: &'static str,
    /// Whether Alpaca rows become chats.
    has_chat_template: bool,
    /// Whether prompts, and tokens outside a `completion_mask`, are left out of the loss.
    completion_only: bool,
    assistant_only: bool,
}

impl RowReader {
    pub fn new(
        first: Row,
        mapping: ColumnMapping,
        settings: &DataSettings,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let MappedRow {
            fields: first,
            found,
            image_columns,
            reads_images,
            has_images,
        } = MappedRow::new(first, &mapping, tokenizer)?;
        let is_text = |target: &&str| !image_column::NAMES.contains(target);
        let targets: Vec<_> = mapping.targets().filter(is_text).collect();
        let text_field = if targets.contains(&"text") {
            "text"
        } else {
            &settings.dataset_text_field
        };
        let has = |name: &str| first.keys().any(|key| cell::same_name(key, name));
        let fits = |format: &RowFormat| {
            let (needed, optional) = format.columns(text_field);
            needed.iter().all(|name| has(name))
                && (has_images || !format.needs_images())
                && targets
                    .iter()
                    .all(|target| needed.contains(target) || optional.contains(target))
        };
        let fitting: Vec<_> = RowFormat::ALL.into_iter().filter(fits).collect();
        // Concatenating data sets gives each row the columns of the others as nulls, so a format
        // with a filled column is preferred.
        let is_filled = |format: &RowFormat| {
            let needed = format.columns(text_field).0;
            let mut filled = first.iter().filter(|(_, value)| cell::is_filled(value));
            filled.any(|(key, _)| needed.iter().any(|name| cell::same_name(key, name)))
        };
        let (skipped_formats, rest) =
            fitting.split_at(fitting.iter().position(is_filled).unwrap_or(0));
        let Some(&format) = rest.first() else {
            if targets.is_empty() {
                ignored_columns::explain_unknown_format(&first)?;
            }
            let mapped = match targets.is_empty() {
                true => String::new(),
                false => format!(", and dataset_columns makes {}", targets.join(" and ")),
            };
            let other = other_command(&first, DataTask::LanguageModeling);
            let other = other.map_or(String::new(), |it| format!(". {it}"));
            bail!(
                "cannot tell what to train on: {found}{mapped}. A row needs `{text_field}`, `prompt` \
                 with `completion`, `messages`, `conversations`, `instruction` with `output`, or \
                 `input_ids`; beside `image`, `question` with `answers` and `prefix` with `suffix` \
                 also do. Map yours: dataset_columns='{{instruction: question, output: answer}}' \
                 makes a chat, '{{prompt: question, completion: answer}}' plain text, and \
                 dataset_text_field=COLUMN learns one column whole{other}"
            );
        };
        let whole_rows = matches!(format, RowFormat::Text | RowFormat::Messages(_));
        if whole_rows && settings.completion_only_loss == Some(true) {
            log::warn!("completion_only_loss does nothing here: the rows have no `completion`");
        }
        if format == RowFormat::Text && targets.is_empty() && has("label") {
            log::warn!(
                "the column `label` is not read, and the model learns to write the texts; to predict \
                 their labels, use `ft classify`"
            );
        }
        let own_columns = format.columns(text_field).0;
        let named = &settings.dataset_text_field;
        ensure!(
            named == "text"
                || !has(named)
                || !targets.is_empty()
                || own_columns.iter().any(|own| cell::same_name(own, named)),
            "dataset_text_field names `{named}`, but the rows also have `{}`, which TRL would train on \
             instead. To train on that, unset dataset_text_field; to train on `{named}`, set \
             dataset_columns='{{text: {named}}}'",
            own_columns.join("` with `")
        );
        let processor = tokenizer.processor().ok().flatten();
        let has_other_media = processor.is_some_and(|it| !it.other_media().is_empty());
        let mut ignored_columns = match format {
            RowFormat::Text if has_other_media => IgnoredColumns::for_media(&mapping, text_field),
            RowFormat::Text | RowFormat::Tokens => IgnoredColumns::default(),
            _ => IgnoredColumns::for_replies(&mapping, own_columns[0]),
        };
        for column in skipped_formats
            .iter()
            .flat_map(|skipped| skipped.columns(text_field).0)
        {
            ignored_columns.watch_competing(column);
        }
        Ok(Self {
            format,
            ignored_columns,
            text_field: text_field.into(),
            image_columns,
            has_images,
            reads_images,
            task_prefix: processor.map_or("", |processor| processor.task_prefix()),
            has_chat_template: tokenizer.has_chat_template(),
            completion_only: settings.completion_only_loss != Some(false),
            assistant_only: settings.assistant_only_loss,
            mapping,
        })
    }

    pub fn read(&self, mut fields: Fields) -> Result<ParsedRow> {
        self.mapping.apply(&mut fields)?;
        let mut warnings = Vec::new();
        for name in self.format.columns(&self.text_field).0 {
            if columns::find(&fields, name)?.is_some_and(|key| cell::is_blank(&fields[key])) {
                let column = self.mapping.source(name);
                warnings.push(format!(
                    "the column `{column}` is empty, and is trained on as it is"
                ));
            }
        }
        let mut row = RowCells {
            fields,
            mapping: &self.mapping,
        };
        let is_chat = matches!(self.format, RowFormat::Messages(_));
        let mut images = row.images(&self.image_columns, is_chat || !self.has_images)?;
        let mut answers = Vec::new();
        let mut record = match self.format {
            RowFormat::Text => Ok(Record::Text(row.need(&self.text_field, cell::text)?)),
            RowFormat::Tokens => tokens(&mut row, self.completion_only, self.assistant_only),
            RowFormat::Completion => row.completion(),
            RowFormat::Messages(column) => {
                let messages = row.need(column, cell::list)?;
                row.chat(Vec::new(), messages)
            }
            RowFormat::Prefix => Ok(Record::Completion {
                prompt: row.need("prefix", cell::text)?,
                completion: row.need("suffix", cell::text)?,
            }),
            RowFormat::Question(column) => {
                row.question(column, self.task_prefix)
                    .map(|(record, given)| {
                        answers = given;
                        record
                    })
            }
            RowFormat::Alpaca => {
                alpaca(&mut row, None, self.has_chat_template, self.completion_only)
            }
        }?;
        ensure!(
            !images.is_empty() || !self.format.needs_images(),
            "the row has no image; fill in its column `{}` or remove the row",
            self.mapping.source(&self.image_columns[0])
        );
        if let Record::Chat { conversation, .. } = &mut record {
            images = image_column::all_in_chat(conversation, images)?;
        }
        if self.reads_images && images.is_empty() {
            image_column::refuse_unnamed(&row.fields)?;
        }
        warnings.extend(self.ignored_columns.check(&row.fields, &record)?);
        if let Record::Chat { conversation, .. } = &record {
            ensure!(
                !conversation.messages.is_empty(),
                "the chat has no messages"
            );
            ensure!(
                conversation.has_reply(),
                "the chat has no assistant turn, so only the question would be learnt; add the \
                 reply, or if it is in another column, set dataset_columns='{{prompt: messages, \
                 completion: COLUMN}}'"
            );
        }
        Ok(ParsedRow {
            record,
            attachment: Attachment {
                images,
                answers,
                row: None,
            },
            warnings,
        })
    }
}

/// Reads an Alpaca row. `answer` takes the place of its `output`.
pub(super) fn alpaca(
    row: &mut RowCells,
    answer: Option<&str>,
    as_chat: bool,
    completion_only: bool,
) -> Result<Record> {
    let instruction = row.need("instruction", cell::text)?;
    let input = row.optional_text("input")?;
    let completion = match answer {
        Some(answer) => answer.into(),
        None => row.need("output", cell::text)?,
    };
    let mut history = row.history(!completion_only)?;
    if as_chat || !history.is_empty() {
        let request = instruction + &input.map_or(String::new(), |input| format!("\n\n{input}"));
        let [request, reply] = [turn("user", &request), turn("assistant", &completion)];
        if history.is_empty() {
            return row.chat(vec![request], vec![reply]);
        }
        history.extend([request, reply]);
        return row.chat(Vec::new(), history);
    }
    let system = row
        .optional_text("system")?
        .map_or(String::new(), |system| system + "\n\n");
    let input = input.map_or(String::new(), |input| format!("\n\n### Input:\n{input}"));
    let prompt = format!("{system}{ALPACA_INSTRUCTION}{instruction}{input}{ALPACA_RESPONSE}");
    Ok(Record::Completion { prompt, completion })
}

pub(super) fn tokens(
    row: &mut RowCells,
    completion_only: bool,
    assistant_only: bool,
) -> Result<Record> {
    let ids = row.need("input_ids", integers)?;
    ensure!(
        row.optional("seq_lengths", Ok)?.is_none(),
        "the rows are already packed (`seq_lengths`); give them unpacked, with packing=true"
    );
    let mut beside = |name| {
        row.optional(name, |value| {
            let list = integers(value)?;
            ensure!(
                list.len() == ids.len(),
                "it has {} items and `input_ids` has {}",
                list.len(),
                ids.len()
            );
            Ok(list)
        })
    };
    let labels = beside("labels")?;
    let attention = beside("attention_mask")?;
    let masks = [
        beside("completion_mask")?.filter(|_| completion_only),
        beside("assistant_masks")?,
    ];
    ensure!(
        !assistant_only || labels.is_some() || masks[1].is_some(),
        "assistant_only_loss needs `labels` or `assistant_masks` beside `input_ids`"
    );
    let token = |(at, &id): (usize, &i64)| {
        let has_label = match labels.as_ref().map(|labels| labels[at]) {
            None => true,
            Some(IGNORED_LABEL) => false,
            Some(label) if label == id => true,
            Some(label) => bail!(
                "label {label} differs from its token {id}; `labels` are `input_ids`, not \
                 shifted, with {IGNORED_LABEL} where there is no loss"
            ),
        };
        let id = u32::try_from(id).with_context(|| format!("{id} is not a token id"))?;
        Ok((
            id,
            has_label && masks.iter().flatten().all(|mask| mask[at] != 0),
        ))
    };
    let unpadded = ids
        .iter()
        .enumerate()
        .filter(|(at, _)| attention.as_ref().is_none_or(|mask| mask[*at] != 0));
    let (ids, loss_mask) = unpadded.map(token).collect::<Result<_>>()?;
    Ok(Record::Tokens { ids, loss_mask })
}

impl fmt::Display for RowReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = self.format.columns(&self.text_field).0;
        if self.has_images {
            names.insert(0, self.mapping.source(&self.image_columns[0]));
        }
        write!(f, "`{}`", names.join("` and `"))
    }
}

pub(super) fn integers(value: Value) -> Result<Vec<i64>> {
    let integer = |item: Value| {
        let number = item.as_i64().or(item.as_bool().map(i64::from));
        number.with_context(|| format!("expected whole numbers, found {:.40}", item.to_string()))
    };
    cell::list(value)?.into_iter().map(integer).collect()
}
