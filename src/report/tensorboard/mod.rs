//! TensorBoard's event files.

mod proto;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use prost::Message;
use serde::Serialize;

use super::{RecordedGroup, RecordedSetting, Sample, secrets::without_secrets};
use proto::{
    Event, HParamsPluginData, PluginData, Scalar, SessionLog, SessionStartInfo, Summary,
    SummaryMetadata, SummaryValue, TensorProto,
};

/// Writes one event file for each start of a run. Events are not buffered.
pub struct TensorBoard {
    file: File,
    path: PathBuf,
}

impl TensorBoard {
    /// Starts a new file in `folder`, which tells TensorBoard to forget what earlier files hold
    /// from `first_step` on.
    pub fn create(folder: &Path, first_step: usize) -> Result<Self> {
        // TensorBoard reads files in the order of their names, so a name holds the time.
        let now = since_1970();
        let (seconds, nanoseconds) = (now.as_secs(), now.subsec_nanos());
        let path = folder.join(format!("events.out.tfevents.{seconds}.{nanoseconds:09}.ft"));
        let file =
            File::create_new(&path).with_context(|| format!("cannot create {}", path.display()))?;
        let mut board = Self { file, path };
        let file_version = Some("brain.Event:2".into());
        board.add(
            0,
            Event {
                file_version,
                ..Event::default()
            },
        )?;
        let session_log = Some(SessionLog::START);
        board.add(
            first_step,
            Event {
                session_log,
                ..Event::default()
            },
        )?;
        Ok(board)
    }

    /// Adds each number of a row of metrics, under the tag that transformers gives it.
    pub fn scalars(&mut self, step: usize, row: &impl Serialize) -> Result<()> {
        let row = serde_json::to_value(row)?;
        let fields = row.as_object().into_iter().flatten();
        let values = fields
            .filter(|(name, _)| *name != "step")
            .filter_map(|(name, value)| {
                Some(SummaryValue {
                    tag: match name.strip_prefix("eval_") {
                        Some(name) => format!("eval/{name}"),
                        None => format!("train/{name}"),
                    },
                    simple_value: Some(value.as_f64()? as f32),
                    ..SummaryValue::default()
                })
            });
        self.summarise(step, values.collect())
    }

    /// Adds generated text: under `answers/N` if it has an expected answer, else under `samples/N`.
    pub fn samples(&mut self, step: usize, samples: &[Sample]) -> Result<()> {
        let values = samples.iter().zip(1..).map(|(sample, number)| {
            let parts = [
                ("Prompt", Some(&sample.prompt)),
                ("Generated", Some(&sample.text)),
                ("Expected", sample.expected.as_ref()),
            ];
            let parts = parts
                .into_iter()
                .filter_map(|(label, part)| Some(format!("**{label}**\n\n{}\n", verbatim(part?))));
            let group = if sample.expected.is_some() {
                "answers"
            } else {
                "samples"
            };
            text(&format!("{group}/{number}"), parts.collect())
        });
        self.summarise(step, values.collect())
    }

    /// Adds a prompt's sampled completions and their rewards, under `completions`.
    pub fn group(&mut self, step: usize, group: &RecordedGroup) -> Result<()> {
        let mut parts = format!("**Prompt**\n\n{}\n", verbatim(&group.prompt));
        for completion in &group.completions {
            let rewards = (group.reward_names.iter().zip(&completion.rewards))
                .filter_map(|(name, reward)| Some(format!("{name}: {:.3}\n", (*reward)?)));
            let shown = String::from_iter(rewards) + &completion.text;
            parts += &format!("**Completion**\n\n{}\n", verbatim(&shown));
        }
        self.summarise(step, vec![text("completions", parts)])
    }

    /// Adds the settings, as text and as hyperparameters.
    pub fn settings(&mut self, step: usize, settings: &[RecordedSetting]) -> Result<()> {
        let line = |setting: &RecordedSetting| format!("{}: {}", setting.name, setting.value);
        let lines: Vec<String> = settings.iter().map(line).collect();
        let hparams = settings
            .iter()
            .filter(|setting| !setting.value.is_null())
            .map(|setting| {
                let (number_value, bool_value) = (setting.value.as_f64(), setting.value.as_bool());
                let string_value =
                    (number_value.is_none() && bool_value.is_none()).then(|| setting.text());
                (
                    setting.name.clone(),
                    Scalar {
                        number_value,
                        string_value,
                        bool_value,
                    },
                )
            });
        let session_start_info = Some(SessionStartInfo {
            hparams: hparams.collect(),
        });
        let hparams = SummaryValue {
            tag: "_hparams_/session_start_info".into(),
            metadata: plugin(
                "hparams",
                HParamsPluginData { session_start_info }.encode_to_vec(),
            ),
            ..SummaryValue::default()
        };
        self.summarise(
            step,
            vec![text("args", verbatim(&lines.join("\n"))), hparams],
        )
    }

    fn summarise(&mut self, step: usize, value: Vec<SummaryValue>) -> Result<()> {
        let summary = Some(Summary { value });
        self.add(
            step,
            Event {
                summary,
                ..Event::default()
            },
        )
    }

    fn add(&mut self, step: usize, event: Event) -> Result<()> {
        let event = Event {
            wall_time: since_1970().as_secs_f64(),
            step: step as i64,
            ..event
        };
        (self.file.write_all(&tf_record(&event.encode_to_vec())))
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Frames `data` as a TFRecord: its length and its bytes, each followed by a masked CRC-32C.
fn tf_record(data: &[u8]) -> Vec<u8> {
    let checksum = |bytes| {
        crc32c::crc32c(bytes)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8)
            .to_le_bytes()
    };
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length[..]), data, &checksum(data)].concat()
}

fn plugin(name: &str, content: Vec<u8>) -> Option<SummaryMetadata> {
    let plugin_data = Some(PluginData {
        plugin_name: name.into(),
        content,
    });
    Some(SummaryMetadata { plugin_data })
}

fn text(tag: &str, markdown: String) -> SummaryValue {
    SummaryValue {
        tag: format!("{tag}/text_summary"),
        tensor: Some(TensorProto {
            dtype: TensorProto::DT_STRING,
            string_val: vec![markdown],
        }),
        metadata: plugin("text", Vec::new()),
        ..SummaryValue::default()
    }
}

/// Markdown that shows the text as it is: a block whose fence is longer than any in the text.
fn verbatim(text: &str) -> String {
    // Python-Markdown drops STX and ETX, which could join backticks into a fence, so they are
    // replaced.
    let text = without_secrets(text).replace(['\x02', '\x03'], "\u{fffd}");
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{text}\n{fence}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_framed_as_tensorboard_frames_it() {
        // The expected bytes are what TensorBoard's own `RecordWriter` writes.
        assert_eq!(
            tf_record(b"ft"),
            [
                2, 0, 0, 0, 0, 0, 0, 0, 120, 39, 11, 52, 102, 116, 57, 71, 108, 36
            ]
        );
    }

    #[test]
    fn a_fence_in_a_sample_does_not_end_its_block() {
        assert_eq!(verbatim("a\n````\n<b>"), "`````\na\n````\n<b>\n`````\n");
    }
}
