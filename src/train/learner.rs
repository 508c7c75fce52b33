//! One optimiser step: gradient accumulation over the micro-batches, then the update.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Result, bail, ensure};
use candle_core::{Device, Tensor};

use crate::{
    config::{Settings, optimizer_step},
    engine::{
        Engine, KvBudget, Scoring,
        local_batch::LocalBatch,
        programs::{LOSS_WEIGHT, Task},
    },
    objectives::{BatchSizes, MetricSums, Objective, PolicyState, Rollout, RolloutStep},
    plan::Plan,
};
use ft_data::Example;
use ft_graph::{Feeds, passes::StepPosition, random};
use ft_models::optim::OptimizerStep;
use ft_runtime::backend::{NonFinite, Probe, Program};

/// A model with its objective and its optimiser.
pub struct Learner {
    pub engine: Engine,
    pub objective: Arc<dyn Objective>,
    plan: Plan,
    optimizer: OptimizerStep,
    /// The program that clips the gradients, updates the weights and zeroes the gradients.
    update: Program,
    seed: u64,
    train_sizes: BatchSizes,
    pub eval_sizes: BatchSizes,
}

/// What one optimiser step measured, over all ranks.
#[derive(Debug)]
pub struct StepResult {
    pub sums: MetricSums,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    pub learning_rate: f64,
}

impl Learner {
    /// Allocates the gradients and the optimiser state, and compiles the first programs.
    pub fn new(
        engine: Engine,
        objective: Arc<dyn Objective>,
        settings: &Settings,
        plan: Plan,
    ) -> Result<Self> {
        let mut engine = engine.for_training(plan.fsdp)?;
        engine.kv_budget = KvBudget {
            bytes: plan.memory.kv_cache,
            ..KvBudget::of_free(settings, &*engine.backend, 0)
        };
        let (optimizer, model) = (optimizer_step(settings), &engine.model);
        for parameter in model.trainable() {
            for (name, shape, value) in optimizer.initial_state(parameter, model.mesh) {
                engine.backend.put_filled(&name, &shape, value)?;
            }
        }
        let update = (engine.backend).compile(optimizer.graph(model.trainable(), model.mesh)?)?;
        let largest = plan.largest_shape(settings, model);
        engine.admit_length(plan.longest_example)?;
        let mut learner = Self {
            engine,
            objective,
            plan,
            optimizer,
            update,
            seed: settings.seed,
            train_sizes: BatchSizes::training(settings),
            eval_sizes: BatchSizes::evaluation(settings),
        };
        // The largest program is compiled first, so that the smaller ones fit in its workspace.
        learner
            .engine
            .program(learner.task(StepPosition::ONLY), largest)?;
        Ok(learner)
    }

    /// The key of a step's random draws.
    pub fn step_key(seed: u64, step: usize) -> u32 {
        random::key(&[seed, step as u64])
    }

    fn task(&self, position: StepPosition) -> Task {
        Task::Train {
            objective: self.objective.clone(),
            remat: self.plan.remat,
            position,
        }
    }

    /// Takes step number `step`, counted from one, on this rank's share of the batch.
    ///
    /// If the loss or a gradient is not finite, it fails and leaves the weights unchanged.
    pub fn step(
        &mut self,
        step: usize,
        examples: &[Example],
        learning_rate: f64,
    ) -> Result<StepResult> {
        let batch = self.split(examples)?;
        let mut result = self.update(step, &batch, learning_rate)?;
        self.add_batch_metrics(&mut result.sums);
        Ok(result)
    }

    /// As [`Self::step`], on this rank's share of the step's sampled completions. Those that have no
    /// gradient get no backward pass, and the optimiser takes its step even if none has one.
    pub fn step_on_rollouts(
        &mut self,
        step: usize,
        rollouts: &[Rollout],
        state: &mut PolicyState,
        learning_rate: f64,
    ) -> Result<StepResult> {
        let Scoring { budget, sizes } = self.scoring(self.train_sizes);
        let rollouts = RolloutStep {
            rollouts,
            sizes,
            state: *state,
            is_training: true,
        };
        let (work, mut sums) = (self.engine).begin_step(&*self.objective, rollouts, budget)?;
        ensure!(
            sums.loss.is_finite(),
            "step {step} stopped before its update, because its loss is not finite. If the loss \
             was rising, lower learning_rate; at the first step, the model's own weights are at fault"
        );
        let mut batch = self.engine.split(&work.objective, &work.trained, budget)?;
        batch.normalizer = work.normalizer.max(1);
        let result = self.update(step, &batch, learning_rate)?;
        sums += result.sums;
        let mut sums = work.complete(sums, sizes);
        (work.objective.on_policy().iter()).for_each(|it| it.after_step(&mut sums, state));
        Ok(StepResult { sums, ..result })
    }

    /// Accumulates the batch's gradient, and updates the weights.
    fn update(
        &mut self,
        step: usize,
        batch: &LocalBatch,
        learning_rate: f64,
    ) -> Result<StepResult> {
        // Reading an output waits for the device, so every program is launched before any is read.
        let outputs = self.forward_backward(step, batch)?;
        let feeds = self.optimizer.feeds(step, learning_rate)?;
        let norm = self.engine.run(self.update, &feeds)?;
        self.engine.backend.finish()?;
        let equals_policy = self.engine.reference.equals_policy && learning_rate == 0.0;
        self.engine.weights_changed();
        self.engine.reference.equals_policy = equals_policy;
        let sums = batch.all_reduce_metrics(&outputs)?;
        let grad_norm = f64::from(norm[0].to_scalar::<f32>()?);
        if !sums.loss.is_finite() {
            let losses = outputs.iter().map(|outputs| outputs[0].to_scalar::<f32>());
            let suspects = losses.map(|loss| Ok(!loss?.is_finite()));
            let suspects = suspects.collect::<Result<Vec<_>>>()?;
            bail!(self.diagnose(step, "loss", batch, &suspects)?);
        } else if !grad_norm.is_finite() {
            bail!(self.diagnose(step, "gradient", batch, &vec![true; outputs.len()])?);
        }
        Ok(StepResult {
            sums,
            grad_norm,
            learning_rate,
        })
    }

    /// A step without its update, so that the gradients can be inspected.
    pub fn accumulate(&mut self, step: usize, examples: &[Example]) -> Result<MetricSums> {
        let batch = self.split(examples)?;
        let outputs = self.forward_backward(step, &batch)?;
        self.engine.backend.finish()?;
        let mut sums = batch.all_reduce_metrics(&outputs)?;
        self.add_batch_metrics(&mut sums);
        Ok(sums)
    }

    /// The objective's loss and metrics over all ranks' examples, with no gradient.
    #[cfg(test)]
    pub fn evaluate(&mut self, examples: &[Example]) -> Result<MetricSums> {
        let scoring = self.scoring(self.eval_sizes);
        (self.engine).evaluate_held_out(&self.objective, examples, scoring)
    }

    pub fn scoring(&self, sizes: BatchSizes) -> Scoring {
        let budget = self.plan.micro_batch_tokens;
        Scoring { budget, sizes }
    }

    /// Runs the forward-only passes that the objective needs, and cuts the batch into micro-batches.
    fn split<'a>(&mut self, examples: &'a [Example]) -> Result<LocalBatch<'a>> {
        let scoring = self.scoring(self.train_sizes);
        let objective = (self.engine).fed(&self.objective, examples, scoring, true)?;
        self.engine.split(&objective, examples, scoring.budget)
    }

    fn add_batch_metrics(&self, sums: &mut MetricSums) {
        sums.add_batch_metrics(|it| self.objective.batch_metrics(it), self.train_sizes);
    }

    /// Accumulates the gradient of the batch's normalised loss. Returns each micro-batch's outputs.
    fn forward_backward(&mut self, step: usize, batch: &LocalBatch) -> Result<Vec<Vec<Tensor>>> {
        let launch = |index| {
            let (program, feeds) = self.prepare(step, batch, index)?;
            self.engine.run(program, &feeds)
        };
        (0..batch.micro_batches.len()).map(launch).collect()
    }

    /// The program and the feeds for the micro-batch at `index`.
    fn prepare(
        &mut self,
        step: usize,
        batch: &LocalBatch,
        index: usize,
    ) -> Result<(Program, Feeds)> {
        let (micro_batch, decoder) = (&batch.micro_batches[index], &self.engine.model.decoder);
        let step_key = Self::step_key(self.seed, step);
        let mut feeds = micro_batch.feeds(decoder, &*batch.objective, step_key)?;
        let weight = (batch.normalizer as f32).recip();
        feeds.insert(LOSS_WEIGHT, Tensor::new(weight, &Device::Cpu)?);
        let task = self.task(StepPosition::of(index, batch.micro_batches.len()));
        Ok((self.engine.program(task, micro_batch.shape)?, feeds))
    }

    /// Runs the micro-batches again on all ranks, checking every op's output, and returns a message
    /// that names the first op with a NaN or an infinity and the rows that it ran on. Collectives
    /// spread a NaN to healthy ranks, so only the micro-batches marked in `suspects` are reported.
    fn diagnose(
        &mut self,
        step: usize,
        what: &str,
        batch: &LocalBatch,
        suspects: &[bool],
    ) -> Result<String> {
        let (mut cause, mut rows) = (None, Vec::new());
        for (index, micro_batch) in batch.micro_batches.iter().enumerate() {
            let (program, feeds) = self.prepare(step, batch, index)?;
            let first = match self.engine.backend.run(program, &feeds, Probe::NonFinite) {
                Ok(_) => None,
                Err(error) => Some(error.downcast::<NonFinite>()?.to_string()),
            };
            let own = Vec::from_iter(micro_batch.examples().map(|it| it.origin.to_string()));
            let ranks =
                (self.engine.world).all_gather_object((first.filter(|_| suspects[index]), own))?;
            let (found, sound): (Vec<_>, Vec<_>) = ranks.into_iter().partition(|it| it.0.is_some());
            if let Some((first, _)) = found.first() {
                cause = first.clone();
                rows = found.into_iter().flat_map(|(_, rows)| rows).collect();
                break;
            }
            rows.extend(sound.into_iter().flat_map(|(_, rows)| rows));
        }
        // Ranks that take the same examples report the same rows, so duplicates are dropped.
        let mut named = HashSet::new();
        rows.retain(|row| named.insert(row.clone()));
        Ok(format!(
            "step {step} stopped before its update, because its {what} is not finite: {}, on \
             the rows {}. If the loss was rising, lower learning_rate; at the first step, the \
             model's own weights are at fault",
            cause.unwrap_or("the gradient's norm overflowed".into()),
            rows.join(", ")
        ))
    }
}
