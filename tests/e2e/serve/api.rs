//! The fields of requests and responses.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::server::*;
use crate::support::Sandbox;

fn llama() -> (Server, Sandbox) {
    let sandbox = with_llama();
    (Server::start(&sandbox, &format!("llama {F32}")), sandbox)
}

fn texts(response: &Value) -> Vec<&str> {
    let choices = response["choices"].as_array().unwrap();
    choices.iter().map(text).collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[tokio::test]
async fn a_stream_has_the_same_answers_and_usage_as_a_whole_response() {
    let (server, _sandbox) = llama();
    let common = json!({"n": 3, "seed": -7, "max_completion_tokens": 12, "ignore_eos": true});
    for (path, prompt, objects) in [
        (
            CHAT,
            saying("The newt"),
            ["chat.completion", "chat.completion.chunk"],
        ),
        (
            COMPLETIONS,
            json!({"prompt": "The newt"}),
            ["text_completion"; 2],
        ),
    ] {
        let body = with(&common, prompt);
        let whole = server.ask(path, &body).await;
        assert_eq!(BTreeSet::from_iter(texts(&whole)).len(), 3);
        let asking = with(&body, json!({"stream_options": {"include_usage": true}}));
        let mut chunks = server.stream(path, &asking).await;
        assert_eq!([&whole["object"], &chunks[0]["object"]], objects);
        assert!(
            chunks
                .iter()
                .all(|it| it["id"] == chunks[0]["id"] && it["model"] == "llama")
        );

        let last = chunks.pop().unwrap();
        assert_eq!(last["choices"], json!([]));
        assert!(
            chunks
                .iter()
                .all(|it| it.get("usage") == Some(&Value::Null))
        );
        let prompt_tokens = whole["usage"]["prompt_tokens"].as_u64().unwrap();
        for usage in [&whole["usage"], &last["usage"]] {
            assert_eq!(usage["completion_tokens"], 36);
            assert_eq!(usage["total_tokens"], prompt_tokens + 36);
        }
        for (index, expected) in texts(&whole).into_iter().enumerate() {
            let parts = parts(&chunks, index);
            assert_eq!(String::from_iter(parts.iter().copied().map(text)), expected);
            let (end, rest) = parts.split_last().unwrap();
            assert!(rest.len() > 3 && rest.iter().all(|it| it["finish_reason"].is_null()));
            assert_eq!(end["finish_reason"], "length");
            assert!(path != CHAT || parts[0]["delta"]["role"] == "assistant");
        }
    }
}

#[tokio::test]
async fn each_sampling_field_takes_effect() {
    let ((server, _sandbox), row) = (llama(), recorded("llama"));
    let (greedy, expected) = (request_of(&row).1, row["text"].as_str().unwrap());
    let answer = async |more: Value| {
        let choice = &server.ask(COMPLETIONS, &with(&greedy, more)).await["choices"][0];
        (text(choice).to_owned(), choice["finish_reason"].clone())
    };
    let sampled = json!({"temperature": null, "ignore_eos": true});
    assert_ne!(answer(sampled.clone()).await, answer(sampled.clone()).await);
    for narrow in [
        json!({"top_k": 1}),
        json!({"top_p": 0}),
        json!({"min_p": 1}),
    ] {
        assert_eq!(answer(with(&sampled, narrow)).await.0, expected);
    }
    for key in [
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ] {
        assert_ne!(answer(json!({key: 2})).await.0, expected, "{key}");
    }
    let before_stop = expected.split_once("Jh").unwrap().0;
    for stop in [json!("Jh"), json!(["never", "Jh"])] {
        let found = answer(json!({"stop": stop})).await;
        assert_eq!(found, (before_stop.into(), json!("stop")));
    }
    let eos = json!({"logit_bias": {"1": 100}, "max_tokens": 2});
    assert_eq!(answer(eos.clone()).await, ("".into(), json!("stop")));
    let ignored = answer(with(&eos, json!({"ignore_eos": true}))).await;
    assert_eq!(ignored, ("<eos><eos>".into(), json!("length")));

    // A stop token counts, as does the token that completes a stop string.
    for (more, count) in [(eos, 1), (json!({"stop": &expected[..2]}), 2)] {
        let response = server.ask(COMPLETIONS, &with(&greedy, more)).await;
        assert_eq!(response["usage"]["completion_tokens"], count);
    }

    // Without a limit, a completion has 16 tokens, and a chat's reply fills the context.
    let unlimited = json!({"ignore_eos": true, "user": "someone", "stop": null});
    let completion = server
        .ask(COMPLETIONS, &with(&unlimited, json!({"prompt": "a"})))
        .await;
    assert_eq!(completion["usage"]["completion_tokens"], 16);
    let reply = server.ask(CHAT, &with(&unlimited, saying("a"))).await;
    let model = server.get("/v1/models/llama").await;
    assert_eq!(
        [&reply["usage"]["total_tokens"], &model["max_model_len"]],
        [256, 256]
    );
}

#[tokio::test]
async fn prompts_may_be_lists_of_texts_or_of_token_ids() {
    let (sandbox, row) = (with_llama(), recorded("llama"));
    let server = Server::start(&sandbox, &format!("llama {F32}"));
    let tokenizer = tokenizers::Tokenizer::from_file(sandbox.path("llama/tokenizer.json")).unwrap();
    let encoding = tokenizer
        .encode(row["prompt"].as_str().unwrap(), true)
        .unwrap();
    let (ids, greedy) = (encoding.get_ids(), request_of(&row).1);

    let first = server
        .ask(COMPLETIONS, &with(&greedy, json!({"prompt": ids})))
        .await;
    assert_eq!(texts(&first), [&row["text"]].map(|it| it.as_str().unwrap()));
    assert_eq!(first["usage"]["prompt_tokens"], ids.len());
    assert_eq!(first["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    let again = server.ask(COMPLETIONS, &greedy).await;
    let cached = again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    assert!((1..ids.len() as u64).contains(&cached.unwrap()), "{again}");

    for prompts in [json!(["Who", row["prompt"]]), json!([[2, 70], ids])] {
        let body = with(&greedy, json!({"prompt": prompts, "n": 2}));
        let response = server.ask(COMPLETIONS, &body).await;
        let right = texts(&response).into_iter().map(|text| text == row["text"]);
        assert_eq!(Vec::from_iter(right), [false, false, true, true]);
    }
}

#[tokio::test]
async fn an_echoed_answer_is_scored_as_it_was_generated() {
    let ((server, _sandbox), row) = (llama(), recorded("llama"));
    let prompt = "The newt é";
    let body = with(
        &request_of(&row).1,
        json!({"prompt": prompt, "max_tokens": 3, "logprobs": 2, "echo": true}),
    );
    let response = server.ask(COMPLETIONS, &body).await;
    let (echoed, logprobs) = (texts(&response)[0], &response["choices"][0]["logprobs"]);
    assert!(echoed.starts_with(prompt));
    let tokens = list(&logprobs["tokens"]);
    assert_eq!(tokens.len(), response["usage"]["total_tokens"]);
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    assert!(tokens.contains(&json!("bytes:\\xc3")), "{tokens:?}");
    for (at, token) in tokens.iter().enumerate().skip(1) {
        let token = token.as_str().unwrap();
        assert_eq!(
            logprobs["top_logprobs"][at][token],
            logprobs["token_logprobs"][at]
        );
        let offset = logprobs["text_offset"][at].as_u64().unwrap() as usize;
        let rest = String::from_iter(echoed.chars().skip(offset));
        assert!(
            rest.starts_with(token) || token.starts_with("bytes:"),
            "{logprobs}"
        );
    }
    let chunks = server.stream(COMPLETIONS, &body).await;
    let streamed = parts(&chunks, 0)
        .into_iter()
        .flat_map(|it| list(&it["logprobs"]["text_offset"]));
    assert!(streamed.eq(list(&logprobs["text_offset"])));

    // The recorded answer's first three tokens are spelt so that they tokenise alike.
    let start = with(&body, json!({"prompt": row["prompt"]}));
    let generated = server.ask(COMPLETIONS, &start).await;
    let whole = with(
        &body,
        json!({"prompt": texts(&generated)[0], "max_tokens": 0}),
    );
    let scored = server.ask(COMPLETIONS, &whole).await;
    let [generated, scored] = [&generated, &scored].map(|it| &it["choices"][0]["logprobs"]);
    assert_eq!(generated["tokens"], scored["tokens"]);
    let [generated, scored] = [generated, scored].map(|it| &list(&it["token_logprobs"])[1..]);
    for (a, b) in generated.iter().zip(scored) {
        assert!((a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-4);
    }
}

#[tokio::test]
async fn a_chat_s_logprobs_spell_its_reply() {
    let (server, _sandbox) = llama();
    let asking = json!({"temperature": 0, "max_tokens": 6, "logprobs": true, "top_logprobs": 3});
    let body = with(&saying("The newt"), asking);
    let choice = &server.ask(CHAT, &body).await["choices"][0];
    let tokens = list(&choice["logprobs"]["content"]);
    let bytes = tokens.iter().flat_map(|it| list(&it["bytes"]));
    let bytes = Vec::from_iter(bytes.map(|it| it.as_u64().unwrap() as u8));
    assert_eq!(String::from_utf8_lossy(&bytes), text(choice));
    for token in tokens {
        let top = list(&token["top_logprobs"]);
        assert_eq!((top.len(), &top[0]["token"]), (3, &token["token"]));
        assert!(top.is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()));
    }
    let chunks = server.stream(CHAT, &body).await;
    let streamed = parts(&chunks, 0)
        .into_iter()
        .flat_map(|it| list(&it["logprobs"]["content"]));
    assert!(
        streamed
            .map(|it| &it["bytes"])
            .eq(tokens.iter().map(|it| &it["bytes"]))
    );
}

#[tokio::test]
async fn a_chat_is_prompted_in_the_format_that_the_model_was_trained_on() {
    let sandbox = with_llama();
    let greedy = json!({"temperature": 0, "max_tokens": 12});
    let question = json!([{"type": "text", "text": "Who"}, {"type": "text", "text": " hides?"}]);
    let question = json!({"role": "user", "content": question});
    let system = json!({"role": "developer", "content": "Be brief."});
    for (format, messages, prompt) in [
        ("plain", json!([question]), "Who hides?"),
        (
            "alpaca",
            json!([system, question]),
            "Be brief.\n\n### Instruction:\nWho hides?\n\n### Response:\n",
        ),
        (
            "chat",
            json!([system, question]),
            "<bos><turn>system\nBe brief.<end>\n<turn>user\nWho hides?<end>\n<turn>assistant\n",
        ),
    ] {
        let changes = json!({"ft_prompt_format": format});
        edit(&sandbox, "llama/generation_config.json", changes);
        let server = Server::start(&sandbox, &format!("llama {F32}"));
        let reply = server
            .ask(CHAT, &with(&greedy, json!({"messages": messages})))
            .await;
        let completion = server
            .ask(COMPLETIONS, &with(&greedy, json!({"prompt": prompt})))
            .await;
        assert_eq!(texts(&reply), texts(&completion), "{format}");
        assert_eq!(
            reply["usage"]["total_tokens"],
            completion["usage"]["total_tokens"]
        );

        let turns = json!([question, {"role": "assistant", "content": "I do."}, question]);
        let (status, _) = send(server.post(CHAT, with(&greedy, json!({"messages": turns})))).await;
        assert_eq!(status, if format == "chat" { 200 } else { 400 });
    }
}
