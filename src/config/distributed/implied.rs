//! Collects the settings that other tools' configs imply, and merges them with the user's own.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::field::Field;
use crate::config::{Settings, supported_key};

/// What happens if the user also gives an implied setting, with another value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OnConflict {
    /// The user's value is taken.
    Yield,
    /// The implied value is taken.
    Replace,
    /// Both are named in an error.
    Refuse,
}

struct Claim {
    place: String,
    name: &'static str,
    value: Value,
    on_conflict: OnConflict,
}

#[derive(Default)]
pub(super) struct Implied(Vec<Claim>);

impl Implied {
    /// Records that `field` implies this value of the setting `name`.
    pub fn add(
        &mut self,
        field: &Field,
        name: &'static str,
        value: impl ToString,
        on_conflict: OnConflict,
    ) {
        self.0.push(Claim {
            place: field.place.clone(),
            name,
            value: value.to_string().into(),
            on_conflict,
        });
    }

    /// Records that `field`, if it is set, is the setting `name` under another name.
    pub fn copy(&mut self, field: &Field, name: &'static str) -> Result<()> {
        if let Some(value) = field.parse::<String>()? {
            self.add(field, name, value, OnConflict::Refuse);
        }
        Ok(())
    }

    /// Forgets that FSDP takes all the devices, for a config that goes on to say how many it takes.
    pub fn forget_fsdp_over_all(&mut self) {
        (self.0).retain(|claim| claim.name != "fsdp_parallelism" || claim.value != "-1");
    }

    /// Sets the implied values. `devices` is the number on each node, if the user gave it, and `origin_of`
    /// finds where the user gave a setting.
    pub fn apply<'a>(
        mut self,
        settings: &mut Settings,
        devices: Option<usize>,
        origin_of: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<()> {
        let mut applied: Vec<&Claim> = Vec::new();
        self.0
            .sort_by_key(|claim| std::cmp::Reverse(claim.on_conflict));
        for claim in &self.0 {
            let Claim { place, name, .. } = claim;
            let key = supported_key(name).expect("an implied setting exists");
            let mut changed = settings.clone();
            (key.set)(&mut changed, &claim.value).with_context(|| place.clone())?;
            // The user's number of devices wins, unless the config cannot run on it.
            if let (Some(each), Some(total), "num_processes") =
                (devices, changed.num_processes, *name)
            {
                if claim.on_conflict == OnConflict::Yield {
                    continue;
                }
                ensure!(
                    total.is_multiple_of(each),
                    "{place} means num_processes={total}, but each node is given {each} devices: change or remove one"
                );
            }
            let [before, after] = [&*settings, &changed].map(key.get);
            let earlier = applied.iter().find(|earlier| earlier.name == *name);
            let rival = earlier
                .map(|earlier| earlier.place.as_str())
                .or(origin_of(name));
            match (rival, claim.on_conflict) {
                _ if before == after => {}
                (Some(rival), OnConflict::Refuse) => bail!(
                    "{place} means {name}={after}, but {rival} has {name}={before}: change or remove one"
                ),
                (Some(_), OnConflict::Yield) => continue,
                _ => {
                    log::info!("{place} sets {name}={after}");
                    *settings = changed;
                }
            }
            applied.push(claim);
        }
        let place_of =
            |name| (applied.iter().find(|claim| claim.name == name)).map(|claim| &*claim.place);
        let rows = "per_device_train_batch_size";
        match (
            place_of("global_batch_size"),
            origin_of(rows).or(place_of(rows)),
        ) {
            (Some(total), Some(origin)) => check_batch(settings, total, origin),
            _ => Ok(()),
        }
    }
}

/// Checks that the batch for each device adds up to the implied `global_batch_size`, which replaces it.
fn check_batch(settings: &Settings, place: &str, origin: &str) -> Result<()> {
    let (Some(total), Some(ranks)) = (settings.global_batch_size, settings.num_processes) else {
        return Ok(());
    };
    let (rows, steps) = (
        settings.per_device_train_batch_size,
        settings.gradient_accumulation_steps,
    );
    let replicas = settings.mesh(ranks)?.batch_group().size;
    ensure!(
        rows.saturating_mul(steps).saturating_mul(replicas) == total,
        "{place} is {total}, but {origin} has per_device_train_batch_size={rows}, with \
         gradient_accumulation_steps={steps} on {replicas} devices: set it to auto"
    );
    Ok(())
}
