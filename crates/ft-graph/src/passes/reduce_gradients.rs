//! Sums each gradient over the ranks, so that a rank ends a step with the shard that it updates.
//!
//! FSDP's ranks reduce-scatter after every micro-batch. Along the data axis, a rank accumulates by
//! itself, and reduce-scatters once, in the step's last micro-batch.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use candle_core::DType;

use super::prune;
use crate::{Builder, CollectiveKind, Graph, ProcessGroup, Reduce, Shape, Sharding, Value};

/// Where a micro-batch lies in its step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepPosition {
    pub is_first: bool,
    pub is_last: bool,
}

impl StepPosition {
    /// The position of a step's only micro-batch.
    pub const ONLY: Self = Self::of(0, 1);

    /// The position of micro-batch `index` in a step that has `count`.
    pub const fn of(index: usize, count: usize) -> Self {
        Self {
            is_first: index == 0,
            is_last: index + 1 == count,
        }
    }

    /// Whether the backward pass adds straight into the state of a gradient with this sharding. It
    /// cannot if a reduce-scatter comes first, and need not if it overwrites a local sum.
    pub fn accumulates_in_place(self, sharding: &Sharding) -> bool {
        sharding.fsdp_stages().is_empty() && (sharding.data_stages().is_empty() || !self.is_first)
    }
}

/// The name and the shape of the state in which a rank accumulates the gradient `name` before the
/// data axis reduces it. There is none without such an axis.
pub fn local_sum(name: &str, sharding: &Sharding) -> Option<(String, Shape)> {
    let data = sharding.data_stages();
    let shape = match sharding.fsdp_stages().is_empty() {
        true => sharding.partition_shape(),
        false => sharding.gathered(&data),
    };
    (!data.is_empty()).then(|| (format!("{name}:local"), shape))
}

/// Reduces each of these gradients, by name, as soon as it has been computed. The graph must update
/// them, accumulated as [`StepPosition::accumulates_in_place`] says. They cross nodes
/// in the dtype `between_nodes`.
pub fn reduce_gradients(
    mut graph: Graph,
    gradients: &BTreeMap<String, Sharding>,
    position: StepPosition,
    between_nodes: DType,
) -> Result<Graph> {
    if graph.mesh.ranks() == 1 {
        return Ok(graph);
    }
    let mut computed = HashMap::new();
    graph.state.retain_mut(|input| {
        let Some((name, sharding)) = gradients.get_key_value(&*input.name) else {
            return true;
        };
        let updates = graph
            .updates
            .extract_if(.., |(state, _)| *state == input.value);
        computed.extend(updates.map(|(_, new)| (new, name)));
        if let Some((local, _)) = local_sum(name, sharding) {
            input.name = local.into();
        }
        position.accumulates_in_place(sharding)
    });

    let nodes = std::mem::take(&mut graph.nodes);
    let mut pass = ReducePass {
        g: Builder::extending(graph),
        position,
        between_nodes,
    };
    let mut idle = gradients.clone();
    for node in nodes {
        let outputs = node.outputs.clone();
        pass.g.origin = node.origin.clone();
        pass.g.graph.nodes.push(node);
        for output in outputs {
            if let Some(&name) = computed.get(&output) {
                pass.reduce(name, &gradients[name], Some(output));
                idle.remove(name);
            }
        }
    }
    // A gradient that this graph does not compute may be computed by another micro-batch of the step.
    for (name, sharding) in &idle {
        pass.reduce(name, sharding, None);
    }
    prune(&mut pass.g.graph);
    pass.g.finish()
}

struct ReducePass {
    g: Builder,
    position: StepPosition,
    between_nodes: DType,
}

impl ReducePass {
    /// Adds this micro-batch's gradient, if it has one, to the step's sum. The last micro-batch then
    /// completes the sum.
    fn reduce(&mut self, name: &str, sharding: &Sharding, gradient: Option<Value>) {
        let (fsdp, data) = (sharding.fsdp_stages(), sharding.data_stages());
        let shard = self.g.state(name, sharding.local());
        let local = local_sum(name, sharding).map(|(name, shape)| self.g.state(&name, shape));
        let sum = local.unwrap_or(shard);
        let overwrites = local.is_some() && self.position.is_first;
        let mut new = match gradient {
            None if overwrites => self.g.fill(self.g.shape(sum).clone(), 0.0),
            None => sum,
            Some(gradient) if fsdp.is_empty() => gradient,
            Some(gradient) => {
                let padded = self.g.repack(gradient, &sharding.padded().dims);
                let part = self.reduce_scatter(&fsdp, padded);
                if overwrites {
                    part
                } else {
                    self.g.add(part, sum)
                }
            }
        };
        if local.is_some() {
            self.update(sum, new);
            if !self.position.is_last {
                return;
            }
            let padded = self.g.repack(new, &sharding.gathered(&data).dims);
            new = self.reduce_scatter(&data, padded);
        }
        if self.position.is_last {
            new = self.g.all_reduce(sharding.copies(), new);
        }
        self.update(shard, new);
    }

    fn update(&mut self, state: Value, new: Value) {
        if new != state {
            self.g.update(state, new);
        }
    }

    /// Reduce-scatters over each group in turn.
    ///
    /// A reduce-scatter in bf16 would round at every hop of its ring, so its error would grow with the
    /// ranks. Between nodes each term is rounded once instead, sent to its owner, and summed there in f32.
    fn reduce_scatter(&mut self, groups: &[ProcessGroup], mut x: Value) -> Value {
        let g = &mut self.g;
        for &group in groups {
            if self.between_nodes == g.dtype(x) || !g.graph.mesh.crosses_nodes(group) {
                x = g.collective(CollectiveKind::ReduceScatter, group, x);
                continue;
            }
            let mut dims = g.dims(x);
            dims[0] /= group.size;
            let rounded = g.convert(x, self.between_nodes);
            let terms = g.collective(CollectiveKind::AllToAll, group, rounded);
            let terms = g.reshape(terms, &[group.size, dims.iter().product()]);
            let terms = g.to_f32(terms);
            let sum = g.reduce(Reduce::Sum, terms, 0);
            x = g.reshape(sum, &dims);
        }
        x
    }
}
