//! The teachers of distillation. A teacher's final hidden states are data for the student's program,
//! so no program holds two models' activations, and each model packs a batch in its own way.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::{
    executor::Engine,
    local_batch::{LocalBatch, all_reduce_over_batch},
    programs::Task,
};
use crate::objectives::{HiddenStates, Objective, count_targets};
use ft_data::Example;

impl Engine {
    /// The final hidden states of the teacher with this index, by the id of each of this rank's
    /// `examples`, with a row for each target. Every rank must call it.
    pub(super) fn teacher_states(
        &mut self,
        index: usize,
        examples: &[Example],
        budget: usize,
        may_stop: bool,
    ) -> Result<HashMap<u64, Tensor>> {
        let objective: Arc<dyn Objective> = Arc::new(HiddenStates);
        let teacher = &self.model.teachers[index].model;
        let batch = LocalBatch::new(teacher, &self.world, &objective, examples, budget)?;
        let mut outputs = Vec::new();
        for micro_batch in &batch.micro_batches {
            if may_stop {
                self.check_stop()?;
            }
            let decoder = &self.model.teachers[index].model.decoder;
            let feeds = micro_batch.feeds(decoder, &*objective, 0)?;
            let program = self.program(Task::Teacher(index), micro_batch.shape)?;
            outputs.push(self.run(program, &feeds)?);
        }
        self.backend.finish()?;

        let (mut states, mut total) = (HashMap::new(), 0.0);
        for (micro_batch, outputs) in batch.micro_batches.iter().zip(outputs) {
            total += f64::from(outputs[0].to_scalar::<f32>()?);
            let (table, mut first) = (outputs[1].to_dtype(self.model.precision.compute)?, 0);
            for example in micro_batch.examples() {
                let rows = count_targets(example);
                states.insert(example.id, table.narrow(0, first, rows)?);
                first += rows;
            }
        }
        ensure!(
            all_reduce_over_batch(&self.world, self.model.mesh, &[total])?[0].is_finite(),
            "the hidden states of the teacher `{}` are not finite, so its own weights are at fault",
            self.model.teachers[index].name
        );
        Ok(states)
    }
}
