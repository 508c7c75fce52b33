//! A tiny model that takes one step on any mesh and backend, with ranks as threads.

use std::sync::Arc;

use candle_core::{DType, Device};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::*;
use crate::{
    config::RematPolicy,
    engine::{
        context::ContextShard,
        micro_batch::BatchShape,
        programs::{LOGIT_ROWS, LOSS_WEIGHT, SampleShape, Task, sample_feed},
        sharded_state::{self, FsdpWeights},
    },
    load::{Model, Precision},
    objectives::Sft,
};
use ft_graph::{
    Feeds, Mesh, Sharding,
    ops::{AdamW, LinearCrossEntropy},
    passes::StepPosition,
};
use ft_models::{
    Decoder, DecoderConfig,
    formats::{Dense, WeightFormat, WeightSource},
    nn::{
        KvCache, LoraConfig, Method, Parameter, ParameterRole, RowKind, feed, lora_config::Modules,
    },
    optim::{Optimizer, OptimizerStep},
};
use ft_runtime::{
    backend::{Backend, Buckets, Native, Reference, gpu::Gpu},
    comm::World,
    kernels::{
        cpu::{Float, matmul},
        cuda::emulator::Emulator,
    },
};

const TOKENS: usize = 16;
/// The number of micro-batches in a step, over all ranks. For a vision model, the first half have an
/// image.
const MICRO_BATCHES: usize = 12;

pub fn mesh([data, fsdp, tensor]: [usize; 3]) -> Mesh {
    Mesh {
        data,
        fsdp,
        tensor,
        ..Mesh::ALONE
    }
}

#[derive(Clone)]
pub struct Case {
    pub config: Value,
    pub method: Method,
    pub dtype: DType,
    pub remat: RematPolicy,
    pub runner: Runner,
    pub fsdp: FsdpWeights,
    /// The standard deviation of the random weights.
    pub deviation: f32,
    /// The format of the layers' weights.
    pub format: Arc<dyn WeightFormat>,
    pub optimizer: fn(AdamW) -> Box<dyn Optimizer>,
    /// The relative error that is allowed in f32.
    pub tolerance: f32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Runner {
    Native,
    Reference,
    EmulatedGpu,
    #[cfg(feature = "pjrt")]
    Xla,
}

/// One rank's results after a step.
pub struct Stepped {
    /// The summed loss and the number of correct predictions, over the rank's own micro-batches.
    score: [f32; 2],
    pub norm: f32,
    pub gradients: Vec<Tensor>,
    weights: Vec<Tensor>,
    /// Logits from a prefill, and from a second chunk that attends to the KV cache.
    logits: Vec<f32>,
}

impl Case {
    pub fn of(family: &str) -> Self {
        Self {
            config: read_json(&fixture(family).join("config.json")).unwrap(),
            method: Method::Full,
            dtype: DType::F32,
            remat: RematPolicy::None,
            runner: Runner::Native,
            fsdp: FsdpWeights::Resharded,
            deviation: 0.3,
            format: Arc::new(Dense),
            optimizer: |adamw| Box::new(adamw),
            tolerance: 2e-5,
        }
    }

    pub fn with(mut self, key: &str, number: usize) -> Self {
        self.config[key] = json!(number);
        self
    }

    /// The case with LoRA and dropout on every linear layer, the head included.
    pub fn adapted(self) -> Self {
        let lora = LoraConfig {
            targets: Modules::from_setting(&[r".*(_proj|fc\d|lm_head|linear)"]).unwrap(),
            rank: 3,
            dropout: 0.3,
            ..LoraConfig::default()
        };
        let method = Method::Lora(lora.into());
        Self { method, ..self }
    }

    /// The case with the default LoRA, and trainable rows for some tokens, the pad token among them.
    pub fn with_token_rows(self) -> Self {
        let mut lora = LoraConfig::default();
        let config = DecoderConfig::from_json(&self.config).unwrap();
        let last = config.vocab_size as u32 - 1;
        lora.layout = config.layout();
        lora.train_tokens(&[0, 4, 5, 100, last].into(), config.tied);
        let method = Method::Lora(lora.into());
        Self { method, ..self }
    }

    pub fn under(self, remat: RematPolicy) -> Self {
        Self { remat, ..self }
    }

    pub fn model(&self, mesh: Mesh) -> Model {
        let config = DecoderConfig::from_json(&self.config).unwrap();
        let mut decoder = Decoder::new(config, &self.method, self.dtype);
        for parameter in decoder
            .parameters
            .iter_mut()
            .filter(|it| it.name.ends_with("_proj.weight"))
        {
            parameter.format = self.format.clone();
        }
        Model {
            labels: None,
            most_image_tokens: decoder
                .config
                .vision
                .as_ref()
                .map_or(0, |it| it.usual_tokens()),
            decoder,
            method: self.method.clone(),
            precision: Precision::dense(self.dtype, self.dtype),
            mesh,
            buckets: Buckets::FINE,
            teachers: Vec::new(),
        }
    }

    pub fn engine(&self, mesh: Mesh, world: World) -> anyhow::Result<Engine> {
        let model = self.model(mesh);
        let mut state = Vec::new();
        for parameter in &model.decoder.parameters {
            // Every parameter is drawn at random, LoRA's B too, so that no gradient is trivially zero.
            let role = match parameter.role {
                ParameterRole::SquaredNorms => parameter.role,
                _ => ParameterRole::Linear,
            };
            let drawn = Parameter {
                role,
                ..parameter.clone()
            };
            // As in a checkpoint, an embedding's values are exact in the compute dtype. Ranks gather
            // it in that dtype, while one device scales it before rounding.
            let is_table = parameter.role == ParameterRole::Embedding;
            let exact_in = if is_table { self.dtype } else { DType::F32 };
            let mut draws = drawn.draws(1, self.deviation);
            let read = &mut |range| Ok(draws(range)?.to_dtype(exact_in)?.to_dtype(DType::F32)?);
            let source = WeightSource {
                read,
                encoded: None,
                apply: Native::apply,
            };
            state.extend(parameter.encode(mesh, world.rank(), source)?);
            let slots = self.optimizer().initial_state(parameter, mesh).into_iter();
            for (name, shape, _) in slots.filter(|_| parameter.trainable) {
                state.push((name, Tensor::zeros(shape.dims, shape.dtype, &Device::Cpu)?));
            }
        }
        let backend: Box<dyn Backend> = match self.runner {
            Runner::EmulatedGpu => {
                let (mut emulator, rank) = (Emulator::new(90), world.rank());
                emulator.transport = Some(Box::new(move |op, dtype, from, to| {
                    ft_runtime::comm::run_collective(&world, op, dtype, from, to)
                }));
                Box::new(Gpu::new(emulator, rank))
            }
            #[cfg(feature = "pjrt")]
            Runner::Xla => {
                ft_runtime::backend::pjrt::open(&Default::default(), mesh, 8 << 30, &mut { world })?
            }
            Runner::Reference => Box::new(Reference::new(Device::Cpu).in_world(world)),
            Runner::Native => {
                Box::new(Native::with(matmul::MatmulEngine::best(Float::Bf16), 1)?.in_world(world))
            }
        };
        let mut engine = Engine::new(model, backend, state)?.for_training(self.fsdp)?;
        engine.ensure_rope_tables(2 * TOKENS)?;
        Ok(engine)
    }

    fn optimizer(&self) -> OptimizerStep {
        let adamw = AdamW {
            beta1: 0.9,
            beta2: 0.99,
            epsilon: 1e-3,
            weight_decay: 0.1,
        };
        OptimizerStep {
            optimizer: (self.optimizer)(adamw),
            max_grad_norm: Some(0.1),
        }
    }

    pub fn task(&self, position: StepPosition) -> Task {
        Task::Train {
            objective: Arc::new(Sft {
                label_smoothing: 0.1,
            }),
            remat: self.remat,
            position,
        }
    }

    pub fn step(&self, mesh: Mesh, world: World) -> anyhow::Result<Stepped> {
        let (rank, batch) = (world.rank(), mesh.batch_group());
        let mut engine = self.engine(mesh, world)?;
        let logits = predict(&mut engine)?;
        // The step's first micro-batch must gather the trainable weights itself, as after an update.
        let gathered = sharded_state::weights(&engine.model, self.fsdp, |it| it.trainable);
        let stale = gathered.iter().filter(|(_, it)| it.is_stale);
        for (name, shape) in stale.filter_map(|(name, it)| it.kept(name)) {
            engine.backend.put_zeros(&name, &shape)?;
        }
        let mut score = [0.0; 2];
        let numbers = (batch.index(rank)..MICRO_BATCHES).step_by(batch.size);
        for (index, number) in numbers.clone().enumerate() {
            let (size, mut feeds) = micro_batch(&engine.model, number, 0)?;
            let labels = Feeds::from_iter(feeds.remove_entry(Sft::LABELS));
            let feeds = ContextShard::of(mesh, rank).feeds(size.tokens, feeds, labels)?;
            let program =
                engine.program(self.task(StepPosition::of(index, numbers.len())), size)?;
            for (sum, output) in score.iter_mut().zip(engine.run(program, &feeds)?) {
                *sum += output.to_scalar::<f32>()?;
            }
        }
        let held = |engine: &Engine, name: fn(&Parameter) -> String| {
            let tensors = engine
                .model
                .trainable()
                .map(|p| engine.backend.get(&name(p)));
            tensors
                .map(|tensor| Ok(tensor?.copy()?))
                .collect::<anyhow::Result<_>>()
        };
        let gradients = held(&engine, gradient_name)?;
        let optimizer = self.optimizer();
        let update = (engine.backend).compile(optimizer.graph(engine.model.trainable(), mesh)?)?;
        Ok(Stepped {
            score,
            norm: engine.run(update, &optimizer.feeds(1, 0.1)?)?[0].to_scalar()?,
            gradients,
            weights: held(&engine, |parameter| parameter.name.clone())?,
            logits,
        })
    }

    /// Asserts that a step on each mesh gives the same results as on one rank.
    pub fn check(&self, meshes: &[[usize; 3]]) {
        self.check_on(meshes.iter().copied().map(mesh));
    }

    /// As [`Self::check`], for meshes that may have a context axis or several nodes.
    pub fn check_on(&self, meshes: impl IntoIterator<Item = Mesh>) {
        let tolerance = if self.dtype == DType::F32 {
            self.tolerance
        } else {
            5e-2
        };
        let native = Self {
            runner: Runner::Native,
            ..self.clone()
        };
        let alone = native.step(Mesh::ALONE, World::alone()).unwrap();
        for mesh in meshes {
            let ranks = World::on_threads(mesh.ranks(), |world| self.step(mesh, world)).unwrap();
            let close = |what: &str, found: &[f32], expected: &[f32], size: f32| {
                let size = expected.iter().fold(size, |size, x| size.max(x.abs()));
                let mut errors = found
                    .iter()
                    .zip(expected)
                    .map(|(a, b)| (a - b).abs() / size);
                let fault = errors.find(|error| error.is_nan() || *error > tolerance);
                assert_eq!(
                    (fault, found.len()),
                    (None, expected.len()),
                    "{what} on {mesh}"
                );
            };
            let model = self.model(mesh);
            for (rank, found) in ranks.iter().enumerate() {
                let peers = mesh.batch_group().members(rank);
                let score = [0, 1].map(|at| peers.clone().map(|peer| ranks[peer].score[at]).sum());
                close("the score", &score, &alone.score, 0.0);
                close("the norm", &[found.norm], &[alone.norm], 0.0);
                close("the logits", &found.logits, &alone.logits, 0.0);
                for (at, parameter) in model.trainable().enumerate() {
                    // Comparing shards also requires the padding to stay zero.
                    let sharding: Sharding = model.sharding(parameter);
                    let own = |whole: &Tensor| {
                        let flat = whole.flatten_all().unwrap();
                        let shard = sharding.read(rank, |run| {
                            Ok(flat.narrow(0, run.start, run.len())?.force_contiguous()?)
                        });
                        elements(&shard.unwrap())
                    };
                    let (name, whole) = (&parameter.name, elements(&alone.gradients[at]));
                    // The key bias's gradient is only rounding noise, so the scale has a floor.
                    let size = whole
                        .iter()
                        .fold(1e-2 * alone.norm, |size, x| size.max(x.abs()));
                    close(
                        name,
                        &elements(&found.gradients[at]),
                        &own(&alone.gradients[at]),
                        size,
                    );
                    close(
                        name,
                        &elements(&found.weights[at]),
                        &own(&alone.weights[at]),
                        1.0,
                    );
                }
            }
        }
    }
}

/// A random micro-batch of one sequence, seeded by `number`, after `earlier` tokens in the KV cache.
pub fn micro_batch(
    model: &Model,
    number: usize,
    earlier: u32,
) -> anyhow::Result<(BatchShape, Feeds)> {
    let mut random = ChaCha8Rng::seed_from_u64(number as u64);
    let config = &model.decoder.config;
    let mut draw = |special: u32| -> Vec<u32> {
        let any = |at| match at % 5 {
            2 => special,
            _ => random.random_range(0..config.vocab_size as u32),
        };
        (0..TOKENS).map(any).collect()
    };
    let positions = Vec::from_iter(earlier..earlier + TOKENS as u32);
    let spans = positions.iter().flat_map(|&at| [0, at, at + 1]).collect();
    let state_slots = [if earlier == 0 { u32::MAX } else { 1 }, 1];
    let mut feeds = Feeds::from([
        (
            feed::STATE_SLOTS,
            Tensor::new(&[state_slots; TOKENS], &Device::Cpu)?,
        ),
        (LOSS_WEIGHT, Tensor::new(0.01_f32, &Device::Cpu)?),
        (
            RowKind::Tokens.spans(),
            Tensor::from_vec(spans, (TOKENS, 3), &Device::Cpu)?,
        ),
    ]);
    feeds.insert(feed::CAUSAL_SPANS, feeds[RowKind::Tokens.spans()].clone());
    let mut numbers = vec![
        (feed::INPUT_IDS, draw(config.pad_token_id.unwrap_or(0))),
        (Sft::LABELS, draw(LinearCrossEntropy::IGNORED)),
        (RowKind::Tokens.dropout_keys(), draw(7)),
        (feed::SLOT_MAPPING, positions.clone()),
        (feed::POSITION_IDS, positions),
        (LOGIT_ROWS, vec![3, TOKENS as u32 - 1]),
    ];
    let vision = (model.decoder.vision.as_ref()).filter(|_| number < MICRO_BATCHES / 2);
    if let Some(vision) = vision {
        let (side, tokens) = (vision.config.smallest_side(), vision.config.fewest_tokens());
        let pixels = (0..3 * side * side).map(|_| random.random_range(-1.0..1.0));
        let image = ft_models::vision::TowerImage {
            pixels: &Vec::from_iter(pixels),
            height: side,
            width: side,
            tokens,
        };
        let placeholders = Vec::from_iter((0..TOKENS).map(|at| (at < tokens).then_some(at)));
        feeds.extend(vision.feeds(&[image], tokens, &placeholders)?);
        let keys = (0..tokens * vision.config.patches_per_token()).map(|_| random.random());
        numbers.push((RowKind::Patches.dropout_keys(), keys.collect()));
    }
    for (name, numbers) in numbers {
        feeds.insert(name, Tensor::new(numbers, &Device::Cpu)?);
    }
    Ok((
        BatchShape::new(TOKENS, vision.map_or(0, |it| it.config.fewest_tokens())),
        feeds,
    ))
}

fn predict(engine: &mut Engine) -> anyhow::Result<Vec<f32>> {
    let (keys, hidden_rows) = (2 * TOKENS, engine.ensure_hidden_states(TOKENS)?);
    engine.alloc_kv_cache(KvCache {
        rows: keys,
        states: 2,
    })?;
    let shape = SampleShape {
        hidden_rows,
        entries: 1,
        vocabulary: engine.model.decoder.config.vocab_size,
        returns_logits: true,
    };
    let mut logits = Vec::new();
    for (number, earlier) in [(0, 0), (MICRO_BATCHES, TOKENS as u32)] {
        let (size, mut feeds) = micro_batch(&engine.model, number, earlier)?;
        let cpu = &Device::Cpu;
        feeds.extend([
            (feed::KEY_ROWS, Tensor::arange(0, keys as u32, cpu)?),
            (feed::TOKEN_INDICES, Tensor::arange(0, TOKENS as u32, cpu)?),
            (
                sample_feed::SETTINGS,
                Tensor::new(&[[0_f32, 0.0, 1.0, 0.0]; 2], cpu)?,
            ),
            (sample_feed::KEYS, Tensor::new(&[0_u32; 2], cpu)?),
            (sample_feed::TARGETS, Tensor::new(&[u32::MAX; 2], cpu)?),
            (sample_feed::ENTRIES, Tensor::new(&[u32::MAX], cpu)?),
            (sample_feed::AMOUNTS, Tensor::new(&[[1_f32, 0.0]], cpu)?),
        ]);
        let program = engine.program(Task::Decode { keys, hidden_rows }, size)?;
        engine.run(program, &feeds)?;
        let program = engine.program(Task::Sample(shape), BatchShape::new(2, 0))?;
        logits.extend(elements(&engine.run(program, &feeds)?[3]));
    }
    Ok(logits)
}
