//! The harness's cases for attention.

use anyhow::Result;
use rand::seq::SliceRandom;

use super::trial::Trial;
use ft_graph::{Primitive, Value, ops::Attention, passes::context_chunks};

/// A random attention op, with the widths of its queries and of its keys.
pub fn attention_op(t: &mut Trial, most_heads: usize) -> (Attention, usize, usize) {
    let (head_dim, window) = (t.pick(&[6, 16, 22, 64, 72, 128, 256]), t.size(1..=300));
    let op = Attention {
        head_dim,
        scale: t.pick(&[1.0, 2.0]) / (head_dim as f32).sqrt(),
        soft_cap: t.pick(&[None, None, Some(1.5), Some(50.0)]),
        window: t.chance(0.5).then_some(window),
    };
    let (kv_heads, group) = (t.size(1..=most_heads), t.size(1..=most_heads));
    (op, kv_heads * group * head_dim, kv_heads * head_dim)
}

pub fn attention(t: &mut Trial) -> Result<()> {
    let (longest, examples, most_heads) =
        t.pick(&[(70, 4, 3), (70, 4, 3), (330, 2, 2), (900, 1, 1)]);
    let (op, width, kv_width) = attention_op(t, most_heads);
    let lengths: Vec<usize> = (0..t.size(1..=examples))
        .map(|_| t.size(1..=longest))
        .collect();
    let (inputs, outputs) = attend_to_examples(t, op, [width, kv_width], &lengths)?;
    t.compare(&outputs, &inputs)
}

/// Attention over packed examples of these lengths, some with a bidirectional prefix. Returns q, k
/// and v, and the op's outputs.
pub fn attend_to_examples(
    t: &mut Trial,
    op: Attention,
    widths: [usize; 2],
    lengths: &[usize],
) -> Result<([Value; 3], Vec<Value>)> {
    let spans = example_spans(t, lengths);
    attend(t, op, widths, &spans, spans.len())
}

/// The spans of packed examples of these lengths, some with a bidirectional prefix.
fn example_spans(t: &mut Trial, lengths: &[usize]) -> Vec<[u32; 3]> {
    let mut spans = Vec::new();
    for &length in lengths {
        let first = spans.len();
        let prefix = if t.chance(0.4) { t.size(1..=length) } else { 0 };
        let unwindowed = if t.chance(0.5) { prefix } else { 0 };
        let span = |own: usize| {
            let anchor = if own < first + unwindowed { first } else { own };
            [first, anchor, (own + 1).max(first + prefix)].map(|key| key as u32)
        };
        spans.extend((first..first + length).map(span));
    }
    spans
}

fn attend(
    t: &mut Trial,
    op: Attention,
    [width, kv_width]: [usize; 2],
    spans: &[[u32; 3]],
    keys: usize,
) -> Result<([Value; 3], Vec<Value>)> {
    let (q, k, v) = (
        t.activations(spans.len(), width)?,
        t.activations(keys, kv_width)?,
        t.activations(keys, kv_width)?,
    );
    let spans = t.indices(spans.concat(), &[spans.len(), 3])?;
    Ok(([q, k, v], t.g.apply_all(op, &[q, k, v, spans])))
}

/// One context-parallel rank's two chunks of queries, over all the keys. Some keys get no gradient.
pub fn context_parallel_attention(t: &mut Trial) -> Result<()> {
    let (head_dim, [kv_heads, group], soft_cap) = t.in_turn(&[
        (64, [1, 9], None),
        (256, [1, 2], Some(50.0)),
        (328, [1, 2], None),
        (128, [2, 2], Some(100.0)),
        (22, [2, 1], None),
    ]);
    let window = t.chance(0.3).then_some(t.size(1..=100));
    // Without a cap the scores are far apart, so that a later tile raises the softmax's running maximum.
    let scale = soft_cap.map_or(3.0, |_| 1.0) / (head_dim as f32).sqrt();
    let op = Attention {
        head_dim,
        scale,
        soft_cap,
        window,
    };
    let ranks = t.size(2..=3);
    let (keys, index) = (2 * ranks * t.size(40..=70), t.size(1..=ranks) - 1);
    let first = t.size(1..=40);
    let all = example_spans(t, &[first, keys - first]);
    let spans = context_chunks(keys, ranks, index)
        .map(|chunk| &all[chunk])
        .concat();
    let widths = [group, 1].map(|heads| heads * kv_heads * head_dim);
    let (inputs, outputs) = attend(t, op, widths, &spans, keys)?;
    t.compare_all(&outputs, &inputs)
}

/// Writes a few new tokens of several sequences to a KV cache, and attends over the cache.
pub fn kv_cache_attention(t: &mut Trial) -> Result<()> {
    const CAPACITY: usize = 400;
    let ((op, width, kv_width), sequences) = (attention_op(t, 3), t.size(1..=3));
    let mut rows: Vec<usize> = (0..sequences).map(|sequence| sequence * CAPACITY).collect();
    rows.shuffle(&mut t.random);
    let mut spans = Vec::new();
    for first in rows {
        let (start, new) = (first + t.size(1..=CAPACITY - 60), t.pick(&[1, 1, 2, 60]));
        spans.extend(
            (start..start + new).flat_map(|own| [first, own, own + 1].map(|key| key as u32)),
        );
    }
    let tokens = spans.len() / 3;
    let own = t.indices(
        spans.iter().skip(1).step_by(3).copied().collect(),
        &[tokens],
    )?;
    let mut inputs = vec![t.activations(tokens, width)?];
    for _ in ["keys", "values"] {
        let (cache, new) = (
            t.activations(sequences * CAPACITY, kv_width)?,
            t.activations(tokens, kv_width)?,
        );
        let written = t.g.primitive(Primitive::Scatter, &[cache, own, new]);
        t.g.update(cache, written);
        inputs.push(written);
    }
    inputs.push(t.indices(spans, &[tokens, 3])?);
    let outputs = t.g.apply_all(op, &inputs);
    t.compare(&outputs, &[])
}
