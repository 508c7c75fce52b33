//! The settings' help: each command's `--help` shows its common ones, and `ft settings` lists all.

use anyhow::Result;
use console::{Style, style};

use super::output::{print, print_styled};
use crate::config::{Description, Settings, TrainerKind};

/// What `-h` prints in place of the common settings.
pub(super) const HINT: &str = "`--help` shows the common settings, and `ft settings` lists all.";

/// The common settings of `ft train` and `ft recipe`.
pub(super) const TRAIN: &str = "trainer model_name_or_path dataset_name dataset_columns output_dir \
    use_peft lora_r lora_target_modules learning_rate num_train_epochs max_steps \
    per_device_train_batch_size gradient_accumulation_steps max_length packing \
    assistant_only_loss chat_template_path eval_strategy save_steps fsdp_parallelism";

/// The common settings of every trainer's command, before its own.
const ANY_TRAINER: &str = "model_name_or_path dataset_name dataset_columns output_dir use_peft \
    lora_r lora_target_modules learning_rate num_train_epochs per_device_train_batch_size \
    max_length eval_strategy test_split_size";

/// The common settings of `ft eval`.
pub(super) const EVAL: &str = "trainer model_name_or_path dataset_name dataset_test_split \
    dataset_columns assistant_only_loss eval_answer_pattern eval_answer_normalization \
    sample_prompts sample_max_new_tokens";

/// The common settings of `ft data`.
pub(super) const DATA: &str = "trainer model_name_or_path dataset_name dataset_train_split \
    dataset_columns chat_template_path assistant_only_loss max_length packing skip_bad_rows";

/// The common settings of `ft tokenize`.
pub(super) const TOKENIZE: &str = "dataset_name dataset_train_split dataset_text_field \
    tokenizer_name_or_path tokenizer_training_size";

/// The common settings of `ft plan`.
pub(super) const PLAN: &str = "trainer model_name_or_path compile_topology max_memory fsdp_parallelism \
    tensor_parallelism use_peft max_length per_device_train_batch_size remat_policy";

/// Every supported setting, in the order of the docs.
pub(super) fn all_keys() -> impl Iterator<Item = Description> {
    Settings::describe().flat_map(|(_, keys)| keys)
}

/// The end of a command's `--help`, for the space-separated setting `names`.
pub(super) fn common(names: &str) -> String {
    with_defaults_of(TrainerKind::Sft, names)
}

/// The end of the `--help` of a trainer's own command.
pub(super) fn of_trainer(trainer: TrainerKind) -> String {
    let own = match trainer {
        TrainerKind::Sft => "",
        TrainerKind::Dpo => "beta loss_type loss_weights label_smoothing sample_prompts",
        TrainerKind::Kto => "beta loss_type desirable_weight undesirable_weight sample_prompts",
        TrainerKind::Reward => "center_rewards_coefficient",
        TrainerKind::Classify => "problem_type metric_for_best_model",
        TrainerKind::Grpo => {
            "reward_funcs reward_model_name_or_path reward_weights num_generations \
             max_completion_length temperature beta loss_type scale_rewards num_iterations \
             log_completions"
        }
        TrainerKind::Rloo => {
            "reward_funcs reward_model_name_or_path reward_weights num_generations \
             max_completion_length temperature beta num_iterations log_completions"
        }
        TrainerKind::Distillation => {
            "teacher_model_name_or_path max_completion_length temperature beta log_completions"
        }
    };
    with_defaults_of(trainer, &format!("{ANY_TRAINER} {own}"))
}

fn with_defaults_of(trainer: TrainerKind, names: &str) -> String {
    let entries = names.split_whitespace().map(|name| {
        let key = Settings::describe_for(trainer, name);
        entry(&key.unwrap_or_else(|| panic!("`{name}` is not a setting")))
    });
    format!(
        "{}\n{}\n`ft settings` lists every setting, with its default.",
        style("Common settings:").bold().underlined(),
        String::from_iter(entries)
    )
}

/// Runs `ft settings`.
pub(super) fn list_settings() -> Result<()> {
    for (section, keys) in Settings::describe() {
        print_styled(Style::new().bold(), format_args!("{section}\n"))?;
        let with_notes = |key: &Description| match Settings::trainer_notes(key.name) {
            Some(notes) => format!("{}          {notes}\n", entry(key)),
            None => entry(key),
        };
        print(String::from_iter(keys.iter().map(with_notes)) + "\n")?;
    }
    print(
        "`extends` and `preset` build on recipes, .yaml files and the presets that \
         `ft recipe --presets` lists.\nTRL's keys that cannot change the result, such as \
         `attn_implementation`, are accepted too.\n",
    )
}

fn entry(key: &Description) -> String {
    let default = key.default.as_ref().map(|value| format!("={value}"));
    let default = default.unwrap_or_default();
    format!("  {}{default}\n          {}\n", key.name, key.help)
}
