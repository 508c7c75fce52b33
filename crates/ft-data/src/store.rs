//! Stores the tokens of all rows end to end, and their image references in a temporary file.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use serde::de::DeserializeOwned;

use crate::disk::{DiskList, DiskWriter};
use crate::example::Example;
use crate::format::Attachment;
use crate::image::{PlacedImage, Processor, attach_images};
use crate::limits::LengthLimit;
use crate::ranks::{Extent, RankFiles};
use crate::reward_row::RewardColumns;
use crate::row::Origin;
use crate::row_note::{RowLabel, RowNote};
use crate::settings::Truncation;
use crate::task::Label;
pub use crate::token_list::LabelledToken;
use crate::token_list::{TokenList, TokenListWriter, pod_vector};
use crate::truncation::{TruncatedExample, kept_range};

/// A run of stored tokens, and the row that it is from.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TokenSpan {
    pub start: u64,
    pub len: u32,
    file: u32,
    line: u64,
    /// Where the row's serialised [`PlacedImage`]s start, where its [`Attachment`] follows them,
    /// and where that ends. The first two are equal if the row has no images, and all three if it
    /// has no attachment.
    attachment: [u64; 3],
}

impl TokenSpan {
    /// The sub-span that covers `range`, counted from this span's start.
    pub fn part(self, range: Range<u32>) -> Self {
        Self {
            start: self.start + u64::from(range.start),
            len: range.end - range.start,
            ..self
        }
    }
}

/// The tokens of an example, and any tokens of another row that follow them.
pub type ExampleSpans = (TokenSpan, Option<TokenSpan>);

/// A stored row after truncation. A dropped row has an empty span.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowEntry {
    pub span: TokenSpan,
    /// A hash of the kept tokens and their loss mask, seeded with `images_hash`.
    pub hash: u64,
    images_hash: u64,
    /// How many tokens the row had before any were cut off.
    pub full_len: u32,
    /// The number of tokens with a loss, not counting the first token, which nothing predicts.
    pub targets: u32,
}

impl RowEntry {
    /// Truncates the `tokens` at `span` to `limit`. The row is dropped if no token with a loss is
    /// left, unless it is a prompt to sample from, or if none of its images is.
    fn new(
        tokens: &[LabelledToken],
        placed: &[PlacedImage],
        span: TokenSpan,
        limit: LengthLimit,
        images_hash: u64,
        is_prompt: bool,
    ) -> Self {
        let range = kept_range(tokens.len(), placed, limit);
        let (start, kept) = (range.start, &tokens[range]);
        let kept = if is_prompt || kept.iter().any(|token| token.has_loss()) {
            kept
        } else {
            &[]
        };
        Self {
            span: span.part(start as u32..(start + kept.len()) as u32),
            hash: xxhash_rust::xxh3::xxh3_64_with_seed(bytemuck::cast_slice(kept), images_hash),
            images_hash,
            full_len: span.len,
            targets: kept.iter().skip(1).filter(|token| token.has_loss()).count() as u32,
        }
    }

    /// Whether the row had images before it was truncated.
    pub fn had_images(&self) -> bool {
        self.span.attachment[0] != self.span.attachment[1]
    }
}

/// The rows that a worker tokenised from one chunk, to be appended to the store.
#[derive(Default)]
pub struct RowBlock {
    tokens: Vec<LabelledToken>,
    /// Where the tokens are instead, if the ranks have shared the work.
    shared_tokens: Option<Extent>,
    attachments: Vec<u8>,
    entries: Vec<(RowEntry, Arc<str>)>,
    /// A note for each row, if the rows have labels. Such a row may have two entries.
    pub notes: Vec<RowNote>,
}

impl RowBlock {
    pub fn rows(&self) -> u64 {
        match self.notes.len() {
            0 => self.entries.len() as u64,
            rows => rows as u64,
        }
    }

    /// The token ids of all the block's rows, concatenated.
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id()).collect()
    }

    pub fn token_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.tokens)
    }

    /// All that another rank must know of the block's rows, which is everything but their tokens.
    pub fn summary(&self) -> Result<Vec<u8>> {
        let entries = Vec::from_iter(self.entries.iter().map(|(entry, _)| *entry));
        let file = self.entries.first().map_or("", |(_, file)| file);
        let head = serde_json::to_vec(&(file, self.attachments.len(), &self.notes))?;
        Ok([&head, &self.attachments, bytemuck::cast_slice(&entries)].concat())
    }

    /// The block of one file's rows that has this [summary](Self::summary), and its tokens at `tokens`.
    pub fn from_summary(summary: &[u8], tokens: Extent) -> Result<Self> {
        let ((file, attached, notes), rest): ((String, usize, _), _) = split_json(summary)?;
        let (attachments, entries) = rest
            .split_at_checked(attached)
            .context("a summary is cut short")?;
        let file: Arc<str> = file.into();
        Ok(Self {
            tokens: Vec::new(),
            shared_tokens: Some(tokens),
            notes,
            attachments: attachments.into(),
            entries: pod_vector(entries)
                .into_iter()
                .map(|entry| (entry, file.clone()))
                .collect(),
        })
    }

    /// Truncates a row to `limit` and adds it to the block.
    pub fn push(
        &mut self,
        tokens: &[LabelledToken],
        placed: &[PlacedImage],
        attachment: &Attachment,
        images_hash: u64,
        limit: LengthLimit,
        origin: Origin,
    ) -> Result<()> {
        let mut edges = [self.attachments.len(); 3];
        if !attachment.images.is_empty() {
            serde_json::to_writer(&mut self.attachments, placed)?;
        }
        edges[1] = self.attachments.len();
        let is_prompt = attachment.row.is_some();
        if is_prompt || !attachment.images.is_empty() {
            serde_json::to_writer(&mut self.attachments, attachment)?;
        }
        edges[2] = self.attachments.len();
        let whole = TokenSpan {
            start: 0,
            len: tokens.len() as u32,
            file: 0,
            line: origin.line,
            attachment: edges.map(|at| at as u64),
        };
        let mut entry = RowEntry::new(tokens, placed, whole, limit, images_hash, is_prompt);
        let kept = &tokens[entry.span.start as usize..][..entry.span.len as usize];
        entry.span.start = self.tokens.len() as u64;
        self.tokens.extend(kept);
        self.entries.push((entry, origin.file));
        Ok(())
    }

    /// Adds a labelled row, whose examples are truncated already.
    pub fn push_labelled(
        &mut self,
        examples: &[TruncatedExample],
        note: RowNote,
        attachment: &Attachment,
        images_hash: u64,
        origin: Origin,
    ) -> Result<()> {
        for example in examples {
            let (kept, rest) = example.tokens.split_at(example.kept);
            let whole = LengthLimit {
                length: usize::MAX,
                keep: Truncation::KeepStart,
            };
            self.push(
                kept,
                &example.placed,
                attachment,
                images_hash,
                whole,
                origin.clone(),
            )?;
            self.tokens.extend(rest);
            if let Some((entry, _)) = self.entries.last_mut() {
                entry.full_len = example.full_len as u32;
                // The first token counts if it is the one that is pooled.
                if !matches!(note.label, RowLabel::Prompt) {
                    entry.targets = entry.targets.max(entry.span.len.min(1));
                }
            }
        }
        self.notes.push(note);
        Ok(())
    }
}

/// Parses the JSON value at the start of `bytes`, and returns it with the bytes that follow.
pub fn split_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let value = values.next().context("a summary is empty")??;
    Ok((value, &bytes[values.byte_offset()..]))
}

/// Appends blocks of rows to temporary files, which become a [`TokenStore`].
pub struct TokenStoreWriter {
    tokens: TokenListWriter,
    attachments: DiskWriter<u8>,
    entries: DiskWriter<RowEntry>,
    files: Vec<Arc<str>>,
}

impl TokenStoreWriter {
    pub fn new() -> Result<Self> {
        Ok(Self {
            tokens: TokenListWriter::new()?,
            attachments: DiskWriter::new()?,
            entries: DiskWriter::new()?,
            files: Vec::new(),
        })
    }

    pub fn append(&mut self, block: RowBlock) -> Result<()> {
        for (mut entry, file) in block.entries {
            if self.files.last() != Some(&file) {
                self.files.push(file);
            }
            entry.span.start += self.tokens.len();
            entry.span.attachment = entry.span.attachment.map(|at| at + self.attachments.len());
            entry.span.file = self.files.len() as u32 - 1;
            self.entries.extend(&[entry])?;
        }
        self.attachments.extend(&block.attachments)?;
        match block.shared_tokens {
            Some(tokens) => self.tokens.extend_shared(tokens),
            None => self.tokens.extend(&block.tokens)?,
        }
        Ok(())
    }

    /// The store, and an entry for each row in the order of reading.
    pub fn finish(
        self,
        processor: Option<Processor>,
        shared: Option<Arc<RankFiles>>,
    ) -> Result<(TokenStore, DiskList<RowEntry>)> {
        Ok((
            TokenStore {
                tokens: self.tokens.finish(shared)?,
                attachments: self.attachments.finish()?,
                processor,
                files: self.files,
                columns: RewardColumns::default(),
            },
            self.entries.finish()?,
        ))
    }
}

/// The tokenised rows of a run, from which examples are read by their [`TokenSpan`].
pub struct TokenStore {
    tokens: TokenList,
    attachments: DiskList<u8>,
    processor: Option<Processor>,
    files: Vec<Arc<str>>,
    columns: RewardColumns,
}

impl TokenStore {
    /// Sets the columns that the row of every prompt is read with.
    pub fn with_columns(self, columns: RewardColumns) -> Self {
        Self { columns, ..self }
    }

    /// The examples at `spans`. Their images are decoded on every core.
    pub fn examples(&self, spans: Vec<TokenSpan>) -> Vec<Result<Example>> {
        self.joined_examples(spans.into_iter().map(|span| (span, None)).collect())
    }

    /// Like [`Self::examples`], for examples that may have two parts.
    pub fn joined_examples(&self, spans: Vec<ExampleSpans>) -> Vec<Result<Example>> {
        let parts = spans.iter().flat_map(|&(own, other)| [Some(own), other]);
        let mut parts = match self.read(&Vec::from_iter(parts.flatten())) {
            Ok(tokens) => tokens.into_iter(),
            Err(error) => return vec![Err(error)],
        };
        let rows = Vec::from_iter(spans.into_iter().map(|(own, other)| {
            let mut tokens = parts.next().unwrap_or_default();
            tokens.extend(other.and_then(|_| parts.next()).into_iter().flatten());
            (own, tokens)
        }));
        let example = |(span, tokens): (_, Vec<_>)| self.example(span, &tokens);
        match self.attachments.len() {
            0 => rows.into_iter().map(example).collect(),
            _ => rows.into_par_iter().map(example).collect(),
        }
    }

    fn example(&self, span: TokenSpan, tokens: &[LabelledToken]) -> Result<Example> {
        let ids: Vec<u32> = tokens.iter().map(|token| token.id()).collect();
        let loss_mask: Vec<bool> = tokens.iter().map(|token| token.has_loss()).collect();
        let origin = self.origin(span);
        let attached = match span.attachment {
            [_, start, end] if start < end => {
                serde_json::from_slice(&self.attachments.read(start..end)?)?
            }
            _ => Attachment::default(),
        };
        let row = (attached.row).map(|row| self.columns.complete(&row, &attached.images));
        let prompt = match &self.processor {
            Some(processor) if !attached.images.is_empty() => {
                let prefix = loss_mask.iter().take_while(|&&learnt| !learnt).count();
                let placed = self.placed_images(span)?;
                let prompt = attach_images(processor, ids, &attached.images, &placed, prefix);
                prompt.with_context(|| origin.clone())?
            }
            _ => ids.into(),
        };
        Ok(Example {
            input_ids: prompt.input_ids,
            loss_mask,
            images: prompt.images,
            bidirectional: prompt.bidirectional,
            answers: attached.answers,
            label: (row.transpose()?).map_or(Label::None, |row| Label::Prompt(row.into())),
            batch_row: 0,
            id: span.start,
            origin,
        })
    }

    /// Truncates a stored row further, if `limit` is tighter than the limit that it was read with.
    pub fn truncate(&self, entry: RowEntry, limit: LengthLimit) -> Result<RowEntry> {
        if entry.span.len as usize <= limit.length {
            return Ok(entry);
        }
        let shorter = RowEntry::new(
            &self.read(&[entry.span])?[0],
            &self.placed_images(entry.span)?,
            entry.span,
            limit,
            entry.images_hash,
            false,
        );
        Ok(RowEntry {
            full_len: entry.full_len,
            ..shorter
        })
    }

    /// The images that lie within `span`, which starts its row. None is read or decoded.
    pub fn placed_images(&self, span: TokenSpan) -> Result<Vec<PlacedImage>> {
        let [start, end, _] = span.attachment;
        if start == end {
            return Ok(Vec::new());
        }
        let mut placed: Vec<PlacedImage> =
            serde_json::from_slice(&self.attachments.read(start..end)?)?;
        placed.retain(|image| image.tokens.end <= span.len as usize);
        Ok(placed)
    }

    fn read(&self, spans: &[TokenSpan]) -> Result<Vec<Vec<LabelledToken>>> {
        (self.tokens).read(
            spans
                .iter()
                .map(|span| span.start..span.start + u64::from(span.len)),
        )
    }

    pub fn origin(&self, span: TokenSpan) -> Origin {
        Origin::new(self.files[span.file as usize].clone(), span.line)
    }
}
