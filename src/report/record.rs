//! `report.json`: what a report needs to know of a run, beside its metrics.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    ClassScore, CollectiveWait, ConfusionMatrix, RecordedGroup, Sample, StopShare, Times,
    Utilisation, sample::abridged, secrets::without_secrets,
};
use crate::config::{Settings, TrainerKind};
use ft_data::Counts;
use ft_hub::write_atomically;

const FORMAT: u64 = 1;
/// The most characters that a record keeps of a sample's prompt, text or expected answer.
const LONGEST_TEXT: usize = 4000;

/// The content of `report.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunRecord {
    pub model: String,
    pub parameters: u64,
    pub trainable_parameters: u64,
    /// The compute dtype and the device, in words.
    pub compute: String,
    pub steps_done: usize,
    pub total_steps: usize,
    pub finished: bool,
    pub settings: Vec<RecordedSetting>,
    pub data: Vec<SplitCounts>,
    pub samples: Vec<Comparison>,
    /// Groups of completions that the trainer sampled, in the order of their steps.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<RecordedGroup>,
    /// The latest scores of the held-out answers. In a finished run they are those of its result.
    pub answers: Option<AnswerScores>,
    /// A classifier's latest scores for each class. In a finished run they are those of its result.
    pub classes: Option<ClassResults>,
    /// How often the trained model stops, which is measured when the run finishes.
    pub stop_share: Option<StopShare>,
    pub times: Times,
    /// Floating-point operations in the steps that `times` covers.
    pub flops: f64,
    /// The peak FLOP/s of all devices together.
    pub peak_flops: Option<f64>,
    /// Whether the peak is the vendor's figure. Otherwise it was measured.
    pub is_peak_nominal: bool,
    /// How long steps waited for collectives, if there are several ranks and their backend measures it.
    pub collective_wait: Option<CollectiveWait>,
}

/// How well the weights of one step answer the held-out rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnswerScores {
    pub step: usize,
    pub exact_match: f64,
    pub vqa_accuracy: Option<f64>,
    pub confusion: Option<ConfusionMatrix>,
}

/// How well the weights of one step find each class in the held-out rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClassResults {
    pub step: usize,
    pub scores: Vec<ClassScore>,
}

/// A setting's name and value, as the report shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordedSetting {
    pub name: String,
    pub value: Value,
    pub is_default: bool,
}

/// The rows and tokens of one data split.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SplitCounts {
    split: String,
    rows: u64,
    packed_rows: Option<u64>,
    tokens: u64,
    supervised_tokens: u64,
    longest: usize,
    /// Rows that were truncated to `max_length`.
    cut: u64,
    dropped: u64,
    duplicated: u64,
    shared: Option<u64>,
}

/// What the model generated for one prompt before training, and most recently.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub before: Option<Sample>,
    /// The steps taken before `latest` was written.
    pub step: usize,
    pub latest: Sample,
}

impl RunRecord {
    /// The file's name in a run's folder.
    pub const FILE: &str = "report.json";

    /// The record in a run's folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        let parse = |bytes: Vec<u8>| {
            let json: Value = serde_json::from_slice(&bytes)?;
            let format = &json["format"];
            ensure!(
                format == FORMAT,
                "its format is {format}, and this version of ft reads format {FORMAT}"
            );
            Ok(Some(serde_json::from_value(json)?))
        };
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => bytes.map_err(Into::into).and_then(parse),
        }
        .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces the record in a run's folder.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut json = serde_json::to_value(self)?;
        json["format"] = FORMAT.into();
        publish(&folder.join(Self::FILE), &format!("{json:#}\n"))
    }

    /// Records the samples that were generated after `step` steps. Step 0 gives the "before" side.
    pub fn add_samples(&mut self, step: usize, samples: &[Sample]) {
        let abridged = |text: &str| abridged(text, LONGEST_TEXT);
        for sample in samples {
            let latest = Sample {
                prompt: abridged(&sample.prompt),
                text: abridged(&sample.text),
                expected: sample.expected.as_deref().map(abridged),
                ..sample.clone()
            };
            let before = (step == 0).then(|| Sample {
                image: None,
                ..latest.clone()
            });
            let mut known = self.samples.iter_mut();
            match known.find(|known| known.latest.has_prompt_of(&latest)) {
                Some(known) => {
                    let before = before.or(known.before.take());
                    *known = Comparison {
                        before,
                        step,
                        latest,
                    };
                }
                None => self.samples.push(Comparison {
                    before,
                    step,
                    latest,
                }),
            }
        }
    }

    /// The MFU of the training steps, with the time spent waiting for data included.
    pub fn utilisation(&self) -> Option<Utilisation> {
        let seconds = self.times.data + self.times.step;
        let peak = self.peak_flops.filter(|_| seconds > 0.0)?;
        Some(Utilisation {
            useful: self.flops / seconds,
            peak,
            is_nominal: self.is_peak_nominal,
        })
    }
}

impl RecordedSetting {
    /// Every setting that a run saves.
    pub fn all(settings: &Settings) -> Result<Vec<Self>> {
        let values = |settings: &Settings| -> Result<Map<String, Value>> {
            Ok(serde_saphyr::from_str(&without_secrets(
                &settings.to_yaml()?,
            ))?)
        };
        let mut own = values(settings)?;
        let mut defaults = values(&Settings::for_trainer(settings.trainer))?;
        defaults.insert("trainer".into(), TrainerKind::Sft.to_string().into());
        let keys = Settings::describe().flat_map(|(_, keys)| keys);
        let keys = keys.filter(|key| settings.trainer.has_key(key.name));
        let settings = keys.map(|key| {
            // The YAML leaves out a default that was not given.
            let implied = key
                .default
                .map(|text| serde_json::from_str(&text).unwrap_or(text.into()));
            let default = defaults
                .get(key.name)
                .cloned()
                .or(implied)
                .unwrap_or_default();
            let value = own.remove(key.name).unwrap_or_else(|| default.clone());
            Self {
                name: key.name.into(),
                is_default: value == default,
                value,
            }
        });
        Ok(settings.collect())
    }

    /// The value as a user would type it on the command line.
    pub fn text(&self) -> String {
        match &self.value {
            Value::String(text) => text.clone(),
            Value::Null => "unset".into(),
            other => other.to_string(),
        }
    }
}

impl SplitCounts {
    pub fn new(split: &str, counts: &Counts) -> Self {
        Self {
            split: split.into(),
            rows: counts.rows,
            packed_rows: counts.packed_rows,
            tokens: counts.tokens,
            supervised_tokens: counts.supervised_tokens,
            longest: counts.lengths.keys().next_back().copied().unwrap_or(0),
            cut: counts.cut.rows,
            dropped: counts.dropped.rows,
            duplicated: counts.duplicated,
            shared: counts.shared,
        }
    }
}

/// Writes a file atomically, since someone may be reading it, and with secrets redacted.
pub(super) fn publish(path: &Path, text: &str) -> Result<()> {
    write_atomically(path, |file| {
        file.write_all(without_secrets(text).as_bytes())
    })
    .with_context(|| format!("cannot write {}", path.display()))
}
