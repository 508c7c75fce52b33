//! Before step 1 of a run in int8 or fp8, compares its loss and gradient on real rows with those of
//! the unquantised model.
//!
//! Rank 0 streams the unquantised model through its CPU, and finds the weights that quantise badly on
//! the way. The quantised model then runs on the job's own devices, so its kernels are checked too.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::learner::Learner;
use crate::{
    config::{RematPolicy, Settings},
    engine::{
        local_batch::LocalBatch,
        programs::{LOSS_WEIGHT, Task, dense_graph},
        streaming,
    },
    load::{Model, StoredModel},
    objectives::{self, Objective, Sft},
};
use ft_config::BadConfig;
use ft_data::{DataParallelShard, Dataset, Example};
use ft_graph::{
    Composite, Dot, Graph, Mesh, Node, Phase, Sharding,
    ops::{FusedMatmul, QuantizeWeight, QuantizedMatmul, QuantizedScheme, QuantizedType},
    passes::StepPosition,
    random,
};
use ft_models::{nn::Parameter, optim::gradient_name};
use ft_runtime::{backend::Native, comm::World};

/// The rows are taken until they have this many tokens, and a longer text is cut to twice as many.
const TOKENS: usize = 128;
/// A weight stays unquantised if its matmul's relative error is above this. About 1% is usual.
const LAYER_LIMIT: f32 = 0.05;
/// The largest relative error of the gradient that is accepted. About 10% is usual in int8.
const GRADIENT_LIMIT: f64 = 0.5;
/// The largest change of the loss that is accepted, as a share of it or of 1, whichever is more.
const LOSS_LIMIT: f64 = 0.05;

/// A comparison whose unquantised half has run.
pub struct QuantizationCheck {
    dtype: QuantizedType,
    objective: Arc<dyn Objective>,
    examples: Vec<Example>,
    expected: Unquantized,
}

impl QuantizationCheck {
    /// Runs the unquantised model, unless the run has no 8-bit matmuls or is resumed. Every rank must call it.
    pub fn start(
        settings: &Settings,
        model: &Model,
        stored: &StoredModel,
        data: &Dataset,
        world: &World,
        is_resumed: bool,
    ) -> Result<Option<Self>> {
        let Some(dtype) = model.precision.eight_bit.filter(|_| !is_resumed) else {
            return Ok(None);
        };
        log::info!(
            "Running the unquantised model on a few rows, to check {} against it",
            dtype.name()
        );
        // At the start DPO and KTO have the same loss for any model, since it is its own reference. So
        // the log-likelihood of their completions is compared, of which their gradients are made.
        let objective = objectives::from_settings(settings, model);
        let samples = settings.trainer.samples();
        let objective = match objective.uses_reference().is_some() || samples {
            true => Arc::new(Sft::default()),
            false => objective,
        };
        let is_first_replica = model.mesh.batch_group().index(world.rank()) == 0;
        let examples = match is_first_replica {
            true => examples(data, &*objective, samples)?,
            false => Vec::new(),
        };
        let expected: Unquantized = world.broadcast_object(|| {
            Unquantized::measure(settings, model, stored, &objective, &examples)
        })?;
        if !expected.outliers.is_empty() {
            log::info!(
                "These weights quantise badly, and stay unquantised: {}",
                expected.outliers.join(", ")
            );
        }
        Ok(Some(Self {
            dtype,
            objective,
            examples,
            expected,
        }))
    }

    /// The weights that quantise badly.
    pub fn outliers(&self) -> &[String] {
        &self.expected.outliers
    }

    /// Runs the quantised model, logs how far it is, and fails if that is too far. Every rank must call it.
    pub fn finish(self, learner: &mut Learner) -> Result<()> {
        let own = std::mem::replace(&mut learner.objective, self.objective);
        let compared = self.expected.compare(self.dtype, learner, &self.examples);
        learner.objective = own;
        compared
    }
}

/// What the unquantised model gave.
#[derive(Serialize, Deserialize)]
struct Unquantized {
    loss: f64,
    gradient: Sketch,
    outliers: Vec<String>,
}

/// A count sketch of a gradient: each element is added to one of a few sums, with a random sign. It
/// is linear and keeps distances to within a few percent, so no rank need hold the whole gradient.
#[derive(Serialize, Deserialize)]
struct Sketch(Vec<f64>);

impl Sketch {
    const SUMS: usize = 1024;

    fn new() -> Self {
        Self(vec![0.0; Self::SUMS])
    }

    /// Adds a rank's shard of the gradient of the trainable parameter with this index.
    fn add(
        &mut self,
        index: usize,
        sharding: &Sharding,
        rank: usize,
        shard: &Tensor,
    ) -> Result<()> {
        let elements = shard.flatten_all()?.to_vec1::<f32>()?;
        for segment in sharding.segments(rank) {
            for (at, &element) in segment.whole.zip(&elements[segment.at..]) {
                let hash = random::fold(random::fold(0, index as u32), at as u32);
                let sign = 1.0 - 2.0 * f64::from(hash >> 31);
                self.0[hash as usize % Self::SUMS] += sign * f64::from(element);
            }
        }
        Ok(())
    }

    fn is_finite(&self) -> bool {
        self.0.iter().all(|sum| sum.is_finite())
    }
}

/// The examples that the models are compared on. No completion can be sampled before the weights load, so
/// with `are_prompts` the models predict the prompts' own text.
fn examples(data: &Dataset, objective: &dyn Objective, are_prompts: bool) -> Result<Vec<Example>> {
    let whole = data.clone().shard(DataParallelShard::ALL);
    let batch = whole.in_order(4).next().transpose()?;
    let (mut examples, mut tokens) = (batch.map(|it| it.examples).unwrap_or_default(), 0);
    for example in &mut examples {
        let first_target = |example: &Example| {
            example
                .loss_mask
                .iter()
                .position(|&has_loss| has_loss)
                .unwrap_or(0)
        };
        let images = example.images.iter().map(|image| &image.tokens);
        let uncut = images
            .chain(&example.bidirectional)
            .map(|span| span.end)
            .max();
        if are_prompts {
            // A prompt may end with its image or its bidirectional span, so it is given some text to predict.
            let text = example.input_ids.iter().enumerate();
            let is_text = |at: &usize| !example.images.iter().any(|it| it.tokens.contains(at));
            let text = Vec::from_iter(text.filter(|it| is_text(&it.0)).map(|it| *it.1));
            let given = uncut.unwrap_or(1);
            if given == example.input_ids.len() {
                example.input_ids.extend(text);
            }
            example.loss_mask = Vec::from_iter((0..example.input_ids.len()).map(|at| at >= given));
        }
        if uncut.is_none() {
            // The first token stays, since many models need their BOS.
            let skipped = 1..first_target(example).saturating_sub(TOKENS).max(1);
            example.input_ids.drain(skipped.clone());
            example.loss_mask.drain(skipped);
        }
        let length = uncut.map_or(2 * TOKENS, |end| end.max(first_target(example)) + TOKENS);
        example.input_ids.truncate(length);
        example.loss_mask.truncate(length);
    }
    let groups = objective.groups(&examples).into_iter().take_while(|group| {
        let is_wanted = tokens < TOKENS;
        tokens += group.iter().map(|it| it.input_ids.len()).sum::<usize>();
        is_wanted
    });
    Ok(groups.flatten().cloned().collect())
}

impl Unquantized {
    /// Runs the unquantised model on this process's CPU.
    fn measure(
        settings: &Settings,
        model: &Model,
        stored: &StoredModel,
        objective: &Arc<dyn Objective>,
        examples: &[Example],
    ) -> Result<Self> {
        let decoder = &model.decoder;
        let longest = examples
            .iter()
            .map(|it| it.input_ids.len())
            .fold(2 * TOKENS, usize::max);
        let batch = LocalBatch::new(model, &World::alone(), objective, examples, 2 * longest)?;
        let task = Task::Train {
            objective: objective.clone(),
            // Images cannot be cut, so a row that has them may be long.
            remat: if examples.iter().all(|it| it.images.is_empty()) {
                RematPolicy::None
            } else {
                RematPolicy::Full
            },
            position: StepPosition::ONLY,
        };
        let parameters: HashMap<&str, &Parameter> = decoder
            .parameters
            .iter()
            .map(|it| (&*it.name, it))
            .collect();
        let gradients: HashMap<_, _> = (model.trainable().enumerate())
            .map(|(index, it)| (gradient_name(it), (index, it)))
            .collect();
        let tables: HashMap<_, _> = decoder.rope_tables(longest)?.into_iter().collect();

        let (mut outputs, mut gradient, mut outliers) =
            (Vec::new(), Sketch::new(), BTreeSet::new());
        for micro_batch in &batch.micro_batches {
            let mut feeds =
                micro_batch.feeds(decoder, &**objective, Learner::step_key(settings.seed, 0))?;
            feeds.insert(
                LOSS_WEIGHT,
                Tensor::new((batch.normalizer as f32).recip(), &Device::Cpu)?,
            );
            let input = |name: &str| match (parameters.get(name), gradients.get(name)) {
                (Some(parameter), _) => stored.load_dense(model, parameter, settings.seed),
                (_, Some((_, it))) => {
                    Ok(Tensor::zeros(&it.shape.dims[..], DType::F32, &Device::Cpu)?)
                }
                _ => (feeds.get(name).or(tables.get(name)).cloned())
                    .with_context(|| format!("the program needs {name}")),
            };
            let find_outliers = |graph: &Graph, node: &Node, inputs: &[Tensor]| {
                // The CPU has no fp8 kernel, and the relative error of a float is the same for any weight.
                if model.precision.eight_bit != Some(QuantizedType::Int8) {
                    return Ok(());
                }
                let (operands, is_head) = match node.op.composite() {
                    Some(Composite::FusedMatmul(op)) if node.origin.phase == Phase::Forward => {
                        (op.operand_count(), false)
                    }
                    Some(
                        Composite::LinearCrossEntropy(_) | Composite::VocabParallelLogProbs(_),
                    ) => (2, true),
                    _ => return Ok(()),
                };
                for (values, [x, weight]) in
                    node.inputs[..operands].chunks(2).zip(inputs.as_chunks().0)
                {
                    let state = graph.state.iter().find(|state| state.value == values[1]);
                    if let Some(parameter) = state.and_then(|state| parameters.get(&*state.name))
                        && parameter.format.is_eight_bit()
                        && int8_error(x, weight, is_head)? > LAYER_LIMIT
                    {
                        outliers.insert(parameter.name.clone());
                    }
                }
                Ok(())
            };
            let add_gradient = |name: &str, tensor: &Tensor| {
                let (index, parameter) = gradients[name];
                gradient.add(index, &parameter.sharding(Mesh::ALONE), 0, tensor)
            };
            let graph = dense_graph(
                Mesh::ALONE,
                model,
                &task,
                &task.pass(model, micro_batch.shape, longest, None),
            )?;
            outputs.push(streaming::run(graph, input, find_outliers, add_gradient)?);
        }
        let loss = batch.all_reduce_metrics(&outputs)?.mean_loss();
        ensure!(
            loss.is_finite() && gradient.is_finite(),
            "the unquantised model's loss or gradient is not finite, so its own weights are at fault"
        );
        Ok(Self {
            loss,
            gradient,
            outliers: outliers.into_iter().collect(),
        })
    }

    fn compare(
        &self,
        dtype: QuantizedType,
        learner: &mut Learner,
        examples: &[Example],
    ) -> Result<()> {
        let loss = learner.accumulate(0, examples)?.mean_loss();
        let (engine, mut own) = (&mut learner.engine, Sketch::new());
        let rank = engine.world.rank();
        for (index, parameter) in engine.model.trainable().enumerate() {
            let (name, sharding) = (gradient_name(parameter), engine.model.sharding(parameter));
            if sharding.is_first_holder(rank) {
                own.add(index, &sharding, rank, &engine.backend.get(&name)?)?;
            }
            engine.backend.put_zeros(&name, &sharding.local())?;
        }
        // JSON has no NaN, so a sketch that is not finite is sent as none.
        let error =
            engine
                .world
                .all_reduce_object(Some(own).filter(Sketch::is_finite), |ranks| {
                    let ranks = ranks.into_iter().collect::<Option<Vec<_>>>();
                    Ok(ranks.map(|ranks| self.gradient_error(&ranks)))
                })?;
        let (name, error) = (dtype.name(), error.unwrap_or(f64::INFINITY));
        let findings = format!(
            "the loss is {loss:.4} against {:.4} unquantised, and the gradient differs by {:.1}%",
            self.loss,
            100.0 * error
        );
        ensure!(
            error <= GRADIENT_LIMIT && (loss - self.loss).abs() <= LOSS_LIMIT * self.loss.max(1.0),
            BadConfig::mark(anyhow!(
                "{name} is too coarse for this model: on the first rows, {findings}. The limits are {}% for the loss and {}% for the gradient. Remove {name}=true",
                100.0 * LOSS_LIMIT,
                100.0 * GRADIENT_LIMIT
            ))
        );
        log::info!("Checked {name}: {findings}");
        Ok(())
    }

    fn gradient_error(&self, ranks: &[Sketch]) -> f64 {
        let (mut error, mut size) = (0.0, f64::MIN_POSITIVE);
        for (at, exact) in self.gradient.0.iter().enumerate() {
            error += (ranks.iter().map(|rank| rank.0[at]).sum::<f64>() - exact).powi(2);
            size += exact.powi(2);
        }
        (error / size).sqrt().min(f64::MAX)
    }
}

/// The root mean square, over the rows of `x`, of the relative error of `x @ weightᵀ` in int8.
fn int8_error(x: &Tensor, weight: &Tensor, is_head: bool) -> Result<f32> {
    // Some of the tokens and of the weight's rows are enough to tell, and take a fraction of the time.
    let tokens = Tensor::arange_step(
        0,
        x.dim(0)? as u32,
        x.dim(0)?.div_ceil(32) as u32,
        &Device::Cpu,
    )?;
    let (x, mut weight) = (
        x.index_select(&tokens, 0)?,
        weight.narrow(0, 0, weight.dim(0)?.min(1024))?,
    );
    if is_head {
        let rows = weight.to_dtype(DType::F32)?;
        weight = rows.broadcast_sub(&rows.mean_keepdim(0)?)?;
    }
    let (scheme, dims) = (
        QuantizedScheme {
            dtype: QuantizedType::Int8,
            is_head,
        },
        weight.dims2()?.into(),
    );
    let dot = Dot {
        transposed: [false, true],
        precision: DType::F32,
        dtype: DType::F32,
    };

    let exact =
        Native::apply(FusedMatmul::from(dot).into(), &[x.clone(), weight.clone()])?.remove(0);
    let operands = [
        vec![x],
        Native::apply(QuantizeWeight(scheme).into(), &[weight])?,
    ]
    .concat();
    let op = QuantizedMatmul {
        scheme,
        dims,
        transposed: true,
        dtype: DType::F32,
    };
    let found = Native::apply(op.into(), &operands[..4])?.remove(0);
    let (errors, sizes) = (
        (found - &exact)?.sqr()?.sum(1)?,
        (exact.sqr()?.sum(1)? + 1e-30)?,
    );
    Ok((errors / sizes)?.mean_all()?.to_scalar::<f32>()?.sqrt())
}
