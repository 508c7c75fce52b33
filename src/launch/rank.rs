//! Runs one rank, in a process or a thread: joins the job, does its work, and exits when the job fails.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError::Timeout},
    thread,
    time::Duration,
};

use anyhow::Result;
use log::LevelFilter;

use super::{
    consistency,
    exit::{self, Reported},
    signals::StopSignal,
    work::Work,
};
use crate::{config::Settings, report::limit_thread};
use ft_runtime::comm::{FailureCause, JobConfig, JobFailure, RankInfo, World};

/// How long a rank has to stop cleanly after the job has failed, before its process is ended.
pub const GRACE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(100);

/// Joins the job and works as one of its ranks. Only rank 0 returns an output. `is_first` marks the one
/// rank on this machine that reports a failure to join.
pub fn run_in_job<W: Work>(
    work: &W,
    settings: Settings,
    info: &RankInfo,
    job: &JobConfig,
    stop: &StopSignal,
    is_first: bool,
) -> Result<Option<W::Output>> {
    if !is_first {
        limit_thread(LevelFilter::Error);
    }
    // A rank that is refused for a bad config reports that itself, since the refusal ends the job and the
    // first rank may connect too late to hear of it.
    let world = World::join(info, job).map_err(|error| match exit::status(&error) {
        status if !is_first && status != exit::BAD_CONFIG => Reported(status).into(),
        _ => error,
    })?;
    if world.local_rank() > 0 {
        limit_thread(LevelFilter::Error);
    } else if !world.is_leader() {
        let (rank, size) = (world.rank(), world.size());
        log::info!("This node has joined, from rank {rank} of {size}. Rank 0 has the log");
        limit_thread(LevelFilter::Warn);
    }
    let ended = thread::scope(|scope| {
        let (_running, ends) = mpsc::channel();
        scope.spawn(|| exit_on_failure(work, &world, ends));
        consistency::check(&world, &settings)?;
        work.run(settings, &world, stop)
    });
    match ended {
        Ok(output) => Ok(world.is_leader().then_some(output)),
        Err(error) if error.is::<Reported>() => Err(error),
        Err(error) => Err(report(work, &world, &world.fail(exit::cause(&error), &error)).into()),
    }
}

/// Exits the process if the job fails while this rank cannot react, because it is in a long kernel or is
/// the rank that hangs.
fn exit_on_failure(work: &impl Work, world: &World, ends: Receiver<()>) {
    while ends.recv_timeout(POLL) == Err(Timeout) {
        if let Some(failure) = world.failure()
            && ends.recv_timeout(GRACE) == Err(Timeout)
        {
            std::process::exit(report(work, world, &failure).0.into());
        }
    }
}

/// Logs the failure from one rank on each node, skipping the rank that was lost.
fn report(work: &impl Work, world: &World, failure: &JobFailure) -> Reported {
    let lost = failure.rank.filter(|_| failure.cause == FailureCause::Lost);
    let reporter = world.local_launch_ranks().find(|&rank| Some(rank) != lost);
    if reporter.is_none_or(|rank| rank == world.launch_rank()) {
        log_failure(work, failure);
    }
    Reported(exit::status(&failure.clone().into()))
}

pub fn log_failure(work: &impl Work, failure: &JobFailure) {
    match failure.cause {
        FailureCause::Lost if work.resumes() => {
            log::error!("{failure}. The same command goes on from the newest checkpoint")
        }
        _ => log::error!("{failure}"),
    }
}
