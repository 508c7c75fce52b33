//! Splits a generated reply into reasoning, content and tool calls, as its text arrives.
//!
//! The result does not depend on where the text is cut into pieces. Text that may be the start of a
//! tag is held back until that is known.

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::call_syntax::{CallSyntax, ToolCall};
use super::literal::Cursor;

/// The tags that open and close reasoning: those of most families, Mistral's, and Gemma 4's.
const REASONING_TAGS: [(&str, &str); 3] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
];

/// A reply, or the part of one that a piece of its text completes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    /// The reasoning, without its tags and the white space around it.
    pub reasoning: String,
    /// The text that is meant for the user.
    pub content: String,
    /// The calls, each of them whole.
    pub calls: Vec<ToolCall>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Section {
    /// The reply is not parsed.
    #[default]
    Verbatim,
    /// Nothing but white space has come, so reasoning may still open.
    Start,
    Reasoning {
        closer: &'static str,
    },
    /// Nothing of the content has come, so Llama's bare JSON may still be a call.
    BeforeContent,
    Content,
    /// A block of calls has opened, and starts at this byte of the held text.
    Calls {
        body: usize,
    },
}

/// Parses one reply. The default parser takes all the text for content.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    section: Section,
    /// The text that has come and has not been returned.
    held: String,
    /// Whether white space is dropped, because it follows a tag.
    follows_tag: bool,
    syntax: Option<CallSyntax>,
    tools: Arc<[Value]>,
}

impl ReplyParser {
    /// A parser for the reply to `prompt`, which may already have opened the reasoning.
    pub(super) fn new(prompt: &str, syntax: Option<CallSyntax>, tools: Vec<Value>) -> Self {
        let closer = open_reasoning(prompt);
        Self {
            section: closer.map_or(Section::Start, |closer| Section::Reasoning { closer }),
            held: String::new(),
            follows_tag: closer.is_some(),
            syntax,
            tools: tools.into(),
        }
    }

    /// Takes the next piece of the reply, and returns what it completes. The last piece completes
    /// everything: a call that is malformed or cut short is then returned as content.
    pub fn push(&mut self, piece: &str, is_last: bool) -> Reply {
        let mut reply = Reply::default();
        self.held += piece;
        while let Some(next) = self.advance(&mut reply, is_last) {
            self.section = next;
        }
        reply
    }

    /// Moves what it can from the held text to `reply`. Returns the next section if this one ends.
    fn advance(&mut self, reply: &mut Reply, is_last: bool) -> Option<Section> {
        if self.follows_tag {
            self.take(self.held.len() - self.held.trim_start().len());
            self.follows_tag = self.held.is_empty();
        }
        let text = self.held.trim_start();
        let spaces = self.held.len() - text.len();
        match (self.section, self.syntax) {
            (Section::Start, _) => {
                let mut tags = REASONING_TAGS.into_iter();
                if let Some((opener, closer)) = tags.clone().find(|it| text.starts_with(it.0)) {
                    self.skip_tag(spaces + opener.len());
                    return Some(Section::Reasoning { closer });
                }
                (is_last || !tags.any(|it| it.0.starts_with(text)))
                    .then_some(Section::BeforeContent)
            }
            (Section::Reasoning { closer }, _) => {
                let found = self.held.find(closer);
                let end = found.unwrap_or_else(|| self.before_possible(closer, is_last));
                let length = self.held[..end].trim_end().len();
                reply.reasoning += &self.take(length);
                self.skip_tag(found? - length + closer.len());
                Some(Section::BeforeContent)
            }
            (Section::BeforeContent, Some(CallSyntax::Llama3)) if text.starts_with('{') => {
                Some(Section::Calls { body: spaces })
            }
            (Section::BeforeContent, _) if text.is_empty() && !is_last => None,
            (Section::BeforeContent, _) => Some(Section::Content),
            (Section::Content, Some(syntax)) => {
                let opener = syntax.opener();
                let found = self.held.find(opener);
                let end = found.unwrap_or_else(|| self.before_possible(opener, is_last));
                // White space before a call is not content, so it waits for what follows it.
                let length = match is_last && found.is_none() {
                    true => end,
                    false => self.held[..end].trim_end().len(),
                };
                reply.content += &self.take(length);
                let body = found? - length + opener.len();
                Some(Section::Calls { body })
            }
            (Section::Calls { body }, Some(syntax)) => {
                let Some((calls, rest)) = self.read_calls(syntax, body, is_last) else {
                    return is_last.then_some(Section::Verbatim);
                };
                reply.calls.extend(calls);
                self.skip_tag(self.held.len() - rest);
                Some(Section::Content)
            }
            (Section::Verbatim | Section::Content | Section::Calls { .. }, _) => {
                reply.content += &mem::take(&mut self.held);
                None
            }
        }
    }

    /// The calls that start at `body`, if they are complete, and the number of bytes after them.
    fn read_calls(
        &self,
        syntax: CallSyntax,
        body: usize,
        is_last: bool,
    ) -> Option<(Vec<ToolCall>, usize)> {
        let (rest, closer) = (&self.held[body..], syntax.closer());
        (is_last || rest.contains(closer?)).then_some(())?;
        let mut cursor = Cursor { rest };
        let calls = syntax.read(&mut cursor, &self.tools)?;
        let is_closed = closer.is_none_or(|closer| cursor.eat(closer).is_some());
        // A model may end its turn without the closing tag.
        (is_closed || is_last && cursor.rest.trim().is_empty())
            .then_some((calls, cursor.rest.len()))
    }

    /// The length of the held text without an ending that later text could complete to `tag`.
    fn before_possible(&self, tag: &str, is_last: bool) -> usize {
        let partial = (1..tag.len()).rfind(|&length| self.held.ends_with(&tag[..length]));
        self.held.len() - partial.filter(|_| !is_last).unwrap_or(0)
    }

    fn take(&mut self, length: usize) -> String {
        self.held.drain(..length).collect()
    }

    fn skip_tag(&mut self, end: usize) {
        self.take(end);
        self.follows_tag = true;
    }
}

/// The tag that closes the reasoning, if `prompt` ends by opening it.
pub(super) fn open_reasoning(prompt: &str) -> Option<&'static str> {
    let mut tags = REASONING_TAGS.into_iter();
    Some(tags.find(|it| prompt.trim_end().ends_with(it.0))?.1)
}
