//! Reads the FSDP settings of transformers, or those of accelerate, which have the prefix `fsdp_`.

use anyhow::{Result, bail};

use super::{
    field::{Field, NO_OFFLOAD},
    implied::{Implied, OnConflict},
};

/// Reads `config`, and `switch`, which is true or lists options such as `full_shard auto_wrap`. The other
/// keys of `config` say how PyTorch wraps, loads and saves modules, which cannot change the result.
pub(super) fn read(
    switch: &Field,
    config: &Field,
    devices_per_node: Option<usize>,
    implied: &mut Implied,
) -> Result<()> {
    let at = |name| config.at_prefixed("fsdp_", name);
    for name in ["cpu_offload", "offload_params"] {
        at(name)?.refuse_if_on(NO_OFFLOAD)?;
    }
    at("xla_fsdp_settings")?.refuse_if_on("Remove it, and set `bf16`")?;
    for recomputes in [at("activation_checkpointing")?, at("xla_fsdp_grad_ckpt")?] {
        // Such a config usually turns transformers' own recomputation off, since FSDP's replaces it.
        if recomputes.parse()? == Some(true) {
            implied.add(
                &recomputes,
                "gradient_checkpointing",
                true,
                OnConflict::Replace,
            );
        }
    }

    let mut strategies = vec![at("sharding_strategy")?, at("reshard_after_forward")?];
    let options = switch.parse::<Vec<String>>()?.unwrap_or_default().join(" ");
    for option in options.split_whitespace() {
        let field = Field::new(switch.place.clone(), option.into());
        match option {
            "auto_wrap" => {}
            "offload" => bail!(field.refusal(NO_OFFLOAD)),
            _ => strategies.push(field),
        }
    }
    let default = Field::new(switch.place.clone(), "full_shard".into());
    let mut given = strategies.iter().filter(|strategy| strategy.is_set());
    let strategy = given.clone().next().unwrap_or(&default);
    given.try_for_each(|strategy| parse_strategy(strategy).map(drop))?;

    let (scope, reshards) = parse_strategy(strategy)?;
    let fsdp = match (scope, devices_per_node) {
        (Scope::Device, _) => 1,
        (Scope::Job, _) => -1,
        (Scope::Node, Some(devices)) => devices as i64,
        (Scope::Node, None) => bail!(
            "{}: hybrid sharding needs the number of devices on each node: give --devices, or set nproc_per_node",
            strategy.place
        ),
    };
    implied.add(strategy, "fsdp_parallelism", fsdp, OnConflict::Refuse);
    // Where PyTorch would reshard, the planner still keeps the weights gathered if they fit.
    if !reshards {
        implied.add(strategy, "reshard_after_forward", false, OnConflict::Refuse);
    }
    Ok(())
}

/// What holds one copy of the weights.
enum Scope {
    Device,
    Node,
    Job,
}

/// A strategy's scope, and whether it frees a gathered weight after use. FSDP 2 has a boolean for a
/// strategy, and old files of accelerate have a number.
fn parse_strategy(strategy: &Field) -> Result<(Scope, bool)> {
    Ok(match strategy.word()?.as_str() {
        "full_shard" => (Scope::Job, true),
        "shard_grad_op" | "2" => (Scope::Job, false),
        "no_shard" | "3" => (Scope::Device, true),
        "hybrid_shard" | "4" => (Scope::Node, true),
        "hybrid_shard_zero2" | "5" => (Scope::Node, false),
        _ => match strategy.parse() {
            Ok(Some(reshards)) => (Scope::Job, reshards),
            _ => bail!(strategy.refusal(
                "Use true, full_shard, shard_grad_op, no_shard, hybrid_shard or hybrid_shard_zero2"
            )),
        },
    })
}
