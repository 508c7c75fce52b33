//! Where a step's examples come from: the data, or the model's own completions of the data's prompts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{
    learner::{Learner, StepResult},
    run_inputs::RunInputs,
};
use crate::{
    checkpoint::{Progress, TrainerState},
    engine::{Engine, local_batch::all_reduce_over_batch},
    report::SampledBatch,
    rollout::RolloutSource,
};
use ft_data::{Batch, Example};

pub enum StepSource {
    Data,
    Rollouts(Box<RolloutSource>),
}

/// A step that has been taken.
pub struct TakenStep {
    pub result: StepResult,
    /// The input tokens of its examples, over all ranks.
    pub tokens: u64,
    /// The time that was spent waiting for the data.
    pub waited: Duration,
    /// The time that was spent sampling and scoring completions.
    pub sampling: Duration,
    /// On the leader, the generation batches that were sampled.
    pub sampled: Vec<SampledBatch>,
}

impl StepSource {
    pub fn rollouts(&mut self) -> Option<&mut RolloutSource> {
        match self {
            Self::Data => None,
            Self::Rollouts(source) => Some(source),
        }
    }

    /// The batches that the steps after `state` read.
    pub fn batches(
        &self,
        inputs: &RunInputs,
        state: &TrainerState,
    ) -> impl Iterator<Item = Result<Batch>> + use<> {
        let rows = match self {
            Self::Data => state.batch_rows,
            Self::Rollouts(source) => source.schedule.prompts,
        };
        inputs.data.train.batches(rows, state.progress.position)
    }

    /// The epochs completed, counted in per-device batches as transformers counts them.
    pub fn epoch(&self, inputs: &RunInputs, progress: &Progress) -> f64 {
        if let Self::Rollouts(source) = self {
            return source.run_state(progress).epoch;
        }
        let (next, batch) = (
            progress.position,
            inputs.settings.per_device_train_batch_size,
        );
        let batches = |rows: u64| rows.div_ceil(batch as u64) as f64;
        next.epoch as f64 + batches(next.row) / batches(inputs.data.train.rows())
    }

    /// Takes the step after `progress`, and moves that on. If it fails, `progress` is unchanged.
    /// Every rank must call it.
    pub fn take_step(
        &mut self,
        (learner, learning_rate): (&mut Learner, f64),
        inputs: &RunInputs,
        batches: &mut impl Iterator<Item = Result<Batch>>,
        progress: &mut Progress,
    ) -> Result<TakenStep> {
        let (began, number) = (Instant::now(), progress.step + 1);
        let mut read = |engine: &Engine| {
            let batch = (batches.next()).context("the thread that reads batches failed")?;
            engine.check_read(batch)
        };
        let taken = match self {
            Self::Data => {
                let (batch, waited) = (read(&learner.engine)?, began.elapsed());
                let result = learner.step(number, &batch.examples, learning_rate)?;
                // As in TRL, an example that gets no gradient is not counted.
                let trained = learner.objective.groups(&batch.examples);
                let tokens = count_tokens(&learner.engine, trained.into_iter().flatten())?;
                progress.position = batch.next;
                progress.num_tokens += tokens;
                TakenStep {
                    result,
                    tokens,
                    waited,
                    sampling: Duration::ZERO,
                    sampled: Vec::new(),
                }
            }
            Self::Rollouts(source) => {
                let model = (&*learner.objective, &inputs.tokenizer);
                let mut step = source.next_step(&mut learner.engine, model, progress, read)?;
                let (sampling, policy) = (began.elapsed() - step.waited, &mut step.progress.policy);
                let examples = step.rollouts.iter().map(|it| &it.example);
                let taken = TakenStep {
                    tokens: count_tokens(&learner.engine, examples)?,
                    result: learner.step_on_rollouts(
                        number,
                        &step.rollouts,
                        policy,
                        learning_rate,
                    )?,
                    waited: step.waited,
                    sampling,
                    sampled: std::mem::take(&mut step.sampled),
                };
                *progress = source.advance(step);
                taken
            }
        };
        progress.step = number;
        Ok(taken)
    }
}

/// The tokens of all ranks' examples. Every rank must call it.
fn count_tokens<'a>(engine: &Engine, own: impl Iterator<Item = &'a Example>) -> Result<u64> {
    let own: usize = own.map(|it| it.input_ids.len()).sum();
    Ok(all_reduce_over_batch(&engine.world, engine.model.mesh, &[own as f64])?[0] as u64)
}
