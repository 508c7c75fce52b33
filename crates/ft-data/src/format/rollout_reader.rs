//! Reads the rows of GRPO, RLOO and distillation: a prompt to sample from, and columns for the rewards.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::cells::{RowCells, messages_in};
use super::image_column;
use super::mapped_row::MappedRow;
use super::mapping::ColumnMapping;
use super::reader::alpaca;
use super::record::Record;
use super::task_format::{PROMPT_COLUMNS, QUESTION_COLUMNS};
use crate::chat::{Conversation, role_of, text_of, turn};
use crate::image::ImageSource;
use crate::row::{Fields, Row, cell, columns};
use crate::task::TaskOptions;
use crate::tokenizer::Tokenizer;

/// The column that gets the answer of a row for SFT. TRL's `accuracy_reward` reads it by this name.
const SOLUTION: &str = "solution";

/// Columns that a question is usually about.
const CONTEXT_COLUMNS: [&str; 4] = ["context", "passage", "choices", "options"];

/// What the model continues.
pub enum RolloutPrompt {
    Text(String),
    /// A chat. A last message from the assistant is continued, and any other is answered.
    Chat(Conversation),
}

/// The result of reading one row.
pub struct RolloutRow {
    pub prompt: RolloutPrompt,
    pub images: Vec<ImageSource>,
    /// The columns for the rewards, in which that of the images is null.
    pub columns: Fields,
    pub warnings: Vec<String>,
}

/// Reads the rows of one data set, whose prompts must all be in the column that its first row's is.
pub struct RolloutReader<'t> {
    /// One of [`PROMPT_COLUMNS`].
    column: &'static str,
    mapping: ColumnMapping,
    image_columns: Vec<String>,
    has_images: bool,
    reads_images: bool,
    options: &'t TaskOptions,
    tokenizer: &'t Tokenizer,
}

impl<'t> RolloutReader<'t> {
    pub fn new(
        first: Row,
        mapping: ColumnMapping,
        options: &'t TaskOptions,
        tokenizer: &'t Tokenizer,
    ) -> Result<Self> {
        let first = MappedRow::new(first, &mapping, tokenizer)?;
        let is_mapped = |name: &&str| mapping.targets().any(|target| target == *name);
        let cell_of = |name: &str| {
            let mut cells = first.fields.iter();
            cells.find_map(|(key, value)| cell::same_name(key, name).then_some(value))
        };
        // Concatenating data sets gives each row the columns of the others as nulls, so a column
        // that is filled is preferred.
        let names = || PROMPT_COLUMNS.into_iter();
        let column = (names().find(is_mapped))
            .or_else(|| names().find(|name| cell_of(name).is_some_and(cell::is_filled)))
            .or_else(|| names().find(|name| cell_of(name).is_some()));
        let Some(column) = column else {
            bail!(
                "cannot tell what the prompt is: {}. A row needs `prompt`, `messages`, `instruction`, \
                 `question` or `problem`. Map yours: dataset_columns='{{instruction: COLUMN}}' makes \
                 it a user's message, and '{{prompt: COLUMN}}' plain text to continue",
                first.found
            );
        };
        let is_read = |target: &str| {
            [column, "system", "tools", "completion", "output", SOLUTION].contains(&target)
                || image_column::NAMES.contains(&target)
                || target == "input" && column == "instruction"
        };
        let mut unread = mapping.targets().filter(|target| !is_read(target));
        if let Some(target) = unread.find(|it| *it == "input" || PROMPT_COLUMNS.contains(it)) {
            bail!(
                "dataset_columns makes `{target}`, but the prompt is `{column}` alone; join the \
                 columns in one template, as in '{{instruction: \"{{{{ a }}}} {{{{ b }}}}\"}}'"
            );
        }
        drop(unread);
        Ok(Self {
            column,
            mapping,
            image_columns: first.image_columns,
            has_images: first.has_images,
            reads_images: first.reads_images,
            options,
            tokenizer,
        })
    }

    /// Reads a row. `numbers` are those of its cells that `fields` has as text, for their spelling.
    pub fn read(&self, mut fields: Fields, numbers: Fields) -> Result<RolloutRow> {
        self.mapping.apply(&mut fields)?;
        let mut row = RowCells {
            fields,
            mapping: &self.mapping,
        };
        let is_chat = (row.fields.iter())
            .any(|(key, value)| cell::same_name(key, self.column) && value.is_array());
        let mut images = row.images(&self.image_columns, is_chat || !self.has_images)?;
        let mut columns = row.fields.clone();
        for (name, cell) in &mut columns {
            if let Some(number) = numbers.get(self.mapping.source(name)) {
                *cell = number.clone();
            }
        }

        let mut warnings = Vec::new();
        let (mut prompt, answer) = self.prompt(&mut row, !images.is_empty(), &mut warnings)?;
        let shown = match &mut prompt {
            RolloutPrompt::Text(text) => text.as_str().into(),
            RolloutPrompt::Chat(chat) => {
                images = image_column::all_in_chat(chat, images)?;
                chat.messages.clone().into()
            }
        };
        if self.reads_images && images.is_empty() {
            image_column::refuse_unnamed(&row.fields)?;
        }
        warnings.extend(self.unread_context(&row.fields, &shown));

        if !images.is_empty() {
            let is_single = images.len() == 1 && columns::find(&columns, "image")?.is_some();
            let mapped = image_column::NAMES.map(|name| self.mapping.source(name));
            columns.retain(|name, _| !cell::is_among(&mapped, name));
            columns.retain(|name, _| !cell::is_among(&image_column::NAMES, name));
            columns.insert(
                image_column::NAMES[usize::from(is_single)].into(),
                ().into(),
            );
        }
        if columns::find(&columns, SOLUTION)?.is_none()
            && let Some(answer) = answer.or_else(|| self.answer_in(&columns))
        {
            columns.insert(SOLUTION.into(), answer);
        }
        columns.retain(|name, _| !cell::same_name(name, "prompt"));
        columns.shift_insert(0, "prompt".into(), shown);
        Ok(RolloutRow {
            prompt,
            images,
            columns,
            warnings,
        })
    }

    /// The row's prompt and, if the row is a whole chat, the reply that ends it.
    fn prompt(
        &self,
        row: &mut RowCells,
        has_images: bool,
        warnings: &mut Vec<String>,
    ) -> Result<(RolloutPrompt, Option<Value>)> {
        let is_filled = |name: &str| {
            let mut cells = row.fields.iter();
            cells.any(|(key, value)| cell::same_name(key, name) && cell::is_filled(value))
        };
        ensure!(
            is_filled(self.column) || columns::find(&row.fields, self.column)?.is_none(),
            "{} is null or empty; fill it in or remove the row",
            row.column(self.column)
        );
        let system = self.options.system_prompt.as_deref();
        let has_own_system = is_filled("system");
        let needs_system = system.is_some() || self.mapping.targets().any(|it| it == "system");
        let has_chat_reply = columns::find(&row.fields, "completion")?
            .is_some_and(|key| role_of(&row.fields[key][0]).is_some());
        if let Some(system) = system.filter(|_| !has_own_system) {
            row.fields.retain(|key, _| !cell::same_name(key, "system"));
            row.fields.insert("system".into(), system.into());
        }
        let chats = self.tokenizer.prompts_are_chats();
        let mut answer = None;
        let record = match self.column {
            "instruction" => alpaca(row, Some(""), chats, true)?,
            "messages" | "conversations" | "contents" => {
                let messages = row.need(self.column, cell::list)?;
                row.chat(Vec::new(), messages)?
            }
            column => match row.need(column, |it| Ok(messages_in(&it)?.unwrap_or(it)))? {
                Value::Array(messages) => row.chat(Vec::new(), messages)?,
                other => {
                    let text = cell::text(other).with_context(|| row.column(column))?;
                    // As in TRL, a `prompt` that is text is continued, unless something needs a chat.
                    let is_marked = |text: &str| {
                        (self.tokenizer.layout()).is_ok_and(|layout| layout.is_marked(text))
                    };
                    let is_request = column != "prompt"
                        || needs_system
                        || has_chat_reply
                        || has_images && !is_marked(&text);
                    match chats && is_request {
                        true => row.chat(Vec::new(), vec![turn("user", &text)])?,
                        false => Record::Text(self.plain(row, text, has_images, needs_system)?),
                    }
                }
            },
        };
        let mut chat = match record {
            Record::Chat { conversation, .. } => conversation,
            other => {
                if has_own_system && !needs_system && self.column != "instruction" {
                    warnings.push(
                        "the prompt is plain text, which leaves out the column `system`".into(),
                    );
                }
                return Ok((RolloutPrompt::Text(other.text()), None));
            }
        };
        // Only `prompt` may end in the start of a reply. In the other formats that is the answer.
        while self.column != "prompt"
            && let Some(reply) = chat.pop_reply()
        {
            let is_answer = answer.is_none() && self.column != "instruction";
            answer = answer.or(is_answer.then(|| text_of(&reply).into()));
        }
        ensure!(
            chat.messages.iter().any(|it| it["role"] != "system") || self.column == "prompt",
            "the chat has no message to answer"
        );
        if system.is_some_and(|system| {
            chat.messages
                .first()
                .is_some_and(|it| text_of(it) != system)
        }) {
            warnings.push("the row's own system message takes the place of system_prompt".into());
        }
        Ok((RolloutPrompt::Chat(chat), answer))
    }

    /// A prompt for a model that takes no chats, or one that the row gives as plain text.
    fn plain(
        &self,
        row: &mut RowCells,
        text: String,
        has_images: bool,
        needs_system: bool,
    ) -> Result<String> {
        let system = row.optional_text("system")?.filter(|_| needs_system);
        let system = system.map_or(String::new(), |system| system + "\n\n");
        let processor = self.tokenizer.processor().ok().flatten();
        Ok(match (self.column, processor.filter(|_| has_images)) {
            ("prompt" | "prefix", _) => system + &text,
            (_, Some(processor)) => system + processor.task_prefix() + &text,
            (_, None) => system + &text + "\n",
        })
    }

    /// The answer that a row for SFT has beside its prompt.
    fn answer_in(&self, columns: &Fields) -> Option<Value> {
        let is_mapped = |name: &str| self.mapping.targets().any(|target| target == name);
        let mut names = ["completion", "output", "suffix"];
        names.sort_by_key(|name| !is_mapped(name));
        let key = (names.iter()).find_map(|name| columns::find(columns, name).ok()?)?;
        let cell = &columns[key];
        let messages = messages_in(cell).ok().flatten();
        match messages.as_ref().unwrap_or(cell) {
            Value::Array(list) if role_of(&cell[0]).is_some() || messages.is_some() => {
                Some(Conversation::new(list.clone()).ok()?.last_reply()?.into())
            }
            other => Some(other.clone()),
        }
    }

    /// A warning if the row has a bare question, and what it is about is `left` in another column.
    fn unread_context(&self, left: &Fields, prompt: &Value) -> Option<String> {
        let is_bare = (self.column == "instruction" || QUESTION_COLUMNS.contains(&self.column))
            && self.mapping.only_renames();
        let (name, cell) = left.iter().find(|(name, cell)| {
            is_bare && cell::is_among(&CONTEXT_COLUMNS, name) && cell::is_filled(cell)
        })?;
        let request = prompt.as_array().and_then(|it| it.last()).map(text_of);
        let request = request.as_deref().or(prompt.as_str())?;
        let is_included = cell.as_str().is_some_and(|it| request.contains(it.trim()));
        (!is_included).then(|| {
            format!(
                "the model does not see the column `{name}` (to show it, write a template for \
                 `instruction` in dataset_columns)"
            )
        })
    }
}

impl fmt::Display for RolloutReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_images {
            write!(f, "`{}` and ", self.mapping.source(&self.image_columns[0]))?;
        }
        write!(f, "`{}`", self.mapping.source(self.column))
    }
}
