//! Translates TRL's keys for accelerate, DeepSpeed and FSDP into settings.
//!
//! The keys themselves are not kept in [`Settings`], so the config that a run saves, and sends to its
//! other ranks, names none of their files.

mod accelerate;
mod deepspeed;
mod field;
mod fsdp;
mod implied;
mod parallelism;

use anyhow::Result;
use serde_json::Value;

use super::{Settings, unsupported::TRANSLATED};
use field::Field;
use implied::Implied;

/// Adds to `settings` what the [`TRANSLATED`] keys imply. `devices` is the value of `--devices`, and
/// `given` finds the origin and the value of a key that the user gave.
pub(super) fn apply<'a>(
    settings: &mut Settings,
    devices: Option<usize>,
    given: impl Fn(&str) -> Option<(&'a str, &'a Value)>,
) -> Result<()> {
    let [
        accelerate_config,
        deepspeed,
        fsdp,
        fsdp_config,
        parallelism_config,
    ] = TRANSLATED.map(|name| match given(name) {
        Some((origin, value)) => Field::new(format!("{origin}: {name}"), value.clone()),
        None => Field::new(name.into(), Value::Null),
    });
    let mut implied = Implied::default();
    let devices = devices.or(settings.nproc_per_node);
    let mut devices_per_node = devices;
    if !accelerate_config.is_off() {
        accelerate::read(&accelerate_config, &mut devices_per_node, &mut implied)?;
    }
    if !deepspeed.is_off() {
        deepspeed::read(&deepspeed.inline_or_file()?, &mut implied)?;
    }
    if !fsdp.is_off() {
        let config = fsdp_config.inline_or_file()?;
        fsdp::read(&fsdp, &config, devices_per_node, &mut implied)?;
    }
    parallelism::read(&parallelism_config, &mut implied)?;
    implied.apply(settings, devices, |name| {
        given(name).map(|(origin, _)| origin)
    })
}
