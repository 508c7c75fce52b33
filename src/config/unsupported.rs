//! The keys that are recognised but are not settings: ignored ones, refused ones, and aliases.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::names::among;
use ft_config::value::{SettingValue, is_none, mapping};

/// TRL's keys that cannot change the result here, grouped by reason. Any value is accepted and
/// ignored.
pub(super) const HARMLESS: &[(&str, &str)] = &[
    (
        "PyTorch's kernels and memory",
        "activation_checkpointing_kwargs activation_offloading attn_implementation auto_find_batch_size \
         bf16_full_eval full_determinism gradient_checkpointing_kwargs liger_kernel_config tf32 \
         torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps \
         trust_remote_code use_cache use_liger_kernel",
    ),
    (
        "Loading and padding",
        "dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers \
         dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor \
         dataset_num_proc length_column_name pad_to_multiple_of padding_free \
         remove_unused_columns",
    ),
    (
        "Logs and trackers",
        "debug disable_tqdm include_num_input_tokens_seen log_level log_level_replica \
         log_multimodal log_on_each_node logging_nan_inf_filter project run_name skip_memory_metrics \
         trackio_bucket_id trackio_space_id trackio_static_space_id",
    ),
    (
        "How predictions are gathered",
        "batch_eval_metrics eval_accumulation_steps eval_do_concat_batches eval_use_gather_object \
         include_for_metrics prediction_loss_only",
    ),
    (
        "Checkpoints",
        "enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint \
         save_on_each_node",
    ),
    (
        "PyTorch's distributed training",
        "ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters \
         ddp_static_graph ignore_bias_buffers local_rank",
    ),
    (
        "Uploads, which come at the end and take their token from `HF_TOKEN`",
        "hub_always_push hub_strategy hub_token",
    ),
    (
        "How PyTorch's FSDP holds 4-bit weights",
        "bnb_4bit_quant_storage",
    ),
    (
        "The reference model's batches, which the engine fits to memory",
        "precompute_ref_batch_size",
    ),
    (
        "vLLM and transformers' ways to generate, since the model that trains also samples",
        "cache_implementation cast_lm_head_to_fp32 ds3_gather_for_generation \
         transformers_continuous_batching_config use_transformers_continuous_batching \
         use_transformers_paged use_vllm vllm_enable_sleep_mode vllm_gpu_memory_utilization \
         vllm_group_port vllm_importance_sampling_cap vllm_importance_sampling_clip_max \
         vllm_importance_sampling_clip_min vllm_importance_sampling_correction \
         vllm_importance_sampling_mode vllm_max_model_length vllm_mode vllm_model_impl \
         vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout \
         vllm_tensor_parallel_size",
    ),
    ("Not read by TRL's commands", "do_eval do_predict do_train"),
];

/// Keys that would change the result and are not supported.
pub(super) struct Refused {
    pub names: &'static str,
    pub unless: Allowed,
    pub remedy: &'static str,
}

/// The values of a refused key that change nothing, and so are accepted. Unset is always accepted.
pub(super) enum Allowed {
    /// False, zero or empty.
    Off,
    /// Only `true`.
    On,
    Words(&'static [&'static str]),
    /// A mapping in which these entries are off.
    Without(&'static [&'static str]),
}

const fn refused(names: &'static str, unless: Allowed, remedy: &'static str) -> Refused {
    Refused {
        names,
        unless,
        remedy,
    }
}

const STREAMING: &str = "dataset_streaming streaming";

pub(super) fn is_streaming(name: &str) -> bool {
    among(STREAMING, name)
}

pub(super) const REFUSED: &[Refused] = {
    use Allowed::{Off, On, Without, Words};
    &[
        refused(
            "fp16 fp16_full_eval",
            Off,
            "Models such as Gemma overflow fp16: use `bf16`",
        ),
        refused(
            "lora_target_parameters",
            Off,
            "Adapters go on the linear layers in `lora_target_modules`",
        ),
        refused(
            "optim_target_modules",
            Off,
            "Only GaLore and APOLLO read it, and they are not supported",
        ),
        refused(
            "label_names",
            Words(&["labels"]),
            "The targets are the examples' own tokens",
        ),
        refused(
            "router_aux_loss_coef",
            Off,
            "There are no mixture-of-experts models",
        ),
        refused(
            "average_tokens_across_devices",
            On,
            "The loss is the mean over the whole batch's targets",
        ),
        refused(
            STREAMING,
            Off,
            "Data larger than memory needs no setting, and `train_sampling_strategy=sequential` gives a stream's order. For `dpo`, `kto` and `reward`, `true` sets that",
        ),
        refused(
            "dataset_kwargs",
            Without(&["skip_prepare_dataset"]),
            "Rows with `input_ids` are recognised without `skip_prepare_dataset`",
        ),
        refused(
            "max_tool_calling_iterations",
            Off,
            "A completion is one turn, and no tool or environment is run",
        ),
        refused(
            "vllm_structured_outputs_regex",
            Off,
            "Sampling is not constrained to a pattern, but a reward can ask for one",
        ),
        refused(
            "log_completions_hub_repo",
            Off,
            "`log_completions` saves the completions in the run's folder",
        ),
        refused(
            "nnodes num_machines",
            Words(&["1"]),
            "Use the flag `--nodes`",
        ),
        refused(
            "accelerator_config",
            Without(&["split_batches", "gradient_accumulation_kwargs"]),
            "A step is `per_device_train_batch_size` × `gradient_accumulation_steps` rows",
        ),
        refused(
            "env",
            Without(&[
                "HF_HOME",
                "HF_HUB_CACHE",
                "HF_HUB_OFFLINE",
                "HF_ENDPOINT",
                "HF_TOKEN",
                "CUDA_VISIBLE_DEVICES",
            ]),
            "Set such variables in the shell",
        ),
    ]
};

pub(super) fn is_off(value: &Value) -> bool {
    is_none(value)
        || bool::parse(value).is_ok_and(|on| !on)
        || f64::parse(value).is_ok_and(|number| number == 0.0)
        || Vec::<String>::parse(value).is_ok_and(|list| list.is_empty())
        || mapping(value).is_ok_and(|entries| entries.is_empty())
}

impl Refused {
    fn check(&self, value: &Value) -> Result<()> {
        let remedy = self.remedy;
        let is_allowed = match self.unless {
            _ if is_none(value) => true,
            Allowed::Off => is_off(value),
            Allowed::On => bool::parse(value)?,
            Allowed::Words(words) => Vec::<String>::parse(value)?
                .iter()
                .all(|word| words.contains(&word.as_str())),
            Allowed::Without(names) => {
                // Only the entry's name is shown, since its value may be a secret.
                for (name, value) in mapping(value)? {
                    let is_allowed = !names.contains(&name.as_str()) || is_off(&value);
                    ensure!(is_allowed, "`{name}` is not supported. {remedy}");
                }
                true
            }
        };
        let shown = value
            .as_str()
            .map_or_else(|| value.to_string(), String::from);
        let fix = match self.unless {
            Allowed::Words(words) => format!("Remove this setting, or use {}", words.join(" or ")),
            _ => "Remove this setting".to_owned(),
        };
        ensure!(is_allowed, "`{shown}` is not supported. {remedy}. {fix}");
        Ok(())
    }
}

/// The names of the harmless and the refused keys.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let groups = HARMLESS.iter().map(|(_, names)| *names);
    groups
        .chain(REFUSED.iter().map(|refused| refused.names))
        .flat_map(str::split_whitespace)
}

/// Refuses `value` if `name` is a refused key and the value would change the result.
pub(super) fn check(name: &str, value: &Value) -> Result<()> {
    let has_name = |refused: &&Refused| refused.names.split_whitespace().any(|known| known == name);
    REFUSED
        .iter()
        .find(has_name)
        .map_or(Ok(()), |refused| refused.check(value))
}

/// TRL's keys that hold the configs of accelerate, DeepSpeed and FSDP, from which settings are derived.
pub(super) const TRANSLATED: [&str; 5] = [
    "accelerate_config",
    "deepspeed",
    "fsdp",
    "fsdp_config",
    "parallelism_config",
];

/// TRL's keys that set other keys, as [`expand_alias`] works out.
pub(super) const ALIASES: [&str; 4] = [
    "activation_checkpointing",
    "generation_kwargs",
    "load_in_8bit",
    "model_init_kwargs",
];

/// Whether an argument of transformers' `from_pretrained` leaves the model's values as they are.
pub(super) fn is_harmless_loading_argument(name: &str) -> bool {
    among(
        "attn_implementation device_map low_cpu_mem_usage trust_remote_code use_cache use_kernels \
         use_safetensors",
        name,
    )
}

/// The keys and values that one of the [`ALIASES`] stands for.
pub(super) fn expand_alias(name: &str, value: Value) -> Result<Vec<(&'static str, Value)>> {
    let mut meant = Vec::new();
    if name == "activation_checkpointing" {
        meant.push(("gradient_checkpointing", value));
    } else if name == "load_in_8bit" {
        // TRL's configs often spell out the default, which must not undo `int8=true`.
        meant.extend(bool::parse(&value)?.then_some(("int8", value)));
    } else if name == "generation_kwargs" {
        for (argument, value) in mapping(&value)? {
            match argument.as_str() {
                "temperature" => meant.push(("temperature", value)),
                "top_p" => meant.push(("top_p", value)),
                "top_k" => meant.push(("top_k", value)),
                "min_p" => meant.push(("min_p", value)),
                "repetition_penalty" => meant.push(("repetition_penalty", value)),
                "max_new_tokens" | "max_tokens" => meant.push(("max_completion_length", value)),
                "min_new_tokens" | "min_tokens" => meant.push(("min_completion_length", value)),
                "cache_implementation" | "disable_compile" | "pad_token_id" | "use_cache" => {}
                "do_sample" if !is_off(&value) => {}
                _ if is_none(&value) => {}
                _ => bail!("`{argument}` is not supported: remove it"),
            }
        }
    } else {
        for (argument, value) in mapping(&value)? {
            match argument.as_str() {
                "dtype" | "torch_dtype" => meant.push(("dtype", value)),
                "revision" => meant.push(("model_revision", value)),
                name if is_harmless_loading_argument(name) => {}
                _ if is_none(&value) => {}
                _ => bail!("`{argument}` is not supported: remove it"),
            }
        }
    }
    meant.retain(|(_, value)| !is_none(value));
    Ok(meant)
}
