//! Reads a request to `/v1/completions`.

use std::iter;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::capacity::Reservation;
use super::choice::{ChoiceWriter, TextWriter};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::options::{HARMLESS, Options};
use super::response::Prepared;
use crate::generate::{MAX_TOP_LOGPROBS, ServedModel};
use ft_data::{Prompt, PromptTooLong};

/// OpenAI's default for this endpoint.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn prepare(
    mut fields: Fields,
    model: &ServedModel,
    reservation: &mut Reservation,
) -> ApiResult<Prepared> {
    let mut options = Options::read(&mut fields, model)?;
    options.logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let echoes = fields.flag("echo")?;
    fields.only("suffix", "".into())?;
    let prompts = match fields.value("prompt") {
        None => return Err(fields.invalid("prompt", "is missing")),
        Some(Value::Array(list)) if list.first().is_some_and(|it| !it.is_number()) => list,
        Some(one) => vec![one],
    };
    fields.finish(HARMLESS)?;
    reservation.set_sequences(prompts.len() * options.n)?;

    let (mut requests, mut writers) = (Vec::new(), Vec::new());
    for prompt in prompts {
        let (prompt, text) = read_prompt(prompt, model)?;
        let Some(&first_token) = prompt.input_ids.first() else {
            return Err(ApiError::invalid("prompt", "is empty"));
        };
        let scored = match echoes && options.logprobs.is_some() {
            true => prompt.input_ids.len() - 1,
            false => 0,
        };
        reservation.add_bytes(text.len() * if echoes { options.n } else { 1 })?;
        for mut request in options.requests(prompt, DEFAULT_MAX_TOKENS, model, reservation)? {
            request.scored = scored;
            requests.push(request);
        }
        let writer = ChoiceWriter::Text(TextWriter::new(text, first_token, echoes));
        writers.extend(iter::repeat_n(writer, options.n));
    }
    Ok(Prepared {
        options,
        requests,
        writers,
    })
}

/// The tokens and the text of a prompt that is given as either.
fn read_prompt(prompt: Value, model: &ServedModel) -> ApiResult<(Prompt, Arc<str>)> {
    let (tokenizer, context) = (&model.tokenizer, model.context());
    let refused = |error| ApiError::of_prompt("prompt", error);
    if let Value::String(text) = prompt {
        let prompt = tokenizer.text_request(&text, Vec::new(), context);
        return Ok((prompt.map_err(refused)?, text.into()));
    }
    let vocabulary = tokenizer.vocabulary();
    let ids = Vec::<u32>::deserialize(prompt).ok();
    let ids = ids.filter(|ids| ids.iter().all(|&id| (id as usize) < vocabulary));
    let ids = ids.ok_or_else(|| {
        let fault =
            format!("must be a string, a list of token ids below {vocabulary}, or a list of those");
        ApiError::invalid("prompt", fault)
    })?;
    PromptTooLong::check(ids.len(), context, "tokens").map_err(|error| refused(error.into()))?;
    let text = tokenizer.decode(&ids).map_err(refused)?;
    Ok((ids.into(), text.into()))
}
