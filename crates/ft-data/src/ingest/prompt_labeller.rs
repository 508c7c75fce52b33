//! Tokenises a prompt to sample from, as TRL's `GRPOTrainer` does. A prompt is never truncated.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::labeller::Labeller;
use crate::chat::turn;
use crate::format::RolloutPrompt;
use crate::image::Tiling;
use crate::limits::LengthLimit;
use crate::row::Fields;
use crate::source::Chunk;
use crate::store::LabelledToken;
use crate::tokenizer::{Tokenizer, check_bytes};
use crate::truncation::TruncatedExample;

/// A text is dropped untokenised only if it has too many bytes for at least this many tokens, since
/// a few tokens may be much longer than the average.
const LEAST_CHECKED_TOKENS: usize = 1024;

/// How the prompts of one split become examples.
#[derive(Clone, Copy)]
pub struct PromptLabeller<'t> {
    pub tokenizer: &'t Tokenizer,
    pub limit: LengthLimit,
}

impl PromptLabeller<'_> {
    /// The tokens of a prompt, with one placeholder for each of its `images`. There are none if the
    /// prompt is plainly too long.
    pub fn tokenise(
        self,
        labeller: &Labeller,
        prompt: RolloutPrompt,
        images: usize,
    ) -> Result<Vec<LabelledToken>> {
        let tokenizer = self.tokenizer;
        let text = match &prompt {
            RolloutPrompt::Text(text) => text,
            RolloutPrompt::Chat(chat) => &chat.text(),
        };
        if check_bytes(text, self.limit.length.max(LEAST_CHECKED_TOKENS)).is_err() {
            return Ok(Vec::new());
        }
        let ids = match prompt {
            RolloutPrompt::Text(text) => tokenizer.text_ids(&text, images)?,
            RolloutPrompt::Chat(mut chat) if tokenizer.has_prefix() => {
                chat.extend([turn("assistant", "")])?;
                let [request, _] = (chat.into_exchange())
                    .context("PaliGemma answers one prompt, so a chat must be one user's turn")?;
                tokenizer.text_ids(&request, images)?
            }
            RolloutPrompt::Chat(chat) => tokenizer.continuation_ids(chat)?,
        };
        ensure!(
            !ids.is_empty(),
            "the prompt has no tokens; fill it in or remove the row"
        );
        labeller.label_prompt(&ids, images)
    }

    /// Places the prompt's images. A prompt that is then too long is dropped, since its end asks the
    /// model to answer and its start says what.
    pub fn place(
        self,
        labeller: &Labeller,
        tokens: Vec<LabelledToken>,
        tilings: Vec<Tiling>,
    ) -> Result<TruncatedExample> {
        let (tokens, placed) = match tokens.is_empty() {
            true => Default::default(),
            false => labeller.place(tokens, tilings)?,
        };
        let mut example = TruncatedExample {
            full_len: tokens.len(),
            kept: tokens.len(),
            tokens,
            placed,
        };
        if example.full_len > self.limit.length {
            example.drop_tokens();
        }
        Ok(example)
    }
}

/// The cells of a JSON row that are numbers, but that `fields` has as text to keep their spelling. An
/// integer that no 64 bits hold stays text, so that it keeps its digits.
pub fn numbers_read_as_text(fields: &Fields, chunk: &Chunk, index: usize) -> Fields {
    let number = |text: &str| {
        let number = text.parse().ok().map(Value::Number);
        number.filter(|_| text.contains(['.', 'e', 'E']))
    };
    if !(fields.values()).any(|cell| cell.as_str().and_then(number).is_some()) {
        return Fields::new();
    }
    let written = chunk.json_cells(index).into_iter();
    (written.filter_map(|(name, cell)| Some((name, number(cell.get())?)))).collect()
}
