//! Cuts a corpus into rows: windows of `max_length` inputs, with one more token as the last target.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::corpus::{Corpus, CorpusStorage};
use super::lanes::{EpochPass, in_lanes};
use super::shard::{TokenRange, TokenShard};
use super::webdataset::OpenArchives;
use crate::counts::Counts;
use crate::example::Example;
use crate::limits::ModelLimits;
use crate::row::Origin;
use crate::shuffle::{Shuffle, ShufflePurpose};
use crate::task::Label;

pub struct Windows {
    pub(super) corpus: Arc<Corpus>,
    /// The inputs in a window, unless its sequence is shorter.
    length: u64,
    vocabulary: usize,
    /// The windows taken from each shard. No entry is empty.
    parts: Vec<ShardWindows>,
    opened: Mutex<OpenArchives>,
}

/// The windows taken of one shard.
#[derive(Clone)]
struct ShardWindows {
    shard: usize,
    windows: Range<u64>,
}

impl ShardWindows {
    fn rows(&self) -> u64 {
        self.windows.end - self.windows.start
    }
}

impl Windows {
    /// Every window of `corpus`. With no `length`, shards of fixed-length sequences give one window
    /// for each sequence, up to the model's context.
    pub fn new(corpus: Arc<Corpus>, length: Option<usize>, limits: ModelLimits) -> Result<Self> {
        let shards = &corpus.shards;
        let length = length.unwrap_or(match shards.iter().any(|shard| shard.sequences > 1) {
            true => limits.context,
            false => limits.packed_width(),
        }) as u64;
        let part = |(index, shard): (usize, &TokenShard)| ShardWindows {
            shard: index,
            windows: 0..shard.sequences * shard.windows_in_a_sequence(length),
        };
        let parts = shards.iter().enumerate().map(part);
        let windows = Self {
            parts: parts.filter(|part| part.rows() > 0).collect(),
            corpus: corpus.clone(),
            length,
            vocabulary: limits.vocabulary,
            opened: Mutex::default(),
        };
        ensure!(
            windows.rows() > 0,
            "{} has no two tokens in a row, so there is nothing to learn",
            shards[0].name
        );
        let targets = |shard: &TokenShard| shard.sequences * shard.width.saturating_sub(1);
        let all: u64 = shards.iter().map(targets).sum();
        let left_over = all - windows.counts().supervised_tokens;
        if left_over > all / 100 {
            log::warn!(
                "{} of the {} targets in {} and its like are left over by windows of {length} (max_length)",
                HumanCount(left_over),
                HumanCount(all),
                shards[0].name
            );
        }
        Ok(windows)
    }

    /// The subset of the windows whose indices are in `rows`.
    pub fn select(&self, rows: Range<u64>) -> Self {
        let within = |(part, first): (&ShardWindows, u64)| {
            let at = |row: u64| part.windows.start + row.saturating_sub(first).min(part.rows());
            let windows = at(rows.start)..at(rows.end);
            (!windows.is_empty()).then_some(ShardWindows { windows, ..*part })
        };
        let parts = self.parts.iter().zip(first_rows(&self.parts));
        Self {
            parts: parts.filter_map(within).collect(),
            corpus: self.corpus.clone(),
            opened: Mutex::default(),
            ..*self
        }
    }

    pub fn rows(&self) -> u64 {
        self.parts.iter().map(ShardWindows::rows).sum()
    }

    /// The tokens in a window of this part, its last target included.
    fn tokens(&self, part: &ShardWindows) -> u64 {
        self.corpus.shards[part.shard].width.min(self.length + 1)
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts {
            are_windows: true,
            fingerprint: self.corpus.fingerprint,
            ..Counts::default()
        };
        for part in &self.parts {
            let (rows, tokens) = (part.rows(), self.tokens(part));
            counts.rows += rows;
            counts.tokens += rows * tokens;
            counts.supervised_tokens += rows * (tokens - 1);
            *counts.lengths.entry(tokens as usize).or_default() += rows;
            let taken = [part.shard as u64, part.windows.start, rows].map(u64::to_le_bytes);
            counts.fingerprint = xxh3_64_with_seed(taken.as_flattened(), counts.fingerprint);
        }
        counts
    }

    /// Reads the examples at positions `rows` of an epoch. `order` holds the shuffle's seed, and is
    /// `None` for the stored order.
    pub fn read(&self, rows: Range<u64>, order: Option<(u64, EpochPass)>) -> Result<Vec<Example>> {
        let places = self.places(rows, order);
        // After the first epoch, the windows of a single long sequence are shifted, so that its
        // boundaries differ in each epoch.
        let later = order.filter(|(_, pass)| pass.epoch > 0);
        let shift = later.map_or(0, |(seed, pass)| {
            xxh3_64_with_seed(&pass.epoch.to_le_bytes(), seed) % self.length
        });
        let ranges = Vec::from_iter(
            places
                .iter()
                .map(|(part, row)| self.range(part, *row, shift)),
        );
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let ids = self.corpus.read(&ranges, self.vocabulary, &mut opened)?;
        let example = |(input_ids, (part, row)): (Vec<u32>, (ShardWindows, u64))| {
            let window = part.windows.start + row;
            Example {
                loss_mask: vec![true; input_ids.len()],
                input_ids,
                images: Vec::new(),
                bidirectional: Vec::new(),
                answers: Vec::new(),
                label: Label::None,
                batch_row: 0,
                id: (part.shard as u64) << 40 ^ window,
                origin: Origin::new(self.corpus.shards[part.shard].name.clone(), window + 1),
            }
        };
        Ok(ids.into_iter().zip(places).map(example).collect())
    }

    /// For each position in `rows`, the shard's windows that it falls in and its index among them.
    fn places(
        &self,
        rows: Range<u64>,
        order: Option<(u64, EpochPass)>,
    ) -> Vec<(ShardWindows, u64)> {
        let all = self.rows();
        let Some((seed, EpochPass { epoch, batch_rows })) = order else {
            return locate(&self.parts, rows);
        };
        let shuffle = |len: u64, seed| Shuffle::new(len, seed, ShufflePurpose::Epoch(epoch));
        if !matches!(self.corpus.storage, CorpusStorage::Archives(_)) {
            let shuffle = shuffle(all, seed);
            return locate(&self.parts, rows.map(|row| shuffle.at(row)));
        }
        let count = self.parts.len() as u64;
        let turns = shuffle(count, seed);
        let parts = Vec::from_iter((0..count).map(|at| self.parts[turns.at(at) as usize].clone()));
        let mut places = locate(&parts, rows.map(|row| in_lanes(row, all, batch_rows)));
        for (part, row) in &mut places {
            let seed = xxh3_64_with_seed(&(part.shard as u64).to_le_bytes(), seed);
            *row = shuffle(part.rows(), seed).at(*row);
        }
        places
    }

    fn range(&self, part: &ShardWindows, row: u64, shift: u64) -> TokenRange {
        let (shard, length) = (&self.corpus.shards[part.shard], self.length);
        let (sequence, start) = if shard.sequences == 1 {
            // A shifted window wraps around within `part`, since the tokens after it may be held
            // out for evaluation.
            let last_start = (part.rows() - 1) * length;
            let start = (row * length + shift) % (last_start + 1);
            (0, part.windows.start * length + start)
        } else {
            let (window, each) = (
                part.windows.start + row,
                shard.windows_in_a_sequence(length),
            );
            (window / each, window % each * length)
        };
        TokenRange {
            shard: part.shard,
            sequence,
            tokens: start..start + self.tokens(part),
        }
    }
}

/// The number of each part's first row, when they are laid end to end.
fn first_rows(parts: &[ShardWindows]) -> Vec<u64> {
    let step =
        |next: &mut u64, part: &ShardWindows| Some(std::mem::replace(next, *next + part.rows()));
    parts.iter().scan(0, step).collect()
}

fn locate(parts: &[ShardWindows], rows: impl Iterator<Item = u64>) -> Vec<(ShardWindows, u64)> {
    let firsts = first_rows(parts);
    let place = |row| {
        let index = firsts.partition_point(|&first| first <= row) - 1;
        (parts[index].clone(), row - firsts[index])
    };
    rows.map(place).collect()
}
