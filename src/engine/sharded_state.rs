//! What a rank holds beside its shards: the weights that it keeps gathered, and the gradients that it
//! has not reduced yet.

use std::collections::BTreeMap;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use crate::load::Model;
use ft_graph::{
    Shape, Sharding,
    passes::{ShardedWeight, local_sum},
};
use ft_models::{
    nn::{Parameter, ParameterRole},
    optim::gradient_name,
};

/// What FSDP does with a weight that it has all-gathered. It changes memory and traffic, and no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FsdpWeights {
    /// Frees it after each block's forward and backward pass.
    Resharded,
    /// Keeps it until the weight changes.
    Kept,
}

/// The tensors of the parameters of the model and of its teachers by name, of which those that
/// `is_stale` picks are gathered anew.
pub fn weights(
    model: &Model,
    fsdp: FsdpWeights,
    is_stale: impl Fn(&Parameter) -> bool + Copy,
) -> BTreeMap<String, ShardedWeight> {
    let mut weights = BTreeMap::new();
    for parameter in &model.decoder.parameters {
        use ParameterRole::{Embedding, Linear, LoraA, LoraB};
        // These matrices are rounded to the compute dtype when they are used, so they travel in it.
        let is_rounded = matches!(parameter.role, Linear | Embedding | LoraA | LoraB);
        for tensor in parameter.tensors(model.mesh) {
            let dtype = match tensor.sharding.whole.dtype {
                DType::F32 if is_rounded && tensor.name == parameter.name => {
                    model.precision.compute
                }
                stored => stored,
            };
            let weight = ShardedWeight {
                sharding: tensor.sharding,
                dtype,
                keeps_whole: fsdp == FsdpWeights::Kept,
                is_stale: is_stale(parameter),
            };
            weights.insert(tensor.name, weight);
        }
    }
    for teacher in &model.teachers {
        let own = self::weights(&teacher.model, fsdp, is_stale).into_iter();
        weights.extend(own.map(|(name, it)| (teacher.own_name(&name), it)));
    }
    weights
}

/// The sharding of each trainable parameter's gradient, by the gradient's name.
pub fn gradients(model: &Model) -> BTreeMap<String, Sharding> {
    let named = |parameter| (gradient_name(parameter), model.sharding(parameter));
    model.trainable().map(named).collect()
}

/// The state that holds gathered weights.
pub fn gathered_weights(model: &Model, fsdp: FsdpWeights) -> Vec<(String, Shape)> {
    let weights = weights(model, fsdp, |_| false);
    weights
        .iter()
        .filter_map(|(name, it)| it.kept(name))
        .collect()
}

/// The part of [`gathered_weights`] that holds trainable ones.
pub fn gathered_trainable(model: &Model, fsdp: FsdpWeights) -> Vec<(String, Shape)> {
    let weights = weights(model, fsdp, |it| it.trainable);
    let trainable = weights.iter().filter(|(_, it)| it.is_stale);
    trainable.filter_map(|(name, it)| it.kept(name)).collect()
}

/// The state that holds gradients before the data axis has reduced them.
pub fn local_gradients(model: &Model) -> Vec<(String, Shape)> {
    let gradients = gradients(model);
    gradients
        .iter()
        .filter_map(|(name, it)| local_sum(name, it))
        .collect()
}
