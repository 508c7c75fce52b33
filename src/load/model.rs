use std::sync::Arc;

use super::method::Precision;
use ft_data::LabelMap;
use ft_graph::{Mesh, Sharding};
use ft_models::{
    Decoder,
    formats::Dense,
    nn::{Method, Parameter},
};
use ft_runtime::backend::Buckets;

/// Whether a model is loaded to be trained, and so needs gradients, or only to be run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    Generation,
}

/// A model's layers, and how this run trains and shards them. It holds no weights.
pub struct Model {
    pub decoder: Decoder,
    pub method: Method,
    pub precision: Precision,
    /// What the outputs of a classifier's score head stand for.
    pub labels: Option<LabelMap>,
    /// The largest number of image tokens in one example of the data.
    pub most_image_tokens: usize,
    pub mesh: Mesh,
    /// The token counts that batches are padded to, since each count is a separately compiled
    /// program.
    pub buckets: Buckets,
}

impl Model {
    /// How a parameter and its gradient are sharded over the mesh.
    pub fn sharding(&self, parameter: &Parameter) -> Sharding {
        parameter.sharding(self.mesh)
    }

    /// Holds these weights, and multiplies by them, unquantised.
    pub fn keep_dense(&mut self, weights: &[String]) {
        let parameters = self.decoder.parameters.iter_mut();
        parameters
            .filter(|it| weights.contains(&it.name))
            .for_each(|it| it.format = Arc::new(Dense));
    }

    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.decoder
            .parameters
            .iter()
            .filter(|parameter| parameter.trainable)
    }

    /// The parameters that a run saves: the trainable ones, and those that would train if their
    /// part of the model were not frozen.
    pub fn saved(&self) -> impl Iterator<Item = &Parameter> {
        let parameters = self.decoder.parameters.iter();
        parameters.filter(|parameter| parameter.saved)
    }
}
