//! Checks combinations of settings that are each valid alone.

use anyhow::{Result, bail, ensure};
use log::warn;

use super::{Backend, Interval, Metric, RematPolicy, SaveStrategy, Settings, optimizer::optimizer};
use ft_config::value::SettingValue;
use ft_data::{LabelMap, ProblemType};

/// The keys that apply only to a model trained from scratch.
pub(super) const SCRATCH_KEYS: [&str; 3] = [
    "global_parameter_scale",
    "config_overrides",
    "tokenizer_name_or_path",
];

impl Settings {
    /// Refuses what is missing, and values that contradict each other.
    pub(super) fn check(&self) -> Result<()> {
        let Self {
            warmup_steps,
            warmup_ratio,
            ..
        } = self;
        ensure!(
            *warmup_steps == 0.0 || *warmup_ratio == 0.0,
            "warmup_steps={warmup_steps} and warmup_ratio={warmup_ratio} both set the warm-up: keep one"
        );
        if let (Some(recomputes), Some(policy)) = (self.gradient_checkpointing, self.remat_policy)
            && recomputes == (policy == RematPolicy::None)
        {
            bail!(
                "gradient_checkpointing={recomputes} contradicts remat_policy={policy}: keep one"
            );
        }
        ensure!(
            self.max_steps > 0 || self.num_train_epochs > 0.0,
            "num_train_epochs=0 with max_steps=-1 trains nothing: raise one of them"
        );
        ensure!(
            self.logging_strategy != Interval::Steps || self.logging_steps > 0.0,
            "logging_strategy=steps cannot have logging_steps=0: raise it, or set logging_strategy=no"
        );
        ensure!(
            self.eval_strategy != Interval::Steps || self.eval_interval() > 0.0,
            "eval_strategy=steps needs `eval_steps` above 0"
        );
        let needs_a_ranking = [
            ("load_best_model_at_end", self.load_best_model_at_end),
            (
                "early_stopping_patience",
                self.early_stopping_patience.is_some(),
            ),
            (
                "save_strategy=best",
                self.save_strategy == SaveStrategy::Best,
            ),
        ];
        for (name, is_set) in needs_a_ranking {
            ensure!(
                !is_set || self.eval_strategy != Interval::Never,
                "{name} compares evaluations, and eval_strategy=no makes none: set it to steps or epoch"
            );
        }
        ensure!(
            !self.load_best_model_at_end || self.save_strategy != SaveStrategy::Never,
            "load_best_model_at_end needs checkpoints, and save_strategy=no saves none: set it to best"
        );
        ensure!(
            self.axes().iter().filter(|&&axis| axis < 0).count() < 2,
            "in {}, each -1 would take all the devices: give all but one a number",
            self.describe_axes()
        );
        ensure!(
            self.save_result || !self.push_to_hub,
            "push_to_hub=true uploads the result, and save_result=false writes none: change one"
        );
        let quantizations = [
            ("int8", self.int8),
            ("fp8", self.fp8),
            ("load_in_4bit", self.load_in_4bit.get()),
        ];
        if let [first, second, ..] =
            Vec::from_iter(quantizations.iter().filter(|it| it.1).map(|it| it.0))[..]
        {
            bail!(
                "{first}=true and {second}=true are two ways to quantise the same weights: keep one"
            );
        }
        self.check_trainer()?;
        self.check_metric()?;
        self.data_config().check_task()?;
        optimizer(self)?;
        self.schedule(1)?;
        self.answer_pattern()?;
        ensure!(
            !self.model_name_or_path.is_empty(),
            "no model is named: set `model_name_or_path` to a Hub id or a folder"
        );
        let shapes_a_model = [
            self.global_parameter_scale.is_some(),
            !self.config_overrides.0.is_empty(),
            self.tokenizer_name_or_path.is_some(),
        ];
        for (name, is_set) in SCRATCH_KEYS.into_iter().zip(shapes_a_model) {
            ensure!(
                !is_set || self.scratch_shape().is_some(),
                "`{name}` is only for a model that is trained from scratch: remove it, or set \
                 model_name_or_path=scratch:{}",
                self.model_name_or_path
            );
        }
        Ok(())
    }

    /// Refuses a `metric_for_best_model` that the trainer does not measure.
    fn check_metric(&self) -> Result<()> {
        self.check_metric_among(
            Metric::of(self.trainer),
            &format!("trainer={}", self.trainer),
        )
    }

    /// Refuses a `metric_for_best_model` that a classifier with these labels does not have.
    pub(crate) fn check_metric_for(&self, labels: Option<&LabelMap>) -> Result<()> {
        use Metric::*;
        let Some(LabelMap { problem_type, .. }) = labels else {
            return Ok(());
        };
        let own: &[Metric] = match problem_type {
            ProblemType::SingleLabel => &[Loss, Accuracy, MacroF1],
            ProblemType::MultiLabel => &[Loss, Accuracy, MacroF1, MicroF1],
            ProblemType::Regression => &[Loss, Mse, Rmse, Mae, R2, Pearson],
        };
        self.check_metric_among(own, &format!("problem_type={problem_type}"))
    }

    fn check_metric_among(&self, own: &[Metric], setting: &str) -> Result<()> {
        let Some(metric) = &self.metric_for_best_model else {
            return Ok(());
        };
        ensure!(
            own.contains(&metric.kind()),
            "metric_for_best_model={metric} is not measured with {setting}: use one of {}",
            Vec::from_iter(own.iter().map(Metric::to_string)).join(", ")
        );
        Ok(())
    }

    /// Applies the keys that override others, and warns about keys that have no effect, as they
    /// have none in TRL.
    pub(super) fn normalize(&mut self) {
        if self.use_cpu && self.backend == Backend::Auto {
            self.backend = Backend::Cpu;
        }
        if !self.data.datasets.is_empty()
            && let Some(name) = self.data.dataset_name.take()
        {
            warn!("dataset_name={name} is not read, because `datasets` is set beside it");
        }
        self.warn_of_importance_level();
        self.neftune_noise_alpha.take_if(|alpha| *alpha == 0.0);
        // TRL configs may give a boolean here. It is dropped, because a run always resumes its own
        // folder.
        (self.resume_from_checkpoint).take_if(|path| bool::parse(&path.write()).is_ok());
        for tracker in &self.report_to {
            if !["tensorboard", "all", "none"].contains(&&*tracker.to_lowercase()) {
                warn!(
                    "report_to={tracker} is not supported: TensorBoard events are written instead"
                );
            }
        }
        if self.lr_scheduler_type == "constant" && self.warmup_steps + self.warmup_ratio > 0.0 {
            warn!("lr_scheduler_type=constant has no warm-up; constant_with_warmup has");
        }
        if self.eval_steps.is_some() && self.eval_strategy == Interval::Never {
            warn!("`eval_steps` has no effect without eval_strategy=steps");
        }
        if !self.use_peft && (self.lora_r.given().is_some() || self.lora_target_modules.is_some()) {
            warn!("without use_peft=true, the `lora_*` settings add no adapter to a model");
        }
    }
}
