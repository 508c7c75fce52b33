//! Divides the tokenising of a data set among the ranks of a job.
//!
//! Each rank reads its own files, or its turn of a file's chunks if there are fewer files than ranks,
//! and keeps their tokens. Every rank gets a summary of every chunk: the rows' lengths and hashes, and
//! the warnings. That is enough to count, pack and shuffle as one process does. Tokens travel only when
//! a batch needs them.
//!
//! If any rank meets a fault, each rank reads all the data instead, so the error is one process's too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::chunks::{ChunkTokeniser, ReadReport, Tokenised, admit};
use crate::disk::{DiskList, DiskWriter};
use crate::ranks::{Extent, RankFiles, Ranks};
use crate::source::{Chunk, ChunkPlace, DataSource};
use crate::store::{RowBlock, split_json};

/// The chunks whose summaries are fetched together.
const SUMMARIES_AT_ONCE: usize = 256;

/// The ranks that divide the work, and the files in which they keep their shares.
pub struct Sharing<'a> {
    ranks: &'a dyn Ranks,
    pub files: Arc<RankFiles>,
}

/// What a rank tells the others once it has tokenised its share.
#[derive(Default, Serialize, Deserialize)]
struct Share {
    /// A hash of the list of files and of the first chunk's tokens, which every rank has.
    source: [u64; 2],
    /// A hash of each unit of the source that the rank has read through.
    units: BTreeMap<usize, u64>,
    /// Each chunk's place, and where in the rank's file its summary starts, its tokens start, and they end.
    chunks: Vec<(ChunkPlace, [u64; 3])>,
}

/// A data set that the ranks have tokenised between them.
pub struct Shares<'a> {
    files: &'a RankFiles,
    /// The first chunk, which each rank has tokenised itself.
    first: Tokenised,
    /// The summary and the tokens of each later chunk, in order.
    later: Vec<[Extent; 2]>,
}

/// The ranks that read a unit of the source. Consecutive ranks are on one node, so they get
/// consecutive units, or share one.
fn readers(unit: usize, units: usize, ranks: usize) -> Range<usize> {
    let [start, end] = [unit, unit + 1].map(|edge| edge * ranks / units);
    start..end.max(start + 1)
}

impl<'a> Sharing<'a> {
    /// Every rank must call it.
    pub fn new(ranks: &'a dyn Ranks) -> Result<Self> {
        Ok(Self {
            ranks,
            files: Arc::new(RankFiles::new(ranks)?),
        })
    }

    /// Tokenises `source` from its `first` usable chunk on. Every rank must call it. On every rank it
    /// returns `None` if the work cannot be divided.
    pub(super) fn tokenise(
        &self,
        source: &DataSource,
        first: &Chunk,
        tokeniser: &ChunkTokeniser,
        skips_bad_rows: bool,
    ) -> Result<Option<Shares<'_>>> {
        let usable = |tokenised: Result<Tokenised>| {
            let (block, report) = tokenised?;
            // Images are too large to send with every batch.
            ensure!(!report.has_private_images && (skips_bad_rows || report.bad.count() == 0));
            Ok((block, report))
        };
        let own = usable(tokeniser.one(first)).and_then(|tokenised| {
            let (mut share, file) = own_share(self.ranks, source, first.place, tokeniser, usable)?;
            let tokens = xxhash_rust::xxh3::xxh3_64(tokenised.0.token_bytes());
            share.source = [source.listing_hash(), tokens];
            Ok((tokenised, share, file))
        });
        let Ok((first, share, file)) = own else {
            return self.ranks.all_gather(String::new()).map(|_| None);
        };
        // The file is served before any rank learns what it holds.
        let file = self.files.add(file);
        let texts = self
            .ranks
            .all_gather(serde_json::to_string(&(file, share))?)?;
        let shares = texts.iter().map(|text| serde_json::from_str(text).ok());
        let Some(shares) = shares
            .collect::<Option<Vec<(usize, Share)>>>()
            .filter(|it| agree(it))
        else {
            return Ok(None);
        };
        let mut later = BTreeMap::new();
        for (rank, (file, share)) in shares.into_iter().enumerate() {
            for (place, [start, middle, end]) in share.chunks {
                later.insert(
                    place,
                    [start..middle, middle..end].map(|bytes| Extent { rank, file, bytes }),
                );
            }
        }
        Ok(Some(Shares {
            files: &self.files,
            first,
            later: later.into_values().collect(),
        }))
    }
}

/// Whether the ranks found the same data, wherever more than one has looked.
fn agree(shares: &[(usize, Share)]) -> bool {
    let mut seen = BTreeMap::new();
    shares.iter().all(|(_, share)| {
        let mut units = share.units.iter();
        share.source == shares[0].1.source
            && units.all(|(unit, hash)| *seen.entry(unit).or_insert(hash) == hash)
    })
}

/// Tokenises this rank's chunks after the one at `first`, into a file.
fn own_share(
    ranks: &dyn Ranks,
    source: &DataSource,
    first: ChunkPlace,
    tokeniser: &ChunkTokeniser,
    usable: impl Fn(Result<Tokenised>) -> Result<Tokenised>,
) -> Result<(Share, DiskList<u8>)> {
    let (rank, size) = (ranks.rank(), ranks.size());
    let (count, mut share, mut places) = (source.unit_count(), Share::default(), Vec::new());
    let is_own = |chunk: &Result<Chunk>| {
        let Ok(
            chunk @ &Chunk {
                place: [unit, index],
                ..
            },
        ) = chunk.as_ref()
        else {
            return true;
        };
        let (hash, readers) = (
            share.units.entry(unit).or_default(),
            readers(unit, count, size),
        );
        *hash = chunk.hash(*hash);
        let is_own = chunk.place > first && readers.start + index % readers.len() == rank;
        places.extend(is_own.then_some(chunk.place));
        is_own
    };
    let chunks = source.chunks_in(|unit| readers(unit, count, size).contains(&rank));
    let chunks = (chunks.filter(is_own)).map(|chunk| admit(chunk?, tokeniser.budget));
    let (mut file, mut edges) = (DiskWriter::new()?, Vec::new());
    tokeniser.all(chunks, |tokenised| {
        let (block, report) = usable(tokenised)?;
        let (start, summary) = (
            file.len(),
            [serde_json::to_vec(&report)?, block.summary()?].concat(),
        );
        file.extend(&zstd::encode_all(&summary[..], 1)?)?;
        let middle = file.len();
        file.extend(block.token_bytes())?;
        edges.push([start, middle, file.len()]);
        Ok(())
    })?;
    share.chunks = places.into_iter().zip(edges).collect();
    Ok((share, file.finish()?))
}

impl Shares<'_> {
    /// Passes every chunk of the data set to `consume`, in order.
    pub fn for_each(self, mut consume: impl FnMut(Result<Tokenised>) -> Result<()>) -> Result<()> {
        consume(Ok(self.first))?;
        for chunks in self.later.chunks(SUMMARIES_AT_ONCE) {
            let summaries = Vec::from_iter(chunks.iter().map(|[summary, _]| summary.clone()));
            for ([_, tokens], summary) in chunks.iter().zip(self.files.read(&summaries)?) {
                let summary = zstd::decode_all(&summary[..])?;
                let (report, rows): (ReadReport, _) = split_json(&summary)?;
                consume(Ok((RowBlock::from_summary(rows, tokens.clone())?, report)))?;
            }
        }
        Ok(())
    }
}
