//! A run's checkpoints: saving one, finding the one to resume from, and removing old ones.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use super::{lease::Lease, logs::RunLogs, marker::MarkerFile, result::RunResult};
use crate::checkpoint::manifest::{self, Corruption, FileChecksums, Manifest};
use crate::checkpoint::{
    Checkpoint, RunIdentity, Snapshot, TrainerState,
    files::{CHECKPOINT_PREFIX, OPTIMIZER},
    storage::RunStorage,
};
use crate::config::Settings;
use ft_config::BadConfig;
use ft_runtime::comm::World;

/// The step of a checkpoint that cannot be resumed from, and the reason.
type UnusableCheckpoint = (usize, String);

fn name(step: usize) -> String {
    format!("{CHECKPOINT_PREFIX}{step}")
}

/// The start of an error about an `output_dir` that the run cannot use.
pub(super) fn refusal(address: &Path) -> String {
    format!("cannot use output_dir={}", address.display())
}

/// The `checkpoint-STEP` folders of a run.
pub struct CheckpointSeries<'a> {
    pub(super) storage: &'a Arc<RunStorage>,
    pub(super) lease: &'a Lease,
    pub(super) marker: &'a MarkerFile,
}

impl CheckpointSeries<'_> {
    /// The step of each checkpoint's folder, newest first, and whether its saving was completed.
    pub(super) fn steps(&self) -> Result<Vec<(usize, bool)>> {
        let mut steps = Vec::new();
        for folder in self.storage.list("")?.folders {
            let step = folder
                .strip_prefix(CHECKPOINT_PREFIX)
                .and_then(|step| step.parse().ok());
            if let Some(step) = step.filter(|&step| name(step) == folder) {
                let files = self.storage.list(&folder)?.files;
                steps.push((step, files.iter().any(|file| file == manifest::FILE)));
            }
        }
        steps.sort_unstable_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    /// The checkpoint to resume from: the newest intact one here, or `resume_from_checkpoint` if
    /// that is later. `None` means a start at step 0, which is an error if it would lose progress.
    pub fn resume_point(
        &self,
        run: &RunIdentity,
        settings: &Settings,
        world: &World,
    ) -> Result<Option<Checkpoint>> {
        // If no step is left, the weights give the result, so the optimiser state is not needed.
        let is_usable = |it: &Checkpoint| {
            it.can_resume() || it.state.progress.is_over(settings, run.total_steps)
        };
        let (own, unusable) = self
            .newest(world, is_usable)
            .with_context(|| refusal(self.storage.address()))?;
        let named = settings.resume_from_checkpoint.as_deref();
        // `resume_from_checkpoint` is ignored once the run has passed that step, since rotation may
        // have removed that checkpoint.
        let has_passed = |path: &&Path| {
            let step = path
                .file_name()
                .and_then(|name| name.to_str()?.strip_prefix(CHECKPOINT_PREFIX)?.parse().ok());
            own.as_ref()
                .is_some_and(|own| step.is_none_or(|step: usize| own.state.progress.step >= step))
        };
        let named = named
            .filter(|path| !has_passed(path))
            .map(|path| Checkpoint::open(path, world))
            .transpose();
        let named = named.context(
            "resume_from_checkpoint needs a whole checkpoint that ft wrote (another trainer's can be given as model_name_or_path)",
        )?;
        let refuse = |reason| {
            Err(BadConfig::mark(anyhow!(
                "{}: {reason}",
                refusal(self.storage.address())
            )))
        };
        if let Some((step, reason)) = unusable.filter(|_| own.is_none())
            && named
                .as_ref()
                .is_none_or(|it| it.state.progress.step < step)
        {
            return refuse(format!("cannot resume from {}: {reason}", name(step)));
        }
        let Some(checkpoint) = named.or(own) else {
            return self.lost_result()?.map_or(Ok(None), refuse);
        };
        ensure!(
            is_usable(&checkpoint),
            "{}: {ONLY_MODEL}",
            checkpoint.refusal()
        );
        checkpoint.check_same_run(run)?;
        Ok(Some(checkpoint))
    }

    /// Finds the newest usable checkpoint, preferring one with no corrupt file. Also returns the
    /// newest that had to be skipped, with the reason.
    fn newest(
        &self,
        world: &World,
        is_usable: impl Fn(&Checkpoint) -> bool,
    ) -> Result<(Option<Checkpoint>, Option<UnusableCheckpoint>)> {
        let (mut flawed, mut unusable) = (None, None);
        for (step, is_complete) in self.steps()? {
            // An interrupted first save is no lost progress, so it does not block a start at step
            // 0.
            if !is_complete && !self.marker.get().has_saved {
                continue;
            }
            let name = name(step);
            let reason = match Checkpoint::open_in(self.storage, &name, world) {
                Ok(checkpoint) if !is_usable(&checkpoint) => ONLY_MODEL.into(),
                Ok(checkpoint) => {
                    let Some(flaw) = &checkpoint.flaw else {
                        return Ok((Some(checkpoint), None));
                    };
                    log::warn!("{name} is damaged, and is used only if no other is whole: {flaw}");
                    flawed = flawed.or(Some(checkpoint));
                    continue;
                }
                Err(error) if error.is::<Corruption>() => {
                    log::warn!("{name} is damaged, and is passed over: {error}");
                    format!("{error}, {NO_OTHER}")
                }
                Err(error) => return Err(error.context(name)),
            };
            unusable = unusable.or(Some((step, reason)));
        }
        Ok((flawed, unusable))
    }

    /// For a folder with no checkpoint, the error to give if a restart would overwrite a finished
    /// run.
    fn lost_result(&self) -> Result<Option<String>> {
        let result = RunResult {
            storage: self.storage,
        };
        let is_finished = self.marker.get().finished.is_some();
        if !is_finished || !result.exists()? {
            return Ok(None);
        }
        Ok(Some(match result.load_error()? {
            Some(fault) => format!(
                "its run is finished, but the result does not load ({fault}), and it has no \
                 checkpoint to restore it from. Put the file back, or name another output_dir"
            ),
            None => {
                "its run is finished, and has no checkpoint to go on from. To train its result \
                 further, give it as model_name_or_path and name another output_dir"
                    .into()
            }
        }))
    }

    /// Opens the checkpoint of a step: in this folder, or else beside the `named` checkpoint.
    pub fn open(&self, step: usize, named: Option<&Path>, world: &World) -> Result<Checkpoint> {
        match named {
            Some(named) if !self.steps()?.contains(&(step, true)) => {
                Checkpoint::open(&named.with_file_name(name(step)), world)
            }
            _ => Checkpoint::open_in(self.storage, &name(step), world).with_context(|| name(step)),
        }
    }

    /// Saves a checkpoint. If that fails, the other checkpoints are unchanged. `tensors` writes the
    /// model and the optimiser state to a folder, and returns those files that it has stored itself.
    pub fn save(
        &self,
        snapshot: &Snapshot,
        tensors: impl FnOnce(&Path) -> Result<FileChecksums>,
    ) -> Result<()> {
        let (step, logs) = (
            snapshot.state.progress.step,
            RunLogs {
                storage: self.storage,
            },
        );
        let saved = self.write_checkpoint(step, |path| {
            let stored = tensors(path)?;
            snapshot.write(path)?;
            logs.copy_metrics(snapshot.metrics.clone(), path)
                .map(|()| stored)
        });
        self.storage.evict(&name(step));
        saved.and_then(|()| self.mark_saved()).with_context(|| {
            // A partly written checkpoint would keep a full disk full.
            if self.lease.is_held() {
                let _ = self.remove_checkpoint(step);
            }
            format!(
                "cannot save {}. Earlier checkpoints are whole: once there is room and access, \
                 the same command goes on from the newest",
                self.storage.address().join(name(step)).display()
            )
        })
    }

    /// Records that the run has had a checkpoint, so that it does not restart from step 0 if that
    /// checkpoint is later corrupted.
    fn mark_saved(&self) -> Result<()> {
        if self.marker.get().has_saved {
            return Ok(());
        }
        self.marker.update(|marker| marker.has_saved = true)
    }

    fn write_checkpoint(
        &self,
        step: usize,
        fill: impl FnOnce(&Path) -> Result<FileChecksums>,
    ) -> Result<()> {
        let folder = &name(step);
        self.lease.confirm()?;
        // Remove any interrupted or corrupt earlier checkpoint of this step.
        self.remove_checkpoint(step)?;
        let path = self.storage.local().join(folder);
        fs::create_dir(&path)?;
        let stored = fill(&path)?;
        let manifest = Manifest::of(self.storage, folder, &stored)?;
        for file in manifest
            .files
            .keys()
            .filter(|&file| !stored.contains_key(file))
        {
            self.storage.publish(&format!("{folder}/{file}"))?;
        }
        self.lease.confirm()?;
        let text = serde_json::to_vec(&manifest)?;
        self.storage
            .write(&format!("{folder}/{}", manifest::FILE), text)?;
        // Sync the directory entries, so that this checkpoint survives a power cut before an older
        // one is removed. Some systems cannot sync a directory.
        for folder in [&path.join(OPTIMIZER), &path, self.storage.local()] {
            let _ = File::open(folder).and_then(|folder| folder.sync_all());
        }
        log::info!("Saved {}", self.storage.address().join(folder).display());
        Ok(())
    }

    /// Removes incomplete checkpoints older than the one of `state`, and complete ones beyond
    /// `limit`, oldest first. The checkpoint of `state` and the best checkpoint always stay.
    pub fn rotate(&self, state: &TrainerState, limit: Option<usize>) -> Result<()> {
        let (steps, best) = (
            self.steps()?,
            state.progress.early_stopping.best.map(|best| best.step),
        );
        if !steps.contains(&(state.progress.step, true)) {
            return Ok(());
        }
        let has_older_best =
            best.is_some_and(|best| best < state.progress.step && steps.contains(&(best, true)));
        let limit = limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let mut room = limit.saturating_sub(1 + usize::from(has_older_best));
        for (step, is_complete) in steps {
            if step >= state.progress.step || Some(step) == best {
                continue;
            }
            if is_complete && room > 0 {
                room -= 1;
            } else {
                self.remove_checkpoint(step)?;
            }
        }
        Ok(())
    }

    /// Removes the manifest first, so that an interrupted removal leaves no folder that looks
    /// complete.
    fn remove_checkpoint(&self, step: usize) -> Result<()> {
        self.storage
            .remove(&format!("{}/{}", name(step), manifest::FILE))?;
        self.storage.remove_folder(&name(step))
    }
}

const ONLY_MODEL: &str = "it was saved with save_only_model, so it has no optimiser. To train its \
    weights further, give it as model_name_or_path and name another output_dir";
const NO_OTHER: &str = "and the run has no other sound checkpoint. Put that file back as it was. \
    To start again from step 0, remove the checkpoint's folder or name another output_dir";
