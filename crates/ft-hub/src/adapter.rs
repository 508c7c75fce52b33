//! A PEFT adapter's files.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use serde_json::Value;

use crate::carried::CarriedTensor;
use crate::client::Hub;
use crate::location::ModelLocation;
use crate::small_file::read_json;
use crate::weights::Weights;
use ft_models::UnusedTensors;
use ft_models::nn::{
    ModuleLayout,
    layout::{HEAD, SCORE_WEIGHT},
    lora_config::{LoraConfig, TOKEN_ROWS, parameter_name},
};

/// A LoRA adapter as PEFT saves it, in a folder or on the Hub.
pub struct Adapter {
    location: ModelLocation,
    json: Value,
    lora: LoraConfig,
    /// The modules of the base that are never run, on which PEFT may have put adapters too.
    pub(crate) unused: UnusedTensors,
    carried: OnceLock<Vec<CarriedTensor>>,
}

impl Adapter {
    pub const CONFIG: &str = "adapter_config.json";
    pub const WEIGHTS: &str = "adapter_model.safetensors";
    /// The labels and the padding token of a score head, which PEFT does not save. It cannot be a
    /// `config.json`, since transformers would then take the folder for a whole model.
    pub const SCORE_CONFIG: &str = "score_config.json";

    pub(crate) fn read(location: ModelLocation) -> Result<Self> {
        let path = location.fetch(Self::CONFIG)?;
        let json = read_json(&path)?;
        let lora = LoraConfig::from_json(&json)
            .with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self {
            location,
            json,
            lora,
            unused: UnusedTensors::default(),
            carried: OnceLock::new(),
        })
    }

    pub(crate) fn open_base(&self, hub: &Hub) -> Result<ModelLocation> {
        let open = || {
            let name = self.json["base_model_name_or_path"]
                .as_str()
                .filter(|name| !name.is_empty());
            let base = ModelLocation::open(
                hub,
                name.context("it is not set")?,
                self.json["revision"].as_str(),
            )?;
            ensure!(
                !base.has(Self::CONFIG),
                "`{}` is an adapter too; merge it into its own base first",
                base.name()
            );
            Ok(base)
        };
        open().with_context(|| {
            format!(
                "cannot open the base of the adapter `{}` (`base_model_name_or_path` in its {})",
                self.location.name(),
                Self::CONFIG
            )
        })
    }

    /// The adapter's `adapter_config.json`, as written.
    pub fn config(&self) -> &Value {
        &self.json
    }

    /// The adapter's parsed LoRA config.
    pub fn lora(&self) -> &LoraConfig {
        &self.lora
    }

    /// The vocabulary size that the adapter was trained with, where `base` is the base model's own.
    /// This downloads the adapter's weights.
    pub fn vocabulary(&self, base: usize) -> Result<usize> {
        let weights = self.tensors(ModuleLayout::Text)?;
        let mut tables = [ModuleLayout::Text.embedding(), HEAD].into_iter();
        let stored = tables.find_map(|module| weights.shape(&format!("{module}.weight"))?.first());
        let last_token = self.lora.trainable_tokens.all().pop_last();
        Ok((stored.copied().unwrap_or(base)).max(last_token.map_or(0, |id| id as usize + 1)))
    }

    /// The number of outputs of the adapter's score head, if it has one. This downloads the
    /// adapter's weights.
    pub fn num_labels(&self) -> Result<Option<usize>> {
        let weights = self.tensors(ModuleLayout::Text)?;
        Ok((weights.shape(SCORE_WEIGHT)).and_then(|dims| dims.first().copied()))
    }

    /// Downloads the adapter's tensors, under the model's parameter names: the two factors of each
    /// adapted layer, the parameters of `modules_to_save`, the trainable token rows, and a frozen
    /// embedding or head that replaces the base's, as after resizing the vocabulary.
    ///
    /// `lora` is the adapter's config after `ModelModules::resolve`, and `tied` says whether the
    /// base ties its head. Pass the result to [`Weights::check`], so that a tensor that is missing
    /// or left over is an error.
    pub fn weights(&self, lora: &LoraConfig, base: &Weights, tied: bool) -> Result<Weights> {
        let (mut weights, embedding) = (self.tensors(base.layout())?, base.layout().embedding());
        if lora.has_score_head() {
            let is_of_lm_head = |name: &&str| name.split('.').next() == Some(HEAD);
            for name in Vec::from_iter(weights.names().filter(is_of_lm_head).map(String::from)) {
                weights.remove(&name);
            }
        }
        // PEFT may store an unchanged copy of the base's embedding or head, as when the head has
        // LoRA.
        for module in [embedding, HEAD] {
            let name = format!("{module}.weight");
            let original = match base.contains(&name) {
                true => name.clone(),
                false => format!("{embedding}.weight"),
            };
            if weights.contains(&name)
                && !lora.saves(module)
                && weights.equals(&name, base, &original)?
            {
                weights.remove(&name);
            }
        }
        if tied && !lora.unties_head() {
            weights.remove(&format!("{HEAD}.{TOKEN_ROWS}"));
            ensure!(
                weights.tie_head()?,
                "the adapter `{}` ties its head to its embedding, but holds different values for \
                 the two; merge it with PEFT and use the merged model",
                self.location.name()
            );
        }
        Ok(weights)
    }

    /// The adapter's tensors for modules that are never run, such as an audio tower. An adapter
    /// that is trained further keeps them unchanged.
    pub fn carried(&self) -> Result<&[CarriedTensor]> {
        if !self.unused.is_empty() && self.carried.get().is_none() {
            self.tensors(ModuleLayout::Text)?;
        }
        Ok(self.carried.get().map_or(&[], Vec::as_slice))
    }

    /// Refuses an adapter that changes a module which is never loaded, and so is not merged. LoRA
    /// that `all-linear` put there, and that no data reached, still has a B of zeros.
    pub fn check_mergeable(&self) -> Result<()> {
        let may_change = |it: &&CarriedTensor| {
            self.unused.is_in_unused_module(&it.name) && !it.name.contains(".lora_A.")
        };
        for tensor in self.carried()?.iter().filter(may_change) {
            tensor.for_each_chunk(|chunk| {
                let largest = chunk.to_dtype(DType::F32)?.abs()?.max_all()?;
                ensure!(
                    tensor.name.contains(".lora_B.") && largest.to_scalar::<f32>()? == 0.0,
                    "the adapter `{}` has trained `{}`, which is in a part of the model that is \
                     not supported; merge the adapter with PEFT",
                    self.location.name(),
                    tensor.name
                );
                Ok(())
            })?;
        }
        Ok(())
    }

    fn tensors(&self, layout: ModuleLayout) -> Result<Weights> {
        let mut weights =
            Weights::open(&[self.location.fetch(Self::WEIGHTS)?])?.with_quantization(None)?;
        // For a resized module in `modules_to_save`, PEFT also stores the two copies inside its
        // wrapper, and ignores them when it loads.
        let is_spare =
            |key: &&str| key.contains(".original_module.") || key.contains(".modules_to_save.");
        for key in Vec::from_iter(weights.names().filter(is_spare).map(String::from)) {
            weights.remove(&key);
        }
        let weights = weights.carrying(&self.unused);
        let carried = weights.carried()?;
        self.carried.get_or_init(|| carried);
        weights.rename(layout, parameter_name)
    }
}
