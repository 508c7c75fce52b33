//! What a run's rows are for, and the labels that its examples carry.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use ft_config::value::choice;

/// What the rows of a data set are read as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DataTask {
    /// Text and chats, for SFT and pre-training.
    #[default]
    LanguageModeling,
    /// Pairs of answers to a prompt, for DPO.
    Preference,
    /// Answers that are desirable or not, for KTO.
    Unpaired,
    /// Pairs of texts, for a reward model.
    Ranking,
    /// Texts with a class or with values, for a sequence classifier.
    Classification,
    /// Prompts to sample completions from, for GRPO, RLOO and distillation.
    Prompts,
}

impl DataTask {
    /// The values of the setting `trainer` that have this task.
    pub fn trainer(self) -> &'static str {
        match self {
            Self::LanguageModeling => "sft",
            Self::Preference => "dpo",
            Self::Unpaired => "kto",
            Self::Ranking => "reward",
            Self::Classification => "classify",
            Self::Prompts => "grpo, rloo or distillation",
        }
    }

    /// Whether a score head reads one token of each example, which is the one in its loss mask.
    pub fn pools(self) -> bool {
        matches!(self, Self::Ranking | Self::Classification)
    }
}

/// The settings that only some tasks read.
#[derive(Clone, Debug, Default)]
pub struct TaskOptions {
    /// For a KTO loss with a KL term, `per_device_train_batch_size`. In each run of so many rows,
    /// a row's mismatched example takes the completion of the row before it.
    pub kl_batch_size: Option<usize>,
    /// A classifier's problem type. Unset, it is inferred from the labels.
    pub problem_type: Option<ProblemType>,
    /// The token that pooling passes over. Unset, [`Tokenizer::pad_id`](crate::Tokenizer::pad_id)
    /// chooses it.
    pub pad_token: Option<String>,
    /// A system message for every prompt that has none.
    pub system_prompt: Option<String>,
}

/// What an example is, beside its tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Label {
    /// An example for SFT.
    #[default]
    None,
    /// The better answer of a pair. The next example is the rejected one.
    Chosen,
    /// The worse answer of a pair, which a reward model should score lower by `margin`.
    Rejected { margin: f32 },
    /// KTO's label.
    Desirable(bool),
    /// The previous example's prompt with another row's completion, for KTO's KL estimate.
    Mismatched,
    /// An index into [`LabelMap::names`].
    Class(u32),
    /// One value for each of [`LabelMap::names`]: 0 or 1 for multi-label, or regression's targets.
    Values(Vec<f32>),
    /// A prompt's row as a JSON object: `prompt` as text or as messages, and every other column of
    /// the run's data. `image` or `images` describes each image as `{"path": ..}` or `{"bytes": ..}`.
    #[serde(serialize_with = "write_row", deserialize_with = "read_row")]
    Prompt(Arc<str>),
}

impl Label {
    /// The JSON text of a prompt's row.
    pub fn prompt_row(&self) -> Option<&str> {
        match self {
            Self::Prompt(row) => Some(row),
            _ => None,
        }
    }
}

fn write_row<S: Serializer>(row: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(row)
}

fn read_row<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<str>, D::Error> {
    String::deserialize(deserializer).map(Arc::from)
}

choice! {
    /// A classifier's kind of labels, under transformers' names.
    #[derive(Serialize, Deserialize)]
    pub enum ProblemType {
        /// One class for each text, trained with cross-entropy.
        #[serde(rename = "single_label_classification")]
        SingleLabel = "single_label_classification" | "single_label",
        /// Any number of classes for each text, trained with binary cross-entropy.
        #[serde(rename = "multi_label_classification")]
        MultiLabel = "multi_label_classification" | "multi_label",
        /// Numbers, trained with the mean squared error.
        #[serde(rename = "regression")]
        Regression = "regression",
    }
}

/// A classifier's outputs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelMap {
    /// The name of each output, which transformers calls `id2label`.
    pub names: Vec<String>,
    pub problem_type: ProblemType,
}
