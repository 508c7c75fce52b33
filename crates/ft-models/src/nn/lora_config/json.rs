//! Reads and writes PEFT's `adapter_config.json`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{LoraConfig, Modules, Pattern, TokenIndices};
use crate::nn::layout::SCORE;

/// The values of `init_lora_weights` that leave the base model's weights unchanged. With the others
/// (PiSSA, OLoRA, LoftQ, ...), PEFT modifies the base as it loads the adapter.
const BASE_PRESERVING_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// Fields that cannot change what a trained adapter computes.
const INERT: [&str; 10] = [
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    // PEFT resets `fan_in_fan_out` to false for a linear layer.
    "fan_in_fan_out",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
];

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl LoraConfig {
    /// Reads `adapter_config.json`. An unsupported or unknown field is refused unless it is off.
    pub fn from_json(json: &Value) -> Result<Self> {
        let fields = json.as_object().context("it is not a JSON object")?;
        ensure!(
            json["peft_type"] == "LORA",
            "`peft_type` is {}, but only \"LORA\" is supported",
            json["peft_type"]
        );
        let mut config = Self {
            from_adapter: true,
            ..Self::default()
        };
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            config
                .set(key, value)
                .with_context(|| format!("`{key}` is {value}"))?;
        }
        // PEFT adds the head to `modules_to_save` whenever it loads such an adapter.
        if json["task_type"] == "SEQ_CLS" {
            config.modules_to_save.insert(SCORE.into());
        }
        config.check_numbers()?;
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<()> {
        match key {
            "r" => self.rank = usize::deserialize(value)?,
            "lora_alpha" => self.alpha = f64::deserialize(value)?,
            "lora_dropout" => self.dropout = f64::deserialize(value)?,
            "use_rslora" => self.rslora = bool::deserialize(value)?,
            "use_dora" => self.dora = bool::deserialize(value)?,
            "ensure_weight_tying" => self.ensure_weight_tying = bool::deserialize(value)?,
            "target_modules" => self.targets = read_modules(value, Modules::from_text)?,
            "exclude_modules" => {
                self.exclude =
                    read_modules(value, |text| Ok(Modules::Matching(Pattern::new(text, "")?)))?
            }
            "modules_to_save" => self.modules_to_save = BTreeSet::deserialize(value)?,
            "trainable_token_indices" => self.trainable_tokens = TokenIndices::from_json(value)?,
            "rank_pattern" => self.rank_pattern = read_patterns(value)?,
            "alpha_pattern" => self.alpha_pattern = read_patterns(value)?,
            "layers_to_transform" => self.layers = read_list(value)?,
            "layers_pattern" => {
                let names: Vec<String> = read_list(value)?;
                let is_ours =
                    |name: &String| ["", "layers", "model.layers"].contains(&name.as_str());
                ensure!(
                    names.is_empty() || names.iter().any(is_ours),
                    "this model's blocks are called \"layers\""
                );
            }
            "peft_type" => {}
            "task_type" if value == "CAUSAL_LM" || value == "SEQ_CLS" => {}
            "bias" if value == "none" => {}
            "init_lora_weights"
                if value.is_boolean() || BASE_PRESERVING_INITS.iter().any(|init| value == init) => {
            }
            _ if INERT.contains(&key) || [json!(false), json!([]), json!({})].contains(value) => {}
            _ => {
                bail!("that is not supported; merge the adapter with PEFT and use the merged model")
            }
        }
        Ok(())
    }

    /// The `adapter_config.json` of this adapter on `base` at `revision`.
    pub fn to_json(&self, base: &str, revision: Option<&str>) -> Value {
        let mut json = json!({
            "peft_type": "LORA",
            "task_type": if self.has_score_head() { "SEQ_CLS" } else { "CAUSAL_LM" },
            "base_model_name_or_path": base,
            "revision": revision,
            "inference_mode": true,
            "r": self.rank,
            "lora_alpha": number(self.alpha),
            "lora_dropout": self.dropout,
            "use_rslora": self.rslora,
            "bias": "none",
            "target_modules": write_modules(&self.targets),
            "modules_to_save": (!self.modules_to_save.is_empty()).then_some(&self.modules_to_save),
            "layers_to_transform": (!self.layers.is_empty()).then_some(&self.layers),
            "rank_pattern": write_patterns(&self.rank_pattern, Value::from),
            "alpha_pattern": write_patterns(&self.alpha_pattern, number),
        });
        // Older PEFT lacks these fields, so they appear only when they are used.
        if self.exclude != Self::default().exclude {
            json["exclude_modules"] = write_modules(&self.exclude);
        }
        if self.dora {
            json["use_dora"] = true.into();
        }
        if self.ensure_weight_tying {
            json["ensure_weight_tying"] = true.into();
        }
        if self.trainable_tokens != TokenIndices::default() {
            json["trainable_token_indices"] = self.trainable_tokens.to_json();
        }
        json
    }
}

fn read_list<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<Vec<T>> {
    Ok(
        match OneOrMany::deserialize(value)
            .ok()
            .context("that is not of the type that PEFT expects")?
        {
            OneOrMany::One(one) => vec![one],
            OneOrMany::Many(many) => many,
        },
    )
}

fn read_modules(value: &Value, from_text: impl Fn(&str) -> Result<Modules>) -> Result<Modules> {
    match value.as_str() {
        Some(text) => from_text(text),
        None => Ok(Modules::Names(BTreeSet::deserialize(value)?)),
    }
}

fn write_modules(modules: &Modules) -> Value {
    match modules {
        Modules::Names(names) => json!(names),
        text => text.to_string().into(),
    }
}

fn read_patterns<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<Vec<(Pattern, T)>> {
    let entries = value.as_object().context("a mapping is expected")?;
    entries
        .iter()
        .map(|(source, value)| Ok((Pattern::new(source, r"(?:.*\.)?")?, T::deserialize(value)?)))
        .collect()
}

fn write_patterns<T: Copy>(
    patterns: &[(Pattern, T)],
    write: impl Fn(T) -> Value,
) -> Map<String, Value> {
    patterns
        .iter()
        .map(|(pattern, value)| (pattern.source.clone(), write(*value)))
        .collect()
}

/// Writes a whole number as a JSON integer, since PEFT declares `lora_alpha` an integer.
fn number(value: f64) -> Value {
    if value == (value as i64) as f64 {
        (value as i64).into()
    } else {
        value.into()
    }
}
