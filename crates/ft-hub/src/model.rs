//! A model's files, from a folder or the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::adapter::Adapter;
use crate::carried::CarriedTensor;
use crate::client::Hub;
use crate::location::{CONFIG, ModelLocation, NAMED_TEMPLATES, WEIGHTS};
use crate::repo_id::stays_inside;
use crate::small_file::{SmallFile, read_json, read_text};
use crate::weights::Weights;
use ft_models::{DecoderConfig, UnusedTensors, formats::QuantizationConfig, nn::ModuleLayout};

const INDEX: &str = "model.safetensors.index.json";
const CARD: &str = "README.md";
const VOCABULARY_FILES: [&str; 2] = ["tokenizer.json", "tokenizer.model"];
/// The files that configure a tokenizer. They belong together, so an adapter's set replaces its
/// base's as a whole.
const TOKENIZER_SETTINGS: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
const PROCESSOR_FILES: [&str; 3] = [
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// A model's config, tokenizer and generation files. They are read once, at opening, so a run saves
/// what it loaded even if they change on disk. Weights are fetched only on request.
pub struct ModelFiles {
    base: ModelLocation,
    adapter: Option<Adapter>,
    files: BTreeMap<String, SmallFile>,
    /// For a model that is trained from scratch: its name, and the temporary folder behind `base`.
    fresh: Option<(String, TempDir)>,
    /// The base's unused tensors, as they were when its weights were first opened.
    carried: OnceLock<Vec<CarriedTensor>>,
}

impl ModelFiles {
    /// Opens a folder, or else a Hub id at `revision`. A PEFT adapter resolves to its base.
    pub fn open(name_or_path: &str, revision: Option<&str>) -> Result<Self> {
        Self::open_at(&Hub::from_env(), name_or_path, revision)
    }

    /// [`Self::open`] with a given Hub client.
    pub fn open_at(hub: &Hub, name_or_path: &str, revision: Option<&str>) -> Result<Self> {
        let location = ModelLocation::open(hub, name_or_path, revision)?;
        if !location.has(Adapter::CONFIG) {
            let files = small_files(&location)?;
            ensure!(
                files.keys().any(|name| name != CARD),
                location.lacks(CONFIG)
            );
            return Ok(Self {
                base: location,
                adapter: None,
                files,
                fresh: None,
                carried: OnceLock::new(),
            });
        }
        let adapter = Adapter::read(location.clone())?;
        // As in transformers, an adapter that lies beside a whole model belongs to that model.
        let is_whole = location.has(CONFIG) && (location.has(WEIGHTS) || location.has(INDEX));
        let base = if is_whole {
            location.clone()
        } else {
            adapter.open_base(hub)?
        };
        Self::with_adapter(base, adapter, &location)
    }

    /// The `config.json` of a model or of an adapter's base, if a folder or the cache holds it.
    /// No request is made.
    pub fn config_at_hand(name_or_path: &str, revision: Option<&str>) -> Result<Option<Value>> {
        let hub = Hub {
            offline: true,
            ..Hub::from_env()
        };
        let mut location = ModelLocation::open(&hub, name_or_path, revision).ok();
        if let Some(adapter) = location.take_if(|it| it.fetch(Adapter::CONFIG).is_ok()) {
            let base = Adapter::read(adapter.clone())?.open_base(&hub).ok();
            location = adapter.has(CONFIG).then_some(adapter).or(base);
        }
        let path = location.and_then(|location| location.fetch(CONFIG).ok());
        path.as_deref().map(read_json).transpose()
    }

    /// Opens an adapter on `base`, in place of the base that its config names. That base is used as it is stored.
    pub fn open_on_base(name_or_path: &str, base: &str) -> Result<Self> {
        let hub = Hub::from_env();
        let [location, base] =
            [name_or_path, base].map(|name| ModelLocation::open(&hub, name, None));
        let (location, base) = (location?, base?);
        ensure!(
            location.has(Adapter::CONFIG),
            "`{name_or_path}` is a whole model, and only an adapter can be merged into another base"
        );
        ensure!(
            !base.has(Adapter::CONFIG),
            "`{}` is an adapter, not a base model",
            base.name()
        );
        let mut opened = Self::with_adapter(base, Adapter::read(location.clone())?, &location)?;
        opened.files.remove(QuantizationConfig::FILE);
        Ok(opened)
    }

    fn with_adapter(
        base: ModelLocation,
        mut adapter: Adapter,
        location: &ModelLocation,
    ) -> Result<Self> {
        let mut files = small_files(&base)?;
        let config = files.get(CONFIG).map(SmallFile::json).transpose()?;
        adapter.unused = UnusedTensors::of(&config.unwrap_or_default());
        files.remove(QuantizationConfig::FILE);
        let mut own = small_files(location)?;
        own.remove(CONFIG);
        own.remove(CARD);
        if own.contains_key(TOKENIZER_SETTINGS[0]) {
            files.retain(|name, _| !is_tokenizer_setting(name));
        }
        files.extend(own);
        Ok(Self {
            base,
            adapter: Some(adapter),
            files,
            fresh: None,
            carried: OnceLock::new(),
        })
    }

    /// A model to train from scratch. `write` puts its config and tokenizer in a temporary folder.
    pub fn fresh(name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        let folder =
            TempDir::with_prefix("ft-model-").context("cannot create a folder in TMPDIR")?;
        write(folder.path())?;
        let base = ModelLocation::folder(folder.path())?;
        Ok(Self {
            files: small_files(&base)?,
            base,
            adapter: None,
            fresh: Some((name.into(), folder)),
            carried: OnceLock::new(),
        })
    }

    /// Whether the model is trained from scratch, so that every weight is initialised at random.
    pub fn is_fresh(&self) -> bool {
        self.fresh.is_some()
    }

    /// The base model's Hub id, its folder's absolute path, or a from-scratch model's name.
    pub fn name(&self) -> String {
        match &self.fresh {
            Some((name, _)) => name.clone(),
            None => self.base.name(),
        }
    }

    /// The base model's commit, if it is from the Hub.
    pub fn commit(&self) -> Option<&str> {
        match &self.base {
            ModelLocation::Folder(..) => None,
            ModelLocation::Hub(repo) => Some(repo.commit()),
        }
    }

    /// The path of a config, tokenizer, template or generation file, if the model has it.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        self.files.get(name).map(|file| file.path.clone())
    }

    /// The bytes of a config, tokenizer, template or generation file, if the model has it.
    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.files.get(name).map(|file| &file.bytes[..])
    }

    /// [`Self::bytes`] decoded as text.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.files.get(name).map(SmallFile::text).transpose()
    }

    /// [`Self::bytes`] parsed as a JSON object.
    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        self.files.get(name).map(SmallFile::json).transpose()
    }

    /// The names and contents of the tokenizer's files, chat templates included.
    pub fn tokenizer_files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let files = self
            .files
            .iter()
            .map(|(name, file)| (name.as_str(), &file.bytes[..]));
        files.filter(|(name, _)| is_tokenizer_file(name))
    }

    /// The names and contents of the image processor's config files.
    pub fn processor_files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        (PROCESSOR_FILES.into_iter()).filter_map(|name| Some((name, self.bytes(name)?)))
    }

    /// The base model's `config.json`.
    pub fn config(&self) -> Result<Value> {
        self.json(CONFIG)?.with_context(|| self.base.lacks(CONFIG))
    }

    /// The text of the base model's card, if it has one. A card on the Hub is downloaded by this
    /// call.
    pub fn base_card(&self) -> Result<Option<String>> {
        match &self.base {
            ModelLocation::Hub(repo) if self.base.has(CARD) => Some(read_text(&repo.fetch(CARD)?)),
            _ => self.files.get(CARD).map(SmallFile::text),
        }
        .transpose()
    }

    /// The adapter, if one was opened.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// Fetches the base model's weights, and checks that every file is there and whole.
    pub fn weights(&self) -> Result<Weights> {
        let (weights, config) = (self.weight_files()?, self.config()?);
        // Tensor names alone cannot tell a decoder that was saved from within a multimodal model
        // from a multimodal model that has no tower.
        let layout = DecoderConfig::from_json(&config).map_or(weights.layout(), |it| it.layout());
        let weights = (weights.carrying(&UnusedTensors::of(&config)))
            .rename(layout, ModuleLayout::current)?
            .with_quantization(self.quantization()?)?;
        let carried = weights.carried()?;
        self.carried.get_or_init(|| carried);
        Ok(weights)
    }

    /// The base model's tensors that no layer reads, which a saved model keeps unchanged.
    pub fn carried(&self) -> Result<&[CarriedTensor]> {
        let may_have_any = !self.is_fresh() && !UnusedTensors::of(&self.config()?).is_empty();
        if may_have_any && self.carried.get().is_none() {
            self.weights()?;
        }
        Ok(self.carried.get().map_or(&[], Vec::as_slice))
    }

    /// How the base model's weights are quantised, if they are.
    pub fn quantization(&self) -> Result<Option<QuantizationConfig>> {
        QuantizationConfig::from_json(&self.config()?["quantization_config"])
    }

    /// How the base was quantised as it loaded, if the adapter was trained on it in that form.
    pub fn adapter_quantization(&self) -> Result<Option<QuantizationConfig>> {
        let json = self
            .json(QuantizationConfig::FILE)?
            .filter(|_| self.adapter.is_some());
        QuantizationConfig::from_json(&json.unwrap_or_default())
            .with_context(|| format!("cannot use the adapter's {}", QuantizationConfig::FILE))
    }

    fn weight_files(&self) -> Result<Weights> {
        ensure!(!self.is_fresh(), "{} has no weights", self.name());
        let base = &self.base;
        if base.has(WEIGHTS) || !base.has(INDEX) {
            return Weights::open(&[base.fetch(WEIGHTS)?]);
        }
        let index_path = base.fetch(INDEX)?;
        let index = index_path.display();
        let shard_of: BTreeMap<String, String> =
            serde_json::from_value(read_json(&index_path)?["weight_map"].take())
                .with_context(|| format!("{index} has no valid `weight_map`"))?;
        let shards: BTreeSet<&String> = shard_of.values().collect();
        if let Some(shard) = shards
            .iter()
            .find(|shard| !stays_inside(shard) || !base.has(shard))
        {
            bail!(
                "{index} lists the shard {shard}, which `{}` lacks; download or copy the model again",
                base.name()
            );
        }
        let paths: Vec<_> = shards
            .iter()
            .map(|shard| base.fetch(shard))
            .collect::<Result<_>>()?;
        let weights = Weights::open(&paths)?;
        if let Some((name, shard)) = shard_of.iter().find(|(name, _)| !weights.contains(name)) {
            bail!(
                "{index} puts `{name}` in {shard}, which lacks it; the files are from different saves"
            );
        }
        Ok(weights)
    }
}

fn is_tokenizer_setting(name: &str) -> bool {
    TOKENIZER_SETTINGS.contains(&name)
        || (name.starts_with(NAMED_TEMPLATES) && name.ends_with(".jinja"))
}

fn is_tokenizer_file(name: &str) -> bool {
    VOCABULARY_FILES.contains(&name) || is_tokenizer_setting(name)
}

/// Reads the config, tokenizer, template and processor files, and a local folder's model card.
fn small_files(location: &ModelLocation) -> Result<BTreeMap<String, SmallFile>> {
    let is_wanted = |name: &&String| {
        [CONFIG, "generation_config.json", QuantizationConfig::FILE].contains(&name.as_str())
            || *name == Adapter::SCORE_CONFIG
            || PROCESSOR_FILES.contains(&name.as_str())
            || is_tokenizer_file(name)
    };
    let read = |name: &String| Ok((name.clone(), SmallFile::read(&location.fetch(name)?)?));
    let wanted = location.names().into_iter().filter(is_wanted);
    let mut files = wanted.map(read).collect::<Result<BTreeMap<_, _>>>()?;
    if let ModelLocation::Folder(folder, _) = location
        && let Ok(card) = SmallFile::read(&folder.join(CARD))
    {
        files.insert(CARD.into(), card);
    }
    Ok(files)
}
