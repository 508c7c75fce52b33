//! The recipes are inside the binary: they need neither the repository nor the network.

use std::fs;

use regex::Regex;
use serde_json::Value;

use crate::support::{Metrics, Sandbox, column, read_json, repository};
use crate::vision::tensors;

/// The name of each file in `recipes/`.
pub fn recipes() -> Vec<String> {
    let names: Vec<_> = fs::read_dir(repository("recipes"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter_map(|file| file.strip_suffix(".yaml").map(str::to_owned))
        .collect();
    assert!(names.iter().any(|name| name == "quickstart"), "{names:?}");
    names
}

#[test]
fn every_recipe_is_listed() {
    let listing = Sandbox::offline().ft(["recipe"]).succeeds().stdout;
    for name in recipes() {
        assert!(
            listing.split_whitespace().any(|word| word == name),
            "no {name} in:\n{listing}"
        );
    }
}

#[test]
fn every_recipe_trains_offline_from_an_empty_folder_with_debug() {
    train_each_with_debug("");
}

#[test]
fn every_recipe_trains_on_two_ranks_with_debug() {
    train_each_with_debug("--devices 2 max_steps=4");
}

#[test]
#[cfg(feature = "pjrt")]
#[ignore = "needs XLA's CPU plugin at $PJRT_LIBRARY_PATH"]
fn every_recipe_trains_through_pjrt_with_debug() {
    train_each_with_debug("backend=pjrt --devices 2 max_steps=4");
}

fn train_each_with_debug(more: &str) {
    for name in recipes() {
        let sandbox = Sandbox::offline();
        let line = format!("recipe {name} --debug output_dir=run logging_steps=1 {more}");
        sandbox.ft(line.split_whitespace()).succeeds();

        let steps = Metrics::read(sandbox.path("run")).train;
        assert!(steps.len() > 1, "{name} logged {steps:?}");
        // GRPO's loss has either sign, since advantages cancel within each group.
        let measure = if name.contains("grpo") {
            "reward"
        } else {
            "loss"
        };
        for key in [measure, "grad_norm"] {
            let values = column(&steps, key);
            assert!(
                values.iter().all(|&value| value > 0.0),
                "{name}: {key} {values:?}"
            );
        }
        let saved = |file| sandbox.path("run").join(file).exists();
        assert!(
            saved("adapter_model.safetensors") || saved("model.safetensors"),
            "{name} saved no weights"
        );
    }
}

#[test]
fn gemma_lora_runs_on_every_gemma_4_by_changing_only_the_model() {
    let sandbox = Sandbox::offline().with_models();
    for model in ["gemma4", "gemma4_text", "gemma4_unified"] {
        let line = format!("recipe gemma-lora model_name_or_path={model}");
        let printed = sandbox.ft(line.split(' ')).succeeds();
        let printed = printed.stdout + &printed.stderr;
        assert!(printed.contains("sore throat"), "{printed}");

        let run = sandbox.path("runs/gemma-lora");
        assert_eq!(Metrics::read(&run).train.len(), 12);
        let adapter = tensors(run.join("adapter_model.safetensors"));
        assert!(!adapter.is_empty());
        for (name, values) in adapter {
            let has_moved = values.iter().any(|&value| value != 0.0);
            assert!(
                has_moved || name.contains("vision_tower"),
                "{model}: {name}"
            );
        }
        fs::remove_dir_all(run).unwrap();
    }
}

#[test]
#[ignore = "needs the Hub"]
fn vqa_quickstart_teaches_the_real_smolvlm() {
    let sandbox = Sandbox::online();
    let printed = sandbox.ft(["recipe", "vqa-quickstart"]).succeeds().stdout;
    println!("{printed}");
    let pattern = Regex::new(r"\((\d+)/24\) before, .*\((\d+)/24\) after").unwrap();
    let found = pattern.captures(&printed).expect(&printed);
    let [before, after] = [1, 2].map(|group| found[group].parse::<u32>().unwrap());
    // A model that does not look at the images gets at most 7 right.
    assert!(before <= 7 && after >= 18, "{printed}");
}

/// Runs a recipe on its real model, and returns its folder's first and last evaluation.
fn first_and_last_evaluation(sandbox: &Sandbox, recipe: &str) -> [Value; 2] {
    let printed = sandbox.ft(["recipe", recipe, "output_dir=run"]).succeeds();
    println!("{}", printed.stdout);
    let rows = Metrics::read(sandbox.path("run")).eval;
    [rows[0].clone(), rows[rows.len() - 1].clone()]
}

#[test]
#[ignore = "needs the Hub"]
fn dpo_quickstart_teaches_the_real_smollm2() {
    let sandbox = Sandbox::online();
    let rows = first_and_last_evaluation(&sandbox, "dpo-quickstart");
    let [accuracy, chosen, rejected] = ["rewards/accuracies", "logps/chosen", "logps/rejected"]
        .map(|name| column(&rows, &format!("eval_{name}")));
    assert!(accuracy[0] <= 0.6 && accuracy[1] >= 0.9, "{accuracy:?}");
    assert!(chosen[1] > chosen[0] && rejected[1] < rejected[0]);
    let record = read_json(sandbox.path("run/report.json"));
    let samples = record["samples"].as_array().unwrap();
    assert_eq!(samples.len(), 2);
    for sample in samples {
        let offers = |when: &str| sample[when]["text"].as_str().unwrap().contains("I will");
        assert!(!offers("before") && offers("latest"), "{sample}");
    }
}

#[test]
#[ignore = "needs the Hub"]
fn grpo_quickstart_teaches_the_real_smollm2() {
    let sandbox = Sandbox::online();
    let rows = first_and_last_evaluation(&sandbox, "grpo-quickstart");
    let [right, length] = ["rewards/numeric_answer/mean", "completions/mean_length"]
        .map(|name| column(&rows, &format!("eval_{name}")));
    assert!(right[0] <= 0.2 && right[1] >= 0.5, "{right:?}");
    assert!(length[0] >= 16.0 && length[1] <= 13.0, "{length:?}");
    let record = read_json(sandbox.path("run/report.json"));
    let samples = record["samples"].as_array().unwrap();
    assert_eq!(samples.len(), 2);
    for sample in samples {
        let length = |when: &str| sample[when]["text"].as_str().unwrap().len();
        assert!(length("latest") < length("before"), "{sample}");
    }
}

#[test]
#[ignore = "needs the Hub"]
fn classify_quickstart_teaches_the_real_smollm2() {
    let rows = first_and_last_evaluation(&Sandbox::online(), "classify-quickstart");
    let accuracy = column(&rows, "eval_accuracy");
    // The four topics are equally common, so guessing gets a quarter right.
    assert!(accuracy[0] <= 0.5 && accuracy[1] >= 0.85, "{accuracy:?}");
}
