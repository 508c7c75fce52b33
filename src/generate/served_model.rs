//! One of a generator's models, as those who build its prompts see it.

use std::sync::OnceLock;

use anyhow::Result;

use super::{prompting::trained_format, request::Request};
use crate::{
    checkpoint::{PromptFormat, RunFolder},
    config::Settings,
};
use ft_data::Tokenizer;
use ft_hub::ModelFiles;
use ft_models::DecoderConfig;

/// A model's tokenizer and limits, which other threads may use while the generator runs.
pub struct ServedModel {
    /// The Hub id or the folder that it was opened as.
    pub name: String,
    pub tokenizer: Tokenizer,
    config: DecoderConfig,
    context: usize,
    files: ModelFiles,
    /// Found on first use, since a run that did not record its format has its data read again.
    prompt_format: OnceLock<PromptFormat>,
}

impl ServedModel {
    pub(super) fn new(
        settings: &Settings,
        files: ModelFiles,
        tokenizer: Tokenizer,
        config: DecoderConfig,
    ) -> Self {
        // Whoever sets `chat_template_path` wants chat prompts, whatever the model was trained on.
        let prompt_format = match settings.data.chat_template_path {
            Some(_) => PromptFormat::default_for(&tokenizer).into(),
            None => OnceLock::new(),
        };
        // A run's chats keep the template variables that they were sampled with.
        let run = RunFolder::holding(&settings.model_name_or_path);
        let tokenizer = match run.and_then(|run| RunFolder::settings_of(&run).ok()) {
            Some(run) => tokenizer.with_chat_variables(&run.chat_template_kwargs.0),
            None => tokenizer,
        };
        Self {
            name: settings.model_name_or_path.clone(),
            tokenizer: tokenizer.within(settings.max_memory),
            context: config.context,
            config,
            files,
            prompt_format,
        }
    }

    /// The format of the prompts that the model was trained on. For a model that `ft` did not
    /// train, or with `chat_template_path`, it is a chat if there is a chat template.
    pub fn prompt_format(&self) -> Result<PromptFormat> {
        if let Some(&format) = self.prompt_format.get() {
            return Ok(format);
        }
        let format = trained_format(&self.name, &self.files, &self.tokenizer)?;
        Ok(*self.prompt_format.get_or_init(|| format))
    }

    /// Limits the context to the tokens that the KV cache holds.
    pub(super) fn within(self, cached: usize) -> Self {
        let context = self.context.min(cached);
        Self { context, ..self }
    }

    /// The most tokens that the model can read, and that the KV cache can hold.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Refuses a request that this model cannot answer.
    pub fn check(&self, request: &Request) -> Result<()> {
        request.check(&self.config)
    }
}
