//! Reads accelerate's `parallelism_config`, which gives the size of each axis of the mesh.

use anyhow::{Result, ensure};

use super::{
    field::Field,
    implied::{Implied, OnConflict},
};

/// Each key has this prefix in accelerate's file.
const PREFIX: &str = "parallelism_config_";
/// The sizes, and the keys that choose how PyTorch exchanges a row's tokens.
const KEYS: &str = "dp_replicate_size dp_shard_size tp_size cp_size sp_size cp_backend cp_comm_strategy \
    sp_backend sp_seq_length sp_seq_length_is_variable sp_attn_implementation";

pub(super) fn read(config: &Field, implied: &mut Implied) -> Result<()> {
    if config.is_off() {
        return Ok(());
    }
    config.expect_only(PREFIX, KEYS)?;
    let size = |name| {
        let field = config.at_prefixed(PREFIX, name)?;
        anyhow::Ok((field.count()?.unwrap_or(1), field))
    };
    let (replicate, shard) = (size("dp_replicate_size")?, size("dp_shard_size")?);
    let (tensor, context, ulysses) = (size("tp_size")?, size("cp_size")?, size("sp_size")?);
    ensure!(
        context.0 == 1 || ulysses.0 == 1,
        "{}: cp_size and sp_size both divide a row among devices: keep one",
        config.place
    );
    if replicate.0 > 1 || shard.0 > 1 {
        implied.forget_fsdp_over_all();
        implied.add(&shard.1, "fsdp_parallelism", shard.0, OnConflict::Refuse);
    }
    // DeepSpeed's sequence parallelism gives each device some of a row's tokens, as context parallelism does.
    for ((size, field), name) in [
        (&tensor, "tensor_parallelism"),
        (&context, "context_parallelism"),
        (&ulysses, "context_parallelism"),
    ] {
        if *size > 1 {
            implied.add(field, name, size, OnConflict::Refuse);
        }
    }
    // accelerate requires the sizes to cover every process, unless DeepSpeed takes those that are left.
    let sizes = [replicate.0, shard.0, tensor.0, context.0];
    let total = sizes.into_iter().fold(1, usize::saturating_mul);
    if total > 1 && ulysses.0 == 1 {
        implied.add(config, "num_processes", total, OnConflict::Refuse);
    }
    Ok(())
}
