//! Chooses a token from each row of logits, as [`Sample`] defines it, in a few vectorised passes and with
//! no sort.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{
    Matrix,
    lanes::{LANES, Lanes, exp, load, prefetch_next_page, splat, starts, store, vectorized},
    parallel::map,
    scratch::Scratch,
};
use ft_graph::{ops::Sample, random};

/// The inputs of [`Sample`].
pub struct SampleInputs<'a> {
    pub logits: Matrix<'a>,
    pub settings: &'a [[f32; 4]],
    pub keys: &'a [u32],
    pub targets: &'a [u32],
    pub entries: &'a [u32],
    pub amounts: &'a [[f32; 2]],
}

/// One row's outputs.
pub struct SampledToken {
    pub token: u32,
    pub logprob: f32,
    pub log_sum_exp: f32,
    pub entropy: f32,
}

pub fn sample(op: Sample, inputs: &SampleInputs) -> Vec<SampledToken> {
    map(
        0..inputs.logits.rows(),
        |row| vectorized!(simd => sample_row(simd, op, inputs, row)),
    )
}

#[simd]
fn sample_row<S: Simd>(simd: S, op: Sample, inputs: &SampleInputs, row: usize) -> SampledToken {
    let logits = inputs.logits.row::<f32>(row);
    let (usable, padding) = logits.split_at(op.vocabulary);
    let peak = largest(simd, usable);
    let max = peak.max(largest(simd, padding));
    let (log_total, mut entropy) = log_total_and_entropy(simd, logits, max, 1.0);
    let (log_sum_exp, temperature) = (max + log_total, inputs.settings[row][0]);
    if temperature != 0.0 && temperature != 1.0 {
        (_, entropy) = log_total_and_entropy(simd, logits, max, temperature);
    }

    let mut token = inputs.targets[row] as usize;
    if inputs.targets[row] == Sample::NONE {
        let adjusted = adjusted(op, inputs, row);
        let (logits, peak) = match &adjusted {
            Some(logits) => (logits.elements(), largest(simd, logits.elements())),
            None => (usable, peak),
        };
        token = first_equal(simd, logits, peak);
        if temperature != 0.0 && log_sum_exp.is_finite() && peak.is_finite() {
            token = draw(simd, logits, token, inputs.settings[row], inputs.keys[row]);
        }
    }
    SampledToken {
        token: token as u32,
        logprob: logits[token] - log_sum_exp,
        log_sum_exp,
        entropy,
    }
}

/// The logarithm of a row's total weight at a temperature, and the entropy of its softmax.
#[inline(always)]
fn log_total_and_entropy<S: Simd>(
    simd: S,
    logits: &[f32],
    max: f32,
    temperature: f32,
) -> (f32, f32) {
    let (mut total, mut sum) = (splat(simd, 0.0), splat(simd, 0.0));
    for at in starts(logits.len()) {
        let log_weights = (load_logits(simd, logits, at) - max) * temperature.recip();
        let weights = exp(log_weights);
        total += weights;
        // The padding's weight of zero must not meet an infinity.
        sum = weights.mul_add(log_weights.max(splat(simd, f32::MIN)), sum);
    }
    let total = total.reduce_sum();
    (total.ln(), total.ln() - sum.reduce_sum() / total)
}

/// Loads the vector at offset `at`, padded with minus infinity past the row's end.
#[inline(always)]
fn load_logits<S: Simd>(simd: S, logits: &[f32], at: usize) -> Lanes<S> {
    if at + LANES <= logits.len() {
        return load(simd, logits, at);
    }
    let is_present = load(simd, &[1_f32; LANES][..logits.len() - at], 0).simd_gt(0.0);
    is_present.select(load(simd, logits, at), splat(simd, f32::NEG_INFINITY))
}

#[inline(always)]
fn largest<S: Simd>(simd: S, logits: &[f32]) -> f32 {
    let mut max = splat(simd, f32::NEG_INFINITY);
    for at in starts(logits.len()) {
        prefetch_next_page(logits, at);
        max = max.max(load_logits(simd, logits, at));
    }
    max.reduce_max()
}

/// The first token with this logit, or zero if it is NaN.
#[inline(always)]
fn first_equal<S: Simd>(simd: S, logits: &[f32], logit: f32) -> usize {
    for at in starts(logits.len()) {
        if load_logits(simd, logits, at).simd_eq(logit).any_true() {
            return at + logits[at..].iter().position(|&x| x == logit).unwrap_or(0);
        }
    }
    0
}

/// A copy of a row's logits with its penalties and biases applied, if it has any.
fn adjusted(op: Sample, inputs: &SampleInputs, row: usize) -> Option<Scratch<f32>> {
    let first = row * inputs.logits.columns();
    let [start, end] = [first, first + op.vocabulary]
        .map(|limit| inputs.entries.partition_point(|&at| (at as usize) < limit));
    (start < end).then(|| {
        let mut logits = Scratch::new(1, op.vocabulary);
        (logits.row(0)).copy_from_slice(&inputs.logits.row(row)[..op.vocabulary]);
        let entries = inputs.entries[start..end].iter();
        for (&entry, [penalty, bias]) in entries.zip(&inputs.amounts[start..end]) {
            let x: &mut f32 = &mut logits.row(0)[entry as usize - first];
            *x = if *x < 0.0 { *x * penalty } else { *x / penalty } + bias;
        }
        logits
    })
}

/// Draws a token at a temperature above zero. `likeliest` is the first token with the largest logit.
#[inline(always)]
fn draw<S: Simd>(simd: S, logits: &[f32], likeliest: usize, settings: [f32; 4], key: u32) -> usize {
    let [temperature, top_k, top_p, min_p] = settings;
    let mut buffer = Scratch::<f32>::new(2, logits.len().next_multiple_of(LANES));
    let mut buffer = buffer.view_mut();
    let [gaps, uniforms] = buffer.rows_mut::<f32, 2>();
    for at in starts(logits.len()) {
        store(-load_logits(simd, logits, at) + logits[likeliest], gaps, at);
    }
    let key = random::fold(key, Sample::SALT);
    for (token, uniform) in uniforms.iter_mut().enumerate() {
        *uniform = random::uniform(key, token as u32);
    }
    let row = GumbelRow {
        gaps,
        uniforms,
        temperature,
        likeliest,
    };

    let mut cutoff = match top_k.ceil() as usize {
        k if (1..logits.len()).contains(&k) => kth_smallest(simd, gaps, k),
        _ => f32::MAX,
    };
    let limit = (top_p != 1.0).then(
        #[inline(always)]
        || top_p * row.weight_within(simd, cutoff),
    );
    cutoff = cutoff.min(-temperature * min_p.ln());
    // Top-p's cutoff is never computed. A winner that top-p drops is replaced by the winner among the
    // likelier tokens, which are half of the weight on average, so few rounds are needed.
    loop {
        let token = row.winner_within(simd, cutoff);
        cutoff = row.gaps[token].next_down();
        match limit {
            Some(limit) if cutoff >= 0.0 && row.weight_within(simd, cutoff) >= limit => {}
            _ => return token,
        }
    }
}

/// The `k`th smallest gap, counting from one. Only gaps below the best answer so far are collected.
#[inline(always)]
fn kth_smallest<S: Simd>(simd: S, gaps: &[f32], k: usize) -> f32 {
    fn shrink(smallest: &mut Vec<f32>, k: usize) -> f32 {
        if smallest.len() < k {
            return f32::MAX;
        }
        smallest.select_nth_unstable_by(k - 1, f32::total_cmp);
        smallest.truncate(k);
        smallest[k - 1]
    }

    let (mut smallest, mut bound) = (Vec::with_capacity(2 * k + LANES), f32::MAX);
    for vector in gaps.as_chunks::<LANES>().0 {
        if load(simd, vector, 0).simd_lt(bound).any_true() {
            smallest.extend(vector.iter().filter(|&&gap| gap < bound));
            if smallest.len() >= 2 * k {
                bound = shrink(&mut smallest, k);
            }
        }
    }
    shrink(&mut smallest, k)
}

/// A row for the Gumbel-max trick, in whole vectors. The padding's gaps are infinite.
struct GumbelRow<'a> {
    gaps: &'a [f32],
    uniforms: &'a [f32],
    temperature: f32,
    likeliest: usize,
}

impl GumbelRow<'_> {
    /// The total weight of the tokens whose gap is at most `cutoff`.
    #[inline(always)]
    fn weight_within<S: Simd>(&self, simd: S, cutoff: f32) -> f32 {
        let mut total = splat(simd, 0.0);
        for at in starts(self.gaps.len()) {
            let gaps = load(simd, self.gaps, at);
            let is_within = gaps.simd_le(cutoff);
            if is_within.any_true() {
                total += is_within.select(exp(gaps / -self.temperature), splat(simd, 0.0));
            }
        }
        total.reduce_sum()
    }

    fn score(&self, token: usize) -> f32 {
        self.gaps[token] / -self.temperature - (-(self.uniforms[token] + Sample::FLOOR).ln()).ln()
    }

    /// The token with the highest score among those whose gap is at most `cutoff`.
    #[inline(always)]
    fn winner_within<S: Simd>(&self, simd: S, cutoff: f32) -> usize {
        /// Leaves room for the rounding errors of the test below.
        const MARGIN: f32 = 0.01;
        let (mut winner, mut best) = (self.likeliest, self.score(self.likeliest));
        for at in starts(self.gaps.len()) {
            let gaps = load(simd, self.gaps, at);
            let is_within = gaps.simd_le(cutoff);
            if !is_within.any_true() {
                continue;
            }
            // The noise `-ln(-ln u)` is at most `-ln(1 - u)`. That rules out nearly every token without a
            // logarithm.
            let needed = exp(gaps / -self.temperature + (MARGIN - best));
            let may_win = is_within & (-load(simd, self.uniforms, at) + 1.0).simd_le(needed);
            if !may_win.any_true() {
                continue;
            }
            for token in (at..at + LANES).filter(|&token| self.gaps[token] <= cutoff) {
                let score = self.score(token);
                if score > best || (score == best && token < winner) {
                    (winner, best) = (token, score);
                }
            }
        }
        winner
    }
}
