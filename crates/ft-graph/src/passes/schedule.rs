//! Reorders nodes so that collectives and host copies overlap with computation.

use crate::{Binary, CollectiveKind, Graph, Node, Op, Phase, Primitive};

/// The slots within a stage (one block's forward or backward pass), in execution order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StageSlot {
    /// Casts the weight shards that are about to be all-gathered to bf16.
    Cast,
    /// Starts later stages' weight all-gathers and activation reloads.
    Prefetch,
    Compute,
    /// Adds up what the previous stage's reductions brought.
    Accumulate,
    /// Starts gradient reductions, consecutively, so that they form one bucket.
    Reduce,
}

/// When a node runs: this many stages before its own, and in this slot or later.
#[derive(Clone, Copy)]
struct Timing {
    lead: isize,
    slot: StageSlot,
}

/// Prefetches each block's weights and offloaded activations, and overlaps the reduction of its
/// gradients with the next blocks. Collectives that follow from each other, as those inside and
/// between nodes do, run one stage apart. The pass only reorders nodes, so a backend with its own
/// scheduler can skip it.
pub fn schedule(mut graph: Graph) -> Graph {
    if !graph.nodes.iter().any(Node::is_transfer) {
        return graph;
    }
    let timings = timings(&graph);
    // The earliest stage and slot in which each value may be read.
    let mut ready = vec![(isize::MIN, StageSlot::Cast); graph.value_count()];
    let (mut stage, mut previous) = (0, graph.nodes[0].origin.stage());
    let mut timed = Vec::new();
    for (node, Timing { lead, slot }) in std::mem::take(&mut graph.nodes).into_iter().zip(timings) {
        stage += isize::from(node.origin.stage() != previous);
        previous = node.origin.stage();
        let inputs = node.inputs.iter().map(|input| ready[input.index()]);
        let (when, earliest_slot) = inputs.fold((stage - lead, slot), Ord::max);
        let time = (when, earliest_slot.max(slot));
        for output in &node.outputs {
            ready[output.index()] = match slot {
                StageSlot::Reduce => (when + 1, StageSlot::Accumulate),
                _ => time,
            };
        }
        timed.push((time, node));
    }
    timed.sort_by_key(|&(time, _)| time);
    graph.nodes = timed.into_iter().map(|(_, node)| node).collect();
    graph
}

/// For each node, whether it is a transfer that [`schedule`] overlaps with other blocks. The layer
/// that starts any other transfer waits for it.
pub fn overlapped_transfers(graph: &Graph) -> Vec<bool> {
    let timed = graph.nodes.iter().zip(timings(graph));
    timed
        .map(|(node, it)| node.is_transfer() && it.slot != StageSlot::Compute)
        .collect()
}

fn timings(graph: &Graph) -> Vec<Timing> {
    use {CollectiveKind::AllGather, Primitive::*};
    let mut is_weight = vec![false; graph.value_count()];
    (graph.state.iter()).for_each(|input| is_weight[input.value.index()] = true);
    for node in &graph.nodes {
        let passes_on = match node.op {
            Op::Primitive(Collective(collective)) => collective.kind == AllGather,
            _ => matches!(node.op, Op::Primitive(Convert(_))),
        };
        is_weight[node.outputs[0].index()] = passes_on && is_weight[node.inputs[0].index()];
    }

    // `awaited` marks the values that something other than the reduction of gradients needs, so they
    // cannot be delayed. `gathers` counts the all-gathers in a row that a weight is yet to go through.
    let (mut awaited, mut gathers) = (
        vec![false; graph.value_count()],
        vec![0; graph.value_count()],
    );
    (graph.outputs.iter()).for_each(|output| awaited[output.index()] = true);
    let time = |node: &Node| {
        let output = node.outputs[0].index();
        let mut can_wait = node.origin.phase == Phase::Backward && !awaited[output];
        let (lead, slot) = match &node.op {
            Op::Primitive(Reload) => (1, StageSlot::Prefetch),
            Op::Primitive(Convert(_)) if gathers[output] > 0 => (gathers[output], StageSlot::Cast),
            Op::Primitive(Collective(_)) if is_weight[output] => {
                let (lead, input) = (gathers[output] + 1, node.inputs[0].index());
                gathers[input] = lead.max(gathers[input]);
                (lead, StageSlot::Prefetch)
            }
            Op::Primitive(Collective(_)) if can_wait => (0, StageSlot::Reduce),
            Op::Primitive(
                Binary(self::Binary::Add) | Convert(_) | Reshape(_) | Reduce(..) | Concat { .. },
            ) => (0, StageSlot::Compute),
            _ => {
                can_wait = false;
                (0, StageSlot::Compute)
            }
        };
        (node.inputs.iter()).for_each(|input| awaited[input.index()] |= !can_wait);
        Timing { lead, slot }
    };
    let mut timings = Vec::from_iter(graph.nodes.iter().rev().map(time));
    timings.reverse();
    timings
}
