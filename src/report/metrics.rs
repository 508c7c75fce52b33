//! `metrics.jsonl`: one JSON object on each line.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Deserializer, Serialize};

use crate::checkpoint::RunFolder;

/// A training row of `metrics.jsonl`, which covers the steps since the previous training row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainRow {
    /// The last step that the row covers, counted from 1.
    pub step: usize,
    /// Passes over the data so far.
    pub epoch: f64,
    /// The mean of the steps' losses.
    pub loss: f64,
    /// The last step's gradient norm, before clipping.
    pub grad_norm: f64,
    /// The last step's learning rate.
    pub learning_rate: f64,
    /// The share of the steps' target tokens that had the highest logit. It is NaN, and is not
    /// written, if the trainer does not measure it.
    #[serde(default = "nan", deserialize_with = "number_or_null")]
    #[serde(skip_serializing_if = "is_nan")]
    pub mean_token_accuracy: f64,
    /// Input tokens since the start of the run, without padding.
    pub num_tokens: u64,
    /// Wall seconds a step, data loading included.
    pub step_time: f64,
    /// Input tokens a second.
    #[serde(deserialize_with = "number_or_null")]
    pub tokens_per_second: f64,
    /// The peak memory so far, in bytes.
    pub peak_memory: u64,
    /// The model FLOPs utilisation, from 0 to 1, if the hardware's peak is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mfu: Option<f64>,
    /// The seconds of a step that a rank waited for collectives, if the backend measures that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collective_wait: Option<f64>,
    /// The trainer's own metrics, under TRL's names, such as `rewards/margins`.
    #[serde(flatten, deserialize_with = "numbers")]
    pub metrics: BTreeMap<String, f64>,
}

impl TrainRow {
    /// The value that `metrics.jsonl` has under this name, if it has a number there.
    pub fn get(&self, name: &str) -> Option<f64> {
        field(self, name)
    }
}

/// An evaluation row of `metrics.jsonl`: one pass over the held-out rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalRow {
    /// The steps taken before the evaluation.
    pub step: usize,
    /// Passes over the training data before the evaluation.
    pub epoch: f64,
    /// The mean of the trainer's loss: over the target tokens for SFT, and otherwise over the rows.
    #[serde(deserialize_with = "number_or_null")]
    pub eval_loss: f64,
    /// The exponential of `eval_loss`. It is NaN, and is not written, for all trainers but SFT.
    #[serde(default = "nan", deserialize_with = "number_or_null")]
    #[serde(skip_serializing_if = "is_nan")]
    pub eval_perplexity: f64,
    /// The share of target tokens that had the highest logit, or NaN as in [`TrainRow`].
    #[serde(default = "nan", deserialize_with = "number_or_null")]
    #[serde(skip_serializing_if = "is_nan")]
    pub eval_mean_token_accuracy: f64,
    /// The share of completions that the model generated exactly, where that was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_exact_match: Option<f64>,
    /// The mean F1 score of the classes, for a classifier or where the expected answers are few.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_macro_f1: Option<f64>,
    /// The mean VQA accuracy of the answers, where the rows are visual questions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_vqa_accuracy: Option<f64>,
    /// The trainer's own metrics, under TRL's names, such as `eval_rewards/margins`.
    #[serde(flatten, deserialize_with = "numbers")]
    pub metrics: BTreeMap<String, f64>,
}

impl EvalRow {
    /// The row for a loss and a token accuracy.
    pub fn new(step: usize, epoch: f64, loss: f64, token_accuracy: f64) -> Self {
        Self {
            step,
            epoch,
            eval_loss: loss,
            eval_perplexity: loss.exp(),
            eval_mean_token_accuracy: token_accuracy,
            eval_exact_match: None,
            eval_macro_f1: None,
            eval_vqa_accuracy: None,
            metrics: BTreeMap::new(),
        }
    }

    /// The value of a metric, named without `eval_`, if the row has a number for it.
    pub fn get(&self, name: &str) -> Option<f64> {
        field(self, &format!("eval_{name}"))
    }

    /// Sets a metric, named without `eval_`.
    pub(crate) fn set(&mut self, name: &str, value: f64) {
        match name {
            "mean_token_accuracy" => self.eval_mean_token_accuracy = value,
            "macro_f1" => self.eval_macro_f1 = Some(value),
            _ => drop(self.metrics.insert(format!("eval_{name}"), value)),
        }
    }
}

fn field(row: &impl Serialize, name: &str) -> Option<f64> {
    serde_json::to_value(row).ok()?.get(name)?.as_f64()
}

fn nan() -> f64 {
    f64::NAN
}

/// For serde, to leave out a metric that a trainer does not measure.
pub fn is_nan(number: &f64) -> bool {
    number.is_nan()
}

/// Reads a row's other fields, and keeps those that are numbers.
fn numbers<'de, D: Deserializer<'de>>(json: D) -> Result<BTreeMap<String, f64>, D::Error> {
    let fields = BTreeMap::<String, serde_json::Value>::deserialize(json)?;
    let number = |(name, value): (_, serde_json::Value)| Some((name, value.as_f64()?));
    Ok(fields.into_iter().filter_map(number).collect())
}

/// Reads `null` as NaN: JSON has no NaN or infinity, so serde writes both as `null`.
fn number_or_null<'de, D: Deserializer<'de>>(json: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or(f64::NAN))
}

/// A line of `metrics.jsonl`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "it is not a row of ft's metrics")]
pub enum MetricsLine {
    Train(TrainRow),
    Eval(EvalRow),
}

impl MetricsLine {
    /// The steps taken when the row was written.
    pub fn step(&self) -> usize {
        match self {
            Self::Train(row) => row.step,
            Self::Eval(row) => row.step,
        }
    }
}

/// Appends to a run's `metrics.jsonl`. Rows are not buffered, so the file can be followed live.
pub struct Metrics {
    file: File,
    path: PathBuf,
}

impl Metrics {
    /// The file's name in a run's folder.
    pub const FILE: &str = RunFolder::METRICS;

    /// Opens or creates the file for a run that resumes after `step`. Later rows and a half-written
    /// line are removed, and `on_row` is called with each row that stays. With no step, none stays.
    pub fn resume(
        folder: &Path,
        step: Option<usize>,
        mut on_row: impl FnMut(MetricsLine),
    ) -> Result<Self> {
        let path = folder.join(Self::FILE);
        let cannot_write = || format!("cannot write to {}", path.display());
        let file = File::options().append(true).create(true).open(&path);
        let mut file = file.with_context(cannot_write)?;
        let mut kept = 0;
        if let Some(step) = step {
            for row in rows(&path)? {
                let (row, end) = row?;
                if row.step() > step {
                    break;
                }
                kept = end;
                on_row(row);
            }
        }
        file.set_len(kept).with_context(cannot_write)?;
        if kept > 0 {
            file.write_all(b"\n").with_context(cannot_write)?;
        }
        Ok(Self { file, path })
    }

    /// The rows in `folder`, where a run may still be writing.
    pub fn read(folder: &Path) -> Result<impl Iterator<Item = Result<MetricsLine>> + use<>> {
        Ok(rows(&folder.join(Self::FILE))?.map(|row| Ok(row?.0)))
    }

    /// Appends a [`TrainRow`] or an [`EvalRow`].
    pub fn add(&mut self, row: &impl Serialize) -> Result<()> {
        // One write for each row, so that whoever follows the file never sees half of one.
        let line = serde_json::to_string(row)? + "\n";
        (self.file.write_all(line.as_bytes()))
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }
}

/// Each row, with the offset of its line's end. A last line that is half written is left out.
fn rows(path: &Path) -> Result<impl Iterator<Item = Result<(MetricsLine, u64)>> + use<>> {
    let name = path.display().to_string();
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    let (mut reader, mut line, mut number, mut end) = (BufReader::new(file), Vec::new(), 0, 0);
    let mut next = move || loop {
        line.clear();
        number += 1;
        let length = reader.read_until(b'\n', &mut line);
        end += length.with_context(|| format!("cannot read {name}"))? as u64;
        let is_ended = line.ends_with(b"\n");
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        match serde_json::from_slice(text) {
            Ok(row) => return Ok(Some((row, end - u64::from(is_ended)))),
            Err(_) if !is_ended => return Ok(None),
            Err(_) if text.trim_ascii().is_empty() => {}
            Err(error) => bail!("line {number} of {name} is damaged ({error}): mend or remove it"),
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn rows_can_be_read_at_once() {
        let folder = tempfile::tempdir().unwrap();
        let mut metrics = Metrics::resume(folder.path(), None, drop).unwrap();
        metrics
            .add(&TrainRow {
                step: 1,
                loss: 2.5,
                ..TrainRow::default()
            })
            .unwrap();
        metrics.add(&EvalRow::new(1, 0.5, 8f64.ln(), 0.25)).unwrap();

        let text = std::fs::read_to_string(folder.path().join("metrics.jsonl")).unwrap();
        let rows: Vec<Value> = text
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert_eq!(rows.len(), 2);
        assert_eq!(rows[0]["loss"], 2.5);
        assert!((rows[1]["eval_perplexity"].as_f64().unwrap() - 8.0).abs() < 1e-12);
        assert_eq!(
            (rows[1].get("loss"), rows[1].get("eval_exact_match")),
            (None, None)
        );
    }

    #[test]
    fn a_file_cut_anywhere_resumes_with_each_step_once() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(Metrics::FILE);
        let add = |metrics: &mut Metrics, step| {
            let row = TrainRow {
                step,
                ..TrainRow::default()
            };
            metrics.add(&row).unwrap();
            // A loss of 1,000 has an infinite perplexity, which JSON cannot hold.
            metrics.add(&EvalRow::new(step, 0.0, 1e3, 0.0)).unwrap();
        };
        let mut metrics = Metrics::resume(folder.path(), None, drop).unwrap();
        (1..=2).for_each(|step| add(&mut metrics, step));
        let saved = std::fs::read(&path).unwrap().len();
        (3..=4).for_each(|step| add(&mut metrics, step));
        let whole = std::fs::read(&path).unwrap();

        for length in saved - 1..=whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            let mut kept = Vec::new();
            let mut metrics =
                Metrics::resume(folder.path(), Some(2), |row| kept.push(row.step())).unwrap();
            (3..=4).for_each(|step| add(&mut metrics, step));
            assert_eq!(kept, [1, 1, 2, 2]);
            assert_eq!(std::fs::read(&path).unwrap(), whole);
        }
        Metrics::resume(folder.path(), None, drop).unwrap();
        assert_eq!(Metrics::read(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_damaged_line_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let row = serde_json::to_string(&TrainRow::default()).unwrap();
        let text = format!("\u{feff}{row}\r\n\r\n{{\"step\": 2}}\r\n");
        std::fs::write(folder.path().join(Metrics::FILE), text).unwrap();
        let rows: Vec<_> = Metrics::read(folder.path()).unwrap().collect();
        assert!(rows[0].is_ok());
        assert!(
            rows[1]
                .as_ref()
                .unwrap_err()
                .to_string()
                .starts_with("line 3 of")
        );
    }
}
