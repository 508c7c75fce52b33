use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::json;

use super::*;
use crate::test_support::{elements, fixture};
use ft_hub::{ModelFiles, read_json, test_server::TestServer};
use ft_models::nn::LoraConfig;

fn open(folder: &Path) -> ModelFiles {
    ModelFiles::open(folder.to_str().unwrap(), None).unwrap()
}

fn load(path: &Path) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap()
}

fn counting(name: &str, rows: usize, columns: usize) -> (String, Tensor) {
    let tensor = Tensor::arange(0f32, (rows * columns) as f32, &Device::Cpu).unwrap();
    (name.into(), tensor.reshape((rows, columns)).unwrap())
}

#[test]
fn shards_hold_every_value_and_load_by_their_index() {
    let folder = tempfile::tempdir().unwrap();
    let (name, wide) = counting("c", 3, 5);
    // Tensor `b` spans several chunks, and `c` is not contiguous.
    let parameters = [
        counting("a", 2, 3),
        counting("b", 1025, 1024),
        (name, wide.t().unwrap()),
        counting("d", 1, 5),
    ];
    writer::write_sharded(folder.path(), &parameters, 80, writer::FileShare::ALL).unwrap();
    let index = read_json(&folder.path().join("model.safetensors.index.json")).unwrap();
    assert_eq!(
        index["metadata"]["total_size"],
        4 * (6 + 1025 * 1024 + 15 + 5)
    );
    for ((name, tensor), number) in parameters.iter().zip([1, 2, 3, 3]) {
        let file = format!("model-0000{number}-of-00003.safetensors");
        assert_eq!(index["weight_map"][name], file);
        let saved = &load(&folder.path().join(file))[name];
        assert_eq!(saved.dims(), tensor.dims());
        assert!(elements(saved) == elements(tensor));
    }
}

#[test]
fn a_models_config_follows_its_tensors() {
    let base = open(&fixture("gemma"));
    let sidecars = Sidecars {
        base: Some(&base),
        ..Sidecars::default()
    };
    let parameters = [
        counting("model.embed_tokens.weight", 2, 3),
        counting("lm_head.weight", 2, 3),
    ];
    for (count, tied) in [(1, true), (2, false)] {
        let folder = tempfile::tempdir().unwrap();
        save_model(
            folder.path(),
            &base.config().unwrap(),
            &parameters[..count],
            DType::BF16,
            &sidecars,
        )
        .unwrap();
        let saved = open(folder.path());
        let config = saved.config().unwrap();
        assert_eq!(
            (&config["tie_word_embeddings"], &config["dtype"]),
            (&json!(tied), &json!("bfloat16"))
        );
        assert_eq!(
            saved.weights().unwrap().dtype("model.embed_tokens.weight"),
            Some(DType::BF16)
        );
        let tokenizer =
            |files: &ModelFiles| fs::read(files.file("tokenizer.json").unwrap()).unwrap();
        assert!(tokenizer(&saved) == tokenizer(&base));
        let permissions = |name| folder.path().join(name).metadata().unwrap().permissions();
        fs::write(folder.path().join("plain"), "").unwrap();
        assert_eq!(permissions("model.safetensors"), permissions("plain"));
    }
}

#[test]
fn an_adapter_is_saved_under_pefts_keys_with_its_bases_absolute_path() {
    let original = fixture("cases/llama_lora/adapter");
    let lora =
        LoraConfig::from_json(&read_json(&original.join("adapter_config.json")).unwrap()).unwrap();
    let expected = load(&original.join("adapter_model.safetensors"));
    let mut trained: Vec<_> = expected
        .iter()
        .map(|(key, tensor)| (key["base_model.model.".len()..].to_owned(), tensor.clone()))
        .collect();
    let base = open(Path::new("tests/fixtures/models/llama"));
    let sidecars = Sidecars {
        base: Some(&base),
        ..Sidecars::default()
    };
    let folder = tempfile::tempdir().unwrap();
    save_adapter(folder.path(), &lora, &trained, &sidecars).unwrap();

    let saved = load(&folder.path().join("adapter_model.safetensors"));
    assert_eq!(saved.len(), expected.len());
    assert!(
        expected
            .iter()
            .all(|(key, tensor)| elements(&saved[key]) == elements(tensor))
    );
    let reopened = open(folder.path());
    let adapter = reopened.adapter().unwrap();
    assert_eq!(adapter.lora(), &lora);
    assert_eq!(
        adapter.config()["base_model_name_or_path"],
        json!(fixture("llama").canonicalize().unwrap())
    );

    trained.push(counting("model.norm.weight", 1, 2));
    let error = save_adapter(folder.path(), &lora, &trained, &sidecars).unwrap_err();
    assert!(error.to_string().contains("model.norm.weight"));
}

#[test]
fn the_template_and_stop_tokens_in_use_are_saved() {
    let server = TestServer::start();
    let commit = server.commit(
        "models/acme/base",
        "main",
        &[
            (
                "config.json",
                br#"{"model_type": "llama", "eos_token_id": 2, "text_config": {"bos_token_id": 1}}"#,
            ),
            ("generation_config.json", br#"{"temperature": 0.6}"#),
            (
                "tokenizer_config.json",
                br#"{"eos_token": "</s>", "chat_template": "old"}"#,
            ),
            (
                "special_tokens_map.json",
                br#"{"eos_token": {"content": "</s>"}}"#,
            ),
            ("additional_chat_templates/tool_use.jinja", b"old tools"),
        ],
    );
    let base = ModelFiles::open_at(&server.hub(), "acme/base", None).unwrap();
    let save = |chat_template| {
        let sidecars = Sidecars {
            quantization: None,
            base: Some(&base),
            chat_template: Some(chat_template),
            additions: None,
            eos_token: Some("<end>"),
            stop_tokens: &[7, 2],
            prompt_format: None,
            dataset: Some("/private/place/rows\n# heading.jsonl"),
            ..Sidecars::default()
        };
        let folder = tempfile::tempdir().unwrap();
        let lora = LoraConfig {
            modules_to_save: ["lm_head".into()].into(),
            ensure_weight_tying: true,
            ..LoraConfig::default()
        };
        save_adapter(
            folder.path(),
            &lora,
            &[counting("model.embed_tokens.weight", 2, 2)],
            &sidecars,
        )
        .unwrap();
        folder
    };
    assert!(
        save("old")
            .path()
            .join("additional_chat_templates/tool_use.jinja")
            .exists()
    );

    let folder = save("new");
    let json = |name| read_json(&folder.path().join(name)).unwrap();
    let text = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(json("adapter_config.json")["revision"], commit);
    assert_eq!(
        json("tokenizer_config.json"),
        json!({"eos_token": "<end>", "chat_template": "new"})
    );
    assert_eq!(json("special_tokens_map.json")["eos_token"], "<end>");
    assert_eq!(text("chat_template.jinja"), "new");
    assert!(!folder.path().join("additional_chat_templates").exists());
    assert_eq!(
        json("generation_config.json")["eos_token_id"],
        json!([2, 7])
    );
    assert_eq!(json("generation_config.json")["bos_token_id"], 1);
    assert_eq!(json("generation_config.json")["temperature"], 0.6);
    assert!(
        load(&folder.path().join("adapter_model.safetensors"))
            .contains_key("base_model.model.lm_head.weight")
    );
    let card = text("README.md");
    assert!(card.contains("base_model: \"acme/base\"\n") && card.contains("rows # heading.jsonl"));
    assert!(!card.contains("private"));
}
