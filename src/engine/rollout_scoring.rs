//! The passes without a gradient that an on-policy objective needs.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;

use super::{
    executor::Engine,
    local_batch::{all_gather_examples, all_reduce_over_batch},
    programs::Task,
    scoring::Scoring,
};
use crate::objectives::{
    Assessment, BatchSizes, ForwardPasses, GenerationBatch, MetricSums, Objective, PerTokenScores,
    PolicyState, Rollout, RolloutStep, ScoredBy, StepWork, TokenScores, count_targets,
};
use ft_data::Example;

const NOT_ON_POLICY: &str = "this trainer does not learn from sampled completions";

impl Engine {
    /// Fills in the experience of a generation batch, before the weights that sampled it change.
    /// Every rank must call it.
    pub fn assess(
        &mut self,
        objective: &dyn Objective,
        batch: GenerationBatch,
        budget: usize,
    ) -> Result<Assessment> {
        let mut passes = self.passes(batch.rollouts, budget, batch.is_training)?;
        (objective.on_policy().context(NOT_ON_POLICY)?).assess(batch, &mut passes)
    }

    /// The loss and the metrics of one held-out batch. Every rank must call it.
    pub fn evaluate_rollouts(
        &mut self,
        objective: &dyn Objective,
        rollouts: &[Rollout],
        state: PolicyState,
        Scoring { budget, sizes }: Scoring,
    ) -> Result<MetricSums> {
        let step = RolloutStep {
            rollouts,
            sizes,
            state,
            is_training: false,
        };
        let (work, mut sums) = self.begin_step(objective, step, budget)?;
        sums += self.evaluate(&work.objective, &work.trained, budget)?;
        Ok(work.complete(sums, sizes))
    }

    /// Decides what a step computes, and returns the sums of all ranks' completions that have no
    /// gradient. Every rank must call it.
    pub fn begin_step(
        &mut self,
        objective: &dyn Objective,
        step: RolloutStep,
        budget: usize,
    ) -> Result<(StepWork, MetricSums)> {
        let is_training = step.is_training;
        let mut passes = self.passes(step.rollouts, budget, is_training)?;
        let mut work =
            (objective.on_policy().context(NOT_ON_POLICY)?).for_step(step, &mut passes)?;
        let task = Task::Evaluate(work.objective.clone());
        let mut sums = self.forward(task, &work.objective, &work.measured, budget, !is_training)?;
        let known = std::mem::take(&mut work.known);
        (sums.examples).extend(all_gather_examples(&self.world, self.model.mesh, known)?);
        sums.loss += work.known_loss;
        Ok((work, sums))
    }

    fn passes(
        &mut self,
        rollouts: &[Rollout],
        budget: usize,
        is_training: bool,
    ) -> Result<EnginePasses<'_>> {
        let own = rollouts.iter().map(|it| it.example.input_ids.len()).max();
        let longest = |ranks: Vec<Option<usize>>| Ok(ranks.into_iter().flatten().max());
        let longest = self.world.all_reduce_object(own, longest)?;
        self.admit_length(longest.unwrap_or(0))?;
        Ok(EnginePasses {
            engine: self,
            budget,
            is_training,
        })
    }
}

impl StepWork {
    /// Puts the sums of all the step's completions in order, and adds the metrics of TRL's passes.
    pub fn complete(&self, mut sums: MetricSums, sizes: BatchSizes) -> MetricSums {
        sums.normalizer = self.normalizer;
        sums.examples.sort_by_key(|example| example.id);
        // TRL's batch sizes count completions, and not prompts.
        (sums.examples.iter_mut()).for_each(|example| example.batch_row = example.id as usize);
        sums.add_batch_metrics(|pass| self.objective.batch_metrics(pass), sizes);
        sums
    }
}

struct EnginePasses<'a> {
    engine: &'a mut Engine,
    budget: usize,
    is_training: bool,
}

impl ForwardPasses for EnginePasses<'_> {
    fn token_scores(
        &mut self,
        model: ScoredBy,
        temperature: f64,
        examples: &[Example],
    ) -> Result<Vec<TokenScores>> {
        let (engine, objective) = (&mut *self.engine, PerTokenScores { temperature });
        let objective: Arc<dyn Objective> = Arc::new(objective);
        let (task, name) = match model {
            ScoredBy::Policy => (Task::Evaluate(objective.clone()), "model"),
            ScoredBy::Reference => (engine.reference_task(&objective), "reference model"),
        };
        let batch = engine.split(&objective, examples, self.budget)?;
        let outputs = engine.forward_outputs(task, &batch, !self.is_training)?;
        let mut found = HashMap::new();
        for (micro_batch, outputs) in batch.micro_batches.iter().zip(outputs) {
            let table = outputs[1].flatten_all()?.to_vec1::<f32>()?;
            let mut rows = table.as_chunks::<2>().0.iter();
            for example in micro_batch.examples() {
                let own = rows.by_ref().take(count_targets(example));
                let (log_probs, entropies) = own.map(|&row| <(f32, f32)>::from(row)).unzip();
                let scores = TokenScores {
                    log_probs,
                    entropies,
                };
                found.insert(example.id, scores);
            }
        }
        let all = found.values().flat_map(|it: &TokenScores| &it.log_probs);
        let faults = all.filter(|log_prob| !log_prob.is_finite()).count();
        ensure!(
            self.sum_over_ranks(&[faults as f64])? == [0.0],
            "the {name}'s log-probabilities of the completions are not finite. If the loss was \
             rising, lower learning_rate; at the first step, the model's own weights are at fault"
        );
        let own = |example: &Example| found.remove(&example.id).unwrap_or_default();
        Ok(examples.iter().map(own).collect())
    }

    fn teacher_states(
        &mut self,
        index: usize,
        examples: &[Example],
    ) -> Result<HashMap<u64, Tensor>> {
        (self.engine).teacher_states(index, examples, self.budget, !self.is_training)
    }

    fn sum_over_ranks(&self, own: &[f64]) -> Result<Vec<f64>> {
        all_reduce_over_batch(&self.engine.world, self.engine.model.mesh, own)
    }

    fn is_at_reference(&self) -> bool {
        self.engine.reference.is_the_policy(self.is_training)
    }
}
