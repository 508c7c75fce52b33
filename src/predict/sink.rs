//! Takes a job's answers in the rows' order, and writes or prints each row with its answer.

use std::io::{self, IsTerminal};
use std::iter::Peekable;
use std::path::Path;

use anyhow::{Error, Result, anyhow};

use super::columns::Columns;
use super::input::{InputRow, ReadRow};
use super::output::{OutputClaim, OutputFile};
use super::tally::Tally;
use super::task::Answer;
use ft_config::BadConfig;

pub(super) struct AnswerSink<'a> {
    columns: &'a Columns,
    output: Option<OutputFile<'a>>,
    /// Writes a line to standard output, if there is no file.
    print: &'a dyn Fn(&str) -> Result<()>,
    tally: Tally,
    skips_bad_rows: bool,
}

impl<'a> AnswerSink<'a> {
    /// Opens the output for `total` rows.
    pub fn open(
        claim: Option<OutputClaim>,
        (columns, total): (&'a Columns, u64),
        print: &'a dyn Fn(&str) -> Result<()>,
        skips_bad_rows: bool,
    ) -> Result<Self> {
        if !(claim.as_ref()).is_some_and(|it| it.format.is_columnar() && columns.schema.is_some()) {
            for name in &columns.binary_only {
                log::warn!(
                    "the column `{name}` has values that only .parquet and .arrow output keep"
                );
            }
        }
        let output = claim.map(|claim| claim.open(columns)).transpose()?;
        Ok(Self {
            tally: Tally::new(total, output.is_some() || !io::stdout().is_terminal()),
            columns,
            output,
            print,
            skips_bad_rows,
        })
    }

    /// Takes from `rows` those that an earlier run answered.
    pub fn resume(
        &mut self,
        rows: &mut Peekable<impl Iterator<Item = Result<ReadRow>>>,
    ) -> Result<()> {
        if let Some(output) = &mut self.output {
            while !matches!(rows.peek(), Some(Err(_)))
                && let next = rows.peek().and_then(|read| read.as_ref().ok())
                && let Some(answer) = output.earlier_answer(next.map(|(row, _)| row))?
                && let Some(Ok((row, _))) = rows.next()
            {
                output.rewrite(row, &answer)?;
                self.tally.add(&answer, 0);
            }
            output.flush()?;
        }
        self.tally.resume();
        Ok(())
    }

    /// Takes the next row, with its answer and the number of its tokens, or the reason that it is bad.
    pub fn take(&mut self, row: InputRow, answer: Result<(Answer, usize)>) -> Result<()> {
        let (answer, tokens) = match answer {
            Ok(answer) => answer,
            Err(error) if self.skips_bad_rows => {
                self.tally.skip(&error);
                (Answer::default(), 0)
            }
            Err(error) => return Err(self.bad_row(error)),
        };
        let columns = self.columns;
        match &mut self.output {
            Some(output) => output.write(row, &answer)?,
            None => (self.print)(&columns.json(&columns.joined(row.cells, &answer.cells)?))?,
        }
        self.tally.add(&answer, tokens);
        Ok(())
    }

    /// Shows the progress, and passes the rows so far on to the file.
    pub fn flush(&mut self) -> Result<()> {
        self.tally.show();
        self.output.as_mut().map_or(Ok(()), OutputFile::flush)
    }

    /// Completes the file at `path`, if there is one, and logs what was done.
    pub fn close(self, path: Option<&Path>) -> Result<()> {
        let formulas = self.output.map(OutputFile::finish).transpose()?;
        let place = path.map(|it| format!(": {}", it.display()));
        (self.tally).close(&place.unwrap_or_default(), self.columns.first_added());
        if let Some(cells @ 1..) = formulas {
            log::info!(
                "{cells} cells start with an added ', so that a spreadsheet runs no formula"
            );
        }
        Ok(())
    }

    fn bad_row(&self, error: Error) -> Error {
        let kept = match (&self.output, self.tally.rows) {
            (None, _) | (_, 0) => String::new(),
            (_, answered) => format!(
                ". The {answered} rows before it are kept, and the command goes on from there"
            ),
        };
        BadConfig::mark(anyhow!(
            "{error:#}. Fix the row, or add skip_bad_rows=true{kept}"
        ))
    }
}
