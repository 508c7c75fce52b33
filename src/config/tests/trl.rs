//! Agreement with TRL's commands.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::*;

fn trl_defaults() -> Map<String, Value> {
    serde_json::from_str(include_str!("../../../tests/fixtures/trl_settings.json")).unwrap()
}

/// Every key of a trainer's command in TRL, with its default. A classifier has those of
/// transformers' `TrainingArguments`.
fn defaults_of(trainer: TrainerKind) -> Map<String, Value> {
    let all = include_str!("../../../tests/fixtures/trl_trainer_settings.json");
    let own = serde_json::from_str::<Value>(all).unwrap()[trainer.to_string()].take();
    let mut defaults = trl_defaults();
    for name in own["lacks"].as_array().into_iter().flatten() {
        defaults.remove(name.as_str().unwrap());
    }
    defaults.extend(own["sets"].as_object().cloned().unwrap_or_default());
    defaults
}

#[test]
fn every_key_of_trl_is_classified_once() {
    let mut known = HashSet::new();
    for name in known_names() {
        assert!(known.insert(name), "{name} is declared twice");
    }
    let defaults = Map::from_iter(TrainerKind::ALL.into_iter().flat_map(defaults_of));
    for name in defaults.keys() {
        assert!(known.contains(name.as_str()), "{name} is not classified");
    }
    for name in unsupported::HARMLESS
        .iter()
        .flat_map(|(_, names)| names.split_whitespace())
    {
        assert!(defaults.contains_key(name), "{name} is not TRL's");
    }
}

#[test]
fn the_defaults_are_those_of_trl() {
    for trainer in TrainerKind::ALL {
        let mut defaults = defaults_of(trainer);
        defaults.remove("model_name_or_path");
        let choice = format!("trainer={trainer}");
        let config = Value::from(defaults).to_string();
        let mut spelt_out = resolve(&config, &["dataset_name=data", &choice]).unwrap();
        // The differences that the docs state.
        assert!(!spelt_out.wants_tensorboard());
        spelt_out.report_to = vec!["tensorboard".into()];
        assert_eq!(spelt_out.dtype.take(), Some(Dtype::Float32));
        if trainer == TrainerKind::Classify {
            assert_eq!(
                (spelt_out.bf16.take(), spelt_out.logging_steps),
                (Some(false), 500.0)
            );
            spelt_out.logging_steps = 10.0;
        } else if !trainer.samples() {
            assert_eq!(spelt_out.data.max_length.take(), Some(1024));
        }
        let ours = from_words(&choice);
        for key in KEYS.iter() {
            assert_eq!(
                (key.get)(&ours),
                (key.get)(&spelt_out),
                "{trainer}: {}",
                key.name
            );
        }
    }
}

#[test]
fn harmless_keys_change_nothing() {
    let file = "
        attn_implementation: flash_attention_2
        gradient_checkpointing_kwargs: {use_reentrant: false}
        resume_from_checkpoint: true
        optim: adamw_torch
        nnodes: 1
        fsdp: []
        neftune_noise_alpha: 0.0
        dataset_kwargs: {skip_prepare_dataset: false}
        env: {WANDB_PROJECT: mine}
    ";
    assert_eq!(from_file(file), from_file(""));
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    for line in [
        "fp16: true",
        "lora_target_parameters: [experts]",
        "optim: adafactor",
        "optim_target_modules: [mlp]",
        "loss_type: dft",
        "average_tokens_across_devices: false",
        "dataset_streaming: true",
        "dataset_kwargs: {skip_prepare_dataset: true}",
        "model_init_kwargs: {rope_theta: 5}",
        "train_sampling_strategy: group_by_length",
        "nnodes: 4",
        "fsdp: full_shard offload",
    ] {
        let name = line.split(':').next().unwrap();
        assert_refused(resolve(line, &[]), &format!("run.yaml:1: {name}: "));
        assert_refused(resolve(line, &[]), "not supported");
    }
}

#[test]
fn other_spellings_set_their_keys() {
    let file =
        "activation_checkpointing: true\nmodel_init_kwargs: {torch_dtype: bfloat16, revision: v2}";
    assert_eq!(
        from_file(file),
        from_words("gradient_checkpointing=true dtype=bfloat16 model_revision=v2")
    );
    assert_eq!(
        from_words("load_in_8bit=true"),
        from_words("int8=true load_in_8bit=false")
    );
    assert_eq!(from_words("--use_cpu").backend, Backend::Cpu);
    let data = from_file("dataset_name: unread\ndatasets: [{path: read}]").data;
    assert_eq!(
        (data.dataset_name, data.datasets[0].path.as_str()),
        (None, "read")
    );
}

#[test]
fn fractions_of_a_run_round_up() {
    assert_eq!(from_words("num_train_epochs=1.5").total_steps(7), 11);
    assert_eq!(
        from_words("num_train_epochs=1.5 max_steps=3").total_steps(7),
        3
    );
    for (warmup, steps) in [
        ("warmup_steps=0.21", 3),
        ("warmup_ratio=0.21", 3),
        ("warmup_steps=1", 1),
        ("warmup_ratio=1", 10),
    ] {
        let settings = from_words(&format!(
            "learning_rate=1 lr_scheduler_type=constant_with_warmup {warmup}"
        ));
        let schedule = settings.schedule(10).unwrap();
        assert_eq!(
            (0..20).position(|step| schedule.rate(step) == 1.0),
            Some(steps),
            "{warmup}"
        );
    }
}

#[test]
fn logs_and_evaluations_fall_on_the_steps_of_transformers() {
    let steps = |line: &str, is_due: fn(&Settings, RunPosition) -> bool| {
        let settings = from_words(line);
        let due = |&step: &usize| {
            is_due(
                &settings,
                RunPosition {
                    step,
                    steps_per_epoch: 4,
                    total_steps: 10,
                },
            )
        };
        (1..=10).filter(due).collect::<Vec<_>>()
    };
    assert_eq!(steps("logging_steps=0.25", Settings::logs_at), [3, 6, 9]);
    assert_eq!(
        steps(
            "logging_strategy=epoch --logging_first_step",
            Settings::logs_at
        ),
        [1, 4, 8, 10]
    );
    assert!(steps("logging_strategy=no", Settings::logs_at).is_empty());
    assert_eq!(
        steps(
            "eval_strategy=steps logging_steps=4",
            Settings::evaluates_at
        ),
        [4, 8, 10]
    );
    assert_eq!(
        steps(
            "eval_strategy=steps eval_steps=3 eval_delay=4",
            Settings::evaluates_at
        ),
        [6, 9, 10]
    );
    assert_eq!(
        steps("eval_strategy=epoch eval_delay=2", Settings::evaluates_at),
        [8, 10]
    );
}
