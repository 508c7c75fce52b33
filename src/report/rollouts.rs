//! The completions that a trainer sampled, as the reports receive them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

/// All the completions of one generation batch, or of one held-out batch.
#[derive(Clone, Debug, Default)]
pub struct SampledBatch {
    /// The completions of each prompt, which are neighbours in `completions`.
    pub group_size: usize,
    /// The name of each reward function.
    pub reward_names: Vec<String>,
    pub completions: Vec<SampledCompletion>,
}

/// One sampled completion, and how it was scored.
#[derive(Clone, Debug, Default)]
pub struct SampledCompletion {
    /// The data's row, as a JSON object with a `prompt`.
    pub row: Arc<str>,
    /// The completion, without special tokens.
    pub text: String,
    /// The completion's tokens, with the one that stopped it.
    pub ids: Vec<u32>,
    /// Whether the completion reached its limit before it stopped.
    pub is_truncated: bool,
    /// The value of each reward function, or `None` where it does not apply.
    pub rewards: Vec<Option<f64>>,
    /// The advantage, if the trainer has rewards.
    pub advantage: Option<f64>,
    /// The columns that reward functions added with `log_extra`.
    pub extra: BTreeMap<String, Value>,
}

impl SampledBatch {
    /// The completions of each prompt.
    pub(super) fn groups(&self) -> impl Iterator<Item = &[SampledCompletion]> {
        self.completions.chunks(self.group_size.max(1))
    }
}

impl SampledCompletion {
    pub(super) fn parsed_row(&self) -> Value {
        serde_json::from_str(&self.row).unwrap_or_default()
    }
}

/// Whether the rewards prefer some of a group's completions to others. Advantages alone do not tell,
/// since RLOO's include the KL penalty. Nor do the rewards, whose weighted sums may be equal.
pub(super) fn is_ranked(group: &[SampledCompletion]) -> bool {
    group.iter().any(|it| it.rewards != group[0].rewards)
        && group.iter().any(|it| it.advantage != Some(0.0))
}

/// A prompt as people read it: its text, or each message after its role. A lone message needs no role.
pub(super) fn prompt_text(prompt: &Value) -> String {
    let content = |message: &Value| match &message["content"] {
        Value::Array(parts) => {
            let texts = parts.iter().map(|part| match part["text"].as_str() {
                Some(text) => text.to_owned(),
                None => format!("[{}]", plain(&part["type"])),
            });
            Vec::from_iter(texts).join(" ")
        }
        content => plain(content),
    };
    match prompt.as_array().map(Vec::as_slice) {
        None => plain(prompt),
        Some([only]) => content(only),
        Some(messages) => {
            let turn = |it: &Value| format!("{}: {}", plain(&it["role"]), content(it));
            Vec::from_iter(messages.iter().map(turn)).join("\n")
        }
    }
}

/// A string as it is, and any other value as JSON.
pub(super) fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
