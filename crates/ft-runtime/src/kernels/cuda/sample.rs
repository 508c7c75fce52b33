//! The launch of the sampling kernel.

use candle_core::DType;

use super::{
    KernelModule, Steps, View,
    arguments::{arguments, pointer},
};
use ft_graph::ops::Sample;

/// Appends the op, given its inputs and its outputs in order.
pub fn sample(steps: &mut Steps, op: Sample, inputs: [View; 6], outputs: [View; 4]) {
    let [logits, settings, keys, targets, entries, amounts] = inputs;
    let [tokens, logprobs, lse, entropies] = outputs.map(pointer);
    let scratch = steps.scratch(DType::F32, logits.rows, op.vocabulary);
    let arguments = arguments![
        logits,
        settings,
        amounts,
        pointer(keys),
        pointer(targets),
        pointer(entries),
        tokens,
        logprobs,
        lse,
        entropies,
        pointer(scratch),
        logits.columns,
        op.vocabulary,
        entries.elements(),
        Sample::SALT,
        Sample::FLOOR,
    ];
    let threads = logits.columns.div_ceil(8).next_multiple_of(32).min(1024);
    let kernel = (KernelModule::Sample, "sample");
    steps.launch(kernel, [logits.rows, 1], [threads, 1], arguments);
}
