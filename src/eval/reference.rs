//! Finds the reference model against which `ft eval` measures a model of DPO or KTO.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{checkpoint::RunFolder, config::Settings, load::open_model_on};
use ft_runtime::comm::World;

/// A model by its Hub id or its folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelName {
    pub name: String,
    pub revision: Option<String>,
}

impl ModelName {
    /// The model that these settings start from.
    pub fn of(settings: &Settings) -> Self {
        Self {
            name: settings.model_name_or_path.clone(),
            revision: settings.model_revision.clone(),
        }
    }

    /// The reference of the model that the settings name. For a result or a checkpoint of DPO or
    /// KTO, it is the model that the run started from. An adapter from elsewhere has its base, and
    /// any other model is its own reference, as before the first step of training.
    pub fn reference_of(settings: &Settings, world: &World) -> Result<Self> {
        let model = Path::new(&settings.model_name_or_path);
        let is_run = |folder: &&Path| folder.join(RunFolder::SETTINGS).is_file();
        let name = model.file_name().unwrap_or_default().to_string_lossy();
        let holder = model.parent().filter(|_| name.starts_with("checkpoint-"));
        if let Some(run) = holder.into_iter().chain([model]).find(is_run) {
            let trained = RunFolder::settings_of(run)?;
            return Ok(Self::of(match trained.trainer.has_reference() {
                true => &trained,
                false => settings,
            }));
        }
        let scratch = TempDir::new()?;
        let files = open_model_on(settings, scratch.path(), world)?;
        Ok(match files.adapter() {
            Some(_) => Self {
                name: files.name(),
                revision: files.commit().map(String::from),
            },
            None => Self::of(settings),
        })
    }
}

impl From<&str> for ModelName {
    fn from(name: &str) -> Self {
        Self {
            name: name.into(),
            revision: None,
        }
    }
}
