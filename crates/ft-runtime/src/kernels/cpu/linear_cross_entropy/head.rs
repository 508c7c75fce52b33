//! The operands of the fused LM head, and the matmuls and softmax statistics that its sweeps share.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::int8::{Int8Head, Int8Sweep};
use crate::kernels::cpu::{
    Matrix, MatrixMut,
    elementwise::Write,
    lanes::{add_row, dot, vectorized},
    matmul::{MatmulEngine, matmul_serial},
    parallel::shares,
    scratch::Scratch,
    with_element,
};

/// The logit of a masked entry. It is finite, so that its zero probability times the soft cap's derivative
/// is not NaN.
pub(super) const MASKED: f32 = -1e18;
/// The number of vocabulary entries whose logits are computed at once.
pub(super) const BLOCK: usize = ft_graph::ops::QuantizedScheme::VOCABULARY_BLOCK;
/// The most hidden states in one sweep over the vocabulary, which bounds its scratch memory.
pub(super) const SWEEP_ROWS: usize = 1024;

/// The inputs of the fused LM head and cross-entropy.
#[derive(Clone, Copy)]
pub struct LinearCrossEntropy<'a> {
    pub engine: MatmulEngine,
    pub hidden: Matrix<'a>,
    /// The LM head's weight, with a row for each vocabulary entry.
    pub weight: Matrix<'a>,
    /// The target token of each hidden state. `u32::MAX` is the ignore index: such a row has no loss.
    pub targets: &'a [u32],
    pub soft_cap: Option<f32>,
    pub smoothing: f32,
    /// Whether the softmax statistics include the sums that give the logits' moments.
    pub moments: bool,
    /// Within a sweep, the head's int8 copy, if it has one.
    pub int8: Option<&'a Int8Sweep<'a>>,
}

/// The buffers to which the gradients of `scale * loss` are added. `None` skips a gradient.
#[derive(Default)]
pub struct HeadGradients<'a> {
    pub scale: f32,
    pub hidden: Option<MatrixMut<'a>>,
    pub weight: Option<MatrixMut<'a>>,
}

/// One row's softmax statistics over part of the vocabulary. The target is kept apart from the other
/// tokens, so that the small gradient of a confident prediction is not computed as `p - 1`, which would
/// cancel.
#[derive(Clone, Copy)]
pub(super) struct SoftmaxStats {
    /// The largest logit among the tokens other than the target.
    pub max: f32,
    /// The sum of `exp(logit - max)` over the tokens other than the target.
    pub others_sum: f32,
    /// The target's logit, or zero if the target is in another part of the vocabulary.
    pub target: f32,
    /// The sum of all logits, for label smoothing and the moments.
    pub sum: f32,
    /// For the moments, the sum of `exp(logit - max) * logit` over the tokens other than the target.
    pub weighted_sum: f32,
    /// For the moments, the sum of `exp(logit - max)²` over the tokens other than the target.
    pub squares_sum: f32,
}

impl SoftmaxStats {
    pub const EMPTY: Self = Self {
        max: f32::MIN,
        others_sum: 0.0,
        target: 0.0,
        sum: 0.0,
        weighted_sum: 0.0,
        squares_sum: 0.0,
    };

    /// The same statistics relative to a larger maximum, and the factor by which their terms shrank.
    #[inline(always)]
    pub fn raised_to(self, max: f32) -> (Self, f32) {
        let rescale = (self.max - max).exp();
        let raised = Self {
            max,
            others_sum: self.others_sum * rescale,
            weighted_sum: self.weighted_sum * rescale,
            squares_sum: self.squares_sum * rescale * rescale,
            ..self
        };
        (raised, rescale)
    }

    pub fn merge(self, other: Self) -> Self {
        let max = self.max.max(other.max);
        let [a, b] = [self, other].map(|part| part.raised_to(max).0);
        Self {
            max,
            others_sum: a.others_sum + b.others_sum,
            target: a.target + b.target,
            sum: a.sum + b.sum,
            weighted_sum: a.weighted_sum + b.weighted_sum,
            squares_sum: a.squares_sum + b.squares_sum,
        }
    }

    /// The logsumexp of all the logits, the target's included.
    pub fn lse(self) -> f32 {
        let top = self.max.max(self.target);
        top + (self.others_sum * (self.max - top).exp() + (self.target - top).exp()).ln()
    }

    /// The gradient of the loss, without label smoothing, with respect to the target's logit before the
    /// soft cap.
    pub fn target_gradient(self, soft_cap: Option<f32>) -> f32 {
        let miss = self.others_sum * (self.max - self.lse()).exp();
        -miss * cap_slope(self.target, soft_cap)
    }
}

/// The soft cap's derivative where it gives this logit.
pub(super) fn cap_slope(logit: f32, soft_cap: Option<f32>) -> f32 {
    soft_cap.map_or(1.0, |cap| 1.0 - (logit / cap).powi(2))
}

impl LinearCrossEntropy<'_> {
    /// Gathers the supervised rows into chunks of at most `max_rows`, and calls `sweep` with each chunk and
    /// its rows' indices.
    pub(super) fn in_sweeps(
        self,
        int8: Option<Int8Head>,
        max_rows: usize,
        mut sweep: impl FnMut(LinearCrossEntropy, &[usize]),
    ) {
        let supervised: Vec<usize> = (0..self.targets.len())
            .filter(|&row| self.targets[row] != u32::MAX)
            .collect();
        let sweeps = supervised.len().div_ceil(max_rows).max(1);
        for rows in supervised.chunks(supervised.len().div_ceil(sweeps).max(1)) {
            let targets: Vec<u32> = rows.iter().map(|&row| self.targets[row]).collect();
            with_element!(self.hidden.float(), T => {
                let mut hidden = Scratch::<T>::shared(rows.len(), self.hidden.columns());
                for (index, &row) in rows.iter().enumerate() {
                    hidden.row(index).copy_from_slice(self.hidden.row(row));
                }
                let int8 = int8.map(|head| Int8Sweep::new(head, hidden.view()));
                let (hidden, int8) = (hidden.view(), int8.as_ref());
                sweep(LinearCrossEntropy { hidden, targets: &targets, int8, ..self }, rows)
            });
        }
    }

    /// Each thread's share of the vocabulary.
    pub(super) fn shares(&self) -> Vec<Range<usize>> {
        shares(self.weight.rows(), rayon::current_num_threads(), BLOCK).collect()
    }

    /// For each thread, a buffer for its partial gradient of the hidden states, if that is wanted.
    pub(super) fn d_hidden_parts(&self, is_wanted: bool) -> Vec<Option<Scratch<f32>>> {
        let room = || Scratch::shared(self.hidden.rows(), self.gradient_width());
        let sum = |_| is_wanted.then(room);
        self.shares().into_iter().map(sum).collect()
    }

    /// The length of a row of a partial gradient of the hidden states.
    pub(super) fn gradient_width(&self) -> usize {
        self.int8
            .map_or(self.hidden.columns(), Int8Sweep::gradient_width)
    }

    /// The gradient of a hidden state: the sum of the threads' partial gradients, each times the `factor`
    /// for its index. `sum` is a buffer for one row of those.
    #[inline(always)]
    pub(super) fn finish_d_hidden<'g>(
        &self,
        simd: impl Simd,
        row: usize,
        parts: &mut [Option<Scratch<f32>>],
        factor: impl Fn(usize) -> f32,
        sum: &'g mut [f32],
    ) -> &'g mut [f32] {
        sum.fill(0.0);
        for (share, part) in parts.iter_mut().flatten().enumerate() {
            add_row(simd, part.row(row), factor(share), sum);
        }
        if let Some(int8) = self.int8 {
            // A target in another shard has a weight of zero, so any row will do.
            let target = (self.targets[row] as usize).min(self.weight.rows().saturating_sub(1));
            with_element!(self.weight.float(), W => int8.finish(simd, sum, self.weight.row::<W>(target)));
        }
        &mut sum[..self.hidden.columns()]
    }

    /// Merges the threads' partial statistics into each row's statistics over the whole vocabulary.
    pub(super) fn merge(&self, partials: &[Vec<SoftmaxStats>]) -> Vec<SoftmaxStats> {
        let merged =
            |row| (partials.iter()).fold(SoftmaxStats::EMPTY, |all, share| all.merge(share[row]));
        (0..self.hidden.rows()).map(merged).collect()
    }

    /// Writes a block's logits, before any soft cap, while prefetching the next block of the head.
    pub(super) fn logits(&self, block: Range<usize>, logits: &mut Scratch<f32>) {
        if let Some(int8) = self.int8 {
            int8.logits(block.clone(), logits.view_mut());
            for row in 0..self.hidden.rows() {
                if let Some(target) = self.target_in(row, &block) {
                    logits.row(row)[target] = with_element!(self.hidden.float(), T => with_element!(self.weight.float(), W => {
                        vectorized!(simd => dot(simd, self.hidden.row::<T>(row), self.weight.row::<W>(block.start + target)))
                    }));
                }
            }
            return;
        }
        let next = self
            .weight
            .slice_rows(block.end..self.weight.rows().min(block.end + BLOCK));
        let out = logits.view_mut().take_columns(block.len());
        let terms = [(self.hidden, self.weight.slice_rows(block).t())];
        matmul_serial(self.engine, &terms, 1.0, out, Write::Replace, Some(next));
    }

    /// Adds `weights @ head[block]` to `sum`, a partial gradient of the hidden states. The `first` block
    /// overwrites it.
    pub(super) fn add_d_hidden(
        &self,
        weights: Matrix,
        block: Range<usize>,
        mut sum: MatrixMut,
        first: bool,
    ) {
        if let Some(int8) = self.int8 {
            for row in (0..sum.rows()).filter(|_| first) {
                sum.row(row).fill(0.0_f32);
            }
            let d_logits = weights.slice_columns(0..block.len());
            return int8.add_d_hidden(
                d_logits,
                block.clone(),
                |row| self.target_in(row, &block),
                sum,
            );
        }
        let terms = [(
            weights.slice_columns(0..block.len()),
            self.weight.slice_rows(block),
        )];
        let mode = if first { Write::Replace } else { Write::Add };
        matmul_serial(self.engine, &terms, 1.0, sum, mode, None);
    }

    /// Adds `scale * d_logitsᵀ @ hidden` to a block of rows of the head's gradient.
    pub(super) fn add_d_weight(&self, d_logits: Matrix, scale: f32, d_weight: MatrixMut) {
        let terms = [(d_logits.slice_columns(0..d_weight.rows()).t(), self.hidden)];
        matmul_serial(self.engine, &terms, scale, d_weight, Write::Add, None);
    }

    /// The offset of the row's target in a block of the vocabulary, if it is in that block.
    #[inline(always)]
    pub(super) fn target_in(&self, row: usize, block: &Range<usize>) -> Option<usize> {
        let target = self.targets[row] as usize;
        block.contains(&target).then(|| target - block.start)
    }
}
