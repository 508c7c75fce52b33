//! The small messages by which the ranks of a mesh generate together.

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

use crate::engine::Engine;

/// Joins the ranks' shares of a list in order, and gives the list to `reduce` on the leader. Every rank
/// must call it, and gets the result.
pub fn gather<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
    engine: &Engine,
    mut own: Vec<T>,
    reduce: impl FnOnce(Vec<T>) -> Result<R>,
) -> Result<R> {
    let Engine { world, model, .. } = engine;
    if model.mesh.example_group().index(world.rank()) > 0 {
        own.clear();
    }
    world.all_reduce_object(own, |shares| reduce(shares.into_iter().flatten().collect()))
}

/// Joins the ranks' shares of a list in order, on every rank.
pub fn all_gather<T: Serialize + DeserializeOwned>(engine: &Engine, own: Vec<T>) -> Result<Vec<T>> {
    gather(engine, own, Ok)
}

/// The largest of the ranks' values in each place.
pub(super) fn all_reduce_max<const N: usize>(
    engine: &Engine,
    own: [usize; N],
) -> Result<[usize; N]> {
    all_reduce(engine, own, usize::max)
}

/// The smallest of the ranks' values in each place.
pub(super) fn all_reduce_min<const N: usize>(
    engine: &Engine,
    own: [usize; N],
) -> Result<[usize; N]> {
    all_reduce(engine, own, usize::min)
}

fn all_reduce<const N: usize>(
    engine: &Engine,
    own: [usize; N],
    op: fn(usize, usize) -> usize,
) -> Result<[usize; N]> {
    let reduced: Vec<usize> = engine.world.all_reduce_object(own.to_vec(), |ranks| {
        let place = |at: usize| ranks.iter().map(|it| it[at]).fold(own[at], op);
        Ok((0..N).map(place).collect())
    })?;
    Ok(std::array::from_fn(|place| reduced[place]))
}

/// The value of the first of the ranks that have the same requests.
pub(super) fn from_first_of_group<T: Serialize + DeserializeOwned>(
    engine: &Engine,
    own: T,
) -> Result<T> {
    let Engine { world, model, .. } = engine;
    let members = Vec::from_iter(model.mesh.example_group().members(world.rank()));
    if members[0] != world.rank() {
        return Ok(serde_json::from_slice(&world.receive(members[0])?)?);
    }
    for &member in &members[1..] {
        world.send(member, &serde_json::to_vec(&own)?);
    }
    Ok(own)
}
