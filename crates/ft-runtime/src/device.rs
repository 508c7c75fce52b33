//! Picks the hardware that a job runs on, and builds each rank's backend for it.

use std::{env, path::Path};

use anyhow::{Result, anyhow};
use candle_core::Device;

use crate::{
    backend::{
        Backend, Native, Reference, cuda,
        pjrt::{self, PjrtOptions},
    },
    comm::World,
    kernels::cpu::int8::Int8Engine,
};
use ft_config::{BadConfig, value::choice};
use ft_graph::Mesh;

/// NVIDIA's driver creates this file, so it shows that there is a GPU even to a build without CUDA.
const NVIDIA_DRIVER_FILE: &str = "/dev/nvidiactl";
/// The variable from which libtpu takes the number of slices in a job.
const SLICES: &str = "MEGASCALE_NUM_SLICES";

choice! {
    /// What runs the model.
    pub enum BackendKind {
        /// The fastest that this machine and build have.
        Auto = "auto",
        /// The tuned CPU kernels.
        Cpu = "cpu",
        /// The tuned kernels for NVIDIA GPUs.
        Cuda = "cuda",
        /// XLA, through a PJRT plugin.
        Pjrt = "pjrt",
        /// Plain Candle ops.
        Reference = "reference",
    }
}

/// The user's choice of hardware.
#[derive(Clone, Debug)]
pub struct DeviceConfig {
    pub backend: BackendKind,
    /// Keeps the `auto` and `reference` backends off the GPUs.
    pub use_cpu: bool,
    /// The name of the CPU kernel for int8 matmuls, or `None` for the fastest.
    pub int8_kernel: Option<String>,
    /// Whether a GPU may use cuDNN's fused attention.
    pub cudnn: bool,
    pub pjrt: PjrtOptions,
}

/// The devices that a job uses on this machine. Each is one rank.
#[derive(Clone, Copy)]
pub struct LocalDevices {
    pub count: usize,
    /// Whether one process must drive all the devices, with a thread for each rank, as PJRT requires.
    pub single_process: bool,
}

impl DeviceConfig {
    /// Whether the job runs through PJRT, which `auto` picks on a TPU host.
    pub fn uses_pjrt(&self) -> bool {
        match self.backend {
            BackendKind::Auto => pjrt::tpu_chips() > 0,
            named => named == BackendKind::Pjrt,
        }
    }

    /// Whether the job runs on NVIDIA GPUs, which `auto` and `reference` pick if this build can use them.
    pub fn uses_cuda(&self) -> bool {
        match self.backend {
            BackendKind::Cuda => true,
            BackendKind::Auto | BackendKind::Reference => !self.use_cpu && cuda::count().is_ok(),
            BackendKind::Cpu | BackendKind::Pjrt => false,
        }
    }

    /// Counts the devices to use. `requested` is the value of `--devices`; the default is every
    /// accelerator, or one CPU process.
    pub fn local_devices(&self, requested: Option<usize>) -> Result<LocalDevices> {
        let single_process = self.uses_pjrt();
        let count = if single_process {
            // A TPU slice's client cannot start before its hosts have met, so the chips are counted on
            // the PCI bus.
            requested.unwrap_or(pjrt::tpu_chips().max(1))
        } else if self.uses_cuda() {
            count_gpus(requested)?
        } else {
            requested.unwrap_or(1)
        };
        Ok(LocalDevices {
            count,
            single_process,
        })
    }

    /// The number of machines that a job spans or, on TPUs, of slices, since the hosts of a slice
    /// share its fast links. Machines of unequal sizes count as one.
    pub fn count_nodes(&self, world: &World) -> usize {
        let nodes = match self.uses_pjrt() && pjrt::tpu_chips() > 0 {
            true => env::var(SLICES).ok().and_then(|it| it.parse().ok()),
            false => world.even_nodes(),
        };
        (nodes.filter(|&nodes| world.size().is_multiple_of(nodes))).unwrap_or(1)
    }

    /// Builds this rank's backend. Every rank must call it, and PJRT renumbers the ranks of `world` to
    /// follow the devices' wiring. `free_host_memory` is the limit for XLA's CPU devices.
    pub fn open(
        &self,
        world: &mut World,
        mesh: Mesh,
        free_host_memory: impl FnOnce() -> Result<usize>,
    ) -> Result<Box<dyn Backend>> {
        if self.uses_pjrt() {
            return pjrt::open(&self.pjrt, mesh, free_host_memory()?, world);
        }
        match (self.backend, self.uses_cuda()) {
            (BackendKind::Reference, true) => cuda::reference(world),
            (BackendKind::Reference, false) => Ok(Box::new(
                Reference::new(Device::Cpu).in_world(world.clone()),
            )),
            (_, true) => cuda::tuned(world, mesh, self.cudnn),
            (backend, false) => {
                let wanted_gpu = backend == BackendKind::Auto && !self.use_cpu;
                if let Some(reason) = unusable_gpu().filter(|_| wanted_gpu) {
                    log::warn!(
                        "this machine has an NVIDIA GPU, but the run is on the CPU: {reason}"
                    );
                }
                let native = Native::for_rank(world)?;
                Ok(Box::new(match &self.int8_kernel {
                    Some(name) => native.with_int8(int8_engine(name)?),
                    None => native,
                }))
            }
        }
    }
}

/// If this machine has an NVIDIA GPU that this process cannot use, the reason.
pub fn unusable_gpu() -> Option<anyhow::Error> {
    cuda::count()
        .err()
        .filter(|_| Path::new(NVIDIA_DRIVER_FILE).exists())
}

fn count_gpus(requested: Option<usize>) -> Result<usize> {
    // A restarted job may land on a node with a working GPU, but never gets a build that has CUDA.
    let found = cuda::count().map_err(|error| match cfg!(feature = "cuda") {
        true => error,
        false => BadConfig::mark(error),
    })?;
    let count = requested.unwrap_or(found);
    if count > found {
        return Err(BadConfig::mark(anyhow!(
            "--devices is {count}, but CUDA finds {found}. For processes on the CPU, set backend=cpu"
        )));
    }
    Ok(count)
}

fn int8_engine(name: &str) -> Result<Int8Engine> {
    let engines = Int8Engine::available().iter().copied();
    engines
        .clone()
        .find(|engine| engine.name() == name)
        .ok_or_else(|| {
            let names = Vec::from_iter(engines.map(Int8Engine::name)).join(", ");
            BadConfig::mark(anyhow!(
                "this CPU has no int8_kernel={name}. It has {names}"
            ))
        })
}
