//! Compiles StableHLO with XLA, and caches the executables on disk.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result};
use prost::Message;

use super::{
    api::{Client, DeviceDescription, LoadedExecutable, Plugin, ProgramSource, XlaExecutable},
    hlo::HloModule,
};

/// A module with the compile options for its devices.
pub struct CompileJob<'a> {
    pub source: ProgramSource<'a>,
    /// The cache key: a hash of everything that the executable depends on.
    pub key: blake3::Hash,
}

impl<'a> CompileJob<'a> {
    /// `devices` lists the device of each rank. A module with one partition is compiled to be portable to any
    /// of them.
    pub fn new(
        plugin: &Plugin,
        platform: &str,
        module: &'a HloModule,
        devices: &[DeviceDescription],
    ) -> Result<Self> {
        let devices = devices
            .get(..module.partitions)
            .context("the mesh has more ranks than there are devices")?;
        let is_shared = devices.len() > 1;
        let on_device = |device: &DeviceDescription| ComputationDevice {
            replica_device_ids: vec![device.id],
        };
        let assignment = DeviceAssignment {
            replica_count: 1,
            computation_count: devices.len() as i32,
            computation_devices: devices.iter().map(on_device).collect(),
        };
        let options = CompileOptions {
            executable_build_options: Some(BuildOptions {
                device_ordinal: -1,
                num_replicas: 1,
                num_partitions: devices.len() as i64,
                use_spmd_partitioning: is_shared,
                device_assignment: is_shared.then_some(assignment),
                use_shardy_partitioner: is_shared,
            }),
            compile_portable_executable: !is_shared,
        };
        let source = ProgramSource {
            stablehlo: &module.text,
            options: options.encode_to_vec(),
        };

        let read = |name| env::var(name).unwrap_or_default();
        let flags = (
            read("XLA_FLAGS"),
            (platform == "tpu").then(|| read("LIBTPU_INIT_ARGS")),
        );
        let instructions = (platform == "cpu").then(instruction_sets);
        let context = (
            plugin.build.as_bytes(),
            platform,
            devices,
            flags,
            instructions,
            &source.options,
        );
        let mut key = blake3::Hasher::new();
        key.update(&serde_json::to_vec(&context)?)
            .update(module.text.as_bytes());
        Ok(Self {
            source,
            key: key.finalize(),
        })
    }

    fn file(&self, cache: &Path) -> PathBuf {
        cache.join(format!("{}.pjrt", self.key))
    }

    /// Loads the executable from the cache, or else compiles and caches it.
    pub fn load(&self, client: &Arc<Client>, cache: Option<&Path>) -> Result<LoadedExecutable> {
        if let Some((file, Ok(saved))) = cache
            .map(|cache| self.file(cache))
            .map(|file| (file.clone(), fs::read(file)))
        {
            match verify_checksum(&saved)
                .and_then(|bytes| LoadedExecutable::deserialize(client, bytes))
            {
                Ok(loaded) => return Ok(loaded),
                Err(error) => log::warn!("{} is not used: {error:#}", file.display()),
            }
        }
        let started = Instant::now();
        let loaded = LoadedExecutable::compile(client, &self.source)
            .context("XLA cannot compile a program")?;
        log::info!(
            "XLA compiled a program in {:.1} s",
            started.elapsed().as_secs_f64()
        );
        self.save(&loaded.executable, cache);
        Ok(loaded)
    }

    /// Writes the executable to the cache atomically, since other hosts may share the folder, and returns
    /// its path. A failure only costs the next run a compile, so it is a warning.
    pub fn save(&self, executable: &XlaExecutable, cache: Option<&Path>) -> Option<PathBuf> {
        let cache = cache?;
        let save = || {
            let bytes = executable.serialize()?;
            fs::create_dir_all(cache)?;
            let mut file = tempfile::NamedTempFile::new_in(cache)?;
            file.write_all(blake3::hash(&bytes).as_bytes())?;
            file.write_all(&bytes)?;
            file.persist(self.file(cache))?;
            anyhow::Ok(self.file(cache))
        };
        let warn = |error: anyhow::Error| {
            let cache = cache.display();
            log::warn!("cannot keep a compiled program in {cache} (compile_cache_dir): {error:#}")
        };
        save().map_err(warn).ok()
    }
}

/// Checks a cache file's checksum and returns the executable after it. Corrupt machine code would not
/// otherwise be detected.
fn verify_checksum(saved: &[u8]) -> Result<&[u8]> {
    let parts = saved
        .split_first_chunk()
        .filter(|(digest, bytes)| blake3::hash(bytes) == **digest);
    Ok(parts.context("it is damaged")?.1)
}

/// This CPU's feature flags, which belong in the cache key because XLA compiles for the CPU that it runs
/// on.
fn instruction_sets() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let line = cpus
        .lines()
        .find(|line| line.starts_with("flags") || line.starts_with("Features"));
    line.unwrap_or_default().into()
}

/// The fields of XLA's `CompileOptionsProto` that `ft` sets, with XLA's names and tags.
#[derive(Clone, PartialEq, Message)]
struct CompileOptions {
    #[prost(message, optional, tag = "3")]
    executable_build_options: Option<BuildOptions>,
    #[prost(bool, tag = "4")]
    compile_portable_executable: bool,
}

#[derive(Clone, PartialEq, Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    num_replicas: i64,
    #[prost(int64, tag = "5")]
    num_partitions: i64,
    #[prost(bool, tag = "6")]
    use_spmd_partitioning: bool,
    #[prost(message, optional, tag = "9")]
    device_assignment: Option<DeviceAssignment>,
    #[prost(bool, tag = "19")]
    use_shardy_partitioner: bool,
}

#[derive(Clone, PartialEq, Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replica_count: i32,
    #[prost(int32, tag = "2")]
    computation_count: i32,
    #[prost(message, repeated, tag = "3")]
    computation_devices: Vec<ComputationDevice>,
}

#[derive(Clone, PartialEq, Message)]
struct ComputationDevice {
    #[prost(int64, repeated, tag = "1")]
    replica_device_ids: Vec<i64>,
}
