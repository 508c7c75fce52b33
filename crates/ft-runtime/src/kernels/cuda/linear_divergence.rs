//! The divergence between two LM heads on a GPU. For each chunk of rows, cuBLASLt computes both models'
//! logits, `divergence.cu` their divergence and its gradient, and cuBLASLt the student's gradients.

use candle_core::DType;

use super::{
    KernelModule, Matmul, Step, Steps, View,
    arguments::arguments,
    linear_cross_entropy::{HeadGradients, chunk_rows, logits_buffer},
};
use ft_graph::ops::LinearDivergence;

/// Writes each row's divergence and entropy, and adds to any gradients. `heads` are the student's
/// hidden states and weight, and the teacher's, all of one type.
pub fn in_chunks(
    steps: &mut Steps,
    op: LinearDivergence,
    (heads, mask): ([[View; 2]; 2], View),
    gradients: Option<HeadGradients>,
    [divergence, entropy]: [View; 2],
) {
    let [hidden, weight] = heads[0];
    let chunk = chunk_rows(hidden.rows, 2 * weight.rows);
    let logits = heads.map(|_| logits_buffer(steps, DType::F32, chunk, op.vocabulary));
    let d_logits = gradients.map(|_| logits_buffer(steps, hidden.dtype, chunk, weight.rows));
    let threads = weight.rows.div_ceil(32).next_multiple_of(32).min(512);

    for start in (0..hidden.rows).step_by(chunk) {
        let rows = start..hidden.rows.min(start + chunk);
        let part = |view: View| view.slice_rows(rows.clone());
        let logits = logits.map(|view| view.slice_rows(0..rows.len()));
        let d_logits = d_logits.map(|view| view.slice_rows(0..rows.len()));
        for ([hidden, weight], logits) in heads.into_iter().zip(logits) {
            let weight = weight.slice_rows(0..op.vocabulary).transposed();
            let matmul = Matmul::new(part(hidden).untransposed(), weight, logits);
            steps.list.push(Step::Matmul(matmul));
        }
        let arguments = arguments![
            logits[0],
            logits[1],
            d_logits,
            part(mask),
            gradients.map(|gradients| part(gradients.d_output)),
            part(divergence),
            part(entropy),
            weight.rows,
            op.vocabulary,
            (1.0 - op.beta) as f32,
            op.beta as f32,
            op.temperature.recip(),
            op.soft_caps[0].unwrap_or(0.0),
            op.soft_caps[1].unwrap_or(0.0),
        ];
        let kernel = (KernelModule::Divergence, "divergence");
        steps.launch(kernel, [rows.len(), 1], [threads, 1], arguments);
        if let Some((gradients, d_logits)) = gradients.zip(d_logits) {
            gradients.add_chunk(steps, d_logits, [hidden, weight], rows);
        }
    }
}
