use anyhow::{Result, ensure};
use candle_core::DType;

use super::{
    definition::{Definition, expect_inputs, unpack},
    softmax::log_sum_exp,
};
use crate::graph::{Builder, Operator, Primitive, Reduce, Shape, Unary, Value};

/// `(logits, settings, keys, targets, entries, amounts)`: chooses a token from each row of logits.
/// Returns the tokens, their log-probabilities, and each row's log-sum-exp and entropy. The last three
/// are of the unmodified logits over all columns, and are not finite if any logit is NaN. Only the
/// entropy is taken at the row's temperature, or at one if that is zero.
///
/// 1. `entries` lists distinct `row * columns + token` in ascending order, padded with
///    [`Sample::NONE`]. With its row `[penalty, bias]` of `amounts`, such a logit `x` becomes
///    `x * penalty + bias` if it is negative, and otherwise `x / penalty + bias`.
/// 2. A row of `settings` is `[temperature, top_k, top_p, min_p]`, which apply in that order, as in
///    transformers. A token's *gap* is how far its logit lies below the row's largest, and its
///    *weight* is `exp(-gap / temperature)`. Top-k and top-p are [`SampleFilter`]s, and min-p drops
///    the tokens that weigh less than `min_p`.
/// 3. The token is the one with the largest `-gap / temperature - ln(-ln(u + FLOOR))`, where `u` is
///    `random::uniform(random::fold(key, SALT), token)`. That is the Gumbel-max trick. Unlike an
///    inverse CDF it sums nothing, so backends agree on it in spite of their rounding. At temperature
///    zero the token is the one with no gap. Ties go to the lowest token.
/// 4. A row whose target is not [`Sample::NONE`] takes that token instead.
///
/// Under tensor parallelism every rank runs the op on the all-gathered logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// The number of tokens. Any further columns are padding, and are never chosen.
    pub vocabulary: usize,
}

/// A filter that keeps a token if the tokens with a smaller gap have less *mass* than a limit. So
/// tokens that tie are kept or dropped together, and the most likely token is always kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleFilter {
    /// Each token's mass is one, and the limit is `top_k`. Zero turns it off.
    TopK,
    /// A token's mass is its weight, and the limit is `top_p` of the total. One turns it off.
    TopP,
}

/// The columns of `settings`, with one in place of a temperature of zero.
struct Settings {
    is_greedy: Value,
    temperature: Value,
    top_k: Value,
    top_p: Value,
    min_p: Value,
}

impl Settings {
    fn of(g: &mut Builder<impl Operator>, settings: Value) -> Self {
        let [temperature, top_k, top_p, min_p] = [0, 1, 2, 3].map(|at| g.slice(settings, 1, at, 1));
        let is_greedy = is(g, temperature, 0.0);
        Self {
            is_greedy,
            temperature: g.masked_fill(temperature, is_greedy, 1.0),
            top_k,
            top_p,
            min_p,
        }
    }

    /// The logarithm of each token's weight.
    fn log_weights(&self, g: &mut Builder<impl Operator>, gaps: Value) -> Value {
        let negated = g.scale(self.temperature, -1.0);
        g.div(gaps, negated)
    }

    /// The entropy of each row's softmax at its temperature.
    fn entropy(&self, g: &mut Builder<impl Operator>, logits: Value) -> Value {
        let peak = g.reduce(Reduce::Max, logits, 1);
        let gaps = g.sub(peak, logits);
        let log_weights = self.log_weights(g, gaps);
        let weights = g.unary(Unary::Exp, log_weights);
        let (terms, is_zero) = (g.mul(weights, log_weights), is(g, weights, 0.0));
        // A logit of minus infinity would give a NaN.
        let terms = g.masked_fill(terms, is_zero, 0.0);
        let [total, sum] = [weights, terms].map(|it| g.reduce(Reduce::Sum, it, 1));
        let (log_total, mean) = (g.unary(Unary::Log, total), g.div(sum, total));
        g.sub(log_total, mean)
    }
}

impl SampleFilter {
    /// The filters in the order that they apply.
    pub const ALL: [Self; 2] = [Self::TopK, Self::TopP];

    /// Each token's mass and each row's limit, which is infinite where the filter does nothing.
    pub fn masses(
        self,
        g: &mut Builder<impl Operator>,
        gaps: Value,
        settings: Value,
    ) -> [Value; 2] {
        let settings = Settings::of(g, settings);
        let (masses, limit, is_off) = match self {
            Self::TopK => {
                let is_off = is(g, settings.top_k, 0.0);
                (g.constant(gaps, 1.0), settings.top_k, is_off)
            }
            Self::TopP => {
                let log_weights = settings.log_weights(g, gaps);
                let weights = g.unary(Unary::Exp, log_weights);
                let total = g.reduce(Reduce::Sum, weights, 1);
                let limit = g.mul(total, settings.top_p);
                (weights, limit, is(g, settings.top_p, 1.0))
            }
        };
        let limit = g.masked_fill(limit, is_off, f64::INFINITY);
        let limit = g.masked_fill(limit, settings.is_greedy, f64::INFINITY);
        [masses, limit]
    }

    /// For each row, a mask that is set if a token with the gap `candidate` would be kept.
    pub fn keeps(
        g: &mut Builder<impl Operator>,
        gaps: Value,
        [masses, limit]: [Value; 2],
        candidate: Value,
    ) -> Value {
        let (is_ahead, zero) = (g.less(gaps, candidate), g.constant(gaps, 0.0));
        let ahead = g.select(is_ahead, masses, zero);
        let mass = g.reduce(Reduce::Sum, ahead, 1);
        g.less(mass, limit)
    }

    /// Drops the tokens whose gap is above their row's `cutoff`, by making it infinite.
    pub fn cut(g: &mut Builder<impl Operator>, gaps: Value, cutoff: Value) -> Value {
        let is_dropped = g.less(cutoff, gaps);
        g.masked_fill(gaps, is_dropped, f64::INFINITY)
    }

    /// The largest gap that is kept in each row. No primitive sorts, so it is found by bisection, a
    /// bit of the f32 at a time. That is exact from 2^-64 to 2^64.
    fn cutoff(g: &mut Builder<impl Operator>, gaps: Value, masses: [Value; 2]) -> Value {
        let mut cutoff = g.fill(g.shape(masses[1]).clone(), 0.5_f64.powi(64));
        for bit in (0..7).rev() {
            let candidate = g.scale(cutoff, 2_f64.powi(1 << bit));
            let is_kept = Self::keeps(g, gaps, masses, candidate);
            cutoff = g.select(is_kept, candidate, cutoff);
        }
        let power = cutoff;
        for bit in 1..f32::MANTISSA_DIGITS as i32 {
            let step = g.scale(power, 0.5_f64.powi(bit));
            let candidate = g.add(cutoff, step);
            let is_kept = Self::keeps(g, gaps, masses, candidate);
            cutoff = g.select(is_kept, candidate, cutoff);
        }
        cutoff
    }
}

impl Sample {
    /// The padding of `entries`, and the target of a row that draws its token.
    pub const NONE: u32 = u32::MAX;
    /// What a row's key is folded with before it draws.
    pub const SALT: u32 = 0;
    /// What is added to a uniform draw, so that a draw of zero has a finite logarithm.
    pub const FLOOR: f32 = 1e-20;

    /// The gap of each token of the vocabulary, after the penalties and biases, from the op's inputs.
    pub fn gaps(self, g: &mut Builder<impl Operator>, inputs: &[Value]) -> Value {
        let [logits, _, _, _, entries, amounts] = unpack(inputs);
        let logits = adjust(g, logits, entries, amounts);
        let logits = g.resize(logits, 1, self.vocabulary);
        let peak = g.reduce(Reduce::Max, logits, 1);
        g.sub(peak, logits)
    }

    /// The op's outputs, from its inputs and the gaps that the filters have cut.
    pub fn draw(self, g: &mut Builder<impl Operator>, inputs: &[Value], gaps: Value) -> Vec<Value> {
        let [logits, settings, keys, targets] = unpack(inputs);
        let ([rows, columns], settings) = (unpack(&g.dims(logits)), Settings::of(g, settings));
        let log_weights = settings.log_weights(g, gaps);
        let noise = self.gumbel_noise(g, keys);
        let noise = g.masked_fill(noise, settings.is_greedy, 0.0);
        let scores = g.add(log_weights, noise);
        let weights = g.unary(Unary::Exp, log_weights);
        let is_too_light = g.less(weights, settings.min_p);
        let scores = g.masked_fill(scores, is_too_light, f64::NEG_INFINITY);
        let drawn = self.argmax(g, scores);
        let is_free = is(g, targets, Self::NONE.into());
        let tokens = g.select(is_free, drawn, targets);

        let row = g.primitive(Primitive::Iota(rows), &[]);
        let width = g.constant(row, columns as f64);
        let starts = g.mul(row, width);
        let picks = g.add(starts, tokens);
        let table = g.reshape(logits, &[rows * columns, 1]);
        let chosen = g.primitive(Primitive::Gather, &[table, picks]);
        let lse = log_sum_exp(g, logits, 1);
        let logprobs = g.sub(chosen, lse);
        let entropy = settings.entropy(g, logits);
        let figures = [logprobs, lse, entropy].map(|it| g.flatten(it));
        [&[tokens][..], &figures].concat()
    }

    fn gumbel_noise(self, g: &mut Builder<impl Operator>, keys: Value) -> Value {
        let (salt, columns) = (Self::SALT, self.vocabulary);
        let draws = g.primitive(Primitive::Uniform { salt, columns }, &[keys]);
        let positive = g.shift(draws, Self::FLOOR.into());
        (0..2).fold(positive, |x, _| {
            let log = g.unary(Unary::Log, x);
            g.scale(log, -1.0)
        })
    }

    /// The first column that holds each row's maximum. A row of NaN gives a valid token too.
    fn argmax(self, g: &mut Builder<impl Operator>, scores: Value) -> Value {
        let best = g.reduce(Reduce::Max, scores, 1);
        let is_best = g.equal(scores, best);
        let columns = g.primitive(Primitive::Iota(self.vocabulary), &[]);
        let columns = g.to_f32(columns);
        let last = g.constant(scores, (self.vocabulary - 1) as f64);
        let (from_end, zero) = (g.sub(last, columns), g.constant(scores, 0.0));
        let candidates = g.select(is_best, from_end, zero);
        let furthest = g.reduce(Reduce::Max, candidates, 1);
        let first = g.sub(last, furthest);
        let first = g.flatten(first);
        g.convert(first, DType::U32)
    }
}

/// A mask of the elements that equal `number`.
fn is(g: &mut Builder<impl Operator>, x: Value, number: f64) -> Value {
    let number = g.constant(x, number);
    g.equal(x, number)
}

/// Applies the penalties and biases. The padding of `entries` goes to one spare element.
fn adjust(g: &mut Builder<impl Operator>, logits: Value, entries: Value, amounts: Value) -> Value {
    let (dims, elements) = (g.dims(logits), g.shape(logits).elements());
    if g.shape(entries).elements() == 0 {
        return logits;
    }
    let table = g.repack(logits, &[elements + 1, 1]);
    let is_padding = is(g, entries, Sample::NONE.into());
    let entries = g.masked_fill(entries, is_padding, elements as f64);
    let old = g.primitive(Primitive::Gather, &[table, entries]);
    let [penalty, bias] = [0, 1].map(|column| g.slice(amounts, 1, column, 1));
    let zero = g.constant(old, 0.0);
    let (is_negative, lowered, shrunk) =
        (g.less(old, zero), g.mul(old, penalty), g.div(old, penalty));
    let penalised = g.select(is_negative, lowered, shrunk);
    let new = g.add(penalised, bias);
    let table = g.primitive(Primitive::Scatter, &[table, entries, new]);
    g.repack(table, &dims)
}

impl<O: Operator> Definition<O> for Sample {
    fn name(&self) -> &'static str {
        "Sample"
    }

    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        let [logits, settings, keys, targets, entries, amounts] = expect_inputs(inputs)?;
        let (rows, columns) = logits.matrix()?;
        logits.expect(DType::F32, &logits.dims)?;
        settings.expect(DType::F32, &[rows, 4])?;
        keys.expect(DType::U32, &[rows])?;
        targets.expect_same(keys)?;
        entries.expect(DType::U32, &[entries.elements()])?;
        amounts.expect(DType::F32, &[entries.elements(), 2])?;
        // An f32 counts tokens exactly up to 2^24.
        let (tokens, most) = (self.vocabulary, columns.min(1 << f32::MANTISSA_DIGITS));
        ensure!(
            (1..=most).contains(&tokens),
            "cannot draw one of {tokens} tokens from {logits}"
        );
        ensure!(
            logits.elements() < Self::NONE as usize,
            "a u32 cannot index {logits}"
        );
        let per_row = Shape::new(DType::F32, [rows]);
        Ok([vec![keys.clone()], vec![per_row; 3]].concat())
    }

    fn decompose(&self, g: &mut Builder<O>, inputs: &[Value]) -> Vec<Value> {
        let mut gaps = self.gaps(g, inputs);
        for filter in SampleFilter::ALL {
            let masses = filter.masses(g, gaps, inputs[1]);
            let cutoff = SampleFilter::cutoff(g, gaps, masses);
            gaps = SampleFilter::cut(g, gaps, cutoff);
        }
        self.draw(g, inputs, gaps)
    }
}
