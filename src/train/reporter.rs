//! Writes the training loop's events to the terminal, `metrics.jsonl`, TensorBoard and the report
//! page. Only rank 0 has a [`Reporter`].

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use indicatif::HumanBytes;

use super::{overview::Overview, rows::StepCost};
use crate::{
    config::Settings,
    engine::{Engine, Profile, TrainerFlops},
    report::{
        AnswerScores, ClassResults, ClassScore, CollectiveWait, CompletionLog, EvalRow, History,
        Metrics, MetricsLine, PAGE, ProgressDisplay, RecordedGroup, ReportedRun, RunPhase,
        RunRecord, Sample, SampledBatch, SlowLinkCheck, StallCheck, StopShare, TensorBoard,
        TrainRow, write_page,
    },
};

/// The report page is rewritten no more often than this.
const REFRESH_INTERVAL: Duration = Duration::from_secs(15);
/// The breakdown of time by phase is logged no more often than this.
const TIMES_INTERVAL: Duration = Duration::from_secs(60);

pub struct Reporter {
    folder: PathBuf,
    metrics: Metrics,
    progress: ProgressDisplay,
    history: History,
    record: RunRecord,
    /// The number of steps taken, including those before a resume.
    steps_done: usize,
    flops_per_token: f64,
    /// CPU ranks have no such check, since their collectives are slow by design.
    slow_links: Option<SlowLinkCheck>,
    completions: Option<CompletionLog>,
    stalls: StallCheck,
    /// The TensorBoard file. The first event creates it, so a run that fails earlier leaves none.
    board: Option<TensorBoard>,
    /// Until `board` is created, the step from which its events replace those of earlier processes.
    /// It is `None` if TensorBoard is off.
    board_from: Option<usize>,
    /// When the report page was last written.
    refreshed: Option<Instant>,
    /// Whether anything has happened since the page was last written.
    is_stale: bool,
    times_logged: Instant,
}

impl Reporter {
    /// The log files that each checkpoint keeps a full copy of. Before [`Self::start`], they and the
    /// metrics must be restored from the checkpoint, or removed if the run starts from step 0.
    pub const LOGS: &[&str] = &[RunRecord::FILE];

    pub fn start(run: &Overview, devices_per_node: usize) -> Result<Self> {
        let (mut history, resumed) = (
            History::default(),
            (run.steps_done > 0).then_some(run.steps_done),
        );
        let metrics = Metrics::resume(run.folder, resumed, |row| history.add(row))?;
        // A damaged record is no reason not to train.
        let earlier = resumed.and_then(|_| RunRecord::read(run.folder).inspect_err(warn).ok()?);
        let nodes = run.model.mesh.ranks().div_ceil(devices_per_node);
        let flops = TrainerFlops::of(run.settings, run.model)?;
        let record = run.record(earlier.unwrap_or_default())?;
        Ok(Self {
            folder: run.folder.into(),
            metrics,
            progress: ProgressDisplay::new(run.steps_done, run.total_steps),
            history,
            record,
            steps_done: run.steps_done,
            flops_per_token: flops.in_steps(flops.per_token_of(&run.data.train)),
            slow_links: (run.accelerator.as_ref())
                .map(|_| SlowLinkCheck::new(devices_per_node, nodes)),
            completions: CompletionLog::open(run.settings, run.folder, resumed)?,
            stalls: StallCheck::default(),
            board: None,
            board_from: (run.settings.wants_tensorboard())
                .then(|| resumed.map_or(0, |step| step + 1)),
            refreshed: None,
            is_stale: false,
            times_logged: Instant::now(),
        })
    }

    /// Starts the clock and any profiler, just before the first step.
    pub fn on_train_begin(&mut self, settings: &Settings, engine: &mut Engine) {
        engine.profile = settings.profile.then(Profile::new);
        self.progress.begin();
    }

    /// Stops any profiler and prints its table, after the last step.
    pub fn on_train_end(&mut self, engine: &mut Engine) {
        if let Some(mut profile) = engine.profile.take() {
            log::info!("Time by op:\n{profile}");
            profile
                .end_trace(&self.folder)
                .unwrap_or_else(|error| warn(&error));
        }
    }

    pub fn record(&self) -> &RunRecord {
        &self.record
    }

    /// Records a step's loss, and what the step took.
    pub fn on_step_end(&mut self, engine: &mut Engine, loss: f64, cost: StepCost) -> Result<()> {
        let (tokens, seconds) = (cost.tokens, cost.seconds);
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
        if let Some(waited) = cost.collective_wait {
            let wait = CollectiveWait {
                seconds: waited,
                of_seconds: seconds,
            };
            self.record
                .collective_wait
                .get_or_insert_default()
                .add(wait);
            if let Some(warning) = self.slow_links.as_mut().and_then(|check| check.step(wait)) {
                log::warn!("{warning}");
            }
        }
        self.mark_stale();
        Ok(())
    }

    /// Records a generation batch, before the end of the step that it was sampled for.
    pub fn on_rollouts(&mut self, batch: SampledBatch) {
        let step = self.steps_done + 1;
        for warning in self.stalls.batch(&batch) {
            log::warn!("{warning}");
        }
        if let Some(group) = RecordedGroup::of(step, &batch) {
            group.add_to(&mut self.record.groups);
        }
        if let Some(log) = &mut self.completions {
            log.add(step, batch);
        }
    }

    /// Records a batch of held-out completions, before [`Self::on_evaluate`].
    pub fn on_held_out_rollouts(&mut self, batch: SampledBatch) {
        if let Some(log) = &mut self.completions {
            log.add_held_out(batch);
        }
    }

    /// After a step that logs no row, prints a line if nothing has been printed for a long time.
    pub fn on_unlogged_step(&mut self) {
        self.progress.break_silence();
    }

    pub fn on_log(&mut self, mut row: TrainRow) -> Result<()> {
        let useful = self.flops_per_token * row.tokens_per_second;
        row.mfu = self.record.peak_flops.map(|peak| useful / peak);
        let row = &row;
        if let Some(log) = &self.completions {
            log.log(row.step).unwrap_or_else(|error| warn(&error));
        }
        self.progress.train(row);
        self.metrics.add(row)?;
        self.history.add(MetricsLine::Train(row.clone()));
        if self.times_logged.elapsed() >= TIMES_INTERVAL {
            self.log_times();
        }
        self.mark_stale();
        let group = self.record.groups.last().cloned();
        self.on_board(|board| {
            board.scalars(row.step, row)?;
            group.map_or(Ok(()), |group| board.group(row.step, &group))
        })
    }

    pub fn on_evaluate(&mut self, row: &EvalRow) -> Result<()> {
        if let Some(log) = &mut self.completions {
            (log.log_held_out(row.step)).unwrap_or_else(|error| warn(&error));
        }
        self.progress.eval(row);
        self.metrics.add(row)?;
        self.history.add(MetricsLine::Eval(row.clone()));
        self.mark_stale();
        self.on_board(|board| board.scalars(row.step, row))
    }

    /// Records the text that the model generated after `step`.
    pub fn on_samples(&mut self, step: usize, samples: &[Sample]) -> Result<()> {
        if samples.is_empty() {
            return Ok(());
        }
        self.record.add_samples(step, samples);
        // The untrained model's samples cannot be generated after a resume, so they are written at once.
        if step == 0 {
            self.refreshed = None;
        }
        self.mark_stale();
        self.on_board(|board| board.samples(step, samples))
    }

    pub fn on_answers(&mut self, scores: AnswerScores) {
        self.record.answers = Some(scores);
    }

    /// Records how well a classifier's weights of `step` find each class.
    pub fn on_classes(&mut self, step: usize, scores: Vec<ClassScore>) {
        self.record.classes = (!scores.is_empty()).then_some(ClassResults { step, scores });
    }

    pub fn on_stop_share(&mut self, share: Option<StopShare>) {
        self.record.stop_share = share;
    }

    /// Brings [`Self::LOGS`] up to date.
    pub fn before_checkpoint(&mut self) {
        self.record.steps_done = self.steps_done;
        (self.record.write(&self.folder)).unwrap_or_else(|error| warn(&error));
    }

    pub fn add_time(&mut self, phase: RunPhase, time: Duration) {
        self.record.times.add(phase, time);
    }

    /// Writes the final report, for a run that is finished or else was halted.
    pub fn on_run_end(&mut self, is_finished: bool) {
        if let Some(warning) = self.stalls.at_end().filter(|_| is_finished) {
            log::warn!("{warning}");
        }
        self.log_times();
        self.record.finished = is_finished;
        self.refresh();
    }

    fn log_times(&mut self) {
        log::info!("Time: {}", self.record.times);
        if let Some(used) = self.record.utilisation() {
            log::info!("Steps ran at {used}");
        }
        if let Some(wait) = self.record.collective_wait {
            log::info!("Steps waited for collectives for {wait}");
        }
        if let Some(row) = &self.history.train {
            log::info!("Peak memory: {}", HumanBytes(row.peak_memory));
        }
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

    fn mark_stale(&mut self) {
        self.is_stale = true;
        if self
            .refreshed
            .is_none_or(|then| then.elapsed() >= REFRESH_INTERVAL)
        {
            self.refresh();
        }
    }

    /// Rewrites the record and the report page. A failure is only a warning, so training goes on.
    fn refresh(&mut self) {
        self.record.steps_done = self.steps_done;
        let Self {
            folder,
            record,
            history,
            ..
        } = &*self;
        let run = ReportedRun {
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

/// The page is brought up to date on drop, so that a failed run's last steps can be seen.
impl Drop for Reporter {
    fn drop(&mut self) {
        if self.is_stale {
            self.refresh();
        }
    }
}

fn warn(error: &anyhow::Error) {
    log::warn!("{error:#}");
}
