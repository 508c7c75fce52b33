//! The training loop: takes steps, and logs, evaluates and saves when the settings say so.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    learner::Learner,
    outcome::{Outcome, halt_error},
    push,
    reporter::Reporter,
    rows::{self, StepCost},
    run_inputs::RunInputs,
    saver::{AfterSave, Saver},
    step_source::StepSource,
    validator::{Validator, value_of},
};
use crate::{
    checkpoint::TrainerState,
    config::{Interval, RunPosition, SaveStrategy},
    engine::{Engine, Halt, local_batch::all_reduce_over_batch},
    eval::ExactMatch,
    report::{EvalRow, RunPhase, peak_memory},
};
use ft_data::Batch;
use ft_models::optim::Schedule;

/// One rank's part of a run in progress.
pub struct TrainLoop {
    pub inputs: RunInputs,
    pub learner: Learner,
    pub source: StepSource,
    pub schedule: Schedule,
    /// The run's position at step 0, which holds the steps in an epoch and in the whole run.
    pub start: RunPosition,
    /// Everything but the tensors that a checkpoint must hold for an exact resume.
    pub state: TrainerState,
    /// The step of the newest checkpoint that the run could be resumed from.
    pub saved_step: Option<usize>,
    // Fields drop in order: the reporter writes its last files, and then the saver uploads them.
    /// Only rank 0 has a reporter.
    pub reporter: Option<Reporter>,
    pub saver: Saver,
}

impl TrainLoop {
    /// Takes the remaining steps, and saves the result. If `stop` is set, the data cannot be read
    /// or a reward fails, it saves a checkpoint and fails.
    pub fn run(mut self, stop: Arc<AtomicBool>) -> Result<Outcome> {
        self.learner.engine.stop = Some(stop);
        let halt = match self.run_to_end() {
            Err(error) => error.downcast::<Halt>()?,
            outcome => return outcome,
        };
        // Bad data before the first step leaves no checkpoint, so the folder accepts corrected data.
        let has_progress = self.step() > 0 || !matches!(halt, Halt::UnreadableData { .. });
        if has_progress && self.saved_step != Some(self.step()) {
            self.save(AfterSave::Exit)?;
        }
        self.saver.wait()?;
        if let Some(reporter) = &mut self.reporter {
            reporter.on_train_end(&mut self.learner.engine);
            reporter.on_run_end(false);
        }
        // A rank that returned its error early would end the job while rank 0 is still writing.
        self.learner.engine.world.barrier()?;
        Err(halt_error(halt, self.step()))
    }

    fn run_to_end(&mut self) -> Result<Outcome> {
        if self.step() == 0 {
            if self.inputs.settings.eval_on_start || self.inputs.settings.scores_answers() {
                let matches = self.evaluate_with_exact_match()?;
                self.state.progress.first_answers = serde_json::to_value(matches)?;
            }
            self.validator().samples()?;
        } else if !self.is_over() && self.state.progress.owes_evaluation {
            // A finished run is being extended, and its checkpoint's logs lack its last evaluation.
            self.evaluate_with_exact_match()?;
            self.state.progress.owes_evaluation = false;
        }
        self.evaluate_if_due()?;
        if let Some(reporter) = &mut self.reporter {
            reporter.on_train_begin(&self.inputs.settings, &mut self.learner.engine);
        }
        self.train()?;
        if let Some(reporter) = &mut self.reporter {
            reporter.on_train_end(&mut self.learner.engine);
        }
        self.finish()
    }

    /// Takes steps until the run is over.
    fn train(&mut self) -> Result<()> {
        let mut batches = self.source.batches(&self.inputs, &self.state);
        while !self.is_over() {
            self.train_step(&mut batches)?;
            let now = RunPosition {
                step: self.step(),
                ..self.start
            };

            if self.inputs.settings.logs_at(now) || self.owes_last_row() {
                self.log()?;
            } else if let Some(reporter) = &mut self.reporter {
                reporter.on_unlogged_step();
            }
            let is_deferred = self.is_over() && self.defers_last_evaluation();
            self.state.progress.owes_evaluation = is_deferred;
            self.state.progress.is_evaluating =
                self.inputs.settings.evaluates_at(now) && !is_deferred;
            self.evaluate_if_due()?;

            let after = match self.is_over() {
                true => AfterSave::Finish,
                false => self
                    .learner
                    .engine
                    .check_stop()
                    .map(|()| AfterSave::Continue)?,
            };
            let (settings, best) = (
                &self.inputs.settings,
                self.state.progress.early_stopping.best,
            );
            let is_best = best.is_some_and(|best| best.step == now.step);
            let is_due = settings.saves_at(now) || is_best || after == AfterSave::Finish;
            if is_due && settings.save_strategy != SaveStrategy::Never {
                self.save(after)?;
            }
            self.saver.poll()?;
        }
        Ok(())
    }

    /// Takes one step, and adds it to the logs.
    fn train_step(&mut self, batches: &mut impl Iterator<Item = Result<Batch>>) -> Result<()> {
        let (began, done) = (Instant::now(), self.step());
        let stalled_before = self.learner.engine.backend.collective_wait();
        let (learner, progress) = (
            (&mut self.learner, self.schedule.rate(done)),
            &mut self.state.progress,
        );
        let taken = (self.source).take_step(learner, &self.inputs, batches, progress)?;
        let settings = &self.inputs.settings;
        if settings.sync_ref_model && (done + 1).is_multiple_of(settings.ref_model_sync_steps) {
            let Engine {
                model,
                backend,
                reference,
                ..
            } = &mut self.learner.engine;
            reference.sync(settings.ref_model_mixup_alpha, model, &mut **backend)?;
        }
        let elapsed = began.elapsed();
        self.add_time(RunPhase::Data, taken.waited);
        self.add_time(RunPhase::Generation, taken.sampling);
        self.add_time(RunPhase::Step, elapsed - taken.waited - taken.sampling);

        let engine = &mut self.learner.engine;
        let stalled = (engine.backend.collective_wait())
            .filter(|_| engine.world.size() > 1)
            .map(|now| {
                now.saturating_sub(stalled_before.unwrap_or_default())
                    .as_secs_f64()
            });
        let (mesh, own) = (engine.model.mesh, [stalled.unwrap_or(0.0)]);
        let waits = all_reduce_over_batch(&engine.world, mesh, &own)?[0];
        let cost = StepCost {
            tokens: taken.tokens,
            seconds: elapsed.as_secs_f64(),
            collective_wait: stalled.map(|_| waits / mesh.batch_group().size as f64),
        };
        rows::add_step(&mut self.state.progress.window, &taken.result, cost);
        if let Some(reporter) = &mut self.reporter {
            (taken.sampled.into_iter()).for_each(|batch| reporter.on_rollouts(batch));
            reporter.on_step_end(engine, taken.result.sums.mean_loss(), cost)?;
        }
        Ok(())
    }

    /// Logs a row of metrics for the steps since the last row.
    fn log(&mut self) -> Result<()> {
        let epoch = self.source.epoch(&self.inputs, &self.state.progress);
        let engine = &self.learner.engine;
        let own = engine.backend.peak_memory().unwrap_or_else(peak_memory);
        let most = |ranks: Vec<u64>| Ok(ranks.into_iter().fold(0, u64::max));
        let peak = engine.world.all_reduce_object(own, most)?;
        let metrics = self.learner.objective.metrics();
        let row = rows::take_train_row(&mut self.state.progress, metrics, epoch, peak);
        (self.reporter.as_mut()).map_or(Ok(()), |reporter| reporter.on_log(row))
    }

    /// Runs the evaluation that is due at this step, which a resumed run may have left unfinished.
    fn evaluate_if_due(&mut self) -> Result<()> {
        if !self.state.progress.is_evaluating {
            return Ok(());
        }
        let step = self.step();
        let matches = match self.inputs.settings.ranks_by_answers() {
            true => self.validator().exact_match(step)?,
            false => None,
        };
        if let Some(row) = self.validator().evaluate(matches.as_ref())? {
            self.track_best(&row)?;
        }
        self.state.progress.is_evaluating = false;
        if !self.is_over() {
            self.validator().samples()?;
        } else if self.owes_last_row() {
            self.log()?;
        }
        Ok(())
    }

    fn evaluate_with_exact_match(&mut self) -> Result<Option<ExactMatch>> {
        let step = self.step();
        let matches = self.validator().exact_match(step)?;
        let row = self.validator().evaluate(matches.as_ref())?;
        // A metric that the rows cannot give is refused now, before any step is taken.
        if let Some((row, (metric, _))) = row.zip(self.inputs.settings.ranking()) {
            value_of(metric, &row)?;
        }
        Ok(matches)
    }

    /// Compares an evaluation with the best so far, if the settings choose a best model.
    fn track_best(&mut self, row: &EvalRow) -> Result<()> {
        let Some((metric, greater_is_better)) = self.inputs.settings.ranking() else {
            return Ok(());
        };
        let value = value_of(metric, row)?;
        let threshold = self.inputs.settings.early_stopping_threshold;
        (self.state.progress.early_stopping).record(row.step, value, greater_is_better, threshold);
        Ok(())
    }

    fn save(&mut self, after: AfterSave) -> Result<()> {
        let began = Instant::now();
        (self.reporter.iter_mut()).for_each(Reporter::before_checkpoint);
        let engine = &self.learner.engine;
        let rollouts = (self.source.rollouts()).map_or(Ok(None), |it| it.save(engine))?;
        (self.saver).checkpoint(engine, (&self.state, rollouts), after)?;
        // Under `save_only_model`, a checkpoint in mid-run has no optimiser state to resume with.
        if after != AfterSave::Continue || !self.inputs.settings.save_only_model {
            self.saved_step = Some(self.step());
        }
        self.add_time(RunPhase::Checkpoint, began.elapsed());
        Ok(())
    }

    /// Saves the result, measures it, and marks the run as finished.
    fn finish(&mut self) -> Result<Outcome> {
        let (steps, early_stopping) = (self.step(), &self.state.progress.early_stopping);
        if steps < self.start.total_steps {
            let misses = early_stopping.misses;
            log::info!(
                "Stopping early at step {steps}: the last {misses} evaluations did not improve"
            );
        }
        let (began, settings) = (Instant::now(), &self.inputs.settings);
        let best = early_stopping
            .best
            .filter(|_| settings.load_best_model_at_end);
        let best_step = best.map(|best| best.step);
        if let Some(step) = best_step.filter(|&step| step != steps) {
            self.saver.restore_best(&mut self.learner.engine, step)?;
        }
        let parameters = match settings.save_result {
            true => self.saver.result(&self.learner.engine, &self.state)?,
            false => self.saver.wait().map(|()| Vec::new())?,
        };
        self.add_time(RunPhase::Checkpoint, began.elapsed());

        // The last evaluation's table of classes is not that of an earlier, better checkpoint.
        if let Some(step) = best_step.filter(|&it| it != steps && self.inputs.data.labels.is_some())
        {
            self.validator().measure_held_out(step)?;
        }
        let after = self.validator().exact_match(best_step.unwrap_or(steps))?;
        let (stop_share, samples) = (self.validator().stop_share()?, self.validator().samples()?);
        // The deferred row comes last, so a run that is stopped above never logs it twice.
        if self.defers_last_evaluation() {
            self.validator().evaluate(after.as_ref())?;
        }
        let settings = &self.inputs.settings;
        let before = serde_json::from_value(self.state.progress.first_answers.take()).ok();
        // A resumed run may compare answers in another way, and then the two scores are not comparable.
        let before = before.filter(|it: &ExactMatch| it.follows(settings));
        let mut outcome = Outcome {
            trainer: settings.trainer,
            output_dir: settings.output_dir.clone(),
            steps,
            is_conversational: self.inputs.data.is_conversational,
            has_images: self.learner.engine.model.most_image_tokens > 0,
            is_unsaved: !settings.save_result,
            parameters,
            exact_match: before.zip(after).map(Into::into),
            stop_share,
            samples,
            ..Outcome::default()
        };
        if let Some(reporter) = &mut self.reporter {
            reporter.on_run_end(true);
            outcome.read_record(reporter.record());
        }
        let Some(folder) = self.saver.folder() else {
            return Ok(outcome);
        };
        outcome.read_metrics(folder.path(), best_step)?;
        if settings.save_result {
            self.saver.complete_card(best_step.unwrap_or(steps))?;
        }
        self.learner.engine.world.without_timeout(|| {
            folder.finish(steps)?;
            push::result(settings, folder)
        })?;
        Ok(outcome)
    }

    fn validator(&mut self) -> Validator<'_> {
        Validator {
            inputs: &self.inputs,
            state: &self.state,
            learner: &mut self.learner,
            source: &mut self.source,
            reporter: self.reporter.as_mut(),
        }
    }

    fn step(&self) -> usize {
        self.state.progress.step
    }

    fn is_over(&self) -> bool {
        (self.state.progress).is_over(&self.inputs.settings, self.start.total_steps)
    }

    /// Whether the run is over, and its last steps are in no row of metrics yet.
    fn owes_last_row(&self) -> bool {
        let logs = self.inputs.settings.logging_strategy != Interval::Never;
        logs && self.is_over() && self.state.progress.window.steps > 0
    }

    /// Whether the last evaluation waits until the result is saved, because generating its answers
    /// takes long. An evaluation that helps to choose the best model cannot wait.
    fn defers_last_evaluation(&self) -> bool {
        self.inputs.settings.eval_exact_match && self.inputs.settings.ranking().is_none()
    }

    fn add_time(&mut self, phase: RunPhase, time: Duration) {
        (self.reporter.iter_mut()).for_each(|reporter| reporter.add_time(phase, time));
    }
}
