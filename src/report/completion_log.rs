//! `log_completions`: a Parquet file of completions for each row of metrics, and some on the terminal.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use arrow_schema::Schema;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::{Value, json};

use super::rollouts::{SampledBatch, SampledCompletion, plain, prompt_text};
use super::secrets::without_secrets;
use crate::column_type::ColumnType;
use crate::config::Settings;
use ft_hub::write_atomically;

const FOLDER: &str = "completions";
const TRAINING: &str = "completions_";
const HELD_OUT: &str = "eval_completions_";

/// Keeps the newest completions until metrics are logged.
pub struct CompletionLog {
    folder: PathBuf,
    most_printed: usize,
    prints_one_of_each_prompt: bool,
    /// The generation batches of the last step that sampled any, and that step.
    newest: Vec<SampledBatch>,
    sampled_at: usize,
    held_out: Vec<SampledBatch>,
}

impl CompletionLog {
    /// Removes the files that an earlier start wrote after the step that the run `resumed` from.
    /// There is no log unless the settings ask for one.
    pub fn open(settings: &Settings, run: &Path, resumed: Option<usize>) -> Result<Option<Self>> {
        let folder = run.join(FOLDER);
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let step = entry.file_name().to_str().and_then(step_of_file);
            if settings.trainer.samples() && step.is_some() && step > resumed {
                fs::remove_file(entry.path())
                    .with_context(|| format!("cannot remove {}", entry.path().display()))?;
            }
        }
        Ok(settings.log_completions.then(|| Self {
            folder,
            most_printed: settings.num_completions_to_print.unwrap_or(usize::MAX),
            prints_one_of_each_prompt: settings.log_unique_prompts,
            newest: Vec::new(),
            sampled_at: 0,
            held_out: Vec::new(),
        }))
    }

    /// Keeps a generation batch that was sampled for `step`, and forgets those of earlier steps.
    pub fn add(&mut self, step: usize, batch: SampledBatch) {
        if std::mem::replace(&mut self.sampled_at, step) != step {
            self.newest.clear();
        }
        self.newest.push(batch);
    }

    pub fn add_held_out(&mut self, batch: SampledBatch) {
        self.held_out.push(batch);
    }

    /// Prints and saves the newest training completions, for the row of metrics of `step`.
    pub fn log(&self, step: usize) -> Result<()> {
        let listing = self.listing();
        if !listing.is_empty() {
            log::info!("Completions of step {}:{listing}", self.sampled_at);
        }
        self.save(TRAINING, [step, self.sampled_at], &self.newest)
    }

    /// Saves the completions of the evaluation after `step`.
    pub fn log_held_out(&mut self, step: usize) -> Result<()> {
        let batches = std::mem::take(&mut self.held_out);
        self.save(HELD_OUT, [step, step], &batches)
    }

    /// Each prompt once, above its completions and their scores. Completions are too long for columns.
    fn listing(&self) -> String {
        let (mut text, mut left) = (String::new(), self.most_printed);
        let indented = |text: &str| text.trim().replace('\n', "\n      ");
        for batch in &self.newest {
            for group in batch.groups() {
                let count = if self.prints_one_of_each_prompt {
                    1
                } else {
                    group.len()
                };
                let shown = &group[..count.min(left)];
                left -= shown.len();
                if let Some(first) = shown.first() {
                    let prompt = prompt_text(&first.parsed_row()["prompt"]);
                    let _ = write!(text, "\n  Prompt\n      {}", indented(&prompt));
                }
                for it in shown {
                    let scores = scores(&batch.reward_names, it);
                    let _ = write!(text, "\n    {scores}\n      {}", indented(&it.text));
                }
            }
        }
        text
    }

    fn save(&self, prefix: &str, steps: [usize; 2], batches: &[SampledBatch]) -> Result<()> {
        if batches.iter().all(|batch| batch.completions.is_empty()) {
            return Ok(());
        }
        let path = (self.folder).join(format!("{prefix}{:05}.parquet", steps[0]));
        let write = || {
            let table = record_batch(columns(steps, batches))?;
            fs::create_dir_all(&self.folder)?;
            write_atomically(&path, |file| {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
                let mut writer =
                    ArrowWriter::try_new(file, table.schema(), Some(properties.build()))?;
                writer.write(&table)?;
                anyhow::Ok(writer.close().map(drop)?)
            })
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

fn step_of_file(name: &str) -> Option<usize> {
    let rest = name
        .strip_prefix(TRAINING)
        .or(name.strip_prefix(HELD_OUT))?;
    rest.strip_suffix(".parquet")?.parse().ok()
}

fn scores(names: &[String], completion: &SampledCompletion) -> String {
    let rewards = (names.iter().zip(&completion.rewards)).map(|(name, reward)| match reward {
        Some(reward) => format!("{name} {reward:.2}"),
        None => format!("{name} none"),
    });
    let advantage = (completion.advantage).map(|it| format!("advantage {it:+.2}"));
    let extra = (completion.extra.iter()).map(|(name, it)| format!("{name} {}", plain(it)));
    let cut = if completion.is_truncated {
        ", truncated"
    } else {
        ""
    };
    let length = format!("{} tokens{cut}", completion.ids.len());
    Vec::from_iter(rewards.chain(advantage).chain(extra).chain([length])).join("  ")
}

/// A column's name, the narrowest type that it may have, and its values.
type Column = (String, ColumnType, Vec<Value>);

/// TRL's columns, and then the completions' tokens and the step that they were sampled for.
fn columns([step, sampled_at]: [usize; 2], batches: &[SampledBatch]) -> Vec<Column> {
    use ColumnType::{Float, Int, List, Null};
    let all = Vec::from_iter(batches.iter().flat_map(|batch| &batch.completions));
    let column = |name: &str, kind, value: &dyn Fn(&SampledCompletion) -> Value| -> Column {
        (name.into(), kind, all.iter().map(|it| value(it)).collect())
    };
    let prompt = |it: &SampledCompletion| redacted(it.parsed_row()["prompt"].take());
    let mut columns = vec![
        column("step", Int, &|_| step.into()),
        column("prompt", Null, &prompt),
        column("completion", Null, &|it| {
            redacted(match it.parsed_row()["prompt"].is_array() {
                true => json!([{"role": "assistant", "content": it.text}]),
                false => json!(it.text),
            })
        }),
    ];
    let mut last = vec![
        column("completion_ids", List(Int.into()), &|it| json!(it.ids)),
        column("sampled_at", Int, &|_| sampled_at.into()),
    ];
    if all.iter().any(|it| it.advantage.is_some()) {
        last.insert(0, column("advantage", Float, &|it| json!(it.advantage)));
    }
    let rewards = (batches[0].reward_names.iter().enumerate())
        .map(|(index, name)| column(name, Float, &|it| json!(it.rewards.get(index))));
    let extra = std::collections::BTreeSet::from_iter(all.iter().flat_map(|it| it.extra.keys()));
    let extra = (extra.into_iter())
        .map(|name| column(name, Null, &|it| redacted(json!(it.extra.get(name)))));
    for mut own in rewards.chain(extra) {
        // Users choose these names, and readers refuse a file with two columns of one name.
        while columns.iter().chain(&last).any(|other| other.0 == own.0) {
            own.0.push('_');
        }
        columns.push(own);
    }
    columns.extend(last);
    columns
}

fn redacted(value: Value) -> Value {
    match value {
        Value::String(text) => without_secrets(&text).into(),
        Value::Array(items) => items.into_iter().map(redacted).collect(),
        Value::Object(entries) => (entries.into_iter())
            .map(|(name, value)| (name, redacted(value)))
            .collect(),
        other => other,
    }
}

fn record_batch(columns: Vec<Column>) -> Result<RecordBatch> {
    let typed = columns.into_iter().map(|(name, mut kind, values)| {
        values.iter().for_each(|value| kind.widen(value));
        (kind.field(&name), kind.array(&Vec::from_iter(&values)))
    });
    let (fields, arrays): (Vec<_>, Vec<_>) = typed.unzip();
    Ok(RecordBatch::try_new(Schema::new(fields).into(), arrays)?)
}

#[cfg(test)]
mod tests {
    use arrow_array::{
        cast::AsArray,
        types::{Float64Type, Int64Type},
    };
    use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

    use super::*;
    use crate::config::TrainerKind;

    fn settings() -> Settings {
        Settings {
            log_completions: true,
            ..Settings::for_trainer(TrainerKind::Grpo)
        }
    }

    fn batch() -> SampledBatch {
        let completion = |index: u32| SampledCompletion {
            row: json!({"prompt": [{"role": "user", "content": format!("q{}", index / 2)}]})
                .to_string()
                .into(),
            text: format!("a{index}"),
            ids: vec![index, 2],
            rewards: vec![Some(f64::from(index)), None],
            advantage: Some(0.5),
            extra: [("step".to_owned(), json!("mine"))].into(),
            ..SampledCompletion::default()
        };
        SampledBatch {
            group_size: 2,
            reward_names: vec!["right".into(), "unused".into()],
            completions: (0..4).map(completion).collect(),
        }
    }

    #[test]
    fn a_file_has_trls_columns_for_every_batch_of_the_newest_step() {
        let run = tempfile::tempdir().unwrap();
        let mut log = CompletionLog::open(&settings(), run.path(), None)
            .unwrap()
            .unwrap();
        [6, 7, 7]
            .into_iter()
            .for_each(|step| log.add(step, batch()));
        log.log(8).unwrap();
        let file = fs::File::open(run.path().join("completions/completions_00008.parquet"));
        let mut reader = ParquetRecordBatchReader::try_new(file.unwrap(), 100).unwrap();
        let table = reader.next().unwrap().unwrap();
        let schema = table.schema();
        assert_eq!(
            Vec::from_iter(schema.fields().iter().map(|it| it.name().as_str())).join(" "),
            "step prompt completion right unused step_ advantage completion_ids sampled_at"
        );
        let floats = |name: &str| Vec::from_iter(table[name].as_primitive::<Float64Type>());
        assert_eq!(floats("right"), [0., 1., 2., 3., 0., 1., 2., 3.].map(Some));
        assert_eq!(floats("unused"), [None; 8]);
        let ids = table["completion_ids"].as_list::<i32>().value(3);
        assert_eq!(ids.as_primitive::<Int64Type>().values(), &[3, 2]);
        assert_eq!(table["sampled_at"].as_primitive::<Int64Type>().value(0), 7);
        let reply = table["completion"].as_list::<i32>().value(1);
        assert_eq!(
            reply.as_struct()["content"].as_string::<i32>().value(0),
            "a1"
        );
    }

    #[test]
    fn a_resumed_run_forgets_the_files_of_later_steps_and_no_others() {
        let run = tempfile::tempdir().unwrap();
        let mut log = CompletionLog::open(&settings(), run.path(), None)
            .unwrap()
            .unwrap();
        for step in 1..=2 {
            log.add(step, batch());
            log.add_held_out(batch());
            log.log(step).and(log.log_held_out(step)).unwrap();
        }
        fs::write(log.folder.join("completions_mine.parquet"), "").unwrap();
        CompletionLog::open(&settings(), run.path(), Some(1)).unwrap();
        let names = fs::read_dir(&log.folder).unwrap();
        let mut names = Vec::from_iter(names.map(|it| it.unwrap().file_name()));
        names.sort();
        let kept = [
            "completions_00001",
            "completions_mine",
            "eval_completions_00001",
        ];
        assert_eq!(
            names,
            kept.map(|it| std::ffi::OsString::from(format!("{it}.parquet")))
        );
    }

    #[test]
    fn the_terminal_shows_as_many_as_were_asked_for() {
        let shown = |num_completions_to_print, log_unique_prompts| {
            let settings = Settings {
                num_completions_to_print,
                log_unique_prompts,
                ..settings()
            };
            let run = tempfile::tempdir().unwrap();
            let mut log = CompletionLog::open(&settings, run.path(), None)
                .unwrap()
                .unwrap();
            log.add(1, batch());
            let listing = log.listing();
            Vec::from_iter(listing.lines().filter_map(|it| it.strip_prefix("      "))).join(" ")
        };
        assert_eq!(shown(None, false), "q0 a0 a1 q1 a2 a3");
        assert_eq!(shown(Some(3), false), "q0 a0 a1 q1 a2");
        assert_eq!(shown(None, true), "q0 a0 q1 a2");
        assert_eq!(shown(Some(0), false), "");
    }
}
