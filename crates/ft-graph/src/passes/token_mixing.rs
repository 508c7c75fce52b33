//! Finds the ops that move information between a decoder's tokens.

use crate::{Composite, Graph, Node, Value};

/// How a node reads other tokens than its own.
pub(super) struct TokenMixing {
    /// The inputs of which it reads every token's row.
    pub operands: &'static [usize],
    /// If the op is recurrent, the input that says where its examples start.
    pub recurrent_spans: Option<usize>,
}

impl TokenMixing {
    /// `None` unless the node is a recurrent op, or attention under one of these `masks`.
    pub fn of(node: &Node, masks: &[Value]) -> Option<Self> {
        let (operands, recurrent_spans): (&[usize], _) = match node.op.composite()? {
            Composite::Attention(_) if masks.contains(&node.inputs[3]) => (&[1, 2], None),
            Composite::CausalConv(_) => (&[0], Some(2)),
            Composite::GatedDeltaRule(_) => (&[0, 1, 2], Some(5)),
            _ => return None,
        };
        Some(Self {
            operands,
            recurrent_spans,
        })
    }
}

/// The values of the graph's feeds that have these names.
pub(super) fn masks_named(graph: &Graph, names: &[&str]) -> Vec<Value> {
    let masks = graph.feeds.iter().filter(|it| names.contains(&&*it.name));
    masks.map(|it| it.value).collect()
}
