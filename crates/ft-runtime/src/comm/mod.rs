//! Communication between ranks: the rendezvous, messages, collectives, and the detection of a lost rank.
//!
//! Every rank keeps one TCP connection to a [`Coordinator`] on node 0, which relays messages and listens
//! for heartbeats. A [`World`] is a rank's end of that connection, like a `torch.distributed` process
//! group. NCCL and PJRT use it only to set up their own collectives. On the CPU it carries the collectives
//! too, which is meant for debugging.

mod collectives;
mod coordinator;
mod failure;
mod handshake;
mod inbox;
mod link;
mod membership;
#[cfg(feature = "cuda")]
mod nccl;
mod nccl_log;
mod service;
#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

pub use collectives::run_collective;
pub use coordinator::Coordinator;
pub use failure::{FailureCause, JobFailure};
pub use handshake::Secret;
pub use link::Channel;
#[cfg(feature = "cuda")]
pub use nccl::Nccl;
pub use nccl_log::log_nccl_to;
pub use service::Service;
pub use world::{RankInfo, World};

/// What the coordinator and every rank must agree on before the rendezvous.
#[derive(Clone)]
pub struct JobConfig {
    /// The world size: the number of ranks.
    pub size: usize,
    /// Only processes that hold this secret may join.
    pub secret: Secret,
    pub timeouts: Timeouts,
}

/// How long the job waits for a rank before it fails.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The limit for a rank that sends no heartbeat: the `heartbeat_timeout` setting.
    pub heartbeat: Duration,
    /// The limit for a rank that has not joined, or that is alive but keeps the others waiting in a
    /// collective: the `ddp_timeout` setting.
    pub collective: Duration,
}

impl Timeouts {
    fn heartbeat_interval(self) -> Duration {
        (self.heartbeat / 8).min(Duration::from_secs(1))
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_secs(60),
            collective: Duration::from_secs(1800),
        }
    }
}

/// Locks a mutex even if a thread panicked while holding it, since the other ranks must still learn of the
/// failure.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    (mutex.lock()).unwrap_or_else(std::sync::PoisonError::into_inner)
}
