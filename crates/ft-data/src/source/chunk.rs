//! A run of rows whose boundaries are known but which are not parsed yet.

use std::collections::HashMap;
use std::iter;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use arrow_array::RecordBatch;
use serde_json::{Map, value::RawValue};

use super::csv_row::{CsvDialect, CsvTable};
use super::location::FileLocation;
use super::text::{RowStart, Scanned};
use super::{arrow_row, json_row};
use crate::row::{Origin, Row, columns};

/// The size at which a chunk is complete and goes to a worker thread.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// The most rows in a chunk, which bounds the memory that very short rows take once parsed.
pub(super) const CHUNK_ROWS: usize = 1 << 14;

pub(super) type Chunks = Box<dyn Iterator<Item = Result<Chunk>> + Send>;

/// Consecutive rows of one file. A chunk may be empty.
pub struct Chunk {
    file: Arc<str>,
    /// Where the file is, for resolving the image paths in its rows. `DataFile::chunks` sets it.
    pub(super) location: Option<FileLocation>,
    /// The chunk's place in its source. `DataSource` sets it.
    pub place: ChunkPlace,
    body: ChunkBody,
}

/// The number of a part of a source that can be read by itself, and of a chunk within that part.
pub type ChunkPlace = [usize; 2];

enum ChunkBody {
    Text {
        syntax: RowSyntax,
        text: String,
        spans: Vec<RowSpan>,
        blank_rows_after: u64,
    },
    Columns {
        batch: RecordBatch,
        first_row: u64,
    },
}

/// How the text of a row is parsed.
#[derive(Clone)]
pub(super) enum RowSyntax {
    Json,
    /// The elements of a JSON array that is all on one line. Messages give a row's index in place
    /// of its line.
    JsonElements,
    Plain,
    Table(Arc<CsvTable>, CsvDialect),
}

/// Where a row lies in its chunk's text. Rows are contiguous, and a row with a fault has no text.
struct RowSpan {
    start: RowStart,
    bytes: Range<usize>,
    blank_rows_before: u64,
}

impl Chunk {
    pub(super) fn of_columns(file: Arc<str>, batch: RecordBatch, first_row: u64) -> Self {
        Self {
            file,
            location: None,
            place: ChunkPlace::default(),
            body: ChunkBody::Columns { batch, first_row },
        }
    }

    /// Parses the rows. The outermost context of an error is the row's [`Origin`].
    pub fn rows(&self) -> impl Iterator<Item = Result<Row>> + '_ {
        let mut table_reader = None;
        (0..self.row_count()).map(move |index| match &self.body {
            ChunkBody::Columns { batch, first_row } => {
                let origin = Origin::new(self.file.clone(), first_row + index as u64);
                let fields = arrow_row::row(batch, index).with_context(|| origin.clone())?;
                Ok(Row { fields, origin })
            }
            ChunkBody::Text {
                syntax,
                text,
                spans,
                ..
            } => {
                let RowSpan { start, bytes, .. } = &spans[index];
                let origin = Origin {
                    spreadsheet_row: start.spreadsheet_row,
                    ..Origin::new(self.file.clone(), start.line)
                };
                if let Some(fault) = &start.fault {
                    return Err(anyhow!("{fault}").context(origin));
                }
                let row = &text[bytes.clone()];
                let fields = match syntax {
                    RowSyntax::Json => json_row::parse(row, &origin, false)?,
                    RowSyntax::JsonElements => json_row::parse(row, &origin, true)?,
                    RowSyntax::Plain => {
                        Map::from_iter([("text".to_owned(), row.trim_end_matches('\n').into())])
                    }
                    RowSyntax::Table(table, _) => {
                        let reader =
                            table_reader.get_or_insert_with(|| table.reader(&text[bytes.start..]));
                        table.parse(reader, row).with_context(|| origin.clone())?
                    }
                };
                Ok(Row { fields, origin })
            }
        })
    }

    /// The rows of a Parquet or Arrow file, with their own types.
    pub fn batch(&self) -> Option<&RecordBatch> {
        match &self.body {
            ChunkBody::Columns { batch, .. } => Some(batch),
            ChunkBody::Text { .. } => None,
        }
    }

    /// The names of the classes, if `datasets` wrote the file and `column` is a `ClassLabel` or a
    /// list of them.
    pub fn class_names(&self, column: &str) -> Option<Vec<String>> {
        let metadata = self.batch()?.schema_ref().metadata().get("huggingface")?;
        let metadata: serde_json::Value = serde_json::from_str(metadata).ok()?;
        let features = metadata["info"]["features"].as_object()?;
        let feature = &features[columns::find(features, column).ok()??];
        let mut kinds = [feature, &feature["feature"], &feature[0]].into_iter();
        let class_label = kinds.find(|kind| kind["_type"] == "ClassLabel")?;
        serde_json::from_value(class_label["names"].clone()).ok()
    }

    /// How the file is written, if it is CSV or TSV.
    pub fn csv_dialect(&self) -> Option<CsvDialect> {
        match &self.body {
            ChunkBody::Text {
                syntax: RowSyntax::Table(_, dialect),
                ..
            } => Some(*dialect),
            _ => None,
        }
    }

    /// The cells of a JSON row as they are written, since parsing may round a number.
    pub fn json_cells(&self, index: usize) -> HashMap<String, Box<RawValue>> {
        match &self.body {
            ChunkBody::Text {
                syntax: RowSyntax::Json | RowSyntax::JsonElements,
                text,
                spans,
                ..
            } => json_row::written(&text[spans[index].bytes.clone()]),
            _ => HashMap::new(),
        }
    }

    /// Resolves the `path` of a file that a row names, such as an image. A file on the Hub is
    /// downloaded.
    pub fn locate(&self, path: &Path) -> Result<PathBuf> {
        match &self.location {
            Some(location) => location.beside(&path.to_string_lossy()),
            None => Ok(path.into()),
        }
    }

    /// Whether the files that the rows name are downloaded, and so are only on the machine that reads them.
    pub fn downloads_files(&self) -> bool {
        matches!(self.location, Some(FileLocation::Hub { .. }))
    }

    /// Continues a hash with the chunk's text, or with its size if it has columns.
    pub fn hash(&self, earlier: u64) -> u64 {
        let sizes = [self.row_count(), self.bytes()];
        let bytes = match &self.body {
            ChunkBody::Text { text, .. } => text.as_bytes(),
            ChunkBody::Columns { .. } => bytemuck::cast_slice(&sizes),
        };
        xxhash_rust::xxh3::xxh3_64_with_seed(bytes, earlier)
    }

    /// How many items [`Self::rows`] yields, known without parsing.
    pub fn row_count(&self) -> usize {
        match &self.body {
            ChunkBody::Text { spans, .. } => spans.len(),
            ChunkBody::Columns { batch, .. } => batch.num_rows(),
        }
    }

    /// The size of the chunk's rows before they are parsed.
    pub fn bytes(&self) -> usize {
        match &self.body {
            ChunkBody::Text { spans, .. } => spans.iter().map(|span| span.bytes.len()).sum(),
            ChunkBody::Columns { batch, .. } => bytes_of(batch),
        }
    }

    /// The file and line of the chunk's longest row.
    pub fn longest_row(&self) -> Origin {
        let line = match &self.body {
            ChunkBody::Text { spans, .. } => {
                let longest = spans.iter().max_by_key(|span| span.bytes.len());
                longest.map_or(1, |span| span.start.line)
            }
            ChunkBody::Columns { batch, first_row } => {
                let longest =
                    (0..batch.num_rows()).max_by_key(|&row| bytes_of(&batch.slice(row, 1)));
                first_row + longest.unwrap_or(0) as u64
            }
        };
        Origin::new(self.file.clone(), line)
    }

    /// How many blank lines and empty rows were passed over, to be reported.
    pub fn blank_rows(&self) -> u64 {
        match &self.body {
            ChunkBody::Text {
                spans,
                blank_rows_after,
                ..
            } => spans.iter().map(|span| span.blank_rows_before).sum::<u64>() + blank_rows_after,
            ChunkBody::Columns { .. } => 0,
        }
    }

    /// Keeps only the rows whose indices are in `rows`.
    pub fn select(mut self, rows: Range<usize>) -> Self {
        match &mut self.body {
            ChunkBody::Text {
                spans,
                blank_rows_after,
                ..
            } => {
                if rows.end < spans.len() {
                    *blank_rows_after = 0;
                }
                spans.truncate(rows.end);
                spans.drain(..rows.start);
            }
            ChunkBody::Columns { batch, first_row } => {
                *batch = batch.slice(rows.start, rows.len());
                *first_row += rows.start as u64;
            }
        }
        self
    }
}

/// The size of the values in a batch, which may be a slice of a larger one.
pub(super) fn bytes_of(batch: &RecordBatch) -> usize {
    let sizes = batch
        .columns()
        .iter()
        .map(|column| column.to_data().get_slice_memory_size());
    sizes.flatten().sum()
}

/// Gathers into chunks the rows that `next` appends to the text it is given.
pub(super) fn gather(
    file: Arc<str>,
    syntax: RowSyntax,
    mut next: impl FnMut(&mut String) -> Result<Scanned> + Send + 'static,
) -> Chunks {
    let mut ended = false;
    let mut failure = None;
    Box::new(iter::from_fn(move || {
        if ended {
            return failure.take().map(Err);
        }
        let mut text = String::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 16);
        let mut spans = Vec::new();
        let mut blank_rows = 0;
        while !ended && text.len() < CHUNK_BYTES && spans.len() < CHUNK_ROWS {
            let start = text.len();
            match next(&mut text) {
                Ok(Scanned::Row(row)) => {
                    if row.fault.is_some() {
                        text.truncate(start);
                    }
                    spans.push(RowSpan {
                        start: row,
                        bytes: start..text.len(),
                        blank_rows_before: blank_rows,
                    });
                    blank_rows = 0;
                }
                Ok(Scanned::Blank) => {
                    text.truncate(start);
                    blank_rows += 1;
                }
                Ok(Scanned::End) => ended = true,
                // The rows before it go first, so that the file's first fault is the one reported.
                Err(error) => (ended, failure) = (true, Some(error)),
            }
        }
        let body = ChunkBody::Text {
            syntax: syntax.clone(),
            text,
            spans,
            blank_rows_after: blank_rows,
        };
        Some(Ok(Chunk {
            file: file.clone(),
            location: None,
            place: ChunkPlace::default(),
            body,
        }))
    }))
}
