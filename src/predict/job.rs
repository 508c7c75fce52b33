//! Answers a file from its first row to its last, or from where an earlier run stopped.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::columns::Survey;
use super::fingerprint::Fingerprint;
use super::input::{self, Input, InputRow};
use super::output::OutputClaim;
use super::pipeline;
use super::tally::Tally;
use super::task::{Answer, Task};
use super::trained::Prompting;
use crate::config::Settings;
use crate::generate::Generator;
use ft_config::BadConfig;
use ft_data::source::{DataSource, Row};

/// The files of `ft generate --input`.
#[derive(Serialize, Deserialize)]
pub(crate) struct FileJob {
    pub input: Input,
    /// Without a file, the rows are printed as JSON Lines.
    pub output: Option<PathBuf>,
    pub overwrite: bool,
}

impl FileJob {
    /// Answers the rows. The files are checked before `load` loads the model. `print` writes a line to
    /// standard output.
    pub fn run(
        &self,
        (settings, task, prompting): (&Settings, &Task, &Prompting),
        load: impl FnOnce() -> Result<Generator>,
        print: impl Fn(&str) -> Result<()>,
    ) -> Result<()> {
        let skips = settings.data.skip_bad_rows;
        let source = (prompting.rules.columns()).and_then(|it| self.input.open(settings, it));
        let source = source.map_err(mark_unless_outage)?;
        let Survey {
            rows: total,
            first,
            samples,
            columns,
        } = Survey::of(&source, &task.example(), skips)?;
        let (prompting, is_in_doubt) = prompting.for_rows(&samples, settings)?;
        let claim = self.claim(&source, || Fingerprint::new(settings, task, &prompting))?;
        let first = first.with_context(|| format!("{} has no rows to answer", self.input.name()));
        let first = first.map_err(BadConfig::mark)?;
        if !(claim.as_ref()).is_some_and(|it| it.format.is_columnar() && columns.schema.is_some()) {
            for name in &columns.binary_only {
                log::warn!(
                    "the column `{name}` has values that only .parquet and .arrow output keep"
                );
            }
        }

        let mut generator = load()?;
        let model = generator.models()[0].clone();
        let prompter = prompting.prompter(&first, settings, &model)?;
        prompting.log_columns(&prompter.columns_read(&samples), is_in_doubt);
        drop(samples);
        let mut output = claim.map(|claim| claim.open(&columns)).transpose()?;
        let mut tally = Tally::new(total, output.is_some() || !io::stdout().is_terminal());
        let mut rows = input::rows(&source).peekable();
        if let Some(output) = &mut output {
            while !matches!(rows.peek(), Some(Err(_)))
                && let next = rows.peek().and_then(|read| read.as_ref().ok())
                && let Some(answer) = output.earlier_answer(next.map(|(row, _)| row))?
                && let Some(Ok((row, _))) = rows.next()
            {
                output.rewrite(row, &answer)?;
                tally.add(&answer, 0);
            }
            output.flush()?;
        }
        tally.resume();

        let ask = |row: &InputRow, parsed: Row| {
            let locate = &|path: &Path| row.chunk.locate(path);
            Ok(if parsed.is_empty() {
                Vec::new()
            } else if task.choices.is_empty() {
                let seed = xxh3_64_with_seed(&row.number.to_le_bytes(), task.params.seed);
                vec![task.request(prompter.prompt(parsed.fields, locate)?, seed)]
            } else {
                Task::scoring(prompter.answered(&parsed.fields, &task.choices, locate)?)
            })
        };
        pipeline::run(&mut generator, rows, ask, settings, |finished| {
            for (row, results) in finished {
                let (answer, tokens) = match results {
                    Ok(results) if results.is_empty() => (Answer::default(), 0),
                    Ok(results) => (
                        task.answer(&results, &model.tokenizer)?,
                        results[0].tokens.len(),
                    ),
                    Err(error) if skips => {
                        tally.skip(&error);
                        (Answer::default(), 0)
                    }
                    Err(error) => return Err(self.bad_row(error, tally.rows)),
                };
                match &mut output {
                    Some(output) => output.write(row, &answer)?,
                    None => print(&columns.json(&columns.joined(row.cells, &answer.cells)?))?,
                }
                tally.add(&answer, tokens);
            }
            tally.show();
            output.as_mut().map_or(Ok(()), |output| output.flush())
        })?;

        let formulas = output.map(|output| output.finish()).transpose()?;
        let place = self.output.as_ref().map(|it| format!(": {}", it.display()));
        tally.close(&place.unwrap_or_default());
        if let Some(cells @ 1..) = formulas {
            log::info!(
                "{cells} cells start with an added ', so that a spreadsheet runs no formula"
            );
        }
        Ok(())
    }

    fn claim(
        &self,
        source: &DataSource,
        fingerprint: impl FnOnce() -> Result<Fingerprint>,
    ) -> Result<Option<OutputClaim>> {
        let Some(path) = &self.output else {
            return Ok(None);
        };
        let claim = OutputClaim::new(path, self.overwrite, source, fingerprint()?);
        claim.map(Some).map_err(BadConfig::mark)
    }

    fn bad_row(&self, error: anyhow::Error, answered: u64) -> anyhow::Error {
        let kept = match (&self.output, answered) {
            (None, _) | (_, 0) => String::new(),
            _ => format!(
                ". The {answered} rows before it are kept, and the command goes on from there"
            ),
        };
        BadConfig::mark(anyhow!(
            "{error:#}. Fix the row, or add skip_bad_rows=true{kept}"
        ))
    }
}

/// Marks an error as one that would recur, unless it is the Hub that is down.
fn mark_unless_outage(error: anyhow::Error) -> anyhow::Error {
    match error.chain().any(ft_hub::is_outage) {
        true => error,
        false => BadConfig::mark(error),
    }
}
