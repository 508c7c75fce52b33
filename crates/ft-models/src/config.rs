//! Finds the family that a `config.json` names, and reads the fields that all families share.

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use serde_json::Value;

use crate::classifiers;
use crate::families::{TEXT_FAMILIES, VISION_FAMILIES};
use crate::family::{Family, TextModel, VisionFamily};
use crate::fields::{Fields, MAX_VOCAB_SIZE};
use crate::nn::{
    EmbeddingConfig, Head, LmHead, Method, ModuleLayout, Parameters, Scope,
    layout::{HEAD, SCORE},
    score_head,
};
use crate::rope::Rope;
use crate::vision::{Vision, VisionConfig};

/// The fields that saving a model rewrites. No layer reads them, so they are dropped from the
/// fields that a family sees, and a saved copy's config equals the original's.
const REWRITTEN_ON_SAVING: [&str; 5] = [
    "architectures",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
    "vocab_size",
];

/// A checked `config.json`. Its public fields hold for the whole model. Head counts and other sizes
/// belong to each layer, and are found in the [`Decoder`](crate::Decoder).
#[derive(Debug, Clone, PartialEq)]
pub struct DecoderConfig {
    /// The family of the text model.
    pub family: &'static Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The context length: `max_position_embeddings`.
    pub context: usize,
    /// Whether the head shares the embedding's weight: `tie_word_embeddings`.
    pub tied: bool,
    /// If set, the model has a score head with this many outputs, and no LM head.
    pub num_labels: Option<usize>,
    /// The embedding's `padding_idx`, whose row gets no gradient from the lookup.
    pub pad_token_id: Option<u32>,
    /// The type of the checkpoint's weights, if the config gives it.
    pub dtype: Option<DType>,
    /// The standard deviation of randomly initialised weights.
    pub initializer_range: f32,
    /// With LongRoPE, the length above which a sequence is rotated by the long factors.
    long_rope_after: Option<usize>,
    /// How the model turns images into tokens, if it reads them.
    pub vision: Option<VisionConfig>,
    /// The family of a multimodal model, and the top-level fields that it assembles its tower from.
    multimodal: Option<(&'static VisionFamily, Fields)>,
    /// The text model's fields, from which its family assembles the layers.
    fields: Fields,
}

impl DecoderConfig {
    /// Reads a config as transformers 4 or 5 writes it, with their defaults for what it omits.
    pub fn from_json(json: &Value) -> Result<Self> {
        let mut families = VISION_FAMILIES.iter();
        match families.find(|family| json["model_type"] == family.model_type) {
            Some(family) => Self::vision_language(family, json),
            None => text_family(json).and_then(|family| Self::text(family, json)),
        }
        .and_then(|config| config.with_head(classifiers::num_labels(json)?))
        .context("cannot use the model's config.json")
    }

    /// The same model with a score head of `num_labels` outputs, or with `None` its LM head. It
    /// refuses a family that transformers cannot load with a score head.
    pub fn with_head(self, num_labels: Option<usize>) -> Result<Self> {
        if num_labels.is_some() {
            classifiers::class_of(self.model_type())?;
        }
        Ok(Self { num_labels, ..self })
    }

    fn model_type(&self) -> &'static str {
        (self.multimodal.as_ref()).map_or(self.family.model_type, |(family, _)| family.model_type)
    }

    /// The model's class in transformers.
    pub fn architecture(&self) -> String {
        if let (Some(_), Ok(class)) = (self.num_labels, classifiers::class_of(self.model_type())) {
            return class;
        }
        match &self.multimodal {
            Some((family, _)) => format!("{}ForConditionalGeneration", family.name),
            None => format!("{}ForCausalLM", self.family.name),
        }
    }

    /// What is added to each position id of a sequence of this length. LongRoPE's table has the
    /// rows for long sequences after those for short ones.
    pub fn position_offset(&self, length: usize) -> usize {
        let short = self.long_rope_after.filter(|&short| length > short);
        short.unwrap_or(0)
    }

    pub fn layout(&self) -> ModuleLayout {
        (self.multimodal.as_ref()).map_or(ModuleLayout::Text, |(family, _)| family.layout)
    }

    /// Builds the model's layers, which declare their `parameters`.
    pub(crate) fn assemble(
        &self,
        parameters: &mut Parameters,
    ) -> Result<(TextModel, Box<dyn Head>, Option<Vision>)> {
        let tokens = EmbeddingConfig {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            padding_idx: self.pad_token_id,
        };
        let scope = Scope::new(parameters, self.layout().decoder());
        let text = (self.family.model)(&self.fields, scope, tokens)?;
        let head = match self.num_labels {
            Some(labels) => score_head(Scope::new(parameters, SCORE), self.hidden_size, labels),
            None => {
                let (scope, tied_to) = (Scope::new(parameters, HEAD), &text.embed_tokens);
                let tied_to = self.tied.then_some(tied_to);
                LmHead::new(scope, tokens, tied_to, text.final_logit_softcapping)
            }
        };
        let vision = self.multimodal.as_ref().zip(self.vision.clone());
        let vision = vision.map(|((family, fields), config)| {
            ensure!(
                config.deepstack.len() <= text.layers.len(),
                "`deepstack_visual_indexes` has more entries than the decoder has layers"
            );
            (family.model)(
                fields,
                config,
                Scope::new(parameters, "model"),
                self.hidden_size,
            )
        });
        Ok((text, Box::new(head), vision.transpose()?))
    }

    /// A family checks its fields as it builds its layers, so a trial build finds every fault.
    fn trial_build(&self) -> Result<TextModel> {
        let (text, ..) = self.assemble(&mut Parameters {
            method: &Method::Frozen,
            frozen: DType::F32,
            frozen_parts: &[],
            all: Vec::new(),
        })?;
        Ok(text)
    }

    fn text(family: &'static Family, json: &Value) -> Result<Self> {
        check_architectures(json, family.name, &["ForCausalLM", "Model", "TextModel"])?;
        let mut fields = Fields::new(json, (family.defaults)());
        let mut common = fields.clone();
        common.remove(family.reads);
        common.refuse_unsupported()?;
        let vocab_size = fields.size("vocab_size", MAX_VOCAB_SIZE)?;
        let mut config = Self {
            family,
            vocab_size,
            hidden_size: fields.hidden_size()?,
            context: fields.context()?,
            tied: fields.flag("tie_word_embeddings")?,
            num_labels: None,
            pad_token_id: padding_idx(&fields, vocab_size)?,
            dtype: checkpoint_dtype(&fields)?,
            initializer_range: fields.optional("initializer_range")?.unwrap_or(0.02),
            long_rope_after: None,
            vision: None,
            multimodal: None,
            fields: {
                fields.remove(&REWRITTEN_ON_SAVING);
                fields
            },
        };
        config.long_rope_after = config
            .trial_build()?
            .ropes
            .iter()
            .find_map(Rope::long_after);
        Ok(config)
    }

    /// Reads a config that has a `text_config` and a `vision_config`.
    fn vision_language(family: &'static VisionFamily, json: &Value) -> Result<Self> {
        let suffixes = ["ForConditionalGeneration", "Model"];
        check_architectures(json, family.name, &suffixes)?;
        let (mut json, defaults) = (json.clone(), (family.defaults)());
        if let Some(upgrade) = family.upgrade {
            upgrade(&mut json);
        }
        let has_tower = !json["vision_config"].is_null() || defaults.get("vision_config").is_none();
        let fields = Fields::new(&json, defaults.clone());
        fields.refuse_unsupported()?;
        let text = Self::text_within(family, &json["text_config"]).context("in `text_config`")?;
        let vision = has_tower.then(|| (family.config)(&fields, text.hidden_size));
        for section in ["", "/text_config", "/vision_config"] {
            if let Some(Value::Object(fields)) = json.pointer_mut(section) {
                fields.retain(|key, _| !REWRITTEN_ON_SAVING.contains(&key.as_str()));
            }
        }
        let config = Self {
            vision: vision.transpose()?,
            multimodal: Some((family, Fields::new(&json, defaults))),
            tied: fields.flag("tie_word_embeddings")?,
            dtype: checkpoint_dtype(&fields)?.or(text.dtype),
            ..text
        };
        config.trial_build()?;
        Ok(config)
    }

    fn text_within(outer: &VisionFamily, json: &Value) -> Result<Self> {
        let mut json = json.as_object().context("it is not an object")?.clone();
        json.retain(|key, _| !outer.ignored_text_fields.contains(&key.as_str()));
        let given = (json.entry("model_type")).or_insert(outer.text_families[0].model_type.into());
        let family = (outer.text_families.iter()).find(|family| *given == family.model_type);
        let family = family.with_context(|| {
            let outer = outer.model_type;
            format!("`model_type` is {given}, which is not supported within {outer}")
        })?;
        Self::text(family, &json.into())
    }
}

fn text_family(json: &Value) -> Result<&'static Family> {
    let model_type = &json["model_type"];
    let family = TEXT_FAMILIES.iter().find(|it| model_type == it.model_type);
    family.copied().with_context(|| {
        let text = TEXT_FAMILIES.iter().map(|family| family.model_type);
        let vision = VISION_FAMILIES.iter().map(|family| family.model_type);
        let supported = Vec::from_iter(text.chain(vision)).join(", ");
        format!("`model_type` is {model_type}, but the supported ones are {supported}")
    })
}

/// Refuses a class in `architectures` that is neither a sequence classifier nor `name` followed by
/// one of `suffixes`, such as a token classifier, whose checkpoint has another head.
fn check_architectures(json: &Value, name: &str, suffixes: &[&str]) -> Result<()> {
    let classifier = classifiers::class_of(json["model_type"].as_str().unwrap_or_default());
    for class in json["architectures"].as_array().into_iter().flatten() {
        // Ministral's published configs name either its own class or Mistral's.
        let normalised = |class: &str| class.to_lowercase().replace("ministral", "mistral");
        let given = normalised(class.as_str().unwrap_or_default());
        let is_given = |suffix| given == normalised(&format!("{name}{suffix}"));
        // `with_head` refuses a family that has no classifier, and gives the reason.
        let is_classifier = classifiers::is_class(class)
            && (classifier.as_ref()).map_or(true, |own| given == normalised(own));
        ensure!(
            is_classifier || suffixes.iter().any(is_given),
            "`architectures` names {class}, but of {} models only {name}{} is supported",
            json["model_type"],
            suffixes[0]
        );
    }
    Ok(())
}

fn padding_idx(fields: &Fields, vocab_size: usize) -> Result<Option<u32>> {
    let Some(id) = fields.optional::<i64>("pad_token_id")? else {
        return Ok(None);
    };
    let rows = vocab_size as i64;
    ensure!(
        (-rows..rows).contains(&id),
        "`pad_token_id` ({id}) is outside `vocab_size` ({vocab_size})"
    );
    // torch counts a negative index from the end.
    Ok(Some(id.rem_euclid(rows) as u32))
}

fn checkpoint_dtype(fields: &Fields) -> Result<Option<DType>> {
    let key = if fields.get("dtype").is_null() {
        "torch_dtype"
    } else {
        "dtype"
    };
    Ok(match fields.optional::<&str>(key)? {
        None | Some("auto") => None,
        Some("bfloat16") => Some(DType::BF16),
        Some("float16") => Some(DType::F16),
        Some("float32") => Some(DType::F32),
        Some(other) => {
            bail!("`{key}` is \"{other}\", but only bfloat16, float16 and float32 are supported")
        }
    })
}

/// The section of a `config.json` that describes the text model: `text_config`, or all of it.
pub fn text_config(config: &mut Value) -> &mut Value {
    match config["text_config"].is_object() {
        true => &mut config["text_config"],
        false => config,
    }
}

/// Sets the vocabulary size in a `config.json`. A multimodal config may give it in two places.
pub fn set_vocabulary(config: &mut Value, size: usize) {
    if let Some(outer) = config.get_mut("vocab_size") {
        *outer = size.into();
    }
    text_config(config)["vocab_size"] = size.into();
}

#[cfg(test)]
mod tests;
