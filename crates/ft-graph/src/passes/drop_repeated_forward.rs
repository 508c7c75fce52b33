//! Removes a forward op whose backward op computes the same outputs again.
//!
//! If the loss is linear in an op's output, the op's cotangent does not depend on that output. The
//! backward op can then run first, and what read the forward op's outputs reads its outputs instead.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use crate::{Graph, Node, Op};

/// Drops each forward op that its backward op [repeats](crate::Backward::repeats_forward) and does not
/// depend on. The nodes that depend on the forward op move behind the backward op.
pub fn drop_repeated_forward(mut graph: Graph) -> Result<Graph> {
    while let Some(nodes) = (0..graph.nodes.len()).find_map(|at| without_forward(&graph, at)) {
        graph.nodes = nodes;
    }
    graph.checked()
}

/// The graph's nodes without the forward op of the backward op at index `at`, if it can be dropped.
/// `differentiate` has already redirected the graph's own results.
fn without_forward(graph: &Graph, at: usize) -> Option<Vec<Node>> {
    let node = &graph.nodes[at];
    let Op::Backward(backward) = &node.op else {
        return None;
    };
    let op = (backward.repeats_forward()).then(|| Op::Composite(backward.forward.clone()))?;
    let is_forward = |it: &Node| it.op == op && it.inputs == node.inputs[..backward.arity];
    let forward = graph.nodes[..at].iter().position(is_forward)?;
    let outputs = graph.nodes[forward].outputs.iter().copied();

    let mut dependent: HashSet<_> = outputs.clone().collect();
    let (mut nodes, mut moved) = (graph.nodes[..forward].to_vec(), Vec::new());
    for between in &graph.nodes[forward + 1..at] {
        if between.inputs.iter().any(|input| dependent.contains(input)) {
            dependent.extend(&between.outputs);
            moved.push(between.clone());
        } else {
            nodes.push(between.clone());
        }
    }
    if node.inputs.iter().any(|input| dependent.contains(input)) {
        return None;
    }
    let repeated = node.outputs[backward.wanted.len()..].iter().copied();
    let renamed: HashMap<_, _> = outputs.zip(repeated).collect();
    nodes.push(node.clone());
    for mut later in moved.into_iter().chain(graph.nodes[at + 1..].to_vec()) {
        for input in &mut later.inputs {
            *input = renamed.get(input).copied().unwrap_or(*input);
        }
        nodes.push(later);
    }
    Some(nodes)
}
