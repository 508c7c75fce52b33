//! A run's folder, and the checkpoints and the final model that are saved in it.
//!
//! [`RunFolder`] owns `output_dir`, a local folder or a bucket, for the one run that a
//! [`RunIdentity`] describes. A [`Snapshot`] is saved there, and read back as a [`Checkpoint`].
//! [`save_adapter`] and [`save_model`] write the files that PEFT and transformers load.

mod base_model;
mod card;
mod files;
mod gather;
mod identity;
mod manifest;
mod model_tensor;
mod piece;
mod pretrained;
mod prompt_format;
mod rank_writer;
mod reader;
mod reference_cache;
mod requests;
mod restore;
mod run_folder;
mod saved;
mod score_config;
mod score_input;
mod score_usage;
mod shared_folder;
mod state;
mod storage;
mod tensor_files;
#[cfg(test)]
mod tests;
mod upload;
mod usage;
mod verification;
mod writer;

pub use base_model::{WeightHashes, check_base};
pub use card::ModelCard;
pub use gather::{GatheredTensor, SavedShards};
pub use identity::RunIdentity;
pub use manifest::{Checksums, FileChecksums};
pub use pretrained::{Sidecars, save_adapter, save_model, save_model_configs};
pub(crate) use pretrained::{per_layer_embedding, pretrained_config};
pub use prompt_format::PromptFormat;
pub use rank_writer::RankWriter;
pub use reader::{CheckpointLocation, CheckpointTensors};
pub use restore::restore;
pub use run_folder::{CheckpointSeries, RunFolder, RunLogs, RunResult};
pub use saved::{Checkpoint, Snapshot};
pub use score_config::ScoreConfig;
pub use score_input::ScoreInput;
pub use shared_folder::SharedFolder;
pub use state::{
    BestEval, EarlyStopping, LogWindow, OpenGeneration, PolicyState, Progress, TrainerState,
};
pub use storage::read_file;
pub use upload::ModelUpload;
pub use usage::{ModelArtifact, llama_cpp};
pub use verification::open_together;
pub use writer::ChunkedTensor;
