//! Chats as data sets spell them, brought to the form that templates expect.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::data::cell;
use crate::data::image::Layout;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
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

/// The arguments of `apply_chat_template`.
#[derive(Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// How many images go with it.
    pub images: usize,
}

impl Conversation {
    pub fn from_messages(messages: &[Message]) -> Self {
        let messages = messages
            .iter()
            .map(|message| turn(&message.role, &message.content));
        Self {
            messages: messages.collect(),
            ..Self::default()
        }
    }

    /// The words of the user and of the assistant, if it is one turn of each.
    pub fn into_exchange(self) -> Result<Option<[String; 2]>> {
        let Ok(messages) = <[Value; 2]>::try_from(self.messages) else {
            return Ok(None);
        };
        let [request, reply] = messages.map(|message| normalise(message, "", true));
        let words = |message: Map<String, Value>, role: &str| {
            let content = message.get("content").filter(|_| message["role"] == role)?;
            match content.as_array() {
                Some(parts) => Some(
                    parts
                        .iter()
                        .filter_map(|part| part["text"].as_str())
                        .collect(),
                ),
                None => content.as_str().map(String::from),
            }
        };
        Ok(words(request?, "user")
            .zip(words(reply?, "assistant"))
            .map(Into::into))
    }
}

/// A message with plain text.
pub fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The `role` of a message that is not normalised yet.
pub fn role_of(message: &Value) -> Option<String> {
    let mut entries = message.as_object()?.iter();
    let is_role = |key| cell::same_name(key, "role") || cell::same_name(key, "from");
    let role = entries.find_map(|(key, value)| value.as_str().filter(|_| is_role(key)));
    role.map(usual_role)
}

fn usual_role(given: &str) -> String {
    match given.trim().to_lowercase().as_str() {
        "human" => "user",
        "gpt" => "assistant",
        other => other,
    }
    .into()
}

/// Checks a message and gives it transformers' keys and roles. `template` is the Jinja source.
///
/// Content in parts stays so only with `keep_parts`: other templates would print a Python list, or
/// nothing.
pub fn normalise(message: Value, template: &str, keep_parts: bool) -> Result<Map<String, Value>> {
    let Value::Object(mut message) = message else {
        bail!(
            "expected an object with `role` and `content`, found {}",
            cell::describe(&message)
        );
    };
    message.retain(|_, value| !value.is_null());
    for (key, share_gpt) in [("role", "from"), ("content", "value")] {
        if !message.contains_key(key) {
            let is_alias =
                |name: &&String| cell::same_name(name, key) || cell::same_name(name, share_gpt);
            let alias = message.keys().find(is_alias).cloned();
            let value = alias.and_then(|alias| message.shift_remove(&alias));
            message.extend(value.map(|value| (key.into(), value)));
        }
    }

    let role = message.get_mut("role").context("it has no `role`")?;
    let given = cell::text(role.take()).context("`role`")?;
    *role = match usual_role(&given).as_str() {
        role @ ("system" | "user" | "assistant" | "tool") => role,
        role @ ("developer" | "ipython") if template.contains(role) => role,
        _ => {
            bail!("unknown role `{given}`; use system, user (or human), assistant (or gpt) or tool")
        }
    }
    .into();
    let is_tool = role == "tool" || role == "ipython";

    if let Some(calls) = message.get_mut("tool_calls") {
        *calls = cell::objects(calls.take()).context("`tool_calls`")?.into();
        // Llama's template takes the key alone for a call.
        if !cell::is_filled(calls) {
            message.shift_remove("tool_calls");
        }
    }
    ensure!(
        !message.get("function_call").is_some_and(cell::is_filled)
            || message.contains_key("tool_calls")
            || template.contains("function_call"),
        "the chat template does not write the legacy `function_call`, so the reply would lose its \
         call; give it as \"tool_calls\": [{{\"type\": \"function\", \"function\": CALL}}]"
    );
    let calls_tools = ["tool_calls", "function_call"]
        .iter()
        .any(|key| message.get(*key).is_some_and(cell::is_filled));
    match message.get_mut("content") {
        None => ensure!(calls_tools, "its `content` is null or missing"),
        Some(Value::String(_)) => {}
        Some(Value::Array(parts))
            if !is_tool || parts.iter().all(|part| part["type"] == "text") =>
        {
            let parts = parts.drain(..).map(part).collect::<Result<Vec<_>>>()?;
            let texts = parts.iter().filter_map(|part| part["text"].as_str());
            message["content"] = match keep_parts {
                true => parts.into(),
                false => texts.collect::<String>().into(),
            };
        }
        // A tool may answer with any JSON; its template decides how that is printed.
        Some(Value::Array(_) | Value::Object(_)) if is_tool => {}
        Some(content) => *content = cell::text(content.take()).context("`content`")?.into(),
    }

    let reasoning = ["reasoning_content", "thinking", "reasoning"]
        .into_iter()
        .find_map(|key| message.get(key));
    if let Some(reasoning) = reasoning.cloned() {
        message.entry("thinking").or_insert(reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
    Ok(message)
}

/// Gives checked messages the form that a processor's template expects: all content is in parts.
/// Unless a part or LLaVA's marker places them, the `images` start the first user turn.
pub fn into_parts(messages: &mut [Map<String, Value>], images: usize) {
    let image = json!({"type": "image"});
    let mut contents = messages
        .iter()
        .filter_map(|message| message.get("content")?.as_array());
    let mut unplaced = if contents.any(|parts| parts.contains(&image)) {
        0
    } else {
        images
    };
    let is_marked = |message: &&mut Map<String, Value>| {
        let text = message.get("content").and_then(Value::as_str);
        message["role"] == "user" && text.is_some_and(|text| text.contains(Layout::LLAVA_MARKER))
    };
    if unplaced > 0 {
        for message in messages.iter_mut().filter(is_marked) {
            let texts = message["content"]
                .as_str()
                .unwrap_or_default()
                .split(Layout::LLAVA_MARKER);
            let parts = texts
                .flat_map(|text| [image.clone(), json!({"type": "text", "text": text.trim()})]);
            message["content"] = parts.skip(1).filter(|part| part["text"] != "").collect();
            unplaced = 0;
        }
    }
    for message in messages {
        let is_user = message["role"] == "user";
        let Some(content) = message.get_mut("content") else {
            continue;
        };
        if content.is_string() {
            *content = json!([{"type": "text", "text": content.take()}]);
        }
        if let Some(parts) = content.as_array_mut().filter(|_| is_user) {
            parts.splice(..0, vec![image.clone(); std::mem::take(&mut unplaced)]);
        }
    }
}

fn part(mut part: Value) -> Result<Value> {
    match part.get("type") {
        Some(kind) if kind == "image" => return Ok(json!({"type": "image"})),
        Some(kind) if kind != "text" => {
            bail!(
                "its content has a part of type {kind}, and only text and images can be trained on"
            )
        }
        _ => {}
    }
    let text = part.get_mut("text").map(Value::take);
    let text = cell::text(text.unwrap_or(part)).context("a part of its content")?;
    Ok(json!({"type": "text", "text": text}))
}
