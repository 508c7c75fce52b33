//! The numbers that DPO's loss is fed for each pair of a batch.
//!
//! In TRL three losses relate the pairs of one device's batch: `aot` and `aot_unpaired` sort them, and
//! `sft` averages over their tokens. Here each becomes a few constants for each pair, found before
//! the backward pass. So the pairs may then go to any micro-batch on any rank.

use std::collections::HashMap;

use super::metrics::ExampleSums;

/// The constants of one pair. Each array has the chosen answer's, then the rejected one's.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairConstants {
    /// The reference model's log-probabilities.
    pub reference: [f32; 2],
    pub lengths: [f32; 2],
    /// See [`PairValues`](super::dpo_loss::PairValues) for this field and the next.
    pub margin_shift: f32,
    pub rivals: [f32; 2],
    /// The weight of each chosen token in the loss `sft`.
    pub sft_weight: f32,
}

/// Each pair's constants, by its row in the batch. `reference` and `policy` have the results of
/// [`CompletionLogProbs`](super::log_probs::CompletionLogProbs) for the whole batch. `policy` may be
/// the reference's, if no loss in use reads it.
pub fn pair_constants(
    reference: &[ExampleSums],
    policy: &[ExampleSums],
    device_rows: usize,
) -> HashMap<usize, PairConstants> {
    let ([reference, policy], mut constants) = (
        [reference, policy].map(|examples| examples.as_chunks::<2>().0),
        HashMap::new(),
    );
    for (reference, policy) in (reference.chunks(device_rows)).zip(policy.chunks(device_rows)) {
        let rows = reference.iter().map(|[chosen, _]| chosen.batch_row);
        constants.extend(rows.zip(of_device(reference, policy)));
    }
    constants
}

fn of_device(reference: &[[ExampleSums; 2]], policy: &[[ExampleSums; 2]]) -> Vec<PairConstants> {
    let side = |pairs: &[[ExampleSums; 2]], side: usize| {
        Vec::from_iter(pairs.iter().map(|pair| pair[side].sums[0]))
    };
    let minus = |a: Vec<f32>, b: Vec<f32>| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a - b));
    let margins = [policy, reference].map(|pairs| minus(side(pairs, 0), side(pairs, 1)));
    let log_ratios = [0, 1].map(|index| minus(side(policy, index), side(reference, index)));
    let matched_margins = of_same_rank(&margins[0], &margins[1]);
    let rivals = [0, 1].map(|own| of_same_rank(&log_ratios[own], &log_ratios[1 - own]));

    // TRL gives every pair the device's mean loss of a token, times the pair's WPO weight.
    let mean_aligned = |it: &ExampleSums| it.sums.get(1).unwrap_or(&0.0) / it.targets.max(1) as f32;
    let weights = (policy.iter()).map(|pair| pair.iter().map(mean_aligned).sum::<f32>().exp());
    let tokens: usize = policy.iter().map(|[chosen, _]| chosen.targets).sum();
    let sft_weight = weights.sum::<f32>() / tokens.max(1) as f32;

    let constants = |(at, pair): (usize, &[ExampleSums; 2])| PairConstants {
        reference: pair.each_ref().map(|it| it.sums[0]),
        lengths: pair.each_ref().map(|it| it.targets as f32),
        margin_shift: margins[1][at] - matched_margins[at],
        rivals: rivals.each_ref().map(|rivals| rivals[at]),
        sft_weight,
    };
    reference.iter().enumerate().map(constants).collect()
}

/// For each of `own`, the one of `others` that has the same place once both are sorted.
fn of_same_rank(own: &[f32], others: &[f32]) -> Vec<f32> {
    let (mut order, mut sorted) = (Vec::from_iter(0..own.len()), others.to_vec());
    order.sort_by(|&a, &b| own[a].total_cmp(&own[b]));
    sorted.sort_by(f32::total_cmp);
    let mut matched = vec![0.0; own.len()];
    for (index, other) in order.into_iter().zip(sorted) {
        matched[index] = other;
    }
    matched
}
