//! A model loaded on the CPU for export: its weights with any adapter merged in, and its logits.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use crate::{
    checkpoint::ChunkedTensor,
    config::{FourBitType, Settings},
    engine::Engine,
    generate::logits,
    load::{Loader, Model, Precision, Purpose, StoredModel},
};
use ft_data::Prompt;
use ft_graph::{Mesh, ops::Codebook};
use ft_hub::ModelFiles;
use ft_models::{
    Decoder,
    formats::{HeldWeight, QuantizationConfig},
    nn::{
        Method, Parameter, ParameterRole, TokenRows,
        layout::{HEAD, SCORE_WEIGHT},
    },
};
use ft_runtime::comm::World;

/// Rows are merged in chunks this small, so that they are still in cache when written.
const ROWS_AT_ONCE: usize = 64;

/// Settings that run a model on the CPU in f32. An export needs no accelerator, and one host of a
/// TPU slice could not open its TPU without the others.
fn on_the_cpu() -> Settings {
    Settings {
        backend: crate::config::Backend::Cpu,
        bf16: Some(false),
        ..Settings::default()
    }
}

/// Opens the model in these files without reading its weights, optionally with a resized
/// vocabulary.
fn describe(
    files: &ModelFiles,
    vocabulary: Option<usize>,
    settings: &Settings,
) -> Result<(Model, StoredModel)> {
    let backend = settings.open_backend(&mut World::alone())?;
    let mut loader = Loader::new(settings, files, Purpose::Generation, &*backend)?;
    loader.config.vocab_size = vocabulary.unwrap_or(loader.config.vocab_size);
    loader.open()
}

/// A model with all its parameters in host memory, in dtypes that round none of them.
pub struct CpuModel {
    model: Model,
    parameters: Vec<(String, Tensor)>,
}

impl CpuModel {
    /// Reads a model, or an adapter and its base.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        Self::load(describe(files, None, &on_the_cpu())?)
    }

    /// Reads a model with its embedding and head resized to `vocabulary` rows, as they are at the
    /// start of a run that adds tokens.
    ///
    /// Its layers are quantised as they load if `quantization` is a 4-bit one.
    pub fn open_resized(
        files: &ModelFiles,
        vocabulary: usize,
        quantization: Option<QuantizationConfig>,
    ) -> Result<Self> {
        let mut settings = on_the_cpu();
        if let Some(QuantizationConfig::FourBit { codebook, nested }) = quantization {
            (settings.load_in_4bit, settings.use_bnb_nested_quant) = (true.into(), nested);
            if codebook == Codebook::Fp4 {
                settings.bnb_4bit_quant_type = FourBitType::Fp4;
            }
        }
        Self::load(describe(files, Some(vocabulary), &settings)?)
    }

    fn load((model, stored): (Model, StoredModel)) -> Result<Self> {
        let parameters = stored.load(&model, on_the_cpu().seed)?;
        Ok(Self { model, parameters })
    }

    /// A decoder with these f32 `tensors`, one for each of its parameters.
    pub fn assemble(decoder: Decoder, tensors: Vec<Tensor>) -> Self {
        let names = decoder.parameters.iter().map(|it| it.name.clone());
        let parameters = names.zip(tensors).collect();
        let model = Model {
            decoder,
            method: Method::Frozen,
            labels: None,
            most_image_tokens: 0,
            mesh: Default::default(),
            buckets: ft_runtime::backend::Buckets::FINE,
            precision: Precision::dense(DType::F32, DType::F32),
            teachers: Vec::new(),
        };
        Self { model, parameters }
    }

    /// The id of the image placeholder, if the model reads images.
    pub fn image_token(&self) -> Option<u32> {
        Some(self.model.decoder.config.vision.as_ref()?.image_token)
    }

    /// Whether two sets of files hold the same full model, value for value. Neither is loaded.
    pub fn are_identical(one: &ModelFiles, other: &ModelFiles) -> Result<bool> {
        let (one, one_stored) = describe(one, None, &on_the_cpu())?;
        let (other, other_stored) = describe(other, None, &on_the_cpu())?;
        Ok(one.decoder.config == other.decoder.config && one_stored.is_copy_of(&other_stored)?)
    }

    /// The next-token logits at each position of a prompt, computed in f32.
    pub fn logits(self, prompt: &Prompt) -> Result<Tensor> {
        logits(&mut self.engine()?, prompt.clone())
    }

    /// The model's logits, and its base's too if zeroing the LoRA factors gives the base back.
    /// The base keeps a trained score head, since it has none of its own.
    pub fn logits_and_base(self, prompt: &Prompt) -> Result<(Tensor, Option<Tensor>)> {
        let mut engine = self.engine()?;
        let trained = logits(&mut engine, prompt.clone())?;
        let model = &engine.model;
        let is_factor =
            |it: &Parameter| matches!(it.role, ParameterRole::LoraA | ParameterRole::LoraB);
        let changed = || model.saved().filter(|it| it.name != SCORE_WEIGHT);
        if !matches!(model.method, Method::Lora(_)) || !changed().all(is_factor) {
            return Ok((trained, None));
        }
        for factor in changed() {
            engine.backend.put_zeros(&factor.name, &factor.shape)?;
        }
        Ok((trained, Some(logits(&mut engine, prompt.clone())?)))
    }

    /// The weights of an equivalent model without an adapter. They share this model's memory.
    ///
    /// A tied head with an adapter becomes a tensor of its own, as the embedding must not change.
    pub fn merged(&self) -> Result<Vec<(String, MergedWeight)>> {
        let decoder = &self.model.decoder;
        let tensors =
            HashMap::<_, _>::from_iter(self.parameters.iter().map(|(name, it)| (name, it)));
        let dense = |parameter: &Parameter| {
            let tensor = tensors.get(&parameter.name).map(|&tensor| tensor.clone());
            tensor.with_context(|| format!("{} is not stored as one tensor", parameter.name))
        };
        let factor = |layer: &str, role| {
            (decoder.parameters.iter()).find(|it| it.role == role && it.layer == layer)
        };

        let base = decoder.parameters.iter().filter(|it| it.is_in_base());
        let mut weights = Vec::from_iter(base.map(|it| (it.name.clone(), it)));
        let embedding = decoder.config.layout().embedding();
        let [embedding, head] = [embedding, HEAD].map(|module| format!("{module}.weight"));
        let find = |wanted| weights.iter().find(|(name, _)| name == wanted);
        if factor(HEAD, ParameterRole::LoraA).is_some() && find(&head).is_none() {
            let &(_, table) = find(&embedding).context("the model has no embedding")?;
            weights.push((head.clone(), table));
        }
        let merge = |(name, parameter): (String, &Parameter)| {
            let held = parameter.tensors(Mesh::ALONE).into_iter();
            let mut held = Vec::from_iter(held.map(|it| tensors[&it.name].clone()));
            let mut shape = parameter.shape.clone();
            // A scalar, such as a clipping bound of Gemma 4, is held as one row.
            if shape.dims.is_empty() {
                (shape.dims, held[0]) = (vec![1], held[0].reshape(1)?);
            }
            let weight = HeldWeight::new(parameter.format.as_blockwise(), &shape, held);
            let (layer, mut dims) = (name.strip_suffix(".weight"), parameter.shape.dims.clone());
            let mut update = AdapterUpdate::None;
            if let Some(rows) = layer.and_then(|layer| decoder.token_rows(layer)) {
                dims[0] = rows.vocabulary;
                update = AdapterUpdate::TokenRows(rows.clone().into(), dense(&rows.values)?);
            }
            if let (Method::Lora(lora), Some(layer)) = (&self.model.method, layer)
                && let [Some(a), Some(b)] =
                    [ParameterRole::LoraA, ParameterRole::LoraB].map(|it| factor(layer, it))
                && let Some(adaptation) = lora.adapts(layer)
            {
                let scaled_b = (dense(b)? * f64::from(adaptation.scale))?;
                let magnitude = factor(layer, ParameterRole::LoraMagnitude)
                    .map(dense)
                    .transpose()?;
                update = AdapterUpdate::LowRank([scaled_b, dense(a)?], magnitude);
            }
            Ok((
                name,
                MergedWeight {
                    dims,
                    weight,
                    update,
                },
            ))
        };
        weights.into_iter().map(merge).collect()
    }

    fn engine(self) -> Result<Engine> {
        let backend = on_the_cpu().open_backend(&mut World::alone())?;
        Engine::new(self.model, backend, self.parameters)
    }
}

/// A parameter with its adapter merged in. The merge is done lazily in f32, as rows are read.
#[derive(Clone)]
pub struct MergedWeight {
    dims: Vec<usize>,
    weight: HeldWeight,
    update: AdapterUpdate,
}

/// What an adapter does to a weight.
#[derive(Clone)]
enum AdapterUpdate {
    None,
    /// LoRA: the matmul of `scale * B` and `A` is added to the weight. DoRA then scales each
    /// row to its magnitude.
    LowRank([Tensor; 2], Option<Tensor>),
    /// The adapter holds these trainable rows of the table, and the weight holds the other rows.
    TokenRows(Box<TokenRows>, Tensor),
}

impl MergedWeight {
    /// The whole merged tensor.
    pub fn whole(&self) -> Result<Tensor> {
        Ok(self.rows(0, self.row_count())?.reshape(&self.dims[..])?)
    }

    fn row_count(&self) -> usize {
        self.dims.first().copied().unwrap_or(1)
    }

    fn rows(&self, first: usize, count: usize) -> Result<Tensor> {
        let own = || self.weight.rows(first..first + count);
        Ok(match &self.update {
            AdapterUpdate::None => own()?,
            AdapterUpdate::LowRank([b, a], magnitude) => {
                let sum = (own()?.to_dtype(DType::F32)? + b.narrow(0, first, count)?.matmul(a)?)?;
                let Some(magnitude) = magnitude else {
                    return Ok(sum);
                };
                let norms = sum
                    .sqr()?
                    .sum(1)?
                    .sqrt()?
                    .maximum(f32::MIN_POSITIVE)?
                    .unsqueeze(1)?;
                sum.broadcast_div(&norms)?
                    .broadcast_mul(&magnitude.narrow(0, first, count)?.unsqueeze(1)?)?
            }
            AdapterUpdate::TokenRows(rows, values) => {
                let parts = rows.segments.iter().filter_map(|segment| {
                    let tokens = &segment.tokens;
                    let (start, end) = (tokens.start.max(first), tokens.end.min(first + count));
                    let row = segment.row + start - tokens.start;
                    (start < end).then(|| {
                        let part = match segment.trainable {
                            true => values.narrow(0, row, end - start)?,
                            false => self.weight.rows(row..row + end - start)?,
                        };
                        Ok(part.to_dtype(DType::F32)?)
                    })
                });
                Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?
            }
        })
    }
}

impl ChunkedTensor for MergedWeight {
    fn dims(&self) -> &[usize] {
        &self.dims
    }

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn for_each_chunk(&self, mut take: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let rows = self.row_count();
        (0..rows)
            .step_by(ROWS_AT_ONCE)
            .try_for_each(|first| take(&self.rows(first, ROWS_AT_ONCE.min(rows - first))?))
    }
}
