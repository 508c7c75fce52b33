//! `ft-run.json`, which marks a folder as a run's and records how far that run has come.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::lease;
use crate::checkpoint::files::{CHECKPOINT_PREFIX, MARKER, is_temporary};
use crate::checkpoint::manifest;
use crate::checkpoint::{
    RunIdentity,
    storage::{FolderListing, RunStorage},
};
use crate::config::Settings;
use ft_config::BadConfig;

/// The format version of the marker, and of the run's folder.
const FORMAT: u64 = 1;
/// Entries that file systems and tools leave in a folder which its owner thinks of as empty.
const IGNORED_ENTRIES: [&str; 5] = [
    ".DS_Store",
    ".gitkeep",
    ".gitignore",
    "Thumbs.db",
    "lost+found",
];

/// The content of the marker file. Its field names are part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RunMarker {
    pub format: u64,
    pub ft_version: String,
    /// The run that the folder holds. It is unset until the first step is about to be taken.
    pub run: Option<RunIdentity>,
    /// The number of steps taken, set once the result has been saved completely.
    pub finished: Option<usize>,
    /// Whether a checkpoint has ever been completed.
    #[serde(default)]
    pub has_saved: bool,
    /// The folder that the relative paths in the settings start from.
    #[serde(default)]
    pub working_dir: Option<String>,
}

impl RunMarker {
    pub fn new() -> Self {
        Self {
            format: FORMAT,
            ft_version: env!("CARGO_PKG_VERSION").into(),
            run: None,
            finished: None,
            has_saved: false,
            working_dir: (std::env::current_dir().ok()).map(|dir| dir.to_string_lossy().into()),
        }
    }
}

/// A run's marker, kept equal in memory and in storage.
pub(super) struct MarkerFile {
    storage: Arc<RunStorage>,
    marker: Mutex<RunMarker>,
    /// The resolved settings as YAML, which are written again whenever the marker is.
    settings: String,
}

impl MarkerFile {
    /// Reads the folder's marker, or starts an empty one in memory.
    pub fn open(storage: &Arc<RunStorage>, settings: String) -> Result<Self> {
        Ok(Self {
            marker: Mutex::new(read_marker(storage)?.unwrap_or_else(RunMarker::new)),
            storage: storage.clone(),
            settings,
        })
    }

    pub fn get(&self) -> MutexGuard<'_, RunMarker> {
        self.marker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies a change. If the marker cannot be written, the copy in memory stays unchanged too.
    pub fn update(&self, change: impl FnOnce(&mut RunMarker)) -> Result<()> {
        let mut marker = self.get().clone();
        change(&mut marker);
        self.storage
            .write(MARKER, serde_json::to_vec_pretty(&marker)?)?;
        *self.get() = marker;
        self.storage.write(Settings::FILE, &self.settings)
    }
}

/// The first entry in a listing that is not the lease, one of `own`, ignored or temporary.
pub(super) fn foreign_entry(found: FolderListing, own: &[&str]) -> Option<String> {
    let is_known = |name: &str| {
        name == lease::FILE
            || own.contains(&name)
            || IGNORED_ENTRIES.contains(&name)
            || is_temporary(name)
    };
    (found.files.into_iter().chain(found.folders))
        .filter(|name| !is_known(name))
        .min()
}

/// Reads the folder's marker. Fails if the folder holds files that no run wrote, or a newer format.
pub(super) fn read_marker(storage: &RunStorage) -> Result<Option<RunMarker>> {
    let found = storage.list("")?;
    let marker: Option<RunMarker> = (storage.read(MARKER)?)
        .map(|text| manifest::parse(MARKER, &text, FORMAT))
        .transpose()?;
    let foreign = match &marker {
        None => foreign_entry(found, &[]),
        Some(RunMarker { run: None, .. }) => (found.files.into_iter().chain(found.folders))
            .find(|name| name.ends_with(".safetensors") || name.starts_with(CHECKPOINT_PREFIX)),
        Some(_) => None,
    };
    if let Some(name) = foreign {
        return Err(BadConfig::mark(anyhow!(
            "it holds other files ({name}), which are never overwritten; name a new or empty folder, or move this one away"
        )));
    }
    Ok(marker)
}
