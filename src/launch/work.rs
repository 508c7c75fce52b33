//! What the ranks of a job do.

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

use super::{exit::Reported, signals::StopSignal};
use crate::{
    config::Settings,
    train::{Interrupted, Outcome, Trainer},
};
use ft_runtime::comm::World;

/// The work of every rank in a job. A supervisor sends it to its ranks' processes as JSON.
pub trait Work: Serialize + DeserializeOwned + Sync {
    /// What the leader returns.
    type Output: Send;

    /// Whether the work saves a checkpoint when it is stopped, and goes on from there.
    fn resumes(&self) -> bool;

    /// Does one rank's part. Until the work arms `stop`, a signal simply ends the process.
    fn run(&self, settings: Settings, world: &World, stop: &StopSignal) -> Result<Self::Output>;
}

/// Trains as one rank, until the run is over or a signal stops it.
pub fn train(settings: Settings, world: &World, stop: &StopSignal) -> Result<Outcome> {
    let trainer = Trainer::on(settings, world.clone())?;
    trainer.stop_when(stop.arm()?).run().map_err(|error| {
        if !error.is::<Interrupted>() {
            return error;
        }
        log::info!("{error}");
        // The exit status is not 0, so that neither a scheduler nor `&&` takes the run for finished.
        Reported(stop.status()).into()
    })
}
