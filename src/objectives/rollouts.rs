//! The records that an objective is given about the model's own completions.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::metrics::BatchSizes;
pub use crate::checkpoint::PolicyState;
use ft_data::{Example, Label};

/// A sampled completion, with all that a step needs to learn from it.
#[derive(Clone, Debug)]
pub struct Rollout {
    /// The prompt, then the completion with its stop token. The loss mask marks the completion, or
    /// nothing if it is truncated and masked.
    ///
    /// `id` is the completion's index among all ranks' completions: in the generation batch while
    /// that is scored, and in the step when a step takes it. The index decides which of TRL's forward
    /// passes it belongs to. Neighbours with one `batch_row` share their prompt.
    pub example: Example,
    pub experience: Experience,
}

impl Rollout {
    /// The completion's index among all ranks' completions.
    pub fn index(&self) -> usize {
        self.example.id as usize
    }

    /// The example without its row of data, which would be sent to every rank with its results.
    pub fn unlabelled(&self) -> Example {
        Example {
            label: Label::None,
            ..self.example.clone()
        }
    }
}

/// What is found out about a completion once, however many steps then train on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Experience {
    /// The sum of the entropies that the sampler measured at the completion's tokens, if it did.
    pub sampled_entropy: Option<f32>,
    pub advantage: f32,
    /// Each token's log-probability under the weights that sampled it. It is `None` if no update
    /// comes between sampling and the completion's last use, or if nothing reads it.
    pub old_log_probs: Option<Vec<f32>>,
    /// Each token's log-probability under the reference model. It is `None` if the loss has no KL
    /// term, or if the reference model's are the old log-probabilities.
    pub reference_log_probs: Option<Vec<f32>>,
    /// The mean number of tokens that the loss mask keeps, over the generation batch.
    pub mean_length: f64,
}

/// One rank's view of a generation batch.
pub struct GenerationBatch<'a> {
    /// This rank's completions.
    pub rollouts: &'a mut [Rollout],
    /// All ranks' rewards, by completion and then by function. Each group is adjacent.
    pub rewards: &'a [Vec<Option<f64>>],
    pub reward_names: &'a [String],
    /// The number of completions of each prompt.
    pub num_generations: usize,
    pub is_training: bool,
}

/// What every rank learns about a whole generation batch.
#[derive(Clone, Debug, Default)]
pub struct Assessment {
    /// Each completion's advantage, or nothing if the objective has no rewards.
    pub advantages: Vec<f64>,
    /// Metrics of the rewards, under TRL's names. One that is undefined is left out.
    pub metrics: Vec<(String, f64)>,
}

/// The results of a forward-only pass for one completion, with an element for each of its targets.
#[derive(Clone, Debug, Default)]
pub struct TokenScores {
    pub log_probs: Vec<f32>,
    pub entropies: Vec<f32>,
}

/// The model that a forward-only pass runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScoredBy {
    Policy,
    Reference,
}

/// What an objective can ask of the engine before a step. All ranks must make the same calls.
pub trait ForwardPasses {
    /// The results for each of this rank's `examples`, with the logits divided by `temperature`.
    fn token_scores(
        &mut self,
        model: ScoredBy,
        temperature: f64,
        examples: &[Example],
    ) -> Result<Vec<TokenScores>>;

    /// The final hidden states of the teacher with this index, by the id of each of this rank's
    /// `examples`, with a row for each target.
    fn teacher_states(
        &mut self,
        index: usize,
        examples: &[Example],
    ) -> Result<HashMap<u64, Tensor>>;

    /// Sums figures about each rank's examples over the ranks, counting each example once.
    fn sum_over_ranks(&self, own: &[f64]) -> Result<Vec<f64>>;

    /// Whether the policy gives the reference model's results, since no update has changed it yet.
    fn is_at_reference(&self) -> bool;
}

/// One rank's view of the completions of an optimiser step, or of one held-out batch.
pub struct RolloutStep<'a> {
    pub rollouts: &'a [Rollout],
    pub sizes: BatchSizes,
    pub state: PolicyState,
    pub is_training: bool,
}
