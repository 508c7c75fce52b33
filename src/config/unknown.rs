//! The error message for a key that does not exist, with a suggestion where there is one.

use super::known_names;
use ft_config::spelling::{look_up, near_miss};

/// Other tools' keys, with the key here that takes the same value. They come from older TRL
/// versions, Axolotl, LLaMA-Factory and training scripts.
const RENAMED: &[(&str, &str)] = &[
    ("model model_id model_name base_model", "model_name_or_path"),
    ("revision_of_model", "model_revision"),
    ("torch_dtype", "dtype"),
    ("bfloat16", "bf16"),
    ("dataset data train_file", "dataset_name"),
    ("subset", "dataset_config"),
    ("split", "dataset_train_split"),
    (
        "num_proc preprocessing_num_workers dataset_processes",
        "dataset_num_proc",
    ),
    (
        "max_seq_length max_seq_len block_size sequence_len cutoff_len",
        "max_length",
    ),
    ("sample_packing neat_packing", "packing"),
    ("eval_sample_packing", "eval_packing"),
    ("shuffle_merged_datasets", "shuffle_dataset"),
    ("group_by_length", "train_sampling_strategy"),
    ("lora use_lora", "use_peft"),
    ("lora_rank rank", "lora_r"),
    ("target_modules", "lora_target_modules"),
    ("modules_to_save additional_target", "lora_modules_to_save"),
    ("peft_use_rslora", "use_rslora"),
    ("peft_use_dora", "use_dora"),
    ("freeze_multi_modal_projector", "freeze_projector"),
    ("pref_beta rl_beta dpo_beta", "beta"),
    ("pref_loss dpo_loss_type", "loss_type"),
    ("dpo_label_smoothing", "label_smoothing"),
    ("dpo_use_weighting", "use_weighting"),
    ("kto_chosen_weight kto_desirable_weight", "desirable_weight"),
    (
        "kto_rejected_weight kto_undesirable_weight",
        "undesirable_weight",
    ),
    (
        "reward_func reward_function reward_functions",
        "reward_funcs",
    ),
    ("reward_model", "reward_model_name_or_path"),
    ("teacher teacher_model", "teacher_model_name_or_path"),
    ("max_new_tokens response_length", "max_completion_length"),
    ("rloo_k group_size", "num_generations"),
    ("kl_coef", "beta"),
    ("lr", "learning_rate"),
    ("lr_scheduler", "lr_scheduler_type"),
    ("optimizer", "optim"),
    ("epochs num_epochs", "num_train_epochs"),
    ("batch_size micro_batch_size", "per_device_train_batch_size"),
    ("eval_batch_size", "per_device_eval_batch_size"),
    ("evaluation_strategy", "eval_strategy"),
    ("early_stopping_steps", "early_stopping_patience"),
    ("eval_max_new_tokens", "sample_max_new_tokens"),
    ("gpu_memory_limit", "max_memory"),
    ("no_cuda", "use_cpu"),
];

/// Keys whose counterpart takes another value, or that have none, and what to do instead.
const ADVICE: &[(&str, &str)] = &[
    (
        "logging_dir overwrite_output_dir save_safetensors dataset_batch_size",
        "TRL too has dropped it, so remove it",
    ),
    (
        "chat_template chat_template_jinja template",
        "remove it to use the model's own template; or save another as a .jinja file, and name that in `chat_template_path`",
    ),
    (
        "dataset_mixture dataset_mixer dataset_splits",
        "list each data set's `path` and `split` under `datasets`",
    ),
    (
        "mix_strategy interleave_probs",
        "give each entry of `datasets` a `fraction`",
    ),
    (
        "dataset_dir",
        "give the path of a file or a folder as `dataset_name`",
    ),
    (
        "max_samples",
        "take a slice, as in dataset_train_split='train[:1000]'",
    ),
    (
        "val_set_size val_size",
        "set `test_split_size`, and an `eval_strategy`",
    ),
    (
        "test_datasets eval_dataset",
        "name a split of the data in `dataset_test_split`, and set an `eval_strategy`",
    ),
    (
        "train_on_inputs train_on_prompt",
        "for false, set assistant_only_loss=true if the rows are chats; for true, set completion_only_loss=false",
    ),
    (
        "adapter finetuning_type",
        "for LoRA, set use_peft=true; without it, every weight is trained",
    ),
    ("lora_target_linear", "set lora_target_modules=all-linear"),
    (
        "lora_target",
        "set `lora_target_modules`, where `all` is `all-linear`",
    ),
    (
        "lora_model_dir adapter_name_or_path",
        "give the adapter as `model_name_or_path`, which loads its base too",
    ),
    (
        "quantization_bit",
        "its counterparts are `load_in_4bit` and `load_in_8bit`",
    ),
    (
        "stage rl",
        "set `trainer` to sft, dpo, kto, reward, classify, grpo, rloo or distillation",
    ),
    (
        "rpo_alpha pref_ftx",
        "mix in the loss `sft`, as in loss_type=[sigmoid,sft] loss_weights=[1,0.5]",
    ),
    (
        "max_prompt_length",
        "TRL too has dropped it; `max_length` limits a prompt and its answer together, or the prompt alone where the trainer samples the answer",
    ),
    (
        "ref_model ref_model_name_or_path ref_adapter_name model_adapter_name",
        "remove it; the reference model is the one that training starts from",
    ),
    (
        "tools environment_factory rollout_func",
        "a completion is one turn that the model samples, and no tool or environment is run",
    ),
    (
        "lmbda seq_kd",
        "distillation always trains on the model's own completions, so remove it",
    ),
    (
        "num_labels id2label label2id",
        "remove it; the labels are read from the data",
    ),
    (
        "text_column_names label_column_name",
        "name the columns in `dataset_columns`, as in {text: review, label: stars}",
    ),
    ("do_regression", "set problem_type=regression"),
    ("pure_bf16", "set bf16=true; trained weights stay f32"),
    (
        "special_tokens",
        "set `eos_token` to change the token that ends an example; no pad token is needed",
    ),
    (
        "evals_per_epoch",
        "set eval_strategy=epoch, or eval_strategy=steps with `eval_steps`",
    ),
    (
        "saves_per_epoch",
        "set save_strategy=epoch, or `save_steps`",
    ),
    (
        "auto_resume_from_checkpoints",
        "the same command again resumes a run, so remove it",
    ),
    (
        "use_tensorboard plot_loss wandb_project wandb_entity wandb_name wandb_watch wandb_log_model wandb_mode",
        "remove it; every run writes report.html and, by `report_to`, TensorBoard events",
    ),
    (
        "flash_attention flash_attn sdp_attention xformers_attention enable_liger_kernel use_unsloth \
         lora_mlp_kernel lora_qkv_kernel lora_o_kernel pad_to_sequence_len",
        "remove it; attention is always fused, and no batch is padded",
    ),
    (
        "dataset_prepared_path tokenized_path overwrite_cache",
        "remove it; rows are tokenised at each start",
    ),
    (
        "model_type tokenizer_type",
        "remove it; the model's own files give its type",
    ),
    (
        "config",
        "give it as the flag --config, to a command that has it",
    ),
    (
        "recipe",
        "give it as the flag --recipe, to a command that has it",
    ),
    (
        "nodes",
        "give it as the flag --nodes, to a command that has it",
    ),
    (
        "json",
        "give it as the flag --json, to a command that has it",
    ),
    (
        "devices gpus num_gpus num_devices",
        "give it as the flag --devices, to a command that has it",
    ),
    (
        "dry_run dryrun",
        "give it as the flag --dry-run, to a command that has it",
    ),
    (
        "device",
        "`backend` chooses the kind, and the flag --devices how many",
    ),
];

/// Says that `name` is no setting, and what to write in its place.
pub(super) fn explain(name: &str) -> String {
    let meant = look_up(RENAMED, name).or_else(|| near_miss(name, known_names()));
    let advice = match (look_up(ADVICE, name), meant) {
        (Some(advice), _) => format!(": {advice}"),
        (_, Some(meant)) => format!("; did you mean `{meant}`?"),
        _ => "; `ft settings` lists the settings".into(),
    };
    format!("unknown setting `{name}`{advice}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::is_known;

    #[test]
    fn advice_is_for_keys_that_do_not_exist_and_names_those_that_do() {
        for (names, _) in RENAMED.iter().chain(ADVICE) {
            assert_eq!(names.split_whitespace().find(|name| is_known(name)), None);
        }
        for (_, counterpart) in RENAMED {
            assert!(is_known(counterpart), "{counterpart}");
        }
    }

    #[test]
    fn another_tools_key_gets_its_counterpart_and_an_unrelated_key_gets_no_guess() {
        for (name, expected) in [
            ("sample_packing", "did you mean `packing`?"),
            ("sequence_len", "did you mean `max_length`?"),
            ("cutoff_len", "did you mean `max_length`?"),
            ("adapter", "use_peft=true"),
            ("finetuning_type", "use_peft=true"),
            ("val_set_size", "`test_split_size`"),
            ("relora_steps", "lists the settings"),
            ("typical_p", "lists the settings"),
        ] {
            assert!(explain(name).contains(expected), "{}", explain(name));
        }
    }
}
