//! Holds a model on a backend, cuts batches into micro-batches, and compiles and runs the programs
//! that training, evaluation and generation share.

mod adapter;
mod batch_shape;
pub mod context;
mod executor;
pub mod flops;
mod guest;
mod halt;
mod kv_budget;
pub mod local_batch;
pub mod micro_batch;
pub mod packed_tokens;
pub mod packing;
mod profile;
pub mod programs;
mod reference;
mod rollout_scoring;
mod scoring;
pub mod sharded_state;
pub mod streaming;
mod teacher;
mod trace;
mod trainer_flops;

pub use executor::Engine;
pub use flops::{inner_dim, measure_peak};
pub use guest::GuestEngine;
pub use halt::Halt;
pub use kv_budget::{BLOCK_ROWS, KvBudget, KvCost, held_out_rows_at_once};
pub use profile::Profile;
pub use reference::ReferenceKind;
pub use scoring::Scoring;
pub use trainer_flops::{PassFlops, TrainerFlops};
