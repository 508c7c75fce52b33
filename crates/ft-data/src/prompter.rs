//! Tokenises the rows of a file as generation prompts, and fixed answers to them as training would.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::format::{OPTIONAL_COLUMNS, PromptReader, PromptRules, Record, RowSamples, TextPrompt};
use crate::image::{ImageSource, Prompt};
use crate::ingest::Labeller;
use crate::limits::LengthLimit;
use crate::memory::TaskBudget;
use crate::row::{Fields, Row, cell};
use crate::settings::{DataSettings, Truncation};
use crate::tokenizer::{Tokenizer, check_bytes};

/// Resolves the path of an image that a row names.
type Locate<'a> = &'a dyn Fn(&Path) -> Result<PathBuf>;

/// Builds the prompts for the rows of one file.
pub struct Prompter<'t> {
    reader: PromptReader,
    tokenizer: &'t Tokenizer,
    context: usize,
    budget: TaskBudget,
}

impl<'t> Prompter<'t> {
    /// A prompter for the rows that start with `first`, for a model that reads `context` tokens.
    /// `style` says what plain text becomes, and gives the text that precedes a reply in a chat.
    pub fn new(
        first: &Row,
        rules: &PromptRules,
        settings: &DataSettings,
        style: (TextPrompt, Option<String>),
        tokenizer: &'t Tokenizer,
        context: usize,
    ) -> Result<Self> {
        Ok(Self {
            reader: PromptReader::new(first, rules, settings, style, tokenizer)?,
            tokenizer,
            context,
            budget: TaskBudget::new(None),
        })
    }

    /// The columns that make the prompts of these rows, each with whether a row may do without it.
    pub fn columns_read(&self, samples: &RowSamples) -> BTreeMap<String, bool> {
        let names = samples.rows().flat_map(|row| self.reader.columns_read(row));
        let entry = |name: String| (name.clone(), cell::is_among(&OPTIONAL_COLUMNS, &name));
        names.map(entry).collect()
    }

    /// The row's prompt, without any answer that the row has.
    pub fn prompt(&self, fields: Fields, locate: Locate) -> Result<Prompt> {
        let (record, images) = self.read(fields, "")?;
        let tokenizer = self.tokenizer;
        let ids = match record {
            Record::Tokens { mut ids, loss_mask } => {
                let end = loss_mask.iter().rposition(|&has_loss| has_loss);
                let start = end.and_then(|end| loss_mask[..end].iter().rposition(|&it| !it));
                ids.truncate(start.map_or(ids.len(), |last| last + 1));
                ids
            }
            Record::Chat { conversation, .. } if tokenizer.has_prefix() => {
                let [prompt, _] = (conversation.into_exchange())
                    .context("PaliGemma answers one prompt, so a chat must be one user's turn")?;
                tokenizer.text_ids(&prompt, images.len())?
            }
            Record::Chat {
                mut conversation, ..
            } => {
                conversation.messages.pop();
                tokenizer.conversation_ids(conversation)?
            }
            Record::Text(prompt) | Record::Completion { prompt, .. } => {
                tokenizer.text_ids(&prompt, images.len())?
            }
        };
        self.with_images(ids, images, locate)
    }

    /// For each of the `choices`, the training example in which it answers the row, up to its stop
    /// token. Also returns the length of the prompt, which is the start that they all share.
    pub fn answered(
        &self,
        fields: &Fields,
        choices: &[String],
        locate: Locate,
    ) -> Result<(Vec<Prompt>, usize)> {
        let layout = self.tokenizer.layout().ok();
        let settings = DataSettings {
            drop_unwritten_reasoning: true,
            drop_unwritten_tools: true,
            ..DataSettings::default()
        };
        let limit = LengthLimit {
            length: usize::MAX,
            keep: Truncation::KeepStart,
        };
        let (tokenizer, layout) = (self.tokenizer, layout.as_ref());
        let mut labeller = Labeller::new(
            tokenizer,
            layout,
            &settings,
            usize::MAX,
            limit,
            &self.budget,
        );
        let stops = tokenizer.stop_tokens();
        let (mut examples, mut start, mut images) = (Vec::new(), usize::MAX, Vec::new());
        for choice in choices {
            let record;
            (record, images) = self.read(fields.clone(), &self.reader.frame(choice))?;
            if let Record::Tokens { .. } = record {
                bail!("a choice cannot follow a row of `input_ids`; give the prompt as text");
            }
            let tokens = labeller.label(record, images.len())?;
            let first = tokens.iter().position(|token| token.has_loss());
            let first = first.with_context(|| format!("the choice `{choice}` has no tokens"))?;
            let mut ids = Vec::from_iter(tokens.iter().map(|token| token.id()));
            let stop = ids[first..].iter().position(|id| stops.contains(id));
            ids.truncate(stop.map_or(ids.len(), |stop| first + stop + 1));
            // A choice may merge with the prompt's last token. All are then scored from that token
            // on, so that their probabilities have the same condition.
            start = start.min(first);
            examples.push(ids);
        }
        let shared = examples.first().context("there are no choices")?[..start].to_vec();
        ensure!(
            start > 0,
            "the prompt is empty; fill it in or remove the row"
        );
        let prompt = self.with_images(shared, images, locate)?;
        let answered = examples.iter().map(|ids| {
            let mut example = prompt.clone();
            example.input_ids.extend(&ids[start..]);
            example
        });
        Ok((answered.collect(), prompt.input_ids.len()))
    }

    /// Reads a row, and refuses a very long one before all of it is tokenised.
    fn read(&self, fields: Fields, answer: &str) -> Result<(Record, Vec<ImageSource>)> {
        let (record, images) = self.reader.read(fields, answer)?;
        check_bytes(&record.text(), self.context)?;
        Ok((record, images))
    }

    fn with_images(
        &self,
        ids: Vec<u32>,
        mut images: Vec<ImageSource>,
        locate: Locate,
    ) -> Result<Prompt> {
        for image in &mut images {
            if let ImageSource::File(path) = image {
                *path = locate(path)?;
            }
        }
        self.tokenizer.prompt_about(ids, images, self.context)
    }
}
