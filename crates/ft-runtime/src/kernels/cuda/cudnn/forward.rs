//! The graph of attention's forward pass, which is one operation of cuDNN's.

use super::graph::{CallBuilder, Element, Operands, Operation};

pub fn describe(g: &mut CallBuilder, x: &Operands) {
    if x.is_causal {
        let scores = g.intermediate(Element::F32, x.scores);
        g.causal_mask(scores, x.window);
    }
    let attention = Operation::Attention {
        qkv: x.qkv,
        scale: x.scale,
        lengths: x.lengths,
        masks: std::mem::take(&mut g.call.graph.operations),
        softmax: [(); 2].map(|()| g.intermediate(Element::F32, x.scores)),
        lse: x.lse,
    };
    g.apply(attention, x.out);
}
