//! Detects the row format of a preference trainer's or a classifier's data, and reads its rows.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::cells::RowCells;
use super::ignored_columns::IgnoredColumns;
use super::image_column;
use super::mapped_row::MappedRow;
use super::mapping::ColumnMapping;
use super::pairs::{PairReader, check_has_answer, images_of, with_last_as_completion};
use super::reader::{alpaca, integers, tokens};
use super::record::{Attachment, Record};
use super::task_format::{PairPrompt, TaskFormat, label_columns, other_command, unknown_format};
use crate::labels::{LabelCell, number::DecimalMarks};
use crate::row::{Fields, Row, cell, columns};
use crate::row_note::RowLabel;
use crate::settings::DataSettings;
use crate::task::{DataTask, ProblemType};
use crate::tokenizer::Tokenizer;

/// Columns that hold a question. Answers that lack it would be compared without it.
const QUESTIONS: [&str; 4] = ["question", "query", "problem", "input"];

/// What a row gives the model to read.
pub enum TaskInput {
    /// One record, or a pair's chosen and rejected records.
    Records(Vec<Record>),
    /// One or two texts to classify, which get no EOS.
    Texts(Vec<String>),
}

/// The result of reading one row.
pub struct TaskRow {
    pub input: TaskInput,
    /// `None` for a row that is only scored.
    pub label: Option<RowLabel>,
    /// A hash of the prompt, or of all the text if there is no prompt.
    pub prompt_hash: u64,
    pub attachment: Attachment,
    pub warnings: Vec<String>,
}

/// What the rows are read for.
#[derive(Clone, Copy)]
pub struct TaskPurpose {
    pub task: DataTask,
    /// The problem type, if it is known before the data is read.
    pub problem_type: Option<ProblemType>,
    /// Whether the rows are to be scored, and so need no label.
    pub is_scoring: bool,
}

/// Reads the rows of one data set, which must all have the format of its first row.
pub struct TaskReader {
    purpose: TaskPurpose,
    format: TaskFormat,
    label_column: Option<&'static str>,
    mapping: ColumnMapping,
    text_field: String,
    ignored_columns: IgnoredColumns,
    image_columns: Vec<String>,
    has_images: bool,
    reads_images: bool,
    has_chat_template: bool,
}

impl TaskReader {
    pub fn new(
        first: Row,
        mapping: ColumnMapping,
        purpose: TaskPurpose,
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
        let get = |name: &str| Some(&first[columns::find(&first, name).ok()??]);
        let has = |name: &str| first.keys().any(|key| cell::same_name(key, name));
        let labels = label_columns(purpose.task).iter().copied();
        let label_column = labels
            .filter(|_| !purpose.is_scoring)
            .find(|name| has(name));
        let is_text = |it: &&str| !image_column::NAMES.contains(it) && Some(*it) != label_column;
        let targets = Vec::from_iter(mapping.targets().filter(is_text));
        let text_field = match targets.contains(&"text") {
            true => "text",
            false => &settings.dataset_text_field,
        };
        let fits = |format: &TaskFormat| {
            let (needed, optional) = format.columns(text_field);
            let is_possible = match format {
                TaskFormat::Images => has_images && text_field == "text",
                TaskFormat::Pair(PairPrompt::Request, _) => {
                    get("input").is_some_and(Value::is_object)
                }
                _ => true,
            };
            is_possible
                && needed.iter().all(|name| has(name))
                && (format.is_pair() || purpose.is_scoring || label_column.is_some())
                && (targets.iter()).all(|it| needed.contains(it) || optional.contains(it))
        };
        let mut fitting = TaskFormat::all(purpose.task, purpose.is_scoring);
        fitting.retain(fits);
        // Concatenating data sets gives each row the columns of the others as nulls, so a format with
        // a filled column is preferred. A blank cell must not hide the prompts or texts of later rows.
        let is_filled = |format: &&TaskFormat| {
            let needed = format.columns(text_field).0;
            (needed.iter()).any(|name| get(name).is_some_and(cell::is_filled))
        };
        let Some(&format) = fitting.iter().find(is_filled).or(fitting.first()) else {
            let other = other_command(&first, purpose.task).filter(|_| !purpose.is_scoring);
            let other = other.map_or(String::new(), |it| format!(". {it}"));
            bail!(
                "{}{other}",
                unknown_format(purpose.task, purpose.is_scoring, &found)
            );
        };
        let own_columns = format.columns(text_field).0;
        let ignored_columns = match format {
            TaskFormat::Pair(_, [chosen, _]) => IgnoredColumns::for_labelled(&mapping, chosen),
            TaskFormat::Completion | TaskFormat::Messages(_) | TaskFormat::Alpaca => {
                IgnoredColumns::for_labelled(&mapping, own_columns[0])
            }
            _ => IgnoredColumns::default(),
        };
        Ok(Self {
            purpose,
            format,
            label_column: label_column.filter(|_| !format.is_pair()),
            text_field: text_field.into(),
            ignored_columns,
            image_columns,
            has_images,
            reads_images,
            has_chat_template: tokenizer.has_chat_template(),
            mapping,
        })
    }

    /// Whether each row has a chosen and a rejected answer.
    pub fn has_pairs(&self) -> bool {
        self.format.is_pair()
    }

    /// The name of the label's column in the user's own data.
    pub fn label_source(&self) -> Option<&str> {
        self.label_column.map(|name| self.mapping.source(name))
    }

    /// `classes` are the names of the label column's classes, if the file has them.
    pub fn read(&self, mut fields: Fields, classes: &[String]) -> Result<TaskRow> {
        self.mapping.apply(&mut fields)?;
        let mapping = &self.mapping;
        let (row, mut warnings) = (&mut RowCells { fields, mapping }, Vec::new());
        let has_margins = self.purpose.task == DataTask::Ranking && !self.purpose.is_scoring;
        for name in self
            .columns()
            .into_iter()
            .chain(has_margins.then_some("margin"))
        {
            let value = columns::find(&row.fields, name)?.map(|key| &row.fields[key]);
            if value.is_some_and(|value| !cell::is_filled(value)) {
                warnings.push(format!("the column `{}` is empty", mapping.source(name)));
            }
        }
        let label = self.label(row, classes)?;
        let is_chat = |name: &&str| cell::is_among(&["messages", "conversations"], name);
        let may_lack_images = !self.has_images || self.columns().iter().any(is_chat);
        let mut images = row.images(&self.image_columns, may_lack_images)?;
        let mut input = self.input(row, &mut warnings)?;
        let prompt_hash = match &mut input {
            TaskInput::Texts(texts) => {
                ensure!(
                    !images.is_empty() || texts.iter().any(|text| !text.trim().is_empty()),
                    "the text is empty; fill it in or remove the row"
                );
                xxh3_64(texts.join("\0").as_bytes())
            }
            TaskInput::Records(records) => {
                images = images_of(records, images)?;
                if !self.purpose.task.pools() {
                    records.iter().try_for_each(check_has_answer)?;
                }
                self.check_question(&row.fields, &records[0])?;
                warnings.extend(self.ignored_columns.check(&row.fields, &records[0])?);
                self.prompt_hash(records)
            }
        };
        if self.reads_images && images.is_empty() {
            image_column::refuse_unnamed(&row.fields)?;
        }
        Ok(TaskRow {
            input,
            label,
            prompt_hash,
            attachment: Attachment {
                row: None,
                images,
                answers: Vec::new(),
            },
            warnings,
        })
    }

    fn columns(&self) -> Vec<&str> {
        self.format.columns(&self.text_field).0
    }

    fn label(&self, row: &mut RowCells, classes: &[String]) -> Result<Option<RowLabel>> {
        let TaskPurpose {
            task,
            problem_type,
            is_scoring,
        } = self.purpose;
        Ok(Some(match (self.label_column, task) {
            _ if is_scoring => return Ok(None),
            (None, DataTask::Ranking) => RowLabel::Pair {
                margin: row.optional("margin", margin)?.unwrap_or(0.0),
            },
            (None, _) => RowLabel::Pair { margin: 0.0 },
            (Some(column), DataTask::Unpaired) => RowLabel::Rating(row.need(column, rating)?),
            (Some(column), _) => {
                let value = match columns::find(&row.fields, column)? {
                    Some(_) => row.optional(column, Ok)?.unwrap_or_default(),
                    None => row.need(column, Ok)?,
                };
                let cell = LabelCell::read(value, classes, problem_type);
                RowLabel::Cell(cell.with_context(|| row.column(column))?)
            }
        }))
    }

    fn input(&self, row: &mut RowCells, warnings: &mut Vec<String>) -> Result<TaskInput> {
        let has_chat_template = self.has_chat_template;
        let record = match self.format {
            TaskFormat::Pair(prompt, answers) => {
                let reader = PairReader {
                    prompt,
                    answers,
                    has_chat_template,
                };
                return Ok(TaskInput::Records(reader.read(row, warnings)?.into()));
            }
            TaskFormat::TokenPair(answers) => {
                let prompt = row.optional("prompt_ids", token_ids)?.unwrap_or_default();
                let records = answers.into_iter().map(|name| {
                    let ids = [&prompt[..], &row.need(name, token_ids)?].concat();
                    let loss_mask = vec![true; ids.len()];
                    Ok(Record::Tokens { ids, loss_mask })
                });
                return records.collect::<Result<_>>().map(TaskInput::Records);
            }
            TaskFormat::Completion => row.completion()?,
            TaskFormat::Messages(column) => {
                let messages = row.need(column, cell::list)?;
                with_last_as_completion(row.chat(Vec::new(), messages)?)
            }
            TaskFormat::Alpaca => {
                with_last_as_completion(alpaca(row, None, has_chat_template, false)?)
            }
            TaskFormat::Tokens => {
                // A classifier's `labels` are not those of the tokens.
                row.optional("labels", Ok)?;
                tokens(row, false, false)?
            }
            TaskFormat::Text(_) if self.purpose.task == DataTask::Ranking => {
                Record::Text(row.need(self.columns()[0], cell::text)?)
            }
            TaskFormat::Text(_) | TaskFormat::TextPair(_) | TaskFormat::Images => {
                let texts = self
                    .columns()
                    .into_iter()
                    .map(|it| row.need(it, cell::text));
                return texts.collect::<Result<_>>().map(TaskInput::Texts);
            }
        };
        Ok(match (record, self.purpose.task) {
            (record @ Record::Completion { .. }, DataTask::Classification) => {
                TaskInput::Texts(vec![record.text()])
            }
            (record, _) => TaskInput::Records(vec![record]),
        })
    }

    /// Refuses answers whose question is in a column that is not read.
    fn check_question(&self, left: &Fields, record: &Record) -> Result<()> {
        if !matches!(self.format, TaskFormat::Pair(PairPrompt::Implicit, _)) {
            return Ok(());
        }
        let is_mapped = |key: &str| self.mapping.inputs().any(|it| cell::same_name(it, key));
        for (key, value) in left.iter().filter(|it| cell::is_among(&QUESTIONS, it.0)) {
            ensure!(
                is_mapped(key)
                    || value
                        .as_str()
                        .is_none_or(|it| record.text().contains(it.trim())),
                "the answers would be compared without the row's `{key}`; \
                 dataset_columns='{{instruction: {key}}}' makes it a user's turn, and \
                 '{{prompt: {key}}}' plain text. To leave it out, list the other `columns` in an entry \
                 of `datasets`"
            );
        }
        Ok(())
    }

    fn prompt_hash(&self, records: &[Record]) -> u64 {
        let is_implicit = matches!(self.format, TaskFormat::Pair(PairPrompt::Implicit, _));
        let is_whole = self.purpose.task == DataTask::Classification;
        let prompt = match records {
            // Answers may start alike, so an implicit prompt is taken to end with its last full line.
            [Record::Completion { prompt, .. }, ..] => match prompt.rsplit_once('\n') {
                Some((lines, _)) if is_implicit => lines.into(),
                _ => prompt.as_bytes().to_vec(),
            },
            [
                Record::Chat {
                    conversation,
                    prompt: Some(count),
                },
                ..,
            ] if !is_whole => Value::from(&conversation.messages[..*count])
                .to_string()
                .into(),
            [
                Record::Tokens { ids, .. },
                Record::Tokens { ids: other, .. },
            ] => {
                let shared = ids.iter().zip(other).take_while(|(a, b)| a == b).count();
                bytemuck::cast_slice(&ids[..shared]).into()
            }
            [Record::Tokens { ids, .. }] => bytemuck::cast_slice(ids).into(),
            _ => Vec::new(),
        };
        match prompt.is_empty() {
            true => xxh3_64(records[0].text().as_bytes()),
            false => xxh3_64(&prompt),
        }
    }
}

fn rating(value: Value) -> Result<bool> {
    let word = value.as_str().map(|text| text.trim().to_lowercase());
    let by_word = match word.as_deref() {
        Some("yes" | "desirable" | "1,0") => Some(true),
        Some("no" | "undesirable" | "0,0") => Some(false),
        _ => None,
    };
    cell::truth(&value).or(by_word).with_context(|| {
        format!(
            "expected true or false, found {:.60}; map other labels with a template, as in \
             dataset_columns='{{label: \"{{{{ score | float > 3 }}}}\"}}', or use `ft classify` for classes",
            value.to_string()
        )
    })
}

fn margin(value: Value) -> Result<f32> {
    DecimalMarks::default().read(&cell::text(value)?)
}

fn token_ids(value: Value) -> Result<Vec<u32>> {
    let id = |id| u32::try_from(id).with_context(|| format!("{id} is not a token id"));
    integers(value)?.into_iter().map(id).collect()
}

impl fmt::Display for TaskReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let images = self.image_columns.first().filter(|_| self.has_images);
        let names = (images.map(String::as_str).into_iter()).chain(self.columns());
        let names = names
            .chain(self.label_column)
            .map(|it| self.mapping.source(it));
        write!(f, "`{}`", Vec::from_iter(names).join("` and `"))
    }
}
