//! Graph transformations. A training program goes through these in order:
//! [`fuse_cross_entropy`], [`shard`], [`gather_context`], [`unroll_prefixes`], [`differentiate`],
//! [`drop_repeated_forward`], [`fuse`], [`recompute`], [`offload`], [`gather_weights`] and
//! [`reduce_gradients`].
//!
//! Each backend then picks from the rest. [`schedule`] overlaps communication with computation,
//! [`fuse_norms`] and [`merge_projections`] form the GPU's larger kernels,
//! [`save_head_gradient`] shortens the CPU's backward pass, [`decompose`] expands
//! the ops that have no kernel, and a [`MemoryPlan`] assigns buffers.

mod context_parallel;
mod decompose;
mod derivatives;
mod differentiate;
mod drop_repeated_forward;
mod fuse;
mod fuse_cross_entropy;
mod fuse_norms;
mod gather_weights;
mod memory;
mod merge_projections;
mod offload;
mod pack_weights;
mod prune;
mod recompute;
mod reduce_gradients;
mod save_head_gradient;
mod schedule;
mod sequence_parallel;
mod shard;
mod shared_prefix;
mod sibling_matmuls;
mod token_mixing;

pub use context_parallel::{CONTEXT_ROWS, context_chunks, gather_context};
pub use decompose::decompose;
pub use differentiate::{Variable, differentiate};
pub use drop_repeated_forward::drop_repeated_forward;
pub use fuse::fuse;
pub use fuse_cross_entropy::fuse_cross_entropy;
pub use fuse_norms::fuse_norms;
pub use gather_weights::{ShardedWeight, gather_weights};
pub use memory::{BufferId, InPlace, MemoryPlan, awaited_at, last_mentions};
pub use merge_projections::merge_projections;
pub use offload::offload;
pub use pack_weights::{PackedWeight, WeightPacker};
pub use prune::prune;
pub use recompute::{recompute, recompute_nested};
pub use reduce_gradients::{StepPosition, local_sum, reduce_gradients};
pub use save_head_gradient::save_head_gradient;
pub use schedule::{overlapped_transfers, schedule};
pub use shard::shard;
pub use shared_prefix::{unroll_prefixes, unrolled_feed};
