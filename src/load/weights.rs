//! Checks a model's weight files against its parameters, and reads each rank's shards from them.

use std::{collections::HashMap, ops::Range};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::{hashes::whole_hash, model::Model, token_table::TokenTable, untrained::is_zero};
use crate::checkpoint::{WeightHashes, per_layer_embedding};
use ft_graph::Mesh;
use ft_hub::{ModelFiles, Weights};
use ft_models::{
    Decoder, DecoderConfig,
    formats::{ElementReader, HeldWeight, WeightSource, WeightTensor},
    nn::{
        Parameter, ParameterRole, TokenRows,
        layout::{HEAD, SCORE_WEIGHT},
        lora_config::parameter_name,
    },
};
use ft_runtime::{backend::Native, comm::World};

/// The weight files of a base model and of any adapter on it, opened but not yet read.
#[derive(Default)]
pub struct StoredModel {
    /// `None` for a model that is trained from scratch.
    pub(super) base: Option<Weights>,
    pub(super) adapter: Option<Weights>,
    /// The files of each of the model's teachers.
    pub(super) teachers: Vec<Self>,
}

impl StoredModel {
    /// Whether `self` and `other` are both models with no adapter, and hold the same tensors.
    pub fn is_copy_of(&self, other: &Self) -> Result<bool> {
        match (&self.base, &other.base, &self.adapter, &other.adapter) {
            (Some(ours), Some(theirs), None, None) => ours.is_copy_of(theirs),
            _ => Ok(false),
        }
    }

    /// Whether `self` and `other` have the same base weights, whatever their adapters.
    pub fn has_base_of(&self, other: &Self) -> Result<bool> {
        let bases = self.base.as_ref().zip(other.base.as_ref());
        bases.map_or(Ok(false), |(ours, theirs)| ours.is_copy_of(theirs))
    }

    /// Reads every parameter of an unsharded model, and initialises those that no file has.
    pub fn load(&self, model: &Model, seed: u64) -> Result<Vec<(String, Tensor)>> {
        self.load_shards(model, seed, 0)
    }

    /// Reads one rank's shard of every parameter, the teachers' included, and initialises those that
    /// no file has.
    pub fn load_shards(
        &self,
        model: &Model,
        seed: u64,
        rank: usize,
    ) -> Result<Vec<(String, Tensor)>> {
        let mut shards = self.load_selected(model, seed, rank, |_| true)?;
        for (teacher, stored) in model.teachers.iter().zip(&self.teachers) {
            let own = (stored.load_shards(&teacher.model, seed, rank))
                .with_context(|| format!("cannot load the teacher `{}`", teacher.name))?;
            shards.extend(
                own.into_iter()
                    .map(|(name, it)| (teacher.own_name(&name), it)),
            );
        }
        Ok(shards)
    }

    /// As [`load_shards`](Self::load_shards), but leaves out what is identical in a `loaded` model
    /// that has the same base.
    pub fn load_unshared(
        &self,
        model: &Model,
        (loaded_files, loaded): (&Self, &Model),
        seed: u64,
        rank: usize,
    ) -> Result<Vec<(String, Tensor)>> {
        let (ours, theirs) = (self.as_in_base(model), loaded_files.as_in_base(loaded));
        self.load_selected(model, seed, rank, |parameter| {
            let name = &*parameter.name;
            !ours.contains_key(name) || ours.get(name) != theirs.get(name)
        })
    }

    /// The tensors of each parameter that depends on the base's files alone.
    fn as_in_base<'a>(&self, model: &'a Model) -> HashMap<&'a str, Vec<WeightTensor>> {
        let decoder = &model.decoder;
        let is_unchanged = |it: &&Parameter| {
            let is_replaced = (self.adapter.as_ref()).is_some_and(|own| own.contains(&it.name));
            let lacks_rows = decoder.token_rows(it.module()).is_some();
            it.is_in_base() && !it.trainable && !is_replaced && !lacks_rows
        };
        let unchanged = decoder.parameters.iter().filter(is_unchanged);
        (unchanged.map(|it| (&*it.name, it.tensors(model.mesh)))).collect()
    }

    fn load_selected(
        &self,
        model: &Model,
        seed: u64,
        rank: usize,
        is_selected: impl Fn(&Parameter) -> bool + Sync,
    ) -> Result<Vec<(String, Tensor)>> {
        let parameters = model.decoder.parameters.par_iter();
        let shards = (parameters.filter(|it| is_selected(it)))
            .map(|parameter| self.load_parameter(model, parameter, (model.mesh, rank), seed));
        Ok(shards.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The whole of a parameter as one dense tensor, whatever its format.
    pub fn load_dense(&self, model: &Model, parameter: &Parameter, seed: u64) -> Result<Tensor> {
        let load = || {
            self.read(model, parameter, seed, |read| {
                parameter.sharding(Mesh::ALONE).read(0, read)
            })
        };
        load().with_context(|| format!("cannot load {}", parameter.name))
    }

    fn load_parameter(
        &self,
        model: &Model,
        parameter: &Parameter,
        (mesh, rank): (Mesh, usize),
        seed: u64,
    ) -> Result<Vec<(String, Tensor)>> {
        let name = &parameter.name;
        let load = || {
            // A checkpoint's own codes are kept if the parameter is to be held in their format.
            let is_kept = |base: &&Weights| {
                base.format(name)
                    .is_some_and(|it| parameter.format.as_blockwise() == Some(it))
            };
            let encoded = self
                .base
                .as_ref()
                .filter(is_kept)
                .map(|base| base.encoded(name))
                .transpose()?
                .flatten();
            self.read(model, parameter, seed, |read| {
                parameter.encode(
                    mesh,
                    rank,
                    WeightSource {
                        read,
                        encoded,
                        apply: Native::apply,
                    },
                )
            })
        };
        load().with_context(|| format!("cannot load {name}"))
    }

    /// Calls `use_values` with a reader of a parameter's values.
    fn read<T>(
        &self,
        model: &Model,
        parameter: &Parameter,
        seed: u64,
        use_values: impl FnOnce(ElementReader) -> Result<T>,
    ) -> Result<T> {
        let name = &parameter.name;
        let source = (self.adapter.as_ref().filter(|it| it.contains(name)))
            .or(self.base.as_ref().filter(|it| is_in(it, parameter)));
        if let Some(mut rows) = self.token_table(model, parameter)? {
            return use_values(&mut rows);
        }
        match (source, parameter.role) {
            (Some(source), _) => {
                // Values are read in their stored dtype, and the weight format converts them.
                let vb = source.var_builder(source.dtype(name).unwrap_or(DType::F32), &Device::Cpu);
                let dims = &parameter.shape.dims[..];
                use_values(&mut |range| Ok(vb.get_with_hints(dims, name, Some(range))?))
            }
            (None, ParameterRole::SquaredNorms) => {
                use_values(&mut reader(self.squared_norms(model, parameter, seed)?))
            }
            (None, ParameterRole::LoraMagnitude) => use_values(&mut reader(
                self.squared_norms(model, parameter, seed)?.sqrt()?,
            )),
            (None, _) => {
                use_values(&mut parameter.draws(seed, model.decoder.config.initializer_range))
            }
        }
    }

    /// The squared norm of each row of the weight in the layer of `of_layer`, as matmuls see that weight.
    fn squared_norms(&self, model: &Model, of_layer: &Parameter, seed: u64) -> Result<Tensor> {
        let is_weight =
            |it: &&Parameter| it.layer == of_layer.layer && it.role == ParameterRole::Linear;
        let weight = model
            .decoder
            .parameters
            .iter()
            .find(is_weight)
            .context("its layer has no weight")?;
        let held = match weight.format.as_blockwise() {
            Some(_) => Vec::from_iter(
                self.load_parameter(model, weight, (Mesh::ALONE, 0), seed)?
                    .into_iter()
                    .map(|(_, it)| it),
            ),
            None => vec![self.load_dense(model, weight, seed)?],
        };
        let rows = HeldWeight::new(weight.format.as_blockwise(), &weight.shape, held);
        let squared = |row| {
            Ok(rows
                .rows(row..row + 1)?
                .to_dtype(DType::F64)?
                .sqr()?
                .sum_all()?
                .to_scalar::<f64>()? as f32)
        };
        Ok(Tensor::new(
            (0..weight.shape.dims[0])
                .map(squared)
                .collect::<Result<Vec<_>>>()?,
            &Device::Cpu,
        )?)
    }

    /// Makes loading hash the bytes that it reads. A base on the Hub is identified by its commit,
    /// so it is not hashed.
    pub fn hashing(self, files: &ModelFiles) -> Self {
        let is_local = files.commit().is_none();
        Self {
            base: (self.base).map(|base| if is_local { base.hashing() } else { base }),
            adapter: self.adapter.map(Weights::hashing),
            ..self
        }
    }

    /// The hashes of the base and the adapter, which are the same on any mesh. Bytes that loading
    /// has not read are read here. Every rank must call it.
    pub fn hashes(&self, model: &Model, world: &World) -> Result<WeightHashes> {
        let hash = |weights: &Option<Weights>| {
            let hashed = weights.as_ref().filter(|weights| weights.is_hashing());
            hashed.map(|it| whole_hash(it, model, world)).transpose()
        };
        let mut teachers = Vec::new();
        for (teacher, stored) in model.teachers.iter().zip(&self.teachers) {
            let own = stored.hashes(&teacher.model, world)?;
            teachers.extend(own.base.into_iter().chain(own.adapter));
        }
        Ok(WeightHashes {
            teachers: Some(teachers.join(" and ")).filter(|it| !it.is_empty()),
            base: hash(&self.base)?,
            adapter: hash(&self.adapter)?,
        })
    }

    /// Refuses files whose tensors are not exactly the model's parameters. The embedding and the
    /// head are expected without this run's new tokens: in the base with its config's `vocab_size`,
    /// and in the adapter with `adapter_vocab_size` rows. A score head may be new, and the LM head
    /// that it replaces is left in the files.
    pub(super) fn check(
        &self,
        files: &ModelFiles,
        model: &Model,
        adapter_vocab_size: usize,
    ) -> Result<()> {
        let stored = Decoder::frozen(DecoderConfig::from_json(&files.config()?)?);
        let base_size = stored.config.vocab_size;
        let per_layer = (stored.parameters.iter()).find(|it| is_per_layer_table(&stored, it));
        let decoder = &model.decoder;
        let has_score_head = decoder.config.num_labels.is_some();
        let lm_head = format!("{HEAD}.weight");
        let check = |weights: &Weights, size, is_held: &dyn Fn(&Parameter) -> bool| {
            let held = decoder.parameters.iter().filter(|it| is_held(it));
            let shapes = Vec::from_iter(held.map(|parameter| {
                let mut dims = parameter.shape.dims.clone();
                if table_module(decoder, parameter).is_some() {
                    dims[0] = size;
                } else if let Some(table) = per_layer.filter(|it| it.name == parameter.name) {
                    dims[0] = table.shape.dims[0].max(size);
                } else if let Some(rows) = token_rows(decoder, parameter) {
                    // The adapter's file has only the rows that it lists; this run may add more.
                    let adapter = files.adapter();
                    dims[0] = adapter.map_or(0, |it| it.lora().tokens_of(&rows.module).len());
                }
                (&*parameter.name, dims)
            }));
            let stored = shapes.iter().filter(|(_, dims)| !dims.contains(&0));
            let unused = (weights.shape(&lm_head)).filter(|_| has_score_head);
            let stored = stored.map(|(name, dims)| (*name, &dims[..]));
            weights.check(stored.chain(unused.map(|dims| (&*lm_head, dims))))
        };
        if let Some(base) = &self.base {
            let lacks =
                |it: &Parameter| it.name == SCORE_WEIGHT && stored.config.num_labels.is_none();
            check(base, base_size, &|it| it.is_in_base() && !lacks(it))?;
        }
        if let Some(adapter) = &self.adapter {
            let replaces =
                |it: &Parameter| table_module(decoder, it).is_some() && adapter.contains(&it.name);
            let lacks = |it: &Parameter| it.name == SCORE_WEIGHT && !adapter.contains(&it.name);
            check(adapter, adapter_vocab_size, &|it| {
                (it.saved && !lacks(it)) || replaces(it)
            })?;
        }
        Ok(())
    }

    /// A reader of an embedding or head that is resized, or split into trainable and
    /// frozen rows. Returns `None` for a parameter that is stored just as the model holds it.
    fn token_table(&self, model: &Model, parameter: &Parameter) -> Result<Option<BoxedReader<'_>>> {
        let Some(base) = &self.base else {
            return Ok(None);
        };
        let decoder = &model.decoder;
        let table = |module: &str| TokenTable::find(self.adapter.iter().chain([base]), module);
        if let Some(rows) = token_rows(decoder, parameter) {
            let all = self.initial_rows(rows, &table(&rows.module)?)?;
            return Ok(Some(Box::new(reader(all))));
        }
        let dtype = parameter.shape.dtype;
        if is_per_layer_table(decoder, parameter) {
            let (table, size) = (table(parameter.module())?, parameter.shape.dims[0]);
            if table.stored_rows < size {
                let tokens = Vec::from_iter(Some(0..size));
                return Ok(Some(Box::new(move |range| {
                    table.elements(&tokens, range, dtype)
                })));
            }
        }
        let Some(module) = table_module(decoder, parameter) else {
            return Ok(None);
        };
        let (table, size) = (table(module)?, decoder.config.vocab_size);
        let tokens = match decoder.token_rows(module) {
            Some(rows) if parameter.shape.dims[0] < size => {
                let frozen = rows.segments.iter().filter(|segment| !segment.trainable);
                frozen.map(|segment| segment.tokens.clone()).collect()
            }
            _ if table.stored_rows == size && parameter.module() == module => return Ok(None),
            _ => Vec::from_iter(Some(0..size)),
        };
        Ok(Some(Box::new(move |range| {
            table.elements(&tokens, range, dtype)
        })))
    }

    /// The initial values of trainable token rows, flattened. Rows that the starting adapter lacks
    /// are copied from `table`.
    fn initial_rows(&self, rows: &TokenRows, table: &TokenTable) -> Result<Tensor> {
        let (name, mut parts, mut known) = (&rows.values.name, Vec::new(), 0);
        if let Some(adapter) = &self.adapter
            && let Some(&[count, width]) = adapter.shape(name)
        {
            let vb = adapter.var_builder(DType::F32, &Device::Cpu);
            parts.push(vb.get((count, width), name)?);
            known = count;
        }
        for &id in &rows.ids[known..] {
            // A row of zeros starts from the mean row instead, because the first RMSNorm would
            // magnify its gradient some hundred times.
            let row = table.row(id as usize)?;
            parts.push(if is_zero(&row)? {
                table.mean()?.clone()
            } else {
                row
            });
        }
        let flat = parts
            .iter()
            .map(|part| part.flatten_all()?.to_dtype(DType::F32));
        Ok(Tensor::cat(&flat.collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}

/// Whether `base` holds a parameter. A language model's files lack a new score head.
fn is_in(base: &Weights, parameter: &Parameter) -> bool {
    parameter.is_in_base() && (parameter.name != SCORE_WEIGHT || base.contains(SCORE_WEIGHT))
}

type BoxedReader<'a> = Box<dyn FnMut(Range<usize>) -> Result<Tensor> + 'a>;

/// A reader of the elements of a vector.
fn reader(vector: Tensor) -> impl FnMut(Range<usize>) -> Result<Tensor> {
    move |range| {
        Ok(vector
            .narrow(0, range.start, range.len())?
            .force_contiguous()?)
    }
}

/// The trainable token rows whose values are `parameter`, if it holds such rows.
fn token_rows<'a>(decoder: &'a Decoder, parameter: &Parameter) -> Option<&'a TokenRows> {
    let modules = [decoder.config.layout().embedding(), HEAD].into_iter();
    (modules.filter_map(|module| decoder.token_rows(module)))
        .find(|rows| rows.values.name == parameter.name)
}

/// Whether `parameter` is Gemma 4's second table with a row for each token. It grows with the
/// vocabulary, but has no trainable rows: under LoRA a new token keeps the mean row.
fn is_per_layer_table(decoder: &Decoder, parameter: &Parameter) -> bool {
    parameter.module() == per_layer_embedding(decoder.config.layout().embedding())
}

/// The module path of the embedding or the head, if `parameter` is the weight of either.
fn table_module(decoder: &Decoder, parameter: &Parameter) -> Option<&'static str> {
    let layout = decoder.config.layout();
    let name = parameter_name(layout, &parameter.name);
    let mut modules = [layout.embedding(), HEAD].into_iter();
    modules.find(|module| name.strip_suffix(".weight") == Some(module))
}
