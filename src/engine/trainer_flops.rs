//! The FLOPs of all the passes that a trainer makes over its rows.

use std::sync::Arc;

use anyhow::Result;

use super::{flops::Flops, programs::Task, reference::ReferenceKind};
use crate::{
    config::{KtoLoss, Settings},
    load::Model,
    objectives::Sft,
};
use ft_data::Dataset;

/// The FLOPs of some rows, by pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassFlops {
    /// The forward and the backward pass.
    pub training: f64,
    /// The forward pass over mismatched answers, for KTO's estimate of the KL divergence.
    pub kl: f64,
    /// The reference model's forward pass.
    pub reference: f64,
}

impl PassFlops {
    pub fn times(self, factor: f64) -> Self {
        Self {
            training: self.training * factor,
            kl: self.kl * factor,
            reference: self.reference * factor,
        }
    }
}

/// What each of a trainer's passes costs. A pass that it does not make costs nothing.
pub struct TrainerFlops {
    training: Flops,
    kl: Option<Flops>,
    reference: Option<Flops>,
    /// Whether the reference model's pass is made before the first step, and so is part of none.
    pub precomputes_reference: bool,
}

impl TrainerFlops {
    pub fn of(settings: &Settings, model: &Model) -> Result<Self> {
        let (objective, trainer) = (Arc::new(Sft::default()), settings.trainer);
        let has_kl = settings.kto_loss() == Some(KtoLoss::Kto);
        let kl = || Flops::of_task(model, Task::Evaluate(objective.clone()));
        let reference = || {
            Flops::of_task(
                model,
                Task::Reference {
                    objective: objective.clone(),
                    adapter: false,
                },
            )
        };
        Ok(Self {
            training: Flops::of(model)?,
            kl: has_kl.then(kl).transpose()?,
            reference: trainer.has_reference().then(reference).transpose()?,
            precomputes_reference: ReferenceKind::of(settings, model, false)
                == ReferenceKind::Cached,
        })
    }

    /// The mean FLOPs for an input token of this data. A pair's prompt counts as two inputs, and is
    /// computed once.
    pub fn per_token_of(&self, data: &Dataset) -> PassFlops {
        let (counts, rows) = (data.counts(), data.rows().max(1));
        let prefixes = match self.kl {
            // A mismatched example has its row's prompt.
            Some(_) => counts.tokens - counts.supervised_tokens,
            None => counts.shared_prefix_tokens,
        };
        let prefix = (prefixes as f64 / rows as f64).round() as usize;
        let shared =
            |flops: &Flops| flops.total([(prefix + 1, rows)], 0) / counts.tokens.max(1) as f64;
        self.passes(|flops| flops.per_token_of(data), shared)
    }

    /// The FLOPs for one example of this length that shares nothing, as [`Flops::of_example`].
    pub fn of_example(&self, length: usize, image_tokens: usize) -> PassFlops {
        self.passes(|flops| flops.of_example(length, image_tokens), |_| 0.0)
    }

    /// The part of these FLOPs that the steps take.
    pub fn in_steps(&self, flops: PassFlops) -> f64 {
        let reference = if self.precomputes_reference {
            0.0
        } else {
            flops.reference
        };
        flops.training + flops.kl + reference
    }

    /// `whole` gives the cost of a pass over the examples one by one, and `shared` what sharing spares.
    fn passes(&self, whole: impl Fn(&Flops) -> f64, shared: impl Fn(&Flops) -> f64) -> PassFlops {
        // KTO's mismatched examples have the same prompts and answers as the others, in other pairs.
        // Only the reference model takes both kinds at once.
        let (spared, copies) = match self.kl {
            Some(_) => (0.0, 2.0),
            None => (shared(&self.training), 1.0),
        };
        PassFlops {
            training: whole(&self.training) - spared,
            kl: self.kl.as_ref().map_or(0.0, &whole),
            reference: (self.reference.as_ref()).map_or(0.0, |it| copies * whole(it) - shared(it)),
        }
    }
}
