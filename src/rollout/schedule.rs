//! Which completions each step trains on, and which replica holds each, as TRL schedules them.
//!
//! A generation batch is cut into `steps_per_generation` batches, which are trained on in order,
//! `num_iterations` times over. A step takes the next `gradient_accumulation_steps` batches, whichever
//! generation batches they belong to, and ends early at the end of an epoch.

use std::ops::Range;

use crate::config::Settings;
use ft_data::{DataParallelShard, Position};

#[derive(Clone, Copy, Debug)]
pub struct GenerationSchedule {
    /// The prompts of a generation batch.
    pub prompts: usize,
    /// The completions in a batch, over all replicas.
    pub batch: usize,
    /// The batches in a generation batch.
    batches: usize,
    iterations: usize,
    pub batches_per_step: usize,
    undivided_batches: usize,
    /// The generation batches in an epoch.
    per_epoch: usize,
}

impl GenerationSchedule {
    /// `job` has the settings of the whole job, and an epoch has this many `prompts`.
    pub fn new(job: &Settings, prompts: u64) -> Self {
        Self {
            prompts: job.prompts_per_generation(),
            batch: job.completions_per_batch(),
            batches: job.steps_per_generation(),
            iterations: job.num_iterations,
            batches_per_step: job.batches_per_step(),
            undivided_batches: job.undivided_batches(),
            per_epoch: (prompts as usize / job.prompts_per_generation()).max(1),
        }
    }

    /// The number of batches that are taken from a generation batch before the next is sampled.
    pub fn uses(self) -> usize {
        self.batches.saturating_mul(self.iterations)
    }

    pub fn steps_per_epoch(self) -> usize {
        (self.per_epoch.saturating_mul(self.uses())).div_ceil(self.batches_per_step)
    }

    /// The epochs completed, once `used` batches are taken from the generation batch at `position`.
    pub fn epoch(self, position: Position, used: usize) -> f64 {
        let generations = position.row as f64 / self.prompts as f64;
        let part = used as f64 / self.uses() as f64;
        position.epoch as f64 + (generations + part) / self.per_epoch as f64
    }

    /// The completions of a generation batch that are taken after `used` other batches.
    pub fn completions(self, used: usize) -> Range<usize> {
        let first = used % self.batches * self.batch;
        first..first + self.batch
    }

    /// The length of the runs of completions that no step divides.
    pub fn undivided(self) -> usize {
        self.batch * self.undivided_batches
    }
}

/// The indices of one replica's completions among `count`. It takes a contiguous part of each `run`, so
/// every step keeps all replicas busy, and a group is divided only where a replica's share ends.
pub fn own_completions(shard: DataParallelShard, count: usize, run: usize) -> Vec<usize> {
    let part = |start: usize| shard.select_contiguous(start as u64..count.min(start + run) as u64);
    let own = (0..count).step_by(run).flat_map(part);
    own.map(|index| index as usize).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_gives_each_replica_an_equal_share_of_its_completions() {
        let sizes = [1, 2, 3, 4, 6];
        for (batches, batches_per_step) in sizes.iter().flat_map(|&a| sizes.map(|b| (a, b))) {
            let job = Settings {
                per_device_train_batch_size: 6,
                gradient_accumulation_steps: batches_per_step,
                steps_per_generation: Some(batches),
                num_generations: 6 * batches,
                num_iterations: 2,
                ..Settings::default()
            };
            let schedule = GenerationSchedule::new(&job, 5);
            let shares = [0, 1, 2].map(|rank| {
                let shard = DataParallelShard { rank, size: 3 };
                own_completions(shard, 6 * batches, schedule.undivided())
            });
            let mut all = shares.concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..6 * batches));

            let epoch = Vec::from_iter(0..5 * schedule.uses());
            let steps = epoch.chunks(batches_per_step);
            assert_eq!(steps.len(), schedule.steps_per_epoch());
            for (step, share) in steps.flat_map(|it| shares.iter().map(move |share| (it, share))) {
                let trained = step.iter().flat_map(|&used| schedule.completions(used));
                let own = trained.filter(|index| share.contains(index));
                assert_eq!(own.count(), 2 * step.len(), "{schedule:?}");
            }
        }
    }
}
