//! The form of the prompts that a model was trained on, which is saved with it.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use ft_data::{ALPACA_INSTRUCTION, ALPACA_RESPONSE, Dataset, Message, Prompt, Tokenizer};
use ft_hub::ModelFiles;

/// The number of training rows that are sampled to detect the prompt format.
const SAMPLED_ROWS: usize = 16;

/// How a user's text is given to a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PromptFormat {
    /// The text is given unchanged, for the model to continue.
    #[default]
    Plain,
    /// The text becomes a user message, rendered by the chat template.
    Chat,
    /// The text goes between `### Instruction:` and `### Response:`.
    Alpaca,
}

impl PromptFormat {
    /// The key that records the format in `generation_config.json`, a file that checkpoints,
    /// exports and uploads all carry.
    pub const KEY: &str = "ft_prompt_format";

    /// Detects a split's format. Decoded tokens are inspected, so that chats are also recognised
    /// where they came as rendered text or as token ids.
    pub fn of_data(data: &Dataset, is_conversational: bool, tokenizer: &Tokenizer) -> Result<Self> {
        if is_conversational {
            return Ok(Self::default_for(tokenizer));
        }
        let sample = data.sample(SAMPLED_ROWS)?;
        let texts = sample.iter().map(|row| tokenizer.decode(&row.input_ids));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        // A plain corpus may quote a marker now and then, so most rows must have it.
        let most_have = |marker: &str| {
            2 * texts.iter().filter(|text| text.contains(marker)).count() > texts.len()
        };
        Ok(match Self::reply_marker(tokenizer) {
            Some(marker) if most_have(&marker) => Self::Chat,
            _ if most_have(ALPACA_INSTRUCTION) && most_have(ALPACA_RESPONSE) => Self::Alpaca,
            _ => Self::Plain,
        })
    }

    /// The format that a model's files record, if `ft` trained it.
    pub fn recorded(files: &ModelFiles) -> Result<Option<Self>> {
        let config = files.json("generation_config.json")?.unwrap_or_default();
        Deserialize::deserialize(&config[Self::KEY])
            .with_context(|| format!("cannot read `{}` in generation_config.json", Self::KEY))
    }

    /// The format to assume for a model that records none.
    pub fn default_for(tokenizer: &Tokenizer) -> Self {
        match tokenizer.prompts_are_chats() {
            true => Self::Chat,
            false => Self::Plain,
        }
    }

    /// The text that the chat template puts between a user's message and the reply to it.
    pub fn reply_marker(tokenizer: &Tokenizer) -> Option<String> {
        const QUESTION: &str = "A first question";
        if !tokenizer.prompts_are_chats() {
            return None;
        }
        let chat = [("user", QUESTION), ("assistant", "Yes"), ("user", "Why")];
        let chat = chat.map(|(role, text)| Message::new(role, text));
        let after_question = |messages| {
            let text = tokenizer.decode(&tokenizer.chat_prompt(messages).ok()?);
            Some(text.ok()?.split_once(QUESTION)?.1.to_owned())
        };
        // A generation prompt may add text that an earlier reply lacks, such as `<think>`, so the
        // marker is the prefix that the two share.
        let (last, earlier) = (after_question(&chat[..1])?, after_question(&chat)?);
        let shared = last.chars().zip(earlier.chars());
        let marker = String::from_iter(shared.map_while(|(a, b)| (a == b).then_some(a)));
        Some(marker.trim().to_owned()).filter(|marker| !marker.is_empty())
    }

    /// The prompt for one request, which may come with a system message and with image files.
    pub fn prompt(
        self,
        tokenizer: &Tokenizer,
        system: Option<&str>,
        text: &str,
        images: &[PathBuf],
    ) -> Result<Prompt> {
        if self == Self::Chat {
            let system = system.map(|text| (Message::new("system", text), Vec::new()));
            let user = (Message::new("user", text), images.to_vec());
            return tokenizer.chat_prompt_about(&Vec::from_iter(system.into_iter().chain([user])));
        }
        tokenizer.text_prompt_about(&self.text(system, text), images)
    }

    /// The text of a prompt in a format other than a chat.
    pub(crate) fn text(self, system: Option<&str>, text: &str) -> String {
        let system = system.map_or(String::new(), |system| format!("{system}\n\n"));
        system + &self.wrap(text)
    }

    /// Wraps `text` in Alpaca's headings, if the format is Alpaca and the text lacks them.
    pub(super) fn wrap(self, text: &str) -> String {
        match self == Self::Alpaca && !text.contains(ALPACA_INSTRUCTION) {
            true => format!("{ALPACA_INSTRUCTION}{text}{ALPACA_RESPONSE}"),
            false => text.into(),
        }
    }
}

/// Prints the words that complete the sentence "Give prompts ...".
impl fmt::Display for PromptFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Plain => "as plain text, with no chat template",
            Self::Chat => "through the chat template",
            Self::Alpaca => "between `### Instruction:` and `### Response:`, with no chat template",
        })
    }
}
