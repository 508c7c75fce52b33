//! Reads an entry of `reward_funcs`: a name, and perhaps options as Python's keyword arguments.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use ft_config::spelling::did_you_mean;

/// An entry such as `length_reward(target=40, unit='words')`.
#[derive(Debug, PartialEq)]
pub struct RewardCall {
    pub function: String,
    /// The options that have not been taken.
    pub options: Map<String, Value>,
    /// The options that were asked for, which are those that the function has.
    known: Vec<&'static str>,
}

impl RewardCall {
    pub fn parse(entry: &str) -> Result<Self> {
        let (function, mut rest) = entry.split_once('(').unwrap_or((entry, ")"));
        let mut options = Map::new();
        let form = "write options as name=value with commas between them, and text in quotes, as \
                    in regex_match(pattern='^[0-9]+$', full=True)";
        while !eat(&mut rest, ')') {
            let key = word(&mut rest).filter(|_| eat(&mut rest, '='));
            let (key, value) = key.zip(value(&mut rest, true)).context(form)?;
            let earlier = options.insert(key.into(), value);
            ensure!(earlier.is_none(), "the option `{key}` is given twice");
            ensure!(eat(&mut rest, ',') || is_at(rest, ')'), form);
        }
        ensure!(rest.trim().is_empty(), form);
        Ok(Self {
            function: function.trim().into(),
            options,
            known: Vec::new(),
        })
    }

    /// Removes an option, if it was given.
    pub fn take<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.known.push(key);
        let value = self.options.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).with_context(|| format!("the option `{key}`"))
    }

    /// Refuses an option that nothing took.
    pub fn finish(&self) -> Result<()> {
        let Some(key) = self.options.keys().next() else {
            return Ok(());
        };
        let advice = did_you_mean(key, self.known.iter().copied())
            .unwrap_or_else(|| format!("; its options are {}", self.known.join(", ")));
        bail!("it has no option `{key}`{advice}")
    }
}

fn is_at(rest: &str, mark: char) -> bool {
    rest.trim_start().starts_with(mark)
}

fn eat(rest: &mut &str, mark: char) -> bool {
    let after = rest.trim_start().strip_prefix(mark);
    after.map(|after| *rest = after).is_some()
}

fn word<'t>(rest: &mut &'t str) -> Option<&'t str> {
    let text = rest.trim_start();
    let end = text.find(|it: char| !it.is_alphanumeric() && !"_-+.".contains(it));
    let word;
    (word, *rest) = text.split_at(end.unwrap_or(text.len()));
    (!word.is_empty()).then_some(word)
}

fn value(rest: &mut &str, may_be_list: bool) -> Option<Value> {
    if may_be_list && eat(rest, '[') {
        let mut items = Vec::new();
        while !eat(rest, ']') {
            items.push(value(rest, false)?);
            (eat(rest, ',') || is_at(rest, ']')).then_some(())?;
        }
        return Some(items.into());
    }
    let text = rest.trim_start();
    let unprefixed = text.strip_prefix('r').unwrap_or(text);
    if unprefixed.starts_with(['\'', '"']) {
        *rest = unprefixed;
        return raw_string(rest).map(Value::String);
    }
    Some(match word(rest)? {
        "True" | "true" => true.into(),
        "False" | "false" => false.into(),
        "None" | "null" => Value::Null,
        word => match (word.parse::<i64>(), word.parse::<f64>()) {
            (Ok(whole), _) => whole.into(),
            (_, Ok(number)) if number.is_finite() => number.into(),
            _ => word.into(),
        },
    })
}

/// Text in quotes. A backslash is kept unless it escapes the quote, so that a regular expression is
/// written as it is.
fn raw_string(rest: &mut &str) -> Option<String> {
    let mut characters = rest.chars();
    let (quote, mut text) = (characters.next()?, String::new());
    loop {
        match characters.next()? {
            '\\' => match characters.next()? {
                next if next == quote => text.push(quote),
                next => text.extend(['\\', next]),
            },
            next if next == quote => break,
            next => text.push(next),
        }
    }
    *rest = characters.as_str();
    Some(text)
}
