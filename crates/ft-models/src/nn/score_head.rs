//! The head of a sequence classifier or a reward model, as in transformers'
//! `*ForSequenceClassification`.

use super::{Linear, LmHead, ParameterRole, Scope};

/// Declares a head whose logits are one score for each label. It has no bias and no soft cap, and
/// it is too small to shard, quantise or adapt, so its weight is not declared as a linear layer's.
pub fn score_head(mut scope: Scope, hidden_size: usize, num_labels: usize) -> LmHead {
    let dims = [num_labels, hidden_size];
    let weight = scope.declare("weight", &dims, ParameterRole::Projection);
    LmHead::plain(Linear::with_weight(scope, weight))
}
