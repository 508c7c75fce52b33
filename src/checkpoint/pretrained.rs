//! Saving a trained adapter or model, as PEFT or transformers would.
//!
//! The config is written last, so a folder whose saving was cut short does not load.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use serde_json::{Value, json};

use super::files::{write_file, write_json};
use super::model_tensor::ModelTensor;
use super::{
    ChunkedTensor, ModelArtifact, ModelCard, PromptFormat, ScoreConfig, ScoreInput,
    writer::{self, FileShare},
};
use ft_data::TokenizerAdditions;
use ft_hub::{Adapter, ModelFiles};
use ft_models::{
    DecoderConfig,
    config::{set_vocabulary, text_config},
    formats::QuantizationConfig,
    nn::{
        layout::{HEAD, SCORE_WEIGHT},
        lora_config::{LoraConfig, adapter_key},
    },
};

/// The inputs of the files saved beside the weights: tokenizer, generation config and model card.
#[derive(Clone, Copy, Default)]
pub struct Sidecars<'a> {
    /// The model that training began from, whose tokenizer and generation files are carried over.
    /// Without one, the caller saves the tokenizer.
    pub base: Option<&'a ModelFiles>,
    /// The chat template that training used.
    pub chat_template: Option<&'a str>,
    /// The tokens and named templates that the base's tokenizer files may lack.
    pub additions: Option<&'a TokenizerAdditions>,
    /// The EOS token that training used.
    pub eos_token: Option<&'a str>,
    /// Tokens at which generation must stop, in addition to the base model's.
    pub stop_tokens: &'a [u32],
    /// The format of the prompts that the model was trained on.
    pub prompt_format: Option<PromptFormat>,
    /// The data set's name, for the model card.
    pub dataset: Option<&'a str>,
    /// How an adapter's base was quantised as it loaded.
    pub quantization: Option<QuantizationConfig>,
    /// The outputs and the padding token's id of a reward model or a classifier.
    pub score_head: Option<&'a ScoreConfig>,
    /// The token with that id, with which the tokenizer must pad for a batch to be pooled rightly.
    pub pad_token: Option<&'a str>,
    /// How a score head's inputs were made.
    pub score_input: Option<&'a ScoreInput>,
}

/// Saves an adapter in f32. `trained` holds its tensors, under the model's names.
pub fn save_adapter(
    folder: &Path,
    lora: &LoraConfig,
    trained: &[(String, impl ChunkedTensor)],
    sidecars: &Sidecars,
) -> Result<()> {
    let base = sidecars
        .base
        .context("an adapter cannot be saved without its base model")?;
    let mut keyed = Vec::new();
    for (name, tensor) in trained {
        // PEFT silently ignores a tensor that the adapter's config does not account for.
        ensure!(
            is_in_adapter_config(lora, name),
            "`{name}` was trained, but the adapter's config has no place for it"
        );
        keyed.push((adapter_key(name), tensor));
    }
    if lora.ensure_weight_tying {
        // With `ensure_weight_tying`, PEFT stores the shared table under both the embedding's and
        // the head's name.
        let tied =
            [lora.layout.embedding(), HEAD].map(|module| adapter_key(&format!("{module}.weight")));
        if let Some((_, shared)) = keyed.iter().find(|(key, _)| tied.contains(key)).cloned() {
            keyed.retain(|(key, _)| !tied.contains(key));
            keyed.extend(tied.map(|key| (key, shared)));
        }
    }
    create_folder(folder)?;
    let carried = base.adapter().map(Adapter::carried).transpose()?;
    let stored = ModelTensor::all(keyed.into_iter(), DType::F32, carried.unwrap_or_default());
    writer::write(&folder.join(Adapter::WEIGHTS), &stored)?;
    sidecars.write(folder, &base.config()?, Some(lora))?;
    if let Some(head) = sidecars.score_head {
        write_json(&folder.join(Adapter::SCORE_CONFIG), &head.to_json())?;
    }
    if let Some(json) = sidecars.quantization.and_then(QuantizationConfig::to_json) {
        write_json(&folder.join(QuantizationConfig::FILE), &json)?;
    }
    write_json(
        &folder.join(Adapter::CONFIG),
        &lora.to_json(&base.name(), base.commit()),
    )
}

/// Saves a full model as `dtype`, in shards if it is over 5 GB.
/// The saved `config.json` is `config`, updated for `parameters` and `dtype`. The base's tensors that
/// no layer reads are added as they are stored.
pub fn save_model<T: ChunkedTensor>(
    folder: &Path,
    config: &Value,
    parameters: &[(String, T)],
    dtype: DType,
    sidecars: &Sidecars,
) -> Result<()> {
    save_model_weights(
        folder,
        config,
        parameters,
        dtype,
        sidecars.base,
        FileShare::ALL,
    )?;
    save_model_configs(folder, config, parameters, dtype, sidecars)
}

/// Writes one rank's share of a model's weights files, and returns their names.
pub(super) fn save_model_weights<T: ChunkedTensor>(
    folder: &Path,
    config: &Value,
    parameters: &[(String, T)],
    dtype: DType,
    base: Option<&ModelFiles>,
    share: FileShare,
) -> Result<Vec<String>> {
    let structure = DecoderConfig::from_json(&pretrained_config(config, parameters, dtype)?)?;
    let adapter = base.and_then(ModelFiles::adapter);
    adapter.map(Adapter::check_mergeable).transpose()?;
    let layout = structure.layout();
    let published = (parameters.iter()).map(|(name, tensor)| (layout.published(name), tensor));
    let carried = base.map(ModelFiles::carried).transpose()?;
    let stored = ModelTensor::all(published, dtype, carried.unwrap_or_default());
    create_folder(folder)?;
    writer::write_sharded(folder, &stored, share.shard_bytes(&stored), share)
}

/// Writes all that [`save_model`] does but the weights. Only the shapes of `parameters` are read.
pub fn save_model_configs<T: ChunkedTensor>(
    folder: &Path,
    config: &Value,
    parameters: &[(String, T)],
    dtype: DType,
    sidecars: &Sidecars,
) -> Result<()> {
    let mut config = pretrained_config(config, parameters, dtype)?;
    (sidecars.score_head.iter()).for_each(|head| head.amend(&mut config));
    sidecars.write(folder, &config, None)?;
    write_json(&folder.join("config.json"), &config)
}

/// Updates a model's `config.json` for its trained `parameters`. The head is tied exactly when they
/// have no `lm_head.weight`, so a head that was trained apart cannot be lost. The vocabulary size is
/// the embedding's, and the class is a sequence classifier if they have a score head.
pub(crate) fn pretrained_config<T: ChunkedTensor>(
    config: &Value,
    parameters: &[(String, T)],
    dtype: DType,
) -> Result<Value> {
    let type_name = match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        DType::F32 => "float32",
        other => bail!("a model cannot be saved as {other:?}"),
    };
    let score = parameters.iter().find(|(name, _)| name == SCORE_WEIGHT);
    let num_labels = score.map(|(_, weight)| weight.dims()[0]);
    let structure = DecoderConfig::from_json(config)?.with_head(num_labels)?;
    let head = format!("{HEAD}.weight");
    let mut config = config.clone();
    if let Some(fields) = config.as_object_mut() {
        fields.shift_remove("quantization_config");
    }
    config["architectures"] = json!([structure.architecture()]);
    let rows = |module: &str| {
        let name = format!("{module}.weight");
        let table = parameters.iter().find(|(other, _)| *other == name);
        table.map(|(_, table)| table.dims()[0])
    };
    let embedding = structure.layout().embedding();
    let size = rows(embedding).unwrap_or(structure.vocab_size);
    if size != structure.vocab_size {
        set_vocabulary(&mut config, size);
    }
    if let Some(size) = rows(&per_layer_embedding(embedding)) {
        text_config(&mut config)["vocab_size_per_layer_input"] = size.into();
    }
    let is_tied = parameters.iter().all(|(name, _)| *name != head);
    for section in ["", "/text_config", "/vision_config", "/audio_config"] {
        let Some(fields) = config
            .pointer_mut(section)
            .filter(|fields| fields.is_object())
        else {
            continue;
        };
        if ["", "/text_config"].contains(&section) && num_labels.is_none() {
            fields["tie_word_embeddings"] = is_tied.into();
        }
        // transformers 5 reads `dtype`. transformers 4 and most inference servers read
        // `torch_dtype`.
        fields["dtype"] = type_name.into();
        fields["torch_dtype"] = type_name.into();
    }
    Ok(config)
}

/// The module path of Gemma 4's second embedding table, given that of the first.
pub fn per_layer_embedding(embedding: &str) -> String {
    format!("{embedding}_per_layer")
}

fn is_in_adapter_config(lora: &LoraConfig, parameter: &str) -> bool {
    let module = parameter.rsplit_once('.').map_or("", |(module, _)| module);
    if let Some(layer) = parameter.strip_suffix(".lora_magnitude_vector") {
        return lora.dora && lora.adapts(layer).is_some();
    }
    match module
        .strip_suffix(".lora_A")
        .or(module.strip_suffix(".lora_B"))
    {
        Some(layer) => lora.adapts(layer).is_some(),
        None => lora.saves(module) || lora.holds_token_parameter(parameter),
    }
}

fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
}

impl Sidecars<'_> {
    fn write(&self, folder: &Path, config: &Value, lora: Option<&LoraConfig>) -> Result<()> {
        if let Some(base) = self.base {
            self.write_tokenizer(folder, base)?;
            (self.additions.iter()).try_for_each(|additions| additions.write(folder))?;
        }
        write_json(
            &folder.join("generation_config.json"),
            &self.generation_config(config)?,
        )?;
        let card = self.base.map(ModelCard::based_on).unwrap_or_default();
        let card = ModelCard {
            prompt_format: self.prompt_format.unwrap_or_default(),
            score_head: self.score_head.cloned(),
            has_4_bit_base: lora.is_some()
                && matches!(self.quantization, Some(QuantizationConfig::FourBit { .. })),
            ..card.with_data(self.dataset)
        };
        match lora {
            Some(lora) => card.with_lora(lora).write(folder, ModelArtifact::Adapter),
            None => card.write(folder, ModelArtifact::Model),
        }
    }

    /// Copies the base's tokenizer and processor files, with the template and the special tokens
    /// that training used.
    fn write_tokenizer(&self, folder: &Path, base: &ModelFiles) -> Result<()> {
        let mut settings = base.json("tokenizer_config.json")?.unwrap_or(json!({}));
        let own_template = match base.bytes("chat_template.jinja") {
            Some(bytes) => Some(bytes.to_vec()),
            None => default_template(&settings["chat_template"]).map(Vec::from),
        };
        let new_template = self
            .chat_template
            .filter(|text| own_template.as_deref() != Some(text.as_bytes()));
        for (name, bytes) in base.tokenizer_files().chain(base.processor_files()) {
            if new_template.is_none() || !name.contains("chat_template") {
                let copy = folder.join(name);
                create_folder(copy.parent().unwrap_or(folder))?;
                write_file(&copy, bytes)?;
            }
        }
        if let Some(template) = new_template {
            write_file(&folder.join("chat_template.jinja"), template)?;
            // Older libraries read the template only from tokenizer_config.json, so it is replaced
            // there too.
            settings["chat_template"] = template.into();
        }
        let mut special_tokens = base.json("special_tokens_map.json")?;
        for (role, token) in [("eos_token", self.eos_token), ("pad_token", self.pad_token)] {
            let Some(token) = token else { continue };
            set_special_token(&mut settings, role, token);
            if let Some(tokens) = &mut special_tokens {
                set_special_token(tokens, role, token);
                write_json(&folder.join("special_tokens_map.json"), tokens)?;
            }
        }
        write_json(&folder.join("tokenizer_config.json"), &settings)
    }

    fn generation_config(&self, config: &Value) -> Result<Value> {
        let inherited = self
            .base
            .map(|base| base.json("generation_config.json"))
            .transpose()?;
        let mut generation = inherited.flatten().unwrap_or(json!({}));
        for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
            let given = [&config[key], &config["text_config"][key]];
            if let Some(id) = given.into_iter().find(|id| !id.is_null())
                && generation[key].is_null()
            {
                generation[key] = id.clone();
            }
        }
        let mut stops = match &generation["eos_token_id"] {
            Value::Null => Vec::new(),
            Value::Array(ids) => ids.clone(),
            id => vec![id.clone()],
        };
        for &id in self.stop_tokens {
            if !stops.contains(&id.into()) {
                stops.push(id.into());
                generation["eos_token_id"] = json!(stops);
                // If this flag is true, transformers may rebuild the generation config from
                // config.json.
                generation["_from_model_config"] = false.into();
            }
        }
        if let Some(format) = self.prompt_format {
            generation[PromptFormat::KEY] = json!(format);
        }
        if let Some(input) = self.score_input {
            generation[ScoreInput::KEY] = json!(input);
        }
        Ok(generation)
    }
}

/// The default template in tokenizer_config.json's `chat_template`, which holds either one template
/// or a list of named ones.
fn default_template(stored: &Value) -> Option<&str> {
    match stored.as_array() {
        Some(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => stored.as_str(),
    }
}

/// Sets the token for a `role`. If it is already stored as an object with options, that stays.
fn set_special_token(settings: &mut Value, role: &str, token: &str) {
    if settings[role]["content"] != token {
        settings[role] = token.into();
    }
}
