//! Reads a request to `/v1/chat/completions`.

use serde_json::{Value, json};

use super::capacity::Reservation;
use super::choice::{ChatWriter, ChoiceWriter};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::messages::read_chat;
use super::options::{HARMLESS, Options};
use super::response::Prepared;
use crate::checkpoint::PromptFormat;
use crate::generate::{MAX_TOP_LOGPROBS, ServedModel};
use ft_data::{ChatRequest, Prompt, ReplyParser, ToolChoice, text_of};

pub fn prepare(
    mut fields: Fields,
    model: &ServedModel,
    reservation: &mut Reservation,
) -> ApiResult<Prepared> {
    let mut options = Options::read(&mut fields, model)?;
    if let Some((key, 0)) = options.max_tokens {
        return Err(fields.invalid(key, "must be at least 1"));
    }
    let top = fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?;
    options.logprobs = fields.flag("logprobs")?.then_some(top.unwrap_or(0));
    if options.logprobs.is_none() && top.is_some_and(|top| top > 0) {
        return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    let mut chat = read_chat(&mut fields)?;
    read_reasoning_effort(&mut fields, &mut chat, model)?;
    let is_parallel = fields.optional("parallel_tool_calls")?.unwrap_or(true);
    let max_calls = match is_parallel && !matches!(chat.tool_choice, ToolChoice::Named(_)) {
        true => usize::MAX,
        false => 1,
    };
    fields.only("modalities", json!(["text"]))?;
    fields.finish(HARMLESS)?;
    reservation.set_sequences(options.n)?;

    let (prompt, parser) = match model.prompt_format().map_err(ApiError::internal)? {
        PromptFormat::Chat => (model.tokenizer.chat_request(chat, model.context()))
            .map_err(|error| ApiError::of_prompt("messages", error))?,
        format => (
            without_template(chat, format, model)?,
            ReplyParser::default(),
        ),
    };
    let writer = ChoiceWriter::Chat(ChatWriter::new(parser, options.stream, max_calls));
    Ok(Prepared {
        requests: options.requests(prompt, usize::MAX, model, reservation)?,
        writers: vec![writer; options.n],
        options,
    })
}

/// Passes `reasoning_effort` to a template that reads it. Where a template has only a switch, `none`
/// turns that off.
fn read_reasoning_effort(
    fields: &mut Fields,
    chat: &mut ChatRequest,
    model: &ServedModel,
) -> ApiResult<()> {
    const KEY: &str = "reasoning_effort";
    const SWITCH: &str = "enable_thinking";
    let template = model.tokenizer.chat_template().unwrap_or_default();
    let (name, value) = match fields.optional::<String>(KEY)? {
        None => return Ok(()),
        Some(effort) if template.contains(KEY) => (KEY, effort.into()),
        Some(effort) if template.contains(SWITCH) && effort == "none" => (SWITCH, false.into()),
        Some(_) => {
            let fault = format!(
                "is not read by this model's chat template; if it has the switch `{SWITCH}`, set \
                 that in `chat_template_kwargs`"
            );
            return Err(ApiError::unsupported(KEY, fault));
        }
    };
    chat.variables.entry(name).or_insert(value);
    Ok(())
}

/// The prompt of a model that was trained on single prompts, plain or Alpaca's.
fn without_template(
    chat: ChatRequest,
    format: PromptFormat,
    model: &ServedModel,
) -> ApiResult<Prompt> {
    let refused = |param, rule| {
        let fault = format!("does not suit this model, which takes prompts {format}: {rule}");
        Err(ApiError::unsupported(param, fault))
    };
    if !chat.tools.is_empty() {
        return refused("tools", "it cannot call tools");
    }
    if !chat.variables.is_empty() {
        return refused("chat_template_kwargs", "leave it out");
    }
    let is_system = |message: &Value| message["role"] == "system" || message["role"] == "developer";
    let (system, user) = match (&chat.messages[..], format) {
        ([user], _) if user["role"] == "user" => (None, user),
        ([system, user], PromptFormat::Alpaca) if is_system(system) && user["role"] == "user" => {
            (Some(text_of(system)), user)
        }
        (_, PromptFormat::Alpaca) => {
            return refused(
                "messages",
                "send one user message, after any system message",
            );
        }
        _ => return refused("messages", "send one user message and no other"),
    };
    let text = format.text(system.as_deref(), &text_of(user));
    let prompt = (model.tokenizer).text_request(&text, chat.images, model.context());
    prompt.map_err(|error| ApiError::of_prompt("messages", error))
}
