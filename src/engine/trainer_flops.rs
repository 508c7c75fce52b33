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
    /// A forward pass of the policy: over mismatched answers, for KTO's estimate of the KL divergence,
    /// or over completions that are trained on after an update, for their old log-probabilities.
    pub kl: f64,
    /// The forward pass of the reference model, or of the largest teacher.
    pub reference: f64,
    /// The passes that sample the completions.
    pub sampling: f64,
}

impl PassFlops {
    pub fn times(self, factor: f64) -> Self {
        Self {
            training: self.training * factor,
            kl: self.kl * factor,
            reference: self.reference * factor,
            sampling: self.sampling * factor,
        }
    }
}

/// What each of a trainer's passes costs. A pass that it does not make costs nothing.
pub struct TrainerFlops {
    training: Flops,
    kl: Option<Flops>,
    reference: Option<Flops>,
    sampling: Option<Flops>,
    /// Whether the reference model's pass is made before the first step, and so is part of none.
    pub precomputes_reference: bool,
}

impl TrainerFlops {
    pub fn of(settings: &Settings, model: &Model) -> Result<Self> {
        let (objective, trainer) = (Arc::new(Sft::default()), settings.trainer);
        let uses = settings.steps_per_generation() * settings.num_iterations;
        let has_old = trainer.has_rewards() && !settings.batches_per_step().is_multiple_of(uses);
        let has_kl = has_old || settings.kto_loss() == Some(KtoLoss::Kto);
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
        let teacher = (model.largest_teacher())
            .map(|it| Flops::of_task(&it.model, Task::Evaluate(objective.clone())));
        Ok(Self {
            training: Flops::of(model)?,
            kl: has_kl.then(kl).transpose()?,
            reference: teacher
                .or(settings.has_reference().then(reference))
                .transpose()?,
            sampling: trainer.samples().then(kl).transpose()?,
            precomputes_reference: model.teachers.is_empty()
                && ReferenceKind::of(settings, model, false) == ReferenceKind::Cached,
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

    /// The FLOPs for one use of a completion, if every completion has a gradient. Its prompt is
    /// computed once for a group, and it is sampled and scored once for all `num_iterations` uses.
    pub fn of_completion(
        &self,
        settings: &Settings,
        [prompt, completion, image_tokens]: [usize; 3],
    ) -> PassFlops {
        let own = |flops: &Flops| {
            let shared = flops.total([(prompt, 1)], 0);
            let whole = flops.total([(prompt + completion, 1)], completion as u64);
            let group = settings.num_generations as f64;
            whole - shared + (shared + flops.of_example(1, image_tokens)) / group
        };
        let once = |flops: &Option<Flops>| {
            flops.as_ref().map_or(0.0, own) / settings.num_iterations as f64
        };
        PassFlops {
            training: own(&self.training),
            kl: once(&self.kl),
            reference: once(&self.reference),
            sampling: once(&self.sampling),
        }
    }

    /// The part of these FLOPs that the steps take.
    pub fn in_steps(&self, flops: PassFlops) -> f64 {
        let reference = if self.precomputes_reference {
            0.0
        } else {
            flops.reference
        };
        flops.training + flops.kl + flops.sampling + reference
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
            sampling: 0.0,
        }
    }
}
