//! With `sync_ref_model` the reference model changes as the run goes on. Its weights are declared as
//! one more slot of the optimiser, so that the planner counts them and checkpoints keep them.

use anyhow::Result;
use candle_core::Tensor;

use ft_graph::{Builder, Mesh, Value, ops::StepOperands};
use ft_models::{
    nn::Parameter,
    optim::{Optimizer, SavedState, StateSlot},
};

/// What follows a colon in the name of the reference model's copy of a tensor.
pub const REFERENCE_SUFFIX: &str = "reference";

/// An optimiser with a last slot that it never updates.
pub struct WithReferenceSlot(pub Box<dyn Optimizer>);

fn slot(parameter: &Parameter, mesh: Mesh) -> StateSlot {
    StateSlot {
        name: format!("{}:{REFERENCE_SUFFIX}", parameter.name),
        sharding: parameter.sharding(mesh),
        initial: 0.0,
    }
}

impl Optimizer for WithReferenceSlot {
    fn slots(&self, parameter: &Parameter, mesh: Mesh) -> Vec<StateSlot> {
        [self.0.slots(parameter, mesh), vec![slot(parameter, mesh)]].concat()
    }

    fn scalars(&self, step: usize, learning_rate: f64) -> Vec<f32> {
        self.0.scalars(step, learning_rate)
    }

    fn update(
        &self,
        g: &mut Builder,
        parameter: &Parameter,
        operands: StepOperands<Value>,
    ) -> Vec<Value> {
        let slots = &operands.slots[..operands.slots.len() - 1];
        (self.0).update(g, parameter, StepOperands { slots, ..operands })
    }

    fn restore(
        &self,
        parameter: &Parameter,
        mesh: Mesh,
        rank: usize,
        saved: &dyn SavedState,
    ) -> Result<Vec<Tensor>> {
        let (mut slots, own) = (
            self.0.restore(parameter, mesh, rank, saved)?,
            slot(parameter, mesh),
        );
        slots.push(saved.shard(&own.name, &own.sharding, rank)?);
        Ok(slots)
    }
}
