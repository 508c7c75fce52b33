//! The tokens of all rows end to end, each in this rank's temporary file or in another rank's.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};

use crate::disk::{DiskList, DiskWriter};
use crate::ranks::{Extent, RankFiles};

/// A token id, with its loss mask in the top bit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct LabelledToken(u32);

impl LabelledToken {
    pub const ID_LIMIT: usize = 1 << 31;

    pub fn new(id: u32, has_loss: bool) -> Self {
        Self(id | u32::from(has_loss) << 31)
    }

    pub fn id(self) -> u32 {
        self.0 << 1 >> 1
    }

    pub fn has_loss(self) -> bool {
        self.0 >> 31 == 1
    }
}

const TOKEN_BYTES: u64 = size_of::<LabelledToken>() as u64;

/// Where a run of the list's tokens is kept.
enum Place {
    /// In the local file, from this token on.
    Local(u64),
    Shared(Extent),
}

/// Appends tokens, and becomes a [`TokenList`].
pub struct TokenListWriter {
    local: DiskWriter<LabelledToken>,
    /// The index of each run's first token, and the run's place.
    runs: Vec<(u64, Place)>,
    len: u64,
}

impl TokenListWriter {
    pub fn new() -> Result<Self> {
        Ok(Self {
            local: DiskWriter::new()?,
            runs: Vec::new(),
            len: 0,
        })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn extend(&mut self, tokens: &[LabelledToken]) -> Result<()> {
        if !matches!(self.runs.last(), Some((_, Place::Local(_)))) {
            self.runs.push((self.len, Place::Local(self.local.len())));
        }
        self.len += tokens.len() as u64;
        self.local.extend(tokens)
    }

    /// Appends tokens that stay in a rank's file.
    pub fn extend_shared(&mut self, tokens: Extent) {
        let start = self.len;
        self.len += (tokens.bytes.end - tokens.bytes.start) / TOKEN_BYTES;
        self.runs.push((start, Place::Shared(tokens)));
    }

    pub fn finish(self, shared: Option<Arc<RankFiles>>) -> Result<TokenList> {
        Ok(TokenList {
            local: self.local.finish()?,
            runs: self.runs,
            shared,
        })
    }
}

pub struct TokenList {
    local: DiskList<LabelledToken>,
    runs: Vec<(u64, Place)>,
    shared: Option<Arc<RankFiles>>,
}

impl TokenList {
    /// The tokens of each range. A range must lie within one row.
    pub fn read(
        &self,
        ranges: impl Iterator<Item = Range<u64>>,
    ) -> Result<Vec<Vec<LabelledToken>>> {
        let (mut read, mut waiting, mut extents) = (Vec::new(), Vec::new(), Vec::new());
        for Range { start, end } in ranges {
            let (first, place) = &self.runs[self.runs.partition_point(|run| run.0 <= start) - 1];
            let within =
                |base: u64, unit| base + (start - first) * unit..base + (end - first) * unit;
            read.push(match place {
                Place::Local(at) => self.local.read(within(*at, 1))?,
                Place::Shared(run) => {
                    waiting.push(read.len());
                    extents.push(Extent {
                        bytes: within(run.bytes.start, TOKEN_BYTES),
                        ..*run
                    });
                    Vec::new()
                }
            });
        }
        if !extents.is_empty() {
            let files = self
                .shared
                .as_ref()
                .context("no rank has shared any rows")?;
            for (index, bytes) in waiting.into_iter().zip(files.read(&extents)?) {
                read[index] = pod_vector(&bytes);
            }
        }
        Ok(read)
    }
}

/// The values in `bytes`, which need not be aligned.
pub fn pod_vector<T: Pod>(bytes: &[u8]) -> Vec<T> {
    (bytes.chunks_exact(size_of::<T>()))
        .map(bytemuck::pod_read_unaligned)
        .collect()
}
