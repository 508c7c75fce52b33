//! Vocab-parallel cross-entropy: the kernel on one tensor-parallel rank's shard of the LM head.

use super::{
    head::{HeadGradients, LinearCrossEntropy, MASKED, SWEEP_ROWS, SoftmaxStats, cap_slope},
    int8::Int8Head,
    online_softmax::online_softmax,
    recompute::{self, LogitGradient},
};
use crate::kernels::cpu::{
    Element, Matrix, MatrixMut,
    lanes::{add_row, vectorized, write_row},
    parallel::map,
    scratch::Scratch,
    with_element,
};

/// Replaces a target that lies in another rank's shard.
const ON_OTHER_RANK: u32 = u32::MAX - 1;

/// A shard of the LM head, whose rows are the tokens from `first` on. Rows past `vocabulary` are padding.
///
/// The forward pass gives each row's [statistics](ft_graph::ops::VocabParallelLogProbs), which the graph
/// then combines across ranks.
#[derive(Clone, Copy)]
pub struct VocabShard<'a> {
    pub head: LinearCrossEntropy<'a>,
    pub int8: Option<Int8Head<'a>>,
    pub first: usize,
    pub vocabulary: usize,
}

impl VocabShard<'_> {
    /// Writes each row's statistics and, if `weighted_rows` is given, the softmax-weighted sum of the
    /// head's rows other than the target's.
    pub fn forward(self, mut stats: MatrixMut, mut weighted_rows: Option<MatrixMut>) {
        for row in 0..stats.rows() {
            stats.row(row).fill(0.0_f32);
            if let Some(sums) = &mut weighted_rows {
                sums.row(row).fill(0.0_f32);
            }
        }
        self.in_sweeps(|head, rows| {
            let mut parts = head.d_hidden_parts(weighted_rows.is_some());
            let partials = map(head.shares().into_iter().zip(&mut parts), |(share, sum)| {
                let sum = sum.as_mut().map(Scratch::view_mut);
                with_element!(head.hidden.float(), T => {
                    vectorized!(simd => online_softmax::<_, T>(simd, head, share, sum, None))
                })
            });
            let mut buffer = vec![0.0_f32; head.gradient_width()];
            for (index, (&row, softmax)) in rows.iter().zip(head.merge(&partials)).enumerate() {
                let all = self.statistics(softmax, head.targets[index] != ON_OTHER_RANK);
                let own = stats.row::<f32>(row);
                own.copy_from_slice(&all[..own.len()]);
                if let Some(sums) = weighted_rows.as_mut().filter(|_| softmax.others_sum != 0.0) {
                    let factor = |share: usize| (partials[share][index].max - all[0]).exp();
                    let sum = vectorized!(simd => head.finish_d_hidden(simd, index, &mut parts, factor, &mut buffer));
                    sums.row(row).copy_from_slice(sum);
                }
            }
        });
    }

    /// All seven statistics of a row, whose target may lie in this shard or in another.
    fn statistics(self, softmax: SoftmaxStats, has_target: bool) -> [f32; 7] {
        let (smoothing, vocabulary) = (self.head.smoothing, self.vocabulary as f32);
        // A shard with no token but the target leaves the maximum at its floor, half of `MASKED`.
        let has_others = softmax.others_sum != 0.0;
        let lse = match (has_target, has_others) {
            (true, _) => softmax.lse(),
            (false, true) => softmax.max + softmax.others_sum.ln(),
            (false, false) => MASKED,
        };
        let [of_max, of_target] = [(has_others, softmax.max), (has_target, softmax.target)]
            .map(|(exists, logit)| if exists { (logit - lse).exp() } else { 0.0 });
        [
            lse,
            (1.0 - smoothing) * softmax.target + smoothing * softmax.sum / vocabulary,
            if has_others { softmax.max } else { MASKED },
            softmax.target,
            of_max * softmax.weighted_sum + of_target * softmax.target,
            softmax.sum / vocabulary,
            of_max * of_max * softmax.squares_sum + of_target * of_target,
        ]
    }

    /// Adds to the gradients, given the forward pass's statistics and their gradients.
    pub fn backward(self, stats: Matrix, d_stats: Matrix, mut gradients: HeadGradients) {
        self.in_sweeps(|head, rows| {
            let slope = |&row: &usize| {
                let d_stats = d_stats.row::<f32>(row);
                LogitGradient {
                    lse: stats.row::<f32>(row)[0],
                    softmax: d_stats[0],
                    uniform: d_stats[1] * head.smoothing / self.vocabulary as f32,
                    target: d_stats[1] * (1.0 - head.smoothing),
                }
            };
            let d_logit_terms: Vec<LogitGradient> = rows.iter().map(slope).collect();
            with_element!(head.hidden.float(), T => add_gradients::<T>(head, rows, &d_logit_terms, &mut gradients));
        });
    }

    /// Adds to the gradient of the hidden states from the `weighted_rows` that the forward pass saved,
    /// and reads only the targets' rows of the head. There must be no label smoothing.
    pub fn backward_from_saved(
        self,
        [stats, weighted_rows, d_stats]: [Matrix; 3],
        mut d_hidden: MatrixMut,
    ) {
        let (weight, mut gradient) = (self.head.weight, vec![0.0_f32; d_hidden.columns()]);
        let targets = self.own_targets().into_iter().enumerate();
        vectorized!(simd => for (row, target) in targets.filter(|it| it.1 != u32::MAX) {
            let (stats, d_stats) = (stats.row::<f32>(row), d_stats.row::<f32>(row));
            write_row(simd, weighted_rows.row::<f32>(row), d_stats[0], &mut gradient[..]);
            if target != ON_OTHER_RANK {
                // The probability is taken as its distance from one, which a confident row's two terms leave.
                let d_logit = d_stats[0] * (stats[3] - stats[0]).exp_m1() + (d_stats[0] + d_stats[1]);
                let factor = d_logit * cap_slope(stats[3], self.head.soft_cap);
                with_element!(weight.float(), W => add_row(simd, weight.row::<W>(target as usize), factor, &mut gradient[..]));
            }
            with_element!(d_hidden.view().float(), T => add_row(simd, &gradient[..], 1.0, d_hidden.row::<T>(row)));
        });
    }

    /// The number of the shard's rows that are not padding.
    fn real_rows(self) -> usize {
        (self.head.weight.rows()).min(self.vocabulary.saturating_sub(self.first))
    }

    /// The targets relative to `first`.
    fn own_targets(self) -> Vec<u32> {
        let own = |&target: &u32| match (target as usize).checked_sub(self.first) {
            _ if target == u32::MAX => target,
            Some(own) if own < self.real_rows() => own as u32,
            _ => ON_OTHER_RANK,
        };
        self.head.targets.iter().map(own).collect()
    }

    /// Like [`LinearCrossEntropy::in_sweeps`], but without the padding rows, and with targets relative to
    /// `first`.
    fn in_sweeps(self, sweep: impl FnMut(LinearCrossEntropy, &[usize])) {
        let targets = self.own_targets();
        let head = LinearCrossEntropy {
            weight: self.head.weight.slice_rows(0..self.real_rows()),
            targets: &targets,
            ..self.head
        };
        head.in_sweeps(self.int8, SWEEP_ROWS, sweep);
    }
}

fn add_gradients<T: Element>(
    head: LinearCrossEntropy,
    rows: &[usize],
    d_logit_terms: &[LogitGradient],
    gradients: &mut HeadGradients,
) {
    let mut d_hidden_parts = head.d_hidden_parts(gradients.hidden.is_some());
    recompute::sweep::<T>(head, d_logit_terms, &mut d_hidden_parts, gradients);
    let Some(d_hidden) = &mut gradients.hidden else {
        return;
    };
    let mut gradient = vec![0.0_f32; head.gradient_width()];
    vectorized!(simd => for (index, &row) in rows.iter().enumerate() {
        let gradient = head.finish_d_hidden(simd, index, &mut d_hidden_parts, |_| 1.0, &mut gradient);
        add_row(simd, gradient, gradients.scale, d_hidden.row::<T>(row));
    });
}
