//! The `key=value` settings of the commands that generate: `ft generate` and `ft serve`.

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
    let checked = (words.iter()).try_for_each(|word| check(command, word, &keys));
    checked.map_err(BadConfig::mark)?;
    let arguments = SettingsArgs {
        settings: [&[format!("--model_name_or_path={model}")], words].concat(),
        ..SettingsArgs::default()
    };
    arguments.resolve_with(earlier, Sources::resolve_without_data)
}

fn check(command: &str, word: &str, keys: &[&str]) -> Result<()> {
    match Settings::key_of(word) {
        Some(_) if !Settings::starts_setting(word) => {
            bail!("`{word}` is neither a flag nor a setting: see `ft {command} --help`")
        }
        Some(key) if !keys.contains(&key.as_str()) => bail!(
            "`{key}` has no effect on `ft {command}`, whose settings are {}",
            keys.join(", ")
        ),
        _ => Ok(()),
    }
}
