//! Clients that leave or stall, a full queue, and stopping.

use serde_json::{Value, json};

use super::server::*;
use crate::resuming::signal;
use crate::support::Sandbox;

/// A server that runs one sequence at a time, and a request that would hold it for hours.
fn with_one_slot(sandbox: &Sandbox, queue: usize) -> (Server, Value) {
    let context = json!({"max_position_embeddings": 1_000_000});
    edit(sandbox, "llama/config.json", context);
    let arguments = format!("llama max_num_seqs=1 --max-queue {queue} {F32}");
    let endless = with(&saying("Hi"), json!({"ignore_eos": true}));
    (Server::start(sandbox, &arguments), endless)
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_place_whether_running_or_queued() {
    let sandbox = with_llama();
    let (server, endless) = with_one_slot(&sandbox, 1);
    for stream in [true, false] {
        let body = with(&endless, json!({"stream": stream})).to_string();
        let running = server.send_raw(CHAT, &body, body.len());
        server.until_it_holds(1).await;
        let queued = server.send_raw(CHAT, &body, body.len());
        server.until_it_holds(2).await;

        let response = server.post(CHAT, &body).send().await.unwrap();
        assert_eq!(response.status(), 429);
        assert_eq!(response.headers()["retry-after"], "1");

        drop(queued);
        server.until_it_holds(1).await;
        drop(running);
        server.until_it_holds(0).await;
        // This is answered only if the engine has dropped both.
        server.assert_answers(&recorded("llama")).await;
    }
}

#[tokio::test]
async fn a_client_that_does_not_read_is_dropped_and_holds_up_nobody() {
    let sandbox = with_llama();
    let server = Server::start(&sandbox, &format!("llama {F32}"));
    // These are 60,000 chunks of 2 kB, far more than the sockets and the server buffer.
    let many = json!({
        "prompt": ["a", "b"], "n": 120, "max_tokens": 250, "ignore_eos": true, "logprobs": 20,
    });
    let unread = server.open(COMPLETIONS, &many).await;
    server.assert_answers(&recorded("llama")).await;
    // This request takes as many steps, and so ends after the other has fallen behind.
    let as_long = with(&many, json!({"logprobs": null, "prompt": "c", "n": 1}));
    server.ask(COMPLETIONS, &as_long).await;
    let chunks = chunks(unread).await;
    assert_eq!(chunks.last().unwrap()["error"]["code"], "interrupted");
    server.until_it_holds(0).await;
}

#[tokio::test]
async fn a_signal_lets_the_requests_under_way_finish() {
    let sandbox = with_llama();
    for name in ["INT", "TERM"] {
        let (mut server, endless) = with_one_slot(&sandbox, 1);
        let (row, blocking) = (recorded("llama"), server.open(CHAT, &endless).await);
        let queued = server.open(COMPLETIONS, &request_of(&row).1).await;
        signal(server.process.0.id(), name);
        (server.process).until(|| std::net::TcpStream::connect(&server.address).is_err());
        drop(blocking);
        let chunks = chunks(queued).await;
        let answer = String::from_iter(parts(&chunks, 0).into_iter().map(text));
        assert_eq!(answer, row["text"]);
        assert!(server.process.0.wait().unwrap().success());
    }
}
