//! One rank's part in writing the tensors of a checkpoint.
//!
//! If all ranks can write in the run's folder, each writes a file with its shards of the optimiser
//! state. A model's weights must be whole for transformers to load them, so the ranks first write their
//! shards of those too, and then each joins some tensors from those files into one of the model's files.
//! So every file has one writer, and no tensor passes through the leader. An adapter is a single file,
//! which the leader gathers. Without a shared folder, the leader gathers everything.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result};
use candle_core::DType;
use serde::{Deserialize, Serialize};

use super::{
    GatheredTensor, SavedShards, SharedFolder,
    files::OPTIMIZER,
    gather::ChunkRequest,
    manifest::{Checksums, FileChecksums},
    piece,
    pretrained::save_model_weights,
    requests,
    storage::RunStorage,
    tensor_files::TensorFiles,
    writer::{self, FileShare},
};
use ft_hub::ModelFiles;

const OPTIMIZER_SHARD_BYTES: usize = 2_000_000_000;
/// The subfolder that holds the ranks' shards of the weights until they have been joined.
const WEIGHT_SHARDS: &str = ".ft-weight-shards/";

pub struct RankWriter {
    pub shards: SavedShards,
    /// The names of the weights and of the optimiser's slots, among `shards`.
    pub parameters: Vec<String>,
    pub slots: Vec<String>,
    pub shared: Option<SharedFolder>,
    /// The base model, unless the weights are an adapter's.
    pub model: Option<Arc<ModelFiles>>,
}

/// What the leader asks of a rank. Each step names the checkpoint's folder.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Request {
    Chunk(ChunkRequest),
    Step { step: WriteStep, folder: String },
}

#[derive(Clone, Serialize, Deserialize)]
enum WriteStep {
    OptimizerShards,
    WeightShards,
    /// Joins the shards in these files.
    JoinWeights(Vec<String>),
}

impl RankWriter {
    /// On every rank but the leader, does what the leader asks until the checkpoint is saved.
    pub fn serve(&self) -> Result<()> {
        requests::serve(self.shards.world(), |request| self.answer(request))
    }

    /// On the leader, within [`SavedShards::lead`]: the weights, which are gathered if they are read.
    pub fn weights(&self) -> Result<Vec<(String, GatheredTensor<'_>)>> {
        self.shards.gathered(&self.parameters, true)
    }

    /// Whether [`Self::write`] writes the files of the weights too.
    pub fn writes_weights(&self) -> bool {
        self.shared.is_some() && self.model.is_some()
    }

    /// On the leader, within [`SavedShards::lead`]: writes the tensors of the checkpoint whose local
    /// folder is `path`. Returns the files that the ranks have stored, which need not be at `path`.
    pub fn write(&self, path: &Path) -> Result<FileChecksums> {
        let Some(SharedFolder(storage)) = &self.shared else {
            let slots = self.shards.gathered(&self.slots, false)?;
            for (number, shard) in (1..).zip(writer::shards(&slots, OPTIMIZER_SHARD_BYTES)) {
                fs::create_dir_all(path.join(OPTIMIZER))?;
                let file = format!("{OPTIMIZER}moments-{number:05}.safetensors");
                writer::write(&path.join(file), shard)?;
            }
            return Ok(FileChecksums::new());
        };
        let folder = path.file_name().unwrap_or_default().to_string_lossy();
        let mut files = FileChecksums::new();
        if self.writes_weights() {
            let shards = self.on_all_ranks(WriteStep::WeightShards, &folder)?;
            files = self.on_all_ranks(
                WriteStep::JoinWeights(shards.into_keys().collect()),
                &folder,
            )?;
            storage.remove_folder(format!("{folder}/{WEIGHT_SHARDS}").trim_end_matches('/'))?;
        }
        files.extend(self.on_all_ranks(WriteStep::OptimizerShards, &folder)?);
        Ok(files)
    }

    fn on_all_ranks(&self, step: WriteStep, folder: &str) -> Result<FileChecksums> {
        let (world, folder) = (self.shards.world(), folder.into());
        let request = Request::Step { step, folder };
        let asked = (0..world.size())
            .map(|rank| (rank, request.clone()))
            .collect();
        let mut files = FileChecksums::new();
        for reply in requests::ask(world, asked, |request| self.answer(request))? {
            files.extend(serde_json::from_slice::<FileChecksums>(&reply?)?);
        }
        Ok(files)
    }

    fn answer(&self, request: Request) -> Result<Vec<u8>> {
        let (step, folder) = match request {
            Request::Chunk(request) => return self.shards.answer(request),
            Request::Step { step, folder } => (step, folder),
        };
        let SharedFolder(storage) = self.shared.as_ref().context("the folder is not shared")?;
        let store = |name: String| {
            let sums = Checksums::of_new(&storage.local().join(&folder).join(&name))?;
            storage
                .publish(&format!("{folder}/{name}"))
                .map(|()| (name, sums))
        };
        let stored = (self.write_step(step, storage, &folder)).and_then(|names| {
            names
                .into_iter()
                .map(store)
                .collect::<Result<FileChecksums>>()
        });
        storage.evict(&folder);
        Ok(serde_json::to_vec(&stored?)?)
    }

    /// Writes this rank's files of one step, and returns their names within the checkpoint.
    fn write_step(
        &self,
        step: WriteStep,
        storage: &Arc<RunStorage>,
        folder: &str,
    ) -> Result<Vec<String>> {
        let (world, path) = (self.shards.world(), storage.local().join(folder));
        let (subfolder, names) = match step {
            WriteStep::OptimizerShards => (OPTIMIZER, &self.slots),
            WriteStep::WeightShards => (WEIGHT_SHARDS, &self.parameters),
            WriteStep::JoinWeights(files) => {
                let base = self.model.as_deref().context("an adapter is not joined")?;
                let files = files.iter().map(|file| format!("{folder}/{file}"));
                let files = TensorFiles::new(storage, files, world.rank());
                let weights = self.weights()?.into_iter();
                let weights =
                    Vec::from_iter(weights.map(|(name, it)| (name, it.read_from(&files))));
                let share = FileShare {
                    rank: world.rank(),
                    ranks: world.size(),
                };
                return save_model_weights(
                    &path,
                    &base.config()?,
                    &weights,
                    DType::F32,
                    Some(base),
                    share,
                );
            }
        };
        let held = Vec::from_iter(names.iter().filter_map(|name| self.shards.held(name)));
        if held.is_empty() {
            return Ok(Vec::new());
        }
        let file = format!("{subfolder}{}", piece::file_name(world.rank()));
        fs::create_dir_all(path.join(subfolder))?;
        piece::write_shards(&path.join(&file), world.rank(), &held).map(|()| vec![file])
    }
}
