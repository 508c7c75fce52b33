//! Takes one row from its cells to its stored examples, for SFT, a task with labels or sampling.
//!
//! That happens in two steps, since the images of many rows are checked together in between.

use std::fmt;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::labeller::Labeller;
use super::prompt_labeller::{PromptLabeller, numbers_read_as_text};
use super::task_labeller::{Sequence, TaskLabeller, are_identical, prompt_length, shared_prefix};
use crate::format::{
    Attachment, Record, RolloutPrompt, RolloutReader, RowReader, TaskInput, TaskReader,
};
use crate::image::CheckedImages;
use crate::limits::LengthLimit;
use crate::reward_row::{RewardColumns, RewardRow};
use crate::row::{Fields, Origin};
use crate::row_note::{RowLabel, RowNote};
use crate::source::Chunk;
use crate::store::RowBlock;

/// Reads and labels the rows of one data set.
pub enum RowTokeniser<'t> {
    Sft(RowReader, LengthLimit),
    Task(TaskReader, TaskLabeller<'t>),
    Prompts(RolloutReader<'t>, PromptLabeller<'t>),
}

/// A row whose images are not yet checked or placed.
pub struct PendingRow {
    sequences: Vec<Sequence>,
    /// The label and the hash of the prompt.
    label: Option<(RowLabel, u64)>,
    pub attachment: Attachment,
    pub warnings: Vec<String>,
    pub is_chat: bool,
    pub columns: RewardColumns,
}

impl RowTokeniser<'_> {
    /// The limit past which a row need not be tokenised.
    pub fn reading_limit(&self) -> LengthLimit {
        match self {
            Self::Sft(_, limit) => *limit,
            Self::Task(_, labeller) => labeller.reading_limit(),
            Self::Prompts(_, labeller) => labeller.limit,
        }
    }

    /// The names of the classes, if the label column of the chunk's file is a `ClassLabel`.
    pub fn class_names(&self, chunk: &Chunk) -> Vec<String> {
        match self {
            Self::Task(reader, _) => reader.label_source().and_then(|it| chunk.class_names(it)),
            Self::Sft(..) | Self::Prompts(..) => None,
        }
        .unwrap_or_default()
    }

    /// Tokenises the `fields` of the row at `index` in `chunk`.
    pub fn tokenise(
        &self,
        fields: Fields,
        (chunk, index): (&Chunk, usize),
        classes: &[String],
        labeller: &mut Labeller,
    ) -> Result<PendingRow> {
        let is_chat = |record: &Record| matches!(record, Record::Chat { .. });
        let mut row = match self {
            Self::Sft(reader, _) => {
                let row = reader.read(fields)?;
                PendingRow {
                    is_chat: is_chat(&row.record),
                    sequences: vec![
                        labeller
                            .label(row.record, row.attachment.images.len())?
                            .into(),
                    ],
                    label: None,
                    columns: RewardColumns::default(),
                    attachment: row.attachment,
                    warnings: row.warnings,
                }
            }
            Self::Task(reader, task) => {
                let row = reader.read(fields, classes)?;
                PendingRow {
                    is_chat: matches!(&row.input, TaskInput::Records(it) if is_chat(&it[0])),
                    sequences: task.tokenise(labeller, row.input, row.attachment.images.len())?,
                    label: row.label.zip(Some(row.prompt_hash)),
                    columns: RewardColumns::default(),
                    attachment: row.attachment,
                    warnings: row.warnings,
                }
            }
            Self::Prompts(reader, prompts) => {
                let numbers = numbers_read_as_text(&fields, chunk, index);
                let row = reader.read(fields, numbers)?;
                let is_untyped = chunk.csv_dialect().is_some();
                let json = serde_json::to_string(&row.columns)?;
                PendingRow {
                    is_chat: matches!(row.prompt, RolloutPrompt::Chat(_)),
                    sequences: vec![
                        prompts
                            .tokenise(labeller, row.prompt, row.images.len())?
                            .into(),
                    ],
                    label: None,
                    columns: RewardColumns::of(&row.columns, chunk.csv_dialect()),
                    attachment: Attachment {
                        images: row.images,
                        answers: Vec::new(),
                        row: Some(RewardRow { json, is_untyped }),
                    },
                    warnings: row.warnings,
                }
            }
        };
        row.warnings.extend(labeller.warning.take());
        Ok(row)
    }

    /// Places the row's `images`, truncates it and adds it to `block`.
    pub fn store(
        &self,
        mut row: PendingRow,
        images: CheckedImages,
        origin: Origin,
        labeller: &Labeller,
        block: &mut RowBlock,
    ) -> Result<()> {
        let spreadsheet_row = origin.spreadsheet_row.and_then(|it| it.try_into().ok());
        if let (Self::Prompts(_, prompts), Some(columns)) = (self, &row.attachment.row) {
            let tokens = row.sequences.remove(0).into_tokens();
            let prompt_hash = xxh3_64_with_seed(bytemuck::cast_slice(&tokens), images.hash);
            // A resumed run must have the same rewards, so the columns are part of the fingerprint.
            let hash = xxh3_64_with_seed(columns.json.as_bytes(), images.hash);
            let example = prompts.place(labeller, tokens, images.tilings)?;
            let note = RowNote {
                label: RowLabel::Prompt,
                prompt_hash,
                prompt_lengths: [example.kept as u32; 2],
                stored_lengths: [example.kept as u32; 2],
                shared_prefix: 0,
                spreadsheet_row,
            };
            return block.push_labelled(&[example], note, &row.attachment, hash, origin);
        }
        let (Self::Task(_, task), Some((label, prompt_hash))) = (self, row.label) else {
            let tokens = row.sequences.remove(0).into_tokens();
            let (tokens, placed) = labeller.place(tokens, images.tilings)?;
            let limit = self.reading_limit();
            return block.push(
                &tokens,
                &placed,
                &row.attachment,
                images.hash,
                limit,
                origin,
            );
        };
        let are_same = are_identical(&row.sequences);
        let examples = task.truncate(labeller, row.sequences, &images.tilings)?;
        task.check_differ(&examples, are_same)?;
        let sides = [&examples[0], &examples[examples.len() - 1]];
        let [first, last] = sides.map(|it| &it.tokens[..it.kept]);
        let note = RowNote {
            prompt_hash: xxh3_64_with_seed(&prompt_hash.to_le_bytes(), images.hash),
            prompt_lengths: sides.map(|it| prompt_length(&it.tokens) as u32),
            stored_lengths: sides.map(|it| it.tokens.len() as u32),
            shared_prefix: match label {
                RowLabel::Pair { .. } => shared_prefix(first, last).min(prompt_length(last)) as u32,
                _ => 0,
            },
            spreadsheet_row,
            label,
        };
        block.push_labelled(&examples, note, &row.attachment, images.hash, origin)
    }
}

impl fmt::Display for RowTokeniser<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sft(reader, _) => reader.fmt(f),
            Self::Task(reader, _) => reader.fmt(f),
            Self::Prompts(reader, _) => reader.fmt(f),
        }
    }
}
