//! Renders the chat of a request to a server, and prepares to parse the model's reply.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::call_syntax::CallSyntax;
use super::fields::{text_of, turn};
use super::literal::Cursor;
use super::message::Conversation;
use super::placeholder::RenderedChat;
use super::probe::QUESTION;
use super::reply::{ReplyParser, open_reasoning};
use super::template::{ChatTemplate, Templates};
use super::tools::{calls_tools, to_json};

/// The variables that a request may not set, because they are the chat itself.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// The length of the id of a call, which Mistral's templates insist on.
pub const CALL_ID_LENGTH: usize = 9;

/// A chat for a model to answer. Nothing in it can name a file or a URL.
#[derive(Clone, Debug, Default)]
pub struct ChatRequest {
    /// The messages, in OpenAI's format. An image is a part `{"type": "image"}`.
    pub messages: Vec<Value>,
    /// The file of each image in Base64, in order.
    pub images: Vec<String>,
    /// The definitions of the tools that the model may call, in OpenAI's format.
    pub tools: Vec<Value>,
    /// Whether the model must call a tool.
    pub tool_choice: ToolChoice,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// Whether a reply calls a tool. A call is forced by ending the prompt with its start.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The reply calls some tool.
    Required,
    /// The reply calls this function.
    Named(String),
}

impl ChatRequest {
    /// The generation prompt, and a parser for the reply to it.
    pub(crate) fn render(self, templates: &Templates) -> Result<(RenderedChat, ReplyParser)> {
        for name in self.variables.keys() {
            ensure!(
                !RESERVED.contains(&name.as_str()) && !name.ends_with("_token"),
                "`chat_template_kwargs` may not set `{name:.60}`"
            );
        }
        let mut conversation = Conversation::new(self.messages)?;
        conversation.images = self.images.len();
        conversation.variables = self.variables;
        conversation.tools = Some(self.tools.clone()).filter(|tools| !tools.is_empty());
        let template = templates.for_conversation(&conversation);
        for message in &mut conversation.messages {
            if message["role"] == "developer" && !template.source().contains("developer") {
                message["role"] = "system".into();
            }
        }

        let mut syntax = None;
        let is_about_tools = |message: &Value| calls_tools(message) || message["role"] == "tool";
        if conversation.tools.is_some() || conversation.messages.iter().any(is_about_tools) {
            let found = call_syntax(template).context(
                "this model's chat template has no tool calls, so it takes no `tools`, \
                 `tool_calls` or `tool` messages",
            )?;
            conversation = adapt(conversation, template, found)?;
            syntax = Some(found).filter(|_| !self.tools.is_empty());
        }
        let mut chat = template.prompt(conversation)?;

        let name = match &self.tool_choice {
            ToolChoice::Named(name) => Some(name.as_str()),
            _ => None,
        };
        let forced = syntax.filter(|_| self.tool_choice != ToolChoice::Auto);
        let call_start = forced.map(|syntax| syntax.call_start(name));
        if let Some(closer) = open_reasoning(&chat.text).filter(|_| forced.is_some()) {
            chat.text += &format!("\n{closer}\n\n");
        }
        let mut parser = ReplyParser::new(&chat.text, syntax, self.tools);
        if let Some(start) = call_start {
            chat.text += &start;
            parser.push(&start, false);
        }
        Ok((chat, parser))
    }
}

/// How the model calls tools: the syntax that reads back a call that its template has rendered.
fn call_syntax(template: &ChatTemplate) -> Option<CallSyntax> {
    const NAME: &str = "some_function";
    let source = template.source();
    // SmolLM3's template describes the syntax, and Phi-4-mini's only lists the tools.
    if !template.traits.calls.is_written() {
        let marks = [
            ("<tool_call>", CallSyntax::Hermes),
            ("<|/tool|>", CallSyntax::Phi4),
        ];
        let (_, syntax) = marks.into_iter().find(|it| source.contains(it.0))?;
        return source.contains("tools").then_some(syntax);
    }
    let schema =
        json!({"type": "object", "properties": {"key": {"type": "string", "description": ""}}});
    let function = json!({"name": NAME, "description": "", "parameters": schema});
    let tools = vec![json!({"type": "function", "function": function})];
    let call = json!({"id": call_id(0), "name": NAME, "arguments": {"key": "value"}});
    let reply = json!({"role": "assistant", "tool_calls": [call]});
    let mut conversation = Conversation::new([turn("user", QUESTION), reply]).ok()?;
    conversation.tools = Some(tools.clone());
    let chat = template.open(conversation).ok()?;
    chat.render(1, true).ok()?.find(NAME)?;
    let text = chat.render(2, false).ok()?;
    let (_, reply) = text.rsplit_once(QUESTION)?;
    CallSyntax::ALL.into_iter().find(|&syntax| {
        let body = match syntax {
            CallSyntax::Llama3 => (reply.find('{').map(|at| &reply[at..]))
                .filter(|body| body.contains("\"parameters\"")),
            _ => reply.split_once(syntax.opener()).map(|parts| parts.1),
        };
        let calls = body.and_then(|rest| syntax.read(&mut Cursor { rest }, &tools));
        calls.is_some_and(|calls| calls[0].name == NAME && calls[0].arguments.contains_key("key"))
    })
}

/// Puts the tools and the earlier calls where a template that departs from the usual form reads them.
fn adapt(
    mut conversation: Conversation,
    template: &ChatTemplate,
    syntax: CallSyntax,
) -> Result<Conversation> {
    if syntax == CallSyntax::MistralList {
        renumber_calls(&mut conversation.messages);
    }
    if template.traits.calls.is_written() {
        return Ok(conversation);
    }
    for message in &mut conversation.messages {
        write_calls_as_content(message, syntax)?;
    }
    if let (CallSyntax::Phi4, Some(tools)) = (syntax, &conversation.tools) {
        let functions = to_json(&tools.iter().map(|it| it["function"].clone()).collect())?;
        if (conversation.messages.first()).is_none_or(|first| first["role"] != "system") {
            conversation.messages.insert(0, turn("system", ""));
            conversation.flags.insert(0, Default::default());
        }
        conversation.messages[0]["tools"] = functions.into();
    }
    Ok(conversation)
}

fn call_id(number: usize) -> String {
    format!("{number:0CALL_ID_LENGTH$}")
}

/// Replaces the ids that Mistral's templates would refuse, such as those of another server.
fn renumber_calls(messages: &mut [Value]) {
    let mut numbers = std::collections::HashMap::new();
    let mut renumber = |id: &mut Value| {
        let text = id.as_str().unwrap_or_default().to_owned();
        if text.len() != CALL_ID_LENGTH {
            let next = numbers.len();
            *id = call_id(*numbers.entry(text).or_insert(next)).into();
        }
    };
    for message in messages {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        (calls.into_iter().flatten())
            .filter_map(|call| call.get_mut("id"))
            .for_each(&mut renumber);
        message.get_mut("tool_call_id").map(&mut renumber);
    }
}

/// Appends a message's calls to its text, as the model wrote them.
fn write_calls_as_content(message: &mut Value, syntax: CallSyntax) -> Result<()> {
    let Some(calls) = message["tool_calls"].as_array() else {
        return Ok(());
    };
    let bare = |call: &Value| {
        let function = &call["function"];
        let arguments = crate::row::cell::nested(function["arguments"].clone());
        let arguments = arguments.context("the `arguments` of a tool call")?;
        Ok(json!({"name": function["name"], "arguments": arguments}))
    };
    let calls = calls.iter().map(bare).collect::<Result<Vec<_>>>()?;
    let (opener, closer) = (syntax.opener(), syntax.closer().unwrap_or_default());
    let mut text = text_of(message);
    if syntax == CallSyntax::Phi4 {
        text += &format!("{opener}{}{closer}", to_json(&calls.into())?);
    } else {
        for call in calls {
            let gap = if text.is_empty() { "" } else { "\n" };
            text += &format!("{gap}{opener}\n{}\n{closer}", to_json(&call)?);
        }
    }
    *message = turn("assistant", &text);
    Ok(())
}
