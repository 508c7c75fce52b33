//! Compiles a plan's programs with XLA ahead of time, for a topology that need not be attached.

use anyhow::Result;

use super::{
    hardware::topology,
    search::{Plan, StepProgram},
};
use crate::{
    config::{Backend, Settings},
    engine::{
        programs::gather_graph,
        sharded_state::{FsdpWeights, gathered_weights},
    },
    load::Model,
};
use ft_graph::passes::StepPosition;
use ft_runtime::backend::pjrt::{AotReport, CompileTarget, compile_ahead};

/// The topology that the settings ask to have compiled for, if any.
pub fn topology_in(settings: &Settings) -> Option<&str> {
    (settings.compile_topology.as_deref()).filter(|_| settings.backend == Backend::Pjrt)
}

/// Compiles the programs of a run's start and of one step for the topology `name`, with `devices` in each
/// slice.
pub fn compile(
    settings: &Settings,
    name: &str,
    devices: usize,
    (model, plan): (&Model, &Plan),
    [step, forward_only]: [Vec<StepProgram>; 2],
) -> Result<AotReport> {
    let (name, slices) = (topology(name)?.0.name, model.mesh.ranks() / devices);
    // On one device, every micro-batch runs the same program.
    let repeats = if model.mesh.ranks() == 1 {
        step.len() - 2
    } else {
        0
    };
    let has_several_micro_batches = step.len() - repeats > 2;
    let mut graphs = Vec::new();
    // A run measures its memory on a step of one micro-batch, and first with its weights resharded.
    if plan.fsdp == FsdpWeights::Kept
        && model.mesh.has_fsdp()
        && settings.reshard_after_forward.is_none()
    {
        let resharded = Plan {
            fsdp: FsdpWeights::Resharded,
            ..*plan
        };
        graphs.push((
            "resharded micro-batch",
            resharded.graph(settings, model, StepPosition::ONLY)?,
        ));
    }
    if has_several_micro_batches {
        graphs.push((
            "only micro-batch",
            plan.graph(settings, model, StepPosition::ONLY)?,
        ));
    }
    if !gathered_weights(model, plan.fsdp).is_empty() {
        graphs.push(("gather", gather_graph(model, plan.fsdp)?));
    }
    let programs = forward_only
        .into_iter()
        .chain(step.into_iter().skip(repeats));
    graphs.extend(programs.map(|it| (it.name, it.graph)));
    compile_ahead(
        &settings.device().pjrt,
        CompileTarget {
            name,
            devices,
            slices,
        },
        &graphs,
    )
}
