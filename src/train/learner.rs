//! One optimiser step, and one evaluation.

use std::ops::AddAssign;

use anyhow::{Result, anyhow};
use candle_core::{Device, Tensor};

use super::{
    engine::{Engine, zeros},
    micro_batch::{Size, split, targets},
    plan::Plan,
    programs::{LOSS_WEIGHT, Task},
};
use crate::{
    backend::{Feeds, NonFinite, Probe, Program},
    checkpoint::Checkpoint,
    data::Example,
    graph::random,
    nn::Parameter,
    ops::AdamW,
    optim::Optimizer,
    settings::Settings,
};

/// Sums over some targets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    pub loss: f64,
    pub correct: f64,
    pub targets: usize,
}

impl Score {
    pub fn mean_loss(self) -> f64 {
        self.loss / self.targets.max(1) as f64
    }

    pub fn accuracy(self) -> f64 {
        self.correct / self.targets.max(1) as f64
    }
}

impl AddAssign for Score {
    fn add_assign(&mut self, other: Self) {
        self.loss += other.loss;
        self.correct += other.correct;
        self.targets += other.targets;
    }
}

/// A model with its optimiser.
pub struct Learner {
    pub engine: Engine,
    plan: Plan,
    optimizer: Optimizer,
    update: Program,
    smoothing: f32,
    seed: u64,
}

impl Learner {
    pub fn new(mut engine: Engine, settings: &Settings, plan: Plan) -> Result<Self> {
        let adamw = AdamW {
            beta1: settings.adam_beta1,
            beta2: settings.adam_beta2,
            epsilon: settings.adam_epsilon,
            weight_decay: settings.weight_decay,
        };
        let optimizer = Optimizer {
            adamw,
            max_norm: Some(settings.max_grad_norm).filter(|&norm| norm > 0.0),
        };
        for parameter in engine.model.trainable() {
            for name in Optimizer::state_names(parameter) {
                engine
                    .backend
                    .put(&name, zeros(&engine.model.sharding(parameter).local())?)?;
            }
        }
        let update = engine
            .backend
            .compile(optimizer.graph(engine.model.trainable(), engine.model.mesh)?)?;
        let (smoothing, seed) = (settings.label_smoothing_factor as f32, settings.seed);
        let mut learner = Self {
            engine,
            plan,
            optimizer,
            update,
            smoothing,
            seed,
        };
        // The largest program comes first, so that the others fit in its memory.
        learner.engine.admit(plan.longest_example)?;
        let largest = learner.budget().bucket();
        learner.engine.program(learner.accumulation(), largest)?;
        Ok(learner)
    }

    /// Takes a checkpoint's trained weights.
    pub fn load_parameters(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Engine { model, backend, .. } = &mut self.engine;
        for Parameter { name, shape, .. } in model.trainable() {
            backend.put(name, checkpoint.parameter(name, &shape.dims)?)?;
        }
        Ok(())
    }

    /// Takes a checkpoint's moments.
    pub fn load_moments(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Engine { model, backend, .. } = &mut self.engine;
        for parameter in model.trainable() {
            let [_, names @ ..] = Optimizer::state_names(parameter);
            let moments = checkpoint.moments(&parameter.name, &parameter.shape.dims)?;
            (names.iter().zip(moments)).try_for_each(|(name, moment)| backend.put(name, moment))?;
        }
        Ok(())
    }

    fn budget(&self) -> Size {
        self.engine.model.budget(self.plan.micro_batch_tokens)
    }

    fn accumulation(&self) -> Task {
        Task::Accumulate {
            smoothing: self.smoothing,
            remat: self.plan.remat,
            last: false,
        }
    }

    /// Takes the step of this number, counted from one. Gives its score and its gradient norm.
    ///
    /// If the loss or a gradient is not finite, it fails with the weights as they were.
    pub fn step(&mut self, step: usize, examples: &[Example], rate: f64) -> Result<(Score, f64)> {
        let score = self.accumulate(step, examples)?;
        let norm = self
            .engine
            .run(self.update, &self.optimizer.feeds(step, rate)?)?[0]
            .to_scalar::<f32>()?;
        if !norm.is_finite() {
            let groups = split(examples, self.budget());
            return Err(self.diagnose(step, "gradient", &groups, score.targets));
        }
        Ok((score, norm.into()))
    }

    /// Adds to each parameter's gradient that of the mean loss over all the examples' targets.
    pub fn accumulate(&mut self, step: usize, examples: &[Example]) -> Result<Score> {
        let (mut total, step_targets) = (Score::default(), examples.iter().map(targets).sum());
        for group in split(examples, self.budget()) {
            let (program, feeds) = self.prepare(self.accumulation(), step, &group, step_targets)?;
            let score = score(&group, &self.engine.run(program, &feeds)?)?;
            if !score.loss.is_finite() {
                return Err(self.diagnose(step, "loss", &[group], step_targets));
            }
            total += score;
        }
        Ok(total)
    }

    pub fn evaluate(&mut self, examples: &[Example]) -> Result<Score> {
        (self.engine).evaluate(examples, self.plan.micro_batch_tokens, self.smoothing)
    }

    fn prepare(
        &mut self,
        task: Task,
        step: usize,
        group: &[&Example],
        step_targets: usize,
    ) -> Result<(Program, Feeds)> {
        let step_key = random::key(&[self.seed, step as u64]);
        let (program, mut feeds) = self.engine.prepare(task, group, step_key)?;
        feeds.insert(
            LOSS_WEIGHT,
            Tensor::new((step_targets as f32).recip(), &Device::Cpu)?,
        );
        Ok((program, feeds))
    }

    /// Runs micro-batches again, watching each op, to say where a NaN or an infinity began.
    fn diagnose(
        &mut self,
        step: usize,
        what: &str,
        groups: &[Vec<&Example>],
        step_targets: usize,
    ) -> anyhow::Error {
        let mut watch = |group: &[&Example]| {
            let (program, feeds) = self.prepare(self.accumulation(), step, group, step_targets)?;
            self.engine.backend.run(program, &feeds, Probe::NonFinite)
        };
        let found = groups
            .iter()
            .find_map(|group| Some((group.clone(), watch(group).err()?)));
        let (rows, cause) = match found {
            Some((group, error)) => match error.downcast::<NonFinite>() {
                Ok(first) => (group, first.to_string()),
                Err(other) => return other,
            },
            None => (groups.concat(), "the gradient's norm overflowed".into()),
        };
        let rows: Vec<String> = rows
            .iter()
            .map(|example| example.origin.to_string())
            .collect();
        anyhow!(
            "step {step} stopped before its update, because its {what} is not finite: {cause}, on \
             the rows {}. If the loss was rising, lower learning_rate; at the first step, the \
             model's own weights are at fault",
            rows.join(", ")
        )
    }
}

/// What a program's outputs say of its micro-batch.
pub fn score(group: &[&Example], outputs: &[Tensor]) -> Result<Score> {
    let (loss, correct) = (
        outputs[0].to_scalar::<f32>()?.into(),
        outputs[1].to_scalar::<f32>()?.into(),
    );
    Ok(Score {
        loss,
        correct,
        targets: group.iter().map(|example| targets(example)).sum(),
    })
}
