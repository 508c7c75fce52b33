//! Attention for one query at a time, as in decoding. It is bound by memory bandwidth, so the KV cache is
//! read once, in place, for all the heads that share it.
//!
//! A query's keys are cut into chunks of a fixed length, whose softmaxes are merged afterwards, as in
//! flash decoding. So one long sequence can occupy every thread, and a query's result depends neither on
//! the other queries nor on the number of threads.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::Attention;
use crate::kernels::cpu::{
    Element, Matrix, MatrixMut,
    lanes::{
        LANES, Lanes, add_row, exp, load, prefetch_to_l2, splat, starts, store, sum_pairs,
        vectorized, write_row,
    },
    parallel::{blocks, map, shares, threads_for},
    scratch::Scratch,
    with_element,
};

/// The most keys in a chunk.
const CHUNK: usize = 256;
/// Queries are taken in bands of about this many chunks, which bounds the memory of the partial results.
const BAND: usize = 512;
/// A register tile has this many vectors for each head: keys when scoring, and columns when summing values.
const TILE: usize = 4;

/// One chunk of a query's keys, for a range of KV heads.
struct DecodeTask<'a> {
    query: usize,
    keys: Range<usize>,
    kv_heads: Range<usize>,
    /// For each query head, [`slot_length`] numbers.
    partials: &'a mut [f32],
}

/// The length of a head's partial result: its weighted sum of values in whole vectors, and then one more
/// vector that starts with the largest logit and the sum of the weights.
fn slot_length(head_dim: usize) -> usize {
    head_dim.next_multiple_of(LANES) + LANES
}

pub(super) fn scratch_bytes(heads: usize, head_dim: usize) -> usize {
    2 * BAND * heads * slot_length(head_dim) * size_of::<f32>()
}

impl Attention<'_> {
    /// Writes the rows of `out` for these queries, which must be in ascending order.
    pub(super) fn decode(self, mut queries: &[usize], mut out: MatrixMut) {
        let chunks = |query: usize| self.visible(query).len().div_ceil(CHUNK);
        while !queries.is_empty() {
            let (mut length, mut total) = (0, 0);
            while length < queries.len() && total < BAND {
                total += chunks(queries[length]);
                length += 1;
            }
            let (band, rest) = queries.split_at(length);
            queries = rest;

            let partials = self.partials(band, total);
            let (mut left, mut out, mut taken) = (partials.view(), out.reborrow(), 0);
            let mut merges = Vec::from_iter(band.iter().map(|&query| {
                let own = left.slice_rows(0..chunks(query));
                left = left.slice_rows(own.rows()..left.rows());
                out.take_rows(query - std::mem::replace(&mut taken, query + 1));
                (own, out.take_rows(1))
            }));
            let threads = threads_for(total * self.q.columns());
            map(merges.chunks_mut(length.div_ceil(threads)), |merges| {
                for (partials, out) in merges {
                    with_element!(out.float(), T => {
                        vectorized!(simd => merge::<_, T>(simd, *partials, self.head_dim, out.row(0)))
                    });
                }
            });
        }
    }

    /// The partial results of these queries, with a row for each of their `chunks`.
    fn partials(self, queries: &[usize], chunks: usize) -> Scratch<f32> {
        let (kv_heads, slot) = (self.heads() / self.group(), slot_length(self.head_dim));
        let mut partials = Scratch::<f32>::shared(chunks, self.heads() * slot);
        // Whole rows of the cache are the fastest to read, so heads are split only to occupy more threads.
        let pieces = (2 * rayon::current_num_threads()).div_ceil(chunks.max(1));
        let (mut tasks, mut left) = (Vec::new(), partials.elements_mut());
        for &query in queries {
            for keys in blocks(self.visible(query), CHUNK) {
                let pieces = pieces.min(threads_for(keys.len() * self.q.columns()));
                for kv_heads in shares(kv_heads, pieces, 1) {
                    let length = kv_heads.len() * self.group() * slot;
                    tasks.push(DecodeTask {
                        query,
                        keys: keys.clone(),
                        kv_heads,
                        partials: left.split_off_mut(..length).expect("a row for each chunk"),
                    });
                }
            }
        }
        map(tasks, |task| {
            with_element!(self.q.float(), T => vectorized!(simd => attend::<_, T>(simd, &self, task)));
        });
        partials
    }
}

/// Evaluates an expression with a constant bound to a number of heads, from one to four.
macro_rules! with_heads {
    ($count:expr, $H:ident => $body:expr) => {
        with_heads!($count, $H => $body; 1 2 3 4)
    };
    ($count:expr, $H:ident => $body:expr; $($heads:literal)*) => {
        match $count {
            $($heads => {
                const $H: usize = $heads;
                $body
            })*
            _ => unreachable!("a tile has at most four heads"),
        }
    };
}

#[simd]
fn attend<S: Simd, T: Element>(simd: S, attention: &Attention, task: DecodeTask) {
    let (head_dim, group, count) = (attention.head_dim, attention.group(), task.keys.len());
    let (slot, padded) = (slot_length(head_dim), count.next_multiple_of(LANES));
    let (heads, width) = (task.kv_heads.len() * group, slot - LANES);
    let columns = task.kv_heads.start * head_dim..task.kv_heads.end * head_dim;
    // Only 512-bit CPUs have the registers for a tile of several heads.
    let most_heads = if size_of::<S::f32s>() == 64 { 4 } else { 1 };
    let tile_heads = group.div_ceil(group.div_ceil(most_heads));

    // The keys' rows are followed by the values', so that prefetching runs on from one into the other.
    let mut rows: Vec<&[T]> = Vec::with_capacity(2 * padded + LANES);
    for cache in [attention.k, attention.v] {
        let cache = cache.slice_columns(columns.clone());
        for key in task.keys.start..task.keys.start + padded {
            rows.push(cache.row(attention.cache_row(key.min(task.keys.end - 1))));
        }
    }
    rows.resize(2 * padded + LANES, rows[2 * padded - 1]);

    let mut queries = Scratch::<f32>::new(heads, width);
    let q = &attention.q.row::<T>(task.query)[columns.start * group..];
    for (head, q) in q.chunks(head_dim).take(heads).enumerate() {
        write_row(simd, q, 1.0, queries.row(head));
    }
    let mut scores = Scratch::<f32>::new(heads, CHUNK);
    let (queries, scores) = (queries.elements(), scores.elements_mut());

    for first in starts(padded) {
        let keys = rows[first..].first_chunk().expect("the keys are padded");
        for kv_head in 0..task.kv_heads.len() {
            let columns = attention.columns_of(kv_head);
            let ahead = &next_rows(&rows[first..], columns.start);
            for heads in blocks(kv_head * group..(kv_head + 1) * group, tile_heads) {
                let queries = &queries[heads.start * width..];
                let scores = &mut scores[heads.start * CHUNK + first..];
                with_heads!(heads.len().min(most_heads), H => {
                    score::<S, T, H>(simd, queries, keys, columns.clone(), ahead, scores)
                });
            }
        }
    }

    for (scores, partial) in scores.chunks_mut(CHUNK).zip(task.partials.chunks_mut(slot)) {
        let (mut max, mut total) = (splat(simd, f32::MIN), splat(simd, 0.0));
        for at in starts(padded) {
            let logits = attention.logits(simd, scores, at, &(0..count));
            max = max.max(logits);
            store(logits, scores, at);
        }
        let max = max.reduce_max();
        for at in starts(padded) {
            let weights = exp(load(simd, scores, at) - max);
            total += weights;
            store(weights, scores, at);
        }
        partial[..width].fill(0.0);
        partial[width..][..2].copy_from_slice(&[max, total.reduce_sum()]);
    }

    for keys in blocks(0..count, LANES) {
        let (first, values) = (padded + keys.start, &rows[padded..][keys.clone()]);
        for kv_head in 0..task.kv_heads.len() {
            let columns = attention.columns_of(kv_head);
            let ahead = &next_rows(&rows[first..], columns.start);
            for heads in blocks(kv_head * group..(kv_head + 1) * group, tile_heads) {
                let weights = &scores[heads.start * CHUNK + keys.start..];
                let sums = &mut task.partials[heads.start * slot..];
                with_heads!(heads.len().min(most_heads), H => {
                    add_values::<S, T, H>(simd, weights, values, columns.clone(), ahead, sums)
                });
            }
        }
    }
}

/// Where a column lies in the sixteen rows that follow the first sixteen. They are prefetched while those
/// are read.
#[inline(always)]
fn next_rows<T>(rows: &[&[T]], column: usize) -> [*const T; LANES] {
    let mut starts = [std::ptr::null(); LANES];
    for (start, row) in starts.iter_mut().zip(&rows[LANES..2 * LANES]) {
        *start = row.as_ptr().wrapping_add(column);
    }
    starts
}

/// Writes the dot products of `H` heads' queries with sixteen keys, to rows that lie [`CHUNK`] apart.
#[inline(always)]
fn score<S: Simd, T: Element, const H: usize>(
    simd: S,
    queries: &[f32],
    keys: &[&[T]; LANES],
    columns: Range<usize>,
    ahead: &[*const T; LANES],
    scores: &mut [f32],
) {
    let (zero, whole) = (splat(simd, 0.0), columns.len() / LANES);
    let (vectors, queries) = (columns.len().div_ceil(LANES), queries.as_chunks().0);
    let mut heads = [&[][..]; H];
    for (head, query) in heads.iter_mut().enumerate() {
        *query = &queries[head * vectors..][..whole];
    }
    let mut quarters = [[zero; LANES / TILE]; H];
    for (quarter, keys) in keys.as_chunks::<TILE>().0.iter().enumerate() {
        let mut tile = [&[][..]; TILE];
        for (vectors, key) in tile.iter_mut().zip(keys) {
            *vectors = &key[columns.clone()].as_chunks().0[..whole];
        }
        let mut dots = [[zero; TILE]; H];
        for at in 0..whole {
            for (index, key) in tile.iter().enumerate() {
                // Prefetches are spread among the arithmetic, since the CPU drops those that come in a burst.
                prefetch_to_l2(ahead[quarter * TILE + index].wrapping_add(at * LANES));
                let key = T::widen(simd, &key[at]);
                for (dots, query) in dots.iter_mut().zip(heads) {
                    dots[index] = key.mul_add(f32::widen(simd, &query[at]), dots[index]);
                }
            }
        }
        if whole < vectors {
            let mut tails = [zero; TILE];
            for (tail, key) in tails.iter_mut().zip(keys) {
                *tail = load(simd, &key[columns.clone()], whole * LANES);
            }
            for (head, dots) in dots.iter_mut().enumerate() {
                let query = f32::widen(simd, &queries[head * vectors + whole]);
                for (dot, tail) in dots.iter_mut().zip(tails) {
                    *dot = tail.mul_add(query, *dot);
                }
            }
        }
        for (quarters, dots) in quarters.iter_mut().zip(dots) {
            quarters[quarter] = sum_fours(dots);
        }
    }
    for (head, quarters) in quarters.into_iter().enumerate() {
        store(sum_fours(quarters), &mut scores[head * CHUNK..][..LANES], 0);
    }
}

/// The sums of each four neighbouring lanes of four vectors, in order.
#[inline(always)]
fn sum_fours<S: Simd>([a, b, c, d]: [Lanes<S>; TILE]) -> Lanes<S> {
    sum_pairs(sum_pairs(a, b), sum_pairs(c, d))
}

/// Adds the weighted values to `H` heads' partial results. The heads' weights lie [`CHUNK`] apart.
#[inline(always)]
fn add_values<S: Simd, T: Element, const H: usize>(
    simd: S,
    weights: &[f32],
    values: &[&[T]],
    columns: Range<usize>,
    ahead: &[*const T; LANES],
    partials: &mut [f32],
) {
    const SLAB: usize = TILE * LANES;
    let (slot, whole) = (slot_length(columns.len()), columns.len() / SLAB * SLAB);
    let mut heads = [&[][..]; H];
    for (head, own) in heads.iter_mut().enumerate() {
        *own = &weights[head * CHUNK..][..values.len()];
    }
    for first in (0..whole).step_by(SLAB) {
        let mut sums = [[splat(simd, 0.0); TILE]; H];
        for (key, (value, ahead)) in values.iter().zip(ahead).enumerate() {
            for at in (0..SLAB).step_by(64 / size_of::<T>()) {
                prefetch_to_l2(ahead.wrapping_add(first + at));
            }
            let vectors = value[columns.start + first..][..SLAB].as_chunks().0;
            for (index, vector) in vectors.iter().enumerate() {
                let vector = T::widen(simd, vector);
                for (sums, weights) in sums.iter_mut().zip(heads) {
                    sums[index] = vector.mul_add(weights[key], sums[index]);
                }
            }
        }
        for (head, sums) in sums.into_iter().enumerate() {
            let vectors = partials[head * slot + first..][..SLAB].as_chunks_mut().0;
            for (vector, sum) in vectors.iter_mut().zip(sums) {
                *vector = (sum + f32::widen(simd, vector)).to_array();
            }
        }
    }
    for at in (whole..columns.len()).step_by(LANES) {
        let mut sums = [splat(simd, 0.0); H];
        for (key, (value, ahead)) in values.iter().zip(ahead).enumerate() {
            prefetch_to_l2(ahead.wrapping_add(at));
            let vector = load(simd, &value[columns.clone()], at);
            for (sum, weights) in sums.iter_mut().zip(heads) {
                *sum = vector.mul_add(weights[key], *sum);
            }
        }
        for (head, sum) in sums.into_iter().enumerate() {
            let vector = &mut partials[head * slot + at..][..LANES];
            store(sum + load(simd, vector, 0), vector, 0);
        }
    }
}

/// Writes a query's result, given the partial results of its chunks.
#[simd]
fn merge<S: Simd, T: Element>(simd: S, partials: Matrix, head_dim: usize, out: &mut [T]) {
    let (slot, mut sum) = (slot_length(head_dim), Scratch::<f32>::new(1, head_dim));
    let (width, sum) = (slot - LANES, sum.elements_mut());
    for (head, out) in out.chunks_mut(head_dim).enumerate() {
        let chunks = (0..partials.rows()).map(|chunk| &partials.row::<f32>(chunk)[head * slot..]);
        let max = chunks.clone().fold(f32::MIN, |max, it| max.max(it[width]));
        let mut total = 0.0;
        sum.fill(0.0);
        for partial in chunks {
            let rescale = (partial[width] - max).exp();
            total += rescale * partial[width + 1];
            add_row(simd, partial, rescale, sum);
        }
        write_row(simd, sum, total.max(f32::MIN_POSITIVE).recip(), out);
    }
}
