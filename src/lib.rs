//! Fine-tune Hugging Face models from a TRL config, on Candle.
//!
//! [`Sources`] turns YAML and overrides into checked [`Settings`], a [`Trainer`] runs them, and a
//! [`Generator`] loads the result:
//!
//! ```no_run
#![doc = include_str!("../examples/tune.rs")]
//! ```
//!
//! The keys are those of `ft train`, and each is a field of [`Settings`]. Running the same settings
//! again resumes an unfinished run, and leaves a finished one as it is.
//!
//! The key `trainer`, or [`Sources::trainer`], chooses DPO, KTO, a reward model or a classifier in
//! place of SFT:
//!
//! ```no_run
//! use ft::{Sources, Trainer, TrainerKind};
//!
//! let settings = Sources::new().trainer(TrainerKind::Dpo).file("dpo.yaml")?.resolve()?;
//! let outcome = Trainer::new(settings)?.run()?;
//! println!("{:?}", outcome.eval.and_then(|row| row.get("rewards/accuracies")));
//! # anyhow::Ok(())
//! ```
//!
//! GRPO, RLOO and distillation train on completions that the model samples as it goes. Rewards are
//! named as on the command line:
//!
//! ```no_run
//! use ft::{Sources, Trainer, TrainerKind};
//!
//! let settings = (Sources::new().trainer(TrainerKind::Grpo))
//!     .file("grpo.yaml")?
//!     .overrides(["reward_funcs=[numeric_answer, my_rewards.is_brief]"])?
//!     .resolve()?;
//! let outcome = Trainer::new(settings)?.run()?;
//! println!("{:?}", outcome.train.and_then(|row| row.get("rewards/is_brief/mean")));
//! # anyhow::Ok(())
//! ```
//!
//! A generator answers many [`Request`]s together:
//!
//! ```no_run
//! use ft::{Generator, Request, SamplingParams};
//!
//! let mut generator = Generator::open("runs/example")?;
//! let prompts = [generator.prompt("9 March 1987")?, generator.prompt("1 May 2004")?];
//! let requests = prompts.map(|prompt| Request::new(prompt, SamplingParams::greedy(16)));
//! for answer in generator.generate_all(requests)? {
//!     println!("{}", answer.text);
//! }
//! # anyhow::Ok(())
//! ```
//!
//! An [`Evaluator`] measures a model or a run's result:
//!
//! ```no_run
//! use ft::{Evaluator, Rows, Sources};
//!
//! let keys = ["model_name_or_path=runs/example", "dataset_name=builtin:dates"];
//! let settings = Sources::new().overrides(keys)?.resolve()?;
//! let evaluation = Evaluator::new(settings, Rows::HeldOut)?.evaluate()?;
//! println!("perplexity {:.2}", evaluation.eval_perplexity);
//! # anyhow::Ok(())
//! ```
//!
//! A [`TrainedModel`] hands a run's result to other Candle code, as a config and a
//! [`VarBuilder`](candle_nn::VarBuilder) with any adapter merged. `examples/var_builder.rs` trains
//! a model and then generates with candle-transformers' own Llama.
//!
//! Every error is an [`anyhow::Error`]; print it with `{:#}` to see its cause. Progress goes to the
//! [`log`] crate, and [`log_to_stderr`] shows it as the command line does.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs. Building it needs the CUDA toolkit |
//! | `pjrt` | TPUs and other XLA devices, through a plugin that is loaded at run time |
//!
//! The modules below are the engine's parts, public so that they can be read and reused; only what
//! is re-exported here is a stable interface.

pub mod bundled;
pub mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod column_type;
pub mod config;
mod doctor;
mod engine;
mod eval;
mod export;
pub mod generate;
mod launch;
mod load;
mod normal_form;
pub mod objectives;
mod plan;
mod predict;
pub mod report;
mod rewards;
mod rollout;
mod serve;
#[cfg(test)]
mod test_support;
mod train;

/// The versions of Candle whose types appear in this crate's interface.
pub use {candle_core, candle_nn};

#[doc(inline)]
pub use {
    checkpoint::PromptFormat,
    config::{Settings, Sources, TrainerKind},
    eval::{Answer, Evaluation, Evaluator, ExactMatch},
    export::TrainedModel,
    ft_data::{Message, Prompt, Rows, Tokenizer},
    generate::{
        Completion, Decoding, FinishReason, Generator, Request, RequestId, Sampling,
        SamplingParams, ScoredModel, Scorer, TokenLogprob,
    },
    report::{ClassScore, ConfusionMatrix, EvalRow, Sample, StopShare, TrainRow, log_to_stderr},
    train::{Interrupted, Outcome, Trainer},
};
