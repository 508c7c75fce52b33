//! A value in the config of accelerate, DeepSpeed or FSDP, with its place for messages.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use crate::config::unsupported::is_off;
use ft_config::spelling::did_you_mean;
use ft_config::value::{SettingValue, is_none, mapping};
use ft_config::yaml;

/// The remedy for offloading weights or the optimiser state.
pub(super) const NO_OFFLOAD: &str =
    "Weights and the optimiser state stay on the devices: remove it. `ft plan` says what fits";

#[derive(Clone)]
pub(super) struct Field {
    pub place: String,
    pub value: Value,
}

impl Field {
    pub fn new(place: String, value: Value) -> Self {
        Self { place, value }
    }

    /// Whether the value is neither absent nor DeepSpeed's `auto`, which defers to the run's settings.
    pub fn is_set(&self) -> bool {
        !is_none(&self.value) && self.value != "auto"
    }

    /// Whether the value is unset, false, zero, empty or `none`.
    pub fn is_off(&self) -> bool {
        !self.is_set() || is_off(&self.value) || self.value == "none"
    }

    pub fn parse<T: SettingValue>(&self) -> Result<Option<T>> {
        let parsed = self.is_set().then(|| T::parse(&self.value)).transpose();
        parsed.with_context(|| self.place.clone())
    }

    /// The value as a number of devices.
    pub fn count(&self) -> Result<Option<usize>> {
        let count = self.parse()?;
        ensure!(count != Some(0), "{}: must be 1 or more", self.place);
        Ok(count)
    }

    /// The value as a word in lower case, which is empty if it is unset.
    pub fn word(&self) -> Result<String> {
        Ok(self.parse::<String>()?.unwrap_or_default().to_lowercase())
    }

    fn entries(&self) -> Result<Map<String, Value>> {
        mapping(&self.value).with_context(|| self.place.clone())
    }

    /// An entry of this mapping. It is unset if the entry or the mapping is absent.
    pub fn at(&self, name: &str) -> Result<Self> {
        self.at_prefixed("", name)
    }

    /// As [`Self::at`], for an entry that accelerate writes with a prefix and transformers without.
    pub fn at_prefixed(&self, prefix: &str, name: &str) -> Result<Self> {
        let mut entries = self.entries()?;
        let (name, value) = (entries.remove_entry(&format!("{prefix}{name}")))
            .or_else(|| entries.remove_entry(name))
            .unwrap_or((name.into(), Value::Null));
        Ok(Self::new(format!("{}: {name}", self.place), value))
    }

    /// Refuses an entry that is on and whose name, without `prefix`, is not one of the words of `known`.
    pub fn expect_only(&self, prefix: &str, known: &str) -> Result<()> {
        for (name, value) in self.entries()? {
            let bare = name.strip_prefix(prefix).unwrap_or(&name);
            if !is_off(&value) && !known.split_whitespace().any(|known| known == bare) {
                let hint = did_you_mean(bare, known.split_whitespace());
                let remedy = hint.unwrap_or(": remove it".into());
                bail!("{}: `{name}` is not supported{remedy}", self.place);
            }
        }
        Ok(())
    }

    pub fn refusal(&self, remedy: &str) -> anyhow::Error {
        let shown = (self.value.as_str()).map_or_else(|| self.value.to_string(), String::from);
        anyhow!("{}: `{shown}` is not supported. {remedy}", self.place)
    }

    pub fn refuse_if_on(&self, remedy: &str) -> Result<()> {
        ensure!(self.is_off(), self.refusal(remedy));
        Ok(())
    }

    /// The mapping that the value is, or that is in the YAML or JSON file that it names.
    pub fn inline_or_file(&self) -> Result<Self> {
        let is_path = |text: &str| !text.starts_with('{');
        match self.is_set() && self.value.as_str().is_some_and(is_path) {
            true => self.file(&PathBuf::parse(&self.value)?),
            false => self.entries().map(|_| self.clone()),
        }
    }

    /// The mapping in a file that this field names.
    pub fn file(&self, path: &Path) -> Result<Self> {
        let place = format!("{}: {}", self.place, path.display());
        let value = yaml::read(path).and_then(|text| yaml::value(&text));
        let value = value.with_context(|| format!("{place} cannot be read"))?;
        ensure!(value.is_object(), "{place} holds no mapping of keys");
        Ok(Self::new(place, value))
    }
}
