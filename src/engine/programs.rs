//! Builds the graphs for training, evaluation and generation. All read the same weights, which the
//! backend holds as named state.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Result, ensure};
use candle_core::DType;

use super::{
    micro_batch::BatchShape,
    sharded_state::{self, FsdpWeights},
};
use crate::{
    config::RematPolicy,
    load::Model,
    objectives::{ForwardPass, HiddenStates, Objective},
};
use ft_graph::{
    Builder, CollectiveKind, Graph, Mesh, Node, Primitive, Shape, Value,
    ops::{EmbeddingLookup, Sample},
    passes::{
        StepPosition, Variable, differentiate, drop_repeated_forward, fuse, fuse_cross_entropy,
        gather_context, gather_weights, offload, recompute, recompute_nested, reduce_gradients,
        shard, unroll_prefixes,
    },
};
use ft_models::{
    formats::apply_formats,
    nn::{KvCache, ModelPart, Pass, RowKind, feed},
    optim::gradient_name,
};

/// The feed that scales the loss before the backward pass: one over the whole batch's normaliser.
pub const LOSS_WEIGHT: &str = "loss weight";
/// The feed with the index of each token whose logits are wanted.
pub const LOGIT_ROWS: &str = "logit rows";
/// The state in which [`Task::Decode`] leaves each token's final hidden state for [`Task::Sample`].
pub const HIDDEN_STATES: &str = "hidden states";

/// The feeds that hold the inputs of the op [`Sample`], which describes them.
pub mod sample_feed {
    pub const SETTINGS: &str = "sampling settings";
    pub const KEYS: &str = "sampling keys";
    pub const TARGETS: &str = "sampling targets";
    pub const ENTRIES: &str = "adjusted logits";
    pub const AMOUNTS: &str = "logit adjustments";
}

/// The sizes of a program that samples.
#[derive(Clone, Copy, PartialEq)]
pub struct SampleShape {
    /// The number of rows in [`HIDDEN_STATES`].
    pub hidden_rows: usize,
    /// The number of logits that a penalty or a bias may adjust.
    pub entries: usize,
    /// The number of tokens that may be chosen.
    pub vocabulary: usize,
    pub returns_logits: bool,
}

/// What a program does with a micro-batch.
#[derive(Clone, PartialEq)]
pub enum Task {
    /// Returns the same sums as `Evaluate`, with dropout on, and accumulates the gradients of the
    /// loss times [`LOSS_WEIGHT`].
    Train {
        objective: Arc<dyn Objective>,
        remat: RematPolicy,
        /// A step's first micro-batch gathers the updated weights, and its last completes the sums
        /// of the gradients over the ranks.
        position: StepPosition,
    },
    /// Returns the objective's summed loss, and then the sum for each of its metrics.
    Evaluate(Arc<dyn Objective>),
    /// As `Evaluate`, by the reference model: the base with no `adapter`, or with a frozen copy of it.
    Reference {
        objective: Arc<dyn Objective>,
        adapter: bool,
    },
    /// Returns the results of [`HiddenStates`], by the model's teacher with this index.
    Teacher(usize),
    /// Returns every token's logits.
    Logits,
    /// Runs the layers over the KV cache, of which the tokens attend to `keys` rows, and writes to
    /// [`HIDDEN_STATES`], which has `hidden_rows`.
    Decode { keys: usize, hidden_rows: usize },
    /// Applies the head to the [`LOGIT_ROWS`] of the hidden states. Returns the outputs of the op
    /// [`Sample`], and then the logits if they are asked for. It is apart from `Decode`, so that the
    /// layers are not compiled again for each number of rows.
    Sample(SampleShape),
}

impl Task {
    /// Whether the task runs an objective, and does not generate.
    fn has_loss(&self) -> bool {
        matches!(
            self,
            Self::Train { .. } | Self::Evaluate(_) | Self::Reference { .. }
        )
    }

    /// The forward pass that this task makes over a micro-batch of this shape.
    pub fn pass(
        &self,
        model: &Model,
        shape: BatchShape,
        positions: usize,
        kv_cache: Option<KvCache>,
    ) -> Pass {
        Pass {
            rows: RowKind::Tokens,
            tokens: shape.tokens,
            targets: Some(shape.targets).filter(|&targets| targets < shape.tokens),
            image_tokens: shape.image_tokens,
            mrope: false,
            dtype: model.precision.compute,
            // The head reads no RoPE table, so its programs outlast the tables.
            positions: match self {
                Task::Sample(_) => 0,
                _ => positions,
            },
            training: matches!(self, Task::Train { .. }),
            adapter: !matches!(self, Task::Reference { adapter: false, .. }),
            kv_cache: kv_cache.filter(|_| matches!(self, Task::Decode { .. })),
            keys: match self {
                &Task::Decode { keys, .. } => keys,
                _ => shape.unrolled(),
            },
            chunks_ffn: matches!(self, Task::Train { remat, .. } if remat.chunks_ffn()),
            chunk: None,
        }
    }
}

/// The program that every rank of the model's mesh runs.
pub fn graph(model: &Model, task: &Task, pass: &Pass, fsdp: FsdpWeights) -> Result<Graph> {
    if let &Task::Teacher(index) = task {
        let (teacher, task) = (
            &model.teachers[index],
            Task::Evaluate(Arc::new(HiddenStates)),
        );
        let mut graph = graph(&teacher.model, &task, pass, fsdp)?;
        teacher.rename(&mut graph.state);
        return Ok(graph);
    }
    let (mesh, parameters) = (model.mesh, model.decoder.parameters.iter());
    // Quantising a trainable weight for each decode step would cost more than it saves.
    let formatted = parameters.filter(|it| !it.trainable || task.has_loss());
    let graph = apply_formats(
        dense_graph(mesh, model, task, pass)?,
        formatted.map(|it| it.formatted(mesh)),
    )?;
    let &Task::Train { position, .. } = task else {
        return gather_weights(graph, &sharded_state::weights(model, fsdp, |_| false));
    };
    let weights = sharded_state::weights(model, fsdp, |it| it.trainable && position.is_first);
    let (graph, gradients) = (
        gather_weights(graph, &weights)?,
        sharded_state::gradients(model),
    );
    reduce_gradients(graph, &gradients, position, model.precision.compute)
}

/// The program that only gathers the weights that ranks keep gathered.
pub fn gather_graph(model: &Model, fsdp: FsdpWeights) -> Result<Graph> {
    let mut graph = Graph::default();
    graph.mesh = model.mesh;
    gather_weights(graph, &sharded_state::weights(model, fsdp, |_| true))
}

/// The program on `mesh` with dense weights, and without the collectives of FSDP and data parallelism.
/// On [`Mesh::ALONE`], that is the whole program of the unquantised model.
pub fn dense_graph(mesh: Mesh, model: &Model, task: &Task, pass: &Pass) -> Result<Graph> {
    // Generation has few tokens at a time, so the ranks do not share them.
    let shares_tokens = task.has_loss();
    let has_shared_prefixes = pass.keys > pass.tokens;
    let pass = &Pass {
        tokens: pass.tokens / if shares_tokens { mesh.context } else { 1 },
        ..*pass
    };
    let (mut g, decoder) = (Builder::default(), &model.decoder);
    g.graph.outputs = match task {
        Task::Train { objective, .. }
        | Task::Evaluate(objective)
        | Task::Reference { objective, .. } => {
            let sums = objective.loss(
                &mut g,
                ForwardPass {
                    model,
                    pass: *pass,
                    mesh,
                },
            )?;
            ensure!(
                sums.iter()
                    .take_while(|&&sum| g.dims(sum).is_empty())
                    .count()
                    == 1 + objective.metrics().len(),
                "an objective must return its loss and one sum for each metric"
            );
            sums
        }
        Task::Teacher(_) => unreachable!("a teacher's program is made from the teacher's model"),
        Task::Logits => {
            let hidden = decoder.hidden(&mut g, pass);
            vec![decoder.head.logits(&mut g, pass, hidden)]
        }
        &Task::Decode { hidden_rows, .. } => {
            let hidden = decoder.hidden(&mut g, pass);
            let state = g.state(HIDDEN_STATES, hidden_shape(model, hidden_rows));
            let rows = pass.per_token(&mut g, feed::TOKEN_INDICES);
            let new = g.primitive(Primitive::Scatter, &[state, rows, hidden]);
            g.update(state, new);
            Vec::new()
        }
        &Task::Sample(shape) => sample(&mut g, model, pass, shape),
    };

    let own = decoder.parameters.iter().map(|it| (it.name.clone(), it));
    let weights: HashMap<_, _> = (own.chain(model.teacher_parameters()))
        .map(|(name, it)| (name, it.sharding(mesh)))
        .collect();
    let caches = pass.kv_cache.into_iter();
    let caches: HashMap<_, _> =
        (caches.flat_map(|kv_cache| decoder.kv_cache_state(kv_cache, pass.dtype, mesh))).collect();
    let forward = shard(
        fuse_cross_entropy(g.finish()?)?,
        mesh,
        shares_tokens,
        |name| weights.get(name).or(caches.get(name))?.partition,
    )?;
    if !shares_tokens {
        return fuse(forward);
    }
    let masks = [RowKind::Tokens.spans(), feed::CAUSAL_SPANS];
    let mut forward = gather_context(forward, &masks)?;
    if has_shared_prefixes {
        forward = unroll_prefixes(forward, &masks, pass.keys)?;
    }
    let &Task::Train {
        remat, position, ..
    } = task
    else {
        return fuse(sum_outputs_over_context(forward)?);
    };

    let graph = drop_repeated_forward(with_gradients(model, pass, position, forward)?)?;
    let graph = fuse(sum_outputs_over_context(graph)?)?;
    let graph = match remat {
        RematPolicy::Nested => recompute_nested(graph)?,
        _ => recompute(graph, |node| is_saved(remat, node))?,
    };
    match remat {
        RematPolicy::QkvProjOffloaded => offload(graph, |node| {
            node.origin.block.is_some() && is_saved(remat, node)
        }),
        RematPolicy::Offloaded => offload(graph, |node| node.origin.block.is_some()),
        _ => Ok(graph),
    }
}

/// The shape of [`HIDDEN_STATES`].
pub fn hidden_shape(model: &Model, rows: usize) -> Shape {
    let dims = [rows, model.decoder.config.hidden_size];
    Shape::new(model.precision.compute, dims)
}

fn sample(g: &mut Builder, model: &Model, pass: &Pass, shape: SampleShape) -> Vec<Value> {
    let state = g.state(HIDDEN_STATES, hidden_shape(model, shape.hidden_rows));
    let rows = pass.per_token(g, LOGIT_ROWS);
    let hidden = g.apply(EmbeddingLookup::plain(pass.dtype), &[state, rows]);
    let logits = model.decoder.head.logits(g, pass, hidden);
    let (entries, vocabulary) = (shape.entries, shape.vocabulary);
    let inputs = [
        logits,
        g.feed(
            sample_feed::SETTINGS,
            Shape::new(DType::F32, [pass.tokens, 4]),
        ),
        pass.per_token(g, sample_feed::KEYS),
        pass.per_token(g, sample_feed::TARGETS),
        g.feed(sample_feed::ENTRIES, Shape::new(DType::U32, [entries])),
        g.feed(sample_feed::AMOUNTS, Shape::new(DType::F32, [entries, 2])),
    ];
    let mut outputs = g.apply_all(Sample { vocabulary }, &inputs);
    outputs.extend(shape.returns_logits.then_some(logits));
    outputs
}

/// Turns sums over a rank's own tokens into sums over the micro-batch's.
fn sum_outputs_over_context(graph: Graph) -> Result<Graph> {
    let (group, outputs) = (graph.mesh.context_group(), graph.outputs.clone());
    let mut g = Builder::extending(graph);
    g.graph.outputs = outputs
        .into_iter()
        .map(|x| g.all_reduce(group, x))
        .collect();
    g.finish()
}

/// Appends the backward pass, which adds each trainable parameter's gradient to its accumulator.
fn with_gradients(
    model: &Model,
    pass: &Pass,
    position: StepPosition,
    forward: Graph,
) -> Result<Graph> {
    let mesh = forward.mesh;
    let (mut g, mut sums, mut variables) = (Builder::extending(forward), Vec::new(), Vec::new());
    // A micro-batch without images does not run the vision tower or the projector.
    let is_run =
        |name: &str| pass.image_tokens > 0 || ModelPart::of(name) == ModelPart::LanguageModel;
    for parameter in model
        .trainable()
        .filter(|parameter| is_run(&parameter.name))
    {
        let sharding = parameter.sharding(mesh);
        let shape = sharding.partition_shape();
        let sum = g.state(&gradient_name(parameter), shape.clone());
        variables.push(Variable {
            value: g.state(&parameter.name, shape),
            total: position.accumulates_in_place(&sharding).then_some(sum),
        });
        sums.push(sum);
    }
    let (loss, weight) = (g.graph.outputs[0], g.feed(LOSS_WEIGHT, Shape::scalar()));
    // Every tensor-parallel rank computes the same loss and their gradients are summed, so each
    // backpropagates an equal share.
    let weight = g.scale(weight, 1.0 / mesh.tensor as f64);
    let gradients = differentiate(&mut g, loss, weight, &variables)?;
    sums.into_iter()
        .zip(gradients)
        .for_each(|(sum, new)| g.update(sum, new));
    g.finish()
}

/// Whether a layer saves this node's outputs for its backward pass, and does not recompute them.
fn is_saved(policy: RematPolicy, node: &Node) -> bool {
    let is_projection = node.op.as_matmul().is_some();
    // A row-parallel projection ends in a reduction over ranks, which is not worth repeating.
    let is_reduced = (node.collective()).is_some_and(|it| it.kind != CollectiveKind::AllGather);
    let is_qkv = || {
        ["q_proj", "k_proj", "v_proj", "qkv"]
            .iter()
            .any(|name| node.origin.path.ends_with(name))
    };
    match policy {
        RematPolicy::None => true,
        RematPolicy::Minimal => is_projection || is_reduced,
        RematPolicy::SaveQkvProj | RematPolicy::QkvProjOffloaded => {
            (is_projection && is_qkv()) || is_reduced
        }
        RematPolicy::Full | RematPolicy::Chunked | RematPolicy::Nested | RematPolicy::Offloaded => {
            false
        }
    }
}
