//! Fine-tune Hugging Face models from a TRL config, on Candle.
//!
//! [`Sources`] turns YAML and overrides into checked [`Settings`], a [`Trainer`] runs them, and a
//! [`Generator`] loads the result:
//!
//! ```no_run
#![doc = include_str!("../examples/tune.rs")]
//! ```
//!
//! Progress is reported through the [`log`] crate. The modules below are the engine's parts, public
//! so that they can be read and reused; only what is re-exported here is a stable interface.

pub mod backend;
pub mod checkpoint;
#[doc(hidden)]
pub mod cli;
pub mod comm;
pub mod data;
pub mod export;
pub mod graph;
pub mod hub;
pub mod kernels;
pub mod launch;
pub mod models;
pub mod nn;
pub mod ops;
pub mod optim;
pub mod passes;
pub mod report;
pub mod settings;
pub mod train;

pub use data::{Message, Tokenizer};
pub use report::log_to_stderr;
pub use settings::{Settings, Sources};
pub use train::{Decoding, Evaluator, Generator, Interrupted, Outcome, Sampling, Trainer};
