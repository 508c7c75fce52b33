use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use candle_core::DType;

use super::{ProcessGroup, Shape};

/// An op that both Candle and StableHLO can run. Nothing broadcasts or converts implicitly.
#[derive(Clone, Debug, PartialEq)]
pub enum Primitive {
    /// A tensor filled with one number.
    Fill(Shape, f64),
    /// A short f32 vector, such as a lookup table.
    Constant(Arc<[f32]>),
    /// The u32 vector `0, 1, ..` of this length.
    Iota(usize),
    /// Takes a u32 key for each row, and draws a row of f32 in `[0, 1)` from it with
    /// [`super::random`]. An optional second input, a u32 scalar, is the index of the first column.
    Uniform {
        salt: u32,
        columns: usize,
    },
    Unary(Unary),
    Binary(Binary),
    /// Multiplies by a constant.
    Scale(f64),
    /// Compares elementwise, and returns a u8 mask.
    Compare(Compare),
    /// `(mask, a, b)`: takes `a` where the mask is set and `b` elsewhere, as `torch.where` does.
    Select,
    Convert(DType),
    /// The identity, through which no gradient flows.
    Detach,
    Reshape(Vec<usize>),
    /// Broadcasts axes of length one to these dimensions.
    Broadcast(Vec<usize>),
    /// Swaps two axes.
    Transpose(usize, usize),
    Slice {
        axis: usize,
        start: usize,
        length: usize,
    },
    Concat {
        axis: usize,
    },
    /// Reduces along an axis, which is kept with length one.
    Reduce(Reduce, usize),
    Dot(Dot),
    /// `(table, indices)`: the rows at those indices.
    Gather,
    /// `(table, indices, rows)`: the table with the rows added at those indices.
    ScatterAdd,
    /// `(table, indices, rows)`: the table with those rows replaced. If an index repeats, each element
    /// of its row comes from any of the rows for it. That suits a scratch row, and has no gradient.
    Scatter,
    /// The index of the rank that runs the node, as a u32 scalar.
    Rank,
    Collective(Collective),
    /// Copies a value to host memory. Only `Reload` may read the result.
    Offload,
    /// Copies an offloaded value back to device memory.
    Reload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Exp,
    Log,
    Sqrt,
    Tanh,
    Erf,
    Abs,
    Floor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compare {
    Equal,
    Less,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    Sum,
    Max,
}

/// A matmul, batched over any leading axes. It accumulates in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dot {
    /// Whether each operand is read with its last two axes swapped.
    pub transposed: [bool; 2],
    /// The dtype that both operands are rounded to before they are multiplied. With `U8` or `F8E4M3`,
    /// the operands are bytes that already hold two's-complement int8 or fp8 numbers.
    pub precision: DType,
    /// The dtype of the result.
    pub dtype: DType,
}

impl Dot {
    pub fn shape(&self, left: &Shape, right: &Shape) -> Result<Shape> {
        let split = |shape: &Shape, transposed| match shape.dims[..] {
            [ref batch @ .., a, b] if transposed => Ok((batch.to_vec(), b, a)),
            [ref batch @ .., a, b] => Ok((batch.to_vec(), a, b)),
            _ => bail!("{shape} is not a matrix"),
        };
        let (mut dims, rows, depth) = split(left, self.transposed[0])?;
        let (batch, right_depth, columns) = split(right, self.transposed[1])?;
        let compatible = dims == batch && depth == right_depth;
        ensure!(compatible, "cannot multiply {left} by {right}");
        dims.extend([rows, columns]);
        Ok(Shape::new(self.dtype, dims))
    }
}

/// A collective communication. Every rank of the group passes an input of the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Collective {
    pub kind: CollectiveKind,
    pub group: ProcessGroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectiveKind {
    /// Every rank gets the reduction of all the inputs, identical to the last bit.
    AllReduce(Reduce),
    /// Every rank gets the inputs of all ranks, concatenated in rank order along axis 0.
    AllGather,
    /// The inputs are summed, and each rank gets its slice of the sum along axis 0.
    ReduceScatter,
    /// The input is cut along axis 0 into a slice for each rank. Each rank gets the slices that are
    /// for it, concatenated in rank order.
    AllToAll,
}

impl Collective {
    pub fn shape(self, input: &Shape) -> Result<Shape> {
        let (size, rows) = (self.group.size, input.dims.first().copied().unwrap_or(0));
        match self.kind {
            CollectiveKind::AllReduce(_) => Ok(input.clone()),
            CollectiveKind::AllGather => input.with_length(0, rows * size),
            _ if !rows.is_multiple_of(size) => bail!("{input} does not divide among {size} ranks"),
            CollectiveKind::ReduceScatter => input.with_length(0, rows / size),
            CollectiveKind::AllToAll => Ok(input.clone()),
        }
    }

    /// The bytes that each rank sends under the ring algorithm.
    pub fn bytes_sent(self, input: &Shape) -> usize {
        let (size, bytes) = (self.group.size, input.bytes());
        match self.kind {
            CollectiveKind::AllReduce(_) => 2 * bytes * (size - 1) / size,
            CollectiveKind::AllGather => bytes * (size - 1),
            CollectiveKind::ReduceScatter | CollectiveKind::AllToAll => bytes * (size - 1) / size,
        }
    }
}

impl Primitive {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Fill(..) => "Fill",
            Self::Constant(_) => "Constant",
            Self::Iota(_) => "Iota",
            Self::Uniform { .. } => "Uniform",
            Self::Unary(Unary::Exp) => "Exp",
            Self::Unary(Unary::Log) => "Log",
            Self::Unary(Unary::Sqrt) => "Sqrt",
            Self::Unary(Unary::Tanh) => "Tanh",
            Self::Unary(Unary::Erf) => "Erf",
            Self::Unary(Unary::Abs) => "Abs",
            Self::Unary(Unary::Floor) => "Floor",
            Self::Binary(Binary::Add) => "Add",
            Self::Binary(Binary::Sub) => "Sub",
            Self::Binary(Binary::Mul) => "Mul",
            Self::Binary(Binary::Div) => "Div",
            Self::Scale(_) => "Scale",
            Self::Compare(_) => "Compare",
            Self::Select => "Select",
            Self::Convert(_) => "Convert",
            Self::Detach => "Detach",
            Self::Reshape(_) => "Reshape",
            Self::Broadcast(_) => "Broadcast",
            Self::Transpose(..) => "Transpose",
            Self::Slice { .. } => "Slice",
            Self::Concat { .. } => "Concat",
            Self::Reduce(..) => "Reduce",
            Self::Dot(_) => "Dot",
            Self::Gather => "Gather",
            Self::ScatterAdd => "ScatterAdd",
            Self::Scatter => "Scatter",
            Self::Rank => "Rank",
            Self::Collective(_) => "Collective",
            Self::Offload => "Offload",
            Self::Reload => "Reload",
        }
    }

    /// Infers the shape of the primitive's single output.
    pub(crate) fn shape(&self, inputs: &[&Shape]) -> Result<Shape> {
        use Primitive::*;
        Ok(match (self, inputs) {
            (Fill(shape, _), []) => shape.clone(),
            (Constant(values), []) => Shape::new(DType::F32, [values.len()]),
            (&Iota(length), []) => Shape::new(DType::U32, [length]),
            (&Uniform { columns, .. }, [keys, first @ ..]) if first.len() < 2 => {
                (first.iter()).try_for_each(|first| first.expect(DType::U32, &[]))?;
                Shape::new(DType::F32, [indices(keys)?, columns])
            }
            (Rank, []) => Shape::new(DType::U32, []),
            (Collective(collective), [x]) => collective.shape(x)?,
            (Unary(_) | Scale(_) | Detach | Offload | Reload, &[x]) => x.clone(),
            (Binary(_), &[a, b]) => b.expect_same(a).map(|()| a.clone())?,
            (Compare(_), [a, b]) => b.expect_same(a).map(|()| a.with_dtype(DType::U8))?,
            (Select, &[mask, a, b]) => {
                mask.expect(DType::U8, &a.dims)?;
                b.expect_same(a).map(|()| a.clone())?
            }
            (&Convert(dtype), [x]) => x.with_dtype(dtype),
            (Reshape(dims), [x]) => {
                let shape = Shape::new(x.dtype, &dims[..]);
                ensure!(
                    shape.elements() == x.elements(),
                    "{x} cannot become {shape}"
                );
                shape
            }
            (Broadcast(dims), [x]) => {
                let mut axes = x.dims.iter().zip(dims);
                let fits = x.dims.len() == dims.len() && axes.all(|(&a, &b)| a == 1 || a == b);
                ensure!(fits, "{x} does not broadcast to {dims:?}");
                Shape::new(x.dtype, &dims[..])
            }
            (&Transpose(a, b), &[x]) => {
                ensure!(a.max(b) < x.dims.len(), "{x} has no axis {}", a.max(b));
                let mut shape = x.clone();
                shape.dims.swap(a, b);
                shape
            }
            (
                &Slice {
                    axis,
                    start,
                    length,
                },
                [x],
            ) => {
                let shape = x.with_length(axis, length)?;
                ensure!(start + length <= x.dims[axis], "the slice runs past {x}");
                shape
            }
            (&Concat { axis }, [first, ..]) => {
                let mut shape = first.with_length(axis, 0)?;
                for part in inputs {
                    part.with_length(axis, shape.dims[axis])?
                        .expect_same(&shape)?;
                    shape.dims[axis] += part.dims[axis];
                }
                shape
            }
            (&Reduce(_, axis), [x]) => {
                ensure!(
                    x.dtype == DType::F32,
                    "reductions are taken in f32, not {x}"
                );
                x.with_length(axis, 1)?
            }
            (Dot(dot), [left, right]) => dot.shape(left, right)?,
            (Gather, [table, at]) => Shape::new(table.dtype, [indices(at)?, table.matrix()?.1]),
            (Scatter | ScatterAdd, &[table, at, rows]) => {
                rows.expect(table.dtype, &[indices(at)?, table.matrix()?.1])?;
                table.clone()
            }
            _ => bail!("{} inputs is the wrong number", inputs.len()),
        })
    }
}

/// Checks that the shape is a vector of u32 indices, and returns its length.
fn indices(shape: &Shape) -> Result<usize> {
    shape.expect(DType::U32, &[shape.elements()])?;
    Ok(shape.elements())
}
