//! Sequence parallelism (Korthikanti et al., arXiv 2205.05198): tensor-parallel ranks share the rows
//! of the residual stream, where each would otherwise hold and normalise all of them.
//!
//! An all-reduce becomes a reduce-scatter along the rows. Norms and elementwise ops then run on a
//! rank's own rows, and the first op that needs every row all-gathers them. The same bytes are sent,
//! and a block's saved input is smaller by the number of ranks.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::prune;
use crate::{
    Builder, Collective, CollectiveKind, Composite, Graph, Node, Op, Primitive, Reduce, Value,
    ops::EmbeddingLookup,
};

/// Rewrites a tensor-parallel forward pass, whose `replicated` values are equal on all those ranks.
/// A matrix whose rows the ranks do not divide stays whole.
pub(super) fn shard_sequence(mut graph: Graph, replicated: &HashSet<Value>) -> Result<Graph> {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut pass = SequencePass {
        g: Builder::extending(graph),
        own: HashMap::new(),
        gathered: HashMap::new(),
    };
    for node in nodes {
        // Each block gathers its own inputs, so that recomputation saves only a rank's rows.
        if node.origin.block != pass.g.origin.block {
            pass.gathered.clear();
        }
        pass.g.origin = node.origin.clone();
        let is_replicated = replicated.contains(&node.outputs[0]);
        pass.visit(node, is_replicated);
    }
    let outputs = std::mem::take(&mut pass.g.graph.outputs);
    pass.g.graph.outputs = outputs.into_iter().map(|x| pass.whole(x)).collect();
    prune(&mut pass.g.graph);
    pass.g.finish()
}

struct SequencePass {
    g: Builder,
    /// This rank's rows of each value that is no longer computed whole.
    own: HashMap<Value, Value>,
    /// The whole of those values that the current block has all-gathered.
    gathered: HashMap<Value, Value>,
}

impl SequencePass {
    fn visit(&mut self, mut node: Node, is_replicated: bool) {
        let (group, output) = (self.g.graph.mesh.tensor_group(), node.outputs[0]);
        let kind = CollectiveKind::AllReduce(Reduce::Sum);
        let is_sum = node.op == Op::Primitive(Primitive::Collective(Collective { kind, group }));
        let rows = self.g.shape(output).matrix().ok().map(|(rows, _)| rows);
        let can_split = is_replicated && rows.is_some_and(|rows| rows.is_multiple_of(group.size));
        let by_row = inputs_by_row(&node);
        let is_split = |x: &Value| self.own.contains_key(x) && !self.gathered.contains_key(x);

        if can_split && is_sum {
            let own = (self.g).collective(CollectiveKind::ReduceScatter, group, node.inputs[0]);
            self.own.insert(output, own);
        } else if can_split && node.inputs[..by_row].iter().any(is_split) {
            let inputs = node.inputs.iter().enumerate();
            let inputs = Vec::from_iter(inputs.map(|(index, &x)| match index < by_row {
                true => self.own_rows(x),
                false => self.whole(x),
            }));
            let own = self.g.apply(node.op, &inputs);
            self.own.insert(output, own);
        } else {
            let joins_chunks = node.op == Op::Primitive(Primitive::Concat { axis: 0 })
                && node.inputs.iter().all(is_split);
            node.inputs.iter_mut().for_each(|x| *x = self.whole(*x));
            self.g.graph.nodes.push(node);
            // An FFN that ran in chunks ends its block, whose output is saved as a rank's rows.
            if can_split && joins_chunks {
                let own = self.own_rows(output);
                self.own.insert(output, own);
                self.gathered.insert(output, output);
            }
        }
    }

    fn whole(&mut self, x: Value) -> Value {
        let (g, Some(&own)) = (&mut self.g, self.own.get(&x)) else {
            return x;
        };
        let gather = || g.collective(CollectiveKind::AllGather, g.graph.mesh.tensor_group(), own);
        *self.gathered.entry(x).or_insert_with(gather)
    }

    fn own_rows(&mut self, x: Value) -> Value {
        if let Some(&own) = self.own.get(&x) {
            return own;
        }
        let (group, mut dims) = (self.g.graph.mesh.tensor_group(), self.g.dims(x));
        let g = &mut self.g;
        dims[0] /= group.size;
        // A bias is broadcast to this rank's rows alone.
        let source = g.graph.nodes.iter().rfind(|node| node.outputs[0] == x);
        let broadcast = source.filter(|it| matches!(it.op, Op::Primitive(Primitive::Broadcast(_))));
        if let Some(row) = broadcast
            .map(|it| it.inputs[0])
            .filter(|&it| g.dims(it)[0] == 1)
        {
            return g.broadcast(row, &dims);
        }
        let index = g.group_index(group);
        let (length, rows) = (
            g.constant(index, dims[0] as f64),
            g.primitive(Primitive::Iota(dims[0]), &[]),
        );
        let first = g.mul(index, length);
        let rows = g.add(rows, first);
        g.apply(EmbeddingLookup::plain(g.dtype(x)), &[x, rows])
    }
}

/// For an op that computes each row from that row of its first inputs, the number of such inputs.
/// A matmul is left out, since what it computes would have to be all-gathered as well.
fn inputs_by_row(node: &Node) -> usize {
    use {Composite::*, Primitive::*};
    match node.op {
        Op::Primitive(Unary(_) | Binary(_) | Scale(_) | Convert(_) | Detach)
        | Op::Composite(Activation(_) | Glu(_)) => node.inputs.len(),
        Op::Composite(RmsNorm(_) | LayerNorm(_)) => 1,
        _ => 0,
    }
}
