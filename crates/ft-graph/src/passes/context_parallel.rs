//! Context parallelism: each rank of a context group computes some of a micro-batch's tokens.
//!
//! Most ops treat each token by itself, and need no change. Attention all-gathers its keys and
//! values, as in Llama 3's training, so it takes any mask and any number of heads. A recurrent op
//! all-gathers its inputs, runs over all tokens, and keeps this rank's rows.

use std::{collections::HashMap, ops::Range};

use anyhow::Result;
use candle_core::DType;

use super::{
    prune,
    token_mixing::{TokenMixing, masks_named},
};
use crate::{Builder, CollectiveKind, Graph, Op, ProcessGroup, Shape, Value, ops::EmbeddingLookup};

/// The feed with the index in the micro-batch of each of this rank's tokens.
pub const CONTEXT_ROWS: &str = "context rows";

/// The tokens of the rank with this index in a context group. The micro-batch is cut into two chunks
/// for each rank. A rank takes one from each end, so that a causal mask gives all ranks equal work.
pub fn context_chunks(tokens: usize, ranks: usize, index: usize) -> [Range<usize>; 2] {
    let length = tokens / (2 * ranks);
    [index, 2 * ranks - 1 - index].map(|chunk| chunk * length..(chunk + 1) * length)
}

/// Lets a forward pass over one rank's tokens see the other ranks' tokens. `spans` names the feeds
/// that hold the tokens' masks, which count keys in the whole micro-batch. An op with any other mask,
/// such as a vision tower's, is left as it is.
pub fn gather_context(mut graph: Graph, spans: &[&str]) -> Result<Graph> {
    let group = graph.mesh.context_group();
    if group.size == 1 {
        return Ok(graph);
    }
    let masks = masks_named(&graph, spans);
    let nodes = std::mem::take(&mut graph.nodes);
    let (mut g, mut wholes) = (Builder::extending(graph), HashMap::new());
    for mut node in nodes {
        if node.origin.block != g.origin.block {
            wholes.clear();
        }
        g.origin = node.origin.clone();
        let Some(mixing) = TokenMixing::of(&node, &masks) else {
            g.graph.nodes.push(node);
            continue;
        };
        for &index in mixing.operands.iter().chain(&mixing.recurrent_spans) {
            let own = node.inputs[index];
            let gather = || all_gather_in_order(&mut g, group, own);
            node.inputs[index] = *wholes.entry(own).or_insert_with(gather);
        }
        if mixing.recurrent_spans.is_some() {
            let (own, whole) = (node.outputs[0], g.apply(node.op, &node.inputs));
            wholes.insert(own, whole);
            let rows = g.feed(CONTEXT_ROWS, Shape::new(DType::U32, [g.dims(own)[0]]));
            node.op = Op::from(EmbeddingLookup::plain(g.dtype(own)));
            node.inputs = vec![whole, rows];
        }
        g.graph.nodes.push(node);
    }
    prune(&mut g.graph);
    g.finish()
}

/// All ranks' rows of `x`, in the order of the micro-batch's tokens.
fn all_gather_in_order(g: &mut Builder, group: ProcessGroup, x: Value) -> Value {
    let all = g.collective(CollectiveKind::AllGather, group, x);
    let tokens = g.dims(all)[0];
    let chunks = (0..group.size).flat_map(|index| context_chunks(tokens, group.size, index));
    let slice = |(at, chunk): (usize, Range<usize>)| {
        (chunk.start, g.slice(all, 0, at * chunk.len(), chunk.len()))
    };
    let mut slices = Vec::from_iter(chunks.enumerate().map(slice));
    slices.sort_by_key(|&(start, _)| start);
    g.concat(
        &Vec::from_iter(slices.into_iter().map(|(_, slice)| slice)),
        0,
    )
}
