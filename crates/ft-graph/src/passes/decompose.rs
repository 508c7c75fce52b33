//! Replaces composite ops by their decompositions into primitives.

use std::{
    collections::{HashMap, VecDeque},
    iter::successors,
};

use anyhow::Result;

use super::{Variable, differentiate::differentiate_from, prune};
use crate::{Backward, BackwardInputs, Builder, Graph, Node, Op, Value};

/// Decomposes every composite and backward op, except at the nodes for which `keep` returns true.
pub fn decompose(mut graph: Graph, keep: impl Fn(&Graph, &Node) -> bool) -> Result<Graph> {
    let mut pending = VecDeque::from(std::mem::take(&mut graph.nodes));
    let mut g = Builder::extending(graph);
    let mut renamed: HashMap<Value, Value> = HashMap::new();
    let current = |renamed: &HashMap<Value, Value>, value: Value| {
        let names = successors(Some(value), |value| renamed.get(value).copied());
        names.last().unwrap_or(value)
    };
    while let Some(mut node) = pending.pop_front() {
        for input in &mut node.inputs {
            *input = current(&renamed, *input);
        }
        g.origin = node.origin.clone();
        let first = g.graph.nodes.len();
        let outputs = match &node.op {
            Op::Composite(op) if !keep(&g.graph, &node) => {
                op.definition().decompose(&mut g, &node.inputs)
            }
            Op::Backward(op) if !keep(&g.graph, &node) => backward(&mut g, op, &node.inputs)?,
            _ => {
                g.graph.nodes.push(node);
                continue;
            }
        };
        renamed.extend(node.outputs.into_iter().zip(outputs));
        // A decomposition may itself hold composite ops.
        g.graph
            .nodes
            .drain(first..)
            .rev()
            .for_each(|node| pending.push_front(node));
    }
    g.graph.replace_results(|result| current(&renamed, result));
    prune(&mut g.graph);
    g.graph.verify().map(|()| g.graph)
}

/// Appends a backward op as primitives, by differentiating the forward op's decomposition.
fn backward(g: &mut Builder, op: &Backward, all: &[Value]) -> Result<Vec<Value>> {
    let BackwardInputs {
        inputs,
        cotangent,
        totals,
        ..
    } = op.split(all);
    let (mut inputs, mut totals) = (inputs.to_vec(), totals.iter().copied());
    let mut variables = Vec::new();
    for wanted in &op.wanted {
        // `detach` makes a distinct value, which keeps two gradients apart when the op is given one
        // value as two of its inputs.
        let value = g.convert(inputs[wanted.input], wanted.dtype);
        let value = g.detach(value);
        inputs[wanted.input] = value;
        let total = if wanted.has_total {
            totals.next()
        } else {
            None
        };
        variables.push(Variable { value, total });
    }
    let first = g.graph.nodes.len();
    let outputs = op.forward.definition().decompose(g, &inputs);
    let mut results = differentiate_from(g, first, outputs[0], *cotangent, &variables)?;
    if op.repeats_forward() {
        results.extend(outputs);
    }
    Ok(results)
}
