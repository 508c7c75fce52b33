//! Log-probabilities in the two forms of OpenAI's API.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::generate::TokenLogprob;
use ft_data::Tokenizer;

/// What OpenAI reports for a token that is too unlikely to measure. JSON has no infinity.
const LOWEST: f32 = -9999.0;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat { content: Vec<ChatToken> },
    Text(TextLogprobs),
}

#[derive(Serialize)]
pub struct ChatToken {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken>>,
}

impl ChatToken {
    pub fn new(tokenizer: &Tokenizer, chosen: &TokenLogprob) -> Self {
        let plain = |(token, logprob): (u32, f32)| {
            let bytes = tokenizer.token_bytes(token);
            Self {
                token: spell(&bytes),
                logprob: logprob.max(LOWEST),
                bytes,
                top_logprobs: None,
            }
        };
        Self {
            top_logprobs: Some(chosen.top.iter().copied().map(plain).collect()),
            ..plain((chosen.token, chosen.logprob))
        }
    }
}

/// The form of `/v1/completions`: one list for each property of the tokens.
#[derive(Default, Serialize)]
pub struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// Where each token starts, in characters from the start of the prompt.
    text_offset: Vec<usize>,
}

impl TextLogprobs {
    /// Adds a token. Only the first of a prompt has no `score`.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        bytes: &[u8],
        score: Option<&TokenLogprob>,
        offset: usize,
    ) {
        // The chosen token is listed even if it is not among the likeliest.
        let top = score.map(|score| {
            let listed = score.top.iter().copied();
            let mut top = Map::new();
            for (token, logprob) in listed.chain([(score.token, score.logprob)]) {
                let entry = top.entry(spell(&tokenizer.token_bytes(token)));
                entry.or_insert(logprob.max(LOWEST).into());
            }
            top
        });
        self.tokens.push(spell(bytes));
        (self.token_logprobs).push(score.map(|it| it.logprob.max(LOWEST).into()));
        self.top_logprobs.push(top);
        self.text_offset.push(offset);
    }
}

/// A token's text, or OpenAI's escaped form if it is only part of a character.
fn spell(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap_or_else(|_| {
        let escaped = bytes.iter().map(|byte| format!("\\x{byte:02x}"));
        format!("bytes:{}", String::from_iter(escaped))
    })
}
