//! Where a data file is: on disk, on the Hub or in memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};

use ft_hub::Repo;

#[derive(Clone)]
pub(super) enum FileLocation {
    Disk(PathBuf),
    /// A copy of what a pipe gave. The paths in its rows start from the working folder.
    Piped(PathBuf),
    Hub {
        repo: Arc<Repo>,
        path: String,
    },
    Memory(&'static str),
}

impl FileLocation {
    /// Resolves `path`, which is absolute or relative to this file's folder, to a file on disk.
    pub fn beside(&self, path: &str) -> Result<PathBuf> {
        let from = |file: &Path| join(&file.parent().unwrap_or(file).to_string_lossy(), path);
        match self {
            Self::Disk(file) => Ok(from(file).into()),
            Self::Piped(_) | Self::Memory(_) => Ok(path.into()),
            // Only files that the repository lists are allowed, so that a Hub data set cannot read
            // local files.
            Self::Hub { repo, path: file } => {
                let mut parts = Vec::new();
                let joined = from(Path::new(file));
                for part in joined.split('/') {
                    if part != ".." || parts.pop().is_none() {
                        parts.push(part);
                    }
                }
                let name = parts.join("/");
                ensure!(
                    repo.files().contains_key(&name),
                    "the row names the file `{path:.300}`, which {} lacks",
                    repo.name()
                );
                repo.fetch(&name)
            }
        }
    }
}

/// Joins `path` to `base`, unless `path` is absolute or starts with `~`.
pub(super) fn join(base: &str, path: &str) -> String {
    let joined = Path::new(base).join(ft_config::expand_home(path));
    let parts = joined
        .components()
        .filter(|part| *part != std::path::Component::CurDir);
    parts.collect::<PathBuf>().to_string_lossy().into_owned()
}
