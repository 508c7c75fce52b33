//! What depends on the trainer: the defaults, the keys that it takes, and the losses that it has.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::Settings;
use super::names::among;
use super::trainer::TrainerKind::{
    self, Classify, Distillation, Dpo, Grpo, Kto, Reward, Rloo, Sft,
};
use super::trainer::{DpoLoss, FDivergence, GrpoLoss, KtoLoss, LoraTask};
use ft_config::key::{Key, POSITIVE, UP_TO_ONE};
use ft_config::value::{Names, SettingValue, is_none};
use ft_data::Sampling;

/// The keys that only some trainers have. Any value is refused for the others, because it shows
/// that a config was written for another trainer.
const OWN_KEYS: &[(&str, &[TrainerKind])] = &[
    ("loss_type", &[Sft, Dpo, Kto, Grpo]),
    (
        "disable_dropout",
        &[Dpo, Kto, Reward, Classify, Grpo, Rloo, Distillation],
    ),
    ("beta", &[Dpo, Kto, Grpo, Rloo, Distillation]),
    ("precompute_ref_log_probs", &[Dpo, Kto]),
    (
        "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
        &[Dpo, Kto, Grpo, Rloo],
    ),
    (
        "loss_weights label_smoothing f_divergence_type f_alpha_divergence_coef ld_alpha \
         use_weighting discopop_tau",
        &[Dpo],
    ),
    ("desirable_weight undesirable_weight", &[Kto]),
    ("center_rewards_coefficient", &[Reward]),
    ("problem_type", &[Classify]),
    (
        "max_completion_length temperature top_p top_k min_p repetition_penalty \
         min_completion_length system_prompt chat_template_kwargs log_completions \
         num_completions_to_print log_unique_prompts",
        &[Grpo, Rloo, Distillation],
    ),
    (
        "num_generations num_generations_eval generation_batch_size steps_per_generation \
         reward_funcs reward_model_name_or_path reward_weights reward_timeout python \
         num_iterations epsilon epsilon_high mask_truncated_completions",
        &[Grpo, Rloo],
    ),
    (
        "scale_rewards multi_objective_aggregation delta importance_sampling_level \
         use_bias_correction_kl off_policy_mask_threshold top_entropy_quantile entropy_coef \
         use_adaptive_entropy entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max \
         sapo_temperature_pos sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg \
         vespo_lambda_neg",
        &[Grpo],
    ),
    ("normalize_advantages reward_clip_range", &[Rloo]),
    (
        "teacher_model_name_or_path teacher_model_revision teacher_model_init_kwargs",
        &[Distillation],
    ),
];

/// The features that only some trainers have, with the reason. The others accept them turned off.
const FEATURES: &[(&str, &[TrainerKind], &str)] = &[
    (
        "label_smoothing_factor",
        &[Sft, Classify],
        "It smooths a cross-entropy loss, and DPO's own key is `label_smoothing`",
    ),
    (
        "eval_exact_match",
        &[Sft],
        "The held-out rows have no single answer to generate",
    ),
    (
        "sample_prompts",
        &[Sft, Dpo, Kto, Grpo, Rloo, Distillation],
        "A model with a score head generates no text",
    ),
];

/// The keys whose values make sense only for the trainer that they were given with.
const NOT_INHERITED: &str = "loss_type lora_task_type metric_for_best_model packing eval_packing \
    token_stream assistant_only_loss completion_only_loss";

/// The values of `loss_type` for SFT, which both mean cross-entropy.
const SFT_LOSSES: &[&str] = &["nll", "chunked_nll"];

fn either(trainers: &[TrainerKind]) -> String {
    let names = Vec::from_iter(trainers.iter().map(|it| format!("trainer={it}")));
    names.join(" or ")
}

impl TrainerKind {
    /// The trainers that have the key `name`.
    pub(crate) fn with_key(name: &str) -> &'static [Self] {
        let own = OWN_KEYS.iter().find(|(names, _)| among(names, name));
        own.map_or(&Self::ALL, |(_, trainers)| trainers)
    }

    /// Whether the key `name` is one of this trainer's.
    pub fn has_key(self, name: &str) -> bool {
        Self::with_key(name).contains(&self)
    }

    /// Whether a key stays in effect when a later source changes the trainer from `earlier` to this one.
    pub(super) fn inherits(self, earlier: Self, name: &str) -> bool {
        // These mean something else to a trainer that samples.
        let differs = match name {
            "beta" => self.samples() || earlier.samples(),
            "max_length" | "shuffle_dataset" => self.samples() != earlier.samples(),
            _ => false,
        };
        // KTO's loss needs its own default order.
        let is_own = among(NOT_INHERITED, name) || (self, name) == (Kto, "train_sampling_strategy");
        self.has_key(name) && self.lacked_feature(name).is_none() && !is_own && !differs
    }

    /// Whether the rows say which answers are better.
    pub(crate) fn reads_preferences(self) -> bool {
        matches!(self, Dpo | Kto | Reward)
    }

    /// If this trainer lacks the feature that `name` turns on, the trainers that have it and why.
    fn lacked_feature(self, name: &str) -> Option<(&'static [Self], &'static str)> {
        let &(_, trainers, reason) = FEATURES.iter().find(|(names, ..)| among(names, name))?;
        (!trainers.contains(&self)).then_some((trainers, reason))
    }

    /// The values of `loss_type` that this trainer takes, with its default first.
    pub fn losses(self) -> &'static [&'static str] {
        match self {
            Sft => SFT_LOSSES,
            Dpo => DpoLoss::CHOICES,
            Kto => KtoLoss::CHOICES,
            Grpo => GrpoLoss::CHOICES,
            Reward | Classify | Rloo | Distillation => &[],
        }
    }
}

impl Settings {
    /// The defaults of a trainer, which are those of TRL's config for it. A classifier's are those
    /// of transformers' `Trainer`.
    pub fn for_trainer(trainer: TrainerKind) -> Self {
        let mut settings = Self {
            trainer,
            loss_type: Names(Vec::from_iter(
                trainer.losses().first().map(|&it| it.into()),
            )),
            disable_dropout: matches!(trainer, Dpo | Kto | Reward),
            ..Self::default()
        };
        match trainer {
            Sft => {}
            Dpo | Kto | Grpo | Rloo | Distillation => settings.learning_rate = 1e-6,
            Reward => settings.learning_rate = 1e-4,
            Classify => settings.learning_rate = 5e-5,
        }
        match trainer {
            Grpo => settings.beta = 0.0,
            Rloo => (settings.beta, settings.num_generations) = (0.05, 2),
            Distillation => (settings.beta, settings.num_generations) = (1.0, 1),
            Sft | Dpo | Kto | Reward | Classify => {}
        }
        settings.data.shuffle_dataset = trainer.samples();
        if trainer == Kto {
            settings.data.train_sampling_strategy = Sampling::Sequential;
        }
        if trainer.has_score_head() {
            settings.lora_task_type = LoraTask::SequenceClassification;
        }
        settings
    }

    /// Sets a key, unless the trainer does not have it or does not have that value.
    pub(super) fn set_for_trainer(&mut self, key: &Key<Self>, value: &Value) -> Result<()> {
        let (trainer, name) = (self.trainer, key.name);
        let is_unset = is_none(value);
        if !trainer.has_key(name) {
            ensure!(
                is_unset,
                "is a setting of {}, and this run has trainer={trainer}: remove it, or change the trainer",
                either(TrainerKind::with_key(name))
            );
        }
        // TRL's configs leave these null to mean the default.
        if is_unset && (!trainer.has_key(name) || among("loss_type lora_task_type top_k", name)) {
            return Ok(());
        }
        match name {
            "reward_funcs" => self.reward_funcs = super::calls::parse(value)?,
            _ => (key.set)(self, value)?,
        }
        if let Some((trainers, reason)) = trainer.lacked_feature(name) {
            let set = (key.get)(self);
            ensure!(
                set == false || set == (key.get)(&Self::default()),
                "is not supported with trainer={trainer}, only with {}. {reason}. Remove this setting",
                either(trainers)
            );
        }
        match name {
            "loss_type" => self.check_loss_names()?,
            "beta" if trainer.has_reference() => POSITIVE.check(&self.beta.write())?,
            "beta" if trainer == Distillation => UP_TO_ONE.check(&self.beta.write())?,
            // With CAUSAL_LM, PEFT would neither train the new score head nor save it.
            "lora_task_type" if trainer.has_score_head() => {
                self.lora_task_type = LoraTask::SequenceClassification;
            }
            "lora_task_type" => ensure!(
                self.lora_task_type == LoraTask::CausalLm,
                "`SEQ_CLS` is not supported with trainer={trainer}: remove it, or set {}",
                either(&[Reward, Classify])
            ),
            _ => {}
        }
        Ok(())
    }

    /// Sets TRL's `dataset_streaming`. All that it changes of the result is that no sampler shuffles the
    /// rows. SFT refuses it, since there it usually stands for a corpus that is too large to download.
    pub(super) fn set_streaming(&mut self, value: &Value) -> Result<()> {
        // The trainers that sample shuffle a stream too, if `shuffle_dataset` is set.
        if !is_none(value) && bool::parse(value)? && !self.trainer.samples() {
            self.data.train_sampling_strategy = Sampling::Sequential;
        }
        Ok(())
    }

    fn check_loss_names(&mut self) -> Result<()> {
        let trainer = self.trainer;
        for name in &mut self.loss_type.0 {
            *name = name.to_lowercase();
            let has_it = |trainer: &TrainerKind| trainer.losses().contains(&name.as_str());
            if !has_it(&trainer) {
                let other = TrainerKind::ALL.into_iter().find(has_it);
                bail!(
                    "`{name}` is not supported with trainer={trainer}: use one of {}{}",
                    trainer.losses().join(", "),
                    other.map_or(String::new(), |it| format!(", or set trainer={it}"))
                );
            }
        }
        ensure!(!self.loss_type.is_empty(), "needs a value");
        ensure!(
            trainer == Dpo || self.loss_type.len() == 1,
            "takes one value with trainer={trainer}, since only DPO mixes losses"
        );
        if trainer == Sft {
            self.loss_type = Self::default().loss_type;
        }
        Ok(())
    }

    /// DPO's losses, each with its weight. It is empty for any other trainer.
    pub fn dpo_losses(&self) -> Vec<(DpoLoss, f64)> {
        let losses = self.loss_type.iter().filter_map(|name| name.parse().ok());
        let weights = self.loss_weights.iter().copied();
        losses.zip(weights.chain(std::iter::repeat(1.0))).collect()
    }

    /// KTO's loss, or `None` for any other trainer.
    pub fn kto_loss(&self) -> Option<KtoLoss> {
        self.loss_type.first()?.parse().ok()
    }

    /// Whether the loss relates the rows of one device's batch to each other, so that the result
    /// depends on how a step is divided into batches.
    pub(super) fn loss_depends_on_batches(&self) -> bool {
        use DpoLoss::{Aot, AotUnpaired};
        let relates = |(loss, _)| matches!(loss, Aot | AotUnpaired | DpoLoss::Sft);
        self.kto_loss() == Some(KtoLoss::Kto)
            || self.grpo_loss() == Some(GrpoLoss::Bnpo)
            || self.top_entropy_quantile < 1.0
            || (self.entropy_coef != 0.0 || self.use_adaptive_entropy)
            || self.dpo_losses().into_iter().any(relates)
    }

    /// Whether `label_smoothing` is set, and none of the losses reads it.
    pub(crate) fn ignores_label_smoothing(&self) -> bool {
        use DpoLoss::{Aot, AotUnpaired, ExoPair, Robust, Udpo};
        let smooths = |(loss, _)| matches!(loss, Aot | AotUnpaired | ExoPair | Robust | Udpo);
        self.label_smoothing > 0.0 && !self.dpo_losses().into_iter().any(smooths)
    }

    /// Refuses the combinations of a trainer's keys for which its loss is undefined or teaches
    /// nothing.
    pub(super) fn check_trainer(&self) -> Result<()> {
        ensure!(
            !(self.sync_ref_model && self.precompute_ref_log_probs),
            "sync_ref_model=true changes the reference model, so its log-probabilities cannot be computed ahead: remove `precompute_ref_log_probs`"
        );
        match self.trainer {
            Dpo => self.check_dpo(),
            Kto => self.check_kto(),
            Grpo | Rloo | Distillation => self.check_on_policy(),
            Sft | Reward | Classify => Ok(()),
        }
    }

    fn check_dpo(&self) -> Result<()> {
        use DpoLoss::*;
        let (weights, losses) = (self.loss_weights.len(), self.loss_type.len());
        ensure!(
            weights == 0 || weights == losses,
            "`loss_weights` has {weights} values and `loss_type` has {losses}: give one weight for each loss"
        );
        ensure!(
            self.dpo_losses().iter().any(|&(_, weight)| weight != 0.0),
            "every one of `loss_weights` is 0, which trains nothing: raise one"
        );
        let (divergence, smoothing) = (self.f_divergence_type, self.label_smoothing);
        for (loss, _) in self.dpo_losses() {
            let sorts = matches!(loss, Aot | AotUnpaired);
            let uses_each_reward = matches!(loss, NcaPair | BcoPair | SppoHard | ApoZero | ApoDown);
            ensure!(
                divergence == FDivergence::ReverseKl || !(sorts || uses_each_reward),
                "f_divergence_type={divergence} needs a loss on the difference of a pair's rewards, \
                 which loss_type={loss} is not: remove one of them"
            );
            ensure!(
                !(self.use_weighting && sorts),
                "use_weighting=true weighs each pair, and loss_type={loss} sorts the pairs apart: remove one of them"
            );
            ensure!(
                !matches!(loss, Robust | Udpo) || smoothing < 0.5,
                "with loss_type={loss}, label_smoothing={smoothing} is the probability that a label is wrong: set it below 0.5"
            );
            ensure!(
                loss != ExoPair || smoothing > 0.0,
                "loss_type=exo_pair needs `label_smoothing` above 0: its paper uses 1e-3"
            );
        }
        Ok(())
    }

    fn check_kto(&self) -> Result<()> {
        ensure!(
            self.desirable_weight + self.undesirable_weight > 0.0,
            "`desirable_weight` and `undesirable_weight` are both 0, which trains nothing: raise one"
        );
        if self.kto_loss() != Some(KtoLoss::Kto) {
            return Ok(());
        }
        ensure!(
            self.data.train_sampling_strategy == Sampling::Sequential,
            "loss_type=kto pairs each prompt with its neighbour's answer, so it needs \
             train_sampling_strategy=sequential: remove the setting, or set loss_type=apo_zero_unpaired"
        );
        ensure!(
            (self.global_batch_size).unwrap_or(self.per_device_train_batch_size) > 1,
            "loss_type=kto estimates the KL divergence from the other rows of a batch, and the batch \
             has one row: raise `per_device_train_batch_size`, which takes no more memory"
        );
        Ok(())
    }
}
