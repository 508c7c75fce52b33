//! Decides which weights are quantised, and gives each its format.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::model::{Model, Purpose};
use crate::config::{FourBitType, Settings};
use ft_graph::ops::{Codebook, QuantizedScheme, QuantizedType};
use ft_hub::{ModelFiles, Weights};
use ft_models::{
    formats::{Dense, EightBit, QuantizationConfig, WeightFormat},
    nn::{Method, ModelPart, Parameter, ParameterRole, layout::HEAD},
};
use ft_runtime::backend::Backend;

/// The quantisation that the settings, the checkpoint and any adapter ask for.
#[derive(Clone, Copy)]
pub struct Quantization {
    eight_bit: Option<QuantizedType>,
    /// Only the CPU has a fused int8 head. On an accelerator the head is a small share of a step.
    quantizes_head: bool,
    /// How the checkpoint is quantised.
    checkpoint: Option<QuantizationConfig>,
    /// How the weights are quantised as they load.
    on_load: Option<QuantizationConfig>,
}

impl Quantization {
    /// Refuses a format that the device lacks.
    pub fn new(settings: &Settings, files: &ModelFiles, backend: &dyn Backend) -> Result<Self> {
        let device = backend.accelerator();
        ensure!(
            !settings.fp8 || device.as_ref().is_some_and(|device| device.has_fp8),
            "fp8=true needs backend=cuda on a GPU with fp8 (Ada, Hopper or newer), and this run is on {}: use int8=true",
            backend.describe()
        );
        let eight_bit = (settings.int8.then_some(QuantizedType::Int8))
            .or(settings.fp8.then_some(QuantizedType::Fp8));
        let codebook = match settings.bnb_4bit_quant_type {
            FourBitType::Nf4 => Codebook::Nf4,
            FourBitType::Fp4 => Codebook::Fp4,
        };
        let asked = QuantizationConfig::FourBit {
            codebook,
            nested: settings.use_bnb_nested_quant,
        };
        let on_load = match settings.load_in_4bit.given() {
            Some(is_on) => is_on.then_some(asked),
            None => files.adapter_quantization()?,
        };
        let checkpoint = files.quantization()?;
        // As in transformers, a 4-bit checkpoint keeps its own type, whatever the settings say.
        let on_load =
            on_load.filter(|_| !matches!(checkpoint, Some(QuantizationConfig::FourBit { .. })));
        if let (Some(dtype), Some(trained_on)) = (eight_bit, on_load) {
            bail!(
                "the adapter was trained on a base in {trained_on}, and {}=true would quantise the original base instead. Remove it, or set load_in_4bit=false too",
                dtype.name()
            );
        }

        Ok(Self {
            eight_bit,
            quantizes_head: device.is_none(),
            checkpoint,
            on_load,
        })
    }

    /// Sets the format of each of the model's weights. Without the `base` files, every linear layer
    /// of a quantised checkpoint is taken to be quantised.
    pub fn apply(self, model: &mut Model, purpose: Purpose, base: Option<&Weights>) -> Result<()> {
        let stored = self.on_load.or(self.checkpoint);
        if let (Some(stored), Method::Full, Purpose::Training) = (stored, &model.method, purpose) {
            bail!(
                "weights in {stored} cannot be trained, only an adapter on them: set use_peft=true, or train the unquantised model"
            );
        }
        (model.precision.eight_bit, model.precision.stored) = (self.eight_bit, stored);
        let head = self.quantized_head(model);
        for parameter in &mut model.decoder.parameters {
            let format = match self.eight_bit {
                Some(dtype) if head.as_ref() == Some(&parameter.name) => {
                    Arc::new(EightBit::Frozen(QuantizedScheme {
                        dtype,
                        is_head: true,
                    }))
                }
                _ => self.layer_format(parameter, base),
            };
            parameter.format = format;
        }
        Ok(())
    }

    /// The name of the head's weight, if it is to be quantised: frozen, and without an adapter.
    fn quantized_head(self, model: &Model) -> Option<String> {
        if model.decoder.config.num_labels.is_some() {
            return None;
        }
        let parameters = &model.decoder.parameters;
        let weight = |module: &str| {
            parameters
                .iter()
                .find(|it| it.name == format!("{module}.weight"))
        };
        let head = weight(HEAD).or_else(|| weight(model.decoder.config.layout().embedding()))?;
        let has_adapter = parameters.iter().any(|it| it.is_lora() && it.layer == HEAD);
        (self.quantizes_head && !head.saved && !has_adapter).then(|| head.name.clone())
    }

    fn layer_format(self, parameter: &Parameter, base: Option<&Weights>) -> Arc<dyn WeightFormat> {
        let is_layer = parameter.role == ParameterRole::Linear
            && parameter.layer != HEAD
            && ModelPart::of(&parameter.layer) != ModelPart::PoolingHead;
        if !is_layer {
            return Arc::new(Dense);
        }
        if let Some(dtype) = self.eight_bit {
            // These give a gated DeltaNet one decay and one step size for each head. They are too
            // narrow to gain from 8 bits, and an error in a decay compounds over the sequence.
            if parameter.layer.ends_with(".in_proj_a") || parameter.layer.ends_with(".in_proj_b") {
                return Arc::new(Dense);
            }
            let scheme = QuantizedScheme {
                dtype,
                is_head: false,
            };
            return Arc::new(if parameter.saved {
                EightBit::Trainable(scheme)
            } else {
                EightBit::Frozen(scheme)
            });
        }
        let format = match (self.on_load, base) {
            (None, Some(base)) => base.format(&parameter.name),
            _ => self
                .on_load
                .or(self.checkpoint)
                .map(|it| it.format(parameter.shape.dims[1])),
        };
        match format.filter(|_| !parameter.saved) {
            Some(format) => Arc::new(format),
            None => Arc::new(Dense),
        }
    }
}
