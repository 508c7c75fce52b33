//! CPU kernels: vectorised for the instruction set found at run time, and threaded on the
//! current rayon pool.
//!
//! Work is split by the number of threads alone, never by timing, so results are bitwise reproducible.

pub mod activation;
pub mod adamw;
pub mod adamw_8bit;
#[cfg(target_arch = "x86_64")]
mod amx;
pub mod attention;
pub mod blockwise;
pub mod causal_conv;
pub mod clamp;
pub mod elementwise;
pub mod embedding;
mod float;
pub mod gated_delta_rule;
pub mod int8;
mod lanes;
pub mod linear_cross_entropy;
pub mod linear_divergence;
pub mod matmul;
mod matrix;
pub mod norm;
mod parallel;
pub mod recurrence;
pub mod rope;
pub mod sample;
mod scratch;

pub use float::Float;
pub(crate) use float::with_element;
pub use lanes::{Element, instruction_set};
pub use matrix::{Matrix, MatrixMut};
pub use parallel::stay_awake;
