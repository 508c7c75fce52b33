//! Splits a completion into its reasoning, content and tool calls by the `response_template` of the
//! model's `tokenizer_config.json`, as TRL's GRPO does before it calls a reward function.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use anyhow::{Context, Result};
use fancy_regex::Regex;
use serde_json::{Map, Value};

use super::response_content::{ContentParser, named_groups, python_pattern};
use ft_data::Tokenizer;

/// A noncharacter, which is put inside a control token that the model spelt out with ordinary
/// tokens, so that it delimits nothing.
const BREAK: &str = "\u{fdd2}";

type Groups = Map<String, Value>;

pub struct ResponseTemplate {
    defaults: Map<String, Value>,
    /// What precedes the assistant's message. The prompt may have begun the message after it.
    start: Regex,
    fields: Vec<Field>,
    control_tokens: BTreeMap<u32, String>,
}

struct Field {
    name: String,
    /// A field with no opening takes the text outside the others.
    open: Option<Regex>,
    close: Option<Regex>,
    content: ContentParser,
    spec: Value,
}

/// The pattern for `KEY_pattern`, or for `KEY`, which is a text or a list of texts.
fn delimiter(spec: &Value, key: &str) -> Result<Option<Regex>> {
    let mut texts = match &spec[key] {
        Value::Array(texts) => Vec::from_iter(texts.iter().filter_map(Value::as_str)),
        text => Vec::from_iter(text.as_str()),
    };
    if texts.is_empty() {
        let pattern = spec[format!("{key}_pattern")].as_str();
        return pattern.map(python_pattern).transpose();
    }
    texts.sort_by_key(|it| Reverse(it.len()));
    let escaped = Vec::from_iter(texts.into_iter().map(fancy_regex::escape));
    Ok(Some(Regex::new(&escaped.join("|"))?))
}

impl ResponseTemplate {
    pub fn new(spec: &Value, tokenizer: &Tokenizer) -> Result<Self> {
        let field = |(name, spec): (&String, &Value)| {
            anyhow::Ok(Field {
                name: name.clone(),
                open: delimiter(spec, "open")?,
                close: delimiter(spec, "close")?,
                content: ContentParser::new(&spec["content"], &spec["content_args"])?,
                spec: spec.clone(),
            })
        };
        let fields = spec["fields"].as_object().context("it has no `fields`")?;
        let chat = tokenizer.chat_template().unwrap_or_default();
        let control_tokens = (tokenizer.added_tokens().into_iter())
            .filter(|(_, it)| it.special || chat.contains(&it.content))
            .filter(|(_, it)| !it.content.trim().is_empty());
        Ok(Self {
            defaults: spec["defaults"].as_object().cloned().unwrap_or_default(),
            start: delimiter(spec, "start_anchor")?.context("it has no `start_anchor`")?,
            fields: fields.iter().map(field).collect::<Result<_>>()?,
            control_tokens: control_tokens.map(|(id, it)| (id, it.content)).collect(),
        })
    }

    /// The assistant's message, or `None` if the completion is malformed.
    pub fn message(&self, tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Option<Value> {
        let prompt = self.decode(tokenizer, prompt)?;
        let begun = self.start.find_iter(&prompt).flatten().last();
        let text = prompt[begun.map_or(0, |it| it.end())..].to_owned();
        let mut message = self.parse(&(text + &self.decode(tokenizer, ids)?))?;
        let content = message.entry("content").or_insert("".into());
        if let Some(text) = content.as_str() {
            let eos = tokenizer.special_token("eos_token").unwrap_or_default();
            *content = text.strip_suffix(eos).unwrap_or(text).into();
        }
        if let Some(calls) = message.get_mut("tool_calls") {
            calls.as_array_mut()?.iter_mut().try_for_each(complete)?;
        }
        let json = Value::Object(message).to_string();
        serde_json::from_str(&json.replace(BREAK, "")).ok()
    }

    fn decode(&self, tokenizer: &Tokenizer, ids: &[u32]) -> Option<String> {
        let whole = tokenizer.decode(ids).ok()?;
        let defused = |text: &str| {
            let spelt = self.control_tokens.values().filter(|it| text.contains(*it));
            spelt.fold(text.to_owned(), |text, token| {
                let letters = Vec::from_iter(token.chars().map(String::from));
                text.replace(token, &letters.join(BREAK))
            })
        };
        let (mut text, mut rest) = (String::new(), whole.as_str());
        for run in ids.split_inclusive(|id| self.control_tokens.contains_key(id)) {
            let Some(token) = self.control_tokens.get(run.last()?) else {
                break;
            };
            let before = tokenizer.decode(&run[..run.len() - 1]).ok()?;
            let spellings = before.matches(token).count();
            let (at, _) = rest.match_indices(token).nth(spellings)?;
            text += &(defused(&rest[..at]) + token);
            rest = &rest[at + token.len()..];
        }
        Some(text + &defused(rest))
    }

    fn parse(&self, text: &str) -> Option<Map<String, Value>> {
        let mut message = self.defaults.clone();
        let outside = self.fields.iter().find(|it| it.open.is_none());
        let (mut at, mut empty_opening) = (0, None);
        loop {
            let openings = (self.fields.iter()).map(|it| (false, it, it.open.as_ref()));
            let closing = outside.map(|it| (true, it, it.close.as_ref()));
            let next = (openings.chain(closing))
                .filter_map(|(closes, field, it)| Some((find(it?, text, at)?, closes, field)))
                .min_by_key(|((span, _), closes, field)| {
                    (span.start, Reverse(span.end), *closes, &field.name)
                });
            let body = &text[at..next.as_ref().map_or(text.len(), |it| it.0.0.start)];
            if let Some(outside) = outside.filter(|_| !body.is_empty()) {
                let closed = next.as_ref().filter(|it| it.1).map(|it| it.0.1.clone());
                outside.record(&mut message, body, closed.unwrap_or_default())?;
            }
            let Some(((span, mut groups), closes, field)) = next else {
                break;
            };
            // A delimiter of no width would match at the same place for ever.
            if span.end == at && (closes || empty_opening.replace(at) == Some(at)) {
                break;
            }
            at = span.end;
            if !closes {
                let end = field.close.as_ref().and_then(|it| find(it, text, at));
                let (end, more) = end.unwrap_or((text.len()..text.len(), Groups::new()));
                groups.extend(more);
                field.record(&mut message, &text[at..end.start], groups)?;
                at = end.end;
            }
        }
        let lacks = |it: &Field| it.spec["optional"] == false && !message.contains_key(&it.name);
        if self.fields.iter().any(lacks) {
            return None;
        }
        let is_empty =
            |it: &Value| matches!(it.to_string().as_str(), "null" | "\"\"" | "[]" | "{}");
        message.retain(|key, value| self.defaults.contains_key(key) || !is_empty(value));
        Some(message)
    }
}

fn find(pattern: &Regex, text: &str, from: usize) -> Option<(Range<usize>, Groups)> {
    let found = pattern.captures_from_pos(text, from).ok()??;
    Some((found.get(0)?.range(), named_groups(pattern, &found)))
}

/// Checks that a tool call has a name, and gives it arguments if it has none.
fn complete(call: &mut Value) -> Option<()> {
    let function = match call.get("function") {
        Some(_) => &mut call["function"],
        None => call,
    };
    function.get("name")?.as_str()?;
    if function["arguments"].is_null() {
        function["arguments"] = Map::new().into();
    }
    Some(())
}

impl Field {
    fn record(&self, message: &mut Map<String, Value>, body: &str, groups: Groups) -> Option<()> {
        let (content, transform) = (self.content.parse(body)?, &self.spec["transform"]);
        let fill_with = |more: Groups| {
            let scope = Value::Object(groups.clone().into_iter().chain(more).collect());
            fill(transform, &scope)
        };
        let value = if transform.is_null() {
            content
        } else if self.spec["transform_each"] == true {
            let items = content.as_array()?.iter();
            (items.map(|it| fill_with(it.as_object()?.clone()))).collect::<Option<_>>()?
        } else {
            fill_with(Groups::from_iter([("content".into(), content)]))?
        };
        let earlier = message.entry(&self.name).or_insert(Value::Null);
        match (self.spec["join"].as_str(), earlier) {
            (Some(join), Value::String(text)) => text.extend([join, value.as_str()?]),
            (None, Value::Array(values)) if self.spec["repeats"] == true => values.push(value),
            (None, earlier) if self.spec["repeats"] == true => *earlier = vec![value].into(),
            (_, earlier) => *earlier = value,
        }
        Some(())
    }
}

/// The transform with each text of the form `{name.key}` replaced by its value in `scope`.
fn fill(transform: &Value, scope: &Value) -> Option<Value> {
    match transform {
        Value::Object(entries) => (entries.iter())
            .map(|(key, it)| Some((key.as_str(), fill(it, scope)?)))
            .collect(),
        Value::Array(items) => items.iter().map(|it| fill(it, scope)).collect(),
        Value::String(text) => match text.strip_prefix('{').and_then(|it| it.strip_suffix('}')) {
            Some(path) => (path.split('.').try_fold(scope, |it, key| it.get(key))).cloned(),
            None => Some(transform.clone()),
        },
        other => Some(other.clone()),
    }
}
