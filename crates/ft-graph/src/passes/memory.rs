//! Static memory planning: assigns each value a buffer before the program runs.

use std::{
    collections::{BTreeMap, HashMap},
    iter::successors,
};

use anyhow::{Result, ensure};
use candle_core::DType;

use crate::{Backward, Graph, Node, Op, Primitive, Shape, Value};

/// The buffer that holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferId {
    /// The buffer of the graph's feed at this index.
    Feed(usize),
    /// The buffer of the graph's state input at this index.
    State(usize),
    /// The working buffer at this index of [`MemoryPlan::slots`].
    Slot(usize),
}

/// Declares that a kernel works in place: it expects the output's buffer to hold the input's
/// contents already, and does not read the input. The plan gives both one buffer if nothing else
/// needs the input. Otherwise the backend copies the input first.
#[derive(Clone, Copy, Debug)]
pub struct InPlace {
    pub input: usize,
    pub output: usize,
}

impl InPlace {
    /// The pairs of a backward op with this many inputs: each running total, and the output that continues it.
    pub fn totals(backward: &Backward, inputs: usize) -> impl Iterator<Item = Self> {
        let first = inputs - backward.totals().count();
        (backward.totals().zip(first..)).map(|(output, input)| Self { input, output })
    }
}

/// The assignment of a graph's values to buffers. Values that are never live together may share
/// one.
#[derive(Debug)]
pub struct MemoryPlan {
    buffers: Vec<Option<BufferId>>,
    /// The working buffers that the program needs in addition to its inputs.
    pub slots: Vec<Shape>,
    /// For each slot, whether it holds offloaded activations and therefore lies in host memory.
    pub on_host: Vec<bool>,
    /// In program order, each slot when it is first written and, if it is never reused, again when it is freed.
    events: Vec<usize>,
}

/// For each node that is a transfer, the index of the node before which it must have finished. That
/// is the first reader of its output, or `usize::MAX` for the end of the run.
///
/// An offload is awaited sooner, at the end of the next block. Its reader is far away in the
/// backward pass, and its source buffer cannot be reused until the copy has finished.
pub fn awaited_at(graph: &Graph) -> Vec<Option<usize>> {
    let mut first_reads = vec![usize::MAX; graph.value_count()];
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        (node.inputs.iter()).for_each(|input| first_reads[input.index()] = index);
    }
    let awaited = |(index, node): (usize, &Node)| {
        let read = first_reads[node.outputs[0].index()];
        match &node.op {
            Op::Primitive(Primitive::Offload) => {
                let overdue = node.origin.block.map(|block| block + 1);
                let mut later = graph.nodes[index..].iter();
                let wait = later.position(|Node { op, origin, .. }| {
                    matches!(op, Op::Composite(_))
                        && (origin.block.is_none() || origin.block > overdue)
                });
                Some(wait.map_or(read, |wait| read.min(index + wait)))
            }
            _ => node.is_transfer().then_some(read),
        }
    };
    graph.nodes.iter().enumerate().map(awaited).collect()
}

/// For each value, the index of the last node during which it must stay live, or `usize::MAX` for a
/// result. A transfer's input stays live until the transfer is awaited.
fn last_uses(graph: &Graph) -> Vec<usize> {
    let mut last = last_mentions(graph);
    for (node, awaited) in graph.nodes.iter().zip(awaited_at(graph)) {
        if let Some(awaited) = awaited {
            let last = &mut last[node.inputs[0].index()];
            *last = awaited.max(*last);
        }
    }
    last
}

/// For each value, the index of the last node that reads or writes it, or `usize::MAX` for a
/// result.
pub fn last_mentions(graph: &Graph) -> Vec<usize> {
    let mut last = vec![0; graph.value_count()];
    for (index, node) in graph.nodes.iter().enumerate() {
        node.inputs
            .iter()
            .chain(&node.outputs)
            .for_each(|value| last[value.index()] = index);
    }
    graph
        .results()
        .for_each(|result| last[result.index()] = usize::MAX);
    last
}

/// Each state input that the graph replaces without reading it, and the value that can be computed
/// straight into its buffer: the new value, or the one that in-place kernels turn into it.
fn overwrites<'a>(graph: &Graph, in_place: impl Fn(usize) -> &'a [InPlace]) -> Vec<(Value, Value)> {
    let uses = graph.use_counts();
    // Each value that a node computes, and the input that it takes the place of, if any.
    let mut computed = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        computed.extend(node.outputs.iter().map(|&output| (output, None)));
        let pair = |it: &InPlace| (node.outputs[it.output], Some(node.inputs[it.input]));
        computed.extend(in_place(index).iter().map(pair));
    }
    let is_private = |value: &Value| uses[value.index()] == 1 && computed.contains_key(value);
    let source = |&(state, new): &(Value, Value)| {
        let fits = graph.shape(new).bytes() == graph.shape(state).bytes();
        let is_only_result = graph.results().filter(|&result| result == new).count() == 1;
        let chain = successors(Some(new), |value| computed.get(value)?.filter(is_private));
        (computed.contains_key(&new) && fits && is_only_result)
            .then(|| (state, chain.last().unwrap_or(new)))
    };
    let unread = graph
        .updates
        .iter()
        .filter(|(state, _)| uses[state.index()] == 0);
    unread.filter_map(source).collect()
}

impl MemoryPlan {
    /// Plans the graph's buffers. `in_place` returns the in-place pairs of the kernel at a node's
    /// index.
    ///
    /// A slot is reused only for a value of the same dtype and size. Since layers repeat, this
    /// wastes little, and a saved activation never occupies a buffer that is too large for it.
    pub fn new<'a>(graph: &Graph, in_place: impl Fn(usize) -> &'a [InPlace]) -> Result<Self> {
        Self::plan(graph, in_place, true)
    }

    /// Like [`Self::new`], for slots that lie in one allocation. No slot is reused, but [`Self::offsets`]
    /// gives the memory of a dead value to later values of any size.
    pub fn for_arena<'a>(graph: &Graph, in_place: impl Fn(usize) -> &'a [InPlace]) -> Result<Self> {
        Self::plan(graph, in_place, false)
    }

    fn plan<'a>(
        graph: &Graph,
        in_place: impl Fn(usize) -> &'a [InPlace],
        reuses_slots: bool,
    ) -> Result<Self> {
        let mut plan = Self {
            events: Vec::new(),
            buffers: vec![None; graph.value_count()],
            slots: Vec::new(),
            on_host: Vec::new(),
        };
        for (index, feed) in graph.feeds.iter().enumerate() {
            plan.buffers[feed.value.index()] = Some(BufferId::Feed(index));
        }
        let mut writable = vec![false; graph.state.len()];
        for (index, state) in graph.state.iter().enumerate() {
            plan.buffers[state.value.index()] = Some(BufferId::State(index));
        }
        for &(state, _) in &graph.updates {
            if let BufferId::State(index) = plan.buffer(state) {
                writable[index] = true;
            }
        }

        for (state, source) in overwrites(graph, &in_place) {
            plan.buffers[source.index()] = Some(plan.buffer(state));
        }

        let (mentions, last_uses) = (last_mentions(graph), last_uses(graph));
        // `dying` lists the values whose buffers become free after each node. `overwritten` marks
        // the values whose buffer an in-place kernel has taken over.
        let mut dying: Vec<Vec<Value>> = vec![Vec::new(); graph.nodes.len()];
        let mut overwritten = vec![false; graph.value_count()];
        let mut in_transit = vec![0; graph.value_count()];
        let mut free: HashMap<(DType, usize, bool), Vec<usize>> = HashMap::new();
        let kind = |shape: &Shape, on_host| (shape.dtype, shape.elements(), on_host);
        for (index, (node, awaited)) in graph.nodes.iter().zip(awaited_at(graph)).enumerate() {
            for &value in node.inputs.iter().chain(&node.outputs) {
                if mentions[value.index()] == index
                    && let Some(dying) = dying.get_mut(last_uses[value.index()])
                    && !dying.contains(&value)
                {
                    dying.push(value);
                }
            }
            for pair in in_place(index) {
                let input = node.inputs[pair.input];
                let read_once = node.inputs.iter().filter(|&&other| other == input).count() == 1;
                let may_overwrite = match plan.buffer(input) {
                    BufferId::Feed(_) => false,
                    BufferId::State(state) => writable[state],
                    BufferId::Slot(_) => true,
                };
                let is_last =
                    mentions[input.index()] == index && in_transit[input.index()] <= index;
                if may_overwrite && read_once && is_last {
                    overwritten[input.index()] = true;
                    plan.buffers[node.outputs[pair.output].index()] = Some(plan.buffer(input));
                }
            }
            if let Some(awaited) = awaited {
                let until = &mut in_transit[node.inputs[0].index()];
                *until = awaited.max(*until);
            }
            let on_host = matches!(node.op, Op::Primitive(Primitive::Offload));
            for &output in &node.outputs {
                let shape = graph.shape(output);
                plan.buffers[output.index()].get_or_insert_with(|| {
                    // Reuse the most recently freed slot, which is the likeliest to be in cache.
                    let reused = free.get_mut(&kind(shape, on_host)).and_then(Vec::pop);
                    BufferId::Slot(reused.unwrap_or_else(|| {
                        plan.events.push(plan.slots.len());
                        plan.slots.push(shape.clone());
                        plan.on_host.push(on_host);
                        plan.slots.len() - 1
                    }))
                });
            }
            for &value in dying[index]
                .iter()
                .filter(|value| !overwritten[value.index()])
            {
                if let BufferId::Slot(slot) = plan.buffer(value) {
                    let kind = kind(&plan.slots[slot], plan.on_host[slot]);
                    match reuses_slots {
                        true => free.entry(kind).or_default().push(slot),
                        false => plan.events.push(slot),
                    }
                }
            }
        }

        // Updates that were not made in place are copied after the last node, in any order, so no
        // new value may lie in the buffer of other state.
        for &(state, new) in &graph.updates {
            let own = !matches!(plan.buffer(new), BufferId::State(_))
                || plan.buffer(new) == plan.buffer(state);
            ensure!(
                own,
                "the update of {state} lies in the buffer of other state"
            );
        }
        Ok(plan)
    }

    pub fn buffer(&self, value: Value) -> BufferId {
        self.buffers[value.index()].expect("a verified graph defines a value before using it")
    }

    /// Each slot's offset in the device's or the host's allocation, and the sizes of those two. A slot
    /// takes the smallest gap that it fits in.
    pub fn offsets(&self, alignment: usize) -> (Vec<usize>, [usize; 2]) {
        // The gaps of each allocation, by their start. The last one has no end.
        let mut gaps = [(); 2].map(|()| BTreeMap::from([(0, usize::MAX)]));
        let (mut offsets, mut sizes) = (Vec::with_capacity(self.slots.len()), [0; 2]);
        for &slot in &self.events {
            let memory = usize::from(self.on_host[slot]);
            let (gaps, length) = (
                &mut gaps[memory],
                self.slots[slot].bytes().max(1).next_multiple_of(alignment),
            );
            if let Some(&start) = offsets.get(slot) {
                let end = gaps.remove(&(start + length)).unwrap_or(start + length);
                let before = gaps
                    .range(..start)
                    .next_back()
                    .filter(|&(_, &end)| end == start);
                gaps.insert(before.map_or(start, |(&start, _)| start), end);
                continue;
            }
            let fitting = gaps.iter().filter(|&(start, end)| end - start >= length);
            let (&start, &end) = fitting
                .min_by_key(|&(start, end)| end - start)
                .expect("the last gap fits anything");
            gaps.remove(&start);
            gaps.extend((start + length < end).then_some((start + length, end)));
            sizes[memory] = sizes[memory].max(start + length);
            offsets.push(start);
        }
        (offsets, sizes)
    }

    /// The total bytes of the slots that are in device memory.
    pub fn bytes(&self) -> usize {
        let slots = self.slots.iter().zip(&self.on_host);
        (slots
            .filter(|&(_, &on_host)| !on_host)
            .map(|(slot, _)| slot.bytes()))
        .sum()
    }
}
