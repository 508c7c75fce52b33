//! Rewrites a program into the form that the GPU's kernels take.

use std::collections::HashMap;

use anyhow::Result;

use ft_graph::{
    Builder, Composite, Graph, Node, Op, Primitive, Shape, Value,
    passes::{PackedWeight, WeightPacker, fuse_norms, merge_projections, prune, schedule},
};

pub struct PreparedGraph {
    pub graph: Graph,
    /// The packed weights that the graph reads as state, and that the backend must build.
    pub packed_weights: Vec<PackedWeight>,
    /// For each f32 LM head, its bf16 copy. The node keeps the f32 weight as its input, because
    /// that decides the gradient's dtype.
    pub bf16_heads: HashMap<Value, Value>,
}

pub fn prepare(graph: Graph) -> Result<PreparedGraph> {
    let graph = fuse_norms(schedule(graph));
    let mut packer = WeightPacker::new(&graph);
    let mut graph = merge_projections(graph, &mut packer);

    let nodes = std::mem::take(&mut graph.nodes);
    let mut g = Builder::extending(graph);
    for node in nodes {
        let mut node = cast_matmul_operands(&mut g, &mut packer, node);
        shrink_unread_table(&mut g, &mut node);
        g.graph.nodes.push(node);
    }
    prune(&mut g.graph);

    let mut g = Builder::extending(g.graph);
    let heads = g.graph.nodes.iter().filter(|node| is_lm_head(node));
    let heads: Vec<_> = heads
        .map(|node| (node.inputs[1], g.dtype(node.inputs[0])))
        .collect();
    let rounded = |(weight, dtype)| Some((weight, packer.bf16_copy(&mut g, weight, dtype)?));
    let bf16_heads = heads.into_iter().filter_map(rounded).collect();
    let graph = g.finish()?;
    Ok(PreparedGraph {
        packed_weights: packer.used_by(&graph),
        graph,
        bf16_heads,
    })
}

pub fn is_lm_head(node: &Node) -> bool {
    matches!(
        node.op.composite(),
        Some(
            Composite::LinearCrossEntropy(_)
                | Composite::LinearDivergence(_)
                | Composite::VocabParallelLogProbs(_)
        )
    )
}

/// Casts a matmul's operands to its precision, since cuBLASLt needs both in one dtype. An f32
/// weight is replaced by its persistent bf16 copy, and any other operand gets a `Convert` node.
fn cast_matmul_operands(g: &mut Builder, packer: &mut WeightPacker, mut node: Node) -> Node {
    g.origin = node.origin.clone();
    if let Some(op) = node.op.as_matmul() {
        let (precision, factors) = (op.precision, op.operand_count());
        for factor in &mut node.inputs[..factors] {
            *factor = (packer.bf16_copy(g, *factor, precision))
                .unwrap_or_else(|| g.convert(*factor, precision));
        }
    } else if let Op::Primitive(Primitive::Convert(dtype)) = node.op
        && let Some(rounded) = packer.bf16_copy(g, node.inputs[0], dtype)
    {
        (node.op, node.inputs) = (Op::Primitive(Primitive::Detach), vec![rounded]);
    }
    node
}

/// An embedding's backward op takes only the table's shape. Under FSDP it is given a table of zeros,
/// which would take the time and the memory of a real one. So it gets a broadcast row instead.
fn shrink_unread_table(g: &mut Builder, node: &mut Node) {
    if matches!(&node.op, Op::Backward(op) if matches!(op.forward, Composite::EmbeddingLookup(_)))
        && g.dims(node.inputs[0])[0] > 1
        && !g.graph.state.iter().any(|it| it.value == node.inputs[0])
    {
        let (dims, dtype) = (g.dims(node.inputs[0]), g.dtype(node.inputs[0]));
        let row = g.fill(Shape::new(dtype, [1, dims[1]]), 0.0);
        node.inputs[0] = g.broadcast(row, &dims);
    }
}
