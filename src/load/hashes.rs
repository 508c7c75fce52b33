//! Hashes every byte of a local base and of an adapter, as the ranks load their shards of them.

use std::collections::HashMap;

use anyhow::{Result, anyhow, ensure};

use super::model::Model;
use crate::checkpoint::WeightHashes;
use ft_config::BadConfig;
use ft_graph::Sharding;
use ft_hub::Weights;
use ft_runtime::comm::World;

/// Sums the partial hashes of the ranks that hold one model between them. Each data-parallel
/// replica has read its own files, and all must agree.
pub(super) fn whole_hash(weights: &Weights, model: &Model, world: &World) -> Result<String> {
    let ranks = model.mesh.model_group().size;
    let partials = world.all_gather_object(partial_hash(weights, model, world.rank() % ranks)?)?;
    let sum = |group: &[u64]| group.iter().copied().fold(0, u64::wrapping_add);
    let sums = Vec::from_iter(partials.chunks(ranks).map(sum));
    let differing = sums.iter().position(|&sum| sum != sums[0]).unwrap_or(0);
    ensure!(
        differing == 0,
        BadConfig::mark(anyhow!(
            "rank {} has read other weights than rank 0: give every node the same files",
            differing * ranks
        ))
    );
    Ok(WeightHashes::text(sums[0]))
}

/// A rank's partial hash. It covers the elements that no lower rank holds too, and on rank 0 also
/// the stored elements that no rank holds.
fn partial_hash(weights: &Weights, model: &Model, rank: usize) -> Result<u64> {
    let parameters = model.decoder.parameters.iter();
    // Every replica hashes the whole model, so that nodes with different files are noticed.
    let sharding = |it| Sharding {
        over_data: false,
        ..model.sharding(it)
    };
    let shardings: HashMap<_, _> = parameters.map(|it| (&*it.name, sharding(it))).collect();
    weights.hash(|name| {
        let sharding = shardings.get(name);
        let held = sharding.filter(|sharding| sharding.is_first_holder(rank));
        let runs = held
            .into_iter()
            .flat_map(|sharding| sharding.segments(rank));
        let unheld = sharding.map_or(0, |sharding| sharding.whole.elements())..usize::MAX;
        let ranges = runs.map(|run| run.whole);
        ranges.chain((rank == 0).then_some(unheld)).collect()
    })
}
