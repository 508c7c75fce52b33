//! Where a row keeps its images: in files, or in the row itself.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use image::ImageFormat;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::family::Tiling;
use super::processor::Processor;
use crate::memory::TaskBudget;
use crate::row::cell;
use ft_config::BadConfig;

/// The largest image file that is read, in bytes.
const MAX_FILE_BYTES: u64 = 512 << 20;

/// The keys under which a part of a message may hold its image.
pub const PART_KEYS: [&str; 4] = ["image", "image_url", "path", "url"];

/// An image that is not decoded yet.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum ImageSource {
    File(PathBuf),
    /// A file's bytes, in Base64.
    Inline(String),
}

/// What checking one or more images found.
#[derive(Default)]
pub struct CheckedImages {
    /// What each image becomes.
    pub tilings: Vec<Tiling>,
    /// A hash of the images' bytes.
    pub hash: u64,
    /// The most memory that decoding any one of the images takes.
    pub decoding_bytes: usize,
}

impl CheckedImages {
    pub fn then(mut self, next: Self) -> Self {
        self.tilings.extend(next.tilings);
        Self {
            tilings: self.tilings,
            hash: self.hash.rotate_left(1) ^ next.hash,
            decoding_bytes: self.decoding_bytes.max(next.decoding_bytes),
        }
    }
}

impl ImageSource {
    /// The images of a cell: one, a list, or the JSON text of a list.
    pub fn all_in(value: Value) -> Result<Vec<Self>> {
        let is_list = |text: &str| text.starts_with('[') && text.ends_with(']');
        match value.is_array() || value.as_str().is_some_and(is_list) {
            true => cell::list(value)?.into_iter().map(Self::read).collect(),
            false => Ok(vec![Self::read(value)?]),
        }
    }

    /// Whether `value` looks like an image, for columns whose names do not say so.
    pub fn is_in(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.first().is_some_and(Self::is_in),
            Value::Object(_) => ["bytes", "path"]
                .iter()
                .any(|&key| Self::is_in(&value[key])),
            Value::String(text) => {
                let is_name = !text.contains('\n');
                let path = text.trim_end_matches([' ', '"', ']']);
                base64_in(text).is_some() || is_name && ImageFormat::from_path(path).is_ok()
            }
            _ => false,
        }
    }

    pub fn read(mut value: Value) -> Result<Self> {
        let mut take = |key: &str| {
            value
                .get_mut(key)
                .map(Value::take)
                .filter(|inner| !inner.is_null())
        };
        match take("bytes") {
            Some(Value::String(base64)) => return Ok(Self::Inline(base64)),
            Some(inner) => return Self::read(inner),
            None => {}
        }
        if let Some(inner) = PART_KEYS.into_iter().find_map(take) {
            return Self::read(inner);
        }
        let Some(text) = value.as_str().map(str::trim) else {
            bail!(
                "expected an image's path or bytes, found {}",
                cell::describe(&value)
            );
        };
        if let Some(base64) = base64_in(text) {
            return Ok(Self::Inline(base64.into()));
        }
        let path = text.strip_prefix("file://").unwrap_or(text);
        ensure!(
            !path.is_empty(),
            "an image's path is empty; fill it in or remove the row"
        );
        ensure!(
            !path.contains("://"),
            "`{path:.200}`: URLs are not read; download the image, and give its path"
        );
        // Backslashes become slashes, as in `datasets`, so that a table made on Windows can be
        // read.
        Ok(Self::File(path.replace('\\', "/").into()))
    }

    /// Resolves the image's path with `locate`, and validates the image. Unless `decodes` is set,
    /// only its header and its end marker are checked.
    pub fn check(
        &mut self,
        locate: impl FnOnce(&Path) -> Result<PathBuf>,
        processor: &Processor,
        decodes: bool,
    ) -> Result<CheckedImages> {
        if let Self::File(path) = self {
            *path = locate(path)?;
        }
        self.with_bytes(&processor.budget, |bytes| {
            if decodes {
                processor.pixels(bytes)?;
            }
            let (tiling, decoding_bytes) = processor.admit(bytes)?;
            Ok(CheckedImages {
                tilings: vec![tiling],
                hash: xxhash_rust::xxh3::xxh3_64(bytes),
                decoding_bytes,
            })
        })
    }

    /// Calls `work` on the image's encoded bytes, and names the image in any error.
    pub fn with_bytes<T>(
        &self,
        budget: &TaskBudget,
        work: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let result = self.bytes(budget).and_then(|bytes| work(&bytes));
        result.with_context(|| match self {
            Self::File(path) => format!("cannot read the image {:.300}", path.to_string_lossy()),
            Self::Inline(_) => "cannot read the embedded image".into(),
        })
    }

    fn bytes(&self, budget: &TaskBudget) -> Result<Vec<u8>> {
        match self {
            Self::Inline(base64) => BASE64_STANDARD
                .decode(base64)
                .context("its bytes are text, and not Base64"),
            Self::File(path) => {
                let file = path.metadata()?;
                ensure!(file.is_file(), "it is not a file");
                ensure!(
                    file.len() <= MAX_FILE_BYTES,
                    "it is larger than the limit of {} MiB",
                    MAX_FILE_BYTES >> 20
                );
                // Twice the file's size must fit, because a decoder may copy it.
                let admitted = budget.admit(2 * file.len() as usize, "reading it", "scale it down");
                admitted.map_err(BadConfig::mark)?;
                Ok(fs::read(path)?)
            }
        }
    }
}

/// The Base64 payload of a `data:` URI, or all of `text` if it starts as a JPEG, PNG or WebP file
/// does in Base64.
fn base64_in(text: &str) -> Option<&str> {
    match text.strip_prefix("data:image/") {
        Some(uri) => Some(uri.split_once(";base64,")?.1),
        None => ["/9j/", "iVBORw0K", "UklGR"]
            .iter()
            .any(|start| text.starts_with(start))
            .then_some(text),
    }
}
