//! Reads a row column by column, with errors that name the column.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::{Value, json};

use super::mapping::ColumnMapping;
use super::record::Record;
use crate::chat::{Conversation, role_of, tool_definitions, turn};
use crate::image::ImageSource;
use crate::row::{Fields, cell, columns};
use crate::vqa;

/// A row that is being read. Reading a column takes its value out, so what remains was not read.
pub struct RowCells<'m> {
    pub fields: Fields,
    pub mapping: &'m ColumnMapping,
}

impl RowCells<'_> {
    pub fn column(&self, name: &str) -> String {
        format!("column `{}`", self.mapping.source(name))
    }

    fn take(&mut self, name: &str) -> Result<Option<Value>> {
        let key = columns::find(&self.fields, name)?.cloned();
        let value = key.map(|key| self.fields[&key].take());
        Ok(value.filter(|value| !value.is_null()))
    }

    /// Reads the column `name` with `read`. A missing column, a null and empty text all give
    /// `None`.
    pub fn optional<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(Value) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(name)?
            .filter(|value| value != "")
            .map(read)
            .transpose()
            .with_context(|| self.column(name))
    }

    pub fn optional_text(&mut self, name: &str) -> Result<Option<String>> {
        self.optional(name, cell::text)
    }

    /// Reads the column `name` with `read`. A missing column or a null is an error.
    pub fn need<T>(&mut self, name: &str, read: impl FnOnce(Value) -> Result<T>) -> Result<T> {
        match self.take(name)? {
            Some(value) => read(value).with_context(|| self.column(name)),
            None if columns::find(&self.fields, name)?.is_some() => {
                bail!(
                    "{} is null or empty; fill it in or remove the row",
                    self.column(name)
                )
            }
            None => bail!(
                "{} is missing; {}",
                self.column(name),
                columns::list(&self.fields)
            ),
        }
    }

    /// The system message from the column `system` or Gemini's `system_instruction`. It is `None`
    /// if `starts`, the chat's first message, is a system message already.
    fn system(&mut self, starts: Option<&Value>) -> Result<Option<Value>> {
        if starts.is_some_and(|first| is_from(first, "system")) {
            return Ok(None);
        }
        let text = match self.optional("system_instruction", instruction_text)? {
            None => self.optional("system", system_text)?,
            text => text,
        };
        Ok((text.filter(|text| !text.is_empty())).map(|text| turn("system", &text)))
    }

    /// The turns of Alpaca's `history` column. Its replies have a loss, as in LLaMA-Factory.
    pub fn history(&mut self, learns_requests: bool) -> Result<Vec<Value>> {
        let turns = self.optional("history", |history| {
            let mut turns = Vec::new();
            for pair in cell::list(history)? {
                let pair = <[Value; 2]>::try_from(cell::list(pair)?).ok();
                let [request, reply] = pair.context("expected pairs of a request and a reply")?;
                turns.push(json!({"role": "user", "content": request}));
                turns.push(json!({"role": "assistant", "content": reply}));
            }
            Ok(turns)
        })?;
        let mut turns = turns.unwrap_or_default();
        // A flag on any message limits the chat's loss to its replies.
        if let Some(reply) = turns.last_mut().filter(|_| !learns_requests) {
            reply["train"] = true.into();
        }
        Ok(turns)
    }

    /// Reads `prompt` and `completion`, each of which may be text or a list of messages.
    pub fn completion(&mut self) -> Result<Record> {
        let prompt = self.need("prompt", |side| Ok(messages_in(&side)?.unwrap_or(side)))?;
        let completion = self.need("completion", |side| {
            // LLaMA-Factory's `chosen` is one message.
            let side = match role_of(&side) {
                Some(_) => json!([side]),
                None => side,
            };
            // A plain prompt's completion may be the JSON text of a whole chat. That is trained on
            // as text, unless it starts with an assistant turn.
            let is_reply = |list: &Value| prompt.is_array() || is_from(&list[0], "assistant");
            Ok(messages_in(&side)?.filter(is_reply).unwrap_or(side))
        })?;
        let text = |name, side| cell::text(side).with_context(|| self.column(name));
        if !prompt.is_array() && !completion.is_array() {
            return Ok(Record::Completion {
                prompt: text("prompt", prompt)?,
                completion: text("completion", completion)?,
            });
        }
        let messages = |name, role, side| match side {
            Value::Array(messages) if messages.is_empty() => {
                bail!("{} has no messages", self.column(name))
            }
            Value::Array(messages) => Ok(messages),
            other => Ok(vec![turn(role, &text(name, other)?)]),
        };
        let prompt = messages("prompt", "user", prompt)?;
        let completion = messages("completion", "assistant", completion)?;
        self.chat(prompt, completion)
    }

    /// A chat of the row's system message, a `prompt` that may be empty, and the `rest`.
    pub fn chat(&mut self, prompt: Vec<Value>, rest: Vec<Value>) -> Result<Record> {
        let has_prompt = !prompt.is_empty();
        let system = self.system(prompt.first().or(rest.first()))?;
        let mut conversation = Conversation::new(system.into_iter().chain(prompt))?;
        let prompt = has_prompt.then_some(conversation.messages.len());
        conversation.extend(rest)?;

        let mut tools = self.optional("tools", tool_definitions)?;
        if tools.as_ref().is_none_or(Vec::is_empty) {
            tools = self.optional("functions", tool_definitions)?;
        }
        conversation.tools = tools.filter(|tools| !tools.is_empty());
        let variables =
            self.optional("chat_template_kwargs", |value| match cell::nested(value)? {
                Value::Object(variables) => Ok(variables),
                other => bail!("expected an object, found {}", cell::describe(&other)),
            })?;
        conversation.variables = variables.unwrap_or_default();
        Ok(Record::Chat {
            conversation,
            prompt,
        })
    }

    /// The images in the first of the columns `names` that has any. Unless `may_be_null`, a null in
    /// such a column is an error, since an image has gone missing.
    pub fn images(&mut self, names: &[String], may_be_null: bool) -> Result<Vec<ImageSource>> {
        for name in names {
            let images = match may_be_null || columns::find(&self.fields, name)?.is_none() {
                true => self
                    .optional(name, ImageSource::all_in)?
                    .unwrap_or_default(),
                false => self.need(name, ImageSource::all_in)?,
            };
            if !images.is_empty() {
                return Ok(images);
            }
        }
        Ok(Vec::new())
    }

    /// Reads a visual question. Returns the record, whose completion is the commonest answer, and
    /// all the reference answers.
    pub fn question(&mut self, answer_column: &str, task: &str) -> Result<(Record, Vec<String>)> {
        let prompt = task.to_owned() + &self.need("question", cell::text)?;
        let read = if answer_column == "answers" {
            vqa::listed_answers
        } else {
            vqa::answers
        };
        let learnt = self.need(answer_column, read)?;
        let completion = vqa::commonest(&learnt).cloned().unwrap_or_default();
        let answers = self
            .optional("answers", vqa::listed_answers)?
            .unwrap_or(learnt);
        Ok((Record::Completion { prompt, completion }, answers))
    }
}

/// The text of a system message that is given as text or as a list of text parts.
fn system_text(content: Value) -> Result<String> {
    Ok(Conversation::new([json!({"role": "system", "content": content})])?.text())
}

/// The text of Gemini's `systemInstruction`, which is a message whose role is ignored.
fn instruction_text(instruction: Value) -> Result<String> {
    let mut message = match instruction {
        Value::String(text) if !text.trim_start().starts_with('{') => return Ok(text),
        other => cell::nested(other)?,
    };
    ensure!(
        message.is_object(),
        "expected text, or an object with `parts`"
    );
    message["role"] = "system".into();
    Ok(Conversation::new([message])?.text())
}

fn is_from(message: &Value, role: &str) -> bool {
    role_of(message).is_some_and(|own| own == role)
}

/// The messages in a cell that holds a chat as JSON text, as a CSV cell must. Other text that looks
/// like a list gives `None`.
pub fn messages_in(side: &Value) -> Result<Option<Value>> {
    static SIGNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r"(?s)^\s*\[\s*\{.*\}\s*\]\s*$",
            r#"(?i)['"](role|from)['"]\s*:\s*['"](system|developer|user|human|assistant|gpt|tool)['"]"#,
            r#"(?i)['"](content|value|tool_calls)['"]\s*:"#,
        ]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
    });
    let list = side
        .as_str()
        .filter(|text| text.trim_start().starts_with('['));
    if !list.is_some_and(|text| SIGNS.iter().all(|sign| sign.is_match(text))) {
        return Ok(None);
    }
    Ok(Some(cell::nested(side.clone())?).filter(|list| role_of(&list[0]).is_some()))
}
