//! A rank's handle on its job: its number, messages to other ranks, collectives on objects, and a shared
//! key-value store.

use std::{
    net::{Ipv4Addr, TcpListener, TcpStream, ToSocketAddrs},
    sync::atomic::{AtomicUsize, Ordering},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Coordinator, FailureCause, JobConfig, JobFailure, Secret, Service, Timeouts,
    inbox::{Inbox, InboxContents},
    link::{CHUNK_BYTES, Channel, Frame, JoinRequest, Link},
    lock,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// The identity that the launcher gives a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub rank: usize,
    /// The number of the rank's machine. Ranks with the same node share cores, memory and downloads.
    pub node: usize,
    /// The coordinator's `host:port`.
    pub coordinator: String,
}

/// A rank's connection to the others. Clones share it, and the rank leaves when the last is dropped.
///
/// A method that waits for another rank returns the job's [`JobFailure`] as soon as there is one.
#[derive(Clone)]
pub struct World {
    connection: Arc<RankConnection>,
    rank: usize,
    /// For each rank, the number that it joined with. The coordinator and failures use those numbers even
    /// after [`Self::renumber`].
    launch_ranks: Arc<[usize]>,
    /// The node of each rank, indexed by launch rank.
    nodes: Arc<[usize]>,
    channel: Channel,
}

struct RankConnection {
    inbox: Arc<Inbox>,
    /// `None` in a job of one rank.
    link: Option<Arc<Link>>,
    collective_bytes: AtomicUsize,
    timeouts: Timeouts,
    collective_time: Mutex<Duration>,
}

impl Drop for RankConnection {
    fn drop(&mut self) {
        self.inbox.change(|contents| contents.has_left = true);
        match &self.link {
            Some(link) if thread::panicking() => link.close(),
            Some(link) => link.send(&Frame::Goodbye, &[]),
            None => {}
        }
    }
}

impl World {
    /// A job of one rank, which needs no socket and no thread.
    pub fn alone() -> Self {
        Self::linked(0, None, Timeouts::default())
    }

    fn linked(rank: usize, link: Option<Arc<Link>>, timeouts: Timeouts) -> Self {
        let inbox = Arc::default();
        Self {
            connection: Arc::new(RankConnection {
                collective_bytes: AtomicUsize::new(0),
                inbox,
                link,
                timeouts,
                collective_time: Mutex::default(),
            }),
            rank,
            launch_ranks: [0].into(),
            nodes: [0].into(),
            channel: Channel::Main,
        }
    }

    /// The rendezvous: joins a job and waits until all its ranks have. It retries while the coordinator is
    /// not up or its host name does not resolve.
    pub fn join(info: &RankInfo, job: &JobConfig) -> Result<Self> {
        let link = Arc::new(Link::to_coordinator(
            connect(&info.coordinator, job)?,
            job.timeouts,
        )?);
        let request = JoinRequest {
            rank: info.rank,
            size: job.size,
            node: info.node,
            host: sysinfo::System::host_name().unwrap_or_else(|_| format!("node {}", info.node)),
        };
        link.send(&Frame::Hello(request), &[]);
        let mut world = Self::linked(info.rank, Some(link.clone()), job.timeouts);
        let interval = job.timeouts.heartbeat_interval();
        (world.connection.inbox).spawn_threads(&link, &info.coordinator, interval)?;
        world.nodes = world.wait(|contents| contents.nodes.take())?.into();
        world.launch_ranks = (0..job.size).collect();
        Ok(world)
    }

    /// Runs `work` on `size` threads of this process, as the ranks of one job, and returns their results by
    /// rank.
    pub fn on_threads<T: Send>(
        size: usize,
        work: impl Fn(Self) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        Self::on_threads_of_nodes(1, size, work)
    }

    /// As [`Self::on_threads`], with ranks that take themselves to be on several machines.
    pub fn on_threads_of_nodes<T: Send>(
        nodes: usize,
        ranks_per_node: usize,
        work: impl Fn(Self) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let size = nodes * ranks_per_node;
        let job = JobConfig {
            size,
            secret: Secret::new(&Secret::random_text()),
            timeouts: Timeouts::default(),
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let coordinator = Coordinator::start(listener, job.clone())?;
        let run_rank = |rank| {
            let info = RankInfo {
                rank,
                node: rank / ranks_per_node,
                coordinator: coordinator.address().to_string(),
            };
            let world = Self::join(&info, &job)?;
            work(world.clone()).map_err(|error| world.fail(FailureCause::Error, &error).into())
        };
        thread::scope(|scope| {
            let ranks: Vec<_> = (0..size)
                .map(|rank| scope.spawn(move || run_rank(rank)))
                .collect();
            let ended: Vec<_> = ranks.into_iter().map(|rank| rank.join()).collect();
            (ended.into_iter())
                .map(|ended| ended.map_err(|_| anyhow!("a rank's thread panicked"))?)
                .collect()
        })
    }

    /// Renumbers the ranks to follow how their devices are wired: `order[new] = old`. Every rank must call
    /// it with the same order. The [leader](Self::leader) is renumbered too.
    pub fn renumber(&mut self, order: &[usize]) -> Result<()> {
        let is_whole =
            order.len() == self.size() && (0..self.size()).all(|old| order.contains(&old));
        let rank = order.iter().position(|&old| old == self.rank);
        self.rank = (rank.filter(|_| is_whole))
            .with_context(|| format!("{order:?} is no order of {} ranks", self.size()))?;
        self.launch_ranks = order.iter().map(|&old| self.launch_ranks[old]).collect();
        Ok(())
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// Whether this is the rank that joined as rank 0, which alone writes the run's folder.
    pub fn is_leader(&self) -> bool {
        self.launch_rank() == 0
    }

    /// The leader's number, which is 0 unless the ranks were [renumbered](Self::renumber).
    pub fn leader(&self) -> usize {
        (self
            .launch_ranks
            .iter()
            .position(|&launch_rank| launch_rank == 0))
        .expect("a job has a rank 0")
    }

    /// The number of this rank's machine, from 0.
    pub fn node(&self) -> usize {
        self.nodes[self.launch_rank()]
    }

    /// The number that this rank joined with, which [`Self::renumber`] does not change.
    pub fn launch_rank(&self) -> usize {
        self.launch_ranks[self.rank]
    }

    /// The launch ranks on this machine, in ascending order.
    pub fn local_launch_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&launch_rank| self.nodes[launch_rank] == self.node())
    }

    /// This rank's index among the ranks on its machine.
    pub fn local_rank(&self) -> usize {
        self.local_launch_ranks()
            .filter(|&launch_rank| launch_rank < self.launch_rank())
            .count()
    }

    /// The number of machines, if each has as many ranks as the others.
    pub fn even_nodes(&self) -> Option<usize> {
        let sizes = Vec::from_iter(self.nodes.chunk_by(PartialEq::eq).map(<[usize]>::len));
        sizes
            .iter()
            .all(|&size| size == sizes[0])
            .then_some(sizes.len())
    }

    /// The number of ranks on this machine.
    pub fn local_size(&self) -> usize {
        self.local_launch_ranks().count()
    }

    /// A handle for another thread, whose messages do not mix with this handle's.
    pub fn on_channel(&self, channel: Channel) -> Self {
        Self {
            channel,
            ..self.clone()
        }
    }

    /// Sends a part of a collective's tensor, and counts it if it leaves this rank.
    pub(super) fn send_tensor(&self, peer: usize, bytes: &[u8]) {
        let leaving = if peer == self.rank { 0 } else { bytes.len() };
        self.connection
            .collective_bytes
            .fetch_add(leaving, Ordering::Relaxed);
        self.send(peer, bytes);
    }

    /// The bytes that collectives on the CPU have had this rank send to others.
    pub fn collective_bytes(&self) -> usize {
        self.connection.collective_bytes.load(Ordering::Relaxed)
    }

    /// Sends a message to a rank, without waiting for that rank to receive it.
    pub fn send(&self, peer: usize, message: &[u8]) {
        let (peer, channel) = (self.launch_ranks[peer], self.channel);
        let Some(link) = self
            .connection
            .link
            .as_ref()
            .filter(|_| peer != self.launch_rank())
        else {
            return self
                .connection
                .inbox
                .deliver(peer, channel, message.to_vec());
        };
        link.send_message(peer, channel, message);
    }

    /// Starts answering other ranks' requests with `answer`, on a thread, until this rank leaves. Every
    /// rank must start the same services in the same order, and none may leave while another still calls.
    pub fn serve(&self, answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) -> Result<Service> {
        let (inbox, mut id) = (self.connection.inbox.clone(), 0);
        inbox.change(|contents| {
            (id, contents.services) = (contents.services, contents.services + 1)
        });
        let service = Service {
            id,
            inbox,
            link: (self.connection.link.clone()).context("a lone rank has no one to serve")?,
            launch_ranks: self.launch_ranks.clone(),
            turn: Mutex::default(),
        };
        service.answer_with(answer).map(|()| service)
    }

    /// Waits for the next message from a rank.
    pub fn receive(&self, peer: usize) -> Result<Vec<u8>> {
        let sender = (self.launch_ranks[peer], self.channel);
        self.wait(|contents| contents.messages.get_mut(&sender)?.pop_front())
    }

    /// Gathers every rank's value on the leader, which runs `reduce` on them in rank order, and broadcasts
    /// the result. Every rank must call it. Values travel as JSON, so they cannot hold NaN.
    pub fn all_reduce_object<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        value: T,
        reduce: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<R> {
        const OUT_OF_STEP: &str = "the ranks are out of step";
        let leader = self.leader();
        if !self.is_leader() {
            self.send(leader, &serde_json::to_vec(&value)?);
            return serde_json::from_slice(&self.receive(leader)?).context(OUT_OF_STEP);
        }
        let others = || (0..self.size()).filter(|&rank| rank != leader);
        let receive = |rank| serde_json::from_slice(&self.receive(rank)?).context(OUT_OF_STEP);
        let mut values = others().map(receive).collect::<Result<Vec<T>>>()?;
        values.insert(leader, value);
        let decision = reduce(values)?;
        let message = serde_json::to_vec(&decision)?;
        others().for_each(|rank| self.send(rank, &message));
        Ok(decision)
    }

    /// Returns every rank's value, in rank order. Every rank must call it.
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.all_reduce_object(value, Ok)
    }

    /// Runs `find` on the leader alone, and returns its result on every rank.
    pub fn broadcast_object<T: Serialize + DeserializeOwned>(
        &self,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.all_reduce_object((), |_| find())
    }

    /// Runs `work` on each node's first rank, and then on the other ranks, so that each node downloads a
    /// file only once.
    pub fn local_main_process_first<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.local_rank() > 0 {
            return self.barrier().and_then(|()| work());
        }
        let result = work()?;
        self.barrier().map(|()| result)
    }

    /// Waits until every rank has reached this barrier.
    pub fn barrier(&self) -> Result<()> {
        self.all_reduce_object((), |_| Ok(()))
    }

    /// The total time that this rank has spent in [`run_collective`](super::run_collective).
    pub fn collective_time(&self) -> Duration {
        *lock(&self.connection.collective_time)
    }

    pub(super) fn add_collective_time(&self, time: Duration) {
        *lock(&self.connection.collective_time) += time;
    }

    /// Sets a key in the store that all ranks share. The value must be small.
    pub fn store_set(&self, key: &str, value: &[u8]) -> Result<()> {
        ensure!(
            value.len() <= 16 * CHUNK_BYTES,
            "{key} is too large to publish"
        );
        match &self.connection.link {
            Some(link) => link.send(&Frame::Put(key.into()), value),
            None => (self.connection.inbox)
                .change(|contents| drop(contents.store.insert(key.into(), value.into()))),
        }
        Ok(())
    }

    /// Waits until some rank has [set](Self::store_set) this key, and returns its value.
    pub fn store_get(&self, key: &str) -> Result<Vec<u8>> {
        self.wait(|contents| contents.store.get(key).cloned())
    }

    /// Like [`Self::store_get`], but returns `None` if the key is still unset after `limit`.
    pub fn store_get_within(&self, key: &str, limit: Duration) -> Result<Option<Vec<u8>>> {
        let inbox = &self.connection.inbox;
        Ok(inbox.wait(limit, |contents| contents.store.get(key).cloned())?)
    }

    fn wait<T>(&self, take: impl FnMut(&mut InboxContents) -> Option<T>) -> Result<T> {
        let found = self.with_timeout(|| self.connection.inbox.wait(Duration::MAX, take))?;
        found.context("the wait for another rank ended")
    }

    /// Marks `work` as a wait for other ranks, such as a device's collective. If it outlasts `ddp_timeout`,
    /// the job fails and the error names the ranks that are not waiting.
    pub fn with_timeout<T>(&self, work: impl FnOnce() -> T) -> T {
        let inbox = &self.connection.inbox;
        inbox.change(|contents| {
            contents.waiting += 1;
            contents.waits += 1;
        });
        let result = work();
        inbox.change(|contents| contents.waiting -= 1);
        result
    }

    /// Exempts `work`, such as a download or a save, from `ddp_timeout`. The other ranks wait for as long
    /// as this rank's heartbeats go on.
    pub fn without_timeout<T>(&self, work: impl FnOnce() -> T) -> T {
        (self.connection.inbox).change(|contents| contents.without_timeout += 1);
        let result = work();
        (self.connection.inbox).change(|contents| contents.without_timeout -= 1);
        result
    }

    /// The failure that has ended the job, if any. This is cheap enough to poll.
    pub fn failure(&self) -> Option<JobFailure> {
        self.failure_within(Duration::ZERO)
    }

    /// Waits up to `limit` for the job to fail, and returns the failure.
    pub fn failure_within(&self, limit: Duration) -> Option<JobFailure> {
        self.connection.inbox.wait(limit, |_| None::<()>).err()
    }

    /// Fails the whole job. Returns the failure that all ranks receive, which is another rank's if that
    /// came first.
    pub fn fail(&self, cause: FailureCause, error: &anyhow::Error) -> JobFailure {
        let own = JobFailure {
            rank: Some(self.launch_rank()),
            cause,
            message: format!("{error:#}"),
        };
        let told = self.connection.link.as_ref().and_then(|link| {
            link.send(&Frame::Failed(own.clone()), &[]);
            self.failure_within(self.connection.timeouts.heartbeat)
        });
        told.unwrap_or(own)
    }
}

/// Connects to the coordinator, retrying with backoff. The host name is resolved on every attempt, since a
/// pod's DNS entry may appear late.
fn connect(address: &str, job: &JobConfig) -> Result<TcpStream> {
    let attempt = || {
        let mut failed = std::io::Error::other("the name has no address");
        for address in address.to_socket_addrs()? {
            match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
                Ok(stream) => {
                    return Ok(job
                        .secret
                        .authenticate_coordinator(&stream)?
                        .then_some(stream));
                }
                Err(error) => failed = error,
            }
        }
        Err(failed)
    };
    let (began, mut pause) = (Instant::now(), Duration::from_millis(10));
    let mut has_logged = false;
    loop {
        let error = match attempt() {
            Ok(Some(stream)) => return Ok(stream),
            Ok(None) => bail!(
                "the job at {address} has another secret: give all nodes the same FT_JOB_SECRET"
            ),
            Err(error) => error,
        };
        ensure!(
            began.elapsed() < job.timeouts.collective,
            "rank 0's node, at {address}, did not answer within {} s (ddp_timeout): {error}",
            job.timeouts.collective.as_secs_f64()
        );
        if began.elapsed() > CONNECT_TIMEOUT && !std::mem::replace(&mut has_logged, true) {
            log::info!("Waiting for rank 0's node, at {address}: {error}");
        }
        thread::sleep(pause);
        pause = MAX_BACKOFF.min(2 * pause);
    }
}
