//! Has XLA compile a plan's programs for the hardware that it names.

use anyhow::Result;

use super::{Plan, hardware::topology};
use crate::{
    backend::pjrt::{Ahead, Hardware, compile_ahead},
    settings::{Backend, Settings},
    train::{learner::optimizer, model::Model, xla},
};

/// Compiles a step of this many micro-batches for slices of `devices`, if the settings ask for that.
pub fn compile(
    settings: &Settings,
    devices: usize,
    model: &Model,
    plan: &Plan,
    micro_batches: usize,
) -> Result<Option<Ahead>> {
    let (Backend::Pjrt, Some(name)) = (settings.backend, &settings.compile_topology) else {
        return Ok(None);
    };
    let (name, slices) = (topology(name)?.0.name, model.mesh.ranks() / devices);
    let mut graphs = Vec::new();
    if micro_batches > 1 && model.mesh.ranks() > 1 {
        graphs.push(("earlier micro-batches", plan.graph(settings, model, false)?));
    }
    graphs.push(("last micro-batch", plan.graph(settings, model, true)?));
    graphs.push((
        "update",
        optimizer(settings).graph(model.trainable(), model.mesh)?,
    ));
    compile_ahead(
        &xla::options(settings),
        Hardware {
            name,
            devices,
            slices,
        },
        &graphs,
    )
    .map(Some)
    .map_err(xla::blame)
}
