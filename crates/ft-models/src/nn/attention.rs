use candle_core::DType;

use super::{
    AttentionConfig, KvCache, Linear, Norm, Parallel, Pass, Scope, ShardAxis, SharedKv, TokenMixer,
    feed,
};
use ft_graph::{
    Builder, Mesh, Primitive, Shape, Sharding, Value,
    ops::{Activation, Attention, Glu, PagedAttention, Rope},
};

/// Grouped-query self-attention, with a KV cache for generation.
///
/// Tensor parallelism divides it by heads, as in Megatron: the query, key and value projections are
/// column-parallel, and the output projection is row-parallel.
#[derive(Debug)]
pub struct SelfAttention {
    config: AttentionConfig,
    /// The query projection, which a fused layer extends with the keys' and values' outputs.
    q_proj: Linear,
    kv: KvSource,
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    v_norm: Option<Norm>,
    rotation: Option<Rotation>,
    path: String,
}

/// A position embedding of queries or keys, given the width of a head.
type Rotation = fn(&mut Builder, &Pass, usize, Value) -> Value;

/// Where a layer's keys and values come from.
#[derive(Debug)]
enum KvSource {
    /// A key projection and a value projection.
    Separate(Box<[Linear; 2]>),
    /// One projection, whose output serves as both before their norms.
    KeysAsValues(Box<Linear>),
    /// The columns that follow the queries in one fused projection.
    Fused,
    /// The earlier attention layer at this module path.
    Shared(String),
}

impl SelfAttention {
    /// Declares the query, key, value and output projections under these four names.
    pub fn new(scope: Scope, config: AttentionConfig, [q, k, v, o]: [&str; 4]) -> Self {
        Self::with_kv(scope, config, [q, o], |scope| {
            let projections = [k, v].map(|name| kv_projection(scope.at(name), &config));
            KvSource::Separate(projections.into())
        })
    }

    /// Declares a layer that has no value projection, and takes its values from the key projection.
    pub fn keys_as_values(scope: Scope, config: AttentionConfig, [q, k, o]: [&str; 3]) -> Self {
        Self::with_kv(scope, config, [q, o], |scope| {
            KvSource::KeysAsValues(kv_projection(scope.at(k), &config).into())
        })
    }

    /// Declares a layer that attends to the keys and values of the layer at the path `source`, and
    /// so has no KV cache of its own.
    pub fn sharing_kv(
        scope: Scope,
        config: AttentionConfig,
        names: [&str; 2],
        source: String,
    ) -> Self {
        Self::with_kv(scope, config, names, |_| KvSource::Shared(source))
    }

    /// Declares one projection that gives the queries, keys and values, and the output projection.
    pub fn fused(mut scope: Scope, config: AttentionConfig, [qkv, o]: [&str; 2]) -> Self {
        let sizes = [config.hidden_size, config.qkv_widths().iter().sum()];
        let parallel = Parallel::Column(ShardAxis::Features);
        let qkv = Linear::new(scope.at(qkv), sizes, config.qkv_bias, parallel);
        Self::with_projections(scope, config, qkv, KvSource::Fused, o)
    }

    fn with_kv(
        mut scope: Scope,
        config: AttentionConfig,
        [q, o]: [&str; 2],
        kv: impl FnOnce(&mut Scope) -> KvSource,
    ) -> Self {
        let outputs = config.qkv_widths()[0] * (1 + usize::from(config.output_gate));
        let parallel = Parallel::Column(ShardAxis::Heads(config.heads));
        let sizes = [config.hidden_size, outputs];
        let q_proj = Linear::new(scope.at(q), sizes, config.qkv_bias, parallel);
        let kv = kv(&mut scope);
        Self::with_projections(scope, config, q_proj, kv, o)
    }

    fn with_projections(
        mut scope: Scope,
        config: AttentionConfig,
        q_proj: Linear,
        kv: KvSource,
        o: &str,
    ) -> Self {
        let sizes = [config.qkv_widths()[0], config.hidden_size];
        let parallel = Parallel::Row(ShardAxis::Heads(config.heads));
        Self {
            config,
            q_proj,
            kv,
            o_proj: Linear::new(scope.at(o), sizes, config.output_bias, parallel),
            q_norm: None,
            k_norm: None,
            v_norm: None,
            rotation: None,
            path: scope.path,
        }
    }

    /// Adds QK-norm before RoPE. A norm as wide as a head normalises each head by itself.
    pub fn with_qk_norm(mut self, q_norm: Norm, k_norm: impl Into<Option<Norm>>) -> Self {
        (self.q_norm, self.k_norm) = (Some(q_norm), k_norm.into());
        self
    }

    pub fn with_value_norm(mut self, v_norm: Norm) -> Self {
        self.v_norm = Some(v_norm);
        self
    }

    /// Applies `rotation` to the queries and keys in place of RoPE.
    pub fn with_rotation(mut self, rotation: Rotation) -> Self {
        self.rotation = Some(rotation);
        self
    }

    /// Replaces each projection with `change` of it.
    pub fn map_linears(mut self, mut change: impl FnMut(Linear) -> Linear) -> Self {
        self.q_proj = change(self.q_proj);
        self.kv = match self.kv {
            KvSource::Separate(both) => KvSource::Separate(both.map(&mut change).into()),
            KvSource::KeysAsValues(one) => KvSource::KeysAsValues(change(*one).into()),
            other => other,
        };
        self.o_proj = change(self.o_proj);
        self
    }

    /// Applies a head's norm, if any, and then the rotary embedding with this index, if any.
    fn norm_and_rope(
        &self,
        g: &mut Builder,
        pass: &Pass,
        (norm, rope): (&Option<Norm>, Option<usize>),
        heads: Value,
    ) -> Value {
        let heads = Norm::optional(norm, g, heads);
        if let Some(rotate) = self.rotation {
            return rotate(g, pass, self.config.head_dim, heads);
        }
        rope.map_or(heads, |index| {
            let AttentionConfig {
                head_dim,
                rotary_dim,
                ..
            } = self.config;
            let op = Rope {
                inverse: false,
                head_dim: (rotary_dim < head_dim).then_some(head_dim),
            };
            let [table, positions] = pass.rope(g, index, rotary_dim);
            g.apply(op, &[heads, table, positions])
        })
    }

    /// The queries in the output of `q_proj`, and the output gate if the layer has one.
    fn queries(&self, g: &mut Builder, projected: Value) -> (Value, Option<Value>) {
        let (tokens, config) = (g.dims(projected)[0], &self.config);
        let (width, head_dim) = (config.qkv_widths()[0], config.head_dim);
        if !config.output_gate {
            return (g.resize(projected, 1, width), None);
        }
        let heads = g.reshape(projected, &[tokens, config.heads, 2 * head_dim]);
        let [q, gate] = [0, head_dim].map(|start| {
            let half = g.slice(heads, 2, start, head_dim);
            g.reshape(half, &[tokens, width])
        });
        (q, Some(gate))
    }

    /// The keys and values to attend to, given the layer's input and the output of `q_proj`.
    fn keys_and_values(
        &self,
        g: &mut Builder,
        pass: &Pass,
        [x, projected]: [Value; 2],
        shared: &SharedKv,
    ) -> [Value; 2] {
        let [q_width, kv_width, _] = self.config.qkv_widths();
        let k = match &self.kv {
            KvSource::Separate(both) => both[0].forward(g, pass, x),
            KvSource::KeysAsValues(k_proj) => k_proj.forward(g, pass, x),
            KvSource::Fused => g.slice(projected, 1, q_width, kv_width),
            KvSource::Shared(source) => return shared[source],
        };
        let keys = self.norm_and_rope(g, pass, (&self.k_norm, self.config.rope), k);
        let v = match &self.kv {
            KvSource::Separate(both) => both[1].forward(g, pass, x),
            KvSource::Fused => g.slice(projected, 1, q_width + kv_width, kv_width),
            KvSource::KeysAsValues(_) | KvSource::Shared(_) => k,
        };
        let values = Norm::optional(&self.v_norm, g, v);
        self.update_kv_cache(g, pass, [keys, values])
    }

    /// The names and shapes of this layer's cached keys and cached values.
    fn kv_cache_tensors(&self, kv_cache: KvCache, dtype: DType) -> [(String, Shape); 2] {
        let dims = [kv_cache.rows, self.config.kv_heads * self.config.head_dim];
        let name = |kind| format!("{}:kv_cache {kind}", self.path);
        ["keys", "values"].map(|kind| (name(kind), Shape::new(dtype, dims)))
    }

    /// Returns the keys and values to attend to. With a KV cache, the `new` ones are written to
    /// their slots, and the whole cache is returned.
    fn update_kv_cache(&self, g: &mut Builder, pass: &Pass, new: [Value; 2]) -> [Value; 2] {
        let Some(kv_cache) = pass.kv_cache else {
            return new;
        };
        let slots = pass.per_token(g, feed::SLOT_MAPPING);
        let [keys, values] = self.kv_cache_tensors(kv_cache, pass.dtype);
        [(keys, new[0]), (values, new[1])].map(|((name, shape), new)| {
            let cached = g.state(&name, shape);
            let updated = g.primitive(Primitive::Scatter, &[cached, slots, new]);
            g.update(cached, updated);
            updated
        })
    }

    /// Whether every tensor-parallel rank holds all heads, because the keys are all-gathered to be
    /// sliced out of a fused projection or normalised across heads.
    fn replicates_heads(&self) -> bool {
        let spans_heads = |norm: &Norm| norm.width() > self.config.head_dim;
        matches!(self.kv, KvSource::Fused) || self.q_norm.as_ref().is_some_and(spans_heads)
    }
}

impl TokenMixer for SelfAttention {
    fn forward(&self, g: &mut Builder, pass: &Pass, x: Value, shared: &mut SharedKv) -> Value {
        let config = &self.config;
        let op = Attention {
            head_dim: config.head_dim,
            scale: config.scale,
            soft_cap: config.soft_cap,
            window: config.sliding_window,
        };
        let mixed = g.module(&self.path, |g| {
            let projected = self.q_proj.forward(g, pass, x);
            let (q, gate) = self.queries(g, projected);
            let rope = config.query_rope.or(config.rope);
            let q = self.norm_and_rope(g, pass, (&self.q_norm, rope), q);
            let [k, v] = self.keys_and_values(g, pass, [x, projected], shared);
            shared.insert(self.path.clone(), [k, v]);
            let spans = config.spans.unwrap_or(pass.rows.spans());
            let spans = g.feed(spans, Shape::new(DType::U32, [pass.tokens, 3]));
            let output = if pass.kv_cache.is_some() {
                let rows = g.feed(feed::KEY_ROWS, Shape::new(DType::U32, [pass.keys]));
                g.apply(PagedAttention(op), &[q, k, v, spans, rows])
            } else {
                g.apply(op, &[q, k, v, spans])
            };
            gate.map_or(output, |gate| {
                g.apply(Glu(Activation::Sigmoid), &[gate, output])
            })
        });
        self.o_proj.forward(g, pass, mixed)
    }

    fn heads(&self) -> usize {
        self.config.heads
    }

    /// The KV cache is sharded by heads over the tensor axis, and never by FSDP.
    fn cache(&self, kv_cache: KvCache, dtype: DType, mesh: Mesh) -> Vec<(String, Sharding)> {
        if matches!(self.kv, KvSource::Shared(_)) {
            return Vec::new();
        }
        let sharded = |(name, whole)| {
            let mut sharding = kv_axis(&self.config).cache_sharding(1, whole, mesh);
            sharding.partition.take_if(|_| self.replicates_heads());
            (name, sharding)
        };
        self.kv_cache_tensors(kv_cache, dtype).map(sharded).into()
    }

    fn attention_config(&self) -> Option<AttentionConfig> {
        Some(self.config)
    }
}

fn kv_projection(scope: Scope, config: &AttentionConfig) -> Linear {
    let sizes = [config.hidden_size, config.qkv_widths()[1]];
    let parallel = Parallel::Column(kv_axis(config));
    Linear::new(scope, sizes, config.qkv_bias, parallel)
}

/// How tensor parallelism shards the key and value heads. Without grouped-query attention they
/// follow the query heads, so that a tower whose heads the ranks do not divide is replicated as a
/// whole.
fn kv_axis(config: &AttentionConfig) -> ShardAxis {
    match config.kv_heads == config.heads {
        true => ShardAxis::Heads(config.heads),
        false => ShardAxis::SharedHeads(config.kv_heads),
    }
}
