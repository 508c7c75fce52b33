//! Loads a model for generation, and further adapters beside it that share its base.

use anyhow::{Result, anyhow};

use super::served_model::ServedModel;
use crate::{
    config::Settings,
    engine::{Engine, KvBudget},
    load::{Loader, MemoryBudget, Model, Purpose, StoredModel},
};
use ft_config::BadConfig;
use ft_data::Tokenizer;
use ft_graph::Shape;
use ft_hub::ModelFiles;
use ft_runtime::{backend::Backend, comm::World};

/// A model whose weights have been found, but not read.
struct OpenedModel {
    files: ModelFiles,
    model: Model,
    stored: StoredModel,
    /// Loaded already if it may change the size of the weights.
    tokenizer: Option<Tokenizer>,
}

/// Loads `model_name_or_path` and then `others`. Every rank must call it.
pub fn open(
    settings: &Settings,
    others: &[String],
    mut world: World,
) -> Result<(Engine, Vec<ServedModel>)> {
    let backend = settings.open_backend(&mut world)?;
    world.without_timeout(|| load(settings, others, backend, &world))
}

fn load(
    settings: &Settings,
    others: &[String],
    backend: Box<dyn Backend>,
    world: &World,
) -> Result<(Engine, Vec<ServedModel>)> {
    let budget = MemoryBudget::new(settings)?.shared_by(world.local_size());
    let first = OpenedModel::new(settings, &*backend, world)?;
    let (model, stored) = (first.model, first.stored);
    let mut free = budget.free_beside(settings, &model, &*backend);
    let (tokenizer, parameters) = rayon::join(
        || tokenizer(first.tokenizer, &first.files, settings),
        || stored.load_shards(&model, settings.seed, world.rank()),
    );
    let base_config = first.files.config()?;
    let config = model.decoder.config.clone();
    let mut models = vec![ServedModel::new(settings, first.files, tokenizer?, config)];
    let mut engine = Engine::new(model, backend, parameters?)?.in_world(world);

    for name in others {
        let settings = &Settings {
            model_name_or_path: name.clone(),
            ..settings.clone()
        };
        let other = OpenedModel::new(settings, &*engine.backend, world)?;
        if other.files.config()? != base_config
            || other.model.precision.stored != engine.model.precision.stored
            || !other.stored.has_base_of(&stored)?
        {
            return Err(BadConfig::mark(anyhow!(
                "{name} and {} do not have the same base model in the same precision, and only \
                 adapters of one base can be loaded together: start a server for each",
                models[0].name
            )));
        }
        let own = (other.stored).load_unshared(
            &other.model,
            (&stored, &engine.model),
            settings.seed,
            world.rank(),
        )?;
        free = free.saturating_sub(own.iter().map(|it| Shape::of(&it.1).bytes()).sum());
        let tokenizer = self::tokenizer(other.tokenizer, &other.files, settings)?;
        let config = other.model.decoder.config.clone();
        models.push(ServedModel::new(settings, other.files, tokenizer, config));
        engine.add_adapter(other.model, own)?;
    }
    engine.kv_budget = KvBudget::of_free(settings, &*engine.backend, free);
    world.barrier()?;
    Ok((engine, models))
}

impl OpenedModel {
    fn new(settings: &Settings, backend: &dyn Backend, world: &World) -> Result<Self> {
        let (mesh, name) = (settings.mesh_of(world)?, &settings.model_name_or_path);
        let revision = settings.model_revision.as_deref();
        let files = world.local_main_process_first(|| ModelFiles::open(name, revision))?;
        let mut loader = Loader::on(mesh, settings, &files, Purpose::Generation, backend)?;
        if loader.config.num_labels.is_some() {
            return Err(BadConfig::mark(anyhow!(
                "{name} is a reward model or a classifier, and writes no text: score texts with \
                 `ft generate {name} --input FILE`, or use a language model"
            )));
        }
        let load = || Tokenizer::for_settings(&files, &settings.data);
        let early = settings.data.may_add_tokens().then(load).transpose()?;
        if let Some((tokenizer, additions)) = &early {
            loader = loader.for_tokenizer(tokenizer, additions);
        }
        let (model, stored) = world.local_main_process_first(|| loader.open())?;
        Ok(Self {
            files,
            model,
            stored,
            tokenizer: early.map(|(tokenizer, _)| tokenizer),
        })
    }
}

fn tokenizer(
    early: Option<Tokenizer>,
    files: &ModelFiles,
    settings: &Settings,
) -> Result<Tokenizer> {
    early.map_or_else(|| Ok(Tokenizer::for_settings(files, &settings.data)?.0), Ok)
}
