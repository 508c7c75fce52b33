//! Turns rows into a score head's inputs, as its run's training data was read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::trained::Prompting;
use crate::checkpoint::PromptFormat;
use crate::config::{Settings, TrainerKind};
use crate::generate::ScoredModel;
use ft_data::source::{Fields, Row};
use ft_data::{ColumnSources, DataConfig, ScoredInput, ScoringPrompter, same_name};

/// The columns that hold an answer to `prompt`.
const ANSWERS: [&str; 3] = ["completion", "chosen", "rejected"];

/// Makes the inputs for rows that have the columns of a first one.
pub(crate) struct RowScoring<'m> {
    model: &'m ScoredModel,
    prompter: ScoringPrompter<'m>,
    form: RowForm,
}

/// How a row's plain strings are given to the model.
struct RowForm {
    /// Whether `dataset_columns` makes the input, and so decides its form.
    is_mapped: bool,
    as_chat: bool,
    /// The text that shows a string to be a chat that is rendered already.
    reply_marker: Option<String>,
    system: Option<String>,
    text_field: String,
}

impl<'m> RowScoring<'m> {
    /// `settings` and `prompting` have [followed the model's run](Prompting::follow_run).
    pub fn new(
        first: &Row,
        (settings, prompting): (&Settings, &Prompting),
        model: &'m ScoredModel,
    ) -> Result<Self> {
        let format = prompting.format.unwrap_or(model.prompt_format);
        let (is_chat, system) = (format == PromptFormat::Chat, &prompting.rules.system);
        ensure!(
            is_chat || system.is_none(),
            "--system needs a chat, and the model was trained on plain text: put it in the text"
        );
        let open = |mapping: &ColumnSources| {
            let mapping = &applicable(mapping, &first.fields);
            let form = RowForm {
                is_mapped: !mapping.is_empty(),
                as_chat: is_chat,
                reply_marker: PromptFormat::reply_marker(&model.tokenizer),
                system: system.clone(),
                text_field: settings.data.dataset_text_field.clone(),
            };
            let first = Row {
                fields: form.apply(first.fields.clone()),
                origin: first.origin.clone(),
            };
            let config = data_config(settings, mapping, model);
            let prompter =
                ScoringPrompter::new(&first, &config, &model.tokenizer, model.context())?;
            anyhow::Ok(Self {
                model,
                prompter,
                form,
            })
        };
        // A mixture has a mapping for each of its data sets.
        let opened = prompting.rules.mappings.iter().map(open);
        let opened = opened.reduce(|first, later| first.or_else(|error| later.or(Err(error))));
        (opened.unwrap_or_else(|| open(&ColumnSources::new())))
            .with_context(|| first.origin.clone())
    }

    /// The row's input or, for a pair, the chosen input and the rejected one.
    pub fn inputs(
        &self,
        fields: Fields,
        locate: &dyn Fn(&Path) -> Result<PathBuf>,
    ) -> Result<Vec<ScoredInput>> {
        let inputs = self.prompter.inputs(self.form.apply(fields), locate)?;
        inputs.iter().try_for_each(|it| self.model.check(it))?;
        Ok(inputs)
    }

    /// Whether each row gives two inputs.
    pub fn has_pairs(&self) -> bool {
        self.prompter.has_pairs()
    }
}

/// The part of a run's mapping that makes the input. It is empty if it only renames columns of which
/// the `row` has none, since the row may then have the usual names.
fn applicable(mapping: &ColumnSources, row: &Fields) -> ColumnSources {
    let mut mapping = mapping.clone();
    mapping.retain(|target, _| !["label", "labels", "margin"].contains(&target.as_str()));
    let is_missing =
        |source: &String| !source.contains('{') && !row.keys().any(|name| same_name(name, source));
    if mapping.values().all(is_missing) {
        mapping.clear();
    }
    mapping
}

fn data_config(settings: &Settings, mapping: &ColumnSources, model: &ScoredModel) -> DataConfig {
    let mut settings = settings.clone();
    settings.trainer = match model.head.is_reward_model() {
        true => TrainerKind::Reward,
        false => TrainerKind::Classify,
    };
    let mut config = settings.data_config();
    config.data.dataset_columns = mapping.clone();
    config.data.max_length = (config.data.max_length).map(|length| length.min(model.context()));
    config
}

impl RowForm {
    fn apply(&self, fields: Fields) -> Fields {
        let mut fields = match self.is_mapped {
            true => fields,
            false => self.as_trained(fields),
        };
        if let Some(system) = &self.system {
            fields.insert("system".into(), json!(system));
        }
        fields
    }

    /// For a model that was trained on chats, makes a text a user's message and an answer a reply.
    /// For any model, a prompt with no answer is the text.
    fn as_trained(&self, mut fields: Fields) -> Fields {
        for usual in ["prompt", "messages", &self.text_field]
            .into_iter()
            .chain(ANSWERS)
        {
            let spelt = fields.keys().find(|name| same_name(name, usual)).cloned();
            if !fields.contains_key(usual)
                && let Some(cell) = spelt.and_then(|name| fields.shift_remove(&name))
            {
                fields.insert(usual.into(), cell);
            }
        }
        let has_answer = ANSWERS.iter().any(|name| fields.contains_key(*name));
        if !has_answer
            && !fields.contains_key(&self.text_field)
            && fields.get("prompt").is_some_and(Value::is_string)
            && let Some(prompt) = fields.shift_remove("prompt")
        {
            fields.insert(self.text_field.clone(), prompt);
        }
        let column = if has_answer {
            "prompt"
        } else {
            &self.text_field
        };
        let is_plain = |text: &&str| !self.reply_marker.iter().any(|it| text.contains(it));
        let text = fields.get(column).and_then(Value::as_str).filter(is_plain);
        let turn = |role: &str, text: &str| json!([{"role": role, "content": text}]);
        if let Some(question) = text.map(|text| turn("user", text))
            && self.as_chat
            && !fields.contains_key("messages")
        {
            fields.shift_remove(column);
            let column = if has_answer { "prompt" } else { "messages" };
            fields.insert(column.into(), question);
            for name in ANSWERS {
                if let Some(reply) = fields.get(name).and_then(Value::as_str) {
                    fields[name] = turn("assistant", reply);
                }
            }
        }
        fields
    }
}
