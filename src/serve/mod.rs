//! An HTTP server with OpenAI's API, over the generation engine.
//!
//! A request passes `access` and `capacity` in `routes`. On a thread of a small pool, `chat` or
//! `completions` then turns it into the engine's requests. `worker` runs the engine on the calling
//! thread, and `response` writes the answers as they come.

mod access;
mod capacity;
mod chat;
mod choice;
mod completions;
mod connections;
mod error;
mod fields;
mod logprobs;
mod messages;
mod options;
mod response;
mod routes;
mod worker;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::time::timeout;

use crate::checkpoint::PromptFormat;
use crate::config::Settings;
use crate::generate::Generator;
use crate::launch::StopSignal;
pub use access::{ApiKey, KEY_VARIABLE};
use capacity::Capacity;
use ft_config::BadConfig;
use ft_runtime::comm::World;
use routes::Server;
use worker::{Worker, WorkerHandle};

/// How long the requests under way may go on after a stop signal.
const GRACE: Duration = Duration::from_secs(10);
/// How long their clients then have to receive the error.
const LAST_WRITES: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);
const STOPPING_MESSAGE: &str = "Finishing the requests under way. A second signal exits at once";

/// The threads that parse and tokenise requests and decode their images.
const PREPARERS: usize = 4;
/// The connections beyond one for each sequence, on which refusals and probes are answered.
const SPARE_CONNECTIONS: usize = 1024;

/// What to serve besides `model_name_or_path`, and how.
#[derive(Serialize, Deserialize)]
pub struct ServeConfig {
    /// Further adapters of the same base model, or that base.
    pub other_models: Vec<String>,
    pub host: String,
    pub port: u16,
    pub key: Option<ApiKey>,
    /// The sequences that may wait, beyond those that the engine runs at once.
    pub max_queue: usize,
    pub max_body_bytes: usize,
}

impl ServeConfig {
    /// The address to listen on, which must be loopback unless there is a key.
    pub fn address(&self) -> Result<SocketAddr> {
        let host = self.host.trim_matches(['[', ']']);
        let found = (host, self.port).to_socket_addrs();
        // Of the addresses of a name such as `localhost`, the IPv4 one suits the most clients.
        let address = found
            .ok()
            .and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        let address = address.with_context(|| {
            format!("--host {host} is not an address or a known name: give one such as 127.0.0.1")
        })?;
        ensure!(
            address.ip().is_loopback() || self.key.is_some(),
            "--host {host} is open to other machines, so it needs an API key: set {KEY_VARIABLE}, \
             or leave out --host"
        );
        Ok(address)
    }

    /// Serves as one rank, until a stop signal. The leader gives `on_ready` the API's base URL.
    pub fn serve(
        &self,
        settings: &Settings,
        world: &World,
        stop: &StopSignal,
        on_ready: impl FnOnce(&str) -> Result<()>,
    ) -> Result<()> {
        // The port is taken before the model loads, so that a busy one is reported at once.
        let listener = world.is_leader().then(|| listen(self.address()?));
        let listener = listener.transpose().map_err(BadConfig::mark)?;
        let generator = Generator::on(settings, &self.other_models, world.clone())?;
        let stopping = stop.arm_with(STOPPING_MESSAGE)?;
        let Some(listener) = listener else {
            return generator.follow();
        };
        for model in generator.models() {
            let format = model.prompt_format()?;
            if format != PromptFormat::Chat {
                log::info!("{} is given a chat's message {format}", model.name);
            }
        }

        let sequences = generator.max_num_seqs().saturating_add(self.max_queue);
        let models = generator.models().to_vec();
        let (worker, handle) = Worker::new(generator);
        let router = routes::router(Server {
            models,
            worker: handle.clone(),
            capacity: Capacity::new(sequences, self.max_body_bytes),
            preparers: tokio::sync::Semaphore::new(PREPARERS).into(),
            max_body_bytes: self.max_body_bytes,
            key: self.key.clone(),
            host: self.host.clone(),
            started: jiff::Timestamp::now().as_second(),
        });
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .max_blocking_threads(PREPARERS)
            // The tokenizer caches words for each thread, which would keep growing in one that lasts.
            .thread_keep_alive(Duration::ZERO)
            .enable_all()
            .build()?;
        let address = listener.local_addr()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let limit = sequences.saturating_add(SPARE_CONNECTIONS);
        let open = connections::accept(listener, router, limit, raised(stopping.clone()));
        let http = runtime.spawn(async move { drain(open.await, handle).await });
        log::info!("Serving OpenAI's API on {address}. Ctrl-C stops it");
        let ended = on_ready(&base_url(address)).and_then(move |()| worker.run());
        stopping.store(true, SeqCst);
        runtime.block_on(http)?;
        runtime.shutdown_background();
        ended
    }
}

/// Listens with a longer backlog than the standard library's 128, which a burst of clients overflows.
fn listen(address: SocketAddr) -> Result<std::net::TcpListener> {
    let listen = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        std::io::Result::Ok(socket.into())
    };
    listen().with_context(|| format!("cannot listen on {address}: change --port or --host"))
}

/// The URL at which a client on this machine reaches the API.
fn base_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    format!("http://{address}/v1")
}

async fn raised(flag: Arc<AtomicBool>) {
    while !flag.load(SeqCst) {
        tokio::time::sleep(POLL).await;
    }
}

/// Lets the `open` connections finish their responses, and stops the worker.
async fn drain(mut open: tokio::task::JoinSet<()>, worker: WorkerHandle) {
    for time in [GRACE, LAST_WRITES] {
        let _ = timeout(time, async { while open.join_next().await.is_some() {} }).await;
        worker.stop();
    }
}
