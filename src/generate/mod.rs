//! Text generation: prefill, decoding with a KV cache, and sampling.

mod batch;
mod decode;
mod kv_cache;
mod prompting;
mod ranks;
mod sampler;

use std::sync::OnceLock;

use anyhow::Result;
use candle_core::Tensor;

#[cfg(test)]
pub(crate) use batch::answer;
pub(crate) use batch::{complete, continuations};
pub use decode::Decoding;
pub(crate) use decode::{Request, generate, logits};
pub(crate) use kv_cache::KvSlots;
pub(crate) use prompting::trained_format;
pub(crate) use ranks::{all_gather, gather};
pub use sampler::Sampling;

use crate::{
    checkpoint::PromptFormat,
    config::Settings,
    engine::Engine,
    load::{Loader, Purpose},
};
use ft_data::{Prompt, Tokenizer};
use ft_hub::ModelFiles;
use ft_runtime::comm::World;

/// Generates text from a Hub id, a model's folder or an adapter's folder.
pub struct Generator {
    engine: Engine,
    tokenizer: Tokenizer,
    name_or_path: String,
    files: ModelFiles,
    /// Found on first use, since a run that did not record its format has its data read again.
    prompt_format: OnceLock<PromptFormat>,
    cached: KvSlots,
    was_cut_short: bool,
}

impl Generator {
    /// Loads a Hub id or a folder, with the default settings.
    pub fn open(name_or_path: &str) -> Result<Self> {
        Self::new(&Settings {
            model_name_or_path: name_or_path.into(),
            ..Settings::default()
        })
    }

    /// Loads `model_name_or_path`. Of the other settings it uses the revision, the types, the
    /// backend and the chat template.
    pub fn new(settings: &Settings) -> Result<Self> {
        let backend = settings.open_backend(&mut World::alone())?;
        let files = ModelFiles::open(
            &settings.model_name_or_path,
            settings.model_revision.as_deref(),
        )?;
        let mut loader = Loader::new(settings, &files, Purpose::Generation, &*backend)?;
        // The tokenizer loads beside the weights, unless it may change their size.
        let load = || Tokenizer::for_settings(&files, &settings.data);
        let early = settings.data.may_add_tokens().then(load).transpose()?;
        if let Some((tokenizer, additions)) = &early {
            loader = loader.for_tokenizer(tokenizer, additions);
        }
        let (model, stored) = loader.open()?;
        let (tokenizer, parameters) = rayon::join(
            || early.map_or_else(load, Ok),
            || stored.load(&model, settings.seed),
        );
        let engine = Engine::new(model, backend, parameters?)?;
        let (tokenizer, _) = tokenizer?;
        // Whoever sets `chat_template_path` wants chat prompts, whatever the model was trained on.
        let prompt_format = match settings.data.chat_template_path {
            Some(_) => PromptFormat::default_for(&tokenizer).into(),
            None => OnceLock::new(),
        };
        Ok(Self {
            engine,
            tokenizer: tokenizer.within(settings.max_memory),
            name_or_path: settings.model_name_or_path.clone(),
            files,
            prompt_format,
            cached: KvSlots::default(),
            was_cut_short: false,
        })
    }

    /// Turns text or a chat into a prompt.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The format of the prompts that the model was trained on. For a model that `ft` did not
    /// train, or with `chat_template_path`, it is a chat if there is a chat template.
    pub fn prompt_format(&self) -> Result<PromptFormat> {
        if let Some(&format) = self.prompt_format.get() {
            return Ok(format);
        }
        let format = trained_format(&self.name_or_path, &self.files, &self.tokenizer)?;
        Ok(*self.prompt_format.get_or_init(|| format))
    }

    /// A user's text as a prompt in the trained format. [`PromptFormat::prompt`] builds one in any format.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        (self.prompt_format()?).prompt(&self.tokenizer, None, text, &[])
    }

    /// The most tokens that the model can read.
    pub fn context(&self) -> usize {
        self.engine.model.decoder.config.context
    }

    /// Whether the last answer ended at `max_new_tokens` or at the context, and not by itself.
    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short
    }

    /// Continues a prompt. Gives `on_text` each piece as it comes, and returns the whole. An
    /// error from `on_text` ends the answer, and is returned.
    ///
    /// A prefix that the prompt shares with the previous prompt and its answer is reused from the KV
    /// cache, as long as its images are the same. A model with recurrent layers reuses all of that, or
    /// else the previous prompt but for its last few tokens, or nothing.
    pub fn generate(
        &mut self,
        prompt: impl Into<Prompt>,
        decoding: &Decoding,
        mut on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<String> {
        let (mut decode, mut text) = (self.tokenizer.decode_stream(), String::new());
        let prompt = prompt.into();
        let context_left =
            (self.engine.model.decoder.config.context + 1).saturating_sub(prompt.input_ids.len());
        let mut tokens = 0;
        generate(
            &mut self.engine,
            &self.tokenizer,
            &mut self.cached,
            &Request::all(&[prompt], decoding),
            |_, token| {
                let piece = decode(token)?;
                tokens += 1;
                text += &piece;
                on_text(&piece)
            },
        )?;
        self.was_cut_short = tokens == decoding.max_new_tokens.min(context_left);
        Ok(text)
    }

    /// The f32 logits that follow each token, as a tensor of tokens by vocabulary.
    pub fn logits(&mut self, sequence: impl Into<Prompt>) -> Result<Tensor> {
        self.cached = KvSlots::default();
        logits(&mut self.engine, sequence)
    }
}
