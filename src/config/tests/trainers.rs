//! The keys of DPO, KTO, reward models and classifiers.

use super::*;

#[test]
fn a_key_or_a_value_of_another_trainer_is_refused_by_name() {
    for (trainer, line, expected) in [
        (
            "sft",
            "beta: 0.1",
            "beta: is a setting of trainer=dpo or trainer=kto",
        ),
        ("sft", "loss_type: ipo", "or set trainer=dpo"),
        ("sft", "lora_task_type: SEQ_CLS", "or set trainer=reward"),
        ("dpo", "desirable_weight: 2", "is a setting of trainer=kto"),
        (
            "dpo",
            "loss_type: [sigmoid, kto]",
            "`kto` is not supported with trainer=dpo",
        ),
        ("dpo", "packing: true", "packing=true"),
        (
            "dpo",
            "label_smoothing_factor: 0.1",
            "own key is `label_smoothing`",
        ),
        (
            "dpo",
            "completion_only_loss: false",
            "only the answer is scored",
        ),
        (
            "dpo",
            "sync_ref_model: true\nprecompute_ref_log_probs: true",
            "cannot be computed ahead",
        ),
        ("dpo", "rpo_alpha: 1", "loss_type=[sigmoid,sft]"),
        ("kto", "loss_type: [kto, kto]", "only DPO mixes losses"),
        (
            "kto",
            "metric_for_best_model: rewards/accuracies",
            "use one of loss, rewards/margins",
        ),
        ("reward", "sample_prompts: [Hi]", "generates no text"),
        (
            "reward",
            "problem_type: regression",
            "is a setting of trainer=classify",
        ),
        (
            "classify",
            "loss_type: nll",
            "run.yaml:1: loss_type: is a setting of",
        ),
        ("ppo", "beta: 0", "trainer: `ppo` is not supported"),
    ] {
        assert_refused(resolve(line, &[&format!("trainer={trainer}")]), expected);
    }
}

#[test]
fn a_loss_that_is_undefined_or_teaches_nothing_is_refused() {
    for (words, expected) in [
        ("dpo beta=0", "must be above 0"),
        ("dpo ld_alpha=1.5", "from 0 to 1"),
        (
            "dpo loss_type=sigmoid,sft loss_weights=1",
            "has 1 values and `loss_type` has 2",
        ),
        ("dpo loss_weights=0", "trains nothing"),
        ("dpo loss_type=exo_pair", "`label_smoothing` above 0"),
        ("dpo loss_type=robust label_smoothing=0.5", "below 0.5"),
        ("dpo loss_type=aot use_weighting=true", "sorts the pairs"),
        (
            "dpo loss_type=apo_zero f_divergence_type=forward_kl",
            "loss_type=apo_zero is not",
        ),
        ("kto per_device_train_batch_size=1", "has one row"),
        (
            "kto train_sampling_strategy=random",
            "train_sampling_strategy=sequential",
        ),
        (
            "kto desirable_weight=0 undesirable_weight=0",
            "trains nothing",
        ),
    ] {
        let words = format!("trainer={words}");
        assert_refused(resolve("", &Vec::from_iter(words.split(' '))), expected);
    }
    let unpaired = "trainer=kto loss_type=apo_zero_unpaired per_device_train_batch_size=1";
    assert_eq!(
        from_words(unpaired)
            .data_config()
            .task_options
            .kl_batch_size,
        None
    );
}

#[test]
fn what_cannot_change_the_result_is_accepted() {
    let file = "
        packing: false
        eval_packing: false
        desirable_weight: null
        loss_type: null
        sync_ref_model: false
        precompute_ref_batch_size: 32
        padding_free: true
    ";
    let mut settings = resolve(file, &["trainer=dpo"]).unwrap();
    settings.data.eval_packing = None;
    assert_eq!(settings, from_words("trainer=dpo"));
    assert_eq!(from_words("loss_type=chunked_nll"), from_file(""));
}

#[test]
fn a_mix_of_losses_reads_alike_in_every_spelling() {
    let expected = [(DpoLoss::Sigmoid, 0.8), (DpoLoss::BcoPair, 0.2)];
    for settings in [
        from_file("trainer: dpo\nloss_type: [sigmoid, bco_pair]\nloss_weights: [0.8, 0.2]"),
        from_words("--loss_type sigmoid bco_pair --loss_weights 0.8 0.2 trainer=DPO"),
        from_words("trainer=dpo loss_type=Sigmoid,bco_pair loss_weights=[0.8,0.2]"),
    ] {
        assert_eq!(settings.dpo_losses(), expected);
    }
}

#[test]
fn each_trainers_settings_resolve_to_themselves() {
    for trainer in TrainerKind::ALL {
        let settings = from_words(&format!("trainer={trainer}"));
        assert_eq!(from_file(&settings.to_yaml().unwrap()), settings);
    }
}

#[test]
fn a_command_fixes_the_trainer_and_a_later_source_may_change_it() {
    let as_kto = |file: &str| {
        let sources = Sources::new().trainer(TrainerKind::Kto);
        let sources = sources.overrides(["model_name_or_path=m", "dataset_name=d"])?;
        sources.yaml("run.yaml", file)?.resolve()
    };
    assert_eq!(as_kto("").unwrap().kto_loss(), Some(KtoLoss::Kto));
    assert_refused(
        as_kto("trainer: dpo"),
        "run.yaml:1: trainer=dpo contradicts `ft kto`",
    );

    let dpo = "trainer: dpo\nbeta: 0.5\nloss_type: ipo\nsample_prompts: [Hi]\nseed: 7";
    let changed = |words| resolve(dpo, &[words]).unwrap();
    assert_eq!(
        changed("trainer=reward"),
        from_words("trainer=reward seed=7")
    );
    assert_eq!(changed("trainer=kto").beta, 0.5);
}

#[test]
fn a_resumed_run_may_change_only_what_leaves_its_loss_alone() {
    let changes = |before: &str, now: &str| {
        let [before, now] = [before, now].map(|words| from_words(words).critical());
        before.decisive_changes(&now)
    };
    assert_eq!(
        changes("trainer=dpo", "trainer=sft"),
        ["trainer was dpo, and is now sft"]
    );
    assert_eq!(
        changes("trainer=dpo", "trainer=dpo beta=0.2"),
        ["beta was 0.1, and is now 0.2"]
    );
    let halves = "per_device_train_batch_size=4 gradient_accumulation_steps=2";
    assert!(
        changes(
            "trainer=dpo",
            &format!("trainer=dpo precompute_ref_log_probs=true {halves}")
        )
        .is_empty()
    );
    assert_eq!(
        changes("trainer=kto", &format!("trainer=kto {halves}")),
        ["per_device_train_batch_size was 8, and is now 4"]
    );
}

#[test]
fn kto_pairs_rows_within_one_devices_batch() {
    let job = from_words("trainer=kto per_device_train_batch_size=3").for_whole_job(4);
    assert_eq!(job.batch_rows(), 12);
    assert_eq!(job.data_config().task_options.kl_batch_size, Some(3));
}

#[test]
fn streaming_preferences_are_read_in_order() {
    for trainer in ["trainer=dpo", "trainer=kto", "trainer=reward"] {
        let with = |words: &str| from_words(&format!("{trainer} {words}"));
        assert_eq!(
            with("--dataset_streaming"),
            with("train_sampling_strategy=sequential")
        );
        assert_eq!(with("dataset_streaming=false"), from_words(trainer));
    }
}
