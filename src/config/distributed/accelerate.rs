//! Reads the file that `accelerate config` writes, or one of TRL's built-in configs.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::{
    deepspeed,
    field::Field,
    fsdp,
    implied::{Implied, OnConflict},
    parallelism,
};
use ft_config::value::SettingValue;

/// What each of TRL's configs says about the mesh. All of them also ask for [`BUILT_IN_COMMON`].
const BUILT_IN: [(&str, &str); 7] = [
    ("single_gpu", "distributed_type: 'NO'"),
    ("multi_gpu", "distributed_type: MULTI_GPU"),
    ("fsdp1", "distributed_type: FSDP"),
    ("fsdp2", "distributed_type: FSDP"),
    (
        "zero1",
        "distributed_type: DEEPSPEED, deepspeed_config: {zero_stage: 1}",
    ),
    (
        "zero2",
        "distributed_type: DEEPSPEED, deepspeed_config: {zero_stage: 2}",
    ),
    (
        "zero3",
        "distributed_type: DEEPSPEED, deepspeed_config: {zero_stage: 3}",
    ),
];
const BUILT_IN_COMMON: &str = "num_processes: 8, mixed_precision: bf16";

/// The file's keys. Those that [`read`] does not look at cannot change the result.
const KEYS: &str = "command_file commands compute_environment debug deepspeed_config distributed_type \
    downcast_bf16 dynamo_backend dynamo_config enable_cpu_affinity fp16 fp8_config fsdp_config gpu_ids \
    ipex_config machine_rank main_process_ip main_process_port main_training_function megatron_lm_config \
    mixed_precision mpirun_config num_machines num_processes parallelism_config rdzv_backend same_network \
    tpu_env tpu_name tpu_use_cluster tpu_use_sudo tpu_vm tpu_zone use_cpu";

/// Reads the config that `named` names. It fills in `devices_per_node` if the user has not given that.
pub(super) fn read(
    named: &Field,
    devices_per_node: &mut Option<usize>,
    implied: &mut Implied,
) -> Result<()> {
    let config = open(named)?;
    config.expect_only("", KEYS)?;
    read_precision(&config, implied)?;
    let in_file = read_devices(&config, implied)?;
    *devices_per_node = devices_per_node.or(in_file);

    let kind = config.at("distributed_type")?;
    match kind.word()?.as_str() {
        "" => bail!("{} is missing", kind.place),
        // accelerate then starts one process, whatever `num_processes` is.
        "no" => implied.add(&kind, "num_processes", 1, OnConflict::Refuse),
        "deepspeed" => deepspeed::read_section(&config.at("deepspeed_config")?, implied)?,
        "fsdp" => {
            let on = Field::new(kind.place, Value::Null);
            fsdp::read(&on, &config.at("fsdp_config")?, *devices_per_node, implied)?;
        }
        "multi_cpu" => implied.add(&kind, "use_cpu", true, OnConflict::Yield),
        "multi_gpu" | "xla" | "tpu" => {}
        _ => bail!(kind.refusal("Use NO, MULTI_GPU, MULTI_CPU, XLA, FSDP or DEEPSPEED")),
    }
    parallelism::read(&config.at("parallelism_config")?, implied)
}

/// As in TRL, a file wins over a built-in config of the same name.
fn open(named: &Field) -> Result<Field> {
    let path: PathBuf = named.parse()?.unwrap_or_default();
    if path.is_file() {
        return named.file(&path);
    }
    let Some((name, keys)) = BUILT_IN.iter().find(|(name, _)| path.as_os_str() == *name) else {
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        bail!(
            "{}: `{}` is neither a file nor one of {names}",
            named.place,
            path.display()
        );
    };
    let inline = format!("{{{keys}, {BUILT_IN_COMMON}}}");
    Ok(Field::new(
        format!("{}: {name}", named.place),
        inline.into(),
    ))
}

fn read_precision(config: &Field, implied: &mut Implied) -> Result<()> {
    let remedy = "Use mixed_precision: bf16";
    (["fp16", "downcast_bf16"].iter())
        .try_for_each(|name| config.at(name)?.refuse_if_on(remedy))?;
    let precision = config.at("mixed_precision")?;
    match precision.word()?.as_str() {
        "bf16" => implied.add(&precision, "bf16", true, OnConflict::Refuse),
        // In transformers, the run's own `bf16` then decides.
        _ if precision.is_off() => {}
        "fp8" => bail!(precision.refusal("Use bf16 here, and the setting fp8=true")),
        _ => bail!(precision.refusal("Use bf16")),
    }
    Ok(())
}

/// Returns the number of devices on each node, if the file gives it.
fn read_devices(config: &Field, implied: &mut Implied) -> Result<Option<usize>> {
    let environment = config.at("compute_environment")?;
    ensure!(
        ["", "local_machine"].contains(&environment.word()?.as_str()),
        environment.refusal("Use LOCAL_MACHINE")
    );
    let use_cpu = config.at("use_cpu")?;
    if use_cpu.parse()? == Some(true) {
        implied.add(&use_cpu, "use_cpu", true, OnConflict::Yield);
    }
    let ids = config.at("gpu_ids")?;
    let listed = Vec::<String>::parse(&ids.value).map(|ids| ids.join(","));
    let are_first = |ids: &str| {
        (0..)
            .zip(ids.split(','))
            .all(|(at, id)| id.trim().parse() == Ok(at))
    };
    ensure!(
        listed.is_ok_and(|ids| ["", "all"].contains(&ids.as_str()) || are_first(&ids)),
        ids.refusal("Remove it, and set CUDA_VISIBLE_DEVICES")
    );
    (config.at("machine_rank")?).refuse_if_on("Remove it, and set FT_NODE_RANK on each node")?;

    let machines = config.at("num_machines")?;
    let nodes = machines.count()?.unwrap_or(1);
    if nodes > 1 {
        log::warn!(
            "{} starts no nodes. They come from --nodes {nodes} or a launcher, and their address from FT_COORDINATOR",
            machines.place
        );
    }
    let processes = config.at("num_processes")?;
    // -1 leaves the number to the command line.
    if processes.value == "-1" {
        return Ok(None);
    }
    let total = processes.count()?;
    total.inspect(|total| implied.add(&processes, "num_processes", total, OnConflict::Yield));
    Ok(total.map(|total| total.div_ceil(nodes)))
}
