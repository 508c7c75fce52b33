//! Measures a model on its own completions of held-out prompts, in training and in `ft eval` alike.

use anyhow::Result;

use super::collector::{Collector, PromptGroups, ScoringContext};
use crate::{
    config::Settings,
    engine::{Engine, Scoring, held_out_rows_at_once},
    objectives::{BatchSizes, MetricSums, Objective, PolicyState},
    report::SampledBatch,
    rewards::RunState,
};
use ft_data::{Dataset, Tokenizer};

/// Takes the place of the epoch in a held-out batch's key. Every evaluation makes the same random
/// draws, so two of them differ only by what the model has learnt.
const HELD_OUT_KEY: u64 = u64::MAX;

/// An evaluation that is about to run.
pub struct HeldOut<'a> {
    /// The settings of the whole job.
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    pub data: &'a Dataset,
    pub objective: &'a dyn Objective,
    pub scoring: Scoring,
    pub policy: PolicyState,
    pub run: RunState,
}

impl HeldOut<'_> {
    /// The objective's sums, with the metrics of the completions and their rewards. On the leader,
    /// `on_batch` is given each of TRL's batches. Every rank must call it.
    pub fn measure(
        &self,
        engine: &mut Engine,
        collector: &mut Collector,
        mut on_batch: impl FnMut(SampledBatch),
    ) -> Result<MetricSums> {
        let (prompts, group) = (
            self.settings.prompts_per_eval_batch(),
            self.settings.num_generations_eval(),
        );
        let (batch, objective) = (prompts * group, self.objective);
        let scoring = Scoring {
            sizes: BatchSizes {
                all_devices: batch,
                ..self.scoring.sizes
            },
            ..self.scoring
        };
        let context = ScoringContext {
            objective,
            budget: scoring.budget,
            run: self.run,
            is_training: false,
        };
        // Decoding is faster the more sequences run at once, so many batches are sampled together. Their
        // number does not depend on the mesh, since it decides the draws.
        let rows = held_out_rows_at_once(self.data.counts().images > 0).next_multiple_of(prompts);
        let mut total = MetricSums::default();
        for (part, read) in (0..).zip(self.data.in_order(rows)) {
            let examples = engine.check_read(read)?.examples;
            let groups = |prompts| PromptGroups { prompts, group };
            let key = [HELD_OUT_KEY, part];
            let mut sampled = collector.sample(engine, groups(&examples), batch, key)?;
            for (first, prompts) in (0..).step_by(batch).zip(examples.chunks(prompts)) {
                let count = sampled.partition_point(|it| it.index() < first + batch);
                let mut rollouts = Vec::from_iter(sampled.drain(..count));
                (rollouts.iter_mut()).for_each(|it| it.example.id -= first as u64);
                let groups = groups(prompts);
                let summary =
                    collector.score(engine, self.tokenizer, groups, &mut rollouts, context)?;
                // A batch weighs as much as its completions, so those of a short last one count once too.
                for (name, value) in summary.metrics {
                    total.add_rows(name, value * groups.len() as f64, groups.len());
                }
                total += engine.evaluate_rollouts(objective, &rollouts, self.policy, scoring)?;
                total.examples.clear();
                summary.completions.into_iter().for_each(&mut on_batch);
            }
        }
        Ok(total)
    }
}
