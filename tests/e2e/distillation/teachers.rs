//! Which teachers are accepted, and what a run keeps of its teacher.

use std::fs;

use candle_core::{Device, Tensor, safetensors};
use serde_json::Value;

use super::sandbox;
use crate::preference::{assert_close, rows};
use crate::resuming::{assert_same, resumes, rewind, train};
use crate::support::{Metrics, Sandbox, column, read_json};

const TEACHER: &str = "teacher_model_name_or_path";

fn edit_json(sandbox: &Sandbox, path: &str, edit: impl FnOnce(&mut Value)) {
    let mut json = read_json(sandbox.path(path));
    edit(&mut json);
    sandbox.write(path, json.to_string());
}

fn edit_weights(sandbox: &Sandbox, model: &str, edit: impl Fn(&str, Tensor) -> Tensor) {
    let path = sandbox.path(model).join("model.safetensors");
    let tensors = safetensors::load(&path, &Device::Cpu).unwrap().into_iter();
    let edited = tensors.map(|(name, tensor)| (name.clone(), edit(&name, tensor)));
    safetensors::save(&edited.collect(), path).unwrap();
}

#[track_caller]
fn is_refused(sandbox: &Sandbox, settings: &str, words: &[&str]) {
    let ended = train(sandbox, "refused", settings);
    let code = ended.code;
    ended.fails_with(words);
    assert_eq!(code, Some(2), "{settings}");
}

/// None of these teachers has weights, so each is refused before any would be read.
#[test]
fn a_teacher_that_reads_tokens_otherwise_is_refused() {
    let sandbox = sandbox("reverse_kl");
    for name in ["swapped", "short", "narrow", "untokenized"] {
        sandbox.copy(sandbox.path("qwen3"), name);
        fs::remove_file(sandbox.path(name).join("model.safetensors")).unwrap();
    }
    edit_json(&sandbox, "swapped/tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["a"], vocabulary["e"]) = (vocabulary["e"].clone(), vocabulary["a"].clone());
    });
    edit_json(&sandbox, "short/config.json", |config| {
        config["max_position_embeddings"] = 12.into();
    });
    edit_json(&sandbox, "narrow/config.json", |config| {
        config["vocab_size"] = 300.into();
    });
    fs::remove_file(sandbox.path("untokenized/tokenizer.json")).unwrap();
    for (name, cause) in [
        ("swapped", "is \"e\", and the student's is \"a\""),
        ("short", "its context is 12 tokens"),
        ("narrow", "lacks the student's token 300"),
        ("untokenized", "tokenizer"),
        ("heads/qwen2_1", "score head"),
        ("scratch:llama", "no weights"),
        ("./missing", "missing"),
    ] {
        let named = format!("the teacher `{name}`");
        is_refused(&sandbox, &format!("{TEACHER}={name}"), &[&named, cause]);
    }
    let added = "additional_special_tokens=[<tool>]";
    is_refused(&sandbox, added, &["lacks the student's token", "<tool>"]);
}

#[test]
fn a_teacher_that_reads_images_otherwise_is_refused() {
    let sandbox = sandbox("images");
    let words = ["`smolvlm`", "pixel normalisation"];
    is_refused(&sandbox, &format!("{TEACHER}=smolvlm"), &words);

    sandbox.copy(sandbox.path("qwen3"), "blind");
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        sandbox.copy(sandbox.path("smolvlm").join(file), format!("blind/{file}"));
    }
    edit_json(&sandbox, "blind/config.json", |config| {
        config["vocab_size"] = 335.into();
    });
    is_refused(&sandbox, &format!("{TEACHER}=blind"), &["reads none"]);
}

#[test]
fn each_row_must_pick_one_of_several_teachers() {
    let sandbox = sandbox("several_teachers");
    let words = ["train.jsonl", "has no `teacher_id`"];
    is_refused(&sandbox, "dataset_name=data/prompts", &words);
    edit_json(&sandbox, "config.yaml", |config| {
        config[TEACHER].as_object_mut().unwrap().remove("c");
    });
    is_refused(&sandbox, "", &["train.jsonl", "\"c\"", "has only"]);
}

/// The padding would take most of the probability if it counted.
#[test]
fn rows_that_only_one_head_has_are_left_out() {
    let sandbox = sandbox("reverse_kl");
    train(&sandbox, "plain", "").succeeds();
    edit_json(&sandbox, "qwen3/config.json", |config| {
        config["vocab_size"] = 384.into();
    });
    edit_weights(&sandbox, "qwen3", |_, tensor| match tensor.dims() {
        [331, _] => {
            let padding = (tensor.narrow(0, 0, 53).unwrap() * 9.0).unwrap();
            Tensor::cat(&[tensor, padding], 0).unwrap()
        }
        _ => tensor,
    });
    let mut meshes = vec![""];
    meshes.extend(cfg!(target_os = "linux").then_some("--devices 2 tensor_parallelism=2"));
    for (index, mesh) in meshes.into_iter().enumerate() {
        let run = format!("padded-{index}");
        train(&sandbox, &run, mesh).succeeds();
        assert_close(mesh, &rows(&sandbox, &run), &rows(&sandbox, "plain"));
    }
}

#[test]
fn a_run_folder_teaches_and_a_model_has_nothing_to_learn_from_itself() {
    let sandbox = sandbox("reverse_kl");
    train(&sandbox, "first", "").succeeds();
    let own = format!("model_name_or_path=first {TEACHER}=first max_steps=1");
    train(&sandbox, "second", &own).succeeds();
    let step = Metrics::read(sandbox.path("second")).train;
    assert!(column(&step, "loss")[0].abs() < 1e-6 && column(&step, "grad_norm")[0] < 1e-4);
}

#[test]
fn a_run_resumes_exactly_and_only_with_its_teacher() {
    let (sandbox, settings) = (sandbox("reverse_kl"), "save_strategy=steps save_steps=1");
    train(&sandbox, "whole", settings).succeeds();
    for run in ["resumed", "refused"] {
        rewind(&sandbox, "whole", run, 2);
    }
    let other = format!("{settings} {TEACHER}=gemma2");
    is_refused(&sandbox, &other, &["another teacher"]);

    // A teacher is known by its contents, so it may move.
    sandbox.copy(sandbox.path("qwen3"), "moved");
    resumes(
        &sandbox,
        "resumed",
        &format!("{settings} {TEACHER}=moved"),
        2,
    );
    assert_same(&sandbox, "resumed", "whole");

    edit_weights(&sandbox, "qwen3", |name, tensor| match name {
        "model.norm.weight" => (tensor * 1.5).unwrap(),
        _ => tensor,
    });
    is_refused(&sandbox, settings, &["another teacher"]);
}

#[test]
fn a_teacher_that_gives_a_nan_is_named() {
    let sandbox = sandbox("reverse_kl");
    edit_weights(&sandbox, "qwen3", |name, tensor| match name {
        "model.norm.weight" => (tensor * f64::NAN).unwrap(),
        _ => tensor,
    });
    train(&sandbox, "run", "").fails_with(&["the teacher `qwen3`", "not finite"]);
}

#[test]
fn ft_eval_measures_the_divergence_that_training_logged() {
    let sandbox = sandbox("jsd");
    train(&sandbox, "run", "").succeeds();
    let logged = column(&Metrics::read(sandbox.path("run")).eval, "eval_loss")[0];
    let printed = sandbox.ft(["eval", "run", "--json"]).succeeds().stdout;
    let measured = serde_json::from_str::<Value>(&printed).unwrap()["eval_loss"].clone();
    let is_same = measured
        .as_f64()
        .is_some_and(|it| (it - logged).abs() < 1e-4);
    assert!(is_same, "{measured} is not {logged}");
}

/// Gemma 3's vocabulary has 2¹⁸ tokens, so one model's f32 logits would take 1 MiB for each row.
#[test]
fn a_plan_counts_the_teacher_and_no_logits_for_each_row() {
    let sandbox = Sandbox::offline();
    let memory = |settings: String| {
        let common = "plan --json model_name_or_path=google/gemma-3-270m dataset_name=org/prompts \
            use_peft=true max_length=128 remat_policy=full per_device_train_batch_size=64";
        let arguments = common.split_whitespace().chain(settings.split_whitespace());
        let plan: Value = serde_json::from_str(&sandbox.ft(arguments).succeeds().stdout).unwrap();
        ["weights", "activations"].map(|part| plan["memory_per_device"][part].as_u64().unwrap())
    };
    let distilled = |tokens: u64, device: &str| {
        memory(format!(
            "trainer=distillation {TEACHER}=google/gemma-3-1b-pt micro_batch_tokens={tokens} {device}"
        ))
    };
    for (device, tokens) in [
        ("max_memory=1TB", 2048),
        ("compile_topology=h100-8", 16_384),
    ] {
        let ([weights, few], [_, many]) =
            (distilled(tokens, device), distilled(2 * tokens, device));
        let teacher = weights - memory(device.into())[0];
        assert_eq!(teacher / 10_000_000, 200, "{device}: 1B weights in bf16");
        let per_row = many.saturating_sub(few) / tokens;
        assert!(per_row < (1 << 20) / 8, "{device}: {per_row}");
    }
}
