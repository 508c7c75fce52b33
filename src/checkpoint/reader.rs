//! Reading a checkpoint's tensors, a rank's shard at a time.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::{files::OPTIMIZER, manifest, storage::RunStorage, tensor_files::TensorFiles};
use ft_graph::Sharding;
use ft_hub::{Adapter, read_json};
use ft_models::{
    nn::{
        ModuleLayout,
        lora_config::{LoraConfig, TokenIndices, adapter_key},
    },
    optim::SavedState,
};

/// The weights and the optimiser state in a checkpoint's files.
pub struct CheckpointTensors {
    address: PathBuf,
    weights: TensorFiles,
    layout: ModuleLayout,
    /// The local path of the adapter's config, if the checkpoint is an adapter.
    adapter_config: Option<PathBuf>,
    pub(super) optimizer: Option<TensorFiles>,
}

/// Where a verified checkpoint lies. Rank 0 sends this to the other ranks, so that those which
/// share its file system or its bucket can read their own shards.
#[derive(Serialize, Deserialize)]
pub struct CheckpointLocation {
    parent: String,
    name: String,
    manifest_hash: String,
    files: Vec<String>,
}

fn manifest_hash(storage: &RunStorage, name: &str) -> Result<String> {
    let text = storage.read(&format!("{name}/{}", manifest::FILE))?;
    Ok(blake3::hash(&text.context("the checkpoint is gone")?).to_string())
}

impl CheckpointLocation {
    pub(super) fn new(storage: &RunStorage, name: &str, files: &[String]) -> Result<Self> {
        Ok(Self {
            parent: storage.address().to_string_lossy().into(),
            name: name.into(),
            manifest_hash: manifest_hash(storage, name)?,
            files: files.into(),
        })
    }

    /// Opens the tensors for `rank`, if this machine finds the same checkpoint at the same address.
    pub fn open(&self, rank: usize) -> Option<CheckpointTensors> {
        let storage = Arc::new(RunStorage::at(Path::new(&self.parent)).ok()?);
        (manifest_hash(&storage, &self.name).ok()? == self.manifest_hash).then_some(())?;
        CheckpointTensors::open(&storage, &self.name, &self.files, rank).ok()
    }
}

impl CheckpointTensors {
    pub(super) fn open(
        storage: &Arc<RunStorage>,
        name: &str,
        files: &[String],
        rank: usize,
    ) -> Result<Self> {
        let [weights, optimizer] = [false, true].map(|is_optimizer| {
            let files = (files.iter()).filter(|file| {
                file.ends_with(".safetensors") && file.starts_with(OPTIMIZER) == is_optimizer
            });
            TensorFiles::new(storage, files.map(|file| format!("{name}/{file}")), rank)
        });
        let is_adapter = files.iter().any(|file| file == Adapter::WEIGHTS);
        let layout = ModuleLayout::of(weights.names()?);
        Ok(Self {
            address: storage.address().join(name),
            weights,
            layout,
            adapter_config: is_adapter.then(|| storage.local().join(name).join(Adapter::CONFIG)),
            optimizer: Some(optimizer).filter(|files| !files.is_empty()),
        })
    }

    /// The tokens whose embedding rows are trained beside LoRA, if the checkpoint is an adapter.
    pub fn token_indices(&self) -> Result<Option<TokenIndices>> {
        let read = |path| LoraConfig::from_json(&read_json(path)?);
        let lora = self.adapter_config.as_deref().map(read).transpose()?;
        Ok(lora.map(|lora| lora.trainable_tokens))
    }

    /// The shape of a parameter, by the model's name for it.
    pub fn shape(&self, parameter: &str) -> Result<Option<&[usize]>> {
        self.weights.shape(&self.key(parameter))
    }

    /// The name under which a parameter is stored.
    fn key(&self, parameter: &str) -> String {
        match self.adapter_config.is_some() {
            true => adapter_key(parameter),
            false => self.layout.published(parameter),
        }
    }

    /// A rank's shard of a parameter, by the model's name for it.
    pub(super) fn weight(
        &self,
        parameter: &str,
        sharding: &Sharding,
        rank: usize,
    ) -> Result<Tensor> {
        self.read_shard(&self.weights, &self.key(parameter), sharding, rank)
    }

    fn optimizer_files(&self) -> Result<&TensorFiles> {
        self.optimizer
            .as_ref()
            .context("the checkpoint has no optimiser")
    }

    fn read_shard(
        &self,
        files: &TensorFiles,
        name: &str,
        sharding: &Sharding,
        rank: usize,
    ) -> Result<Tensor> {
        let read = || {
            let found = files.shape(name)?.context("it is not there")?;
            let dims = &sharding.whole.dims;
            ensure!(found == dims, "its shape is {found:?}, and not {dims:?}");
            let local = sharding.local();
            let shard = files.read(name, sharding.segments(rank), local.elements(), local.dtype)?;
            Ok(shard.reshape(local.dims)?)
        };
        read().with_context(|| format!("cannot load {name} from {}", self.address.display()))
    }
}

impl SavedState for CheckpointTensors {
    fn dims(&self, slot: &str) -> Result<&[usize]> {
        (self.optimizer_files()?.shape(slot)?)
            .with_context(|| format!("{} lacks {slot}", self.address.display()))
    }

    fn shard(&self, slot: &str, sharding: &Sharding, rank: usize) -> Result<Tensor> {
        self.read_shard(self.optimizer_files()?, slot, sharding, rank)
    }
}
