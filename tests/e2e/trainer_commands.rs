//! The commands of the trainers other than SFT: what they take, print and leave behind.

mod sampling;

use std::fs;

use serde_json::{Value, json};

use crate::support::{Metrics, Printed, Sandbox, column, fixture, read_json, read_text};

const PAIRS: &str = "dataset_name=builtin:replies dataset_train_split=train[:8] \
    dataset_test_split=test[:6]";
const TICKETS: &str = "dataset_name=builtin:tickets dataset_train_split=train[:24] \
    dataset_test_split=test[:12]";
const SHORT_RUN: &str = "model_name_or_path=llama output_dir=run bf16=false learning_rate=1e-2 \
    per_device_train_batch_size=4 max_steps=3 logging_steps=1 eval_strategy=steps eval_on_start=true";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::offline();
    sandbox.copy(fixture("models/llama"), "llama");
    sandbox
}

#[track_caller]
fn ft(sandbox: &Sandbox, line: &str) -> Printed {
    sandbox.ft(line.split_whitespace()).succeeds()
}

#[track_caller]
fn evaluation(sandbox: &Sandbox, words: &str) -> Value {
    serde_json::from_str(&ft(sandbox, &format!("eval {words} --json")).stdout).unwrap()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Asserts that `ft eval` gave every metric of an evaluation that training logged.
#[track_caller]
fn assert_repeats(evaluation: &Value, logged: &Value) {
    let metrics = logged.as_object().unwrap().iter();
    // As in TRL, `eval_num_tokens` counts the tokens that were trained on.
    let is_measured = |name: &str| name.starts_with("eval_") && name != "eval_num_tokens";
    for (name, value) in metrics.filter(|(name, _)| is_measured(name)) {
        let [found, value] = [&evaluation[name], value].map(|it| it.as_f64().expect(name));
        assert!(
            (found - value).abs() <= 1e-4 * value.abs().max(1.0),
            "{name}: {found}, not {value}"
        );
    }
}

#[test]
fn each_trainer_shows_its_own_metrics_and_ft_eval_repeats_them() {
    for (trainer, more, metric, title, brief) in [
        (
            "dpo",
            "sample_prompts=Hi sample_max_new_tokens=2",
            "rewards/accuracies",
            "Reward accuracy",
            "margin",
        ),
        ("kto", "use_peft=true", "kl", "KL divergence", "KL"),
        ("reward", "use_peft=true", "margin", "Margin", "accuracy"),
        ("classify", TICKETS, "accuracy", "Accuracy", "macro F1"),
    ] {
        let sandbox = sandbox();
        let printed = ft(&sandbox, &format!("{trainer} {SHORT_RUN} {PAIRS} {more}"));
        assert_has(&printed.stderr, &[&format!("  {brief} ")]);
        assert_has(&printed.stdout, &[title, " before, "]);
        assert_eq!(printed.stdout.contains("\n  before  "), trainer == "dpo");

        let (run, metrics) = (sandbox.path("run"), Metrics::read(sandbox.path("run")));
        assert_eq!(column(&metrics.eval, &format!("eval_{metric}")).len(), 4);
        assert!(!read_text(run.join("metrics.jsonl")).contains("null"));
        assert_eq!(metrics.eval[0].get("eval_perplexity"), None);
        assert_has(
            &read_text(run.join("report.html")),
            &[&format!("<h3>{title}"), &format!("<dt>{title}")],
        );
        let mut files = fs::read_dir(&run)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let events = files.find(|file| file.to_string_lossy().contains("tfevents"));
        let events = fs::read(events.unwrap()).unwrap();
        assert_has(
            &String::from_utf8_lossy(&events),
            &[&format!("eval/{metric}")],
        );

        assert_repeats(&evaluation(&sandbox, "run"), &metrics.eval[3]);
        ft(
            &sandbox,
            "train --config run/settings.yaml output_dir=again",
        );
        let again = Metrics::read(sandbox.path("again")).train;
        assert_eq!(column(&again, "loss"), column(&metrics.train, "loss"));
    }
}

#[test]
fn the_reference_of_ft_eval_is_the_model_that_the_run_started_from() {
    let sandbox = sandbox();
    ft(
        &sandbox,
        &format!("kto {SHORT_RUN} {PAIRS} use_peft=true output_dir=first"),
    );
    ft(
        &sandbox,
        &format!("dpo {SHORT_RUN} {PAIRS} model_name_or_path=first save_steps=2"),
    );
    let logged = Metrics::read(sandbox.path("run")).eval;
    assert_repeats(
        &evaluation(&sandbox, "run --devices 2 per_device_eval_batch_size=4"),
        &logged[3],
    );
    assert_repeats(
        &evaluation(&sandbox, "run model_name_or_path=run/checkpoint-2"),
        &logged[2],
    );
    let by_name = format!("trainer=dpo model_name_or_path=run bf16=false {PAIRS}");
    assert_repeats(&evaluation(&sandbox, &by_name), &logged[3]);

    // A model that is its own reference has no margin, so its loss is -log sigmoid(0).
    let against_itself = evaluation(&sandbox, "run --reference run");
    assert!((against_itself["eval_loss"].as_f64().unwrap() - 2f64.ln()).abs() < 1e-5);
    sandbox
        .ft(["eval", "run", "--predictions", "p.jsonl"])
        .fails_with(&["--predictions", "trainer=dpo"]);
    let longer = "use_peft=true output_dir=first max_steps=4";
    ft(&sandbox, &format!("kto {SHORT_RUN} {PAIRS} {longer}"));
    sandbox
        .ft(["eval", "run"])
        .fails_with(&["reference model", "has changed", "--reference"]);
}

#[test]
fn ktos_held_out_margin_is_of_all_rows_even_if_few_batches_have_both_labels() {
    let sandbox = sandbox();
    // Six pairs become six desirable rows and then six undesirable ones.
    let ranked = "per_device_eval_batch_size=6 metric_for_best_model=rewards/margins max_steps=1";
    ft(&sandbox, &format!("kto {SHORT_RUN} {PAIRS} {ranked}"));
    let rows = Metrics::read(sandbox.path("run")).eval;
    let [chosen, rejected, margin] = ["chosen", "rejected", "margins"]
        .map(|name| column(&rows, &format!("eval_rewards/{name}"))[1]);
    assert!(margin != 0.0 && (margin - (chosen - rejected)).abs() < 1e-9);

    // Only the third of these five batches has both labels.
    let found = evaluation(
        &sandbox,
        "run dataset_test_split=test[:5] per_device_eval_batch_size=2",
    );
    let [chosen, rejected, margin] = ["chosen", "rejected", "margins"]
        .map(|name| found[format!("eval_rewards/{name}")].as_f64().unwrap());
    assert!((margin - (chosen - rejected)).abs() < 1e-9);
}

#[test]
fn figures_that_could_mislead_come_with_a_warning() {
    let sandbox = sandbox();
    let settings = "max_steps=1 label_smoothing=0.1";
    let trained = ft(&sandbox, &format!("dpo {SHORT_RUN} {PAIRS} {settings}"));
    assert_has(&trained.stderr, &["label_smoothing has no effect"]);
    let against_itself = ft(&sandbox, "eval run --reference run");
    assert_has(&against_itself.stderr, &["its own reference model"]);
    let plain = ft(&sandbox, "eval run trainer=kto");
    assert!(!plain.stderr.contains("warning"), "{}", plain.stderr);
}

/// Batches of five leave the last of the six pairs alone, where TRL gives it half of the weight.
#[test]
fn each_held_out_pair_counts_once_at_any_batch_size() {
    for (trainer, names) in [
        ("dpo", ["eval_rewards/accuracies", "eval_rewards/margins"]),
        ("reward", ["eval_accuracy", "eval_margin"]),
    ] {
        let sandbox = sandbox();
        ft(&sandbox, &format!("{trainer} {SHORT_RUN} {PAIRS}"));
        let [uneven, whole] = [5, 6]
            .map(|size| evaluation(&sandbox, &format!("run per_device_eval_batch_size={size}")));
        for name in names {
            let [uneven, whole] = [&uneven, &whole].map(|it| it[name].as_f64().unwrap());
            assert!(
                whole != 0.0 && (uneven - whole).abs() < 1e-6,
                "{name}: {uneven}, and not {whole}"
            );
        }
    }
}

#[test]
fn a_run_resumes_only_with_its_own_trainer_and_beta() {
    let sandbox = sandbox();
    ft(&sandbox, &format!("dpo {SHORT_RUN} {PAIRS} max_steps=1"));
    for (command, expected) in [
        ("kto", "trainer was dpo, and is now kto"),
        ("dpo beta=0.2", "beta was 0.1, and is now 0.2"),
        (
            "reward --config run/settings.yaml",
            "trainer=dpo contradicts `ft reward`",
        ),
    ] {
        let ended = sandbox.ft(format!("{command} {SHORT_RUN} {PAIRS}").split_whitespace());
        assert_eq!(ended.code, Some(2));
        ended.fails_with(&[expected]);
    }
}

#[test]
fn a_classifiers_table_of_classes_is_that_of_its_best_checkpoint() {
    let sandbox = sandbox();
    // The worst checkpoint is asked for, so that the result is not the last step's.
    let ranked = "load_best_model_at_end=true metric_for_best_model=loss greater_is_better=true";
    let on_training_rows =
        "dataset_test_split=train[:24] per_device_train_batch_size=24 learning_rate=1e-3";
    let printed = ft(
        &sandbox,
        &format!("classify {SHORT_RUN} {TICKETS} {ranked} {on_training_rows}"),
    );
    assert_has(
        &printed.stdout,
        &["Precision", "Expected \\ predicted", "delivery"],
    );
    let classes = read_json(sandbox.path("run/report.json"))["classes"].take();
    assert_eq!(classes["step"], 1);
    assert_eq!(evaluation(&sandbox, "run")["classes"], classes["scores"]);
    let scores = classes["scores"].as_array().unwrap();
    let right = scores
        .iter()
        .enumerate()
        .map(|(own, class)| class["generated"][own].as_f64().unwrap());
    let logged = &Metrics::read(sandbox.path("run")).eval[1];
    assert!((right.sum::<f64>() / 24.0 - logged["eval_accuracy"].as_f64().unwrap()).abs() < 1e-9);
    assert_has(
        &read_text(sandbox.path("run/report.html")),
        &[">Predicted<", ">delivery<"],
    );
}

#[test]
fn regression_shows_its_errors_and_several_labels_show_no_confusion_matrix() {
    let sandbox = sandbox();
    let write = |file: &str, label: fn(usize) -> Value| {
        let row = |n| {
            format!(
                "{}\n",
                json!({"text": format!("Row {n}"), "label": label(n)})
            )
        };
        sandbox.write(file, String::from_iter((0..24).map(row)));
    };
    write("numbers.jsonl", |n| json!(n as f64 / 7.0));
    write("lists.jsonl", |n| {
        json!(["red", "round", "ripe"][n % 2..=n % 2 + n / 2 % 2])
    });
    let run = format!("classify {SHORT_RUN} test_split_size=8");

    let numbers = format!("{run} dataset_name=numbers.jsonl");
    let printed = ft(&sandbox, &format!("{numbers} metric_for_best_model=mae")).stdout;
    assert_has(&printed, &["RMS error", "Absolute error", "Correlation"]);
    assert!(!printed.contains("Precision"), "{printed}");
    let unmeasured =
        format!("{numbers} output_dir=other eval_on_start=false metric_for_best_model=accuracy");
    let refused = sandbox
        .ft(unmeasured.split_whitespace())
        .fails_with(&["metric_for_best_model=accuracy", "regression"]);
    assert!(!refused.stderr.contains("step 1/"), "{}", refused.stderr);

    let printed = ft(
        &sandbox,
        &format!("{run} dataset_name=lists.jsonl output_dir=lists"),
    )
    .stdout;
    assert_has(&printed, &["Micro F1", "Precision", "ripe"]);
    assert!(!printed.contains("Expected \\"), "{printed}");
}

/// The flags are those of the examples in TRL's scripts and its index of papers, with the model, the
/// data and the run's length changed.
#[test]
fn trls_example_command_lines_run() {
    let examples = [
        "dpo --learning_rate 5.0e-6 --num_train_epochs 1 --per_device_train_batch_size 2 \
         --gradient_accumulation_steps 8 --eval_strategy steps --eval_steps 50 \
         --no_remove_unused_columns --use_peft --lora_r 32 --lora_alpha 16",
        "dpo --per_device_train_batch_size 2 --gradient_accumulation_steps 32 --dataset_num_proc 32 \
         --dtype bfloat16 --use_peft --lora_target_modules all-linear",
        "dpo --dataset_streaming --per_device_train_batch_size 2 --gradient_accumulation_steps 32 \
         --dataset_num_proc 32 --dtype bfloat16 --use_peft --lora_target_modules all-linear",
        "dpo --loss_type sigmoid bco_pair sft --loss_weights 0.8 0.2 1.0 --learning_rate 5e-6",
        "kto --per_device_train_batch_size 16 --num_train_epochs 1 --learning_rate 5e-7 \
         --lr_scheduler_type=cosine --gradient_accumulation_steps 1 --eval_steps 500 \
         --warmup_steps 0.1 --logging_first_step",
        "kto --per_device_train_batch_size 8 --learning_rate 5e-7 --lr_scheduler_type=cosine \
         --warmup_steps 0.1 --logging_first_step --use_peft --load_in_4bit \
         --lora_target_modules=all-linear --lora_r=16 --lora_alpha=16",
        "reward --per_device_train_batch_size 8 --num_train_epochs 1 --learning_rate 1.0e-4 \
         --eval_strategy steps --eval_steps 50 --max_length 2048 --use_peft \
         --lora_task_type SEQ_CLS --lora_r 32 --lora_alpha 16",
        "reward --num_processes 2 --accelerate_config zero2 --center_rewards_coefficient 0.01",
    ];
    let sandbox = sandbox();
    for (index, example) in examples.iter().enumerate() {
        let own =
            format!("--model_name_or_path llama {PAIRS} --max_steps 1 --output_dir run-{index}");
        ft(&sandbox, &format!("{example} {own}"));
        let settings = read_text(sandbox.path(format!("run-{index}/settings.yaml")));
        assert_has(
            &settings,
            &[&format!(
                "trainer: {}\n",
                example.split(' ').next().unwrap()
            )],
        );
        let steps = Metrics::read(sandbox.path(format!("run-{index}"))).train;
        assert!(column(&steps, "grad_norm")[0] > 0.0, "{example}");
    }
}

#[test]
fn the_help_and_the_other_commands_know_the_trainers() {
    let sandbox = sandbox();
    assert_has(
        &ft(&sandbox, "dpo --help").stdout,
        &["learning_rate=1e-6", "beta=0.1", "--nodes"],
    );
    assert_has(
        &ft(&sandbox, "settings").stdout,
        &["Only for `dpo` and `kto`.", "`0.0001` for `reward`"],
    );
    assert_has(
        &ft(&sandbox, "completions fish").stdout,
        &["classify", "apo_zero_unpaired"],
    );
    let model = format!("model_name_or_path=llama {PAIRS}");
    let dry_run = ft(&sandbox, &format!("kto {model} --dry-run --devices 2")).stdout;
    assert_has(
        &dry_run,
        &["trainer: kto\n", "train_sampling_strategy: sequential\n"],
    );
    assert!(!dry_run.contains("discopop_tau"), "{dry_run}");
    assert_has(
        &ft(&sandbox, &format!("plan trainer=reward {model}")).stdout,
        &["Trainer        reward", "It fits"],
    );
}

#[test]
#[ignore = "needs helm"]
fn a_cluster_job_is_told_its_trainer() {
    let job =
        format!("dpo model_name_or_path=org/model {PAIRS} beta=0.3 output_dir=gs://bucket/run");
    let manifests = ft(&sandbox(), &format!("{job} --nodes 2 --image ft --dry-run")).stdout;
    assert_has(&manifests, &["kind: JobSet", "trainer: dpo", "beta: 0.3"]);
}
