//! Prepares a run on every rank: from the start, from a checkpoint, or not at all if it is finished.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::TempDir;

use super::{
    date, learner::Learner, overview::Overview, planning::RankPlanner, push,
    quantization_check::QuantizationCheck, reference::ReferenceSetup, reporter::Reporter,
    run_inputs::RunInputs, saver::Saver, step_source::StepSource, train_loop::TrainLoop,
};
use crate::{
    checkpoint::{
        Checkpoint, PromptFormat, RunFolder, RunIdentity, SharedFolder, TrainerState,
        open_together, restore,
    },
    config::{RunPosition, Settings, optimizer_step},
    engine::{Engine, ReferenceKind},
    load::{
        DataRanks, Loader, MemoryBudget, Model, Purpose, TeacherFiles, classify_error,
        model_limits, open_model_on, scratch,
    },
    objectives,
    rewards::Rewards,
    rollout::{Collector, GenerationSchedule, RolloutSource, open_rewards},
};
use ft_config::BadConfig;
use ft_data::{Data, DataParallelShard};
use ft_graph::Mesh;
use ft_models::{formats::QuantizationConfig, nn::Method};
use ft_runtime::{backend::Backend, comm::World};

pub enum PreparedRun {
    Ready(Box<TrainLoop>),
    /// The run was already finished, after this many steps. Only rank 0 has the folder.
    Finished(Box<(Settings, Option<RunFolder>)>, usize),
}

/// Claims the output folder, opens the backend, and loads the run. Every rank must call it.
pub fn prepare(settings: Settings, world: &mut World) -> Result<PreparedRun> {
    let mesh = settings.mesh_of(world).map_err(BadConfig::mark)?;
    settings.check_feedback()?;
    let claim = || {
        let folder = RunFolder::claim(&settings, mesh.batch_group().size)?;
        push::destination(&settings)?;
        anyhow::Ok(folder)
    };
    let folder = world.without_timeout(|| world.is_leader().then(claim).transpose())?;
    let backend = settings.open_backend(world)?;
    world.without_timeout(|| load(settings, mesh, folder, backend, world))
}

/// `given` has the settings as the user wrote them, with batch sizes for one device.
fn load(
    given: Settings,
    mesh: Mesh,
    folder: Option<RunFolder>,
    backend: Box<dyn Backend>,
    world: &World,
) -> Result<PreparedRun> {
    let own_folder = || folder.as_ref().context("rank 0 has no folder");
    let replicas = world.broadcast_object(|| Ok(own_folder()?.replicas()))?;
    let mut settings = given.for_whole_job(replicas);
    settings.check_generation_batch()?;
    let temporary = folder.is_none().then(TempDir::new).transpose()?;
    let home = match &temporary {
        Some(temporary) => temporary.path(),
        None => own_folder()?.path(),
    };
    let files = open_model_on(&settings, home, world).map_err(classify_error)?;
    settings.data.template_date = Some(date::agree(&settings, &files, folder.as_ref(), world)?);
    let teachers = TeacherFiles::open_all(&settings, world)?;
    let loader = Loader::on(mesh, &settings, &files, Purpose::Training, &*backend)
        .and_then(|it| {
            it.with_teachers(&teachers, &*backend)?
                .checked_to_fit(&*backend)
        })
        .map_err(BadConfig::mark)?;

    let (tokenizer, additions) =
        crate::load::tokenizer(&settings, &files).map_err(classify_error)?;
    let limits = model_limits(&loader.config, &additions);
    let loader = loader.for_tokenizer(&tokenizer, &additions);
    let shard = DataParallelShard {
        rank: mesh.batch_group().index(world.rank()),
        size: mesh.batch_group().size,
    };
    let data = Data::prepare_on(
        DataRanks(world).if_several(),
        &settings.data_config(),
        &tokenizer,
        limits,
    )
    .map_err(classify_error)?;
    let prompt_format = PromptFormat::of_data(&data.train, data.is_conversational, &tokenizer)?;
    (settings.check_metric_for(data.labels.as_ref())).map_err(BadConfig::mark)?;
    loader.check_teachers(
        &tokenizer,
        &Vec::from_iter([&data.train].into_iter().chain(&data.eval)),
    )?;
    let batch_rows = settings.batch_rows();
    // Replicas share out the completions and not the prompts, so each reads every prompt.
    let (steps_per_epoch, data) = match settings.trainer.samples() {
        true => (
            GenerationSchedule::new(&settings, data.train.rows()).steps_per_epoch(),
            data,
        ),
        false => (
            (data.train.rows() as usize).div_ceil(batch_rows),
            data.shard(shard),
        ),
    };
    let start = RunPosition {
        step: 0,
        steps_per_epoch,
        total_steps: settings.total_steps(steps_per_epoch),
    };
    let schedule = settings.schedule(start.total_steps)?;

    let mut identity =
        RunIdentity::new(&settings, replicas, &files, &data, start.total_steps, world)?;
    (teachers.iter()).try_for_each(|it| identity.add_teacher(&it.ids, &it.settings, &it.files))?;
    check_sources(world, &identity, &data)?;
    if let Some(steps) = world.broadcast_object(|| own_folder()?.check_same_run(&identity))? {
        if world.broadcast_object(|| Ok(own_folder()?.has_weight_hashes()))? {
            let (model, stored) =
                world.local_main_process_first(|| loader.for_data(&data).open())?;
            identity.weights = stored.hashing(&files).hashes(&model, world)?;
            world.broadcast_object(|| own_folder()?.check_same_run(&identity))?;
        }
        return Ok(PreparedRun::Finished(Box::new((settings, folder)), steps));
    }
    let mut rewards = open_rewards(
        &settings,
        &files,
        &tokenizer,
        [&data.train].into_iter().chain(&data.eval),
    )?;
    let shared = SharedFolder::probe(folder.as_ref(), world)?;
    let newest = || (own_folder()?.checkpoints()).resume_point(&identity, &settings, world);
    let checkpoint = open_together(world, newest)?.flatten();
    let earlier = world.broadcast_object(|| Ok(checkpoint.as_ref().map(|it| it.state.clone())))?;

    let resumed_tokens = world.broadcast_object(|| {
        (checkpoint.as_ref()).map_or(Ok(None), |it| it.tensors().token_indices())
    })?;
    let loader = (loader.for_data(&data).resuming(resumed_tokens))
        .trains_on_chats(prompt_format == PromptFormat::Chat);
    let (mut model, stored) = world.local_main_process_first(|| loader.open())?;
    ensure!(
        !settings.sync_ref_model || matches!(model.method, Method::Full),
        BadConfig::mark(anyhow!(
            "sync_ref_model=true mixes the weights of two whole models, and this run trains an adapter: \
             remove it, or train every weight of a merged model"
        ))
    );
    let rows_read = match settings.trainer.samples() {
        true => settings.prompts_per_generation(),
        false => batch_rows,
    };
    let reward_model = rewards.as_ref().map(|it| it.model_bytes(mesh, &*backend));
    let memory = MemoryBudget::new(&settings)?
        .with_reward_model(reward_model.unwrap_or(Ok(0))?)
        .shared_by(world.local_size())
        .with_tokenizer(tokenizer.vocabulary())
        .for_data(&data, rows_read);
    let plan_for = |model: &Model| {
        let planner = RankPlanner {
            settings: &settings,
            memory: &memory,
            model,
            backend: &*backend,
            data: &data,
        };
        planner.agree(world, earlier.as_ref())
    };
    if model.precision.eight_bit.is_some() && earlier.is_none() {
        // A run that cannot fit is refused before the check, which takes minutes on a large model.
        plan_for(&model)?;
    }
    let check = QuantizationCheck::start(
        &settings,
        &model,
        &stored,
        &data.train,
        world,
        earlier.is_some(),
    )?;
    let unquantized = match (&earlier, &check) {
        (Some(earlier), _) => earlier.unquantized.clone(),
        (None, check) => check
            .iter()
            .flat_map(QuantizationCheck::outliers)
            .cloned()
            .collect(),
    };
    model.keep_dense(&unquantized);
    let plan = plan_for(&model)?;
    let progress = earlier.as_ref().map(|it| it.progress_for(&identity));
    let mut state = TrainerState {
        run: identity,
        batch_rows,
        mesh: Some(mesh.to_string()).filter(|_| mesh != Mesh::ALONE),
        micro_batch_tokens: plan.micro_batch_tokens,
        remat_policy: plan.remat.to_string(),
        unquantized,
        kv_cache_bytes: settings.trainer.samples().then_some(plan.memory.kv_cache),
        reward_files: rewards.iter().flat_map(Rewards::fingerprint).collect(),
        progress: progress.unwrap_or_default(),
    };
    let overview = Overview {
        settings: &given,
        model: &model,
        data: &data,
        plan: &plan,
        hardware: &backend.describe(),
        accelerator: backend.accelerator(),
        folder: home,
        total_steps: start.total_steps,
        steps_done: state.progress.step,
    };
    overview.announce();
    if replicas != shard.size {
        log::info!("The run keeps its batch of {batch_rows} rows on this number of devices");
    } else if replicas > 1 {
        log::info!("Batch: {batch_rows} rows over all devices");
    }
    if let Some(checkpoint) = &checkpoint {
        announce_resuming(&checkpoint.address(), &checkpoint.state, &state);
        (rewards.iter()).for_each(|it| it.warn_if_changed(&checkpoint.state.reward_files));
    }

    let stored = stored.hashing(&files);
    let parameters = stored.load_shards(&model, settings.seed, world.rank())?;
    state.run.weights = stored.hashes(&model, world)?;
    let with_optimizer = world.broadcast_object(|| {
        own_folder()?.check_same_run(&state.run)?;
        checkpoint
            .iter()
            .try_for_each(|it| it.check_same_run(&state.run))?;
        checkpoint
            .iter()
            .try_for_each(|it| check_model(it, &model))?;
        Ok(checkpoint.as_ref().is_some_and(Checkpoint::can_resume))
    })?;
    let begin = |folder: &RunFolder| {
        (folder.begin(&state.run, checkpoint.as_ref(), Reporter::LOGS))
            .with_context(|| format!("cannot begin the run in {}", folder.address().display()))?;
        scratch::keep_tokenizer(&files, folder)?;
        Reporter::start(&overview, world.local_size())
    };
    // Rank 0 measures the peak FLOP/s between these barriers, while the other ranks are idle.
    world.barrier()?;
    let reporter = folder.as_ref().map(begin).transpose()?;
    world.barrier()?;
    let reference = ReferenceKind::of(&settings, &model, files.adapter().is_some());
    let saver = Saver::new(
        (folder, shared),
        &given,
        files,
        (&tokenizer, additions),
        prompt_format,
        &model,
        memory.left_by(plan.memory),
    );
    let objective = objectives::from_settings(&settings, &model);
    let engine = Engine::new(model, backend, parameters)?.in_world(world);
    let mut learner = Learner::new(engine, objective, &settings, plan)?;
    drop(stored);
    check.map(|check| check.finish(&mut learner)).transpose()?;
    if settings.has_reference() {
        let setup = ReferenceSetup {
            settings: &settings,
            data: &data,
            state: &state,
            start,
            folder: saver.folder(),
        };
        setup.apply(&mut learner, reference)?;
    }
    if earlier.is_some() {
        let Engine {
            model,
            backend,
            reference,
            ..
        } = &mut learner.engine;
        let optimizer = with_optimizer.then(|| optimizer_step(&settings).optimizer);
        restore(
            model.trainable(),
            model.mesh,
            &mut **backend,
            world,
            checkpoint.as_ref(),
            optimizer.as_deref(),
        )?;
        reference.restored(&mut **backend)?;
        learner.engine.weights_changed();
        // A warm-up's first step has the rate 0, and changes no weight.
        let is_unchanged = (0..state.progress.step).all(|step| schedule.rate(step) == 0.0);
        learner.engine.reference.equals_policy = is_unchanged;
    }
    let mut source = StepSource::Data;
    if settings.trainer.samples() {
        let engine = &mut learner.engine;
        (rewards.iter_mut()).try_for_each(|it| it.load_model(engine))?;
        engine.kv_budget.shares_workspace = true;
        engine.keep_programs();
        let collector =
            Collector::new(&settings, &tokenizer, &engine.model.decoder.config, rewards);
        let mut rollouts =
            RolloutSource::new(&settings, collector, &data.train, plan.micro_batch_tokens);
        if let Some(open) = state.progress.generation {
            let saved = || (checkpoint.as_ref().context("rank 0 has no checkpoint")?).rollouts();
            rollouts.restore(engine, &data.train, open, saved)?;
        }
        source = StepSource::Rollouts(Box::new(rollouts));
    }
    world.barrier()?;
    Ok(PreparedRun::Ready(Box::new(TrainLoop {
        inputs: RunInputs {
            settings,
            tokenizer,
            prompt_format,
            data,
        },
        learner,
        source,
        schedule,
        start,
        state,
        saved_step: earlier.map(|state| state.progress.step),
        reporter,
        saver,
    })))
}

/// Fails if the model has changed since the checkpoint in a way that the settings do not show: by
/// added tokens, or by a starting adapter's 4-bit base. It must run before the run's record is rewritten.
fn check_model(checkpoint: &Checkpoint, model: &Model) -> Result<()> {
    let was_4_bit = checkpoint.has_4_bit_base();
    ensure!(
        was_4_bit
            == matches!(
                model.precision.stored,
                Some(QuantizationConfig::FourBit { .. })
            ),
        BadConfig::mark(anyhow!(
            "the checkpoint was trained with load_in_4bit={was_4_bit}: set load_in_4bit as that run did"
        ))
    );
    for parameter in model.trainable() {
        let (name, dims) = (&parameter.name, &parameter.shape.dims);
        if let Some(saved) = checkpoint
            .tensors()
            .shape(name)?
            .filter(|saved| saved != dims)
        {
            return Err(BadConfig::mark(anyhow!(
                "the checkpoint's `{name}` has the shape {saved:?}, and the model's is now {dims:?}. \
                 To go on without the tokens that are now added, set train_chat_markers=false"
            )));
        }
    }
    Ok(())
}

/// Fails unless all ranks have the same model and data. Each node reads its own copy, which may be
/// stale.
fn check_sources(world: &World, identity: &RunIdentity, data: &Data) -> Result<()> {
    let check = |ranks: Vec<String>| {
        let odd = ranks.iter().position(|it| *it != ranks[0]).unwrap_or(0);
        ensure!(
            odd == 0,
            "rank 0 has {}, but rank {odd} has {}: give every node the same files",
            ranks[0],
            ranks[odd]
        );
        Ok(())
    };
    world.all_reduce_object(identity.sources(data), |ranks| {
        check(ranks).map_err(BadConfig::mark)
    })
}

fn announce_resuming(checkpoint: &Path, before: &TrainerState, now: &TrainerState) {
    log::info!("Resuming from {}", checkpoint.display());
    if before.run.total_steps != now.run.total_steps {
        log::info!(
            "The run grows from {} to {} steps, and from here the learning rate is the longer run's",
            before.run.total_steps,
            now.run.total_steps
        );
    }
    let [before, now] = [before, now].map(|state| {
        let mesh = state.mesh.as_deref().unwrap_or("one device");
        format!(
            "micro_batch_tokens={} remat_policy={} on {mesh}",
            state.micro_batch_tokens, state.remat_policy
        )
    });
    if before != now {
        log::warn!(
            "it ran with {before} and goes on with {now}, so its sums may round differently"
        );
    }
}
