//! Runs a program node by node, with no CUDA graph: under a probe, or because some op has no
//! kernel.

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::{
    attention::RaggedMasks,
    executable::{GpuExecutable, StepGroup},
    layout::Addresses,
    store::{allocate, issue_steps},
    views::dense_view,
};
use crate::{
    backend::{Backend, Probe, Reference, is_finite, ranks::NonFiniteCheck},
    kernels::cuda::{Driver, Step, elementwise},
};
use ft_graph::{Builder, Feeds, Node, Shape, Value};

pub fn run(
    driver: &mut impl Driver,
    executable: &GpuExecutable,
    addresses: &Addresses,
    groups: &[StepGroup],
    masks: &RaggedMasks,
    mut probe: Probe,
) -> Result<()> {
    let graph = executable.graph();
    let node_of = |group: &StepGroup| group.node.map(|node| &graph.nodes[node]);
    let mut check = NonFiniteCheck::default();
    for groups in groups.split_inclusive(|group| group.falls_back) {
        let steps = Vec::from_iter(groups.iter().map(|group| group.steps_for(driver, masks)));
        if let Probe::Timing(record) = &mut probe {
            let runs: Vec<&[Step]> = steps.iter().map(Vec::as_slice).collect();
            for (group, time) in groups.iter().zip(driver.time(&runs)?) {
                node_of(group).inspect(|node| record(graph, node, time));
            }
        }
        for (group, steps) in groups.iter().zip(&steps) {
            if !matches!(probe, Probe::Timing(_)) {
                driver.issue(steps)?;
            }
            let Some(node) = node_of(group) else { continue };
            if group.falls_back {
                run_on_reference(driver, executable, addresses, node)
                    .with_context(|| format!("{node} failed"))?;
            }
            if matches!(probe, Probe::NonFinite) && !node.is_transfer() {
                for &output in &node.outputs {
                    if !is_finite(&fetch(driver, executable, addresses, output)?)? {
                        check.found(graph, node)?;
                    }
                }
            }
        }
    }
    check.end()
}

/// Runs one node on the reference backend, on the same device.
fn run_on_reference(
    driver: &mut impl Driver,
    executable: &GpuExecutable,
    addresses: &Addresses,
    node: &Node,
) -> Result<()> {
    let (mut g, mut reference) = (Builder::default(), Reference::new(driver.device().clone()));
    let mut inputs = Vec::new();
    for (index, &input) in node.inputs.iter().enumerate() {
        let (name, tensor) = (
            index.to_string(),
            fetch(driver, executable, addresses, input)?,
        );
        inputs.push(g.state(&name, Shape::of(&tensor)));
        reference.put(&name, tensor)?;
    }
    g.graph.outputs = g.apply_all(node.op.clone(), &inputs);
    let program = reference.compile(g.finish()?)?;
    let results: Vec<Tensor> = reference.run(program, &Feeds::new(), Probe::None)?;
    for (&output, result) in node.outputs.iter().zip(&results) {
        let from = dense_view(driver.address(result)?, &Shape::of(result));
        issue_steps(driver, |steps| {
            elementwise::copy(steps, from, executable.layout.view(output, addresses))
        })?;
    }
    Ok(())
}

/// Copies a value out of a program's memory into a new tensor on the device.
pub fn fetch(
    driver: &mut impl Driver,
    executable: &GpuExecutable,
    addresses: &Addresses,
    value: Value,
) -> Result<Tensor> {
    let shape = executable.graph().shape(value);
    let tensor = allocate(driver, shape)?;
    let to = dense_view(driver.address(&tensor)?, shape);
    issue_steps(driver, |steps| {
        elementwise::copy(steps, executable.layout.view(value, addresses), to)
    })?;
    Ok(tensor)
}
