//! Measures a model: held-out loss, exact match, stop share and samples. [`Evaluator`] loads a model
//! for that alone, and the training loop calls the same functions on its own engine.

mod classes;
mod exact_match;
mod normal_form;
mod samples;
mod split;
mod stop_share;

use std::sync::Arc;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use serde::Serialize;
use tempfile::TempDir;

pub use exact_match::{Answer, ExactMatch};
pub(crate) use samples::samples;
pub(crate) use split::{rows_at_once, sum_over_split};
pub(crate) use stop_share::WithStopShare;

use crate::{
    checkpoint::PromptFormat,
    config::Settings,
    engine::{Engine, KvBudget},
    load::{DataRanks, Loader, MemoryBudget, Purpose, classify_error, model_limits, open_model_on},
    objectives::{MetricSums, Objective, Sft, TOKEN_ACCURACY},
    report::{Sample, StopShare, counter, describe_devices},
};
use ft_data::{Data, DataParallelShard, Dataset, Rows, Tokenizer};
use ft_runtime::{backend::Backend, comm::World};

/// The default `micro_batch_tokens`. It needs no memory plan, since no activations are saved.
const BUDGET: usize = 1024;

/// Measures a model, an adapter or a run's result on held-out rows.
pub struct Evaluator {
    settings: Settings,
    engine: Engine,
    tokenizer: Tokenizer,
    data: Dataset,
    /// The format of the data's prompts, in which `sample_prompts` are given to the model.
    prompt_format: PromptFormat,
    /// The sums over all rows, once they have been measured.
    sums: Option<MetricSums>,
}

/// How well a model predicts some rows.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The mean loss of a target.
    pub eval_loss: f64,
    /// The exponential of `eval_loss`.
    pub eval_perplexity: f64,
    /// The share of targets that were the model's most likely token.
    pub eval_mean_token_accuracy: f64,
    /// The number of rows that had a target.
    pub rows: u64,
    /// The number of tokens that the loss mask keeps.
    pub targets: usize,
}

impl Evaluator {
    /// Prepares the rows, then loads `model_name_or_path`. No new adapter is added to it.
    pub fn new(settings: Settings, rows: Rows) -> Result<Self> {
        Self::on(settings, rows, World::alone())
    }

    /// Like [`new`](Self::new), for one rank of a job. Every rank must make the same calls, and only
    /// the leader gets the answers.
    pub(crate) fn on(settings: Settings, rows: Rows, mut world: World) -> Result<Self> {
        let settings = Settings {
            use_peft: false,
            ..with_mesh_for(settings, world.size())
        };
        let backend = settings.open_backend(&mut world)?;
        world.without_timeout(|| Self::load(settings, rows, backend, &world))
    }

    fn load(
        settings: Settings,
        rows: Rows,
        backend: Box<dyn Backend>,
        world: &World,
    ) -> Result<Self> {
        let (mesh, scratch) = (settings.mesh_of(world)?, TempDir::new()?);
        let files = open_model_on(&settings, scratch.path(), world)?;
        let loader = Loader::on(mesh, &settings, &files, Purpose::Generation, &*backend)?;
        let (tokenizer, additions) = Tokenizer::for_settings(&files, &settings.data)?;
        let limits = model_limits(&loader.config, &additions);
        let (data, is_conversational) = Data::for_evaluation(
            DataRanks(world).if_several(),
            &settings.data_config(),
            &tokenizer,
            limits,
            rows,
        )
        .map_err(classify_error)?;
        let prompt_format = PromptFormat::of_data(&data, is_conversational, &tokenizer)?;
        log::info!("Model: {}", settings.model_name_or_path);
        log::info!("Data: {}", data.counts());

        let data = data.shard(DataParallelShard {
            rank: mesh.batch_group().index(world.rank()),
            size: mesh.batch_group().size,
        });
        let loader = loader.for_tokenizer(&tokenizer, &additions);
        let (model, stored) = world.local_main_process_first(|| loader.open())?;
        let hardware = describe_devices(mesh, &backend.describe());
        log::info!("Compute: {} on {hardware}", model.precision);
        let memory = MemoryBudget::new(&settings)?.shared_by(world.local_size());
        let free = memory.free_beside(&settings, &model, &*backend);
        let parameters = stored.load_shards(&model, settings.seed, world.rank())?;
        let mut engine = Engine::new(model, backend, parameters)?.in_world(world);
        engine.kv_budget = KvBudget::of_free(&settings, &*engine.backend, free);
        world.barrier()?;
        Ok(Self {
            settings,
            engine,
            tokenizer,
            data,
            prompt_format,
            sums: None,
        })
    }

    /// The loss and the token accuracy, in which every target has the same weight.
    pub fn evaluate(&mut self) -> Result<Evaluation> {
        let (sums, counts) = (self.sums()?, self.data.counts());
        Ok(Evaluation {
            eval_loss: sums.mean_loss(),
            eval_perplexity: sums.mean_loss().exp(),
            eval_mean_token_accuracy: sums.means().remove(TOKEN_ACCURACY).unwrap_or(f64::NAN),
            rows: counts.rows - counts.dropped.rows,
            targets: sums.normalizer,
        })
    }

    /// How often the stop token ranks first at the end of a reply. Plain text without prompts has no replies.
    pub fn stop_share(&mut self) -> Result<Option<StopShare>> {
        Ok(WithStopShare::share(
            &self.sums()?,
            self.prompt_format,
            true,
        ))
    }

    /// Runs the model over the rows, the first time that it is called.
    fn sums(&mut self) -> Result<MetricSums> {
        if let Some(sums) = &self.sums {
            return Ok(sums.clone());
        }
        let Self {
            settings,
            engine,
            tokenizer,
            data,
            ..
        } = self;
        let budget = settings.micro_batch_tokens.unwrap_or(BUDGET);
        engine.admit_length(data.longest_example())?;
        let bar = leaders_counter(engine, "targets scored", data.counts().supervised_tokens);
        let sft = Sft {
            label_smoothing: settings.label_smoothing_factor as f32,
        };
        let sums = sum_over_split(data, |examples| {
            let examples = examples?;
            let objective = WithStopShare::on(&examples, sft, tokenizer, self.prompt_format)?;
            let objective: Arc<dyn Objective> = Arc::new(objective);
            let sums = engine.evaluate(&objective, &examples, budget)?;
            bar.inc(sums.normalizer as u64);
            Ok(sums)
        })?;
        ensure!(
            sums.loss.is_finite(),
            "the loss is not finite: the weights of {} are damaged, or overflow",
            settings.model_name_or_path
        );
        Ok(self.sums.insert(sums).clone())
    }

    /// The model's text for each of `sample_prompts`.
    pub fn samples(&mut self) -> Result<Vec<Sample>> {
        samples(
            &mut self.engine,
            &self.tokenizer,
            &self.settings,
            self.prompt_format,
        )
    }

    /// Fails, saying why, unless each row has a prompt for the model to answer.
    pub fn check_prompts(&self) -> Result<()> {
        ExactMatch::check(&self.engine.world, &self.data)
    }

    /// Answers each row's prompt, and calls `on_answer` with each answer in file order.
    pub fn answer(
        &mut self,
        mut on_answer: impl FnMut(&Answer) -> Result<()>,
    ) -> Result<ExactMatch> {
        let Self {
            settings,
            engine,
            tokenizer,
            data,
            ..
        } = self;
        let bar = leaders_counter(engine, "rows answered", data.example_count());
        ExactMatch::measure(engine, tokenizer, data, settings, |answer| {
            bar.inc(1);
            on_answer(answer)
        })
    }
}

/// The settings with a mesh that fits `ranks`. A run is often evaluated on other devices than it was
/// trained on. If its mesh does not divide them, FSDP over all of them takes the least memory.
fn with_mesh_for(settings: Settings, ranks: usize) -> Settings {
    if settings.mesh(ranks).is_ok() {
        return settings;
    }
    if ranks > 1 {
        log::info!("The settings' mesh does not divide {ranks} devices, so FSDP takes them all");
    }
    Settings {
        fsdp_parallelism: -1,
        context_parallelism: 1,
        tensor_parallelism: 1,
        ..settings
    }
}

/// A progress bar that only the leader draws.
fn leaders_counter(engine: &Engine, things: &'static str, total: u64) -> ProgressBar {
    match engine.world.is_leader() {
        true => counter(things, total),
        false => ProgressBar::hidden(),
    }
}
