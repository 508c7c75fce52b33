//! The tuned backend for NVIDIA GPUs.
//!
//! A graph is rewritten for the kernels (`prepare`), laid out in memory (`layout`) and lowered to a
//! list of steps (`executable`). A program's first run issues the steps one by one, and later runs
//! replay them as CUDA graphs (`piecewise`). Runs are asynchronous: none waits for the device.

mod attention;
mod backend;
mod bound;
mod executable;
mod inspect;
mod layout;
mod lazy_zero_grad;
mod lower;
mod operands;
mod optimizer;
mod piecewise;
mod prepare;
mod recurrent;
mod self_test;
mod store;
#[cfg(test)]
mod tests;
mod views;

pub use backend::{Gpu, SelfTestReport, untuned, workspace_bytes};
pub use self_test::self_test;
