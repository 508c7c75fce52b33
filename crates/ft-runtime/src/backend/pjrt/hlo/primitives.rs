//! Lowers each primitive op to StableHLO, and through them any graph that a [`Builder`] can express.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::DType;

use super::{
    function::{HloFunction, Ssa, array, list},
    in_place, spmd,
};
use ft_graph::{
    Binary, Builder, Compare, Dot, Op, Primitive, Reduce, Shape, Unary, Value, passes::decompose,
    random,
};

/// Appends the graph that `build` makes from the inputs, with composite ops decomposed into primitives.
pub fn inline(
    f: &mut HloFunction,
    inputs: &[Ssa],
    build: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) -> Result<Vec<Ssa>> {
    let mut g = Builder::default();
    let feed = |(index, &input): (usize, &Ssa)| g.feed(&index.to_string(), f.shape(input));
    let feeds: Vec<Value> = inputs.iter().enumerate().map(feed).collect();
    g.graph.outputs = build(&mut g, &feeds);
    let graph = decompose(g.graph, |_, _| false)?;
    let mut values: HashMap<Value, Ssa> = feeds.into_iter().zip(inputs.iter().copied()).collect();
    for node in &graph.nodes {
        let Op::Primitive(primitive) = &node.op else {
            bail!("{node} was not decomposed")
        };
        let inputs: Vec<Ssa> = node.inputs.iter().map(|input| values[input]).collect();
        let shape = graph.shape(node.outputs[0]).clone();
        values.insert(
            node.outputs[0],
            lower_primitive(f, primitive, &inputs, shape)?,
        );
    }
    Ok(graph.outputs.iter().map(|output| values[output]).collect())
}

/// Like [`inline`], with the numbers of inputs and outputs known at compile time.
pub fn compute<const N: usize, const M: usize>(
    f: &mut HloFunction,
    inputs: [Ssa; N],
    build: impl FnOnce(&mut Builder, [Value; N]) -> [Value; M],
) -> Result<[Ssa; M]> {
    let outputs = inline(f, &inputs, |g, x| {
        build(g, std::array::from_fn(|at| x[at])).to_vec()
    })?;
    Ok(std::array::from_fn(|at| outputs[at]))
}

/// Whether [`lower_on_stacks`] takes a primitive. These are the ones that gather weights and reduce
/// gradients.
pub fn applies_to_stacks(primitive: &Primitive) -> bool {
    use Primitive::{Collective, Convert, Reduce, Reshape, Slice};
    matches!(
        primitive,
        Collective(_) | Convert(_) | Reduce(..) | Reshape(_) | Slice { .. }
    )
}

/// Applies a primitive to each row of a stack. `shape` is that of the stacked results.
pub fn lower_on_stacks(
    f: &mut HloFunction,
    primitive: &Primitive,
    x: &[Ssa],
    shape: Shape,
) -> Result<Ssa> {
    let shifted = match *primitive {
        Primitive::Collective(collective) => return spmd::collective(f, collective, 1, x, shape),
        Primitive::Reshape(_) => return Ok(f.reshape(x[0], &shape.dims)),
        Primitive::Reduce(reduce, axis) => Primitive::Reduce(reduce, axis + 1),
        Primitive::Slice {
            axis,
            start,
            length,
        } => Primitive::Slice {
            axis: axis + 1,
            start,
            length,
        },
        ref elementwise => elementwise.clone(),
    };
    lower_primitive(f, &shifted, x, shape)
}

fn lower_primitive(
    f: &mut HloFunction,
    primitive: &Primitive,
    x: &[Ssa],
    shape: Shape,
) -> Result<Ssa> {
    Ok(match *primitive {
        Primitive::Fill(_, number) => f.fill(shape, number),
        Primitive::Constant(ref elements) => f.table(elements),
        Primitive::Iota(_) => lower_iota(f, shape, 0),
        Primitive::Uniform { salt, .. } => lower_uniform(f, x, salt, shape),
        Primitive::Unary(Unary::Exp) => f.elementwise("exponential", x),
        Primitive::Unary(Unary::Log) => f.elementwise("log", x),
        Primitive::Unary(Unary::Sqrt) => f.elementwise("sqrt", x),
        Primitive::Unary(Unary::Tanh) => f.elementwise("tanh", x),
        Primitive::Unary(Unary::Erf) => f.elementwise("chlo.erf", x),
        Primitive::Unary(Unary::Abs) => f.elementwise("abs", x),
        Primitive::Unary(Unary::Floor) => f.elementwise("floor", x),
        Primitive::Binary(Binary::Add) => f.elementwise("add", x),
        Primitive::Binary(Binary::Sub) => f.elementwise("subtract", x),
        Primitive::Binary(Binary::Mul) => f.elementwise("multiply", x),
        Primitive::Binary(Binary::Div) => f.elementwise("divide", x),
        Primitive::Scale(factor) => {
            let wide = f.convert(x[0], DType::F32);
            let scaled = f.with_number("multiply", wide, factor);
            f.convert(scaled, shape.dtype)
        }
        // XLA removes the conversions between its predicates and the graph's u8 masks.
        Primitive::Compare(compare) => {
            let is_set = f.compare(
                if compare == Compare::Equal {
                    "EQ"
                } else {
                    "LT"
                },
                x,
            );
            f.op("convert", &[is_set], "", shape)
        }
        Primitive::Select => {
            let is_set = f.op_as("i1", "convert", &x[..1], "");
            f.elementwise("select", &[is_set, x[1], x[2]])
        }
        Primitive::Convert(dtype) => f.convert(x[0], dtype),
        Primitive::Detach => x[0],
        Primitive::Reshape(ref dims) => f.reshape(x[0], dims),
        Primitive::Broadcast(ref dims) => f.broadcast(x[0], dims),
        Primitive::Transpose(a, b) => {
            let mut axes = Vec::from_iter(0..shape.dims.len());
            axes.swap(a, b);
            f.op(
                "transpose",
                x,
                &format!("{{permutation = {}}}", array(axes)),
                shape,
            )
        }
        Primitive::Slice {
            axis,
            start,
            length,
        } => {
            let (mut from, mut to) = (vec![0; shape.dims.len()], shape.dims.clone());
            (from[axis], to[axis]) = (start, start + length);
            let [from, to, strides] = [from, to, vec![1; shape.dims.len()]].map(array);
            let bounds =
                format!("{{start_indices = {from}, limit_indices = {to}, strides = {strides}}}");
            f.op("slice", x, &bounds, shape)
        }
        Primitive::Concat { axis } => f.concat(x, axis),
        Primitive::Reduce(reduce, axis) => lower_reduce(f, reduce, x[0], axis)?,
        Primitive::Dot(dot) => lower_dot(f, dot, x, shape),
        // A bias is a table of one row, so its gather is a broadcast and its scatter is a sum.
        Primitive::Gather if f.shape(x[0]).dims[0] == 1 => f.broadcast(x[0], &shape.dims),
        Primitive::ScatterAdd if shape.dims[0] == 1 => {
            let rows = f.convert(x[2], DType::F32);
            let sum = lower_reduce(f, Reduce::Sum, rows, 0)?;
            let sum = f.convert(sum, shape.dtype);
            f.elementwise("add", &[x[0], sum])
        }
        Primitive::Gather => {
            let operands = in_place::gathered_from(f, [x[0], x[1]]);
            let indexed = f.shape(operands[0]).dims.len() - 1;
            let (axes, ones) = (list(0..indexed), std::iter::repeat_n(1, indexed));
            let details = format!(
                "{{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [{axes}], \
                 start_index_map = [{axes}], index_vector_dim = 1>, slice_sizes = {}}}",
                array(ones.chain([shape.dims[1]]))
            );
            f.op("gather", &operands, &details, shape)
        }
        Primitive::ScatterAdd => lower_scatter(f, x, Some(Reduce::Sum))?,
        Primitive::Scatter => lower_scatter(f, x, None)?,
        Primitive::Rank => f.op("partition_id", &[], "", shape),
        Primitive::Collective(collective) => spmd::collective(f, collective, 0, x, shape)?,
        Primitive::Offload => move_to_memory(f, x[0], "pinned_host"),
        Primitive::Reload => move_to_memory(f, x[0], "device"),
    })
}

fn lower_iota(f: &mut HloFunction, shape: Shape, axis: usize) -> Ssa {
    f.op(
        "iota",
        &[],
        &format!("{{iota_dimension = {axis} : i64}}"),
        shape,
    )
}

/// Computes [`random::uniform`] in StableHLO, for each row's key and each column.
fn lower_uniform(f: &mut HloFunction, x: &[Ssa], salt: u32, shape: Shape) -> Ssa {
    let salt = f.fill(f.shape(x[0]), salt.into());
    let keys = lower_fold(f, x[0], salt);
    let keys = f.reshape(keys, &[shape.dims[0], 1]);
    let keys = f.broadcast(keys, &shape.dims);
    let mut columns = lower_iota(f, f.shape(keys), 1);
    if let Some(&first) = x.get(1) {
        let first = f.broadcast(first, &shape.dims);
        columns = f.elementwise("add", &[columns, first]);
    }
    let bits = lower_fold(f, keys, columns);
    let bits = f.with_number("shift_right_logical", bits, 8.0);
    let draws = f.convert(bits, DType::F32);
    f.with_number("multiply", draws, 0.5_f64.powi(24))
}

/// Computes the hash [`random::fold`] in StableHLO.
fn lower_fold(f: &mut HloFunction, keys: Ssa, coordinates: Ssa) -> Ssa {
    let steps = f.with_number("add", coordinates, 1.0);
    let steps = f.with_number("multiply", steps, random::STEP.into());
    let start = f.elementwise("add", &[keys, steps]);
    random::ROUNDS.iter().fold(start, |x, &(shift, factor)| {
        let high = f.with_number("shift_right_logical", x, shift.into());
        let mixed = f.elementwise("xor", &[x, high]);
        f.with_number("multiply", mixed, factor.into())
    })
}

fn lower_reduce(f: &mut HloFunction, reduce: Reduce, x: Ssa, axis: usize) -> Result<Ssa> {
    let kept = f.shape(x).with_length(axis, 1)?;
    let mut shape = kept.clone();
    shape.dims.remove(axis);
    let start = match reduce {
        Reduce::Sum => f.fill(Shape::scalar(), 0.0),
        Reduce::Max => f.fill(Shape::scalar(), f64::NEG_INFINITY),
    };
    let combiner = f.combiner(Some(reduce), DType::F32)?;
    let details = format!("({combiner}) {{dimensions = {}}}", array([axis]));
    let reduced = f.op("reduce", &[x, start], &details, shape);
    Ok(f.reshape(reduced, &kept.dims))
}

fn lower_dot(f: &mut HloFunction, dot: Dot, x: &[Ssa], shape: Shape) -> Ssa {
    let operands = [0, 1].map(|side| match dot.precision {
        DType::U8 => f.op_as("i8", "bitcast_convert", &[x[side]], ""),
        DType::F8E4M3 => f.op_as("f8E4M3FN", "bitcast_convert", &[x[side]], ""),
        precision => f.convert(x[side], precision),
    });
    let sums = if dot.precision == DType::U8 {
        DType::I32
    } else {
        DType::F32
    };
    let rows = shape.dims.len() - 2;
    let [left, right] =
        [!dot.transposed[0], dot.transposed[1]].map(|last| rows + usize::from(last));
    // By default a TPU rounds f32 operands to bf16 and a GPU to TF32, so f32 matmuls ask for the highest
    // precision.
    let precision = if dot.precision == DType::F32 {
        "HIGHEST"
    } else {
        "DEFAULT"
    };
    let batch = list(0..rows);
    let details = format!(
        "{{dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{batch}], \
         rhs_batching_dimensions = [{batch}], lhs_contracting_dimensions = [{left}], \
         rhs_contracting_dimensions = [{right}]>, \
         precision_config = [#stablehlo<precision {precision}>, #stablehlo<precision {precision}>]}}"
    );
    let matmul = f.op("dot_general", &operands, &details, shape.with_dtype(sums));
    f.convert(matmul, shape.dtype)
}

fn lower_scatter(f: &mut HloFunction, x: &[Ssa], reduce: Option<Reduce>) -> Result<Ssa> {
    let combiner = f.combiner(reduce, f.shape(x[0]).dtype)?;
    let scatter = |f: &mut HloFunction, [table, indices]: [Ssa; 2]| {
        let shape = f.shape(table);
        let axes = list(0..shape.dims.len() - 1);
        let details = format!(
            "({combiner}) {{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], \
             inserted_window_dims = [{axes}], scatter_dims_to_operand_dims = [{axes}], index_vector_dim = 1>}}"
        );
        f.op("scatter", &[table, indices, x[2]], &details, shape)
    };
    Ok(match reduce {
        Some(_) => scatter(f, [x[0], x[1]]),
        None => in_place::scatter(f, [x[0], x[1]], scatter),
    })
}

/// Moves a value to `device` or `pinned_host` memory, on platforms where they differ.
fn move_to_memory(f: &mut HloFunction, x: Ssa, memory: &str) -> Ssa {
    if !f.target.has_host_memory {
        return x;
    }
    let details = format!(
        "{{call_target_name = \"annotate_device_placement\", has_side_effect = true, \
         mhlo.frontend_attributes = {{_xla_buffer_placement = \"{memory}\"}}}}"
    );
    f.op("custom_call", &[x], &details, f.shape(x))
}
