//! The tiny random models that `--debug` trains.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::DType;
use serde_json::{Value, json};

use crate::checkpoint::{RunFolder, Sidecars, save_model};
use ft_data::{Processor, Tokenizer};
use ft_hub::ModelFiles;
use ft_models::{Decoder, DecoderConfig};

/// The context length of a `debug:` model.
const DEBUG_CONTEXT: usize = 2048;

/// Writes the model `debug:FAMILY` into the run's folder and opens it. From then on it is an
/// ordinary local model, which a saved adapter can name as its base.
pub fn open(family: &str, run_folder: &Path, seed: u64) -> Result<ModelFiles> {
    let folder = run_folder.join(RunFolder::BASE);
    write(family, &folder, seed)?;
    ModelFiles::open(folder.to_str().context("output_dir is not UTF-8")?, None)
}

/// The config and the tokenizer of `debug:FAMILY`.
pub(super) fn describe(family: &str) -> Result<(Value, Tokenizer)> {
    let tokenizer = match family {
        "paligemma" => Tokenizer::byte_level_with_images(),
        _ => Tokenizer::byte_level(),
    };
    let id = |role| tokenizer.special_id(role);
    let mut config = json!({
        "model_type": family,
        "vocab_size": tokenizer.vocabulary(),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": DEBUG_CONTEXT,
        "tie_word_embeddings": true,
        "pad_token_id": id("pad_token"),
        "bos_token_id": id("bos_token"),
        "eos_token_id": id("eos_token"),
    });
    let own = own_sizes(family, tokenizer.vocabulary());
    for (key, value) in own.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    if let Some(processor) = tokenizer.processor()? {
        config = paligemma(config, processor);
    }
    DecoderConfig::from_json(&config).ok().with_context(|| {
        format!(
            "there is no `debug:{family}`: the debug models are debug:paligemma and one for the \
             `model_type` of each text family, such as debug:llama or debug:gemma4_text"
        )
    })?;
    Ok((config, tokenizer))
}

/// The fields that shrink the layers that only some families have.
fn own_sizes(family: &str, vocabulary: usize) -> Value {
    match family {
        "gemma4_text" => json!({
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": vocabulary,
        }),
        "gemma4_unified_text" => json!({"global_head_dim": 32}),
        "qwen3_5_text" => json!({
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        }),
        _ => Value::Null,
    }
}

fn write(family: &str, folder: &Path, seed: u64) -> Result<()> {
    let (config, tokenizer) = describe(family)?;
    let decoder = Decoder::frozen(DecoderConfig::from_json(&config)?);
    let deviation = decoder.config.initializer_range;
    let tensors = decoder
        .parameters
        .iter()
        .map(|parameter| Ok((parameter.name.clone(), parameter.initial(seed, deviation)?)));
    let stop_tokens = &tokenizer.stop_tokens();
    let sidecars = Sidecars {
        stop_tokens,
        ..Sidecars::default()
    };
    save_model(
        folder,
        &config,
        &tensors.collect::<Result<Vec<_>>>()?,
        DType::F32,
        &sidecars,
    )?;
    tokenizer.save(folder)
}

/// The config of a tiny PaliGemma 2 with `text` as its `text_config`.
fn paligemma(mut text: Value, processor: &Processor) -> Value {
    let [side, _] = processor.largest_image()[0];
    text["model_type"] = "gemma2".into();
    text["query_pre_attn_scalar"] = text["head_dim"].clone();
    let mut config = json!({
        "model_type": "paligemma",
        "image_token_index": processor.image_token(),
        "projection_dim": text["hidden_size"],
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": side,
            "patch_size": side / processor.most_tokens().isqrt(),
            "vision_use_head": false,
        },
    });
    for key in ["pad_token_id", "bos_token_id", "eos_token_id"] {
        config[key] = text[key].clone();
    }
    config["text_config"] = text;
    config
}
