//! The reference model of DPO and KTO, which is the model as it was before training.

use std::collections::HashMap;

use anyhow::Result;

use super::{
    adapter::OwnState,
    sharded_state::{self, FsdpWeights},
};
use crate::load::Model;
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
    pub fn of(model: &Model, continues_adapter: bool) -> Self {
        match model.method {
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
            OwnState::load(backend, "reference".into(), model, fsdp, own, gathered)
        };
        Ok(Self {
            kind,
            log_probs: HashMap::new(),
            equals_policy: true,
            trains_with_noise: false,
            copy: (kind == ReferenceKind::FrozenCopy).then(copy).transpose()?,
        })
    }
}
