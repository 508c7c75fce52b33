//! Writes the response to a request as its answers arrive: one JSON object, or server-sent events.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use super::capacity::Reservation;
use super::choice::{Choice, ChoiceWriter};
use super::error::{ApiError, ApiResult};
use super::options::Options;
use super::worker::{Part, WorkerHandle};
use crate::generate::{Request, ServedModel};

/// The memory that a log-probability takes in a response, as a value and as JSON.
const BYTES_PER_LOGPROB: usize = 256;

/// A request that is ready for the engine. Each sequence has a request and a writer.
pub struct Prepared {
    pub options: Options,
    pub requests: Vec<Request>,
    pub writers: Vec<ChoiceWriter>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [Choice],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

struct Responder {
    id: String,
    object: &'static str,
    created: i64,
    model: Arc<ServedModel>,
    options: Options,
    writers: Vec<ChoiceWriter>,
    parts: Receiver<anyhow::Result<Part>>,
    reservation: Reservation,
    unfinished: usize,
    prompt_tokens: usize,
    completion_tokens: usize,
    /// The tokens that the first answer to each prompt found in the KV cache.
    cached_tokens: usize,
}

/// Generates the answers. Dropping the future or the response cancels them.
pub async fn respond(
    prepared: Prepared,
    model: Arc<ServedModel>,
    reservation: Reservation,
    worker: &WorkerHandle,
) -> ApiResult<Response> {
    let Prepared {
        options,
        requests,
        writers,
    } = prepared;
    let (prefix, object) = match (&writers[0], options.stream) {
        (ChoiceWriter::Text(_), _) => ("cmpl", "text_completion"),
        (ChoiceWriter::Chat(_), false) => ("chatcmpl", "chat.completion"),
        (ChoiceWriter::Chat(_), true) => ("chatcmpl", "chat.completion.chunk"),
    };
    let prompts = requests.iter().step_by(options.n);
    let responder = Responder {
        id: format!("{prefix}-{:032x}", rand::random::<u128>()),
        object,
        created: jiff::Timestamp::now().as_second(),
        model,
        unfinished: requests.len(),
        cached_tokens: 0,
        prompt_tokens: prompts.map(|it| it.prompt.input_ids.len()).sum(),
        completion_tokens: 0,
        parts: worker.start(requests, options.stream).await?,
        options,
        writers,
        reservation,
    };
    match responder.options.stream {
        true => Ok(responder.stream()),
        false => responder.whole().await,
    }
}

impl Responder {
    /// The next choice with something to say, and its index, until all answers have finished.
    async fn next(&mut self) -> ApiResult<Option<(usize, Choice)>> {
        while self.unfinished > 0 {
            let part = self.parts.recv().await.ok_or_else(ApiError::interrupted)?;
            let Part {
                index,
                completion: part,
                has_stop_token,
            } = part.map_err(|error| ApiError::internal(format!("{error:#}")))?;
            self.completion_tokens += part.tokens.len() + usize::from(has_stop_token);
            if index % self.options.n == 0 {
                self.cached_tokens += part.cached_tokens;
            }
            self.unfinished -= usize::from(part.finish.is_some());
            if self.unfinished == 0 {
                self.reservation.release_sequences();
            }
            // A stream holds only one chunk at a time, but the prompt's may be large.
            let held =
                part.prompt_logprobs.len() + usize::from(!self.options.stream) * part.tokens.len();
            let logprobs = self.options.logprobs.map_or(0, |top| (top + 1) * held);
            self.reservation.add_bytes(logprobs * BYTES_PER_LOGPROB)?;
            let has_logprobs = self.options.logprobs.is_some();
            let choice =
                self.writers[index].write(index, part, &self.model.tokenizer, has_logprobs);
            if let Some(choice) = choice {
                return Ok(Some((index, choice)));
            }
        }
        Ok(None)
    }

    fn json(&self, choices: &[Choice], usage: Option<Value>) -> String {
        let envelope = Envelope {
            id: &self.id,
            object: self.object,
            created: self.created,
            model: &self.model.name,
            choices,
            usage,
        };
        serde_json::to_string(&envelope).expect("every key is a string")
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }

    async fn whole(mut self) -> ApiResult<Response> {
        let mut choices = Vec::new();
        while let Some(choice) = self.next().await? {
            choices.push(choice);
        }
        choices.sort_by_key(|(index, _)| *index);
        let choices = Vec::from_iter(choices.into_iter().map(|(_, choice)| choice));
        let json = self.json(&choices, Some(self.usage()));
        if self.options.logprobs.is_none() {
            self.reservation.add_bytes(json.len())?;
        }
        let body = Bytes::from_owner(ReservedJson {
            json,
            _reservation: self.reservation,
        });
        Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
    }

    fn stream(self) -> Response {
        let events = stream::unfold(Some(self), async |responder| {
            let mut responder = responder?;
            let include_usage = responder.options.include_usage;
            let mut last = match responder.next().await {
                Ok(Some((_, choice))) => {
                    let chunk = responder.json(&[choice], include_usage.then_some(Value::Null));
                    return Some((vec![chunk], Some(responder)));
                }
                Ok(None) if include_usage => vec![responder.json(&[], Some(responder.usage()))],
                Ok(None) => Vec::new(),
                Err(error) => vec![error.body().to_string()],
            };
            last.push("[DONE]".into());
            Some((last, None))
        });
        let events = events.flat_map(stream::iter);
        let events = events.map(|data| Ok::<_, axum::Error>(Event::default().data(data)));
        (Sse::new(events).keep_alive(KeepAlive::default())).into_response()
    }
}

/// A response's text, which counts against the server's memory until its client has read it.
struct ReservedJson {
    json: String,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ReservedJson {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}
