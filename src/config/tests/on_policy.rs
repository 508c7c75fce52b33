//! The keys of GRPO, RLOO and distillation.

use serde_json::json;

use super::*;

#[test]
fn generation_batches_are_sized_and_refused_as_in_trl() {
    let cases = include_str!("../../../tests/fixtures/trl_generation_batches.json");
    let cases: Vec<(usize, String, Option<[usize; 2]>)> = serde_json::from_str(cases).unwrap();
    for (devices, keys, expected) in cases {
        let sizes = resolve("trainer: grpo", &Vec::from_iter(keys.split(' '))).and_then(|own| {
            let job = own.for_whole_job(devices);
            job.check_generation_batch()?;
            Ok([job.generation_batch_size(), job.steps_per_generation()])
        });
        assert_eq!(sizes.ok(), expected, "{keys} on {devices} devices");
    }
}

#[test]
fn what_is_undefined_or_unsupported_is_refused_by_name() {
    for (trainer, lines, expected) in [
        ("sft", "temperature: 0.7", "is a setting of trainer=grpo"),
        ("dpo", "beta: 0", "beta: must be above 0"),
        ("grpo", "loss_type: ipo", "or set trainer=dpo"),
        ("grpo", "temperature: 0", "temperature: must be above 0"),
        ("grpo", "packing: true", "packing=true"),
        ("grpo", "sync_ref_model: true", "beta=0 has none"),
        (
            "grpo",
            "reward_funcs: [a, b]\nreward_weights: [1]",
            "one weight for each",
        ),
        (
            "grpo",
            "reward_funcs: a\nreward_weights: 0",
            "trains nothing",
        ),
        (
            "grpo",
            "loss_type: dr_grpo\nmax_completion_length: null",
            "divides by",
        ),
        (
            "grpo",
            "generation_kwargs: {num_beams: 4}",
            "`num_beams` is not supported",
        ),
        (
            "grpo",
            "generation_kwargs: {do_sample: false}",
            "`do_sample` is not supported",
        ),
        (
            "grpo",
            "top_p: 0.9\ngeneration_kwargs: {top_p: 0.8}",
            "keep one",
        ),
        (
            "grpo",
            "vllm_structured_outputs_regex: a+",
            "not constrained",
        ),
        (
            "grpo",
            "max_tool_calling_iterations: 3",
            "no tool or environment",
        ),
        ("grpo", "environment_factory: my.Env", "one turn"),
        ("rloo", "loss_type: dapo", "is a setting of"),
        ("rloo", "reward_clip_range: [1, -1]", "lower one first"),
        ("distillation", "beta: 1.5", "beta: must be from 0 to 1"),
        ("distillation", "num_generations: 4", "is a setting of"),
        (
            "distillation",
            "metric_for_best_model: rewards/a/mean",
            "use one of loss",
        ),
        (
            "distillation",
            "teacher_model_name_or_path: a\nteacher_model_init_kwargs: {rope_theta: 5}",
            "`rope_theta` is not supported",
        ),
    ] {
        assert_refused(resolve(lines, &[&format!("trainer={trainer}")]), expected);
    }
}

#[test]
fn trls_spellings_are_read_and_a_saved_run_repeats_them() {
    let grpo = from_file(
        "
        trainer: grpo
        scale_rewards: False
        top_k: null
        loss_type: cispo
        use_vllm: true
        vllm_gpu_memory_utilization: 0.5
        reward_funcs: [rewards.mine, 'regex_match(pattern=\"a, b\")']
        generation_kwargs: {top_p: 0.5, max_new_tokens: 9, do_sample: true}
        chat_template_kwargs: {enable_thinking: False, effort: low, budget: [2]}
        metric_for_best_model: eval_rewards/Mine/mean
        ",
    );
    assert_eq!((grpo.scale_rewards, grpo.top_k), (RewardScaling::None, 0));
    assert_eq!((grpo.top_p, grpo.max_completion_length), (0.5, Some(9)));
    assert_eq!((grpo.epsilon_high(), grpo.reward_count()), (5.0, 2));
    assert_eq!(
        json!(grpo.chat_template_kwargs.0),
        json!({"enable_thinking": false, "effort": "low", "budget": [2]})
    );
    assert_eq!(
        grpo.ranking(),
        Some((BestMetric::RewardOf("Mine".into()), true))
    );
    assert!(grpo.check_ranked_reward(&["mine".into()]).is_err());

    let distillation = from_file(
        "
        trainer: distillation
        teacher_model_name_or_path: {code: org/a, math: org/b}
        teacher_model_revision: v1
        teacher_model_init_kwargs: {math: {revision: 0012e34, dtype: bfloat16}}
        ",
    );
    let teachers = distillation.teachers().unwrap().into_iter();
    assert_eq!(
        Vec::from_iter(teachers.map(|it| (it.name_or_path, it.revision.unwrap(), it.dtype))),
        [
            ("org/a".into(), "v1".into(), None),
            ("org/b".into(), "0012e34".into(), Some(Dtype::Bfloat16))
        ]
    );
    let rloo = from_words("trainer=rloo --reward_clip_range -1 1 max_completion_length=None");
    assert_eq!(
        rloo.reward_clip_range,
        Some(Bounds {
            low: -1.0,
            high: 1.0
        })
    );
    for settings in [grpo, distillation, rloo] {
        assert_eq!(from_file(&settings.to_yaml().unwrap()), settings);
    }
}

#[test]
fn the_best_checkpoint_of_a_run_with_rewards_has_the_highest_reward() {
    let settings = from_words("trainer=rloo eval_strategy=steps load_best_model_at_end=true");
    assert_eq!(
        settings.ranking(),
        Some((BestMetric::Own(Metric::Reward), true))
    );
}

#[test]
fn only_keys_that_change_the_result_are_part_of_a_runs_identity() {
    let identity = |words: &str| from_words(format!("trainer=grpo {words}").trim()).critical();
    for word in [
        "temperature=0.5",
        "num_generations=4",
        "steps_per_generation=2",
        "reward_funcs=valid_json",
        "beta=0.1",
        "epsilon_high=0.3",
        "system_prompt=Hi",
        "shuffle_dataset=false",
    ] {
        assert_eq!(
            identity("").decisive_changes(&identity(word)).len(),
            1,
            "{word}"
        );
    }
    let free = "log_completions=true reward_timeout=5 python=python3 num_generations_eval=2 \
        generation_batch_size=8 use_vllm=true";
    assert_eq!(identity(free), identity(""));
    let divided = identity("per_device_train_batch_size=4 gradient_accumulation_steps=2");
    assert_ne!(divided, identity(""));

    for trainer in ["sft", "dpo"] {
        let ranked = format!("trainer={trainer} eval_strategy=steps metric_for_best_model=loss");
        let stored = json!(from_words(&ranked).critical());
        for name in [
            "temperature",
            "num_generations_eval",
            "generation_batch_size",
        ] {
            assert_eq!(stored.get(name), None, "{name}");
        }
    }
}

#[test]
fn another_trainer_does_not_inherit_the_keys_that_it_reads_differently() {
    let saved = from_words("trainer=grpo max_length=9 temperature=0.5")
        .to_yaml()
        .unwrap();
    let dpo = resolve(&saved, &["trainer=dpo"]).unwrap();
    assert_eq!(
        (dpo.beta, dpo.data.max_length, dpo.data.shuffle_dataset),
        (0.1, None, false)
    );
    let distillation = resolve(&saved, &["trainer=distillation"]).unwrap();
    assert_eq!((distillation.beta, distillation.temperature), (1.0, 0.5));
}
