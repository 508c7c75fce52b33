//! Answers a file from its first row to its last, or from where an earlier run stopped.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::columns::Survey;
use super::fingerprint::Fingerprint;
use super::input::{self, Input, InputRow};
use super::output::OutputClaim;
use super::pipeline;
use super::score_cells::score_cells;
use super::scoring::RowScoring;
use super::sink::AnswerSink;
use super::task::{Answer, Task};
use super::trained::Prompting;
use crate::config::Settings;
use crate::engine::held_out_rows_at_once;
use crate::generate::{Generator, Scorer};
use ft_config::BadConfig;
use ft_data::ScoredInput;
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
        let mut survey = Survey::of(&source, skips)?;
        survey.columns.add_answer(&task.example());
        let (prompting, is_in_doubt) = prompting.for_rows(&survey.samples, settings)?;
        let claim = self.claim(&source, || Fingerprint::new(settings, task, &prompting))?;
        let first = self.first_row(&survey)?;

        let mut generator = load()?;
        let model = generator.models()[0].clone();
        let prompter = prompting.prompter(first, settings, &model)?;
        prompting.log_columns(&prompter.columns_read(&survey.samples), is_in_doubt);
        drop(survey.samples);
        let mut sink = AnswerSink::open(claim, (&survey.columns, survey.rows), &print, skips)?;
        let mut rows = input::rows(&source).peekable();
        sink.resume(&mut rows)?;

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
                let answer = match results {
                    Ok(results) if results.is_empty() => Ok((Answer::default(), 0)),
                    Ok(results) => Ok((
                        task.answer(&results, &model.tokenizer)?,
                        results[0].tokens.len(),
                    )),
                    Err(error) => Err(error),
                };
                sink.take(row, answer)?;
            }
            sink.flush()
        })?;
        sink.close(self.output.as_deref())
    }

    /// As [`run`](Self::run), with a reward model or a classifier.
    pub fn score(
        &self,
        (settings, task, prompting): (&Settings, &Task, &Prompting),
        mut scorer: Scorer,
        print: impl Fn(&str) -> Result<()>,
    ) -> Result<()> {
        let (skips, model) = (settings.data.skip_bad_rows, scorer.model().clone());
        let source = (self.input.open(settings, Vec::new())).map_err(mark_unless_outage)?;
        let mut survey = Survey::of(&source, skips)?;
        let scoring = RowScoring::new(self.first_row(&survey)?, (settings, prompting), &model);
        let scoring = scoring.map_err(BadConfig::mark)?;
        let cells = |outputs: &[Vec<f32>]| score_cells(&model.head, outputs, task.logprobs);
        let example = vec![vec![0.5; model.head.names.len()]; 1 + usize::from(scoring.has_pairs())];
        survey.columns.add_answer(&cells(&example));
        let fingerprint =
            || Ok(Fingerprint::new(settings, task, prompting)?.with_truncation(settings));
        let claim = self.claim(&source, fingerprint)?;
        let mut sink = AnswerSink::open(claim, (&survey.columns, survey.rows), &print, skips)?;
        let (mut rows, mut truncated) = (input::rows(&source).peekable(), 0);
        sink.resume(&mut rows)?;

        let at_once = held_out_rows_at_once(matches!(model.tokenizer.processor(), Ok(Some(_))));
        while rows.peek().is_some() {
            let (mut held, mut groups) = (Vec::new(), Vec::new());
            for read in rows.by_ref().take(at_once) {
                let (row, parsed) = read?;
                let inputs = parsed.and_then(|parsed| match parsed.is_empty() {
                    true => Ok(Vec::new()),
                    false => (scoring.inputs(parsed.fields, &|path| row.chunk.locate(path)))
                        .context(parsed.origin),
                });
                let sizes = inputs.map(|inputs| {
                    let tokens = |it: &ScoredInput| it.prompt.input_ids.len();
                    let sizes = (inputs.len(), inputs.iter().map(tokens).sum::<usize>());
                    truncated += usize::from(inputs.iter().any(|it| it.is_truncated));
                    groups.push(inputs);
                    sizes
                });
                held.push((row, sizes));
            }
            let mut outputs = scorer.score(groups)?.into_iter();
            for (row, sizes) in held {
                let answer = sizes.map(|(inputs, tokens)| {
                    let mut answer = Answer::default();
                    if inputs > 0 {
                        answer.cells = cells(&Vec::from_iter(outputs.by_ref().take(inputs)));
                    }
                    (answer, tokens)
                });
                sink.take(row, answer)?;
            }
            sink.flush()?;
        }
        if truncated > 0 {
            log::warn!("{truncated} texts were cut to max_length, as in training");
        }
        sink.close(self.output.as_deref())
    }

    fn first_row<'s>(&self, survey: &'s Survey) -> Result<&'s Row> {
        let first = survey.first.as_ref();
        (first.with_context(|| format!("{} has no rows to answer", self.input.name())))
            .map_err(BadConfig::mark)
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
}

/// Marks an error as one that would recur, unless it is the Hub that is down.
fn mark_unless_outage(error: anyhow::Error) -> anyhow::Error {
    match error.chain().any(ft_hub::is_outage) {
        true => error,
        false => BadConfig::mark(error),
    }
}
