//! Spares the backward op of a frozen head its sweep over the vocabulary.
//!
//! The gradient of a hidden state is a multiple of the softmax-weighted sum of the head's rows, plus a
//! multiple of the target's row. Only the two factors depend on the loss. So the forward op can
//! accumulate that sum while it has the logits, as the fused cross-entropy does.

use crate::{Composite, Graph, Op, ops::VocabParallelLogProbs};

/// Sets [`VocabParallelLogProbs::saves_weighted_rows`] on each head of which only the hidden states
/// get a gradient. A head without moments is left as it is: it is a partition of SFT's, whose runs must
/// go on rounding as their checkpoints did.
pub fn save_head_gradient(mut graph: Graph) -> Graph {
    for index in 0..graph.nodes.len() {
        let Op::Backward(backward) = &graph.nodes[index].op else {
            continue;
        };
        let Composite::VocabParallelLogProbs(op) = backward.forward else {
            continue;
        };
        let is_frozen = backward.output_for(1).is_none();
        if !is_frozen || !op.moments || op.smoothing != 0.0 || op.saves_weighted_rows {
            continue;
        }
        let (inputs, arity) = (&graph.nodes[index].inputs, backward.arity);
        let (hidden, statistics) = (inputs[0], inputs[arity]);
        let Some(forward) = (graph.nodes.iter()).position(|it| it.outputs[0] == statistics) else {
            continue;
        };
        let op = VocabParallelLogProbs {
            saves_weighted_rows: true,
            ..op
        };
        let saved = graph.declare(VocabParallelLogProbs::weighted_rows(graph.shape(hidden)));
        graph.nodes[forward].op = op.into();
        graph.nodes[forward].outputs.push(saved);
        graph.nodes[index].inputs.insert(arity + 1, saved);
        if let Op::Backward(backward) = &mut graph.nodes[index].op {
            backward.forward = Composite::VocabParallelLogProbs(op);
        }
    }
    graph
}
