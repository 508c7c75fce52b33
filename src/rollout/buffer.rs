//! A generation batch while steps train on it, and its form in a checkpoint.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::collector::{Collector, PromptGroups};
use crate::{
    engine::Engine,
    generate,
    objectives::{Experience, Rollout},
};
use ft_data::Example;

/// One rank's share of a generation batch that has been scored.
pub(super) struct RolloutBuffer {
    pub prompts: Vec<Example>,
    pub group: usize,
    /// In the order of their indices.
    pub rollouts: Vec<Rollout>,
}

/// A completion in a checkpoint. Its prompt is read from the data again.
#[derive(Serialize, Deserialize)]
struct SavedRollout {
    completion_ids: Vec<u32>,
    experience: Experience,
}

impl RolloutBuffer {
    pub fn groups(&self) -> PromptGroups<'_> {
        PromptGroups {
            prompts: &self.prompts,
            group: self.group,
        }
    }

    /// On the leader, all ranks' completions in order as JSON, which any mesh can resume from. Every
    /// rank must call it.
    pub fn save(&self, engine: &Engine) -> Result<Vec<u8>> {
        let own = self.rollouts.iter().map(|rollout| {
            let saved = SavedRollout {
                completion_ids: self.groups().completion_of(rollout).into(),
                experience: rollout.experience.clone(),
            };
            (rollout.index(), saved)
        });
        let mut json = Vec::new();
        generate::gather(engine, own.collect(), |mut all| {
            all.sort_by_key(|it| it.0);
            json = serde_json::to_vec(&Vec::from_iter(all.iter().map(|it| &it.1)))?;
            Ok(())
        })?;
        Ok(json)
    }

    /// Takes this rank's share of each `run` of the completions that the leader reads as `json`. Every
    /// rank must call it.
    pub fn restore(
        &mut self,
        engine: &Engine,
        collector: &Collector,
        run: usize,
        json: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<()> {
        let groups = self.groups();
        let saved = engine.world.broadcast_object(|| {
            let saved: Vec<SavedRollout> = serde_json::from_slice(&json()?)
                .context("cannot read the checkpoint's completions")?;
            let (found, expected) = (saved.len(), groups.len());
            ensure!(
                found == expected,
                "the checkpoint has {found} completions, and a generation batch has {expected}"
            );
            Ok(saved)
        })?;
        let own = groups.own(engine, run).into_iter().map(|index| {
            let (ids, experience) = (&saved[index].completion_ids, &saved[index].experience);
            collector.rollout(groups, index, ids, experience.clone())
        });
        self.rollouts = own.collect();
        Ok(())
    }
}
