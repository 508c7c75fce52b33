//! Runs this machine's ranks of a job, on threads or in child processes.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    ops::Range,
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};

use super::{
    environment::{ClusterEnv, ProcessRole},
    exit::Reported,
    rank, secret,
    signals::StopSignal,
    supervisor, variable,
    work::Work,
};
use crate::config::Settings;
use ft_config::BadConfig;
use ft_runtime::comm::{Coordinator, JobConfig, RankInfo, Secret, World};

/// A guard against a mistyped `--devices`: far more than any machine has, but too few processes to
/// overwhelm one.
const MAX_LOCAL_RANKS: usize = 256;

/// Whether a job's nodes are simulated on this machine or started by a launcher.
pub enum Nodes {
    /// This many simulated nodes, all on this machine.
    Local(usize),
    /// An external launcher has started this process as part of a job.
    Launched(ClusterEnv),
}

/// Does `work`, with a rank for each device. `asked` is the value of `--devices`, and `check` may refuse
/// the job's number of ranks before any is started.
///
/// Returns rank 0's output if it ran in this process. Otherwise rank 0's own process prints it.
pub fn run<W: Work>(
    work: &W,
    settings: &Settings,
    nodes: Nodes,
    asked: Option<usize>,
    check: impl FnOnce(usize) -> Result<()>,
) -> Result<Option<W::Output>> {
    let local = LocalRanks::new(settings, &nodes, asked)?;
    check(local.size).map_err(BadConfig::mark)?;
    if local.size == 1 {
        return (work.run(settings.clone(), &World::alone(), &StopSignal::default())).map(Some);
    }
    let (address, secret) = match &nodes {
        Nodes::Launched(cluster) if local.ranks.len() < local.size => {
            (cluster.coordinator.clone(), secret::of_job()?)
        }
        _ => (format!("{}:0", Ipv4Addr::LOCALHOST), Secret::random_text()),
    };
    let job = JobConfig {
        size: local.size,
        secret: Secret::new(&secret),
        timeouts: settings.timeouts(),
    };
    let coordinator =
        (local.ranks.start == 0).then(|| Coordinator::start(listen(&address)?, job.clone()));
    let coordinator = coordinator.transpose()?;
    let info = |rank| RankInfo {
        rank,
        node: match &nodes {
            // Simulated nodes share this machine's cores, memory and downloads, so they all count as node
            // 0.
            Nodes::Local(_) => 0,
            Nodes::Launched(cluster) => cluster.node,
        },
        coordinator: (coordinator.as_ref()).map_or(address.clone(), |it| it.address().to_string()),
    };
    let ranks: Vec<RankInfo> = local.ranks.clone().map(info).collect();
    if ranks.len() == 1 || local.single_process {
        return on_threads(work, settings, &ranks, &job);
    }
    supervisor::supervise(
        work,
        settings,
        ranks,
        local.size,
        &secret,
        coordinator.as_ref(),
    )
    .map(|()| None)
}

/// For a dry run: refuses a mesh that does not divide the job's devices. If the device count is only this
/// machine's default, it warns instead, since the settings may be meant for another machine.
pub fn check_mesh(settings: &Settings, nodes: &Nodes, asked: Option<usize>) -> Result<()> {
    let check = |size| {
        let replicas = settings
            .mesh(size)
            .map_err(BadConfig::mark)?
            .batch_group()
            .size;
        settings.for_whole_job(replicas).check_generation_batch()
    };
    let nodes = match nodes {
        Nodes::Local(nodes) => *nodes,
        Nodes::Launched(cluster) => match cluster.role {
            ProcessRole::Node => cluster.nodes,
            ProcessRole::Rank { size, .. } => return check(size),
        },
    };
    if let Some(each) = asked {
        return check(nodes.saturating_mul(each));
    }
    if let Ok(found) = settings.device().local_devices(None)
        && let Err(error) = check(nodes.saturating_mul(found.count))
    {
        log::warn!("on this machine, {error:#}");
    }
    Ok(())
}

/// The ranks that this process runs or supervises, out of `size` in the whole job.
struct LocalRanks {
    ranks: Range<usize>,
    size: usize,
    single_process: bool,
}

impl LocalRanks {
    fn new(settings: &Settings, nodes: &Nodes, asked: Option<usize>) -> Result<Self> {
        let (here, all) = match *nodes {
            Nodes::Local(nodes) => (0..nodes, nodes),
            Nodes::Launched(ClusterEnv {
                role: ProcessRole::Node,
                node,
                nodes,
                ..
            }) => (node..node + 1, nodes),
            Nodes::Launched(ClusterEnv {
                role: ProcessRole::Rank { rank, size },
                nodes,
                ..
            }) => {
                let asked = asked.unwrap_or(1);
                ensure!(
                    asked == 1 || asked.saturating_mul(nodes) == size,
                    BadConfig::mark(anyhow!(
                        "--devices {asked} contradicts the launcher, which started {size} ranks on {nodes} nodes: \
                         remove the flag, or the setting `nproc_per_node` or `num_processes`"
                    ))
                );
                return Ok(Self {
                    ranks: rank..rank + 1,
                    size,
                    single_process: false,
                });
            }
        };
        let found = settings.device().local_devices(asked)?;
        let local = here.len().saturating_mul(found.count);
        ensure!(
            (1..=MAX_LOCAL_RANKS).contains(&local),
            BadConfig::mark(anyhow!(
                "this machine would run {local} ranks, and the limit is {MAX_LOCAL_RANKS}: change --devices or --nodes"
            ))
        );
        Ok(Self {
            ranks: here.start * found.count..here.end * found.count,
            size: all * found.count,
            single_process: found.single_process,
        })
    }
}

/// Binds the coordinator's port: on loopback only if the address is a loopback one, and otherwise on every
/// interface.
fn listen(address: &str) -> Result<TcpListener> {
    let listen = || {
        let (host, port) = address.rsplit_once(':').context("it has no port")?;
        let port: u16 = port.parse()?;
        let own: Vec<SocketAddr> = match address.parse::<SocketAddr>() {
            Ok(own) if own.ip().is_loopback() => vec![own],
            _ if host == "localhost" => vec![(Ipv4Addr::LOCALHOST, port).into()],
            _ => vec![
                (Ipv6Addr::UNSPECIFIED, port).into(),
                (Ipv4Addr::UNSPECIFIED, port).into(),
            ],
        };
        anyhow::Ok(TcpListener::bind(&own[..])?)
    };
    listen().with_context(|| {
        format!(
            "cannot listen for the other ranks at {address}; name another port in {}",
            variable::COORDINATOR
        )
    })
}

fn on_threads<W: Work>(
    work: &W,
    settings: &Settings,
    ranks: &[RankInfo],
    job: &JobConfig,
) -> Result<Option<W::Output>> {
    let stop = &StopSignal::default();
    let run_rank = |info, is_first| {
        move || rank::run_in_job(work, settings.clone(), info, job, stop, is_first)
    };
    thread::scope(|scope| {
        let others = Vec::from_iter(
            ranks[1..]
                .iter()
                .map(|info| scope.spawn(run_rank(info, false))),
        );
        let mut ended = run_rank(&ranks[0], true)();
        for other in others {
            let other =
                (other.join()).unwrap_or_else(|_| Err(Reported(super::exit::FAILED).into()));
            ended = ended.and_then(|output| other.map(|_| output));
        }
        ended
    })
}
