//! Builds the splits of every trainer but SFT from its tokenised rows.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::classes::Classes;
use super::duplicates::DuplicateCounter;
use super::hold_out::{hold_out, warn_of_shared_prompts};
use super::notes::{NotedRow, RowNotes, StoredRows};
use super::split::{SplitBuilder, SplitKind};
use crate::dataset::{Dataset, LabelledRow, LabelledRows};
use crate::disk::{DiskList, DiskWriter};
use crate::labels::KnownLabels;
use crate::numpy_shuffle;
use crate::row_note::RowLabel;
use crate::settings::DataConfig;
use crate::store::{RowEntry, TokenStore};
use crate::task::DataTask;

/// TRL unpairs so many rows at a time: first their chosen answers, and then their rejected ones.
const UNPAIRED_TOGETHER: usize = 1000;

/// The tokenised rows of a run whose examples have labels.
pub struct LabelledData<'a> {
    pub settings: &'a DataConfig,
    pub known: KnownLabels<'a>,
    pub store: &'a Arc<TokenStore>,
    pub entries: &'a DiskList<RowEntry>,
}

impl LabelledData<'_> {
    /// The first split and, if there are `used[1]` or `held_out` rows, the evaluation split. `used`
    /// has the indices in `notes` of each split's rows.
    pub fn splits(
        &self,
        notes: RowNotes,
        used: [Vec<Range<u64>>; 2],
        held_out: u64,
        mut splits: [SplitBuilder; 2],
    ) -> Result<(Dataset, Option<Dataset>)> {
        let (all, cells, notes) = notes.finish()?;
        let [mut train, mut eval] = used
            .map(|ranges| Vec::from_iter(ranges.into_iter().flatten().map(|at| all[at as usize])));
        drop(all);
        let evaluates = held_out > 0 || !eval.is_empty();
        let stored = StoredRows {
            store: self.store,
            entries: self.entries,
            notes: &notes,
        };
        let skips = self.settings.data.skip_bad_rows;
        let classes = (self.settings.task == DataTask::Classification)
            .then(|| Classes::new(&train, cells, self.known, stored))
            .transpose()?;
        let mut first_rows = Vec::new();
        if let Some(classes) = &classes {
            (splits[0].counts.skipped).extend(classes.check(&mut train, None, skips, stored)?);
            first_rows = classes.first_rows(&train);
            let trained = Some(&first_rows[..]).filter(|_| self.known.saved.is_none());
            (splits[1].counts.skipped).extend(classes.check(&mut eval, trained, skips, stored)?);
        }
        if classes.is_none() {
            warn_of_shared_prompts(&train, &eval, stored)?;
        }
        if held_out > 0 {
            let kept = Vec::from_iter(first_rows.into_iter().flatten());
            eval = hold_out(&mut train, held_out, &kept, splits[0].seed, stored)?;
            ensure!(
                !eval.is_empty() && !train.is_empty(),
                "there is no test split, and too few rows to hold any out for evaluation; add rows, \
                 or set eval_strategy=no"
            );
        }
        if let (Some(classes), SplitKind::Train) = (&classes, splits[0].kind) {
            classes.check_varied(&train, stored)?;
        }

        let mut duplicates = DuplicateCounter::new(self.entries.len())?;
        let mut written = Vec::new();
        for (index, (rows, split)) in [train, eval].into_iter().zip(&mut splits).enumerate() {
            let mut kept = Vec::new();
            for row in self.unpaired(rows) {
                let note = stored.note(&row)?;
                let examples = stored.examples(&note)?;
                split.count(&examples, self.store)?;
                if examples[0].span.len > 0 {
                    split.counts.shared_prefix_tokens += u64::from(note.shared_prefix);
                    self.count_label(&row, classes.as_ref(), split)?;
                    let hashes = Vec::from_iter(examples.iter().map(|it| it.hash));
                    duplicates.add(xxh3_64(bytemuck::cast_slice(&hashes)), index)?;
                    kept.push(row);
                }
            }
            written.push(self.write(kept, split, stored)?);
        }
        duplicates.count(splits.each_mut().map(|split| &mut split.counts))?;

        let classes = classes.map(|it| Arc::new(it.labels));
        let mut datasets = splits.into_iter().zip(written).map(|(split, rows)| {
            split.finish_labelled(LabelledRows {
                store: self.store.clone(),
                rows,
                task: self.settings.task,
                examples_per_row: self.settings.examples_per_row(),
                classes: classes.clone(),
                shuffle: None,
            })
        });
        let train = datasets.next().expect("there are two splits")?;
        Ok((
            train,
            evaluates.then(|| datasets.next()).flatten().transpose()?,
        ))
    }

    /// For KTO, makes each answer of a pair a row of its own, in TRL's order.
    fn unpaired(&self, rows: Vec<NotedRow>) -> Vec<NotedRow> {
        if self.settings.task != DataTask::Unpaired {
            return rows;
        }
        let side = |mut row: NotedRow, index: usize| match row.label {
            RowLabel::Pair { .. } => {
                row.label = RowLabel::Rating(index == 0);
                Some(row)
            }
            _ => (index == 0).then_some(row),
        };
        let sides = rows.chunks(UNPAIRED_TOGETHER).flat_map(|rows| {
            (0..2).flat_map(move |index| rows.iter().filter_map(move |row| side(*row, index)))
        });
        sides.collect()
    }

    /// Adds a row's label to the split's counts and to its fingerprint.
    fn count_label(
        &self,
        row: &NotedRow,
        classes: Option<&Classes>,
        split: &mut SplitBuilder,
    ) -> Result<()> {
        let counts = &mut split.counts;
        let label = match (classes, row.label) {
            (Some(classes), _) => {
                let map = &classes.labels.scheme.map;
                if counts.classes.is_empty() {
                    counts.classes.resize(map.names.len(), 0);
                    counts.fingerprint ^= xxh3_64(&serde_json::to_vec(map)?);
                }
                (classes.of(row).iter()).for_each(|&class| counts.classes[class] += 1);
                serde_json::to_vec(&classes.label(row)?)?
            }
            (_, RowLabel::Rating(is_desirable)) => {
                counts.classes.resize(2, 0);
                counts.classes[usize::from(is_desirable)] += 1;
                vec![is_desirable.into()]
            }
            _ => stored_label(row).to_le_bytes().into(),
        };
        counts.fingerprint = xxh3_64_with_seed(&label, counts.fingerprint);
        Ok(())
    }

    /// Stores the rows of a split. KTO's are shuffled once, and given their mismatched completions.
    fn write(
        &self,
        mut rows: Vec<NotedRow>,
        split: &mut SplitBuilder,
        noted: StoredRows,
    ) -> Result<DiskList<LabelledRow>> {
        let is_kto = self.settings.task == DataTask::Unpaired;
        let rotated = self.settings.task_options.kl_batch_size.filter(|_| is_kto);
        if is_kto {
            // TRL leaves rows with images in file order, which is harmless only if the labels are mixed.
            let keeps_order = split.counts.images > 0 && has_mixed_ratings(&rows);
            if split.kind == SplitKind::Train && !keeps_order {
                numpy_shuffle::shuffle(&mut rows, self.settings.seed);
            }
            // The mismatched examples are part of the data, and these two decide them.
            let pairing = [self.settings.seed, rotated.unwrap_or(0) as u64];
            split.counts.fingerprint ^= xxh3_64(pairing.map(u64::to_le_bytes).as_flattened());
        }
        let mut writer = DiskWriter::new()?;
        for group in rows.chunks(rotated.unwrap_or(1).max(1)) {
            for (at, row) in group.iter().enumerate() {
                let note = noted.note(row)?;
                let examples = noted.examples(&note)?;
                let first = examples[0].span;
                let mut stored = LabelledRow {
                    first,
                    second: examples.get(1).map_or(first.part(0..0), |it| it.span),
                    prompt_length: 0,
                    label: stored_label(row),
                };
                if rotated.is_some() {
                    let other = noted.note(&group[at.checked_sub(1).unwrap_or(group.len() - 1)])?;
                    let (start, end) = (other.prompt_lengths[0], other.stored_lengths[0]);
                    stored.prompt_length = note.prompt_lengths[0];
                    let room = split.limit.length - stored.prompt_length as usize;
                    let end = start + room.min((end - start) as usize) as u32;
                    stored.second = self.entries.get(other.entry)?.span.part(start..end);
                    split.counts.mismatched_tokens += u64::from(stored.lengths()[1]);
                }
                let together = match is_kto {
                    true => first.len,
                    false => first.len + stored.second.len - note.shared_prefix,
                };
                split.counts.add_row_lengths(stored.lengths(), together);
                writer.extend(&[stored])?;
            }
        }
        writer.finish()
    }
}

/// Whether KTO's label changes from row to row at least half as often as it would after a shuffle.
fn has_mixed_ratings(rows: &[NotedRow]) -> bool {
    let is_desirable = |row: &NotedRow| matches!(row.label, RowLabel::Rating(true));
    let desirable = rows.iter().filter(|row| is_desirable(row)).count();
    let runs = rows.chunk_by(|a, b| is_desirable(a) == is_desirable(b));
    runs.skip(1).count() * rows.len() >= desirable * (rows.len() - desirable)
}

fn stored_label(row: &NotedRow) -> u32 {
    match row.label {
        RowLabel::Pair { margin } => margin.to_bits(),
        RowLabel::Rating(is_desirable) => is_desirable.into(),
        RowLabel::Cell(cell) => cell,
        RowLabel::Prompt => 0,
    }
}
