//! Detects a change to a local base model: cheaply from samples, and surely from a hash of all
//! weights.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::files::{MARKER, STATE};
use ft_config::BadConfig;
use ft_hub::{ModelFiles, read_json};
use ft_models::DecoderConfig;

/// Stored fingerprints depend on these two numbers, so they must not change. A file no larger than
/// their product, such as a config, is read whole.
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 16 << 10;

/// Hashes of every byte of the weights that a run began from. They are known only after loading,
/// and runs of earlier versions lack them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightHashes {
    /// The hash of a local base model. A model on the Hub is identified by its commit instead.
    pub base: Option<String>,
    /// The hash of the adapter that training began from.
    pub adapter: Option<String>,
    /// Those two hashes of each teacher of a distillation run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub teachers: Option<String>,
}

impl WeightHashes {
    /// Formats a hash as it is stored.
    pub fn text(hash: u64) -> String {
        format!("{hash:016x}")
    }
}

/// Fails if the adapter that a run saved in `folder` has a local base that has changed since.
pub fn check_base(folder: &Path, files: &ModelFiles) -> Result<()> {
    // A run's marker and a checkpoint's state both hold the run's identity under the key `run`.
    let records = [MARKER, STATE].map(|name| read_json(&folder.join(name)).ok());
    let mut runs = records.iter().flatten().map(|record| &record["run"]);
    let run = runs.find(|run| run["model"][0].is_string());
    if let (Some(run), Some(_), None) = (run, files.adapter(), files.commit()) {
        let base = files.name();
        let mut is_same = run["model"][0] == sampled_fingerprint(Path::new(&base))?;
        if let Some(recorded) = run["weights"]["base"].as_str().filter(|_| is_same) {
            is_same = recorded == base_hash(files)?;
        }
        ensure!(
            is_same,
            BadConfig::mark(anyhow!(
                "the config or the weights in {base} have changed since this adapter was trained on them. \
                 Put that base back, or point base_model_name_or_path in adapter_config.json at a copy of it"
            ))
        );
    }
    Ok(())
}

/// The weight hash that a run would record after loading this base model.
fn base_hash(files: &ModelFiles) -> Result<String> {
    let mut weights = files.weights()?;
    if DecoderConfig::from_json(&files.config()?)?.tied {
        weights.tie_head()?;
    }
    let hash = weights.hash(|_| Vec::from_iter(Some(0..usize::MAX)))?;
    Ok(WeightHashes::text(hash))
}

/// A fingerprint of a model's config and of evenly spread samples of its weights. It does not
/// depend on the folder's path, and catches most changes before anything is loaded.
pub(super) fn sampled_fingerprint(folder: &Path) -> Result<String> {
    let fingerprint = || {
        let mut paths = Vec::new();
        for entry in folder.read_dir()? {
            let path = entry?.path();
            let is_config = path.ends_with("config.json");
            if is_config || path.extension().is_some_and(|end| end == "safetensors") {
                paths.push(path);
            }
        }
        paths.sort();
        let (mut hash, mut sample) = (Xxh3::new(), Vec::new());
        for path in paths {
            let mut file = File::open(path)?;
            let size = file.metadata()?.len();
            hash.update(&size.to_le_bytes());
            for start in (0..size).step_by(SAMPLE_BYTES.max(size / SAMPLES) as usize) {
                sample.clear();
                file.seek(SeekFrom::Start(start))?;
                (&mut file).take(SAMPLE_BYTES).read_to_end(&mut sample)?;
                hash.update(&sample);
            }
        }
        anyhow::Ok(format!("files with fingerprint {:016x}", hash.digest()))
    };
    fingerprint().with_context(|| format!("cannot read the model in {}", folder.display()))
}
