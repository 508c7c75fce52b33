//! Replaces `cuda.rs` in a build without the `cuda` feature. Every function fails and says how to get that
//! feature.

use anyhow::{Result, bail};

use super::Backend;
use crate::comm::World;
use ft_graph::Mesh;

pub fn count() -> Result<usize> {
    bail!(
        "this build of ft has no CUDA. Install the CUDA toolkit and NCCL, then ft with `cargo install --features cuda`"
    )
}

pub fn reference(_: &World) -> Result<Box<dyn Backend>> {
    count().map(|_| unreachable!("there is no GPU"))
}

pub fn tuned(world: &World, _: Mesh, _: bool) -> Result<Box<dyn Backend>> {
    reference(world)
}

pub fn unchecked() -> Result<(Box<dyn Backend>, String)> {
    count().map(|_| unreachable!("there is no GPU"))
}
