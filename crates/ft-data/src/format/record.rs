//! What a row holds once its format is known, before it is tokenised.

use serde::{Deserialize, Serialize};

use crate::chat::Conversation;
use crate::image::ImageSource;
use crate::reward_row::RewardRow;

/// A row, before it is tokenised.
pub enum Record {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// A chat. If it came as a prompt and a completion, `prompt` is the number of messages in the
    /// prompt.
    Chat {
        conversation: Conversation,
        prompt: Option<usize>,
    },
    Tokens {
        ids: Vec<u32>,
        loss_mask: Vec<bool>,
    },
}

impl Record {
    /// All of the record's text, concatenated, for checks that search it.
    pub fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Completion { prompt, completion } => [prompt.as_str(), completion].concat(),
            Self::Chat { conversation, .. } => conversation.text(),
            Self::Tokens { .. } => String::new(),
        }
    }

    /// The completion, or a chat's last reply.
    pub fn reply(&self) -> Option<String> {
        match self {
            Self::Completion { completion, .. } => Some(completion.clone()),
            Self::Chat { conversation, .. } => conversation.last_reply(),
            Self::Text(_) | Self::Tokens { .. } => None,
        }
    }
}

/// A row's images, reference answers and columns for rewards, which are stored beside its tokens.
#[derive(Default, Deserialize, Serialize)]
pub struct Attachment {
    pub images: Vec<ImageSource>,
    /// The reference answers to a visual question.
    pub answers: Vec<String>,
    /// The row, if it is a prompt to sample from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row: Option<RewardRow>,
}
