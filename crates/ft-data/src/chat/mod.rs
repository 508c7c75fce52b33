//! Renders chats with a model's Jinja template, as transformers' `apply_chat_template` does, and
//! finds the loss mask in the result.
//!
//! `message`, `parts`, `flags` and `tools` read a chat in any of the formats that data sets use.
//! `template` compiles and renders a template, and `probe` finds out how it writes turns.
//! `placeholder` keeps a message's text apart from the template's markers, `trace` finds where that
//! text was rendered, and `loss_mask` checks that nothing was dropped and marks the replies.
//! `plain` is the fast path for simple chats.
//!
//! For a server, `request` renders a chat with tools, and `reply` splits the model's answer into
//! reasoning, content and the calls that `call_syntax` and `literal` read.

mod call_syntax;
mod fields;
mod flags;
mod jinja;
mod literal;
mod loss_mask;
mod message;
mod parts;
mod placeholder;
mod plain;
mod probe;
mod reply;
#[cfg(test)]
mod reply_tests;
mod request;
mod template;
#[cfg(test)]
mod tests;
mod tools;
mod trace;

pub use call_syntax::ToolCall;
pub use fields::{text_of, turn};
pub use jinja::environment;
pub use loss_mask::{LossTargets, MaskedChat, render_with_loss_mask};
pub use message::{Conversation, Message, role_of};
pub use placeholder::RenderedChat;
pub use probe::{NEXT, QUESTION, REPLY};
pub use reply::{Reply, ReplyParser};
pub use request::{CALL_ID_LENGTH, ChatRequest, ToolChoice};
pub use template::{ChatTemplate, Templates};
pub use tools::tool_definitions;
