//! Builds the prompts of requests to a server, whose images are in memory.

use anyhow::Result;
use tokenizers::Decoder;

use super::Tokenizer;
use crate::chat::{ChatRequest, ReplyParser, text_of};
use crate::image::{ImageSource, Prompt};
use crate::limits::PromptTooLong;

/// The most bytes of text for each token of the context. Real text has about four, so a longer text
/// is refused without the time and memory that tokenising it would take.
const MAX_BYTES_PER_TOKEN: usize = 32;
const MAX_TEXT_BYTES: usize = 4 << 20;

impl Tokenizer {
    /// The prompt for a chat, and a parser for the reply. A prompt of over `context` tokens fails
    /// with [`PromptTooLong`], before any image is decoded.
    pub fn chat_request(
        &self,
        mut request: ChatRequest,
        context: usize,
    ) -> Result<(Prompt, ReplyParser)> {
        let images = inline(request.images.iter_mut().map(std::mem::take));
        let layout = (!images.is_empty()).then(|| self.layout()).transpose()?;
        // Some templates take quadratic time, so a chat that is plainly too long is not rendered.
        let texts = String::from_iter(request.messages.iter().map(text_of));
        check_bytes(&texts, context)?;
        let (mut chat, parser) = request.render(self.templates()?)?;
        check_bytes(&chat.text, context)?;
        if let Some(layout) = layout {
            chat = chat.with_images(&layout, &mut []);
        }
        let ids = self.encode_chat(&chat)?;
        PromptTooLong::check(ids.len(), context, "tokens")?;
        Ok((self.prompt_about(ids, images, context)?, parser))
    }

    /// Like [`Self::chat_request`], for plain text about `images`, which are files in Base64.
    pub fn text_request(&self, text: &str, images: Vec<String>, context: usize) -> Result<Prompt> {
        check_bytes(text, context)?;
        let ids = self.text_ids(text, images.len())?;
        PromptTooLong::check(ids.len(), context, "tokens")?;
        self.prompt_about(ids, inline(images), context)
    }

    /// The bytes that a token adds to a text, which may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let token = self.inner.id_to_token(id).unwrap_or_default();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        if added.contains_key(&id) {
            return token.into();
        }
        let space = (self.inner.get_decoder()).and_then(|it| it.decode(vec!["Ġ".into()]).ok());
        if space.as_deref() == Some(" ") {
            return token.chars().map(byte_of).collect();
        }
        let hex = token
            .strip_prefix("<0x")
            .and_then(|it| it.strip_suffix('>'));
        match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => vec![byte],
            None => token.replace('▁', " ").into(),
        }
    }
}

/// The byte that a character of a byte-level vocabulary stands for. The bytes that Latin-1 does not
/// print take the characters from U+0100 on, in order.
fn byte_of(character: char) -> u8 {
    u8::try_from(character).unwrap_or_else(|_| {
        let mut unprintable = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
        unprintable.nth(character as usize - 0x100).unwrap_or(b'?')
    })
}

fn inline(images: impl IntoIterator<Item = String>) -> Vec<ImageSource> {
    images.into_iter().map(ImageSource::Inline).collect()
}

pub fn check_bytes(text: &str, context: usize) -> Result<(), PromptTooLong> {
    let limit = MAX_TEXT_BYTES.min(context.saturating_mul(MAX_BYTES_PER_TOKEN));
    PromptTooLong::check(text.len(), limit, "bytes")
}
