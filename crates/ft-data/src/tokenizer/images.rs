//! Builds the generation prompts of a model that reads images.

use std::path::PathBuf;

use anyhow::{Context, Error, Result};
use serde_json::{Value, json};

use super::Tokenizer;
use crate::chat::{ChatTemplate, Conversation, Message, RenderedChat};
use crate::image::{ImageLayout, ImageSource, Processor, Prompt, SpecialTokens, attach_images};
use crate::limits::PromptTooLong;

impl Tokenizer {
    /// The model's processor, or `None` if it reads no images.
    pub fn processor(&self) -> Result<Option<&Processor>> {
        let processor = self.processor.as_ref().map(Result::as_ref).transpose();
        processor.map_err(|error| Error::msg(error.clone()))
    }

    /// Limits the memory for decoding the images of a prompt to `max_memory`.
    pub fn within(mut self, max_memory: Option<bytesize::ByteSize>) -> Self {
        if let Some(Ok(processor)) = &mut self.processor {
            *processor = processor.within(max_memory);
        }
        self
    }

    /// Whether a prompt goes through the chat template. PaliGemma's never does, even if it has one.
    pub fn prompts_are_chats(&self) -> bool {
        self.has_chat_template() && !self.has_prefix()
    }

    pub(crate) fn has_prefix(&self) -> bool {
        matches!(self.processor(), Ok(Some(processor)) if processor.has_prefix())
    }

    /// Like [`Self::text_prompt`], with the images in `files` laid out as in training.
    pub fn text_prompt_about(&self, text: &str, files: &[PathBuf]) -> Result<Prompt> {
        self.prompt_about(
            self.text_ids(text, files.len())?,
            sources(files),
            usize::MAX,
        )
    }

    /// The ids of a plain prompt, with one placeholder for each of its `images`.
    pub(crate) fn text_ids(&self, text: &str, images: usize) -> Result<Vec<u32>> {
        match images == 0 && !self.has_prefix() {
            true => self.text_prompt(text),
            false => self.encode(&self.layout()?.prompt_text(text, images)?),
        }
    }

    /// The ids from which the model writes the next reply, with one placeholder for each image.
    pub(crate) fn conversation_ids(&self, conversation: Conversation) -> Result<Vec<u32>> {
        self.rendered_ids(conversation, ChatTemplate::prompt)
    }

    /// Like [`Self::conversation_ids`], but a reply that ends `conversation` is continued.
    pub(crate) fn continuation_ids(&self, conversation: Conversation) -> Result<Vec<u32>> {
        self.rendered_ids(conversation, ChatTemplate::continuation)
    }

    /// The ids of a whole chat, as a reward model reads it. The template also gets `variables`.
    pub fn transcript_ids(
        &self,
        messages: Vec<Value>,
        variables: serde_json::Map<String, Value>,
    ) -> Result<Vec<u32>> {
        let mut conversation = Conversation::new(messages)?;
        conversation.variables = variables;
        self.rendered_ids(conversation, ChatTemplate::transcript)
    }

    fn rendered_ids(
        &self,
        conversation: Conversation,
        render: fn(&ChatTemplate, Conversation) -> Result<RenderedChat>,
    ) -> Result<Vec<u32>> {
        let layout = (conversation.images > 0).then(|| self.layout());
        let layout = layout.transpose()?;
        let chat = render(self.template(&conversation)?, conversation)?;
        self.encode_chat(&match layout {
            Some(layout) => chat.with_images(&layout, &mut []),
            None => chat,
        })
    }

    /// Puts any `images` at their placeholders in `ids`.
    pub(crate) fn prompt_about(
        &self,
        ids: Vec<u32>,
        images: Vec<ImageSource>,
        context: usize,
    ) -> Result<Prompt> {
        match images.is_empty() {
            true => Ok(ids.into()),
            false => prompt_within(ids, images, &self.layout()?, context),
        }
    }

    /// Like [`Self::chat_prompt`], for a chat in which each message may come with image files.
    pub fn chat_prompt_about(&self, turns: &[(Message, Vec<PathBuf>)]) -> Result<Prompt> {
        let (messages, files): (Vec<_>, Vec<_>) = turns.iter().cloned().unzip();
        let mut conversation = Conversation::from_messages(&messages)?;
        for (message, files) in conversation.messages.iter_mut().zip(&files) {
            let images = files.iter().map(|_| json!({"type": "image"}));
            let text = json!({"type": "text", "text": message["content"]});
            message["content"] = images.chain([text]).collect::<Value>();
            conversation.images += files.len();
        }
        if conversation.images == 0 {
            return Ok(self.chat_prompt(&messages)?.into());
        }
        let ids = self.conversation_ids(conversation)?;
        self.prompt_about(ids, sources(&files.concat()), usize::MAX)
    }

    /// The text of a prompt, with one placeholder in place of each image's run of them.
    pub fn decode_prompt(&self, prompt: &Prompt) -> Result<String> {
        let mut ids = prompt.input_ids.clone();
        for image in prompt.images.iter().rev() {
            ids.drain(image.tokens.start + 1..image.tokens.end);
        }
        self.decode(&ids)
    }

    pub(crate) fn layout(&self) -> Result<ImageLayout<'_>> {
        let processor = self
            .processor()?
            .context("the model reads no images; use a vision-language model, such as SmolVLM")?;
        let special = SpecialTokens {
            roles: &self.special,
            tokenizer: &self.inner,
        };
        ImageLayout::new(processor, special, !self.leading.is_empty())
    }
}

fn sources(files: &[PathBuf]) -> Vec<ImageSource> {
    files.iter().cloned().map(ImageSource::File).collect()
}

/// Puts `images` at their placeholders in `ids`. They are decoded only if the prompt fits `context`.
pub(super) fn prompt_within(
    ids: Vec<u32>,
    mut images: Vec<ImageSource>,
    layout: &ImageLayout,
    context: usize,
) -> Result<Prompt> {
    layout.check_placeholders(&ids, images.len())?;
    let mut tilings = Vec::new();
    for image in &mut images {
        let checked = image.check(|path| Ok(path.into()), layout.processor, false)?;
        tilings.extend(checked.tilings);
    }
    let (tokens, placed) = layout.place(ids.into_iter().map(|id| (id, false)), tilings)?;
    PromptTooLong::check(tokens.len(), context, "tokens")?;
    let ids = tokens.iter().map(|token| token.0).collect();
    attach_images(layout.processor, ids, &images, &placed, tokens.len())
}
