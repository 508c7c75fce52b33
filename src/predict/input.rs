//! Opens the data to answer, and reads its rows with the cells that the output must repeat.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_schema::DataType;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};
use xxhash_rust::xxh3::Xxh3;

use super::cell::{Cell, Cells};
use crate::config::Settings;
use ft_config::BadConfig;
use ft_data::source::{Chunk, DataSource, Row, SourceSpec};

/// The value of `--input`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Input {
    name: String,
    /// A copy of what a pipe gave, since the rows are read twice.
    copy: Option<PathBuf>,
}

impl Input {
    /// If `name` is `-` or a pipe, also returns the copy of it, which is removed when it is dropped.
    pub fn new(name: &str) -> Result<(Self, Option<TempPath>)> {
        let is_pipe = |path: &Path| path.exists() && !path.is_file() && !path.is_dir();
        let (name, pipe): (_, Option<Box<dyn Read>>) = match name {
            "-" | "/dev/stdin" => {
                if io::stdin().is_terminal() {
                    log::info!("Type one prompt on each line. Ctrl-D ends the input.");
                }
                ("standard input", Some(Box::new(io::stdin())))
            }
            _ if is_pipe(Path::new(name)) => {
                let pipe = File::open(name).with_context(|| format!("cannot open {name}"))?;
                (name, Some(Box::new(pipe)))
            }
            _ => (name, None),
        };
        let copy = pipe.map(|mut pipe| {
            let mut copy = NamedTempFile::with_prefix("ft-input-")?;
            io::copy(&mut pipe, &mut copy).map(|_| copy.into_temp_path())
        });
        let copy = (copy.transpose()).with_context(|| format!("cannot keep a copy of {name}"))?;
        let input = Self {
            name: name.into(),
            copy: copy.as_deref().map(Path::to_path_buf),
        };
        Ok((input, copy))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Finds the files. Of a data set with several splits, `dataset_test_split` is read. `needed` are
    /// the columns that the prompts are made from.
    pub(super) fn open(&self, settings: &Settings, needed: Vec<String>) -> Result<DataSource> {
        if let Some(copy) = &self.copy {
            return DataSource::piped(&self.name, copy);
        }
        let data = &settings.data;
        let mut spec = SourceSpec {
            config: data.dataset_config.clone(),
            revision: data.dataset_revision.clone(),
            bundled: crate::bundled::DATA,
            needed,
            ..SourceSpec::new(&self.name, &data.dataset_test_split)
        };
        (spec.needed).extend(Some(data.dataset_text_field.clone()).filter(|it| it != "text"));
        if spec.split == "test" {
            match DataSource::has_split(&spec)? {
                true => log::info!(
                    "{}: answering the split `test` (dataset_test_split)",
                    self.name
                ),
                false => spec.split = "train".into(),
            }
        }
        DataSource::resolve(&spec).map(DataSource::with_empty_rows)
    }
}

/// One row of the input.
pub(super) struct InputRow {
    /// The row's place among all the rows, from 0.
    pub number: u64,
    pub chunk: Arc<Chunk>,
    /// The row's place in `chunk`.
    pub index: usize,
    /// What the output repeats, which is nothing for a row that cannot be parsed.
    pub cells: Cells,
}

impl InputRow {
    /// A hash of the cells, by which a job that goes on knows that the row is unchanged.
    pub fn hash(&self) -> u64 {
        let mut hasher = Xxh3::new();
        for (name, cell) in &self.cells {
            for part in [name, "\0", &cell.json, "\0"] {
                hasher.update(part.as_bytes());
            }
        }
        hasher.digest()
    }
}

/// A row, and the result of parsing it.
pub(super) type ReadRow = (InputRow, Result<Row>);

/// The rows in order. An error is one that no row can be read past.
pub(super) fn rows(source: &DataSource) -> impl Iterator<Item = Result<ReadRow>> + Send + use<> {
    let mut before = 0;
    source.chunks().flat_map(move |chunk| match chunk {
        Err(error) => vec![Err(BadConfig::mark(error))],
        Ok(chunk) => {
            let (chunk, first) = (Arc::new(chunk), before);
            before += chunk.row_count() as u64;
            let read = |(index, parsed): (usize, Result<Row>)| {
                let cells = parsed.as_ref().map(|row| cells(&chunk, index, row));
                let row = InputRow {
                    number: first + index as u64,
                    chunk: chunk.clone(),
                    index,
                    cells: cells.unwrap_or_default(),
                };
                Ok((row, parsed))
            };
            chunk.rows().enumerate().map(read).collect()
        }
    })
}

fn cells(chunk: &Chunk, index: usize, row: &Row) -> Cells {
    let written = chunk.json_cells(index);
    let cells = row.fields.clone().into_iter().enumerate();
    let cells = cells.map(|(place, (name, mut value))| {
        // The reader gives such a time in UTC, and does not say so.
        if let (Some(batch), Value::String(time)) = (chunk.batch(), &mut value)
            && let DataType::Timestamp(_, Some(_)) = batch.column(place).data_type()
        {
            time.push_str("+00:00");
        }
        let cell = match written.get(&name) {
            Some(written) => Cell::written(value, written),
            None => Cell::new(value),
        };
        (name, cell)
    });
    cells.collect()
}
