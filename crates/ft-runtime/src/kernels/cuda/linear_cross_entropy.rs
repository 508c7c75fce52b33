//! Linear cross-entropy on a GPU. For each chunk of rows, cuBLASLt computes the logits, `cross_entropy.cu`
//! their loss and gradient, and cuBLASLt the gradients of the hidden states and the head.

use std::ops::Range;

use candle_core::DType;

use super::{
    KernelModule, Matmul, Step, Steps, View,
    arguments::{arguments, pointer},
    rows::Accumulator,
};
use ft_graph::ops::LinearCrossEntropy;

/// Roughly how many logits a chunk holds. Every chunk reads the whole head, so smaller chunks would be
/// slower.
const CHUNK_LOGITS: usize = if cfg!(test) { 1 << 16 } else { 1 << 29 };

#[derive(Clone, Copy)]
pub struct HeadOperands {
    pub op: LinearCrossEntropy,
    pub hidden: View,
    /// The LM head's weight, in the type of `hidden`.
    pub weight: View,
    pub targets: View,
    /// If the weight is a tensor-parallel shard of the head: the token id of its first row, and the full
    /// vocabulary size.
    pub vocab_shard: Option<(View, usize)>,
}

#[derive(Clone, Copy)]
pub struct HeadGradients {
    /// The gradient of the op's output: of the loss, or for a vocabulary shard of each row's
    /// statistics.
    pub d_output: View,
    pub hidden: Option<Accumulator>,
    pub weight: Option<Accumulator>,
}

/// Writes the summed loss and the number of targets that have the largest logit, and adds to any gradients.
pub fn loss(
    steps: &mut Steps,
    head: HeadOperands,
    gradients: Option<HeadGradients>,
    [loss, correct]: [View; 2],
) {
    let stats = steps.scratch(DType::F32, head.hidden.rows, 4);
    in_chunks(steps, head, gradients, Some(stats));
    let arguments = arguments![pointer(stats), pointer(loss), pointer(correct), stats.rows];
    steps.launch(
        (KernelModule::CrossEntropy, "loss_totals"),
        [1, 1],
        [1024, 1],
        arguments,
    );
}

/// Writes the gradients if they are given, and each row's
/// [statistics](ft_graph::ops::VocabParallelLogProbs) if `stats` is.
pub fn in_chunks(
    steps: &mut Steps,
    head: HeadOperands,
    gradients: Option<HeadGradients>,
    stats: Option<View>,
) {
    let HeadOperands {
        op,
        hidden,
        weight,
        targets,
        vocab_shard,
    } = head;
    let chunk = chunk_rows(hidden.rows, weight.rows);
    let mut buffer = |dtype| logits_buffer(steps, dtype, chunk, weight.rows);
    let (logits, d_logits) = (buffer(DType::F32), gradients.map(|_| buffer(hidden.dtype)));
    let threads = weight.rows.div_ceil(32).next_multiple_of(32).min(1024);

    for start in (0..hidden.rows).step_by(chunk) {
        let rows = start..hidden.rows.min(start + chunk);
        let part = |view: View| view.slice_rows(rows.clone());
        let (logits, d_logits) = (
            logits.slice_rows(0..rows.len()),
            d_logits.map(|view| view.slice_rows(0..rows.len())),
        );
        steps.list.push(Step::Matmul(Matmul::new(
            part(hidden).untransposed(),
            weight.transposed(),
            logits,
        )));
        let d_output = gradients.map(|gradients| gradients.d_output);
        let [d_loss, d_stats] = if vocab_shard.is_some() {
            [None, d_output.map(part)]
        } else {
            [d_output, None]
        };
        let arguments = arguments![
            logits,
            d_logits,
            pointer(stats.map(part)),
            pointer(targets.slice_columns(rows.clone())),
            pointer(vocab_shard.map(|(first, _)| first)),
            pointer(d_loss),
            pointer(d_stats),
            weight.rows,
            vocab_shard.map_or(weight.rows, |(_, vocabulary)| vocabulary),
            stats.or(d_stats).map_or(0, |view| view.columns),
            op.soft_cap.unwrap_or(0.0),
            op.smoothing,
        ];
        steps.launch(
            (KernelModule::CrossEntropy, "cross_entropy"),
            [rows.len(), 1],
            [threads, 1],
            arguments,
        );

        if let Some((gradients, d_logits)) = gradients.zip(d_logits) {
            gradients.add_chunk(steps, d_logits, [hidden, weight], rows);
        }
    }
}

/// The number of rows in a chunk, of `rows` in all that each have this many logits.
pub(super) fn chunk_rows(rows: usize, logits: usize) -> usize {
    let chunks = (rows * logits).div_ceil(CHUNK_LOGITS);
    rows.div_ceil(chunks).next_multiple_of(128).min(rows)
}

/// Scratch memory for a chunk's logits, with aligned rows.
pub(super) fn logits_buffer(steps: &mut Steps, dtype: DType, rows: usize, columns: usize) -> View {
    (steps.scratch(dtype, rows, columns.next_multiple_of(64))).slice_columns(0..columns)
}

impl HeadGradients {
    /// Adds what the gradient of the logits of these `rows` gives. Chunks must come in order.
    pub(super) fn add_chunk(
        self,
        steps: &mut Steps,
        d_logits: View,
        [hidden, weight]: [View; 2],
        rows: Range<usize>,
    ) {
        let part = |view: View| view.slice_rows(rows.clone());
        if let Some(Accumulator { before, after }) = self.hidden {
            let matmul = Matmul::new(d_logits.untransposed(), weight.untransposed(), part(after));
            steps.list.push(Step::Matmul(Matmul {
                addend: before.map(part),
                ..matmul
            }));
        }
        if let Some(Accumulator { before, after }) = self.weight {
            let matmul = Matmul::new(d_logits.transposed(), part(hidden).untransposed(), after);
            let addend = if rows.start == 0 { before } else { Some(after) };
            steps.list.push(Step::Matmul(Matmul { addend, ..matmul }));
        }
    }
}
