//! The graphs that a model is run by. All share its state.

use anyhow::Result;
use candle_core::DType;

use super::model::Model;
use crate::{
    graph::{Builder, Graph, Node, Shape},
    nn::{Part, Pass},
    ops::{Lookup, Products},
    optim::gradient_name,
    passes::{Variable, differentiate, fuse, recompute},
    settings::RematPolicy,
};

/// The id that follows each row that reaches the loss, or [`HeadLoss::IGNORED`](crate::ops::HeadLoss::IGNORED).
pub const TARGETS: &str = "targets";
/// One over the number of targets in the whole step.
pub const LOSS_WEIGHT: &str = "loss weight";
/// The tokens whose logits are wanted.
pub const PICKS: &str = "picks";

/// What a program does with its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// As `Evaluate`, and adds the loss's gradients, by [`LOSS_WEIGHT`], to their sums.
    Accumulate {
        smoothing: f32,
        remat: RematPolicy,
        /// Whether it is the step's last micro-batch, which also sums the gradients over the ranks
        /// that hold the same shard.
        last: bool,
    },
    /// Gives the summed loss of the targets, and how many were ranked first.
    Evaluate { smoothing: f32 },
    /// Gives the logits of this many [`PICKS`].
    Predict { picks: usize },
}

pub fn graph(model: &Model, task: Task, pass: &Pass) -> Result<Graph> {
    let (mut g, decoder) = (Builder::default(), &model.decoder);
    let hidden = decoder.hidden(&mut g, pass);
    g.graph.outputs = match task {
        Task::Accumulate { smoothing, .. } | Task::Evaluate { smoothing } => {
            let ending = pass.ending();
            let targets = ending.per_token(&mut g, TARGETS);
            decoder.loss(&mut g, &ending, hidden, targets, smoothing)
        }
        Task::Predict { picks } => {
            let picks = g.feed(PICKS, Shape::new(DType::U32, [picks]));
            let picked = g.apply(Lookup::plain(pass.dtype), &[hidden, picks]);
            vec![decoder.logits(&mut g, pass, picked)]
        }
    };
    let Task::Accumulate { remat, .. } = task else {
        return fuse(g.finish()?);
    };

    let (mut sums, mut variables) = (Vec::new(), Vec::new());
    // Text alone says nothing of the tower or the projector.
    let is_run = |name: &str| pass.images > 0 || Part::of(name) == Part::LanguageModel;
    for parameter in model
        .trainable()
        .filter(|parameter| is_run(&parameter.name))
    {
        let sum = g.state(&gradient_name(parameter), parameter.shape.clone());
        variables.push(Variable {
            value: parameter.value(&mut g),
            total: Some(sum),
        });
        sums.push(sum);
    }
    let (loss, weight) = (g.graph.outputs[0], g.feed(LOSS_WEIGHT, Shape::scalar()));
    let gradients = differentiate(&mut g, loss, weight, &variables)?;
    sums.into_iter()
        .zip(gradients)
        .for_each(|(sum, new)| g.update(sum, new));
    recompute(fuse(g.finish()?)?, |node| keeps(remat, node))
}

/// Whether a block holds this node's outputs for its backward pass.
fn keeps(policy: RematPolicy, node: &Node) -> bool {
    let is_projection = node.op.as_coarse::<Products>().is_some();
    let is_qkv = || {
        ["q_proj", "k_proj", "v_proj"]
            .iter()
            .any(|name| node.origin.path.ends_with(name))
    };
    match policy {
        RematPolicy::None => true,
        RematPolicy::Minimal => is_projection,
        RematPolicy::SaveQkvProj => is_projection && is_qkv(),
        RematPolicy::Full => false,
    }
}
