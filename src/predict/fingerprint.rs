//! Everything but the rows that decides a job's answers, so that two jobs' answers are never mixed.

use std::{fs, iter};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::task::Task;
use super::trained::Prompting;
use crate::config::Settings;
use ft_config::yaml;
use ft_hub::{Adapter, ModelFiles, Weights};

/// The settings that change an answer by more than rounding. The devices and the batch size may differ.
const SETTINGS: [&str; 13] = [
    "dtype",
    "bf16",
    "int8",
    "fp8",
    "load_in_4bit",
    "bnb_4bit_quant_type",
    "use_bnb_nested_quant",
    "train_chat_markers",
    "additional_special_tokens",
    "eos_token",
    "dataset_text_field",
    "template_date",
    "max_image_tokens",
];

/// The values that decide the answers, under the names by which a message calls them.
#[derive(Serialize, Deserialize)]
pub(super) struct Fingerprint(Map<String, Value>);

impl Fingerprint {
    pub fn new(settings: &Settings, task: &Task, prompting: &Prompting) -> Result<Self> {
        let template = settings.data.chat_template_path.as_ref();
        let own = json!({
            "the model": model_hash(settings)?,
            "chat_template_path": template.map(|it| fs::read_to_string(it).unwrap_or(it.clone())),
            "--raw or --chat": prompting.format,
            "--system": prompting.rules.system,
            "dataset_columns": prompting.rules.mappings,
            "the columns left out of the prompt": prompting.rules.left_out,
            "--choices": task.choices,
            "--logprobs": task.logprobs,
        });
        let mut values: Map<_, _> = serde_json::from_value(own)?;
        values.extend(serde_json::from_value::<Map<_, _>>(json!(task.params))?);
        let all = yaml::entries(&settings.to_yaml()?)?.into_iter();
        let all = all.map(|(_, key, value)| (key, value));
        values.extend(all.filter(|(key, _)| SETTINGS.contains(&key.as_str())));
        Ok(Self(values))
    }

    /// Adds the settings that decide how a classifier's texts are cut.
    pub fn with_truncation(mut self, settings: &Settings) -> Self {
        let (length, keep) = (settings.data.max_length, settings.data.truncation_mode);
        self.0
            .insert("max_length".into(), json!([length, keep.to_string()]));
        self
    }

    /// The names of the values that differ.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        let differing = (self.0.iter())
            .filter(|(name, value)| other.0.get(*name).unwrap_or(&Value::Null) != *value);
        differing.map(|(name, _)| name.as_str()).collect()
    }
}

/// A hash of every byte of the model. A base on the Hub is known by its commit.
fn model_hash(settings: &Settings) -> Result<String> {
    let revision = settings.model_revision.as_deref();
    let files = ModelFiles::open(&settings.model_name_or_path, revision)?;
    let whole = |weights: &Weights| weights.hash(|_| iter::once(0..usize::MAX).collect());
    let (base, mut hasher) = (files.weights()?, Xxh3::new());
    match files.commit() {
        Some(commit) => hasher.update(commit.as_bytes()),
        None => hasher.update(&whole(&base)?.to_le_bytes()),
    }
    if let Some(adapter) = files.adapter() {
        hasher.update(&whole(&adapter.weights(adapter.lora(), &base, false)?)?.to_le_bytes());
        hasher.update(adapter.config().to_string().as_bytes());
    }
    let configs = [
        "config.json",
        "generation_config.json",
        Adapter::SCORE_CONFIG,
    ]
    .map(|name| files.bytes(name));
    let others = files.tokenizer_files().chain(files.processor_files());
    for bytes in (configs.into_iter().flatten()).chain(others.map(|(_, bytes)| bytes)) {
        hasher.update(bytes);
    }
    Ok(format!("{:016x}", hasher.digest()))
}
