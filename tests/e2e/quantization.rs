//! int8, QLoRA, quantised checkpoints, the other optimisers and NEFTune, through the command line.

mod checkpoints;

use std::{collections::HashMap, fs, path::Path};

use ft::candle_core::{DType, Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::{
    resuming::{assert_same, resumes, rewind, sandbox, train},
    support::{Metrics, Sandbox, column, fixture, read_json},
};

type Tensors = HashMap<String, Tensor>;

const SHORT: &str = "max_steps=6 lora_target_modules=all-linear bf16=false learning_rate=0.001";

fn load(file: impl AsRef<Path>) -> Tensors {
    safetensors::load(file, &Device::Cpu).unwrap()
}

pub fn edit_weights(sandbox: &Sandbox, model: &str, edit: impl FnOnce(&mut Tensors)) {
    let file = sandbox.path(model).join("model.safetensors");
    let mut tensors = load(&file);
    edit(&mut tensors);
    safetensors::save(&tensors, file).unwrap();
}

/// Multiplies the first entry along an axis by `factor`, in each tensor whose name has one of these endings.
fn scale_first(tensors: &mut Tensors, endings: &[&str], axis: usize, factor: f64) {
    for (_, tensor) in tensors
        .iter_mut()
        .filter(|(name, _)| endings.iter().any(|it| name.ends_with(it)))
    {
        let (first, rest) = (
            tensor.narrow(axis, 0, 1).unwrap(),
            tensor.narrow(axis, 1, tensor.dims()[axis] - 1),
        );
        *tensor = Tensor::cat(&[(first * factor).unwrap(), rest.unwrap()], axis)
            .unwrap()
            .contiguous()
            .unwrap();
    }
}

fn relative_error(found: &Tensor, expected: &Tensor) -> f32 {
    let [found, expected] = [found, expected].map(|it| it.to_dtype(DType::F32).unwrap());
    let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    norm(&(found - &expected).unwrap()).unwrap() / norm(&expected).unwrap()
}

fn losses(sandbox: &Sandbox, run: &str) -> Vec<f64> {
    column(&Metrics::read(sandbox.path(run)).train, "loss")
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], within: f64) {
    let is_close = found.len() == expected.len()
        && found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a / b - 1.0).abs() < within);
    assert!(is_close, "{found:?}\n{expected:?}");
}

fn eval_loss(sandbox: &Sandbox, model: &str, settings: &str) -> f64 {
    let model = format!("model_name_or_path={model}");
    let args = [
        "eval",
        &model,
        "dataset_name=rows.jsonl",
        "bf16=false",
        "--all-rows",
        "--json",
    ];
    let printed = sandbox
        .ft(args.into_iter().chain(settings.split_whitespace()))
        .succeeds();
    serde_json::from_str::<Value>(&printed.stdout).unwrap()["eval_loss"]
        .as_f64()
        .unwrap()
}

/// A sandbox with a quantised checkpoint of `qwen3` in the folder `quantized`.
fn with_checkpoint(kind: &str) -> Sandbox {
    let sandbox = sandbox();
    sandbox.copy(fixture("models/qwen3"), "qwen3");
    sandbox.copy(fixture("models/qwen3"), "quantized");
    for name in ["config.json", "model.safetensors"] {
        let bytes = fs::read(fixture("models/quantized").join(kind).join(name)).unwrap();
        sandbox.write(Path::new("quantized").join(name), bytes);
    }
    sandbox
}

#[test]
fn int8_checks_itself_and_follows_the_unquantised_run() {
    let sandbox = sandbox();
    for (method, name) in [("use_peft=true", "lora"), ("use_peft=false", "full")] {
        train(&sandbox, name, &format!("{SHORT} {method}")).succeeds();
        for (index, more) in [
            "int8=true",
            "load_in_8bit=true --devices 2 tensor_parallelism=2",
            "int8=true --devices 2 context_parallelism=2",
        ]
        .iter()
        .enumerate()
        {
            let run = format!("{name}-{index}");
            let log = train(&sandbox, &run, &format!("{SHORT} {method} {more}"))
                .succeeds()
                .stderr;
            assert!(
                log.contains("Checked int8: the loss is") && !log.contains("quantise badly"),
                "{log}"
            );
            assert_close(&losses(&sandbox, &run), &losses(&sandbox, name), 0.01);
            assert_ne!(losses(&sandbox, &run), losses(&sandbox, name));
        }
    }
    assert_close(
        &[eval_loss(&sandbox, "lora-0", "int8=true")],
        &[eval_loss(&sandbox, "lora-0", "")],
        0.01,
    );
    let text = |more: &[&str]| {
        let args = [
            "generate",
            "lora-0",
            "the otters",
            "--temperature",
            "0",
            "--max-new-tokens",
            "1",
        ];
        sandbox.ft(args.iter().chain(more)).succeeds().stdout
    };
    assert_eq!(text(&["int8=true"]), text(&[]));
}

#[test]
fn int8_trains_a_model_that_reads_images() {
    let sandbox = Sandbox::offline().with_models();
    for case in ["paligemma2_lora", "gemma3_vision_full"] {
        sandbox
            .train(case, &["int8=true", &format!("output_dir={case}")])
            .succeeds();
        let expected = Metrics::read(fixture("models/cases").join(case));
        assert_close(
            &losses(&sandbox, case),
            &column(&expected.train, "loss"),
            0.01,
        );
    }
}

#[test]
fn every_int8_kernel_gives_the_same_run() {
    let sandbox = sandbox();
    train(&sandbox, "fastest", &format!("{SHORT} int8=true")).succeeds();
    train(
        &sandbox,
        "portable",
        &format!("{SHORT} int8=true int8_kernel=portable"),
    )
    .succeeds();
    assert_same(&sandbox, "portable", "fastest");
    train(&sandbox, "unknown", "int8=true int8_kernel=sse")
        .fails_with(&["int8_kernel=sse", "portable"]);
}

#[test]
fn a_layer_that_quantises_badly_stays_unquantised_after_resuming_too() {
    let sandbox = sandbox();
    // The rounding of one huge input, which the weights ignore, swamps the other inputs.
    edit_weights(&sandbox, "llama", |tensors| {
        scale_first(tensors, &["1.post_attention_layernorm.weight"], 0, 1e3);
        scale_first(
            tensors,
            &["1.mlp.gate_proj.weight", "1.mlp.up_proj.weight"],
            1,
            0.0,
        );
    });
    let settings = "max_steps=4 save_steps=2 int8=true";
    let log = train(&sandbox, "whole", settings).succeeds().stderr;
    let kept = "stay unquantised: model.layers.1.mlp.gate_proj.weight, model.layers.1.mlp.up_proj.weight\n";
    assert!(log.contains(kept), "{log}");
    rewind(&sandbox, "whole", "resumed", 2);
    resumes(&sandbox, "resumed", settings, 2);
    assert_same(&sandbox, "resumed", "whole");
}

#[test]
fn a_model_that_int8_changes_too_much_is_refused_and_then_trains_without_it() {
    let sandbox = sandbox();
    // No layer writes to the first channel, so the final norm magnifies nothing but their rounding.
    edit_weights(&sandbox, "llama", |tensors| {
        scale_first(
            tensors,
            &[
                "o_proj.weight",
                "o_proj.bias",
                "down_proj.weight",
                "down_proj.bias",
            ],
            0,
            0.0,
        );
        scale_first(tensors, &["embed_tokens.weight"], 1, 0.0);
        scale_first(tensors, &["model.norm.weight"], 0, 1e4);
    });
    train(&sandbox, "run", "max_steps=2 int8=true")
        .fails_with(&["int8 is too coarse", "remove int8=true"]);
    train(&sandbox, "run", "max_steps=2").succeeds();
}

#[test]
fn what_cannot_be_quantised_is_refused_by_name() {
    let sandbox = sandbox();
    for (settings, words) in [
        ("fp8=true", ["fp8=true needs", "int8=true"]),
        (
            "int8=true load_in_4bit=true",
            ["int8=true and load_in_4bit=true", "keep one"],
        ),
        ("load_in_4bit=true use_peft=false", ["NF4", "use_peft=true"]),
        (
            "load_in_4bit=true bnb_4bit_quant_type=int4",
            ["int4", "nf4"],
        ),
        (
            "load_in_4bit=true --devices 2 tensor_parallelism=2",
            ["odd number", "fsdp_parallelism"],
        ),
        (
            "use_dora=true lora_target_modules=lm_head",
            ["DoRA", "lm_head"],
        ),
        ("optim=muon optim_args=beta=1", ["beta=1", "momentum"]),
        ("optim=adafactor", ["adafactor", "adamw_8bit"]),
    ] {
        train(&sandbox, "refused", settings).fails_with(&words);
        _ = fs::remove_dir_all(sandbox.path("refused"));
    }
}

#[test]
fn each_technique_resumes_bit_for_bit_alone_and_sharded() {
    let sandbox = sandbox();
    let techniques = [
        "int8=true neftune_noise_alpha=5",
        "load_in_4bit=true use_bnb_nested_quant=true use_dora=true",
        "use_peft=false optim=muon",
        "use_peft=false optim=adamw_8bit int8=true",
    ];
    for (index, technique) in techniques.iter().enumerate() {
        for (devices, mesh) in [(1, ""), (4, "fsdp_parallelism=4")] {
            let settings =
                format!("max_steps=4 save_steps=2 {technique} --devices {devices} {mesh}");
            let [whole, resumed] =
                ["whole", "resumed"].map(|name| format!("{name}-{index}-{devices}"));
            train(&sandbox, &whole, &settings).succeeds();
            rewind(&sandbox, &whole, &resumed, 2);
            resumes(&sandbox, &resumed, &settings, 2);
            assert_same(&sandbox, &resumed, &whole);
        }
    }
}

#[test]
fn adamw_8bit_follows_adamw_and_resumes_on_another_mesh() {
    let sandbox = sandbox();
    let settings = "use_peft=false bf16=false learning_rate=0.003 max_steps=12 save_steps=4 global_batch_size=2";
    train(&sandbox, "f32", settings).succeeds();
    let settings = format!("{settings} optim=paged_adamw_8bit");
    train(
        &sandbox,
        "sharded",
        &format!("{settings} --devices 4 fsdp_parallelism=2 tensor_parallelism=2"),
    )
    .succeeds();
    assert_close(&losses(&sandbox, "sharded"), &losses(&sandbox, "f32"), 0.01);
    assert_ne!(losses(&sandbox, "sharded"), losses(&sandbox, "f32"));

    rewind(&sandbox, "sharded", "alone", 4);
    resumes(&sandbox, "alone", &settings, 4);
    assert_close(
        &losses(&sandbox, "alone"),
        &losses(&sandbox, "sharded"),
        1e-3,
    );
}

#[test]
fn neftune_changes_training_alone_and_not_by_how_the_batch_is_cut() {
    let sandbox = sandbox();
    let settings = "max_steps=2 learning_rate=0 lora_dropout=0 bf16=false per_device_train_batch_size=4 \
                    test_split_size=2 eval_strategy=steps";
    let runs = [
        ("plain", ""),
        ("noisy", "neftune_noise_alpha=15"),
        ("cut", "neftune_noise_alpha=15 micro_batch_tokens=1"),
    ];
    let [plain, noisy, cut] = runs.map(|(run, more)| {
        train(&sandbox, run, &format!("{settings} {more}")).succeeds();
        let metrics = Metrics::read(sandbox.path(run));
        (
            column(&metrics.train, "loss"),
            column(&metrics.eval, "eval_loss"),
        )
    });
    assert!((noisy.0[0] - plain.0[0]).abs() > 1e-3, "{noisy:?}");
    assert_eq!(noisy.1, plain.1);
    assert_close(&cut.0, &noisy.0, 1e-6);
}

#[test]
fn a_qlora_result_keeps_its_base_and_merges_into_it_or_into_the_original() {
    let sandbox = sandbox();
    sandbox.copy(fixture("models/qwen2"), "other");
    for (run, more) in [
        ("lora", "use_bnb_nested_quant=true"),
        ("dora", "use_dora=true bnb_4bit_quant_type=fp4"),
    ] {
        train(&sandbox, run, &format!("{SHORT} load_in_4bit=true {more}")).succeeds();
        let [trained, original] =
            ["", "load_in_4bit=false"].map(|settings| eval_loss(&sandbox, run, settings));
        assert!((trained - original).abs() > 1e-3, "{trained} {original}");

        let [seen, given] = ["seen", "given"].map(|name| format!("{run}-{name}"));
        let printed = sandbox.ft(["export", run, &seen]).succeeds().stdout;
        assert!(
            printed.contains("the weights that training saw"),
            "{printed}"
        );
        assert_close(&[eval_loss(&sandbox, &seen, "")], &[trained], 1e-5);
        let printed = sandbox
            .ft(["export", run, &given, "--base", "llama"])
            .succeeds()
            .stdout;
        assert!(
            printed.contains("merged into llama, in place of"),
            "{printed}"
        );
        assert_close(&[eval_loss(&sandbox, &given, "")], &[original], 1e-5);
    }
    (sandbox.ft(["export", "lora", "wrong", "--base", "other"]))
        .fails_with(&["--base", "another model"]);
    (sandbox.ft(["export", "lora-seen", "wrong", "--base", "llama"]))
        .fails_with(&["only an adapter"]);
}

#[test]
fn the_4_bit_type_may_change_on_resuming_only_while_it_is_unused() {
    let sandbox = sandbox();
    for (run, is_4_bit) in [("dense", false), ("qlora", true)] {
        let settings = format!("save_steps=2 load_in_4bit={is_4_bit}");
        train(&sandbox, run, &format!("{settings} max_steps=2")).succeeds();
        let changed = train(
            &sandbox,
            run,
            &format!("{settings} max_steps=3 bnb_4bit_quant_type=fp4"),
        );
        if is_4_bit {
            changed.fails_with(&["bnb_4bit_quant_type was nf4"]);
        } else {
            changed.succeeds();
        }
    }
}
