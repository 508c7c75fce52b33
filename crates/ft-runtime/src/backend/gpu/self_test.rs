//! Checks the GPU kernels against the reference backend on the actual GPU, before any is used.

use std::collections::BTreeSet;

use anyhow::{Error, Result};
use candle_core::DType;

use super::{Gpu, SelfTestReport, executable::GpuExecutable};
use crate::{
    backend::harness::{Case, Disagreement, RAGGED_ATTENTION, RAGGED_TRIALS},
    kernels::cuda::Driver,
};

/// The seeds tried for each case and dtype. A test checks that they launch every variant of every
/// kernel.
pub const TRIALS: u64 = 4;

/// Runs the cases, which must come simplest first, and disables the kernels that are wrong.
/// When a case fails, its ops that no earlier case has passed are disabled. If it still fails,
/// all its ops are. cuDNN is checked last and on its own, so that neither hides a fault of the other.
pub fn self_test(
    gpu: &mut Gpu<impl Driver>,
    cases: impl Iterator<Item = Case>,
) -> Result<SelfTestReport> {
    let (mut passed, mut is_unusable) = (BTreeSet::new(), false);
    let trials = cases.flat_map(|case| [DType::F32, DType::BF16].map(|dtype| (case, dtype)));
    let mut ops_of_case = BTreeSet::new();
    let has_cudnn = std::mem::take(&mut gpu.uses_cudnn);
    for (case, dtype) in trials {
        for seed in 0..TRIALS {
            let ops = ops_in(case, dtype, seed)?;
            let mut agrees = false;
            for suspects in [BTreeSet::new(), &ops - &passed, ops.clone()] {
                gpu.disabled_ops.extend(suspects);
                // Suppress the fallback warnings: `Gpu::disable_kernels` logs each failed op once.
                gpu.reported.clone_from(&gpu.disabled_ops);
                // A trial that cannot run, such as for lack of memory, says nothing about its
                // kernel and is an error.
                match case
                    .check(gpu, dtype, seed)
                    .map_err(Error::downcast::<Disagreement>)
                {
                    Ok(_) => agrees = true,
                    Err(Ok(disagreement)) => log::debug!("{disagreement}"),
                    // A GPU whose cuBLASLt lacks int8 matmuls must still train without them.
                    Err(Err(error)) if ops.contains("QuantizedMatmul") => log::debug!("{error:#}"),
                    Err(Err(error)) => {
                        return Err(error
                            .context(format!("cannot check the GPU's kernel for {}", case.name)));
                    }
                }
                if agrees {
                    break;
                }
            }
            is_unusable |= !agrees;
            ops_of_case.extend(ops);
        }
        if dtype == DType::BF16 {
            passed.append(&mut ops_of_case);
        }
    }
    gpu.uses_cudnn = has_cudnn;
    let cudnn_failed = has_cudnn
        && check_cudnn(gpu)
            .inspect_err(|error| log::debug!("{error:#}"))
            .is_err();
    gpu.uses_cudnn &= !cudnn_failed;
    gpu.clear();
    Ok(SelfTestReport {
        cudnn_failed,
        failed_ops: gpu.disabled_ops.clone(),
        is_unusable,
    })
}

fn check_cudnn(gpu: &mut Gpu<impl Driver>) -> Result<()> {
    (0..RAGGED_TRIALS).try_for_each(|seed| {
        RAGGED_ATTENTION.check(gpu, DType::BF16, seed)?;
        RAGGED_ATTENTION.check_repeats(gpu, DType::BF16, seed)
    })
}

/// The names of the ops that do work in a trial, after the GPU's fusions.
fn ops_in(case: Case, dtype: DType, seed: u64) -> Result<BTreeSet<String>> {
    let executable = GpuExecutable::new(case.trial(dtype, seed)?.0)?;
    let working = executable.layout.working.iter();
    Ok(working
        .map(|&(node, _)| executable.graph().nodes[node].op.name())
        .collect())
}
