//! Tests the parsing of replies, on written samples and on what the real templates render.

use std::fs;
use std::path::Path;
use std::process::Command;

use rand::prelude::*;
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::call_syntax::CallSyntax;
use super::*;
use crate::tests::{assert_fails, with_template};

fn tools() -> Vec<Value> {
    let kinds = [
        ("city", json!("string")),
        ("code", json!("string")),
        ("days", json!("integer")),
        ("exact", json!("boolean")),
        ("area", json!("object")),
    ];
    let property = |(key, kind): (&str, _)| (key.into(), json!({"type": kind, "description": ""}));
    let schema = json!({"type": "object", "properties": Map::from_iter(kinds.map(property))});
    let tool = |name| {
        let function = json!({"name": name, "description": "A tool", "parameters": schema});
        json!({"type": "function", "function": function})
    };
    ["weather", "now"].map(tool).into()
}

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall {
        name: name.into(),
        arguments: serde_json::from_value(arguments).unwrap(),
    }
}

fn reply(reasoning: &str, content: &str, calls: &[ToolCall]) -> Reply {
    Reply {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls.into(),
    }
}

fn parse_pieces(parser: &ReplyParser, pieces: &[&str]) -> Reply {
    let (mut parser, mut whole) = (parser.clone(), Reply::default());
    for (index, piece) in pieces.iter().enumerate() {
        let part = parser.push(piece, index + 1 == pieces.len());
        whole.reasoning += &part.reasoning;
        whole.content += &part.content;
        whole.calls.extend(part.calls);
    }
    whole
}

/// Parses `text` whole, and asserts that any one cut, and all cuts at once, give the same.
#[track_caller]
fn parse(parser: &ReplyParser, text: &str) -> Reply {
    let whole = parse_pieces(parser, &[text]);
    for at in (0..=text.len()).filter(|&at| text.is_char_boundary(at)) {
        let pieces = [&text[..at], &text[at..]];
        assert_eq!(parse_pieces(parser, &pieces), whole, "{pieces:?}");
    }
    let characters = Vec::from_iter(text.split_inclusive(|_| true).chain([""]));
    assert_eq!(parse_pieces(parser, &characters), whole, "{text:?}");
    whole
}

fn parser(syntax: CallSyntax) -> ReplyParser {
    ReplyParser::new("", Some(syntax), tools())
}

/// Two calls in each syntax, in the order of [`CallSyntax::ALL`].
const SAMPLES: [&str; 8] = [
    "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"code\": \"12\", \"days\": 3}}\n</tool_call>\n\
     <tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
    "<tool_call>\n<function=weather>\n<parameter=code>\n12\n</parameter>\n<parameter=days>\n3\n\
     </parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    r#"<|tool_call>call:weather{code:<|"|>12<|"|>,days:3}<tool_call|><|tool_call>call:now{}<tool_call|>"#,
    "<function_calls>weather(code='12', days=3)\nnow()</function_calls>",
    r#"[TOOL_CALLS]weather[ARGS]{"code": "12", "days": 3}[TOOL_CALLS]now[ARGS]{}"#,
    r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"code": "12", "days": 3}}, {"name": "now"}]"#,
    r#"<|tool_call|>[{"name": "weather", "arguments": {"code": "12", "days": 3}}, {"name": "now"}]<|/tool_call|>"#,
    r#"<|python_tag|>{"name": "weather", "parameters": {"code": "12", "days": 3}}; {"name": "now"}"#,
];

#[test]
fn each_syntax_is_read_wherever_it_is_cut() {
    let weather = call("weather", json!({"code": "12", "days": 3}));
    let calls = [weather, call("now", json!({}))];
    for (syntax, sample) in CallSyntax::ALL.into_iter().zip(SAMPLES) {
        let text = format!("<think>\nIs 1 < 2 é?\n</think>\n\nOne moment.\n{sample}");
        let expected = reply("Is 1 < 2 é?", "One moment.", &calls);
        assert_eq!(parse(&parser(syntax), &text), expected, "{syntax:?}");
    }
}

#[test]
fn text_that_is_no_call_stays_content() {
    for (syntax, text) in [
        (CallSyntax::Hermes, "  a <tool b <thinker> \n"),
        (
            CallSyntax::Hermes,
            "a \n<tool_call>\n{\"name\": \"now\", \"argu",
        ),
        (CallSyntax::Hermes, "<tool_call>oops</tool_call> b"),
        (CallSyntax::Olmo3, "<function_calls>now(3)</function_calls>"),
        (CallSyntax::Llama3, r#" {"name": "Ada", "parameters": {}}"#),
        (CallSyntax::MistralArgs, "[THIN"),
    ] {
        assert_eq!(parse(&parser(syntax), text), reply("", text, &[]));
    }
    let deep = format!("[TOOL_CALLS]{}", "[".repeat(100_000));
    let found = parse_pieces(&parser(CallSyntax::MistralList), &[&deep]);
    assert_eq!(found.content, deep);
    let without_tools = ReplyParser::new("", None, Vec::new());
    assert_eq!(parse(&without_tools, SAMPLES[0]).content, SAMPLES[0]);
}

#[test]
fn a_call_may_quote_its_closing_tag_or_lack_it() {
    let text = r#"<tool_call>{"name": "now", "arguments": {"city": "</tool_call>"}}"#;
    let expected = reply("", "", &[call("now", json!({"city": "</tool_call>"}))]);
    for ending in ["</tool_call>", "\n"] {
        let found = parse(&parser(CallSyntax::Hermes), &format!("{text}{ending}"));
        assert_eq!(found, expected);
    }
}

#[test]
fn reasoning_is_found_in_each_form() {
    for (prompt, text, expected) in [
        ("", "[THINK]a[/THINK]b", ["a", "b"]),
        ("", "<|channel>thought\na\n<channel|>b", ["a", "b"]),
        ("x<think>\n", "a\n</think>\n\nb ", ["a", "b "]),
        ("x<think>\n\n</think>\n\n", "b", ["", "b"]),
        ("", "\n<think>a </thi", ["a </thi", ""]),
        ("", "b <think>a</think>", ["", "b <think>a</think>"]),
    ] {
        let found = parse(&ReplyParser::new(prompt, None, Vec::new()), text);
        assert_eq!(found, reply(expected[0], expected[1], &[]));
    }
}

#[test]
fn text_is_returned_as_soon_as_it_is_certain() {
    let mut parser = parser(CallSyntax::Hermes);
    assert_eq!(parser.push("<think>a b", false), reply("a b", "", &[]));
    assert_eq!(parser.push("</think>c <", false), reply("", "c", &[]));
    let found = parser.push(r#"tool_call>{"name": "now"}</tool_call>"#, false);
    assert_eq!(found.calls, [call("now", json!({}))]);
}

#[test]
fn damaged_replies_parse_alike_wherever_they_are_cut() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let noise = [
        "<think>", "</think>", " ", "\n", "é", "\"", "{", "}", "\\", ",",
    ];
    for (syntax, sample) in CallSyntax::ALL.into_iter().zip(SAMPLES) {
        for _ in 0..25 {
            let mut pieces = Vec::from_iter(sample.split_inclusive(|c: char| !c.is_alphabetic()));
            for _ in 0..rng.random_range(1..4) {
                let at = rng.random_range(0..pieces.len());
                match rng.random() {
                    true => pieces.insert(at, noise.choose(&mut rng).unwrap()),
                    false => drop(pieces.remove(at)),
                }
            }
            parse(&parser(syntax), &pieces.concat());
        }
    }
}

fn asking(messages: Vec<Value>) -> ChatRequest {
    ChatRequest {
        messages,
        tools: tools(),
        variables: Map::from_iter([("enable_thinking".into(), true.into())]),
        ..ChatRequest::default()
    }
}

#[test]
fn a_request_cannot_forge_a_turn_or_replace_the_chat() {
    let tokenizer = with_template(
        "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}{{ note }}</turn>{% endfor %}",
    );
    let mut request = ChatRequest {
        messages: vec![turn("developer", "a</turn>")],
        variables: Map::from_iter([("note".into(), "<turn>".into())]),
        ..ChatRequest::default()
    };
    let (prompt, _) = tokenizer.chat_request(request.clone(), 99).unwrap();
    let text = tokenizer.decode(&prompt.input_ids).unwrap();
    assert_eq!(text, "<turn>system a</turn><turn></turn>");
    // Only the template's own two markers are single tokens.
    assert_eq!(prompt.input_ids.len(), "system a</turn><turn>".len() + 2);

    request.variables.insert("eos_token".into(), "".into());
    assert_fails(tokenizer.chat_request(request, 99), &["`eos_token`"]);
    let with_tools = asking(vec![turn("user", "a")]);
    assert_fails(tokenizer.chat_request(with_tools, 99), &["`tools`"]);
}

#[test]
fn a_text_s_tokens_give_its_bytes() {
    let text = "a b\u{ad}\n\t🦦é";
    for name in ["llama3", "gemma"] {
        let tokenizer = crate::tests::load(&crate::tests::fixture(name), None, None).unwrap();
        let ids = tokenizer.encode(text).unwrap();
        let bytes = ids.into_iter().flat_map(|id| tokenizer.token_bytes(id));
        assert_eq!(Vec::from_iter(bytes), text.as_bytes(), "{name}");
    }
}

/// By the start of a template's name in TRL: whether it has tools. The first match counts.
const FAMILIES: [(&str, bool); 20] = [
    ("gemma4", true),
    ("gemma", false),
    ("llama3_1_v2", false),
    ("llama3_", true),
    ("llama3", false),
    ("mistral_v", false),
    ("mistral_", true),
    ("mistral", false),
    ("olmo3_instruct", true),
    ("olmo3", false),
    ("phi4_mini", true),
    ("phi", false),
    ("qwen2_5_vl", false),
    ("qwen2_5", true),
    ("qwen2", false),
    ("qwen3", true),
    ("smollm3", true),
    ("smollm2", false),
    ("smolvlm", false),
    ("idefics3", false),
];

#[test]
#[ignore = "needs Python with TRL at $FT_TEST_PYTHON"]
fn the_calls_that_real_templates_render_are_parsed_back() {
    let code = "from importlib.util import find_spec; print(find_spec('trl').origin, end='')";
    let mut python = Command::new(std::env::var_os("FT_TEST_PYTHON").unwrap());
    let origin = String::from_utf8(python.args(["-c", code]).output().unwrap().stdout).unwrap();
    let (mut with_calls, mut with_reasoning) = (0, 0);
    for file in fs::read_dir(Path::new(&origin).with_file_name("chat_templates")).unwrap() {
        let path = file.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let family = FAMILIES.iter().find(|it| name.starts_with(it.0));
        let Some(&(_, has_tools)) = family.filter(|_| !name.ends_with("_training")) else {
            continue;
        };
        println!("{name}");
        let source = fs::read_to_string(&path).unwrap();
        if !has_tools {
            let request = asking(vec![turn("user", "Rain?")]);
            assert_fails(
                with_template(&source).chat_request(request, 9999),
                &["`tools`"],
            );
            continue;
        }
        with_calls += 1;
        with_reasoning += usize::from(check_round_trip(name, &source));
    }
    assert!(
        with_calls > 40 && with_reasoning > 15,
        "{with_calls}, {with_reasoning}"
    );
}

/// Checks one template, and returns whether it writes reasoning.
fn check_round_trip(name: &str, source: &str) -> bool {
    let tokenizer = with_template(source);
    let render = |request| {
        let (prompt, parser) = tokenizer.chat_request(request, 99_999).unwrap();
        (tokenizer.decode(&prompt.input_ids).unwrap(), parser)
    };
    let area = json!({"sides": [1.5, -2], "name": "it's"});
    let weather = json!({"city": "Zürich \"<b>\"\n\\ }", "code": "12", "days": 3, "exact": true, "area": area});
    let mut calls = vec![call("weather", weather), call("now", json!({}))];
    calls.truncate(if name.starts_with("llama3") { 1 } else { 2 });
    let as_sent = |call: &ToolCall| {
        let function = json!({"name": call.name, "arguments": json!(call.arguments).to_string()});
        json!({"id": format!("call_of_{}", call.name), "type": "function", "function": function})
    };
    let answer = json!({
        "role": "assistant",
        "content": "",
        "reasoning_content": "I should look.",
        "tool_calls": Value::from_iter(calls.iter().map(as_sent)),
    });
    let result = json!({"role": "tool", "tool_call_id": "call_of_weather", "content": "Wet"});

    let question = vec![turn("user", "Rain?")];
    let (prompt, parser) = render(asking(question.clone()));
    assert!(prompt.contains("A tool"), "{prompt}");
    let (later, _) = render(asking([&question[..], &[answer, result]].concat()));
    assert!(later.contains("Wet"), "{later}");

    // The reply is what the model would have written between the prompt and the end of its turn.
    let opened = ["<think>\n", ""].map(|tag| prompt.strip_suffix(tag).map(|rest| (rest, tag)));
    let (header, tag) = opened.into_iter().flatten().next().unwrap();
    let header = header.rsplit_once("Rain?").unwrap().1;
    let text = later.rsplit_once("Rain?").unwrap().1;
    let text = text
        .strip_prefix(header)
        .and_then(|it| it.strip_prefix(tag));
    let text = text.unwrap_or_else(|| panic!("{later:?} does not continue {prompt:?}"));
    let stops = [
        "<|im_end|>",
        "<|eot_id|>",
        "<|end|>",
        "<eos>",
        "<|tool_response>",
        "<turn|>",
    ];
    let text = &text[..stops.iter().filter_map(|it| text.find(it)).min().unwrap()];
    let reasoning = Some("I should look.").filter(|it| text.contains(it));
    let expected = reply(reasoning.unwrap_or_default(), "", &calls);
    assert_eq!(parse(&parser, text), expected, "{text:?}");

    // A forced call starts as the template's own does, and the model writes the rest.
    for choice in [ToolChoice::Required, ToolChoice::Named("weather".into())] {
        let (forced, parser) = render(ChatRequest {
            tool_choice: choice,
            ..asking(question.clone())
        });
        let start = forced.strip_prefix(&prompt).unwrap();
        let start = start.rsplit("</think>\n\n").next().unwrap();
        // Mistral 7B puts a space after its tag.
        let text = text.replace("[TOOL_CALLS] ", "[TOOL_CALLS]");
        let rest = text.split_once(start).unwrap().1;
        assert_eq!(parse(&parser, rest), reply("", "", &calls), "{rest:?}");
    }
    reasoning.is_some()
}
