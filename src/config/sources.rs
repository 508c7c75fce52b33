//! Merges recipes, files and the command line into checked settings.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::check::SCRATCH_KEYS;
use super::extends::{self, Parent};
use super::{
    Recipe, Settings, TrainerKind, args, distributed, is_known, overrides, supported_key, unknown,
    unsupported,
};
use ft_config::value::is_none;
use ft_config::yaml;

/// Pairs of keys that set the same thing. Giving either one discards both from earlier sources.
const ALTERNATIVES: [[&str; 2]; 6] = [
    ["generation_batch_size", "steps_per_generation"],
    ["nproc_per_node", "num_processes"],
    ["global_batch_size", "per_device_train_batch_size"],
    ["warmup_steps", "warmup_ratio"],
    ["dataset_name", "datasets"],
    ["gradient_checkpointing", "remat_policy"],
];

const TRAINER: &str = "trainer";

/// The most keys in one source, which is several times the number that exist.
const MAX_KEYS: usize = 1000;

/// The most files, recipes and presets that a run may extend. Only a cycle reaches it.
const MAX_PARENTS: usize = 64;

/// The sources of a run's settings. Each one added wins over those before it.
///
/// ```
/// use ft::config::{Recipe, Sources};
///
/// let settings = Sources::new()
///     .recipe(Recipe::named("quickstart")?)?
///     .overrides(["learning_rate=1e-4", "--lora_r", "4"])?
///     .resolve()?;
/// assert_eq!(settings.lora_r.get(), 4);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Default)]
pub struct Sources {
    /// The entries that are in effect, at most one for each key.
    entries: Vec<SourceEntry>,
    /// The origin of a recipe's `dataset_train_split` entry. That entry is dropped when a later
    /// source names other data.
    recipe_split: Option<String>,
    /// Whether each different run gets a numbered `output_dir`. That is so for recipes, which are
    /// rerun often, unless the user sets the folder.
    numbers_its_folder: bool,
    /// How many sources `extends` and `preset` have brought in.
    parents: usize,
    /// The value of `--devices`, on which the meaning of an accelerate or FSDP config may depend.
    devices: Option<usize>,
    /// The trainer that [`Self::trainer`] asked for.
    trainer: Option<TrainerKind>,
}

#[derive(Clone)]
struct SourceEntry {
    origin: String,
    name: String,
    value: Value,
}

impl Sources {
    /// Starts with no sources, so that every key has its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts with no sources, for a command that was given this value of `--devices`.
    pub(crate) fn for_devices(devices: Option<usize>) -> Self {
        Self {
            devices,
            ..Self::default()
        }
    }

    /// Fixes the trainer, as `ft dpo` and the like do. A source that names another is refused.
    pub fn trainer(self, trainer: TrainerKind) -> Self {
        Self {
            trainer: Some(trainer),
            ..self
        }
    }

    /// Adds a built-in recipe.
    pub fn recipe(self, recipe: &Recipe) -> Result<Self> {
        let sources = self.yaml(recipe.name, recipe.yaml)?;
        let split = sources
            .entries
            .iter()
            .find(|entry| entry.name == "dataset_train_split");
        Ok(Self {
            recipe_split: split.map(|entry| entry.origin.clone()),
            numbers_its_folder: true,
            ..sources
        })
    }

    /// Adds a built-in recipe, shrunk to a tiny random model and bundled data.
    pub fn debug_recipe(self, recipe: &Recipe) -> Result<Self> {
        let sources = self.recipe(recipe)?.yaml(recipe.name, recipe.debug_yaml)?;
        Ok(Self {
            numbers_its_folder: true,
            ..sources
        })
    }

    /// Adds the environment variables that `recipe` declares, as `lookup` gives them, and logs each.
    /// An empty one counts as unset.
    pub fn environment(
        self,
        recipe: &Recipe,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let declared = recipe.environment_yaml.map(yaml::entries).transpose()?;
        let mut layer = Vec::new();
        for (_, variable, key) in declared.into_iter().flatten() {
            let Some(value) = lookup(&variable).filter(|value| !value.is_empty()) else {
                continue;
            };
            let origin = format!("the environment variable {variable}");
            let value = value
                .to_str()
                .with_context(|| format!("{origin} is not UTF-8"))?;
            let name = key.as_str().unwrap_or_default().to_owned();
            log::info!("{origin} sets {name}={value}");
            layer.push(SourceEntry {
                origin,
                name,
                value: value.into(),
            });
        }
        Ok(self.add(layer))
    }

    /// Adds a YAML file.
    pub fn file(self, path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let text =
            yaml::read(path.as_ref()).with_context(|| format!("cannot read the config {name}"))?;
        self.yaml_in(
            path.as_ref().parent().unwrap_or(Path::new("")),
            &name,
            &text,
        )
    }

    /// Adds YAML text, which errors call `name`.
    pub fn yaml(self, name: &str, text: &str) -> Result<Self> {
        self.yaml_in(Path::new(""), name, text)
    }

    /// Adds YAML text. The files that it extends are looked for in `folder`.
    fn yaml_in(self, folder: &Path, name: &str, text: &str) -> Result<Self> {
        let entries =
            yaml::entries(text).with_context(|| format!("{name} is not a valid config"))?;
        let entry = |(line, key, value)| SourceEntry {
            origin: format!("{name}:{line}"),
            name: key,
            value,
        };
        let layer = expand_aliases(entries.into_iter().map(entry))?;
        // YAML refuses a repeated key, so two entries with one name come from a key and its alias.
        // Their values must agree.
        for (index, entry) in layer
            .iter()
            .enumerate()
            .filter(|(_, entry)| is_known(&entry.name))
        {
            let contradicts = |other: &&SourceEntry| {
                other.name == entry.name && !is_none(&other.value) && other.value != entry.value
            };
            if let Some(other) = layer[..index].iter().find(contradicts) {
                bail!(
                    "`{}` is {} at {} and {} at {}: keep one",
                    entry.name,
                    other.value,
                    other.origin,
                    entry.value,
                    entry.origin
                );
            }
        }
        self.add_with_parents(layer, folder)
    }

    /// Adds the words of a command line: `key=value`, `--key value`, or `--key` for true.
    pub fn overrides(self, words: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let words: Vec<String> = words.into_iter().map(Into::into).collect();
        let entry = |(name, value)| SourceEntry {
            origin: "command line".to_owned(),
            name,
            value,
        };
        let layer = expand_aliases(args::entries(&words)?.into_iter().map(entry))?;
        self.add_with_parents(layer, Path::new(""))
    }

    /// Adds what a source extends and its presets, in the order given, and then its own keys.
    fn add_with_parents(mut self, layer: Vec<SourceEntry>, folder: &Path) -> Result<Self> {
        let names_parents = |entry: &SourceEntry| extends::KEYS.contains(&entry.name.as_str());
        let (named, own): (Vec<_>, _) = layer.into_iter().partition(names_parents);
        for entry in named {
            let at = || format!("{}: {}", entry.origin, entry.name);
            for parent in Parent::all(&entry.value, folder).with_context(at)? {
                self.parents += 1;
                ensure!(
                    self.parents <= MAX_PARENTS,
                    "{}: over {MAX_PARENTS} sources are brought in; does a config extend itself?",
                    at()
                );
                self = match parent {
                    Parent::Recipe(recipe) => self.recipe(recipe),
                    Parent::Preset(preset) => self.yaml(preset.name, &preset.yaml),
                    Parent::File(path) => self.file(path),
                }?;
            }
        }
        Ok(self.add(own))
    }

    fn add(mut self, layer: Vec<SourceEntry>) -> Self {
        let is_trained_model = |entry: &SourceEntry| {
            let is_trained = |name: &str| !name.starts_with(Settings::SCRATCH);
            entry.name == "model_name_or_path" && entry.value.as_str().is_some_and(is_trained)
        };
        if layer.iter().any(is_trained_model) {
            self.entries
                .retain(|entry| !SCRATCH_KEYS.contains(&entry.name.as_str()));
        }
        let is_other_data = |entry: &SourceEntry| {
            let same =
                |earlier: &SourceEntry| earlier.name == entry.name && earlier.value == entry.value;
            entry.name == "dataset_name" && !self.entries.iter().any(same)
        };
        if layer.iter().any(is_other_data) {
            self.entries
                .retain(|entry| Some(&entry.origin) != self.recipe_split.as_ref());
        }
        let trainer_in = |entries: &[SourceEntry]| -> Option<TrainerKind> {
            let entry = entries.iter().rfind(|entry| entry.name == TRAINER)?;
            entry.value.as_str()?.parse().ok()
        };
        if let Some((earlier, now)) = trainer_in(&self.entries).zip(trainer_in(&layer))
            && earlier != now
        {
            self.entries
                .retain(|entry| now.inherits(earlier, &entry.name));
        }
        for pair in ALTERNATIVES {
            if layer
                .iter()
                .any(|entry| pair.contains(&entry.name.as_str()) && !is_none(&entry.value))
            {
                self.entries
                    .retain(|entry| !pair.contains(&entry.name.as_str()));
            }
        }
        for mut entry in layer {
            let adds_to =
                |earlier: &&SourceEntry| [&earlier.name, &entry.name] == [overrides::KEY; 2];
            if let Some(earlier) = self.entries.iter().find(adds_to) {
                entry.value = overrides::merge(&earlier.value, entry.value);
            }
            self.numbers_its_folder &= entry.name != "output_dir";
            self.entries.retain(|earlier| earlier.name != entry.name);
            self.entries.push(entry);
        }
        self
    }

    /// The settings, or an error that lists every key at fault.
    pub fn resolve(&self) -> Result<Settings> {
        let settings = self.resolve_without_data()?;
        settings.data.check().map(|()| settings)
    }

    /// As [`Self::resolve`], for work that needs a model and no data.
    pub fn resolve_without_data(&self) -> Result<Settings> {
        let mut settings = self.merged()?;
        distributed::apply(&mut settings, self.devices, |name| {
            let is_given = |entry: &&SourceEntry| entry.name == name && !is_none(&entry.value);
            let entry = self.entries.iter().find(is_given)?;
            Some((&entry.origin, &entry.value))
        })?;
        settings.check()?;
        settings.normalize();
        if self.numbers_its_folder {
            let read = |path: &Path| Self::new().file(path).ok()?.merged().ok();
            settings.output_dir = settings.numbered_folder(read);
        }
        Ok(settings)
    }

    /// Applies every entry to the trainer's defaults, checking each value by itself.
    fn merged(&self) -> Result<Settings> {
        // A trainer that does not exist is reported alone, since every other key depends on it.
        let mut chosen = Settings::for_trainer(self.trainer.unwrap_or_default());
        for entry in self.entries.iter().filter(|it| it.name == TRAINER) {
            entry.apply(&mut chosen)?;
            if let Some(fixed) = self.trainer.filter(|&fixed| fixed != chosen.trainer) {
                bail!(
                    "{}: trainer={} contradicts `ft {fixed}`: remove it, or use `ft train`",
                    entry.origin,
                    chosen.trainer
                );
            }
        }
        let mut settings = Settings::for_trainer(chosen.trainer);
        let faults: Vec<String> = (self.entries.iter())
            .filter_map(|entry| entry.apply(&mut settings).err())
            .map(|fault| format!("{fault:#}"))
            .collect();
        match &faults[..] {
            [] => {}
            [only] => bail!("{only}"),
            _ => bail!(
                "{} settings are at fault:\n  {}",
                faults.len(),
                faults.join("\n  ")
            ),
        }
        Ok(settings)
    }
}

impl SourceEntry {
    fn apply(&self, settings: &mut Settings) -> Result<()> {
        let Self {
            origin,
            name,
            value,
        } = self;
        let applied = match supported_key(name) {
            // TRL's own default for this path is null.
            Some(_) if name == "output_dir" && value.is_null() => Ok(()),
            Some(key) => settings.set_for_trainer(key, value),
            None if unsupported::is_streaming(name)
                && (settings.trainer.reads_preferences() || settings.trainer.samples()) =>
            {
                settings.set_streaming(value)
            }
            None if is_known(name) => unsupported::check(name, value),
            None => bail!("{origin}: {}", unknown::explain(name)),
        };
        applied.with_context(|| format!("{origin}: {name}"))
    }
}

/// Replaces TRL's aliases among `entries` with the keys that they stand for.
fn expand_aliases(entries: impl Iterator<Item = SourceEntry>) -> Result<Vec<SourceEntry>> {
    let (aliases, mut layer): (Vec<_>, Vec<_>) =
        entries.partition(|entry| unsupported::ALIASES.contains(&entry.name.as_str()));
    ensure!(
        layer.len() <= MAX_KEYS,
        "{} keys are given, and the limit is {MAX_KEYS}",
        layer.len()
    );
    for SourceEntry {
        origin,
        name,
        value,
    } in aliases
    {
        for (meant, value) in
            unsupported::expand_alias(&name, value).with_context(|| format!("{origin}: {name}"))?
        {
            layer.push(SourceEntry {
                origin: format!("{origin} ({name})"),
                name: meant.to_owned(),
                value,
            });
        }
    }
    Ok(layer)
}
