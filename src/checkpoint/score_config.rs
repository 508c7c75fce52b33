//! What a reward model or a classifier saves beside its score head: the labels and the padding token.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use ft_data::{LabelMap, ProblemType};
use ft_hub::{Adapter, ModelFiles};
use ft_models::{DecoderConfig, config::text_config, nn::LoraConfig};

/// The fields of a `config.json` that describe a score head. An adapter has no `config.json`, and
/// keeps them in [`Adapter::SCORE_CONFIG`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScoreConfig {
    /// The name of each output: `id2label`.
    pub names: Vec<String>,
    /// A reward model has none.
    pub problem_type: Option<ProblemType>,
    /// The score is that of the last token that is not this one.
    pub pad_token_id: Option<u32>,
}

impl ScoreConfig {
    /// The config of a classifier with these labels, or without labels that of a reward model.
    pub fn new(labels: Option<&LabelMap>, pad_token_id: Option<u32>) -> Self {
        Self {
            names: labels.map_or(default_names(1), |labels| labels.names.clone()),
            problem_type: labels.map(|labels| labels.problem_type),
            pad_token_id,
        }
    }

    /// The score head that a model's files hold, or `None` for a language model.
    pub fn of(files: &ModelFiles) -> Result<Option<Self>> {
        let mut config = files.config()?;
        let in_base = DecoderConfig::from_json(&config)?.num_labels;
        let in_adapter = files.adapter().map(Adapter::num_labels).transpose()?;
        let Some(count) = in_adapter.flatten().or(in_base) else {
            ensure!(
                !(files.adapter().map(Adapter::lora)).is_some_and(LoraConfig::has_score_head),
                "the adapter's `task_type` is SEQ_CLS, but it has no `score.weight`: save it again \
                 with its head"
            );
            return Ok(None);
        };
        let own = files.json(Adapter::SCORE_CONFIG)?;
        let (file, fields) = match own.filter(|_| files.adapter().is_some()) {
            Some(own) => (Adapter::SCORE_CONFIG, own),
            None if in_base == Some(count) => {
                config["pad_token_id"] = text_config(&mut config)["pad_token_id"].clone();
                ("config.json", config)
            }
            // PEFT saves neither labels nor the padding token, and the base's are not this head's.
            None => (Adapter::CONFIG, Value::Null),
        };
        let read = Self::from_json(&fields, count);
        read.map(Some)
            .with_context(|| format!("cannot use the model's {file}"))
    }

    fn from_json(json: &Value, count: usize) -> Result<Self> {
        let name = |id: usize| {
            let name = json["id2label"][id.to_string()].as_str().map(String::from);
            name.with_context(|| format!("`id2label` has no name for output {id} of {count}"))
        };
        let names = match json["id2label"].as_object() {
            Some(listed) => (0..count.max(listed.len()))
                .map(name)
                .collect::<Result<_>>()?,
            None => default_names(count),
        };
        ensure!(
            names.len() == count,
            "`id2label` names {} labels, but `score.weight` has {count} outputs",
            names.len()
        );
        Ok(Self {
            names,
            problem_type: Deserialize::deserialize(&json["problem_type"])
                .context("`problem_type` is not valid")?,
            pad_token_id: (json["pad_token_id"].as_u64()).and_then(|id| id.try_into().ok()),
        })
    }

    /// Whether the one output is a reward, and not a regression's prediction.
    pub fn is_reward_model(&self) -> bool {
        self.names.len() == 1 && self.problem_type.is_none()
    }

    /// The model's kind, as a message names it.
    pub fn kind(&self) -> &'static str {
        match self.is_reward_model() {
            true => "reward model",
            false => "classifier",
        }
    }

    /// The outputs as labels, with the problem type that transformers assumes if none is saved.
    pub fn labels(&self) -> LabelMap {
        let assumed = match self.names.len() {
            1 => ProblemType::Regression,
            _ => ProblemType::SingleLabel,
        };
        LabelMap {
            names: self.names.clone(),
            problem_type: self.problem_type.unwrap_or(assumed),
        }
    }

    /// The labels that data must use, unless the outputs were never given a meaning.
    pub fn fixed_labels(&self) -> Option<LabelMap> {
        let is_blank = self.problem_type.is_none() && self.names == default_names(self.names.len());
        (!is_blank).then(|| self.labels())
    }

    /// The fields as transformers' `from_pretrained` takes them.
    pub(super) fn to_json(&self) -> Value {
        let numbered = || self.names.iter().enumerate();
        let id2label = numbered().map(|(id, name)| (id.to_string(), json!(name)));
        let label2id = numbered().map(|(id, name)| (name.clone(), json!(id)));
        json!({
            "id2label": Map::from_iter(id2label),
            "label2id": Map::from_iter(label2id),
            "problem_type": self.problem_type,
            "pad_token_id": self.pad_token_id,
        })
    }

    /// Sets the fields in a `config.json`.
    pub(crate) fn amend(&self, config: &mut Value) {
        let fields = self.to_json();
        for key in ["id2label", "label2id", "problem_type"] {
            config[key] = fields[key].clone();
        }
        if let Some(config) = config.as_object_mut() {
            config.shift_remove("num_labels");
        }
        if let Some(id) = self.pad_token_id {
            text_config(config)["pad_token_id"] = id.into();
        }
    }
}

/// The names that transformers gives to outputs that have none.
fn default_names(count: usize) -> Vec<String> {
    (0..count).map(|id| format!("LABEL_{id}")).collect()
}
