//! Reads a DeepSpeed config, or accelerate's summary of one.

use anyhow::{Result, bail, ensure};

use super::{
    field::{Field, NO_OFFLOAD},
    implied::{Implied, OnConflict},
};

/// The keys of a DeepSpeed config. Those that [`read`] does not look at tune memory, speed or logging.
const KEYS: &str = "activation_checkpointing aio amp bf16 bfloat16 checkpoint comet comms_logger \
    communication_data_type compile csv_monitor data_types disable_allgather dump_state flops_profiler fp16 \
    gradient_accumulation_steps gradient_clipping gradient_predivide_factor memory_breakdown optimizer \
    prescale_gradients scheduler sparse_gradients steps_per_print tensor_parallel tensorboard \
    train_batch_size train_micro_batch_size_per_gpu wall_clock_breakdown wandb \
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization";

/// The keys of accelerate's `deepspeed_config`.
const SECTION_KEYS: &str = "deepspeed_config_file deepspeed_exclusion_filter deepspeed_hostfile \
    deepspeed_inclusion_filter deepspeed_moe_layer_cls_names deepspeed_multinode_launcher \
    gradient_accumulation_steps gradient_clipping offload_optimizer_device offload_optimizer_nvme_path \
    offload_param_device offload_param_nvme_path zero3_init_flag zero3_save_16bit_model zero_stage";

/// Reads the `deepspeed_config` of accelerate's file.
pub(super) fn read_section(section: &Field, implied: &mut Implied) -> Result<()> {
    section.expect_only("", SECTION_KEYS)?;
    for name in ["offload_optimizer_device", "offload_param_device"] {
        section.at(name)?.refuse_if_on(NO_OFFLOAD)?;
    }
    read_step(section, implied)?;
    match section.at("deepspeed_config_file")? {
        file if file.is_off() => read_stage(&section.at("zero_stage")?, implied),
        file => read(&file.inline_or_file()?, implied),
    }
}

/// Reads a DeepSpeed config. transformers requires its numbers to equal the run's own settings, unless
/// they are `auto`.
pub(super) fn read(config: &Field, implied: &mut Implied) -> Result<()> {
    config.expect_only("", KEYS)?;
    for name in ["fp16", "amp"] {
        config.at(name)?.at("enabled")?.refuse_if_on("Use bf16")?;
    }
    for name in ["bf16", "bfloat16"] {
        implied.copy(&config.at(name)?.at("enabled")?, "bf16")?;
    }
    read_step(config, implied)?;
    implied.copy(&config.at("train_batch_size")?, "global_batch_size")?;
    let rows = config.at("train_micro_batch_size_per_gpu")?;
    implied.copy(&rows, "per_device_train_batch_size")?;
    let tensor = config.at("tensor_parallel")?.at("autotp_size")?;
    if !tensor.is_off() {
        implied.copy(&tensor, "tensor_parallelism")?;
    }
    let scheduler = config.at("scheduler")?;
    ensure!(
        scheduler.is_off(),
        "{}: DeepSpeed's own schedules are not supported. Remove it, and set lr_scheduler_type",
        scheduler.place
    );
    read_optimizer(&config.at("optimizer")?, implied)?;
    read_zero(&config.at("zero_optimization")?, implied)
}

fn read_step(config: &Field, implied: &mut Implied) -> Result<()> {
    let steps = "gradient_accumulation_steps";
    implied.copy(&config.at(steps)?, steps)?;
    implied.copy(&config.at("gradient_clipping")?, "max_grad_norm")
}

fn read_zero(zero: &Field, implied: &mut Implied) -> Result<()> {
    for name in ["offload_optimizer", "offload_param"] {
        zero.at(name)?.at("device")?.refuse_if_on(NO_OFFLOAD)?;
    }
    for name in ["cpu_offload", "cpu_offload_param", "cpu_offload_params"] {
        zero.at(name)?.refuse_if_on(NO_OFFLOAD)?;
    }
    for name in [
        "zero_quantized_weights",
        "zero_quantized_nontrainable_weights",
        "zero_quantized_gradients",
        "zenflow",
    ] {
        (zero.at(name)?).refuse_if_on("It makes the update inexact: remove it")?;
    }
    let shards = zero.at("mics_shard_size")?;
    match shards.parse::<i64>()? {
        Some(1..) => implied.copy(&shards, "fsdp_parallelism"),
        _ => read_stage(&zero.at("stage")?, implied),
    }
}

/// Data parallelism shards the optimiser state and the reduced gradients, as stages 1 and 2 do.
fn read_stage(stage: &Field, implied: &mut Implied) -> Result<()> {
    let fsdp = match stage.parse::<usize>()? {
        None | Some(0..=2) => 1,
        Some(3) => -1,
        Some(_) => bail!(stage.refusal("ZeRO has the stages 0 to 3")),
    };
    implied.add(stage, "fsdp_parallelism", fsdp, OnConflict::Refuse);
    Ok(())
}

/// DeepSpeed's optimiser replaces the one that `optim` names, and a parameter that it leaves out has
/// DeepSpeed's default.
fn read_optimizer(optimizer: &Field, implied: &mut Implied) -> Result<()> {
    if optimizer.is_off() {
        return Ok(());
    }
    let (kind, params) = (optimizer.at("type")?, optimizer.at("params")?);
    let remedy = "Remove the optimizer section, and set `optim`";
    ensure!(
        ["adam", "adamw"].contains(&kind.word()?.as_str()),
        kind.refusal(remedy)
    );
    params.expect_only(
        "",
        "adam_w_mode betas bias_correction eps fused lr torch_adam weight_decay",
    )?;
    for name in ["adam_w_mode", "bias_correction"] {
        let switch = params.at(name)?;
        ensure!(switch.parse()? != Some(false), switch.refusal(remedy));
    }
    implied.add(&kind, "optim", "adamw_torch", OnConflict::Refuse);
    // transformers hands DeepSpeed all the parameters as one group.
    implied.add(optimizer, "weight_decay_skips", "[]", OnConflict::Refuse);

    let given_or = |name, default: &str| {
        let mut field = params.at(name)?;
        if field.value.is_null() {
            field = Field::new(format!("{} (by default)", field.place), default.into());
        }
        anyhow::Ok(field)
    };
    // With `torch_adam`, AdamW is PyTorch's, whose default differs.
    let decay = if params.at("torch_adam")?.is_off() {
        "0"
    } else {
        "0.01"
    };
    implied.copy(&given_or("lr", "1e-3")?, "learning_rate")?;
    implied.copy(&given_or("eps", "1e-8")?, "adam_epsilon")?;
    implied.copy(&given_or("weight_decay", decay)?, "weight_decay")?;
    let betas = given_or("betas", "[0.9, 0.999]")?;
    match betas.parse::<Vec<String>>()?.as_deref() {
        None => {}
        Some([first, second]) => {
            implied.add(&betas, "adam_beta1", first, OnConflict::Refuse);
            implied.add(&betas, "adam_beta2", second, OnConflict::Refuse);
        }
        Some(_) => bail!("{}: must be two numbers", betas.place),
    }
    Ok(())
}
