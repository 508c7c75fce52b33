//! The metrics by which checkpoints can be compared, and the trainers that measure each.

use std::fmt;

use anyhow::Result;
use serde_json::Value;

use super::TrainerKind;
use ft_config::value::{SettingValue, choice};

choice! {
    /// A measure of the held-out rows, by which checkpoints are compared.
    pub enum Metric {
        /// The trainer's mean loss.
        Loss = "loss" | "eval_loss",
        /// The exponential of the mean loss.
        Perplexity = "perplexity" | "eval_perplexity",
        /// The fraction of targets that the model ranks first.
        TokenAccuracy = "mean_token_accuracy" | "eval_mean_token_accuracy",
        /// The fraction of answers that the model generates rightly.
        ExactMatch = "exact_match" | "eval_exact_match",
        /// The mean F1 score of a classifier's labels, or of the expected answers where they are few.
        MacroF1 = "macro_f1" | "eval_macro_f1" | "f1" | "eval_f1",
        /// The mean accuracy of the answers to visual questions, by the VQA challenge's rules.
        VqaAccuracy = "vqa_accuracy" | "eval_vqa_accuracy",
        /// The fraction of pairs whose chosen answer has the higher implicit reward.
        RewardAccuracy = "rewards/accuracies" | "eval_rewards/accuracies",
        /// The mean implicit reward of the chosen answers, less that of the rejected ones.
        RewardMargin = "rewards/margins" | "eval_rewards/margins",
        /// The mean implicit reward of the chosen answers.
        ChosenReward = "rewards/chosen" | "eval_rewards/chosen",
        /// The mean implicit reward of the rejected answers.
        RejectedReward = "rewards/rejected" | "eval_rewards/rejected",
        /// The mean log-probability of a chosen answer.
        ChosenLogProb = "logps/chosen" | "eval_logps/chosen",
        /// The mean log-probability of a rejected answer.
        RejectedLogProb = "logps/rejected" | "eval_logps/rejected",
        /// The fraction of rows that a classifier labels rightly, or of pairs that a reward model orders rightly.
        Accuracy = "accuracy" | "eval_accuracy",
        /// A reward model's mean score of the chosen answers, less that of the rejected ones.
        Margin = "margin" | "eval_margin",
        /// The F1 score of a multi-label classifier's decisions, taken together.
        MicroF1 = "micro_f1" | "eval_micro_f1",
        /// The mean squared error.
        Mse = "mse" | "eval_mse",
        /// The root of the mean squared error.
        Rmse = "rmse" | "eval_rmse",
        /// The mean absolute error.
        Mae = "mae" | "eval_mae",
        /// The coefficient of determination.
        R2 = "r2" | "eval_r2",
        /// Pearson's correlation of the predictions with the labels.
        Pearson = "pearson" | "eval_pearson",
        /// The mean reward of the sampled completions.
        Reward = "reward" | "eval_reward",
    }
}

impl Metric {
    /// Whether a higher value is better, unless `greater_is_better` says otherwise.
    pub fn rises(self) -> bool {
        use Metric::{Loss, Mae, Mse, Perplexity, Rmse};
        !matches!(self, Loss | Perplexity | Mse | Rmse | Mae)
    }

    /// What the held-out rows must have for the metric to be measured.
    pub(crate) fn needs(self) -> &'static str {
        use Metric::*;
        match self {
            MacroF1 => "a few short answers that repeat, as classes do",
            VqaAccuracy => "the columns `question` and `answers`",
            Accuracy => "classes for labels",
            MicroF1 => "lists of labels",
            Mse | Rmse | Mae | R2 | Pearson => "varying numbers for labels, as in regression",
            RewardAccuracy | RewardMargin | ChosenReward | RejectedReward | ChosenLogProb
            | RejectedLogProb | Margin => "both chosen and rejected answers",
            Loss | Perplexity | TokenAccuracy | ExactMatch => "prompts and answers",
            Reward => "prompts that a reward function scores",
        }
    }

    /// The metrics that a trainer can measure, with the one that ranks by default first.
    pub fn of(trainer: TrainerKind) -> &'static [Self] {
        use Metric::*;
        match trainer {
            TrainerKind::Sft => &[
                Loss,
                Perplexity,
                TokenAccuracy,
                ExactMatch,
                MacroF1,
                VqaAccuracy,
            ],
            TrainerKind::Dpo => &[
                Loss,
                RewardAccuracy,
                RewardMargin,
                ChosenReward,
                RejectedReward,
                ChosenLogProb,
                RejectedLogProb,
                TokenAccuracy,
            ],
            TrainerKind::Kto => &[
                Loss,
                RewardMargin,
                ChosenReward,
                RejectedReward,
                ChosenLogProb,
                RejectedLogProb,
            ],
            TrainerKind::Reward => &[Loss, Accuracy, Margin],
            TrainerKind::Grpo | TrainerKind::Rloo => &[Reward, Loss],
            TrainerKind::Distillation => &[Loss],
            TrainerKind::Classify => &[
                Loss, Accuracy, MacroF1, MicroF1, Mse, Rmse, Mae, R2, Pearson,
            ],
        }
    }
}

/// The value of `metric_for_best_model`.
#[derive(Clone, Debug, PartialEq)]
pub enum BestMetric {
    /// One of the trainer's own metrics.
    Own(Metric),
    /// The mean of the reward function of this name.
    RewardOf(String),
}

impl BestMetric {
    /// The trainer's metric, of which one function's reward is a part.
    pub fn kind(&self) -> Metric {
        match self {
            Self::Own(metric) => *metric,
            Self::RewardOf(_) => Metric::Reward,
        }
    }
}

/// The reward function whose mean the metric `name` is.
pub fn reward_function_of(name: &str) -> Option<&str> {
    let name = name.strip_prefix("eval_").unwrap_or(name);
    name.strip_prefix("rewards/")?.strip_suffix("/mean")
}

impl fmt::Display for BestMetric {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Own(metric) => metric.fmt(formatter),
            Self::RewardOf(name) => write!(formatter, "rewards/{name}/mean"),
        }
    }
}

impl SettingValue for BestMetric {
    const CHOICES: &'static [&'static str] = Metric::CHOICES;

    fn parse(value: &Value) -> Result<Self> {
        match value.as_str().and_then(reward_function_of) {
            Some(name) => Ok(Self::RewardOf(name.to_owned())),
            None => Metric::parse(value).map(Self::Own),
        }
    }

    fn write(&self) -> Value {
        self.to_string().into()
    }
}
