//! All-gathers sharded weights where a program reads them.
//!
//! The pass runs after `recompute`. So a weight that FSDP gathers is never saved for the backward
//! pass, and a gradient stays f32 even if its weight is gathered in bf16.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use candle_core::DType;

use super::prune;
use crate::{Builder, Composite, Graph, Node, Op, ProcessGroup, Shape, Sharding, Value};

/// A weight that is stored in shards, and how programs come by the whole of it.
///
/// It is gathered in two parts. The result of the first is kept as state, and is gathered again only
/// after the weight has changed. The rest is gathered in every stage that reads the weight.
#[derive(Clone, Debug)]
pub struct ShardedWeight {
    pub sharding: Sharding,
    /// The dtype that the weight travels and is kept in.
    pub dtype: DType,
    /// Whether FSDP's all-gathers belong to the first part. The data axis's always do.
    pub keeps_whole: bool,
    /// Whether this program gathers the first part again, as it must after an update.
    pub is_stale: bool,
}

impl ShardedWeight {
    /// The name and the shape of the state that holds the kept part of the weight `name`, if any.
    pub fn kept(&self, name: &str) -> Option<(String, Shape)> {
        let (each_stage, once) = self.parts();
        let shape = match each_stage.is_empty() {
            true => self.sharding.partition_shape(),
            false => self.sharding.gathered(&once),
        };
        (!once.is_empty()).then(|| (format!("{name}:gathered"), shape.with_dtype(self.dtype)))
    }

    /// The groups that gather the weight in each stage, and those whose result is kept.
    fn parts(&self) -> (Vec<ProcessGroup>, Vec<ProcessGroup>) {
        let (fsdp, data) = (self.sharding.fsdp_stages(), self.sharding.data_stages());
        match self.keeps_whole {
            true => (Vec::new(), [fsdp, data].concat()),
            false => (fsdp, data),
        }
    }

    /// Gathers `x` over these groups, and gives it the weight's own shape if that makes it whole.
    fn gather(&self, g: &mut Builder, groups: &[ProcessGroup], x: Value, is_whole: bool) -> Value {
        let x = g.convert(x, self.dtype);
        let x = g.all_gather_stages(groups, x);
        match is_whole {
            true => g.repack(x, &self.sharding.partition_shape().dims),
            false => x,
        }
    }

    /// The most of the weight that a rank holds throughout the program.
    fn held(&self, g: &mut Builder, name: &str) -> Value {
        let Some((kept, shape)) = self.kept(name) else {
            return g.state(name, self.sharding.local());
        };
        let (kept, (each_stage, once)) = (g.state(&kept, shape), self.parts());
        if !self.is_stale {
            return kept;
        }
        let shard = g.state(name, self.sharding.local());
        let fresh = self.gather(g, &once, shard, each_stage.is_empty());
        g.update(kept, fresh);
        fresh
    }
}

/// Replaces each of these weights, by name, with what its shards are gathered into. A stale weight
/// that the graph does not read is gathered at the end.
pub fn gather_weights(
    mut graph: Graph,
    weights: &BTreeMap<String, ShardedWeight>,
) -> Result<Graph> {
    let is_sharded = |weight: &ShardedWeight| weight.sharding.shards() > 1;
    if !weights.values().any(is_sharded) {
        return Ok(graph);
    }
    let mut wholes = HashMap::new();
    graph.state.retain(|input| {
        let found = (weights.get_key_value(&*input.name)).filter(|(_, it)| is_sharded(it));
        wholes.extend(found.map(|found| (input.value, found)));
        found.is_none()
    });

    let nodes = std::mem::take(&mut graph.nodes);
    let mut g = Builder::extending(graph);
    let (mut held, mut gathered) = (HashMap::new(), HashMap::new());
    for mut node in nodes {
        if node.origin.stage() != g.origin.stage() {
            gathered.clear();
        }
        g.origin = node.origin.clone();
        for index in 0..node.inputs.len() {
            let whole = node.inputs[index];
            let Some(&(name, weight)) = wholes.get(&whole) else {
                continue;
            };
            let each_stage = weight.parts().0;
            let value = if is_embedding_backward(&node) && !each_stage.is_empty() {
                g.fill(g.shape(whole).with_dtype(weight.dtype), 0.0)
            } else {
                let part = *held
                    .entry(name)
                    .or_insert_with(|| weight.held(&mut g, name));
                let gather = || weight.gather(&mut g, &each_stage, part, true);
                *gathered.entry(whole).or_insert_with(gather)
            };
            node.inputs[index] = match reads_bf16(&g, &node, index) {
                true => value,
                false => g.convert(value, g.dtype(whole)),
            };
        }
        g.graph.nodes.push(node);
    }
    for (name, weight) in weights {
        if weight.is_stale && weight.kept(name).is_some() && !held.contains_key(name) {
            weight.held(&mut g, name);
        }
    }
    prune(&mut g.graph);
    g.finish()
}

/// Whether a node takes this input in bf16 as well as in f32.
fn reads_bf16(g: &Builder, node: &Node, input: usize) -> bool {
    match node.op.composite() {
        Some(Composite::FusedMatmul(op)) => {
            op.precision == DType::BF16 && input < op.operand_count()
        }
        Some(Composite::EmbeddingLookup(_)) => true,
        Some(Composite::LinearCrossEntropy(_) | Composite::VocabParallelLogProbs(_)) => {
            input == 1 && g.dtype(node.inputs[0]) == DType::BF16
        }
        Some(Composite::LinearDivergence(_)) => {
            matches!(input, 1 | 4) && g.dtype(node.inputs[0]) == DType::BF16
        }
        _ => false,
    }
}

/// An embedding's gradient does not depend on the table's values, so this op needs no all-gather.
fn is_embedding_backward(node: &Node) -> bool {
    matches!(&node.op, Op::Backward(op) if matches!(op.forward, Composite::EmbeddingLookup(_)))
}
