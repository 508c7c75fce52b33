//! Tuned kernels over raw buffers. They know nothing of the graph.

pub mod cpu;
#[cfg(any(feature = "cuda", test))]
pub mod cuda;
