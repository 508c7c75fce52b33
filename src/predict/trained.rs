//! Finds how a model is to be prompted: as its run was trained, unless the command line says otherwise.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{PromptFormat, RunFolder, ScoreInput};
use crate::config::Settings;
use crate::generate::ServedModel;
use ft_config::BadConfig;
use ft_data::source::Row;
use ft_data::{ColumnSources, PromptRules, Prompter, RowSamples, TextPrompt};
use ft_hub::ModelFiles;

/// The settings that say how the rows of `--input` are read.
pub(crate) const DATA_KEYS: &[&str] = &[
    "dataset_columns",
    "dataset_text_field",
    "dataset_config",
    "dataset_revision",
    "dataset_test_split",
    "skip_bad_rows",
    "template_date",
    "max_image_tokens",
    "max_length",
];

/// How a user's text or a row becomes a prompt.
#[derive(Serialize, Deserialize)]
pub(crate) struct Prompting {
    /// The format that `--raw` or `--chat` asks for.
    pub format: Option<PromptFormat>,
    pub rules: PromptRules,
}

impl Prompting {
    /// Takes the column mappings, and the data keys that are not `given`, from the run that trained the
    /// model. `input` names the data to answer, for which a mapping may be bundled. A score head's `recorded`
    /// input stands in for a run that is not there.
    pub fn follow_run(
        &mut self,
        settings: &mut Settings,
        given: &[String],
        input: Option<&str>,
        recorded: Option<ScoreInput>,
    ) -> Result<()> {
        let is_given = |key: &str| given.iter().any(|it| it == key);
        let mut mappings = Vec::new();
        let names_columns = is_given("dataset_columns") || is_given("dataset_text_field");
        if let Some(trained) = self.run_settings(settings)? {
            mappings = trained.data_config().column_mappings()?;
            let makes = |target: &str| mappings.iter().any(|it| it.contains_key(target));
            self.rules.may_be_plain =
                !(trained.data.assistant_only_loss || makes("instruction") || makes("messages"));
            self.rules.reads_questions = trained.trainer.samples();
            let is_scored = trained.trainer.has_score_head();
            if makes("text") && !names_columns && input.is_some() && !is_scored {
                log::warn!(
                    "the run was trained on whole texts, which do not say where an answer starts. To \
                     prompt with less than a whole text, set dataset_columns='{{prompt: TEMPLATE}}'"
                );
            }
            let data = &mut settings.data;
            data.template_date = data.template_date.or(trained.data.template_date);
            if !names_columns {
                data.dataset_text_field = trained.data.dataset_text_field;
            }
        }
        if let Some(recorded) = recorded {
            recorded.limit(&mut settings.data);
            if self.format != Some(PromptFormat::Plain) {
                mappings = recorded.dataset_columns;
                if !names_columns {
                    settings.data.dataset_text_field = recorded.dataset_text_field;
                }
            }
        }
        if names_columns {
            // A system message that is the same for every row does not depend on the columns' names.
            let system = mappings.first().and_then(|it| it.get_key_value("system"));
            let system =
                ColumnSources::from_iter(system.map(|(key, it)| (key.clone(), it.clone())));
            let rules = PromptRules {
                mappings: vec![system.clone()],
                ..PromptRules::default()
            };
            let mut own = settings.data.dataset_columns.clone();
            if rules.columns()?.is_empty() {
                own = system.into_iter().chain(own).collect();
            }
            mappings = vec![own];
        } else if mappings.iter().all(ColumnSources::is_empty) {
            let mut config = settings.data_config();
            config.data.dataset_name = input.map(String::from);
            mappings = config.column_mappings()?;
        }
        if self.rules.system.is_some() {
            (mappings.iter_mut()).for_each(|mapping| drop(mapping.remove("system")));
        }
        self.rules.mappings = mappings;
        Ok(())
    }

    /// Takes the `system_prompt` of the run that trained the model on chats, unless one is given.
    pub fn follow_system_prompt(&mut self, settings: &Settings) {
        let name = &settings.model_name_or_path;
        let trained = self.run_settings(settings).ok().flatten();
        let is_chat = || {
            let format = ModelFiles::open(name, None).and_then(|it| PromptFormat::recorded(&it));
            matches!(format, Ok(Some(PromptFormat::Chat)))
        };
        if self.rules.system.is_none()
            && let Some(system) = trained
                .and_then(|it| it.system_prompt)
                .filter(|_| is_chat())
        {
            log::info!("Using the run's system_prompt (see --system)");
            self.rules.system = Some(system);
        }
    }

    /// The settings of the run that trained the model, unless there is none or `--raw` ignores it.
    fn run_settings(&self, settings: &Settings) -> Result<Option<Settings>> {
        let run = RunFolder::holding(&settings.model_name_or_path);
        let run = run.filter(|_| self.format != Some(PromptFormat::Plain));
        let trained = run.map(|run| {
            RunFolder::settings_of(&run)
                .with_context(|| format!("cannot read how {} was trained", run.display()))
        });
        trained.transpose()
    }

    /// The prompting of rows like `samples`, which leaves out the columns that training did not have.
    /// Also returns whether that is in doubt, since the run's data cannot be read.
    pub(super) fn for_rows(
        &self,
        samples: &RowSamples,
        settings: &Settings,
    ) -> Result<(Self, bool)> {
        let strays = (self.run_settings(settings)?)
            .map(|run| samples.strays(|| run.data_config().training_columns().ok()));
        let is_in_doubt = strays == Some(None);
        let rules = PromptRules {
            left_out: strays.flatten().unwrap_or_default(),
            ..self.rules.clone()
        };
        Ok((Self { rules, ..*self }, is_in_doubt))
    }

    /// Logs which columns make the prompts, given what [`Prompter::columns_read`] returns.
    pub(super) fn log_columns(&self, read: &BTreeMap<String, bool>, is_in_doubt: bool) {
        let list = |names: Vec<&String>| {
            Vec::from_iter(
                names
                    .iter()
                    .map(|name| format!("`{}`", name.escape_debug())),
            )
            .join(", ")
        };
        let made = match read.len() {
            0 => "The prompt is made from no column".into(),
            _ => format!("The prompt is made from {}", list(read.keys().collect())),
        };
        let left_out = (self.rules.left_out.iter()).filter(|name| !read.contains_key(*name));
        let optional = read.keys().filter(|name| read[*name]);
        match (list(left_out.collect()), list(optional.collect())) {
            (left_out, _) if !left_out.is_empty() => log::info!(
                "{made}, and not from {left_out}, which the run's training data did not have"
            ),
            (_, optional) if is_in_doubt && !optional.is_empty() => log::warn!(
                "{made}. The run's training data cannot be read here, and may not have had \
                 {optional}: rename any column that does not belong in the prompt"
            ),
            _ => log::info!("{made}"),
        }
    }

    /// The format that a flag asks for, or else the one that the model was trained on.
    pub fn format_for(&self, model: &ServedModel) -> Result<PromptFormat> {
        let (name, can_chat) = (&model.name, model.tokenizer.prompts_are_chats());
        let format = match self.format {
            Some(PromptFormat::Plain) => return Ok(PromptFormat::Plain),
            Some(format) => format,
            None => model.prompt_format()?,
        };
        let refusal = match (format, can_chat, self.rules.system.is_some()) {
            (PromptFormat::Chat, false, _) => {
                anyhow!("a chat needs a chat template, and {name} has none: add --raw")
            }
            (PromptFormat::Plain, false, true) => {
                anyhow!("--system needs a chat template, and {name} has none")
            }
            (PromptFormat::Plain, true, true) => anyhow!(
                "--system needs a chat, and {name} was trained on plain text: put the text in \
                 the prompt, or add --chat"
            ),
            (PromptFormat::Plain | PromptFormat::Alpaca, true, _) => {
                log::info!("Prompting {format}, as in training (see --chat)");
                return Ok(format);
            }
            _ => return Ok(format),
        };
        Err(BadConfig::mark(refusal))
    }

    /// The builder of the prompts for the rows that start with `first`.
    pub(super) fn prompter<'m>(
        &self,
        first: &Row,
        settings: &Settings,
        model: &'m ServedModel,
    ) -> Result<Prompter<'m>> {
        let tokenizer = &model.tokenizer;
        let style = match self.format_for(model)? {
            PromptFormat::Plain => (TextPrompt::Unchanged, None),
            PromptFormat::Alpaca => (TextPrompt::Alpaca, None),
            PromptFormat::Chat => (TextPrompt::UserTurn, PromptFormat::reply_marker(tokenizer)),
        };
        let data = &settings.data;
        Prompter::new(first, &self.rules, data, style, tokenizer, model.context())
            .with_context(|| first.origin.clone())
            .map_err(BadConfig::mark)
    }
}
