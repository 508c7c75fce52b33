//! What this machine offers, and whether the tuned kernels are right on it.

use anyhow::Result;
use bytesize::ByteSize;
use candle_core::DType;
use sysinfo::{CpuRefreshKind, System};

use super::finding::Finding;
use ft_data::memory::free_memory;
use ft_hub::Hub;
use ft_runtime::{
    backend::{
        Backend, Native, cuda,
        harness::{self, Case},
        pjrt,
    },
    device,
    kernels::cpu::{Float, matmul::MatmulEngine},
};

/// The random trials of each kernel, for each dtype.
const TRIALS: u64 = 6;

/// Describes the hardware and the Hub, then tests each tuned kernel against the reference backend.
/// The findings are computed lazily, so that each can be printed as soon as it is known.
pub fn check_machine() -> Result<impl Iterator<Item = Finding>> {
    let backend = Native::new()?;
    let mut system = System::new()?;
    system.refresh_memory();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let processor = system
        .cpus()
        .first()
        .map_or("unknown", |cpu| cpu.brand().trim());
    let mut engines = MatmulEngine::tuned(Float::Bf16);
    let matmul = match engines.next() {
        Some(best) => format!("bf16 on ft's {} kernel; f32 on the gemm crate", best.name()),
        None => "f32 on the gemm crate, since this CPU has no AVX-512 BF16".into(),
    };
    let (gpu, gpus) = match cuda::count() {
        Ok(count) => {
            let (gpu, libraries) = cuda::unchecked()?;
            let found = format!("{count}, the first an {}, with {libraries}", gpu.describe());
            (Some(gpu), found)
        }
        Err(_) => (
            None,
            device::unusable_gpu()
                .map_or("none".into(), |reason| format!("unused, since {reason}")),
        ),
    };
    let facts = [
        (
            "version",
            format!(
                "ft {} for {} {}",
                env!("CARGO_PKG_VERSION"),
                std::env::consts::ARCH,
                std::env::consts::OS
            ),
        ),
        ("processor", format!("{processor}: {}", backend.describe())),
        (
            "memory",
            format!(
                "{} free of {}",
                ByteSize(free_memory()? as u64),
                ByteSize(system.total_memory())
            ),
        ),
        ("matmul", matmul),
        ("GPUs", gpus),
        ("TPUs", pjrt::describe_host()),
    ];
    let hub = std::iter::once_with(|| ft_hub::describe_access(&Hub::from_env()));
    let facts = (facts.into_iter().map(|(subject, fact)| (subject, Ok(fact))))
        .chain(hub.map(|access| ("Hub", access)));
    let facts = facts.map(|(subject, result)| Finding {
        subject: subject.into(),
        result,
    });
    let on_gpu = gpu.into_iter().flat_map(|gpu| {
        let cases = harness::accelerator_cases(&*gpu);
        try_kernels("GPU ", gpu, cases)
    });
    Ok(facts
        .chain(try_kernels("", Box::new(backend), harness::cpu_cases()))
        .chain(engines.map(try_engine))
        .chain(on_gpu))
}

/// Runs every kernel's trials with a matmul kernel that is not this CPU's fastest, as one finding.
fn try_engine(engine: MatmulEngine) -> Finding {
    let backend = Native::with(engine, candle_core::utils::get_num_threads());
    let result = backend.and_then(|backend| {
        try_kernels("", Box::new(backend), harness::cases().iter().copied())
            .try_for_each(|finding| finding.result.map(drop))
    });
    Finding {
        subject: format!("{} matmul", engine.name()),
        result: result.map(|()| "pass the same trials".into()),
    }
}

fn try_kernels(
    prefix: &str,
    mut backend: Box<dyn Backend>,
    cases: impl Iterator<Item = Case>,
) -> impl Iterator<Item = Finding> {
    cases.map(move |case| {
        let mut worst = |dtype| {
            (0..TRIALS).try_fold(0.0, |worst: f32, seed| {
                case.check(&mut *backend, dtype, seed)
                    .map(|error| worst.max(error))
            })
        };
        let errors = worst(DType::F32).and_then(|wide| Ok((wide, worst(DType::BF16)?)));
        Finding {
            subject: format!("{prefix}{}", case.name),
            result: errors.map(|(wide, narrow)| {
                format!("matches the reference, within {wide:.0e} in f32 and {narrow:.0e} in bf16")
            }),
        }
    })
}
