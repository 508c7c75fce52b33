//! The kinds of layer that a model is assembled from. A new kind is one file that implements one of
//! these traits. It emits only its forward pass: graph passes add sharding and the backward pass.

use std::{collections::HashMap, fmt::Debug};

use candle_core::DType;

use super::{KvCache, Pass, TokenRows};
use ft_graph::{
    Builder, Mesh, Sharding, Value,
    ops::{Activation, LogitMoments, TokenLogProbs},
};

/// The keys and values of the attention layers so far in a pass, by module path, for later layers
/// to reuse.
pub type SharedKv = HashMap<String, [Value; 2]>;

/// The half of a block that moves information between tokens, such as attention.
pub trait TokenMixer: Debug + Send + Sync {
    fn forward(&self, g: &mut Builder, pass: &Pass, x: Value, shared: &mut SharedKv) -> Value;

    /// The number of heads, which tensor parallelism must divide.
    fn heads(&self) -> usize;

    /// The named tensors that this layer keeps between decode steps, and how each is sharded.
    /// Generation allocates exactly these.
    fn cache(&self, kv_cache: KvCache, dtype: DType, mesh: Mesh) -> Vec<(String, Sharding)>;

    /// The layer's hyperparameters if it is softmax attention, for exporters to describe.
    fn attention_config(&self) -> Option<AttentionConfig> {
        None
    }

    /// The layer's hyperparameters if it is a Gated DeltaNet, for exporters to describe.
    fn gated_delta_net_config(&self) -> Option<GatedDeltaNetConfig> {
        None
    }
}

/// The half of a block that transforms each token by itself: the FFN.
pub trait FeedForward: Debug + Send + Sync {
    fn forward(&self, g: &mut Builder, pass: &Pass, x: Value) -> Value;

    /// The layer's hyperparameters if it is a dense MLP, for exporters to describe.
    fn mlp_config(&self) -> Option<MlpConfig> {
        None
    }
}

/// The model's output layer, applied to the final hidden states.
pub trait Head: Debug + Send + Sync {
    /// The f32 logits of each row of `hidden`.
    fn logits(&self, g: &mut Builder, pass: &Pass, hidden: Value) -> Value;

    /// The log-probability of each row's target, computed without materialising the logits.
    fn log_probs(
        &self,
        g: &mut Builder,
        pass: &Pass,
        hidden: Value,
        targets: Value,
        smoothing: f32,
    ) -> TokenLogProbs;

    /// As [`Self::log_probs`] without smoothing, with the moments of each row's logits. The logits
    /// are first divided by `temperature`.
    fn log_probs_and_moments(
        &self,
        g: &mut Builder,
        pass: &Pass,
        hidden: Value,
        targets: Value,
        temperature: f64,
    ) -> (TokenLogProbs, LogitMoments);

    /// The head as a single matmul, whose weight has a row for each token in the order of their ids.
    fn as_matmul(&self, g: &mut Builder, pass: &Pass, hidden: Value) -> HeadMatmul;

    /// The rows of the head's weight that train while the rest is frozen, if any.
    fn token_rows(&self) -> Option<&TokenRows> {
        None
    }
}

/// What a head's logits are computed from, for an op that holds only a tile of them.
#[derive(Clone, Copy, Debug)]
pub struct HeadMatmul {
    pub hidden: Value,
    pub weight: Value,
    pub soft_cap: Option<f32>,
}

/// The hyperparameters of one attention layer. Layers of one model may differ in any of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    pub hidden_size: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, which divides `heads` (grouped-query attention).
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The factor that multiplies attention scores before the softmax.
    pub scale: f32,
    /// If set, each attention score becomes `soft_cap * tanh(score / soft_cap)`.
    pub soft_cap: Option<f32>,
    /// If set, a token attends to at most this many tokens, itself included.
    pub sliding_window: Option<usize>,
    /// The index of the model's rotary embedding that rotates queries and keys, if any does.
    pub rope: Option<usize>,
    /// The index of another rotary embedding for the queries, if they have one of their own.
    pub query_rope: Option<usize>,
    /// The number of leading elements of each head that RoPE rotates.
    pub rotary_dim: usize,
    /// The feed that holds this layer's attention mask, if it is not the pass's usual one.
    pub spans: Option<&'static str>,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies the head's output.
    pub output_gate: bool,
    /// Whether the query, key and value projections have a bias.
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub output_bias: bool,
}

impl AttentionConfig {
    /// Scaled dot-product attention with no bias, soft cap, sliding window or RoPE.
    pub(crate) fn new(hidden_size: usize, heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            scale: (head_dim as f64).powf(-0.5) as f32,
            soft_cap: None,
            sliding_window: None,
            rope: None,
            query_rope: None,
            rotary_dim: head_dim,
            spans: None,
            output_gate: false,
            qkv_bias: false,
            output_bias: false,
        }
    }

    /// The widths of all query heads, all key heads and all value heads.
    pub fn qkv_widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }
}

/// The hyperparameters of one Gated DeltaNet layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedDeltaNetConfig {
    pub hidden_size: usize,
    /// The number of query heads, and of key heads. It divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    /// The width of one query or key head.
    pub key_dim: usize,
    /// The width of one value head.
    pub value_dim: usize,
    /// The number of tokens that the convolution reads.
    pub conv_kernel: usize,
    /// The activation after the convolution.
    pub activation: Activation,
    pub norm_epsilon: f32,
}

impl GatedDeltaNetConfig {
    /// The widths of all query heads, all key heads and all value heads.
    pub fn qkv_widths(&self) -> [usize; 3] {
        let keys = self.key_heads * self.key_dim;
        [keys, keys, self.value_heads * self.value_dim]
    }
}

/// The hyperparameters of one dense MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub activation: Activation,
    /// Whether each of the MLP's projections has a bias.
    pub bias: bool,
}
