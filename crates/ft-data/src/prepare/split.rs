//! Applies the settings to the training or the evaluation split, and builds its [`Dataset`].

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::counts::Counts;
use crate::dataset::{
    DataParallelShard, Dataset, LabelledRows, PackedRows, RowStorage, SplitData, StoredExamples,
};
use crate::disk::DiskWriter;
use crate::limits::{LengthLimit, ModelLimits};
use crate::settings::{DataConfig, Packing, Sampling, Truncation};
use crate::shuffle::{Shuffle, ShufflePurpose};
use crate::store::{RowEntry, TokenSpan, TokenStore};
use crate::task::DataTask;
use crate::tokens::Windows;

#[derive(Clone, Copy, PartialEq)]
pub enum SplitKind {
    Train,
    Eval,
}

/// What the settings mean for one split, and its counts so far.
pub struct SplitBuilder {
    pub kind: SplitKind,
    task: DataTask,
    name: &'static str,
    pub limit: LengthLimit,
    context: usize,
    /// The packing strategy and the tokens in a packed row, if the split is packed.
    packing: Option<(Packing, u32)>,
    pub seed: u64,
    shuffles_once: bool,
    shuffles_each_epoch: bool,
    reuses_first_batch: bool,
    /// An epoch's row count is rounded down to a multiple of this, for `dataloader_drop_last`.
    multiple: u64,
    /// Whether a row with images was truncated or dropped.
    truncates_image_rows: bool,
    pub counts: Counts,
}

impl SplitBuilder {
    pub fn new(settings: &DataConfig, limits: ModelLimits, kind: SplitKind) -> Self {
        let data = &settings.data;
        let (name, packs, batch) = match kind {
            SplitKind::Train => ("training", data.packing, settings.train_batch_size),
            SplitKind::Eval => (
                "evaluation",
                data.eval_packing.unwrap_or(data.packing),
                settings.eval_batch_size,
            ),
        };
        let own_length = data.eval_max_length.filter(|_| kind == SplitKind::Eval);
        let max_length = own_length.or(data.max_length);
        let are_prompts = settings.task == DataTask::Prompts;
        let mut length = max_length.unwrap_or(limits.context);
        if are_prompts {
            // A prompt must leave room for at least one token.
            length = length.min(limits.context.saturating_sub(1));
        }
        let width = max_length.unwrap_or(limits.packed_width());
        let (length, keep) = match (packs, data.packing_strategy) {
            (false, _) => (length, data.truncation_mode),
            (true, Packing::BestFit) => (length, Truncation::KeepStart),
            (true, Packing::BestFitSplit | Packing::Wrapped) => (usize::MAX, Truncation::KeepStart),
        };
        Self {
            kind,
            task: settings.task,
            name,
            limit: LengthLimit { length, keep },
            context: limits.context,
            packing: packs.then_some((
                data.packing_strategy,
                width.clamp(1, u32::MAX as usize) as u32,
            )),
            seed: settings.order_seed(),
            // For prompts, TRL's `shuffle_dataset` is what shuffles each epoch.
            shuffles_once: data.shuffle_dataset && !are_prompts,
            shuffles_each_epoch: kind == SplitKind::Train
                && data.train_sampling_strategy == Sampling::Random
                && (data.shuffle_dataset || !are_prompts),
            reuses_first_batch: data.reuse_example_batch,
            multiple: match (are_prompts, kind) {
                (true, SplitKind::Train) => batch.max(1) as u64,
                _ if data.dataloader_drop_last => batch as u64,
                _ => 1,
            },
            truncates_image_rows: false,
            counts: Counts {
                are_prompts,
                ..Counts::default()
            },
        }
    }

    /// Adds a row to the counts of this split. It has one example, or two with the same images.
    pub fn count(&mut self, examples: &[RowEntry], store: &TokenStore) -> Result<()> {
        let (counts, entry) = (&mut self.counts, &examples[0]);
        counts.rows += 1;
        counts.add_images(&store.placed_images(entry.span)?);
        for example in examples.iter().filter(|example| example.span.len > 0) {
            counts.tokens += u64::from(example.span.len);
            counts.supervised_tokens += u64::from(example.targets);
            *counts.lengths.entry(example.span.len as usize).or_default() += 1;
            counts.fingerprint = xxh3_64_with_seed(&example.hash.to_le_bytes(), counts.fingerprint);
        }
        let affected = match entry.span.len {
            0 => &mut counts.dropped,
            _ if examples.iter().any(|it| it.span.len < it.full_len) => &mut counts.cut,
            _ => return Ok(()),
        };
        self.truncates_image_rows |= entry.had_images();
        affected.rows += 1;
        affected
            .first
            .get_or_insert_with(|| store.origin(entry.span));
        Ok(())
    }

    pub fn finish(
        mut self,
        examples: DiskWriter<TokenSpan>,
        store: &Arc<TokenStore>,
    ) -> Result<Dataset> {
        self.report_truncation()?;
        let examples = examples.finish()?;
        let shuffle = |len, draw| {
            self.shuffles_once
                .then(|| Shuffle::new(len, self.seed, draw))
        };
        let pack = |(strategy, width)| {
            PackedRows::new(
                &examples,
                shuffle(examples.len(), ShufflePurpose::BeforePacking),
                strategy,
                width,
            )
        };
        let packed = self.packing.map(pack).transpose()?;
        self.counts.packed_rows = packed.as_ref().map(PackedRows::rows);
        let stored_rows = self.counts.packed_rows.unwrap_or(examples.len());
        let stored = StoredExamples {
            store: store.clone(),
            shuffle: shuffle(stored_rows, ShufflePurpose::Once),
            examples,
            packed,
        };
        self.into_dataset(RowStorage::Examples(stored), stored_rows)
    }

    pub fn finish_labelled(self, mut rows: LabelledRows) -> Result<Dataset> {
        self.report_truncation()?;
        let count = rows.rows.len();
        rows.shuffle =
            (self.shuffles_once).then(|| Shuffle::new(count, self.seed, ShufflePurpose::Once));
        self.into_dataset(RowStorage::Labelled(rows), count)
    }

    pub fn finish_windows(mut self, windows: Windows) -> Result<Dataset> {
        self.counts = windows.counts();
        // No evaluation window is dropped, since the held-out loss must not depend on the number of
        // devices.
        if self.kind == SplitKind::Eval {
            self.multiple = 1;
        }
        let (rows, seed) = (windows.rows(), self.shuffles_once.then_some(self.seed));
        self.into_dataset(RowStorage::Windows(windows, seed), rows)
    }

    fn into_dataset(self, storage: RowStorage, stored_rows: u64) -> Result<Dataset> {
        ensure!(
            stored_rows >= self.multiple
                || (self.task, self.kind) != (DataTask::Prompts, SplitKind::Train),
            "there are {stored_rows} training prompts, and one generation batch takes {}; add prompts, \
             or lower per_device_train_batch_size, gradient_accumulation_steps or generation_batch_size",
            self.multiple
        );
        ensure!(
            stored_rows >= self.multiple,
            "dataloader_drop_last leaves no {} batch: there are {stored_rows} rows, and a batch has {}",
            self.name,
            self.multiple
        );
        let dataset = Dataset(
            Arc::new(SplitData {
                storage,
                reuses_first_batch: self.reuses_first_batch,
                epoch_seed: self.shuffles_each_epoch.then_some(self.seed),
                epoch_rows: stored_rows - stored_rows % self.multiple,
                counts: self.counts,
                stored_rows,
            }),
            DataParallelShard::ALL,
        );
        if dataset.longest_example() > self.context {
            log::warn!(
                "max_length lets {} examples reach {} tokens, past the model's context of {}",
                self.name,
                dataset.longest_example(),
                self.context
            );
        }
        Ok(dataset)
    }

    fn report_long_prompts(&self) -> Result<()> {
        let Self { name, counts, .. } = self;
        let Some(first) = &counts.dropped.first else {
            return Ok(());
        };
        let limit = match self.limit.length {
            length if length + 1 < self.context => {
                format!("longer than {length} tokens (max_length)")
            }
            _ => format!(
                "too long to leave room for a completion in the model's context of {} tokens",
                self.context
            ),
        };
        let images = match self.truncates_image_rows {
            true => ". max_image_tokens makes images shorter",
            false => "",
        };
        ensure!(
            counts.dropped.rows < counts.rows,
            "all {} {name} prompts are {limit}, and a prompt is never cut; shorten them{images}",
            counts.rows
        );
        log::warn!(
            "{} of {} {name} prompts are dropped, since they are {limit}; the first is {first}{images}",
            counts.dropped.rows,
            counts.rows
        );
        Ok(())
    }

    fn report_truncation(&self) -> Result<()> {
        if self.task == DataTask::Prompts {
            return self.report_long_prompts();
        }
        let Self { name, counts, .. } = self;
        let within = match self.limit.length {
            usize::MAX => String::new(),
            length => format!(" within {length} tokens (max_length)"),
        };
        let images = match self.truncates_image_rows {
            true => {
                ". A row must keep an image to be learnt, and max_image_tokens makes images shorter"
            }
            false => "",
        };
        let (needed, dropped) = match self.task {
            DataTask::Ranking => ("both its texts", "dropped, with a text that does not end"),
            DataTask::Classification => ("an image", "dropped, with no image"),
            _ => ("a token to learn", "dropped, with no token to learn"),
        };
        if counts.supervised_tokens == 0 {
            bail!(
                "all {} {name} rows are dropped or empty: none has {needed}{within}; raise \
                 max_length, or shorten the prompts{images}",
                counts.rows
            );
        }
        let outcomes = [(&counts.cut, "cut to fit"), (&counts.dropped, dropped)];
        for (affected, what) in outcomes {
            if let Some(first) = &affected.first {
                log::warn!(
                    "{} of {} {name} rows are {what}{within}; the first is {first}{images}",
                    affected.rows,
                    counts.rows
                );
            }
        }
        Ok(())
    }
}
