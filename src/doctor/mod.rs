//! Health checks: of this machine and its kernels, and of the links between a job's devices.

mod benchmark;
mod diagnosis;
mod finding;
mod links;
mod machine;
mod measurements;
mod nccl_log;
#[cfg(test)]
mod tests;

pub use diagnosis::diagnose;
pub use finding::Finding;
pub use links::measure_links;
pub use machine::check_machine;
