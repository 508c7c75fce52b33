//! Reads Parquet and Arrow files as chunks of rows.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::iter;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use super::arrow_row;
use super::chunk::{CHUNK_BYTES, CHUNK_ROWS, Chunk, Chunks, bytes_of};
use crate::row::MAX_NESTING;

/// The most rows in a Parquet batch. Parquet stores a repeated value once, so its stated sizes can
/// understate a decoded batch by any factor.
const MAX_PARQUET_BATCH_ROWS: usize = 512;

pub(super) fn parquet_rows(file: File, name: &str) -> Result<u64> {
    Ok(parquet_metadata(&file, name)?
        .file_metadata()
        .num_rows()
        .unsigned_abs())
}

fn parquet_metadata(file: &File, name: &str) -> Result<ParquetMetaData> {
    let metadata = decode(name, "Parquet", || {
        Ok(ParquetMetaDataReader::new().parse_and_finish(file)?)
    })?;
    let columns = metadata.file_metadata().schema_descr().columns();
    ensure!(
        columns
            .iter()
            .all(|column| column.path().parts().len() <= MAX_NESTING),
        "{name}: a column is nested deeper than the limit of {MAX_NESTING} levels"
    );
    Ok(metadata)
}

pub(super) fn parquet_chunks(file: File, name: Arc<str>) -> Result<Chunks> {
    let metadata = Arc::new(parquet_metadata(&file, &name)?);
    let reader = decode(&name, "Parquet", || {
        let metadata = ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new())?;
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata);
        let groups = builder.metadata().row_groups().iter();
        let batch_rows = groups
            .map(|group| {
                rows_per_chunk(group.num_rows() as usize, group.total_byte_size() as usize)
            })
            .fold(MAX_PARQUET_BATCH_ROWS, usize::min);
        // The reader's batches lack the schema's metadata, which a copy of the rows must keep.
        let schema = builder.schema().clone();
        let (batches, own) = (builder.with_batch_size(batch_rows).build()?, schema.clone());
        let batches = batches.map(move |batch| batch?.with_schema(own.clone()));
        Ok(RecordBatchIterator::new(batches, schema))
    })?;
    chunks(Box::new(reader), name, "Parquet")
}

/// Reads Arrow's stream format, which `datasets` writes, and its file format.
pub(super) fn arrow_chunks(mut file: File, name: Arc<str>) -> Result<Chunks> {
    let reader = decode(
        &name,
        "Arrow",
        || -> Result<Box<dyn RecordBatchReader + Send>> {
            let mut end = [0; 8];
            file.seek(SeekFrom::End(-8))?;
            file.read_exact(&mut end)?;
            file.rewind()?;
            Ok(match &end {
                [_, _, b'A', b'R', b'R', b'O', b'W', b'1'] => {
                    Box::new(FileReader::try_new_buffered(file, None)?)
                }
                [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0] => {
                    Box::new(StreamReader::try_new_buffered(file, None)?)
                }
                // A stream must have its end marker, or one that was truncated between two batches
                // would look complete.
                _ => bail!("it lacks the end mark"),
            })
        },
    )?;
    chunks(reader, name, "Arrow")
}

fn chunks(
    mut reader: Box<dyn RecordBatchReader + Send>,
    name: Arc<str>,
    format: &'static str,
) -> Result<Chunks> {
    arrow_row::check_schema(&reader.schema()).with_context(|| name.to_string())?;
    let mut rest = RecordBatch::new_empty(reader.schema());
    let (mut next_row, mut chunk_rows) = (1, 0);
    Ok(Box::new(iter::from_fn(move || {
        if rest.num_rows() == 0 {
            let next = decode(&format!("{name}:{next_row}"), format, || {
                Ok(reader.next().transpose()?)
            });
            rest = match next.transpose()? {
                Ok(batch) => batch,
                Err(error) => return Some(Err(error)),
            };
            chunk_rows = rows_per_chunk(rest.num_rows(), bytes_of(&rest));
        }
        let rows = chunk_rows.min(rest.num_rows());
        let chunk = Chunk::of_columns(name.clone(), rest.slice(0, rows), next_row);
        rest = rest.slice(rows, rest.num_rows() - rows);
        next_row += rows as u64;
        Some(Ok(chunk))
    })))
}

fn rows_per_chunk(rows: usize, bytes: usize) -> usize {
    (CHUNK_BYTES / (bytes / rows.max(1)).max(1)).clamp(1, CHUNK_ROWS)
}

/// Calls into the Arrow libraries, and turns their panics on damaged files into errors.
fn decode<T>(place: &str, format: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(step))
        .unwrap_or_else(|_| Err(anyhow!("its structure is inconsistent")))
        .with_context(|| {
            format!("{place}: cannot be read as {format}; is the file damaged or cut short?")
        })
}
