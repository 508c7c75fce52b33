//! The derivative of each primitive, as a vector-Jacobian product (VJP).

use std::f64::consts::FRAC_2_SQRT_PI;

use anyhow::{Result, bail};

use crate::{
    Binary, Builder, Collective, CollectiveKind, Dot, Node, Primitive, Reduce, Unary, Value,
};

/// Appends the gradient of one of the node's inputs, given the gradient `dy` of its output.
pub(super) fn vjp(
    g: &mut Builder,
    primitive: &Primitive,
    node: &Node,
    input: usize,
    dy: Value,
) -> Result<Value> {
    let (inputs, x, y) = (&node.inputs, node.inputs[input], node.outputs[0]);
    let shape = g.shape(x).clone();
    Ok(match *primitive {
        Primitive::Unary(op) => unary(g, op, x, y, dy),
        Primitive::Binary(op) => match (op, input) {
            (Binary::Add, _) | (Binary::Sub, 0) => dy,
            (Binary::Sub, _) => g.scale(dy, -1.0),
            (Binary::Mul, _) => g.mul(dy, inputs[1 - input]),
            (Binary::Div, 0) => g.div(dy, inputs[1]),
            (Binary::Div, _) => {
                let slope = g.div(y, x);
                let slope = g.scale(slope, -1.0);
                g.mul(dy, slope)
            }
        },
        Primitive::Scale(factor) => g.scale(dy, factor),
        Primitive::Select => {
            let zero = g.constant(dy, 0.0);
            let [where_set, elsewhere] = if input == 1 { [dy, zero] } else { [zero, dy] };
            g.select(inputs[0], where_set, elsewhere)
        }
        Primitive::Convert(_) => g.convert(dy, shape.dtype),
        Primitive::Reshape(_) => g.reshape(dy, &shape.dims),
        Primitive::Broadcast(ref dims) => {
            let repeated = (0..dims.len()).filter(|&axis| dims[axis] != shape.dims[axis]);
            let sum = repeated.fold(g.to_f32(dy), |sum, axis| g.reduce(Reduce::Sum, sum, axis));
            g.convert(sum, shape.dtype)
        }
        Primitive::Transpose(a, b) => g.transpose(dy, a, b),
        Primitive::Slice {
            axis,
            start,
            length,
        } => {
            let mut parts = vec![dy];
            for (at, margin) in [(1, shape.dims[axis] - start - length), (0, start)] {
                if margin > 0 {
                    parts.insert(at, g.fill(shape.with_length(axis, margin)?, 0.0));
                }
            }
            g.concat(&parts, axis)
        }
        Primitive::Concat { axis } => {
            let start = inputs[..input].iter().map(|&part| g.dims(part)[axis]).sum();
            g.slice(dy, axis, start, shape.dims[axis])
        }
        Primitive::Reduce(Reduce::Sum, _) => g.broadcast(dy, &shape.dims),
        Primitive::Dot(dot) => {
            let ([a, b], other) = (dot.transposed, inputs[1 - input]);
            let (left, right, transposed) = match (input, dot.transposed[input]) {
                (0, false) => (dy, other, [false, !b]),
                (0, true) => (other, dy, [b, true]),
                (_, false) => (other, dy, [!a, false]),
                (_, true) => (dy, other, [true, a]),
            };
            g.dot(
                Dot {
                    transposed,
                    dtype: shape.dtype,
                    ..dot
                },
                left,
                right,
            )
        }
        Primitive::Gather => {
            let zeros = g.fill(shape, 0.0);
            g.primitive(Primitive::ScatterAdd, &[zeros, inputs[1], dy])
        }
        Primitive::Scatter if input == 0 => {
            let zeros = g.fill(g.shape(inputs[2]).clone(), 0.0);
            g.primitive(Primitive::Scatter, &[dy, inputs[1], zeros])
        }
        Primitive::Scatter => g.primitive(Primitive::Gather, &[dy, inputs[1]]),
        Primitive::Collective(Collective { kind, group }) => match kind {
            CollectiveKind::AllReduce(Reduce::Sum) => g.all_reduce(group, dy),
            CollectiveKind::AllGather => g.collective(CollectiveKind::ReduceScatter, group, dy),
            CollectiveKind::ReduceScatter => g.collective(CollectiveKind::AllGather, group, dy),
            _ => bail!("it has no derivative"),
        },
        _ => bail!("it has no derivative"),
    })
}

fn unary(g: &mut Builder, op: Unary, x: Value, y: Value, dy: Value) -> Value {
    let negative_square = |g: &mut Builder, x| {
        let square = g.mul(x, x);
        g.scale(square, -1.0)
    };
    let slope = match op {
        Unary::Exp => y,
        Unary::Log => return g.div(dy, x),
        Unary::Sqrt => {
            let twice = g.scale(y, 2.0);
            return g.div(dy, twice);
        }
        Unary::Tanh => {
            let square = negative_square(g, y);
            g.shift(square, 1.0)
        }
        Unary::Abs => {
            let (zero, negated) = (g.constant(x, 0.0), g.scale(dy, -1.0));
            let is_negative = g.less(x, zero);
            return g.select(is_negative, negated, dy);
        }
        Unary::Floor => g.constant(x, 0.0),
        Unary::Erf => {
            let square = negative_square(g, x);
            let bell = g.unary(Unary::Exp, square);
            g.scale(bell, FRAC_2_SQRT_PI)
        }
    };
    g.mul(dy, slope)
}
