//! Loads a checkpoint onto the ranks of any mesh.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use safetensors::View;

use super::Checkpoint;
use ft_graph::Mesh;
use ft_models::{nn::Parameter, optim::Optimizer};
use ft_runtime::{backend::Backend, comm::World};

/// Gives every rank its shards of the `trainable` weights and, if an optimiser is given, of its
/// state. Every rank must call it, and only the leader has the `checkpoint`.
///
/// A rank that sees the same files reads its own shards. The leader sends the other ranks theirs.
pub fn restore<'a>(
    trainable: impl Iterator<Item = &'a Parameter>,
    mesh: Mesh,
    backend: &mut dyn Backend,
    world: &World,
    checkpoint: Option<&Checkpoint>,
    optimizer: Option<&dyn Optimizer>,
) -> Result<()> {
    let location =
        world.broadcast_object(|| checkpoint.context("rank 0 has no checkpoint")?.location())?;
    let shared = checkpoint
        .is_none()
        .then(|| location.open(world.rank()))
        .flatten();
    let files = checkpoint.map(Checkpoint::tensors).or(shared.as_ref());
    let has_files = world.all_gather_object(files.is_some())?;
    let receivers = Vec::from_iter((0..world.size()).filter(|&rank| !has_files[rank]));

    for parameter in trainable {
        let sharding = parameter.sharding(mesh);
        let slots = optimizer.iter().flat_map(|it| it.slots(parameter, mesh));
        let slots = slots.map(|slot| (slot.name, slot.sharding.local()));
        let held = [(parameter.name.clone(), sharding.local())]
            .into_iter()
            .chain(slots);
        let Some(files) = files else {
            for (name, shape) in held {
                let bytes = world.receive(world.leader())?;
                backend.put(
                    &name,
                    Tensor::from_raw_buffer(&bytes, shape.dtype, &shape.dims, &Device::Cpu)?,
                )?;
            }
            continue;
        };
        let read = |rank| {
            let slots = optimizer
                .map(|it| it.restore(parameter, mesh, rank, files))
                .transpose()?;
            anyhow::Ok(
                [
                    vec![files.weight(&parameter.name, &sharding, rank)?],
                    slots.unwrap_or_default(),
                ]
                .concat(),
            )
        };
        for &rank in receivers.iter().filter(|_| world.is_leader()) {
            (read(rank)?.iter()).for_each(|shard| world.send(rank, &shard.data()));
        }
        for ((name, _), shard) in held.zip(read(world.rank())?) {
            backend.put(&name, shard)?;
        }
    }
    // The leader may remove the files only after every rank has read them.
    world.barrier()
}
