//! `ft plan`.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Metrics, Sandbox, run};

const LLAMA_125B: &str = "model_name_or_path=scratch:llama-2-base global_parameter_scale=128 \
    max_length=2048 per_device_train_batch_size=16";
const GEMMA_2B: &str = "model_name_or_path=google/gemma-2b max_length=2048";

/// An `ft` command whose environment hides every GPU and PJRT plugin.
pub fn without_accelerators(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.command();
    for name in [
        "PJRT_LIBRARY_PATH",
        "TPU_LIBRARY_PATH",
        "VIRTUAL_ENV",
        "CONDA_PREFIX",
    ] {
        command.env_remove(name);
    }
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn plan_by(mut ft: Command, settings: &str) -> Value {
    ft.args(["plan", "--json"])
        .args(settings.split_whitespace());
    serde_json::from_str(&run(&mut ft).succeeds().stdout).unwrap()
}

pub fn plan(sandbox: &Sandbox, settings: &str) -> Value {
    plan_by(without_accelerators(sandbox), settings)
}

fn number(plan: &Value, path: &str) -> f64 {
    (plan.pointer(path).and_then(Value::as_f64)).unwrap_or_else(|| panic!("no {path} in {plan}"))
}

fn state(plan: &Value) -> f64 {
    let parts = ["weights", "gradients", "optimizer"];
    parts
        .map(|part| number(plan, &format!("/memory_per_device/{part}")))
        .iter()
        .sum()
}

#[test]
fn a_125b_model_is_planned_for_two_slices_offline() {
    let mesh = "fsdp_parallelism=16 tensor_parallelism=16 remat_policy=qkv_proj_offloaded";
    let hardware = "compile_topology=v5e-256 compile_topology_num_slices=2";
    let plan = plan(
        &Sandbox::offline(),
        &format!("{LLAMA_125B} {mesh} {hardware}"),
    );
    let parameters = 125_079_396_352_u64;
    assert_eq!(plan["parameters"], parameters);
    assert_eq!(plan["trainable_parameters"], parameters);
    assert_eq!(
        plan["mesh"],
        json!({"data": 2, "fsdp": 16, "context": 1, "tensor": 16, "nodes": 2})
    );
    assert_eq!(
        (&plan["rows_per_step"], &plan["fits"]),
        (&json!(512), &json!(true))
    );

    let near = |found: f64, expected: f64| {
        assert!(
            (found / expected - 1.0).abs() < 0.002,
            "{found} is not {expected}"
        )
    };
    // FLOPs per token: 6 for each parameter outside the embedding, and for attention 12 × layers ×
    // (heads × head_dim) × the mean number of causal keys.
    let (parameters, tokens) = (parameters as f64, 512.0 * 2048.0);
    let attention = 12.0 * 64.0 * 16384.0 * 2049.0 / 2.0;
    near(
        number(&plan, "/flops_per_step"),
        tokens * (6.0 * (parameters - 32000.0 * 8192.0) + attention),
    );
    // Weights, gradients and moments are sharded over both slices. Each slice also holds the weights
    // in bf16, and sums the gradients in f32.
    near(
        state(&plan),
        16.0 * parameters / 512.0 + 6.0 * parameters / 256.0,
    );
    // Half of each FSDP shard crosses between the slices twice in bf16: as a gradient and as a weight.
    for part in ["data", "between_nodes"] {
        near(
            number(&plan, &format!("/collective_bytes_per_step/{part}")),
            2.0 * parameters / 256.0,
        );
    }
    assert!(number(&plan, "/micro_batches_per_step") <= 2.0, "{plan}");
    // `qkv_proj_offloaded` offloads each layer's queries, keys and values, and its share of the
    // attention's output, in bf16.
    let offloaded = 64.0 * (3.0 * 1024.0 + 512.0) * 2.0 * number(&plan, "/micro_batch_tokens");
    near(number(&plan, "/offloaded_per_device"), offloaded);

    let parts = plan["memory_per_device"].as_object().unwrap().values();
    let sum: f64 = parts.map(|bytes| bytes.as_f64().unwrap()).sum();
    assert_eq!(sum, 2.0 * number(&plan, "/memory_per_device/total"));
}

#[test]
fn paligemma_2_on_four_nodes_sends_under_half_of_an_all_reduce_between_them() {
    let plan = plan(
        &Sandbox::offline(),
        "--recipe paligemma2 compile_topology=a4 --nodes 4",
    );
    // A ring over the 32 GPUs would take each f32 gradient out of a node nearly twice.
    let all_reduce = 2.0 * 4.0 * number(&plan, "/parameters") * 31.0 / 32.0;
    let per_node = 8.0 * number(&plan, "/collective_bytes_per_step/between_nodes");
    assert!((0.3..0.5).contains(&(per_node / all_reduce)), "{plan}");
    assert!(
        number(&plan, "/memory_per_device/total") < 45.0 * f64::from(1 << 30),
        "{plan}"
    );
}

#[test]
fn fsdp_keeps_its_weights_gathered_only_if_they_fit() {
    let sandbox = Sandbox::offline();
    let plan = |hardware| {
        let settings = "fsdp_parallelism=-1 micro_batch_tokens=2048 per_device_train_batch_size=4";
        plan(
            &sandbox,
            &format!("{GEMMA_2B} {settings} compile_topology={hardware}"),
        )
    };
    let [kept, resharded] = ["h100-8", "l4-8"].map(plan);
    assert_eq!(
        [&kept, &resharded].map(|it| &it["reshard_after_forward"]),
        [false, true]
    );
    let sent = [kept, resharded].map(|it| number(&it, "/collective_bytes_per_step/fsdp"));
    assert!(sent[0] < 0.65 * sent[1], "{sent:?}");
}

#[test]
fn a_row_that_is_too_long_for_a_device_is_offered_context_parallelism() {
    let settings = "model_name_or_path=google/gemma-2b use_peft=true max_length=1048576 \
        per_device_train_batch_size=1 remat_policy=chunked compile_topology=h100-8";
    let plan = plan(&Sandbox::offline(), settings);
    let changes = plan["would_fit"].as_array().unwrap();
    assert!(
        changes
            .iter()
            .any(|it| it["change"] == "context_parallelism=2"),
        "{plan}"
    );
}

#[test]
fn the_mesh_is_the_settings_whatever_the_machine_has() {
    let sandbox = Sandbox::offline();
    let [alone, sharded, split] = ["", "fsdp_parallelism=4", "tensor_parallelism=8 --nodes 2"]
        .map(|mesh| plan(&sandbox, &format!("{GEMMA_2B} {mesh}")));
    assert_eq!(alone["parameters"], 2_506_172_416_u64);
    assert_eq!(
        [&alone, &sharded, &split].map(|plan| &plan["devices"]),
        [1, 4, 8]
    );
    assert_eq!(state(&alone), 4.0 * state(&sharded));
    assert_eq!(alone["flops_per_step"], split["flops_per_step"]);

    let refused = |settings: &str, words| {
        sandbox
            .ft(format!("plan {GEMMA_2B} {settings}").split_whitespace())
            .fails_with(words);
    };
    refused(
        "tensor_parallelism=3",
        &["tensor_parallelism=3", "8 query heads"],
    );
    refused(
        "compile_topology=h100-8 fsdp_parallelism=3",
        &["fsdp_parallelism=3", "8"],
    );
    refused(
        "compile_topology=h1000",
        &["compile_topology=h1000", "h100"],
    );
}

#[test]
fn a_backend_that_cannot_run_here_is_planned_for_all_the_same() {
    let sandbox = Sandbox::offline();
    let job = "model_name_or_path=debug:llama fsdp_parallelism=-1";
    for (settings, hardware, devices, words) in [
        ("preset=v5e-8", "TPU v5e", 8, "ft's estimate, not XLA's"),
        ("preset=tpu", "TPU v5e", 1, "compile_topology=v5e"),
        ("preset=gpu --devices 4", "H100", 4, "compile_topology=h100"),
    ] {
        let plan = plan(&sandbox, &format!("{job} {settings}"));
        assert_eq!(plan["hardware"], hardware);
        assert_eq!(plan["devices"], devices);
        assert!(plan["note"].as_str().unwrap().contains(words), "{plan}");
    }
    let named = plan(&sandbox, &format!("{job} preset=gpu compile_topology=a4"));
    assert_eq!(
        (&named["hardware"], &named["note"]),
        (&json!("B200"), &Value::Null)
    );
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn xlas_figures_are_given_even_if_its_programs_cannot_be_kept() {
    let sandbox = Sandbox::offline();
    sandbox.write("file", "");
    let job = "model_name_or_path=debug:llama max_length=16 backend=pjrt compile_topology=v5e-1";
    let plan = plan_by(
        sandbox.command(),
        &format!("{job} compile_cache_dir=file/xla"),
    );
    assert!(number(&plan, "/compiled/programs/0/argument_bytes") > 0.0);
    assert_eq!(plan["compiled"]["programs"][0]["saved"], Value::Null);
}

#[test]
fn the_launcher_keys_of_trl_count_the_devices() {
    let sandbox = Sandbox::offline();
    for (words, devices) in [
        ("--nproc_per_node 4", 4),
        ("num_processes=2", 2),
        ("num_processes=8 --nodes 2", 8),
        ("nproc_per_node=2 --nodes 2", 4),
        ("num_processes=1 compile_topology=h100-8", 8),
        ("num_processes=2 --devices 3", 3),
    ] {
        let planned = plan(&sandbox, &format!("{GEMMA_2B} {words}"));
        assert_eq!(planned["devices"], devices, "{words}");
    }
}

#[test]
fn suggested_changes_make_the_job_fit_in_memory() {
    let sandbox = Sandbox::offline();
    let job = format!("{GEMMA_2B} compile_topology=l4-8");
    let too_large = plan(&sandbox, &job);
    assert_eq!(too_large["fits"], false);
    let remedies = too_large["would_fit"].as_array().unwrap();
    let changes = Vec::from_iter(
        remedies
            .iter()
            .map(|remedy| remedy["change"].as_str().unwrap()),
    );
    assert_eq!(changes[..2], ["fsdp_parallelism=8", "use_peft=true"]);
    for (change, remedy) in changes[..2].iter().zip(remedies) {
        let changed = plan(&sandbox, &format!("{job} {change}"));
        assert_eq!(changed["fits"], true);
        assert_eq!(
            changed["memory_per_device"]["total"],
            remedy["memory_per_device"]
        );
    }
    let text = sandbox
        .ft(format!("plan {job}").split_whitespace())
        .succeeds()
        .stdout;
    for words in [
        "does not fit",
        "use_peft=true",
        "estimate",
        "taken to be 2,048",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_named_gpu_is_planned_with_its_kernels_scratch_memory() {
    let sandbox = Sandbox::offline();
    let activations = |hardware: &str| {
        let job = format!("{GEMMA_2B} use_peft=true remat_policy=full micro_batch_tokens=2048");
        let plan = plan(&sandbox, &format!("{job} compile_topology={hardware}"));
        number(&plan, "/memory_per_device/activations")
    };
    // The GPU's extra scratch memory is one chunk of f32 logits and their bf16 gradients.
    let logits = 2048.0 * 256_000.0 * 6.0;
    let more = activations("h100") - activations("v6e");
    assert!((0.95..1.2).contains(&(more / logits)), "{more}");
}

#[test]
fn training_makes_the_same_plan_from_the_same_data() {
    let sandbox = Sandbox::offline().with_models();
    for case in ["llama_lora", "paligemma2_full"] {
        let plan = plan_by(
            sandbox.command(),
            &format!("--config cases/{case}/config.yaml"),
        );
        assert_eq!(plan["data_was_read"], true);
        let log = sandbox
            .train(case, &["max_steps=1", &format!("output_dir={case}")])
            .succeeds()
            .stderr;
        let size = |path| bytesize::ByteSize(number(&plan, path) as u64);
        for words in [
            format!("up to {} tokens", plan["micro_batch_tokens"]),
            format!("Memory: {}", size("/memory_per_device/total")),
            format!("activations {}", size("/memory_per_device/activations")),
        ] {
            assert!(log.contains(&words), "no `{words}` in {log}");
        }
    }
}

#[test]
#[ignore = "downloads SmolLM2 from the Hub"]
fn peak_memory_is_within_a_tenth_of_the_plan() {
    let sandbox = Sandbox::online();
    sandbox.write(
        "rows.jsonl",
        format!("{{\"input_ids\": {:?}}}\n", [9; 256]).repeat(4),
    );
    let job = "model_name_or_path=HuggingFaceTB/SmolLM2-135M dataset_name=rows.jsonl use_peft=true \
        lora_target_modules=all-linear per_device_train_batch_size=2 max_steps=2 logging_steps=1";
    let planned = number(&plan_by(sandbox.command(), job), "/memory_per_device/total");
    sandbox
        .ft(format!("train {job} output_dir=run").split_whitespace())
        .succeeds();
    let measured = number(&Metrics::read(sandbox.path("run")).train[1], "/peak_memory");
    assert!(
        (measured / planned - 1.0).abs() < 0.1,
        "{measured} against {planned}"
    );
}

/// Llama 3.1 8B, whose config is gated.
fn llama_8b(sandbox: &Sandbox) -> &'static str {
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 1 << 20, "torch_dtype": "bfloat16",
    });
    sandbox.write("llama-8b/config.json", config.to_string());
    "model_name_or_path=llama-8b use_peft=true lora_target_modules=all-linear per_device_train_batch_size=1"
}

#[test]
fn qlora_fits_very_long_rows_by_chunking_and_offloading() {
    let sandbox = Sandbox::offline();
    let model = llama_8b(&sandbox);
    for (gpu, length) in [("h100", 500_000), ("rtx4090", 128_000)] {
        let plan = plan(
            &sandbox,
            &format!("{model} load_in_4bit=true compile_topology={gpu}-1 max_length={length}"),
        );
        assert_eq!(
            (&plan["fits"], &plan["remat_policy"]),
            (&true.into(), &"offloaded".into()),
            "{plan}"
        );
    }
}

#[test]
fn fewer_bits_are_among_the_remedies() {
    let sandbox = Sandbox::offline();
    let settings = format!(
        "{} compile_topology=h100-1 max_memory=14GiB max_length=256",
        llama_8b(&sandbox)
    );
    let remedies = plan(&sandbox, &settings)["would_fit"].to_string();
    assert!(
        remedies.contains("\"int8=true") && remedies.contains("\"load_in_4bit=true"),
        "{remedies}"
    );
}

#[test]
fn a_preference_trainers_plan_counts_its_pairs_and_forward_passes() {
    let sandbox = Sandbox::offline();
    let common =
        format!("{GEMMA_2B} compile_topology=h100-8 fsdp_parallelism=8 micro_batch_tokens=1");
    let of = |settings: &str| plan(&sandbox, &format!("{common} {settings}"));
    let near = |plan: &Value, path: &str, expected: f64| {
        let found = number(plan, path);
        assert!(
            (found / expected - 1.0).abs() < 0.01,
            "{path}: {found} is not {expected}"
        );
    };
    // In full fine-tuning a forward pass takes a third of the FLOPs of both passes.
    let sft = of("");
    let forward = number(&sft, "/flops_per_step") / 3.0;
    for (trainer, examples, in_step, reference) in [("dpo", 2, 6.0, 2.0), ("kto", 1, 4.0, 2.0)] {
        let plan = of(&format!("trainer={trainer}"));
        assert_eq!(plan["micro_batch_tokens"], 2048 * examples);
        assert_eq!(plan["reference"]["is_precomputed"], true);
        near(&plan, "/flops_per_step", in_step * forward);
        near(&plan, "/reference/flops", reference * forward);
    }
    // With LoRA, the reference model's pass is in the step, and gathers the weights a third time.
    let [sft, dpo] = ["sft", "dpo"].map(|it| {
        of(&format!(
            "trainer={it} use_peft=true reshard_after_forward=true"
        ))
    });
    near(
        &dpo,
        "/flops_per_step",
        2.0 * (number(&sft, "/flops_per_step") + forward),
    );
    let sent = "/collective_bytes_per_step/fsdp";
    assert!(number(&dpo, sent) > 1.3 * number(&sft, sent));
    assert!(number(&dpo, "/estimated_step_time") > number(&dpo, "/reference/estimated_time"));
    // A score head has next to no FLOPs, where the LM head has 2,048 by 256,000 weights.
    let (reward, head) = (of("trainer=reward"), 6.0 * 2048.0 * 256_000.0);
    let tokens = number(&reward, "/tokens_per_step");
    near(&reward, "/flops_per_step", 6.0 * forward - head * tokens);
    assert!(reward.get("reference").is_none());
}

#[test]
fn a_pairs_prompt_is_planned_once() {
    let sandbox = Sandbox::offline().with_models();
    let prompt = "one two three four five six seven eight nine ten ".repeat(2);
    let pair = json!({"prompt": prompt, "chosen": "yes", "rejected": "no"});
    sandbox.write("pairs.jsonl", format!("{pair}\n"));
    let settings = "trainer=dpo model_name_or_path=llama dataset_name=pairs.jsonl \
        per_device_train_batch_size=1 micro_batch_tokens=1";
    let plan = plan(&sandbox, settings);
    let [tokens, shared, budget] = [
        "/tokens_per_step",
        "/shared_tokens_per_step",
        "/micro_batch_tokens",
    ]
    .map(|it| number(&plan, it));
    assert!(shared > 0.4 * tokens && shared < 0.5 * tokens, "{plan}");
    assert_eq!(budget, tokens - shared);
}
