//! Starts a child process for each of a node's ranks, and makes sure that none outlives the supervisor.
//!
//! A rank reads its [`RankSpec`] from standard input, where no other user can see the job's secret. Any
//! further line asks the rank to stop, and the end of input means that the supervisor has died.

use std::{
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use log::LevelFilter;
use serde::{Deserialize, Serialize};
use signal_hook::iterator::Signals;

use super::{
    exit::{self, Reported},
    rank,
    signals::{STOPPING_MESSAGE, StopSignal, forces_exit, stop_signals},
    work::Work,
};
use crate::{
    config::{Settings, Sources},
    report::limit_thread,
};
use ft_runtime::comm::{Coordinator, JobConfig, RankInfo, Secret};

/// The hidden command that runs [`supervised_rank`].
pub const RANK_COMMAND: &str = "rank";
const POLL: Duration = Duration::from_millis(20);
/// Ranks that are still running this long after a failure are killed.
const KILL_AFTER: Duration = rank::GRACE.saturating_add(Duration::from_secs(1));

/// Everything that a child process needs to run as a rank.
#[derive(Serialize, Deserialize)]
struct RankSpec<W> {
    work: W,
    /// The resolved settings, as YAML.
    settings: String,
    secret: String,
    size: usize,
    info: RankInfo,
    is_first: bool,
}

/// A rank's child process, which is killed on drop.
struct RankProcess {
    rank: usize,
    process: Child,
    status: Option<ExitStatus>,
}

impl RankProcess {
    fn start(spec: &RankSpec<&impl Work>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let rank = spec.info.rank;
        command.args([RANK_COMMAND, &rank.to_string()]);
        let mut child = Self {
            rank,
            process: command.stdin(Stdio::piped()).spawn()?,
            status: None,
        };
        child.send_line(&serde_json::to_string(spec)?);
        Ok(child)
    }

    /// Writes a line to the rank's standard input. A failed write means that the rank has exited, which the
    /// supervisor's loop notices.
    fn send_line(&mut self, line: &str) {
        if let Some(input) = &mut self.process.stdin {
            let _ = writeln!(input, "{line}");
        }
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs these ranks as child processes until they exit. Each prints its own results and errors.
pub fn supervise(
    work: &impl Work,
    settings: &Settings,
    ranks: Vec<RankInfo>,
    size: usize,
    secret: &str,
    coordinator: Option<&Coordinator>,
) -> Result<()> {
    let mut signals = Signals::new(stop_signals())?;
    let mut children = Vec::new();
    for info in ranks {
        let (rank, spec) = (
            info.rank,
            RankSpec {
                work,
                settings: settings.to_yaml()?,
                secret: secret.into(),
                size,
                info,
                is_first: children.is_empty(),
            },
        );
        children
            .push(RankProcess::start(&spec).with_context(|| format!("cannot start rank {rank}"))?);
    }

    let (mut signalled, mut failed) = (None, None);
    while children.iter().any(|child| child.status.is_none()) {
        thread::sleep(POLL);
        for signal in signals.pending() {
            let status = 128 + signal as u8;
            match signalled {
                Some(_) if forces_exit(signal) => return Err(Reported(status).into()),
                Some(_) => continue,
                None => signalled = Some(status),
            }
            if work.resumes() {
                log::info!("{STOPPING_MESSAGE}");
            }
            children
                .iter_mut()
                .for_each(|child| child.send_line("stop"));
        }
        for child in children.iter_mut().filter(|child| child.status.is_none()) {
            child.status = child.process.try_wait()?;
            let signal = child.status.and_then(|status| status.signal());
            if let Some(signal) = signal.filter(|_| signalled.is_none()) {
                let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
                let hint = match signal {
                    signal_hook::consts::SIGKILL => ", as happens when memory runs out",
                    _ => "",
                };
                log::error!("rank {} was ended by {name}{hint}", child.rank);
            }
        }
        let failure = coordinator.and_then(Coordinator::failure);
        let is_failing = failure.is_some()
            || (children.iter()).any(|child| child.status.is_some_and(|status| !status.success()));
        if is_failing && failed.get_or_insert_with(Instant::now).elapsed() > KILL_AFTER {
            // If no rank has exited, all are frozen and none has logged the failure, so the supervisor
            // does.
            let is_unreported = children.iter().all(|child| child.status.is_none());
            failure
                .iter()
                .filter(|_| is_unreported)
                .for_each(|failure| rank::log_failure(work, failure));
            break;
        }
    }
    match status(&children, signalled) {
        0 => Ok(()),
        status => Err(Reported(status).into()),
    }
}

/// Combines the ranks' exit statuses into the node's.
fn status(children: &[RankProcess], signalled: Option<u8>) -> u8 {
    let statuses = || children.iter().filter_map(|child| child.status);
    let has = |code: u8| statuses().any(|status| status.code() == Some(code.into()));
    let was_stopped = |signal: &i32| {
        has(128 + *signal as u8)
            || (signalled.is_some() && statuses().any(|status| status.signal() == Some(*signal)))
    };
    if statuses().filter(ExitStatus::success).count() == children.len() {
        0
    } else if has(exit::BAD_CONFIG) {
        exit::BAD_CONFIG
    } else if stop_signals().iter().any(was_stopped) {
        signalled.unwrap_or(exit::INTERRUPTED)
    } else {
        exit::FAILED
    }
}

/// The entry point of a child process: works as the rank that standard input describes. Only rank 0
/// returns an output.
pub fn supervised_rank<W: Work>() -> Result<Option<W::Output>> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let spec: RankSpec<W> = serde_json::from_str(&line)
        .context("this command is for ft's own use: start ranks with `ft train --devices N`")?;
    let stop = Arc::new(StopSignal::supervised());
    let heard = stop.clone();
    thread::spawn(move || {
        (io::stdin().lines().map_while(Result::ok)).for_each(|_| heard.request());
        std::process::exit(exit::FAILED.into());
    });

    // The supervisor has already logged any warnings about the settings.
    limit_thread(LevelFilter::Error);
    let settings = Sources::new()
        .yaml("the supervisor's settings", &spec.settings)?
        .resolve_without_data()?;
    limit_thread(LevelFilter::max());
    let job = JobConfig {
        size: spec.size,
        secret: Secret::new(&spec.secret),
        timeouts: settings.timeouts(),
    };
    rank::run_in_job(&spec.work, settings, &spec.info, &job, &stop, spec.is_first)
}
