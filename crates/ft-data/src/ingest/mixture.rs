//! Which data sets the settings name, and which of their rows are used for what.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::format::{ColumnMapping, ColumnSources, known_mapping, usual_columns};
use crate::settings::{DataConfig, DataFiles, DatasetEntry};
use crate::source::{DataSource, FilePatterns, SourceSpec};
use crate::task::DataTask;

/// The fraction of rows, and the most rows, that are held out when there is no test split and no
/// `test_split_size`.
const HELD_OUT: (f64, u64) = (0.05, 1000);

/// How many rows of a data set are searched for its columns, which may differ between JSON rows.
const ROWS_FOR_COLUMNS: usize = 100_000;

/// One data set of a run.
pub struct MixtureMember {
    pub spec: SourceSpec,
    pub mapping: ColumnMapping,
    /// The data set's weight in a mixture.
    pub fraction: Option<f64>,
}

impl DataConfig {
    /// The `dataset_columns` of each data set that the settings name.
    pub fn column_mappings(&self) -> Result<Vec<ColumnSources>> {
        let named = [DatasetEntry {
            path: self.data.dataset_name.clone().unwrap_or_default(),
            ..DatasetEntry::default()
        }];
        let entries = match &self.data.datasets[..] {
            [] => &named,
            entries => entries,
        };
        entries.iter().map(|entry| self.columns_of(entry)).collect()
    }

    /// The columns that the training rows have after their mapping. Fails unless the data is local.
    pub fn training_columns(&self) -> Result<Vec<String>> {
        let is_local =
            |name: &String| name.starts_with("builtin:") || Path::new(name).is_absolute();
        let has_local_files = |entry: &DatasetEntry| match &entry.data_files {
            _ if is_local(&entry.path) => true,
            Some(DataFiles::Train(files)) => files.iter().all(is_local),
            Some(DataFiles::BySplit(splits)) => splits.values().all(|it| it.iter().all(is_local)),
            None => entry.data_dir.as_ref().is_some_and(is_local),
        };
        ensure!(
            match &self.data.datasets[..] {
                [] => self.data.dataset_name.as_ref().is_some_and(is_local),
                entries => entries.iter().all(has_local_files),
            },
            "the data is not among this machine's files"
        );
        let mut names = BTreeSet::new();
        for member in MixtureMember::for_training(self)? {
            let mut rows = 0;
            for chunk in DataSource::find(&member.spec)?.chunks() {
                let chunk = chunk?;
                // The rows of a Parquet or Arrow file all have the same columns.
                let distinct = chunk.batch().map_or(usize::MAX, |_| 1);
                let mapped = chunk.rows().flatten().filter_map(|mut row| {
                    (member.mapping.apply(&mut row.fields).is_ok()).then_some(row.fields)
                });
                names.extend(mapped.take(distinct).flatten().map(|(name, _)| name));
                rows += chunk.row_count();
                if rows >= ROWS_FOR_COLUMNS {
                    break;
                }
            }
        }
        Ok(Vec::from_iter(names))
    }

    fn columns_of(&self, entry: &DatasetEntry) -> Result<ColumnSources> {
        let settings = &self.data;
        let is_unset = settings.dataset_columns.is_empty() && settings.dataset_text_field == "text";
        match &entry.dataset_columns {
            Some(own) => Ok(own.clone()),
            None if is_unset && self.task == DataTask::LanguageModeling => {
                known_mapping(&entry.path, self.bundled)
            }
            None => Ok(settings.dataset_columns.clone()),
        }
    }
}

impl MixtureMember {
    fn new(entry: &DatasetEntry, config: &DataConfig) -> Result<Self> {
        let settings = &config.data;
        let columns = &config.columns_of(entry)?;
        let paths = |paths: &[String]| {
            FilePatterns::Many(paths.iter().cloned().map(FilePatterns::One).collect())
        };
        let data_files = entry.data_files.as_ref().map(|files| match files {
            DataFiles::Train(files) => paths(files),
            DataFiles::BySplit(splits) => FilePatterns::BySplit(
                splits
                    .iter()
                    .map(|(split, files)| (split.clone(), paths(files)))
                    .collect(),
            ),
        });
        let keep = entry.columns.as_ref().map(|names| names.to_vec());
        let mapping = ColumnMapping::new(columns, keep.clone(), settings.template_date)?;
        let text_field = Some(&settings.dataset_text_field).filter(|name| *name != "text");
        let needed = mapping
            .inputs()
            .chain(keep.iter().flatten())
            .chain(text_field);
        let needed = needed.cloned().chain(usual_columns(config.task)).collect();
        Ok(Self {
            mapping,
            fraction: entry.fraction,
            spec: SourceSpec {
                needed,
                config: entry.name.clone(),
                bundled: config.bundled,
                data_files,
                data_dir: entry.data_dir.clone(),
                revision: entry.revision.clone(),
                ..SourceSpec::new(&entry.path, &entry.split)
            },
        })
    }

    /// A split of `dataset_name`.
    fn named(config: &DataConfig, split: &str) -> Result<Self> {
        let settings = &config.data;
        let entry = DatasetEntry {
            path: settings.dataset_name.clone().unwrap_or_default(),
            name: settings.dataset_config.clone(),
            revision: settings.dataset_revision.clone(),
            split: split.into(),
            ..DatasetEntry::default()
        };
        Self::new(&entry, config)
    }

    /// The split to train on, usually `dataset_train_split`. A data set that has only `validation`,
    /// such as `merve/vqav2-small`, is trained on that split unless it is the one to evaluate.
    fn training_split(config: &DataConfig) -> Result<&str> {
        let settings = &config.data;
        const SAMPLE: &str = "validation";
        let has = |split| DataSource::has_split(&Self::named(config, split)?.spec);
        let may_differ = settings.dataset_train_split == "train"
            && !settings.dataset_test_split.contains(SAMPLE);
        if may_differ && !has("train")? && !has("test")? && has(SAMPLE)? {
            log::info!("the data has no split `train`, so `{SAMPLE}` is trained on");
            return Ok(SAMPLE);
        }
        Ok(&settings.dataset_train_split)
    }

    /// The data sets to train on.
    pub fn for_training(config: &DataConfig) -> Result<Vec<Self>> {
        let settings = &config.data;
        if settings.datasets.is_empty() {
            return Ok(vec![Self::named(config, Self::training_split(config)?)?]);
        }
        settings
            .datasets
            .iter()
            .map(|entry| Self::new(entry, config))
            .collect()
    }

    /// The data sets to evaluate on. A mixture uses the test splits of those members that have one,
    /// unless `test_split_size` asks to hold rows out. A split that the user named must exist.
    pub fn for_evaluation(config: &DataConfig) -> Result<Vec<Self>> {
        let settings = &config.data;
        let split = &settings.dataset_test_split;
        if settings.datasets.is_empty() {
            let member = Self::named(config, split)?;
            let exists = split != "test" || DataSource::has_split(&member.spec)?;
            return Ok(Vec::from_iter(exists.then_some(member)));
        }
        let mut members = Vec::new();
        if settings.test_split_size.is_some() {
            return Ok(members);
        }
        for entry in &settings.datasets {
            let mut member = Self::new(entry, config)?;
            if member.has_spare(split)? {
                (member.spec.split, member.fraction) = (split.clone(), None);
                members.push(member);
            }
        }
        ensure!(
            split == "test" || !members.is_empty(),
            "dataset_test_split={split}, but no entry of `datasets` has that split to spare"
        );
        Ok(members)
    }

    /// Whether the data set has `split`, and this member does not already read it.
    fn has_spare(&self, split: &str) -> Result<bool> {
        let is_read =
            |part: &str| [split, "all"].contains(&part.split('[').next().unwrap_or(part).trim());
        let spec = SourceSpec {
            split: split.into(),
            ..self.spec.clone()
        };
        Ok(!self.spec.split.split('+').any(is_read) && DataSource::has_split(&spec)?)
    }

    /// Warns that the data set has a split to evaluate on, when training rows are about to be held
    /// out instead.
    pub fn name_spare_splits(&self) {
        for split in ["validation", "test"] {
            // An offline cache may not know the splits, and a warning is no reason to stop the run.
            if self.has_spare(split).unwrap_or(false) {
                log::warn!(
                    "{} has a split `{split}`, which is not read; to evaluate on it, set \
                     dataset_test_split={split} and leave test_split_size unset",
                    self.spec.name
                );
            }
        }
    }
}

/// Shortens each member's `rows` to its fraction of the largest mixture that repeats no row.
/// `members` holds each name and fraction, and is empty if no fractions are set.
pub fn apply_fractions(rows: &mut [Range<u64>], members: &[(String, f64)]) {
    let fractions: Vec<f64> = members.iter().map(|(_, fraction)| *fraction).collect();
    let weights = fractions
        .iter()
        .map(|fraction| fraction / fractions.iter().sum::<f64>());
    let sizes = rows
        .iter()
        .zip(weights.clone())
        .map(|(rows, weight)| (rows.end - rows.start) as f64 / weight);
    let total = sizes.fold(f64::INFINITY, f64::min);
    for ((rows, weight), (name, _)) in rows.iter_mut().zip(weights).zip(members) {
        let all = rows.end - rows.start;
        let used = all.min((weight * total).round_ties_even() as u64);
        log::info!("{name}: the mixture takes the first {used} of its {all} rows");
        rows.end = rows.start + used;
    }
}

/// How many of `rows` to hold out for evaluation. `size` is a fraction if it is below 1, and
/// otherwise a count.
pub fn held_out(rows: u64, size: Option<f64>) -> Result<u64> {
    let share = |share: f64| (share * rows as f64).ceil() as u64;
    let count = match size {
        Some(size) if size >= 1.0 => size as u64,
        Some(size) => share(size),
        None => share(HELD_OUT.0).min(HELD_OUT.1),
    };
    ensure!(
        count < rows,
        "there is no test split, and holding out {count} of {rows} rows for evaluation leaves none \
         to train on; lower test_split_size, or set eval_strategy=no"
    );
    log::info!("there is no test split, so {count} of {rows} rows are held out (test_split_size)");
    Ok(count)
}
