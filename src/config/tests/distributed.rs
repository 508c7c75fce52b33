//! The configs of accelerate, DeepSpeed and FSDP.

use std::fs;

use serde_json::{Map, Value};

use super::*;

/// Resolves `key=FILE` and further words, for a file with this text.
fn with_file(key: &str, text: &str, words: &[&str]) -> Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("other.yaml");
    fs::write(&path, text).unwrap();
    resolve(
        "",
        &[&[&*format!("{key}={}", path.display())], words].concat(),
    )
}

#[test]
fn a_built_in_name_means_what_the_file_of_trl_does() {
    let files = include_str!("../../../tests/fixtures/trl_accelerate_configs.json");
    let files: Map<String, Value> = serde_json::from_str(files).unwrap();
    assert!(!files.is_empty());
    for (name, file) in files {
        let meant = match name.as_str() {
            "single_gpu" => "num_processes=1",
            "zero3" | "fsdp1" | "fsdp2" => "num_processes=8 fsdp_parallelism=-1",
            _ => "num_processes=8",
        };
        let meant = from_words(&format!("{meant} bf16=true"));
        let from_trl = with_file("accelerate_config", &file.to_string(), &[]);
        assert_eq!(from_trl.unwrap(), meant, "{name}");
        assert_eq!(from_words(&format!("--accelerate_config {name}")), meant);
    }
}

#[test]
fn each_config_maps_to_the_settings_that_mean_the_same() {
    for (file, meant) in [
        ("fsdp: full_shard auto_wrap", "fsdp_parallelism=-1"),
        ("fsdp: true", "fsdp_parallelism=-1"),
        ("fsdp: [no_shard]\nfsdp_config: {version: 1}", "seed=42"),
        ("fsdp: ''\nfsdp_config: absent.json", "seed=42"),
        (
            "fsdp: true\nfsdp_config: {reshard_after_forward: false}",
            "fsdp_parallelism=-1 reshard_after_forward=false",
        ),
        (
            "fsdp: hybrid_shard\nnproc_per_node: 4",
            "fsdp_parallelism=4 nproc_per_node=4",
        ),
        (
            "fsdp: true\nfsdp_config: {fsdp_activation_checkpointing: true}\ngradient_checkpointing: false",
            "fsdp_parallelism=-1 gradient_checkpointing=true",
        ),
        ("deepspeed: {zero_optimization: {stage: 2}}", "seed=42"),
        (
            "deepspeed: {zero_optimization: {stage: 3, offload_param: {device: none}}, bf16: {enabled: auto}}",
            "fsdp_parallelism=-1",
        ),
        (
            "deepspeed: {gradient_clipping: 0.5, train_batch_size: 64, gradient_accumulation_steps: auto}",
            "max_grad_norm=0.5 global_batch_size=64",
        ),
        (
            "deepspeed: {optimizer: {type: AdamW, params: {lr: auto, betas: [0.8, 0.9], weight_decay: 0.1}}}",
            "adam_beta1=0.8 adam_beta2=0.9 weight_decay=0.1 weight_decay_skips=[]",
        ),
        (
            "fsdp: true\nparallelism_config: {dp_replicate_size: 2, dp_shard_size: 4, tp_size: 2, cp_size: 2}",
            "num_processes=32 fsdp_parallelism=4 tensor_parallelism=2 context_parallelism=2",
        ),
        (
            "accelerate_config: zero3\nparallelism_config: {sp_size: 2}",
            "num_processes=8 bf16=true fsdp_parallelism=-1 context_parallelism=2",
        ),
        (
            "accelerate_config: multi_gpu\nnproc_per_node: 2\nfsdp_parallelism: 2",
            "bf16=true nproc_per_node=2 fsdp_parallelism=2",
        ),
    ] {
        assert_eq!(from_file(file), from_words(meant), "{file}");
    }
    let unset = resolve("accelerate_config: zero3", &["accelerate_config=null"]);
    assert_eq!(unset.unwrap(), from_file(""));
}

#[test]
fn the_file_of_accelerate_gives_the_mesh_of_several_nodes() {
    for (keys, meant) in [
        (
            "fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}",
            "fsdp_parallelism=8",
        ),
        (
            "parallelism_config: {parallelism_config_dp_shard_size: 4, parallelism_config_cp_size: 4}",
            "fsdp_parallelism=4 context_parallelism=4",
        ),
    ] {
        let file = format!(
            "distributed_type: FSDP\nnum_machines: 2\nnum_processes: 16\ngpu_ids: 0,1,2\nmixed_precision: 'no'\n{keys}"
        );
        assert_eq!(
            with_file("accelerate_config", &file, &[]).unwrap(),
            from_words(&format!("num_processes=16 {meant}"))
        );
    }
}

#[test]
fn the_devices_flag_says_how_large_a_node_is() {
    let on_two = |words: &str| {
        let words = format!("model_name_or_path=model dataset_name=data {words}");
        Sources::for_devices(Some(2))
            .overrides(words.split(' '))?
            .resolve()
    };
    assert_eq!(
        on_two("fsdp=hybrid_shard").unwrap(),
        from_words("fsdp_parallelism=2")
    );
    assert_eq!(
        on_two("accelerate_config=multi_gpu").unwrap(),
        from_words("bf16=true")
    );
    assert_refused(
        on_two("accelerate_config=single_gpu"),
        "means num_processes=1, but each node is given 2",
    );
}

#[test]
fn the_saved_settings_need_no_file() {
    let file = r#"{"zero_optimization": {"stage": 3}, "gradient_clipping": 2.0}"#;
    let settings = with_file("deepspeed", file, &[]).unwrap();
    assert_eq!(settings.fsdp_parallelism, -1);
    assert_eq!(from_file(&settings.to_yaml().unwrap()), settings);
}

#[test]
fn a_conflict_names_both_sides() {
    for (file, expected) in [
        (
            "accelerate_config: zero3\nfsdp_parallelism: 2",
            "zero3: deepspeed_config: zero_stage means fsdp_parallelism=-1, but run.yaml:2 has fsdp_parallelism=2",
        ),
        (
            "accelerate_config: fsdp2\nbf16: false",
            "mixed_precision means bf16=true, but run.yaml:2",
        ),
        (
            "accelerate_config: zero2\nfsdp: true",
            "run.yaml:2: fsdp means fsdp_parallelism=-1, but run.yaml:1",
        ),
        (
            "deepspeed: {gradient_accumulation_steps: 2}\ngradient_accumulation_steps: 4",
            "means gradient_accumulation_steps=2, but run.yaml:2",
        ),
        (
            "deepspeed: {optimizer: {type: AdamW}}\nlearning_rate: 1e-5",
            "lr (by default) means learning_rate=0.001",
        ),
        (
            "deepspeed: {train_batch_size: 64}\nper_device_train_batch_size: 4\nnum_processes: 8",
            "train_batch_size is 64, but run.yaml:2",
        ),
        (
            "parallelism_config: {tp_size: 2}\nnum_processes: 8",
            "means num_processes=2",
        ),
    ] {
        assert_refused(resolve(file, &[]), expected);
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (file, expected) in [
        (
            "fsdp: full_shard offload",
            "fsdp: `offload` is not supported",
        ),
        ("fsdp: full_shard ful_shard", "`ful_shard` is not supported"),
        ("fsdp: hybrid_shard", "set nproc_per_node"),
        (
            "fsdp: true\nfsdp_config: {cpu_offload: true}",
            "run.yaml:2: fsdp_config: cpu_offload",
        ),
        (
            "deepspeed: absent.json",
            "deepspeed: absent.json cannot be read",
        ),
        ("deepspeed: [1]", "must be a mapping"),
        (
            "deepspeed: {fp16: {enabled: true}}",
            "fp16: enabled: `true` is not supported",
        ),
        (
            "deepspeed: {scheduler: {type: WarmupLR}}",
            "set lr_scheduler_type",
        ),
        (
            "deepspeed: {optimizer: {type: Lamb}}",
            "`Lamb` is not supported",
        ),
        (
            "deepspeed: {zero_optimisation: {stage: 3}}",
            "did you mean `zero_optimization`?",
        ),
        (
            "deepspeed: {zero_optimization: {stage: 4}}",
            "stage: `4` is not supported",
        ),
        (
            "deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}",
            "offload_optimizer: device",
        ),
        (
            "deepspeed: {zero_optimization: {zero_quantized_gradients: true}}",
            "inexact",
        ),
        (
            "parallelism_config: {ep_size: 2}",
            "`ep_size` is not supported",
        ),
        (
            "parallelism_config: {tp_size: 0}",
            "tp_size: must be 1 or more",
        ),
        (
            "accelerate_config: zero4",
            "neither a file nor one of single_gpu",
        ),
    ] {
        assert_refused(resolve(file, &[]), expected);
    }
    for (line, expected) in [
        ("mixed_precision: fp16", "`fp16` is not supported"),
        ("gpu_ids: 2,3", "CUDA_VISIBLE_DEVICES"),
        ("machine_rank: 1", "FT_NODE_RANK"),
        ("num_proceses: 2", "did you mean `num_processes`?"),
        (
            "deepspeed_config: {offload_param_device: nvme}",
            "`nvme` is not supported",
        ),
    ] {
        let file = format!("distributed_type: DEEPSPEED\n{line}");
        assert_refused(with_file("accelerate_config", &file, &[]), expected);
    }
    assert_refused(with_file("accelerate_config", "", &[]), "no mapping");
    let megatron = with_file("accelerate_config", "distributed_type: MEGATRON_LM", &[]);
    assert_refused(megatron, "`MEGATRON_LM` is not supported");
}
