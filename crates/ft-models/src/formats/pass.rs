//! The pass that makes matmuls and the head's loss read quantised weights.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::format::{MatmulTerm, WeightFormat};
use ft_graph::{
    Builder, Composite, Graph, Node, Op, Sharding, Value, ops::FusedMatmul, passes::prune,
};

/// A parameter, as [`apply_formats`] needs to know it.
pub struct FormattedWeight<'a> {
    pub name: &'a str,
    pub format: &'a dyn WeightFormat,
    pub logical: Sharding,
    pub trainable: bool,
}

/// Rewrites the readers of these weights for their formats. The graph must be fused, and its
/// weights not yet replaced by FSDP's shards.
pub fn apply_formats<'a>(
    mut graph: Graph,
    weights: impl Iterator<Item = FormattedWeight<'a>>,
) -> Result<Graph> {
    let mut by_name: HashMap<_, _> = weights.map(|weight| (weight.name, weight)).collect();
    let weights = (graph.state.iter())
        .filter_map(|input| Some((input.value, by_name.remove(&*input.name)?)))
        .collect();
    let nodes = std::mem::take(&mut graph.nodes);
    let mut pass = FormatPass {
        g: Builder::extending(graph),
        weights,
        operands: HashMap::new(),
    };
    for node in nodes {
        // Operands are made again in each stage, so that they are not saved for the backward pass.
        // Quantising a trainable weight costs too much for that, unless FSDP gathers it again anyway.
        if node.origin.stage() != pass.g.origin.stage() {
            let is_whole = !pass.g.graph.mesh.has_fsdp();
            (pass.operands).retain(|weight, _| is_whole && pass.weights[weight].trainable);
        }
        pass.g.origin = node.origin.clone();
        pass.visit(node)?;
    }
    prune(&mut pass.g.graph);
    pass.g.finish()
}

struct FormatPass<'a> {
    g: Builder,
    /// The parameters, by the graph's dense value for each.
    weights: HashMap<Value, FormattedWeight<'a>>,
    operands: HashMap<Value, Vec<Value>>,
}

impl FormatPass<'_> {
    /// The operands that stand for a value, which are none unless it is a quantised weight.
    fn operands(&mut self, value: Value) -> Vec<Value> {
        let Some(FormattedWeight {
            name,
            format,
            logical,
            ..
        }) = self.weights.get(&value)
        else {
            return Vec::new();
        };
        let emit = || {
            let tensors = format.tensors(name, logical).into_iter();
            let tensors = Vec::from_iter(
                tensors.map(|it| self.g.state(&it.name, it.sharding.partition_shape())),
            );
            format.operands(&mut self.g, logical, &tensors)
        };
        self.operands.entry(value).or_insert_with(emit).clone()
    }

    fn visit(&mut self, mut node: Node) -> Result<()> {
        if let Some(op) = node.op.as_matmul() {
            return self.matmul(op.clone(), node);
        }
        if let Some(Composite::LinearCrossEntropy(_) | Composite::VocabParallelLogProbs(_)) =
            node.op.composite()
        {
            let (operands, mut end) = (self.operands(node.inputs[1]), node.inputs.len());
            if let Op::Backward(backward) = &mut node.op {
                end = backward.arity;
                backward.arity += operands.len();
            }
            node.inputs.splice(end..end, operands);
        }
        self.g.graph.nodes.push(node);
        Ok(())
    }

    /// Turns a sum of matmuls into a chain: its dense terms together, then each quantised term,
    /// which adds to the result so far.
    fn matmul(&mut self, op: FusedMatmul, node: Node) -> Result<()> {
        let terms = node.inputs.as_chunks::<2>().0.iter().zip(&op.transposed);
        let (dense, quantized): (Vec<_>, Vec<_>) =
            terms.partition(|([_, right], _)| self.operands(*right).is_empty());
        if quantized.is_empty() {
            self.g.graph.nodes.push(node);
            return Ok(());
        }
        let mut addend = node.inputs.get(op.operand_count()).copied();
        if !dense.is_empty() {
            let (operands, transposed): (Vec<[Value; 2]>, _) = dense
                .into_iter()
                .map(|(&pair, &transposed)| (pair, transposed))
                .unzip();
            let inputs = [operands.as_flattened(), addend.as_slice()].concat();
            addend = Some(self.g.apply(FusedMatmul { transposed, ..op }, &inputs));
        }
        for (&[x, weight], &[is_x_transposed, transposed]) in quantized {
            ensure!(!is_x_transposed, "{node} cannot read a quantised weight");
            // A format's matmul takes no factor.
            let x = match op.scale == 1.0 {
                true => x,
                false => self.g.scale(x, op.scale),
            };
            let (operands, weight) = (self.operands(weight), &self.weights[&weight]);
            let term = MatmulTerm {
                x,
                transposed,
                addend,
                precision: op.precision,
                dtype: op.dtype,
            };
            addend = Some((weight.format).matmul(&mut self.g, &weight.logical, &operands, term));
        }
        if let Some(last) = self.g.graph.nodes.last_mut() {
            last.outputs = node.outputs;
        }
        Ok(())
    }
}
