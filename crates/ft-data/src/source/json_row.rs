//! Parses one row of a JSON or JSON Lines file.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use regex::{Captures, Regex};
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::text::FENCE;
use crate::row::{MAX_NESTING, Origin};

/// Parses one row. With `is_element`, the row is from an array on one line, and `origin.line` is
/// its number in that array.
pub(super) fn parse(text: &str, origin: &Origin, is_element: bool) -> Result<Map<String, Value>> {
    let text = text.trim_end();
    columns(text)
        .or_else(|_| columns(&without_non_finite(text)))
        .map_err(|error| {
            let message = error.to_string();
            let cause = message
                .rsplit_once(" at line ")
                .map_or(&*message, |(cause, _)| cause);
            let cause = match cause {
                _ if text.starts_with("```") => FENCE,
                _ if text.starts_with('#') || text.starts_with("//") => {
                    "a comment, which JSON does not have; remove it"
                }
                _ if text.starts_with("{'") => {
                    "its quotes are Python's; write it with `json.dumps`"
                }
                "recursion limit exceeded" => {
                    &format!("it is nested deeper than the limit of {MAX_NESTING} levels")
                }
                "lone leading surrogate in hex escape" | "unexpected end of hex escape" => {
                    "a \\u escape is half of a surrogate pair, as when text is cut inside an emoji; remove that escape"
                }
                cause => cause,
            };
            if is_element {
                return anyhow!(
                    "row {} of the array (which is all on one line) is not a valid JSON object: {cause} (byte {} of the row)",
                    origin.line,
                    error.column()
                )
                .context(origin.clone());
            }
            let at = Origin {
                line: origin.line + error.line().saturating_sub(1) as u64,
                ..origin.clone()
            };
            anyhow!(
                "the row is not a valid JSON object: {cause} (column {})",
                error.column()
            )
            .context(at)
        })
}

/// The JSON text of each cell of a row that is an object.
pub(super) fn written(text: &str) -> HashMap<String, Box<RawValue>> {
    let cells: HashMap<String, _> = serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&without_non_finite(text)))
        .unwrap_or_default();
    let trimmed = (cells.into_iter()).map(|(name, cell)| (name.trim().to_owned(), cell));
    trimmed.collect()
}

fn columns(text: &str) -> serde_json::Result<Map<String, Value>> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let mut fields = deserializer.deserialize_any(Columns)?;
    deserializer.end()?;

    // Parsing a float loses its spelling. `1.50` may be the text to train on, so such a number is
    // kept as a string.
    if fields.values().any(Value::is_f64) {
        for (name, written) in serde_json::from_str::<HashMap<String, &RawValue>>(text)? {
            if let Some(value) = fields.get_mut(name.trim())
                && value.is_f64()
                && serde_json::to_string(value)? != written.get()
            {
                *value = written.get().into();
            }
        }
    }
    Ok(fields)
}

/// Replaces `NaN` and `Infinity` with null. Python writes them although JSON lacks them, and pandas
/// uses them for missing values.
fn without_non_finite(text: &str) -> String {
    static STRING_OR_NON_FINITE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"?|NaN|-?Infinity"#).expect("a valid pattern")
    });
    let replace = |found: &Captures| {
        if found[0].starts_with('"') {
            found[0].to_owned()
        } else {
            "null".to_owned()
        }
    };
    STRING_OR_NON_FINITE.replace_all(text, replace).into_owned()
}

struct Columns;

impl<'de> Visitor<'de> for Columns {
    type Value = Map<String, Value>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"columns, as in {"text": "..."}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut fields = Map::new();
        while let Some((mut name, value)) = entries.next_entry::<String, Value>()? {
            if name.trim().len() < name.len() {
                name = name.trim().to_owned();
            }
            if fields.contains_key(&name) {
                return Err(de::Error::custom(format_args!(
                    "the column `{name}` appears twice"
                )));
            }
            fields.insert(name, value);
        }
        Ok(fields)
    }

    /// `datasets` reads an array of strings as the column `text`.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Map::from_iter([("text".to_owned(), text.into())]))
    }
}
