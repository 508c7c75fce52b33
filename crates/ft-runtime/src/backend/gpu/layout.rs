//! Assigns an address to each value of a GPU program.
//!
//! A value that is a view of another's buffer takes no memory. The remaining values get slots from a
//! [`MemoryPlan`], as on the CPU. The slots lie in one allocation, since kernels take
//! addresses rather than tensors.

use std::{cmp::min_by_key, collections::HashSet};

use anyhow::Result;

use super::views::{moves_nothing, views};
use crate::kernels::cuda::{Steps, View};
use ft_graph::{
    Binary, CollectiveKind, Composite, Graph, Input, Node, Op, Primitive, Value,
    passes::{BufferId, InPlace, MemoryPlan, awaited_at},
};

pub struct ArenaLayout {
    /// For each value, the value that owns its buffer, and its view relative to that buffer's
    /// start.
    views: Vec<(Value, View)>,
    plan: MemoryPlan,
    feed_offsets: Vec<usize>,
    slot_offsets: Vec<usize>,
    /// The indices of the nodes that are not mere views. Each transfer comes with the position in
    /// this list at which it is awaited.
    pub working: Vec<(usize, Option<usize>)>,
    /// The bytes that the feeds take, at the start of the device memory.
    pub feed_bytes: usize,
    pub device_bytes: usize,
    pub host_bytes: usize,
}

/// The base addresses of a program's working memory on the device and on the host, and of its
/// state.
pub struct Addresses {
    pub device: u64,
    pub host: u64,
    /// The address of each of the graph's state inputs.
    pub state: Vec<u64>,
}

impl ArenaLayout {
    pub fn new(graph: &Graph) -> Result<Self> {
        let views = views(graph);
        let owner = |value: Value| views[value.index()].0;
        let working: Vec<usize> = (0..graph.nodes.len())
            .filter(|&index| !moves_nothing(&graph.nodes[index], &views))
            .collect();

        // The memory plan knows nothing of views, so it is given a graph in which each value is
        // replaced by its buffer's owner.
        let mut owners = graph.clone();
        owners.nodes = working
            .iter()
            .map(|&index| graph.nodes[index].clone())
            .collect();
        owners.replace_results(owner);
        let updated: HashSet<Value> = graph.updates.iter().map(|&(state, _)| state).collect();
        let mut in_place_pairs = Vec::new();
        for node in &mut owners.nodes {
            let is_whole = |value: Value| owner(value) == value;
            // A sum takes the place of its running total, and any other addition that of its first term.
            let is_total = |&last: &Value| updated.contains(&last) || !is_whole(node.inputs[0]);
            let mut own = in_place(node, node.inputs.last().is_some_and(is_total));
            own.retain(|pair| {
                is_whole(node.inputs[pair.input]) && is_whole(node.outputs[pair.output])
            });
            in_place_pairs.push(own);
            node.inputs
                .iter_mut()
                .chain(&mut node.outputs)
                .for_each(|value| *value = owner(*value));
        }
        // Either plan may leave gaps, so the one that needs less memory is taken.
        let pairs = |node: usize| &in_place_pairs[node][..];
        let plans = [
            MemoryPlan::new(&owners, pairs)?,
            MemoryPlan::for_arena(&owners, pairs)?,
        ];
        let [by_size, packed] = plans.map(|plan| (plan.offsets(Steps::ALIGNMENT), plan));
        let ((slot_offsets, [slot_bytes, host_bytes]), plan) =
            min_by_key(by_size, packed, |((_, sizes), _)| sizes[0]);

        let mut feed_bytes = 0;
        let place = |feed: &Input| {
            let length = graph
                .shape(feed.value)
                .bytes()
                .next_multiple_of(Steps::ALIGNMENT);
            feed_bytes += length;
            feed_bytes - length
        };
        let feed_offsets = graph.feeds.iter().map(place).collect();
        Ok(Self {
            working: working.into_iter().zip(awaited_at(&owners)).collect(),
            views,
            plan,
            feed_offsets,
            slot_offsets,
            feed_bytes,
            device_bytes: feed_bytes + slot_bytes,
            host_bytes,
        })
    }

    pub fn feed_offset(&self, index: usize) -> usize {
        self.feed_offsets[index]
    }

    pub fn view(&self, value: Value, at: &Addresses) -> View {
        let (owner, view) = self.views[value.index()];
        let start = match self.plan.buffer(owner) {
            BufferId::Feed(index) => at.device + self.feed_offsets[index] as u64,
            BufferId::State(index) => at.state[index],
            BufferId::Slot(index) if self.plan.on_host[index] => {
                at.host + self.slot_offsets[index] as u64
            }
            BufferId::Slot(index) => {
                at.device + (self.feed_bytes + self.slot_offsets[index]) as u64
            }
        };
        View {
            address: start + view.address,
            ..view
        }
    }
}

/// The inputs that a node's kernel updates in place. Each must be copied first if it cannot share
/// its output's buffer.
fn in_place(node: &Node, adds_to_total: bool) -> Vec<InPlace> {
    let pair = |input, output| InPlace { input, output };
    match &node.op {
        Op::Primitive(Primitive::Binary(Binary::Add)) if adds_to_total => vec![pair(1, 0)],
        Op::Primitive(Primitive::Scatter | Primitive::Binary(Binary::Add)) => vec![pair(0, 0)],
        Op::Primitive(Primitive::Collective(collective))
            if matches!(collective.kind, CollectiveKind::AllReduce(_)) =>
        {
            vec![pair(0, 0)]
        }
        Op::Backward(backward) => InPlace::totals(backward, node.inputs.len()).collect(),
        op if op.optimizer_step().is_some() => (0..node.outputs.len())
            .map(|index| pair(index, index))
            .collect(),
        Op::Composite(Composite::FusedMatmul(op)) if op.has_addend => {
            vec![pair(node.inputs.len() - 1, 0)]
        }
        Op::Composite(Composite::CausalConv(_) | Composite::GatedDeltaRule(_))
            if node.outputs.len() == 2 =>
        {
            vec![pair(node.inputs.len() - 2, 1)]
        }
        Op::Composite(Composite::DequantizeMatmul(_)) if node.inputs.len() == 4 => vec![pair(3, 0)],
        Op::Composite(Composite::QuantizedMatmul(_)) if node.inputs.len() == 5 => vec![pair(4, 0)],
        _ => Vec::new(),
    }
}
