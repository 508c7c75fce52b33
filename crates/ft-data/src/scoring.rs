//! Tokenises rows without labels for a classifier or a reward model, as its training did.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::format::{ColumnMapping, ColumnSources, TaskPurpose, TaskReader};
use crate::image::{CheckedImages, Prompt, attach_images};
use crate::ingest::{Labeller, TaskLabeller};
use crate::limits::{LengthLimit, PromptTooLong};
use crate::memory::TaskBudget;
use crate::row::{Fields, Row, cell};
use crate::settings::{DataConfig, DataSettings};
use crate::task::DataTask;
use crate::tokenizer::Tokenizer;

/// A sequence for a score head.
pub struct ScoredInput {
    pub prompt: Prompt,
    /// The index of the token whose hidden state is scored.
    pub pooled: usize,
    /// Whether the text was cut to `max_length`, as a classifier's is in training.
    pub is_truncated: bool,
}

/// Builds a score head's inputs for the rows of one file.
pub struct ScoringPrompter<'t> {
    reader: TaskReader,
    labeller: TaskLabeller<'t>,
    settings: DataSettings,
    /// The column that the lines of a text file stand for.
    line_column: Option<String>,
    budget: TaskBudget,
}

impl<'t> ScoringPrompter<'t> {
    /// A prompter for the rows that start with `first`, for a model that reads `context` tokens and
    /// was trained with `config`.
    pub fn new(
        first: &Row,
        config: &DataConfig,
        tokenizer: &'t Tokenizer,
        context: usize,
    ) -> Result<Self> {
        let (task, data) = (config.task, &config.data);
        ensure!(
            task.pools(),
            "trainer={} makes no score head",
            task.trainer()
        );
        let purpose = TaskPurpose {
            task,
            problem_type: None,
            is_scoring: true,
        };
        let is_lines = first.fields.keys().eq(["text"]);
        let open = |sources: &ColumnSources| {
            let mapping = mapping_for(sources, &first.fields, data)?;
            let mut columns = mapping.columns();
            if mapping.targets().next().is_none() {
                columns.push(data.dataset_text_field.clone());
            }
            let line_column = columns.pop().filter(|_| is_lines && columns.is_empty());
            let mut first = first.clone();
            name_line(&mut first.fields, &line_column);
            let reader = TaskReader::new(first, mapping, purpose, data, tokenizer)?;
            anyhow::Ok((reader, line_column))
        };
        // Where training only renamed its columns, rows that have the usual names lose nothing.
        let mut mappings = config.column_mappings()?;
        let renames = |it| mapping_for(it, &first.fields, data).is_ok_and(|it| it.only_renames());
        if mappings.iter().all(renames) {
            mappings.push(ColumnSources::new());
        }
        let opened = mappings
            .iter()
            .map(open)
            .reduce(|first, later| first.or_else(|error| later.or(Err(error))));
        let (reader, line_column) = opened.context("there is no column mapping")??;
        let length = match task {
            DataTask::Classification => data.max_length.unwrap_or(context),
            // Training leaves a longer text out, and never cuts one.
            _ => context,
        };
        let keep = data.truncation_mode;
        Ok(Self {
            reader,
            labeller: TaskLabeller {
                task,
                tokenizer,
                limit: LengthLimit { length, keep },
                pad_id: tokenizer.pad_id(config.task_options.pad_token.as_deref())?,
            },
            settings: data.clone(),
            line_column,
            budget: TaskBudget::new(config.max_memory),
        })
    }

    /// Whether each row is a pair, and so gives two inputs.
    pub fn has_pairs(&self) -> bool {
        self.reader.has_pairs()
    }

    /// The row's input or, for a reward model's pair, the chosen input and the rejected one. `locate`
    /// resolves the path of an image that the row names.
    pub fn inputs(
        &self,
        mut fields: Fields,
        locate: &dyn Fn(&Path) -> Result<PathBuf>,
    ) -> Result<Vec<ScoredInput>> {
        name_line(&mut fields, &self.line_column);
        let row = self.reader.read(fields, &[])?;
        let TaskLabeller {
            tokenizer, limit, ..
        } = self.labeller;
        let (layout, mut images) = (tokenizer.layout().ok(), row.attachment.images);
        let (layout, settings) = (layout.as_ref(), &self.settings);
        let mut labeller =
            Labeller::new(tokenizer, layout, settings, usize::MAX, limit, &self.budget);
        let sequences = (self.labeller).tokenise(&mut labeller, row.input, images.len())?;
        let mut checked = CheckedImages::default();
        for (image, layout) in images.iter_mut().zip(layout.iter().cycle()) {
            checked = checked.then(image.check(locate, layout.processor, false)?);
        }
        let examples = (self.labeller).truncate(&labeller, sequences, &checked.tilings)?;
        if let Some(longest) = examples.iter().map(|it| it.full_len).max()
            && examples.iter().any(|it| it.kept == 0)
        {
            PromptTooLong::check(longest, limit.length, "tokens")?;
        }
        let inputs = examples.into_iter().map(|example| {
            let ids = Vec::from_iter(example.tokens.iter().map(|token| token.id()));
            let pooled = (example.tokens.iter().position(|token| token.has_loss())).unwrap_or(0);
            let prompt = match layout.filter(|_| !images.is_empty()) {
                Some(it) => attach_images(it.processor, ids, &images, &example.placed, pooled)?,
                None => ids.into(),
            };
            Ok(ScoredInput {
                prompt,
                pooled,
                is_truncated: example.kept < example.full_len,
            })
        });
        inputs.collect()
    }
}

/// The mapping without its labels, and without a pair's answers if the row has only one answer.
fn mapping_for(
    sources: &ColumnSources,
    row: &Fields,
    data: &DataSettings,
) -> Result<ColumnMapping> {
    let compile = |sources: &ColumnSources| ColumnMapping::new(sources, None, data.template_date);
    let without = |targets: &[&str]| {
        let mut sources = sources.clone();
        sources.retain(|target, _| !cell::is_among(targets, target));
        compile(&sources)
    };
    let whole = without(&["label", "labels", "margin"])?;
    match whole
        .columns()
        .iter()
        .all(|it| row.keys().any(|key| cell::same_name(key, it)))
    {
        true => Ok(whole),
        false => without(&["label", "labels", "margin", "chosen", "rejected"]),
    }
}

fn name_line(fields: &mut Fields, column: &Option<String>) {
    if let Some(column) = column
        && let Some(line) = fields.shift_remove("text")
    {
        fields.insert(column.clone(), line);
    }
}
