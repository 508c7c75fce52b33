//! Finds the reference model against which `ft eval` measures a model.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{
    checkpoint::{RunFolder, RunIdentity},
    config::Settings,
    engine::Engine,
    load::{Loader, Purpose, StoredModel, classify_error, open_model_on},
};
use ft_config::BadConfig;
use ft_data::{Tokenizer, TokenizerAdditions};
use ft_graph::Shape;
use ft_runtime::comm::World;

/// A model by its Hub id or its folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelName {
    pub name: String,
    revision: Option<String>,
    /// What a run recorded of the model's files.
    identity: Option<Vec<String>>,
}

impl ModelName {
    /// The model that the run in `folder`, which has these settings, started from.
    pub fn start_of(folder: &Path, trained: &Settings) -> Self {
        Self {
            identity: RunFolder::starting_model_of(folder),
            ..Self::of(trained)
        }
    }

    fn of(settings: &Settings) -> Self {
        Self {
            revision: settings.model_revision.clone(),
            ..settings.model_name_or_path.as_str().into()
        }
    }

    /// The settings that load this model in place of theirs. It fails if the model is no longer the
    /// one that a run recorded, since every reward would then be wrong.
    pub fn in_place_of(&self, settings: &Settings, world: &World) -> Result<Settings> {
        let settings = Settings {
            model_name_or_path: self.name.clone(),
            model_revision: self.revision.clone(),
            ..settings.clone()
        };
        if let Some(recorded) = &self.identity {
            let scratch = TempDir::new()?;
            let files = open_model_on(&settings, scratch.path(), world).map_err(classify_error)?;
            let found = RunIdentity::name_model(&settings, &files)?;
            ensure!(
                found == *recorded,
                BadConfig::mark(anyhow!(
                    "it has changed since the run began: it was {}, and is now {}",
                    recorded.join(" with "),
                    found.join(" with ")
                ))
            );
        }
        Ok(settings)
    }

    /// Loads this model as the reference of the engine's, whose files are `stored`, and returns the bytes
    /// that it takes. It scores sampled completions, so it cannot run first. A common base is shared.
    pub(super) fn load_beside(
        &self,
        settings: &Settings,
        (engine, stored): (&mut Engine, &StoredModel),
        (tokenizer, additions): (&Tokenizer, &TokenizerAdditions),
    ) -> Result<usize> {
        let (world, scratch, policy) = (engine.world.clone(), TempDir::new()?, &engine.model);
        let settings = self.in_place_of(settings, &world)?;
        let files = open_model_on(&settings, scratch.path(), &world)?;
        let (mesh, backend) = (policy.mesh, &*engine.backend);
        let loader = Loader::on(mesh, &settings, &files, Purpose::Generation, backend)?
            .for_tokenizer(tokenizer, additions);
        let (model, own) = world.local_main_process_first(|| loader.open())?;
        let [ours, theirs] = [policy, &model].map(|it| {
            let config = &it.decoder.config;
            (config.family, config.vocab_size, &it.decoder.text.ropes)
        });
        ensure!(
            ours == theirs,
            BadConfig::mark(anyhow!(
                "it has another architecture or vocabulary than the model that is measured"
            ))
        );
        let tensors = match own.has_base_of(stored)? {
            true => own.load_unshared(&model, (stored, policy), settings.seed, world.rank()),
            false => own.load_shards(&model, settings.seed, world.rank()),
        }?;
        let bytes = tensors.iter().map(|it| Shape::of(&it.1).bytes()).sum();
        engine.add_reference(model, tensors).map(|()| bytes)
    }

    /// The reference of the model that the settings name. For a result or a checkpoint of DPO, KTO,
    /// GRPO or RLOO, it is the model that the run started from. An adapter from elsewhere has its base,
    /// and any other model is its own reference, as before the first step of training.
    pub fn reference_of(settings: &Settings, world: &World) -> Result<Self> {
        let model = Path::new(&settings.model_name_or_path);
        let is_run = |folder: &&Path| folder.join(RunFolder::SETTINGS).is_file();
        let name = model.file_name().unwrap_or_default().to_string_lossy();
        let holder = model.parent().filter(|_| name.starts_with("checkpoint-"));
        if let Some(run) = holder.into_iter().chain([model]).find(is_run) {
            let trained = RunFolder::settings_of(run)?;
            let trainer = trained.trainer;
            return Ok(match trainer.has_reference() || trainer.has_rewards() {
                true => Self::start_of(run, &trained),
                false => Self::of(settings),
            });
        }
        let scratch = TempDir::new()?;
        let files = open_model_on(settings, scratch.path(), world)?;
        Ok(match files.adapter() {
            Some(_) => Self {
                revision: files.commit().map(String::from),
                ..files.name().as_str().into()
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
            identity: None,
        }
    }
}
