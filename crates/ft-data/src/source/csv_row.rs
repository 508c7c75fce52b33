//! Parses one record of a CSV or TSV file into named columns.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;
use serde_json::{Map, Value};

use super::csv_header::{CsvHeader, Quotes, csv_reader, filled_width};
use crate::row::cell::same_name;
use crate::row::columns;

/// The quoting rule, for error messages.
pub(super) const QUOTING: &str = "a cell with a quote, separator or line end in it must be in quotes, with its own quotes doubled";

/// How a CSV or TSV file is written, which a spreadsheet also expects of a file made from it.
#[derive(Clone, Copy, Debug, Default)]
pub struct CsvDialect {
    /// The separator, unless it is a tab that the extension `.tsv` implies.
    pub separator: Option<u8>,
    /// Whether the file starts with a byte-order mark.
    pub has_mark: bool,
}

/// What a file's header says about its rows.
pub(super) struct CsvTable {
    separator: u8,
    quotes: Quotes,
    header: StringRecord,
    /// A name for each cell of the header, up to its last filled one.
    names: Vec<String>,
}

impl CsvTable {
    /// The cells in the header, blank ones at its end included.
    pub fn width(&self) -> usize {
        self.header.len()
    }

    /// The record of a row in which every cell is empty.
    pub fn empty_record(&self) -> String {
        match self.names.len() {
            0 | 1 if self.quotes == Quotes::Literal => " \n".into(),
            0 | 1 => "\"\"\n".into(),
            columns => char::from(self.separator).to_string().repeat(columns - 1) + "\n",
        }
    }

    pub fn new(record: &str, form: CsvHeader, needed: &[String]) -> Result<Self> {
        let CsvHeader {
            separator, quotes, ..
        } = form;
        let mut header = StringRecord::new();
        csv_reader(record, separator, quotes).read_record(&mut header)?;
        let name = |(index, cell): (usize, &str)| match cell.trim() {
            "" => format!("Unnamed: {index}"),
            name => name.to_owned(),
        };
        let mut names: Vec<_> = header.iter().enumerate().map(name).collect();
        let mut seen = HashSet::new();
        let is_read = |name: &str| {
            columns::has_meaning(name) || needed.iter().any(|other| same_name(name, other))
        };
        if let Some(twice) = names
            .iter()
            .find(|name| !seen.insert(*name) && is_read(name))
        {
            bail!("the column `{twice}` appears twice in the header; rename one");
        }
        // Any other repeated name is numbered as in pandas, so that no cell is lost.
        let mut seen = HashSet::new();
        for name in &mut names {
            let (written, mut number) = (name.clone(), 0);
            while !seen.insert(name.clone()) {
                number += 1;
                *name = format!("{written}.{number}");
            }
        }
        Ok(Self {
            separator,
            quotes,
            names: names[..filled_width(&header)].to_vec(),
            header,
        })
    }

    /// A reader of the records in `text`, for [`Self::parse`].
    pub fn reader<'a>(&self, text: &'a str) -> (csv::Reader<&'a [u8]>, StringRecord) {
        (
            csv_reader(text, self.separator, self.quotes),
            StringRecord::new(),
        )
    }

    /// Parses the reader's next record, whose raw text is `written`.
    pub fn parse(
        &self,
        (reader, record): &mut (csv::Reader<&[u8]>, StringRecord),
        written: &str,
    ) -> Result<Map<String, Value>> {
        reader.read_record(record)?;
        let columns = self.names.len();
        // Spreadsheets pad rows with empty cells, so extra cells are allowed if they are empty.
        let cells = if record.len() > columns {
            filled_width(record).max(columns)
        } else {
            record.len()
        };
        ensure!(
            cells >= columns,
            "too few cells: {cells}, where the header names {columns} columns"
        );
        ensure!(
            cells == columns,
            "too many cells: {cells}, where the header names {columns}; {QUOTING}"
        );
        let mut names = self.header.iter().take(columns);
        ensure!(
            columns == 1 || !names.all(|name| record.iter().any(|cell| same_name(cell, name))),
            "the header again, as when files are joined; remove this line"
        );
        // Only quotes distinguish empty text from a missing value. The CSV reader drops them, so
        // they are looked up in the raw text.
        let mut at = 0;
        let value = |cell: &str| {
            let is_quoted =
                self.quotes != Quotes::Literal && written.as_bytes().get(at) == Some(&b'"');
            let quotes = if is_quoted {
                2 + memchr::memchr_iter(b'"', cell.as_bytes()).count()
            } else {
                0
            };
            at += cell.len() + quotes + 1;
            if cell.is_empty() && !is_quoted {
                Value::Null
            } else {
                cell.into()
            }
        };
        Ok(self
            .names
            .iter()
            .cloned()
            .zip(record.iter().map(value))
            .collect())
    }
}
