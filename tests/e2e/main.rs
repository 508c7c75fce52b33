//! End-to-end tests, which drive the built `ft` binary as a user would.
//!
//! They are modules of one test binary because linking is slow.

mod answers;
mod buckets;
mod card;
mod cli;
mod commands;
mod data;
mod distillation;
mod docs;
mod doctor;
mod errors;
mod eval;
mod export;
mod export_llama_cpp;
mod export_peers;
mod export_projectors;
mod families;
mod gpu;
mod heads;
mod images;
mod imports;
mod kubernetes;
mod launchers;
mod loading;
mod on_policy_parity;
mod parity;
mod plan;
mod predict;
mod preference;
mod pretraining;
mod prompt_data;
mod prompting;
mod push;
mod quantization;
#[cfg(target_os = "linux")]
mod ranks;
mod recipes;
mod resuming;
mod rewards;
mod rollouts;
mod serve;
mod stop_share;
pub mod support;
#[cfg(target_os = "linux")]
mod terminal;
mod trainer_commands;
mod training;
mod var_builder;
mod vision;
mod vocabulary;
mod watching;
#[cfg(feature = "pjrt")]
mod xla;
