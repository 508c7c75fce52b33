//! The program that ends a training step: the gradient norm, clipping, and each parameter's update.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::Optimizer;
use crate::nn::Parameter;
use ft_graph::{
    Builder, Feeds, Graph, Mesh, ProcessGroup, Shape, Unary, Value,
    ops::{GlobalNorm, StepOperands},
};

/// The feed that holds [`Optimizer::scalars`].
const SCALARS: &str = "schedule";

/// The name of the state in which micro-batches accumulate a parameter's gradient.
pub fn gradient_name(parameter: &Parameter) -> String {
    format!("{}:gradient", parameter.name)
}

/// An optimiser, with gradient clipping by the global norm.
pub struct OptimizerStep {
    pub optimizer: Box<dyn Optimizer>,
    /// A gradient with a larger norm is scaled down to this norm. `None` turns clipping off.
    pub max_grad_norm: Option<f64>,
}

impl OptimizerStep {
    /// The bytes that the optimiser's slots for these parameters take on each rank.
    pub fn state_bytes<'a>(
        &self,
        trainable: impl Iterator<Item = &'a Parameter>,
        mesh: Mesh,
    ) -> usize {
        let slots = trainable.flat_map(|parameter| self.optimizer.slots(parameter, mesh));
        slots.map(|slot| slot.sharding.local().bytes()).sum()
    }

    /// The name, the shape on one rank and the initial value of all the state that a step needs
    /// for a parameter beside its weight: the gradient, and then each slot.
    pub fn initial_state(&self, parameter: &Parameter, mesh: Mesh) -> Vec<(String, Shape, f64)> {
        let gradient = (
            gradient_name(parameter),
            parameter.sharding(mesh).local(),
            0.0,
        );
        let slots = self.optimizer.slots(parameter, mesh).into_iter();
        let slots = slots.map(|slot| (slot.name, slot.sharding.local(), slot.initial));
        [gradient].into_iter().chain(slots).collect()
    }

    /// The program that applies the accumulated gradients and zeroes them. Its output is the
    /// gradient norm before clipping. If that is not finite, no weight and no slot changes.
    pub fn graph<'a>(
        &self,
        trainable: impl Iterator<Item = &'a Parameter>,
        mesh: Mesh,
    ) -> Result<Graph> {
        let mut g = Builder::default();
        g.graph.mesh = mesh;
        let mut by_replicas: BTreeMap<usize, Vec<Value>> = BTreeMap::new();
        let mut states = Vec::new();
        for parameter in trainable {
            let sharding = parameter.sharding(mesh);
            let gradient = g.state(&gradient_name(parameter), sharding.local());
            let slots = self.optimizer.slots(parameter, mesh).into_iter();
            let slots =
                Vec::from_iter(slots.map(|slot| g.state(&slot.name, slot.sharding.local())));
            let weight = g.state(&parameter.name, sharding.local());
            by_replicas
                .entry(sharding.copies().size)
                .or_default()
                .push(gradient);
            states.push((parameter, weight, gradient, slots));
        }
        let norm = g.module("optimizer", |g| global_norm(g, &by_replicas));
        let clip = g.module("optimizer", |g| self.clip_coefficient(g, norm));
        let scalar_count = self.optimizer.scalars(1, 0.0).len();
        let scalars = g.feed(SCALARS, Shape::new(DType::F32, [scalar_count]));
        for (parameter, weight, gradient, slots) in states {
            let operands = StepOperands {
                weight,
                gradient,
                slots: &slots,
                clip,
                scalars,
            };
            let updated = g.module(parameter.module(), |g| {
                self.optimizer.update(g, parameter, operands)
            });
            for (old, new) in [weight, gradient].into_iter().chain(slots).zip(updated) {
                g.update(old, new);
            }
        }
        g.graph.outputs.push(norm);
        g.finish()
    }

    /// The factor by which torch's `clip_grad_norm_` scales the gradient. An infinite norm gives
    /// zero and a NaN gives NaN, and either makes the optimiser skip the step.
    fn clip_coefficient(&self, g: &mut Builder, norm: Value) -> Value {
        let limit = g.constant(norm, self.max_grad_norm.unwrap_or(f32::MAX.into()));
        let padded = g.shift(norm, 1e-6);
        let ratio = g.div(limit, padded);
        let one = g.constant(norm, 1.0);
        let within_limit = g.less(one, ratio);
        g.select(within_limit, one, ratio)
    }

    /// The feeds of [`Self::graph`] for a step, which counts from one.
    pub fn feeds(&self, step: usize, learning_rate: f64) -> Result<Feeds> {
        let scalars = self.optimizer.scalars(step, learning_rate);
        Ok(Feeds::from([(
            SCALARS,
            Tensor::new(scalars, &Device::Cpu)?,
        )]))
    }
}

/// The L2 norm of the whole model's gradient. This rank's shards are grouped by the number of
/// tensor-parallel ranks that hold each, so that a replicated shard is counted once.
fn global_norm(g: &mut Builder, by_replicas: &BTreeMap<usize, Vec<Value>>) -> Value {
    let group = ProcessGroup::all(g.graph.mesh.ranks());
    if let Some(gradients) = by_replicas.get(&1).filter(|_| group.size == 1) {
        return g.apply(GlobalNorm, gradients);
    }
    let mut own = g.fill(Shape::scalar(), 0.0);
    for (&replicas, gradients) in by_replicas {
        let norm = g.apply(GlobalNorm, gradients);
        let square = g.mul(norm, norm);
        let share = g.scale(square, 1.0 / replicas as f64);
        own = g.add(own, share);
    }
    let total = g.all_reduce(group, own);
    g.unary(Unary::Sqrt, total)
}
