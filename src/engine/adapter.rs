//! Further models on an engine's backend, which share the first model's base weights.

use std::collections::HashSet;

use anyhow::Result;
use candle_core::Tensor;

use super::{
    programs,
    sharded_state::{self, FsdpWeights},
};
use crate::load::Model;
use ft_graph::{Feeds, Graph, Shape};
use ft_runtime::backend::{Backend, Probe, Program};

/// A served model whose weights do not change.
pub struct Adapter {
    pub model: Model,
    pub state: OwnState,
}

impl Adapter {
    /// Moves the `own` tensors to the backend, and gathers those that data parallelism shards.
    pub fn load(
        backend: &mut dyn Backend,
        index: usize,
        model: Model,
        own: Vec<(String, Tensor)>,
    ) -> Result<Self> {
        let (suffix, fsdp) = (format!("adapter {index}"), FsdpWeights::Resharded);
        let gathered = sharded_state::gathered_weights(&model, fsdp);
        let state = OwnState::load(backend, suffix, &model, fsdp, own, gathered)?;
        Ok(Self { model, state })
    }
}

/// The tensors that a model does not share, which are held under names of their own.
pub struct OwnState {
    suffix: String,
    /// The names that the model's graphs give those tensors.
    names: HashSet<String>,
    /// The program that fills the gathered state from the shards, if there is any.
    gather: Option<Program>,
}

impl OwnState {
    /// Moves the `own` tensors to the backend, and fills the `gathered` state from their shards.
    pub fn load(
        backend: &mut dyn Backend,
        suffix: String,
        model: &Model,
        fsdp: FsdpWeights,
        own: Vec<(String, Tensor)>,
        gathered: Vec<(String, Shape)>,
    ) -> Result<Self> {
        let names = (own.iter().map(|it| &it.0)).chain(gathered.iter().map(|it| &it.0));
        let mut state = Self {
            suffix,
            names: names.cloned().collect(),
            gather: None,
        };
        for (name, tensor) in own {
            backend.put(&state.own_name(&name), tensor)?;
        }
        for (name, shape) in &gathered {
            backend.put_zeros(&state.own_name(name), shape)?;
        }
        if !gathered.is_empty() {
            let mut graph = programs::gather_graph(model, fsdp)?;
            state.rename(&mut graph);
            state.gather = Some(backend.compile(graph)?);
        }
        state.gather(backend)?;
        Ok(state)
    }

    /// Brings the gathered state up to date with the shards. Every rank must call it.
    pub fn gather(&self, backend: &mut dyn Backend) -> Result<()> {
        let run = |program| backend.run(program, &Feeds::new(), Probe::None);
        self.gather.map(run).transpose().map(drop)
    }

    /// Makes one of the model's graphs read the model's own tensors.
    pub fn rename(&self, graph: &mut Graph) {
        for input in (graph.state.iter_mut()).filter(|input| self.names.contains(&*input.name)) {
            input.name = self.own_name(&input.name).into();
        }
    }

    pub fn own_name(&self, name: &str) -> String {
        format!("{name}:{}", self.suffix)
    }
}
