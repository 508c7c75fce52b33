//! The ways in which models write tool calls.

use serde_json::{Map, Value};

use super::literal::Cursor;

/// A call that a model has made.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// The arguments, by the names of the function's parameters.
    pub arguments: Map<String, Value>,
}

/// How the replies of one family of chat templates call tools.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallSyntax {
    /// `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`: Qwen2.5, Qwen3 and SmolLM3.
    Hermes,
    /// `<tool_call><function=f><parameter=a>...</parameter></function></tool_call>`: Qwen3.5.
    QwenXml,
    /// `<|tool_call>call:f{a:<|"|>...<|"|>}<tool_call|>`.
    Gemma4,
    /// `<function_calls>f(a="...")</function_calls>`.
    Olmo3,
    /// `[TOOL_CALLS]f[ARGS]{...}`: Ministral 3.
    MistralArgs,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`: Mistral 7B, NeMo and Ministral 8B.
    MistralList,
    /// `<|tool_call|>[{"name": "f", "arguments": {...}}]<|/tool_call|>`: Phi-4-mini.
    Phi4,
    /// `{"name": "f", "parameters": {...}}` as the whole reply, perhaps after `<|python_tag|>`.
    Llama3,
}

impl CallSyntax {
    /// Every syntax. Llama's comes last, because the others contain text that it reads.
    pub const ALL: [Self; 8] = [
        Self::Hermes,
        Self::QwenXml,
        Self::Gemma4,
        Self::Olmo3,
        Self::MistralArgs,
        Self::MistralList,
        Self::Phi4,
        Self::Llama3,
    ];

    /// The tag before a block of calls.
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml => "<tool_call>",
            Self::Gemma4 => "<|tool_call>",
            Self::Olmo3 => "<function_calls>",
            Self::MistralArgs | Self::MistralList => "[TOOL_CALLS]",
            Self::Phi4 => "<|tool_call|>",
            Self::Llama3 => "<|python_tag|>",
        }
    }

    /// The tag after a block of calls, if there is one.
    pub fn closer(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::QwenXml => Some("</tool_call>"),
            Self::Gemma4 => Some("<tool_call|>"),
            Self::Olmo3 => Some("</function_calls>"),
            Self::Phi4 => Some("<|/tool_call|>"),
            Self::MistralArgs | Self::MistralList | Self::Llama3 => None,
        }
    }

    /// The start of a call to the function `name`, or to any function. A prompt that ends in it
    /// leaves the model to write the rest of the call.
    pub fn call_start(self, name: Option<&str>) -> String {
        const JSON_END: &str = "\", \"arguments\":";
        // Without a name, the text stops before any character that may share a token with one.
        let (start, before_name, after_name) = match self {
            Self::Hermes => ("\n{\"name\": \"", "", JSON_END),
            Self::QwenXml => ("\n<function", "=", ">\n"),
            Self::Gemma4 => ("call:", "", "{"),
            Self::Olmo3 => ("", "", "("),
            Self::MistralArgs => ("", "", "[ARGS]"),
            Self::MistralList | Self::Phi4 => ("", "[{\"name\": \"", JSON_END),
            Self::Llama3 => ("{\"name\": \"", "", "\", \"parameters\":"),
        };
        let opener = Some(self.opener()).filter(|_| self != Self::Llama3);
        let named = name.map(|name| [before_name, name, after_name].concat());
        [opener.unwrap_or(""), start, &named.unwrap_or_default()].concat()
    }

    /// Reads the block of calls that follows the opener, up to its closer. `tools` are the
    /// definitions that the model was given.
    pub fn read(self, cursor: &mut Cursor, tools: &[Value]) -> Option<Vec<ToolCall>> {
        let mut calls = self.read_one(cursor, tools)?;
        loop {
            let mut ahead = *cursor;
            ahead.eat(";").or_else(|| ahead.eat(","));
            let Some(more) = self.read_one(&mut ahead, tools) else {
                return Some(calls);
            };
            calls.extend(more);
            *cursor = ahead;
        }
    }

    fn read_one(self, cursor: &mut Cursor, tools: &[Value]) -> Option<Vec<ToolCall>> {
        let (name, arguments) = match self {
            Self::Hermes | Self::MistralList | Self::Phi4 => return json_calls(cursor.value()?),
            Self::Llama3 => {
                // With no tag to go by, JSON that names no tool is an ordinary answer.
                let is_known = |call: &ToolCall| definition(tools, &call.name).is_some();
                return json_calls(cursor.value()?).filter(|calls| calls.iter().all(is_known));
            }
            Self::QwenXml => {
                cursor.eat("<function=")?;
                let name = cursor.until(">")?;
                (name, xml_arguments(cursor, definition(tools, name))?)
            }
            Self::Gemma4 => {
                cursor.eat("call:")?;
                (cursor.word()?, object(cursor.value()?)?)
            }
            Self::Olmo3 => {
                let name = cursor.word()?;
                cursor.eat("(")?;
                (name, cursor.keyword_arguments()?)
            }
            Self::MistralArgs => {
                let name = cursor.word()?;
                if cursor.eat("[CALL_ID]").is_some() {
                    cursor.word()?;
                }
                cursor.eat("[ARGS]")?;
                (name, object(cursor.value()?)?)
            }
        };
        let name = name.into();
        Some(vec![ToolCall { name, arguments }])
    }
}

fn definition<'t>(tools: &'t [Value], name: &str) -> Option<&'t Value> {
    let mut functions = tools.iter().map(|tool| &tool["function"]);
    functions.find(|function| function["name"] == name)
}

/// An object, which some models write as JSON text.
fn object(value: Value) -> Option<Map<String, Value>> {
    match value {
        Value::Object(fields) => Some(fields),
        Value::String(text) => serde_json::from_str(&text).ok(),
        _ => None,
    }
}

/// One call, or a list of them.
fn json_calls(value: Value) -> Option<Vec<ToolCall>> {
    let call = |value| {
        let mut fields = object(value)?;
        let arguments = (fields.remove("arguments")).or_else(|| fields.remove("parameters"));
        Some(ToolCall {
            name: fields.get("name")?.as_str()?.into(),
            arguments: arguments.map_or(Some(Map::new()), object)?,
        })
    };
    match value {
        Value::Array(list) if !list.is_empty() => list.into_iter().map(call).collect(),
        value => Some(vec![call(value)?]),
    }
}

/// Reads Qwen3.5's parameters. Its strings have no quotes, so only the function's schema tells the
/// string `12` from the number.
fn xml_arguments(cursor: &mut Cursor, function: Option<&Value>) -> Option<Map<String, Value>> {
    let mut arguments = Map::new();
    while cursor.eat("</function>").is_none() {
        cursor.eat("<parameter=")?;
        let (key, text) = (cursor.until(">")?, cursor.until("</parameter>")?);
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let schema = &function.unwrap_or(&Value::Null)["parameters"]["properties"][key];
        let mut inner = Cursor { rest: text };
        let literal = inner.value().filter(|value| {
            let is_null = value.is_null() && admits(schema, "null");
            inner.rest.trim().is_empty() && (is_null || !admits(schema, "string"))
        });
        arguments.insert(key.into(), literal.unwrap_or(text.into()));
    }
    Some(arguments)
}

/// Whether a JSON schema names this type.
fn admits(schema: &Value, kind: &str) -> bool {
    let list = |key| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|it| it == kind)
        || kind == "string" && list("enum").any(Value::is_string)
        || (list("anyOf").chain(list("oneOf"))).any(|it| admits(it, kind))
}
