//! Two LM heads fused with the divergence between their softmaxes, a tile of rows at a time.
//!
//! A tile holds both models' logits over the whole vocabulary. So each logit is computed once, and a
//! row's passes over its logits run in cache.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{
    Element, Float, Matrix, MatrixMut,
    elementwise::Write,
    lanes::{
        LANES, Lanes, add_row, exp, ln, load, soft_cap, soft_cap_slope, splat, starts, store,
        vectorized,
    },
    linear_cross_entropy::HeadGradients,
    matmul::{self, MatmulEngine},
    parallel::{map, shares},
    scratch::Scratch,
    with_element,
};
use ft_graph::ops::{LinearDivergence, VocabParallelLogProbs};

/// Roughly how many logits of each model a tile holds.
const TILE_LOGITS: usize = 1 << 24;
/// The fewest and the most rows in a tile. Every tile reads both heads, so fewer would be slow.
const TILE_ROWS: [usize; 2] = if cfg!(test) { [16, 48] } else { [128, 512] };

pub struct Heads<'a> {
    pub op: LinearDivergence,
    pub engine: MatmulEngine,
    /// The student's hidden states and weight, and the teacher's.
    pub heads: [[Matrix<'a>; 2]; 2],
    /// Zero for each row that is skipped.
    pub mask: &'a [f32],
}

fn most_rows(vocabulary: usize) -> usize {
    (TILE_LOGITS / vocabulary).clamp(TILE_ROWS[0], TILE_ROWS[1])
}

/// An estimate of the kernel's temporary memory. `width` is the sum of the two models' widths.
pub fn scratch_bytes(rows: usize, vocabulary: usize, width: usize, float: Float) -> usize {
    // A matmul may copy the logits' gradient to transpose it.
    let per_logit = 2 * (size_of::<f32>() + float.bytes());
    rows.min(most_rows(vocabulary)) * (vocabulary + width) * per_logit
}

impl Heads<'_> {
    /// Writes each row's divergence and entropy. With `backward`, which holds each divergence's
    /// cotangent, it also adds to the student's gradients.
    pub fn run(
        &self,
        [divergences, entropies]: [&mut [f32]; 2],
        mut backward: Option<(&[f32], HeadGradients)>,
    ) {
        divergences.fill(0.0);
        entropies.fill(0.0);
        let rows = Vec::from_iter((0..self.mask.len()).filter(|&row| self.mask[row] != 0.0));
        let tiles = rows.len().div_ceil(most_rows(self.op.vocabulary)).max(1);
        for rows in rows.chunks(rows.len().div_ceil(tiles).max(1)) {
            let results = with_element!(self.heads[0][0].float(), T => {
                self.tile::<T>(rows, backward.as_mut())
            });
            for (&row, [divergence, entropy]) in rows.iter().zip(results) {
                (divergences[row], entropies[row]) = (divergence, entropy);
            }
        }
    }

    fn tile<T: Element>(
        &self,
        rows: &[usize],
        backward: Option<&mut (&[f32], HeadGradients)>,
    ) -> Vec<[f32; 2]> {
        let (op, engine, vocabulary) = (self.op, self.engine, self.op.vocabulary);
        // Buffers have room for the largest tile, so that the pool keeps them in one size.
        let room = most_rows(vocabulary).min(self.mask.len());
        // The spare vectors keep rows from falling on the same cache sets.
        let columns = vocabulary.next_multiple_of(2 * LANES) + 2 * LANES;
        let [(hidden, mut student), (_, mut teacher)] = self.heads.map(|[all, weight]| {
            let mut hidden = Scratch::<T>::shared(rows.len(), all.columns());
            for (index, &row) in rows.iter().enumerate() {
                hidden.row(index).copy_from_slice(all.row(row));
            }
            let mut logits = Scratch::<f32>::shared(room, columns);
            let out = (logits.view_mut().take_rows(rows.len())).take_columns(vocabulary);
            let terms = [(hidden.view(), weight.slice_rows(0..vocabulary).t())];
            matmul::matmul(engine, &terms, 1.0, out, Write::Replace);
            (hidden, logits)
        });

        let cotangents = backward.as_ref().map(|it| it.0);
        let mut d_logits = cotangents.map(|_| Scratch::<T>::shared(room, columns));
        let mut rest = [student.view_mut(), teacher.view_mut()];
        let mut d_rest = d_logits.as_mut().map(Scratch::view_mut);
        let tasks = shares(rows.len(), rayon::current_num_threads(), 1).map(|share| {
            let logits = rest.each_mut().map(|it| it.take_rows(share.len()));
            let d_logits = d_rest.as_mut().map(|it| it.take_rows(share.len()));
            (&rows[share], logits, d_logits)
        });
        let results = map(tasks, |(rows, mut logits, mut d_logits)| {
            let one = |(index, &row): (usize, &usize)| {
                let length = vocabulary.next_multiple_of(LANES);
                let logits = (logits.each_mut()).map(|it| &mut it.row::<f32>(index)[..length]);
                let d_logits = d_logits.as_mut().map(|it| it.row::<T>(index));
                let gradient = cotangents.map(|all| all[row]).zip(d_logits);
                vectorized!(simd => compare(simd, op, logits, gradient))
            };
            Vec::from_iter(rows.iter().enumerate().map(one))
        });

        if let Some(((_, gradients), d_logits)) = backward.zip(d_logits) {
            let d_logits = (d_logits.view().slice_rows(0..rows.len())).slice_columns(0..vocabulary);
            if let Some(d_hidden) = &mut gradients.hidden {
                self.add_d_hidden::<T>(d_logits, rows, gradients.scale, d_hidden);
            }
            if let Some(d_weight) = &mut gradients.weight {
                let terms = [(d_logits.t(), hidden.view())];
                let out = d_weight.slice_rows(0..vocabulary);
                matmul::matmul(engine, &terms, gradients.scale, out, Write::Add);
            }
        }
        results.concat()
    }

    fn add_d_hidden<T: Element>(
        &self,
        d_logits: Matrix,
        rows: &[usize],
        scale: f32,
        d_hidden: &mut MatrixMut,
    ) {
        let mut tile = Scratch::<f32>::shared(rows.len(), d_hidden.columns());
        let terms = [(d_logits, self.heads[0][1].slice_rows(0..d_logits.columns()))];
        matmul::matmul(self.engine, &terms, 1.0, tile.view_mut(), Write::Replace);
        vectorized!(simd => for (index, &row) in rows.iter().enumerate() {
            add_row(simd, tile.row(index), scale, d_hidden.row::<T>(row));
        });
    }
}

/// Caps and tempers a row of logits in place, masks its padding, and returns its peak and the
/// logarithm of its sum of `exp(logit - peak)`.
#[inline(always)]
fn normalize<S: Simd>(
    simd: S,
    op: LinearDivergence,
    logits: &mut [f32],
    cap: Option<f32>,
) -> [f32; 2] {
    if cap.is_some() || op.temperature != 1.0 {
        for at in starts(logits.len()) {
            let mut x = load(simd, logits, at);
            if let Some(cap) = cap {
                x = soft_cap(x, cap);
            }
            store(x * op.temperature.recip(), logits, at);
        }
    }
    logits[op.vocabulary..].fill(VocabParallelLogProbs::ABSENT);
    let (mut peaks, mut total) = (splat(simd, f32::MIN), Sum::new(simd));
    for at in starts(logits.len()) {
        peaks = peaks.max(load(simd, logits, at));
    }
    let peak = peaks.reduce_max();
    for at in starts(logits.len()) {
        total.add(exp(load(simd, logits, at) - peak));
    }
    [peak, total.finish().ln()]
}

/// Returns one row's divergence and entropy, and overwrites its logits. With a `gradient`, which holds
/// the divergence's cotangent, it writes the gradient of the student's logits.
#[simd]
fn compare<S: Simd, T: Element>(
    simd: S,
    op: LinearDivergence,
    logits: [&mut [f32]; 2],
    gradient: Option<(f32, &mut [T])>,
) -> [f32; 2] {
    let [student, teacher] = logits;
    let [peak, log_total] = normalize(simd, op, student, op.soft_caps[0]);
    let [teacher_peak, teacher_log_total] = normalize(simd, op, teacher, op.soft_caps[1]);
    let (is_forward, is_reverse) = (op.beta == 0.0, op.beta == 1.0);
    // The shares of the two KL terms in the divergence.
    let [of_student, of_teacher] = match is_forward || is_reverse {
        true => [op.beta as f32, 1.0 - op.beta as f32],
        false => [(1.0 - op.beta) as f32, op.beta as f32],
    };

    // The teacher's row receives what the gradient needs: its probabilities for the forward KL, and
    // otherwise the student's log-ratios to the mixture.
    let [mut student_kl, mut teacher_kl, mut negated_entropy] = [Sum::new(simd); 3];
    for at in starts(student.len()) {
        let log_p = load(simd, student, at) - peak - log_total;
        let log_q = load(simd, teacher, at) - teacher_peak - teacher_log_total;
        let (p, gap) = (exp(log_p), log_p - log_q);
        negated_entropy.add(p * log_p);
        let kept = if is_forward {
            let q = exp(log_q);
            teacher_kl.add(q * -gap);
            q
        } else if is_reverse {
            student_kl.add(p * gap);
            gap
        } else {
            // The mixture is taken relative to the larger of the two, so that nothing underflows.
            let (is_lower, zero) = (gap.simd_lt(0.0), splat(simd, 0.0));
            let (ratio, one) = (exp(is_lower.select(gap, -gap)), splat(simd, 1.0));
            let mixture =
                is_lower.select(ratio, one) * of_student + is_lower.select(one, ratio) * of_teacher;
            let log_mixture = ln(mixture);
            let log_ratio = is_lower.select(gap, zero) - log_mixture;
            student_kl.add(p * log_ratio);
            teacher_kl.add(exp(log_q) * (is_lower.select(zero, -gap) - log_mixture));
            log_ratio
        };
        store(kept, teacher, at);
    }
    let student_kl = student_kl.finish();

    if let Some((cotangent, d_logits)) = gradient {
        for at in starts(student.len()) {
            let (logits, kept) = (load(simd, student, at), load(simd, teacher, at));
            let p = exp(logits - peak - log_total);
            let mut slope = match is_forward {
                true => p - kept,
                false => p * (kept - student_kl) * of_student,
            };
            if let Some(cap) = op.soft_caps[0] {
                slope *= soft_cap_slope(logits, cap / op.temperature);
            }
            store(slope * (cotangent / op.temperature), d_logits, at);
        }
    }
    let divergence = of_student * student_kl + of_teacher * teacher_kl.finish();
    [divergence, -negated_entropy.finish()]
}

/// A compensated (Kahan) sum. A plain one would drop the thousands of tiny probabilities that follow
/// a large one, and the divergence of close distributions is smaller than that error.
#[derive(Clone, Copy)]
struct Sum<S: Simd> {
    total: Lanes<S>,
    excess: Lanes<S>,
}

impl<S: Simd> Sum<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self {
            total: splat(simd, 0.0),
            excess: splat(simd, 0.0),
        }
    }

    #[inline(always)]
    fn add(&mut self, terms: Lanes<S>) {
        let terms = terms - self.excess;
        let total = self.total + terms;
        self.excess = total - self.total - terms;
        self.total = total;
    }

    #[inline(always)]
    fn finish(self) -> f32 {
        self.total.reduce_sum()
    }
}
