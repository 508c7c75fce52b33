//! The single pass over a data set, which checks and tokenises its rows on every core.

mod bad_rows;
mod chunks;
mod labeller;
pub mod mixture;
mod parallel;
mod prompt_labeller;
mod row_tokeniser;
mod sharing;
mod task_labeller;

use std::collections::BTreeSet;
use std::iter;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::counts::AffectedRows;
use crate::format::{ColumnMapping, RolloutReader, RowReader, TaskPurpose, TaskReader};
use crate::image::{ImageLayout, Processor};
use crate::limits::LengthLimit;
use crate::memory::TaskBudget;
use crate::reward_row::RewardColumns;
use crate::row::Row;
use crate::settings::DataSettings;
use crate::source::{Chunk, DataSource, SourceSpec};
use crate::store::RowBlock;
use crate::task::TaskOptions;
use crate::tokenizer::Tokenizer;
pub use bad_rows::BadRows;
use chunks::{ChunkTokeniser, ImageCheck, ReadReport, Tokenised, admit};
pub use labeller::Labeller;
pub use mixture::MixtureMember;
pub use parallel::map_in_order;
use prompt_labeller::PromptLabeller;
use row_tokeniser::RowTokeniser;
pub use sharing::Sharing;
pub use task_labeller::TaskLabeller;

/// How many more chunks, of about 1 MB each, are searched for bad rows after the first, so that one
/// error can list several.
const MAX_CHUNKS_PAST_FAULT: usize = 16;
/// If this many rows at the start are all bad, the settings are taken to be at fault.
const MAX_SKIPPED_AT_START: u64 = 1000;
const REPORT_EVERY: Duration = Duration::from_secs(10);

/// The state for reading the data sets of one run.
pub struct Ingest<'a> {
    pub settings: &'a DataSettings,
    /// What the rows are for and the id that pooling passes over, unless they are for SFT.
    pub task: Option<(TaskPurpose, Option<u32>)>,
    /// The settings of the prompts, if the rows are prompts to sample from.
    pub prompts: Option<&'a TaskOptions>,
    pub tokenizer: &'a Tokenizer,
    pub layout: Option<&'a ImageLayout<'a>>,
    /// The image processor of `layout`, limited to the run's `max_memory`.
    pub processor: Option<&'a Processor>,
    pub vocabulary: usize,
    /// The memory for rows that are being read.
    pub budget: &'a TaskBudget,
    /// The ranks that divide the work, if there are several.
    pub sharing: Option<&'a Sharing<'a>>,
    /// Whether any data set read so far has a chat.
    pub has_chats: bool,
    /// The classes that the files read so far declare, in order.
    pub class_names: Vec<String>,
    /// The columns of the prompts read so far.
    pub columns: RewardColumns,
    /// The most memory that decoding any one image read so far takes.
    pub decoding_bytes: usize,
}

impl Ingest<'_> {
    /// Passes the tokenised rows of `spec` to `keep` in order, and returns the rows that
    /// `skip_bad_rows` left out.
    pub fn read(
        &mut self,
        spec: &SourceSpec,
        mapping: ColumnMapping,
        limit: LengthLimit,
        mut keep: impl FnMut(RowBlock) -> Result<()>,
    ) -> Result<AffectedRows> {
        let budget = self.budget;
        let source = match self.sharing {
            Some(_) => DataSource::find(spec)?,
            None => DataSource::resolve(spec)?,
        };
        let mut chunks = source.chunks().map(|chunk| admit(chunk?, budget));
        let (tokenizer, layout, settings, vocabulary) =
            (self.tokenizer, self.layout, self.settings, self.vocabulary);
        let new_reader = |row| {
            if let Some(options) = self.prompts {
                let reader = RolloutReader::new(row, mapping.clone(), options, tokenizer)?;
                return Ok(RowTokeniser::Prompts(
                    reader,
                    PromptLabeller { tokenizer, limit },
                ));
            }
            let Some((purpose, pad_id)) = self.task else {
                let reader = RowReader::new(row, mapping.clone(), settings, tokenizer)?;
                return Ok(RowTokeniser::Sft(reader, limit));
            };
            let reader = TaskReader::new(row, mapping.clone(), purpose, settings, tokenizer)?;
            let labeller = TaskLabeller {
                task: purpose.task,
                tokenizer,
                limit,
                pad_id,
            };
            Ok(RowTokeniser::Task(reader, labeller))
        };
        let FirstRow {
            reader,
            chunk: first_chunk,
            mut report,
        } = FirstRow::find(spec, &mut chunks, settings, new_reader)?;
        let (skips, limit) = (settings.skip_bad_rows, reader.reading_limit());
        let tokeniser = ChunkTokeniser {
            reader: &reader,
            new_labeller: &|| Labeller::new(tokenizer, layout, settings, vocabulary, limit, budget),
            check: ImageCheck {
                processor: self.processor,
                decodes: skips,
            },
            budget,
        };
        let shares = self
            .sharing
            .map(|it| it.tokenise(&source, &first_chunk, &tokeniser, skips));
        let (mut rows, mut chunks_past_fault) = (0, 0);
        let mut reported = Instant::now();
        let mut consume = |tokenised: Result<Tokenised>| {
            let (block, later) = tokenised.map_err(|error| report.bad.before(error))?;
            if !skips && report.bad.count() > 0 {
                chunks_past_fault += 1;
                if report.bad.is_full() || chunks_past_fault > MAX_CHUNKS_PAST_FAULT {
                    return Err(report.bad.refuse(rows, false));
                }
            }
            report.extend(later);
            if reported.elapsed() > REPORT_EVERY {
                log::info!("{}: {rows} rows so far", spec.name);
                reported = Instant::now();
            }
            rows += block.rows();
            keep(block)
        };
        match shares.transpose()?.flatten() {
            Some(shares) => shares.for_each(&mut consume)?,
            None => tokeniser.all(iter::once(Ok(first_chunk)).chain(chunks), &mut consume)?,
        }
        if report.bad.count() > 0 && (!skips || rows == 0) {
            return Err(report.bad.refuse(rows, true));
        }
        self.has_chats |= report.has_chats;
        self.columns.extend(report.columns);
        let known = BTreeSet::from_iter(self.class_names.clone());
        (self.class_names).extend(
            report
                .class_names
                .into_iter()
                .filter(|it| !known.contains(it)),
        );
        self.decoding_bytes = self.decoding_bytes.max(report.decoding_bytes);
        let blank = match report.empty_rows {
            0 => String::new(),
            count => format!("; blank lines and empty rows passed over: {count}"),
        };
        log::info!(
            "{} ({}): read {reader} from {rows} rows{blank}",
            spec.name,
            spec.split
        );
        for (warning, (count, first)) in report.warnings {
            log::warn!("in {count} of {rows} rows, {warning}; the first is {first}");
        }
        Ok(report.bad.skip(&spec.name, rows))
    }
}

/// The first usable row of a data set, whose columns decide the format of all its rows.
pub struct FirstRow<R> {
    pub reader: R,
    /// The chunk that starts at the first usable row.
    pub chunk: Chunk,
    /// The report on the rows before the first usable one.
    report: ReadReport,
}

impl<R> FirstRow<R> {
    pub fn find(
        spec: &SourceSpec,
        chunks: &mut impl Iterator<Item = Result<Chunk>>,
        settings: &DataSettings,
        new_reader: impl Fn(Row) -> Result<R>,
    ) -> Result<Self> {
        let mut report = ReadReport::default();
        let new_reader = |row: Row| {
            let origin = row.origin.clone();
            new_reader(row).context(origin)
        };
        for chunk in chunks {
            let chunk = chunk.map_err(|error| report.bad.before(error))?;
            report.empty_rows += chunk.blank_rows();
            let mut found = None;
            for (index, row) in chunk.rows().enumerate() {
                if row.as_ref().is_ok_and(Row::is_empty) {
                    report.empty_rows += 1;
                    continue;
                }
                match row.and_then(new_reader) {
                    Ok(reader) => {
                        found = Some((index, reader));
                        break;
                    }
                    Err(error) => report.bad.add(error)?,
                }
                let gives_up = match settings.skip_bad_rows {
                    true => report.bad.count() == MAX_SKIPPED_AT_START,
                    false => report.bad.is_full(),
                };
                if gives_up {
                    return Err(report.bad.refuse(0, false));
                }
            }
            if let Some((index, reader)) = found {
                let rest = index..chunk.row_count();
                let chunk = chunk.select(rest);
                report.empty_rows -= chunk.blank_rows();
                return Ok(Self {
                    reader,
                    chunk,
                    report,
                });
            }
        }
        match report.bad.count() {
            0 => bail!("{} has no rows in the split `{}`", spec.name, spec.split),
            _ => Err(report.bad.refuse(0, true)),
        }
    }
}
