//! Text generation, with continuous batching over a paged KV cache.
//!
//! A request goes down this list, and its tokens come back up.
//!
//! | Module | Job |
//! |---|---|
//! | `generator` | Takes requests, and turns tokens into text |
//! | `dispatch` | Gives each request to one replica of the mesh |
//! | `generation_loop` | One rank's steps. Evaluation starts here, through `batch` |
//! | `scheduler` | Chooses the tokens of each forward pass |
//! | `kv_cache` | Shares prefixes, and allocates the cache's rows and recurrent states |
//! | `runner` | Runs the pass and samples, on the device |
//!
//! `scorer` runs reward models and classifiers, which write no text.

mod batch;
mod block_pool;
mod detokenizer;
mod dispatch;
mod generation_loop;
mod generator;
mod kv_cache;
mod logits;
mod open;
mod params;
mod prompting;
mod ranks;
mod request;
mod runner;
mod sampler;
mod scheduler;
mod scorer;
mod sent_prompt;
mod sequence;
mod served_model;
mod state_pool;

#[cfg(test)]
pub(crate) use batch::{answer, complete_tokens};
pub(crate) use batch::{complete, complete_by_rules, continuations};
pub(crate) use generation_loop::pass_tokens;
pub use generator::Generator;
pub(crate) use logits::logits;
pub use params::{Decoding, MAX_TOP_LOGPROBS, Sampling, SamplingParams};
pub(crate) use prompting::trained_format;
pub(crate) use ranks::{all_gather, gather};
pub use request::{Completion, FinishReason, Request, RequestId, TokenLogprob};
pub(crate) use runner::MAX_LOGITS;
pub(crate) use scorer::{SCORING_BUDGET, score_on};
pub use scorer::{ScoredModel, Scorer};
pub(crate) use sequence::TokenRules;
pub use served_model::ServedModel;
