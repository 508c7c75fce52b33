//! Many requests of all kinds leave the server right, and no larger.

use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::server::*;
use crate::support::read_text;

const CONCURRENT: usize = 32;

/// Sends the request with this number, whose kind and prompt depend on it.
async fn one(server: &Server, number: usize, rows: &[Value; 2]) {
    let prompt = format!("{number} otters. ").repeat(1 + number / 12 % 9);
    let common = json!({"model": rows[number / 12 % 2]["model"], "seed": number, "max_tokens": 8});
    let chat = with(&common, saying(prompt.as_str()));
    let long = with(&chat, json!({"max_tokens": 100, "ignore_eos": true}));
    let status = async |body: String| send(server.post(CHAT, body)).await.0;
    match number % 12 {
        0 => server.assert_answers(&rows[number / 12 % 2]).await,
        1 | 2 => drop(server.ask(CHAT, &chat).await),
        3 => drop(server.stream(CHAT, &chat).await),
        4 => {
            let more = json!({"prompt": prompt, "n": 2, "logprobs": 3, "echo": true});
            server.ask(COMPLETIONS, &with(&common, more)).await;
        }
        5 => drop(server.open(CHAT, &long).await.chunk().await),
        6 => {
            let body = long.to_string();
            let _socket = server.send_raw(CHAT, &body, body.len());
            server.get("/health").await;
        }
        7 => drop(server.send_raw(CHAT, "{\"messages\": [", 5000)),
        8 => assert_eq!(status("z".repeat(100_000)).await, 413),
        9 => assert_eq!(
            status(with(&chat, saying(prompt.repeat(60))).to_string()).await,
            400
        ),
        10 => assert_eq!(status(chat.to_string()[..number % 50].into()).await, 400),
        _ => {
            let mut socket = TcpStream::connect(&server.address).unwrap();
            socket.write_all(prompt.as_bytes()).unwrap();
        }
    }
}

/// Sends these requests, and returns the server's resident memory afterwards in KiB.
async fn resident_after(server: &Server, numbers: Range<usize>) -> usize {
    let rows = &[recorded("llama"), recorded(ADAPTER)];
    let requests = stream::iter(numbers).map(|number| one(server, number, rows));
    requests.buffer_unordered(CONCURRENT).count().await;
    server.until_it_holds(0).await;
    for row in rows {
        server.assert_answers(row).await;
    }
    let status = read_text(format!("/proc/{}/status", server.process.0.id()));
    let line = status.lines().find_map(|it| it.strip_prefix("VmRSS:"));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

fn start(sandbox: &crate::support::Sandbox) -> Server {
    let limits = "--max-body-size 64KiB kv_cache_size=2MiB";
    Server::start(sandbox, &format!("llama {ADAPTER} {limits} {F32}"))
}

#[tokio::test]
async fn cancelled_oversized_and_malformed_requests_leave_the_answers_right() {
    let sandbox = with_llama();
    let server = start(&sandbox);
    resident_after(&server, 0..360).await;
    assert_eq!(server.log().lines().count(), 1, "{}", server.log());
}

#[tokio::test]
#[ignore = "needs most of a minute"]
async fn memory_does_not_grow_over_ten_thousand_requests() {
    let sandbox = with_llama();
    let server = start(&sandbox);
    // The first requests fill the KV cache, and build the programs of each batch size.
    let before = resident_after(&server, 0..3000).await;
    let mut after = before;
    for start in (3000..13_000).step_by(2500) {
        after = resident_after(&server, start..start + 2500).await;
        println!(
            "{before} KiB, and {after} KiB {} requests later",
            start - 500
        );
    }
    assert!(
        after <= before + before / 25,
        "{before} KiB grew to {after}"
    );
}
