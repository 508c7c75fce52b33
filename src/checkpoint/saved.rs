//! One `checkpoint-STEP/` folder: a model or adapter that transformers or PEFT loads, plus the
//! optimiser and trainer state needed to resume.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::files::{ROLLOUTS, STATE, write_file, write_json};
use super::manifest::{Corruption, Manifest};
use super::storage::RunStorage;
use super::{CheckpointLocation, CheckpointTensors, RunIdentity, TrainerState, verification};
use ft_hub::{Adapter, read_json};
use ft_models::formats::QuantizationConfig;
use ft_runtime::comm::World;

/// A checkpoint whose tensors and state have passed their checksums.
pub struct Checkpoint {
    /// The trainer's state when the checkpoint was saved.
    pub state: TrainerState,
    storage: Arc<RunStorage>,
    name: String,
    tensors: CheckpointTensors,
    /// The files that passed their checksums.
    files: Vec<String>,
    /// Corruption found in a file that resuming does not need.
    pub(super) flaw: Option<Corruption>,
}

/// What goes into a checkpoint beside its tensors.
pub struct Snapshot {
    /// The trainer's state after the step.
    pub state: TrainerState,
    /// The file name and content of each of the run's logs other than the metrics.
    pub logs: Vec<(&'static str, Vec<u8>)>,
    /// The byte range of the run's metrics file to copy into the checkpoint.
    pub metrics: Range<u64>,
    /// The completions that later steps still train on, as JSON.
    pub rollouts: Option<Vec<u8>>,
}

impl Snapshot {
    /// Writes the small logs and the trainer's state.
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        for (name, text) in &self.logs {
            write_file(&folder.join(name), text)?;
        }
        if let Some(json) = &self.rollouts {
            write_file(&folder.join(ROLLOUTS), json)?;
        }
        write_json(&folder.join(STATE), &serde_json::to_value(&self.state)?)
    }
}

impl Checkpoint {
    /// Opens a checkpoint's folder, or its `gs://` or `s3://` address. In a job of several ranks, the
    /// leader calls it within [`open_together`](super::open_together).
    pub fn open(address: &Path, world: &World) -> Result<Self> {
        let open = || {
            let (parent, name) =
                (address.parent().zip(address.file_name())).context("it names no folder")?;
            Self::open_in(
                &Arc::new(RunStorage::at(parent)?),
                &name.to_string_lossy(),
                world,
            )
        };
        open().with_context(|| format!("cannot use the checkpoint {}", address.display()))
    }

    /// Reads the identity of a checkpoint's run, without verifying or downloading its other files.
    pub(super) fn peek(address: &Path) -> Option<RunIdentity> {
        let name = address.file_name()?.to_string_lossy();
        let text = (RunStorage::at(address.parent()?).ok()?).read(&format!("{name}/{STATE}"));
        Some(
            serde_json::from_slice::<TrainerState>(&text.ok()??)
                .ok()?
                .run,
        )
    }

    /// Opens and verifies the checkpoint `name`. The error is a [`Corruption`] if its files are
    /// bad.
    pub(super) fn open_in(storage: &Arc<RunStorage>, name: &str, world: &World) -> Result<Self> {
        let (files, flaw) =
            intact_files(storage, name, world).inspect_err(|_| storage.evict(name))?;
        let folder = storage.local().join(name);
        let state = serde_json::from_slice(&fs::read(folder.join(STATE))?)
            .map_err(|error| Corruption(format!("{STATE} is not valid: {error}")))?;
        Ok(Self {
            state,
            storage: storage.clone(),
            name: name.into(),
            tensors: CheckpointTensors::open(storage, name, &files, world.rank())?,
            files,
            flaw,
        })
    }

    /// The checkpoint's path, or its address in a bucket.
    pub fn address(&self) -> PathBuf {
        self.storage.address().join(&self.name)
    }

    /// Fails unless `run` is the run that saved this checkpoint, or that run made longer.
    pub fn check_same_run(&self, run: &RunIdentity) -> Result<()> {
        self.state
            .run
            .check_same_run(run)
            .with_context(|| self.refusal())
    }

    pub(super) fn refusal(&self) -> String {
        format!("cannot resume from {}", self.address().display())
    }

    /// Whether the checkpoint has the optimiser state, which `save_only_model` leaves out.
    pub fn can_resume(&self) -> bool {
        self.tensors.optimizer.is_some()
    }

    /// Whether the checkpoint is an adapter that was trained on a base in 4 bits.
    pub fn has_4_bit_base(&self) -> bool {
        self.file(QuantizationConfig::FILE).is_some()
    }

    /// The checkpoint's weights and optimiser state.
    pub fn tensors(&self) -> &CheckpointTensors {
        &self.tensors
    }

    /// The completions that later steps still train on, as [`Snapshot::rollouts`] had them.
    pub fn rollouts(&self) -> Result<Vec<u8>> {
        let path = self.file(ROLLOUTS);
        Ok(fs::read(path.with_context(|| {
            format!("the checkpoint has no {ROLLOUTS}")
        })?)?)
    }

    /// Where other ranks may find the tensors.
    pub fn location(&self) -> Result<CheckpointLocation> {
        CheckpointLocation::new(&self.storage, &self.name, &self.files)
    }

    /// The local path of one of the checkpoint's files, if that file passed its checksum.
    pub(super) fn file(&self, name: &str) -> Option<PathBuf> {
        let is_intact = self.files.iter().any(|file| file == name);
        is_intact.then(|| self.storage.local().join(&self.name).join(name))
    }

    /// The local path of a file in the folder that holds the checkpoint, if there is one.
    pub(super) fn file_of_its_run(&self, name: &str) -> Result<Option<PathBuf>> {
        self.storage.fetch(name)
    }
}

/// Verifies a checkpoint. Returns the files that pass, and the first corruption among the others.
/// Corrupt tensors, state or completions are an error.
fn intact_files(
    storage: &RunStorage,
    folder: &str,
    world: &World,
) -> Result<(Vec<String>, Option<Corruption>)> {
    let manifest = Manifest::read(storage, folder)?;
    let (mut intact, mut flaw) = (Vec::new(), None);
    // Users are expected to edit the model card, and resuming does not read it.
    let names = manifest.files.keys().map(String::as_str);
    let names = Vec::from_iter(names.filter(|&name| name != "README.md"));
    let verdicts = verification::verify(world, (storage, folder), &manifest, &names)?;
    for (&name, verdict) in names.iter().zip(verdicts) {
        let path = storage.local().join(folder).join(name);
        let is_json = || name.ends_with(".json") && read_json(&path).is_ok();
        match verdict {
            None => intact.push(name.to_owned()),
            Some(corruption)
                if [STATE, ROLLOUTS].contains(&name) || name.ends_with(".safetensors") =>
            {
                return Err(corruption.into());
            }
            Some(_) if is_json() => {
                log::warn!("{folder}/{name} has been edited, and the run does not take it over");
            }
            // Resuming needs the adapter's config, which lists the trainable token rows.
            Some(corruption) if name == Adapter::CONFIG => return Err(corruption.into()),
            corruption => flaw = flaw.or(corruption),
        }
    }
    Ok((intact, flaw))
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        self.storage.evict(&self.name);
    }
}
