//! The training loop.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{
    ExactMatch, Interrupted, Outcome,
    engine::Engine,
    learner::{Learner, Score},
    observer::{Ending, Observer, Phase},
    push,
    saver::{Saver, Then},
};
use crate::{
    checkpoint::{State, Window},
    data::{Batch, Data, Tokenizer},
    optim::Schedule,
    report::{EvalRow, Metrics, Row, Sample, TrainRow, peak_memory},
    settings::{Interval, Metric, Moment, SaveStrategy, Settings},
};

/// A run that is under way.
pub struct Training {
    /// Those of the whole job.
    pub settings: Settings,
    pub tokenizer: Tokenizer,
    pub data: Data,
    pub learner: Learner,
    pub schedule: Schedule,
    pub start: Moment,
    /// All that changes from step to step, beside the tensors.
    pub state: State,
    // The observer writes its last files when dropped, and the saver then uploads them.
    /// Rank 0 alone has one.
    pub observer: Option<Observer>,
    pub saver: Saver,
}

/// What a row of metrics takes from its last step alone.
#[derive(Clone, Copy)]
struct Update {
    grad_norm: f64,
    learning_rate: f64,
}

impl Training {
    /// Takes the steps that are left, and saves the result.
    pub fn run(mut self, stop: &AtomicBool) -> Result<Outcome> {
        if self.step() == 0 {
            if self.settings.eval_on_start || self.settings.eval_exact_match {
                let matches = self.exact_match()?;
                self.evaluate(matches.as_ref())?;
                self.state.reached.first_answers = serde_json::to_value(matches)?;
            }
            self.samples()?;
        } else if !self.is_over() && std::mem::take(&mut self.state.reached.owes_evaluation) {
            // A finished run grows, and the logs that its checkpoint put back lack its last row.
            let matches = self.exact_match()?;
            self.evaluate(matches.as_ref())?;
        }
        if let Some(observer) = &mut self.observer {
            observer.steps_begin(&self.settings, &mut self.learner.engine);
        }
        self.train(stop)?;
        self.tell(Observer::steps_end)?;
        if self.is_over() {
            return self.finish();
        }
        self.tell(|observer, _| observer.end(Ending::Interrupted))?;
        Err(Interrupted { step: self.step() }.into())
    }

    fn step(&self) -> usize {
        self.state.reached.step
    }

    /// Passes news on, if this rank has the observer.
    fn tell(&mut self, news: impl FnOnce(&mut Observer, &mut Engine) -> Result<()>) -> Result<()> {
        let engine = &mut self.learner.engine;
        (self.observer.as_mut()).map_or(Ok(()), |observer| news(observer, engine))
    }

    fn spent(&mut self, phase: Phase, time: Duration) {
        (self.observer.iter_mut()).for_each(|observer| observer.spent(phase, time));
    }

    fn is_over(&self) -> bool {
        let patience = self.settings.early_stopping_patience.unwrap_or(usize::MAX);
        self.step() >= self.start.total_steps || self.state.reached.standing.misses >= patience
    }

    /// Takes steps until the run is over or asked to stop.
    fn train(&mut self, stop: &AtomicBool) -> Result<()> {
        let mut batches =
            (self.data.train).batches(self.state.batch_rows, self.state.reached.position);
        while !self.is_over() {
            let began = Instant::now();
            let batch = batches
                .next()
                .context("the thread that reads batches failed")??;
            let update = self.learn(&batch, began)?;
            let now = Moment {
                step: self.step(),
                ..self.start
            };

            let logs = self.settings.logging_strategy != Interval::Never;
            if self.settings.logs_at(now) || (logs && self.is_over()) {
                self.log(update)?;
            }
            self.state.reached.owes_evaluation = self.is_over() && self.evaluates_result();
            if self.settings.evaluates_at(now) && !self.state.reached.owes_evaluation {
                let row = self.evaluate(None)?;
                self.rank(row.as_ref());
                if !self.is_over() {
                    self.samples()?;
                } else if logs && self.state.reached.window.steps > 0 {
                    self.log(update)?;
                }
            }

            // A signal to any one rank stops them all after the same step.
            let is_asked = stop.load(Ordering::SeqCst);
            let is_asked =
                (self.learner.engine.world).decide(is_asked, |all| Ok(all.contains(&true)))?;
            let then = match (self.is_over(), is_asked) {
                (true, _) => Then::Result,
                (false, true) => Then::Exit,
                (false, false) => Then::Steps,
            };
            let is_best = self
                .state
                .reached
                .standing
                .best
                .is_some_and(|best| best.step == now.step);
            let is_due = self.settings.saves_at(now) || is_best || then == Then::Result;
            let began = Instant::now();
            if then == Then::Exit || (is_due && self.settings.save_strategy != SaveStrategy::Never)
            {
                self.observer
                    .iter_mut()
                    .for_each(Observer::before_checkpoint);
                self.saver
                    .checkpoint(&self.learner.engine, &self.state, then)?;
            }
            self.saver.poll()?;
            self.spent(Phase::Checkpoint, began.elapsed());
            if then == Then::Exit {
                break;
            }
        }
        Ok(())
    }

    /// Takes one step, on a batch that was asked for at `began`.
    fn learn(&mut self, batch: &Batch, began: Instant) -> Result<Update> {
        let waited = began.elapsed();
        self.spent(Phase::Data, waited);
        let learning_rate = self.schedule.rate(self.step());
        let (score, grad_norm) =
            self.learner
                .step(self.state.reached.step + 1, &batch.examples, learning_rate)?;
        let elapsed = began.elapsed();
        self.spent(Phase::Step, elapsed - waited);

        let lengths = batch
            .examples
            .iter()
            .map(|example| example.input_ids.len() as f64);
        let [tokens] = self.learner.engine.sum_over_batch([lengths.sum()])?;
        let (tokens, seconds) = (tokens as u64, elapsed.as_secs_f64());
        let reached = &mut self.state.reached;
        reached.step += 1;
        reached.position = batch.next;
        reached.num_tokens += tokens;
        let window = &mut reached.window;
        window.steps += 1;
        window.losses += score.mean_loss();
        window.correct += score.correct;
        window.targets += score.targets;
        window.tokens += tokens;
        window.seconds += seconds;
        self.tell(|observer, engine| observer.step(engine, score.mean_loss(), tokens, seconds))?;
        Ok(Update {
            grad_norm,
            learning_rate,
        })
    }

    /// Makes a row of the steps since the last one.
    fn log(&mut self, update: Update) -> Result<()> {
        let Window {
            steps,
            losses,
            correct,
            targets,
            tokens,
            seconds,
        } = std::mem::take(&mut self.state.reached.window);
        let engine = &self.learner.engine;
        let peak = engine.backend.peak_memory().unwrap_or_else(peak_memory);
        let most = |ranks: Vec<u64>| Ok(ranks.into_iter().fold(0, u64::max));
        let row = TrainRow {
            step: self.step(),
            epoch: self.epoch(),
            loss: losses / steps as f64,
            grad_norm: update.grad_norm,
            learning_rate: update.learning_rate,
            mean_token_accuracy: correct / targets.max(1) as f64,
            num_tokens: self.state.reached.num_tokens,
            step_time: seconds / steps as f64,
            tokens_per_second: tokens as f64 / seconds,
            peak_memory: engine.world.decide(peak, most)?,
        };
        self.tell(|observer, _| observer.train(&row))
    }

    /// Epochs as transformers counts them: by per-device batches.
    fn epoch(&self) -> f64 {
        let next = self.state.reached.position;
        let batches =
            |rows: u64| rows.div_ceil(self.settings.per_device_train_batch_size as u64) as f64;
        next.epoch as f64 + batches(next.row) / batches(self.data.train.rows())
    }

    /// Whether the last evaluation waits until the result is safe, since it generates at length.
    /// One that is ranked cannot wait.
    fn evaluates_result(&self) -> bool {
        self.settings.eval_exact_match && self.settings.ranking().is_none()
    }

    /// Makes a row for the held-out data, if there is any.
    fn evaluate(&mut self, matches: Option<&ExactMatch>) -> Result<Option<EvalRow>> {
        let Some(data) = &self.data.eval else {
            return Ok(None);
        };
        let began = Instant::now();
        let score = Score::over(data, |examples| self.learner.evaluate(examples))?;
        self.spent(Phase::Evaluation, began.elapsed());
        let row = EvalRow {
            eval_exact_match: matches.map(ExactMatch::accuracy),
            ..EvalRow::new(
                self.step(),
                self.epoch(),
                score.mean_loss(),
                score.accuracy(),
            )
        };
        self.tell(|observer, _| observer.eval(&row))?;
        Ok(Some(row))
    }

    fn rank(&mut self, row: Option<&EvalRow>) {
        let Some((row, (metric, rises))) = row.zip(self.settings.ranking()) else {
            return;
        };
        let value = match metric {
            Metric::Loss => row.eval_loss,
            Metric::Perplexity => row.eval_perplexity,
            Metric::TokenAccuracy => row.eval_mean_token_accuracy,
        };
        let threshold = self.settings.early_stopping_threshold;
        (self.state.reached.standing).judge(row.step, value, rises, threshold);
    }

    /// Answers the held-out prompts, if that is asked for.
    fn exact_match(&mut self) -> Result<Option<ExactMatch>> {
        let Some(data) = self
            .data
            .eval
            .as_ref()
            .filter(|_| self.settings.eval_exact_match)
        else {
            return Ok(None);
        };
        let (engine, began) = (&mut self.learner.engine, Instant::now());
        let matches = ExactMatch::measure(
            engine,
            &self.tokenizer,
            data,
            self.settings.sample_max_new_tokens,
        )?;
        self.spent(Phase::Generation, began.elapsed());
        self.show(&matches.samples())?;
        Ok(Some(matches))
    }

    fn samples(&mut self) -> Result<Vec<Sample>> {
        let (engine, began) = (&mut self.learner.engine, Instant::now());
        let samples =
            engine.samples(&self.tokenizer, &self.settings, self.data.is_conversational)?;
        self.spent(Phase::Generation, began.elapsed());
        self.show(&samples)?;
        Ok(samples)
    }

    fn show(&mut self, samples: &[Sample]) -> Result<()> {
        let step = self.step();
        self.tell(|observer, _| observer.samples(step, samples))
    }

    /// Goes back to the weights of the best checkpoint, which is this step's.
    fn load(&mut self, step: usize) -> Result<()> {
        self.saver.wait()?;
        let (engine, named) = (
            &mut self.learner.engine,
            self.settings.resume_from_checkpoint.as_deref(),
        );
        engine.world.clone().unhurried(|| {
            let checkpoint = (self
                .saver
                .folder()
                .map(|folder| folder.checkpoint(step, named)))
            .transpose()
            .context("load_best_model_at_end cannot load the best checkpoint")?;
            if let Some(checkpoint) = &checkpoint {
                log::info!(
                    "The result is the best checkpoint, {}",
                    checkpoint.address().display()
                );
            }
            engine.restore(checkpoint.as_ref(), false)
        })
    }

    /// Saves the result, measures it, and marks the run as finished.
    fn finish(mut self) -> Result<Outcome> {
        let (steps, standing) = (self.step(), self.state.reached.standing.clone());
        let ending = if steps < self.start.total_steps {
            let misses = standing.misses;
            log::info!(
                "Stopping early at step {steps}: the last {misses} evaluations did not improve"
            );
            Ending::StoppedEarly
        } else {
            Ending::Finished
        };
        let began = Instant::now();
        let best = standing
            .best
            .filter(|_| self.settings.load_best_model_at_end);
        if let Some(best) = best.filter(|best| best.step != steps) {
            self.load(best.step)?;
        }
        let parameters = match self.settings.save_result {
            true => self.saver.result(&self.learner.engine, &self.state)?,
            false => self.saver.wait().map(|()| Vec::new())?,
        };
        self.spent(Phase::Checkpoint, began.elapsed());

        let after = self.exact_match()?;
        if self.evaluates_result() {
            self.evaluate(after.as_ref())?;
        }
        let before = serde_json::from_value(self.state.reached.first_answers.take()).ok();
        let mut outcome = Outcome {
            output_dir: self.settings.output_dir.clone(),
            steps,
            is_conversational: self.data.is_conversational,
            has_pictures: self.learner.engine.model.most_images > 0,
            is_unsaved: !self.settings.save_result,
            parameters,
            exact_match: before.zip(after).map(Into::into),
            samples: self.samples()?,
            ..Outcome::default()
        };
        self.tell(|observer, _| observer.end(ending))?;
        let Some(folder) = self.saver.folder() else {
            return Ok(outcome);
        };
        // The rows may be an earlier start's.
        for row in Metrics::read(folder.path())? {
            match row? {
                Row::Train(row) => outcome.train = Some(row),
                Row::Eval(row) if best.is_none_or(|best| best.step == row.step) => {
                    outcome.eval = Some(row)
                }
                Row::Eval(_) => {}
            }
        }
        let saved = best.map_or(steps, |best| best.step);
        if self.settings.save_result {
            self.saver.complete_card(saved)?;
        }
        self.learner.engine.world.unhurried(|| {
            folder.finish(steps)?;
            push::result(&self.settings, folder)
        })?;
        Ok(outcome)
    }
}
