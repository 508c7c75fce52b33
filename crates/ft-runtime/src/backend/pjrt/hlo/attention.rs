//! Flash attention in StableHLO: loops over blocks with an online softmax, in memory linear in the sequence
//! length. A block of queries visits only the blocks of keys that its mask reaches.
//!
//! Every tensor here has the shape `[kv_heads, rows, columns]`. The query heads that share a KV head are
//! adjacent rows, so keys and values are never repeated.

use anyhow::Result;
use candle_core::DType;

use super::{
    function::{HloFunction, Ssa},
    primitives::{compute, inline},
};
use ft_graph::{
    Builder, Dot, Primitive, Reduce, Shape, Unary, Value,
    ops::{Attention, soft_cap},
};

const ROWS: usize = 1;
const COLUMNS: usize = 2;
/// The initial maximum: below any score, but finite, so that a row whose keys so far are all masked is not
/// NaN.
const LOWEST: f64 = -1e30;

/// How the queries, or the keys, are cut into blocks of equal length, with padding to fill the last.
#[derive(Clone, Copy)]
struct BlockedRows {
    rows: usize,
    length: usize,
    /// How many of each token's heads share a KV head: the group size for queries, and one for keys.
    group: usize,
}

impl BlockedRows {
    fn blocks(self) -> usize {
        self.rows.div_ceil(self.length)
    }

    fn block(self, f: &mut HloFunction, x: Ssa, index: Ssa) -> Ssa {
        f.block(x, ROWS, self.length * self.group, index)
    }

    /// Pads a `[tokens, heads * head_dim]` matrix to whole blocks, and rearranges it to `[kv_heads, rows,
    /// columns]`.
    fn by_head(self, g: &mut Builder, x: Value, heads: usize, padding: f64) -> Value {
        let (rows, width) = (self.blocks() * self.length, g.dims(x)[1]);
        let padding = g.fill(Shape::new(g.dtype(x), [rows - self.rows, width]), padding);
        let x = if rows > self.rows {
            g.concat(&[x, padding], 0)
        } else {
            x
        };
        let x = g.reshape(x, &[rows, heads, width / heads]);
        let x = g.transpose(x, 0, 1);
        g.reshape(x, &[heads, rows * self.group, width / heads / self.group])
    }

    /// The inverse of [`Self::by_head`], converting to `dtype`.
    fn by_token(self, g: &mut Builder, x: Value, dtype: DType) -> Value {
        let (heads, width) = (g.dims(x)[0], g.dims(x)[COLUMNS] * self.group);
        let x = g.convert(x, dtype);
        let x = g.reshape(x, &[heads, self.blocks() * self.length, width]);
        let x = g.slice(x, ROWS, 0, self.rows);
        let x = g.transpose(x, 0, 1);
        g.reshape(x, &[self.rows, heads * width])
    }
}

/// Lowers an [`Attention`] op whose sliding window has already been folded into its spans.
pub struct Blockwise {
    op: Attention,
    dtype: DType,
    heads: usize,
    queries: BlockedRows,
    keys: BlockedRows,
    /// The queries, and the start and end of the keys that each attends to.
    query_side: [Ssa; 3],
    /// The keys and the values, padded to whole blocks and arranged by KV head. A paged KV cache is left as
    /// it is.
    key_side: [Ssa; 2],
    /// The row of a paged KV cache that holds each key, padded to whole blocks.
    key_rows: Option<Ssa>,
}

impl Blockwise {
    /// With `key_rows`, the keys and values are a paged KV cache, of which each block is gathered only when
    /// it is visited. There is then no backward pass.
    pub fn new(
        f: &mut HloFunction,
        op: Attention,
        inputs: &[Ssa],
        key_rows: Option<Ssa>,
    ) -> Result<Self> {
        let (q, k) = (f.shape(inputs[0]), f.shape(inputs[1]));
        let heads = k.dims[1] / op.head_dim;
        let blocked = |rows: usize, most: usize, group| BlockedRows {
            rows,
            length: rows.min(most),
            group,
        };
        let block = f.target.attention_block;
        // Decode steps share no keys, so most of their scores in a block are masked. Short blocks waste less.
        let query_block = key_rows.map_or(block, |_| block.div_ceil(4));
        let queries = blocked(q.dims[0], query_block, q.dims[1] / k.dims[1]);
        let keys = blocked(f.shape(key_rows.unwrap_or(inputs[1])).dims[0], block, 1);
        let pad = |rows| {
            compute(f, [rows], |g, [rows]| {
                [g.resize(rows, 0, keys.blocks() * keys.length)]
            })
        };
        let key_rows = key_rows.map(pad).transpose()?.map(|[rows]| rows);
        let inputs = std::array::from_fn(|at| inputs[at]);
        let [q_rows, first, end, k, v] = compute(f, inputs, |g, [q, k, v, spans]| {
            // A padding query gets an empty span, so it attends to nothing.
            let [first, end] = [(0, keys.rows), (2, 0)].map(|(column, padding)| {
                let bound = g.slice(spans, 1, column, 1);
                let bound = g.broadcast(bound, &[queries.rows, queries.group]);
                queries.by_head(g, bound, 1, padding as f64)
            });
            let [k, v] =
                [k, v].map(|x| key_rows.map_or_else(|| keys.by_head(g, x, heads, 0.0), |_| x));
            [queries.by_head(g, q, heads, 0.0), first, end, k, v]
        })?;
        Ok(Self {
            op,
            dtype: q.dtype,
            heads,
            queries,
            keys,
            query_side: [q_rows, first, end],
            key_side: [k, v],
            key_rows,
        })
    }

    /// Appends the forward pass, and returns the output and the logsumexp.
    pub fn forward(&self, f: &mut HloFunction) -> Result<Vec<Ssa>> {
        let whole = f.shape(self.query_side[0]);
        let empty = [f.fill(whole.clone(), 0.0), f.fill(per_row(&whole)?, 0.0)];
        let outputs = f.times(self.queries.blocks(), &empty, |f, block, outputs| {
            let query_side = self.query_side.map(|x| self.queries.block(f, x, block));
            let shape = f.shape(query_side[0]).with_dtype(DType::F32);
            let start = [
                f.fill(per_row(&shape)?, LOWEST),
                f.fill(per_row(&shape)?, 0.0),
                f.fill(shape, 0.0),
            ];
            let sums = self.over_keys(f, query_side, &start, |f, tile, so_far| {
                let inputs = [tile.masked, tile.values, so_far[0], so_far[1], so_far[2]];
                let next = compute(f, inputs, |g, [scores, v, max, total, accumulator]| {
                    let both = [max, g.reduce(Reduce::Max, scores, COLUMNS)];
                    let rises = g.less(both[0], both[1]);
                    let new_max = g.select(rises, both[1], both[0]);
                    let [weights, rescale] = [scores, max].map(|x| exp_below(g, x, new_max));
                    let more = [
                        g.reduce(Reduce::Sum, weights, COLUMNS),
                        self.dot(g, [false; 2], weights, v),
                    ];
                    let [total, accumulator] = [total, accumulator].map(|x| g.mul(x, rescale));
                    [new_max, g.add(total, more[0]), g.add(accumulator, more[1])]
                })?;
                Ok(next.to_vec())
            })?;
            let done = compute(
                f,
                [sums[0], sums[1], sums[2]],
                |g, [max, total, accumulator]| {
                    let (mean, log) = (g.div(accumulator, total), g.unary(Unary::Log, total));
                    [g.convert(mean, self.dtype), g.add(log, max)]
                },
            )?;
            Ok(Vec::from([0, 1].map(|at| {
                f.with_block(outputs[at], ROWS, block, done[at])
            })))
        })?;
        inline(f, &outputs, |g, x| {
            x.iter()
                .map(|&x| self.queries.by_token(g, x, g.dtype(x)))
                .collect()
        })
    }

    /// Appends the attention backward pass, and returns dq, dk and dv. It takes the forward pass's output
    /// and logsumexp, and the output's gradient.
    pub fn backward(
        &self,
        f: &mut HloFunction,
        outputs: &[Ssa],
        cotangent: Ssa,
    ) -> Result<Vec<Ssa>> {
        let known = compute(f, [outputs[0], outputs[1], cotangent], |g, all| {
            let [accumulator, lse, dy] = all.map(|x| self.queries.by_head(g, x, self.heads, 0.0));
            let wide = [accumulator, dy].map(|x| g.to_f32(x));
            let along = g.mul(wide[0], wide[1]);
            [dy, lse, g.reduce(Reduce::Sum, along, COLUMNS)]
        })?;
        let zeros = |f: &mut HloFunction, like| f.fill(f.shape(like).with_dtype(DType::F32), 0.0);
        let empty = [self.query_side[0], self.key_side[0], self.key_side[1]].map(|x| zeros(f, x));
        let gradients = f.times(self.queries.blocks(), &empty, |f, block, whole| {
            let query_side = self.query_side.map(|x| self.queries.block(f, x, block));
            let [dy, lse, mean] = known.map(|x| self.queries.block(f, x, block));
            let start = [zeros(f, query_side[0]), whole[1], whole[2]];
            let sums = self.over_keys(f, query_side, &start, |f, tile, sums| {
                let [dk, dv] = [1, 2].map(|at| self.keys.block(f, sums[at], tile.index));
                let [weights, d_scores] = compute(
                    f,
                    [tile.masked, tile.scores, tile.values, dy, lse, mean],
                    |g, [masked, scores, v, dy, lse, mean]| {
                        let weights = exp_below(g, masked, lse);
                        let d_weights = self.dot(g, [false, true], dy, v);
                        let centred = g.sub(d_weights, mean);
                        let d_capped = g.mul(weights, centred);
                        [weights, self.before_cap(g, d_capped, scores)]
                    },
                )?;
                let [dq, dk, dv] = compute(
                    f,
                    [
                        weights,
                        d_scores,
                        query_side[0],
                        tile.keys,
                        dy,
                        sums[0],
                        dk,
                        dv,
                    ],
                    |g, [weights, d_scores, q, k, dy, dq, dk, dv]| {
                        let terms = [
                            (dq, false, d_scores, k),
                            (dk, true, d_scores, q),
                            (dv, true, weights, dy),
                        ];
                        terms.map(|(sum, transposed, left, right)| {
                            let term = self.dot(g, [transposed, false], left, right);
                            g.add(sum, term)
                        })
                    },
                )?;
                let [dk, dv] =
                    [(1, dk), (2, dv)].map(|(at, x)| f.with_block(sums[at], ROWS, tile.index, x));
                Ok(vec![dq, dk, dv])
            })?;
            Ok(vec![
                f.with_block(whole[0], ROWS, block, sums[0]),
                sums[1],
                sums[2],
            ])
        })?;
        let cuts = [self.queries, self.keys, self.keys];
        inline(f, &gradients, |g, x| {
            (0..3)
                .map(|at| cuts[at].by_token(g, x[at], self.dtype))
                .collect()
        })
    }

    /// Appends a loop over the blocks of keys that a block of queries attends to.
    fn over_keys(
        &self,
        f: &mut HloFunction,
        [q, first, end]: [Ssa; 3],
        carried: &[Ssa],
        visit: impl FnOnce(&mut HloFunction, KeyBlock, &[Ssa]) -> Result<Vec<Ssa>>,
    ) -> Result<Vec<Ssa>> {
        let length = self.keys.length;
        let iteration = |f: &mut HloFunction, index: Ssa, carried: &[Ssa]| {
            let [keys, values] = self.key_block(f, index)?;
            let offset = f.with_number("multiply", index, length as f64);
            let [scores, masked] = compute(
                f,
                [q, keys, first, end, offset],
                |g, [q, k, first, end, offset]| {
                    let scores = self.dot(g, [false, true], q, k);
                    let scores = g.scale(scores, self.op.scale.into());
                    let scores = soft_cap(g, scores, self.op.soft_cap);
                    let (key, offset) = (
                        g.primitive(Primitive::Iota(length), &[]),
                        g.convert(offset, DType::U32),
                    );
                    let key = g.add(key, offset);
                    let (early, in_time) = (g.less(key, first), g.less(key, end));
                    let seen = g.masked_fill(in_time, early, 0.0);
                    let nothing = g.constant(scores, f64::NEG_INFINITY);
                    [scores, g.select(seen, scores, nothing)]
                },
            )?;
            visit(
                f,
                KeyBlock {
                    index,
                    keys,
                    values,
                    scores,
                    masked,
                },
                carried,
            )
        };
        if self.keys.blocks() == 1 {
            return f.times(1, carried, iteration);
        }
        let bounds = compute(f, [first, end], |g, [first, end]| {
            // There is no minimum primitive, so the minimum is computed as `-max(-x)`.
            [(first, -1.0, 0), (end, 1.0, length - 1)].map(|(bound, sign, rounding)| {
                let bound = g.to_f32(bound);
                let signed = g.scale(bound, sign);
                let extreme = g.reduce(Reduce::Max, signed, ROWS);
                let extreme = g.scale(extreme, sign);
                let extreme = g.convert(extreme, DType::I32);
                let rounded = g.shift(extreme, rounding as f64);
                let length = g.constant(rounded, length as f64);
                let block = g.div(rounded, length);
                g.reshape(block, &[])
            })
        })?;
        f.between(bounds, carried, iteration)
    }

    /// The block of keys and the block of values with this index.
    fn key_block(&self, f: &mut HloFunction, index: Ssa) -> Result<[Ssa; 2]> {
        let Some(key_rows) = self.key_rows else {
            return Ok(self.key_side.map(|x| self.keys.block(f, x, index)));
        };
        let ([k, v], rows) = (self.key_side, self.keys.length);
        let (listed, block) = (
            f.block(key_rows, 0, rows, index),
            BlockedRows { rows, ..self.keys },
        );
        compute(f, [k, v, listed], |g, [k, v, listed]| {
            [k, v].map(|cache| {
                let gathered = g.primitive(Primitive::Gather, &[cache, listed]);
                block.by_head(g, gathered, self.heads, 0.0)
            })
        })
    }

    /// Takes the gradient of the scores back through the soft cap and the scale, to that of `q kᵀ`.
    fn before_cap(&self, g: &mut Builder, d_capped: Value, scores: Value) -> Value {
        let uncapped = self.op.soft_cap.map_or(d_capped, |cap| {
            let squares = g.mul(scores, scores);
            let loss = g.scale(squares, -f64::from(cap).powi(-2));
            let slope = g.shift(loss, 1.0);
            g.mul(d_capped, slope)
        });
        g.scale(uncapped, self.op.scale.into())
    }

    fn dot(&self, g: &mut Builder, transposed: [bool; 2], left: Value, right: Value) -> Value {
        g.dot(
            Dot {
                transposed,
                precision: self.dtype,
                dtype: DType::F32,
            },
            left,
            right,
        )
    }
}

/// One block of keys and values, with its scores against the current block of queries.
struct KeyBlock {
    index: Ssa,
    keys: Ssa,
    values: Ssa,
    scores: Ssa,
    /// The scores, with minus infinity for masked keys.
    masked: Ssa,
}

/// The shape of a statistic with one f32 for each row of `shape`, such as the softmax's maximum.
fn per_row(shape: &Shape) -> Result<Shape> {
    shape.with_dtype(DType::F32).with_length(COLUMNS, 1)
}

/// `exp(x - top)`.
fn exp_below(g: &mut Builder, x: Value, top: Value) -> Value {
    let below = g.sub(x, top);
    g.unary(Unary::Exp, below)
}
