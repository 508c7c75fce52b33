//! Reads settings from command-line arguments.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::{Settings, is_known, overrides, supported_key};
use ft_config::key::Arity;

/// The keys and values of `key=value`, `--key=value`, `--key value...` and bare `--key` words.
pub(super) fn entries(words: &[String]) -> Result<Vec<(String, Value)>> {
    let mut words = words.iter().map(String::as_str).peekable();
    let mut entries = Vec::new();
    while let Some(word) = words.next() {
        let flag = word.strip_prefix("--");
        if let Some(fields) = overrides::from_word(flag.unwrap_or(word)) {
            entries.push((overrides::KEY.to_owned(), fields));
            continue;
        }
        if let Some((name, value)) = assignment(flag.unwrap_or(word)) {
            entries.push((name, value.into()));
            continue;
        }
        let Some(name) = flag.map(|flag| flag.replace('-', "_")) else {
            bail!(
                "`{word}` is not a setting: write key=value or --key value, and give a file as --config FILE"
            );
        };
        if let Some(negated) = name.strip_prefix("no_").filter(|name| is_known(name)) {
            entries.push((negated.to_owned(), "false".into()));
            continue;
        }

        let arity = arity(&name);
        let mut values = Vec::new();
        while arity == Arity::Many || values.is_empty() {
            // `--output_dir lr=3` names a folder, whereas `--use_peft lr=3` has a misspelt key.
            let needs_value = arity != Arity::Switch && values.is_empty();
            let is_value = |word: &&str| {
                !word.starts_with("--")
                    && overrides::from_word(word).is_none()
                    && assignment(word).is_none_or(|(key, _)| needs_value && !is_known(&key))
            };
            let Some(value) = words.next_if(is_value) else {
                break;
            };
            values.push(value);
        }
        ensure!(
            arity == Arity::Switch || !values.is_empty(),
            "`{word}` needs a value"
        );
        let value = match values[..] {
            [] => "true".into(),
            [only] => only.into(),
            _ => values.into(),
        };
        entries.push((name, value));
    }
    Ok(entries)
}

impl Settings {
    /// Whether a word of a command line is `key=value` or `--key`, for a key that exists.
    pub fn starts_setting(word: &str) -> bool {
        Self::key_of(word).is_some_and(|key| is_known(&key))
    }

    /// The key of a word that is `key=value` or `--key`, whether or not it exists.
    pub fn key_of(word: &str) -> Option<String> {
        let flag = word.strip_prefix("--");
        let bare = flag.unwrap_or(word);
        if overrides::from_word(bare).is_some() {
            return Some(overrides::KEY.to_owned());
        }
        let assigned = assignment(bare).map(|(key, _)| key);
        assigned.or_else(|| flag.map(|flag| flag.replace('-', "_")))
    }
}

fn assignment(word: &str) -> Option<(String, &str)> {
    let (name, value) = word.split_once('=')?;
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
    is_name.then(|| (name.replace('-', "_"), value))
}

fn arity(name: &str) -> Arity {
    match (supported_key(name), name) {
        (Some(key), _) => key.arity,
        (None, "include_for_metrics" | "label_names") => Arity::Many,
        (None, "extends" | "preset" | "accelerate_config" | "deepspeed" | "fsdp_config") => {
            Arity::One
        }
        (None, _) => Arity::Switch,
    }
}
