//! Test cases for the kernels that the CPU, GPU and PJRT backends all implement.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::{Rng, seq::SliceRandom};

use super::{
    Case,
    attention::{attention, context_parallel_attention, kv_cache_attention},
    divergence::linear_divergence,
    generation::{paged_attention, sample},
    quantized::{adamw_8bit, blockwise_matmul, int8_matmul},
    recurrent::{cached_causal_conv, cached_gated_delta_rule, causal_conv, gated_delta_rule},
    trial::Trial,
};
use ft_graph::{
    Dot, Primitive, Unary, Value,
    ops::{
        Activation, AdamW, Clamp, Dropout, EmbeddingLookup, GlobalNorm, Glu, LayerNorm,
        LinearCrossEntropy, Pool, QuantizeWeight, RmsNorm, Rope, VocabParallelLogProbs,
    },
};

pub const ALL: &[Case] = &[
    Case::new("matmul", matmuls),
    Case::new("RMSNorm", rms_norm),
    Case::new("LayerNorm", layer_norm),
    Case::new("RoPE", rope),
    Case::new("activation", activation),
    Case::new("SwiGLU/GeGLU", glu),
    Case::new("attention", attention),
    Case::new("KV cache attention", kv_cache_attention),
    Case::new("context-parallel attention", context_parallel_attention),
    Case::new("paged attention", paged_attention),
    Case::new("sampling", sample),
    Case::new("causal convolution", causal_conv),
    Case::new("cached causal convolution", cached_causal_conv),
    Case::new("gated delta rule", gated_delta_rule),
    Case::new("cached gated delta rule", cached_gated_delta_rule),
    Case::new("linear cross-entropy", linear_cross_entropy),
    Case::new("vocab-parallel head", vocab_parallel_head),
    Case::new("linear divergence", linear_divergence),
    Case::new("embedding", embedding),
    Case::new("pooling", pool),
    Case::new("clamp and transpose", clamp),
    Case::new("scatter", scatter),
    Case::new("dropout", dropout),
    Case::new("add and cast", elementwise),
    Case::new("multiply and tanh", multiply),
    Case::new("slice and concat", slice_and_concat),
    Case::new("gradient norm", global_norm),
    Case::new("AdamW", adamw),
    Case::new("4-bit matmul", blockwise_matmul),
    Case::new("8-bit AdamW", adamw_8bit).quantizing(),
    Case::new("int8 matmul", int8_matmul).quantizing(),
];

fn matmuls(t: &mut Trial) -> Result<()> {
    // Only one dimension at a time is large enough to be split into blocks, which keeps the trial
    // cheap.
    let limits = t.pick(&[
        [150, 150, 150],
        [4, 300, 300],
        [32, 100, 300],
        [1700, 40, 40],
        [40, 1200, 70],
        [40, 140, 3500],
    ]);
    let [rows, columns] = [0, 1].map(|axis| t.size(1..=limits[axis]));
    let (dtype, as_in_a_layer) = (t.pick(&[t.dtype, DType::F32]), t.chance(0.5));
    let mut sum = t
        .chance(0.4)
        .then(|| t.uniform(dtype, &[rows, columns], -1.0..=1.0))
        .transpose()?;
    let mut variables = Vec::new();
    for _ in 0..t.pick(&[1, 1, 2, 3]) {
        let depth = t.size(1..=limits[2]);
        let transposed = if as_in_a_layer {
            [false, true]
        } else {
            [t.chance(0.5), t.chance(0.5)]
        };
        for (side, mut dims) in [[rows, depth], [depth, columns]].into_iter().enumerate() {
            if transposed[side] {
                dims.reverse();
            }
            // A bf16 operand's gradient would be bf16, which the f32 tolerance does not allow for.
            let stored = if t.dtype == DType::F32 {
                t.dtype
            } else {
                t.weight_dtype()
            };
            variables.push(t.uniform(stored, &dims, -1.0..=1.0)?);
        }
        let operands = &variables[variables.len() - 2..];
        let term = t.g.dot(
            Dot {
                transposed,
                precision: t.dtype,
                dtype,
            },
            operands[0],
            operands[1],
        );
        sum = Some(sum.map_or(term, |sum| t.g.add(sum, term)));
    }
    // A frozen weight may be bf16 even when the matmul is f32.
    let (x, frozen) = (
        t.activations(rows, 24)?,
        t.uniform(DType::BF16, &[columns, 24], -1.0..=1.0)?,
    );
    let scaled = t.g.dot(
        Dot {
            transposed: [false, true],
            precision: t.dtype,
            dtype,
        },
        x,
        frozen,
    );
    let scaled = t.g.scale(scaled, 0.3);
    t.compare(&[scaled], &[])?;
    t.compare(sum.as_slice(), &variables)
}

fn rms_norm(t: &mut Trial) -> Result<()> {
    let (rows, width, runs) = (t.size(1..=120), t.size(2..=300), t.pick(&[1, 1, 3]));
    let x = t.activations(rows, width * runs)?;
    let weight = t.uniform(DType::F32, &[width], -1.0..=1.0)?;
    let op = RmsNorm {
        epsilon: t.pick(&[1e-6, 0.1]),
        offset: t.pick(&[0.0, 1.0]),
    };
    let y = t.g.apply(op, &[x, weight]);
    t.compare(&[y], &[x, weight])
}

fn clamp(t: &mut Trial) -> Result<()> {
    let (rows, width) = (t.size(1..=200), t.size(1..=300));
    let x = t.activations(rows, width)?;
    // In bf16, some elements lie exactly on the finite bounds.
    let bounds = t.in_turn(&[[-1.0, 1.5], [0.25, 0.5], [-1e30, 1.0]]);
    let [low, high] = bounds.map(|bound| t.uniform(DType::F32, &[], bound..=bound));
    let y = t.g.apply(Clamp, &[x, low?, high?]);
    let y = t.g.transpose(y, 0, 1);
    t.compare(&[y], &[x])
}

fn layer_norm(t: &mut Trial) -> Result<()> {
    let (rows, width, mean) = (t.size(1..=120), t.size(8..=1200), t.pick(&[0.0, 10.0]));
    let x = t.uniform(t.dtype, &[rows, width], mean - 2.0..=mean + 2.0)?;
    let weight = t.uniform(DType::F32, &[width], -1.0..=1.0)?;
    let inputs = [x, weight, t.uniform(DType::F32, &[width], -1.0..=1.0)?];
    let epsilon = t.pick(&[1e-6, 0.1]);
    let y = t.g.apply(LayerNorm { epsilon }, &inputs);
    t.compare(&[y], &inputs)
}

fn rope(t: &mut Trial) -> Result<()> {
    let (rows, heads, rotary_dim) = (t.size(1..=120), t.size(1..=5), 2 * t.size(1..=128));
    let unrotated = t.size(1..=200);
    let op = Rope {
        inverse: false,
        head_dim: t.in_turn(&[Some(rotary_dim + unrotated), None]),
    };
    let x = t.activations(rows, heads * op.head_width(rotary_dim))?;
    let table = t.uniform(DType::F32, &[50, rotary_dim], -1.0..=1.0)?;
    let positions = t.indices_below(rows, 50)?;
    let y = t.g.apply(op, &[x, table, positions]);
    t.compare(&[y], &[x])
}

/// A random activation function, and an input that may reach far into its tails.
fn activation_op(t: &mut Trial) -> Result<(Activation, Value)> {
    let (rows, columns, reach) = (t.size(1..=120), t.size(1..=600), t.pick(&[1.0, 6.0, 200.0]));
    let function = t.in_turn(&[
        Activation::Sigmoid,
        Activation::Silu,
        Activation::GeluTanh,
        Activation::Gelu,
    ]);
    Ok((
        function,
        t.uniform(t.dtype, &[rows, columns], -reach..=reach)?,
    ))
}

fn activation(t: &mut Trial) -> Result<()> {
    let (function, x) = activation_op(t)?;
    let y = t.g.apply(function, &[x]);
    t.compare(&[y], &[x])
}

fn glu(t: &mut Trial) -> Result<()> {
    let (activation, gate) = activation_op(t)?;
    let up = t.uniform(t.dtype, &t.g.dims(gate), -2.0..=2.0)?;
    let y = t.g.apply(Glu(activation), &[gate, up]);
    t.compare(&[y], &[gate, up])
}

fn linear_cross_entropy(t: &mut Trial) -> Result<()> {
    head(t, false, false)
}

fn vocab_parallel_head(t: &mut Trial) -> Result<()> {
    head(t, true, false)
}

/// The cases for kernels that only the CPU has.
pub const CPU_ONLY: &[Case] =
    &[Case::new("int8 head", |t| head(t, t.in_turn(&[false, true]), true)).quantizing()];

fn head(t: &mut Trial, is_vocab_parallel: bool, is_int8: bool) -> Result<()> {
    let (most_rows, largest) = t.pick(&[(60, 1500), (60, 1500), (60, 30), (1500, 300)]);
    let (rows, vocabulary, width) = (t.size(1..=most_rows), t.size(1..=largest), t.size(2..=90));
    let (stored, reach) = (t.weight_dtype(), t.pick(&[0.2, 1.0]));
    let hidden = t.activations(rows, width)?;
    let held = if is_vocab_parallel {
        t.size(2..=largest)
    } else {
        vocabulary
    };
    let vocabulary = if is_vocab_parallel {
        vocabulary + 1
    } else {
        vocabulary
    };
    let weight = t.uniform(stored, &[held, width], -reach..=reach)?;
    let ignored = t.pick(&[0.0, 0.3, 0.3, 0.3, 0.9]);
    let target = |_| {
        if t.chance(ignored) {
            LinearCrossEntropy::IGNORED
        } else {
            t.random.random_range(0..vocabulary as u32)
        }
    };
    let targets = (0..rows).map(target).collect();
    let targets = t.indices(targets, &[rows])?;
    let op = LinearCrossEntropy {
        soft_cap: t.pick(&[None, Some(3.0), Some(30.0)]),
        smoothing: t.pick(&[0.0, 0.0, 0.1]),
    };
    let quantized = match is_int8 {
        true => {
            t.g.apply_all(QuantizeWeight(VocabParallelLogProbs::INT8), &[weight])
        }
        false => Vec::new(),
    };
    let outputs = if is_vocab_parallel {
        // The partition must hold at least two real rows. Otherwise the best rival logit may be
        // `ABSENT`, which would dwarf any error.
        let first = t.size(1..=vocabulary - 1) as u32 - 1;
        let partition = VocabParallelLogProbs {
            moments: t.chance(0.6),
            ..op.vocab_parallel(vocabulary)
        };
        let first = t.indices(vec![first], &[])?;
        t.g.apply_all(
            partition,
            &[&[hidden, weight, targets, first], &quantized[..]].concat(),
        )
    } else {
        t.g.apply_all(op, &[&[hidden, weight, targets], &quantized[..]].concat())
    };
    let variables = [hidden, weight];
    t.compare(
        &outputs,
        &variables[..if stored == DType::F32 && !is_int8 {
            2
        } else {
            1
        }],
    )
}

fn embedding(t: &mut Trial) -> Result<()> {
    let (count, rows, width) = (t.size(1..=200), t.size(1..=40), t.size(1..=400));
    let stored = t.weight_dtype();
    let (table, ids) = (
        t.uniform(stored, &[rows, width], -1.0..=1.0)?,
        t.indices_below(count, rows)?,
    );
    let op = EmbeddingLookup {
        scale: t.pick(&[1.0, 25.3]),
        padding_idx: t.pick(&[None, Some(0)]),
        dtype: t.dtype,
    };
    let y = t.g.apply(op, &[table, ids]);
    t.compare(&[y], (stored == DType::F32).then_some(table).as_slice())
}

fn pool(t: &mut Trial) -> Result<()> {
    let (rows, cells, width) = (t.size(1..=200), t.size(1..=40), t.size(1..=400));
    let (x, ids) = (t.activations(rows, width)?, t.indices_below(rows, cells)?);
    let (scale, dtype) = (t.pick(&[1.0, 1.0 / 9.0]), t.dtype);
    let y = t.g.apply(
        Pool {
            cells,
            scale,
            dtype,
        },
        &[x, ids],
    );
    t.compare(&[y], &[x])
}

fn scatter(t: &mut Trial) -> Result<()> {
    let (rows, width) = (t.size(1..=200), t.size(1..=400));
    let mut ids: Vec<u32> = (0..rows as u32).collect();
    ids.shuffle(&mut t.random);
    let count = t.size(1..=rows);
    let ids = t.indices(ids[..count].to_vec(), &[count])?;
    let (table, new) = (t.activations(rows, width)?, t.activations(count, width)?);
    let y = t.g.primitive(Primitive::Scatter, &[table, ids, new]);
    t.compare(&[y], &[table, new])
}

fn dropout(t: &mut Trial) -> Result<()> {
    let (rows, columns) = (t.size(1..=120), t.size(1..=600));
    let (x, keys) = (
        t.activations(rows, columns)?,
        t.indices_below(rows, u32::MAX as usize)?,
    );
    let op = Dropout {
        rate: t.pick(&[0.05, 0.5]),
        salt: t.random.random(),
    };
    let first = t
        .chance(0.5)
        .then(|| t.indices(vec![rows as u32], &[]))
        .transpose()?;
    let y = t.g.apply(op, &[&[x, keys], first.as_slice()].concat());
    t.compare(&[y], &[x])
}

fn elementwise(t: &mut Trial) -> Result<()> {
    let (rows, columns) = (t.size(1..=120), t.size(1..=600));
    let (a, b) = (
        t.activations(rows, columns)?,
        t.uniform(DType::F32, &[columns, rows], -1.0..=1.0)?,
    );
    let converted = t.g.convert(b, t.dtype);
    let reshaped = t.g.reshape(converted, &[rows, columns]);
    let sum = t.g.add(a, reshaped);
    let doubled = t.g.add(sum, sum);
    t.compare(&[doubled], &[a, b])
}

fn multiply(t: &mut Trial) -> Result<()> {
    let (rows, columns) = (t.size(1..=120), t.size(1..=600));
    let (a, b) = (t.activations(rows, columns)?, t.activations(rows, columns)?);
    let product = t.g.mul(a, b);
    let y = t.g.scale(product, -0.3);
    let capped = t.g.unary(Unary::Tanh, product);
    t.compare(&[y, capped], &[a, b])
}

fn slice_and_concat(t: &mut Trial) -> Result<()> {
    let (dims, axis) = ([(); 3].map(|()| t.size(2..=20)), t.in_turn(&[1, 2, 0]));
    let x = t.uniform(t.dtype, &dims, -2.0..=2.0)?;
    // Cutting the last axis first makes the other ops' input a strided view on a GPU.
    let narrow = t.g.slice(x, 2, 1, dims[2] - 1);
    let whole = t.g.dims(narrow)[axis];
    let (start, length) = (t.size(1..=whole) - 1, t.size(1..=whole));
    let part = t.g.slice(narrow, axis, start, length.min(whole - start));
    let y = t.g.concat(&[part, narrow, part], axis);
    t.compare(&[y], &[x])?;

    // A GPU writes a kernel's output straight into a concatenation, but only into one place of it.
    let x = t.activations(dims[0], dims[1])?;
    let computed = t.g.apply(Activation::Silu, &[x]);
    let twice = t.g.concat(&[computed, computed], 1);
    t.compare(&[twice], &[])
}

fn global_norm(t: &mut Trial) -> Result<()> {
    let lengths = [50, 5000, 400_000].map(|longest| t.size(1..=longest));
    let tensors = lengths.map(|length| t.uniform(DType::F32, &[length], -1.0..=1.0));
    let norm = t.g.apply(
        GlobalNorm,
        &tensors.into_iter().collect::<Result<Vec<_>>>()?,
    );
    t.compare(&[norm], &[])
}

fn adamw(t: &mut Trial) -> Result<()> {
    let dims = [t.size(1..=200), t.size(1..=300)];
    let state = [-1.0, -1.0, -1.0, 0.01].map(|least| t.uniform(DType::F32, &dims, least..=1.0));
    let mut inputs = state.into_iter().collect::<Result<Vec<_>>>()?;
    let clip = t.pick(&[1.0_f32, 0.3, 0.3, 0.0]);
    inputs.push(t.input(Tensor::new(clip, &Device::Cpu)?));
    inputs.push(t.uniform(DType::F32, &[3], 0.1..=1.0)?);
    let op = AdamW {
        beta1: 0.9,
        beta2: 0.95,
        epsilon: t.pick(&[1e-8, 0.1]),
        weight_decay: t.pick(&[0.0, 0.1]),
    };
    let updated = t.g.apply_all(op, &inputs);
    inputs
        .into_iter()
        .zip(updated)
        .for_each(|(old, new)| t.g.update(old, new));
    Ok(())
}
