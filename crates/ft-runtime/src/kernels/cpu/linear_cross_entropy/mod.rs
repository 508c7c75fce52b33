//! Fused linear cross-entropy: the LM head and its loss, over the supervised rows only and without ever
//! holding the full logits.
//!
//! Each thread sweeps its share of the vocabulary a block at a time, with an online softmax. The gradient
//! of a hidden state is the softmax-weighted mean of the head's rows minus the target's row, so it is
//! accumulated in the same sweep, as flash attention accumulates values. A frozen head is therefore read
//! once. The gradient of the head itself needs the finished softmax, and takes a second sweep.

mod head;
mod int8;
mod online_softmax;
mod recompute;
mod saved_softmax;
mod vocab_parallel;

use super::{
    Element, Float, MatrixMut,
    lanes::{add_row, vectorized},
    parallel::map,
    scratch::Scratch,
    with_element,
};
use head::{BLOCK, SWEEP_ROWS, SoftmaxStats};
pub use head::{HeadGradients, LinearCrossEntropy};
pub use int8::Int8Head;
use online_softmax::online_softmax;
use recompute::LogitGradient;
use saved_softmax::SavedSoftmax;
pub use vocab_parallel::VocabShard;

/// The summed loss of a micro-batch, and how many of its targets had the largest logit.
#[derive(Clone, Copy, Default)]
pub struct LossTotals {
    pub loss: f64,
    pub correct: usize,
}

/// An estimate of the kernel's temporary memory, for `rows` hidden states of this width.
pub fn scratch_bytes(rows: usize, width: usize, threads: usize) -> usize {
    threads * rows.min(SWEEP_ROWS) * (width + 2 * BLOCK) * size_of::<f32>()
}

/// The extra memory that the gradient of a trainable head takes, without label smoothing.
pub fn saved_softmax_bytes(rows: usize, vocabulary: usize, float: Float) -> usize {
    rows.min(saved_softmax::max_rows(vocabulary, float)) * vocabulary * float.bytes()
}

fn saves_softmax(head: &LinearCrossEntropy, gradients: &HeadGradients) -> bool {
    gradients.weight.is_some() && head.smoothing == 0.0
}

/// Computes the loss, and adds to whichever gradients are given.
pub fn run(
    head: LinearCrossEntropy,
    int8: Option<Int8Head>,
    mut gradients: HeadGradients,
) -> LossTotals {
    let max_rows = match saves_softmax(&head, &gradients) {
        true => saved_softmax::max_rows(head.weight.rows(), head.hidden.float()),
        false => SWEEP_ROWS,
    };
    let mut totals = LossTotals::default();
    head.in_sweeps(int8, max_rows, |head, rows| {
        with_element!(head.hidden.float(), T => run_rows::<T>(head, rows, &mut gradients, &mut totals))
    });
    totals
}

/// Runs the kernel on one chunk of supervised rows. `rows` has the index of each in the whole micro-batch.
fn run_rows<T: Element>(
    head: LinearCrossEntropy,
    rows: &[usize],
    gradients: &mut HeadGradients,
    totals: &mut LossTotals,
) {
    let (vocabulary, targets) = (head.weight.rows(), head.targets);
    assert!(targets.iter().all(|&target| (target as usize) < vocabulary));
    let mut d_hidden_parts = head.d_hidden_parts(gradients.hidden.is_some());
    let save = |share| saves_softmax(&head, gradients).then(|| SavedSoftmax::new(&head, share));
    let shares = head.shares();
    let mut saved: Vec<_> = shares.iter().map(save).collect();
    let recomputes =
        head.smoothing > 0.0 && (gradients.weight.is_some() || gradients.hidden.is_some());
    let tasks = shares
        .iter()
        .cloned()
        .zip(&mut d_hidden_parts)
        .zip(&mut saved);
    let partials = map(tasks, |((share, sum), saved)| {
        let sum = sum.as_mut().filter(|_| !recomputes).map(Scratch::view_mut);
        vectorized!(simd => online_softmax::<_, T>(simd, head, share, sum, saved.as_mut()))
    });
    let softmaxes = head.merge(&partials);
    for softmax in &softmaxes {
        let uniform = head.smoothing * softmax.sum / vocabulary as f32;
        totals.loss += f64::from(softmax.lse() - (1.0 - head.smoothing) * softmax.target - uniform);
        totals.correct += usize::from(softmax.target > softmax.max);
    }

    let scale = gradients.scale;
    if recomputes {
        let slope = |softmax: &SoftmaxStats| LogitGradient {
            lse: softmax.lse(),
            softmax: 1.0,
            uniform: -head.smoothing / vocabulary as f32,
            target: head.smoothing - 1.0,
        };
        let d_logit_terms: Vec<LogitGradient> = softmaxes.iter().map(slope).collect();
        recompute::sweep::<T>(head, &d_logit_terms, &mut d_hidden_parts, gradients);
    } else if let Some(mut rest) = gradients.weight.as_mut().map(MatrixMut::reborrow) {
        let tasks = (shares.into_iter().zip(saved.iter().flatten()))
            .map(|(share, saved)| (rest.take_rows(share.len()), share, saved));
        map(tasks, |(d_weight, share, saved)| {
            vectorized!(simd => saved_softmax::sweep(simd, head, share, saved, &softmaxes, scale, d_weight));
        });
    }

    let Some(d_hidden) = &mut gradients.hidden else {
        return;
    };
    let mut gradient = vec![0.0_f32; head.gradient_width()];
    vectorized!(simd => for (index, (&row, softmax)) in rows.iter().zip(&softmaxes).enumerate() {
        let lse = softmax.lse();
        let factor = |share: usize| if recomputes { 1.0 } else { (partials[share][index].max - lse).exp() };
        let gradient = head.finish_d_hidden(simd, index, &mut d_hidden_parts, factor, &mut gradient);
        if !recomputes {
            let slope = softmax.target_gradient(head.soft_cap);
            with_element!(head.weight.float(), W => {
                add_row(simd, head.weight.row::<W>(targets[index] as usize), slope, gradient)
            });
        }
        add_row(simd, gradient, scale, d_hidden.row::<T>(row));
    });
}
