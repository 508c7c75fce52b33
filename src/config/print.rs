//! Writes settings as YAML, and describes their keys.

use anyhow::Result;
use serde_json::{Value, json};

use super::{KEYS, Settings, TrainerKind, supported_key};
use ft_config::key::{Description, Key};

fn sections() -> impl Iterator<Item = (&'static str, &'static [Key<Settings>])> {
    KEYS.chunk_by(|a, b| a.section == b.section)
        .map(|keys| (keys[0].section, keys))
}

fn listed(trainers: &[TrainerKind]) -> String {
    let mut names = Vec::from_iter(trainers.iter().map(|trainer| format!("`{trainer}`")));
    let last = names.pop().unwrap_or_default();
    match names.is_empty() {
        true => last,
        false => format!("{} and {last}", names.join(", ")),
    }
}

impl Settings {
    /// Every supported key, by section.
    pub fn describe() -> impl Iterator<Item = (&'static str, Vec<Description>)> {
        sections().map(|(section, keys)| (section, keys.iter().map(Key::describe).collect()))
    }

    /// What differs between the trainers for the key `name`, in words: which have it, and their
    /// defaults where those are not SFT's.
    pub fn trainer_notes(name: &str) -> Option<String> {
        let key = supported_key(name).filter(|key| key.name != "trainer")?;
        let trainers = TrainerKind::with_key(name);
        let default = |trainer| match (key.get)(&Self::for_trainer(trainer)) {
            Value::Array(mut items) if items.len() == 1 => items.remove(0),
            value => value,
        };
        let mut notes = Vec::new();
        if trainers.len() < TrainerKind::ALL.len() {
            notes.push(format!("Only for {}.", listed(trainers)));
        }
        let differs = |trainer: &TrainerKind| default(*trainer) != default(TrainerKind::Sft);
        let others = Vec::from_iter(trainers.iter().copied().filter(differs));
        for same in others.chunk_by(|&a, &b| default(a) == default(b)) {
            let value = default(same[0]).to_string().replace('"', "");
            notes.push(format!("The default is `{value}` for {}.", listed(same)));
        }
        (!notes.is_empty()).then(|| notes.join(" "))
    }

    /// The key `name`, with the default that `trainer` gives it.
    pub fn describe_for(trainer: TrainerKind, name: &str) -> Option<Description> {
        let (key, defaults) = (supported_key(name)?, Self::for_trainer(trainer));
        let mut description = key.describe_in(&defaults);
        if name == "loss_type" {
            description.default = defaults.loss_type.first().cloned();
        }
        Some(description)
    }

    /// Every setting of the trainer, as a config that resolves to these settings again.
    ///
    /// An [`OrDefault`](super::OrDefault) that was not given is a comment, so that it cannot
    /// contradict an adapter.
    pub fn to_yaml(&self) -> Result<String> {
        let mut blocks = Vec::new();
        for (section, keys) in sections() {
            let mut block = format!("# {section}\n");
            for key in keys.iter().filter(|key| self.trainer.has_key(key.name)) {
                if (key.is_implied)(self) {
                    block += "# ";
                }
                let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
                block += &serde_saphyr::to_string_with_options(
                    &json!({ key.name: (key.get)(self) }),
                    options,
                )?;
            }
            blocks.push(block);
        }
        Ok(blocks.join("\n"))
    }
}
