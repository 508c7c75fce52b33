//! The scratch memory that CPU kernels use in addition to the planned buffers.

use super::{lower::CpuLowering, operand::float};
use crate::kernels::cpu::{
    attention, gated_delta_rule, int8, linear_cross_entropy, linear_divergence, matmul,
};
use ft_graph::{
    Composite, Graph, Op, Primitive,
    ops::{Attention, LinearCrossEntropy, PagedAttention},
};

/// Estimates a graph's scratch bytes. Each kind of kernel keeps the buffers of its largest call.
pub fn bytes(graph: &Graph, lowering: CpuLowering, threads: usize) -> usize {
    let [
        mut matmuls,
        mut attention,
        mut head,
        mut saved_softmax,
        mut messages,
        mut quantized,
        mut delta_rule,
    ] = [0; 7];
    for node in &graph.nodes {
        let op = match &node.op {
            Op::Primitive(Primitive::Collective(_)) => {
                // The transport holds copies of what it sends and of what it receives.
                let operands = node.inputs.iter().chain(&node.outputs);
                messages = messages.max(operands.map(|&x| graph.shape(x).bytes()).sum());
                continue;
            }
            Op::Primitive(_) => continue,
            Op::Composite(op) => op,
            Op::Backward(backward) => &backward.forward,
        };
        let first = graph.shape(node.inputs[0]);
        let (Ok((rows, columns)), Some(float)) = (first.matrix(), float(first.dtype)) else {
            continue;
        };
        if let Composite::FusedMatmul(op) = op {
            let (engine, transposed) = (lowering.engine(op.precision), op.transposed[0][0]);
            let (rows, depth) = if transposed {
                (columns, rows)
            } else {
                (rows, columns)
            };
            let left = (float, transposed);
            matmuls = matmuls.max(matmul::scratch_bytes(engine, left, rows, depth, threads));
        } else if let Composite::DequantizeMatmul(op) = op {
            let engine = lowering.engine(op.weight.dtype);
            matmuls = matmuls.max(matmul::scratch_bytes(
                engine,
                (float, false),
                rows,
                columns,
                threads,
            ));
        } else if let Composite::QuantizedMatmul(_) = op {
            quantized = quantized.max(int8::scratch_bytes(
                lowering.int8_engine(),
                rows,
                columns,
                threads,
            ));
        } else if let Composite::Attention(Attention { head_dim, .. }) = *op {
            attention = attention.max(attention::Attention::scratch_bytes(
                match node.op {
                    Op::Backward(_) => graph.shape(node.inputs[1]).dims[0],
                    _ => rows,
                },
                columns / head_dim,
                head_dim,
                threads,
            ));
        } else if let Composite::PagedAttention(PagedAttention(op)) = *op {
            // No sequence is longer than the cache or than the list of its rows.
            let [cached, listed] = [1, 4].map(|input| graph.shape(node.inputs[input]).dims[0]);
            attention = attention.max(attention::Attention::paged_scratch_bytes(
                cached.min(listed),
                columns / op.head_dim,
                op.head_dim,
                threads,
            ));
        } else if let (&Composite::GatedDeltaRule(op), Op::Backward(_)) = (op, &node.op) {
            let heads = graph.shape(node.inputs[1]).dims[1];
            let group = heads / op.heads(columns, heads);
            delta_rule = delta_rule.max(gated_delta_rule::scratch_bytes(op, rows, group, threads));
        } else if let Composite::LinearCrossEntropy(_) | Composite::VocabParallelLogProbs(_) = op {
            head = head.max(linear_cross_entropy::scratch_bytes(rows, columns, threads));
        } else if let Composite::LinearDivergence(op) = op {
            let width = columns + graph.shape(node.inputs[3]).dims[1];
            head = head.max(linear_divergence::scratch_bytes(
                rows,
                op.vocabulary,
                width,
                float,
            ));
        }
        if let Op::Backward(backward) = &node.op
            && let Composite::LinearCrossEntropy(LinearCrossEntropy { smoothing: 0.0, .. }) = op
            && backward.wanted.iter().any(|wanted| wanted.input == 1)
        {
            let vocabulary = graph.shape(node.inputs[1]).dims[0];
            saved_softmax = saved_softmax.max(linear_cross_entropy::saved_softmax_bytes(
                rows, vocabulary, float,
            ));
        }
    }
    matmuls + attention + head + saved_softmax + messages + quantized + delta_rule
}
