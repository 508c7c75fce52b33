//! Layers and their parameters. A layer holds no tensors: it declares them by name, and its
//! `forward` emits ops on them.

mod attention;
mod block;
mod dora;
mod embedding;
mod gated_delta_net;
mod kinds;
pub mod layout;
mod linear;
mod lm_head;
pub mod lora_config;
mod mlp;
pub(crate) mod neftune;
mod norm;
mod parameter;
mod pass;
mod per_layer;
mod scope;
mod score_head;
mod token_embedding;
mod token_rows;

pub(crate) use attention::SelfAttention;
pub use block::Block;
pub(crate) use embedding::Embedding;
pub(crate) use gated_delta_net::GatedDeltaNet;
pub use kinds::{
    AttentionConfig, FeedForward, GatedDeltaNetConfig, Head, HeadMatmul, MlpConfig, SharedKv,
    TokenMixer,
};
pub use layout::{ModelPart, ModuleLayout};
pub(crate) use linear::{Linear, Parallel, broadcast_row};
pub(crate) use lm_head::LmHead;
pub use lora_config::LoraConfig;
pub(crate) use mlp::Mlp;
pub use norm::Norm;
pub use parameter::{Method, Parameter, ParameterRole, Parameters, ShardAxis};
pub(crate) use pass::rope_table_name;
pub use pass::{KvCache, Pass, RowKind, feed};
pub(crate) use per_layer::{PerLayerEmbedding, PerLayerGate};
pub use scope::Scope;
pub(crate) use score_head::score_head;
pub(crate) use token_embedding::{EmbeddingConfig, TokenEmbedding};
pub use token_rows::TokenRows;
