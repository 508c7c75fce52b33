//! `backend=pjrt`. The ignored tests need XLA's CPU plugin at `PJRT_LIBRARY_PATH`, and one needs its
//! CUDA plugin at `FT_TEST_CUDA_PLUGIN`. `scripts/install-pjrt` installs both.

use std::{collections::HashMap, env, path::PathBuf, process::Command, time::Instant};

use candle_core::DType;
use ft_models::{Decoder, DecoderConfig, nn::Method};
use serde_json::{Value, json};

use crate::support::{
    Metrics, QUICK_TO_COMPILE, Sandbox, column, json_lines, read_json, read_text, run,
    tests_every_mesh,
};

/// Each family's fixture, with a case that trains it in full.
const FAMILIES: [(&str, &str); 9] = [
    ("gemma", "gemma_full"),
    ("gemma2", "gemma2_full"),
    ("gemma3_text", "gemma3_full"),
    ("llama", "llama_full"),
    ("qwen2", "qwen2_full"),
    ("qwen3", "qwen3_full"),
    ("paligemma", "paligemma2_full"),
    ("paligemma2", "paligemma2_full"),
    ("gemma3", "gemma3_vision_full"),
];
/// The sizes of the data, FSDP, context and tensor axes.
const MESHES: [[usize; 4]; 14] = [
    [1, 1, 1, 1],
    [2, 1, 1, 1],
    [4, 1, 1, 1],
    [8, 1, 1, 1],
    [1, 2, 1, 1],
    [1, 4, 1, 1],
    [1, 8, 1, 1],
    [1, 1, 4, 1],
    [1, 1, 1, 2],
    [1, 1, 1, 4],
    [1, 1, 1, 8],
    [2, 1, 2, 1],
    [1, 2, 2, 2],
    [2, 2, 1, 2],
];
const LORA: &str = "use_peft=true lora_r=3 lora_dropout=0.1 lora_target_modules=all-linear";
const COMPILED: &str = "XLA compiled";

/// An `ft` command with `backend=pjrt` and a compile cache inside the sandbox.
fn ft(sandbox: &Sandbox, arguments: &str) -> Command {
    let mut command = sandbox.command();
    command
        .args(arguments.split_whitespace())
        .args(["backend=pjrt", "compile_cache_dir=compiled"]);
    command
}

fn mesh_flags(axes @ [_, fsdp, context, tensor]: [usize; 4]) -> String {
    let devices: usize = axes.iter().product();
    format!(
        "--devices {devices} fsdp_parallelism={fsdp} context_parallelism={context} tensor_parallelism={tensor}"
    )
}

/// Enlarges a family's fixture, with random weights: enough layers to be compiled as a loop, and
/// enough heads for eight ranks.
fn enlarge(sandbox: &Sandbox, family: &str) {
    let mut config = read_json(sandbox.path(family).join("config.json"));
    let text = if config["text_config"].is_null() {
        &mut config
    } else {
        &mut config["text_config"]
    };
    for (key, size) in [
        ("num_hidden_layers", 4),
        ("hidden_size", 32),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 2),
    ] {
        text[key] = json!(size);
    }
    text.as_object_mut().unwrap().remove("layer_types");
    config["projection_dim"] = json!(32);
    sandbox.write(format!("{family}/config.json"), config.to_string());
    let decoder = Decoder::new(
        DecoderConfig::from_json(&config).unwrap(),
        &Method::Full,
        DType::F32,
    );
    let weights = (decoder.parameters.iter()).map(|p| (p.name.clone(), p.initial(1, 0.2).unwrap()));
    candle_core::safetensors::save(
        &HashMap::<_, _>::from_iter(weights),
        sandbox.path(family).join("model.safetensors"),
    )
    .unwrap();
}

#[track_caller]
fn assert_same_curve(sandbox: &Sandbox, found: &str, expected: &str) {
    assert_curve_within(sandbox, found, expected, |_| 1e-4);
}

/// `bound` gives the largest error that is allowed for an expected value.
#[track_caller]
fn assert_curve_within(sandbox: &Sandbox, found: &str, expected: &str, bound: fn(f64) -> f64) {
    let [ours, native] = [found, expected].map(|run| Metrics::read(sandbox.path(run)));
    assert!(native.train.len() > 2 && !native.eval.is_empty());
    let series = |run: &Metrics| {
        [
            column(&run.train, "loss"),
            column(&run.train, "grad_norm"),
            column(&run.eval, "eval_loss"),
        ]
        .concat()
    };
    let (ours, native) = (series(&ours), series(&native));
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= bound(*b);
    assert!(
        ours.len() == native.len() && ours.iter().zip(&native).all(is_close),
        "{found}:\n{ours:?}\n{native:?}"
    );
}

/// `FT_TEST_MESHES=all` runs every family on every mesh.
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn every_family_follows_the_native_curve_on_any_mesh() {
    let sample = [
        ("qwen3", true, [1, 1, 1, 1]),
        ("gemma2", false, [1, 4, 1, 1]),
        ("qwen2", false, [1, 2, 2, 2]),
        ("paligemma2", true, [2, 2, 1, 2]),
    ];
    let is_whole = tests_every_mesh();
    for (family, case) in FAMILIES {
        for is_lora in [true, false] {
            let meshes = MESHES
                .into_iter()
                .filter(|&mesh| is_whole || sample.contains(&(family, is_lora, mesh)));
            let sandbox = Sandbox::offline().with_models();
            enlarge(&sandbox, family);
            let method = if is_lora { LORA } else { "" };
            let train = format!(
                "train --config cases/{case}/config.yaml model_name_or_path={family} {method} max_steps=4 \
                 gradient_accumulation_steps=1 eval_strategy=steps eval_steps=4"
            );
            for axes @ [data, fsdp, context, tensor] in meshes {
                if !sandbox.path("native").exists() {
                    let native = "backend=cpu per_device_train_batch_size=8 output_dir=native";
                    sandbox
                        .ft(format!("{train} {native}").split_whitespace())
                        .succeeds();
                }
                let output = format!("{family}-lora-{is_lora}-{data}x{fsdp}x{context}x{tensor}");
                let is_sampled = sample.contains(&(family, is_lora, axes));
                let mesh = mesh_flags(axes);
                let rows = 8 / (data * fsdp);
                let arguments = format!(
                    "{train} {mesh} per_device_train_batch_size={rows} output_dir={output}"
                );
                let flags = (!is_sampled).then_some(("XLA_FLAGS", QUICK_TO_COMPILE));
                run(ft(&sandbox, &arguments).envs(flags)).succeeds();
                assert_same_curve(&sandbox, &output, "native");
            }
        }
    }
}

/// `FT_TEST_MESHES=all` runs every mesh.
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn bf16_stays_within_two_percent_of_one_device() {
    let sandbox = Sandbox::offline().with_models();
    enlarge(&sandbox, "gemma2");
    let train = "train --config cases/gemma2_full/config.yaml bf16=true max_steps=4 global_batch_size=8 \
                 eval_strategy=steps eval_steps=4";
    let native = format!("{train} backend=cpu output_dir=native");
    sandbox.ft(native.split_whitespace()).succeeds();
    for axes in MESHES
        .into_iter()
        .filter(|&axes| tests_every_mesh() || axes == [2, 1, 2, 1])
    {
        let output = axes.map(|size| size.to_string()).join("x");
        let arguments = format!("{train} {} output_dir={output}", mesh_flags(axes));
        run(ft(&sandbox, &arguments).env("XLA_FLAGS", QUICK_TO_COMPILE)).succeeds();
        assert_curve_within(&sandbox, &output, "native", |expected| 0.02 * expected);
    }
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_checkpoint_moves_between_backends() {
    let sandbox = Sandbox::offline().with_models();
    let train = "train --config cases/gemma_full/config.yaml lr_scheduler_type=constant \
                 save_strategy=steps save_steps=2 eval_strategy=steps eval_steps=6";
    let natively = |rest: &str| {
        sandbox
            .ft(format!("{train} {rest}").split_whitespace())
            .succeeds()
    };
    natively("max_steps=6 output_dir=unbroken");
    natively("max_steps=2 output_dir=moved eval_strategy=no");
    run(&mut ft(
        &sandbox,
        &format!(
            "{train} max_steps=4 output_dir=moved eval_strategy=no --devices 2 fsdp_parallelism=2"
        ),
    ))
    .succeeds();
    natively("max_steps=6 output_dir=moved");
    assert_same_curve(&sandbox, "moved", "unbroken");
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn greedy_text_matches_transformers() {
    let sandbox = Sandbox::offline().with_models();
    let rows = json_lines(&read_text(sandbox.path("continuations.jsonl")));
    let row = rows
        .iter()
        .find(|row| row["model"] == "gemma3_text")
        .unwrap();
    let raw = if row["raw"] == true { "--raw" } else { "" };
    let mut command = sandbox.command();
    command.args(["generate", "gemma3_text", row["prompt"].as_str().unwrap()]);
    let rest = format!(
        "--temperature 0 --max-new-tokens {} {raw} dtype=float32 bf16=false backend=pjrt compile_cache_dir=compiled",
        row["tokens"]
    );
    let printed = run(command.args(rest.split_whitespace())).succeeds();
    assert_eq!(printed.stdout.trim(), row["text"].as_str().unwrap().trim());
    assert!(printed.stderr.contains(COMPILED));
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_run_loads_what_was_compiled_ahead_of_time() {
    for recipe in ["llama-128b", "dclm"] {
        let sandbox = Sandbox::offline();
        let settings = format!(
            "{recipe} --debug fsdp_parallelism=2 tensor_parallelism=2 per_device_train_batch_size=2 \
             gradient_accumulation_steps=2 max_length=64 micro_batch_tokens=128 max_steps=2 \
             bf16=false eval_strategy=no sample_prompts=[]"
        );
        let quickly =
            |line: &str| run(ft(&sandbox, line).env("XLA_FLAGS", QUICK_TO_COMPILE)).succeeds();
        let plan = format!("plan --recipe {settings} compile_topology=v5e-4");
        let plan = quickly(&plan).stdout;
        assert!(plan.contains("4 virtual CPU devices"), "{plan}");
        let ahead = compiled_programs(&sandbox);
        quickly(&format!("recipe {settings} --devices 4"));
        assert_eq!((ahead, compiled_programs(&sandbox)), (6, 6), "{recipe}");
    }
}

/// Counts the programs in the compile cache. The log cannot be used, since any rank may compile and
/// only rank 0 logs.
fn compiled_programs(sandbox: &Sandbox) -> usize {
    sandbox.path("compiled").read_dir().unwrap().count()
}

/// Compiles the 125B recipe for two slices within a minute, and returns the plan's `compiled`
/// section.
fn compile_125b(configure: impl FnOnce(&mut Command)) -> Value {
    let sandbox = Sandbox::offline();
    let mut command = ft(
        &sandbox,
        "plan --json --recipe llama-128b compile_topology=v5e-256 compile_topology_num_slices=2",
    );
    configure(&mut command);
    let started = Instant::now();
    let plan: Value = serde_json::from_str(&run(&mut command).succeeds().stdout).unwrap();
    assert!(started.elapsed().as_secs() < 60, "{:?}", started.elapsed());

    // The optimiser step's arguments are the weights, two Adam moments and the gradients, each
    // 125,079,396,352 × 4 / 512 bytes per device. The first three are the state.
    let programs = plan["compiled"]["programs"].as_array().unwrap();
    let state = programs.last().unwrap()["argument_bytes"].as_f64().unwrap() * 0.75;
    assert!((2.93e9..2.95e9).contains(&state), "{state}");
    assert!(
        programs
            .iter()
            .all(|program| sandbox.path(program["saved"].as_str().unwrap()).is_file())
    );
    plan["compiled"].clone()
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn the_125b_model_compiles_for_512_virtual_devices() {
    let compiled = compile_125b(|_| {});
    assert!(
        compiled["compiled_for"]
            .as_str()
            .unwrap()
            .starts_with("512 virtual CPU devices")
    );
}

#[test]
#[ignore = "needs XLA's CUDA plugin"]
fn the_125b_model_compiles_for_a_topology_and_offloads() {
    let plugin = PathBuf::from(env::var_os("FT_TEST_CUDA_PLUGIN").unwrap());
    let tools = plugin.ancestors().nth(3).unwrap().join("nvidia/cuda_nvcc");
    let compiled = compile_125b(|command| {
        command.env("PJRT_LIBRARY_PATH", &plugin).env(
            "XLA_FLAGS",
            format!("--xla_gpu_cuda_data_dir={}", tools.display()),
        );
    });
    assert!(
        compiled["compiled_for"]
            .as_str()
            .unwrap()
            .contains("topology interface")
    );
    assert!(
        compiled["programs"][0]["host_bytes"].as_u64().unwrap() > 0,
        "{compiled}"
    );
}

#[test]
fn a_missing_plugin_is_named_with_its_remedy_and_not_retried() {
    let sandbox = Sandbox::offline();
    let with_plugin = |path: &str| {
        let ended = run(ft(&sandbox, "recipe quickstart --debug")
            .env("PJRT_LIBRARY_PATH", path)
            .env_remove("TPU_LIBRARY_PATH"));
        assert_eq!(ended.code, Some(2), "{}", ended.stderr);
        ended
    };
    with_plugin("").fails_with(&["needs a plugin", "TPU_LIBRARY_PATH", "xla-cpu-pjrt"]);
    with_plugin("absent.so").fails_with(&["absent.so", "PJRT_LIBRARY_PATH", "no such file"]);
    sandbox.write("text.so", "not a library");
    with_plugin("text.so").fails_with(&["cannot load the PJRT plugin text.so"]);
}
