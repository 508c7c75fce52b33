//! Picks the GPU kernels for each node.

use std::ops::Range;

use super::{
    operands::{cast, head, heads, matmuls, norm, vocab_parallel_head},
    recurrent,
    views::slice_view,
};
use crate::kernels::cuda::{
    Steps, View,
    attention::{self, MAX_HEAD_DIM},
    blockwise, causal_conv,
    elementwise::{self, Assignment, PrimitiveKind},
    gated_delta_rule,
    linear_cross_entropy::{self, HeadGradients},
    linear_divergence, norm, optimizer, paged_attention, quantized_matmul,
    rows::{self, Accumulator, IndexedRows},
    sample,
};
use ft_graph::{
    Backward, Binary, Compare, Composite, Graph, Node, Op, Primitive, Reduce, Shape, Unary,
    ops::{Dropout, EmbeddingLookup, Glu, Pool, QuantizeWeight, StepOperands},
};

/// A node with the device memory of its inputs `x` and outputs `y`. An output may alias an input.
pub struct PlacedNode<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub x: Vec<View>,
    pub y: Vec<View>,
    pub rank: usize,
    /// Whether the last input is a lazily zeroed running total, which must be treated as zeros and
    /// not read.
    pub overwrites_total: bool,
}

impl PlacedNode<'_> {
    /// Appends the node's steps, or returns `None` if it has no kernel. Transfers and optimiser
    /// updates are lowered in batches by the executable, not here.
    pub fn lower(&self, steps: &mut Steps) -> Option<()> {
        match &self.node.op {
            Op::Primitive(op) => self.primitive(op, steps),
            Op::Composite(op) => self.forward(op, steps),
            Op::Backward(op) => self.backward(op, steps),
        }
    }

    /// If the node is attention or its backward op, the operands and, for the backward op, the gradients.
    pub fn attention(&self) -> Option<(attention::Attention, Option<[View; 4]>)> {
        let &Composite::Attention(op) = self.node.op.composite()? else {
            return None;
        };
        let (x, y, gradients) = match &self.node.op {
            Op::Backward(backward) => {
                let (all, y) = (backward.split(&self.x), &self.y);
                (
                    all.inputs,
                    all.outputs,
                    Some([*all.cotangent, y[0], y[1], y[2]]),
                )
            }
            _ => (&self.x[..], &self.y[..], None),
        };
        let (&[q, k, v, spans], &[out, lse]) = (x.first_chunk()?, y.first_chunk()?);
        let operands = attention::Attention {
            op,
            q,
            k,
            v,
            spans,
            out,
            lse,
        };
        (op.head_dim <= MAX_HEAD_DIM).then_some((operands, gradients))
    }

    fn shape(&self, input: usize) -> &Shape {
        self.graph.shape(self.node.inputs[input])
    }

    fn primitive(&self, op: &Primitive, steps: &mut Steps) -> Option<()> {
        let (x, y) = (&self.x[..], self.y[0]);
        let is_real = |view: View| view.dtype.is_float();
        match *op {
            Primitive::Fill(_, 0.0) => elementwise::copy_or_zero(steps, None, y),
            Primitive::Convert(_) => elementwise::copy(steps, x[0], y),
            Primitive::Binary(Binary::Add) if is_real(y) => elementwise::assign(
                steps,
                &[Assignment {
                    from: Some(x[0]),
                    addend: Some(x[1]).filter(|_| !self.overwrites_total),
                    to: y,
                }],
            ),
            Primitive::Binary(Binary::Mul) if is_real(y) => {
                elementwise::multiply(steps, x[0], Some(x[1]), 1.0, y)
            }
            Primitive::Reduce(Reduce::Sum, 0) if is_real(y) && self.shape(0).dims.len() == 2 => {
                elementwise::sum_terms(steps, x[0], y)
            }
            Primitive::Scale(factor) if is_real(y) => {
                elementwise::multiply(steps, x[0], None, factor as f32, y)
            }
            Primitive::Slice {
                axis,
                start,
                length,
            } => {
                let from = part(x[0], self.shape(0), axis, start..start + length);
                elementwise::copy(steps, from, shaped_like(y, from));
            }
            Primitive::Concat { axis } => {
                let (whole, mut start) = (self.graph.shape(self.node.outputs[0]), 0);
                let copies = x.iter().enumerate().map(|(input, &from)| {
                    let end = start + self.shape(input).dims[axis];
                    let to = part(y, whole, axis, start..end);
                    start = end;
                    (shaped_like(from, to), to)
                });
                elementwise::copy_all(steps, copies);
            }
            Primitive::Gather if is_real(y) => rows::gather(
                steps,
                IndexedRows {
                    rows: y,
                    table: x[0],
                    ids: x[1],
                    scale: 1.0,
                },
            ),
            Primitive::Scatter if is_real(y) => {
                elementwise::copy(steps, x[0], y);
                rows::scatter(
                    steps,
                    IndexedRows {
                        rows: x[2],
                        table: y,
                        ids: x[1],
                        scale: 1.0,
                    },
                );
            }
            Primitive::Broadcast(_) => {
                let from = match x[0].rows {
                    1 => View { stride: 0, ..x[0] },
                    rows => (rows == y.rows).then_some(x[0])?,
                };
                elementwise::primitive(
                    steps,
                    if from.columns == 1 {
                        PrimitiveKind::First
                    } else {
                        PrimitiveKind::Same
                    },
                    0.0,
                    &[from],
                    y,
                );
            }
            _ => {
                let (function, number) = self.elementwise(op)?;
                elementwise::primitive(steps, function, number, x, y);
            }
        }
        Some(())
    }

    fn elementwise(&self, op: &Primitive) -> Option<(PrimitiveKind, f64)> {
        let function = match *op {
            Primitive::Fill(_, number) => return Some((PrimitiveKind::Fill, number)),
            Primitive::Rank => return Some((PrimitiveKind::Fill, self.rank as f64)),
            Primitive::Scale(factor) => return Some((PrimitiveKind::Scale, factor)),
            Primitive::Reduce(reduce, axis) => {
                let dims = &self.shape(0).dims;
                let function = match (reduce, dims.len() - axis) {
                    (Reduce::Sum, 1) => PrimitiveKind::RowSum,
                    (Reduce::Max, 1) => PrimitiveKind::RowMax,
                    (Reduce::Sum, 2) if axis == 0 => PrimitiveKind::ColumnSum,
                    (Reduce::Max, 2) if axis == 0 => PrimitiveKind::ColumnMax,
                    _ => return None,
                };
                return Some((function, dims[axis] as f64));
            }
            Primitive::Uniform { salt, .. } if self.x.len() == 1 => {
                return Some((PrimitiveKind::Uniform, salt.into()));
            }
            Primitive::Transpose(..) if self.shape(0).dims.len() == 2 => PrimitiveKind::Transpose,
            Primitive::Iota(_) => PrimitiveKind::Iota,
            Primitive::Unary(Unary::Exp) => PrimitiveKind::Exp,
            Primitive::Unary(Unary::Log) => PrimitiveKind::Log,
            Primitive::Unary(Unary::Sqrt) => PrimitiveKind::Sqrt,
            Primitive::Unary(Unary::Tanh) => PrimitiveKind::Tanh,
            Primitive::Unary(Unary::Erf) => PrimitiveKind::Erf,
            Primitive::Unary(Unary::Abs) => PrimitiveKind::Abs,
            Primitive::Unary(Unary::Floor) => PrimitiveKind::Floor,
            Primitive::Binary(Binary::Add) => PrimitiveKind::Add,
            Primitive::Binary(Binary::Sub) => PrimitiveKind::Sub,
            Primitive::Binary(Binary::Mul) => PrimitiveKind::Mul,
            Primitive::Binary(Binary::Div) => PrimitiveKind::Div,
            Primitive::Compare(Compare::Equal) => PrimitiveKind::Equal,
            Primitive::Compare(Compare::Less) => PrimitiveKind::Less,
            Primitive::Select => PrimitiveKind::Select,
            _ => return None,
        };
        Some((function, 0.0))
    }

    fn forward(&self, op: &Composite, steps: &mut Steps) -> Option<()> {
        let (x, y) = (&self.x[..], &self.y[..]);
        match *op {
            Composite::FusedMatmul(ref op) => {
                let x = &x[..x.len() - usize::from(self.overwrites_total)];
                matmuls(op, x, y[0], steps)?;
            }
            Composite::RmsNorm(_)
            | Composite::RmsNormRope(_)
            | Composite::LayerNorm(_)
            | Composite::Rope(_) => norm::forward(steps, norm(op, x)?, None, y[0]),
            Composite::RmsNormAdd(_) => norm::forward(steps, norm(op, x)?, Some(x[2]), y[0]),
            Composite::Activation(function) | Composite::Glu(Glu(function)) => {
                elementwise::activation(steps, function, x, y[0], &[])
            }
            Composite::Attention(_) => attention::forward(steps, self.attention()?.0),
            Composite::PagedAttention(op) if op.0.head_dim > MAX_HEAD_DIM => return None,
            Composite::PagedAttention(op) => {
                paged_attention::forward(steps, op, *x.first_chunk()?, y[0])
            }
            Composite::Sample(op) => {
                sample::sample(steps, op, *x.first_chunk()?, *y.first_chunk()?)
            }
            Composite::LinearCrossEntropy(op) => {
                let head = head(op, x, steps);
                linear_cross_entropy::loss(steps, head, None, [y[0], y[1]]);
            }
            Composite::VocabParallelLogProbs(op) => {
                let head = vocab_parallel_head(op, x, steps);
                linear_cross_entropy::in_chunks(steps, head, None, Some(y[0]));
            }
            Composite::LinearDivergence(op) => {
                let heads = heads(x, steps);
                linear_divergence::in_chunks(steps, op, heads, None, *y.first_chunk()?);
            }
            Composite::EmbeddingLookup(EmbeddingLookup { scale, .. }) => rows::gather(
                steps,
                IndexedRows {
                    rows: y[0],
                    table: x[0],
                    ids: x[1],
                    scale,
                },
            ),
            Composite::Clamp(_) => elementwise::clamp(steps, x, None, None, y[0]),
            Composite::Pool(Pool { scale, .. }) => {
                let picks = IndexedRows {
                    rows: x[0],
                    table: y[0],
                    ids: x[1],
                    scale,
                };
                rows::scatter_add(steps, picks, None, None);
            }
            Composite::Dropout(Dropout { rate, salt }) => {
                elementwise::dropout(steps, [x[0], x[1], y[0]], x.get(2).copied(), rate, salt)
            }
            Composite::GlobalNorm(_) => optimizer::global_norm(steps, x, y[0]),
            Composite::Dequantize(op) => blockwise::dequantize(steps, op.layout, x, y[0]),
            Composite::DequantizeMatmul(op) => {
                let ([rows, columns], precision) = (op.weight.dims, op.weight.dtype);
                let (left, weight) = (
                    cast(x[0], precision, steps),
                    steps.scratch(precision, rows, columns),
                );
                blockwise::dequantize(steps, op.weight.layout, &x[1..3], weight);
                matmuls(
                    &op.dense(x.len() > 3),
                    &[&[left, weight], &x[3..]].concat(),
                    y[0],
                    steps,
                )?;
            }
            Composite::QuantizeWeight(QuantizeWeight(scheme)) if !scheme.is_head => {
                quantized_matmul::quantize_weight(steps, scheme.dtype, x[0], *y.first_chunk()?)
            }
            Composite::QuantizedMatmul(op) if !op.scheme.is_head => {
                quantized_matmul::matmul(steps, op, *x.first_chunk()?, x.get(4).copied(), y[0])
            }
            // The head is quantised only on a CPU.
            Composite::QuantizeWeight(_) | Composite::QuantizedMatmul(_) => return None,
            Composite::AdamW8bit(op) => {
                x.iter()
                    .zip(y)
                    .for_each(|(&old, &new)| elementwise::copy(steps, old, new));
                blockwise::adamw_8bit(steps, op, StepOperands::of(&[y, &x[y.len()..]].concat()));
            }
            // The executable lowers AdamW's updates, many tensors to a launch.
            Composite::AdamW(_) => return None,
            Composite::CausalConv(op) => recurrent::conv_forward(steps, op, x, y),
            Composite::GatedDeltaRule(op) => recurrent::rule_forward(steps, op, x, y)?,
        }
        Some(())
    }

    fn backward(&self, backward: &Backward, steps: &mut Steps) -> Option<()> {
        let (op, all, y) = (&backward.forward, backward.split(&self.x), &self.y[..]);
        let (x, dy) = (all.inputs, *all.cotangent);
        let gradient = |input| {
            let output = backward.output_for(input)?;
            let before = backward.totals().position(|total| total == output);
            let before =
                before.filter(|total| !self.overwrites_total || total + 1 < all.totals.len());
            Some(Accumulator {
                before: before.map(|total| all.totals[total]),
                after: y[output],
            })
        };
        let head_gradients = || {
            Some(HeadGradients {
                d_output: dy,
                hidden: gradient(0),
                weight: gradient(1),
            })
        };
        match *op {
            Composite::RmsNorm(_) | Composite::RmsNormRope(_) | Composite::LayerNorm(_) => {
                norm::backward(steps, norm(op, x)?, dy, [0, 1, 2].map(gradient))
            }
            Composite::Activation(function) | Composite::Glu(Glu(function)) => {
                elementwise::activation(steps, function, x, dy, y)
            }
            Composite::Attention(_) => {
                let (operands, gradients) = self.attention()?;
                attention::backward(steps, operands, gradients?)
            }
            Composite::LinearCrossEntropy(op) => {
                let head = head(op, x, steps);
                linear_cross_entropy::loss(steps, head, head_gradients(), *y.last_chunk()?);
            }
            Composite::VocabParallelLogProbs(op) => {
                let head = vocab_parallel_head(op, x, steps);
                linear_cross_entropy::in_chunks(steps, head, head_gradients(), None);
            }
            Composite::LinearDivergence(op) => {
                let heads = heads(x, steps);
                linear_divergence::in_chunks(steps, op, heads, head_gradients(), *y.last_chunk()?);
            }
            Composite::Clamp(_) => {
                let dx = gradient(0).filter(|_| backward.wanted.len() == 1)?;
                elementwise::clamp(steps, x, Some(dy), dx.before, dx.after);
            }
            Composite::EmbeddingLookup(op) => {
                let Accumulator { before, after } = gradient(0)?;
                let picks = IndexedRows {
                    rows: dy,
                    table: after,
                    ids: x[1],
                    scale: op.scale,
                };
                rows::scatter_add(steps, picks, before, op.padding_idx);
            }
            Composite::CausalConv(op) => {
                causal_conv::backward(steps, recurrent::conv(op, x), dy, [0, 1].map(gradient))
            }
            Composite::GatedDeltaRule(op) => {
                gated_delta_rule::backward(steps, recurrent::rule(op, x)?, dy, *y.first_chunk()?)
            }
            // Autodiff emits no backward op for these ops.
            Composite::AdamW(_)
            | Composite::AdamW8bit(_)
            | Composite::Dequantize(_)
            | Composite::DequantizeMatmul(_)
            | Composite::QuantizeWeight(_)
            | Composite::QuantizedMatmul(_)
            | Composite::Dropout(_)
            | Composite::FusedMatmul(_)
            | Composite::GlobalNorm(_)
            | Composite::PagedAttention(_)
            | Composite::Pool(_)
            | Composite::RmsNormAdd(_)
            | Composite::Rope(_)
            | Composite::Sample(_) => return None,
        }
        Some(())
    }
}

/// The elements of a tensor in this range of an axis. For a middle axis the tensor must be dense, and each
/// row of the result holds all the axes from that one on.
fn part(view: View, shape: &Shape, axis: usize, range: Range<usize>) -> View {
    slice_view(view, shape, axis, range.start, range.len()).unwrap_or_else(|| {
        let (outer, inner) = (&shape.dims[..axis], &shape.dims[axis + 1..]);
        let [rows, inner] = [outer, inner].map(|dims| dims.iter().product());
        View::dense(view.address, view.dtype, rows, shape.dims[axis] * inner)
            .slice_columns(range.start * inner..range.end * inner)
    })
}

/// `view` with the rows and columns of a [`part`] that has as many elements.
fn shaped_like(view: View, part: View) -> View {
    match view.columns == part.columns {
        true => view,
        false => View::dense(view.address, view.dtype, part.rows, part.columns),
    }
}
