//! Runs an objective without gradients: to evaluate it, and to find what it is fed for a batch.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;

use super::{
    executor::Engine,
    local_batch::{LocalBatch, all_gather_examples},
    programs::Task,
    reference::ReferenceKind,
};
use crate::objectives::{
    BatchSizes, ExampleSums, MetricSums, Objective, ReferenceBatch, batch_rows,
};
use ft_data::Example;

/// How a batch is run without gradients.
#[derive(Clone, Copy)]
pub struct Scoring {
    /// The most tokens in a micro-batch.
    pub budget: usize,
    pub sizes: BatchSizes,
}

impl Engine {
    /// The objective's loss and metrics over all ranks' examples, with no dropout and no gradient,
    /// at most `budget` tokens at a time. The objective must need no reference model.
    pub fn evaluate(
        &mut self,
        objective: &Arc<dyn Objective>,
        examples: &[Example],
        budget: usize,
    ) -> Result<MetricSums> {
        let task = Task::Evaluate(objective.clone());
        self.forward(task, objective, examples, budget, true)
    }

    /// As [`Self::evaluate`], for any objective, and with the metrics that TRL takes of each batch.
    pub fn evaluate_held_out(
        &mut self,
        objective: &Arc<dyn Objective>,
        examples: &[Example],
        scoring: Scoring,
    ) -> Result<MetricSums> {
        let fed = self.fed(objective, examples, scoring, false)?;
        let mut sums = self.evaluate(&fed, examples, scoring.budget)?;
        sums.add_batch_metrics(|batch| fed.batch_metrics(batch), scoring.sizes);
        Ok(sums)
    }

    /// The objective with what it must be fed for these examples: the reference model's
    /// log-probabilities, and any figures about the whole batch. Every rank must call it.
    pub fn fed(
        &mut self,
        objective: &Arc<dyn Objective>,
        examples: &[Example],
        Scoring { budget, sizes }: Scoring,
        is_training: bool,
    ) -> Result<Arc<dyn Objective>> {
        let Some(objective) = objective.uses_reference() else {
            return Ok(objective.clone());
        };
        let reference = self.reference_sums(&objective.scoring(), examples, budget, is_training)?;
        objective.for_batch(ReferenceBatch {
            examples,
            reference,
            is_at_reference: self.reference.is_the_policy(is_training),
            sizes,
            policy: &mut |scoring, examples| {
                let task = Task::Evaluate(scoring.clone());
                Ok((self.forward(task, &scoring, examples, budget, !is_training)?).examples)
            },
        })
    }

    /// Scores the examples that are not yet known with the weights as they are now, and keeps the
    /// results as the reference model's. Every rank must call it.
    pub fn cache_reference(
        &mut self,
        objective: &dyn Objective,
        examples: &[Example],
        budget: usize,
    ) -> Result<()> {
        let scoring = objective.uses_reference().map(|it| it.scoring());
        let scoring = scoring.context("this trainer has no reference model")?;
        let known = &self.reference.log_probs;
        let rows = batch_rows(examples).filter(|row| !known.contains_key(&row[0].id));
        let unknown = Vec::from_iter(rows.flatten().cloned());
        let found = self.evaluate(&scoring, &unknown, budget)?;
        ensure!(
            found.loss.is_finite(),
            "the reference model's log-probabilities are not finite, so its own weights are at fault"
        );
        self.remember(&found.examples);
        Ok(())
    }

    fn remember(&mut self, examples: &[ExampleSums]) {
        (self.reference.log_probs).extend(examples.iter().map(|it| (it.id, it.sums[0])));
    }

    /// The reference model's results for all ranks' examples.
    fn reference_sums(
        &mut self,
        scoring: &Arc<dyn Objective>,
        examples: &[Example],
        budget: usize,
        is_training: bool,
    ) -> Result<Vec<ExampleSums>> {
        let (kind, known) = (self.reference.kind, &self.reference.log_probs);
        if kind == ReferenceKind::Cached || !is_training {
            let cached =
                |it: &Example| ExampleSums::of(it, Vec::from_iter(known.get(&it.id).copied()));
            let own = examples.iter().map(cached).collect();
            let all = all_gather_examples(&self.world, self.model.mesh, own)?;
            if all.iter().all(|it| !it.sums.is_empty()) {
                return Ok(all);
            }
            ensure!(
                kind != ReferenceKind::Cached,
                "the reference model's log-probabilities were not computed for some of these rows"
            );
        }
        let task = self.reference_task(scoring);
        let found = (self.forward(task, scoring, examples, budget, !is_training)?).examples;
        // Held-out rows are always packed alike. Training rows are not, so a resumed run, which
        // would score them afresh, would round differently from one that had kept them.
        if !is_training {
            self.remember(&found);
        }
        Ok(found)
    }

    /// The task that runs an objective with the reference model's weights.
    pub(super) fn reference_task(&self, objective: &Arc<dyn Objective>) -> Task {
        Task::Reference {
            objective: objective.clone(),
            adapter: self.reference.kind == ReferenceKind::FrozenCopy,
        }
    }

    /// Runs a task that has no backward pass. With `may_stop`, a request to stop interrupts it.
    pub(super) fn forward(
        &mut self,
        task: Task,
        objective: &Arc<dyn Objective>,
        examples: &[Example],
        budget: usize,
        may_stop: bool,
    ) -> Result<MetricSums> {
        let batch = self.split(objective, examples, budget)?;
        batch.all_reduce_metrics(&self.forward_outputs(task, &batch, may_stop)?)
    }

    /// Each micro-batch's outputs of a task that has no backward pass.
    pub(super) fn forward_outputs(
        &mut self,
        task: Task,
        batch: &LocalBatch,
        may_stop: bool,
    ) -> Result<Vec<Vec<Tensor>>> {
        let mut outputs = Vec::new();
        for micro_batch in &batch.micro_batches {
            if may_stop {
                self.check_stop()?;
            }
            let feeds = micro_batch.feeds(&self.model.decoder, &*batch.objective, 0)?;
            let program = self.program(task.clone(), micro_batch.shape)?;
            outputs.push(self.run(program, &feeds)?);
        }
        self.backend.finish()?;
        Ok(outputs)
    }
}
