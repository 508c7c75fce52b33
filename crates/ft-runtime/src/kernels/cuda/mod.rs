//! Kernels for NVIDIA GPUs, and the steps that launch them.
//!
//! The kernels are the CUDA C++ in `source/`, which NVRTC compiles for the GPU at hand on first use. The
//! functions here turn an op on device addresses into [`Step`]s: launches, library calls and copies, as
//! plain data. A [`Driver`] executes them, on a GPU or, in tests, on an emulator.

mod arguments;
pub mod attention;
#[cfg(feature = "cuda")]
mod blas;
pub mod blockwise;
pub mod causal_conv;
mod chip;
#[cfg(feature = "cuda")]
mod compiler;
pub mod cudnn;
#[cfg(feature = "cuda")]
mod device;
mod driver;
pub mod elementwise;
#[cfg(any(test, feature = "emulator"))]
pub mod emulator;
pub mod gated_delta_rule;
pub mod linear_cross_entropy;
pub mod linear_divergence;
mod matmul;
mod module;
pub mod norm;
#[cfg(any(test, feature = "cuda"))]
mod nvrtc;
pub mod optimizer;
pub mod paged_attention;
pub mod quantized_matmul;
pub mod rows;
pub mod sample;
#[cfg(feature = "cuda")]
mod staging;
mod step;
mod tiling;
#[cfg(feature = "cuda")]
mod transfers;
mod view;

pub use chip::GpuProperties;
#[cfg(feature = "cuda")]
pub use compiler::cache_folder;
#[cfg(feature = "cuda")]
pub use device::Cuda;
pub use driver::{CollectiveTransport, Driver};
pub use matmul::{Matmul, MatmulOperand};
pub use module::KernelModule;
pub use step::{CollectiveCall, Launch, Memcpy, Step, Steps, Transfer};
pub use view::View;
