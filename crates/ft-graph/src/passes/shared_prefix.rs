//! Shared prefixes: examples that start with the same tokens hold one copy of those tokens' rows.
//!
//! Most ops treat each token by itself, and need no change. The ops that mix tokens see the examples
//! *unrolled*, each whole and one after the other, as in `[prompt, chosen, prompt, rejected]`.
//! Attention gathers its keys and values in that order, and its spans count them. A recurrent op
//! gathers its inputs, runs over the unrolled examples, and keeps one output for each token. The
//! gathers' backward ops add up what each example gives to the gradient of a shared row.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::DType;

use super::{
    prune,
    token_mixing::{TokenMixing, masks_named},
};
use crate::{Builder, Graph, Op, Shape, ops::EmbeddingLookup};

/// The feeds that describe the unrolled examples. They cover all ranks of a context group.
pub mod unrolled_feed {
    /// For each unrolled row, the token that it is.
    pub const TOKENS: &str = "unrolled tokens";
    /// For each unrolled row, its causal span among the unrolled rows.
    pub const SPANS: &str = "unrolled spans";
    /// For each token, the first unrolled row that is this token.
    pub const FIRST_ROWS: &str = "first unrolled rows";
}

/// Makes the token mixers of a forward pass read this many `unrolled` rows. `spans` names the feeds
/// that hold the tokens' masks. Attention with any other mask, such as a vision tower's, is left as
/// it is.
pub fn unroll_prefixes(mut graph: Graph, spans: &[&str], unrolled: usize) -> Result<Graph> {
    let masks = masks_named(&graph, spans);
    let nodes = std::mem::take(&mut graph.nodes);
    let (mut g, mut copies) = (Builder::extending(graph), HashMap::new());
    let indices = |g: &mut Builder, name, rows| g.feed(name, Shape::new(DType::U32, [rows]));
    for mut node in nodes {
        g.origin = node.origin.clone();
        let Some(mixing) = TokenMixing::of(&node, &masks) else {
            g.graph.nodes.push(node);
            continue;
        };
        for &index in mixing.operands {
            let x = node.inputs[index];
            node.inputs[index] = copies.remove(&x).unwrap_or_else(|| {
                let tokens = indices(&mut g, unrolled_feed::TOKENS, unrolled);
                g.apply(EmbeddingLookup::plain(g.dtype(x)), &[x, tokens])
            });
        }
        if let Some(index) = mixing.recurrent_spans {
            node.inputs[index] =
                g.feed(unrolled_feed::SPANS, Shape::new(DType::U32, [unrolled, 3]));
            let (output, whole) = (node.outputs[0], g.apply(node.op, &node.inputs));
            // The delta rule reads the convolution's output, which is already unrolled.
            copies.insert(output, whole);
            let tokens = g.dims(output)[0];
            node.inputs = vec![whole, indices(&mut g, unrolled_feed::FIRST_ROWS, tokens)];
            node.op = Op::from(EmbeddingLookup::plain(g.dtype(output)));
        }
        g.graph.nodes.push(node);
    }
    prune(&mut g.graph);
    g.finish()
}
