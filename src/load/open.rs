//! Resolves `model_name_or_path`: a Hub id, a folder, `scratch:SHAPE` or `debug:FAMILY`.

use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

use super::{debug, scratch};
use crate::config::Settings;
use ft_hub::ModelFiles;
use ft_models::shapes;
use ft_runtime::comm::World;

/// Opens the model that the settings name. A `debug:` model is first written into `run_folder`.
pub fn open_model(settings: &Settings, run_folder: &Path) -> Result<ModelFiles> {
    open_model_on(settings, run_folder, &World::alone())
}

/// Like [`open_model`], on every rank of a job. One rank on each node downloads the files.
pub fn open_model_on(settings: &Settings, run_folder: &Path, world: &World) -> Result<ModelFiles> {
    if let Some(shape) = settings.scratch_shape() {
        return scratch::open(settings, shape, world);
    }
    let name = &settings.model_name_or_path;
    world.local_main_process_first(|| match name.strip_prefix("debug:") {
        Some(family) => debug::open(family, run_folder, settings.seed),
        None => ModelFiles::open(name, settings.model_revision.as_deref()),
    })
}

/// Opens only the `config.json` of the model that the settings name, for planning. It reads no
/// weights or data, and needs the network only for a Hub model that is not a named shape.
///
/// A compiled program holds the padding token's id. So with `to_compile`, a model that is trained
/// from scratch gets that id from its tokenizer, as it will in the run.
pub fn open_config(settings: &Settings, to_compile: bool) -> Result<ModelFiles> {
    let name = &settings.model_name_or_path;
    let is_as_published = settings.model_revision.is_none() && !Path::new(name).exists();
    let config = match settings.scratch_shape() {
        Some(shape) if to_compile => scratch::config_with_token_ids(settings, shape)?,
        Some(shape) => scratch::config(settings, shape)?,
        None if name.starts_with("debug:") => {
            let folder = TempDir::new()?;
            open_model(settings, folder.path())?.config()?
        }
        None => match shapes::published(name).filter(|_| is_as_published) {
            Some(config) => config,
            None => return ModelFiles::open(name, settings.model_revision.as_deref()),
        },
    };
    ModelFiles::fresh(name, |folder| {
        scratch::write_json(folder, "config.json", &config)
    })
}
