use std::sync::Arc;

use super::method::Precision;
use ft_data::LabelMap;
use ft_graph::{Input, Mesh, Sharding};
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
    /// The models that this one is distilled from. They share its backend and its mesh.
    pub teachers: Vec<Teacher>,
}

/// A frozen model that another one learns from.
pub struct Teacher {
    /// Its Hub id or folder.
    pub name: String,
    /// The values of the column `teacher_id` that pick it. There are none if it teaches every row.
    pub ids: Vec<String>,
    /// Its index among the teachers.
    pub index: usize,
    pub model: Model,
}

impl Teacher {
    pub fn parameter_count(&self) -> usize {
        let parameters = self.model.decoder.parameters.iter();
        parameters.map(|it| it.shape.elements()).sum()
    }

    /// The name under which the backend holds one of the teacher's tensors. It has a prefix and no
    /// suffix, so that names which are derived from it, as those of gathered weights are, have one too.
    pub fn own_name(&self, name: &str) -> String {
        format!("teacher {}:{name}", self.index)
    }

    /// Makes these inputs of a graph the teacher's tensors.
    pub fn rename(&self, state: &mut [Input]) {
        (state.iter_mut()).for_each(|input| input.name = self.own_name(&input.name).into());
    }
}

impl Model {
    /// How a parameter and its gradient are sharded over the mesh.
    pub fn sharding(&self, parameter: &Parameter) -> Sharding {
        parameter.sharding(self.mesh)
    }

    /// The teachers' parameters, each with the name under which the backend holds it.
    pub fn teacher_parameters(&self) -> impl Iterator<Item = (String, &Parameter)> {
        self.teachers.iter().flat_map(|teacher| {
            let parameters = teacher.model.decoder.parameters.iter();
            parameters.map(|it| (teacher.own_name(&it.name), it))
        })
    }

    /// The teacher with the most parameters, if there is any.
    pub fn largest_teacher(&self) -> Option<&Teacher> {
        self.teachers.iter().max_by_key(|it| it.parameter_count())
    }

    /// The positions that the RoPE tables of the model and of its teachers must have, for sequences
    /// of up to `longest` tokens.
    pub fn positions_for(&self, longest: usize) -> usize {
        let own = longest + self.decoder.config.position_offset(longest);
        let teachers = self.teachers.iter();
        (teachers.map(|it| it.model.positions_for(longest))).fold(own, usize::max)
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
