//! Hands a trained model to Candle code, as a config and a `VarBuilder`, without writing a file.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Error, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use ft_data::Tokenizer;
use ft_models::DecoderConfig;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::merge::{CpuModel, MergedWeight};
use super::source::ExportSource;
use crate::checkpoint::pretrained_config;

/// A trained model, with any adapter merged into its base, for a candle-transformers model to load.
///
/// Its config and tensor names are those of the folder that `ft export` writes.
///
/// ```no_run
/// use candle_transformers::models::llama::{Llama, LlamaConfig};
/// use ft::candle_core::{DType, Device};
///
/// let trained = ft::TrainedModel::open("runs/example")?;
/// let config = trained.config::<LlamaConfig>()?.into_config(false);
/// let llama = Llama::load(trained.var_builder(DType::F32, &Device::Cpu), &config)?;
/// # anyhow::Ok(())
/// ```
///
/// candle-transformers ignores config fields that its model lacks, without an error: its Llama has
/// no biases, for example, and its Gemma always ties the head. For a model that is new to you,
/// compare its logits once with [`Generator::logits`](crate::Generator::logits).
pub struct TrainedModel {
    config: Value,
    weights: MergedWeights,
    tokenizer: Tokenizer,
}

impl TrainedModel {
    /// Reads a run's `output_dir`, a checkpoint, or any model or adapter in a folder or on the Hub.
    /// The weights stay in host memory until this is dropped.
    pub fn open(name_or_path: &str) -> Result<Self> {
        let source = ExportSource::open(name_or_path, None)?;
        let weights = CpuModel::open(&source.files)?.merged()?;
        let mut config = pretrained_config(&source.files.config()?, &weights, DType::F32)?;
        (source.card.score_head.iter()).for_each(|head| head.amend(&mut config));
        let layout = DecoderConfig::from_json(&config)?.layout();
        add_legacy_rope_fields(&mut config);
        let published = |(name, weight): (String, _)| (layout.published(&name), weight);
        Ok(Self {
            config,
            weights: MergedWeights(weights.into_iter().map(published).collect()),
            tokenizer: source.tokenizer,
        })
    }

    /// The model's `config.json`, as a candle-transformers config or a `serde_json::Value`. It has
    /// the trained vocabulary size, and unties a head that training made differ from the embedding.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        let name = std::any::type_name::<T>();
        T::deserialize(&self.config)
            .with_context(|| format!("the model's config.json cannot be read as {name}"))
    }

    /// The weights, as `dtype` on `device`. Each is merged with its adapter in f32 when a model
    /// asks for it, and then converted. A 16-bit `dtype` can round a small LoRA update away.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'_> {
        VarBuilder::from_backend(Box::new(&self.weights), dtype, device.clone())
    }

    /// The tokenizer, with the chat template and any added tokens that training used.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }
}

/// Copies transformers 5's `rope_parameters` to `rope_theta` and `rope_scaling`.
/// candle-transformers reads only those two, and its Llama would silently fall back to a base of
/// 10,000.
fn add_legacy_rope_fields(config: &mut Value) {
    let rope = config["rope_parameters"].clone();
    // A `rope_scaling` that is set takes the place of `rope_parameters`, as in transformers.
    if (config["rope_scaling"].as_object()).is_some_and(|scaling| !scaling.is_empty()) {
        return;
    }
    if rope["rope_theta"].is_number() {
        config["rope_theta"] = rope["rope_theta"].clone();
    }
    let rope_type = rope["rope_type"].as_str().or(rope["type"].as_str());
    if rope_type.is_some_and(|rope_type| rope_type != "default") {
        config["rope_scaling"] = rope;
    }
}

/// The backend of [`TrainedModel::var_builder`]: each weight by its name in a transformers
/// checkpoint.
struct MergedWeights(HashMap<String, MergedWeight>);

impl SimpleBackend for &MergedWeights {
    fn get(
        &self,
        expected: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let tensor = self.get_unchecked(name, dtype, device)?;
        if *tensor.shape() != expected {
            return Err(Error::UnexpectedShape {
                msg: format!("shape mismatch for {name}"),
                expected,
                got: tensor.shape().clone(),
            });
        }
        Ok(tensor)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let missing = || Error::CannotFindTensor { path: name.into() };
        let merged = self.0.get(name).ok_or_else(missing)?.whole();
        let merged =
            merged.map_err(|error| Error::Msg(format!("cannot merge {name}: {error:#}")))?;
        merged.to_dtype(dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}
