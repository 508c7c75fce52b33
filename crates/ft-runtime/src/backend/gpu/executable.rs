//! Lowers a program to the steps (kernel launches, matmuls and transfers) that a driver issues.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::{
    attention::{CudnnCandidate, RaggedMasks},
    layout::{Addresses, ArenaLayout},
    lazy_zero_grad::LazyZeros,
    lower::PlacedNode,
    optimizer,
    prepare::{PreparedGraph, is_lm_head, prepare},
};
use crate::kernels::cuda::{
    CollectiveCall, Driver, GpuProperties, Memcpy, Step, Steps, Transfer, View, elementwise,
};
use ft_graph::{CollectiveKind, Graph, Node, Op, Primitive, Value};

/// A program that is prepared and laid out, but not yet tied to addresses.
pub struct GpuExecutable {
    pub prepared: PreparedGraph,
    pub layout: ArenaLayout,
    pub lazy_zeros: LazyZeros,
}

/// Everything that lowering depends on, apart from the program.
pub struct LoweringContext<'a> {
    pub chip: &'a GpuProperties,
    pub rank: usize,
    /// The names of the ops whose kernels must not be used.
    pub disabled_ops: &'a BTreeSet<String>,
    pub addresses: Addresses,
    /// For each f32 weight that has a bf16 copy, the copy's location, so that an update can write
    /// both.
    pub bf16_copies: HashMap<Value, View>,
    /// Whether the gradients are lazily zeroed, so that the program must overwrite them.
    pub overwrites_gradients: bool,
}

/// The steps of one node, or of a batch of consecutive nodes that share launches.
pub struct StepGroup {
    /// The index of the first node, or `None` for the final steps that apply the state updates.
    pub node: Option<usize>,
    pub steps: Vec<Step>,
    /// Whether the node must run as plain Candle ops, after the steps.
    pub falls_back: bool,
    pub cudnn: Option<CudnnCandidate>,
}

impl StepGroup {
    /// The steps for a run with these masks: cuDNN's if it can run the node, and else the group's own.
    pub fn steps_for(&self, driver: &mut impl Driver, masks: &RaggedMasks) -> Vec<Step> {
        let Some(fused) = self.cudnn.and_then(|it| it.steps(driver, masks)) else {
            return self.steps.clone();
        };
        let awaits = self
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Await(_)));
        awaits.cloned().chain(fused).collect()
    }
}

#[derive(Default)]
pub struct LoweredProgram {
    pub groups: Vec<StepGroup>,
    pub scratch_bytes: usize,
    /// The weights whose bf16 copies the program writes as it updates them.
    pub bf16_copies_written: Vec<Value>,
}

impl GpuExecutable {
    pub fn new(graph: Graph) -> Result<Self> {
        let prepared = prepare(graph)?;
        Ok(Self {
            layout: ArenaLayout::new(&prepared.graph)?,
            lazy_zeros: LazyZeros::of(&prepared.graph),
            prepared,
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.prepared.graph
    }

    /// Lowers every node. Scratch memory is placed directly after the layout's device memory.
    pub fn lower(&self, context: &LoweringContext) -> LoweredProgram {
        let (graph, working) = (self.graph(), &self.layout.working);
        let scratch = context.addresses.device + self.layout.device_bytes as u64;
        let mut lowered = LoweredProgram::default();
        // The transfers in flight: for each, its position in `working` and the position at which it
        // is awaited.
        let mut pending: Vec<(usize, usize)> = Vec::new();
        let mut position = 0;
        while position < working.len() {
            let mut steps = Steps::new(context.chip, scratch);
            steps.list.extend(
                pending
                    .extract_if(.., |&mut (_, awaited)| awaited <= position)
                    .map(|(start, _)| Step::Await(start)),
            );
            let batch = &working[position..position + self.batch_at(position, &pending)];
            let nodes: Vec<PlacedNode> = batch
                .iter()
                .map(|&(index, _)| self.place_node(&graph.nodes[index], context))
                .collect();
            let first = &nodes[0];
            let mut falls_back = false;
            if let Some(awaited) = batch.iter().filter_map(|&(_, awaited)| awaited).min() {
                steps.list.push(Step::Start(position, transfer(&nodes)));
                pending.push((position, awaited));
            } else if context.disabled_ops.contains(&first.node.op.name()) {
                falls_back = true;
            } else if optimizer::lower(&nodes, &context.bf16_copies, &self.lazy_zeros, &mut steps)
                .is_some()
            {
                lowered
                    .bf16_copies_written
                    .extend(nodes.iter().map(|placed| placed.node.inputs[0]));
            } else {
                falls_back = first.lower(&mut steps).is_none();
            }
            // Memory is planned for cuDNN whether or not it is installed, so that `ft plan` need not know.
            let cudnn = CudnnCandidate::of(first, context.chip, scratch).filter(|_| !falls_back);
            let scratch_bytes = cudnn
                .map_or(0, |it| it.fused.scratch_bytes)
                .max(steps.scratch_bytes);
            lowered.scratch_bytes = lowered.scratch_bytes.max(scratch_bytes);
            lowered.groups.push(StepGroup {
                node: Some(batch[0].0),
                steps: steps.list,
                falls_back,
                cudnn,
            });
            position += if falls_back { 1 } else { batch.len() };
        }

        let mut steps = Steps::new(context.chip, scratch);
        steps
            .list
            .extend(pending.into_iter().map(|(start, _)| Step::Await(start)));
        let view = |value| self.layout.view(value, &context.addresses);
        graph
            .updates
            .iter()
            .for_each(|&(state, new)| elementwise::copy(&mut steps, view(new), view(state)));
        lowered.groups.push(StepGroup {
            node: None,
            steps: steps.list,
            falls_back: false,
            cudnn: None,
        });
        lowered
    }

    /// How many nodes from position `start` on share one launch. These are optimiser updates that
    /// differ only in their tensors and weight decay, or independent collectives of one process
    /// group. All-to-alls are point-to-point calls, which are kept apart from the other kinds.
    fn batch_at(&self, start: usize, pending: &[(usize, usize)]) -> usize {
        let working = &self.layout.working;
        let node = |position: usize| &self.graph().nodes[working[position].0];
        let group = |node: &Node| match node.op {
            Op::Primitive(Primitive::Collective(collective)) => Some((
                collective.group,
                collective.kind == CollectiveKind::AllToAll,
            )),
            _ => None,
        };
        let kind = |position| (optimizer::batch_key(node(position)), group(node(position)));
        let mut limit = pending
            .iter()
            .map(|&(_, awaited)| awaited)
            .fold(working.len(), usize::min);
        let mut end = start + 1;
        while kind(start) != (None, None) {
            limit = limit.min(working[end - 1].1.unwrap_or(usize::MAX));
            if end >= limit || kind(end) != kind(start) {
                break;
            }
            end += 1;
        }
        end - start
    }

    fn place_node<'a>(&'a self, node: &'a Node, context: &LoweringContext) -> PlacedNode<'a> {
        let view = |&value: &Value| self.layout.view(value, &context.addresses);
        let mut x: Vec<View> = node.inputs.iter().map(view).collect();
        if let Some(rounded) = is_lm_head(node)
            .then(|| self.prepared.bf16_heads.get(&node.inputs[1]))
            .flatten()
        {
            x[1] = view(rounded);
        }
        PlacedNode {
            graph: self.graph(),
            node,
            x,
            y: node.outputs.iter().map(view).collect(),
            rank: context.rank,
            overwrites_total: context.overwrites_gradients
                && node
                    .inputs
                    .last()
                    .is_some_and(|sum| self.lazy_zeros.overwritable.contains(sum)),
        }
    }
}

fn transfer(nodes: &[PlacedNode]) -> Transfer {
    let exchange = |placed: &PlacedNode| match placed.node.op {
        Op::Primitive(Primitive::Collective(collective)) => Some(CollectiveCall {
            collective,
            from: placed.x[0],
            to: placed.y[0],
        }),
        _ => None,
    };
    match nodes.iter().map(exchange).collect() {
        Some(exchanges) => Transfer::Ranks(exchanges),
        None => Transfer::Host(Memcpy {
            from: nodes[0].x[0],
            to: nodes[0].y[0],
        }),
    }
}
