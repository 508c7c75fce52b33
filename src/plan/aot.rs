//! Compiles a plan's programs with XLA ahead of time, for a topology that need not be attached.

use anyhow::Result;

use super::{hardware::topology, search::StepProgram};
use crate::config::{Backend, Settings};
use ft_graph::Mesh;
use ft_runtime::backend::pjrt::{AotReport, CompileTarget, compile_ahead};

/// The topology that the settings ask to have compiled for, if any.
pub fn topology_in(settings: &Settings) -> Option<&str> {
    (settings.compile_topology.as_deref()).filter(|_| settings.backend == Backend::Pjrt)
}

/// Compiles the programs of one step for the topology `name`, with `devices` in each slice.
pub fn compile(
    settings: &Settings,
    name: &str,
    devices: usize,
    mesh: Mesh,
    step: Vec<StepProgram>,
) -> Result<AotReport> {
    let (name, slices) = (topology(name)?.0.name, mesh.ranks() / devices);
    // On one device, every micro-batch runs the same program.
    let repeats = if mesh.ranks() == 1 { step.len() - 2 } else { 0 };
    let graphs = Vec::from_iter(step.into_iter().skip(repeats).map(|it| (it.name, it.graph)));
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
