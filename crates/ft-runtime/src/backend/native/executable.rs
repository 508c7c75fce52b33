//! A compiled CPU program: a kernel for each node and a buffer for each value.

use std::{cmp::Reverse, time::Instant};

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::{
    buffer::{CpuBuffer, Region, borrow},
    kernel::Kernel,
    lower::CpuLowering,
    operand::InputOperand,
};
use crate::{
    backend::{Probe, is_finite, ranks::NonFiniteCheck},
    comm::World,
    kernels::cpu::elementwise,
};
use ft_graph::{
    Graph, Node, Value,
    passes::{BufferId, MemoryPlan, decompose, save_head_gradient, schedule},
};

pub struct CpuExecutable {
    graph: Graph,
    kernels: Vec<Kernel>,
    plan: MemoryPlan,
    /// For each slot of the plan, its position in order of decreasing size. That is the index of
    /// the backend's working buffer that the slot uses.
    buffer_indices: Vec<usize>,
}

/// The buffers of one run.
pub struct RunBuffers<'a> {
    pub feeds: Vec<CpuBuffer>,
    pub state: &'a [CpuBuffer],
    pub slots: &'a [CpuBuffer],
    /// The job's ranks, for collectives.
    pub world: &'a World,
}

impl CpuExecutable {
    pub fn new(graph: Graph, lowering: CpuLowering) -> Result<Self> {
        let graph = decompose(schedule(save_head_gradient(graph)), |graph, node| {
            lowering.tuned(graph, node).is_some()
        })?;
        let kernel = |node| {
            (lowering.kernel(&graph, node)).with_context(|| format!("{node} was not decomposed"))
        };
        let kernels = graph.nodes.iter().map(kernel).collect::<Result<Vec<_>>>()?;
        let plan = MemoryPlan::new(&graph, |node| &kernels[node].in_place)?;

        let mut by_size: Vec<usize> = (0..plan.slots.len()).collect();
        by_size.sort_by_key(|&slot| Reverse(plan.slots[slot].bytes()));
        let mut buffer_indices = vec![0; by_size.len()];
        by_size
            .into_iter()
            .enumerate()
            .for_each(|(index, slot)| buffer_indices[slot] = index);
        Ok(Self {
            graph,
            kernels,
            plan,
            buffer_indices,
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn plan(&self) -> &MemoryPlan {
        &self.plan
    }

    /// The size in bytes of each working buffer that the program needs, largest first.
    pub fn slot_sizes(&self) -> impl Iterator<Item = usize> {
        let mut sizes = vec![0; self.buffer_indices.len()];
        self.buffer_indices
            .iter()
            .zip(&self.plan.slots)
            .for_each(|(&index, slot)| sizes[index] = slot.bytes());
        sizes.into_iter()
    }

    pub fn run(&self, memory: &RunBuffers, mut probe: Probe) -> Result<Vec<Tensor>> {
        let mut check = NonFiniteCheck::default();
        for (node, kernel) in self.graph.nodes.iter().zip(&self.kernels) {
            let started = Instant::now();
            self.launch(node, kernel, memory)
                .with_context(|| format!("{node} failed"))?;
            match &mut probe {
                Probe::None => {}
                Probe::Timing(record) => record(&self.graph, node, started.elapsed()),
                Probe::NonFinite => {
                    for &output in &node.outputs {
                        if !is_finite(&self.read(output, memory)?)? {
                            check.found(&self.graph, node)?;
                        }
                    }
                }
            }
        }
        check.end()?;
        let outputs = self
            .graph
            .outputs
            .iter()
            .map(|&output| self.read(output, memory))
            .collect();
        for &(state, new) in &self.graph.updates {
            self.copy(new, state, memory);
        }
        outputs
    }

    fn launch(&self, node: &Node, kernel: &Kernel, memory: &RunBuffers) -> Result<()> {
        let regions = |values: &[Value]| {
            values
                .iter()
                .map(|&value| self.region(value, memory))
                .collect()
        };
        let (mut reads, writes): (Vec<Region>, Vec<Region>) =
            (regions(&node.inputs), regions(&node.outputs));
        for pair in &kernel.in_place {
            self.copy(node.inputs[pair.input], node.outputs[pair.output], memory);
            reads[pair.input] = reads[pair.input].empty();
        }
        kernel.launch(&self.graph, node, memory.world, &reads, &writes)
    }

    fn region<'a>(&self, value: Value, memory: &'a RunBuffers) -> Region<'a> {
        let buffer = match self.plan.buffer(value) {
            BufferId::Feed(index) => &memory.feeds[index],
            BufferId::State(index) => &memory.state[index],
            BufferId::Slot(index) => &memory.slots[self.buffer_indices[index]],
        };
        buffer.region(self.graph.shape(value).bytes())
    }

    /// Copies one value's bytes into another value's buffer, unless the two share a buffer.
    fn copy(&self, from: Value, to: Value, memory: &RunBuffers) {
        if self.plan.buffer(from) != self.plan.buffer(to) {
            borrow(
                &[self.region(from, memory)],
                &[self.region(to, memory)],
                |from, mut to| elementwise::copy(from[0], to[0]),
            );
        }
    }

    fn read(&self, value: Value, memory: &RunBuffers) -> Result<Tensor> {
        let shape = self.graph.shape(value);
        Ok(borrow(&[self.region(value, memory)], &[], |bytes, _| {
            InputOperand {
                bytes: bytes[0],
                shape,
            }
            .to_tensor()
        })?)
    }
}
