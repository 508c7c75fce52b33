//! The composite ops. Each file holds one op's shapes, definition, gradient and sharding rule.
//! A new op implements `Definition` and is listed in [`Composite`](crate::Composite). A backend that
//! has no kernel for it runs its decomposition.
//!
//! Activations are matrices with a row for each token. Whatever their dtype, an op computes in f32
//! and rounds once, at the end.

mod activation;
mod adamw;
mod adamw_8bit;
mod attention;
mod blockwise;
mod causal_conv;
mod clamp;
mod codebook;
mod definition;
mod dropout;
mod embedding;
mod fused_matmul;
mod gated_delta_rule;
mod global_norm;
mod glu;
mod layer_norm;
mod linear_cross_entropy;
mod linear_divergence;
mod optimizer_step;
mod paged_attention;
mod pool;
mod quantize_weight;
mod quantized_matmul;
mod recurrence;
mod rms_norm;
mod rms_norm_fusions;
mod rope;
mod rotation;
mod sample;
mod softmax;
mod vocab_parallel_log_probs;

pub use activation::Activation;
pub use adamw::AdamW;
pub use adamw_8bit::AdamW8bit;
pub use attention::Attention;
pub use blockwise::{Blockwise, Dequantize, DequantizeMatmul};
pub use causal_conv::CausalConv;
pub use clamp::Clamp;
pub use codebook::Codebook;
pub(crate) use definition::{Definition, Gradient};
pub use dropout::Dropout;
pub use embedding::EmbeddingLookup;
pub use fused_matmul::FusedMatmul;
pub use gated_delta_rule::GatedDeltaRule;
pub use global_norm::GlobalNorm;
pub use glu::Glu;
pub use layer_norm::LayerNorm;
pub use linear_cross_entropy::LinearCrossEntropy;
pub use linear_divergence::LinearDivergence;
pub use optimizer_step::{StepOperands, StepScope};
pub use paged_attention::PagedAttention;
pub use pool::Pool;
pub use quantize_weight::QuantizeWeight;
pub use quantized_matmul::{QuantizedMatmul, QuantizedScheme, QuantizedType};
pub use rms_norm::RmsNorm;
pub use rms_norm_fusions::{RmsNormAdd, RmsNormRope};
pub use rope::Rope;
pub use rotation::ROTATION_BLOCK;
pub use sample::{Sample, SampleFilter};
pub use softmax::soft_cap;
pub use vocab_parallel_log_probs::{LogitMoments, TokenLogProbs, VocabParallelLogProbs};
