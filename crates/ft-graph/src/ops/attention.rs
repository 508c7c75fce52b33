use anyhow::{Result, ensure};
use candle_core::DType;

use super::{
    EmbeddingLookup,
    definition::{Definition, Gradient, expect_inputs, unpack},
    softmax::{log_sum_exp, soft_cap},
};
use crate::graph::{Builder, Dot, LocalValue, Operator, Placement, Primitive, Shape, Unary, Value};

/// `(q, k, v, spans)`: grouped-query attention. Returns the attention output, and the log-sum-exp
/// of each softmax (tokens by heads), which the backward op reads.
///
/// The attention mask is given as data. A query's row of `spans` is `[first, own, end]`: the query
/// attends to the keys `first..end`, and a sliding window is counted back from `own`, which is
/// usually the index of its own key. Packed sequences, causal masks, bidirectional prefixes and a
/// KV cache are all expressed through the spans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub head_dim: usize,
    /// The factor on the scores before the softmax, usually `1 / sqrt(head_dim)`.
    pub scale: f32,
    /// Gemma 2's cap on the scores: `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The sliding window: how many keys a query attends to, up to and including its own.
    pub window: Option<usize>,
}

impl Attention {
    /// A queries-by-keys mask that is set where the query must not attend to the key.
    fn masked(&self, g: &mut Builder<impl Operator>, spans: Value, keys: usize) -> Value {
        let [first, own, end] = [0, 1, 2].map(|column| g.slice(spans, 1, column, 1));
        let key = g.primitive(Primitive::Iota(keys), &[]);
        let (early, seen) = (g.less(key, first), g.less(key, end));
        let mut seen = g.masked_fill(seen, early, 0.0);
        if let Some(window) = self.window.filter(|&window| window < keys) {
            let last_to_see = g.shift(key, (window - 1) as f64);
            let too_old = g.less(last_to_see, own);
            seen = g.masked_fill(seen, too_old, 0.0);
        }
        let unseen = g.constant(seen, 0.0);
        g.equal(seen, unseen)
    }
}

/// The heads that one tensor-parallel rank holds.
#[derive(Clone, Copy)]
pub(super) struct LocalHeads {
    pub heads: usize,
    pub kv_heads: usize,
    /// The size of the model's GQA groups.
    pub group: usize,
    head_dim: usize,
    /// The column of the full tensor at which the rank's queries start.
    first: Value,
    /// The same for its keys and values, if they are sharded.
    kv_first: Option<Value>,
}

impl LocalHeads {
    /// `None` unless the queries are sharded by heads, and the keys and values are too or are
    /// replicated.
    pub fn of(
        g: &Builder<impl Operator>,
        head_dim: usize,
        [q, k, v]: [LocalValue; 3],
    ) -> Option<Self> {
        let (partition, first) = q.placement.sharded_on(1)?;
        let (kv_width, kv_first) = match k.placement {
            _ if k.placement != v.placement => return None,
            Placement::Replicate => (g.dims(k.value)[1], None),
            placement => placement
                .sharded_on(1)
                .map(|(partition, first)| (partition.length, Some(first)))?,
        };
        Some(Self {
            heads: partition.size() / head_dim,
            kv_heads: g.dims(k.value)[1] / head_dim,
            group: partition.length / kv_width,
            head_dim,
            first,
            kv_first,
        })
    }

    /// Whether the query heads neither share one KV head nor form whole GQA groups, so that the op
    /// does not apply to them directly.
    pub fn straddle_groups(self) -> bool {
        self.kv_heads != 1 && self.kv_heads * self.group != self.heads
    }

    /// For each of the rank's query heads, the index of its KV head among the rank's.
    pub fn kv_head_of_each(self, g: &mut Builder<impl Operator>) -> Value {
        let [width, group] = [self.head_dim, self.group].map(|n| g.constant(self.first, n as f64));
        let own = g.primitive(Primitive::Iota(self.heads), &[]);
        let skipped = g.div(self.first, width);
        let query_heads = g.add(own, skipped);
        let kv_heads = g.div(query_heads, group);
        self.kv_first.map_or(kv_heads, |kv_first| {
            let skipped = g.div(kv_first, width);
            g.sub(kv_heads, skipped)
        })
    }

    /// The indices of these heads of each row, in a table that has `stride` heads for each row.
    pub fn in_every_row(
        g: &mut Builder<impl Operator>,
        heads: Value,
        rows: usize,
        stride: usize,
    ) -> Value {
        let (row, stride) = (g.column_iota(rows), g.constant(heads, stride as f64));
        let starts = g.mul(row, stride);
        let picks = g.add(starts, heads);
        g.flatten(picks)
    }

    /// Repeats the KV heads of `x`, so that there is one for each query head.
    fn repeat_kv(self, g: &mut Builder<impl Operator + From<EmbeddingLookup>>, x: Value) -> Value {
        let (rows, kv_heads) = (g.dims(x)[0], self.kv_head_of_each(g));
        let picks = Self::in_every_row(g, kv_heads, rows, self.kv_heads);
        let table = g.reshape(x, &[rows * self.kv_heads, self.head_dim]);
        let picked = g.apply(EmbeddingLookup::plain(g.dtype(x)), &[table, picks]);
        g.reshape(picked, &[rows, self.heads * self.head_dim])
    }
}

impl<O: Operator + From<Self> + From<EmbeddingLookup>> Definition<O> for Attention {
    fn name(&self) -> &'static str {
        "Attention"
    }

    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        let [q, k, v, spans] = expect_inputs(inputs)?;
        let ((queries, width), (_, kv_width)) = (q.matrix()?, k.matrix()?);
        v.expect_same(k)?;
        k.expect(q.dtype, &k.dims)?;
        spans.expect(DType::U32, &[queries, 3])?;
        let grouped = kv_width.is_multiple_of(self.head_dim) && width.is_multiple_of(kv_width);
        ensure!(grouped, "the heads of {q} do not group over those of {k}");
        Ok(vec![
            q.clone(),
            Shape::new(DType::F32, [queries, width / self.head_dim]),
        ])
    }

    fn decompose(&self, g: &mut Builder<O>, inputs: &[Value]) -> Vec<Value> {
        let [q, k, v, spans] = unpack(inputs);
        let (shape, keys) = (g.shape(q).clone(), g.dims(k)[0]);
        let (queries, heads) = (shape.dims[0], shape.dims[1] / self.head_dim);
        // Heads become the batch axis, each with its own copy of its group's keys and values.
        let [q, k, v] = [q, k, v].map(|x| {
            let (rows, own_heads) = (g.dims(x)[0], g.dims(x)[1] / self.head_dim);
            let x = g.to_f32(x);
            let x = g.reshape(x, &[rows, own_heads, 1, self.head_dim]);
            let x = g.broadcast(x, &[rows, own_heads, heads / own_heads, self.head_dim]);
            let x = g.reshape(x, &[rows, heads, self.head_dim]);
            g.transpose(x, 0, 1)
        });
        let dot = |transposed| Dot {
            transposed,
            precision: DType::F32,
            dtype: DType::F32,
        };

        let scores = g.dot(dot([false, true]), q, k);
        let scores = g.scale(scores, self.scale.into());
        let scores = soft_cap(g, scores, self.soft_cap);
        let masked = self.masked(g, spans, keys);
        let scores = g.masked_fill(scores, masked, f64::NEG_INFINITY);
        let lse = log_sum_exp(g, scores, 2);
        let log_weights = g.sub(scores, lse);
        let weights = g.unary(Unary::Exp, log_weights);
        let output = g.dot(dot([false, false]), weights, v);

        let [output, lse] = [output, lse].map(|x| g.transpose(x, 0, 1));
        let output = g.reshape(output, &shape.dims);
        vec![
            g.convert(output, shape.dtype),
            g.reshape(lse, &[queries, heads]),
        ]
    }

    fn gradient(&self) -> Gradient<O> {
        Gradient::FromOutputs
    }

    fn shard(&self, g: &mut Builder<O>, inputs: &[LocalValue]) -> Option<Vec<LocalValue>> {
        let local = LocalHeads::of(g, self.head_dim, unpack(inputs))?;
        let [q, mut k, mut v, spans] = unpack(&LocalValue::values(inputs));
        if local.straddle_groups() {
            [k, v] = [k, v].map(|x| local.repeat_kv(g, x));
        }
        let output = g.apply(*self, &[q, k, v, spans]);
        Some(vec![inputs[0].placement.of(output)])
    }
}
