//! The first sweep over the vocabulary: an online softmax, which also accumulates the gradient of the
//! hidden states.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{
    head::{BLOCK, LinearCrossEntropy, MASKED, SoftmaxStats},
    saved_softmax::SavedSoftmax,
};
use crate::kernels::cpu::{
    Element, MatrixMut,
    lanes::{LANES, exp, load, scale_row, soft_cap, soft_cap_slope, splat, starts, store},
    parallel::blocks,
    scratch::Scratch,
};

/// Returns each row's softmax statistics over a share of the vocabulary. `sum` receives the head's rows
/// other than the target's, weighted by `exp(logit - max)` and the soft cap's derivative. `saved` receives
/// those weights.
#[simd]
pub(super) fn online_softmax<S: Simd, T: Element>(
    simd: S,
    head: LinearCrossEntropy,
    share: Range<usize>,
    mut sum: Option<MatrixMut>,
    mut saved: Option<&mut SavedSoftmax<T>>,
) -> Vec<SoftmaxStats> {
    let rows = head.hidden.rows();
    let mut softmaxes = vec![SoftmaxStats::EMPTY; rows];
    let mut logits = Scratch::<f32>::new(rows, BLOCK + LANES);
    let mut weights = Scratch::<T>::new(rows, BLOCK + 2 * LANES);
    for block in blocks(share.clone(), BLOCK) {
        let first = block.start == share.start;
        head.logits(block.clone(), &mut logits);
        for (row, softmax) in softmaxes.iter_mut().enumerate() {
            let (logits, weights) = (
                &mut logits.row(row)[..BLOCK],
                &mut weights.row(row)[..BLOCK],
            );
            if let Some(cap) = head.soft_cap {
                for at in starts(BLOCK) {
                    store(soft_cap(load(simd, logits, at), cap), logits, at);
                }
            }
            if head.smoothing > 0.0 {
                softmax.sum += logits[..block.len()].iter().sum::<f32>();
            } else if head.moments {
                let real = &logits[..block.len()];
                let mut total = splat(simd, 0.0);
                for at in starts(real.len()) {
                    total += load(simd, real, at);
                }
                softmax.sum += total.reduce_sum();
            }
            logits[block.len()..].fill(MASKED);
            if let Some(target) = head.target_in(row, &block) {
                softmax.target = std::mem::replace(&mut logits[target], MASKED);
            }

            let mut maxes = splat(simd, softmax.max);
            for at in starts(BLOCK) {
                maxes = maxes.max(load(simd, logits, at));
            }
            let max = maxes.reduce_max().max(0.5 * MASKED);
            if max > softmax.max {
                let (raised, rescale) = softmax.raised_to(max);
                *softmax = raised;
                if let Some(sum) = sum.as_mut().filter(|_| !first) {
                    scale_row(simd, sum.row(row), rescale);
                }
            }
            let [mut total, mut weighted, mut squares] = [splat(simd, 0.0); 3];
            for at in starts(BLOCK) {
                let logits = load(simd, logits, at);
                let mut weight = exp(logits - softmax.max);
                total += weight;
                if head.moments {
                    weighted = weight.mul_add(logits, weighted);
                    squares = weight.mul_add(weight, squares);
                }
                if let Some(cap) = head.soft_cap {
                    weight *= soft_cap_slope(logits, cap);
                }
                store(weight, weights, at);
            }
            softmax.others_sum += total.reduce_sum();
            if head.moments {
                softmax.weighted_sum += weighted.reduce_sum();
                softmax.squares_sum += squares.reduce_sum();
            }
            if let Some(saved) = &mut saved {
                saved
                    .weights
                    .row(saved.maxes.len())
                    .copy_from_slice(weights);
                saved.maxes.push(softmax.max);
            }
        }
        if let Some(sum) = &mut sum {
            head.add_d_hidden(weights.view(), block, sum.reborrow(), first);
        }
    }
    softmaxes
}
