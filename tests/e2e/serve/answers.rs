//! The server's answers equal transformers', among other requests, adapters and devices.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::server::*;
use crate::support::{Sandbox, python, repository, run};

const OTHER_ADAPTER: &str = "cases/rslora/adapter";

#[tokio::test]
async fn adapters_that_are_served_together_answer_as_they_do_alone() {
    let sandbox = with_llama();
    let mut other = with(&recorded(ADAPTER), json!({"model": OTHER_ADAPTER}));
    let alone = Server::start(&sandbox, &format!("{OTHER_ADAPTER} {F32}"));
    other["text"] = text(&alone.ask(CHAT, &request_of(&other).1).await["choices"][0]).into();
    assert_ne!(other["text"], recorded(ADAPTER)["text"]);

    let server = Server::start(&sandbox, &format!("{ADAPTER} {OTHER_ADAPTER} llama {F32}"));
    let rows = [recorded(ADAPTER), other, recorded("llama")];
    let listed = server.get("/v1/models").await;
    for (index, row) in rows.iter().enumerate() {
        assert_eq!(listed["data"][index]["id"], row["model"]);
    }
    let requests = rows.iter().cycle().take(24);
    join_all(requests.map(|row| server.assert_answers(row))).await;
    let (status, error) = send(server.post(CHAT, saying("Hi"))).await;
    assert_eq!((status, &error["error"]["param"]), (400, &json!("model")));
}

#[tokio::test]
async fn an_image_in_a_data_url_gets_transformers_answer() {
    let sandbox = Sandbox::offline();
    // PaliGemma has no chat template.
    for model in ["qwen3_5", "paligemma2"] {
        sandbox.copy(crate::support::fixture("models").join(model), model);
        let server = Server::start(&sandbox, &format!("{model} {F32}"));
        server.assert_answers(&recorded(model)).await;
    }
}

#[tokio::test]
async fn int8_answers_as_ft_generate_does() {
    let (sandbox, row) = (with_llama(), recorded(ADAPTER));
    let prompt = row["prompt"].as_str().unwrap();
    let generate = [
        "generate",
        ADAPTER,
        prompt,
        "--max-new-tokens",
        "40",
        "int8=true",
    ];
    let expected = sandbox.ft(generate).succeeds().stdout;
    let body = with(&request_of(&row).1, json!({"logprobs": true}));
    let mut logprobs = Vec::new();
    for settings in [F32, "int8=true"] {
        let server = Server::start(&sandbox, &format!("{ADAPTER} {settings}"));
        let choice = &server.ask(CHAT, &body).await["choices"][0];
        logprobs.push(
            choice["logprobs"]["content"][0]["logprob"]
                .as_f64()
                .unwrap(),
        );
        assert!(settings == F32 || text(choice) == expected.trim_end_matches('\n'));
    }
    // The lower bound shows that something was quantised.
    let gap = (logprobs[0] - logprobs[1]).abs();
    assert!((1e-5..0.3).contains(&gap), "{logprobs:?}");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn two_devices_answer_as_one_and_stop_together() {
    let sandbox = with_llama();
    for mesh in ["", "tensor_parallelism=2"] {
        let arguments = format!("{ADAPTER} llama --devices 2 {mesh} {F32}");
        let mut server = Server::start(&sandbox, &arguments);
        let rows = [recorded(ADAPTER), recorded("llama")];
        join_all((rows.iter().cycle().take(6)).map(|row| server.assert_answers(row))).await;
        crate::resuming::signal(server.process.0.id(), "TERM");
        let status = server.process.0.wait().unwrap();
        assert!(status.success(), "{status}: {}", server.log());
    }
}

#[test]
#[ignore = "needs Python with openai at $FT_TEST_PYTHON"]
fn openais_client_gets_transformers_answers_for_every_family_among_64_requests() {
    let sandbox = Sandbox::offline().with_models();
    let rows = all_recorded();
    // A text model's row is followed by that of its adapter.
    let is_adapter = |row: &Value| row["model"].as_str().unwrap().starts_with("cases/");
    let (mut servers, mut cases) = (Vec::new(), Vec::new());
    for family in rows.chunk_by(|_, next| is_adapter(next)) {
        let models = Vec::from_iter(family.iter().map(|row| row["model"].as_str().unwrap()));
        let arguments = format!("{} kv_cache_size=32MiB {F32}", models.join(" "));
        let server = Server::start(&sandbox, &arguments);
        let asked = |row: &Value| json!({"body": request_of(row).1, "text": row["text"]});
        let url = format!("http://{}/v1", server.address);
        cases.push(json!({"url": url, "questions": Value::from_iter(family.iter().map(asked))}));
        servers.push(server);
    }
    let mut script = sandbox.enter(python());
    script.arg(repository("scripts/fixtures/openai_client.py"));
    script.arg(sandbox.write("cases.json", json!(cases).to_string()));
    let printed = run(&mut script).succeeds().stdout;
    assert!(cases.len() > 25);
    assert_eq!(
        printed.trim(),
        format!("{} answers are right", cases.len() * 32)
    );
}
