//! Linear cross-entropy as a loop over chunks of the logits, so that the full logits never exist.

use anyhow::Result;
use candle_core::DType;

use super::{
    function::{Chunk, HloFunction, Ssa},
    primitives::{compute, inline},
};
use ft_graph::{
    Backward, Composite, Op, RequestedGradient, Shape, Unary, ops::VocabParallelLogProbs,
};

const HIDDEN: usize = 0;
const WEIGHT: usize = 1;
const TARGETS: usize = 2;
/// A divergence's mask is in the place of the targets, and the teacher's hidden states follow.
const TEACHER_HIDDEN: usize = 3;
/// A TPU tiles the last axis of an array by this many elements.
const LANES: usize = 128;

/// Lowers [`LinearCrossEntropy`](ft_graph::ops::LinearCrossEntropy), [`VocabParallelLogProbs`],
/// [`LinearDivergence`](ft_graph::ops::LinearDivergence) or the backward op of one of them.
pub fn lower(f: &mut HloFunction, op: &Op, inputs: &[Ssa], outputs: &[Shape]) -> Result<Vec<Ssa>> {
    let (mut op, mut inputs) = (op.clone(), inputs.to_vec());
    let mut sums =
        Vec::from_iter((outputs.iter()).map(|it| f.fill(it.with_dtype(DType::F32), 0.0)));
    if let Op::Backward(backward) = &mut op {
        let totals = inputs.split_off(inputs.len() - backward.totals().count());
        for (output, total) in backward.totals().zip(totals) {
            sums[output] = f.convert(total, DType::F32);
        }
        for wanted in &mut backward.wanted {
            wanted.has_total = false;
            if wanted.input == WEIGHT {
                wanted.dtype = DType::F32;
            }
        }
    }

    let [rows, vocabulary] = [HIDDEN, WEIGHT].map(|input| f.shape(inputs[input]).dims[0]);
    // Each chunk of rows would read and write the whole of the weight's gradient.
    let is_bound_by_memory =
        chunk_length(f, vocabulary) < rows.min(f.target.rows_per_gradient) && rows < vocabulary;
    let sums = match &op {
        _ if is_divergence(&op) => by_rows(f, &op, &inputs, &sums)?,
        Op::Backward(backward) if backward.output_for(WEIGHT).is_some() && is_bound_by_memory => {
            backward_by_vocabulary(f, backward, &inputs, &sums)?
        }
        _ => by_rows(f, &op, &inputs, &sums)?,
    };
    Ok((sums.into_iter().zip(outputs))
        .map(|(sum, shape)| f.convert(sum, shape.dtype))
        .collect())
}

fn is_divergence(op: &Op) -> bool {
    matches!(op.composite(), Some(Composite::LinearDivergence(_)))
}

/// The length of a chunk of logits along one axis, if it has this length along the other.
fn chunk_length(f: &HloFunction, across: usize) -> usize {
    match f.target.most_logits / across {
        short @ ..LANES => short.max(1),
        long => long / LANES * LANES,
    }
}

/// Appends a loop over `total` rows in chunks of this length, and then a shorter chunk for any that remain.
fn in_chunks(
    f: &mut HloFunction,
    total: usize,
    length: usize,
    carried: &[Ssa],
    visit: impl Fn(&mut HloFunction, Chunk, &[Ssa]) -> Result<Vec<Ssa>>,
) -> Result<Vec<Ssa>> {
    let length = length.min(total);
    let carried = f.times(total / length, carried, |f, index, carried| {
        let start = f.with_number("multiply", index, length as f64);
        visit(f, Chunk { start, length }, carried)
    })?;
    match total % length {
        0 => Ok(carried),
        length => {
            let start = f.index(total - length);
            visit(f, Chunk { start, length }, &carried)
        }
    }
}

/// Adds `part` to these rows of an f32 sum, or else to the whole of it.
fn accumulate(f: &mut HloFunction, sum: Ssa, part: Ssa, rows: Option<Chunk>) -> Ssa {
    let before = rows.map_or(sum, |rows| f.slice(sum, 0, rows));
    let part = f.convert(part, DType::F32);
    let after = f.elementwise("add", &[before, part]);
    rows.map_or(after, |rows| f.with_slice(sum, 0, rows.start, after))
}

/// Adds an op's outputs to `sums`, a chunk of the tokens at a time.
fn by_rows(f: &mut HloFunction, op: &Op, inputs: &[Ssa], sums: &[Ssa]) -> Result<Vec<Ssa>> {
    let [rows, vocabulary] = [HIDDEN, WEIGHT].map(|input| f.shape(inputs[input]).dims[0]);
    let (arity, weight_output) = match op {
        Op::Backward(backward) => (backward.arity, backward.output_for(WEIGHT)),
        _ => (inputs.len(), None),
    };
    let has_teacher = is_divergence(op);
    let length = chunk_length(f, vocabulary * (1 + usize::from(has_teacher)));
    in_chunks(f, rows, length, sums, |f, chunk, sums| {
        let cut = |(at, &input): (usize, &Ssa)| {
            let is_of_tokens = [HIDDEN, TARGETS].contains(&at)
                || (has_teacher && at == TEACHER_HIDDEN)
                || at >= arity;
            match is_of_tokens && !f.shape(input).dims.is_empty() {
                true => f.slice(input, 0, chunk),
                false => input,
            }
        };
        let inputs = Vec::from_iter(inputs.iter().enumerate().map(cut));
        let parts = inline(f, &inputs, |g, x| g.apply_all(op.clone(), x))?;
        let add = |(at, (part, &sum)): (usize, (Ssa, &Ssa))| {
            let is_whole = Some(at) == weight_output || f.shape(sum).dims.is_empty();
            accumulate(f, sum, part, (!is_whole).then_some(chunk))
        };
        Ok(parts.into_iter().zip(sums).enumerate().map(add).collect())
    })
}

/// Adds a backward op's outputs to `sums`, a chunk of the vocabulary at a time, so that each row of the
/// weight's gradient is written once.
fn backward_by_vocabulary(
    f: &mut HloFunction,
    backward: &Backward,
    inputs: &[Ssa],
    sums: &[Ssa],
) -> Result<Vec<Ssa>> {
    let known = backward.split(inputs);
    let [hidden, weight, targets] = [HIDDEN, WEIGHT, TARGETS].map(|input| inputs[input]);
    let [rows, vocabulary] = [hidden, weight].map(|input| f.shape(input).dims[0]);
    let (partition, first, statistics, cotangent, totals) = match backward.forward {
        Composite::VocabParallelLogProbs(op) => {
            let first = known.inputs[TARGETS + 1];
            (op, first, known.outputs[0], *known.cotangent, Vec::new())
        }
        // The softmax needs every chunk's logits, so the forward pass cannot share this loop.
        Composite::LinearCrossEntropy(op) => {
            let op = op.vocab_parallel(vocabulary);
            let first = f.fill(Shape::new(DType::U32, []), 0.0);
            let zeros = f.fill(Shape::new(DType::F32, [rows, op.columns()]), 0.0);
            let statistics =
                by_rows(f, &op.into(), &[hidden, weight, targets, first], &[zeros])?[0];
            let [loss, correct, cotangent] = loss_of(f, statistics, targets, *known.cotangent)?;
            (op, first, statistics, cotangent, vec![loss, correct])
        }
        _ => unreachable!("the op is a head"),
    };

    let wanted: &[RequestedGradient] = &backward.wanted;
    let of_chunk = Op::Backward(Backward {
        forward: Composite::VocabParallelLogProbs(partition),
        arity: TARGETS + 2,
        wanted: wanted.to_vec(),
    });
    let (length, sums) = (chunk_length(f, rows), &sums[..wanted.len()]);
    let gradients = in_chunks(f, vocabulary, length, sums, |f, chunk, sums| {
        let skipped = f.convert(chunk.start, DType::U32);
        let (weight, first) = (
            f.slice(weight, 0, chunk),
            f.elementwise("add", &[first, skipped]),
        );
        let inputs = [hidden, weight, targets, first, statistics, cotangent];
        let parts = inline(f, &inputs, |g, x| {
            // XLA merges these logits with those that the backward op computes.
            let own = g.apply(partition, &x[..4]);
            // The chunk's logsumexp takes a part of the whole one's gradient: its share of the softmax.
            let [own_lse, lse, d_lse] = [own, x[4], x[5]].map(|all| g.slice(all, 1, 0, 1));
            let log_share = g.sub(own_lse, lse);
            let share = g.unary(Unary::Exp, log_share);
            let columns = [
                g.mul(d_lse, share),
                g.slice(x[5], 1, 1, partition.columns() - 1),
            ];
            let cotangent = g.concat(&columns, 1);
            g.apply_all(of_chunk.clone(), &[&x[..4], &[own, cotangent]].concat())
        })?;
        let add = |((part, &sum), wanted): ((Ssa, &Ssa), &RequestedGradient)| {
            accumulate(f, sum, part, (wanted.input == WEIGHT).then_some(chunk))
        };
        Ok(parts.into_iter().zip(sums).zip(wanted).map(add).collect())
    })?;
    Ok([gradients, totals].concat())
}

/// The summed loss, the number of correct rows, and the gradient of the statistics given the loss's.
fn loss_of(f: &mut HloFunction, statistics: Ssa, targets: Ssa, d_loss: Ssa) -> Result<[Ssa; 3]> {
    compute(
        f,
        [statistics, targets, d_loss],
        |g, [statistics, targets, d_loss]| {
            let tokens = VocabParallelLogProbs::per_token(g, statistics, targets);
            let [log_prob, correct] = [tokens.log_prob, tokens.is_top1].map(|x| g.sum_all(x));
            // A row's loss is its first statistic minus its second.
            let d_loss = g.broadcast(d_loss, &[g.dims(statistics)[0], 1]);
            let columns = [1.0, -1.0, 0.0, 0.0].map(|slope| g.scale(d_loss, slope));
            [g.scale(log_prob, -1.0), correct, g.concat(&columns, 1)]
        },
    )
}
