//! The leader's requests to the other ranks, while it saves or opens a checkpoint.
//!
//! The leader decides everything, and the other ranks [`serve`] it until it has finished. A rank that
//! fails replies with its error, so that the leader can clean up and name the cause.

use anyhow::{Result, bail};
use serde::{Serialize, de::DeserializeOwned};

use ft_runtime::comm::World;

/// The last byte of a reply that holds an answer. Any other reply holds an error's text.
const ANSWERED: u8 = 1;

/// On the leader, runs `work` while the other ranks [`serve`], and then releases them.
pub(super) fn lead<T>(world: &World, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let ended = world.without_timeout(work);
    let others = (0..world.size()).filter(|&rank| rank != world.rank());
    others.for_each(|rank| world.send(rank, &[]));
    ended
}

/// On every rank but the leader, answers the leader's requests until it has finished.
pub(super) fn serve<Q: DeserializeOwned>(
    world: &World,
    answer: impl Fn(Q) -> Result<Vec<u8>>,
) -> Result<()> {
    loop {
        let request = world.receive(world.leader())?;
        if request.is_empty() {
            return Ok(());
        }
        let (mut reply, tag) = match answer(serde_json::from_slice(&request)?) {
            Ok(bytes) => (bytes, ANSWERED),
            Err(error) => (format!("{error:#}").into_bytes(), 0),
        };
        reply.push(tag);
        world.send(world.leader(), &reply);
    }
}

/// Has these ranks work on their requests at the same time, and waits for them all. If the leader is
/// among them, it answers its own request with `answer`.
pub(super) fn ask<Q: Serialize>(
    world: &World,
    requests: Vec<(usize, Q)>,
    answer: impl Fn(Q) -> Result<Vec<u8>>,
) -> Result<Vec<Result<Vec<u8>>>> {
    let (ranks, mut own) = (Vec::from_iter(requests.iter().map(|it| it.0)), None);
    for (rank, request) in requests {
        match rank == world.rank() {
            true => own = Some(request),
            false => world.send(rank, &serde_json::to_vec(&request)?),
        }
    }
    let mut own = own.map(answer);
    let reply = |rank| match own.take_if(|_| rank == world.rank()) {
        Some(own) => Ok(own),
        None => Ok(unwrap(rank, world.receive(rank)?)),
    };
    ranks.into_iter().map(reply).collect()
}

fn unwrap(rank: usize, mut reply: Vec<u8>) -> Result<Vec<u8>> {
    match reply.pop() {
        Some(ANSWERED) => Ok(reply),
        _ => bail!("on rank {rank}, {}", String::from_utf8_lossy(&reply)),
    }
}
