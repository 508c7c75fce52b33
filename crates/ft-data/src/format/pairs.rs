//! Reads a preference pair as two records, each with the prompt and one of the answers.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::cells::{RowCells, messages_in};
use super::image_column;
use super::reader::alpaca;
use super::record::Record;
use super::task_format::PairPrompt;
use crate::chat::{Conversation, role_of, turn};
use crate::image::ImageSource;
use crate::row::cell;

/// How the pairs of one data set are read.
#[derive(Clone, Copy)]
pub struct PairReader {
    pub prompt: PairPrompt,
    pub answers: [&'static str; 2],
    /// Whether Alpaca rows become chats.
    pub has_chat_template: bool,
}

impl PairReader {
    /// The chosen record and the rejected one.
    pub fn read(self, row: &mut RowCells, warnings: &mut Vec<String>) -> Result<[Record; 2]> {
        let [chosen, rejected] = self.answers.map(|name| row.need(name, text_or_messages));
        let answers = [chosen?, rejected?];
        if self.prompt == PairPrompt::Alpaca {
            return each(row, answers, |row, answer| {
                let answer = match answer {
                    Value::Array(messages) => Conversation::new(messages)?.last_reply(),
                    text => cell::text(text).ok(),
                };
                let answer = answer.context("an answer has no assistant turn")?;
                alpaca(row, Some(&answer), self.has_chat_template, false)
                    .map(with_last_as_completion)
            });
        }
        let prompt = self.prompt(row)?;
        if let [Value::String(chosen), Value::String(rejected)] = &answers
            && let None | Some(Value::String(_)) = prompt
        {
            let own = prompt.as_ref().and_then(Value::as_str);
            let is_repeated = |own: &str| chosen.starts_with(own) && rejected.starts_with(own);
            if own.is_some_and(|own| !own.trim().is_empty() && is_repeated(own)) {
                warnings
                    .push("both answers start with the prompt, which is then there twice".into());
            }
            let shared = own.map_or_else(|| shared_text(chosen, rejected), |_| 0);
            if own.is_none() && shared == 0 {
                let warning = "the answers start differently, so the pair has no prompt (if a column \
                               has it, map that as `prompt` or `instruction` in dataset_columns)";
                warnings.push(warning.into());
            }
            return Ok([chosen, rejected].map(|answer| Record::Completion {
                prompt: own.unwrap_or(&answer[..shared]).into(),
                completion: answer[shared..].into(),
            }));
        }
        let mut answers = answers.map(|answer| as_messages(answer, "assistant"));
        let prompt = chat_prompt(prompt, &mut answers)?;
        let starts_with_reply = |answer: &Vec<Value>| answer.first().is_some_and(is_reply);
        if !prompt.is_empty() && !answers.iter().all(starts_with_reply) {
            warnings.push("an answer starts with a turn that is not the assistant's".into());
        }
        each(row, answers, |row, answer| row.chat(prompt.clone(), answer))
    }

    fn prompt(self, row: &mut RowCells) -> Result<Option<Value>> {
        Ok(Some(match self.prompt {
            PairPrompt::Implicit | PairPrompt::Alpaca => return Ok(None),
            PairPrompt::Column => row.need("prompt", text_or_messages)?,
            PairPrompt::Messages(column) => row.need(column, cell::list)?.into(),
            PairPrompt::Request => {
                let request = row.need("input", cell::nested)?;
                (row.fields).extend(request.get("tools").map(|it| ("tools".into(), it.clone())));
                let messages = cell::list(request["messages"].clone());
                messages.context("`input.messages`")?.into()
            }
        }))
    }
}

/// Reads the row once for each answer.
fn each<T>(
    row: &mut RowCells,
    [chosen, rejected]: [T; 2],
    read: impl Fn(&mut RowCells, T) -> Result<Record>,
) -> Result<[Record; 2]> {
    let (fields, mapping) = (row.fields.clone(), row.mapping);
    Ok([
        read(&mut RowCells { fields, mapping }, chosen)?,
        read(row, rejected)?,
    ])
}

/// Makes a chat's last message its completion, and the others its prompt.
pub fn with_last_as_completion(mut record: Record) -> Record {
    if let Record::Chat {
        conversation,
        prompt,
    } = &mut record
    {
        *prompt = Some(conversation.messages.len().saturating_sub(1));
    }
    record
}

/// A cell as a string or as a list of messages. LLaMA-Factory's answer is one message.
fn text_or_messages(side: Value) -> Result<Value> {
    let is_message = |text: &str| {
        let message = text
            .trim_start()
            .starts_with('{')
            .then(|| serde_json::from_str(text).ok());
        message.flatten().filter(|it: &Value| is_reply(it))
    };
    let side = (side.as_str().and_then(is_message).or(messages_in(&side)?)).unwrap_or(side);
    match side {
        Value::Array(messages) if messages.is_empty() => bail!("it has no messages"),
        Value::Array(_) => Ok(side),
        Value::Object(_) => Ok(json!([side])),
        other => cell::text(other).map(Value::from),
    }
}

fn as_messages(side: Value, role: &str) -> Vec<Value> {
    match side {
        Value::Array(messages) => messages,
        text => vec![turn(role, text.as_str().unwrap_or_default())],
    }
}

fn is_reply(message: &Value) -> bool {
    role_of(message) == Some("assistant")
}

/// The length of the prompt that two texts start with, as TRL's `extract_prompt` finds it. A space
/// before the first difference belongs to the answers, and neither answer is left empty.
fn shared_text(chosen: &str, rejected: &str) -> usize {
    let mut last = 0;
    for ((at, own), other) in chosen.char_indices().zip(rejected.chars()) {
        if own != other {
            return at - usize::from(chosen[..at].ends_with(' '));
        }
        last = at;
    }
    last
}

/// The messages of the prompt. Answers that are whole chats lose the turns that they share, and a
/// `given` prompt that they repeat is not added again.
fn chat_prompt(given: Option<Value>, answers: &mut [Vec<Value>; 2]) -> Result<Vec<Value>> {
    let [chosen, rejected] = &*answers;
    let most = chosen.len().min(rejected.len()) - 1;
    let common = (0..most)
        .find(|&at| chosen[at] != rejected[at])
        .unwrap_or(most);
    let are_whole = common > 0 && !is_reply(&chosen[0]);
    let shared = match given {
        None => common,
        Some(Value::String(text)) if are_whole => {
            ensure!(
                Conversation::new(chosen.clone())?
                    .text()
                    .contains(text.trim()),
                "the answers are whole chats, and the prompt's text is not in them; put it there, or \
                 remove the column"
            );
            common
        }
        Some(Value::Array(own)) if are_whole && own.first() == chosen.first() => {
            if own.len() <= common && chosen.starts_with(&own) {
                own.len()
            } else {
                common
            }
        }
        Some(own) => {
            let own = as_messages(own, "user");
            let repeats = |answer: &Vec<Value>| own.ends_with(answer);
            ensure!(
                !answers.iter().any(repeats),
                "the prompt's messages end with one of the answers; remove it from them"
            );
            return Ok(own);
        }
    };
    let prompt = chosen[..shared].to_vec();
    for answer in answers {
        answer.drain(..shared);
    }
    Ok(prompt)
}

/// The prompt that training finds inside a pair's `answers`. It is `None` if they hold none, or if
/// training reads the `given` prompt as it is.
pub fn prompt_within(answers: [&Value; 2], given: Option<&Value>) -> Option<Value> {
    let [chosen, rejected] = answers.map(|answer| text_or_messages(answer.clone()).ok());
    let given = given.cloned().map(text_or_messages).transpose().ok()?;
    match (chosen?, rejected?) {
        (Value::String(chosen), Value::String(rejected)) if given.is_none() => {
            let shared = &chosen[..shared_text(&chosen, &rejected)];
            (!shared.is_empty()).then(|| shared.into())
        }
        (Value::Array(chosen), Value::Array(rejected)) if !is_reply(&chosen[0]) => {
            let prompt = chat_prompt(given, &mut [chosen, rejected]).ok()?;
            (!prompt.is_empty()).then(|| prompt.into())
        }
        _ => None,
    }
}

/// The images of a row, which each of its records must have alike.
pub fn images_of(records: &mut [Record], listed: Vec<ImageSource>) -> Result<Vec<ImageSource>> {
    let mut all = Vec::new();
    for record in records {
        if let Record::Chat { conversation, .. } = record {
            all.push(image_column::all_in_chat(conversation, listed.clone())?);
        }
    }
    ensure!(
        all.first() == all.last(),
        "the two answers come with different images, and a pair can have images only in its prompt"
    );
    Ok(all.pop().unwrap_or(listed))
}

/// Refuses a chat that lacks a prompt or an assistant's answer to it.
pub fn check_has_answer(record: &Record) -> Result<()> {
    if let Record::Chat {
        conversation,
        prompt,
    } = record
    {
        let (prompt, answer) = conversation.messages.split_at(prompt.unwrap_or(0));
        ensure!(
            answer.iter().any(|message| message["role"] == "assistant"),
            "the answer has no assistant turn; end the chat with one"
        );
        ensure!(
            !prompt.is_empty(),
            "the row has no prompt; start the chat with a user's turn, which both chats of a pair \
             must share, or give a column `prompt`"
        );
    }
    Ok(())
}
