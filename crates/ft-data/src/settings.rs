//! The settings that choose the data and decide which tokens have a loss.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use jiff::civil::DateTime;
use serde_json::Value;

use crate::bundled::BundledData;
use crate::task::{DataTask, TaskOptions};
use ft_config::key::{COUNT, COUNT_OR_SHARE, NOT_NEGATIVE, keys};
use ft_config::spelling::{did_you_mean, look_up};
use ft_config::value::{Names, SettingValue, choice, mapping};

keys! {
    /// What to train on, and how its rows become examples.
    pub struct DataSettings {
        "Data" {
            /// The data to train on: a Hub id, a file, a folder, a glob, a file's URL, token shards in a bucket, or `builtin:NAME`.
            dataset_name: Option<String> = None;
            /// Which of a Hub data set's configurations to read.
            dataset_config: Option<String> = None;
            /// The branch, tag or commit of a Hub data set.
            dataset_revision: Option<String> = None;
            /// The split to train on. It may be a slice, such as `train[:1%]`.
            dataset_train_split: String = "train".into();
            /// The split to evaluate on.
            dataset_test_split: String = "test".into();
            /// A mixture of data sets, in place of `dataset_name`.
            datasets: Vec<DatasetEntry> = Vec::new();
            /// The fraction of the rows, or their number, to hold out for evaluation.
            test_split_size: Option<f64> = None, COUNT_OR_SHARE;
            /// The column that holds plain text.
            dataset_text_field: String = "text".into();
            /// Maps your columns to those of a row format, as in `{prompt: question, completion: answer}`. A value is a column's name or a Jinja template.
            dataset_columns: BTreeMap<String, String> = BTreeMap::new();
            /// Skip and count the rows that cannot be used. Otherwise they stop the run.
            skip_bad_rows: bool = false;
            /// A chat template to use instead of the model's own: `chatml`, a Jinja file, or another model.
            chat_template_path: Option<String> = None;
            /// The date that templates print with `strftime_now`, such as `2025-07-26`. Unset, it is the date on which the run first started.
            template_date: Option<DateTime> = None;
            /// Add the chat template's special tokens that the tokenizer lacks. Under LoRA, also train the embedding and head rows of those that are untrained.
            train_chat_markers: bool = true;
            /// Tokens to add to the vocabulary. Their embedding and head rows are trained, with LoRA too.
            additional_special_tokens: Vec<String> = Vec::new();
            /// The token that ends an example. Unset, it is the tokenizer's.
            eos_token: Option<String> = None;
            /// The most tokens in an example. Unset, it is the model's context.
            max_length: Option<usize> = None, COUNT;
            /// The most tokens in an evaluation example. Unset, it is `max_length`.
            eval_max_length: Option<usize> = None, COUNT;
            /// The most tokens that stand for one image, which is resized to fit. Unset, the model's processor decides.
            max_image_tokens: Option<usize> = None, COUNT;
            /// Which end of an example longer than `max_length` is kept: `keep_start` or `keep_end`.
            truncation_mode: Truncation = Truncation::KeepStart;
            /// Compute the loss on the completion only. Unset, it is on for rows that have a prompt and a completion.
            completion_only_loss: Option<bool> = None;
            /// Compute the loss on the assistant's turns only.
            assistant_only_loss: bool = false;
            /// Train without the reasoning that the chat template leaves out, as TRL does. Otherwise the reasoning is put back, or the row is refused.
            drop_unwritten_reasoning: bool = false;
            /// Train without the tools, tool calls and results that the chat template leaves out. Otherwise the row is refused.
            drop_unwritten_tools: bool = false;
            /// Pack several examples into each row of a batch. They never attend to each other.
            packing: bool = false;
            /// How examples are packed: `bfd` (best-fit decreasing), `bfd_split` (which also splits long examples) or `wrapped`.
            packing_strategy: Packing = Packing::BestFit;
            /// Pack the evaluation split. Unset, it follows `packing`.
            eval_packing: Option<bool> = None;
            /// Join all the text into one run of tokens, and train on windows of `max_length`, as with token shards.
            token_stream: bool = false;
            /// Shuffle the rows once, before they are packed.
            shuffle_dataset: bool = false;
            /// The order of the training rows: `random` (shuffled for each epoch) or `sequential`.
            train_sampling_strategy: Sampling = Sampling::Random;
            /// The seed of the data's order. Unset, it is `seed`.
            data_seed: Option<u64> = None;
            /// Leave out an epoch's last batch if it is short.
            dataloader_drop_last: bool = false;
            /// Reuse the first batch at every step, to time training without data loading.
            reuse_example_batch: bool = false;
        }
    }
}

keys! {
    /// One member of the mixture that `datasets` lists.
    pub struct DatasetEntry {
        "An entry of `datasets`" {
            /// The data set: a Hub id, a file, a folder, a glob, or a format such as `json` together with `data_files`.
            path: String = String::new();
            /// Which of the data set's configurations to read.
            name: Option<String> = None;
            /// The branch, tag or commit of a Hub data set.
            revision: Option<String> = None;
            /// The folder of the data set to read.
            data_dir: Option<String> = None;
            /// A file or glob, a list of them, or a mapping from splits to either.
            data_files: Option<DataFiles> = None;
            /// The split to read.
            split: String = "train".into();
            /// The columns to keep.
            columns: Option<Names> = None;
            /// A column mapping for this data set, which replaces the top-level `dataset_columns`.
            dataset_columns: Option<BTreeMap<String, String>> = None;
            /// The data set's weight in the mixture. Give one to every entry or to none.
            fraction: Option<f64> = None, NOT_NEGATIVE;
        }
    }
}

choice! {
    /// Which end of a long example is kept.
    pub enum Truncation {
        /// Keep the first tokens.
        KeepStart = "keep_start",
        /// Keep the last tokens.
        KeepEnd = "keep_end",
    }
}

choice! {
    /// How examples are packed into rows.
    pub enum Packing {
        /// Best-fit decreasing.
        BestFit = "bfd",
        /// Best-fit decreasing, after splitting each example that is longer than a row.
        BestFitSplit = "bfd_split" | "bfd-requeue",
        /// Examples are concatenated, and cut wherever a row is full.
        Wrapped = "wrapped",
    }
}

choice! {
    /// The order in which an epoch visits the rows.
    pub enum Sampling {
        /// Shuffled anew for each epoch.
        Random = "random",
        /// In the order in which the rows are stored.
        Sequential = "sequential",
    }
    refused "group_by_length" | "batch_rebalance" => "is not supported, and no batch is padded here";
}

/// The files of a data set, as `datasets.load_dataset` takes them.
#[derive(Clone, Debug, PartialEq)]
pub enum DataFiles {
    /// Files or globs that make up the `train` split.
    Train(Vec<String>),
    /// Files or globs for each split.
    BySplit(BTreeMap<String, Vec<String>>),
}

impl SettingValue for DataFiles {
    fn parse(value: &Value) -> Result<Self> {
        match value {
            Value::Object(_) => SettingValue::parse(value).map(Self::BySplit),
            _ => SettingValue::parse(value).map(Self::Train),
        }
    }

    fn write(&self) -> Value {
        match self {
            Self::Train(files) => files.write(),
            Self::BySplit(splits) => splits.write(),
        }
    }
}

impl SettingValue for DatasetEntry {
    fn parse(value: &Value) -> Result<Self> {
        let keys = Self::keys::<Self>();
        let mut entry = Self::default();
        for (name, value) in mapping(value)? {
            let Some(key) = keys.iter().find(|key| key.name == name) else {
                let known = Vec::from_iter(keys.iter().map(|key| key.name));
                bail!(explain_in_entry(&name, &known));
            };
            (key.set)(&mut entry, &value).context(name)?;
        }
        ensure!(!entry.path.is_empty(), "needs a `path`");
        Ok(entry)
    }

    fn write(&self) -> Value {
        let fields = Self::keys::<Self>()
            .into_iter()
            .map(|key| (key.name, (key.get)(self)));
        fields.filter(|(_, value)| !value.is_null()).collect()
    }
}

/// What to do about the keys that Axolotl has in an entry of `datasets`.
const ENTRY_ADVICE: &[(&str, &str)] = &[
    (
        "type ds_type",
        "remove it; a row's format is told from its columns, and `dataset_columns` maps other names",
    ),
    (
        "field field_messages field_system message_property_mappings",
        "name the column in `dataset_columns`, as in {messages: COLUMN} or {text: COLUMN}",
    ),
    (
        "roles_to_train train_on_eos",
        "set assistant_only_loss=true, beside `datasets`",
    ),
    (
        "chat_template chat_template_jinja",
        "set `chat_template_path`, beside `datasets`",
    ),
];

/// The message for an unknown key in an entry of `datasets`, whose keys are `known`.
fn explain_in_entry(name: &str, known: &[&str]) -> String {
    let advice = (look_up(ENTRY_ADVICE, name).map(|advice| format!(": {advice}")))
        .or_else(|| did_you_mean(name, known.iter().copied()))
        .unwrap_or_else(|| format!("; an entry's keys are {}", known.join(", ")));
    format!("unknown key `{name}`{advice}")
}

impl DataSettings {
    /// The name of the Jinja variable through which `template_date` reaches `strftime_now`.
    pub const DATE_VARIABLE: &str = "ft_template_date";

    /// Whether the tokenizer may gain tokens that the model's files lack.
    pub fn may_add_tokens(&self) -> bool {
        self.chat_template_path.is_some() || !self.additional_special_tokens.is_empty()
    }

    /// Checks that data is named, and that the settings do not contradict each other.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.dataset_name.is_some() || !self.datasets.is_empty(),
            "no data is named: set `dataset_name` to a Hub id, a file, a folder or a glob"
        );
        ensure!(
            self.test_split_size != Some(0.0),
            "`test_split_size` must be above 0, or unset"
        );
        let weighted = self
            .datasets
            .iter()
            .find_map(|entry| Some((&entry.path, entry.fraction?)));
        if let Some((path, fraction)) = weighted {
            if let Some(other) = self.datasets.iter().find(|entry| entry.fraction.is_none()) {
                bail!(
                    "in `datasets`, {path} has fraction={fraction} and {} has none: give one to every entry or to none",
                    other.path
                );
            }
            let any_rows = self.datasets.iter().any(|entry| entry.fraction > Some(0.0));
            ensure!(any_rows, "in `datasets`, every `fraction` is 0");
        }
        Ok(())
    }
}

/// Everything that decides how data is prepared: the data settings, and a few of the run's other
/// settings.
#[derive(Clone, Debug)]
pub struct DataConfig {
    pub data: DataSettings,
    pub task: DataTask,
    pub task_options: TaskOptions,
    pub seed: u64,
    /// The rows in a training batch. `dataloader_drop_last` rounds an epoch down to a multiple of
    /// it. For prompts it is those of a generation batch, and an epoch is always rounded down.
    pub train_batch_size: usize,
    pub eval_batch_size: usize,
    /// Whether the run needs an evaluation split.
    pub evaluates: bool,
    pub max_memory: Option<ByteSize>,
    pub bundled: BundledData,
}

impl DataConfig {
    /// The seed of the rows' order, and of which rows are held out.
    pub fn order_seed(&self) -> u64 {
        self.data.data_seed.unwrap_or(self.seed)
    }

    /// The examples that a row gives, unless it is packed.
    pub fn examples_per_row(&self) -> usize {
        match self.task {
            DataTask::Preference | DataTask::Ranking => 2,
            DataTask::Unpaired => 1 + usize::from(self.task_options.kl_batch_size.is_some()),
            DataTask::LanguageModeling | DataTask::Classification | DataTask::Prompts => 1,
        }
    }

    /// Refuses the settings that have no meaning for the task.
    pub fn check_task(&self) -> Result<()> {
        let (data, task) = (&self.data, self.task);
        if task == DataTask::LanguageModeling {
            return Ok(());
        }
        const NO_PADDING: &str = "a batch size counts rows, and no batch is padded";
        let masks = match task.pools() {
            true => "the score comes from one token, and no token has a loss of its own",
            false => "only the answer is scored",
        };
        let keeps_end = data.truncation_mode == Truncation::KeepEnd;
        let refused = [
            (data.packing, "packing=true", NO_PADDING),
            (
                data.eval_packing == Some(true),
                "eval_packing=true",
                NO_PADDING,
            ),
            (
                data.token_stream,
                "token_stream=true",
                "each row has a label of its own",
            ),
            (
                data.completion_only_loss == Some(false),
                "completion_only_loss=false",
                masks,
            ),
            (
                data.assistant_only_loss && task.pools(),
                "assistant_only_loss=true",
                masks,
            ),
            (
                keeps_end && task == DataTask::Unpaired,
                "truncation_mode=keep_end",
                "a long completion is cut at its end, so that the prompt is kept",
            ),
            (
                keeps_end && task == DataTask::Prompts,
                "truncation_mode=keep_end",
                "a prompt that is longer than max_length is left out, and never cut",
            ),
            (
                keeps_end && task == DataTask::Ranking,
                "truncation_mode=keep_end",
                "a pair that is longer than max_length is left out, and never cut",
            ),
        ];
        match refused.into_iter().find(|(is_set, ..)| *is_set) {
            Some((_, setting, reason)) => bail!(
                "{setting} does not apply to trainer={}, where {reason}; remove it",
                task.trainer()
            ),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_of_an_entry_gets_advice_or_the_known_keys() {
        assert!(explain_in_entry("type", &["name"]).contains("dataset_columns"));
        assert!(explain_in_entry("shards", &["name", "split"]).ends_with("keys are name, split"));
    }
}
