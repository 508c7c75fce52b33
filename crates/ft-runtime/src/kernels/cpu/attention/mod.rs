//! Flash attention for the CPU: blockwise, with an online softmax, in memory linear in the sequence length.
//!
//! A task is a range of queries for some heads that share a KV head. It packs their keys and values once.
//! It then takes the queries a block at a time, and skips the blocks of keys that the mask hides.

mod backward;
mod decode;
mod forward;
mod paged;

use std::{cmp::Reverse, ops::Range};

use fearless_simd::prelude::*;

use super::{
    Element, Matrix, MatrixMut,
    lanes::{LANES, Lanes, load, soft_cap, splat},
    matmul::{ALIGNMENT, MatmulEngine},
    parallel::blocks,
    recurrence::runs,
    scratch::Scratch,
};

pub use backward::AttentionGradients;

/// The number of queries in a block. A larger block would waste work above the diagonal of a causal mask.
const QUERY_BLOCK: usize = 48;
const KEY_BLOCK: usize = 256;

/// The operands of attention. `q`, `k` and `v` have a row for each token, with the heads side by side.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub engine: MatmulEngine,
    pub q: Matrix<'a>,
    pub k: Matrix<'a>,
    pub v: Matrix<'a>,
    /// The attention mask. A query with `[first, own, end]` attends to the keys `first..end`, and its own
    /// token is key `own`.
    pub spans: &'a [[u32; 3]],
    /// For a paged KV cache, the row of `k` and `v` that holds each key. The backward pass ignores it.
    pub key_rows: Option<&'a [u32]>,
    pub head_dim: usize,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// The sliding window: how many keys a query attends to, up to and including its own.
    pub window: Option<usize>,
}

/// One thread's unit of work: consecutive queries of heads that share a KV head, and the keys that any of
/// them attends to.
struct AttentionTask<'a> {
    attention: Attention<'a>,
    queries: Range<usize>,
    keys: Range<usize>,
    heads: Range<usize>,
}

/// A block of one head's queries. `rows` and `columns` locate it in the task's share of the output.
struct QueryBlock {
    queries: Range<usize>,
    head: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<'a> Attention<'a> {
    /// An estimate of the backward kernel's temporary memory, which exceeds the forward kernel's.
    pub fn scratch_bytes(tokens: usize, heads: usize, head_dim: usize, threads: usize) -> usize {
        // Each head has accumulators for dk and dv, and each running task has three packed operands.
        (2 * heads + 3 * threads.min(heads)) * tokens * head_dim * size_of::<f32>()
    }

    fn heads(&self) -> usize {
        self.q.columns() / self.head_dim
    }

    /// How many query heads share a KV head, as in grouped-query attention.
    fn group(&self) -> usize {
        self.q.columns() / self.k.columns()
    }

    fn columns_of(&self, head: usize) -> Range<usize> {
        head * self.head_dim..(head + 1) * self.head_dim
    }

    #[inline(always)]
    fn cache_row(&self, key: usize) -> usize {
        self.key_rows.map_or(key, |rows| rows[key] as usize)
    }

    #[inline(always)]
    fn visible(&self, query: usize) -> Range<usize> {
        let [first, own, end] = self.spans[query].map(|index| index as usize);
        let oldest = self
            .window
            .map_or(0, |window| (own + 1).saturating_sub(window));
        first.max(oldest)..end
    }

    /// The range of keys that at least one of these queries attends to.
    fn visible_to_any(&self, queries: Range<usize>) -> Range<usize> {
        let union = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
        queries
            .map(|query| self.visible(query))
            .reduce(union)
            .unwrap_or_default()
    }

    /// The range of queries of each packed example. An example's queries all have the same first key.
    fn segments(&self) -> impl Iterator<Item = Range<usize>> {
        runs(self.spans)
    }

    /// How many heads a task takes: all that share a KV head if that leaves enough tasks to balance the
    /// threads, and otherwise one.
    fn heads_in_a_task(&self, segments: usize) -> usize {
        let groups = segments * self.heads() / self.group();
        if groups >= 4 * rayon::current_num_threads() {
            self.group()
        } else {
            1
        }
    }

    /// The tasks for a range of queries, each with `heads` heads.
    fn tasks(self, queries: Range<usize>, heads: usize) -> impl Iterator<Item = AttentionTask<'a>> {
        let keys = self.visible_to_any(queries.clone());
        blocks(0..self.heads(), heads).map(move |heads| AttentionTask {
            attention: self,
            queries: queries.clone(),
            keys: keys.clone(),
            heads,
        })
    }

    /// Scales and soft-caps the vector at offset `at` in a row of scores, and masks keys outside `visible`
    /// with minus infinity.
    #[inline(always)]
    fn logits<S: Simd>(
        &self,
        simd: S,
        scores: &[f32],
        at: usize,
        visible: &Range<usize>,
    ) -> Lanes<S> {
        const INDICES: [f32; LANES] = [
            0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
        ];
        let mut logits = load(simd, scores, at) * self.scale;
        if let Some(cap) = self.soft_cap {
            logits = soft_cap(logits, cap);
        }
        if at < visible.start || at + LANES > visible.end {
            let key = Lanes::from_slice(simd, &INDICES) + at as f32;
            let seen = key.simd_ge(visible.start as f32) & key.simd_lt(visible.end as f32);
            logits = seen.select(logits, splat(simd, f32::NEG_INFINITY));
        }
        logits
    }
}

impl<'a> AttentionTask<'a> {
    /// A sort key that puts the costliest tasks first, so that no thread is left with a long task at the
    /// end.
    fn order(&self) -> Reverse<usize> {
        Reverse(self.queries.len() * self.keys.len())
    }

    /// The task's blocks of queries, head by head.
    fn blocks(&self) -> impl Iterator<Item = QueryBlock> {
        self.heads.clone().flat_map(move |head| {
            blocks(self.queries.clone(), QUERY_BLOCK).map(move |queries| QueryBlock {
                rows: queries.start - self.queries.start..queries.end - self.queries.start,
                columns: self.attention.columns_of(head - self.heads.start),
                queries,
                head,
            })
        })
    }

    /// The rows `queries` and one head's columns of a matrix that is shaped like `q`.
    fn head_slice<'m>(&self, matrix: Matrix<'m>, queries: Range<usize>, head: usize) -> Matrix<'m> {
        matrix
            .slice_rows(queries)
            .slice_columns(self.attention.columns_of(head))
    }

    /// The columns of `k` and `v` for the task's KV head.
    fn kv_head(&self) -> [Matrix<'a>; 2] {
        let Attention { k, v, .. } = self.attention;
        let head = self.heads.start / self.attention.group();
        [k, v].map(|x| x.slice_columns(self.attention.columns_of(head)))
    }

    fn keys_and_values(&self) -> [Matrix<'a>; 2] {
        self.kv_head().map(|x| x.slice_rows(self.keys.clone()))
    }

    /// A copy of the task's keys and values, if they are in a paged KV cache.
    fn gathered<T: Element>(&self) -> Option<[Scratch<T>; 2]> {
        let rows = &self.attention.key_rows?[self.keys.clone()];
        Some(self.kv_head().map(|cache| {
            let mut copy = Scratch::new(rows.len(), cache.columns());
            for (key, &row) in rows.iter().enumerate() {
                if let Some(&ahead) = rows.get(key + LANES) {
                    cache.prefetch_row(ahead as usize);
                }
                copy.row(key).copy_from_slice(cache.row(row as usize));
            }
            copy
        }))
    }

    /// The blocks of keys that a block of queries attends to, relative to the task's first key.
    fn key_blocks(&self, queries: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let keys = self.attention.visible_to_any(queries);
        let start = (keys.start - self.keys.start) / ALIGNMENT * ALIGNMENT;
        blocks(start..keys.end - self.keys.start, KEY_BLOCK)
    }

    /// The keys of a block that a query attends to, relative to the block's start, and that range widened
    /// to whole vectors. Both are empty if all the keys are masked.
    #[inline(always)]
    fn visible_in(&self, query: usize, block: &Range<usize>) -> [Range<usize>; 2] {
        let keys = self.attention.visible(query);
        let [start, end] = [keys.start, keys.end]
            .map(|key| (key - self.keys.start).clamp(block.start, block.end) - block.start);
        if start < end {
            [
                start..end,
                start / LANES * LANES..end.next_multiple_of(LANES),
            ]
        } else {
            [0..0, 0..0]
        }
    }
}

/// The top-left `rows` × `columns` corner of a buffer.
fn corner(mut buffer: MatrixMut, rows: usize, columns: usize) -> MatrixMut {
    buffer.take_rows(rows).take_columns(columns)
}

/// Zeroes the first `length` elements of a row, except for the whole vectors in `written`.
#[inline(always)]
fn zero_outside<T: bytemuck::Pod>(row: &mut [T], written: &Range<usize>, length: usize) {
    let vectors = row.as_chunks_mut::<LANES>().0;
    for index in (0..written.start / LANES).chain(written.end / LANES..length.div_ceil(LANES)) {
        vectors[index] = [T::zeroed(); LANES];
    }
}
