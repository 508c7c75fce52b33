//! The attention forward pass.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{Attention, AttentionTask, KEY_BLOCK, QUERY_BLOCK, QueryBlock, corner, zero_outside};
use crate::kernels::cpu::{
    Element, MatrixMut,
    elementwise::Write,
    lanes::{LANES, exp, load, scale_row, splat, store, vectorized, write_row},
    parallel::{blocks, map},
    scratch::Scratch,
    with_element,
};

/// The most queries in a task, so that one long example can occupy many threads.
const TASK_QUERIES: usize = 16 * QUERY_BLOCK;

impl Attention<'_> {
    /// Writes the output, and the logsumexp of each query's logits to `lse` (queries by heads) for the
    /// backward pass.
    pub fn forward(self, out: MatrixMut, lse: MatrixMut) {
        self.forward_segments(&Vec::from_iter(self.segments()), out, lse);
    }

    /// Like [`Self::forward`], for the rows of only these segments.
    pub(super) fn forward_segments(
        self,
        segments: &[Range<usize>],
        mut out: MatrixMut,
        mut lse: MatrixMut,
    ) {
        let (mut tasks, heads) = (Vec::new(), self.heads_in_a_task(segments.len()));
        for queries in (segments.iter()).flat_map(|segment| blocks(segment.clone(), TASK_QUERIES)) {
            let skipped = queries.start + out.rows() - self.spans.len();
            out.take_rows(skipped);
            lse.take_rows(skipped);
            let (mut out, mut lse) = (out.take_rows(queries.len()), lse.take_rows(queries.len()));
            let with_outputs = |task| {
                (
                    task,
                    out.take_columns(heads * self.head_dim),
                    lse.take_columns(heads),
                )
            };
            tasks.extend(self.tasks(queries, heads).map(with_outputs));
        }
        tasks.sort_by_key(|(task, ..)| task.order());
        map(tasks, |(task, out, lse)| {
            with_element!(out.float(), T => vectorized!(simd => run::<_, T>(simd, &task, out, lse)));
        });
    }
}

/// One query's softmax statistics over the keys visited so far.
#[derive(Clone, Copy)]
struct OnlineSoftmax {
    max: f32,
    /// The sum of `exp(logit - max)`.
    total: f32,
}

#[simd]
fn run<S: Simd, T: Element>(simd: S, task: &AttentionTask, mut out: MatrixMut, mut lse: MatrixMut) {
    let Attention {
        engine,
        q,
        head_dim,
        ..
    } = task.attention;
    let gathered = task.gathered::<T>();
    let [k, v] = match &gathered {
        Some(copies) => copies.each_ref().map(Scratch::view),
        None => task.keys_and_values(),
    };
    let (k_t, v) = (engine.pack(k.t()), engine.pack(v));
    let mut scores = Scratch::<f32>::new(QUERY_BLOCK, KEY_BLOCK + LANES);
    let mut weights = Scratch::<T>::new(QUERY_BLOCK, KEY_BLOCK + 2 * LANES);
    let mut accumulator = Scratch::<f32>::new(QUERY_BLOCK, head_dim);
    let (mut scores, mut weights, mut accumulator) = (
        scores.view_mut(),
        weights.view_mut(),
        accumulator.view_mut(),
    );

    for QueryBlock {
        queries,
        head,
        rows,
        columns,
    } in task.blocks()
    {
        let mut out = out.slice_rows(rows.clone());
        let (mut out, mut lse) = (out.slice_columns(columns), lse.slice_rows(rows));
        let next_queries = queries.end..task.queries.end.min(queries.end + QUERY_BLOCK);
        task.head_slice(q, next_queries, head).prefetch();
        out.view().prefetch();
        let (q, rows) = (task.head_slice(q, queries.clone(), head), queries.len());
        let mut running = [OnlineSoftmax {
            max: f32::MIN,
            total: 0.0,
        }; QUERY_BLOCK];
        let mut mode = Write::Replace;
        for keys in task.key_blocks(queries.clone()) {
            let block = corner(scores.reborrow(), rows, keys.len());
            engine.multiply(
                q,
                k_t.view().slice_columns(keys.clone()),
                block,
                Write::Replace,
            );

            // The maxima and the exponentials are computed in separate loops, so that the CPU can overlap
            // the rows' dependency chains.
            let before = running;
            for (row, query) in queries.clone().enumerate() {
                let max = to_logits(simd, task, scores.row(row), task.visible_in(query, &keys));
                running[row].max = max.max(running[row].max);
            }
            for (row, query) in queries.clone().enumerate() {
                let OnlineSoftmax { max, total } = &mut running[row];
                if mode == Write::Add && *max > before[row].max {
                    let rescale = (before[row].max - *max).exp();
                    *total *= rescale;
                    scale_row(simd, accumulator.row(row), rescale);
                }
                let [_, vectors] = task.visible_in(query, &keys);
                let (logits, weights) = (scores.row::<f32>(row), weights.row::<T>(row));
                zero_outside(weights, &vectors, keys.len());
                let mut sum = splat(simd, 0.0);
                for at in vectors.step_by(LANES) {
                    let weight = exp(load(simd, logits, at) - *max);
                    sum += weight;
                    store(weight, weights, at);
                }
                *total += sum.reduce_sum();
            }

            let block = corner(weights.reborrow(), rows, keys.len());
            engine.multiply(
                block.view(),
                v.view().slice_rows(keys),
                accumulator.slice_rows(0..rows),
                mode,
            );
            mode = Write::Add;
        }
        for (row, OnlineSoftmax { max, total }) in running.into_iter().take(rows).enumerate() {
            write_row(
                simd,
                accumulator.row::<f32>(row),
                total.recip(),
                out.row::<T>(row),
            );
            lse.row::<f32>(row)[head - task.heads.start] = max + total.ln();
        }
    }
}

/// Turns a row of scores into masked logits in place, and returns the largest.
#[inline(always)]
fn to_logits<S: Simd>(
    simd: S,
    task: &AttentionTask,
    scores: &mut [f32],
    [visible, vectors]: [Range<usize>; 2],
) -> f32 {
    let mut max = splat(simd, f32::MIN);
    for at in vectors.step_by(LANES) {
        let logits = task.attention.logits(simd, scores, at, &visible);
        max = max.max(logits);
        store(logits, scores, at);
    }
    max.reduce_max()
}
