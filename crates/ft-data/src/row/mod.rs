//! One parsed row of a data set, where it came from, and helpers that read its columns.

pub mod cell;
pub mod columns;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A row's values by column.
pub type Fields = Map<String, Value>;

/// The largest row that is read, in bytes.
pub const MAX_ROW_BYTES: usize = 64 << 20;

/// The deepest nesting allowed in a row, which is also the limit of `serde_json`.
pub const MAX_NESTING: usize = 127;

/// One row of a data set.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The columns in the file's order, their names trimmed but otherwise as written.
    ///
    /// A CSV cell is a string, or null if it is empty and has no quotes. A column's number is a
    /// string if it would not print as it was written (`1.50`).
    pub fields: Fields,
    /// The file and line of the row.
    pub origin: Origin,
}

impl Row {
    /// Whether every cell is blank, as in a spreadsheet's empty row. A row whose only cell is null
    /// is not empty: it has a missing value.
    pub fn is_empty(&self) -> bool {
        self.fields.values().all(|value| match value {
            Value::Null => self.fields.len() > 1,
            other => cell::is_blank(other),
        })
    }
}

/// Where a row is, for messages. Displays as `file:line`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "OriginFields", into = "OriginFields")]
pub struct Origin {
    /// The file as the user would name it.
    pub file: Arc<str>,
    /// The line on which the row starts, from 1. Where rows have no lines of their own (Parquet,
    /// Arrow, a JSON array on one line), the row's number.
    pub line: u64,
    /// The row's number in a spreadsheet, where cells of several lines make it differ from `line`.
    pub spreadsheet_row: Option<u64>,
}

type OriginFields = (String, u64, Option<u64>);

impl From<OriginFields> for Origin {
    fn from((file, line, spreadsheet_row): OriginFields) -> Self {
        Self {
            file: file.into(),
            line,
            spreadsheet_row,
        }
    }
}

impl From<Origin> for OriginFields {
    fn from(origin: Origin) -> Self {
        (origin.file.to_string(), origin.line, origin.spreadsheet_row)
    }
}

impl Origin {
    /// An origin with no spreadsheet row number.
    pub fn new(file: Arc<str>, line: u64) -> Self {
        Self {
            file,
            line,
            spreadsheet_row: None,
        }
    }

    /// Whether the row is in the metadata file of a `datasets` image folder.
    pub(crate) fn is_in_metadata_file(&self) -> bool {
        (self.file.rsplit('/').next()).is_some_and(|name| name.starts_with("metadata."))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        (self.spreadsheet_row).map_or(Ok(()), |row| write!(f, " (spreadsheet row {row})"))
    }
}
