//! The attention backward pass, which recomputes the softmax block by block from the saved logsumexp.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{Attention, AttentionTask, KEY_BLOCK, QUERY_BLOCK, QueryBlock, corner, zero_outside};
use crate::kernels::cpu::{
    Element, Matrix, MatrixMut,
    elementwise::{Write, write_serial},
    lanes::{LANES, add_row, dot, exp, load, soft_cap_slope, store, vectorized, write_row},
    parallel::{map, map_rows},
    scratch::Scratch,
    with_element,
};

/// The outputs of the attention backward pass.
pub struct AttentionGradients<'a> {
    pub dq: MatrixMut<'a>,
    pub dk: MatrixMut<'a>,
    pub dv: MatrixMut<'a>,
}

/// The forward pass's output and logsumexp, and the gradient of that output.
#[derive(Clone, Copy)]
struct SavedTensors<'a> {
    out: Matrix<'a>,
    lse: Matrix<'a>,
    d_out: Matrix<'a>,
}

impl Attention<'_> {
    /// Writes dq, dk and dv. Each example must attend only to its own keys, as in training. Under
    /// context parallelism there are also keys that no query attends to.
    pub fn backward(self, out: Matrix, lse: Matrix, d_out: Matrix, gradients: AttentionGradients) {
        let AttentionGradients { mut dq, dk, dv } = gradients;
        let (heads, tokens) = (self.heads_in_a_task(self.segments().count()), self.k.rows());
        let parts = self.heads() / heads;
        // Tasks that share a KV head would race on its dk and dv, so each has its own accumulators, which
        // are summed at the end.
        let mut sums = [(); 2].map(|()| Scratch::<f32>::shared(parts * tokens, self.head_dim));
        let mut by_part = sums.each_mut().map(|sums| {
            let mut rest = sums.view_mut();
            (0..parts)
                .map(|_| rest.take_rows(tokens))
                .collect::<Vec<_>>()
        });

        let skip = |by_part: &mut [Vec<MatrixMut>; 2], keys: usize| {
            for sums in by_part.iter_mut().flatten() {
                let mut unseen = sums.take_rows(keys);
                (0..keys).for_each(|row| unseen.row(row).fill(0.0_f32));
            }
        };
        let (mut tasks, mut reached) = (Vec::new(), 0);
        for queries in self.segments() {
            let mut dq = dq.take_rows(queries.len());
            let keys = self.visible_to_any(queries.clone());
            assert!(reached <= keys.start, "an example sees the keys of another");
            skip(&mut by_part, keys.start - reached);
            reached = keys.end;
            for task in self.tasks(queries, heads) {
                let [dk, dv] = by_part
                    .each_mut()
                    .map(|sums| sums[task.heads.start / heads].take_rows(task.keys.len()));
                tasks.push((
                    task,
                    AttentionGradients {
                        dq: dq.take_columns(heads * self.head_dim),
                        dk,
                        dv,
                    },
                ));
            }
        }
        skip(&mut by_part, tokens - reached);
        let saved = SavedTensors { out, lse, d_out };
        tasks.sort_by_key(|(task, _)| task.order());
        map(tasks, |(task, gradients)| {
            with_element!(out.float(), T => vectorized!(simd => run::<_, T>(simd, &task, saved, gradients)));
        });

        for (sums, gradient) in sums.iter().zip([dk, dv]) {
            map_rows(gradient, |rows, gradient| {
                let part = |part: usize| {
                    sums.view()
                        .slice_rows(part * tokens + rows.start..part * tokens + rows.end)
                };
                let by_part: Vec<Matrix> = (0..parts).map(part).collect();
                with_element!(out.float(), T => vectorized!(simd => sum_groups::<_, T>(simd, &by_part, self.group() / heads, gradient)));
            });
        }
    }
}

#[simd]
fn run<S: Simd, T: Element>(
    simd: S,
    task: &AttentionTask,
    saved: SavedTensors,
    gradients: AttentionGradients,
) {
    let AttentionGradients {
        mut dq,
        mut dk,
        mut dv,
    } = gradients;
    let Attention {
        engine,
        q,
        head_dim,
        scale,
        soft_cap,
        ..
    } = task.attention;
    let [k, v] = task.keys_and_values();
    let (k_t, v_t, k) = (engine.pack(k.t()), engine.pack(v.t()), engine.pack(k));
    let mut wide = [(); 2].map(|()| Scratch::<f32>::new(QUERY_BLOCK, KEY_BLOCK + LANES));
    let mut narrow = [(); 2].map(|()| Scratch::<T>::new(QUERY_BLOCK, KEY_BLOCK + 2 * LANES));
    let [mut scores, mut d_weights] = wide.each_mut().map(Scratch::view_mut);
    let [mut weights, mut d_scores] = narrow.each_mut().map(Scratch::view_mut);
    let mut dq_sum = Scratch::<f32>::new(QUERY_BLOCK, head_dim);
    // Rows of dk and dv are zeroed just before their first use, so that they are in cache for it.
    let mut reached = 0;

    for QueryBlock {
        queries,
        head,
        rows: own_rows,
        columns,
    } in task.blocks()
    {
        let rows = queries.len();
        let [q, out, d_out] =
            [q, saved.out, saved.d_out].map(|x| task.head_slice(x, queries.clone(), head));
        out.prefetch();
        let (packed_q, packed_d_out) = (engine.pack(q), engine.pack(d_out));
        // Flash attention's delta for each query, `dot(out, d_out)`, which the softmax's gradient subtracts
        // from `d_weights`.
        let mut deltas = [0.0; QUERY_BLOCK];
        for (row, delta) in deltas.iter_mut().enumerate().take(rows) {
            *delta = dot(simd, out.row::<T>(row), d_out.row::<T>(row));
        }

        let mut dq_sum = dq_sum.view_mut().take_rows(rows);
        let mut mode = Write::Replace;
        for keys in task.key_blocks(queries.clone()) {
            for (left, right, block) in [(q, &k_t, &mut scores), (d_out, &v_t, &mut d_weights)] {
                let block = corner(block.reborrow(), rows, keys.len());
                engine.multiply(
                    left,
                    right.view().slice_columns(keys.clone()),
                    block,
                    Write::Replace,
                );
            }
            for (row, query) in queries.clone().enumerate() {
                let [visible, vectors] = task.visible_in(query, &keys);
                let query_lse = saved.lse.row::<f32>(query)[head];
                let (scores, d_weights) = (scores.row::<f32>(row), d_weights.row::<f32>(row));
                let (weights, d_scores) = (weights.row::<T>(row), d_scores.row::<T>(row));
                zero_outside(weights, &vectors, keys.len());
                zero_outside(d_scores, &vectors, keys.len());
                for at in vectors.step_by(LANES) {
                    let logits = task.attention.logits(simd, scores, at, &visible);
                    let weight = exp(logits - query_lse);
                    let mut d_score = weight * (load(simd, d_weights, at) - deltas[row]) * scale;
                    if let Some(cap) = soft_cap {
                        d_score *= soft_cap_slope(logits, cap);
                    }
                    // A masked key has zero weight, but its other factors may be NaN, so its gradient is
                    // set to zero explicitly.
                    store(weight.simd_eq(0.0).select(weight, d_score), d_scores, at);
                    store(weight, weights, at);
                }
            }

            for row in reached..keys.end {
                dk.row(row).fill(0.0_f32);
                dv.row(row).fill(0.0_f32);
            }
            reached = reached.max(keys.end);
            let [weights, d_scores] = [&weights, &d_scores]
                .map(|x| x.view().slice_rows(0..rows).slice_columns(0..keys.len()));
            engine.multiply(
                weights.t(),
                packed_d_out.view(),
                dv.slice_rows(keys.clone()),
                Write::Add,
            );
            engine.multiply(
                d_scores.t(),
                packed_q.view(),
                dk.slice_rows(keys.clone()),
                Write::Add,
            );
            engine.multiply(d_scores, k.view().slice_rows(keys), dq_sum.reborrow(), mode);
            mode = Write::Add;
        }
        let mut dq = dq.slice_rows(own_rows);
        write_serial(dq_sum.view(), dq.slice_columns(columns), Write::Replace);
    }
}

/// Sums the partial dk or dv of the tasks that share a KV head, into that head's columns of `out`.
#[simd]
fn sum_groups<S: Simd, T: Element>(simd: S, by_part: &[Matrix], group: usize, mut out: MatrixMut) {
    let mut sum = vec![0.0_f32; by_part[0].columns()];
    for row in 0..out.rows() {
        for (parts, out) in by_part
            .chunks(group)
            .zip(out.row::<T>(row).chunks_mut(sum.len()))
        {
            write_row(simd, parts[0].row::<f32>(row), 1.0, &mut sum);
            for part in &parts[1..] {
                add_row(simd, part.row::<f32>(row), 1.0, &mut sum);
            }
            write_row(simd, &sum, 1.0, out);
        }
    }
}
