mod published;

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::*;
use crate::shapes;
use crate::{Decoder, nn::AttentionConfig};

/// Configs, each with the model that transformers builds from it. `scripts/fixtures/configs.py`
/// records them.
fn cases() -> Vec<Value> {
    let text = std::fs::read_to_string("../../tests/fixtures/decoder_configs.jsonl").unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn decoder(json: &Value) -> Decoder {
    Decoder::frozen(DecoderConfig::from_json(json).unwrap())
}

fn attention(decoder: &Decoder, layer: usize) -> AttentionConfig {
    decoder.text.layers[layer].mixer.attention_config().unwrap()
}

fn floats(values: &Value) -> Vec<Option<f32>> {
    values
        .as_array()
        .unwrap()
        .iter()
        .map(|value| value.as_f64().map(|value| value as f32))
        .collect()
}

#[test]
fn configs_give_the_model_that_transformers_builds() {
    for case in cases() {
        let decoder = decoder(&case["config"]);
        let (c, text) = (&decoder.config, &decoder.text);
        let windows = (0..text.layers.len()).map(|index| attention(&decoder, index).sliding_window);
        let windows = Vec::from_iter(windows);
        for (index, layer) in text.layers.iter().enumerate() {
            let (a, mlp) = (attention(&decoder, index), layer.ffn.mlp_config().unwrap());
            let has = |name: &str| {
                let name = format!("{}.{name}", layer.path);
                decoder.parameters.iter().any(|it| it.name == name)
            };
            let biases = [
                "self_attn.q_proj.bias",
                "self_attn.o_proj.bias",
                "mlp.up_proj.bias",
            ];
            let found = json!({
                "sizes": [c.vocab_size, c.hidden_size, mlp.intermediate_size, a.heads, a.kv_heads, a.head_dim, c.context],
                "windows": windows,
                "biases": biases.map(has),
                "norms": [layer.post_ffn_norm.is_some(), has("self_attn.q_norm.weight")],
                "activation": format!("{:?}", mlp.activation),
                "tied": c.tied,
                "padding_row": c.pad_token_id,
            });
            for (key, value) in found.as_object().unwrap() {
                assert_eq!(value, &case[key], "{key} of {}", case["config"]);
            }
            let scalars = vec![
                layer.pre_mixer_norm.as_ref().map(|norm| norm.epsilon()),
                Some(text.embed_tokens.embedding.scale).filter(|&scale| scale != 1.0),
                Some(a.scale),
                a.soft_cap,
                text.final_logit_softcapping,
            ];
            assert_eq!(scalars, floats(&case["scalars"]), "{}", case["config"]);
        }
    }
}

#[test]
fn rope_frequencies_are_transformers_to_rounding() {
    for case in cases() {
        let decoder = decoder(&case["config"]);
        for expected in case["ropes"].as_array().unwrap() {
            let layer = expected["layer"].as_u64().unwrap() as usize;
            let rope = &decoder.text.ropes[attention(&decoder, layer).rope.unwrap()];
            assert_eq!(
                rope.attention_factor(),
                expected["factor"].as_f64().unwrap() as f32
            );
            let (found, expected) = (rope.inverse_frequencies(), floats(&expected["frequencies"]));
            assert_eq!(found.len(), expected.len());
            for (found, expected) in found.iter().zip(expected.iter().flatten()) {
                // torch's vectorised power and libm's may differ in the last bit, before the
                // reciprocal.
                assert!(
                    found.to_bits().abs_diff(expected.to_bits()) <= 2,
                    "{found} is not {expected} in {}",
                    case["config"]
                );
            }
        }
    }
}

#[test]
fn what_is_not_supported_or_makes_no_sense_is_refused_by_name() {
    let refused = [
        ("model_type", json!("mixtral"), "mixtral"),
        (
            "architectures",
            json!(["LlamaForTokenClassification"]),
            "TokenClassification",
        ),
        (
            "auto_map",
            json!({"AutoModelForCausalLM": "own.Model"}),
            "never run",
        ),
        ("quantization_config", json!({"bits": 4}), "quantised"),
        (
            "per_layer_config",
            json!({"0": {"head_dim": 8}}),
            "not supported",
        ),
        ("use_bidirectional_attention", json!(true), "causal"),
        ("is_causal", json!(false), "causal"),
        ("attention_dropout", json!(0.1), "0.1"),
        ("partial_rotary_factor", json!(0.5), "0.5"),
        ("hidden_act", json!("relu2"), "relu2"),
        ("torch_dtype", json!("int8"), "int8"),
        ("hidden_size", json!(0), "from 1"),
        ("hidden_size", json!(4097), "multiple"),
        ("vocab_size", json!("32000"), "whole number"),
        ("num_hidden_layers", json!(u64::MAX), "from 1"),
        ("num_key_value_heads", json!(5), "multiple"),
        ("head_dim", json!(63), "even"),
        ("pad_token_id", json!(32000), "outside"),
        ("rms_norm_eps", json!(-1), "positive"),
    ];
    let message = |key: &str, value: Value| {
        let mut config = json!({"model_type": "llama"});
        config[key] = value;
        format!("{:#}", DecoderConfig::from_json(&config).unwrap_err())
    };
    for (key, value, words) in refused {
        let message = message(key, value);
        assert!(
            message.contains(key) && message.contains(words),
            "{message}"
        );
    }
    let factors = vec![1.0; 64];
    let long_rope = json!({"type": "longrope", "short_factor": factors, "long_factor": factors});
    assert!(message("rope_scaling", long_rope).contains("longrope, which this family does not"));
    assert!(message("rope_parameters", json!({"rope_type": "linear"})).contains("`factor`"));
}

#[test]
fn scaling_adds_heads_and_keeps_their_width() {
    for (scale, expected) in [(2, [768, 24, 64]), (4, [1536, 24, 64])] {
        let mut json = shapes::named("llama-160m").unwrap();
        shapes::scale(&mut json, scale).unwrap();
        let a = attention(&decoder(&json), 0);
        assert_eq!([a.hidden_size, a.heads, a.head_dim], expected);
    }
}

#[test]
fn a_config_with_any_value_anywhere_is_refused_or_sound() {
    let cases = cases();
    let keys: Vec<_> = cases
        .iter()
        .flat_map(|case| case["config"].as_object().unwrap().keys())
        .collect();
    let values = json!([null, true, 0, 1, 3, -1, 0.5, 1e300, u64::MAX, "", [], ["x"], {}, {"rope_type": "yarn"}]);
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..3000 {
        let mut json = cases.choose(&mut random).unwrap()["config"].clone();
        json[keys.choose(&mut random).unwrap()] = values
            .as_array()
            .unwrap()
            .choose(&mut random)
            .unwrap()
            .clone();
        let Ok(config) = DecoderConfig::from_json(&json) else {
            continue;
        };
        let decoder = Decoder::frozen(config);
        for layer in 0..decoder.text.layers.len() {
            let rope = &decoder.text.ropes[attention(&decoder, layer).rope.unwrap()];
            let frequencies = rope.inverse_frequencies();
            assert!(
                !frequencies.is_empty() && frequencies.iter().all(|f| f.is_normal()),
                "{json}"
            );
        }
    }
}
