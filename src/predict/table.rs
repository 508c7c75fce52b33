//! Writes rows as JSON Lines, JSON, CSV, TSV, Parquet or Arrow.
//!
//! The same rows always give the same bytes, however often the writer is flushed. A job that goes on
//! depends on that to recognise its own file.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_ipc::writer::FileWriter;
use arrow_schema::{DataType, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::cell::{Cell, inert};
use super::columns::Columns;
use super::input::InputRow;
use ft_data::source::{Chunk, Fields};

/// The most rows in a record batch.
const BATCH_ROWS: usize = 1024;
/// The size at which a Parquet row group, which is held in memory, is written.
const ROW_GROUP_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TableFormat {
    JsonLines,
    Json,
    Csv,
    Tsv,
    Parquet,
    Arrow,
}

impl TableFormat {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        Ok(match extension.to_str() {
            Some("jsonl" | "ndjson") => Self::JsonLines,
            Some("json") => Self::Json,
            Some("csv") => Self::Csv,
            Some("tsv") => Self::Tsv,
            Some("parquet") => Self::Parquet,
            Some("arrow") => Self::Arrow,
            _ => bail!(
                "--output {}: the extension picks the format, and must be .jsonl, .json, .csv, .tsv, \
                 .parquet or .arrow",
                path.display()
            ),
        })
    }

    /// Whether the file can be read while it is still growing.
    pub fn has_lines(self) -> bool {
        matches!(self, Self::JsonLines | Self::Csv | Self::Tsv)
    }

    pub fn is_columnar(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }
}

enum Encoder<W: Write + Send> {
    JsonLines(BufWriter<W>),
    Json(BufWriter<W>),
    Delimited(Box<csv::Writer<BufWriter<W>>>),
    Parquet(Box<ArrowWriter<W>>, Batch),
    Arrow(Box<FileWriter<BufWriter<W>>>, Batch),
}

pub(super) struct TableWriter<'c, W: Write + Send> {
    encoder: Encoder<W>,
    columns: &'c Columns,
    is_started: bool,
    /// The number of cells that a spreadsheet would have run as formulas.
    pub formulas: u64,
}

impl<'c, W: Write + Send> TableWriter<'c, W> {
    pub fn new(format: TableFormat, columns: &'c Columns, file: W) -> Result<Self> {
        let encoder = match format {
            TableFormat::JsonLines => Encoder::JsonLines(BufWriter::new(file)),
            TableFormat::Json => Encoder::Json(BufWriter::new(file)),
            TableFormat::Csv | TableFormat::Tsv => {
                let separator = match format {
                    TableFormat::Tsv => b'\t',
                    _ => columns.dialect.separator.unwrap_or(b','),
                };
                let mut file = BufWriter::new(file);
                if columns.dialect.has_mark {
                    file.write_all("\u{feff}".as_bytes())?;
                }
                let writer = csv::WriterBuilder::new()
                    .delimiter(separator)
                    .from_writer(file);
                Encoder::Delimited(writer.into())
            }
            TableFormat::Parquet => {
                let batch = Batch::new(columns, format);
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
                let writer =
                    ArrowWriter::try_new(file, batch.schema.clone(), Some(properties.build()));
                Encoder::Parquet(writer?.into(), batch)
            }
            TableFormat::Arrow => {
                let batch = Batch::new(columns, format);
                let writer = FileWriter::try_new_buffered(file, &batch.schema)?;
                Encoder::Arrow(writer.into(), batch)
            }
        };
        Ok(Self {
            encoder,
            columns,
            is_started: false,
            formulas: 0,
        })
    }

    pub fn write(&mut self, row: InputRow, answer: &Fields) -> Result<()> {
        if let Encoder::Parquet(_, batch) | Encoder::Arrow(_, batch) = &self.encoder
            && !batch.has_room_for(&row)
        {
            self.write_batch()?;
        }
        let (columns, is_first) = (self.columns, !self.is_started);
        self.is_started = true;
        let cells = columns.joined(row.cells, answer)?;
        match &mut self.encoder {
            Encoder::JsonLines(file) => writeln!(file, "{}", columns.json(&cells))?,
            Encoder::Json(file) => {
                let before = if is_first { '[' } else { ',' };
                write!(file, "{before}\n{}", columns.json(&cells))?
            }
            Encoder::Delimited(writer) => {
                let mut field = |text: &str| {
                    let safe = inert(text);
                    self.formulas += u64::from(safe != text);
                    safe.into_owned()
                };
                if is_first {
                    writer.write_record(columns.all.iter().map(|(name, _)| field(name)))?;
                }
                writer.write_record(columns.filled(cells).iter().map(|cell| field(cell.text())))?
            }
            Encoder::Parquet(_, batch) | Encoder::Arrow(_, batch) => {
                batch.start.get_or_insert((row.chunk, row.index));
                batch.rows.push(columns.filled(cells));
            }
        }
        Ok(())
    }

    /// Passes on the rows so far, if the format can be read before it is finished.
    pub fn flush(&mut self) -> Result<()> {
        match &mut self.encoder {
            Encoder::JsonLines(file) => file.flush()?,
            Encoder::Delimited(writer) => writer.flush()?,
            _ => {}
        }
        Ok(())
    }

    /// Ends the file, which has at least one row.
    pub fn finish(mut self) -> Result<W> {
        self.write_batch()?;
        let unbuffered = |file: BufWriter<W>| file.into_inner().map_err(|it| it.into_error());
        Ok(match self.encoder {
            Encoder::JsonLines(file) => unbuffered(file)?,
            Encoder::Json(mut file) => file.write_all(b"\n]\n").and_then(|()| unbuffered(file))?,
            Encoder::Delimited(writer) => {
                unbuffered(writer.into_inner().map_err(|it| it.into_error())?)?
            }
            Encoder::Parquet(writer, _) => writer.into_inner()?,
            Encoder::Arrow(writer, _) => unbuffered(writer.into_inner()?)?,
        })
    }

    fn write_batch(&mut self) -> Result<()> {
        match &mut self.encoder {
            Encoder::Parquet(writer, batch) => {
                writer.write(&batch.take(self.columns)?)?;
                if writer.in_progress_size() >= ROW_GROUP_BYTES {
                    writer.flush()?;
                }
            }
            Encoder::Arrow(writer, batch) => writer.write(&batch.take(self.columns)?)?,
            _ => {}
        }
        Ok(())
    }
}

/// The rows of the next record batch, which are consecutive rows of one chunk of the input.
struct Batch {
    schema: SchemaRef,
    /// For each column, whether it is copied from the input's record batch with its own type.
    is_copied: Vec<bool>,
    /// The first row's chunk, and its place there.
    start: Option<(Arc<Chunk>, usize)>,
    rows: Vec<Vec<Cell>>,
}

impl Batch {
    fn new(columns: &Columns, format: TableFormat) -> Self {
        let (mut fields, mut is_copied) = (Vec::new(), Vec::new());
        let mut schema = columns.schema.as_deref().cloned();
        for (place, (name, inferred)) in columns.all.iter().enumerate() {
            let own = (columns.schema.as_ref()).and_then(|schema| schema.fields().get(place));
            // An Arrow file has one dictionary for a column, and the input may have one for each batch.
            let own = own.filter(|field| {
                format == TableFormat::Parquet
                    || !matches!(field.data_type(), DataType::Dictionary(..))
            });
            // The metadata of pandas and `datasets` describes the columns by name.
            schema.take_if(|schema| {
                place < schema.fields().len() && own.is_none_or(|own| own.name() != name)
            });
            is_copied.push(own.is_some());
            fields.push(own.map_or_else(
                || inferred.field(name),
                |own| (**own).clone().with_name(name),
            ));
        }
        let metadata = schema.map(|schema| schema.metadata).unwrap_or_default();
        Self {
            schema: Schema::new_with_metadata(fields, metadata).into(),
            is_copied,
            start: None,
            rows: Vec::new(),
        }
    }

    fn has_room_for(&self, row: &InputRow) -> bool {
        let is_alike =
            (self.start.as_ref()).is_none_or(|(chunk, _)| Arc::ptr_eq(chunk, &row.chunk));
        is_alike && self.rows.len() < BATCH_ROWS
    }

    fn take(&mut self, columns: &Columns) -> Result<RecordBatch> {
        let (start, rows) = (self.start.take(), std::mem::take(&mut self.rows));
        let input = start.and_then(|(chunk, index)| Some(chunk.batch()?.slice(index, rows.len())));
        let arrays = columns
            .all
            .iter()
            .enumerate()
            .map(|(place, (_, inferred))| -> ArrayRef {
                let cells = rows.iter().map(|row| &row[place]);
                match &input {
                    Some(input) if self.is_copied[place] => input.column(place).clone(),
                    _ if inferred.is_json() => Arc::new(StringArray::from_iter(
                        cells.map(|cell| (!cell.value.is_null()).then_some(&cell.json)),
                    )),
                    _ => inferred.array(&Vec::from_iter(cells.map(|cell| &cell.value))),
                }
            });
        Ok(RecordBatch::try_new(self.schema.clone(), arrays.collect())?)
    }
}
