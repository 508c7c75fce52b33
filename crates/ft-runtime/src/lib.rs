//! Runs graphs: kernels, collectives, backends, and the choice of a device.

pub mod backend;
pub mod comm;
pub mod device;
#[cfg(any(test, feature = "cuda"))]
mod dynamic_library;
pub mod kernels;
