//! Tool calls and reasoning, from a model that is made to write them.
//!
//! `crates/ft-data/src/chat/reply_tests.rs` covers each family's template.

use serde_json::{Value, json};

use super::server::*;
use crate::support::{Sandbox, read_text};

const TEMPLATE: &str = "\
{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}\
{% for message in messages %}<turn>{{ message.content }}\
{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
<end>{% endfor %}\
{% if add_generation_prompt %}<turn>{% if enable_thinking %}<think>{% endif %}{% endif %}";

/// A server whose model answers with `reply`, which is the text of its token 0, and a request that
/// makes it choose that token.
fn replying(sandbox: &Sandbox, reply: &str) -> (Server, Value) {
    sandbox.write("llama/chat_template.jinja", TEMPLATE);
    let token = json!(format!("{reply}~")).to_string();
    for file in ["llama/tokenizer.json", "llama/tokenizer_config.json"] {
        sandbox.write(
            file,
            read_text(sandbox.path(file)).replace("\"<pad>\"", &token),
        );
    }
    let tool = |name| json!({"type": "function", "function": {"name": name}});
    let more = json!({"logit_bias": {"0": 100}, "stop": "~", "tools": [tool("add"), tool("now")]});
    (Server::start(sandbox, "llama"), with(&saying("Hi"), more))
}

fn functions(calls: &Value) -> Value {
    let calls = calls.as_array().unwrap().iter();
    calls.map(|call| call["function"].clone()).collect()
}

#[tokio::test]
async fn reasoning_and_calls_are_fields_of_their_own() {
    let sandbox = with_llama();
    let calls = r#"<tool_call>{"name":"add","arguments":{"a":1}}</tool_call><tool_call>{"name":"now"}</tool_call>"#;
    let (server, body) = replying(&sandbox, &format!("Hm.</think>Wait.{calls}"));
    let body = with(
        &body,
        json!({"chat_template_kwargs": {"enable_thinking": true}}),
    );
    let expected =
        json!([{"name": "add", "arguments": r#"{"a":1}"#}, {"name": "now", "arguments": "{}"}]);

    let first = server.ask(CHAT, &body).await;
    let chunks = server.stream(CHAT, &body).await;
    let message = &first["choices"][0]["message"];
    for (choice, key) in [
        (&first["choices"][0], "message"),
        (parts(&chunks, 0)[0], "delta"),
    ] {
        let reply = &choice[key];
        assert_eq!(
            [&reply["reasoning_content"], &reply["content"]],
            ["Hm.", "Wait."]
        );
        assert_eq!(functions(&reply["tool_calls"]), expected);
        assert_ne!(reply["tool_calls"][0]["id"], reply["tool_calls"][1]["id"]);
        assert_eq!(choice["finish_reason"], "tool_calls");
    }

    // The reply goes back as it came, and the template renders its calls.
    let id = &message["tool_calls"][0]["id"];
    let result = json!({"role": "tool", "tool_call_id": id, "content": "2"});
    let messages = json!([body["messages"][0], message, result]);
    let more = json!({"messages": messages, "parallel_tool_calls": false});
    let second = server.ask(CHAT, &with(&body, more)).await;
    let [before, after] =
        [&first, &second].map(|it| it["usage"]["prompt_tokens"].as_u64().unwrap());
    assert!(after > before + 80, "{before}, {after}");
    let only = functions(&second["choices"][0]["message"]["tool_calls"]);
    assert_eq!(only, json!([expected[0]]));

    let without =
        json!({"tool_choice": "none", "reasoning_effort": "none", "chat_template_kwargs": null});
    let plain = server.ask(CHAT, &with(&body, without)).await;
    assert_eq!(
        text(&plain["choices"][0]),
        format!("Hm.</think>Wait.{calls}")
    );
}

#[tokio::test]
async fn a_named_tool_is_called_because_the_prompt_starts_the_call() {
    let sandbox = with_llama();
    let (server, body) = replying(&sandbox, r#"{"zone":"UTC"}}</tool_call>"#);
    let choice = json!({"tool_choice": {"type": "function", "function": {"name": "now"}}});
    let message = &server.ask(CHAT, &with(&body, choice)).await["choices"][0]["message"];
    let expected = json!([{"name": "now", "arguments": r#"{"zone":"UTC"}"#}]);
    assert_eq!(functions(&message["tool_calls"]), expected);
    assert_eq!(message.get("content"), Some(&Value::Null));
}
