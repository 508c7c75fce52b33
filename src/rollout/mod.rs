//! Where GRPO, RLOO and distillation get their examples: from the model that they train.
//!
//! | Module | Job |
//! |---|---|
//! | `source` | Gives each step its completions, and samples a generation batch when the last is used up |
//! | `held_out` | Measures the model on completions of the held-out prompts |
//! | `collector` | Has one batch sampled, rewarded and assessed by the objective, for both of those |
//! | `sampler` | Turns TRL's sampling keys into requests to the generation engine |
//! | `buffer` | A generation batch while steps use it, and its form in a checkpoint |
//! | `schedule` | Which completions a step takes, and which replica holds each |

mod buffer;
mod collector;
mod held_out;
mod sampler;
mod schedule;
mod source;

pub use collector::{Collector, open_rewards};
pub use held_out::HeldOut;
#[cfg(test)]
pub use sampler::CompletionSampler;
pub use schedule::GenerationSchedule;
pub use source::RolloutSource;
