//! The FLOPs that training needs and the hardware's peak, whose ratio is the model FLOPs
//! utilisation (MFU).

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::{
    micro_batch::BatchShape,
    programs::{self, Task},
};
use crate::{config::RematPolicy, load::Model, objectives::Sft};
use ft_data::Dataset;
use ft_graph::{
    Builder, Composite, Dot, Feeds, Graph, Mesh, Node, Op, Shape, ops::FusedMatmul,
    passes::StepPosition,
};
use ft_models::{
    nn::{ModelPart, feed},
    vision::{PatchOrder, VisionConfig},
};
use ft_runtime::backend::{Backend, Probe};

/// The model FLOPs of training, forward and backward: those of the matmuls, at two for each
/// multiply-add. Padding, recomputation and masked attention scores are not counted.
#[derive(Clone, Debug, Default)]
pub struct Flops {
    per_token: f64,
    per_target: f64,
    /// The FLOPs of the vision tower and the projector for one image token, without attention.
    per_image_token: f64,
    /// For each attention op of the tower, its FLOPs for one image token and one patch that it sees,
    /// and the most patches that it sees.
    tower_attention: Vec<(f64, usize)>,
    vision: Option<VisionConfig>,
    /// For each attention op, its FLOPs for one query-key pair, and its sliding window.
    attention: Vec<(f64, Option<usize>)>,
}

impl Flops {
    /// Counts FLOPs in the training graph for one token or one image. That graph has no gradients
    /// for frozen weights, so they are not counted.
    pub fn of(model: &Model) -> Result<Self> {
        let task = Task::Train {
            objective: Arc::new(Sft::default()),
            remat: RematPolicy::None,
            position: StepPosition::ONLY,
        };
        Self::of_task(model, task)
    }

    /// As [`Self::of`], for any task whose objective is SFT's.
    pub(super) fn of_task(model: &Model, task: Task) -> Result<Self> {
        let vision = (model.decoder.config.vision.clone()).filter(|_| model.most_image_tokens > 0);
        let image_tokens = vision.as_ref().map_or(0, VisionConfig::fewest_tokens);
        let tokens = image_tokens.max(1);
        let pass = task.pass(model, BatchShape::new(tokens, image_tokens), 1, None);
        let (graph, tokens) = (
            programs::dense_graph(Mesh::ALONE, model, &task, &pass)?,
            tokens as f64,
        );
        let windows = graph
            .feeds
            .iter()
            .find(|it| &*it.name == feed::WINDOW_SPANS);
        let window = |node: &Node| match (vision.as_ref().map(|it| (it.order, it.pooling)), windows)
        {
            (Some((PatchOrder::Windows(side), pooling)), Some(spans))
                if node.inputs.contains(&spans.value) =>
            {
                (side * pooling).pow(2)
            }
            _ => usize::MAX,
        };
        let mut flops = Self {
            vision: vision.clone(),
            ..Self::default()
        };
        for node in &graph.nodes {
            // Each gradient of a matmul is another matmul of the same size.
            let (op, gradients) = match &node.op {
                Op::Composite(op) => (op, 0.0),
                Op::Backward(backward) => (&backward.forward, backward.wanted.len() as f64),
                Op::Primitive(_) => continue,
            };
            let elements = |input: usize| graph.shape(node.inputs[input]).elements() as f64;
            let is_text = ModelPart::of(&node.origin.path) == ModelPart::LanguageModel;
            if let Composite::Attention(attention) = op {
                let matmuls = if gradients > 0.0 { 4.0 } else { 2.0 };
                let per_key = 2.0 * matmuls * elements(0);
                match is_text {
                    true => flops.attention.push((per_key / tokens, attention.window)),
                    false => flops.tower_attention.push((per_key / tokens, window(node))),
                }
            } else if let Composite::GatedDeltaRule(rule) = op {
                // Each head's state is read for the key, written, and read for the query.
                let matmuls = if gradients > 0.0 { 6.0 } else { 3.0 };
                let state = (rule.key_dim * rule.value_dim) as f64;
                flops.per_token += 2.0 * matmuls * state * elements(1) / tokens;
            } else if let Composite::CausalConv(_) = op {
                flops.per_token += 2.0 * gradients.max(1.0) * elements(1);
            } else if let Composite::LinearCrossEntropy(_) = op {
                flops.per_target += 2.0 * (1.0 + gradients) * elements(1);
            } else if let Composite::VocabParallelLogProbs(_) = op {
                // Unlike the fused cross-entropy, this op's forward pass is a separate node.
                flops.per_target += 2.0 * gradients.max(1.0) * elements(1);
            } else if let Some(k) = inner_dim(&graph, node) {
                let operations = 2.0 * (k * graph.shape(node.outputs[0]).elements()) as f64;
                match is_text {
                    true => flops.per_token += operations / tokens,
                    false => flops.per_image_token += operations / tokens,
                }
            }
        }
        Ok(flops)
    }

    /// The FLOPs for a data set, given as pairs of a length and a number of examples, that has
    /// `targets` targets in all.
    pub fn total(&self, lengths: impl IntoIterator<Item = (usize, u64)>, targets: u64) -> f64 {
        let example = |length: usize| {
            // An example's last token is only a target, and is never an input.
            let tokens = length.saturating_sub(1);
            let attention = self.attention.iter().map(|&(per_pair, window)| {
                let (all, seen) = (tokens as f64, tokens.min(window.unwrap_or(tokens)) as f64);
                per_pair * (all * seen - seen * (seen - 1.0) / 2.0)
            });
            self.per_token * tokens as f64 + attention.sum::<f64>()
        };
        let examples = lengths
            .into_iter()
            .map(|(length, count)| count as f64 * example(length));
        examples.sum::<f64>() + self.per_target * targets as f64
    }

    /// The FLOPs of the tower and the projector for an image of this many tokens.
    fn of_image(&self, tokens: usize) -> f64 {
        let patches = tokens * (self.vision.as_ref()).map_or(0, VisionConfig::patches_per_token);
        let attention = self.tower_attention.iter();
        let attention = attention.map(|&(per_pair, window)| per_pair * patches.min(window) as f64);
        tokens as f64 * (self.per_image_token + attention.sum::<f64>())
    }

    /// The FLOPs for one example of this length, with a loss on every token and an image of this
    /// many tokens.
    pub fn of_example(&self, length: usize, image_tokens: usize) -> f64 {
        self.total([(length, 1)], length as u64 - 1) + self.of_image(image_tokens)
    }

    /// The mean FLOPs for an input token of this data.
    pub fn per_token_of(&self, data: &Dataset) -> f64 {
        let (counts, longest) = (data.counts(), data.longest_example().max(1));
        // Packing may cut an example into pieces.
        let pieces = counts.lengths.iter().flat_map(|(&length, &count)| {
            [
                (longest, count * (length / longest) as u64),
                (length % longest, count),
            ]
        });
        let images = counts.image_sizes.iter().map(|(&size, &count)| {
            count as f64 * self.of_image((self.vision.as_ref()).map_or(0, |it| it.tokens(size)))
        });
        let images: f64 = images.sum();
        (self.total(pieces, counts.supervised_tokens) + images) / counts.tokens.max(1) as f64
    }
}

/// If the node is a matmul, its inner dimension K, summed over the terms of a fused matmul.
pub fn inner_dim(graph: &Graph, node: &Node) -> Option<usize> {
    if let Op::Composite(Composite::QuantizedMatmul(_) | Composite::DequantizeMatmul(_)) = node.op {
        return graph.shape(node.inputs[0]).dims.last().copied();
    }
    let matmuls = node.op.as_matmul()?;
    let lefts = node.inputs.iter().step_by(2).zip(&matmuls.transposed);
    let inner_dims =
        lefts.map(|(&left, transposed)| graph.shape(left).dims[usize::from(!transposed[0])]);
    Some(inner_dims.sum())
}

/// The backend's peak FLOP/s: the fastest of a few runs of a matmul whose operands fit in cache.
pub fn measure_peak(backend: &mut dyn Backend, dtype: DType) -> Result<f64> {
    const PATIENCE: Duration = Duration::from_millis(20);
    let (rows, width) = match backend.accelerator() {
        Some(_) => (8192, 4096),
        None => (384 * candle_core::utils::get_num_threads(), 768),
    };

    let mut g = Builder::default();
    let mut operand = |name, rows| {
        backend.put(name, Tensor::ones((rows, width), dtype, &Device::Cpu)?)?;
        anyhow::Ok(g.state(name, Shape::new(dtype, [rows, width])))
    };
    let operands = [operand("inputs", rows)?, operand("weight", width)?];
    let matmul = FusedMatmul::from(Dot {
        transposed: [false, true],
        precision: dtype,
        dtype,
    });
    g.graph.outputs = vec![g.apply(matmul, &operands)];
    let program = backend.compile(g.finish()?)?;

    let (started, mut runs, mut best) = (Instant::now(), 0, Duration::MAX);
    // At least two runs are made, since the first also starts threads and touches new memory.
    while runs < 2 || started.elapsed() < PATIENCE {
        let mut time = Duration::ZERO;
        backend.run(
            program,
            &Feeds::new(),
            Probe::Timing(&mut |_, _, taken| time += taken),
        )?;
        (runs, best) = (runs + 1, best.min(time));
    }
    Ok(2.0 * (rows * width * width) as f64 / best.as_secs_f64())
}
