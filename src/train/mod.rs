//! A training run, from its settings to its result.
//!
//! [`Trainer`] has `setup` prepare the run, and then hands over to the loop. A step passes through
//! three types, on every rank:
//!
//! | Type | Job |
//! |---|---|
//! | `TrainLoop` | Decides when to log, evaluate, save and stop |
//! | `Learner` | Accumulates the gradients of the micro-batches, and applies the optimiser |
//! | `Engine` | Compiles the programs, and runs them on the backend |
//!
//! The loop's `StepSource` gives the learner a batch of the data, or the model's own completions.
//!
//! Between steps the loop uses a `Validator` to measure the model, a `Saver` to write checkpoints
//! and, on rank 0, a `Reporter` to write logs.

mod balance;
mod date;
mod learner;
mod outcome;
mod overview;
mod planning;
mod push;
mod quantization_check;
mod reference;
mod reporter;
mod rows;
mod run_inputs;
mod saver;
mod setup;
mod step_source;
#[cfg(test)]
mod tests;
mod train_loop;
mod trainer;
mod validator;

pub use outcome::{Interrupted, Outcome};
pub use trainer::Trainer;
