//! The harness's cases for what only a GPU has: fused ops at the aligned sizes of real models, and
//! kernels for the small primitives that the CPU backend leaves to Candle.

use anyhow::Result;
use candle_core::DType;

use super::{Case, attention::attend_to_examples, generation::attend_to_pages, trial::Trial};
use ft_graph::{
    Dot, Primitive, Reduce, Shape, Unary, Value,
    ops::{Activation, Attention, EmbeddingLookup, Glu, RmsNorm, Rope},
};

pub const ALL: &[Case] = &[
    Case::new("small primitives", small_primitives),
    Case::new("tiled attention", attention),
    Case::new("wide attention", wide_attention),
    Case::new("decoding", |t| decoding(t, [128, 256, 64, 72])),
    Case::new("wide decoding", |t| decoding(t, WIDE_HEADS)),
    Case::new("paged prefill", paged_prefill),
    Case::new("paged decoding", paged_decoding),
    Case::new("RMSNorm + RoPE", norm_and_rope),
    Case::new("RMSNorm + residual", norm_and_residual),
    Case::new("merged projections", projections),
];

/// Head sizes whose tiles do not fit the shared memory of some GPUs, or of any.
const WIDE_HEADS: [usize; 4] = [512, 328, 256, 260];

fn small_primitives(t: &mut Trial) -> Result<()> {
    let (rows, columns) = (t.size(2..=40), t.size(2..=40));
    let (x, bound) = (
        t.uniform(DType::F32, &[rows, columns], 0.1..=2.0)?,
        t.indices_below(columns, columns)?,
    );
    let g = &mut t.g;
    let mut outputs = Vec::from(
        [Unary::Exp, Unary::Log, Unary::Sqrt, Unary::Tanh, Unary::Erf].map(|op| g.unary(op, x)),
    );
    let signed = g.shift(x, -1.0);
    outputs.extend([Unary::Abs, Unary::Floor].map(|op| g.unary(op, signed)));
    for (reduce, axis) in [
        (Reduce::Sum, 0),
        (Reduce::Sum, 1),
        (Reduce::Max, 0),
        (Reduce::Max, 1),
    ] {
        let reduced = g.reduce(reduce, x, axis);
        outputs.extend([g.sub(x, reduced), g.mul(x, reduced), g.div(x, reduced)]);
    }
    let (index, three) = (
        g.primitive(Primitive::Iota(columns), &[]),
        g.constant(bound, 3.0),
    );
    let (third, sum) = (g.div(index, three), g.add(index, bound));
    let (below, same) = (g.less(index, bound), g.equal(third, bound));
    let (scaled, column) = (g.scale(x, 0.3), g.slice(x, 1, 1, 1));
    outputs.extend([
        third,
        sum,
        g.to_f32(same),
        g.select(below, x, scaled),
        g.reshape(column, &[rows]),
    ]);
    let draws = g.primitive(
        Primitive::Uniform {
            salt: 7,
            columns: 5,
        },
        &[sum],
    );
    let narrow = g.convert(x, DType::BF16);
    let widened = g.to_f32(narrow);
    outputs.push(g.reduce(Reduce::Sum, widened, 0));
    outputs.extend([draws, g.transpose(x, 0, 1)]);
    outputs.extend([g.concat(&[x, scaled], 0), g.concat(&[column, x], 1)]);
    t.compare(&outputs, &[])
}

fn attention_op(t: &mut Trial, head_dims: &[usize]) -> Attention {
    let head_dim = t.in_turn(head_dims);
    Attention {
        head_dim,
        scale: 1.0 / (head_dim as f32).sqrt(),
        soft_cap: t.in_turn(&[None, Some(50.0), Some(1.5)]),
        window: t.in_turn(&[None, None, Some(100), None, Some(17)]),
    }
}

fn attention(t: &mut Trial) -> Result<()> {
    let op = attention_op(t, &[128, 256, 64, 72, 80]);
    let lengths = [t.size(1..=70), t.size(200..=330), t.size(1..=70)];
    packed_attention(t, op, &lengths)
}

fn wide_attention(t: &mut Trial) -> Result<()> {
    let op = attention_op(t, &WIDE_HEADS);
    let lengths = [t.size(1..=20), t.size(130..=160), t.size(1..=20)];
    packed_attention(t, op, &lengths)
}

fn packed_attention(t: &mut Trial, op: Attention, lengths: &[usize]) -> Result<()> {
    let (kv_heads, group) = t.pick(&[(1, 2), (2, 1)]);
    let (inputs, outputs) = attend_to_examples(
        t,
        op,
        [group * kv_heads, kv_heads].map(|heads| heads * op.head_dim),
        lengths,
    )?;
    t.compare_all(&outputs, &inputs)
}

/// Two prefill chunks with a decode step between them, at a head size for each tiled kernel.
fn paged_prefill(t: &mut Trial) -> Result<()> {
    let op = attention_op(t, &[128, 328, 56, 256, 512, 72]);
    let sequences = [
        [t.size(0..=40), 12],
        [30, 1],
        [t.size(0..=150), t.size(100..=130)],
    ];
    attend_to_pages(t, op, [2 * op.head_dim, op.head_dim], &sequences, 3)
}

/// So few decode steps that their keys are split among blocks, some of which get none.
fn paged_decoding(t: &mut Trial) -> Result<()> {
    let (op, group) = (
        attention_op(t, &[128, 512, 64, 264]),
        t.in_turn(&[5, 3, 8, 1]),
    );
    let sequences = [[t.size(520..=1100), 1], [0, 1]];
    attend_to_pages(t, op, [group * op.head_dim, op.head_dim], &sequences, 0)
}

/// A decode step: one new token for each of two sequences.
fn decoding(t: &mut Trial, head_dims: [usize; 4]) -> Result<()> {
    let (op, [first, second]) = (
        attention_op(t, &head_dims),
        [(); 2].map(|()| t.size(1..=300) as u32),
    );
    let spans = t.indices(
        vec![300, 299 + first, 300 + first, 0, second - 1, second],
        &[2, 3],
    )?;
    let inputs = [
        t.activations(2, 2 * op.head_dim)?,
        t.activations(600, op.head_dim)?,
        t.activations(600, op.head_dim)?,
        spans,
    ];
    let outputs = t.g.apply_all(op, &inputs);
    t.compare(&outputs, &[])
}

/// Appends an RMSNorm, and returns its input, its weight and its output.
fn normalised(t: &mut Trial, width: usize, runs: usize) -> Result<[Value; 3]> {
    let rows = t.size(1..=60);
    let (x, weight) = (
        t.activations(rows, runs * width)?,
        t.uniform(DType::F32, &[width], -1.0..=1.0)?,
    );
    Ok([
        x,
        weight,
        t.g.apply(
            RmsNorm {
                epsilon: 1e-6,
                offset: 1.0,
            },
            &[x, weight],
        ),
    ])
}

fn norm_and_rope(t: &mut Trial) -> Result<()> {
    let (head_dim, rotary_dim) =
        t.in_turn(&[(256, 64), (128, 128), (72, 72), (45, 18), (512, 512)]);
    let rope = Rope {
        inverse: false,
        head_dim: (rotary_dim < head_dim).then_some(head_dim),
    };
    let [x, weight, heads] = normalised(t, head_dim, 3)?;
    let (table, positions) = (
        t.uniform(DType::F32, &[50, rotary_dim], -1.0..=1.0)?,
        t.indices_below(t.g.dims(x)[0], 50)?,
    );
    let (y, wanted) = (
        t.g.apply(rope, &[heads, table, positions]),
        t.in_turn(&[2, 1, 1]),
    );
    t.compare_all(&[y], &[x, weight][..wanted])
}

fn norm_and_residual(t: &mut Trial) -> Result<()> {
    let width = t.in_turn(&[1152, 4096, 8192, 100]);
    let [x, weight, y] = normalised(t, width, 1)?;
    let residual = t.activations(t.g.dims(x)[0], width)?;
    let (sum, wanted) = (t.g.add(residual, y), t.in_turn(&[2, 1, 2]));
    t.compare_all(&[sum], &[x, weight][..wanted])
}

/// An MLP's gate and up projections, each with or without a bias and a LoRA adapter.
fn projections(t: &mut Trial) -> Result<()> {
    let (rows, width, inner) = (t.size(1..=700), 8 * t.size(1..=8), 8 * t.size(1..=8));
    let (x, stored, dtype) = (t.activations(rows, width)?, t.weight_dtype(), t.dtype);
    let dot = Dot {
        transposed: [false, true],
        precision: dtype,
        dtype,
    };
    let (mut variables, mut outputs) = (vec![x], Vec::new());
    for _ in ["gate", "up"] {
        let weight = t.uniform(stored, &[inner, width], -0.2..=0.2)?;
        variables.extend((stored == DType::F32).then_some(weight));
        let mut y = t.g.dot(dot, x, weight);
        if t.chance(0.5) {
            let bias = t.uniform(DType::F32, &[inner], -1.0..=1.0)?;
            let lookup = [
                t.g.reshape(bias, &[1, inner]),
                t.g.fill(Shape::new(DType::U32, [rows]), 0.0),
            ];
            let repeated = t.g.apply(EmbeddingLookup::plain(dtype), &lookup);
            y = t.g.add(repeated, y);
            variables.push(bias);
        }
        if t.chance(0.7) {
            let rank = t.pick(&[3, 4, 8, 16]);
            let [a, b] = [
                t.uniform(DType::F32, &[rank, width], -0.2..=0.2)?,
                t.uniform(DType::F32, &[inner, rank], -0.2..=0.2)?,
            ];
            let low_rank = t.g.dot(dot, x, a);
            let low_rank = t.g.scale(low_rank, 2.0);
            let term = t.g.dot(dot, low_rank, b);
            y = t.g.add(y, term);
            variables.extend([a, b]);
        }
        outputs.push(y);
    }
    let y = t.g.apply(Glu(Activation::GeluTanh), &outputs);
    t.compare_all(&[y], &variables)
}
