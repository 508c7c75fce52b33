//! A model's tokenizer and chat template, as transformers' `AutoTokenizer` would load them.

mod additions;
mod bytes;
mod class;
mod config;
mod encoder;
mod images;
mod load;
mod markers;
mod plain;
mod request;
mod split_points;
mod stream;
#[cfg(test)]
mod tests;
mod trainer;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Error, Result};
use serde_json::{Map, Value, json};

use crate::chat::{ChatTemplate, Conversation, Message, RenderedChat, Templates};
use crate::image::{IMAGE_FILE, Processor};
use crate::task::LabelMap;
pub use additions::TokenizerAdditions;
pub use class::{QWEN_WORDS, QWEN3_5_WORDS};
use config::TokenizerConfig;
pub use encoder::{Encoder, Token};
pub use request::check_bytes;
use split_points::SplitPoints;
pub use stream::DecodeStream;
pub use trainer::TokenizerTrainer;

/// Turns text and chats into token ids, and ids back into text.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Special tokens by role (`eos_token`, ...), which chat templates see as variables.
    special: Map<String, Value>,
    /// The ids that the tokenizer adds before plain text, such as BOS. `trailing` holds those that
    /// it adds after.
    leading: Vec<u32>,
    trailing: Vec<u32>,
    /// The ids that the tokenizer adds before, between and after a pair of texts.
    pair_affixes: [Vec<u32>; 3],
    /// The `eos_token_id`s of the generation config.
    generation_stops: Vec<u32>,
    suppressed_tokens: Vec<u32>,
    /// The chat templates, if the model has any. A compile error is kept until a chat needs them,
    /// so that it cannot stop a run on plain text.
    templates: Option<Result<Templates, String>>,
    /// The Jinja sources of all templates but the default one, by name.
    named_templates: BTreeMap<String, String>,
    /// The image processor, if the model reads images. A load error is kept until an image needs
    /// it.
    processor: Option<Result<Processor, String>>,
    split_points: OnceLock<SplitPoints>,
    /// The [`TokenizerTrainer::fingerprint`], if this run trained the tokenizer.
    training_fingerprint: Option<String>,
    /// The labels of the classifier that the tokenizer belongs to.
    saved_labels: Option<LabelMap>,
    /// The `pad_token_id` in the config of that classifier or reward model.
    saved_pad_id: Option<u32>,
}

impl AsRef<tokenizers::Tokenizer> for Tokenizer {
    fn as_ref(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }
}

impl Tokenizer {
    fn new(inner: tokenizers::Tokenizer, config: TokenizerConfig) -> Result<Self> {
        let probe = inner.encode_fast("a", true).map_err(Error::from_boxed)?;
        let (ids, added) = (probe.get_ids(), probe.get_special_tokens_mask());
        let first = added.iter().take_while(|&&added| added == 1).count();
        let last = added[first..].iter().rev();
        let end = ids.len() - last.take_while(|&&added| added == 1).count();
        let templates = config.chat_template.map(|default| {
            Templates::new(
                default,
                config.tool_template,
                &config.special,
                &config.generation_stops,
                &inner,
            )
            .map_err(|error| format!("{error:#}"))
        });
        let mut leading = ids[..first].to_vec();
        if config.requires_bos && leading.is_empty() {
            let bos = config.special.get("bos_token").and_then(Value::as_str);
            leading.extend(bos.and_then(|bos| inner.token_to_id(bos)));
        }
        let pair = (inner.encode_fast(("a", "a"), true)).map_err(Error::from_boxed)?;
        let (mut pair_affixes, mut texts) = <([Vec<u32>; 3], usize)>::default();
        for (&id, &added) in pair.get_ids().iter().zip(pair.get_special_tokens_mask()) {
            match added {
                1 => pair_affixes[texts.div_ceil((end - first).max(1)).min(2)].push(id),
                _ => texts += 1,
            }
        }
        if first == 0 {
            pair_affixes[0].clone_from(&leading);
        }
        Ok(Self {
            pair_affixes,
            leading,
            trailing: ids[end..].to_vec(),
            inner,
            special: config.special,
            generation_stops: config.generation_stops,
            suppressed_tokens: config.suppressed_tokens,
            templates,
            named_templates: config.named_templates,
            processor: None,
            split_points: OnceLock::new(),
            training_fingerprint: None,
            saved_labels: None,
            saved_pad_id: None,
        })
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, false);
        Ok(encoding.map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(Error::from_boxed)
    }

    /// A function that takes ids one at a time and returns the text that each completes, which is
    /// empty in the middle of a character.
    pub fn decode_stream(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = DecodeStream::default();
        move |id| stream.step(self, id)
    }

    /// The ids from which the model continues `text`: BOS, if the model has one, and the text.
    pub fn text_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok([self.special_affixes(text).0, &self.encode(text)?].concat())
    }

    /// The ids from which the model writes the next assistant turn.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let conversation = Conversation::from_messages(messages)?;
        self.encode_chat(&self.template(&conversation)?.prompt(conversation)?)
    }

    /// The text that [`Self::chat_prompt`] encodes.
    pub fn chat_text(&self, messages: &[Message]) -> Result<String> {
        let conversation = Conversation::from_messages(messages)?;
        Ok(self.template(&conversation)?.prompt(conversation)?.text)
    }

    fn encode_chat(&self, chat: &RenderedChat) -> Result<Vec<u32>> {
        let encoding = plain::encode(&self.inner, &chat.text, &chat.plain)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The ids that end generation: EOS first, then the generation config's, then the chat
    /// template's end-of-turn token.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let end_of_turn = self
            .templates()
            .into_iter()
            .flat_map(Templates::end_of_turn);
        let configured = self.generation_stops.iter().copied();
        let mut stops = Vec::new();
        for id in self
            .special_id("eos_token")
            .into_iter()
            .chain(configured)
            .chain(end_of_turn)
        {
            if !stops.contains(&id) {
                stops.push(id);
            }
        }
        stops
    }

    /// The ids that generation never chooses. The unified Gemma 4 lists its media markers.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.suppressed_tokens
    }

    /// Whether the model has a chat template, its own or from `chat_template_path`.
    pub fn has_chat_template(&self) -> bool {
        self.templates.is_some()
    }

    /// The Jinja source of the chat template in use.
    pub fn chat_template(&self) -> Option<&str> {
        Some(self.templates().ok()?.default.source())
    }

    /// The special token with this role, such as `eos_token`, `bos_token` or `pad_token`.
    pub fn special_token(&self, role: &str) -> Option<&str> {
        self.special.get(role)?.as_str()
    }

    /// The id of [`Self::special_token`].
    pub fn special_id(&self, role: &str) -> Option<u32> {
        self.token_id(self.special_token(role)?)
    }

    /// A token as the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// Records the labels and the `pad_token_id` of a model that has a score head already. Data is
    /// then labelled and pooled as that model's was.
    pub fn for_score_head(self, labels: Option<LabelMap>, pad_id: Option<u32>) -> Self {
        Self {
            saved_labels: labels,
            saved_pad_id: pad_id,
            ..self
        }
    }

    /// Renders every chat with these template variables, such as `enable_thinking`, unless the chat
    /// has its own values for them.
    pub fn with_chat_variables(mut self, variables: &Map<String, Value>) -> Self {
        if let Some(Ok(templates)) = &mut self.templates {
            templates.set_variables(variables);
        }
        self
    }

    /// The labels given to [`Self::for_score_head`].
    pub fn saved_labels(&self) -> Option<&LabelMap> {
        self.saved_labels.as_ref()
    }

    /// The id that pooling passes over: that of the setting `pad_token`, the score head's own, the
    /// tokenizer's padding token, or its EOS.
    pub fn pad_id(&self, pad_token: Option<&str>) -> Result<Option<u32>> {
        let Some(token) = pad_token else {
            let own = self.saved_pad_id.or(self.special_id("pad_token"));
            return Ok(own.or(self.special_id("eos_token")));
        };
        let id = self.token_id(token).with_context(|| {
            format!("pad_token `{token}` is not a token of this model; name one, or leave it unset")
        });
        id.map(Some).map_err(ft_config::BadConfig::mark)
    }

    pub(super) fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// How many tokens there are, added ones included.
    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// The tokenizer as a `tokenizer.json`, with its added tokens and the pipeline in use.
    pub fn to_json(&self) -> Result<String> {
        self.inner.to_string(false).map_err(Error::from_boxed)
    }

    /// Writes `tokenizer.json`, `tokenizer_config.json`, the chat templates in use and any image
    /// processor into `folder`, in a form from which transformers gives the same tokens.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let mut config = self.special.clone();
        config.insert("tokenizer_class".into(), json!("PreTrainedTokenizerFast"));
        config.extend(
            (self.training_fingerprint.as_ref()).map(|training_fingerprint| {
                (TokenizerTrainer::KEY.into(), json!(training_fingerprint))
            }),
        );
        let tokenizer = self.to_json()?;
        let config = serde_json::to_string_pretty(&config)?;
        let processor = self
            .processor()?
            .map(|processor| format!("{:#}", processor.config));
        let files = [
            (IMAGE_FILE, processor.as_deref()),
            ("tokenizer.json", Some(tokenizer.as_str())),
            ("tokenizer_config.json", Some(config.as_str())),
            ("chat_template.jinja", self.chat_template()),
        ];
        for (name, text) in files {
            let path = folder.join(name);
            if let Some(text) = text {
                fs::write(&path, text)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        let templates = TokenizerAdditions {
            named_templates: self.named_templates.clone(),
            ..TokenizerAdditions::default()
        };
        templates.write(folder)
    }

    /// The ids to add before and after plain `text`. Text that starts with BOS is taken to be
    /// already rendered, and gets none.
    pub(super) fn special_affixes(&self, text: &str) -> (&[u32], &[u32]) {
        match self.special_token("bos_token") {
            Some(bos) if text.starts_with(bos) => (&[], &[]),
            _ => (&self.leading, &self.trailing),
        }
    }

    pub(super) fn pair_affixes(&self) -> &[Vec<u32>; 3] {
        &self.pair_affixes
    }

    /// The template that renders `conversation`.
    pub(super) fn template(&self, conversation: &Conversation) -> Result<&ChatTemplate> {
        Ok(self.templates()?.for_conversation(conversation))
    }

    fn templates(&self) -> Result<&Templates> {
        let templates = self.templates.as_ref().context(
            "this model has no chat template; set chat_template_path to a Jinja file or to a model \
             that has one, or use an instruction-tuned model",
        )?;
        templates
            .as_ref()
            .map_err(|error| Error::msg(error.clone()))
    }
}
