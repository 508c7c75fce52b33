//! Turns an op and its operands into the arguments that its CPU kernel takes.

use super::operand::{InputOperand, OutputOperand};
use crate::kernels::cpu::{
    adamw, attention, elementwise::Write, linear_cross_entropy, linear_divergence,
    matmul::MatmulEngine, norm::Norm,
};
use ft_graph::{
    Backward,
    ops::{AdamW, Attention, LinearCrossEntropy, LinearDivergence, RmsNorm, VocabParallelLogProbs},
};

/// The first `N` outputs, each borrowed mutably.
pub(super) fn first<'t, 'a, const N: usize>(
    targets: &'t mut [OutputOperand<'a>],
) -> [&'t mut OutputOperand<'a>; N] {
    targets
        .first_chunk_mut()
        .expect("the graph was verified")
        .each_mut()
}

/// For each of the forward op's first `N` inputs: if its gradient is requested, the output that
/// receives it and whether to overwrite that or add to it.
pub(super) fn gradients<'t, 'a, const N: usize>(
    backward: &Backward,
    targets: &'t mut [OutputOperand<'a>],
) -> [Option<(&'t mut OutputOperand<'a>, Write)>; N] {
    let mut by_input = std::array::from_fn(|_| None);
    for (wanted, target) in backward.wanted.iter().zip(targets) {
        by_input[wanted.input] = Some((
            target,
            if wanted.has_total {
                Write::Add
            } else {
                Write::Replace
            },
        ));
    }
    by_input
}

/// Prepares a gradient's buffer for a kernel that can only add: zeroes it unless it holds a running
/// total.
pub(super) fn accumulator<'t, 'a>(
    (target, mode): (&'t mut OutputOperand<'a>, Write),
) -> &'t mut OutputOperand<'a> {
    if mode == Write::Replace {
        target.bytes.fill(0);
    }
    target
}

/// The lower and the upper bound among a clamp's inputs.
pub(super) fn bounds(x: &[InputOperand]) -> [f32; 2] {
    [1, 2].map(|input| x[input].elements()[0])
}

pub(super) fn norm<'a>(RmsNorm { epsilon, offset }: RmsNorm, x: &[InputOperand<'a>]) -> Norm<'a> {
    Norm {
        weight: x[1].elements(),
        bias: x.get(2).map(InputOperand::elements),
        offset,
        epsilon,
    }
}

pub(super) fn attend<'a>(
    op: Attention,
    engine: MatmulEngine,
    x: &[InputOperand<'a>],
) -> attention::Attention<'a> {
    let Attention {
        head_dim,
        scale,
        soft_cap,
        window,
    } = op;
    let [q, k, v] = [0, 1, 2].map(|input| x[input].matrix());
    attention::Attention {
        engine,
        q,
        k,
        v,
        spans: x[3].elements(),
        key_rows: None,
        head_dim,
        scale,
        soft_cap,
        window,
    }
}

pub(super) fn head<'a>(
    op: LinearCrossEntropy,
    engine: MatmulEngine,
    x: &[InputOperand<'a>],
) -> linear_cross_entropy::LinearCrossEntropy<'a> {
    let LinearCrossEntropy {
        soft_cap,
        smoothing,
    } = op;
    let (hidden, weight, targets) = (x[0].matrix(), x[1].matrix(), x[2].elements());
    linear_cross_entropy::LinearCrossEntropy {
        engine,
        hidden,
        weight,
        targets,
        soft_cap,
        smoothing,
        moments: false,
        int8: None,
    }
}

pub(super) fn vocab_shard<'a>(
    op: VocabParallelLogProbs,
    engine: MatmulEngine,
    x: &[InputOperand<'a>],
    int8: Option<linear_cross_entropy::Int8Head<'a>>,
) -> linear_cross_entropy::VocabShard<'a> {
    let loss = LinearCrossEntropy {
        soft_cap: op.soft_cap,
        smoothing: op.smoothing,
    };
    linear_cross_entropy::VocabShard {
        head: linear_cross_entropy::LinearCrossEntropy {
            moments: op.moments,
            ..head(loss, engine, x)
        },
        int8,
        first: x[3].elements::<u32>()[0] as usize,
        vocabulary: op.vocabulary,
    }
}

pub(super) fn heads<'a>(
    op: LinearDivergence,
    engine: MatmulEngine,
    x: &[InputOperand<'a>],
) -> linear_divergence::Heads<'a> {
    linear_divergence::Heads {
        op,
        engine,
        heads: LinearDivergence::HEADS.map(|head| head.map(|input| x[input].matrix())),
        mask: x[2].elements(),
    }
}

pub(super) fn head_gradients<'t>(
    wants: &Backward,
    scale: f32,
    y: &'t mut [OutputOperand],
) -> linear_cross_entropy::HeadGradients<'t> {
    let [hidden, weight] = gradients(wants, y).map(|sum| sum.map(|sum| accumulator(sum).matrix()));
    linear_cross_entropy::HeadGradients {
        scale,
        hidden,
        weight,
    }
}

pub(super) fn write_totals(totals: linear_cross_entropy::LossTotals, y: &mut [OutputOperand]) {
    y[0].elements()[0] = totals.loss as f32;
    y[1].elements()[0] = totals.correct as f32;
}

/// The scalars of an update, or `None` if the step is to be skipped.
pub(super) fn adamw_step(op: AdamW, x: &[InputOperand]) -> Option<adamw::AdamWStep> {
    let [clip, scalars] = x.last_chunk()?;
    let (clip, [learning_rate, bias_correction @ ..]): (f32, [f32; 3]) =
        (clip.elements()[0], scalars.elements()[0]);
    (clip > 0.0).then(|| adamw::AdamWStep {
        one_minus_beta: [op.beta1, op.beta2].map(|beta| (1.0 - beta) as f32),
        bias_correction,
        epsilon: op.epsilon as f32,
        learning_rate,
        weight_decay: op.weight_decay as f32,
        clip,
    })
}
