//! The settings that choose the hardware.

use anyhow::Result;

use super::Settings;
use ft_data::memory::free_memory;
use ft_graph::Mesh;
use ft_runtime::{
    backend::{Backend, pjrt::PjrtOptions},
    comm::World,
    device::DeviceConfig,
};

impl Settings {
    /// The part of the settings that picks a device.
    pub(crate) fn device(&self) -> DeviceConfig {
        let default_cache = || Some(dirs::cache_dir()?.join("ft/xla"));
        DeviceConfig {
            backend: self.backend,
            use_cpu: self.use_cpu,
            int8_kernel: self.int8_kernel.clone(),
            cudnn: self.cudnn,
            pjrt: PjrtOptions {
                cache: self.compile_cache_dir.clone().or_else(default_cache),
                libtpu_init_args: self.libtpu_init_args.clone(),
            },
        }
    }

    /// Opens this rank's backend. PJRT may renumber the ranks, so call this before using their numbers.
    pub(crate) fn open_backend(&self, world: &mut World) -> Result<Box<dyn Backend>> {
        let mesh = match world.size() {
            // A single rank ignores the parallelism keys, so it can generate from the settings of any run.
            1 => Mesh::ALONE,
            _ => self.mesh_of(world)?,
        };
        self.device().open(world, mesh, free_memory)
    }
}
