//! The interface between a loss and the engine that trains with it.

use std::{any::Any, sync::Arc};

use anyhow::Result;

use super::{
    forward::ForwardPass,
    metrics::{BatchSizes, ExampleSums, MetricSums, count_targets},
    rollouts::{Assessment, ForwardPasses, GenerationBatch, PolicyState, Rollout, RolloutStep},
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Value};

/// A loss over per-token log-probabilities, with its metrics.
///
/// The loss and each metric are sums over groups of examples, divided by one normaliser for the
/// whole batch. So the result is the same however the engine cuts the batch into micro-batches and
/// spreads it over ranks. The engine adds the backward pass, sharding and recomputation.
pub trait Objective: DynEq + Send + Sync {
    /// Cuts one rank's examples into the groups that must share a micro-batch, such as the chosen
    /// and the rejected answer of a preference pair.
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]>;

    /// Whether a group only shares a prompt, so that one that exceeds the budget may be divided.
    fn divides_groups(&self) -> bool {
        self.on_policy().is_some()
    }

    /// Whether a row is the hidden state of a token that the loss mask marks, as a score head pools
    /// it. Otherwise a row is that of the token before, which predicts the marked one.
    fn pools(&self) -> bool {
        false
    }

    /// What these examples add to the normaliser, such as their number of targets or of pairs.
    fn normalizer(&self, examples: &[Example]) -> usize;

    /// The feeds that [`Self::loss`] reads, for one micro-batch. `rows` says which token each row
    /// of the log-probabilities predicts, and is `None` for a row that must have no loss. On a rank
    /// that has run out of examples, every row is `None`.
    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds>;

    /// The metrics' names in `metrics.jsonl`. An evaluation puts `eval_` before each.
    fn metrics(&self) -> &[&'static str];

    /// Appends the loss to the graph. Returns f32 scalars that are summed over the micro-batch and
    /// not yet normalised: the loss, then one for each of [`Self::metrics`]. A table of
    /// [each example's sums](ForwardPass::per_example) may follow.
    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>>;

    /// Metrics of the table's examples that TRL would run in one forward pass on all its devices. A
    /// row of `metrics.jsonl` has each metric's mean over the passes that gave it, weighted by their rows.
    fn batch_metrics(&self, _: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// Metrics of a whole held-out split. They replace any of its batches' that have the same names.
    fn split_metrics(&self, _: &MetricSums) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// The objective itself, if it compares the model with a reference model.
    fn uses_reference(&self) -> Option<&dyn UsesReference> {
        None
    }

    /// The objective itself, if it learns from the model's own completions.
    fn on_policy(&self) -> Option<&dyn OnPolicy> {
        None
    }
}

/// An objective that learns from the model's own completions. Every rank must make the same calls.
pub trait OnPolicy {
    /// Fills in the experience of a generation batch, while the weights are those that sampled it.
    fn assess(&self, _: GenerationBatch, _: &mut dyn ForwardPasses) -> Result<Assessment> {
        Ok(Assessment::default())
    }

    /// Decides what a step computes for each completion.
    fn for_step(&self, step: RolloutStep, passes: &mut dyn ForwardPasses) -> Result<StepWork>;

    /// Ends an optimiser step that gave these `sums`. It is called on [`StepWork::objective`].
    fn after_step(&self, _sums: &mut MetricSums, _: &mut PolicyState) {}
}

/// One rank's completions of a step, by what must be computed for them. Each is in one of the lists.
pub struct StepWork {
    /// An equal objective that has what it must be fed for the step.
    pub objective: Arc<dyn Objective>,
    /// The examples that have a gradient.
    pub trained: Vec<Example>,
    /// The examples that have no gradient, and need a forward pass for their metrics.
    pub measured: Vec<Example>,
    /// The rows of the objective's table that are known without a pass.
    pub known: Vec<ExampleSums>,
    /// What all ranks' `known` examples add to the summed loss.
    pub known_loss: f64,
    /// The divisor of the summed loss, for all ranks' completions.
    pub normalizer: usize,
}

impl StepWork {
    /// The work of a step that has no completions yet.
    pub fn new(objective: Arc<dyn Objective>, normalizer: usize) -> Self {
        Self {
            objective,
            trained: Vec::new(),
            measured: Vec::new(),
            known: Vec::new(),
            known_loss: 0.0,
            normalizer,
        }
    }

    /// Adds a completion. `known` is its row of the table, if that is known when it has no gradient.
    pub fn add(&mut self, rollout: &Rollout, has_gradient: bool, known: Option<Vec<f32>>) {
        let example = rollout.unlabelled();
        match known {
            _ if has_gradient && count_targets(&example) > 0 => self.trained.push(example),
            Some(sums) => self.known.push(ExampleSums::of(&example, sums)),
            None => self.measured.push(example),
        }
    }
}

/// An objective that is fed results of forward-only passes over each batch. The reference model's
/// log-probabilities are therefore data, whether a pass gives them or a cache does.
pub trait UsesReference {
    /// The objective that the reference model runs. Each example's first sum is its result.
    fn scoring(&self) -> Arc<dyn Objective>;

    /// An equal objective that has what it must be fed for this batch. Every rank must call it.
    fn for_batch(&self, batch: ReferenceBatch) -> Result<Arc<dyn Objective>>;
}

/// Runs an objective on each rank's examples without a gradient, and returns all ranks' results.
pub type ForwardOnly<'a> =
    &'a mut dyn FnMut(Arc<dyn Objective>, &[Example]) -> Result<Vec<ExampleSums>>;

/// A batch that the reference model has scored.
pub struct ReferenceBatch<'a> {
    /// This rank's examples.
    pub examples: &'a [Example],
    /// The reference model's results for all ranks' examples, in the batch's order.
    pub reference: Vec<ExampleSums>,
    /// Whether the policy would give the same results, since no update has changed it yet.
    pub is_at_reference: bool,
    pub sizes: BatchSizes,
    pub policy: ForwardOnly<'a>,
}

/// A token that the model predicts from the tokens before it.
#[derive(Clone, Copy)]
pub struct TargetToken<'a> {
    pub example: &'a Example,
    /// The token's index in the example's `input_ids`.
    pub position: usize,
}

impl TargetToken<'_> {
    pub fn id(self) -> u32 {
        self.example.input_ids[self.position]
    }
}

/// The examples of each row of a batch, such as the two of a pair.
pub fn batch_rows(examples: &[Example]) -> impl Iterator<Item = &[Example]> {
    examples.chunk_by(|a, b| a.batch_row == b.batch_row)
}

/// A field of an objective that is only fed to its program, and so is left out of comparisons.
#[derive(Clone, Default)]
pub struct Fed<T>(pub T);

impl<T> PartialEq for Fed<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// `PartialEq` for trait objects. The engine reuses a compiled program for an equal objective.
pub trait DynEq: Any {
    fn dyn_eq(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> DynEq for T {
    fn dyn_eq(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl PartialEq for dyn Objective {
    fn eq(&self, other: &Self) -> bool {
        self.dyn_eq(other)
    }
}
