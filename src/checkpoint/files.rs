//! The names of a run's files, and atomic writes of small files.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use ft_hub::{Adapter, write_atomically};

/// The file that marks a folder as a run's, and records which run it holds.
pub const MARKER: &str = "ft-run.json";
pub const METRICS: &str = "metrics.jsonl";
/// A checkpoint's folder is named by this prefix and its step.
pub const CHECKPOINT_PREFIX: &str = "checkpoint-";
/// The file that holds a checkpoint's `TrainerState`.
pub const STATE: &str = "state.json";
/// The file that holds the completions that steps after a checkpoint still train on.
pub const ROLLOUTS: &str = "rollouts.json";
/// A checkpoint's optimiser state has a subfolder, because some inference servers load every
/// safetensors file that lies beside a config.
pub const OPTIMIZER: &str = "optimizer/";
/// A saved model loads only once it has one of these configs, so they are written last.
pub const CONFIGS: [&str; 2] = [Adapter::CONFIG, "config.json"];

pub fn write_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_atomically(path, |file| file.write_all(bytes.as_ref()))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, json: &Value) -> Result<()> {
    write_file(path, format!("{json:#}\n"))
}

/// Whether a file is the temporary one that a process leaves if it is killed in an atomic write.
pub fn is_temporary(name: &str) -> bool {
    name.strip_prefix(".tmp")
        .is_some_and(|rest| rest.len() == 6 && rest.chars().all(char::is_alphanumeric))
}
