//! Gets a run ready: anew, from a checkpoint, or not at all because it is finished.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::{
    ExactMatch, debug,
    engine::{Engine, backend},
    learner::Learner,
    model::{Loader, Purpose},
    observer::{Observer, Run, announce},
    plan::Room,
    push,
    saver::Saver,
    training::Training,
};
use crate::{
    checkpoint::{Identity, RunFolder, State},
    comm::World,
    data::{Data, Dataset, ModelLimits, Tokenizer},
    report::{EvalRow, Sample, TrainRow},
    settings::{Moment, Settings},
};

/// A run that has been checked and loaded, and is ready to train.
pub struct Trainer {
    stage: Stage,
    stop: Arc<AtomicBool>,
}

enum Stage {
    Ready(Box<Training>),
    /// An earlier start finished it after this many steps.
    Finished(Box<(Settings, RunFolder)>, usize),
}

/// What a finished run gives.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The folder that PEFT or transformers can load, or its address in a bucket.
    pub output_dir: PathBuf,
    /// The steps taken, over all starts.
    pub steps: usize,
    /// Whether an earlier start had finished the run. No model was loaded then, so all below is empty.
    pub was_finished: bool,
    /// Whether the model learnt from chats, so that its prompts should use the chat template.
    pub is_conversational: bool,
    /// Whether it learnt from pictures.
    pub has_pictures: bool,
    /// The trained tensors, under transformers' names.
    pub parameters: Vec<(String, Tensor)>,
    /// The last row of training metrics.
    pub train: Option<TrainRow>,
    /// The last evaluation, or with `load_best_model_at_end` the best.
    pub eval: Option<EvalRow>,
    /// Before and after training, with `eval_exact_match`.
    pub exact_match: Option<[ExactMatch; 2]>,
    /// The trained model's text for each of `sample_prompts`.
    pub samples: Vec<Sample>,
}

/// The error of a run that [`Trainer::stop_when`] ended. It has a checkpoint, and no result yet.
#[derive(Debug)]
pub struct Interrupted {
    /// The steps taken, which is also the checkpoint's number.
    pub step: usize,
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let step = self.step;
        write!(
            f,
            "Stopped after step {step}, and saved checkpoint-{step}. The same command goes on from there"
        )
    }
}

impl std::error::Error for Interrupted {}

impl Trainer {
    /// Claims the output folder, prepares the data, plans memory and loads the weights, with those
    /// of a checkpoint if the folder has one. Whatever can be found wrong before the first step is
    /// found here, cheapest check first.
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
            stage: Stage::new(settings)?,
            stop: Arc::default(),
        })
    }

    /// Once `flag` is set, the run finishes its step, saves a checkpoint and fails with
    /// [`Interrupted`]. The library handles no signal itself: set the flag from a handler.
    pub fn stop_when(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop: flag, ..self }
    }

    /// Trains, and saves the result.
    pub fn run(self) -> Result<Outcome> {
        match self.stage {
            Stage::Ready(training) => training.run(&self.stop),
            Stage::Finished(run, steps) => {
                let (settings, folder) = *run;
                log::info!(
                    "The run in {} is already finished, after {steps} steps. For a new one, name another output_dir",
                    settings.output_dir.display()
                );
                if settings.push_to_hub {
                    folder.fetch_result()?;
                    push::result(&settings, &folder)?;
                }
                Ok(Outcome {
                    output_dir: settings.output_dir,
                    steps,
                    was_finished: true,
                    ..Outcome::default()
                })
            }
        }
    }
}

impl Stage {
    fn new(settings: Settings) -> Result<Self> {
        let folder = RunFolder::claim(&settings)?;
        push::destination(&settings)?;
        let backend = backend(&settings, &mut World::alone())?;
        let files = debug::open_model(&settings, folder.path())?;
        let loader = Loader::new(&settings, &files, Purpose::Training, &*backend)?;

        let tokenizer = Tokenizer::load(
            &files,
            settings.data.chat_template_path.as_deref(),
            settings.data.eos_token.as_deref(),
        )?;
        let limits = ModelLimits {
            context: loader.config.context,
            vocabulary: loader.config.vocab_size,
        };
        let data = Data::prepare(&settings, &tokenizer, limits)?;
        let batch_rows = settings.batch_rows();
        let steps_per_epoch = (data.train.rows() as usize).div_ceil(batch_rows);
        let start = Moment {
            step: 0,
            steps_per_epoch,
            total_steps: settings.total_steps(steps_per_epoch),
        };
        let schedule = settings.schedule(start.total_steps)?;

        let identity = Identity::new(&settings, &files, &data, start.total_steps)?;
        if let Some(steps) = folder.admit(&identity)? {
            return Ok(Self::Finished(Box::new((settings, folder)), steps));
        }
        let checkpoint =
            folder.resume_point(&identity, settings.resume_from_checkpoint.as_deref())?;
        let earlier = checkpoint.as_ref().map(|checkpoint| &checkpoint.state);

        let (model, stored) = loader.for_data(&data).open()?;
        let splits = || [&data.train].into_iter().chain(&data.eval);
        let longest = splits().map(Dataset::longest_example).fold(1, usize::max);
        let step_tokens = if settings.data.packing {
            usize::MAX
        } else {
            batch_rows.saturating_mul(longest)
        };
        let room = Room::new(&settings)?;
        let plan_for =
            |settings: &Settings| room.plan(settings, &model, &*backend, longest, step_tokens);
        let kept = earlier.and_then(|state| plan_for(&as_planned(&settings, state)).ok());
        let plan = kept.map_or_else(|| plan_for(&settings), Ok)?;
        let state = State {
            run: identity,
            batch_rows,
            micro_batch_tokens: plan.micro_batch_tokens,
            remat_policy: plan.remat.to_string(),
            reached: earlier
                .map(|state| state.reached.clone())
                .unwrap_or_default(),
        };
        let run = Run {
            settings: &settings,
            model: &model,
            data: &data,
            plan: &plan,
            hardware: &backend.describe(),
            folder: folder.path(),
            total_steps: start.total_steps,
            steps_done: state.reached.step,
        };
        announce(&run);
        if let Some(checkpoint) = &checkpoint {
            announce_resuming(&checkpoint.address(), &checkpoint.state, &state);
        }

        let parameters = stored.load(&model, settings.seed)?;
        (folder.begin(&state.run, checkpoint.as_ref(), Observer::LOGS))
            .with_context(|| format!("cannot begin the run in {}", folder.address().display()))?;
        let observer = Observer::start(&run)?;
        let saver = Saver::new(
            folder,
            &settings,
            files,
            &tokenizer,
            &model,
            room.left_by(&plan),
        );
        let mut learner = Learner::new(Engine::new(model, backend, parameters)?, &settings, plan)?;
        if let Some(checkpoint) = &checkpoint {
            learner.load_parameters(checkpoint)?;
            learner.load_moments(checkpoint)?;
        }
        Ok(Self::Ready(Box::new(Training {
            settings,
            tokenizer,
            data,
            learner,
            schedule,
            start,
            state,
            observer,
            saver,
        })))
    }
}

/// The settings with a checkpoint's plan wherever they leave the choice open.
fn as_planned(settings: &Settings, state: &State) -> Settings {
    Settings {
        micro_batch_tokens: settings
            .micro_batch_tokens
            .or(Some(state.micro_batch_tokens)),
        remat_policy: settings.recomputation().or(state.remat_policy.parse().ok()),
        ..settings.clone()
    }
}

fn announce_resuming(checkpoint: &Path, before: &State, now: &State) {
    log::info!("Resuming from {}", checkpoint.display());
    if before.run.total_steps != now.run.total_steps {
        log::info!(
            "The run grows from {} to {} steps, and from here the learning rate is the longer run's",
            before.run.total_steps,
            now.run.total_steps
        );
    }
    let [before, now] = [before, now].map(|state| {
        format!(
            "micro_batch_tokens={} remat_policy={}",
            state.micro_batch_tokens, state.remat_policy
        )
    });
    if before != now {
        log::warn!(
            "it ran with {before} and goes on with {now}, so its sums may round differently"
        );
    }
}
