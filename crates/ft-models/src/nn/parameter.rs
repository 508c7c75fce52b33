//! A model's parameters: their roles, formats, sharding and initial values, and which ones train.

use std::{ops::Range, sync::Arc};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{LoraConfig, ModelPart, layout::SCORE};
use crate::formats::{Dense, FormattedWeight, WeightFormat, WeightSource, WeightTensor};
use ft_graph::{Builder, Mesh, Partition, Shape, Sharding, Value};

/// Which of a model's weights are trained.
#[derive(Clone, Debug)]
pub enum Method {
    /// No weight trains.
    Frozen,
    /// Full fine-tuning: every weight trains.
    Full,
    /// LoRA adapters train, with any `modules_to_save` and trainable token rows.
    Lora(Box<LoraConfig>),
}

/// What a parameter is for, which decides its initial values and whether weight decay applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ParameterRole {
    Linear,
    /// A matrix or a kernel that is not a linear layer's, and so takes no adapter.
    Projection,
    /// The few taps of each channel of a depthwise convolution, which stay f32.
    DepthwiseKernel,
    /// Gated DeltaNet's `A_log`: the logarithm of the rate at which a head forgets.
    LogDecayRate,
    /// Gated DeltaNet's `dt_bias`.
    TimeStepBias,
    Embedding,
    Bias,
    /// A norm's weight, to which the norm adds `offset`.
    Norm {
        offset: f32,
    },
    /// A tensor that is loaded and saved but never trained, as a buffer in torch is.
    Buffer {
        initial: f32,
    },
    LoraA,
    LoraB,
    /// DoRA's length for each row of a weight.
    LoraMagnitude,
    /// The squared norm of each row of a frozen weight, which loading computes for DoRA.
    SquaredNorms,
    /// The trainable rows of a frozen embedding or head.
    TokenRows,
}

impl ParameterRole {
    fn is_lora(self) -> bool {
        matches!(self, Self::LoraA | Self::LoraB | Self::LoraMagnitude)
    }
}

/// What lies along an axis that tensor parallelism may shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardAxis {
    /// Vocabulary entries or an MLP's hidden units. They are padded until the ranks divide them.
    Features,
    /// This many attention heads. They are replicated if the ranks do not divide them.
    Heads(usize),
    /// This many KV heads. With fewer heads than ranks, each head is replicated on several ranks.
    SharedHeads(usize),
    /// Queries, keys and values side by side, with the keys and the values starting at `splits`.
    /// Each is sharded as if it were this many [`Heads`](Self::Heads).
    FusedHeads { heads: usize, splits: [usize; 2] },
}

impl ShardAxis {
    /// How `ranks` tensor-parallel ranks shard the axis with index `axis` and this length. Returns
    /// `None` if the axis is replicated.
    pub fn partition(self, axis: usize, length: usize, ranks: usize) -> Option<Partition> {
        let divides = |heads: usize, pieces: usize| heads.is_multiple_of(pieces);
        let pieces = match self {
            Self::Features => ranks,
            Self::Heads(heads) | Self::FusedHeads { heads, .. } => {
                Some(ranks).filter(|&ranks| divides(heads, ranks))?
            }
            Self::SharedHeads(heads) => {
                (1..=heads).rfind(|&pieces| divides(heads, pieces) && divides(ranks, pieces))?
            }
        };
        let mut partition = Partition::new(axis, length, pieces);
        if let Self::FusedHeads { splits, .. } = self {
            partition.splits = splits;
        }
        (pieces > 1).then_some(partition)
    }

    /// The sharding of a cache whose axis with index `axis` is this one. FSDP never shards a cache.
    pub fn cache_sharding(self, axis: usize, whole: Shape, Mesh { tensor, .. }: Mesh) -> Sharding {
        Sharding {
            partition: self.partition(axis, whole.dims[axis], tensor),
            whole,
            mesh: Mesh {
                tensor,
                ..Mesh::ALONE
            },
            over_data: false,
        }
    }
}

/// A named tensor of a model.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// The parameter's name in transformers and PEFT.
    pub name: String,
    /// The path of the layer that declared it. For a LoRA factor, that is the adapted layer.
    pub layer: String,
    /// The logical shape and dtype, whatever the format.
    pub shape: Shape,
    pub format: Arc<dyn WeightFormat>,
    pub role: ParameterRole,
    pub trainable: bool,
    /// Whether the parameter is saved in the result: it trains, or would if its part of the model
    /// were not frozen.
    pub saved: bool,
    /// Whether weight decay applies. By default, as in transformers, biases and norms are exempt.
    pub decays: bool,
    /// The index of the axis that tensor parallelism shards, and what lies along it.
    pub tensor_parallel: Option<(usize, ShardAxis)>,
}

impl Parameter {
    /// Emits the parameter's dense, unsharded value. Passes rewrite its readers for its sharding and format.
    pub fn value(&self, g: &mut Builder) -> Value {
        g.state(&self.name, self.shape.clone())
    }

    /// The parameter as [`apply_formats`](crate::formats::apply_formats) takes it.
    pub fn formatted(&self, mesh: Mesh) -> FormattedWeight<'_> {
        FormattedWeight {
            name: &self.name,
            format: &*self.format,
            logical: self.sharding(mesh),
            trainable: self.trainable,
        }
    }

    /// The tensors that hold the parameter on a backend.
    pub fn tensors(&self, mesh: Mesh) -> Vec<WeightTensor> {
        self.format.tensors(&self.name, &self.sharding(mesh))
    }

    /// The bytes that the parameter takes on each rank of a mesh.
    pub fn bytes_per_rank(&self, mesh: Mesh) -> usize {
        (self.tensors(mesh).iter())
            .map(|tensor| tensor.sharding.local().bytes())
            .sum()
    }

    /// Makes a rank's shard of each of the parameter's tensors, by name, from its loaded values.
    pub fn encode(
        &self,
        mesh: Mesh,
        rank: usize,
        source: WeightSource,
    ) -> Result<Vec<(String, Tensor)>> {
        let shards = self.format.encode(&self.sharding(mesh), rank, source)?;
        let names = self.tensors(mesh).into_iter().map(|tensor| tensor.name);
        Ok(names.zip(shards).collect())
    }

    /// How the parameter's logical value is sharded over a mesh. Its gradient is sharded likewise.
    /// No rank updates the same elements as another, so a trainable one is sharded over every axis.
    pub fn sharding(&self, mesh: Mesh) -> Sharding {
        let partition =
            |(at, axis): (usize, ShardAxis)| axis.partition(at, self.shape.dims[at], mesh.tensor);
        Sharding {
            whole: self.shape.clone(),
            partition: self.tensor_parallel.and_then(partition),
            mesh,
            over_data: self.trainable,
        }
    }

    /// The parameter's name without its last component.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(module, _)| module)
    }

    pub fn is_lora(&self) -> bool {
        self.role.is_lora()
    }

    /// Whether the base model's files hold the parameter.
    pub fn is_in_base(&self) -> bool {
        !self.is_lora()
            && !matches!(
                self.role,
                ParameterRole::TokenRows | ParameterRole::SquaredNorms
            )
    }

    /// Random initial values, distributed as transformers and PEFT draw them. They depend only on
    /// the seed and the parameter's name.
    pub fn initial(&self, seed: u64, deviation: f32) -> Result<Tensor> {
        (self.sharding(Mesh::ALONE)).read(0, self.draws(seed, deviation))
    }

    /// A reader of any range of the [`initial`](Self::initial) values. It does not draw the rest,
    /// so each rank can initialise only its own shard.
    pub fn draws(&self, seed: u64, deviation: f32) -> impl FnMut(Range<usize>) -> Result<Tensor> {
        /// Each run of this many elements has a random stream of its own.
        const STREAM: usize = 1 << 16;
        let key = xxh3_64_with_seed(self.name.as_bytes(), seed);
        let bound = (*self.shape.dims.last().unwrap_or(&1) as f32)
            .sqrt()
            .recip();
        let role = self.role;
        let draw = move |random: &mut ChaCha8Rng| match role {
            ParameterRole::Linear
            | ParameterRole::Projection
            | ParameterRole::DepthwiseKernel
            | ParameterRole::Embedding
            | ParameterRole::TokenRows => {
                deviation * random.sample::<f32, _>(rand_distr::StandardNormal)
            }
            ParameterRole::LogDecayRate => random.random_range(0.01..16_f32).ln(),
            ParameterRole::TimeStepBias => 1.0,
            ParameterRole::LoraA => random.random_range(-bound..bound),
            ParameterRole::LoraB | ParameterRole::Bias => 0.0,
            ParameterRole::Norm { offset } => 1.0 - offset,
            ParameterRole::Buffer { initial } => initial,
            ParameterRole::LoraMagnitude | ParameterRole::SquaredNorms => 1.0,
        };
        // `next` is the index of the element that the generator draws next.
        let (mut random, mut next) = (ChaCha8Rng::seed_from_u64(key), 0);
        move |range| {
            let stream_start = range.start / STREAM * STREAM;
            if !(stream_start..=range.start).contains(&next) {
                next = stream_start;
            }
            let mut values = Vec::with_capacity(range.len());
            for element in next..range.end {
                if element.is_multiple_of(STREAM) {
                    random = ChaCha8Rng::seed_from_u64(key);
                    random.set_stream((element / STREAM) as u64);
                }
                let value = draw(&mut random);
                if element >= range.start {
                    values.push(value);
                }
            }
            next = range.end;
            Ok(Tensor::from_vec(values, range.len(), &Device::Cpu)?)
        }
    }
}

/// Collects a model's parameters as its layers declare them.
pub struct Parameters<'a> {
    pub method: &'a Method,
    /// The dtype of frozen matrices. All other parameters are f32.
    pub frozen: DType,
    /// The parts of the model that do not train, whatever the method. A score head is in none.
    pub frozen_parts: &'a [ModelPart],
    pub all: Vec<Parameter>,
}

impl Parameters<'_> {
    /// Declares the parameter `module.name`.
    pub fn declare(
        &mut self,
        module: &str,
        name: &str,
        dims: &[usize],
        role: ParameterRole,
    ) -> Parameter {
        self.declare_sharded(module, name, dims, role, None)
    }

    /// Declares the parameter `module.name`, with the axis that tensor parallelism shards.
    pub fn declare_sharded(
        &mut self,
        module: &str,
        name: &str,
        dims: &[usize],
        role: ParameterRole,
        tensor_parallel: Option<(usize, ShardAxis)>,
    ) -> Parameter {
        let saved = match self.method {
            Method::Frozen => false,
            Method::Full => true,
            Method::Lora(lora) => {
                role.is_lora() || role == ParameterRole::TokenRows || lora.saves(module)
            }
        };
        let part = ModelPart::of(module);
        let is_buffer = matches!(role, ParameterRole::Buffer { .. });
        let trainable = saved
            && !is_buffer
            && part != ModelPart::PoolingHead
            && (module == SCORE || !self.frozen_parts.contains(&part));
        // An adapter is saved in f32, so a frozen tensor in it is kept in f32 to be saved
        // unrounded.
        let in_adapter = saved && matches!(self.method, Method::Lora(_));
        let is_small = is_buffer || dims.len() == 1 || role == ParameterRole::DepthwiseKernel;
        let dtype = if trainable || in_adapter || is_small {
            DType::F32
        } else {
            self.frozen
        };
        let name = format!("{module}.{name}");
        let parameter = Parameter {
            name,
            layer: module.into(),
            format: Arc::new(Dense),
            decays: !matches!(
                role,
                ParameterRole::Bias | ParameterRole::TimeStepBias | ParameterRole::Norm { .. }
            ),
            shape: Shape::new(dtype, dims),
            role,
            trainable,
            saved,
            tensor_parallel,
        };
        self.all.push(parameter.clone());
        parameter
    }
}
