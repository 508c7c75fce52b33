//! The reasons for which every rank stops at the same point, so that a checkpoint can be saved.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use ft_runtime::comm::World;

/// An error that all ranks raise together, and that leaves the weights and optimiser state intact.
#[derive(Debug, Serialize, Deserialize)]
pub enum Halt {
    /// A signal arrived, or the library's caller set the stop flag.
    StopRequested,
    /// Some rank cannot read its rows.
    UnreadableData { cause: String, is_bad_config: bool },
    /// A reward raised an error, took too long, or returned something that is no reward.
    RewardFailed { cause: String, is_bad_config: bool },
}

impl Halt {
    /// Fails on every rank with the lowest rank's reason to halt, if any rank has one.
    pub fn all_reduce(world: &World, own: Option<Self>) -> Result<()> {
        let first = world.all_reduce_object(own, |all| Ok(all.into_iter().flatten().next()))?;
        first.map_or(Ok(()), |halt: Self| Err(halt.into()))
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::StopRequested => f.write_str("the run was asked to stop"),
            Self::UnreadableData { cause, .. } | Self::RewardFailed { cause, .. } => {
                f.write_str(cause)
            }
        }
    }
}

impl std::error::Error for Halt {}
