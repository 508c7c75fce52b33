//! Claiming `output_dir`, so that only the run that it holds ever writes there.

mod lease;
mod logs;
mod marker;
mod result;
mod series;
mod template_date;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::civil::DateTime;

use super::files::{self, CHECKPOINT_PREFIX, CONFIGS, MARKER, is_temporary};
use super::reference_cache;
use super::storage::RunStorage;
use super::{Checkpoint, RunIdentity, WeightHashes};
use crate::config::{Settings, Sources};
use ft_hub::read_json;
use lease::Lease;
pub use logs::RunLogs;
use marker::{MarkerFile, RunMarker, foreign_entry, read_marker};
pub use result::RunResult;
pub use series::CheckpointSeries;
use series::refusal;

/// The folder or bucket of a run, held by this process alone.
///
/// Until a run logs a step or saves something, its folder holds nothing of value, and any other
/// run may take it over. If it is dropped before [`Self::begin`], it leaves nothing behind.
pub struct RunFolder {
    storage: Arc<RunStorage>,
    marker: MarkerFile,
    replicas: usize,
    // Fields drop in order, and the lease's file must be removed before the created folders can be.
    lease: Lease,
    _created: CreatedFolders,
}

/// The folders that claiming created, innermost first. Dropping it removes those that are still
/// empty.
struct CreatedFolders(Vec<PathBuf>);

impl RunFolder {
    /// The name of the resolved settings, which repeat the run when given to `--config`.
    pub const SETTINGS: &str = Settings::FILE;
    /// The name of the metrics file.
    pub const METRICS: &str = files::METRICS;
    /// The subfolder for a base model that the run generates itself.
    pub const BASE: &str = "base";

    /// Claims `output_dir`, which must be absent, empty, or hold a run with these settings.
    /// `replicas` is the number of data-parallel replicas: devices that take different examples.
    pub fn claim(settings: &Settings, replicas: usize) -> Result<Self> {
        let address = &settings.output_dir;
        let claimed =
            RunStorage::at(address).and_then(|storage| Self::take(storage, settings, replicas));
        claimed.with_context(|| refusal(address))
    }

    fn take(storage: RunStorage, settings: &Settings, replicas: usize) -> Result<Self> {
        let (storage, yaml) = (Arc::new(storage), settings.to_yaml()?);
        let path = storage.local();
        ensure!(!path.as_os_str().is_empty(), "it is empty; name a folder");
        ensure!(!path.is_file(), "it is a file; name a new or empty folder");
        let missing = path.ancestors().take_while(|folder| !folder.exists());
        let missing: Vec<_> = missing.map(Path::to_owned).collect();
        fs::create_dir_all(path).context("cannot create the folder")?;
        // Check before taking the lease, so that not even its file is written among a user's files.
        read_marker(&storage)?;
        let lease = Lease::take(&storage, lease::RENEWAL)?;
        // Arm the clean-up only after winning the lease, or a loser would remove the winner's
        // folder.
        let created = CreatedFolders(missing);
        let mut folder = Self {
            marker: MarkerFile::open(&storage, yaml)?,
            storage,
            replicas,
            lease,
            _created: created,
        };
        let earlier = folder.earlier_run()?;
        let named = || Checkpoint::peek(settings.resume_from_checkpoint.as_deref()?);
        let resumed = earlier.clone().or_else(named);
        folder.replicas = resumed
            .and_then(|run| run.replicas_for(settings))
            .unwrap_or(replicas);
        match earlier {
            Some(run) => {
                run.check_same_settings(&settings.for_whole_job(folder.replicas).critical())?
            }
            None => folder.marker.update(|marker| *marker = RunMarker::new())?,
        }
        Ok(folder)
    }

    /// The number of replicas that the batch is counted over. A resumed run keeps that of its first
    /// start, if the batch settings are unchanged.
    pub fn replicas(&self) -> usize {
        self.replicas
    }

    /// The run's folder that a model's name is, or of which it is a checkpoint.
    pub fn holding(name_or_path: &str) -> Option<PathBuf> {
        let path = ft_config::expand_home(name_or_path).canonicalize().ok()?;
        let is_checkpoint = path.file_name()?.to_str()?.starts_with(CHECKPOINT_PREFIX);
        let mut folders = path.ancestors().take(1 + usize::from(is_checkpoint));
        let run = folders.find(|folder| folder.join(Self::SETTINGS).is_file());
        run.map(Path::to_path_buf)
    }

    /// Reads the settings of the run in a local folder. Relative paths are resolved against the
    /// run's working directory, if they still exist there.
    pub fn settings_of(folder: &Path) -> Result<Settings> {
        let mut settings =
            (Sources::new().file(folder.join(Self::SETTINGS))?).resolve_without_data()?;
        let marker = read_json(&folder.join(MARKER)).unwrap_or_default();
        if let Some(working_dir) = marker["working_dir"].as_str() {
            settings.anchor_paths(Path::new(working_dir));
        }
        let date = marker["run"]["template_date"].as_str();
        let date = date.and_then(|date| date.parse().ok());
        settings.data.template_date = settings.data.template_date.or(date);
        Ok(settings)
    }

    /// What [`RunIdentity::name_model`] gave when the run in this folder began, if it is recorded.
    pub fn starting_model_of(folder: &Path) -> Option<Vec<String>> {
        let mut marker = read_json(&folder.join(MARKER)).ok()?;
        serde_json::from_value(marker.pointer_mut("/run/model")?.take()).ok()
    }

    /// The run that the folder holds, if that run has a result, a checkpoint or any metrics.
    fn earlier_run(&self) -> Result<Option<RunIdentity>> {
        let Some(run) = self.marker.get().run.clone() else {
            return Ok(None);
        };
        let has_progress = self.result().exists()?
            || !self.checkpoints().steps()?.is_empty()
            || self.logs().logged_metrics()?.is_some();
        Ok(has_progress.then_some(run))
    }

    /// Whether the folder's run recorded hashes of its starting weights.
    pub fn has_weight_hashes(&self) -> bool {
        (self.marker.get().run.as_ref()).is_some_and(|run| run.weights != WeightHashes::default())
    }

    /// The run's checkpoints.
    pub fn checkpoints(&self) -> CheckpointSeries<'_> {
        CheckpointSeries {
            storage: &self.storage,
            lease: &self.lease,
            marker: &self.marker,
        }
    }

    /// The run's final model or adapter.
    pub fn result(&self) -> RunResult<'_> {
        RunResult {
            storage: &self.storage,
        }
    }

    /// The run's metrics and other logs.
    pub fn logs(&self) -> RunLogs<'_> {
        RunLogs {
            storage: &self.storage,
        }
    }

    /// The run that this start resumes: the folder's own, or else that of the `named` checkpoint.
    pub fn resumed_run(&self, named: Option<&Path>) -> Option<RunIdentity> {
        let own = self.marker.get().run.clone();
        own.or_else(|| Checkpoint::peek(named?))
    }

    /// The dates that the run's chat templates may have printed, the likeliest first. There is one,
    /// unless the run is from a version that did not record its date.
    pub fn template_dates(&self, settings: &Settings) -> Result<Vec<DateTime>> {
        let named = settings.resume_from_checkpoint.as_deref();
        let run = self.resumed_run(named);
        if let Some(date) =
            (settings.data.template_date).or(run.as_ref().and_then(RunIdentity::date))
        {
            return Ok(vec![date]);
        }
        if run.is_none() {
            return Ok(vec![template_date::now()]);
        }
        let is_own = self.marker.get().run.is_some();
        Ok(match named.and_then(Path::parent) {
            Some(parent) if !is_own => template_date::guesses(&RunStorage::at(parent)?),
            _ => template_date::guesses(&self.storage),
        })
    }

    pub(super) fn storage(&self) -> &RunStorage {
        &self.storage
    }

    /// The local folder to write in. For a bucket it is a temporary one.
    pub fn path(&self) -> &Path {
        self.storage.local()
    }

    /// `output_dir`, as the user gave it.
    pub fn address(&self) -> &Path {
        self.storage.address()
    }

    /// Whether `output_dir` is in a bucket.
    pub fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }

    /// Fails unless `run` is the folder's run, or that run made longer. If the run is finished and
    /// its result loads, returns the number of steps that it took.
    pub fn check_same_run(&self, run: &RunIdentity) -> Result<Option<usize>> {
        let Some(earlier) = self.marker.get().run.clone() else {
            return Ok(None);
        };
        earlier
            .check_same_run(run)
            .with_context(|| refusal(self.address()))?;
        // A run that stopped early counts as finished even if it is made longer, since it would
        // stop at the same step again.
        let is_over = |&steps: &usize| steps < earlier.total_steps || steps >= run.total_steps;
        let finished = self.marker.get().finished;
        let Some(steps) = finished.filter(is_over) else {
            return Ok(None);
        };
        Ok(self.result().load_error()?.is_none().then_some(steps))
    }

    /// Records `run` as the folder's run, and restores the metrics and the other `logs` to the
    /// checkpoint that it resumes from.
    pub fn begin(&self, run: &RunIdentity, from: Option<&Checkpoint>, logs: &[&str]) -> Result<()> {
        self.lease.confirm()?;
        let was_finished = self.marker.get().finished.is_some();
        if from.is_none() && self.earlier_run()?.is_some() {
            log::warn!(
                "{} has no checkpoint to go on from, so its run starts again",
                self.address().display()
            );
        } else if was_finished
            && self.result().exists()?
            && let Some(fault) = self.result().load_error()?
        {
            log::warn!("the result does not load ({fault}), so it is made again");
        }
        self.marker.update(|marker| {
            *marker = RunMarker {
                run: Some(run.clone()),
                has_saved: marker.has_saved && from.is_some(),
                ..RunMarker::new()
            }
        })?;
        self.logs().restore(from, logs)?;
        self.storage.remove_folder(result::STAGING)?;
        let files = self.storage.list("")?.files;
        // This may delete the temporary file of a lease renewal in progress. The next renewal
        // recovers.
        (files.iter().filter(|name| is_temporary(name)))
            .try_for_each(|name| self.storage.remove(name))
    }

    /// The reference model's log-probabilities by example id, if they were saved with this `key`.
    pub fn reference_log_probs(&self, key: u64) -> Result<Option<Vec<(u64, f32)>>> {
        let bytes = self.storage.read(reference_cache::FILE)?;
        Ok(bytes.and_then(|bytes| reference_cache::decode(&bytes, key)))
    }

    pub fn save_reference_log_probs(&self, log_probs: &HashMap<u64, f32>, key: u64) -> Result<()> {
        self.lease.confirm()?;
        (self.storage).write(
            reference_cache::FILE,
            reference_cache::encode(log_probs, key),
        )
    }

    /// Uploads the logs, and whatever else is new outside the checkpoints.
    pub fn publish(&self) -> Result<()> {
        if !self.is_remote() {
            return Ok(());
        }
        self.lease.confirm()?;
        let mut files = self.storage.local_files("")?;
        files.retain(|name| !name.starts_with(CHECKPOINT_PREFIX) && !is_temporary(name));
        files.sort_by_key(|name| CONFIGS.contains(&name.as_str()));
        files.iter().try_for_each(|name| self.storage.publish(name))
    }

    /// Has `write` save the result in a staging folder, and then moves its files here. If `write`
    /// fails, an earlier result is unchanged.
    pub fn save_result(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.lease.confirm()?;
        let staging = self.path().join(result::STAGING);
        let saved = write(&staging)
            .and_then(|()| self.lease.confirm())
            .and_then(|()| self.result().move_from_staging());
        // A partly written result would keep a full disk full.
        let _ = fs::remove_dir_all(&staging);
        saved.and_then(|()| self.publish()).with_context(|| {
            format!(
                "cannot save the result in {}. Once there is room and access, the same command \
                 saves it from the last checkpoint",
                self.address().display()
            )
        })
    }

    /// Records that the run is over after `steps`.
    pub fn finish(&self, steps: usize) -> Result<()> {
        self.publish()?;
        self.marker.update(|marker| marker.finished = Some(steps))
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if self.marker.get().run.is_some() {
            return;
        }
        let _ = self.storage.remove_folder(Self::BASE);
        let _ = self.storage.remove(Self::SETTINGS);
        // The marker stays if an earlier start left logs, which would otherwise look like a user's
        // files.
        if self
            .storage
            .list("")
            .is_ok_and(|found| foreign_entry(found, &[MARKER]).is_none())
        {
            let _ = self.storage.remove(MARKER);
        }
    }
}

impl Drop for CreatedFolders {
    fn drop(&mut self) {
        for folder in &self.0 {
            let _ = fs::remove_dir(folder);
        }
    }
}
