//! Hears from the training loop about all that happens, and passes it on to logs and files.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use indicatif::HumanCount;

use super::{
    engine::{Engine, backend},
    flops::{Flops, measure_peak},
    model::Model,
    plan::Plan,
    profile::Profile,
    xla,
};
pub use crate::report::Phase;
use crate::{
    comm::World,
    data::Data,
    graph::Mesh,
    nn::Parameter,
    report::{
        self, EvalRow, History, Metrics, PAGE, Progress, Record, Row, Sample, Setting, SplitCounts,
        TensorBoard, TrainRow, Utilisation, write_page,
    },
    settings::{Backend, RematPolicy, Settings},
};

/// The page is rewritten no more often than this.
const REFRESH_INTERVAL: Duration = Duration::from_secs(15);
/// The split of time is logged no more often than this.
const TIMES_INTERVAL: Duration = Duration::from_secs(60);

/// What is known of a run before its first step.
pub struct Run<'a> {
    pub settings: &'a Settings,
    pub model: &'a Model,
    pub data: &'a Data,
    pub plan: &'a Plan,
    /// The backend, in words.
    pub hardware: &'a str,
    /// Where to write. For a run in a bucket, a local folder whose files are uploaded at each
    /// checkpoint and after [`Observer::end`].
    pub folder: &'a Path,
    pub total_steps: usize,
    /// The step of the checkpoint that it goes on from, or 0.
    pub steps_done: usize,
}

/// Why the loop ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Every step was taken, and the result is saved.
    Finished,
    /// The evaluation stopped improving, and the result is saved.
    StoppedEarly,
    /// It was asked to stop. There is a checkpoint, and no result.
    Interrupted,
}

pub struct Observer {
    folder: PathBuf,
    metrics: Metrics,
    progress: Progress,
    history: History,
    record: Record,
    /// Steps taken, in this process or before it.
    steps_done: usize,
    flops_per_token: f64,
    /// Opened by the first event, so that a run that fails before any leaves no file.
    board: Option<TensorBoard>,
    /// The step from which this process's events replace earlier ones, if any are wanted.
    board_from: Option<usize>,
    /// When the page was last written, and whether there has been news since.
    refreshed: Option<Instant>,
    is_stale: bool,
    times_logged: Instant,
}

impl Observer {
    /// Logs that each checkpoint keeps a copy of. Before [`Self::start`] they are put back as they
    /// were at `steps_done`, or removed if that is 0, so they need only be appended to.
    pub const LOGS: &[&str] = &[Metrics::FILE, Record::FILE];

    pub fn start(run: &Run) -> Result<Self> {
        let (mut history, resumed) = (
            History::default(),
            (run.steps_done > 0).then_some(run.steps_done),
        );
        let metrics = Metrics::resume(run.folder, resumed, |row| history.add(row))?;
        // A damaged record is no reason not to train.
        let earlier = resumed.and_then(|_| Record::read(run.folder).inspect_err(warn).ok()?);
        let record = run.record(earlier.unwrap_or_default())?;
        Ok(Self {
            folder: run.folder.into(),
            metrics,
            progress: Progress::new(run.steps_done, run.total_steps),
            history,
            record,
            steps_done: run.steps_done,
            flops_per_token: Flops::of(run.model)?.per_token_of(&run.data.train),
            board: None,
            board_from: (run.settings.wants_tensorboard())
                .then(|| resumed.map_or(0, |step| step + 1)),
            refreshed: None,
            is_stale: false,
            times_logged: Instant::now(),
        })
    }

    /// The first step is next.
    pub fn steps_begin(&mut self, settings: &Settings, engine: &mut Engine) {
        engine.profile = settings.profile.then(Profile::new);
        self.progress.begin();
    }

    /// The last step is over.
    pub fn steps_end(&mut self, engine: &mut Engine) -> Result<()> {
        if let Some(mut profile) = engine.profile.take() {
            log::info!("Time by op:\n{profile}");
            profile
                .end_trace(&self.folder)
                .unwrap_or_else(|error| warn(&error));
        }
        Ok(())
    }

    /// A step had this loss and this many input tokens, and took this long with its data.
    pub fn step(
        &mut self,
        engine: &mut Engine,
        loss: f64,
        tokens: u64,
        seconds: f64,
    ) -> Result<()> {
        self.steps_done += 1;
        if let Some(profile) = &mut engine.profile {
            profile.step(
                self.steps_done,
                Duration::from_secs_f64(seconds),
                &self.folder,
            )?;
        }
        self.progress.step(loss, tokens as f64 / seconds);
        self.record.flops += self.flops_per_token * tokens as f64;
        self.has_news();
        Ok(())
    }

    pub fn train(&mut self, row: &TrainRow) -> Result<()> {
        let useful = self.flops_per_token * row.tokens_per_second;
        let used = self
            .record
            .peak_flops
            .map(|peak| Utilisation { useful, peak });
        self.progress.train(row, used);
        if self.times_logged.elapsed() >= TIMES_INTERVAL {
            self.log_times();
        }
        self.metrics.train(row)?;
        self.history.add(Row::Train(row.clone()));
        self.has_news();
        self.on_board(|board| board.scalars(row.step, row))
    }

    pub fn eval(&mut self, row: &EvalRow) -> Result<()> {
        self.progress.eval(row);
        self.metrics.eval(row)?;
        self.history.add(Row::Eval(row.clone()));
        self.has_news();
        self.on_board(|board| board.scalars(row.step, row))
    }

    /// What the model made of some prompts after this many steps.
    pub fn samples(&mut self, step: usize, samples: &[Sample]) -> Result<()> {
        if samples.is_empty() {
            return Ok(());
        }
        self.record.add_samples(step, samples);
        // A checkpoint may be next, and the first samples cannot be made again after it.
        if step == 0 {
            self.refreshed = None;
        }
        self.has_news();
        self.on_board(|board| board.samples(step, samples))
    }

    /// Brings [`Self::LOGS`] up to date.
    pub fn before_checkpoint(&mut self) {
        self.record.steps_done = self.steps_done;
        (self.record.write(&self.folder)).unwrap_or_else(|error| warn(&error));
    }

    pub fn spent(&mut self, phase: Phase, time: Duration) {
        self.record.times.add(phase, time);
    }

    pub fn end(&mut self, ending: Ending) -> Result<()> {
        self.log_times();
        if let Some(used) = self.record.utilisation() {
            log::info!("Steps ran at {used}");
        }
        self.record.finished = ending != Ending::Interrupted;
        self.refresh();
        Ok(())
    }

    fn log_times(&mut self) {
        log::info!("Time: {}", self.record.times);
        self.times_logged = Instant::now();
    }

    fn on_board(&mut self, add: impl FnOnce(&mut TensorBoard) -> Result<()>) -> Result<()> {
        if let Some(first_step) = self.board_from.take() {
            let board = self
                .board
                .insert(TensorBoard::create(&self.folder, first_step)?);
            board.settings(first_step, &self.record.settings)?;
        }
        self.board.as_mut().map_or(Ok(()), add)
    }

    fn has_news(&mut self) {
        self.is_stale = true;
        if self
            .refreshed
            .is_none_or(|then| then.elapsed() >= REFRESH_INTERVAL)
        {
            self.refresh();
        }
    }

    /// Rewrites the record and the page. Training goes on without them.
    fn refresh(&mut self) {
        self.record.steps_done = self.steps_done;
        let Self {
            folder,
            record,
            history,
            ..
        } = &*self;
        let run = report::Run {
            folder,
            record,
            history,
        };
        (record.write(folder))
            .and_then(|()| write_page(&[run], &folder.join(PAGE)))
            .unwrap_or_else(|error| warn(&error));
        (self.refreshed, self.is_stale) = (Some(Instant::now()), false);
    }
}

/// A run that fails is the one whose last steps are worth seeing.
impl Drop for Observer {
    fn drop(&mut self) {
        if self.is_stale {
            self.refresh();
        }
    }
}

fn warn(error: &anyhow::Error) {
    log::warn!("{error:#}");
}

impl Run<'_> {
    fn devices(&self) -> String {
        match (self.model.mesh, self.hardware) {
            (Mesh::ALONE, hardware) => hardware.into(),
            (mesh, hardware) => format!("{} devices as {mesh}, each {hardware}", mesh.ranks()),
        }
    }

    /// Its record, with the samples and times of its earlier processes.
    fn record(&self, earlier: Record) -> Result<Record> {
        let Self {
            settings,
            model,
            data,
            ..
        } = self;
        let dtype = model.precision.compute;
        let eval = data.eval.iter().map(|eval| ("held-out", eval));
        let splits = [("training", &data.train)].into_iter().chain(eval);
        let peak_flops = match xla::choice(settings) {
            // A TPU admits only one client.
            Backend::Reference | Backend::Pjrt => None,
            // On a backend of its own, so that the run's holds nothing for it.
            _ => Some(
                measure_peak(&mut *backend(settings, &mut World::alone())?, dtype)?
                    * model.mesh.ranks() as f64,
            ),
        };
        Ok(Record {
            model: settings.model_name_or_path.clone(),
            parameters: elements(model.decoder.parameters.iter()),
            trainable_parameters: elements(model.trainable()),
            compute: format!("{} on {}", dtype.as_str(), self.devices()),
            total_steps: self.total_steps,
            finished: false,
            settings: Setting::all(settings)?,
            data: splits
                .map(|(name, split)| SplitCounts::new(name, split.counts()))
                .collect(),
            peak_flops,
            ..earlier
        })
    }
}

fn elements<'a>(parameters: impl Iterator<Item = &'a Parameter>) -> u64 {
    parameters
        .map(|parameter| parameter.shape.elements() as u64)
        .sum()
}

/// Logs what is about to be trained. It comes before the weights are loaded, which may take long.
pub fn announce(run: &Run) {
    let Run {
        settings,
        model,
        data,
        plan,
        ..
    } = run;
    let all = HumanCount(elements(model.decoder.parameters.iter()));
    let trainable = HumanCount(elements(model.trainable()));
    log::info!(
        "Model: {}, training {trainable} of {all} parameters",
        settings.model_name_or_path
    );
    log::info!("Training data: {}", data.train.counts());
    if let Some(eval) = &data.eval {
        log::info!("Held-out data: {}", eval.counts());
    }
    let recomputing = if plan.remat == RematPolicy::None {
        ""
    } else {
        ", recomputing activations"
    };
    let (dtype, tokens) = (model.precision.compute.as_str(), plan.micro_batch_tokens);
    let hardware = run.devices();
    log::info!("Compute: {dtype} on {hardware}, up to {tokens} tokens at a time{recomputing}");
    let whose = if model.mesh == Mesh::ALONE {
        ""
    } else {
        " on each device"
    };
    log::info!("Memory{whose}: {}", plan.memory);
}
