//! Reads a chat's messages and tools.
//!
//! Each message is rebuilt from the fields that are known, and an image is taken only from a data
//! URL. So nothing that a request names is ever opened or fetched.

use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use ft_data::{ChatRequest, ToolChoice};

const MAX_MESSAGES: usize = 4096;
const MAX_PARTS: usize = 1024;
const MAX_IMAGES: usize = 16;
const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;
/// The most JSON in `chat_template_kwargs`, which a template may write once for each message.
const MAX_VARIABLE_BYTES: usize = 64 << 10;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Reads `messages`, `tools`, `tool_choice` and `chat_template_kwargs`.
pub fn read_chat(fields: &mut Fields) -> ApiResult<ChatRequest> {
    const VARIABLES: &str = "chat_template_kwargs";
    if fields.peek(VARIABLES).to_string().len() > MAX_VARIABLE_BYTES {
        return Err(fields.invalid(VARIABLES, format!("has over {MAX_VARIABLE_BYTES} bytes")));
    }
    let mut chat = ChatRequest {
        variables: fields.optional(VARIABLES)?.unwrap_or_default(),
        ..ChatRequest::default()
    };
    for message in fields.objects("messages", MAX_MESSAGES)? {
        chat.messages.push(read_message(message, &mut chat.images)?);
    }
    if chat.messages.is_empty() {
        return Err(fields.invalid("messages", "is missing or empty"));
    }
    for mut tool in fields.objects("tools", MAX_TOOLS)? {
        tool.only("type", "function".into())?;
        // The definition reaches the template as it is, since the order of its keys changes the prompt.
        let function = tool.peek("function").clone();
        let mut checked = tool.object("function")?;
        read_name(&mut checked)?;
        checked.only("strict", false.into())?;
        (chat.tools).push(json!({"type": "function", "function": function}));
    }
    read_tool_choice(fields, &mut chat)?;
    Ok(chat)
}

fn read_tool_choice(fields: &mut Fields, chat: &mut ChatRequest) -> ApiResult<()> {
    const KEY: &str = "tool_choice";
    if fields.peek(KEY).is_object() {
        let mut choice = fields.object(KEY)?;
        choice.only("type", "function".into())?;
        let name = read_name(&mut choice.object("function")?)?;
        if !chat.tools.iter().any(|it| it["function"]["name"] == name) {
            return Err(fields.invalid(KEY, format!("names `{name}`, which is not among `tools`")));
        }
        chat.tool_choice = ToolChoice::Named(name);
        return Ok(());
    }
    match fields.optional::<String>(KEY)?.as_deref() {
        None | Some("auto") => {}
        Some("none") => chat.tools.clear(),
        Some("required") if !chat.tools.is_empty() => chat.tool_choice = ToolChoice::Required,
        Some("required") => return Err(fields.invalid(KEY, "is `required`, without any `tools`")),
        Some(_) => return Err(fields.invalid(KEY, "must be auto, none, required or a function")),
    }
    Ok(())
}

/// A function's name. It may end a prompt unescaped, so it must not be able to spell a marker.
fn read_name(function: &mut Fields) -> ApiResult<String> {
    let name: String = function.required("name")?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(name);
    }
    let fault = format!("must be up to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`");
    Err(function.invalid("name", fault))
}

fn read_message(mut fields: Fields, images: &mut Vec<String>) -> ApiResult<Value> {
    let role: String = fields.required("role")?;
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.invalid("role", format!("must be one of {}", ROLES.join(", "))));
    }
    let mut message = json!({"role": role});
    if fields.peek("content").is_array() {
        let parts = fields.objects("content", MAX_PARTS)?.into_iter();
        let parts = parts.map(|part| read_part(part, &role, images));
        message["content"] = parts.collect::<ApiResult<_>>()?;
    } else if role == "assistant" {
        let content: Option<String> = fields.optional("content")?;
        let content = content.or(fields.optional("refusal")?);
        message["content"] = content.unwrap_or_default().into();
    } else {
        message["content"] = fields.required::<String>("content")?.into();
    }
    for key in ["name", "tool_call_id", "reasoning_content", "reasoning"] {
        if let Some(text) = fields.optional::<String>(key)? {
            message[key] = text.into();
        }
    }
    let calls = fields.objects("tool_calls", MAX_PARTS)?;
    if !calls.is_empty() {
        if role != "assistant" {
            return Err(fields.invalid("tool_calls", "belongs only in an assistant's message"));
        }
        message["tool_calls"] = calls.into_iter().map(read_call).collect::<ApiResult<_>>()?;
    }
    // Clients send a reply back with fields of their own, so only OpenAI's are refused.
    for key in ["function_call", "audio"] {
        fields.only(key, Value::Null)?;
    }
    Ok(message)
}

fn read_call(mut call: Fields) -> ApiResult<Value> {
    call.only("type", "function".into())?;
    let id: String = call.optional("id")?.unwrap_or_default();
    let mut function = call.object("function")?;
    let name: String = function.required("name")?;
    let arguments = function.value("arguments").unwrap_or("{}".into());
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

fn read_part(mut part: Fields, role: &str, images: &mut Vec<String>) -> ApiResult<Value> {
    match (part.required::<String>("type")?.as_str(), role) {
        (key @ ("text" | "refusal"), _) => {
            Ok(json!({"type": "text", "text": part.required::<String>(key)?}))
        }
        ("image_url", "user") if images.len() < MAX_IMAGES => {
            images.push(read_image(&mut part)?);
            Ok(json!({"type": "image"}))
        }
        ("image_url", "user") => {
            let fault = format!("is one image too many: the limit is {MAX_IMAGES}");
            Err(part.invalid("image_url", fault))
        }
        (kind, _) => Err(ApiError::unsupported(
            &part.path("type"),
            format!("is `{kind:.40}`; a part must be `text`, or `image_url` in a user's message"),
        )),
    }
}

/// The Base64 of a data URL.
fn read_image(part: &mut Fields) -> ApiResult<String> {
    let mut url: String = match part.peek("image_url") {
        Value::String(_) => part.required("image_url")?,
        _ => {
            let mut image = part.object("image_url")?;
            // The model's processor always sees an image in its full detail.
            if image.peek("detail") != "high" {
                image.only("detail", "auto".into())?;
            }
            image.required("url")?
        }
    };
    let header = url.split_once(',').map(|(header, _)| header);
    match header.filter(|it| it.starts_with("data:") && it.ends_with(";base64")) {
        Some(header) => Ok(url.split_off(header.len() + 1)),
        None => Err(part.invalid(
            "image_url",
            "must be a data URL, such as `data:image/png;base64,...`: this server fetches no URL \
             and reads no file",
        )),
    }
}
