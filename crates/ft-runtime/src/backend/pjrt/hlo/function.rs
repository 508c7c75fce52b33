//! Writes the text of a StableHLO function, in MLIR's generic syntax.

use std::{
    collections::HashMap,
    fmt::{self, Display},
};

use anyhow::Result;
use candle_core::DType;
use half::bf16;

use super::XlaTarget;
use ft_graph::{Reduce, Shape};

/// An SSA value of the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ssa(usize);

impl Display for Ssa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// Consecutive indices along an axis.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: Ssa,
    pub length: usize,
}

/// Where a layer's state lies in its stack, for [`in_place`](super::in_place).
#[derive(Clone)]
pub struct StateRow {
    pub read_from: Ssa,
    /// The stack after any scatters into the row.
    pub stack: Ssa,
    pub index: Ssa,
    pub indices: Vec<usize>,
}

/// A StableHLO function under construction.
pub struct HloFunction {
    pub target: XlaTarget,
    /// The number of ranks that run the function together.
    pub ranks: usize,
    /// An f32 zero that depends on every collective so far, if the target
    /// [chains them](XlaTarget::chains_collectives).
    pub chain: Option<Ssa>,
    pub state_rows: HashMap<Ssa, StateRow>,
    shapes: Vec<Shape>,
    /// The values whose element type no dtype names, such as `i1`.
    elements: HashMap<Ssa, &'static str>,
    /// The ops of the region that is being written.
    ops: String,
}

/// Joins items with commas.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// Formats sizes or axes as an MLIR array attribute.
pub fn array(numbers: impl IntoIterator<Item = usize>) -> String {
    match list(numbers) {
        numbers if numbers.is_empty() => "array<i64>".into(),
        numbers => format!("array<i64: {numbers}>"),
    }
}

impl HloFunction {
    pub fn new(target: XlaTarget, ranks: usize) -> Self {
        let mut f = Self {
            target,
            ranks,
            chain: None,
            state_rows: HashMap::new(),
            shapes: Vec::new(),
            elements: HashMap::new(),
            ops: String::new(),
        };
        f.chain = (target.chains_collectives && ranks > 1).then(|| f.fill(Shape::scalar(), 0.0));
        f
    }

    /// Declares an argument of the function. Returns it, and its value in this shape.
    pub fn argument(&mut self, shape: &Shape) -> (Ssa, Ssa) {
        let argument = self.declare(buffer_shape(shape));
        (argument, self.reshape(argument, &shape.dims))
    }

    /// A value in the shape in which the function returns it.
    pub fn as_buffer(&mut self, x: Ssa) -> Ssa {
        self.reshape(x, &buffer_shape(&self.shape(x)).dims)
    }

    /// Removes the text of the ops that have been appended, and returns it.
    pub fn take_ops(&mut self) -> String {
        std::mem::take(&mut self.ops)
    }

    /// Allocates an SSA value, which an argument or an op must then define.
    pub fn declare(&mut self, shape: Shape) -> Ssa {
        self.shapes.push(shape);
        Ssa(self.shapes.len() - 1)
    }

    pub fn shape(&self, value: Ssa) -> Shape {
        self.shapes[value.0].clone()
    }

    pub fn types(&self, values: &[Ssa]) -> String {
        list(values.iter().map(|value| {
            let Shape { dtype, dims } = &self.shapes[value.0];
            let element = match dtype {
                _ if self.elements.contains_key(value) => self.elements[value],
                DType::U8 => "ui8",
                DType::U32 => "ui32",
                other => other.as_str(),
            };
            let dims = String::from_iter(dims.iter().map(|length| format!("{length}x")));
            format!("tensor<{dims}{element}>")
        }))
    }

    /// Appends an op. `details` is the text of its regions, followed by that of its attributes.
    pub fn emit(
        &mut self,
        name: &str,
        inputs: &[Ssa],
        details: &str,
        shapes: Vec<Shape>,
    ) -> Vec<Ssa> {
        let outputs: Vec<Ssa> = shapes
            .into_iter()
            .map(|shape| self.declare(shape))
            .collect();
        self.write(name, inputs, details, &outputs);
        outputs
    }

    fn write(&mut self, name: &str, inputs: &[Ssa], details: &str, outputs: &[Ssa]) {
        let dialect = if name.contains('.') { "" } else { "stablehlo." };
        let (from, to) = (self.types(inputs), self.types(outputs));
        if !outputs.is_empty() {
            self.ops += &format!("{} = ", list(outputs));
        }
        let inputs = list(inputs);
        self.ops += &format!("\"{dialect}{name}\"({inputs}) {details} : ({from}) -> ({to})\n");
    }

    /// Appends an op whose output has the dimensions of its first input, and this MLIR element type.
    pub fn op_as(
        &mut self,
        element: &'static str,
        name: &str,
        inputs: &[Ssa],
        details: &str,
    ) -> Ssa {
        let output = self.declare(self.shape(inputs[0]).with_dtype(DType::U8));
        self.elements.insert(output, element);
        self.write(name, inputs, details, &[output]);
        output
    }

    /// Appends an op with one output.
    pub fn op(&mut self, name: &str, inputs: &[Ssa], details: &str, shape: Shape) -> Ssa {
        self.emit(name, inputs, details, vec![shape])[0]
    }

    /// Appends an op whose output has the shape of its last input.
    pub fn elementwise(&mut self, name: &str, inputs: &[Ssa]) -> Ssa {
        self.op(name, inputs, "", self.shape(inputs[inputs.len() - 1]))
    }

    /// Builds a region whose arguments have these shapes, and returns its text. `body` may also read values
    /// of the enclosing regions.
    pub fn region(
        &mut self,
        shapes: &[Shape],
        body: impl FnOnce(&mut Self, &[Ssa]) -> Result<Vec<Ssa>>,
    ) -> Result<String> {
        let arguments: Vec<Ssa> = shapes
            .iter()
            .map(|shape| self.declare(shape.clone()))
            .collect();
        let outer = self.take_ops();
        let results = body(self, &arguments)?;
        let ops = std::mem::replace(&mut self.ops, outer);
        Ok(self.region_text(&arguments, &ops, "stablehlo.return", &results))
    }

    /// The text of a region that runs `ops` and ends in the op `terminator`.
    pub fn region_text(
        &self,
        arguments: &[Ssa],
        ops: &str,
        terminator: &str,
        results: &[Ssa],
    ) -> String {
        let arguments = list(
            arguments
                .iter()
                .map(|&x| format!("{x}: {}", self.types(&[x]))),
        );
        let (types, results) = (self.types(results), list(results));
        format!("{{\n^bb0({arguments}):\n{ops}\"{terminator}\"({results}) : ({types}) -> ()\n}}")
    }

    /// The region that combines two elements in a reduce, a scatter or a collective. With `None`, the second
    /// element replaces the first.
    pub fn combiner(&mut self, reduce: Option<Reduce>, dtype: DType) -> Result<String> {
        self.region(&vec![Shape::new(dtype, []); 2], |f, x| {
            Ok(vec![match reduce {
                Some(Reduce::Sum) => f.elementwise("add", x),
                Some(Reduce::Max) => f.elementwise("maximum", x),
                None => x[1],
            }])
        })
    }

    /// Appends a constant, whose `elements` are in MLIR's notation.
    fn constant(&mut self, shape: Shape, elements: &str) -> Ssa {
        let like = self.declare(shape.clone());
        let value = format!("{{value = dense<{elements}> : {}}}", self.types(&[like]));
        self.op("constant", &[], &value, shape)
    }

    /// Appends an f32 vector.
    pub fn table(&mut self, elements: &[f32]) -> Ssa {
        let bits = list(elements.iter().map(|x| format!("{:#010x}", x.to_bits())));
        self.constant(
            Shape::new(DType::F32, [elements.len()]),
            &format!("[{bits}]"),
        )
    }

    pub fn fill(&mut self, shape: Shape, number: f64) -> Ssa {
        // Floats are written as hexadecimal bits, which is exact and can express infinities.
        let element = match shape.dtype {
            DType::F32 => format!("{:#010x}", (number as f32).to_bits()),
            DType::BF16 => format!("{:#06x}", bf16::from_f64(number).to_bits()),

            _ => (number as i64).to_string(),
        };
        let scalar = self.constant(Shape::new(shape.dtype, []), &element);
        self.broadcast(scalar, &shape.dims)
    }

    /// Appends a binary elementwise op whose second operand is a constant.
    pub fn with_number(&mut self, name: &str, x: Ssa, number: f64) -> Ssa {
        let number = self.fill(self.shape(x), number);
        self.elementwise(name, &[x, number])
    }

    /// An i32 scalar constant, the type of loop counters and slice indices.
    pub fn index(&mut self, number: usize) -> Ssa {
        self.fill(Shape::new(DType::I32, []), number as f64)
    }

    /// Computes `numbers[place]` for an index that is known only at run time.
    pub fn look_up(&mut self, numbers: &[usize], place: Ssa) -> Ssa {
        // Evenly spaced numbers become `first + place * step`, which XLA can analyse, and so prefetch an
        // iteration ahead.
        let steps = || {
            numbers
                .windows(2)
                .map(|pair| pair[1] as f64 - pair[0] as f64)
        };
        if let Some(step) = steps()
            .next()
            .filter(|&step| steps().all(|other| other == step))
        {
            let offset = self.with_number("multiply", place, step);
            return self.with_number("add", offset, numbers[0] as f64);
        }
        let table = self.constant(
            Shape::new(DType::I32, [numbers.len()]),
            &format!("[{}]", list(numbers)),
        );
        self.row(table, place)
    }

    /// Broadcasts a scalar, or axes of length one, to `dims`.
    pub fn broadcast(&mut self, x: Ssa, dims: &[usize]) -> Ssa {
        let shape = self.shape(x);
        if shape.dims == dims {
            return x;
        }
        let axes = format!("{{broadcast_dimensions = {}}}", array(0..shape.dims.len()));
        self.op(
            "broadcast_in_dim",
            &[x],
            &axes,
            Shape::new(shape.dtype, dims),
        )
    }

    pub fn reshape(&mut self, x: Ssa, dims: &[usize]) -> Ssa {
        self.recast("reshape", x, Shape::new(self.shape(x).dtype, dims))
    }

    pub fn convert(&mut self, x: Ssa, dtype: DType) -> Ssa {
        self.recast("convert", x, self.shape(x).with_dtype(dtype))
    }

    fn recast(&mut self, name: &str, x: Ssa, shape: Shape) -> Ssa {
        match self.shape(x) == shape {
            true => x,
            false => self.op(name, &[x], "", shape),
        }
    }

    pub fn concat(&mut self, parts: &[Ssa], axis: usize) -> Ssa {
        let mut shape = self.shape(parts[0]);
        shape.dims[axis] = parts.iter().map(|&part| self.shape(part).dims[axis]).sum();
        self.op(
            "concatenate",
            parts,
            &format!("{{dimension = {axis} : i64}}"),
            shape,
        )
    }

    /// Slices block number `index` of `x`, where `axis` is cut into blocks of this length.
    pub fn block(&mut self, x: Ssa, axis: usize, length: usize, index: Ssa) -> Ssa {
        let start = self.with_number("multiply", index, length as f64);
        self.slice(x, axis, Chunk { start, length })
    }

    /// `x` with block number `index` along `axis` replaced by `block`.
    pub fn with_block(&mut self, x: Ssa, axis: usize, index: Ssa, block: Ssa) -> Ssa {
        let start = self.with_number("multiply", index, self.shape(block).dims[axis] as f64);
        self.with_slice(x, axis, start, block)
    }

    pub fn slice(&mut self, x: Ssa, axis: usize, chunk: Chunk) -> Ssa {
        let mut shape = self.shape(x);
        shape.dims[axis] = chunk.length;
        let sizes = format!("{{slice_sizes = {}}}", array(shape.dims.iter().copied()));
        let inputs = [vec![x], self.corner(x, axis, chunk.start)].concat();
        self.op("dynamic_slice", &inputs, &sizes, shape)
    }

    /// `x` with `part` written along `axis` from `start` on.
    pub fn with_slice(&mut self, x: Ssa, axis: usize, start: Ssa, part: Ssa) -> Ssa {
        let inputs = [vec![x, part], self.corner(x, axis, start)].concat();
        self.op("dynamic_update_slice", &inputs, "", self.shape(x))
    }

    fn corner(&mut self, x: Ssa, axis: usize, start: Ssa) -> Vec<Ssa> {
        let mut corner = vec![self.index(0); self.shape(x).dims.len()];
        corner[axis] = start;
        corner
    }

    /// Element `index` along the first axis of `stack`.
    pub fn row(&mut self, stack: Ssa, index: Ssa) -> Ssa {
        let row = self.block(stack, 0, 1, index);
        self.reshape(row, &self.shape(stack).dims[1..])
    }

    /// `stack` with element `index` along its first axis replaced by `row`.
    pub fn with_row(&mut self, stack: Ssa, index: Ssa, row: Ssa) -> Ssa {
        let row = self.stack(&[row]);
        self.with_block(stack, 0, index, row)
    }

    pub fn stack(&mut self, rows: &[Ssa]) -> Ssa {
        let dims = stacked(&self.shape(rows[0]), 1).dims;
        match Vec::from_iter(rows.iter().map(|&row| self.reshape(row, &dims)))[..] {
            [only] => only,
            ref rows => self.concat(rows, 0),
        }
    }

    /// An optimisation barrier: XLA moves no work across it, and reuses no earlier result for a computation
    /// on its outputs.
    pub fn barrier(&mut self, values: &[Ssa]) -> Vec<Ssa> {
        let shapes = values.iter().map(|&value| self.shape(value)).collect();
        self.emit("optimization_barrier", values, "", shapes)
    }

    /// Appends a while loop over the indices `from..to`. `iteration` maps the index and the carried values
    /// to the next carried values.
    pub fn between(
        &mut self,
        [from, to]: [Ssa; 2],
        carried: &[Ssa],
        iteration: impl FnOnce(&mut Self, Ssa, &[Ssa]) -> Result<Vec<Ssa>>,
    ) -> Result<Vec<Ssa>> {
        let inputs = [&[from], carried, self.chain.as_slice()].concat();
        let shapes: Vec<Shape> = inputs.iter().map(|&input| self.shape(input)).collect();
        let condition = self.region(&shapes, |f, x| Ok(vec![f.compare("LT", &[x[0], to])]))?;
        let body = self.region(&shapes, |f, x| {
            let (carried, chain) = x[1..].split_at(carried.len());
            f.chain = chain.first().copied();
            let carried = iteration(f, x[0], carried)?;
            let next = f.with_number("add", x[0], 1.0);
            Ok([&[next], &carried[..], f.chain.as_slice()].concat())
        })?;
        let mut ends = self.emit("while", &inputs, &format!("({condition}, {body})"), shapes);
        self.chain = self.chain.and_then(|_| ends.pop());
        Ok(ends.split_off(1))
    }

    /// Appends a loop of `count` iterations. A single iteration is inlined.
    pub fn times(
        &mut self,
        count: usize,
        carried: &[Ssa],
        iteration: impl FnOnce(&mut Self, Ssa, &[Ssa]) -> Result<Vec<Ssa>>,
    ) -> Result<Vec<Ssa>> {
        let bounds = [0, count].map(|bound| self.index(bound));
        match count {
            1 => iteration(self, bounds[0], carried),
            _ => self.between(bounds, carried, iteration),
        }
    }

    pub fn compare(&mut self, direction: &str, inputs: &[Ssa]) -> Ssa {
        let direction =
            format!("{{comparison_direction = #stablehlo<comparison_direction {direction}>}}");
        self.op_as("i1", "compare", inputs, &direction)
    }
}

/// The shape in which a value is held on a device. A scalar is a vector of one element, since a program
/// of several partitions takes its arguments sharded along their first axis.
pub fn buffer_shape(shape: &Shape) -> Shape {
    match shape.dims[..] {
        [] => Shape::new(shape.dtype, [1]),
        _ => shape.clone(),
    }
}

/// The shape of `count` tensors of shape `row`, stacked along a new first axis.
pub fn stacked(row: &Shape, count: usize) -> Shape {
    Shape::new(row.dtype, [&[count], &row.dims[..]].concat())
}
