//! How the ranks of a mesh generate together.
//!
//! Ranks that take different examples continue different prompts. Programs hold collectives, so all
//! ranks still run the same passes with the same shapes, and a rank with no prompt left runs padding.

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
    let most: Vec<usize> = engine.world.all_reduce_object(own.to_vec(), |ranks| {
        let most = |place: usize| {
            ranks
                .iter()
                .map(|it: &Vec<usize>| it[place])
                .fold(0, usize::max)
        };
        Ok((0..N).map(most).collect())
    })?;
    Ok(std::array::from_fn(|place| most[place]))
}

/// Has the first of the ranks with the same prompts `sample` for them all, since ranks whose logits
/// differ in the last bit could pick different tokens.
pub(super) fn sample_once(
    engine: &Engine,
    sample: impl FnOnce() -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let Engine { world, model, .. } = engine;
    let members = Vec::from_iter(model.mesh.example_group().members(world.rank()));
    if members[0] != world.rank() {
        return Ok(serde_json::from_slice(&world.receive(members[0])?)?);
    }
    let tokens = sample()?;
    for &member in &members[1..] {
        world.send(member, &serde_json::to_vec(&tokens)?);
    }
    Ok(tokens)
}
