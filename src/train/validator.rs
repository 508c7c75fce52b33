//! What a run measures between its steps: held-out loss, exact match, stop share and samples.

use std::{sync::Arc, time::Instant};

use anyhow::{Result, anyhow};

use super::{
    learner::Learner, reporter::Reporter, rows::eval_row, run_inputs::RunInputs,
    step_source::StepSource,
};
use crate::{
    checkpoint::TrainerState,
    config::{BestMetric, Metric, TrainerKind},
    eval::{self, ExactMatch, WithStopShare},
    objectives::{MetricSums, Objective, Sft},
    report::{AnswerScores, EvalRow, RunPhase, Sample, StopShare},
    rollout::HeldOut,
};
use ft_config::BadConfig;
use ft_data::Data;

/// The fewest and the most training rows that the stop share is measured on. Between these bounds
/// it takes an eighth as many rows as the run trained on, which adds at most a few percent to a
/// short run.
const STOP_SHARE_ROWS: (usize, usize) = (16, 64);

/// An evaluation's value of `metric_for_best_model`, or why the held-out rows have none.
pub fn value_of(metric: BestMetric, row: &EvalRow) -> Result<f64> {
    let needs = match metric.kind() {
        Metric::Loss => return Ok(row.eval_loss),
        Metric::Perplexity => return Ok(row.eval_perplexity),
        Metric::TokenAccuracy => return Ok(row.eval_mean_token_accuracy),
        kind => kind.needs(),
    };
    row.get(&metric.to_string()).ok_or_else(|| {
        BadConfig::mark(anyhow!(
            "metric_for_best_model={metric} needs held-out rows with {needs}: choose another \
             metric, such as loss"
        ))
    })
}

/// Measures the model as it is after the current step, and reports the results. Every rank must
/// make the same calls.
pub struct Validator<'a> {
    pub inputs: &'a RunInputs,
    pub state: &'a TrainerState,
    pub learner: &'a mut Learner,
    pub source: &'a mut StepSource,
    pub reporter: Option<&'a mut Reporter>,
}

impl Validator<'_> {
    /// Evaluates on the held-out split, if there is one, and logs a row that includes `matches`.
    pub fn evaluate(&mut self, matches: Option<&ExactMatch>) -> Result<Option<EvalRow>> {
        let Some(sums) = self.measure_held_out(self.state.progress.step)? else {
            return Ok(None);
        };
        let mut row = eval_row(
            self.inputs.settings.trainer,
            self.state.progress.step,
            self.source.epoch(self.inputs, &self.state.progress),
            &sums,
        );
        // TRL repeats the count of training tokens in these trainers' evaluations.
        if !matches!(
            self.inputs.settings.trainer,
            TrainerKind::Sft | TrainerKind::Classify
        ) {
            row.set("num_tokens", self.state.progress.num_tokens as f64);
        }
        if let Some(matches) = matches {
            // Only the leader has scored the answers, and every rank must rank the row alike.
            let own = [
                Some(matches.accuracy()),
                matches.macro_f1(),
                matches.vqa_accuracy(),
            ];
            [
                row.eval_exact_match,
                row.eval_macro_f1,
                row.eval_vqa_accuracy,
            ] = self.learner.engine.world.broadcast_object(|| Ok(own))?;
        }
        if let Some(reporter) = &mut self.reporter {
            reporter.on_evaluate(&row)?;
        }
        Ok(Some(row))
    }

    /// Runs the held-out split, if there is one, through the weights of `step`. It records a
    /// classifier's results for each class, and logs no row.
    pub fn measure_held_out(&mut self, step: usize) -> Result<Option<MetricSums>> {
        let Data { eval, labels, .. } = &self.inputs.data;
        let Some(data) = eval else {
            return Ok(None);
        };
        let (began, scoring) = (
            Instant::now(),
            self.learner.scoring(self.learner.eval_sizes),
        );
        let Learner {
            engine, objective, ..
        } = &mut *self.learner;
        let sums = match self.source.rollouts() {
            None => eval::evaluate_split(engine, objective, data, scoring, |_| ())?,
            Some(source) => {
                let held_out = HeldOut {
                    settings: &self.inputs.settings,
                    tokenizer: &self.inputs.tokenizer,
                    data,
                    objective: &**objective,
                    scoring,
                    policy: self.state.progress.policy,
                    run: source.run_state(&self.state.progress),
                };
                held_out.measure(engine, &mut source.collector, |batch| {
                    if let Some(reporter) = &mut self.reporter {
                        reporter.on_held_out_rollouts(batch);
                    }
                })?
            }
        };
        if let Some(reporter) = &mut self.reporter {
            reporter.add_time(RunPhase::Evaluation, began.elapsed());
            reporter.on_classes(step, eval::class_scores(labels.as_ref(), &sums.examples));
        }
        Ok(Some(sums))
    }

    /// If the settings ask for it, generates an answer to each held-out prompt and scores it. The
    /// weights are those of `step`, which is an earlier one once the best checkpoint is restored.
    pub fn exact_match(&mut self, step: usize) -> Result<Option<ExactMatch>> {
        let RunInputs {
            settings,
            tokenizer,
            data,
            ..
        } = self.inputs;
        let Some(data) = data.eval.as_ref().filter(|_| settings.scores_answers()) else {
            return Ok(None);
        };
        let (engine, began) = (&mut self.learner.engine, Instant::now());
        let matches = ExactMatch::measure(engine, tokenizer, data, settings, |_| Ok(()))?;
        if let Some(reporter) = &mut self.reporter {
            reporter.on_answers(AnswerScores {
                step,
                exact_match: matches.accuracy(),
                vqa_accuracy: matches.vqa_accuracy(),
                confusion: matches.confusion.clone(),
            });
        }
        self.report_generation(began, &matches.samples())?;
        Ok(Some(matches))
    }

    /// Measures how often the model ends its replies, on held-out rows or else on training rows.
    pub fn stop_share(&mut self) -> Result<Option<StopShare>> {
        if self.inputs.settings.trainer != TrainerKind::Sft {
            return Ok(None);
        }
        let (began, (fewest, most)) = (Instant::now(), STOP_SHARE_ROWS);
        let (inputs, engine) = (self.inputs, &mut self.learner.engine);
        let (data, rows) = match &inputs.data.eval {
            Some(eval) => (eval, usize::MAX),
            None => {
                let trained = self.state.progress.step * self.state.batch_rows;
                (&inputs.data.train, (trained / 8).clamp(fewest, most))
            }
        };
        let mut examples = engine.check_read(data.sample(rows.min(eval::rows_at_once(data))))?;
        let objective = WithStopShare::on(
            &examples,
            Sft::default(),
            &inputs.tokenizer,
            inputs.prompt_format,
        )?;
        objective.mask_other_targets(&mut examples);
        let objective: Arc<dyn Objective> = Arc::new(objective);
        let sums = engine.evaluate(&objective, &examples, self.state.micro_batch_tokens)?;
        let share = WithStopShare::share(&sums, inputs.prompt_format, inputs.data.eval.is_some());
        if let Some(reporter) = &mut self.reporter {
            // The time counts as generation, so that evaluation time is the held-out loss's alone.
            reporter.add_time(RunPhase::Generation, began.elapsed());
            reporter.on_stop_share(share);
        }
        Ok(share)
    }

    /// Generates a continuation of each of `sample_prompts`.
    pub fn samples(&mut self) -> Result<Vec<Sample>> {
        let (inputs, engine, began) = (self.inputs, &mut self.learner.engine, Instant::now());
        let samples = eval::samples(
            engine,
            &inputs.tokenizer,
            &inputs.settings,
            inputs.prompt_format,
        )?;
        self.report_generation(began, &samples)?;
        Ok(samples)
    }

    fn report_generation(&mut self, began: Instant, samples: &[Sample]) -> Result<()> {
        let Some(reporter) = &mut self.reporter else {
            return Ok(());
        };
        reporter.add_time(RunPhase::Generation, began.elapsed());
        reporter.on_samples(self.state.progress.step, samples)
    }
}
