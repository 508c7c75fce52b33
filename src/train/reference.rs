//! Sets up the reference model, while the engine still has the starting weights.

use std::time::Instant;

use anyhow::Result;
use indicatif::ProgressBar;
use xxhash_rust::xxh3::xxh3_64;

use super::learner::Learner;
use crate::{
    checkpoint::{RunFolder, TrainerState},
    config::{RunPosition, Settings},
    engine::ReferenceKind,
    eval,
    load::classify_error,
    report::counter,
};
use ft_data::{Batch, Data, Position};
use ft_models::nn::Method;
use ft_runtime::comm::World;

/// How many cached log-probabilities go to the other ranks in one message.
const ENTRIES_AT_ONCE: usize = 1 << 14;

/// The run whose reference model is set up.
pub struct ReferenceSetup<'a> {
    pub settings: &'a Settings,
    pub data: &'a Data,
    pub state: &'a TrainerState,
    pub start: RunPosition,
    /// Only rank 0 has the folder.
    pub folder: Option<&'a RunFolder>,
}

impl ReferenceSetup<'_> {
    /// Makes the learner's weights those of its reference model. Every rank must call it.
    pub fn apply(&self, learner: &mut Learner, kind: ReferenceKind) -> Result<()> {
        learner.engine.freeze_reference(kind)?;
        let has_dropout =
            matches!(&learner.engine.model.method, Method::Lora(it) if it.dropout > 0.0);
        learner.engine.reference.trains_with_noise = self.settings.neftune_noise_alpha.is_some()
            || (has_dropout && !self.settings.disable_dropout);
        if kind != ReferenceKind::Cached {
            return Ok(());
        }
        let (run, world) = (&self.state.run, learner.engine.world.clone());
        let key = xxh3_64((serde_json::to_string(run)? + &run.sources(self.data)).as_bytes());
        let saved = self.folder.map(|folder| folder.reference_log_probs(key));
        let saved = broadcast(&world, saved.transpose()?.flatten().unwrap_or_default())?;
        if !saved.is_empty() {
            learner.engine.reference.log_probs.extend(saved);
            return Ok(());
        }
        self.compute(learner)?;
        let log_probs = &learner.engine.reference.log_probs;
        (self.folder).map_or(Ok(()), |it| it.save_reference_log_probs(log_probs, key))
    }

    /// Scores the rows that the run will train on, and the held-out rows.
    fn compute(&self, learner: &mut Learner) -> Result<()> {
        // Rows that `dataloader_drop_last` leaves out of one epoch may be in the next.
        let steps = match self.settings.data.dataloader_drop_last {
            true => self.start.total_steps,
            false => self.start.total_steps.min(self.start.steps_per_epoch),
        };
        log::info!(
            "Computing the reference model's log-probabilities, so that no second model stays in memory"
        );
        let (began, objective) = (Instant::now(), learner.objective.clone());
        let bar = match self.folder {
            Some(_) => counter("batches scored", steps as u64),
            None => ProgressBar::hidden(),
        };
        let train = (self.data.train).batches(self.state.batch_rows, Position::default());
        let (held_out, sizes) = (self.data.eval.iter(), learner.eval_sizes);
        let held_out = held_out.flat_map(|data| eval::held_out_batches(data, sizes));
        for batch in bar.wrap_iter(train.take(steps)).chain(held_out) {
            let Batch { examples, .. } = batch.map_err(classify_error)?;
            (learner.engine).cache_reference(
                &*objective,
                &examples,
                self.state.micro_batch_tokens,
            )?;
        }
        log::info!("That took {:.1} s", began.elapsed().as_secs_f64());
        Ok(())
    }
}

/// Returns the leader's entries on every rank.
fn broadcast(world: &World, entries: Vec<(u64, f32)>) -> Result<Vec<(u64, f32)>> {
    let (count, mut all) = (world.broadcast_object(|| Ok(entries.len()))?, Vec::new());
    for start in (0..count).step_by(ENTRIES_AT_ONCE) {
        let part = || Ok(entries[start..count.min(start + ENTRIES_AT_ONCE)].to_vec());
        all.extend(world.broadcast_object(part)?);
    }
    Ok(all)
}
