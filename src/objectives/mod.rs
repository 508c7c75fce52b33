//! What a run optimises. Each loss is one file that implements [`Objective`].

mod advantages;
mod classify;
mod completions;
mod distillation;
mod dpo;
mod dpo_batch;
mod dpo_loss;
mod expr;
mod forward;
mod grpo;
mod grpo_entropy;
mod grpo_loss;
mod hidden_states;
mod kto;
mod log_probs;
mod metrics;
mod objective;
mod policy_gradient;
mod predictions;
mod reward;
mod rloo;
mod rollouts;
mod scores;
mod sequences;
mod sft;
mod token_scores;

use std::sync::Arc;

pub use forward::ForwardPass;
pub use hidden_states::HiddenStates;
pub use metrics::{BatchSizes, ExampleSums, MetricSums, TOKEN_ACCURACY, count_targets};
pub use objective::{Objective, ReferenceBatch, StepWork, TargetToken, batch_rows};
pub use predictions::{predicted_labels, targets};
pub use rollouts::{
    Assessment, Experience, ForwardPasses, GenerationBatch, PolicyState, Rollout, RolloutStep,
    ScoredBy, TokenScores,
};
pub use scores::Scores;
pub use sft::Sft;
pub use token_scores::PerTokenScores;

use crate::{
    config::{Settings, TrainerKind},
    load::Model,
};
use ft_data::ProblemType;

/// The objective that the settings describe. A classifier's depends on the `model`'s labels.
pub(crate) fn from_settings(settings: &Settings, model: &Model) -> Arc<dyn Objective> {
    match settings.trainer {
        TrainerKind::Dpo => Arc::new(dpo::Dpo::new(settings)),
        TrainerKind::Kto => Arc::new(kto::Kto::new(settings)),
        TrainerKind::Grpo => Arc::new(grpo::Grpo::new(settings)),
        TrainerKind::Rloo => Arc::new(rloo::Rloo::new(settings)),
        TrainerKind::Reward => Arc::new(reward::Reward {
            center_rewards_coefficient: settings.center_rewards_coefficient.unwrap_or(0.0),
        }),
        // A plan that has not read the data has no labels, and every problem type costs the same.
        TrainerKind::Classify => Arc::new(classify::Classify {
            problem_type: (model.labels.as_ref())
                .map_or(ProblemType::SingleLabel, |it| it.problem_type),
            num_labels: model.decoder.config.num_labels.unwrap_or_default(),
            label_smoothing: settings.label_smoothing_factor,
        }),
        TrainerKind::Distillation => Arc::new(distillation::Distillation::new(settings, model)),
        TrainerKind::Sft => Arc::new(Sft {
            label_smoothing: settings.label_smoothing_factor as f32,
        }),
    }
}
