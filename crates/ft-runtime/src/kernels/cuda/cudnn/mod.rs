//! cuDNN's fused attention, for the masks that it can express.
//!
//! [`Sequences`] recognises such a mask in a micro-batch's spans. [`FusedAttention`] then describes
//! the op as a cuDNN graph, in plain data, and the driver has cuDNN compile and run that.

mod attention;
mod backward;
#[cfg(any(test, feature = "cuda"))]
mod describe;
#[cfg(any(test, feature = "cuda"))]
mod ffi;
mod forward;
mod graph;
#[cfg(feature = "cuda")]
mod library;
#[cfg(any(test, feature = "cuda"))]
mod plan;
mod sequences;
#[cfg(test)]
mod tests;

pub use attention::{FusedAttention, is_supported};
pub use graph::{
    Binding, Call, Element, Graph, Operation, Pointwise, Storage, TensorId, TensorLayout,
};
#[cfg(feature = "cuda")]
pub use library::Cudnn;
pub use sequences::Sequences;
