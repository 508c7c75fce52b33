//! Turns the engine's answers into the `choices` of a response, whole or in chunks.

use std::mem;
use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::{ChatToken, Logprobs, TextLogprobs};
use crate::generate::{Completion, FinishReason, TokenLogprob};
use ft_data::{CALL_ID_LENGTH, Reply, ReplyParser, Tokenizer};

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    output: Output,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Output {
    Message(Value),
    Delta(Value),
    Text(String),
}

/// What is remembered of one answer between its parts.
#[derive(Clone)]
pub enum ChoiceWriter {
    Chat(ChatWriter),
    Text(TextWriter),
}

impl ChoiceWriter {
    /// The choice for the next `part` of the answer, or `None` if it has nothing to say yet. Without
    /// streaming, the first part is the whole answer.
    pub fn write(
        &mut self,
        index: usize,
        part: Completion,
        tokenizer: &Tokenizer,
        has_logprobs: bool,
    ) -> Option<Choice> {
        let mut finish_reason = part.finish.map(|reason| match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        });
        let (output, is_empty, logprobs) = match self {
            Self::Chat(chat) => {
                let reply = chat.parser.push(&part.text, part.finish.is_some());
                let is_empty = reply == Reply::default() && chat.has_started;
                let output = chat.output(reply);
                if chat.calls > 0 && finish_reason == Some("stop") {
                    finish_reason = Some("tool_calls");
                }
                let tokens = part.tokens.iter().map(|it| ChatToken::new(tokenizer, it));
                let logprobs = has_logprobs.then(|| Logprobs::Chat {
                    content: tokens.collect(),
                });
                (output, is_empty, logprobs)
            }
            Self::Text(writer) => {
                let logprobs = has_logprobs.then(|| writer.logprobs(tokenizer, &part));
                let text = match mem::take(&mut writer.echoes) {
                    true => [&*writer.prompt, &part.text].concat(),
                    false => part.text,
                };
                let is_empty = text.is_empty();
                (Output::Text(text), is_empty, logprobs.map(Logprobs::Text))
            }
        };
        (!is_empty || has_logprobs || finish_reason.is_some()).then_some(Choice {
            index,
            output,
            logprobs,
            finish_reason,
        })
    }
}

#[derive(Clone)]
pub struct ChatWriter {
    parser: ReplyParser,
    streams: bool,
    /// The most calls to pass on. Any further ones are dropped.
    max_calls: usize,
    calls: usize,
    has_started: bool,
}

impl ChatWriter {
    pub fn new(parser: ReplyParser, streams: bool, max_calls: usize) -> Self {
        Self {
            parser,
            streams,
            max_calls,
            calls: 0,
            has_started: false,
        }
    }

    fn output(&mut self, mut reply: Reply) -> Output {
        let mut message = json!({});
        if !mem::replace(&mut self.has_started, true) {
            let is_absent = !self.streams && !reply.calls.is_empty();
            message = json!({"role": "assistant", "content": (!is_absent).then_some("")});
        }
        for (key, text) in [
            ("content", reply.content),
            ("reasoning_content", reply.reasoning),
        ] {
            if !text.is_empty() {
                message[key] = text.into();
            }
        }
        reply.calls.truncate(self.max_calls - self.calls);
        let mut calls = Vec::new();
        for call in reply.calls {
            let id = Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH);
            let arguments = Value::Object(call.arguments).to_string();
            let function = json!({"name": call.name, "arguments": arguments});
            let mut call = json!({"id": id, "type": "function", "function": function});
            if self.streams {
                call["index"] = self.calls.into();
            }
            calls.push(call);
            self.calls += 1;
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        match self.streams {
            true => Output::Delta(message),
            false => Output::Message(message),
        }
    }
}

#[derive(Clone)]
pub struct TextWriter {
    prompt: Arc<str>,
    /// Whether the prompt is still to be echoed.
    echoes: bool,
    first_token: u32,
    /// The bytes of the prompt that its tokens have covered so far.
    covered: usize,
    /// The characters before the next token of the prompt, and before the next of the answer.
    prompt_offset: usize,
    answer_offset: usize,
}

impl TextWriter {
    pub fn new(prompt: Arc<str>, first_token: u32, echoes: bool) -> Self {
        Self {
            answer_offset: prompt.chars().count(),
            prompt,
            echoes,
            first_token,
            covered: 0,
            prompt_offset: 0,
        }
    }

    fn logprobs(&mut self, tokenizer: &Tokenizer, part: &Completion) -> TextLogprobs {
        // A character counts at its first byte, since a token may end inside one.
        let characters = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        let mut logprobs = TextLogprobs::default();
        let first = self
            .echoes
            .then_some((self.first_token, None::<&TokenLogprob>));
        let scored = part.prompt_logprobs.iter().map(|it| (it.token, Some(it)));
        for (token, score) in first.into_iter().chain(scored) {
            let bytes = tokenizer.token_bytes(token);
            logprobs.push(tokenizer, &bytes, score, self.prompt_offset);
            // BOS, and the space that SentencePiece puts first, are not in the text.
            let rest = &self.prompt.as_bytes()[self.covered..];
            let mut forms = [&bytes[..], bytes.trim_ascii_start()].into_iter();
            let written = forms.find(|it| rest.starts_with(it)).unwrap_or_default();
            self.covered += written.len();
            self.prompt_offset += characters(written);
        }
        for score in &part.tokens {
            let bytes = tokenizer.token_bytes(score.token);
            logprobs.push(tokenizer, &bytes, Some(score), self.answer_offset);
            self.answer_offset += characters(&bytes);
        }
        logprobs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ft_data::ToolCall;

    fn calling(names: &[&str]) -> Reply {
        let call = |name: &&str| ToolCall {
            name: name.to_string(),
            arguments: serde_json::from_str(r#"{"a": 1}"#).unwrap(),
        };
        Reply {
            calls: names.iter().map(call).collect(),
            ..Reply::default()
        }
    }

    #[test]
    fn streamed_calls_are_numbered_across_chunks_up_to_the_limit() {
        let mut writer = ChatWriter::new(ReplyParser::default(), true, 2);
        let [first, second] = [&["f"][..], &["g", "h"]].map(|it| json!(writer.output(calling(it))));
        assert_eq!(first["delta"]["tool_calls"][0]["index"], 0);
        let calls = second["delta"]["tool_calls"].as_array().unwrap();
        assert_eq!((calls.len(), &calls[0]["index"]), (1, &json!(1)));
        let function = json!({"name": "g", "arguments": r#"{"a":1}"#});
        assert_eq!(calls[0]["function"], function);
    }
}
