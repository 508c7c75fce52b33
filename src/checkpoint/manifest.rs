//! `checkpoint.json`, which lists a checkpoint's files with their checksums. It is written last and
//! marks the checkpoint as complete, so saving does not need an atomic rename of a folder.

use std::collections::{BTreeMap, btree_map::Entry};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{files::OPTIMIZER, storage::RunStorage};

pub(super) const FILE: &str = "checkpoint.json";
/// The newest format version of the manifest and of the files that it lists. Version 2 has the optimiser
/// state in a file for each rank. Any other checkpoint is written as version 1, which older releases read.
const FORMAT: u64 = 2;
/// Each block has its own checksum, so that a part of a file can be checked without the rest.
const BLOCK_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u64,
    ft_version: String,
    block_bytes: u64,
    pub files: FileChecksums,
}

/// The checksums of files, by their names within a checkpoint.
pub type FileChecksums = BTreeMap<String, Checksums>;

/// A file's size, and the checksum of each of its blocks.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Checksums {
    bytes: u64,
    crc32c: Vec<u32>,
}

/// An error in a checkpoint's own files, as opposed to a failure to read or download them.
#[derive(Debug)]
pub(super) struct Corruption(pub String);

impl std::fmt::Display for Corruption {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Corruption {}

impl Manifest {
    /// Lists the files that the ranks have `stored`, and checksums every other file below a local folder.
    pub fn of(storage: &RunStorage, folder: &str, stored: &FileChecksums) -> Result<Self> {
        let mut files = stored.clone();
        for name in storage.local_files(folder)? {
            if let Entry::Vacant(entry) = files.entry(name) {
                let path = storage.local().join(folder).join(entry.key());
                entry.insert(Checksums::of_new(&path)?);
            }
        }
        let has_rank_files = stored.keys().any(|name| name.starts_with(OPTIMIZER));
        Ok(Self {
            format: if has_rank_files { FORMAT } else { 1 },
            ft_version: env!("CARGO_PKG_VERSION").into(),
            block_bytes: BLOCK_BYTES,
            files,
        })
    }

    /// A manifest of some of the files.
    pub fn only<'a>(&self, names: impl Iterator<Item = &'a str>) -> Self {
        Self {
            files: names
                .map(|name| (name.into(), self.files[name].clone()))
                .collect(),
            ft_version: self.ft_version.clone(),
            ..*self
        }
    }

    pub fn read(storage: &RunStorage, folder: &str) -> Result<Self> {
        let text = storage.read(&format!("{folder}/{FILE}"))?;
        let text = text.ok_or(Corruption(format!("it has no {FILE}")))?;
        let manifest: Self = parse(FILE, &text, FORMAT)?;
        let is_inside = |name: &String| {
            (Path::new(name).components()).all(|part| matches!(part, Component::Normal(_)))
        };
        ensure!(
            manifest.block_bytes >= 1 << 10 && manifest.files.keys().all(is_inside),
            Corruption(format!("{FILE} is not valid"))
        );
        Ok(manifest)
    }

    /// Returns how a file differs from what was written, if it does. `path` is `None` for a missing
    /// file.
    pub fn verify(&self, name: &str, path: Option<&Path>) -> Result<Option<Corruption>> {
        let Some(path) = path else {
            return Ok(Some(Corruption(format!("{name} is missing"))));
        };
        let (found, expected) = (Checksums::of(path, self.block_bytes)?, &self.files[name]);
        Ok(
            (found != *expected).then(|| match found.bytes == expected.bytes {
                true => Corruption(format!("{name} fails its checksum")),
                false => Corruption(format!(
                    "{name} has {} bytes of {}",
                    found.bytes, expected.bytes
                )),
            }),
        )
    }
}

impl Checksums {
    /// The checksums of a file that has just been written.
    pub(super) fn of_new(path: &Path) -> Result<Self> {
        Self::of(path, BLOCK_BYTES)
    }

    fn of(path: &Path, block_bytes: u64) -> Result<Self> {
        let sum = || {
            let (mut file, mut buffer) = (File::open(path)?, vec![0; 256 << 10]);
            let (bytes, mut crc32c) = (file.metadata()?.len(), Vec::new());
            for _ in 0..bytes.div_ceil(block_bytes) {
                let (mut block, mut sum) = ((&mut file).take(block_bytes), 0);
                while let length @ 1.. = block.read(&mut buffer)? {
                    sum = crc32c::crc32c_append(sum, &buffer[..length]);
                }
                crc32c.push(sum);
            }
            anyhow::Ok(Self { bytes, crc32c })
        };
        sum().with_context(|| format!("cannot read {}", path.display()))
    }
}

/// Parses JSON that has a `format` field. One above `newest` is refused before any other field is read.
pub(super) fn parse<T: DeserializeOwned>(name: &str, text: &[u8], newest: u64) -> Result<T> {
    let corruption = |error| Corruption(format!("{name} is not valid: {error}"));
    let json: Value = serde_json::from_slice(text).map_err(corruption)?;
    if let Some(format) = json["format"].as_u64() {
        ensure!(
            format <= newest,
            "its {name} has format {format}, from ft {}, and this version reads up to format {newest}: upgrade ft",
            json["ft_version"].as_str().unwrap_or("of a later version")
        );
    }
    Ok(serde_json::from_value(json).map_err(corruption)?)
}
