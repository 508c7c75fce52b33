//! Picks the lowering of each op, and rewrites a model's layers so that one loop body fits them all.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use candle_core::DType;

use super::{
    attention::Blockwise,
    function::{HloFunction, Ssa},
    gated_delta_rule::DeltaRuleLoop,
    linear_cross_entropy,
    primitives::inline,
    sample,
};
use ft_graph::{
    Backward, Builder, Composite, Graph, Node, Op, Shape, Value, ops::PagedAttention, random,
};

/// Appends a node of a graph that has been through [`attributes_as_data`]. XLA fuses most ops well from
/// their definitions. Attention and linear cross-entropy are lowered by hand, since theirs would hold the
/// full scores or logits, and so is the gated delta rule, whose definition grows with the length,
/// and sampling, whose definition is long.
pub fn lower(f: &mut HloFunction, graph: &Graph, node: &Node, inputs: &[Ssa]) -> Result<Vec<Ssa>> {
    let Some(op) = node.op.composite() else {
        return by_definition(f, &node.op, inputs);
    };
    match *op {
        Composite::Attention(attention) => {
            let blockwise = Blockwise::new(f, attention, inputs, None)?;
            let Op::Backward(backward) = &node.op else {
                return blockwise.forward(f);
            };
            let known = backward.split(inputs);
            ensure!(known.totals.is_empty(), "{node} has running totals");
            let gradients = blockwise.backward(f, known.outputs, *known.cotangent)?;
            Ok(backward
                .wanted
                .iter()
                .map(|wanted| gradients[wanted.input])
                .collect())
        }
        Composite::PagedAttention(PagedAttention(attention)) => Ok(vec![
            Blockwise::new(f, attention, inputs, Some(inputs[4]))?.forward(f)?[0],
        ]),
        Composite::Sample(op) => sample::lower(f, op, inputs),
        // With a cache, the op has a second output and few tokens, and is lowered from its definition.
        Composite::GatedDeltaRule(rule) if node.outputs.len() != 2 => {
            let blockwise = DeltaRuleLoop::new(f, rule, inputs)?;
            match &node.op {
                Op::Backward(backward) => blockwise.backward(f, *backward.split(inputs).cotangent),
                _ => blockwise.forward(f),
            }
        }
        Composite::LinearCrossEntropy(_)
        | Composite::LinearDivergence(_)
        | Composite::VocabParallelLogProbs(_) => {
            let outputs: Vec<Shape> = node
                .outputs
                .iter()
                .map(|&x| graph.shape(x).clone())
                .collect();
            linear_cross_entropy::lower(f, &node.op, inputs, &outputs)
        }
        Composite::Activation(_)
        | Composite::AdamW(_)
        | Composite::AdamW8bit(_)
        | Composite::CausalConv(_)
        | Composite::Clamp(_)
        | Composite::GatedDeltaRule(_)
        | Composite::Dequantize(_)
        | Composite::DequantizeMatmul(_)
        | Composite::QuantizeWeight(_)
        | Composite::QuantizedMatmul(_)
        | Composite::Dropout(_)
        | Composite::EmbeddingLookup(_)
        | Composite::FusedMatmul(_)
        | Composite::GlobalNorm(_)
        | Composite::Glu(_)
        | Composite::LayerNorm(_)
        | Composite::Pool(_)
        | Composite::RmsNorm(_)
        | Composite::RmsNormAdd(_)
        | Composite::RmsNormRope(_)
        | Composite::Rope(_) => by_definition(f, &node.op, inputs),
    }
}

/// Appends an op as its decomposition into primitives.
pub fn by_definition(f: &mut HloFunction, op: &Op, inputs: &[Ssa]) -> Result<Vec<Ssa>> {
    inline(f, inputs, |g, x| {
        let mut outputs = g.apply_all(op.clone(), x);
        if let (Some(_), [weight, zeros, slots @ ..]) = (op.optimizer_step(), &mut outputs[..]) {
            let zero = zero_after(
                g,
                if slots.is_empty() {
                    std::slice::from_ref(weight)
                } else {
                    slots
                },
            );
            *zeros = g.broadcast(zero, &g.dims(*zeros));
        }
        outputs
    })
}

/// A scalar zero that XLA sees as depending on all of `values`.
///
/// XLA overwrites a buffer in place only with a value that depends on all the buffer's readers. If
/// an optimiser step zeroed its gradient with a constant, XLA would first copy the gradient.
fn zero_after(g: &mut Builder, values: &[Value]) -> Value {
    let first_element = |g: &mut Builder, x: Value| {
        let flat = g.reshape(x, &[g.shape(x).elements()]);
        let first = g.slice(flat, 0, 0, 1);
        g.to_f32(first)
    };
    let sum = values[1..].iter().fold(values[0], |sum, &x| {
        let [sum, x] = match g.shape(sum) == g.shape(x) {
            true => [sum, x],
            false => [sum, x].map(|x| first_element(g, x)),
        };
        g.add(sum, x)
    });
    let any = first_element(g, sum);
    let never = g.less(any, any);
    let zero = g.to_f32(never);
    g.reshape(zero, &[])
}

/// Moves the attributes that differ between a model's layers, attention's sliding window and dropout's
/// salt, out of the ops and into constants at the start of the graph. The layers are then identical, and
/// can share one loop body.
pub fn attributes_as_data(mut graph: Graph) -> Graph {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut g = Builder::extending(graph);
    let mut constants = HashMap::new();
    for number in nodes.iter().filter_map(attribute) {
        let fill = || g.fill(Shape::new(DType::U32, []), number.into());
        constants.entry(number).or_insert_with(fill);
    }
    for mut node in nodes {
        if let Some(number) = attribute(&node) {
            g.origin = node.origin.clone();
            take_attribute(&mut g, &mut node, constants[&number]);
        }
        g.graph.nodes.push(node);
    }
    g.graph
}

/// The attribute that may differ between layers, as a number: how many keys before its own a query attends
/// to, or what dropout's salt adds to the random key.
fn attribute(node: &Node) -> Option<u32> {
    match node.op.composite()? {
        Composite::Attention(op) | Composite::PagedAttention(PagedAttention(op)) => {
            let reach = op.window.and_then(|window| (window - 1).try_into().ok());
            Some(reach.unwrap_or(u32::MAX))
        }
        Composite::Dropout(op) => Some(op.salt.wrapping_mul(random::STEP)),
        _ => None,
    }
}

fn take_attribute(g: &mut Builder, node: &mut Node, attribute: Value) {
    let (Op::Composite(op) | Op::Backward(Backward { forward: op, .. })) = &mut node.op else {
        return;
    };
    if let Composite::Attention(attention) | Composite::PagedAttention(PagedAttention(attention)) =
        op
    {
        let [first, own, end] = [0, 1, 2].map(|column| g.slice(node.inputs[3], 1, column, 1));
        // If the window would start before key 0, the subtraction wraps around, and its result is not
        // selected.
        let (opens_late, oldest) = (g.less(attribute, own), g.sub(own, attribute));
        let oldest = g.select(opens_late, oldest, first);
        let narrows = g.less(first, oldest);
        let first = g.select(narrows, oldest, first);
        node.inputs[3] = g.concat(&[first, own, end], 1);
        attention.window = None;
    } else if let Composite::Dropout(dropout) = op {
        node.inputs[1] = g.add(node.inputs[1], attribute);
        dropout.salt = 0;
    }
}
