//! Which families transformers can load with a score head, and the size of a stored one.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The suffix of transformers' classes that have a score head.
const SUFFIX: &str = "ForSequenceClassification";
const MAX_LABELS: u64 = 1 << 20;

/// Each `model_type` that `AutoModelForSequenceClassification` knows, with its class's prefix.
const CLASSES: [(&str, &str); 15] = [
    ("gemma", "Gemma"),
    ("gemma2", "Gemma2"),
    ("gemma3", "Gemma3"),
    ("gemma3_text", "Gemma3Text"),
    ("llama", "Llama"),
    ("ministral", "Ministral"),
    ("ministral3", "Ministral3"),
    ("mistral", "Mistral"),
    ("olmo3", "Olmo3"),
    ("phi3", "Phi3"),
    ("qwen2", "Qwen2"),
    ("qwen3", "Qwen3"),
    ("qwen3_5", "Qwen3_5"),
    ("qwen3_5_text", "Qwen3_5Text"),
    ("smollm3", "SmolLM3"),
];

/// The name of transformers' sequence classifier for a `model_type`.
pub fn class_of(model_type: &str) -> Result<String> {
    let class = CLASSES.iter().find(|(known, _)| *known == model_type);
    let (_, prefix) = class.with_context(|| {
        let supported = CLASSES.map(|(model_type, _)| model_type).join(", ");
        format!(
            "a score head on a `{model_type}` model is not supported, because transformers has no \
             `{SUFFIX}` class that could load it: use a model of the type {supported}"
        )
    })?;
    Ok(format!("{prefix}{SUFFIX}"))
}

/// Whether an entry of `architectures` is a sequence classifier.
pub fn is_class(class: &Value) -> bool {
    class.as_str().is_some_and(|class| class.ends_with(SUFFIX))
}

/// The number of outputs, if a `config.json` describes a sequence classifier.
pub fn num_labels(json: &Value) -> Result<Option<usize>> {
    let classes = json["architectures"].as_array();
    if !classes.into_iter().flatten().any(is_class) {
        return Ok(None);
    }
    let named = json["id2label"].as_object().map(|names| names.len() as u64);
    // transformers omits both keys for its default of two labels.
    let count = named.or(json["num_labels"].as_u64()).unwrap_or(2);
    ensure!(
        (1..=MAX_LABELS).contains(&count),
        "`id2label` or `num_labels` gives {count} labels, but there must be from 1 to {MAX_LABELS}"
    );
    Ok(Some(count as usize))
}
