//! The graph of attention's deterministic backward pass.
//!
//! cuDNN fuses this graph only if it has the form that cudnn-frontend builds, down to the
//! multiplication by one. cuDNN's single backward operation is not used, because for ragged batches
//! it has no deterministic engine on Blackwell.

use super::graph::{
    Binding, CallBuilder, Element, Engine, Knob, Operands, Operation, Pointwise, Storage, TensorId,
    TensorLayout,
};
use crate::kernels::cuda::{Steps, View};
use candle_core::DType;

/// The deterministic engine. cuDNN's heuristics propose engines that add to dq with atomics, and do
/// not mark them as nondeterministic. So these are the choices that cudnn-frontend makes: Hopper adds
/// to dq in a fixed order, and Blackwell computes dq in a kernel of its own.
fn engine(is_hopper: bool, head_dim: usize) -> Engine {
    let (index, [tile_m, tile_n], stages) = match (is_hopper, head_dim) {
        (true, _) => (6, [2, 1], 4),
        (false, 256) => (5, [3, 2], 3),
        (false, _) => (5, [3, 2], 2),
    };
    let knobs = [
        (Knob::TileM, tile_m),
        (Knob::TileN, tile_n),
        (Knob::KernelConfig, 2),
        (Knob::StreamK, 0),
        (Knob::ClusterM, 0),
        (Knob::Stages, stages),
    ];
    Engine { index, knobs }
}

/// `gradients` are `[d_out, dq, dk, dv]`. The tensors that cuDNN's kernels pass to each other are
/// taken from the scratch memory of `steps`.
pub fn describe(g: &mut CallBuilder, steps: &mut Steps, x: &Operands, gradients: [View; 4]) {
    let ([q, k, v], [queries, keys]) = (x.qkv, x.lengths.map(Some));
    let ([batch, heads, rows, head_dim], kv_heads) = (g.layout(q).dims, g.layout(k).dims[1]);
    let (is_hopper, tokens) = (steps.chip.capability == 90, gradients[0].rows);
    let [d_out, dq] = [0, 1].map(|index| g.ragged(gradients[index], heads));
    let [dk, dv] = [2, 3].map(|index| g.ragged(gradients[index], kv_heads));
    g.call.graph.engine = Some(engine(is_hopper, head_dim));
    for tensor in [k, v] {
        g.call.graph.tensors[tensor] = g.layout(tensor).transposed();
    }
    // Each gets four bytes an element whatever its type, as it does from cudnn-frontend.
    let mut in_scratch = |g: &mut CallBuilder, layout: TensorLayout| {
        let memory = steps.scratch(DType::F32, tokens, layout.strides[2]);
        g.add(layout, Some(Binding::Address(memory.address)))
    };
    let by_keys = |g: &mut CallBuilder, left, right| {
        let scores = g.intermediate(Element::F32, x.scores);
        g.apply(
            Operation::Matmul([left, right], [queries, keys, None]),
            scores,
        )
    };

    let product = g.pointwise(Pointwise::Mul, &[d_out, x.out]);
    let sum = g.intermediate(Element::F32, [batch, heads, rows, 1]);
    let factors = vec![g.apply(Operation::Sum(product), sum), g.scalar(1.0)];
    let delta = in_scratch(g, g.layout(x.lse));
    g.apply(Operation::Pointwise(Pointwise::Mul, factors), delta);

    let scores = by_keys(g, q, k);
    let weights = softmax_weights(g, x, scores);
    let d_weights = by_keys(g, d_out, v);
    let centred = g.pointwise(Pointwise::Sub, &[d_weights, delta]);
    let d_scores = g.pointwise(Pointwise::Mul, &[centred, weights]);
    let d_scores = g.pointwise(Pointwise::Mul, &[d_scores, x.scale]);

    for (left, right, gradient) in [(weights, d_out, dv), (d_scores, q, dk)] {
        let left = transpose(g, left, Element::Bf16);
        let matmul = Operation::Matmul([left, right], [keys, None, queries]);
        if heads == kv_heads {
            g.apply(matmul, gradient);
            continue;
        }
        // Each query head has its own term. cuDNN multiplies the gradient's offsets by the size of a
        // GQA group to find them.
        let mut terms = g.layout(gradient);
        terms.dims[1] = heads;
        for axis in [0, 2] {
            terms.strides[axis] *= heads / kv_heads;
        }
        let terms = in_scratch(g, terms);
        g.apply(matmul, terms);
        g.apply(Operation::Sum(terms), gradient);
    }

    let k = transpose(g, k, Element::F32);
    let matmul = Operation::Matmul([d_scores, k], [queries, None, keys]);
    if is_hopper {
        let (element, layout) = (Element::F32, g.layout(dq));
        let sums = in_scratch(g, TensorLayout { element, ..layout });
        g.apply(matmul, sums);
        g.apply(Operation::Pointwise(Pointwise::Identity, vec![sums]), dq);
    } else {
        g.apply(matmul, dq);
    }
}

/// Computes the softmax again from the dot products and the forward pass's logsumexp.
fn softmax_weights(g: &mut CallBuilder, x: &Operands, dot_products: TensorId) -> TensorId {
    let scores = g.pointwise(Pointwise::Mul, &[dot_products, x.scale]);
    let logs = g.pointwise(Pointwise::Sub, &[scores, x.lse]);
    let in_bounds = [0, 1].map(|side| {
        let index = g.pointwise(Pointwise::Index(2 + side), &[logs]);
        g.pointwise(Pointwise::Less, &[index, x.lengths[side]])
    });
    let (is_real, masked) = (
        g.pointwise(Pointwise::And, &in_bounds),
        g.scalar(f32::NEG_INFINITY),
    );
    let mut logs = g.pointwise(Pointwise::Select, &[logs, masked, is_real]);
    if x.is_causal {
        logs = g.causal_mask(logs, x.window);
    }
    g.pointwise(Pointwise::Exp, &[logs])
}

fn transpose(g: &mut CallBuilder, x: TensorId, element: Element) -> TensorId {
    let layout = TensorLayout {
        element,
        storage: Storage::Virtual,
        ..g.layout(x).transposed()
    };
    let output = g.add(layout, None);
    g.apply(Operation::Transpose(x), output)
}
