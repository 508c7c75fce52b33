//! The `key=value` settings of the commands that generate: `ft generate` and `ft serve`.

use std::path::Path;

use anyhow::{Result, bail};

use super::settings::SettingsArgs;
use crate::config::{Settings, Sources};
use ft_config::BadConfig;

/// The only settings that affect generation. The commands reject the others.
pub(super) const KEYS: &[&str] = &[
    "seed",
    "model_revision",
    "dtype",
    "bf16",
    "int8",
    "load_in_8bit",
    "int8_kernel",
    "cudnn",
    "fp8",
    "load_in_4bit",
    "bnb_4bit_quant_type",
    "use_bnb_nested_quant",
    "backend",
    "chat_template_path",
    "train_chat_markers",
    "additional_special_tokens",
    "eos_token",
    "max_memory",
    "compile_cache_dir",
    "max_num_seqs",
    "kv_cache_size",
    "tensor_parallelism",
    "fsdp_parallelism",
    "context_parallelism",
    "heartbeat_timeout",
    "ddp_timeout",
];

/// The help of the positional argument `settings`.
pub(super) fn help() -> String {
    format!("`key=value`, for any of {}", KEYS.join(", "))
}

/// Whether a word looks like `--name`. Taking it as a prompt or a model would hide a misspelt flag.
pub(super) fn is_flag(word: &str) -> bool {
    let name = word.strip_prefix("--").unwrap_or_default();
    name.starts_with(char::is_alphabetic) && !name.contains(char::is_whitespace)
}

/// Whether the settings begin at `word`, which is therefore no prompt or model.
pub(super) fn starts_settings(word: &str) -> bool {
    is_flag(word) || Settings::starts_setting(word)
}

/// The settings with which `ft COMMAND` loads `model`. `words` may set [`KEYS`] and `more_keys`, and
/// override `earlier`.
pub(super) fn resolve(
    command: &str,
    model: &str,
    words: &[String],
    more_keys: &[&str],
    earlier: Sources,
) -> Result<Settings> {
    let keys = [KEYS, more_keys].concat();
    let is_value = |at: usize| at > 0 && is_flag(&words[at - 1]) && !words[at - 1].contains('=');
    let checked = (words.iter().enumerate())
        .filter(|&(at, word)| !is_value(at) || Settings::key_of(word).is_some())
        .try_for_each(|(_, word)| check(command, word, &keys));
    checked
        .and_then(|()| check_model(command, model))
        .map_err(BadConfig::mark)?;
    let arguments = SettingsArgs {
        settings: [&[format!("--model_name_or_path={model}")], words].concat(),
        ..SettingsArgs::default()
    };
    arguments.resolve_with(earlier, Sources::resolve_without_data)
}

/// No message repeats a word's value, which may be a secret under a misspelt key.
fn check(command: &str, word: &str, keys: &[&str]) -> Result<()> {
    let name = word.split_once('=').map_or(word, |(name, _)| name);
    match Settings::key_of(word) {
        None if name == word => Ok(()),
        _ if !Settings::starts_setting(word) => {
            bail!("`{name}` is neither a flag nor a setting: see `ft {command} --help`")
        }
        Some(key) if !keys.contains(&key.as_str()) => bail!(
            "`{key}` has no effect on `ft {command}`, whose settings are {}",
            keys.join(", ")
        ),
        _ => Ok(()),
    }
}

/// Refuses `key=value` in the model's place, since a missing model is named in full.
fn check_model(command: &str, model: &str) -> Result<()> {
    match model.split_once('=') {
        Some((name, _)) if !name.contains('/') && !Path::new(model).exists() => {
            bail!("`{name}=` is no model: name the model first, as in `ft {command} MODEL`")
        }
        _ => Ok(()),
    }
}
