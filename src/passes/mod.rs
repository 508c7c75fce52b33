//! Transformations of a graph. A training program goes through them in this order:
//! [`differentiate`], [`fuse`], [`recompute`], [`prune`]. A backend then [`decompose`]s the ops
//! that it has no kernel for and makes a [`MemoryPlan`].

mod decompose;
mod derivatives;
mod differentiate;
mod fuse;
mod memory;
mod prune;
mod recompute;
#[cfg(test)]
mod tests;

pub use decompose::decompose;
pub use differentiate::{Variable, differentiate};
pub use fuse::fuse;
pub use memory::{Carry, MemoryPlan, Place, awaited_at, last_uses};
pub use prune::prune;
pub use recompute::recompute;
