//! Has cuDNN compile a graph into an execution plan.

use std::ptr;

use anyhow::{Context, Result, ensure};

use super::{
    describe::operation_graph,
    ffi::{Attribute::*, *},
    graph::{Binding, Call, Engine, Graph, Knob},
};

/// The device that cuDNN compiles for.
#[derive(Clone, Copy)]
pub enum Target {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    Present(cudnnHandle_t),
    /// A descriptor of the properties of a GPU that need not be there.
    #[cfg(test)]
    Described(Descriptor),
}

impl Target {
    fn handle(self) -> Option<cudnnHandle_t> {
        match self {
            Self::Present(handle) => Some(handle),
            #[cfg(test)]
            Self::Described(_) => None,
        }
    }

    /// The attribute of this name that gives an absent GPU's properties.
    #[cfg_attr(not(test), expect(unused_variables))]
    fn properties(self, name: Constant) -> Option<(Constant, Attribute)> {
        match self {
            Self::Present(_) => None,
            #[cfg(test)]
            Self::Described(properties) => Some((name, One(properties))),
        }
    }
}

/// Compiles the call's graph with the first engine that accepts it and fits its workspace. The plan
/// lives as long as `descriptors`.
pub fn compile(descriptors: &mut Descriptors, call: &Call, target: Target) -> Result<Descriptor> {
    let mut failure = None;
    for config in engine_configs(descriptors, &call.graph, target)? {
        match execution_plan(descriptors, config, call.workspace.elements(), target) {
            Ok(plan) => return Ok(plan),
            Err(error) => _ = failure.get_or_insert(error),
        }
    }
    Err(failure.context("cuDNN has no engine for it")?)
}

/// The graph's own engine, or else those that cuDNN's heuristics propose, best first. They time
/// nothing, so every run takes the same one.
fn engine_configs(d: &mut Descriptors, graph: &Graph, target: Target) -> Result<Vec<Descriptor>> {
    let operations = operation_graph(d, graph, target.handle())?;
    let Some(Engine { index, knobs }) = graph.engine else {
        let mut attributes = vec![
            (ATTR_ENGINEHEUR_OPERATION_GRAPH, One(operations)),
            (ATTR_ENGINEHEUR_MODE, Enum(TYPE_HEUR_MODE, HEUR_MODE_A)),
        ];
        attributes.extend(target.properties(ATTR_ENGINEHEUR_DEVICEPROP));
        let heuristics = d.build(BACKEND_ENGINEHEUR_DESCRIPTOR, attributes)?;
        return d.descriptors_of(
            heuristics,
            ATTR_ENGINEHEUR_RESULTS,
            BACKEND_ENGINECFG_DESCRIPTOR,
        );
    };
    let mut attributes = vec![
        (ATTR_ENGINE_OPERATION_GRAPH, One(operations)),
        (ATTR_ENGINE_GLOBAL_INDEX, Attribute::integers([index])),
    ];
    attributes.extend(target.properties(ATTR_ENGINE_DEVICEPROP));
    let engine = d.build(BACKEND_ENGINE_DESCRIPTOR, attributes)?;
    let choice = |(knob, value)| {
        let kind = match knob {
            Knob::TileM => KNOB_TYPE_TILE_M,
            Knob::TileN => KNOB_TYPE_TILE_N,
            Knob::KernelConfig => KNOB_TYPE_KERNEL_CFG,
            Knob::StreamK => KNOB_TYPE_STREAM_K,
            Knob::ClusterM => KNOB_TYPE_TILE_CGA_M,
            Knob::Stages => KNOB_TYPE_STAGES,
        };
        let attributes = vec![
            (ATTR_KNOB_CHOICE_KNOB_TYPE, Enum(TYPE_KNOB_TYPE, kind)),
            (ATTR_KNOB_CHOICE_KNOB_VALUE, Attribute::integers([value])),
        ];
        d.build(BACKEND_KNOB_CHOICE_DESCRIPTOR, attributes)
    };
    let choices = knobs.into_iter().map(choice).collect::<Result<_>>()?;
    let attributes = vec![
        (ATTR_ENGINECFG_ENGINE, One(engine)),
        (ATTR_ENGINECFG_KNOB_CHOICES, Many(choices)),
    ];
    Ok(vec![d.build(BACKEND_ENGINECFG_DESCRIPTOR, attributes)?])
}

fn execution_plan(
    d: &mut Descriptors,
    config: Descriptor,
    workspace_bytes: usize,
    target: Target,
) -> Result<Descriptor> {
    let check_workspace = |d: &Descriptors, of, name| {
        let needed = d.integer_of(of, name)?;
        ensure!(
            needed <= workspace_bytes as i64,
            "it needs a workspace of {needed} bytes"
        );
        Ok(of)
    };
    // The first check spares the compilation of an engine that cannot be used.
    check_workspace(d, config, ATTR_ENGINECFG_WORKSPACE_SIZE)?;
    let mut attributes = Vec::from_iter(target.properties(ATTR_EXECUTION_PLAN_DEVICEPROP));
    attributes.extend(
        target
            .handle()
            .map(|it| (ATTR_EXECUTION_PLAN_HANDLE, Handle(it))),
    );
    attributes.push((ATTR_EXECUTION_PLAN_ENGINE_CONFIG, One(config)));
    let plan = d.build(BACKEND_EXECUTION_PLAN_DESCRIPTOR, attributes)?;
    check_workspace(d, plan, ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
}

/// The descriptor of a call's data. It points into the call, which must outlive its use.
pub fn variant_pack(descriptors: &mut Descriptors, call: &Call) -> Result<Descriptor> {
    let pointers = call.bindings.iter().map(|(_, binding)| match binding {
        Binding::Address(address) => *address,
        Binding::Scalar(value) => ptr::from_ref(value).expose_provenance() as u64,
    });
    let ids = call.bindings.iter().map(|&(id, _)| id);
    let attributes = vec![
        (
            ATTR_VARIANT_PACK_WORKSPACE,
            Pointers(vec![call.workspace.address]),
        ),
        (
            ATTR_VARIANT_PACK_DATA_POINTERS,
            Pointers(pointers.collect()),
        ),
        (ATTR_VARIANT_PACK_UNIQUE_IDS, Attribute::integers(ids)),
    ];
    descriptors.build(BACKEND_VARIANT_PACK_DESCRIPTOR, attributes)
}
