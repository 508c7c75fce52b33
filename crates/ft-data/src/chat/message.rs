//! Reads messages in the formats of ShareGPT, OpenAI, LLaMA-Factory and Gemini into transformers'.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::fields::{REASONING_KEYS, text_of, turn};
use super::flags::LossFlags;
use super::parts::ContentParts;
use super::tools;
use crate::row::cell;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// The message's text.
    pub content: String,
}

impl Message {
    /// A turn in which `role` says `content`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
        }
    }
}

/// The arguments of transformers' `apply_chat_template`, with each message's loss flags.
#[derive(Debug, Default)]
pub struct Conversation {
    /// The messages, in transformers' format.
    pub messages: Vec<Value>,
    /// The loss flags of each message.
    pub(super) flags: Vec<LossFlags>,
    pub tools: Option<Vec<Value>>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// The number of images in the conversation.
    pub images: usize,
}

impl Conversation {
    /// Validates `messages`, which may be in any supported format, and normalises them.
    pub fn new(messages: impl IntoIterator<Item = Value>) -> Result<Self> {
        let mut conversation = Self::default();
        conversation.extend(messages)?;
        Ok(conversation)
    }

    pub fn from_messages(messages: &[Message]) -> Result<Self> {
        Self::new((messages.iter()).map(|message| turn(&message.role, &message.content)))
    }

    pub fn extend(&mut self, messages: impl IntoIterator<Item = Value>) -> Result<()> {
        for (message, number) in messages.into_iter().zip(self.messages.len() + 1..) {
            self.push(message)
                .with_context(|| format!("message {number}"))?;
        }
        Ok(())
    }

    pub fn has_reply(&self) -> bool {
        (self.messages.iter()).any(|message| message["role"] == "assistant")
    }

    /// The text of all the messages, end to end.
    pub fn text(&self) -> String {
        self.messages.iter().map(text_of).collect()
    }

    /// The text of the last reply, if there is one.
    pub fn last_reply(&self) -> Option<String> {
        let reply = (self.messages.iter()).rfind(|message| message["role"] == "assistant");
        reply.map(text_of)
    }

    /// Removes the last message if it is a reply.
    pub fn pop_reply(&mut self) -> Option<Value> {
        let reply = self.messages.pop_if(|last| last["role"] == "assistant")?;
        self.flags.pop();
        Some(reply)
    }

    /// The user's text and the assistant's, if the chat is one plain turn of each.
    pub fn into_exchange(self) -> Option<[String; 2]> {
        let is_plain = |message: &Value, role: &str| {
            let mut extras = ["tool_calls", REASONING_KEYS[0]].into_iter();
            message["role"] == role && !extras.any(|key| cell::is_filled(&message[key]))
        };
        let is_flagged = |reply: &LossFlags| reply.train == Some(false) || !reply.masked.is_empty();
        match self.messages.as_slice() {
            [request, reply]
                if is_plain(request, "user")
                    && is_plain(reply, "assistant")
                    && !is_flagged(&self.flags[1]) =>
            {
                Some([request, reply].map(text_of))
            }
            _ => None,
        }
    }

    /// Keeps the messages that pass `keep`, with their flags.
    pub(super) fn retain(&mut self, keep: impl Fn(&Value) -> bool) {
        let mut kept = self.messages.iter().map(&keep);
        self.flags.retain(|_| kept.next() == Some(true));
        self.messages.retain(keep);
    }

    /// Adds one message. The tool results among its parts become messages of their own.
    fn push(&mut self, message: Value) -> Result<()> {
        let Value::Object(mut message) = message else {
            bail!(
                "expected an object with `role` and `content`, found {}",
                cell::describe(&message)
            );
        };
        message.retain(|_, value| !value.is_null());
        rename(&mut message, "role", &["from"]);
        if message.contains_key("parts") {
            // Gemini's role is optional.
            message.entry("role").or_insert("user".into());
        }
        rename(&mut message, "content", &["value", "parts"]);
        let role = read_role(&mut message)?;
        let mut flags = LossFlags::read(&message)?;

        let is_tool = matches!(role, "tool" | "ipython");
        let mut parts = ContentParts::default();
        match message.get_mut("content") {
            None | Some(Value::String(_)) => {}
            Some(Value::Array(list)) if !is_tool || list.iter().all(ContentParts::is_tool_part) => {
                parts = ContentParts::read(std::mem::take(list))?;
                let has_more = (REASONING_KEYS.iter().chain(&["tool_calls"]))
                    .any(|key| message.get(*key).is_some_and(cell::is_filled));
                let by_parts = parts.train_flag(role == "assistant");
                flags.train = flags.train.or(by_parts.map(|train| train || has_more));
                match parts.content(&mut flags)? {
                    Some(content) => message.insert("content".into(), content),
                    None => message.shift_remove("content"),
                };
            }
            // A tool may answer with any JSON.
            Some(Value::Array(_) | Value::Object(_)) if is_tool => {}
            Some(content) => *content = cell::text(content.take()).context("`content`")?.into(),
        }
        read_reasoning(&mut message, &mut parts, &mut flags)?;
        let has_calls = tools::read_calls(&mut message, parts.calls)?;
        flags.read_details(&message)?;

        let has_results = !parts.results.is_empty();
        self.flags
            .extend(parts.results.iter().map(|_| LossFlags::default()));
        self.messages.extend(parts.results);
        if !message.contains_key("content") && !has_calls {
            ensure!(has_results, "its `content` is null or missing");
            return Ok(());
        }
        self.messages.push(message.into());
        self.flags.push(flags);
        Ok(())
    }
}

/// The role of a message in any format.
pub fn role_of(message: &Value) -> Option<&'static str> {
    let mut entries = message.as_object()?.iter();
    let is_role = |key| cell::same_name(key, "role") || cell::same_name(key, "from");
    let given = entries.find_map(|(key, value)| value.as_str().filter(|_| is_role(key)))?;
    Some(match usual_role(given) {
        Some("function_call") => "assistant",
        role => role.unwrap_or("unknown"),
    })
}

pub fn unknown_role(role: &str) -> String {
    format!(
        "unknown role `{role:.60}`; use system, user (or human), assistant (or gpt, model) or tool"
    )
}

fn usual_role(given: &str) -> Option<&'static str> {
    Some(match given.trim().to_lowercase().as_str() {
        "system" => "system",
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" => "assistant",
        "tool" | "observation" | "function" | "function_response" | "tool_response" => "tool",
        "function_call" | "tool_call" => "function_call",
        "developer" => "developer",
        "ipython" => "ipython",
        _ => return None,
    })
}

/// Normalises the role of `message`. ShareGPT's `function_call` becomes an assistant turn whose
/// text is the tool call.
fn read_role(message: &mut Map<String, Value>) -> Result<&'static str> {
    let given = message.get_mut("role").context("it has no `role`")?.take();
    let given = cell::text(given).context("`role`")?;
    let mut role = usual_role(&given).with_context(|| unknown_role(&given))?;
    if role == "function_call" {
        role = "assistant";
        tools::move_content_to_calls(message);
    }
    message["role"] = role.into();
    Ok(role)
}

/// Puts the reasoning of the message's own field, or of its `parts`, under every known key.
fn read_reasoning(
    message: &mut Map<String, Value>,
    parts: &mut ContentParts,
    flags: &mut LossFlags,
) -> Result<()> {
    // Some data sets use these keys for a boolean switch, which is not reasoning.
    let is_text = |value: &&Value| value.is_string() || value.is_array();
    let fields = || {
        REASONING_KEYS
            .iter()
            .filter_map(|key| message.get(*key))
            .filter(is_text)
    };
    let own = fields().find(|value| cell::is_filled(value));
    match own.or(fields().next()).cloned() {
        Some(Value::Array(list)) => parts.add_reasoning(list)?,
        Some(text) => parts.add_reasoning(vec![text])?,
        None => {}
    }
    if let Some(reasoning) = parts.reasoning(flags) {
        message.extend(REASONING_KEYS.map(|key| (key.into(), reasoning.as_str().into())));
    }
    Ok(())
}

/// Renames to `key` a field that has that name in another case, or has one of the `aliases`.
fn rename(message: &mut Map<String, Value>, key: &str, aliases: &[&str]) {
    if !message.contains_key(key) {
        let names = || std::iter::once(&key).chain(aliases);
        let is_alias = |name: &&String| names().any(|alias| cell::same_name(name, alias));
        let alias = message.keys().find(is_alias).cloned();
        let value = alias.and_then(|alias| message.shift_remove(&alias));
        message.extend(value.map(|value| (key.into(), value)));
    }
}
