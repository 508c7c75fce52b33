//! What the ranks on one host share: the PJRT client, the executables, and the joint launch of a program.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicI32, Ordering},
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};

use super::{
    PjrtOptions,
    api::{
        Client, Device, DeviceBuffer, DeviceDescription, DeviceEvent, KeyValueStore,
        LoadedExecutable, OptionValue, Plugin,
    },
    compiler::CompileJob,
    hlo::HloModule,
};
use crate::comm::World;
use ft_config::BadConfig;

/// A launched program's result buffers, and the event that signals that they are ready.
pub type Started = (Vec<DeviceBuffer>, DeviceEvent);

pub struct Host {
    client: Arc<Client>,
    pub platform: String,
    /// The device of each of the host's ranks, by local rank.
    pub devices: Vec<Device>,
    cache: Option<PathBuf>,
    executables: Mutex<HashMap<blake3::Hash, Arc<LoadedExecutable>>>,
    /// The launches of ranks that are waiting for the host's other ranks to reach the same program.
    pending: Mutex<Vec<PendingLaunch>>,
}

struct PendingLaunch {
    partition: usize,
    executable: Arc<LoadedExecutable>,
    arguments: Vec<Arc<DeviceBuffer>>,
    reply: Sender<Result<Started>>,
}

impl Host {
    /// Returns the `Host` that this machine's ranks share, which local rank 0 creates. Every rank of the
    /// job must call it.
    pub fn join(
        plugin: &'static Plugin,
        options: &PjrtOptions,
        world: &World,
    ) -> Result<Arc<Self>> {
        static HOSTS: Mutex<Vec<Weak<Host>>> = Mutex::new(Vec::new());
        let made = match world.local_rank() {
            0 => Some(Arc::new(Self::new(plugin, options, world)?)),
            _ => None,
        };
        let place = made.as_ref().map(|host| {
            let mut hosts = lock(&HOSTS);
            hosts.push(Arc::downgrade(host));
            hosts.len() - 1
        });
        let here = (world.node(), std::process::id());
        let places = world.all_gather_object((here, place))?;
        let place = places
            .into_iter()
            .find_map(|(there, place)| place.filter(|_| there == here));
        let host = place.and_then(|place| lock(&HOSTS).get(place)?.upgrade()).context(
            "with backend=pjrt one process drives all of a host's devices: start one on each host, not one for each device",
        )?;
        // The registry holds only a weak reference, so local rank 0 must keep the host alive until every
        // rank has its own.
        world.barrier()?;
        Ok(host)
    }

    fn new(plugin: &'static Plugin, options: &PjrtOptions, world: &World) -> Result<Self> {
        let (wanted, hosts) = (world.local_size(), world.size() / world.local_size());
        let mut settings = Vec::new();
        // Only the CUDA plugin is told which node it is on. libtpu reads that from its own environment
        // variables.
        if is_cuda(plugin)? {
            let place = [("node_id", world.node()), ("num_nodes", hosts)];
            settings
                .extend(place.map(|(name, number)| (name, OptionValue::Integer(number as i64))));
        }
        let is_one_of_several = wanted < world.size();
        let store = is_one_of_several.then(|| Box::new(world.clone()) as Box<dyn KeyValueStore>);
        let mut client = Client::new(plugin, &settings, store)
            .context("the PJRT plugin cannot open its devices")?;
        let platform = client.platform()?;
        if platform == "cpu" {
            ensure!(
                !is_one_of_several,
                BadConfig::mark(anyhow!(
                    "XLA's CPU plugin cannot span several nodes: use --devices alone, or backend=cpu"
                ))
            );
            if client.devices()?.len() < wanted {
                client = virtual_devices(plugin, wanted)?;
            }
        }
        let mut devices = client.devices()?;
        let found = devices.len();
        ensure!(
            found >= wanted,
            "--devices is {wanted}, but the PJRT plugin finds {found} on this host"
        );
        if found > wanted && platform != "cpu" {
            log::info!("Using {wanted} of this host's {found} devices (--devices)");
        }
        devices.truncate(wanted);
        Ok(Self {
            client,
            platform,
            devices,
            cache: options.cache.clone(),
            executables: Mutex::default(),
            pending: Mutex::default(),
        })
    }

    /// The module's executable for a mesh of these devices. The first rank to ask compiles it.
    pub fn executable(
        &self,
        module: &HloModule,
        mesh: &[DeviceDescription],
    ) -> Result<Arc<LoadedExecutable>> {
        let job = CompileJob::new(self.client.plugin, &self.platform, module, mesh)?;
        let mut executables = lock(&self.executables);
        if let Some(known) = executables.get(&job.key) {
            return Ok(known.clone());
        }
        let loaded = Arc::new(job.load(&self.client, self.cache.as_deref())?);
        executables.insert(job.key, loaded.clone());
        Ok(loaded)
    }

    /// Submits one rank's arguments for a program. The last rank to do so launches it on all the host's
    /// devices in one call, as plugins expect, and each rank then receives its results.
    pub fn start_together(
        &self,
        device: &Device,
        executable: &Arc<LoadedExecutable>,
        arguments: Vec<Arc<DeviceBuffer>>,
    ) -> Result<Receiver<Result<Started>>> {
        let (reply, started) = mpsc::channel();
        let (partition, executable) = (executable.partition_on(device)?, executable.clone());
        let mut pending = lock(&self.pending);
        pending.push(PendingLaunch {
            partition,
            executable,
            arguments,
            reply,
        });
        if pending.len() == self.devices.len() {
            let mut all = std::mem::take(&mut *pending);
            all.sort_by_key(|launch| launch.partition);
            let outcomes: Vec<Result<Started>> = match start(&all, self.launch_id()) {
                Ok(started) => started.into_iter().map(Ok).collect(),
                Err(error) => all.iter().map(|_| Err(anyhow!("{error:#}"))).collect(),
            };
            for (launch, outcome) in all.into_iter().zip(outcomes) {
                // The send fails only if the rank has stopped waiting, in which case the job's failure is
                // already reported.
                let _ = launch.reply.send(outcome);
            }
        }
        Ok(started)
    }

    /// The CPU plugin matches collectives by their launch's id throughout the process, so two jobs in one
    /// process need different ids. On other platforms all hosts must give the same, and zero is not checked.
    fn launch_id(&self) -> i32 {
        static LAUNCHES: AtomicI32 = AtomicI32::new(1);
        match self.platform.as_str() {
            "cpu" => LAUNCHES.fetch_add(1, Ordering::Relaxed),
            _ => 0,
        }
    }
}

fn start(all: &[PendingLaunch], launch_id: i32) -> Result<Vec<Started>> {
    let executable = &all[0].executable;
    let agree = all
        .iter()
        .all(|launch| Arc::ptr_eq(&launch.executable, executable));
    ensure!(
        agree,
        "the ranks are out of step: they are running different programs"
    );
    executable.start(
        &Vec::from_iter(all.iter().map(|launch| &launch.arguments[..])),
        None,
        launch_id,
    )
}

/// A client of the CPU plugin, with this many devices.
pub fn virtual_devices(plugin: &'static Plugin, count: usize) -> Result<Arc<Client>> {
    Client::new(
        plugin,
        &[("cpu_device_count", OptionValue::Integer(count as i64))],
        None,
    )
}

/// Whether the plugin is XLA's CUDA plugin, which takes its own options.
pub fn is_cuda(plugin: &Plugin) -> Result<bool> {
    Ok(plugin.attribute("cuda_version")?.is_some())
}

impl KeyValueStore for World {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store_set(&format!("pjrt/{key}"), value)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.store_get_within(&format!("pjrt/{key}"), timeout)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
