//! Reads the text of one field of a `response_template`, as that field's `content` says.

use anyhow::{Context, Result, bail};
use fancy_regex::{Captures, Regex};
use serde_json::{Map, Value};

pub enum ContentParser {
    Text {
        strips: bool,
    },
    Int,
    Float,
    Bool,
    Json(JsonDialect),
    XmlInline {
        tag: Regex,
        pairs: Pairs,
    },
    KeyValueLines {
        separators: [String; 2],
        pairs: Pairs,
    },
}

pub struct JsonDialect {
    /// The marks that open and close a string in which nothing is escaped.
    string_delimiters: Vec<(String, String)>,
    has_bare_keys: bool,
    /// What reads a text that is not JSON, if that is allowed.
    fallback: Option<Box<ContentParser>>,
}

/// How the keys and values of a mapping are read.
pub struct Pairs {
    values: Box<ContentParser>,
    strips: bool,
    merges_duplicates: bool,
}

/// Compiles a pattern that was written for Python, in which a dot also matches a line break.
pub fn python_pattern(pattern: &str) -> Result<Regex> {
    let pattern = pattern.replace(r"\Z", r"\z");
    Regex::new(&format!("(?s){pattern}")).with_context(|| format!("the pattern `{pattern}`"))
}

/// The named groups that took part in a match.
pub fn named_groups(pattern: &Regex, found: &Captures<str>) -> Map<String, Value> {
    let group = |name: &str| Some((name.into(), found.name(name)?.as_str().into()));
    pattern
        .capture_names()
        .flatten()
        .filter_map(group)
        .collect()
}

impl ContentParser {
    pub fn new(name: &Value, arguments: &Value) -> Result<Self> {
        let strips = arguments["strip"] != false;
        let text = |key: &str, default: &str| arguments[key].as_str().unwrap_or(default).to_owned();
        let pairs = || {
            let values = match &arguments["value_parser"] {
                Value::Null => Self::Text { strips: false },
                parser => Self::new(&parser["name"], &parser["args"])?,
            };
            anyhow::Ok(Pairs {
                values: values.into(),
                strips,
                merges_duplicates: arguments["merge_duplicates"] == true,
            })
        };
        Ok(match name.as_str().unwrap_or("text") {
            _ if !arguments["value_parser_by"].is_null() => {
                bail!("`value_parser_by` is not supported")
            }
            "text" => Self::Text { strips },
            "int" => Self::Int,
            "float" => Self::Float,
            "bool" => Self::Bool,
            "json" => {
                let delimiters: Option<_> =
                    serde_json::from_value(arguments["string_delims"].clone())?;
                let allows_text = arguments["allow_non_json"] == true;
                Self::Json(JsonDialect {
                    string_delimiters: delimiters.unwrap_or_default(),
                    has_bare_keys: arguments["unquoted_keys"] == true,
                    fallback: allows_text.then(|| Self::Text { strips }.into()),
                })
            }
            "xml-inline" => Self::XmlInline {
                tag: python_pattern(&text("tag_pattern", ""))?,
                pairs: pairs()?,
            },
            "kv-lines" => Self::KeyValueLines {
                separators: [text("line_sep", "\n"), text("kv_sep", ":")],
                pairs: pairs()?,
            },
            other => bail!("content of the kind `{other}` is not supported"),
        })
    }

    /// The value of `text`, or `None` if it is malformed.
    pub fn parse(&self, text: &str) -> Option<Value> {
        Some(match self {
            Self::Text { strips } => strip(text, *strips).into(),
            Self::Int => text.trim().parse::<i64>().ok()?.into(),
            Self::Float => text.trim().parse::<f64>().ok()?.into(),
            Self::Bool => matches!(text.trim().to_lowercase().as_str(), "true" | "1").into(),
            Self::Json(dialect) => match serde_json::from_str(&dialect.respell(text)) {
                Ok(value) => value,
                Err(_) => dialect.fallback.as_ref()?.parse(text)?,
            },
            Self::XmlInline { tag, pairs } => {
                let pair = |found: Result<Captures<'_, str>, _>| {
                    let groups = named_groups(tag, &found.ok()?);
                    let value = groups.get("value").and_then(Value::as_str).unwrap_or("");
                    pairs.read(groups.get("key")?.as_str()?, value)
                };
                pairs.mapping(tag.captures_iter(text).map(pair))?
            }
            Self::KeyValueLines {
                separators: [lines, keys],
                pairs,
            } => {
                let split = (text.split(lines.as_str()))
                    .filter_map(|line| strip(line, pairs.strips).split_once(keys.as_str()));
                pairs.mapping(split.map(|(key, value)| {
                    pairs.read(strip(key, pairs.strips), strip(value, pairs.strips))
                }))?
            }
        })
    }
}

fn strip(text: &str, strips: bool) -> &str {
    if strips { text.trim() } else { text }
}

impl Pairs {
    fn read(&self, key: &str, value: &str) -> Option<(String, Value)> {
        Some((key.into(), self.values.parse(value)?))
    }

    fn mapping(&self, pairs: impl Iterator<Item = Option<(String, Value)>>) -> Option<Value> {
        let mut lists = Map::new();
        for pair in pairs {
            let (key, value) = pair?;
            let list = lists.entry(key).or_insert(Value::Array(Vec::new()));
            list.as_array_mut()?.push(value);
        }
        for list in lists.values_mut() {
            let values = list.as_array_mut()?;
            if !self.merges_duplicates || values.len() == 1 {
                *list = values.pop()?;
            }
        }
        Some(lists.into())
    }
}

impl JsonDialect {
    /// The text as strict JSON.
    fn respell(&self, mut rest: &str) -> String {
        let (mut json, mut in_string) = (String::new(), false);
        while let Some(next) = rest.chars().next() {
            let delimited = (self.string_delimiters.iter())
                .filter(|(open, _)| !open.is_empty())
                .find_map(|(open, close)| rest.strip_prefix(open)?.split_once(close.as_str()));
            let bare_key = || {
                let (key, _) = rest.split_once(':')?;
                let is_word = |it: char| it.is_alphanumeric() || it == '_';
                let is_key = is_word(next) && key.trim_end().chars().all(is_word);
                is_key.then(|| (key.trim_end(), &rest[key.len()..]))
            };
            let may_be_key =
                self.has_bare_keys && !in_string && json.trim_end().ends_with(['{', ',']);
            if let Some((text, after)) = delimited.or_else(|| may_be_key.then(bare_key)?) {
                json += &Value::from(text).to_string();
                rest = after;
                continue;
            }
            let length = if in_string && next == '\\' { 2 } else { 1 };
            let taken = String::from_iter(rest.chars().take(length));
            in_string ^= next == '"';
            rest = &rest[taken.len()..];
            json += &taken;
        }
        json
    }
}
