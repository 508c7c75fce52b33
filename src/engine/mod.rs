//! Holds a model on a backend, cuts batches into micro-batches, and compiles and runs the programs
//! that training, evaluation and generation share.

mod adapter;
pub mod context;
mod executor;
mod flops;
mod halt;
mod kv_budget;
pub mod local_batch;
pub mod micro_batch;
mod profile;
pub mod programs;
pub mod sharded_state;
pub mod streaming;
mod trace;

pub use executor::Engine;
pub use flops::{Flops, inner_dim, measure_peak};
pub use halt::Halt;
pub use kv_budget::{BLOCK_ROWS, KvBudget, KvCost, held_out_rows_at_once};
pub use profile::Profile;
