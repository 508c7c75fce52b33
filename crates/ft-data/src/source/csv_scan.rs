//! Finds where the records of a CSV or TSV file end, and numbers them as a spreadsheet does.
//!
//! The `csv` crate accepts any quoting, so one stray quote would silently swallow the rows after
//! it. The quotes are therefore checked here.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::chunk::{Chunks, RowSyntax, gather};
use super::csv_header::{self, CsvHeader, Quotes, csv_reader};
use super::csv_row::{CsvDialect, CsvTable, QUOTING};
use super::text::{FENCE, RowStart, Scanned, TextReader};
use crate::row::Origin;

const STRAY_QUOTE: &str = "a quote is not closed, or text follows the closing quote";
const UNSKIPPABLE: &str = "Where this row ends cannot be told, so it cannot be skipped";
/// The most white space that is taken for the end of a file.
const TRAILING_BYTES: usize = 1024;

pub(super) struct CsvScanner {
    text: TextReader,
    header: CsvHeader,
    /// The number of cells in the header, or 0 until the header has been read.
    pub width: usize,
    /// The line ends so far that lie inside cells, and so start no row of a spreadsheet.
    inner_line_ends: u64,
    /// What an empty row is read as. Without it, such a row is passed over.
    empty_record: Option<String>,
}

impl CsvScanner {
    /// A scanner of `text`, whose `title` lines have already been consumed.
    pub fn new(text: TextReader, header: CsvHeader, title: &str) -> Self {
        let title = csv_reader(title, header.separator, header.quotes).into_records();
        let line_ends = |record: csv::StringRecord| record.as_slice().matches('\n').count() as u64;
        Self {
            text,
            header,
            width: 0,
            empty_record: None,
            inner_line_ends: title.flatten().map(line_ends).sum(),
        }
    }

    /// Appends the lines of the next record to `out`.
    pub fn next(&mut self, out: &mut String) -> Result<Scanned> {
        let (start, line) = (out.len(), self.text.position.line);
        let mut row = match self.text.read_line(out)? {
            Scanned::Row(row) => row,
            Scanned::Blank => return self.empty_row(line, out, start),
            Scanned::End => return Ok(Scanned::End),
        };
        let mut cells = out[start..].split(char::from(self.header.separator));
        if cells.all(|cell| matches!(cell.trim(), "" | "\"\"")) {
            return self.empty_row(line, out, start);
        }
        row.spreadsheet_row = (self.inner_line_ends > 0).then(|| row.line - self.inner_line_ends);
        if self.header.quotes != Quotes::Literal {
            let inner_line_ends = self.read_quoted(&mut row, out, start)?;
            if inner_line_ends > 0 && self.header.quotes == Quotes::Unknown && self.width > 0 {
                self.check_joined(&row, &out[start..], row.line + inner_line_ends)?;
            }
            self.inner_line_ends += inner_line_ends;
        }
        Ok(Scanned::Row(row))
    }

    /// Decides on a line with no filled cell, which is at `start` in `out`. A spreadsheet of one column
    /// saves an empty row as a blank line, so there a blank line is a row unless it ends the file.
    fn empty_row(&mut self, line: u64, out: &mut String, start: usize) -> Result<Scanned> {
        let Some(record) = &self.empty_record else {
            return Ok(Scanned::Blank);
        };
        let has_cells = out[start..].contains([char::from(self.header.separator), '"']);
        if !has_cells {
            let rest = self.text.peek(TRAILING_BYTES)?;
            if self.width > 1 || rest.len() < TRAILING_BYTES && rest.trim_start().is_empty() {
                return Ok(Scanned::Blank);
            }
        }
        out.replace_range(start.., record);
        Ok(Scanned::row(line, None))
    }

    /// Reads more lines until the quotes of the record at `start` in `out` are closed. Returns the
    /// number of lines added.
    fn read_quoted(&mut self, row: &mut RowStart, out: &mut String, start: usize) -> Result<u64> {
        let CsvHeader {
            separator, spaced, ..
        } = self.header;
        let (mut at, mut cell_start, mut quoted, mut more_lines) = (start, start, false, 0);
        let mut spaces = Vec::new();
        loop {
            let bytes = out.as_bytes();
            let Some(offset) =
                memchr::memchr2(b'"', if quoted { b'"' } else { separator }, &bytes[at..])
            else {
                if !quoted {
                    break;
                }
                at = out.len();
                match self.text.read_line(out)? {
                    Scanned::Row(line) => row.fault = row.fault.take().or(line.fault),
                    Scanned::Blank => {}
                    Scanned::End => bail!(
                        "{}: a quote is never closed; {QUOTING}. {UNSKIPPABLE}",
                        self.origin(row)
                    ),
                }
                more_lines += 1;
                (self.text).check_size(out.len() - start, row.line, "is a quote left open?")?;
                continue;
            };
            at += offset + 1;
            match bytes.get(at) {
                next if bytes[at - 1] == separator => {
                    if spaced && next == Some(&b' ') {
                        spaces.push(at);
                        at += 1;
                    }
                    cell_start = at;
                }
                _ if !quoted => quoted = at - 1 == cell_start,
                Some(b'"') => at += 1,
                Some(&next) if next != separator && next != b'\n' => {
                    ensure!(
                        more_lines == 0 && self.is_whole_row(&bytes[start..]),
                        "{}: {STRAY_QUOTE}; {QUOTING}. {UNSKIPPABLE}",
                        self.origin(row)
                    );
                    row.fault = Some(format!("{STRAY_QUOTE}; {QUOTING}"));
                    return Ok(0);
                }
                _ => quoted = false,
            }
        }
        if !spaces.is_empty() {
            let record = out.split_off(start);
            let kept = record
                .char_indices()
                .filter(|(index, _)| spaces.binary_search(&(start + index)).is_err());
            out.extend(kept.map(|(_, character)| character));
        }
        Ok(more_lines)
    }

    /// Whether a line with a stray quote is a row by itself: its quotes pair up, and no cell is missing.
    fn is_whole_row(&self, line: &[u8]) -> bool {
        let count = |byte| memchr::memchr_iter(byte, line).count();
        count(b'"') % 2 == 0 && count(self.header.separator) + 1 >= self.width
    }

    /// Fails if quotes join the lines up to `last` although each looks like a row. In a TSV file,
    /// such quotes may be literal text.
    fn check_joined(&self, row: &RowStart, record: &str, last: u64) -> Result<()> {
        let (file, line) = (&self.text.position.file, row.line);
        let mut lines = record.lines().filter(|line| !line.trim().is_empty());
        let is_row = |line: &str| line.split('\t').count() == self.width && !line.starts_with('\t');
        ensure!(
            self.width == 1 || !lines.all(is_row),
            "{}: a quote joins lines {line} to {last}, though each looks like a row. If they are \
             rows, {QUOTING}; if they are one row, put the header's names in quotes",
            self.origin(row)
        );
        if self.inner_line_ends == 0 {
            log::info!(
                "{file}: quotes make one row of lines {line} to {last}, and of any others like them"
            );
        }
        Ok(())
    }

    fn origin(&self, row: &RowStart) -> Origin {
        Origin {
            spreadsheet_row: row.spreadsheet_row,
            ..Origin::new(self.text.position.file.clone(), row.line)
        }
    }
}

/// Reads the header of a CSV or TSV file, and cuts the rest into chunks of records.
pub(super) fn chunks(
    mut text: TextReader,
    prefer_tabs: bool,
    needed: &[String],
    keeps_empty_rows: bool,
) -> Result<Chunks> {
    let file = text.position.file.clone();
    let header = csv_header::find(text.peek(csv_header::SAMPLE_BYTES)?, prefer_tabs, needed);
    let title = text.take(header.offset).to_owned();
    text.check_taken()?;
    ensure!(!title.trim().starts_with("```"), "{file}:1: {FENCE}");

    let mut records = CsvScanner::new(text, header, &title);
    let mut record = String::new();
    let line = loop {
        record.clear();
        match records.next(&mut record)? {
            Scanned::Row(RowStart { line, fault, .. }) => match fault {
                Some(fault) => bail!("{file}:{line}: {fault}"),
                None => break line,
            },
            Scanned::Blank => {}
            Scanned::End => return Ok(Box::new(std::iter::empty())),
        }
    };
    if let Some(title) = title.trim().lines().next() {
        log::info!(
            "{file}: the header is on line {line}; what is above it ({title:?}) is not data"
        );
    }
    if header.quotes == Quotes::Literal {
        log::info!("{file}: its cells are not quoted, so quotes in them are text");
    }
    let table = CsvTable::new(&record, header, needed).with_context(|| format!("{file}:{line}"))?;
    records.width = table.width();
    records.empty_record = keeps_empty_rows.then(|| table.empty_record());
    let dialect = CsvDialect {
        separator: Some(header.separator).filter(|&it| !(prefer_tabs && it == b'\t')),
        has_mark: records.text.has_mark == Some(true),
    };
    let syntax = RowSyntax::Table(Arc::new(table), dialect);
    Ok(gather(file, syntax, move |out| records.next(out)))
}
