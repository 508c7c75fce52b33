//! The one pass over a data set: checks and tokenises its rows on every core.

use std::collections::BTreeMap;
use std::iter;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rayon::prelude::*;

use super::Tokenizer;
use super::columns::Mapping;
use super::image::{Layout, Picture};
use super::label::Labeller;
use super::shape::{Reader, Reading, Record};
use super::source::{Chunk, Origin, Row, Source, SourceSpec};
use super::store::{Block, Cut};
use crate::settings::{DataSettings, Truncation};

/// One thread reads the files and one writes the store; more workers than this would only wait.
const MOST_WORKERS: usize = 16;
/// Rows whose pictures are checked together.
const CHECKED_AT_ONCE: usize = 256;
const REPORT_EVERY: Duration = Duration::from_secs(10);

/// What every data set of a run is read with.
pub struct Ingest<'a> {
    pub settings: &'a DataSettings,
    pub tokenizer: &'a Tokenizer,
    pub layout: Option<&'a Layout<'a>>,
    pub vocabulary: usize,
    /// Whether any data set read so far begins with a chat.
    pub has_chats: bool,
}

impl Ingest<'_> {
    /// Gives `keep` the rows of `spec`, in order.
    pub fn read(
        &mut self,
        spec: &SourceSpec,
        mapping: Mapping,
        cut: Cut,
        mut keep: impl FnMut(Block) -> Result<()>,
    ) -> Result<()> {
        let mut chunks = Source::resolve(spec)?.chunks();
        let mut notes = Notes::default();
        let (first_chunk, first) = loop {
            let Some(chunk) = chunks.next().transpose()? else {
                bail!("{} has no rows in the split `{}`", spec.name, spec.split);
            };
            let first = chunk
                .rows()
                .find(|row| !row.as_ref().is_ok_and(Row::is_empty));
            match first {
                Some(row) => break (chunk, row?),
                None => notes.empty_rows += chunk.blank_rows() + chunk.row_count() as u64,
            }
        };
        let origin = first.origin.clone();
        let reader =
            Reader::new(first.clone(), mapping, self.settings, self.tokenizer).context(origin)?;
        self.has_chats |= reader
            .read(first.fields)
            .is_ok_and(|row| matches!(row.record, Record::Chat { .. }));
        let horizon = match cut.keep {
            Truncation::KeepStart => cut.length,
            Truncation::KeepEnd => usize::MAX,
        };
        let mut rows = 0;
        let mut reported = Instant::now();
        map_in_order(
            iter::once(Ok(first_chunk)).chain(chunks),
            || {
                Labeller::new(
                    self.tokenizer,
                    self.layout,
                    self.settings,
                    self.vocabulary,
                    horizon,
                )
            },
            |labeller, chunk| tokenise(&chunk?, &reader, labeller, cut),
            |tokenised| {
                let (block, later) = tokenised?;
                notes.extend(later);
                if reported.elapsed() > REPORT_EVERY {
                    log::info!("{}: {rows} rows so far", spec.name);
                    reported = Instant::now();
                }
                rows += block.rows();
                keep(block)
            },
        )?;
        let blank = match notes.empty_rows {
            0 => String::new(),
            count => format!("; blank lines and empty rows passed over: {count}"),
        };
        log::info!(
            "{} ({}): read {reader} from {rows} rows{blank}",
            spec.name,
            spec.split
        );
        for (remark, (count, first)) in notes.remarks {
            log::warn!("in {count} of {rows} rows, {remark}; the first is {first}");
        }
        Ok(())
    }
}

/// What to tell the user of some rows.
#[derive(Default)]
struct Notes {
    /// Blank lines too.
    empty_rows: u64,
    /// How many rows each remark is about, and the first of them.
    remarks: BTreeMap<String, (u64, Origin)>,
}

impl Notes {
    fn remark(&mut self, remark: String, rows: u64, first: &Origin) {
        self.remarks.entry(remark).or_insert((0, first.clone())).0 += rows;
    }

    fn extend(&mut self, later: Self) {
        self.empty_rows += later.empty_rows;
        for (remark, (rows, first)) in later.remarks {
            self.remark(remark, rows, &first);
        }
    }
}

/// A chunk's rows, and what to tell of them.
fn tokenise(
    chunk: &Chunk,
    reader: &Reader,
    labeller: &mut Labeller,
    cut: Cut,
) -> Result<(Block, Notes)> {
    let mut block = Block::default();
    let mut notes = Notes::default();
    let mut empty_rows = chunk.blank_rows();
    let is_kept = |row: &Result<Row>| {
        let is_empty = row.as_ref().is_ok_and(Row::is_empty);
        empty_rows += u64::from(is_empty);
        !is_empty
    };
    let mut rows = chunk.rows().filter(is_kept).peekable();
    while rows.peek().is_some() {
        let label = |row: Result<Row>| {
            let Row { fields, origin } = row?;
            let labelled = reader.read(fields).and_then(|reading| {
                let Reading {
                    record,
                    attachment,
                    remarks,
                } = reading;
                for remark in remarks {
                    notes.remark(remark, 1, &origin);
                }
                Ok((
                    labeller.label(record, attachment.pictures.len())?,
                    attachment,
                ))
            });
            let (tokens, attachment) = labelled.with_context(|| origin.clone())?;
            anyhow::Ok((tokens, attachment, origin))
        };
        let mut group: Vec<_> = rows.by_ref().take(CHECKED_AT_ONCE).map(label).collect();
        // One chunk may name thousands of files, so they are shared out again.
        let with_pictures = group
            .iter_mut()
            .flatten()
            .map(|(_, attachment, _)| attachment);
        let with_pictures: Vec<_> = with_pictures
            .filter(|row| !row.pictures.is_empty())
            .collect();
        let hashes: Vec<_> = with_pictures
            .into_par_iter()
            .map(|row| check(&mut row.pictures, chunk))
            .collect();
        let mut hashes = hashes.into_iter();
        for row in group {
            let (tokens, attachment, origin) = row?;
            let hash = attachment.pictures.first().and_then(|_| hashes.next());
            let hash = hash.transpose().with_context(|| origin.clone())?;
            block.push(&tokens, &attachment, hash.unwrap_or(0), cut, origin)?;
        }
    }
    drop(rows);
    Ok((
        block,
        Notes {
            empty_rows,
            ..notes
        },
    ))
}

/// Finds and checks a row's pictures, and returns a hash of them all.
fn check(pictures: &mut [Picture], chunk: &Chunk) -> Result<u64> {
    pictures.iter_mut().try_fold(0u64, |hash, picture| {
        Ok(hash.rotate_left(1) ^ picture.check(|path| chunk.locate(path))?)
    })
}

/// Maps `items` on several threads, each with its own state, and consumes the results in order.
/// Only a few results wait at a time, and the consumer's first error stops everything.
pub fn map_in_order<T, S, U: Send>(
    items: impl Iterator<Item = T> + Send,
    new_state: impl Fn() -> S + Sync,
    map: impl Fn(&mut S, T) -> U + Sync,
    mut consume: impl FnMut(U) -> Result<()>,
) -> Result<()> {
    let workers = thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MOST_WORKERS);
    let items = Mutex::new(items.fuse());
    thread::scope(|scope| {
        let (enqueue, queue) = mpsc::sync_channel(2 * workers);
        for enqueue in vec![enqueue; workers] {
            let (items, new_state, map) = (&items, &new_state, &map);
            scope.spawn(move || -> Option<()> {
                let mut state = new_state();
                loop {
                    let (send, result) = mpsc::sync_channel(1);
                    // Taking an item and a place in the queue under one lock is what keeps the order.
                    let mut items = items.lock().ok()?;
                    let item = items.next()?;
                    enqueue.send(result).ok()?;
                    drop(items);
                    send.send(map(&mut state, item)).ok()?;
                }
            });
        }
        queue
            .into_iter()
            .try_for_each(|result| consume(result.recv()?))
    })
}
