//! The types of the settings that hold more than one word or number.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::{Map, Number, Value};

use ft_config::key::Arity;
use ft_config::value::{SettingValue, is_none, mapping};

/// Keyword arguments. A value that reads as a boolean, a number or null is one, at any depth.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arguments(pub Map<String, Value>);

fn typed(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(typed).collect(),
        Value::Object(entries) => (entries.into_iter())
            .map(|(name, value)| (name, typed(value)))
            .collect(),
        _ if value == "" => value,
        _ if is_none(&value) => Value::Null,
        _ if value == "true" || value == "True" => true.into(),
        _ if value == "false" || value == "False" => false.into(),
        // Only what is written back as it was given is a number, so a commit such as `0012e34` stays text.
        _ => match value.as_str().and_then(|text| text.parse::<Number>().ok()) {
            Some(number) if value == number.to_string() => number.into(),
            _ => value,
        },
    }
}

impl SettingValue for Arguments {
    fn parse(value: &Value) -> Result<Self> {
        let mut arguments = mapping(value)?;
        (arguments.values_mut()).for_each(|value| *value = typed(value.take()));
        Ok(Self(arguments))
    }

    fn write(&self) -> Value {
        self.0.clone().into()
    }
}

/// The value of `teacher_model_name_or_path`.
#[derive(Clone, Debug, PartialEq)]
pub enum Teachers {
    /// The teacher of every row.
    One(String),
    /// A teacher for each value of the column `teacher_id`.
    ById(BTreeMap<String, String>),
}

impl Teachers {
    /// Each teacher's Hub id or path.
    pub fn names_mut(&mut self) -> Vec<&mut String> {
        match self {
            Self::One(name) => vec![name],
            Self::ById(names) => names.values_mut().collect(),
        }
    }
}

impl SettingValue for Teachers {
    fn parse(value: &Value) -> Result<Self> {
        match mapping(value) {
            Ok(entries) if entries.is_empty() => bail!("needs a value"),
            Ok(_) => BTreeMap::parse(value).map(Self::ById),
            Err(_) => String::parse(value).map(Self::One),
        }
    }

    fn write(&self) -> Value {
        match self {
            Self::One(name) => name.write(),
            Self::ById(names) => names.write(),
        }
    }
}

/// The two ends of a range of numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    /// The lowest number.
    pub low: f64,
    /// The highest number, which is not below `low`.
    pub high: f64,
}

impl SettingValue for Bounds {
    const ARITY: Arity = Arity::Many;

    fn parse(value: &Value) -> Result<Self> {
        match Vec::<f64>::parse(value)?[..] {
            [low, high] if low <= high => Ok(Self { low, high }),
            _ => bail!("must be two numbers with the lower one first, such as [-1, 1]"),
        }
    }

    fn write(&self) -> Value {
        vec![self.low, self.high].write()
    }
}
