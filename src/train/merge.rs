//! A model as plain tensors, with its adapter folded in, and the logits that prove them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use super::{
    engine::{Engine, backend},
    method::Precision,
    model::{Loader, Model, Purpose},
};
use crate::{
    comm::World,
    data::Prompt,
    hub::ModelFiles,
    models::{Decoder, DecoderConfig},
    nn::{Method, layout::HEAD},
    settings::Settings,
};

/// An export needs no accelerator, and one host of a TPU slice could not open its own alone.
fn on_the_cpu() -> Settings {
    Settings {
        backend: crate::settings::Backend::Cpu,
        ..Settings::default()
    }
}

/// A model and its parameters, in types that round none of them.
pub struct Loaded {
    model: Model,
    parameters: Vec<(String, Tensor)>,
}

impl Loaded {
    /// Reads a model, or an adapter and its base.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let settings = Settings {
            bf16: Some(false),
            ..on_the_cpu()
        };
        let backend = backend(&settings, &mut World::alone())?;
        let (model, stored) =
            Loader::new(&settings, files, Purpose::Generation, &*backend)?.open()?;
        let parameters = stored.load(&model, settings.seed)?;
        Ok(Self { model, parameters })
    }

    /// A decoder whose f32 parameters come from `read`, by name.
    pub fn assemble(
        config: DecoderConfig,
        mut read: impl FnMut(&str) -> Result<Tensor>,
    ) -> Result<Self> {
        let model = Model {
            decoder: Decoder::new(config, &Method::Frozen, DType::F32),
            method: Method::Frozen,
            most_images: 0,
            mesh: Default::default(),
            buckets: crate::backend::Buckets::FINE,
            precision: Precision {
                compute: DType::F32,
                frozen: DType::F32,
            },
        };
        let parameters = (model.decoder.parameters.iter())
            .map(|parameter| Ok((parameter.name.clone(), read(&parameter.name)?)))
            .collect::<Result<_>>()?;
        Ok(Self { model, parameters })
    }

    /// The logits, computed in f32, that follow each token, and the model again.
    pub fn logits(self, prompt: &Prompt) -> Result<(Tensor, Self)> {
        let backend = backend(&on_the_cpu(), &mut World::alone())?;
        // The clones share their storage.
        let mut engine = Engine::new(self.model, backend, self.parameters.clone())?;
        let (logits, model) = (engine.logits(prompt.clone())?, engine.model);
        Ok((logits, Self { model, ..self }))
    }

    /// The parameters of the same model with no adapter: each adapted weight becomes
    /// `W + scale B A`, in f32, and takes the place of `W` in memory.
    ///
    /// A tied head with an adapter becomes a tensor of its own, as the embedding must not change.
    pub fn merged(self) -> Result<Vec<(String, Tensor)>> {
        let Method::Lora(lora) = &self.model.method else {
            return Ok(self.parameters);
        };
        let (factors, mut weights): (Vec<_>, Vec<_>) =
            (self.parameters.into_iter()).partition(|(name, _)| name.contains(".lora_"));
        let factors = HashMap::<_, _>::from_iter(factors);
        let factor = |module: &str, side| factors.get(&format!("{module}.lora_{side}.weight"));

        let [embedding, head] =
            [lora.layout.embedding(), HEAD].map(|module| format!("{module}.weight"));
        let find = |wanted| weights.iter().find(|(name, _)| name == wanted);
        if factor(HEAD, 'A').is_some() && find(&head).is_none() {
            let (_, table) = find(&embedding).context("the model has no embedding")?;
            weights.push((head.clone(), table.clone()));
        }
        for (name, weight) in &mut weights {
            if let Some(module) = name.strip_suffix(".weight")
                && let (Some(a), Some(b)) = (factor(module, 'A'), factor(module, 'B'))
                && let Some(adaptation) = lora.adapts(module)
            {
                let update = (b * f64::from(adaptation.scale))?.matmul(a)?;
                *weight = (weight.to_dtype(DType::F32)? + update)?;
            }
        }
        Ok(weights)
    }
}
