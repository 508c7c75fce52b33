//! A further model on an engine's backend, which shares the first model's base weights.

use std::collections::HashSet;

use anyhow::Result;
use candle_core::Tensor;

use super::{
    programs,
    sharded_state::{self, FsdpWeights},
};
use crate::load::Model;
use ft_graph::{Feeds, Graph};
use ft_runtime::backend::{Backend, Probe};

/// A model whose weights do not change. The tensors that it does not share are held under names
/// of their own.
pub struct Adapter {
    pub model: Model,
    index: usize,
    /// The names that the model's graphs give those tensors.
    own: HashSet<String>,
}

impl Adapter {
    /// Moves the `own` tensors to the backend, and gathers those that data parallelism shards.
    pub fn load(
        backend: &mut dyn Backend,
        index: usize,
        model: Model,
        own: Vec<(String, Tensor)>,
    ) -> Result<Self> {
        let gathered = sharded_state::gathered_weights(&model, FsdpWeights::Resharded);
        let names = (own.iter().map(|it| &it.0)).chain(gathered.iter().map(|it| &it.0));
        let adapter = Self {
            model,
            index,
            own: names.cloned().collect(),
        };
        for (name, tensor) in own {
            backend.put(&adapter.own_name(&name), tensor)?;
        }
        for (name, shape) in &gathered {
            backend.put_zeros(&adapter.own_name(name), shape)?;
        }
        if !gathered.is_empty() {
            let mut graph = programs::gather_graph(&adapter.model, FsdpWeights::Resharded)?;
            adapter.rename_state(&mut graph);
            let program = backend.compile(graph)?;
            backend.run(program, &Feeds::new(), Probe::None)?;
        }
        Ok(adapter)
    }

    /// Makes one of the model's graphs read the model's own tensors.
    pub fn rename_state(&self, graph: &mut Graph) {
        for input in (graph.state.iter_mut()).filter(|input| self.own.contains(&*input.name)) {
            input.name = self.own_name(&input.name).into();
        }
    }

    fn own_name(&self, name: &str) -> String {
        format!("{name}:adapter {}", self.index)
    }
}
