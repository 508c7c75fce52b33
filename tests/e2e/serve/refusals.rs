//! What the server refuses, and in which form.

use std::io::{ErrorKind, Read};
use std::net::TcpListener;

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::server::*;
use crate::support::{Sandbox, fixture, run};

/// Asserts an error in OpenAI's form with this status, and returns it.
async fn refused(request: RequestBuilder, status: u16) -> Value {
    let (found, mut body) = send(request).await;
    assert_eq!(found, status, "{body}");
    let keys = Vec::from_iter(body["error"].as_object().unwrap().keys());
    assert_eq!(keys, ["message", "type", "param", "code"]);
    body["error"].take()
}

#[tokio::test]
async fn a_wrong_or_unsupported_field_is_refused_by_name() {
    let sandbox = with_llama();
    let server = Server::start(&sandbox, "llama");
    let tool = |function| json!([{"type": "function", "function": function}]);
    let part = |part| json!([{"role": "user", "content": [part]}]);
    let either = json!({
        "n": 129, "temperature": -1, "top_p": "high", "top_k": -2, "min_p": 2, "seed": 0.5,
        "presence_penalty": 3, "repetition_penalty": 0, "max_tokens": -1, "stream": "yes",
        "logit_bias": {"999": 1}, "stop": [1], "best_of": 2, "guided_regex": "a+", "model": 1,
        "response_format": {"type": "json_schema", "json_schema": {}},
    });
    let chat = json!({
        "messages": [], "top_logprobs": 2, "max_completion_tokens": 0, "functions": [{}],
        "chat_template_kwargs": {"note": "z".repeat(70_000)},
        "reasoning_effort": "high", "modalities": ["audio"], "tool_choice": "required", "echo": true,
    });
    let completion = json!({"prompt": [[1, 999]], "suffix": "end", "logprobs": 21, "tools": []});
    for (path, body, own) in [
        (CHAT, saying("Hi"), chat),
        (COMPLETIONS, json!({"prompt": "Hi"}), completion),
    ] {
        for (key, value) in with(&either, own).as_object().unwrap() {
            let error = refused(server.post(path, with(&body, json!({key: value}))), 400).await;
            assert_eq!(&error["param"], key, "{error}");
        }
    }
    for (more, word) in [
        (
            json!({"messages": [{"role": "narrator", "content": ""}]}),
            "messages[0].role",
        ),
        (
            json!({"messages": [{"role": "user"}]}),
            "messages[0].content",
        ),
        (
            json!({"messages": part(json!({"type": "input_audio"}))}),
            "input_audio",
        ),
        (
            json!({"messages": part(image_part(b""))}),
            "reads no images",
        ),
        (json!({"tools": tool(json!({"name": "f"}))}), "`tools`"),
        (
            json!({"tools": tool(json!({"name": "<end>"}))}),
            "tools[0].function.name",
        ),
        (
            json!({"tools": tool(json!({"name": "f", "strict": true}))}),
            "strict",
        ),
        (
            json!({"chat_template_kwargs": {"messages": []}}),
            "`messages`",
        ),
    ] {
        let error = refused(server.post(CHAT, with(&saying("Hi"), more)), 400).await;
        assert!(error["message"].as_str().unwrap().contains(word), "{error}");
    }
}

#[tokio::test]
async fn malformed_and_oversized_requests_get_openais_errors() {
    let sandbox = with_llama();
    let server = Server::start(
        &sandbox,
        "llama --max-body-size 100KiB --max-queue 2 max_num_seqs=2",
    );
    for body in [
        "",
        "{",
        "[]",
        &"[".repeat(1000),
        "{\"prompt\": \"\\ud800\"}",
    ] {
        refused(server.post(COMPLETIONS, body), 400).await;
    }
    refused(server.request(Method::GET, "/v1/embeddings"), 404).await;
    refused(server.request(Method::GET, "/v1/models/%ff"), 400).await;
    refused(server.request(Method::GET, CHAT), 405).await;
    let unknown = server.post(CHAT, with(&saying("Hi"), json!({"model": "gpt-4"})));
    assert_eq!(refused(unknown, 404).await["code"], "model_not_found");
    refused(
        server.post(COMPLETIONS, json!({"prompt": vec!["a"; 5]})),
        400,
    )
    .await;
    for (path, body) in [
        (CHAT, saying("z".repeat(300))),
        (CHAT, saying("z".repeat(90_000))),
        (CHAT, with(&saying("Hi"), json!({"max_tokens": 256}))),
        (COMPLETIONS, json!({"prompt": vec![7; 257]})),
    ] {
        let error = refused(server.post(path, body), 400).await;
        assert_eq!(error["code"], "context_length_exceeded");
    }

    let large = saying("z".repeat(4 << 20)).to_string();
    refused(server.post(CHAT, &large), 413).await;
    let undeclared = futures_util::stream::iter([std::io::Result::Ok(large)]);
    let undeclared = reqwest::Body::wrap_stream(undeclared);
    refused(server.post(CHAT, "").body(undeclared), 413).await;
    let mut socket = server.send_raw(CHAT, "{", 1 << 40);
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    assert!(response.is_empty() || response.starts_with("HTTP/1.1 413"));
    server.until_it_holds(0).await;
    server
        .ask(COMPLETIONS, &json!({"prompt": vec!["a"; 4]}))
        .await;
}

#[tokio::test]
async fn an_image_comes_only_from_a_data_url() {
    let sandbox = Sandbox::offline();
    sandbox.copy(fixture("models/idefics3"), "model");
    let file = sandbox.copy(fixture("models/data/small_images/1.png"), "image.png");
    let server = Server::start(&sandbox, "model");
    let website = TcpListener::bind("127.0.0.1:0").unwrap();
    website.set_nonblocking(true).unwrap();
    let ask = |parts: Value| server.post(CHAT, with(&saying(parts), json!({"max_tokens": 1})));

    for url in [
        format!("http://{}/image.png", website.local_addr().unwrap()),
        format!("file://{}", file.display()),
        file.display().to_string(),
        "image.png".into(),
        "data:image/png;base64,image.png".into(),
    ] {
        for part in [
            json!({"type": "image_url", "image_url": {"url": url}}),
            json!({"type": "image_url", "image_url": url}),
            json!({"type": "image", "image": url}),
            json!({"fileData": {"mimeType": "image/png", "fileUri": url}}),
        ] {
            refused(ask(json!([part])), 400).await;
        }
    }
    assert_eq!(website.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let bytes = std::fs::read(file).unwrap();
    assert_eq!(send(ask(json!([image_part(&bytes)]))).await.0, 200);
    let placeholder = json!({"type": "text", "text": "<image>"});
    for (parts, word) in [
        (json!([image_part(&bytes[..bytes.len() / 2])]), "cut short"),
        (json!(vec![image_part(&bytes); 17]), "the limit is 16"),
        (json!([image_part(&bytes), placeholder]), "2 places"),
        (json!([placeholder]), "placeholder"),
    ] {
        let error = refused(ask(parts), 400).await;
        assert!(error["message"].as_str().unwrap().contains(word), "{error}");
    }
}

#[tokio::test]
async fn without_a_key_no_web_page_can_use_the_server() {
    let sandbox = with_llama();
    let server = Server::start(&sandbox, "llama");
    let body = json!({"prompt": "Hi", "max_tokens": 1});
    for (host, status) in [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("page.example", 403),
        ("127.0.0.1.page.example", 403),
    ] {
        let request = server.post(COMPLETIONS, &body).header("host", host);
        assert_eq!(send(request).await.0, status, "{host}");
    }
    let form = server
        .request(Method::POST, COMPLETIONS)
        .body(body.to_string());
    refused(
        form.header("content-type", "text/plain; a=application/json"),
        415,
    )
    .await;
    let preflight = server.request(Method::OPTIONS, COMPLETIONS);
    refused(preflight.header("origin", "http://page.example"), 405).await;
}

#[tokio::test]
async fn a_key_is_required_once_it_is_set() {
    const KEY: &str = "a-key-for-the-test";
    let sandbox = with_llama();
    let from_flag = format!("llama --api-key {KEY}");
    for (arguments, variable) in [("llama", KEY), (&from_flag, "overridden")] {
        let server = Server::of(command(&sandbox, arguments).env("FT_API_KEY", variable));
        let models = || server.request(Method::GET, "/v1/models");
        refused(models(), 401).await;
        refused(server.post(CHAT, saying("Hi")), 401).await;
        for wrong in [&KEY[..5], "overridden"] {
            let error = refused(models().bearer_auth(wrong), 401).await;
            assert_eq!(error["code"], "invalid_api_key");
        }
        let named = models().header("host", "server.example");
        assert_eq!(send(named.bearer_auth(KEY)).await.0, 200);
        assert_eq!(server.get("/health").await["status"], "ok");
        assert!(!server.log().contains(KEY));
    }
}

#[test]
fn a_bad_command_line_exits_with_2() {
    let sandbox = with_llama();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = format!("llama --port {}", taken.local_addr().unwrap().port());
    sandbox.copy(fixture("models/qwen2"), "qwen2");
    for (arguments, word) in [
        // The model does not exist, so that nothing could be served even without the check.
        ("absent/ --port 0 --host 0.0.0.0", "FT_API_KEY"),
        ("llama --port 0 --api-key=", "empty"),
        ("llama llama --port 0", "twice"),
        ("llama qwen2 --port 0", "base"),
        ("llama --port 0 learning_rate=1", "no effect"),
        ("int8=true llama --port 0", "name the model first"),
        (&busy, "--port"),
    ] {
        let mut command = sandbox.command();
        command.arg("serve").args(arguments.split_whitespace());
        let finished = run(command.env_remove("FT_API_KEY"));
        assert_eq!(finished.code, Some(2), "{arguments}: {}", finished.stderr);
        finished.fails_with(&[word]);
    }
}
