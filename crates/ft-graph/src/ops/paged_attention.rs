use anyhow::Result;
use candle_core::DType;

use super::{
    Attention, EmbeddingLookup,
    attention::LocalHeads,
    definition::{Definition, expect_inputs, unpack},
};
use crate::graph::{Builder, LocalValue, Operator, Primitive, Shape, Value};

/// `(q, k_cache, v_cache, spans, key_rows)`: [`Attention`] over the rows of a paged KV cache. It
/// returns only the attention output, and has no gradient.
///
/// The spans index `key_rows`, which lists the cache rows of each sequence in the pass, one sequence
/// after another. A sequence is a run of queries with the same `first`. The list may be padded with
/// any row of the cache that holds finite numbers, and a kernel's work follows the spans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PagedAttention(pub Attention);

impl PagedAttention {
    /// The op for a rank whose query heads straddle GQA groups. Each query moves to a place among
    /// equal groups, one for each KV head of the cache, and the other places hold zeros. So only the
    /// queries are copied, and never the cache.
    fn regrouped(
        self,
        g: &mut Builder<impl Operator + From<Self>>,
        mut inputs: [Value; 5],
        local: LocalHeads,
    ) -> Value {
        let (shape, head_dim) = (g.shape(inputs[0]).clone(), self.0.head_dim);
        let (tokens, group) = (shape.dims[0], local.group.min(local.heads));
        let width = local.kv_heads * group;
        // The heads of one group are consecutive, so they differ modulo `group`.
        let own = g.primitive(Primitive::Iota(local.heads), &[]);
        let (kv_heads, size) = (local.kv_head_of_each(g), g.constant(own, group as f64));
        let laps = g.div(own, size);
        let (skipped, starts) = (g.mul(laps, size), g.mul(kv_heads, size));
        let within = g.sub(own, skipped);
        let places = g.add(starts, within);
        let places = LocalHeads::in_every_row(g, places, tokens, width);

        let heads = g.reshape(inputs[0], &[tokens * local.heads, head_dim]);
        let zeros = g.fill(Shape::new(shape.dtype, [tokens * width, head_dim]), 0.0);
        let grouped = g.primitive(Primitive::Scatter, &[zeros, places, heads]);
        inputs[0] = g.reshape(grouped, &[tokens, width * head_dim]);
        let output = g.apply(self, &inputs);
        let output = g.reshape(output, &[tokens * width, head_dim]);
        let own = g.primitive(Primitive::Gather, &[output, places]);
        g.reshape(own, &shape.dims)
    }
}

impl<O> Definition<O> for PagedAttention
where
    O: Operator + From<Self> + From<Attention> + From<EmbeddingLookup>,
{
    fn name(&self) -> &'static str {
        "PagedAttention"
    }

    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        let [q, k_cache, v_cache, spans, key_rows] = expect_inputs(inputs)?;
        key_rows.expect(DType::U32, &[key_rows.elements()])?;
        Definition::<O>::shapes(&self.0, &[q, k_cache, v_cache, spans])?;
        Ok(vec![q.clone()])
    }

    fn decompose(&self, g: &mut Builder<O>, inputs: &[Value]) -> Vec<Value> {
        let [q, k_cache, v_cache, spans, key_rows] = unpack(inputs);
        let [k, v] = [k_cache, v_cache].map(|it| g.primitive(Primitive::Gather, &[it, key_rows]));
        vec![g.apply(self.0, &[q, k, v, spans])]
    }

    fn shard(&self, g: &mut Builder<O>, inputs: &[LocalValue]) -> Option<Vec<LocalValue>> {
        let local = LocalHeads::of(g, self.0.head_dim, unpack(inputs))?;
        let values = LocalValue::values(inputs);
        let output = match local.straddle_groups() {
            true => self.regrouped(g, unpack(&values), local),
            false => g.apply(*self, &values),
        };
        Some(vec![inputs[0].placement.of(output)])
    }
}
