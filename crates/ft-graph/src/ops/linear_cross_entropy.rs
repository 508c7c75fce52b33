use anyhow::Result;

use super::{
    QuantizedMatmul, VocabParallelLogProbs,
    definition::{Definition, Gradient, expect_at_least, unpack},
};
use crate::graph::{
    Builder, CollectiveKind, LocalValue, Operator, Placement, Primitive, Shape, Value,
};

/// `(hidden, weight, targets)`: the LM head fused with cross-entropy, so that a kernel never
/// materialises the full logits. Returns the summed loss, and the number of rows whose target has
/// the largest logit. An int8 copy of the weight may follow, as for [`VocabParallelLogProbs`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearCrossEntropy {
    /// Gemma 2's cap on the logits: `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f32>,
    /// Label smoothing: the share of each target's probability that is spread over the vocabulary.
    pub smoothing: f32,
}

impl LinearCrossEntropy {
    /// The target that masks a row out of the loss, like torch's `ignore_index`.
    pub const IGNORED: u32 = VocabParallelLogProbs::IGNORED;

    /// The op for one partition of a head whose full vocabulary has this size.
    pub fn vocab_parallel(self, vocabulary: usize) -> VocabParallelLogProbs {
        VocabParallelLogProbs {
            soft_cap: self.soft_cap,
            smoothing: self.smoothing,
            vocabulary,
            moments: false,
            saves_weighted_rows: false,
        }
    }
}

impl<O: Operator + From<VocabParallelLogProbs> + From<QuantizedMatmul>> Definition<O>
    for LinearCrossEntropy
{
    fn name(&self) -> &'static str {
        "LinearCrossEntropy"
    }

    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        let (operands, quantized) = expect_at_least(inputs)?;
        VocabParallelLogProbs::check_shapes(operands, quantized)?;
        Ok(vec![Shape::scalar(), Shape::scalar()])
    }

    fn decompose(&self, g: &mut Builder<O>, inputs: &[Value]) -> Vec<Value> {
        let vocabulary = g.dims(inputs[1])[0];
        let ids = g.primitive(Primitive::Iota(vocabulary), &[]);
        let op = self.vocab_parallel(vocabulary);
        let logits = op.logits(g, unpack(inputs), &inputs[3..], ids, None);
        let statistics = op.statistics(g, logits);
        VocabParallelLogProbs::loss_and_correct(g, statistics, inputs[2])
    }

    fn gradient(&self) -> Gradient<O> {
        Gradient::WithForward
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn shard(&self, g: &mut Builder<O>, inputs: &[LocalValue]) -> Option<Vec<LocalValue>> {
        let [hidden, weight, targets] = unpack(inputs);
        let (partition, first) = weight.placement.sharded_on(0)?;
        LocalValue::all_replicated(&[hidden, targets]).then(|| {
            let partition = self.vocab_parallel(partition.length);
            let own = g.apply(
                partition,
                &[hidden.value, weight.value, targets.value, first],
            );
            let all = g.collective(CollectiveKind::AllGather, g.graph.mesh.tensor_group(), own);
            let loss_and_correct =
                VocabParallelLogProbs::combine(g, all, targets.value).into_iter();
            loss_and_correct
                .map(|total| Placement::Replicate.of(total))
                .collect()
        })
    }
}
