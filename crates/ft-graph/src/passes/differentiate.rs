//! Reverse-mode autodiff. It builds the one backward pass that every backend runs.
//!
//! A value's cotangent is the gradient of the loss with respect to that value.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};

use super::derivatives::vjp;
use crate::{
    Backward, Builder, Composite, Node, NodeOrigin, Op, Phase, Primitive, RequestedGradient, Value,
    ops::Gradient,
};

/// A value to differentiate with respect to.
#[derive(Clone, Copy, Debug)]
pub struct Variable {
    pub value: Value,
    /// A running total that the gradient is added to, such as the sum over earlier micro-batches.
    pub total: Option<Value>,
}

/// Appends the backward pass of `root`, starting from `seed` as its gradient, and returns each
/// variable's gradient. Only nodes on a path from a variable to the root are differentiated.
///
/// A variable that the root does not depend on is an error, since it would silently not train.
pub fn differentiate(
    g: &mut Builder,
    root: Value,
    seed: Value,
    variables: &[Variable],
) -> Result<Vec<Value>> {
    differentiate_from(g, 0, root, seed, variables)
}

/// Like [`differentiate`], but treats everything before the node at index `first` as constant.
pub(super) fn differentiate_from(
    g: &mut Builder,
    first: usize,
    root: Value,
    seed: Value,
    variables: &[Variable],
) -> Result<Vec<Value>> {
    let mut active: HashSet<Value> = variables.iter().map(|variable| variable.value).collect();
    let mut tape = Vec::new();
    for node in &g.graph.nodes[first..] {
        let detached = matches!(node.op, Op::Primitive(Primitive::Detach));
        let real = g.dtype(node.outputs[0]).is_float();
        if real && !detached && node.inputs.iter().any(|input| active.contains(input)) {
            active.extend(&node.outputs);
            tape.push(node.clone());
        }
    }

    let totals = variables
        .iter()
        .filter_map(|v| Some((v.value, v.total?)))
        .collect();
    let mut sweep = BackwardSweep {
        active,
        totals,
        tiles: tiled(g, &tape).map(|tiled| (tiled, Vec::new())).collect(),
    };
    sweep.add(g, root, seed);
    for node in tape.iter().rev() {
        let origin = NodeOrigin {
            phase: Phase::Backward,
            ..node.origin.clone()
        };
        g.within(origin, |g| sweep.visit(g, node))
            .with_context(|| format!("cannot differentiate {node}"))?;
    }

    let gradient = |variable: &Variable| {
        let total = sweep.totals.get(&variable.value).copied();
        total
            .filter(|&total| Some(total) != variable.total)
            .with_context(|| {
                let input = g.graph.inputs().find(|input| input.value == variable.value);
                let name = input.map_or("a variable", |input| &input.name);
                format!("{name} is to be trained, but the loss does not depend on it")
            })
    };
    variables.iter().map(gradient).collect()
}

/// The values whose slices on the tape follow each other along one axis, from its start to its end.
fn tiled(g: &Builder, tape: &[Node]) -> impl Iterator<Item = (Value, usize)> {
    let mut ends: HashMap<(Value, usize), Option<usize>> = HashMap::new();
    for node in tape {
        if let Op::Primitive(Primitive::Slice {
            axis,
            start,
            length,
        }) = node.op
        {
            let end = ends.entry((node.inputs[0], axis)).or_insert(Some(0));
            *end = (*end == Some(start)).then_some(start + length);
        }
    }
    ends.into_iter()
        .filter(|&((value, axis), end)| end == Some(g.shape(value).dims[axis]))
        .map(|(tiled, _)| tiled)
}

struct BackwardSweep {
    /// The values that depend on a variable.
    active: HashSet<Value>,
    /// Each value's gradient, summed over the uses that have been visited so far.
    totals: HashMap<Value, Value>,
    /// For each value and axis that slices tile in order, the gradients of those visited so far.
    tiles: HashMap<(Value, usize), Vec<Value>>,
}

impl BackwardSweep {
    /// Adds a term to a value's gradient.
    fn add(&mut self, g: &mut Builder, value: Value, term: Value) {
        let total = self
            .totals
            .get(&value)
            .map_or(term, |&total| g.add(total, term));
        self.totals.insert(value, total);
    }

    /// Collects the gradient of one of the slices that tile `value`. Their concatenation is added
    /// to the value's gradient, since padding each with zeros would take time quadratic in their number.
    fn add_tile(&mut self, g: &mut Builder, value: Value, [axis, start]: [usize; 2], term: Value) {
        let tiles = self.tiles.entry((value, axis)).or_default();
        tiles.insert(0, term);
        if start == 0 {
            let whole = g.concat(tiles, axis);
            self.add(g, value, whole);
        }
    }

    /// Propagates the gradient of a node's output to the node's inputs.
    fn visit(&mut self, g: &mut Builder, node: &Node) -> Result<()> {
        if node.outputs[1..]
            .iter()
            .any(|output| self.totals.contains_key(output))
        {
            bail!("only its first output has a gradient");
        }
        let Some(&cotangent) = self.totals.get(&node.outputs[0]) else {
            // If a tile has no gradient, the others must still be placed.
            if let Op::Primitive(Primitive::Slice { axis, start, .. }) = node.op
                && self.tiles.contains_key(&(node.inputs[0], axis))
            {
                let zeros = g.fill(g.shape(node.outputs[0]).clone(), 0.0);
                self.add_tile(g, node.inputs[0], [axis, start], zeros);
            }
            return Ok(());
        };
        let wanted: Vec<usize> = (0..node.inputs.len())
            .filter(|&input| self.active.contains(&node.inputs[input]))
            .collect();
        match &node.op {
            &Op::Primitive(Primitive::Slice { axis, start, .. })
                if self.tiles.contains_key(&(node.inputs[0], axis)) =>
            {
                self.add_tile(g, node.inputs[0], [axis, start], cotangent)
            }
            Op::Primitive(primitive) => {
                for input in wanted {
                    let term = vjp(g, primitive, node, input, cotangent)?;
                    self.add(g, node.inputs[input], term);
                }
            }
            Op::Composite(op) => match op.definition().gradient() {
                Gradient::Adjoint(adjoint) if wanted == [0] => {
                    let inputs = [&[cotangent], &node.inputs[1..]].concat();
                    let term = g.apply(adjoint, &inputs);
                    self.add(g, node.inputs[0], term);
                }
                Gradient::Adjoint(_) | Gradient::None => bail!("it has no such gradient"),
                _ if op.definition().accumulates() => {
                    self.emit_backward(g, op, node, &wanted, cotangent)
                }
                _ => {
                    let real = |&input: &usize| g.dtype(node.inputs[input]).is_float();
                    let all: Vec<usize> = (0..node.inputs.len()).filter(real).collect();
                    self.emit_backward(g, op, node, &all, cotangent);
                }
            },
            Op::Backward(_) => bail!("second derivatives are not supported"),
        }
        Ok(())
    }

    fn emit_backward(
        &mut self,
        g: &mut Builder,
        op: &Composite,
        node: &Node,
        wanted: &[usize],
        cotangent: Value,
    ) {
        let mut inputs = node.inputs.clone();
        if matches!(op.definition().gradient(), Gradient::FromOutputs) {
            inputs.extend(&node.outputs);
        }
        inputs.push(cotangent);
        let want = |&input: &usize| {
            let total = op
                .definition()
                .accumulates()
                .then(|| self.totals.remove(&node.inputs[input]));
            inputs.extend(total.flatten());
            RequestedGradient {
                input,
                has_total: total.flatten().is_some(),
                dtype: g.dtype(node.inputs[input]),
            }
        };
        let (forward, arity) = (op.clone(), node.inputs.len());
        let backward = Backward {
            forward,
            arity,
            wanted: wanted.iter().map(want).collect(),
        };
        let outputs = g.apply_all(Op::Backward(backward), &inputs);

        let (gradients, repeated) = outputs.split_at(wanted.len());
        for (&input, &gradient) in wanted.iter().zip(gradients) {
            self.add(g, node.inputs[input], gradient);
        }
        // If the backward op also computes the forward outputs, the graph's results are taken from
        // it, so that pruning removes the forward op.
        for (&old, &new) in node.outputs.iter().zip(repeated) {
            g.graph
                .replace_results(|result| if result == old { new } else { result });
        }
    }
}
