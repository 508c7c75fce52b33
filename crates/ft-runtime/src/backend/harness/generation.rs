//! The harness's cases for generation: attention over a paged KV cache, and sampling.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rand::{Rng, seq::SliceRandom};

use super::{attention::attention_op, trial::Trial};
use ft_graph::{
    Primitive,
    ops::{Attention, PagedAttention, Sample},
};

/// The tokens in a page of the cache.
const PAGE: usize = 16;

/// A sequence in a pass: how many of its tokens are in the cache already, and how many are new.
pub type Sequence = [usize; 2];

/// A pass that mixes decode steps with prefill chunks, in any order.
pub fn paged_attention(t: &mut Trial) -> Result<()> {
    let (op, width, kv_width) = attention_op(t, 3);
    let chunks = t.in_turn(&[1, 2, 0, 1]);
    let mut sequences = Vec::from_iter((0..t.size(1..=9)).map(|_| [t.size(0..=90), 1]));
    sequences.extend((0..chunks).map(|_| [t.size(0..=150), t.size(2..=70)]));
    sequences.shuffle(&mut t.random);
    let padding = t.pick(&[0, 1, 20]);
    attend_to_pages(t, op, [width, kv_width], &sequences, padding)
}

/// Writes the sequences' new tokens to a cache whose pages are shuffled, and attends over it. A
/// sequence may share its first pages with the one before, and a chunk may start with a bidirectional
/// span. Padding follows, with one scratch row for all its writes.
pub fn attend_to_pages(
    t: &mut Trial,
    op: Attention,
    [width, kv_width]: [usize; 2],
    sequences: &[Sequence],
    padding: usize,
) -> Result<()> {
    let pages_of = |[cached, new]: Sequence| (cached + new).div_ceil(PAGE);
    let mut free = Vec::from_iter(0..sequences.iter().copied().map(pages_of).sum::<usize>() + 1);
    let scratch = free.len() * PAGE;
    free.shuffle(&mut t.random);
    let (mut key_rows, mut spans, mut slots) = (Vec::new(), Vec::new(), Vec::new());
    let mut pages: Vec<usize> = Vec::new();
    for &[cached, new] in sequences {
        pages.truncate(if t.chance(0.3) { cached / PAGE } else { 0 });
        pages.extend(free.drain(..pages_of([cached, new]) - pages.len()));
        let first = key_rows.len();
        key_rows.extend((0..cached + new).map(|at| (pages[at / PAGE] * PAGE + at % PAGE) as u32));
        let start = first + cached;
        let joint = start + if t.chance(0.4) { t.size(1..=new) } else { 0 };
        spans.extend((start..start + new).map(|own| [first, own, joint.max(own + 1)]));
        slots.extend(&key_rows[start..]);
        pages.truncate(cached / PAGE);
    }
    spans.extend(vec![[0, 0, 1]; padding]);
    slots.extend(vec![scratch as u32; padding]);
    key_rows.extend(vec![free[0] as u32; t.size(0..=200)]);

    let tokens = spans.len();
    let slots = t.indices(slots, &[tokens])?;
    let mut inputs = vec![t.activations(tokens, width)?];
    for _ in ["keys", "values"] {
        let cache = t.activations(scratch + 1, kv_width)?;
        let new = t.activations(tokens, kv_width)?;
        inputs.push(t.g.primitive(Primitive::Scatter, &[cache, slots, new]));
    }
    let spans = spans.concat().into_iter().map(|key| key as u32).collect();
    inputs.push(t.indices(spans, &[tokens, 3])?);
    let keys = key_rows.len();
    inputs.push(t.indices(key_rows, &[keys])?);
    let output = t.g.apply(PagedAttention(op), &inputs);
    t.compare(&[output], &[])
}

/// Rows that each have their own settings. Some have many equal logits, as those from bf16 do.
pub fn sample(t: &mut Trial) -> Result<()> {
    let (rows, most_tokens) = t.in_turn(&[(24, 300), (3, 20_000), (40, 12), (8, 2000)]);
    let (rows, vocabulary) = (t.size(1..=rows), t.size(1..=most_tokens));
    let columns = vocabulary + t.pick(&[0, 0, 1, 37]);
    let (mut logits, mut settings, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    let (mut entries, mut amounts) = (Vec::new(), Vec::new());
    for row in 0..rows {
        let (spread, step) = (t.pick(&[0.01, 3.0, 3.0, 40.0]), t.pick(&[1e-6_f32, 0.5]));
        let mut logit = |_| (t.random.random_range(-spread..spread) / step).round() * step;
        logits.extend((0..vocabulary).map(&mut logit));
        // The padding would win if it could be chosen.
        logits.resize((row + 1) * columns, spread + 1.0);
        settings.extend([
            t.pick(&[0.0, 0.05, 0.7, 1.0, 1.0, 30.0]),
            t.pick(&[0.0, 0.0, 1.0, 5.0, 50.0, 1e6]),
            t.pick(&[1.0, 1.0, 0.0, 0.31, 0.93]),
            t.pick(&[0.0, 0.0, 0.05, 0.6, 1.0]),
        ]);
        let target = t.random.random_range(0..vocabulary as u32);
        targets.push(if t.chance(0.15) { target } else { Sample::NONE });
        let (share, penalty) = (t.pick(&[0.0, 0.05, 0.7]), t.pick(&[1.0, 1.3, 0.5]));
        for token in 0..columns {
            if t.chance(share) {
                entries.push((row * columns + token) as u32);
                amounts.extend([penalty, t.pick(&[0.0_f32, 0.0, -0.5, 2.0, -1e30])]);
            }
        }
    }
    let count = (entries.len() + t.pick(&[0, 1, 50])).max(1);
    entries.resize(count, Sample::NONE);
    amounts.resize(2 * count, 1.0);

    let [logits, settings, amounts] = [(logits, rows), (settings, rows), (amounts, count)]
        .map(|(numbers, rows): (Vec<f32>, _)| Tensor::from_vec(numbers, (rows, ()), &Device::Cpu));
    let inputs = [
        t.input(logits?),
        t.input(settings?),
        t.indices_below(rows, u32::MAX as usize)?,
        t.indices(targets, &[rows])?,
        t.indices(entries, &[count])?,
        t.input(amounts?),
    ];
    let outputs = t.g.apply_all(Sample { vocabulary }, &inputs);
    t.compare(&outputs, &[])
}
