//! Prepares a run's training and evaluation splits from its settings.

mod classes;
mod duplicates;
mod hold_out;
mod labelled;
mod notes;
mod split;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::counts::Counts;
use crate::dataset::{DataParallelShard, Dataset};
use crate::disk::{DiskList, DiskWriter};
use crate::format::TaskPurpose;
use crate::ingest::{Ingest, MixtureMember, Sharing, mixture};
use crate::labels::KnownLabels;
use crate::limits::{LengthLimit, ModelLimits};
use crate::memory::TaskBudget;
use crate::ranks::Ranks;
use crate::settings::DataConfig;
use crate::shuffle::{Shuffle, ShufflePurpose};
use crate::store::{RowBlock, RowEntry, TokenStore, TokenStoreWriter};
use crate::task::{DataTask, LabelMap};
use crate::tokenizer::Tokenizer;
use crate::tokens::TokenData;
use duplicates::DuplicateCounter;
use labelled::LabelledData;
use notes::RowNotes;
use split::{SplitBuilder, SplitKind};

/// The batches in memory at once: the step's own, two prefetched, and one being read.
const BATCHES_HELD: usize = 4;

const EVERY_ROW: &str = "there is no test split, so every row is evaluated, trained on or not";

/// Which rows to evaluate when the data has no test split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// The rows that training with these settings holds out, or all if it holds none out.
    HeldOut,
    All,
}

/// A run's data, checked and tokenised.
pub struct Data {
    /// The training split.
    pub train: Dataset,
    /// The test split or the held-out rows, if the settings ask for evaluation.
    pub eval: Option<Dataset>,
    /// Whether rows go through the chat template, so that prompts should too.
    pub is_conversational: bool,
    /// A classifier's outputs.
    pub labels: Option<LabelMap>,
    /// The most host memory that decoding images takes at once, in bytes.
    decoding_memory: usize,
}

impl Data {
    /// Reads and tokenises every row once. Unless `skip_bad_rows` is set, bad rows give an error
    /// that lists the first few.
    pub fn prepare(
        settings: &DataConfig,
        tokenizer: &Tokenizer,
        limits: ModelLimits,
    ) -> Result<Self> {
        Self::prepare_on(None, settings, tokenizer, limits)
    }

    /// Like [`Self::prepare`], with the same result, for one of several `ranks`. Each tokenises a
    /// share of the rows, and later sends their tokens to whichever rank has them in a batch.
    pub fn prepare_on(
        ranks: Option<&dyn Ranks>,
        settings: &DataConfig,
        tokenizer: &Tokenizer,
        limits: ModelLimits,
    ) -> Result<Self> {
        if let Some(tokens) = TokenData::find(settings, tokenizer, limits)? {
            let (train, eval) = tokens.splits()?;
            let dataset =
                |kind, rows| SplitBuilder::new(settings, limits, kind).finish_windows(rows);
            return Ok(Self {
                train: dataset(SplitKind::Train, train)?,
                eval: eval
                    .map(|rows| dataset(SplitKind::Eval, rows))
                    .transpose()?,
                is_conversational: false,
                labels: None,
                decoding_memory: 0,
            });
        }
        let members = MixtureMember::for_training(settings)?;
        Self::prepare_as(
            ranks,
            SplitKind::Train,
            members,
            settings,
            tokenizer,
            limits,
        )
    }

    /// The most bytes that a rank takes to decode images and to hold them, in batches of `rows`.
    pub fn image_memory(&self, rows: usize) -> usize {
        let counts = self.train.counts();
        let pixels = |(size, &count): (&[usize; 2], &u64)| size[0] * size[1] * count as usize;
        let all: usize = counts.image_sizes.iter().map(pixels).sum();
        let in_a_row = all.div_ceil(self.train.rows().max(1) as usize);
        let in_a_batch = in_a_row * rows.div_ceil(self.train.dp_shard().size);
        let in_a_batch =
            in_a_batch.max(counts.most_pixels).min(all) * self.train.examples_per_row();
        self.decoding_memory + BATCHES_HELD * in_a_batch * 3 * size_of::<f32>()
    }

    /// Restricts the batches of both splits to the examples of one data-parallel rank.
    pub fn shard(self, shard: DataParallelShard) -> Self {
        Self {
            train: self.train.shard(shard),
            eval: self.eval.map(|eval| eval.shard(shard)),
            ..self
        }
    }

    /// The rows to evaluate, and whether they are chats. If there is a test split, no other is read.
    pub fn for_evaluation(
        ranks: Option<&dyn Ranks>,
        settings: &DataConfig,
        tokenizer: &Tokenizer,
        limits: ModelLimits,
        rows: Rows,
    ) -> Result<(Dataset, bool)> {
        if let Some(tokens) = TokenData::find(settings, tokenizer, limits)? {
            let held_out = match tokens.test()? {
                None if rows == Rows::HeldOut => tokens.splits()?.1,
                test => test,
            };
            let windows = held_out.map_or_else(
                || {
                    log::info!("{EVERY_ROW}");
                    tokens.train()
                },
                Ok,
            )?;
            let split = SplitBuilder::new(settings, limits, SplitKind::Eval);
            return Ok((split.finish_windows(windows)?, false));
        }
        let (kind, members) = match MixtureMember::for_evaluation(settings)? {
            test if !test.is_empty() => (SplitKind::Eval, test),
            _ if rows == Rows::HeldOut && settings.evaluates => {
                (SplitKind::Train, MixtureMember::for_training(settings)?)
            }
            _ => {
                log::info!("{EVERY_ROW}");
                (SplitKind::Eval, MixtureMember::for_training(settings)?)
            }
        };
        let data = Self::prepare_as(ranks, kind, members, settings, tokenizer, limits)?;
        Ok((data.eval.unwrap_or(data.train), data.is_conversational))
    }

    /// Reads `members` into the `train` field. The result has an `eval` split only if `kind` is
    /// `Train`.
    fn prepare_as(
        ranks: Option<&dyn Ranks>,
        kind: SplitKind,
        members: Vec<MixtureMember>,
        settings: &DataConfig,
        tokenizer: &Tokenizer,
        limits: ModelLimits,
    ) -> Result<Self> {
        let (data, task) = (&settings.data, settings.task);
        let has_labels = task != DataTask::LanguageModeling;
        ensure!(
            !task.pools() || !tokenizer.has_prefix(),
            "trainer={} does not support PaliGemma, which has no form with a score head; use another \
             vision-language model",
            task.trainer()
        );
        let known = KnownLabels {
            problem_type: settings.task_options.problem_type,
            saved: (tokenizer.saved_labels()).filter(|_| task == DataTask::Classification),
            declared: &[],
        };
        let purpose = TaskPurpose {
            task,
            problem_type: known.fixed_problem()?,
            is_scoring: false,
        };
        let pad_token = settings.task_options.pad_token.as_deref();
        let pad_id = tokenizer.pad_id(pad_token.filter(|_| task.pools()))?;
        // A processor that failed to load is reported at the first row with an image, so that
        // text-only data still works.
        let layout = tokenizer.layout().ok();
        let processor = (layout.as_ref()).map(|it| it.processor.within(settings.max_memory));
        let processor = processor.as_ref();
        let mut splits =
            [kind, SplitKind::Eval].map(|kind| SplitBuilder::new(settings, limits, kind));
        let evaluates = kind == SplitKind::Train && settings.evaluates;
        let test = match evaluates {
            true => MixtureMember::for_evaluation(settings)?,
            false => Vec::new(),
        };
        let holds_out = evaluates && test.is_empty();
        ensure!(
            !has_labels || !holds_out || splits[0].limit.length == splits[1].limit.length,
            "there is no test split, and the rows that trainer={} holds out are truncated like the \
             others: unset eval_max_length",
            task.trainer()
        );
        if holds_out {
            members.iter().for_each(MixtureMember::name_spare_splits);
        }
        let fractions: Vec<_> = members
            .iter()
            .filter_map(|member| Some((member.spec.name.clone(), member.fraction?)))
            .collect();

        // Held-out rows are chosen later, so every row is read with the longer of the two length
        // limits.
        let longer = data.eval_max_length.filter(|_| holds_out).unwrap_or(0);
        let limit = LengthLimit {
            length: splits[0].limit.length.max(longer),
            ..splits[0].limit
        };
        // Truncating the training rows again would make every rank fetch all their tokens.
        let ranks = ranks.filter(|_| limit.length == splits[0].limit.length);
        let sharing = ranks.map(Sharing::new).transpose()?;
        let mut ingest = Ingest {
            settings: data,
            task: has_labels.then_some((purpose, pad_id)),
            prompts: (task == DataTask::Prompts).then_some(&settings.task_options),
            columns: Default::default(),
            tokenizer,
            layout: layout.as_ref(),
            processor,
            vocabulary: limits.vocabulary,
            budget: &TaskBudget::new(settings.max_memory),
            sharing: sharing.as_ref(),
            has_chats: false,
            class_names: Vec::new(),
            decoding_bytes: 0,
        };
        let (mut store, mut notes, mut rows) = (TokenStoreWriter::new()?, RowNotes::new()?, 0);
        let mut read = |member: MixtureMember, limit, counts: &mut Counts| {
            let start = rows;
            let keep = |mut block: RowBlock| {
                rows += block.rows();
                notes.extend(std::mem::take(&mut block.notes))?;
                store.append(block)
            };
            (counts.skipped).extend(ingest.read(&member.spec, member.mapping, limit, keep)?);
            Ok(start..rows)
        };
        let mut train_rows = members
            .into_iter()
            .map(|member| read(member, limit, &mut splits[0].counts))
            .collect::<Result<Vec<_>>>()?;
        let test_rows = test
            .into_iter()
            .map(|member| read(member, splits[1].limit, &mut splits[1].counts))
            .collect::<Result<Vec<_>>>()?;
        let (store, entries) = store.finish(
            processor.cloned(),
            sharing.as_ref().map(|it| it.files.clone()),
        )?;
        ingest.columns.warn_of_mixed();
        let store = Arc::new(store.with_columns(std::mem::take(&mut ingest.columns)));

        mixture::apply_fractions(&mut train_rows, &fractions);
        let total = train_rows.iter().map(|rows| rows.end - rows.start).sum();
        let held_out = if holds_out {
            mixture::held_out(total, data.test_split_size)?
        } else {
            0
        };
        let used = [train_rows, test_rows];
        let (train, eval) = if has_labels {
            let declared = &ingest.class_names;
            let data = LabelledData {
                settings,
                known: KnownLabels { declared, ..known },
                store: &store,
                entries: &entries,
            };
            data.splits(notes, used, held_out, splits)?
        } else {
            unlabelled_splits(&store, &entries, used, held_out, splits, evaluates)?
        };
        Ok(Self {
            is_conversational: ingest.has_chats,
            labels: train.labels().cloned(),
            decoding_memory: processor.map_or(0, |processor| {
                (processor.budget).peak(rayon::current_num_threads(), ingest.decoding_bytes)
            }),
            train,
            eval,
        })
    }
}

/// The splits of SFT. `used` has the indices in `entries` of the training rows and the test rows.
fn unlabelled_splits(
    store: &Arc<TokenStore>,
    entries: &DiskList<RowEntry>,
    used: [Vec<Range<u64>>; 2],
    held_out: u64,
    mut splits: [SplitBuilder; 2],
    evaluates: bool,
) -> Result<(Dataset, Option<Dataset>)> {
    let total = used[0].iter().map(|rows| rows.end - rows.start).sum();
    let holdout_order = Shuffle::new(total, splits[0].seed, ShufflePurpose::HoldOut);
    let split_of =
        |row| usize::from(row >= total || held_out > 0 && holdout_order.at(row) < held_out);

    let mut examples = [DiskWriter::new()?, DiskWriter::new()?];
    let mut duplicates = DuplicateCounter::new(entries.len())?;
    let used = used
        .into_iter()
        .flatten()
        .flat_map(|rows| entries.iter(rows));
    for (row, entry) in (0..).zip(used) {
        let split = split_of(row);
        // Each row was read with a limit that suits both splits, and is truncated here to that of its own.
        let entry = store.truncate(entry?, splits[split].limit)?;
        splits[split].count(&[entry], store)?;
        if entry.span.len > 0 {
            examples[split].extend(&[entry.span])?;
            duplicates.add(entry.hash, split)?;
        }
    }
    duplicates.count(splits.each_mut().map(|split| &mut split.counts))?;

    let ([train, eval], [train_examples, eval_examples]) = (splits, examples);
    let train = train.finish(train_examples, store)?;
    Ok((
        train,
        evaluates
            .then(|| eval.finish(eval_examples, store))
            .transpose()?,
    ))
}
