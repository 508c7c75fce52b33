//! The fields that chats and completions share, and the sequences that they make of a prompt.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::capacity::Reservation;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use crate::generate::{Request, SamplingParams, ServedModel};
use ft_data::Prompt;

const MAX_N: usize = 128;
const MAX_BIASES: usize = 1024;

/// Fields that cannot change an answer. The last two are llama.cpp's and vLLM's.
pub const HARMLESS: &[&str] = &[
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "cache_prompt",
    "request_id",
];

/// The distance between the seeds of a request's answers. It is large, so that requests with
/// neighbouring seeds share no answer.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// How a request's prompts are answered.
pub struct Options {
    /// The answers to each prompt.
    pub n: usize,
    pub stream: bool,
    pub include_usage: bool,
    /// The most tokens in an answer, and the field that gave it.
    pub max_tokens: Option<(&'static str, usize)>,
    /// The number of likeliest tokens to list, if log-probabilities are asked for.
    pub logprobs: Option<usize>,
    seed: Option<u64>,
    params: SamplingParams,
}

impl Options {
    /// Reads all but `logprobs`, which the two endpoints spell differently.
    pub fn read(fields: &mut Fields, model: &ServedModel) -> ApiResult<Self> {
        let n = fields.within("n", 1..=MAX_N)?.unwrap_or(1);
        fields.only("best_of", n.into())?;
        fields.only("response_format", json!({"type": "text"}))?;
        let stream = fields.flag("stream")?;
        let mut stream_options = fields.object("stream_options")?;
        let include_usage = stream_options.flag("include_usage")?;
        stream_options.finish(&["include_obfuscation"])?;

        let mut max_tokens = None;
        for key in ["max_tokens", "max_completion_tokens"] {
            let given = fields.within(key, 0..=i32::MAX as usize)?;
            max_tokens = given.map(|count| (key, count)).or(max_tokens);
        }
        let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
        let top_k = fields.within("top_k", -1..=i32::MAX)?.unwrap_or(0);
        let mut number = |key, default| Ok(fields.optional(key)?.unwrap_or(default));
        let params = SamplingParams {
            temperature: number("temperature", 1.0)?,
            top_p: number("top_p", 1.0)?,
            min_p: number("min_p", 0.0)?,
            repetition_penalty: number("repetition_penalty", 1.0)?,
            presence_penalty: number("presence_penalty", 0.0)?,
            frequency_penalty: number("frequency_penalty", 0.0)?,
            top_k: top_k.max(0) as usize,
            logit_bias: read_logit_bias(fields, model.tokenizer.vocabulary())?,
            stop: read_stop(fields)?,
            ignore_eos: fields.flag("ignore_eos")?,
            ..SamplingParams::default()
        };
        params.check().map_err(|error| {
            let message = error.to_string();
            let (key, fault) = message.split_once(' ').unwrap_or_default();
            ApiError::invalid(key, fault)
        })?;
        Ok(Self {
            n,
            stream,
            include_usage,
            max_tokens,
            logprobs: None,
            seed: seed.map(|seed| seed as u64),
            params,
        })
    }

    /// The `n` sequences that answer `prompt`, whose memory is added to `reservation`. An answer has
    /// at most `default_max_tokens` unless the request says otherwise.
    pub fn requests(
        &self,
        prompt: Prompt,
        default_max_tokens: usize,
        model: &ServedModel,
        reservation: &mut Reservation,
    ) -> ApiResult<Vec<Request>> {
        let (length, context) = (prompt.input_ids.len(), model.context());
        let left = context.saturating_sub(length);
        let max_new_tokens = match self.max_tokens {
            Some((key, count)) if count > left => {
                let message = format!(
                    "this model's maximum context length is {context} tokens, and the request has \
                     {length} in the prompt and {count} in `{key}`; shorten one of them"
                );
                return Err(ApiError::context_length(key, message));
            }
            Some((_, count)) => count,
            None => default_max_tokens.min(left).max(1),
        };
        // The sequences share the pixels, and each has its own tokens and parameters.
        let pixels = prompt.images.iter().map(|it| size_of_val(&*it.pixels));
        let stops = self.params.stop.iter().map(String::len).sum::<usize>();
        let each = size_of_val(&*prompt.input_ids) + size_of_val(&*self.params.logit_bias) + stops;
        reservation.add_bytes(pixels.sum::<usize>() + self.n * each)?;

        let seed = self.seed.unwrap_or_else(rand::random);
        let request = |index: u64| {
            let params = SamplingParams {
                max_new_tokens,
                top_logprobs: self.logprobs.unwrap_or(0),
                seed: seed.wrapping_add(index.wrapping_mul(SEED_STRIDE)),
                ..self.params.clone()
            };
            Request::new(prompt.clone(), params)
        };
        Ok((0..self.n as u64).map(request).collect())
    }
}

fn read_stop(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let mut stops: Vec<String> = match fields.peek("stop") {
        Value::String(_) => vec![fields.required("stop")?],
        _ => fields.optional("stop")?.unwrap_or_default(),
    };
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

fn read_logit_bias(fields: &mut Fields, vocabulary: usize) -> ApiResult<Vec<(u32, f32)>> {
    const KEY: &str = "logit_bias";
    let biases: BTreeMap<u32, f32> = fields.optional(KEY)?.unwrap_or_default();
    fields.check_count(KEY, biases.len(), MAX_BIASES)?;
    if let Some(token) = biases.keys().find(|&&token| token as usize >= vocabulary) {
        let fault = format!("has the token {token}, but the vocabulary has only {vocabulary}");
        return Err(fields.invalid(KEY, fault));
    }
    Ok(Vec::from_iter(biases))
}
