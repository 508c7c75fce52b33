//! Has all ranks agree on one memory plan, since they must run the same programs.

use anyhow::Result;

use crate::{
    checkpoint::TrainerState,
    config::Settings,
    engine::sharded_state::FsdpWeights,
    load::{MemoryBudget, Model},
    plan::{Lengths, Plan, longest},
};
use ft_data::Data;
use ft_graph::Mesh;
use ft_runtime::{backend::Backend, comm::World};

/// What one rank plans its memory from.
pub struct RankPlanner<'a> {
    pub settings: &'a Settings,
    pub memory: &'a MemoryBudget,
    pub model: &'a Model,
    pub backend: &'a dyn Backend,
    pub data: &'a Data,
}

impl RankPlanner<'_> {
    /// The plan for all ranks: the one that takes least memory of those that the ranks make. A
    /// resumed run keeps its checkpoint's plan if that still fits, so that it continues bit for bit.
    pub fn agree(&self, world: &World, earlier: Option<&TrainerState>) -> Result<Plan> {
        let mesh = Some(self.model.mesh).filter(|&mesh| mesh != Mesh::ALONE);
        let earlier = earlier.filter(|state| state.mesh == mesh.map(|mesh| mesh.to_string()));
        let kept = earlier
            .and_then(|it| (self.as_chosen(it.micro_batch_tokens, &it.remat_policy, None)).ok());
        let own = kept.map_or_else(|| self.plan(self.settings), Ok)?;
        let choice = (own.micro_batch_tokens, own.remat.to_string(), own.fsdp);
        let least = world.all_reduce_object((own.memory.total(), choice.clone()), |ranks| {
            Ok(ranks.into_iter().min())
        })?;
        let mut plan = match least.filter(|(_, least)| *least != choice) {
            Some((_, (tokens, remat, fsdp))) => self.as_chosen(tokens, &remat, Some(fsdp))?,
            None => own,
        };
        if self.settings.trainer.samples() {
            let mut memory = plan.memory;
            let saved = earlier.and_then(|state| state.kv_cache_bytes);
            let saved = saved.filter(|_| self.settings.kv_cache_size.is_none());
            memory.kv_cache = saved.unwrap_or(memory.kv_cache);
            if memory.total() <= self.memory.limit(self.backend).bytes {
                plan.memory = memory;
            }
            let least = |ranks: Vec<usize>| Ok(ranks.into_iter().min().unwrap_or(0));
            plan.memory.kv_cache = world.all_reduce_object(plan.memory.kv_cache, least)?;
        }
        Ok(plan)
    }

    /// The plan with this token budget, `remat_policy` and resharding, where the settings leave those open.
    fn as_chosen(&self, tokens: usize, remat: &str, fsdp: Option<FsdpWeights>) -> Result<Plan> {
        let is_allowed = |remat: &_| {
            [false, true]
                .iter()
                .any(|&offload| self.settings.remat_policies(offload).contains(remat))
        };
        let remat = remat.parse().ok().filter(is_allowed);
        self.plan(&Settings {
            micro_batch_tokens: self.settings.micro_batch_tokens.or(Some(tokens)),
            remat_policy: self.settings.remat_policy.or(remat),
            reshard_after_forward: (self.settings.reshard_after_forward)
                .or(fsdp.map(|it| it == FsdpWeights::Resharded)),
            ..self.settings.clone()
        })
    }

    fn plan(&self, settings: &Settings) -> Result<Plan> {
        let lengths = Lengths::new(settings, self.model, longest(self.data));
        (self.memory).plan(settings, self.model, self.backend, lengths)
    }
}
