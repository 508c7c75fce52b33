//! The flags of `ft generate` that say how an answer is chosen.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use crate::config::Settings;
use crate::generate::SamplingParams;
use crate::predict::Task;

/// The flags that shape a written answer, which `--choices` has no use for.
const WRITING: [&str; 7] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "stop",
    "top_logprobs",
];

const MAX_NEW_TOKENS: usize = 256;

#[derive(clap::Args)]
pub(super) struct SamplingArgs {
    /// The most tokens in an answer
    #[arg(
        long,
        alias = "max_new_tokens",
        value_name = "N",
        default_value_t = MAX_NEW_TOKENS
    )]
    max_new_tokens: usize,

    /// Sample at this temperature. Without it, or at 0, take the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,

    /// Sample from the K likeliest tokens
    #[arg(long, alias = "top_k", value_name = "K")]
    top_k: Option<usize>,

    /// Sample from the likeliest tokens that together have this probability
    #[arg(long, alias = "top_p", value_name = "P")]
    top_p: Option<f64>,

    /// Sample from the tokens that have at least this share of the likeliest one's probability
    #[arg(long, alias = "min_p", value_name = "P")]
    min_p: Option<f64>,

    /// Above 1, make the tokens of the prompt and of the answer so far less likely
    #[arg(long, alias = "repetition_penalty", value_name = "R")]
    repetition_penalty: Option<f64>,

    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Answer with the likeliest of these, and give their probabilities. A JSON list may hold commas
    #[arg(long, value_name = "A,B,C", allow_hyphen_values = true, conflicts_with_all = WRITING)]
    choices: Vec<String>,

    /// Give the log-probability of each token of the answer, or of each of --choices, or a classifier's logits, as JSON
    #[arg(long)]
    logprobs: bool,

    /// As --logprobs, with the K likeliest tokens in each place
    #[arg(long, alias = "top_logprobs", value_name = "K")]
    top_logprobs: Option<usize>,
}

impl SamplingArgs {
    /// A flag that is given, and that only a model which writes text can follow.
    pub fn writing_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--max-new-tokens", self.max_new_tokens != MAX_NEW_TOKENS),
            ("--temperature", self.temperature.is_some()),
            ("--top-k", self.top_k.is_some()),
            ("--top-p", self.top_p.is_some()),
            ("--min-p", self.min_p.is_some()),
            ("--repetition-penalty", self.repetition_penalty.is_some()),
            ("--stop", !self.stop.is_empty()),
            ("--choices", !self.choices.is_empty()),
            ("--top-logprobs", self.top_logprobs.is_some()),
        ];
        (flags.into_iter()).find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    pub fn task(&self, seed: u64) -> Result<Task> {
        let is_limited = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let temperature = (self.temperature).unwrap_or(if is_limited { 1.0 } else { 0.0 });
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            "--temperature is {temperature}, but must be 0 or more"
        );
        ensure!(self.top_k != Some(0), "--top-k must be at least 1");
        ensure!(
            self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
            "--top-p must be above 0 and at most 1"
        );
        let off = SamplingParams::default();
        let params = SamplingParams {
            max_new_tokens: self.max_new_tokens,
            temperature,
            top_k: self.top_k.unwrap_or(off.top_k),
            top_p: self.top_p.unwrap_or(off.top_p),
            min_p: self.min_p.unwrap_or(off.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(off.repetition_penalty),
            stop: self.stop.clone(),
            top_logprobs: self.top_logprobs.unwrap_or(off.top_logprobs),
            seed,
            ..off
        };
        params.check()?;
        Ok(Task {
            params,
            choices: choices(&self.choices)?,
            logprobs: self.logprobs || self.top_logprobs.is_some(),
        })
    }
}

/// The answers that the values of `--choices` list.
fn choices(lists: &[String]) -> Result<Vec<String>> {
    let mut choices = Vec::new();
    for list in lists {
        if list.starts_with("[\"") {
            let items: Vec<String> =
                serde_json::from_str(list).context("--choices is not valid JSON")?;
            choices.extend(items);
        } else {
            // In `a, b` the space is punctuation, and in ` a, b` each answer starts with one.
            let keeps_spaces = list.starts_with(' ');
            let items = list
                .split(',')
                .map(|it| if keeps_spaces { it } else { it.trim() });
            choices.extend(items.map(String::from));
        }
    }
    let mut seen = HashSet::new();
    for choice in &choices {
        ensure!(
            !choice.is_empty(),
            "--choices has an empty answer: remove a comma"
        );
        ensure!(seen.insert(choice), "--choices has `{choice}` twice");
    }
    Ok(choices)
}

/// The flag to suggest for an option written as a setting, such as `top_k=5`.
pub(super) fn flag_for(word: &str) -> Option<String> {
    let is_option = |key: &str| key == "max_new_tokens" || key != "stop" && WRITING.contains(&key);
    let key = Settings::key_of(word).filter(|key| is_option(key))?;
    Some(format!("--{}", key.replace('_', "-")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_are_split_at_commas_or_read_as_json() {
        let read = |list: &str| choices(&[list.into()]);
        assert_eq!(read("a, b c ,d").unwrap(), ["a", "b c", "d"]);
        assert_eq!(read(" a, b").unwrap(), [" a", " b"]);
        assert_eq!(read(r#"["a, b", " c"]"#).unwrap(), ["a, b", " c"]);
        assert!(read("a,,b").is_err() && read("a,b,a").is_err());
    }
}
