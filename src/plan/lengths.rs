//! The numbers of tokens that a plan must hold.

use crate::{
    config::{Settings, TrainerKind},
    load::Model,
};
use ft_data::{Data, Dataset, PACKED_WIDTH};
use ft_models::DecoderConfig;

/// The most tokens that a rank has in one example, in one group of examples, and in a step.
#[derive(Clone, Copy, Default)]
pub struct Lengths {
    pub example: usize,
    /// The smallest micro-batch, since a group is never divided. A shared prompt counts once.
    pub group: usize,
    pub step: usize,
    /// For a trainer that samples its completions, the tokens of the longest prompt.
    pub prompt: usize,
    /// The number of completions that the rank samples at once.
    pub sampled: usize,
}

/// The examples that train together. KTO's mismatched examples get only forward passes, which take
/// far less memory.
pub(super) fn group_size(settings: &Settings) -> usize {
    match settings.trainer {
        TrainerKind::Dpo | TrainerKind::Reward => 2,
        TrainerKind::Sft | TrainerKind::Kto | TrainerKind::Classify => 1,
        // A prompt's completions may be divided between micro-batches.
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
    /// For a trainer that samples, they are those of a prompt.
    pub fn new(job: &Settings, model: &Model, [example, row]: [usize; 2]) -> Self {
        let replicas = model.mesh.batch_group().size;
        let rows = job.batch_rows().div_ceil(replicas);
        if job.trainer.samples() {
            let whole = example + completion_room(job, &model.decoder.config, example);
            return Self {
                example: whole,
                group: whole,
                step: rows.saturating_mul(whole),
                prompt: example,
                sampled: job.generation_batch_size().div_ceil(replicas),
            };
        }
        let unshared = example * group_size(job);
        // LongRoPE shares nothing between a short and a long example.
        let group = match model.decoder.config.position_offset(example) {
            0 => row.min(unshared),
            _ => unshared,
        };
        let packed = (job.data.max_length).unwrap_or(PACKED_WIDTH);
        let row = group.max(if job.data.packing { packed } else { 0 });
        Self {
            example,
            group,
            step: rows.saturating_mul(row),
            ..Self::default()
        }
    }

    /// The most tokens that the examples of a micro-batch take from each other.
    pub(super) fn most_shared(self, settings: &Settings) -> usize {
        match settings.trainer.samples() {
            true => (self.step / self.example).saturating_mul(self.prompt),
            false => usize::MAX,
        }
    }
}

/// The most tokens that may be sampled after a prompt of this length.
pub(super) fn completion_room(settings: &Settings, config: &DecoderConfig, prompt: usize) -> usize {
    let room = config.context.saturating_sub(prompt).max(1);
    settings
        .max_completion_length
        .map_or(room, |most| most.min(room))
}
