//! Where a run's files are kept: a folder, or a bucket.
//!
//! Files are always written and read in a local folder. With a bucket that folder is temporary, and
//! [`RunStorage::publish`] and [`RunStorage::fetch`] upload and download them.
//! Names are relative, with `/` between their parts.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::files::write_file;
use ft_config::BadConfig;
use ft_hub::Bucket;

/// A local folder, or a bucket with a temporary local mirror.
pub(super) struct RunStorage {
    /// The path or bucket URL, as the user gave it.
    address: PathBuf,
    remote: Option<BucketMirror>,
    /// Whether all ranks were found to reach these very files, if that has been tested.
    is_shared: OnceLock<bool>,
}

struct BucketMirror {
    bucket: Bucket,
    local: TempDir,
    /// Each file's size and modification time at its last upload, to skip unchanged files.
    published: Mutex<HashMap<String, (u64, SystemTime)>>,
}

/// The names of a folder's direct children.
#[derive(Default)]
pub(super) struct FolderListing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
}

impl RunStorage {
    pub fn at(address: &Path) -> Result<Self> {
        // No request has been made yet, so an error is in the user's address or credentials.
        Self::new(address, Bucket::at(address).map_err(BadConfig::mark)?)
    }

    pub fn new(address: &Path, bucket: Option<Bucket>) -> Result<Self> {
        let remote = |bucket| {
            anyhow::Ok(BucketMirror {
                bucket,
                local: TempDir::with_prefix("ft-run-")
                    .context("cannot create a folder in TMPDIR")?,
                published: Mutex::default(),
            })
        };
        Ok(Self {
            address: address.to_owned(),
            remote: bucket.map(remote).transpose()?,
            is_shared: OnceLock::new(),
        })
    }

    pub fn address(&self) -> &Path {
        &self.address
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether other ranks may be expected to find these very files at the same address.
    pub fn is_shared(&self) -> bool {
        self.is_shared.get().map_or(self.is_remote(), |it| *it)
    }

    pub fn set_shared(&self, is_shared: bool) {
        self.is_shared.get_or_init(|| is_shared);
    }

    pub fn local(&self) -> &Path {
        self.remote
            .as_ref()
            .map_or(&self.address, |remote| remote.local.path())
    }

    fn cannot(&self, verb: &str, name: &str) -> String {
        format!("cannot {verb} {}", self.address.join(name).display())
    }

    /// Lists a folder. A folder that does not exist is listed as empty.
    pub fn list(&self, folder: &str) -> Result<FolderListing> {
        match &self.remote {
            Some(remote) => (remote.bucket.list(folder))
                .map(|[files, folders]| FolderListing { files, folders }),
            None => list_local(&self.address.join(folder)),
        }
        .with_context(|| self.cannot("list", folder))
    }

    /// Reads a small file. Returns `None` if there is no such file.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match &self.remote {
            Some(remote) => remote.bucket.read(name),
            None => found(fs::read(self.address.join(name))),
        }
        .with_context(|| self.cannot("read", name))
    }

    /// Reads ranges of files. A bucket is asked for many at once, and only for files with no local copy.
    pub fn read_ranges(&self, ranges: &[(&str, Range<u64>)]) -> Result<Vec<Vec<u8>>> {
        let is_local = Vec::from_iter(
            (ranges.iter()).map(|(name, _)| !self.is_remote() || self.local().join(name).exists()),
        );
        let ranges = ranges.iter().cloned().zip(is_local);
        let asked = ranges
            .clone()
            .filter_map(|(range, is_local)| (!is_local).then_some(range));
        let remote = self.remote.as_ref().map(|it| it.bucket.read_ranges(asked));
        let mut downloaded = remote.into_iter().flatten();
        let mut read = |name: &str, range: Range<u64>, is_local: bool| {
            let length = (range.end - range.start) as usize;
            if !is_local && let Some(bytes) = downloaded.next().transpose()? {
                ensure!(bytes.len() == length, "it is cut short");
                return Ok(bytes.into());
            }
            let mut bytes = vec![0; length];
            File::open(self.local().join(name))?.read_exact_at(&mut bytes, range.start)?;
            Ok(bytes)
        };
        let each = ranges.map(|((name, range), is_local)| {
            read(name, range, is_local).with_context(|| self.cannot("read", name))
        });
        each.collect()
    }

    /// Writes a small file atomically, and uploads it if the storage is a bucket.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        write_file(&self.local().join(name), bytes)?;
        self.publish(name)
    }

    /// Compare-and-swap: replaces a small file if it holds `expected`, and returns whether it did.
    /// In a bucket this is atomic.
    pub fn compare_and_swap(
        &self,
        name: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool> {
        let compare_and_swap = || {
            let Some(BucketMirror { bucket, .. }) = &self.remote else {
                let path = self.address.join(name);
                return match expected {
                    None => match File::create_new(path) {
                        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                        file => Ok(file?.write_all(new).map(|()| true)?),
                    },
                    _ if self.read(name)?.as_deref() != expected => Ok(false),
                    _ => write_file(&path, new).map(|()| true),
                };
            };
            bucket.compare_and_swap(name, expected, new)
        };
        compare_and_swap().with_context(|| self.cannot("write", name))
    }

    /// The relative paths of the files at any depth below a local folder.
    pub fn local_files(&self, folder: &str) -> Result<Vec<String>> {
        walk(folder, &|folder| list_local(&self.local().join(folder)))
    }

    /// Uploads a local file to the bucket, unless it is unchanged since its last upload.
    pub fn publish(&self, name: &str) -> Result<()> {
        let Some(remote) = &self.remote else {
            return Ok(());
        };
        let upload = || {
            let Some(file) = found(File::open(self.local().join(name)))? else {
                return Ok(());
            };
            let stamp = file
                .metadata()
                .and_then(|file| Ok((file.len(), file.modified()?)))?;
            if remote.published().get(name) != Some(&stamp) {
                remote.bucket.upload(name, file)?;
                remote.published().insert(name.into(), stamp);
            }
            anyhow::Ok(())
        };
        upload().with_context(|| self.cannot("upload", name))
    }

    /// Downloads a file if it is in a bucket. Returns its local path, or `None` if it does not
    /// exist.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(self.fetch_all("", &[name])?.pop().flatten())
    }

    /// Like [`Self::fetch`] for several files of a folder, which are downloaded concurrently.
    pub fn fetch_all(&self, folder: &str, names: &[&str]) -> Result<Vec<Option<PathBuf>>> {
        let file = |name| {
            let name = format!("{folder}/{name}")
                .trim_start_matches('/')
                .to_owned();
            let path = self.local().join(&name);
            (name, path)
        };
        let files = Vec::from_iter(names.iter().map(file));
        let are_there = match &self.remote {
            Some(remote) => {
                (remote.bucket.download(&files)).with_context(|| self.cannot("read", folder))
            }
            None => (files.iter())
                .map(|(name, path)| path.try_exists().with_context(|| self.cannot("read", name)))
                .collect(),
        };
        let paths = files.into_iter().zip(are_there?);
        Ok(paths
            .map(|((_, path), is_there)| is_there.then_some(path))
            .collect())
    }

    /// Deletes the local copy of a folder that is in the bucket. It does nothing without a bucket.
    pub fn evict(&self, folder: &str) {
        if self.is_remote() {
            let _ = fs::remove_dir_all(self.local().join(folder));
        }
    }

    /// Removes a file, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        let remove = || {
            found(fs::remove_file(self.local().join(name)))?;
            self.remote.as_ref().map_or(Ok(()), |remote| {
                remote.published().remove(name);
                remote.bucket.remove(name)
            })
        };
        remove().with_context(|| self.cannot("remove", name))
    }

    /// Removes a folder recursively, if it exists.
    pub fn remove_folder(&self, folder: &str) -> Result<()> {
        if self.is_remote() {
            for name in walk(folder, &|folder| self.list(folder))? {
                self.remove(&format!("{folder}/{name}"))?;
            }
        }
        let removed = found(fs::remove_dir_all(self.local().join(folder)));
        removed
            .map(drop)
            .with_context(|| self.cannot("remove", folder))
    }
}

impl BucketMirror {
    fn published(&self) -> impl std::ops::DerefMut<Target = HashMap<String, (u64, SystemTime)>> {
        self.published
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reads a small file of the run or checkpoint at `address`, if that file exists.
pub fn read_file(address: &Path, name: &str) -> Result<Option<Vec<u8>>> {
    RunStorage::at(address)?.read(name)
}

fn list_local(folder: &Path) -> Result<FolderListing> {
    let mut listing = FolderListing::default();
    for entry in found(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let names = match entry.path().is_dir() {
            true => &mut listing.folders,
            false => &mut listing.files,
        };
        names.push(entry.file_name().to_string_lossy().into_owned());
    }
    Ok(listing)
}

fn walk(folder: &str, list: &dyn Fn(&str) -> Result<FolderListing>) -> Result<Vec<String>> {
    let FolderListing { mut files, folders } = list(folder)?;
    for inner in folders {
        let below = walk(format!("{folder}/{inner}").trim_start_matches('/'), list)?;
        files.extend(below.iter().map(|name| format!("{inner}/{name}")));
    }
    Ok(files)
}

/// Turns a `NotFound` error into `None`.
fn found<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => Ok(Some(result?)),
    }
}
