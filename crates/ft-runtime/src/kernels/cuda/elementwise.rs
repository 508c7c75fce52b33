//! Launches of `elementwise.cu` and `activation.cu`.

use super::{
    KernelModule, Memcpy, Step, Steps, View,
    arguments::{KernelArguments, arguments, pointer},
    step::{THREADS, blocks_over},
};
use ft_graph::ops::Activation;

/// `to = from + addend`, in any floating-point types. A missing operand counts as zero.
#[derive(Clone, Copy)]
pub struct Assignment {
    pub from: Option<View>,
    pub addend: Option<View>,
    pub to: View,
}

/// The ops of the `primitive` kernel, in the order of `enum Function` in `elementwise.cu`.
#[derive(Clone, Copy)]
pub enum PrimitiveKind {
    Fill,
    Iota,
    Same,
    /// Broadcasts the first element of each row.
    First,
    Transpose,
    Uniform,
    Exp,
    Log,
    Sqrt,
    Tanh,
    Erf,
    Abs,
    Floor,
    Scale,
    Add,
    Sub,
    Mul,
    Div,
    Equal,
    Less,
    Select,
    RowSum,
    RowMax,
    ColumnSum,
    ColumnMax,
}

/// Appends the assignments, batched into as few launches as possible.
pub fn assign(steps: &mut Steps, assignments: &[Assignment]) {
    let job = |&Assignment { from, addend, to }: &Assignment| {
        (
            arguments![from, addend, to, to.rows, to.columns],
            blocks_over(to),
        )
    };
    for (jobs, blocks) in KernelArguments::jobs(&assignments.iter().map(job).collect::<Vec<_>>()) {
        steps.launch(
            (KernelModule::Elementwise, "copy"),
            [blocks, 1],
            [THREADS, 1],
            jobs,
        );
    }
}

/// Copies `from` to `to`, converting its type if needed. Nothing is appended if they are the same view.
pub fn copy(steps: &mut Steps, from: View, to: View) {
    if from == to {
    } else if from.dtype == to.dtype && from.is_dense() && to.is_dense() {
        steps.list.push(Step::Memcpy(Memcpy { from, to }));
    } else if from.dtype.is_float() && to.dtype.is_float() {
        assign(
            steps,
            &[Assignment {
                from: Some(from),
                addend: None,
                to,
            }],
        );
    } else {
        primitive(steps, PrimitiveKind::Same, 0.0, &[from], to);
    }
}

/// Makes several copies, in one launch if they are of floating-point numbers.
pub fn copy_all(steps: &mut Steps, copies: impl Iterator<Item = (View, View)>) {
    let mut assignments = Vec::new();
    for (from, to) in copies.filter(|(from, to)| from != to) {
        match (Some(from), to.dtype.is_float()) {
            (from, true) => assignments.push(Assignment {
                from,
                addend: None,
                to,
            }),
            _ => copy(steps, from, to),
        }
    }
    assign(steps, &assignments);
}

/// Appends `y = Σ terms`, summed in order and in f32. `terms` is matrices of `y`'s shape, one below another.
pub fn sum_terms(steps: &mut Steps, terms: View, y: View) {
    let arguments = arguments![terms, y, y.rows, y.columns, terms.rows / y.rows];
    steps.launch_over((KernelModule::Elementwise, "sum_terms"), y, arguments);
}

/// Copies `from` to `to`, or zeroes `to` if `from` is `None`.
pub fn copy_or_zero(steps: &mut Steps, from: Option<View>, to: View) {
    match from {
        Some(from) => copy(steps, from, to),
        None if to.is_dense() => steps.list.push(Step::Zero(to)),
        None => primitive(steps, PrimitiveKind::Fill, 0.0, &[], to),
    }
}

/// Appends `y = x * other * factor`, in any floating-point types.
pub fn multiply(steps: &mut Steps, x: View, other: Option<View>, factor: f32, y: View) {
    let arguments = arguments![x, other, y, y.rows, y.columns, factor];
    steps.launch_over((KernelModule::Elementwise, "multiply"), y, arguments);
}

/// Appends a slow, general elementwise op or reduction. `number` is its constant, or the length of the
/// reduced axis.
pub fn primitive(steps: &mut Steps, function: PrimitiveKind, number: f64, x: &[View], y: View) {
    let [first, second, third] = [0, 1, 2].map(|operand| x.get(operand).copied());
    let arguments = arguments![
        first,
        second,
        third,
        y,
        number,
        y.rows,
        y.columns,
        function as u32
    ];
    steps.launch(
        (KernelModule::Elementwise, "primitive"),
        [y.elements().div_ceil(THREADS), 1],
        [THREADS, 1],
        arguments,
    );
}

/// Appends dropout. If `x` is a tensor-parallel shard, `first` holds the index of its first column in the
/// whole tensor.
pub fn dropout(
    steps: &mut Steps,
    [x, keys, y]: [View; 3],
    first: Option<View>,
    rate: f32,
    salt: u32,
) {
    let arguments = arguments![
        x,
        y,
        pointer(keys),
        pointer(first),
        x.rows,
        x.columns,
        salt,
        rate
    ];
    steps.launch_over((KernelModule::Elementwise, "dropout"), x, arguments);
}

/// Appends a clamp of `x[0]` between the scalars `x[1]` and `x[2]`. With `dy`, it writes the gradient
/// of `x[0]` instead, plus any running `total`.
pub fn clamp(steps: &mut Steps, x: &[View], dy: Option<View>, total: Option<View>, y: View) {
    let [low, high] = [x[1], x[2]].map(pointer);
    let arguments = arguments![x[0], dy, total, y, low, high, y.rows, y.columns];
    steps.launch_over((KernelModule::Elementwise, "clamp"), y, arguments);
}

/// Appends an activation, which with two `inputs` is gated, as in SwiGLU. With no `gradients` it writes
/// `y`. Otherwise it is the backward pass: it reads the output's gradient from `y`, and writes a gradient
/// for each input.
pub fn activation(
    steps: &mut Steps,
    function: Activation,
    inputs: &[View],
    y: View,
    gradients: &[View],
) {
    let aligned_bf16 = inputs
        .iter()
        .chain(gradients)
        .chain([&y])
        .all(|view| view.is_aligned_bf16());
    let kernel = if gradients.is_empty() {
        "activation_forward"
    } else {
        "activation_backward"
    };
    let function: u32 = match function {
        Activation::Silu => 0,
        Activation::GeluTanh => 1,
        Activation::Gelu => 2,
        Activation::Sigmoid => 3,
    };
    let [up, dx, d_up] =
        [inputs.get(1), gradients.first(), gradients.get(1)].map(Option::<&View>::copied);
    let arguments = arguments![inputs[0], up, y, dx, d_up, y.rows, y.columns, function];
    steps.launch_over(
        (KernelModule::Activation { aligned_bf16 }, kernel),
        y,
        arguments,
    );
}
