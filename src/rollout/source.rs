//! Gives each optimiser step its completions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{
    buffer::RolloutBuffer,
    collector::{Collector, PromptGroups, ScoringContext},
    schedule::GenerationSchedule,
};
use crate::{
    checkpoint::{OpenGeneration, Progress},
    config::Settings,
    engine::Engine,
    objectives::{Objective, Rollout},
    report::SampledBatch,
    rewards::RunState,
};
use ft_data::{Batch, Dataset, Tokenizer};

pub struct RolloutSource {
    pub collector: Collector,
    pub schedule: GenerationSchedule,
    group: usize,
    total_steps: usize,
    /// The most tokens in a micro-batch.
    budget: usize,
    /// The generation batch that [`Progress::generation`] describes.
    buffer: Option<Arc<RolloutBuffer>>,
}

/// The completions of a step that has yet to be taken.
pub struct StepRollouts {
    /// This rank's completions, numbered by their places in the step.
    pub rollouts: Vec<Rollout>,
    /// The run's progress once they are used, with the metrics of what was sampled for them.
    pub progress: Progress,
    /// On the leader, the generation batches that were sampled for the step.
    pub sampled: Vec<SampledBatch>,
    /// The time that was spent waiting for prompts.
    pub waited: Duration,
    buffer: Option<Arc<RolloutBuffer>>,
}

impl RolloutSource {
    /// `job` has the settings of the whole job.
    pub fn new(job: &Settings, collector: Collector, data: &Dataset, budget: usize) -> Self {
        let schedule = GenerationSchedule::new(job, data.rows());
        Self {
            collector,
            schedule,
            group: job.num_generations,
            total_steps: job.total_steps(schedule.steps_per_epoch()),
            budget,
            buffer: None,
        }
    }

    /// What reward functions are told of the run.
    pub fn run_state(&self, progress: &Progress) -> RunState {
        let (position, used) = match progress.generation {
            Some(OpenGeneration { position, used }) => (position, used),
            None => (progress.position, 0),
        };
        RunState {
            step: progress.step,
            max_steps: self.total_steps,
            epoch: self.schedule.epoch(position, used),
            num_tokens: progress.num_tokens,
        }
    }

    /// The completions for the step after `progress`, for which `prompts` gives new generation batches.
    /// Nothing changes until [`Self::advance`], so a run that halts before then saves the last step's
    /// state. Every rank must call it.
    pub fn next_step(
        &mut self,
        engine: &mut Engine,
        (objective, tokenizer): (&dyn Objective, &Tokenizer),
        progress: &Progress,
        mut prompts: impl FnMut(&Engine) -> Result<Batch>,
    ) -> Result<StepRollouts> {
        let (schedule, run) = (self.schedule, self.run_state(progress));
        let mut step = StepRollouts {
            rollouts: Vec::new(),
            progress: progress.clone(),
            sampled: Vec::new(),
            waited: Duration::ZERO,
            buffer: self.buffer.clone(),
        };
        // A prompt's completions keep one `batch_row` within a pass over their generation batch.
        let mut first_row = 0;
        for batch in 0..schedule.batches_per_step {
            if step.progress.generation.is_none() {
                if batch > 0 && step.progress.position.row == 0 {
                    break;
                }
                let began = Instant::now();
                let read = prompts(engine)?;
                step.waited += began.elapsed();
                let context = ScoringContext {
                    objective,
                    budget: self.budget,
                    run,
                    is_training: true,
                };
                self.sample(engine, tokenizer, read, context, &mut step)?;
            }
            let (open, buffer) = (step.progress.generation.as_mut().zip(step.buffer.as_ref()))
                .context("the generation batch is missing")?;
            let taken = schedule.completions(open.used);
            first_row += if taken.start == 0 {
                schedule.prompts
            } else {
                0
            };
            let own = (buffer.rollouts.iter()).filter(|it| taken.contains(&it.index()));
            step.rollouts.extend(own.cloned().map(|mut rollout| {
                let place = batch * schedule.batch + rollout.index() - taken.start;
                rollout.example.id = place as u64;
                rollout.example.batch_row += first_row;
                rollout
            }));
            open.used += 1;
            if open.used == schedule.uses() {
                (step.progress.generation, step.buffer) = (None, None);
            }
        }
        Ok(step)
    }

    /// Samples and scores a generation batch, and makes it the step's open one.
    fn sample(
        &mut self,
        engine: &mut Engine,
        tokenizer: &Tokenizer,
        Batch { examples, next }: Batch,
        context: ScoringContext,
        step: &mut StepRollouts,
    ) -> Result<()> {
        let (progress, collector) = (&mut step.progress, &mut self.collector);
        let (position, group) = (progress.position, self.group);
        let (groups, key) = (
            PromptGroups {
                prompts: &examples,
                group,
            },
            [position.epoch, position.row],
        );
        let mut rollouts = collector.sample(engine, groups, self.schedule.undivided(), key)?;
        let summary = collector.score(engine, tokenizer, groups, &mut rollouts, context)?;
        for (name, value) in summary.metrics {
            progress.window.add_batch_metric(name, (value, 1));
        }
        progress.num_tokens += summary.tokens;
        progress.generation = Some(OpenGeneration { position, used: 0 });
        progress.position = next;
        step.sampled.extend(summary.completions);
        step.buffer = Some(Arc::new(RolloutBuffer {
            prompts: examples,
            group,
            rollouts,
        }));
        Ok(())
    }

    /// Says that the step has been taken, and returns the run's progress.
    pub fn advance(&mut self, step: StepRollouts) -> Progress {
        self.buffer = step.buffer;
        step.progress
    }

    /// What a checkpoint must hold of a generation batch that later steps still use. Only the leader
    /// gets its content. Every rank must call it.
    pub fn save(&self, engine: &Engine) -> Result<Option<Vec<u8>>> {
        self.buffer.as_ref().map(|it| it.save(engine)).transpose()
    }

    /// Takes up the generation batch that was `open` at a checkpoint, whose file the leader reads with
    /// `saved`. Every rank must call it.
    pub fn restore(
        &mut self,
        engine: &Engine,
        data: &Dataset,
        open: OpenGeneration,
        saved: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<()> {
        let batch = data.batches(self.schedule.prompts, open.position).next();
        let mut buffer = RolloutBuffer {
            prompts: batch.context("cannot read the prompts again")??.examples,
            group: self.group,
            rollouts: Vec::new(),
        };
        buffer.restore(engine, &self.collector, self.schedule.undivided(), saved)?;
        self.buffer = Some(Arc::new(buffer));
        Ok(())
    }
}
