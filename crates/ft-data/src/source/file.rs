//! One data file: its format, where it is, and how it is opened.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::chunk::{Chunks, RowSyntax, gather};
use super::location::FileLocation;
use super::text::TextReader;
use super::{columnar, csv_scan, json_scan};

/// A clause that lists the supported file formats, for error messages.
pub(super) const FORMATS: &str = "the formats read are .jsonl, .json, .parquet, .arrow, .csv, .tsv and .txt, plain or with .gz or .zst";

/// The extensions of the compression formats that are read.
const COMPRESSED: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
/// The extensions of unsupported compression formats. They are listed so that such a file is
/// refused, and not ignored as if it held no data.
const COMPRESSED_OTHERWISE: [&str; 4] = ["bz2", "lz4", "xz", "zip"];

/// The formats, from the least preferred to the most when a folder has as many files of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileFormat {
    Text,
    Csv,
    Json,
    Arrow,
    Parquet,
}

impl FileFormat {
    /// The format that `datasets` calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "text" => Some(Self::Text),
            "csv" => Some(Self::Csv),
            "json" => Some(Self::Json),
            "arrow" => Some(Self::Arrow),
            "parquet" => Some(Self::Parquet),
            _ => None,
        }
    }

    /// The format that a file's extension stands for.
    pub fn of_file(path: &str) -> Option<Self> {
        match stem_and_extension(path).1.as_str() {
            "txt" => Some(Self::Text),
            "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" => Some(Self::Json),
            extension => Self::named(extension),
        }
    }
}

/// Whether `path` has the extension of a supported data format.
pub fn is_data_file(path: &str) -> bool {
    FileFormat::of_file(path).is_some()
}

/// Splits `a/b.JSON.gz` into `a/b` and `json`.
pub(super) fn stem_and_extension(path: &str) -> (&str, String) {
    let split = |path| match str::rsplit_once(path, '.') {
        Some((stem, extension)) => (stem, extension.to_ascii_lowercase()),
        None => (path, String::new()),
    };
    match split(path) {
        (stem, last)
            if COMPRESSED
                .iter()
                .chain(&COMPRESSED_OTHERWISE)
                .any(|known| *known == last) =>
        {
            split(stem)
        }
        parts => parts,
    }
}

#[derive(Clone)]
pub(super) struct DataFile {
    /// The file's name in messages.
    pub name: Arc<str>,
    pub format: FileFormat,
    pub location: FileLocation,
}

impl DataFile {
    pub fn download(&self) -> Result<()> {
        if let FileLocation::Hub { repo, path } = &self.location {
            repo.fetch(path)?;
        }
        Ok(())
    }

    pub fn chunks(&self, needed: &[String], keeps_empty_rows: bool) -> Result<Chunks> {
        let location = self.location.clone();
        let chunks = self.cut_into_chunks(needed, keeps_empty_rows)?;
        Ok(Box::new(chunks.map(move |chunk| {
            let mut chunk = chunk?;
            chunk.location = Some(location.clone());
            Ok(chunk)
        })))
    }

    fn cut_into_chunks(&self, needed: &[String], keeps_empty_rows: bool) -> Result<Chunks> {
        let name = self.name.clone();
        match self.format {
            FileFormat::Parquet => columnar::parquet_chunks(self.open_seekable()?, name),
            FileFormat::Arrow => columnar::arrow_chunks(self.open_seekable()?, name),
            FileFormat::Json => json_scan::chunks(self.open_text()?),
            FileFormat::Csv => csv_scan::chunks(
                self.open_text()?,
                stem_and_extension(&name).1 == "tsv",
                needed,
                keeps_empty_rows,
            ),
            FileFormat::Text => {
                let mut text = self.open_text()?;
                Ok(gather(name, RowSyntax::Plain, move |out| {
                    text.read_line(out)
                }))
            }
        }
    }

    pub fn count_rows(&self, needed: &[String]) -> Result<u64> {
        match self.format {
            FileFormat::Parquet => columnar::parquet_rows(self.open_seekable()?, &self.name),
            _ => self
                .chunks(needed, false)?
                .map(|chunk| Ok(chunk?.row_count() as u64))
                .sum(),
        }
    }

    pub fn open_text(&self) -> Result<TextReader> {
        let bytes: Box<dyn BufRead + Send> = match self.open()? {
            OpenedFile::Plain(file) => Box::new(file),
            OpenedFile::Stream(stream) => stream,
        };
        let mut text = TextReader::new(bytes, self.name.clone());
        let first_line = text.peek(256)?.lines().next().unwrap_or_default();
        ensure!(
            !first_line.contains('\0'),
            "{}:1: zero bytes, as in a binary file or UTF-16 with no byte-order mark; save it as UTF-8",
            self.name
        );
        Ok(text)
    }

    fn open_seekable(&self) -> Result<File> {
        let rewound = |opened| {
            let mut file = match opened {
                OpenedFile::Plain(file) => file.into_inner(),
                OpenedFile::Stream(mut stream) => {
                    let mut file = tempfile::tempfile()?;
                    io::copy(&mut stream, &mut file)?;
                    file
                }
            };
            file.rewind().map(|()| file)
        };
        rewound(self.open()?).with_context(|| format!("cannot read {}", self.name))
    }

    /// Opens the file, and decompresses it if its first bytes say so. Extensions are unreliable:
    /// `x.parquet.gzip` is usually not a gzip file, and browsers unpack `.gz` files without
    /// renaming them.
    fn open(&self) -> Result<OpenedFile> {
        let name = &self.name;
        let path = match &self.location {
            FileLocation::Disk(path) | FileLocation::Piped(path) => path.clone(),
            FileLocation::Hub { repo, path } => repo.fetch(path)?,
            FileLocation::Memory(text) => return Ok(OpenedFile::Stream(Box::new(text.as_bytes()))),
        };
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let mut file = buffered(file);
        let start = file
            .fill_buf()
            .with_context(|| format!("cannot read {name}"))?;
        let last_extension = name
            .rsplit('.')
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase();
        Ok(match start {
            [0x1f, 0x8b, ..] => OpenedFile::Stream(Box::new(buffered(MultiGzDecoder::new(file)))),
            // The magic number of a zstd frame, or of the skippable frame with which `pzstd` starts
            // a file.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::with_buffer(file)?;
                // Large corpora are packed with `zstd --long=31`.
                decoder.window_log_max(31)?;
                OpenedFile::Stream(Box::new(buffered(decoder)))
            }
            _ if start.starts_with(b"version https://git-lfs") => {
                bail!("{name} is a Git LFS pointer, not the data; run `git lfs pull`")
            }
            _ if COMPRESSED_OTHERWISE.contains(&last_extension.as_str())
                && self.format != FileFormat::Parquet =>
            {
                bail!(
                    "{name}: {last_extension} files are not read; unpack it, or compress it with gzip or zstd"
                )
            }
            _ => OpenedFile::Plain(file),
        })
    }
}

enum OpenedFile {
    Plain(BufReader<File>),
    Stream(Box<dyn BufRead + Send>),
}

fn buffered<R: io::Read>(reader: R) -> BufReader<R> {
    BufReader::with_capacity(64 << 10, reader)
}
