//! A running `ft serve` on a port that the system has picked, and a client for it.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::resuming::Running;
use crate::support::{Sandbox, fixture, json_lines, read_json, read_text};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const ADAPTER: &str = "cases/llama_lora/adapter";
/// The recorded answers are from f32, and bf16 would break near ties differently.
pub const F32: &str = "dtype=float32 bf16=false";
/// How long a test waits before it takes the server for stuck.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Server {
    pub process: Running,
    /// Such as `127.0.0.1:8000`.
    pub address: String,
    client: Client,
    log: NamedTempFile,
}

impl Server {
    /// Starts `ft serve` with these space-separated arguments, and waits until it listens.
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        Self::of(&mut command(sandbox, arguments))
    }

    pub fn of(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.stderr(File::create(&log).unwrap());
        let mut process = Running(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let url = lines
            .next()
            .unwrap_or_else(|| panic!("{}", read_text(&log)));
        let url = url.unwrap();
        let address = url.strip_prefix("http://").unwrap().strip_suffix("/v1");
        let client = Client::builder().no_proxy().tls_certs_only([]);
        Self {
            process,
            address: address.unwrap().into(),
            client: client.timeout(PATIENCE).build().unwrap(),
            log,
        }
    }

    /// What the server has written to standard error.
    pub fn log(&self) -> String {
        read_text(&self.log)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        (self.client).request(method, format!("http://{}{path}", self.address))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> RequestBuilder {
        let request = self.request(Method::POST, path).body(body.to_string());
        request.header("content-type", "application/json")
    }

    pub async fn get(&self, path: &str) -> Value {
        let (status, body) = send(self.request(Method::GET, path)).await;
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The response to a request that must succeed.
    pub async fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = send(self.post(path, body)).await;
        assert_eq!(status, 200, "{answer}\n{}", self.log());
        answer
    }

    /// Starts a stream, whose request is in the engine once this returns.
    pub async fn open(&self, path: &str, body: &Value) -> Response {
        let request = self.post(path, with(body, json!({"stream": true})));
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text().await);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        response
    }

    /// The chunks of a whole stream.
    pub async fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        chunks(self.open(path, body).await).await
    }

    /// Sends a request on a socket of its own, which the caller may close at any time.
    pub fn send_raw(&self, path: &str, body: &str, declared_length: usize) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
             Content-Length: {declared_length}\r\n\r\n{body}"
        );
        socket.write_all(request.as_bytes()).unwrap();
        socket
    }

    /// Waits until the server holds this many sequences.
    pub async fn until_it_holds(&self, sequences: usize) {
        let began = Instant::now();
        while self.get("/health").await["sequences"] != sequences {
            assert!(began.elapsed() < PATIENCE, "it never holds {sequences}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Asserts that the server gives transformers' answer for a row of [`recorded`].
    pub async fn assert_answers(&self, row: &Value) {
        let (path, body) = request_of(row);
        let answer = self.ask(path, &body).await;
        assert_eq!(text(&answer["choices"][0]), row["text"], "{row}");
    }
}

pub fn command(sandbox: &Sandbox, arguments: &str) -> Command {
    let mut command = sandbox.command();
    command
        .args(["serve", "--port", "0"])
        .env_remove("FT_API_KEY");
    command.args(arguments.split_whitespace());
    command
}

/// The status and the JSON of a response.
pub async fn send(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let (status, text) = (response.status().as_u16(), response.text().await.unwrap());
    let body = serde_json::from_str(&text).unwrap_or_else(|_| panic!("{status}: {text}"));
    (status, body)
}

pub async fn chunks(response: Response) -> Vec<Value> {
    let text = response.text().await.unwrap();
    let mut events = Vec::from_iter(text.lines().filter_map(|it| it.strip_prefix("data: ")));
    assert_eq!(events.pop(), Some("[DONE]"), "{text}");
    json_lines(&events.join("\n"))
}

/// A sandbox with the tiny Llama and its adapters.
pub fn with_llama() -> Sandbox {
    let sandbox = Sandbox::offline();
    for folder in ["llama", ADAPTER, "cases/rslora/adapter"] {
        sandbox.copy(fixture("models").join(folder), folder);
    }
    sandbox
}

/// Changes some top-level keys of a JSON file.
pub fn edit(sandbox: &Sandbox, file: &str, changes: Value) -> PathBuf {
    sandbox.write(
        file,
        with(&read_json(sandbox.path(file)), changes).to_string(),
    )
}

/// `body` with further fields.
pub fn with(body: &Value, more: Value) -> Value {
    let mut fields = body.as_object().unwrap().clone();
    fields.extend(more.as_object().unwrap().clone());
    fields.into()
}

pub fn saying(content: impl Into<Value>) -> Value {
    json!({"messages": [{"role": "user", "content": content.into()}]})
}

/// The text of a choice of either endpoint, whole or streamed.
pub fn text(choice: &Value) -> &str {
    let places = [
        &choice["text"],
        &choice["message"]["content"],
        &choice["delta"]["content"],
    ];
    places.into_iter().find_map(Value::as_str).unwrap_or("")
}

/// The streamed choices of the answer with this index.
pub fn parts(chunks: &[Value], index: usize) -> Vec<&Value> {
    let choices = chunks
        .iter()
        .flat_map(|it| it["choices"].as_array().unwrap());
    choices.filter(|choice| choice["index"] == index).collect()
}

/// transformers' greedy answers, for every family and adapter.
pub fn all_recorded() -> Vec<Value> {
    let files = ["continuations.jsonl", "picture_continuations.jsonl"];
    json_lines(
        &files
            .map(|it| read_text(fixture("models").join(it)))
            .concat(),
    )
}

pub fn recorded(model: &str) -> Value {
    let mut rows = all_recorded().into_iter();
    rows.find(|row| row["model"] == model).unwrap()
}

pub fn image_part(bytes: &[u8]) -> Value {
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes));
    json!({"type": "image_url", "image_url": {"url": url}})
}

/// The endpoint and the body that ask a recorded row's question.
pub fn request_of(row: &Value) -> (&'static str, Value) {
    let common = json!({"model": row["model"], "temperature": 0, "max_tokens": row["tokens"]});
    if row["raw"] == true {
        return (COMPLETIONS, with(&common, json!({"prompt": row["prompt"]})));
    }
    let content = row["image"].as_str().map_or(row["prompt"].clone(), |file| {
        let bytes = std::fs::read(fixture("models").join(file)).unwrap();
        json!([image_part(&bytes), {"type": "text", "text": row["prompt"]}])
    });
    (CHAT, with(&common, saying(content)))
}
