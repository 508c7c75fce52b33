//! Which head a model gets, what is saved of it, and the commands that a head rules out.

use serde_json::json;

use super::{LORA, assert_near, ft, outputs, sandbox, scored_rows, test_file, train_new};
use crate::support::{Finished, read_json, read_text};
use crate::vision::tensors;

#[track_caller]
fn is_refused(finished: Finished, words: &[&str]) {
    assert_eq!(finished.code, Some(2), "{}", finished.stderr);
    finished.fails_with(words);
}

#[test]
fn a_new_head_is_drawn_from_the_seed_and_replaces_the_lm_head() {
    let sandbox = sandbox();
    let head = |run: &str, seed: u64| {
        let settings = format!("seed={seed} max_steps=1 warmup_steps=1");
        train_new(&sandbox, "llama", "topics", run, &settings).succeeds();
        let mut saved = tensors(sandbox.path(run).join("model.safetensors"));
        assert!(!saved.contains_key("lm_head.weight"));
        saved.remove("score.weight").unwrap()
    };
    // The first step of a warm-up has the rate 0, so the saved head is the initial one.
    let (first, again, other) = (head("first", 1), head("again", 1), head("other", 2));
    assert!(first == again && first != other);
    // transformers draws from a normal distribution of the deviation `initializer_range`, here 0.02.
    let deviation = (first.iter().map(|it| it * it).sum::<f32>() / first.len() as f32).sqrt();
    assert!((0.015..0.025).contains(&deviation), "{deviation}");

    let config = read_json(sandbox.path("first/config.json"));
    assert_eq!(
        config["architectures"],
        json!(["LlamaForSequenceClassification"])
    );
    assert_eq!(
        config["id2label"],
        json!({"0": "birds", "1": "mammals", "2": "weather"})
    );
    assert_eq!(config["label2id"]["weather"], 2);
    assert_eq!(config["problem_type"], "single_label_classification");
    // The base's config has another padding token than its tokenizer, with which batches are padded.
    assert_eq!(config["pad_token_id"], 0);
    let card = read_text(sandbox.path("first/README.md"));
    assert!(
        card.contains("pipeline_tag: \"text-classification\"") && card.contains("birds, mammals")
    );
}

#[test]
fn a_frozen_language_model_leaves_only_the_head_to_train() {
    let sandbox = sandbox();
    train_new(
        &sandbox,
        "gemma2",
        "topics",
        "run",
        "freeze_language_model=true",
    )
    .succeeds();
    let [mut trained, base] =
        ["run", "gemma2"].map(|it| tensors(sandbox.path(it).join("model.safetensors")));
    assert!(trained.remove("score.weight").is_some() && trained == base);
}

#[test]
fn an_sft_adapter_gains_a_head_and_loses_its_lm_head() {
    let sandbox = sandbox();
    for case in [
        "llama_lora",
        "lora_on_head",
        "untied_token_rows",
        "resized_saved_head",
    ] {
        let start = format!("cases/{case}/adapter");
        train_new(&sandbox, &start, "pairs", case, "").succeeds();
        let config = read_text(sandbox.path(case).join("adapter_config.json"));
        assert!(
            config.contains("SEQ_CLS") && !config.contains("lm_head"),
            "{config}"
        );
        let saved = tensors(sandbox.path(case).join("adapter_model.safetensors"));
        assert!(saved.contains_key("base_model.model.score.weight"));
        assert!(saved.keys().all(|name| !name.contains("lm_head")));

        ft(&sandbox, &format!("export {case} {case}-merged")).succeeds();
        let [live, merged] = [case, &format!("{case}-merged")]
            .map(|model| outputs(&scored_rows(&sandbox, model, &test_file("pairs"), "")));
        assert_near(case, &merged, &live, 1e-4);
    }
}

#[test]
fn a_trained_head_trains_on_with_its_own_labels_and_is_never_replaced() {
    let sandbox = sandbox();
    for (first, method) in [("full", ""), ("adapter", LORA)] {
        train_new(&sandbox, "llama", "topics", first, method).succeeds();
        // These rows lack the first label, so their own map would number the others differently.
        let rows =
            ["weather", "mammals"].map(|it| json!({"text": format!("The {it}"), "label": it}));
        sandbox.write("fewer.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
        let more = format!("dataset_name=fewer.jsonl max_steps=1 warmup_steps=1 {method}");
        let second = format!("{first}-again");
        train_new(&sandbox, first, "topics", &second, &more).succeeds();
        let [before, after] =
            [first, &second].map(|it| scored_rows(&sandbox, it, &test_file("topics"), ""));
        assert_eq!(before, after);

        is_refused(
            train_new(&sandbox, first, "pairs", "no", ""),
            &["3 outputs", "never replaced"],
        );
        sandbox.write(
            "other.jsonl",
            format!("{}\n{}\n", rows[0], json!({"text": "A", "label": "fish"})),
        );
        is_refused(
            train_new(&sandbox, first, "topics", "no", "dataset_name=other.jsonl"),
            &["fish"],
        );
    }
    let blank = train_new(&sandbox, "heads/qwen2_1", "topics", "no", "");
    is_refused(blank, &["1 outputs", "needs 3"]);
}

#[test]
fn a_command_for_the_other_kind_of_head_is_refused() {
    let sandbox = sandbox();
    for model in ["heads/qwen2_1", "heads/cases/reward_lora/adapter"] {
        for (command, words) in [
            (
                format!("train model_name_or_path={model} dataset_name=data/text"),
                "trainer=reward",
            ),
            (
                format!("dpo model_name_or_path={model} dataset_name=heads/data/pairs"),
                "score head",
            ),
            (
                format!("eval model_name_or_path={model} dataset_name=data/text trainer=sft"),
                "score head",
            ),
            (format!("eval {model}"), "not a run's folder"),
            (format!("serve {model} --port 0"), "writes no text"),
            (
                format!("generate {model} Hello --temperature 1"),
                "--temperature",
            ),
            (format!("export {model} out.gguf"), "--format hf"),
        ] {
            is_refused(ft(&sandbox, &command), &[words]);
        }
    }
    let evaluated = ft(
        &sandbox,
        "eval model_name_or_path=llama trainer=reward dataset_name=heads/data/pairs",
    );
    is_refused(evaluated, &["no score head"]);
    is_refused(
        ft(&sandbox, "generate llama Hello --completion there"),
        &["--completion"],
    );
}

#[test]
fn a_family_that_transformers_cannot_load_with_a_score_head_is_refused() {
    let sandbox = sandbox();
    for family in ["gemma4_text", "qwen3_vl"] {
        let refusal = train_new(&sandbox, family, "topics", "run", "");
        is_refused(refusal, &[family, "ForSequenceClassification"]);
    }
}
