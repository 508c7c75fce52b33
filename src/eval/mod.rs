//! Measures a model: held-out loss, exact match, stop share and samples. [`Evaluator`] loads a model
//! for that alone, and the training loop calls the same functions on its own engine.

mod classes;
mod exact_match;
mod reference;
mod samples;
mod split;
mod stop_share;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use serde::Serialize;
use tempfile::TempDir;

pub(crate) use classes::class_scores;
pub use exact_match::{Answer, ExactMatch};
pub(crate) use reference::ModelName;
pub(crate) use samples::samples;
pub(crate) use split::{evaluate_split, held_out_batches, rows_at_once, sum_over_split};
pub(crate) use stop_share::WithStopShare;

use crate::{
    checkpoint::PromptFormat,
    config::{Settings, TrainerKind},
    engine::{Engine, KvBudget, Scoring},
    load::{
        DataRanks, Loader, MemoryBudget, Purpose, TeacherFiles, classify_error, model_limits,
        open_model_on,
    },
    objectives::{self, BatchSizes, MetricSums, Objective, PolicyState, Sft, TOKEN_ACCURACY},
    report::{ClassScore, Sample, StopShare, counter, describe_devices, is_nan},
    rewards::RunState,
    rollout::{Collector, HeldOut, open_rewards},
};
use ft_config::BadConfig;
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
    /// For a trainer that samples its own completions, what samples and rewards them.
    collector: Option<Collector>,
}

/// How well a model predicts some rows.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The mean of the trainer's loss: over the targets for SFT, and otherwise over the rows.
    pub eval_loss: f64,
    /// The exponential of `eval_loss`. It is NaN for all trainers but SFT.
    #[serde(skip_serializing_if = "is_nan")]
    pub eval_perplexity: f64,
    /// The share of targets that were the model's most likely token, or NaN if the trainer does
    /// not measure it.
    #[serde(skip_serializing_if = "is_nan")]
    pub eval_mean_token_accuracy: f64,
    /// The trainer's own metrics, under their names in `metrics.jsonl`, such as `eval_accuracy`.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
    /// A classifier's scores for each class.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassScore>,
    /// The number of rows that had a target.
    pub rows: u64,
    /// The number of tokens that the loss mask keeps, or that were sampled.
    pub targets: usize,
}

impl Evaluator {
    /// Prepares the rows, then loads `model_name_or_path`. No new adapter is added to it. Any
    /// reference model is the one that the model's run started from, or else an adapter's
    /// base, or else the model itself.
    pub fn new(settings: Settings, rows: Rows) -> Result<Self> {
        Self::on(settings, rows, None, World::alone())
    }

    /// Like [`new`](Self::new), against the reference model in this folder or with this Hub id.
    pub fn with_reference(settings: Settings, rows: Rows, reference: &str) -> Result<Self> {
        Self::on(settings, rows, Some(reference.into()), World::alone())
    }

    /// Like [`new`](Self::new), for one rank of a job. Every rank must make the same calls, and only
    /// the leader gets the answers.
    pub(crate) fn on(
        settings: Settings,
        rows: Rows,
        reference: Option<ModelName>,
        mut world: World,
    ) -> Result<Self> {
        let mut settings = Settings {
            use_peft: false,
            ..with_mesh_for(settings, world.size())
        };
        let trainer = settings.trainer;
        ensure!(
            reference.is_none() || settings.has_reference(),
            BadConfig::mark(anyhow!(
                "trainer={trainer} has no reference model: remove --reference, or set {}",
                if trainer.has_rewards() {
                    "beta above 0"
                } else {
                    "trainer=dpo or trainer=kto"
                }
            ))
        );
        settings.check_feedback()?;
        if trainer != TrainerKind::Sft {
            settings = settings.for_whole_job(settings.mesh(world.size())?.batch_group().size);
        }
        if !settings.has_reference() {
            return Self::open(settings, rows, None, &mut world);
        }
        let found = || world.without_timeout(|| ModelName::reference_of(&settings, &world));
        let reference = reference.map_or_else(found, Ok)?;
        if trainer.samples() {
            return Self::open(settings, rows, Some(&reference), &mut world);
        }
        let name = &reference.name;
        log::info!("The reference model, {name}, scores the rows first");
        if *name == settings.model_name_or_path {
            log::warn!(
                "{name} is its own reference model, so every reward is 0: give --reference the \
                 model that it was trained from"
            );
        }
        let (fingerprint, log_probs) = (world
            .without_timeout(|| reference.in_place_of(&settings, &world)))
        .and_then(|settings| Self::open(settings, rows, None, &mut world))
        .and_then(Self::into_log_probs)
        .with_context(|| {
            format!(
                "cannot score the rows with the reference model {name} (--reference names another)"
            )
        })?;
        let mut evaluator = Self::open(settings, rows, None, &mut world)?;
        ensure!(
            evaluator.data.counts().fingerprint == fingerprint,
            BadConfig::mark(anyhow!(
                "the reference model {name} makes other tokens of these rows: give --reference a model \
             with the same tokenizer and chat template"
            ))
        );
        evaluator.engine.reference.log_probs = log_probs;
        Ok(evaluator)
    }

    /// Loads the model, and beside it any `reference`.
    fn open(
        settings: Settings,
        rows: Rows,
        reference: Option<&ModelName>,
        world: &mut World,
    ) -> Result<Self> {
        let backend = settings.open_backend(world)?;
        world.without_timeout(|| Self::load(settings, rows, reference, backend, world))
    }

    /// The fingerprint of the rows' tokens, and each example's log-probability by its id. The model
    /// is dropped, so that two are never in memory together.
    fn into_log_probs(mut self) -> Result<(u64, HashMap<u64, f32>)> {
        let (objective, scoring) = (self.objective(), self.scoring());
        let engine = &mut self.engine;
        engine.admit_length(self.data.longest_example())?;
        let bar = leaders_counter(engine, "rows scored", self.data.rows());
        for batch in held_out_batches(&self.data, scoring.sizes) {
            let batch = engine.check_read(batch)?;
            engine.cache_reference(&*objective, &batch.examples, scoring.budget)?;
            bar.set_position(batch.next.row);
        }
        // A rank must not leave while another may still ask for its rows.
        engine.world.barrier()?;
        let log_probs = std::mem::take(&mut engine.reference.log_probs);
        Ok((self.data.counts().fingerprint, log_probs))
    }

    fn objective(&self) -> Arc<dyn Objective> {
        objectives::from_settings(&self.settings, &self.engine.model)
    }

    fn scoring(&self) -> Scoring {
        Scoring {
            budget: self.settings.micro_batch_tokens.unwrap_or(BUDGET),
            sizes: BatchSizes::evaluation(&self.settings),
        }
    }

    fn load(
        settings: Settings,
        rows: Rows,
        reference: Option<&ModelName>,
        backend: Box<dyn Backend>,
        world: &World,
    ) -> Result<Self> {
        let (mesh, scratch) = (settings.mesh_of(world)?, TempDir::new()?);
        let files = open_model_on(&settings, scratch.path(), world)?;
        let loader = Loader::on(mesh, &settings, &files, Purpose::Generation, &*backend)?;
        loader.check_trainer(None)?;
        let teachers = TeacherFiles::open_all(&settings, world)?;
        let loader = loader
            .with_teachers(&teachers, &*backend)?
            .checked_to_fit(&*backend)?;
        let (tokenizer, additions) = crate::load::tokenizer(&settings, &files)?;
        let limits = model_limits(&loader.config, &additions);
        let (data, is_conversational) = Data::for_evaluation(
            DataRanks(world).if_several(),
            &settings.data_config(),
            &tokenizer,
            limits,
            rows,
        )
        .map_err(classify_error)?;
        loader.check_trainer(data.labels())?;
        loader.check_teachers(&tokenizer, &[&data])?;
        let prompt_format = PromptFormat::of_data(&data, is_conversational, &tokenizer)?;
        log::info!("Model: {}", settings.model_name_or_path);
        log::info!("Data: {}", data.counts());

        let mut rewards = open_rewards(&settings, &files, &tokenizer, [&data])?;
        // Replicas share out sampled completions and not their prompts, so each reads every prompt.
        let data = data.shard(match settings.trainer.samples() {
            true => DataParallelShard::ALL,
            false => DataParallelShard {
                rank: mesh.batch_group().index(world.rank()),
                size: mesh.batch_group().size,
            },
        });
        let loader = loader.for_tokenizer(&tokenizer, &additions);
        let (model, stored) = world.local_main_process_first(|| loader.open())?;
        let hardware = describe_devices(mesh, &backend.describe());
        log::info!("Compute: {} on {hardware}", model.precision);
        let reward_model = rewards.as_ref().map(|it| it.model_bytes(mesh, &*backend));
        let memory = MemoryBudget::new(&settings)?
            .with_reward_model(reward_model.unwrap_or(Ok(0))?)
            .shared_by(world.local_size());
        let mut free = memory.free_beside(&settings, &model, &*backend);
        let parameters = stored.load_shards(&model, settings.seed, world.rank())?;
        let mut engine = Engine::new(model, backend, parameters)?.in_world(world);
        if let Some(reference) = reference {
            let name = &reference.name;
            log::info!("Reference model: {name}");
            let loaded =
                reference.load_beside(&settings, (&mut engine, &stored), (&tokenizer, &additions));
            free = free.saturating_sub(loaded.with_context(|| {
                format!("cannot load the reference model {name} (--reference names another, and beta=0 needs none)")
            })?);
        }
        (rewards.iter_mut()).try_for_each(|it| it.load_model(&mut engine))?;
        let config = &engine.model.decoder.config;
        let collector = (settings.trainer.samples())
            .then(|| Collector::new(&settings, &tokenizer, config, rewards));
        engine.kv_budget = KvBudget::of_free(&settings, &*engine.backend, free);
        world.barrier()?;
        Ok(Self {
            settings,
            engine,
            tokenizer,
            data,
            prompt_format,
            sums: None,
            collector,
        })
    }

    /// The trainer's loss and metrics. For SFT, every target has the same weight in them.
    pub fn evaluate(&mut self) -> Result<Evaluation> {
        let (sums, counts) = (self.sums()?, self.data.counts());
        let mut means = sums.means();
        let mut evaluation = Evaluation {
            eval_loss: sums.mean_loss(),
            eval_perplexity: f64::NAN,
            eval_mean_token_accuracy: means.remove(TOKEN_ACCURACY).unwrap_or(f64::NAN),
            metrics: BTreeMap::new(),
            classes: class_scores(self.engine.model.labels.as_ref(), &sums.examples),
            rows: counts.rows - counts.dropped.rows,
            targets: counts.supervised_tokens as usize,
        };
        if self.settings.trainer == TrainerKind::Sft {
            (evaluation.eval_perplexity, evaluation.targets) =
                (sums.mean_loss().exp(), sums.normalizer);
        } else {
            let named = means
                .into_iter()
                .map(|(name, mean)| (format!("eval_{name}"), mean));
            evaluation.metrics.extend(named);
            if let Some(&(tokens, _)) = sums.batch_metrics.get("completions/mean_length") {
                evaluation.targets = tokens.round() as usize;
            }
        }
        Ok(evaluation)
    }

    /// How often the stop token ranks first at the end of a reply. Plain text without prompts has no replies.
    pub fn stop_share(&mut self) -> Result<Option<StopShare>> {
        if self.settings.trainer != TrainerKind::Sft {
            return Ok(None);
        }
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
        self.engine.admit_length(self.data.longest_example())?;
        let sums = match self.settings.trainer {
            TrainerKind::Sft => self.sums_with_stop_share()?,
            trainer if trainer.samples() => self.sums_of_completions()?,
            _ => {
                let (objective, scoring) = (self.objective(), self.scoring());
                let bar = leaders_counter(&self.engine, "rows scored", self.data.rows());
                let count = |sums: &MetricSums| bar.inc(sums.normalizer as u64);
                evaluate_split(&mut self.engine, &objective, &self.data, scoring, count)?
            }
        };
        ensure!(
            sums.loss.is_finite(),
            "the loss is not finite: the weights of {} are damaged, or overflow",
            self.settings.model_name_or_path
        );
        Ok(self.sums.insert(sums).clone())
    }

    /// The sums over completions that the model samples for the rows' prompts.
    fn sums_of_completions(&mut self) -> Result<MetricSums> {
        let held_out = HeldOut {
            settings: &self.settings,
            tokenizer: &self.tokenizer,
            data: &self.data,
            objective: &*self.objective(),
            scoring: self.scoring(),
            policy: PolicyState::default(),
            run: RunState::default(),
        };
        let collector = (self.collector.as_mut()).context("this trainer samples nothing")?;
        let bar = leaders_counter(&self.engine, "prompts answered", self.data.rows());
        held_out.measure(&mut self.engine, collector, |batch| {
            bar.inc((batch.completions.len() / batch.group_size) as u64);
        })
    }

    /// SFT's sums, from a pass that also measures the stop share.
    fn sums_with_stop_share(&mut self) -> Result<MetricSums> {
        let budget = self.scoring().budget;
        let Self {
            settings,
            engine,
            tokenizer,
            data,
            ..
        } = self;
        let bar = leaders_counter(engine, "targets scored", data.counts().supervised_tokens);
        let sft = Sft {
            label_smoothing: settings.label_smoothing_factor as f32,
        };
        sum_over_split(data, |examples| {
            let examples = examples?;
            let objective = WithStopShare::on(&examples, sft, tokenizer, self.prompt_format)?;
            let objective: Arc<dyn Objective> = Arc::new(objective);
            let sums = engine.evaluate(&objective, &examples, budget)?;
            bar.inc(sums.normalizer as u64);
            Ok(sums)
        })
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
        let trainer = self.settings.trainer;
        ensure!(
            trainer == TrainerKind::Sft,
            "trainer={trainer} has no expected answer to compare a generated one with"
        );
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
