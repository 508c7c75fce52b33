//! The reference model, which is the model as it was before training.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::{
    adapter::OwnState,
    sharded_state::{self, FsdpWeights},
};
use crate::{
    config::{REFERENCE_SUFFIX, Settings},
    load::Model,
};
use ft_models::nn::{Method, Parameter};
use ft_runtime::backend::Backend;

/// Where a run gets the reference model's log-probabilities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReferenceKind {
    /// A pass with the adapter off, if the run began with a new adapter and changes nothing else.
    AdapterOff,
    /// A pass with a copy of the trainable tensors' first values, beside the shared base.
    FrozenCopy,
    /// Passes over the data before the first step, so that no second model stays in memory.
    #[default]
    Cached,
}

impl ReferenceKind {
    /// `continues_adapter` says that the model was loaded with an adapter's trained weights.
    pub fn of(settings: &Settings, model: &Model, continues_adapter: bool) -> Self {
        match model.method {
            _ if settings.sync_ref_model => Self::FrozenCopy,
            _ if settings.precompute_ref_log_probs => Self::Cached,
            // Sampled completions are not known before the first step.
            Method::Full if settings.trainer.samples() => Self::FrozenCopy,
            Method::Frozen | Method::Full => Self::Cached,
            _ if continues_adapter || !model.saved().all(Parameter::is_lora) => Self::FrozenCopy,
            Method::Lora(_) => Self::AdapterOff,
        }
    }
}

/// What an engine holds of its reference model.
#[derive(Default)]
pub struct ReferenceModel {
    pub kind: ReferenceKind,
    /// The log-probabilities that are known, by example id. Every rank has them all.
    pub log_probs: HashMap<u64, f32>,
    /// Whether no update has changed the weights yet, so that the policy is the reference model.
    pub equals_policy: bool,
    /// Whether dropout or NEFTune makes a training pass differ from the reference model's even then.
    pub trains_with_noise: bool,
    /// The index of the engine's model that it runs as. That is 0 unless it was loaded by itself.
    pub(super) served: usize,
    /// The names of the frozen copy's tensors.
    pub(super) copy: Option<OwnState>,
}

impl ReferenceModel {
    /// Takes the weights that the backend holds now as the reference model's.
    pub(super) fn new(
        kind: ReferenceKind,
        model: &Model,
        fsdp: FsdpWeights,
        backend: &mut dyn Backend,
    ) -> Result<Self> {
        let copy = || {
            let tensors = model.trainable().flat_map(|it| it.tensors(model.mesh));
            let copies = tensors.map(|it| Ok((it.name.clone(), backend.get(&it.name)?.copy()?)));
            let own = copies.collect::<Result<_>>()?;
            let gathered = sharded_state::gathered_trainable(model, fsdp);
            OwnState::load(backend, REFERENCE_SUFFIX.into(), model, fsdp, own, gathered)
        };
        Ok(Self {
            kind,
            log_probs: HashMap::new(),
            equals_policy: true,
            trains_with_noise: false,
            served: 0,
            copy: (kind == ReferenceKind::FrozenCopy).then(copy).transpose()?,
        })
    }

    /// Whether a pass of the policy would give the reference model's results.
    pub(super) fn is_the_policy(&self, is_training: bool) -> bool {
        self.equals_policy && !(is_training && self.trains_with_noise)
    }

    /// TR-DPO's soft update (Gorbatovski et al., arXiv 2404.09656): each weight of the frozen copy
    /// becomes `alpha * policy + (1 - alpha) * reference`. Every rank must call it.
    pub fn sync(&mut self, alpha: f64, model: &Model, backend: &mut dyn Backend) -> Result<()> {
        let copy = self
            .copy
            .as_ref()
            .context("the reference model has no weights of its own")?;
        for parameter in model.trainable() {
            let name = copy.own_name(&parameter.name);
            let kept = (backend.get(&name)? * (1.0 - alpha))?;
            backend.put(&name, (kept + (backend.get(&parameter.name)? * alpha)?)?)?;
        }
        self.log_probs.clear();
        copy.gather(backend)
    }

    /// Says that a checkpoint may have replaced the frozen copy. Every rank must call it.
    pub fn restored(&self, backend: &mut dyn Backend) -> Result<()> {
        self.copy.iter().try_for_each(|copy| copy.gather(backend))
    }
}
