//! Finds a data set's files and reads them as a stream of rows.
//!
//! One thread cuts the files into [`Chunk`]s, which is cheap. [`Chunk::rows`] does the parsing, so
//! it can run on as many threads as there are.

mod arrow_row;
mod card;
mod chunk;
mod columnar;
mod conventions;
mod csv_header;
mod csv_row;
mod csv_scan;
mod file;
mod json_row;
mod json_scan;
mod layout;
mod left_out;
mod location;
mod passages;
mod remote;
mod slice;
mod spec;
mod splits;
#[cfg(test)]
mod tests;
mod text;
mod tree;

use std::iter;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};

pub use crate::row::{Fields, Origin, Row};
use chunk::Chunks;
pub use chunk::{Chunk, ChunkPlace};
pub(crate) use conventions::{infer_splits, listed};
pub use csv_row::CsvDialect;
pub(crate) use file::is_data_file;
use file::{DataFile, FileFormat};
use ft_hub::Hub;
use location::FileLocation;
pub(crate) use passages::Passage;
use passages::Passages;
pub(crate) use slice::Slice;
pub use spec::{FilePatterns, SourceSpec};
use splits::Splits;
pub(crate) use splits::{is_glob, local_files};

/// The rows that a [`SourceSpec`] names. They can be read any number of times.
#[derive(Clone)]
pub struct DataSource {
    parts: Vec<SplitSlice>,
}

/// A range of the rows of one split.
#[derive(Clone)]
struct SplitSlice {
    files: Vec<DataFile>,
    rows: Range<u64>,
    needed: Vec<String>,
    keeps_empty_rows: bool,
}

impl DataSource {
    /// Finds the files of `spec`, and downloads those that are on the Hub. For a slice such as
    /// `train[:1000]`, a file is downloaded only when reading reaches it.
    pub fn resolve(spec: &SourceSpec) -> Result<Self> {
        Self::resolve_with(&Hub::from_env(), spec)
    }

    /// Like [`Self::resolve`], but every file is downloaded only when reading reaches it.
    pub fn find(spec: &SourceSpec) -> Result<Self> {
        Self::find_with(&Hub::from_env(), spec)
    }

    /// The rows that a pipe gave, which were saved in `copy`. They are JSON if the first line starts a
    /// JSON object or an array of them, and otherwise lines of text.
    pub fn piped(name: &str, copy: &Path) -> Result<Self> {
        let mut file = DataFile {
            name: name.into(),
            format: FileFormat::Text,
            location: FileLocation::Piped(copy.into()),
        };
        let mut text = file.open_text()?;
        let mut start = text.peek(256)?.chars().filter(|it| !it.is_whitespace());
        if let (Some('{'), Some('"')) | (Some('['), Some('{' | '"')) = (start.next(), start.next())
        {
            file.format = FileFormat::Json;
        }
        Ok(Self {
            parts: vec![SplitSlice {
                files: vec![file],
                rows: 0..u64::MAX,
                needed: Vec::new(),
                keeps_empty_rows: false,
            }],
        })
    }

    /// Gives the empty rows of CSV files too, which are otherwise passed over. A slice still has the
    /// rows that it has in training.
    pub fn with_empty_rows(mut self) -> Self {
        for part in &mut self.parts {
            part.keeps_empty_rows = part.rows == (0..u64::MAX);
        }
        self
    }

    /// The files that are in a local folder.
    pub fn local_files(&self) -> impl Iterator<Item = &Path> {
        let files = self.parts.iter().flat_map(|part| &part.files);
        files.filter_map(|file| match &file.location {
            FileLocation::Disk(path) => Some(path.as_path()),
            _ => None,
        })
    }

    fn resolve_with(hub: &Hub, spec: &SourceSpec) -> Result<Self> {
        let source = Self::find_with(hub, spec)?;
        let whole = source.parts.iter().filter(|part| part.rows.end == u64::MAX);
        (whole.flat_map(|part| &part.files)).try_for_each(DataFile::download)?;
        Ok(source)
    }

    fn find_with(hub: &Hub, spec: &SourceSpec) -> Result<Self> {
        let slices = Slice::parse_sum(&spec.split)?;
        let splits = Splits::find(hub, spec)?;
        let part = |slice: &Slice| {
            let files = splits.files(&slice.split)?;
            let rows =
                slice.rows(|| files.iter().map(|file| file.count_rows(&spec.needed)).sum())?;
            ensure!(
                !rows.is_empty(),
                "the split `{}` selects no rows of {}; widen the slice",
                spec.split,
                spec.name
            );
            Ok(SplitSlice {
                files,
                rows,
                needed: spec.needed.clone(),
                keeps_empty_rows: false,
            })
        };
        Ok(Self {
            parts: slices.iter().map(part).collect::<Result<_>>()?,
        })
    }

    /// Whether the data set has every split that `spec.split` names. Downloads no data.
    pub fn has_split(spec: &SourceSpec) -> Result<bool> {
        let slices = Slice::parse_sum(&spec.split)?;
        let splits = Splits::find(&Hub::from_env(), spec)?;
        slices
            .iter()
            .try_fold(true, |all, slice| Ok(all && splits.contains(&slice.split)?))
    }

    /// The rows in file order, about a megabyte at a time. The first error ends them.
    pub fn chunks(&self) -> impl Iterator<Item = Result<Chunk>> + Send + use<> {
        self.chunks_in(|_| true)
    }

    /// The chunks of those units whose numbers `is_wanted` accepts.
    pub fn chunks_in(
        &self,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Box<dyn Iterator<Item = Result<Chunk>> + Send> {
        let mut units = Vec::from_iter(self.units().enumerate());
        units.retain(|(number, _)| is_wanted(*number));
        let mut chunks = units.into_iter().flat_map(|(number, unit)| {
            unit.chunks().enumerate().map(move |(index, chunk)| {
                let mut chunk = chunk?;
                chunk.place = [number, index];
                Ok(chunk)
            })
        });
        let mut failed = false;
        Box::new(iter::from_fn(move || {
            let next: Result<_> = if failed { None } else { chunks.next() }?;
            failed = next.is_err();
            Some(next)
        }))
    }

    /// The parts that can be read by themselves: each file of a whole split, and each slice, since a
    /// slice counts rows across files.
    fn units(&self) -> impl Iterator<Item = SplitSlice> {
        self.parts.iter().flat_map(|part| {
            let size = if part.rows == (0..u64::MAX) {
                1
            } else {
                usize::MAX
            };
            part.files.chunks(size).map(|files| SplitSlice {
                files: files.into(),
                rows: part.rows.clone(),
                needed: part.needed.clone(),
                keeps_empty_rows: part.keeps_empty_rows,
            })
        })
    }

    pub fn unit_count(&self) -> usize {
        self.units().count()
    }

    /// A hash of the files' names, and of their sizes or their commit on the Hub. No file is read.
    pub fn listing_hash(&self) -> u64 {
        let describe = |file: &DataFile| match &file.location {
            FileLocation::Disk(path) | FileLocation::Piped(path) => format!(
                "{} {:?}",
                file.name,
                path.metadata().map(|it| it.len()).ok()
            ),
            FileLocation::Hub { repo, path } => format!("{path} {}", repo.commit()),
            FileLocation::Memory(_) => file.name.to_string(),
        };
        let files = self.parts.iter().flat_map(|part| &part.files);
        xxhash_rust::xxh3::xxh3_64(Vec::from_iter(files.map(describe)).join("\n").as_bytes())
    }

    /// The files as whole documents, in order and a passage at a time, or `None` unless they are
    /// all plain text.
    pub fn passages(&self) -> Result<Option<Passages>> {
        let files = Vec::from_iter(self.parts.iter().flat_map(|part| part.files.clone()));
        if files.iter().any(|file| file.format != FileFormat::Text) {
            return Ok(None);
        }
        ensure!(
            self.parts.iter().all(|part| part.rows == (0..u64::MAX)),
            "a slice counts lines, and in a stream a text file is one document: remove it. \
             test_split_size holds out the end"
        );
        Ok(Some(Box::new(
            files.into_iter().flat_map(passages::of_file),
        )))
    }
}

impl SplitSlice {
    fn chunks(self) -> impl Iterator<Item = Result<Chunk>> + Send {
        let Self {
            files,
            rows,
            needed,
            keeps_empty_rows,
        } = self;
        let open = move |file: DataFile| -> Chunks {
            file.chunks(&needed, keeps_empty_rows)
                .unwrap_or_else(|error| Box::new(iter::once(Err(error))))
        };
        let mut chunks = files.into_iter().flat_map(open);
        let mut passed = 0;
        iter::from_fn(move || {
            while passed < rows.end {
                let chunk = match chunks.next()? {
                    Ok(chunk) => chunk,
                    failure => return Some(failure),
                };
                let first = passed;
                passed += chunk.row_count() as u64;
                if passed >= rows.start {
                    let within = |row: u64| (row.clamp(first, passed) - first) as usize;
                    return Some(Ok(chunk.select(within(rows.start)..within(rows.end))));
                }
            }
            None
        })
    }
}
