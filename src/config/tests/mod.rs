mod composing;
mod distributed;
mod docs;
mod on_policy;
mod reading;
mod trainers;
mod trl;

use crate::bundled::builtin_dataset;
use anyhow::Result;
use ft_config::yaml;

use super::*;

/// Resolves a minimal valid config, overridden by a YAML file and then by command-line arguments.
fn resolve(file: &str, words: &[&str]) -> Result<Settings> {
    Sources::new()
        .yaml("base", "{model_name_or_path: model, dataset_name: data}")?
        .yaml("run.yaml", file)?
        .overrides(words.iter().copied())?
        .resolve()
}

#[track_caller]
fn from_file(file: &str) -> Settings {
    resolve(file, &[]).unwrap()
}

#[track_caller]
fn from_words(line: &str) -> Settings {
    resolve("", &line.split(' ').collect::<Vec<_>>()).unwrap()
}

#[track_caller]
fn assert_refused(outcome: Result<Settings>, expected: &str) {
    let message = format!(
        "{:#}",
        outcome
            .err()
            .unwrap_or_else(|| panic!("accepted: {expected}"))
    );
    assert!(message.contains(expected), "{message}");
}

#[test]
fn later_sources_win() {
    let file = "seed: 1\nlearning_rate: 0.1\nwarmup_steps: 5\nfp16: true\nmax_length: 9\nremat_policy: full";
    let words = [
        "seed=2",
        "--seed",
        "3",
        "warmup_ratio=0.5",
        "fp16=false",
        "max_length=null",
        "gradient_checkpointing=false",
    ];
    let settings = resolve(file, &words).unwrap();
    assert_eq!((settings.seed, settings.learning_rate), (3, 0.1));
    assert_eq!((settings.warmup_steps, settings.warmup_ratio), (0.0, 0.5));
    assert_eq!(settings.data.max_length, None);
    assert_eq!(settings.remat_policies(false), [RematPolicy::None]);

    let data = resolve("datasets: [{path: mixed}]", &["dataset_name=mine"])
        .unwrap()
        .data;
    assert_eq!(
        (data.dataset_name.as_deref(), data.datasets.len()),
        (Some("mine"), 0)
    );
}

#[test]
fn faults_name_the_place_the_setting_and_the_values() {
    for (file, expected) in [
        (
            "\nlerning_rate: 1",
            "run.yaml:2: unknown setting `lerning_rate`; did you mean `learning_rate`?",
        ),
        ("max_seq_length: 1", "did you mean `max_length`?"),
        ("lora_rank: 1", "did you mean `lora_r`?"),
        ("Max-Length: 1", "did you mean `max_length`?"),
        ("overwrite_output_dir: true", "remove it"),
        ("chat_template: '{{ messages }}'", "as a .jinja file"),
        ("dataset_mixture: {}", "under `datasets`"),
        ("devices: 2", "the flag --devices"),
        (
            "learning_rate: fast",
            "run.yaml:1: learning_rate: must be a number, not `fast`",
        ),
        ("learning_rate: 0,001", "must be a number"),
        ("learning_rate: .nan", "must be a number"),
        ("learning_rate:", "learning_rate: needs a value"),
        ("learning_rate: [1, 2]", "not a list"),
        ("lora_r: 0", "lora_r: must be from 1"),
        ("lora_r: 1.5", "whole number"),
        ("seed: -1", "0 or more"),
        ("max_steps: 0", "or -1, not 0"),
        ("lora_dropout: 1", "below 1"),
        ("logging_steps: 2.5", "a whole number, or a fraction"),
        (
            "logging_steps: 0",
            "logging_strategy=steps cannot have logging_steps=0",
        ),
        ("num_train_epochs: 0", "trains nothing"),
        ("max_memory: lots", "such as 8GiB"),
        ("dtype: float16", "overflow"),
        ("eval_strategy: often", "one of no, steps, epoch"),
        (
            "warmup_steps: 5\nwarmup_ratio: 0.1",
            "warmup_steps=5 and warmup_ratio=0.1",
        ),
        (
            "gradient_checkpointing: false\nremat_policy: full",
            "gradient_checkpointing=false contradicts remat_policy=full",
        ),
        (
            "dtype: float32\nmodel_init_kwargs: {dtype: bfloat16}",
            "\"float32\" at run.yaml:1 and \"bfloat16\" at run.yaml:2",
        ),
        (
            "lr_scheduler_kwargs: {min_lr: 1}",
            "lr_scheduler_type=linear: has no `min_lr`",
        ),
        (
            "datasets: [{path: a, splt: b}]",
            "datasets: item 1: unknown key `splt`; did you mean `split`?",
        ),
        (
            "datasets: [{path: a, fraction: 1}, {path: b}]",
            "a has fraction=1 and b has none",
        ),
        ("seed: 1\nseed: 2", "duplicate"),
        ("seed=1", "`key: value`"),
        ("sed: 1\nfp16: true", "2 settings are at fault"),
    ] {
        assert_refused(resolve(file, &[]), expected);
    }
    assert_refused(Sources::new().resolve(), "`model_name_or_path`");
    assert_refused(resolve("", &["dataset_name=null"]), "`dataset_name`");
}

#[test]
fn a_token_is_never_shown() {
    let settings = from_file("hub_token: hf_secret\nenv: {WANDB_API_KEY: hf_secret}");
    assert!(!format!("{settings:?}{}", settings.to_yaml().unwrap()).contains("hf_secret"));
    for file in [
        "env: {HF_TOKEN: hf_secret}",
        "hub_token: hf_secret\nseed: [1",
    ] {
        assert!(!format!("{:#}", resolve(file, &[]).unwrap_err()).contains("hf_secret"));
    }
}

#[test]
fn resolved_settings_resolve_to_themselves() {
    let file = r#"
        output_dir: "runs/a: b #c"
        model_revision: 0012e34
        eos_token: "no"
        lora_r: 16
        lora_target_modules: '.*\.\d{1,2}\.q_proj'
        lora_modules_to_save: lm_head
        learning_rate: 1.2345678901234567e-7
        lr_scheduler_type: warmup_stable_decay
        lr_scheduler_kwargs: {num_decay_steps: 3, decay_type: 1-sqrt}
        seed: 18446744073709551615
        max_memory: 1.5GiB
        remat_policy: none
        sample_prompts: ["two\nlines\n", " [INST] a, b ", "null", "1,2", "[a]"]
        dataset_columns: {prompt: "{{ question }}", completion: answer}
        datasets:
          - {path: json, data_files: {train: a.json, test: [b, c]}, fraction: 0.25}
          - {path: b, name: 1.10, data_files: "*.csv", columns: [x], fraction: 2}
    "#;
    for settings in [from_file(""), from_file(file)] {
        let yaml = settings.to_yaml().unwrap();
        assert_eq!(
            Sources::new()
                .yaml("again", &yaml)
                .unwrap()
                .resolve()
                .unwrap(),
            settings,
            "{yaml}"
        );
    }
}

#[test]
fn only_given_keys_count_as_given() {
    let settings = from_words("lora_r=16");
    assert_eq!(
        (settings.lora_r.given(), settings.lora_alpha.given()),
        (Some(16), None)
    );
}

#[test]
fn every_recipe_resolves_and_has_its_data() {
    for recipe in Recipe::ALL {
        for sources in [
            Sources::new().recipe(recipe),
            Sources::new().debug_recipe(recipe),
        ] {
            let settings = sources.unwrap().resolve().unwrap();
            let name = settings.data.dataset_name.as_ref().unwrap();
            let is_stored = |name: &&str| *name != "synthetic";
            let Some(name) = name.strip_prefix("builtin:").filter(is_stored) else {
                assert!(!settings.model_name_or_path.starts_with("debug:"));
                continue;
            };
            assert!(builtin_dataset(name, "train").is_some());
            assert_eq!(
                builtin_dataset(name, "test").is_some(),
                settings.wants_evaluation()
            );
        }
    }
}

#[test]
fn no_held_out_date_is_trained_on() {
    let answers = |split| {
        let rows = builtin_dataset("dates", split).unwrap().lines();
        rows.map(|row| row.split_once("completion").unwrap().1)
            .collect::<Vec<_>>()
    };
    let trained = answers("train");
    assert!(
        answers("test")
            .iter()
            .all(|answer| !trained.contains(answer))
    );
}

#[test]
fn a_recipes_variables_come_between_it_and_the_command_line() {
    let recipe = Recipe::named("paligemma2").unwrap();
    let resolve = |variables: &[(&str, &str)], words: &[&str]| {
        let lookup =
            |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1.into());
        let sources = Sources::new().recipe(recipe)?.environment(recipe, lookup)?;
        sources.overrides(words.iter().copied())?.resolve()
    };
    let variables = [
        ("LEARNING_RATE", "1e-3"),
        ("ADAM_BETA2", "0.95"),
        ("MODEL_ID", ""),
    ];
    let settings = resolve(&variables, &["adam_beta2=0.9"]).unwrap();
    assert_eq!(
        settings,
        resolve(&[], &["learning_rate=1e-3", "adam_beta2=0.9"]).unwrap()
    );
    assert_eq!(settings.data.dataset_train_split, "validation");

    let own_data = resolve(&[("DATASET_PATH", "mine.jsonl")], &[])
        .unwrap()
        .data;
    assert_eq!(own_data.dataset_name.unwrap(), "mine.jsonl");
    assert_eq!(own_data.dataset_train_split, "train");

    let error = format!(
        "{:#}",
        resolve(&[("SAVE_STEPS", "often")], &[]).unwrap_err()
    );
    assert!(error.contains("variable SAVE_STEPS: save_steps"), "{error}");
    for (_, _, key) in yaml::entries(recipe.environment_yaml.unwrap()).unwrap() {
        assert!(supported_key(key.as_str().unwrap()).is_some(), "{key}");
    }
}
