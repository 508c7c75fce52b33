//! Tokenises chunks of rows on every core.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::row_tokeniser::RowTokeniser;
use super::{bad_rows::BadRows, labeller::Labeller, parallel::map_in_order};
use crate::image::{CheckedImages, ImageSource, Processor};
use crate::memory::TaskBudget;
use crate::reward_row::RewardColumns;
use crate::row::{Origin, Row};
use crate::source::Chunk;
use crate::store::RowBlock;
use ft_config::BadConfig;

/// How many rows have their images checked in parallel at a time.
const CHECK_BATCH: usize = 256;
/// A chunk of this many bytes must hold a very long row, so its memory is reserved before it is
/// parsed.
const LARGE_CHUNK: usize = 4 << 20;
/// The most copies of a row's text that exist at once, which is while a chat is rendered.
const ROW_COPIES: usize = 10;

/// A chunk's usable rows, and the report on all of its rows.
pub type Tokenised = (RowBlock, ReadReport);

/// All that tokenising the chunks of one data set takes.
pub struct ChunkTokeniser<'a> {
    pub reader: &'a RowTokeniser<'a>,
    pub new_labeller: &'a (dyn Fn() -> Labeller<'a> + Sync),
    pub check: ImageCheck<'a>,
    pub budget: &'a TaskBudget,
}

impl ChunkTokeniser<'_> {
    pub fn one(&self, chunk: &Chunk) -> Result<Tokenised> {
        tokenise(chunk, self.reader, &mut (self.new_labeller)(), self.check)
    }

    /// Passes each chunk's result to `consume`, in order.
    pub fn all(
        &self,
        chunks: impl Iterator<Item = Result<Chunk>> + Send,
        consume: impl FnMut(Result<Tokenised>) -> Result<()>,
    ) -> Result<()> {
        // Chunks with very long rows wait for a memory reservation, so that memory does not grow
        // with the number of threads.
        let with_reservation = |chunk: Result<Chunk>| {
            let bytes = chunk.as_ref().map_or(0, working_bytes);
            (chunk, (bytes > 0).then(|| self.budget.reserve(bytes)))
        };
        map_in_order(
            chunks.map(with_reservation),
            self.new_labeller,
            |labeller, (chunk, _reservation)| tokenise(&chunk?, self.reader, labeller, self.check),
            consume,
        )
    }
}

/// The memory that parsing and rendering a chunk's rows takes, if it has a very long one.
fn working_bytes(chunk: &Chunk) -> usize {
    match chunk.bytes() {
        ..LARGE_CHUNK => 0,
        bytes => ROW_COPIES * bytes,
    }
}

/// Refuses a chunk with a row that is too long for the memory.
pub fn admit(chunk: Chunk, budget: &TaskBudget) -> Result<Chunk> {
    let admitted = budget.admit(working_bytes(&chunk), "reading the row", "split the row");
    (admitted.map_err(BadConfig::mark)).with_context(|| chunk.longest_row())?;
    Ok(chunk)
}

/// What reading some rows found, to be logged when the data set is finished.
#[derive(Default, Serialize, Deserialize)]
pub struct ReadReport {
    /// Empty rows and blank lines that were passed over.
    pub empty_rows: u64,
    /// For each warning, the number of rows that it applies to and the first of them.
    pub warnings: BTreeMap<String, (u64, Origin)>,
    pub bad: BadRows,
    pub has_chats: bool,
    /// The classes that the first file with a `ClassLabel` column declares.
    pub class_names: Vec<String>,
    /// The columns of prompts to sample from.
    pub columns: RewardColumns,
    pub decoding_bytes: usize,
    /// Whether a row has an image that other ranks could not open by its path.
    pub has_private_images: bool,
}

impl ReadReport {
    fn warning(&mut self, warning: String, rows: u64, first: &Origin) {
        self.warnings.entry(warning).or_insert((0, first.clone())).0 += rows;
    }

    pub fn extend(&mut self, later: Self) {
        self.empty_rows += later.empty_rows;
        self.bad.extend(later.bad);
        self.has_chats |= later.has_chats;
        self.columns.extend(later.columns);
        if self.class_names.is_empty() {
            self.class_names = later.class_names;
        }
        self.has_private_images |= later.has_private_images;
        self.decoding_bytes = self.decoding_bytes.max(later.decoding_bytes);
        for (warning, (rows, first)) in later.warnings {
            self.warning(warning, rows, &first);
        }
    }
}

/// Tokenises the usable rows of a chunk, and reports on all of its rows.
fn tokenise(
    chunk: &Chunk,
    reader: &RowTokeniser,
    labeller: &mut Labeller,
    check: ImageCheck,
) -> Result<Tokenised> {
    let mut block = RowBlock::default();
    let mut report = ReadReport::default();
    let class_names = reader.class_names(chunk);
    let mut empty_rows = chunk.blank_rows();
    let is_kept = |(_, row): &(usize, Result<Row>)| {
        let is_empty = row.as_ref().is_ok_and(Row::is_empty);
        empty_rows += u64::from(is_empty);
        !is_empty
    };
    let mut rows = chunk.rows().enumerate().filter(is_kept).peekable();
    while rows.peek().is_some() {
        let label = |(index, row): (usize, Result<Row>)| {
            let Row { fields, origin } = row?;
            let row = reader.tokenise(fields, (chunk, index), &class_names, labeller);
            let mut row = row.with_context(|| origin.clone())?;
            for warning in row.warnings.drain(..) {
                report.warning(warning, 1, &origin);
            }
            report.has_chats |= row.is_chat;
            report.columns.extend(std::mem::take(&mut row.columns));
            report.has_private_images |= (row.attachment.images.iter())
                .any(|image| matches!(image, ImageSource::Inline(_)) || chunk.downloads_files());
            anyhow::Ok((row, origin))
        };
        let mut group: Vec<_> = rows.by_ref().take(CHECK_BATCH).map(label).collect();
        // One chunk may name thousands of image files, so they are checked in parallel too.
        let with_images = group
            .iter_mut()
            .flatten()
            .map(|(row, _)| &mut row.attachment);
        let with_images: Vec<_> = with_images.filter(|row| !row.images.is_empty()).collect();
        let checked: Vec<_> = with_images
            .into_par_iter()
            .map(|row| check.of(&mut row.images, chunk))
            .collect();
        let mut checked = checked.into_iter();
        for row in group {
            let stored = row.and_then(|(row, origin)| {
                let images = row.attachment.images.first().and_then(|_| checked.next());
                let images = images.transpose().with_context(|| origin.clone())?;
                let images = images.unwrap_or_default();
                report.decoding_bytes = report.decoding_bytes.max(images.decoding_bytes);
                (reader.store(row, images, origin.clone(), labeller, &mut block)).context(origin)
            });
            stored.or_else(|error| report.bad.add(error))?;
        }
    }
    drop(rows);
    Ok((
        block,
        ReadReport {
            empty_rows,
            class_names,
            ..report
        },
    ))
}

/// How a row's images are checked before the first step.
#[derive(Clone, Copy)]
pub struct ImageCheck<'a> {
    pub processor: Option<&'a Processor>,
    /// Whether to decode each image fully. `skip_bad_rows` must know every bad row before the first
    /// step, and only decoding finds damage inside a file.
    pub decodes: bool,
}

impl ImageCheck<'_> {
    fn of(self, images: &mut [ImageSource], chunk: &Chunk) -> Result<CheckedImages> {
        let processor = self.processor.context("the model reads no images")?;
        (images.iter_mut()).try_fold(CheckedImages::default(), |all, image| {
            Ok(all.then(image.check(|path| chunk.locate(path), processor, self.decodes)?))
        })
    }
}
