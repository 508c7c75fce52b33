//! Values that are derived from the settings, as transformers derives them.

use anyhow::{Context, Result};
use regex::Regex;

use super::{
    BestMetric, Interval, KtoLoss, Metric, RematPolicy, SaveStrategy, Settings, TrainerKind,
};
use ft_data::{DataTask, TaskOptions};
use ft_models::optim::Schedule;

/// A run's position just after a step, which decides whether to log, evaluate or save.
#[derive(Clone, Copy, Debug)]
pub struct RunPosition {
    /// Steps taken, this one included.
    pub step: usize,
    /// Steps in one pass over the data.
    pub steps_per_epoch: usize,
    /// Steps in the whole run.
    pub total_steps: usize,
}

impl RunPosition {
    /// Whether the step ends an epoch. The last step of a run always does, even partway through
    /// one.
    fn ends_epoch(self) -> bool {
        self.step.is_multiple_of(self.steps_per_epoch) || self.step == self.total_steps
    }

    fn is_every(self, interval: f64) -> bool {
        self.step.is_multiple_of(steps(interval, self.total_steps))
    }
}

/// Converts a setting to a number of steps. A value below 1 is a fraction of the run.
fn steps(setting: f64, total_steps: usize) -> usize {
    if setting < 1.0 {
        (total_steps as f64 * setting).ceil() as usize
    } else {
        setting as usize
    }
}

impl Settings {
    /// What `model_name_or_path` starts with for a model with random weights.
    pub const SCRATCH: &str = "scratch:";

    /// The part of `model_name_or_path` after `scratch:`, if the model is trained from scratch. It
    /// is a built-in shape, or a model whose config is used.
    pub fn scratch_shape(&self) -> Option<&str> {
        self.model_name_or_path.strip_prefix(Self::SCRATCH)
    }

    /// The steps of the whole run.
    pub fn total_steps(&self, steps_per_epoch: usize) -> usize {
        let by_epochs = (self.num_train_epochs * steps_per_epoch as f64).ceil() as usize;
        usize::try_from(self.max_steps).unwrap_or(by_epochs)
    }

    /// The learning rate at each step of a run of `total_steps`.
    pub fn schedule(&self, total_steps: usize) -> Result<Schedule> {
        let by_ratio = (total_steps as f64 * self.warmup_ratio).ceil() as usize;
        let warmup = steps(self.warmup_steps, total_steps).max(by_ratio);
        Schedule::new(
            &self.lr_scheduler_type,
            &self.lr_scheduler_kwargs,
            self.learning_rate,
            warmup,
            total_steps,
        )
    }

    /// Whether a row of training metrics is due.
    pub fn logs_at(&self, now: RunPosition) -> bool {
        let is_due = match self.logging_strategy {
            Interval::Never => false,
            Interval::Steps => now.is_every(self.logging_steps),
            Interval::Epoch => now.ends_epoch(),
        };
        is_due || (self.logging_first_step && now.step == 1)
    }

    /// Whether an evaluation is due. `eval_on_start` adds one before the first step.
    pub fn evaluates_at(&self, now: RunPosition) -> bool {
        let step = now.step as f64;
        match self.eval_strategy {
            Interval::Never => false,
            Interval::Steps => {
                step >= self.eval_delay
                    && (now.is_every(self.eval_interval()) || now.step == now.total_steps)
            }
            Interval::Epoch => {
                step / now.steps_per_epoch as f64 >= self.eval_delay && now.ends_epoch()
            }
        }
    }

    pub(super) fn eval_interval(&self) -> f64 {
        self.eval_steps
            .filter(|&steps| steps > 0.0)
            .unwrap_or(self.logging_steps)
    }

    /// `eval_answer_pattern`, compiled.
    pub fn answer_pattern(&self) -> Result<Option<Regex>> {
        let pattern = self.eval_answer_pattern.as_deref().map(Regex::new);
        (pattern.transpose()).context("`eval_answer_pattern` is not a regular expression")
    }

    /// Whether anything needs held-out rows.
    pub fn wants_evaluation(&self) -> bool {
        self.eval_strategy != Interval::Never || self.eval_on_start || self.scores_answers()
    }

    /// Whether a run generates answers to its held-out rows.
    pub fn scores_answers(&self) -> bool {
        self.eval_exact_match || self.ranks_by_answers()
    }

    /// Whether `metric_for_best_model` is a score of generated answers.
    pub fn ranks_by_answers(&self) -> bool {
        use Metric::{ExactMatch, MacroF1, VqaAccuracy};
        self.trainer == TrainerKind::Sft
            && matches!(
                self.metric_for_best_model.as_ref().map(BestMetric::kind),
                Some(ExactMatch | MacroF1 | VqaAccuracy)
            )
    }

    /// Whether a checkpoint is due. A new best evaluation may ask for one as well.
    pub fn saves_at(&self, now: RunPosition) -> bool {
        match self.save_strategy {
            SaveStrategy::Never => false,
            SaveStrategy::Steps => now.is_every(self.save_steps) || now.step == now.total_steps,
            SaveStrategy::Epoch => now.ends_epoch(),
            SaveStrategy::Best => now.step == now.total_steps,
        }
    }

    /// The metric that ranks evaluations and whether more is better, if anything needs a ranking.
    pub fn ranking(&self) -> Option<(BestMetric, bool)> {
        let is_needed = self.load_best_model_at_end
            || self.early_stopping_patience.is_some()
            || self.save_strategy == SaveStrategy::Best;
        let default = is_needed.then(|| BestMetric::Own(Metric::of(self.trainer)[0]));
        let metric = self.metric_for_best_model.clone().or(default)?;
        let rises = self.greater_is_better.unwrap_or(metric.kind().rises());
        Some((metric, rises))
    }

    /// Whether to write TensorBoard events.
    pub fn wants_tensorboard(&self) -> bool {
        (self.report_to.iter()).any(|tracker| !tracker.eq_ignore_ascii_case("none"))
    }

    /// The recomputation policies that the planner may choose from, from the one that keeps most.
    /// `can_offload` says that the blocks' inputs fit in the memory of an accelerator's host.
    pub fn remat_policies(&self, can_offload: bool) -> Vec<RematPolicy> {
        use RematPolicy::{Chunked, Full, Minimal, Nested, Offloaded, SaveQkvProj};
        let least = if can_offload { Offloaded } else { Nested };
        match (self.remat_policy, self.gradient_checkpointing) {
            (Some(policy), _) => vec![policy],
            (None, Some(false)) => vec![RematPolicy::None],
            (None, Some(true)) => vec![Full, Chunked, least],
            (None, None) => vec![
                RematPolicy::None,
                Minimal,
                SaveQkvProj,
                Full,
                Chunked,
                least,
            ],
        }
    }

    /// The seed of the data's order.
    pub fn order_seed(&self) -> u64 {
        self.data_config().order_seed()
    }

    /// The part of the settings that data preparation needs.
    pub fn data_config(&self) -> ft_data::DataConfig {
        ft_data::DataConfig {
            data: self.data.clone(),
            task: match self.trainer {
                TrainerKind::Sft => DataTask::LanguageModeling,
                TrainerKind::Dpo => DataTask::Preference,
                TrainerKind::Kto => DataTask::Unpaired,
                TrainerKind::Reward => DataTask::Ranking,
                TrainerKind::Classify => DataTask::Classification,
                TrainerKind::Grpo | TrainerKind::Rloo | TrainerKind::Distillation => {
                    DataTask::Prompts
                }
            },
            task_options: TaskOptions {
                kl_batch_size: (self.kto_loss() == Some(KtoLoss::Kto))
                    .then(|| self.device_batch_size()),
                problem_type: self.problem_type,
                pad_token: self.pad_token.clone(),
                system_prompt: self.system_prompt.clone(),
            },
            seed: self.seed,
            train_batch_size: match self.trainer.samples() {
                true => self.prompts_per_generation(),
                false => (self.global_batch_size).unwrap_or(self.per_device_train_batch_size),
            },
            eval_batch_size: match self.trainer.samples() {
                true => self.prompts_per_eval_batch(),
                false => self.per_device_eval_batch_size,
            },
            evaluates: self.wants_evaluation(),
            max_memory: self.max_memory,
            bundled: crate::bundled::DATA,
        }
    }
}
