//! Finds the NVIDIA GPUs and builds their backends.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::{Context, Result};

use super::{
    Accelerator, Backend, Buckets, Reference,
    gpu::{Gpu, SelfTestReport, self_test},
    harness,
};
use crate::{
    comm::{Nccl, World},
    kernels::cuda::{Cuda, Driver, cache_folder},
};
use ft_graph::Mesh;

/// How many GPUs this process can use.
pub fn count() -> Result<usize> {
    let count = Cuda::count().ok().filter(|&count| count > 0);
    count.context("there is no GPU that CUDA can use: check nvidia-smi and CUDA_VISIBLE_DEVICES")
}

/// The index of this rank's GPU. It wraps around, because a launcher may make only one GPU visible to each
/// rank.
fn ordinal(world: &World) -> Result<usize> {
    Ok(world.local_rank() % count()?)
}

/// The CUDA backend, without any kernel that fails the self-test on this GPU. The self-test's result is
/// cached on disk.
pub fn tuned(world: &World, mesh: Mesh, wants_cudnn: bool) -> Result<Box<dyn Backend>> {
    let mut driver = Cuda::new(ordinal(world)?, wants_cudnn)?;
    log::debug!("Attention has {}", driver.describe_cudnn());
    if world.size() > 1 {
        driver.connect(Box::new(Nccl::new(world.clone(), mesh)?), mesh)?;
    }
    let path = self_test_path(&driver)?;
    let mut gpu = Gpu::new(driver, world.rank());
    let cached = path
        .as_ref()
        .and_then(|path| serde_json::from_slice(&fs::read(path).ok()?).ok());
    let report: SelfTestReport = match cached {
        Some(report) => report,
        None => {
            log::info!(
                "Checking the kernels on this {}, which is done once",
                gpu.describe()
            );
            let cases = harness::accelerator_cases(&gpu);
            let report = self_test(&mut gpu, cases)?;
            // A failed or partial write is harmless: the next run repeats the self-test.
            _ = path.map(|path| fs::write(path, serde_json::json!(report).to_string()));
            report
        }
    };
    if report.is_unusable {
        log::warn!(
            "the kernels are wrong on this {}, so every op fell back to plain Candle ops. `ft doctor` shows how",
            gpu.describe()
        );
        return reference(world);
    }
    gpu.disable_kernels(&report);
    Ok(Box::new(gpu))
}

/// The CUDA backend with every kernel enabled, for `ft doctor` to test, and the versions of the libraries
/// that it uses.
pub fn unchecked() -> Result<(Box<dyn Backend>, String)> {
    let driver = Cuda::new(0, true)?;
    let nccl = Nccl::version().unwrap_or_else(|_| "no NCCL, which several GPUs need".into());
    let libraries = format!("{}, {nccl}", driver.libraries()?);
    Ok((Box::new(Gpu::new(driver, 0)), libraries))
}

/// The `reference` backend on this rank's GPU: plain Candle ops.
pub fn reference(world: &World) -> Result<Box<dyn Backend>> {
    let (device, chip) = Cuda::open(ordinal(world)?)?;
    let (free_bytes, _) = device
        .as_cuda_device()?
        .cuda_stream()
        .context()
        .mem_get_info()?;
    let accelerator = Accelerator {
        has_fp8: false,
        name: chip.name,
        free_bytes,
        buckets: Buckets::FINE,
    };
    Ok(Box::new(
        Reference::on(device, accelerator).in_world(world.clone()),
    ))
}

/// The cache file of the self-test's result, which is valid for one binary, one kind of GPU and one set of
/// libraries.
fn self_test_path(driver: &Cuda) -> Result<Option<PathBuf>> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(File::open(std::env::current_exe()?)?)?;
    hasher.update(format!("{:?} {}", driver.chip(), driver.libraries()?).as_bytes());
    Ok(cache_folder().map(|folder| folder.join(format!("{}.json", hasher.finalize()))))
}
