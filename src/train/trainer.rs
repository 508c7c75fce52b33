//! The library's entry point for training.

use std::sync::{Arc, atomic::AtomicBool};

use anyhow::{Result, ensure};

use super::{
    outcome::{Interrupted, Outcome},
    push,
    setup::{self, PreparedRun},
};
use crate::config::Settings;
use ft_runtime::comm::World;

/// A run that has been checked and loaded, and is ready to train.
pub struct Trainer {
    run: PreparedRun,
    world: World,
    stop: Arc<AtomicBool>,
}

impl Trainer {
    /// Claims the output folder, prepares the data, plans memory and loads the weights, resuming
    /// from a checkpoint if the folder has one. Every fault that can be found before the first step
    /// is found here, cheapest check first.
    pub fn new(settings: Settings) -> Result<Self> {
        ensure!(
            settings.devices_on_each(1)?.is_none_or(|count| count == 1),
            "a `Trainer` drives one device: remove `nproc_per_node` and `num_processes`, or use `ft train`"
        );
        Self::on(settings, World::alone())
    }

    /// Like [`new`](Self::new), for one rank of a distributed job. Every rank must call it with the
    /// same settings, and then [`run`](Self::run). A rank that meets an error must pass it to
    /// [`World::fail`].
    pub fn on(settings: Settings, mut world: World) -> Result<Self> {
        Ok(Self {
            run: setup::prepare(settings, &mut world)?,
            world,
            stop: Arc::default(),
        })
    }

    /// Once `flag` is set, the run finishes its step or abandons its evaluation, saves a checkpoint
    /// and fails with [`Interrupted`]. The library handles no signal itself: set the flag from a handler.
    pub fn stop_when(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop: flag, ..self }
    }

    /// Trains, and saves the result. No rank returns before the result is saved.
    pub fn run(self) -> Result<Outcome> {
        let ended = match self.run {
            PreparedRun::Ready(train_loop) => train_loop.run(self.stop),
            PreparedRun::Finished(run, steps) => {
                let (settings, folder) = *run;
                log::info!(
                    "The run in {} is already finished, after {steps} steps. For a new one, name another output_dir",
                    settings.output_dir.display()
                );
                if let Some(folder) = folder.filter(|_| settings.push_to_hub) {
                    self.world.without_timeout(|| {
                        folder.result().fetch()?;
                        push::result(&settings, &folder)
                    })?;
                }
                Ok(Outcome {
                    trainer: settings.trainer,
                    output_dir: settings.output_dir,
                    steps,
                    was_finished: true,
                    ..Outcome::default()
                })
            }
        };
        // After any other error, the other ranks may never reach a barrier.
        if (ended.as_ref().err()).is_none_or(|error| error.is::<Interrupted>()) {
            self.world.barrier()?;
        }
        ended
    }
}
