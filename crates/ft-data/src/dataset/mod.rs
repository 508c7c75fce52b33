//! A prepared split, and the batches that it gives.

mod dp_shard;
mod labelled;
mod packing;

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::counts::Counts;
use crate::disk::DiskList;
use crate::example::Example;
use crate::shuffle::{Shuffle, ShufflePurpose};
use crate::store::{TokenSpan, TokenStore};
use crate::task::{DataTask, LabelMap};
use crate::tokens::{EpochPass, ShardHash, Windows};
use crate::torch_shuffle::EpochOrders;
pub use dp_shard::DataParallelShard;
pub(crate) use labelled::{ClassLabels, LabelledRow, LabelledRows};
pub use packing::PackedRows;

/// How many batches are read ahead while a step runs.
const PREFETCH_BATCHES: usize = 2;

/// Examples whose images [`Dataset::examples`] decodes together.
const READ_BATCH: u64 = 32;

/// A position in the stream of batches. Checkpoints store it, to resume at the same batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Epochs completed.
    pub epoch: u64,
    /// Rows of the current epoch that were already consumed.
    pub row: u64,
}

/// The examples of one optimiser step. A packed row contributes its examples separately.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    /// The examples. In rare cases none has a token with a loss, as when packing splits off part of
    /// a prompt.
    pub examples: Vec<Example>,
    /// Where the next batch starts. After an epoch's last batch, that is row 0 of the next epoch.
    pub next: Position,
}

/// One tokenised split, stored on disk. Clones share the storage.
#[derive(Clone)]
pub struct Dataset(pub(crate) Arc<SplitData>, pub(crate) DataParallelShard);

pub(crate) struct SplitData {
    pub storage: RowStorage,
    pub counts: Counts,
    /// With `reuse_example_batch`, every batch is the first.
    pub reuses_first_batch: bool,
    /// The seed that shuffles each epoch. With `None`, every epoch has the same order.
    pub epoch_seed: Option<u64>,
    /// The number of rows in `storage`.
    pub stored_rows: u64,
    /// The rows in an epoch, which `dataloader_drop_last` may make fewer than `stored_rows`.
    pub epoch_rows: u64,
}

/// Where a split's rows are stored: as tokenised examples, or as windows over token data.
pub(crate) enum RowStorage {
    Examples(StoredExamples),
    Labelled(LabelledRows),
    /// Windows over token data, with the seed of their order if `shuffle_dataset` is set.
    Windows(Windows, Option<u64>),
}

/// Rows that were tokenised before the first step.
pub(crate) struct StoredExamples {
    pub store: Arc<TokenStore>,
    /// Where each example is in `store`, in file order.
    pub examples: DiskList<TokenSpan>,
    pub packed: Option<PackedRows>,
    /// The order that `shuffle_dataset` gives the rows.
    pub shuffle: Option<Shuffle>,
}

impl Dataset {
    /// Restricts every batch to the examples of one data-parallel rank.
    pub fn shard(self, shard: DataParallelShard) -> Self {
        Self(self.0, shard)
    }

    /// The data-parallel shard of each batch that this data set yields.
    pub fn dp_shard(&self) -> DataParallelShard {
        self.1
    }

    /// The rows in an epoch, which is what a batch size counts: examples, pairs or packed rows.
    pub fn rows(&self) -> u64 {
        self.0.epoch_rows
    }

    /// The length of the longest example in any batch. A window's last token is only a target, and
    /// is not counted.
    pub fn longest_example(&self) -> usize {
        let longest = self.counts().lengths.keys().next_back().map_or(0, |it| *it);
        match &self.0.storage {
            RowStorage::Examples(stored) => {
                (stored.packed.as_ref()).map_or(longest, |packed| packed.longest_span as usize)
            }
            RowStorage::Labelled(_) => self.counts().longest[0],
            RowStorage::Windows(..) => longest - 1,
        }
    }

    /// Like [`Self::longest_example`], but a pair counts as one, with its shared prefix once.
    pub fn longest_row(&self) -> usize {
        self.longest_example().max(self.counts().longest[1])
    }

    /// The adjacent examples that one row gives, before any packing.
    pub fn examples_per_row(&self) -> usize {
        match &self.0.storage {
            RowStorage::Labelled(rows) => rows.examples_per_row,
            _ => 1,
        }
    }

    /// A classifier's outputs.
    pub fn labels(&self) -> Option<&LabelMap> {
        match &self.0.storage {
            RowStorage::Labelled(rows) => rows.classes.as_ref().map(|it| &it.scheme.map),
            _ => None,
        }
    }

    /// The split's statistics.
    pub fn counts(&self) -> &Counts {
        &self.0.counts
    }

    /// This rank's part of the hash of the token shards, or `None` for other data.
    /// [`ShardHash::join`] combines the parts.
    pub fn shard_hash(&self, rank: usize, ranks: usize) -> Result<Option<ShardHash>> {
        match &self.0.storage {
            RowStorage::Examples(_) | RowStorage::Labelled(_) => Ok(None),
            RowStorage::Windows(windows, _) => ShardHash::partial(windows, rank, ranks),
        }
    }

    /// The number of examples, before any packing.
    pub fn example_count(&self) -> u64 {
        match &self.0.storage {
            RowStorage::Examples(stored) => stored.examples.len(),
            RowStorage::Labelled(rows) => rows.rows.len() * rows.examples_per_row as u64,
            RowStorage::Windows(windows, _) => windows.rows(),
        }
    }

    /// Every example in file order, as it is before any packing. KTO's training rows are in the order
    /// of their one shuffle.
    pub fn examples(&self) -> impl Iterator<Item = Result<Example>> {
        self.examples_in(0..self.example_count())
    }

    /// Those of [`Self::examples`] whose indices are in `range`.
    pub fn examples_in(&self, range: Range<u64>) -> impl Iterator<Item = Result<Example>> {
        let end = range.end;
        range.step_by(READ_BATCH as usize).flat_map(move |start| {
            let rows = start..end.min(start + READ_BATCH);
            let read = match &self.0.storage {
                RowStorage::Examples(StoredExamples {
                    examples, store, ..
                }) => examples.read(rows).map(|spans| store.examples(spans)),
                RowStorage::Labelled(labelled) => {
                    let each = labelled.examples_per_row as u64;
                    let whole = rows.start / each..rows.end.div_ceil(each);
                    labelled
                        .read(whole, DataParallelShard::ALL)
                        .map(|examples| {
                            let wanted = examples.into_iter().skip((start % each) as usize);
                            wanted.zip(rows).map(|(example, _)| Ok(example)).collect()
                        })
                }
                RowStorage::Windows(windows, _) => (windows.read(rows, None))
                    .map(|examples| examples.into_iter().map(Ok).collect()),
            };
            read.unwrap_or_else(|error| vec![Err(error)])
        })
    }

    /// This rank's shard of a fixed random sample of up to `rows` rows. Token shards give an empty
    /// sample.
    pub fn sample(&self, rows: usize) -> Result<Vec<Example>> {
        let order = Shuffle::new(self.0.stored_rows, 0, ShufflePurpose::Once);
        let rows = 0..self.0.stored_rows.min(rows as u64);
        match &self.0.storage {
            RowStorage::Examples(stored) => stored.read(rows, Some(order), self.1),
            RowStorage::Labelled(labelled) => labelled.read(rows.map(|it| order.at(it)), self.1),
            RowStorage::Windows(..) => Ok(Vec::new()),
        }
    }

    /// An endless stream of batches of `rows` rows from `start` on, prefetched on another thread.
    /// An epoch's last batch may be short. The order depends only on the seed and the epoch, and for
    /// prompts it is that of TRL's `RepeatSampler`.
    pub fn batches(
        &self,
        rows: usize,
        start: Position,
    ) -> impl Iterator<Item = Result<Batch>> + use<> {
        let (send, batches) = mpsc::sync_channel(PREFETCH_BATCHES);
        let Self(split, shard) = self.clone();
        thread::spawn(move || {
            let mut position = split.wrap(start);
            let mut prompt_orders = split.prompt_orders();
            loop {
                let taken = if split.reuses_first_batch {
                    Position::default()
                } else {
                    position
                };
                let (range, pass) = (
                    split.range(taken.row, rows),
                    EpochPass::new(taken.epoch, rows),
                );
                position = split.wrap(Position {
                    row: split.range(position.row, rows).end,
                    ..position
                });
                let batch = match (&mut prompt_orders, &split.storage) {
                    (Some(orders), RowStorage::Labelled(prompts)) => {
                        let order = orders.of(taken.epoch);
                        let rows = range.map(|row| order[row as usize].into());
                        (prompts.read(rows, shard)).map(|examples| Batch {
                            examples,
                            next: position,
                        })
                    }
                    _ => split.batch(range, Some(pass), shard, position),
                };
                if send.send(batch).is_err() {
                    break;
                }
            }
        });
        batches.into_iter()
    }

    /// One pass over the rows as they are stored, `rows` at a time.
    pub fn in_order(&self, rows: usize) -> impl Iterator<Item = Result<Batch>> {
        (0..self.rows()).step_by(rows.max(1)).map(move |start| {
            let range = self.0.range(start, rows);
            let next = self.0.wrap(Position {
                epoch: 0,
                row: range.end,
            });
            self.0.batch(range, None, self.1, next)
        })
    }
}

impl SplitData {
    /// The order of each epoch, if the rows are prompts that are shuffled.
    fn prompt_orders(&self) -> Option<EpochOrders> {
        let are_prompts =
            matches!(&self.storage, RowStorage::Labelled(it) if it.task == DataTask::Prompts);
        let seed = self.epoch_seed.filter(|_| are_prompts)?;
        Some(EpochOrders::new(self.stored_rows as u32, seed))
    }

    /// Moves a position at the end of an epoch to the start of the next.
    fn wrap(&self, position: Position) -> Position {
        match position.row < self.epoch_rows {
            true => position,
            false => Position {
                epoch: position.epoch + 1,
                row: 0,
            },
        }
    }

    fn range(&self, start: u64, rows: usize) -> Range<u64> {
        start
            ..self
                .epoch_rows
                .min(start.saturating_add(rows.max(1) as u64))
    }

    /// Reads `rows` in the order of the epoch that `pass` names, or in stored order if it is
    /// `None`.
    fn batch(
        &self,
        rows: Range<u64>,
        pass: Option<EpochPass>,
        shard: DataParallelShard,
        next: Position,
    ) -> Result<Batch> {
        let order = self.epoch_seed.zip(pass);
        let shuffle = |(seed, pass): (u64, EpochPass)| {
            Shuffle::new(self.stored_rows, seed, ShufflePurpose::Epoch(pass.epoch))
        };
        let examples = match &self.storage {
            RowStorage::Examples(stored) => stored.read(rows, order.map(shuffle), shard),
            RowStorage::Labelled(labelled) => {
                let shuffles = [order.map(shuffle), labelled.shuffle];
                labelled.read(rows.map(|row| shuffled(row, shuffles)), shard)
            }
            RowStorage::Windows(windows, seed) => {
                let once = seed.zip(pass.map(|pass| EpochPass { epoch: 0, ..pass }));
                windows.read(shard.select_contiguous(rows), order.or(once))
            }
        }?;
        Ok(Batch { examples, next })
    }
}

/// The stored row at position `row` of an order that each of `shuffles` has permuted.
fn shuffled(row: u64, shuffles: [Option<Shuffle>; 2]) -> u64 {
    (shuffles.into_iter().flatten()).fold(row, |row, shuffle| shuffle.at(row))
}

impl StoredExamples {
    fn read(
        &self,
        rows: Range<u64>,
        order: Option<Shuffle>,
        shard: DataParallelShard,
    ) -> Result<Vec<Example>> {
        let mut spans = Vec::new();
        for row in rows {
            let row = shuffled(row, [order, self.shuffle]);
            match &self.packed {
                Some(packed) => spans.extend(packed.row(row)?),
                None => spans.push(self.examples.get(row)?),
            }
        }
        let spans = shard.select_balanced(spans, |span| span.len.into());
        self.store.examples(spans).into_iter().collect()
    }
}
