//! Fuses a summed negative log-likelihood into [`LinearCrossEntropy`].
//!
//! A loss is written over the per-token log-probabilities of [`VocabParallelLogProbs`], whose
//! backward op computes the logits a second time. If the loss only sums the log-probabilities,
//! every token's cotangent is known in advance, and one op computes loss and gradient together.

use std::collections::HashMap;

use anyhow::Result;

use super::prune;
use crate::{
    Builder, Composite, Graph, Node, Op, Value,
    ops::{LinearCrossEntropy, VocabParallelLogProbs},
};

/// Rewrites a forward pass that uses the log-probabilities of a whole head only for
/// `-sum(log_prob)` and `sum(is_top1)`. Any other use leaves the graph as it is.
pub fn fuse_cross_entropy(mut graph: Graph) -> Result<Graph> {
    for index in (0..graph.nodes.len()).rev() {
        if let Some(fused) = fuse_at(&graph, index) {
            graph = fused;
        }
    }
    Builder::extending(graph).finish()
}

/// The graph with the node at `index` replaced by a [`LinearCrossEntropy`], if that is possible.
fn fuse_at(graph: &Graph, index: usize) -> Option<Graph> {
    let node = graph.nodes.get(index)?;
    let Op::Composite(Composite::VocabParallelLogProbs(op)) = node.op else {
        return None;
    };
    let (weight, labels, statistics) = (node.inputs[1], node.inputs[2], node.outputs[0]);
    if op.moments || graph.shape(weight).dims[0] != op.vocabulary {
        return None;
    }

    // The two sums are appended to a copy, as patterns to look for among the original nodes.
    let mut g = Builder::extending(graph.clone());
    let tokens = VocabParallelLogProbs::per_token(&mut g, statistics, labels);
    let log_likelihood = g.sum_all(tokens.log_prob);
    let patterns = [g.scale(log_likelihood, -1.0), g.sum_all(tokens.is_top1)];
    let producers = (g.graph.nodes.iter().map(|node| (node.outputs[0], node))).collect();
    let [loss, correct] = patterns.map(|pattern| {
        let mut values = graph.nodes[index..].iter().map(|node| node.outputs[0]);
        values.find(|&value| is_same_expression(&producers, value, pattern))
    });
    let outputs = vec![loss?, correct.unwrap_or(patterns[1])];

    let mut fused = g.graph;
    (fused.nodes).retain(|node| !outputs.contains(&node.outputs[0]));
    let cross_entropy = LinearCrossEntropy {
        soft_cap: op.soft_cap,
        smoothing: op.smoothing,
    };
    let replacement = Node {
        op: cross_entropy.into(),
        inputs: node.inputs[..3].to_vec(),
        outputs,
        origin: node.origin.clone(),
    };
    fused.nodes.insert(index, replacement);
    prune(&mut fused);
    // If something else reads the log-probabilities, fusing would run the head twice.
    let is_still_read = (fused.nodes.iter()).any(|node| node.outputs[0] == statistics);
    (!is_still_read).then_some(fused)
}

/// Whether two values come from equal ops applied to the same values.
fn is_same_expression(producers: &HashMap<Value, &Node>, a: Value, b: Value) -> bool {
    let (Some(x), Some(y)) = (producers.get(&a), producers.get(&b)) else {
        return a == b;
    };
    let mut inputs = x.inputs.iter().zip(&y.inputs);
    a == b
        || (x.op == y.op
            && x.inputs.len() == y.inputs.len()
            && inputs.all(|(&a, &b)| is_same_expression(producers, a, b)))
}
