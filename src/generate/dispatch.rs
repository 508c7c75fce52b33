//! Spreads a generator's requests over the ranks of a mesh. Only the leader takes requests, and it
//! tells the other ranks when to step.
//!
//! A *replica* is a group of ranks that take the same requests, as a tensor-parallel group does.

use std::mem;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    generation_loop::GenerationLoop,
    params::SamplingParams,
    request::{Progress, Request, RequestId},
    sent_prompt::SentPrompt,
};
use crate::engine::Engine;

/// A server would otherwise keep a program for each mix of tokens and image patches that it has met.
pub(super) const MAX_PROGRAMS: usize = 256;

/// What a replica must do before its next step.
#[derive(Default, Serialize, Deserialize)]
struct Orders {
    added: Vec<(RequestId, SentRequest)>,
    cancelled: Vec<RequestId>,
}

/// One rank's engine and loop, and on the leader the orders for every replica.
pub struct Dispatcher {
    pub engine: Engine,
    pub generation: GenerationLoop,
    orders: Vec<Orders>,
    /// Whether a step has begun and not ended, in which case the other ranks are not listening.
    is_mid_step: bool,
}

impl Dispatcher {
    pub fn new(engine: Engine, generation: GenerationLoop) -> Self {
        let replicas = engine.model.mesh.batch_group().size;
        Self {
            engine,
            generation,
            orders: (0..replicas).map(|_| Orders::default()).collect(),
            is_mid_step: false,
        }
    }

    pub fn replicas(&self) -> usize {
        self.orders.len()
    }

    pub fn add(&mut self, replica: usize, id: RequestId, request: Request) {
        if self.others().any(|rank| self.replica_of(rank) == replica) {
            self.orders[replica].added.push((id, (&request).into()));
        }
        if replica == self.replica_of(self.engine.world.rank()) {
            self.generation.add(&self.engine, id, request);
        }
    }

    pub fn cancel(&mut self, replica: usize, id: RequestId) {
        self.orders[replica].cancelled.push(id);
        self.generation.cancel(id);
    }

    /// Has every rank step, and returns the new parts of all replicas' answers.
    pub fn step(&mut self) -> Result<Vec<Progress>> {
        ensure!(!self.is_mid_step, "an earlier step of the generator failed");
        self.is_mid_step = true;
        let orders = Vec::from_iter(self.orders.iter_mut().map(mem::take));
        for rank in self.others() {
            let message = serde_json::to_vec(&Some(&orders[self.replica_of(rank)]))?;
            self.engine.world.send(rank, &message);
        }
        let mut parts = self.step_own()?;
        for rank in self.others().filter(|&rank| self.reports(rank)) {
            let message = self.engine.world.receive(rank)?;
            parts.append(&mut serde_json::from_slice(&message)?);
        }
        self.is_mid_step = false;
        Ok(parts)
    }

    /// Steps whenever the leader says, until the leader's dispatcher is dropped.
    pub fn follow(&mut self) -> Result<()> {
        let world = self.engine.world.clone();
        loop {
            // A server may wait for its next request for any length of time.
            let message = world.without_timeout(|| world.receive(world.leader()))?;
            let Some(orders) = serde_json::from_slice::<Option<Orders>>(&message)? else {
                return Ok(());
            };
            for (id, request) in orders.added {
                self.generation.add(&self.engine, id, request.try_into()?);
            }
            (orders.cancelled.into_iter()).for_each(|id| self.generation.cancel(id));
            let parts = self.step_own()?;
            if self.reports(world.rank()) {
                world.send(world.leader(), &serde_json::to_vec(&parts)?);
            }
        }
    }

    fn step_own(&mut self) -> Result<Vec<Progress>> {
        self.engine.limit_programs(MAX_PROGRAMS)?;
        Ok(self.generation.step(&mut self.engine)?.unwrap_or_default())
    }

    /// Every rank but the leader.
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let leader = self.engine.world.leader();
        (0..self.engine.world.size()).filter(move |&rank| rank != leader)
    }

    fn replica_of(&self, rank: usize) -> usize {
        self.engine.model.mesh.batch_group().index(rank)
    }

    /// Whether a rank sends the leader its replica's answers.
    fn reports(&self, rank: usize) -> bool {
        self.engine.model.mesh.example_group().index(rank) == 0
            && self.replica_of(rank) != self.replica_of(self.engine.world.leader())
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        if self.engine.world.is_leader() && !self.is_mid_step {
            (self.others()).for_each(|rank| self.engine.world.send(rank, b"null"));
        }
    }
}

/// A request as JSON can carry it.
#[derive(Serialize, Deserialize)]
struct SentRequest {
    prompt: SentPrompt,
    params: SamplingParams,
    model: usize,
    scored: usize,
}

impl From<&Request> for SentRequest {
    fn from(request: &Request) -> Self {
        Self {
            prompt: (&request.prompt).into(),
            params: request.params.clone(),
            model: request.model,
            scored: request.scored,
        }
    }
}

impl TryFrom<SentRequest> for Request {
    type Error = anyhow::Error;

    fn try_from(sent: SentRequest) -> Result<Self> {
        Ok(Self {
            prompt: sent.prompt.try_into()?,
            params: sent.params,
            model: sent.model,
            scored: sent.scored,
        })
    }
}
