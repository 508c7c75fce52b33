//! The numbers of tokens that a plan must hold.

use crate::{
    config::{Settings, TrainerKind},
    load::Model,
};
use ft_data::{Data, Dataset, PACKED_WIDTH};

/// The most tokens that a rank has in one example, in one group of examples, and in a step.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub example: usize,
    /// The smallest micro-batch, since a group is never divided. A shared prompt counts once.
    pub group: usize,
    pub step: usize,
}

/// The examples that train together. KTO's mismatched examples get only forward passes, which take
/// far less memory.
pub(super) fn group_size(settings: &Settings) -> usize {
    match settings.trainer {
        TrainerKind::Dpo | TrainerKind::Reward => 2,
        TrainerKind::Sft | TrainerKind::Kto | TrainerKind::Classify => 1,
        TrainerKind::Grpo | TrainerKind::Rloo | TrainerKind::Distillation => 1,
    }
}

/// The most tokens in an example of either split, and in a row.
pub fn longest(data: &Data) -> [usize; 2] {
    [Dataset::longest_example, Dataset::longest_row].map(|length| {
        let splits = [&data.train].into_iter().chain(&data.eval);
        splits.map(length).fold(1, usize::max)
    })
}

impl Lengths {
    /// `job` has the settings of the whole job, and no example or row has more tokens than these.
    pub fn new(job: &Settings, model: &Model, [example, row]: [usize; 2]) -> Self {
        let unshared = example * group_size(job);
        // LongRoPE shares nothing between a short and a long example.
        let group = match model.decoder.config.position_offset(example) {
            0 => row.min(unshared),
            _ => unshared,
        };
        let packed = (job.data.max_length).unwrap_or(PACKED_WIDTH);
        let row = group.max(if job.data.packing { packed } else { 0 });
        let step = (job.batch_rows().div_ceil(model.mesh.batch_group().size)).saturating_mul(row);
        Self {
            example,
            group,
            step,
        }
    }
}
