//! Tests data preparation from rows to examples, against TRL's results and against bugs that other
//! tools have had.

mod against_trl;
mod bad_rows;
mod chat_formats;
mod classes;
mod column_hints;
mod faults;
mod finding_images;
mod formats;
mod images;
mod labelled_against_trl;
mod long_rows;
mod loss_masks;
mod oddities;
mod pairs;
mod pixels;
mod processors;
mod prompts;
mod rollout_prompts;
mod splits;
mod template_sweep;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{BundledData, DataConfig, DataSettings, DataTask};
use crate::{Data, Dataset, Example, ModelLimits, Tokenizer};
use ft_config::{value::SettingValue, yaml};
use ft_hub::ModelFiles;

static BYTE_LEVEL: LazyLock<Tokenizer> = LazyLock::new(Tokenizer::byte_level);

const LIMITS: ModelLimits = ModelLimits {
    context: 4096,
    vocabulary: 2000,
};

/// A path in the fixtures that `scripts/fixtures/trl_data.py` writes.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures/data")
        .join(path)
}

/// A path in the fixtures that `scripts/fixtures/images.py` writes.
fn image_fixture(path: &str) -> PathBuf {
    fixture("../images").join(path)
}

/// The files of the repository's `datasets` folder, which the `ft` binary embeds.
pub fn bundled() -> BundledData {
    fn read(path: &str) -> Option<&'static str> {
        let text = fs::read_to_string(fixture("../../../datasets").join(path));
        Some(text.ok()?.leak())
    }
    let mappings = ["dolly.yaml", "gsm8k.yaml", "vqav2-small.yaml"].map(|name| read(name).unwrap());
    BundledData {
        dataset: |name, split| read(&format!("{name}/{split}.jsonl")),
        column_mappings: Vec::from(mappings).leak(),
    }
}

pub fn load(model: &Path, template: Option<&Path>, eos: Option<&str>) -> Result<Tokenizer> {
    let files = ModelFiles::open(model.to_str().unwrap(), None)?;
    Tokenizer::load(&files, template.and_then(Path::to_str), eos)
}

/// The built-in tokenizer with another chat template.
pub fn with_template(template: &str) -> Tokenizer {
    let folder = TempDir::new().unwrap();
    Tokenizer::byte_level().save(folder.path()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    load(folder.path(), None, None).unwrap()
}

/// Asserts that `result` is an error whose message, causes included, contains all of `words`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &[&str]) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    for word in words {
        assert!(message.contains(word), "{message:?} lacks {word:?}");
    }
}

/// The config that some YAML gives: the keys of `DataSettings`, and the other fields of `DataConfig`.
pub fn config(settings: &str) -> Result<DataConfig> {
    let mut config = DataConfig {
        data: DataSettings::default(),
        task: Default::default(),
        task_options: Default::default(),
        seed: 42,
        train_batch_size: 8,
        eval_batch_size: 8,
        evaluates: false,
        max_memory: None,
        bundled: bundled(),
    };
    let keys = DataSettings::keys::<DataSettings>();
    for (_, name, value) in yaml::entries(settings)? {
        match name.as_str() {
            "trainer" => {
                use DataTask::*;
                let all = [
                    LanguageModeling,
                    Preference,
                    Unpaired,
                    Ranking,
                    Classification,
                ];
                let task = all.into_iter().find(|it| value == it.trainer());
                config.task = task.or((value == "grpo").then_some(Prompts)).unwrap();
            }
            "system_prompt" => config.task_options.system_prompt = SettingValue::parse(&value)?,
            "kl_batch_size" => config.task_options.kl_batch_size = SettingValue::parse(&value)?,
            "problem_type" => config.task_options.problem_type = SettingValue::parse(&value)?,
            "pad_token" => config.task_options.pad_token = SettingValue::parse(&value)?,
            "seed" => config.seed = SettingValue::parse(&value)?,
            "train_batch_size" => config.train_batch_size = SettingValue::parse(&value)?,
            "evaluates" => config.evaluates = SettingValue::parse(&value)?,
            "max_memory" => config.max_memory = SettingValue::parse(&value)?,
            _ => {
                let key = keys.iter().find(|key| key.name == name).expect(&name);
                (key.set)(&mut config.data, &value)?;
            }
        }
    }
    config.data.check()?;
    Ok(config)
}

fn lines(rows: &Value) -> String {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{row}\n"))
        .collect()
}

/// Prepares `files` under `settings`, in which `DIR` stands for their folder.
fn prepare_files(
    tokenizer: &Tokenizer,
    files: &[(&str, String)],
    settings: &Value,
) -> Result<Data> {
    let folder = TempDir::new()?;
    for (name, text) in files {
        fs::write(folder.path().join(name), text)?;
    }
    let mut settings = settings.clone();
    if settings.get("datasets").is_none() && settings.get("dataset_name").is_none() {
        settings["dataset_name"] = format!("DIR/{}", files[0].0).into();
    }
    let settings = (settings.to_string()).replace("DIR", folder.path().to_str().unwrap());
    Data::prepare(&config(&settings)?, tokenizer, LIMITS)
}

fn prepare_with(tokenizer: &Tokenizer, rows: Value, settings: Value) -> Result<Data> {
    prepare_files(tokenizer, &[("rows.jsonl", lines(&rows))], &settings)
}

fn prepare(rows: Value, settings: Value) -> Result<Data> {
    prepare_with(&BYTE_LEVEL, rows, settings)
}

/// An example's text, with each run of tokens that has a loss in «guillemets».
fn show(example: &Example) -> String {
    let tokens: Vec<_> = example.input_ids.iter().zip(&example.loss_mask).collect();
    let runs = tokens.chunk_by(|a, b| a.1 == b.1).map(|run| {
        let ids: Vec<u32> = run.iter().map(|(id, _)| **id).collect();
        let text = BYTE_LEVEL.decode(&ids).unwrap();
        if *run[0].1 {
            format!("«{text}»")
        } else {
            text
        }
    });
    runs.collect()
}

fn show_all(dataset: &Dataset) -> Vec<String> {
    dataset
        .examples()
        .map(|example| show(&example.unwrap()))
        .collect()
}

/// The training examples as [`show`] prints them, under the built-in tokenizer.
#[track_caller]
fn shown(rows: Value, settings: Value) -> Vec<String> {
    show_all(&prepare(rows, settings).unwrap().train)
}

/// Turns that alternate between the user and the assistant.
fn exchange(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles
        .zip(turns)
        .map(|(role, text)| json!({"role": role, "content": text}))
        .collect()
}
