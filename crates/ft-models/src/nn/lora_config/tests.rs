use anyhow::Result;
use serde_json::{Value, json};

use super::*;
use crate::nn::layout::EMBEDDING;

/// The linear layers of a two-layer Llama, and its other modules.
fn modules() -> (Vec<String>, Vec<String>) {
    let in_blocks = |names: &str| {
        Vec::from_iter((0..2).flat_map(|layer| {
            names
                .split(' ')
                .map(move |name| format!("model.layers.{layer}.{name}"))
        }))
    };
    let mut linears = in_blocks(
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj mlp.gate_proj mlp.up_proj mlp.down_proj",
    );
    linears.push(HEAD.into());
    let mut others = in_blocks("input_layernorm post_attention_layernorm");
    others.extend([EMBEDDING.into(), "model.norm".into()]);
    (linears, others)
}

fn for_tied_llama(config: LoraConfig) -> Result<LoraConfig> {
    let (linears, others) = modules();
    let modules = ModelModules {
        linears: linears.into_iter().collect(),
        others: others.into_iter().collect(),
        tied: true,
    };
    modules.resolve(config)
}

#[test]
fn the_modules_chosen_are_pefts_before_and_after_saving() {
    // `scripts/fixtures/configs.py` records which modules PEFT selects for each config.
    let text = std::fs::read_to_string("../../tests/fixtures/adapter_configs.jsonl").unwrap();
    let (linears, others) = modules();
    for line in text.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let config = for_tied_llama(LoraConfig::from_json(&case["config"]).unwrap()).unwrap();
        assert_eq!(
            LoraConfig::from_json(&config.to_json("base", None)).unwrap(),
            config
        );
        for module in &linears {
            let expected = case["adapted"].get(module).map(|pair| Adaptation {
                rank: pair[0].as_u64().unwrap() as usize,
                scale: pair[1].as_f64().unwrap() as f32,
            });
            assert_eq!(
                config.adapts(module),
                expected,
                "{module} in {}",
                case["config"]
            );
        }
        for module in linears.iter().chain(&others) {
            let expected = case["saved"].as_array().unwrap().contains(&json!(module));
            assert_eq!(
                config.saves(module),
                expected,
                "{module} in {}",
                case["config"]
            );
        }
        assert_eq!(!config.unties_head(), case["tied"], "{}", case["config"]);
    }
}

#[test]
fn settings_that_would_train_the_wrong_modules_are_refused() {
    let refused: [(&[&str], &[&str], &str); 8] = [
        (
            &["q_proj", "v_prj"],
            &[],
            "`lora_target_modules` names `v_prj`, which is no module of this model; did you mean `v_proj`?",
        ),
        (
            &["q_proj"],
            &["lmhead"],
            "`lora_modules_to_save` names `lmhead`, which is no module of this model; did you mean `lm_head`?",
        ),
        (
            &["embed_tokens"],
            &[],
            "`model.embed_tokens`, which is an embedding",
        ),
        (
            &["mlp"],
            &[],
            "`model.layers.0.mlp`, which is not a linear layer",
        ),
        (&["(q|v)_proj"], &[], "leaves no layer"),
        (&["q_proj"], &["self_attn"], "leaves no layer"),
        (&["lm_head"], &["layers"], "a list that PEFT cannot save"),
        (&["(q_proj"], &[], "not a regular expression"),
    ];
    for (targets, to_save, words) in refused {
        let modules_to_save = to_save.iter().map(|&name| name.into()).collect();
        let result = Modules::from_setting(targets).and_then(|targets| {
            for_tied_llama(LoraConfig {
                targets,
                modules_to_save,
                ..LoraConfig::default()
            })
        });
        let message = format!("{:#}", result.unwrap_err());
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn adapter_fields_that_are_not_supported_are_refused_by_name() {
    let refused = json!({
        "peft_type": "IA3", "task_type": "TOKEN_CLS", "use_qalora": true, "bias": "all", "lora_bias": true,
        "init_lora_weights": "pissa", "trainable_token_indices": [1, 1], "layer_replication": [[0, 1]],
        "target_parameters": ["w"], "a_field_from_a_later_peft": 1, "layers_pattern": "h",
        "r": 0, "lora_alpha": "big", "lora_dropout": 1.0, "modules_to_save": 3,
    });
    for (key, value) in refused.as_object().unwrap() {
        let mut json = json!({"peft_type": "LORA"});
        json[key] = value.clone();
        let message = format!("{:#}", LoraConfig::from_json(&json).unwrap_err());
        assert!(message.contains(&format!("`{key}`")), "{message}");
    }
}
