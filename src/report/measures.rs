//! How the trainers' own metrics are named and written, wherever people read them.

use crate::config::reward_function_of;

/// A metric of `metrics.jsonl`, as people read it.
pub struct Measure {
    /// The metric's name in a training row, or after `eval_` in an evaluation row.
    pub name: &'static str,
    /// Its name in a summary, and the title of its chart.
    pub title: &'static str,
    /// Its name in a progress line. A metric without one is only charted.
    pub brief: Option<&'static str>,
    /// Whether it is a fraction, which is shown as a percentage.
    pub is_share: bool,
}

const fn number(name: &'static str, title: &'static str, brief: Option<&'static str>) -> Measure {
    Measure {
        name,
        title,
        brief,
        is_share: false,
    }
}

const fn share(name: &'static str, title: &'static str, brief: Option<&'static str>) -> Measure {
    Measure {
        is_share: true,
        ..number(name, title, brief)
    }
}

/// The mean of the sampled completions' rewards.
pub(super) const REWARD: &str = "reward";
const LENGTH: &str = "completions/mean_length";

/// The metrics that are shown if a row has them, with the most telling first.
pub const MEASURES: &[Measure] = &[
    number(REWARD, "Reward", Some("reward")),
    number(LENGTH, "Completion length", Some("length")),
    share("rewards/accuracies", "Reward accuracy", Some("accuracy")),
    share("accuracy", "Accuracy", Some("accuracy")),
    share("macro_f1", "Macro F1", Some("macro F1")),
    share("micro_f1", "Micro F1", Some("micro F1")),
    number("rewards/margins", "Reward margin", Some("margin")),
    number("margin", "Margin", Some("margin")),
    number("kl", "KL divergence", Some("KL")),
    number("rmse", "RMS error", Some("RMSE")),
    number("mae", "Absolute error", Some("MAE")),
    number("r2", "R²", Some("R2")),
    number("pearson", "Correlation", Some("Pearson")),
    number("rewards/chosen", "Chosen reward", None),
    number("rewards/rejected", "Rejected reward", None),
    number("logps/chosen", "Chosen log-prob", None),
    number("logps/rejected", "Rejected log-prob", None),
    number("mean_reward", "Mean reward", None),
    number("entropy", "Entropy", None),
    share("completions/clipped_ratio", "Truncated", None),
    share("frac_reward_zero_std", "No advantage", None),
    number("reward_std", "Reward deviation", None),
    share("clip_ratio/low_mean", "Clipped below", None),
    share("clip_ratio/high_mean", "Clipped above", None),
    share("cispo_clip_ratio", "Capped ratios", None),
    number("entropy_coef", "Entropy weight", None),
];

impl Measure {
    /// The metrics that progress lines and summaries give.
    pub fn headlines() -> impl Iterator<Item = &'static Self> {
        MEASURES.iter().filter(|measure| measure.brief.is_some())
    }

    /// The title of a metric that is named after one of the user's reward functions or teachers.
    pub fn title_of_part(name: &str) -> Option<String> {
        let name = name.strip_prefix("eval_").unwrap_or(name);
        match name.strip_prefix("teacher/") {
            Some(rest) => Some(format!("Loss from {}", rest.strip_suffix("/jsd")?)),
            None => Some(format!("Reward from {}", reward_function_of(name)?)),
        }
    }

    /// A value of the metric, as text.
    pub fn show(&self, value: f64) -> String {
        match self.is_share {
            true => format!("{:.1}%", 100.0 * value),
            false if self.name == LENGTH => format!("{value:.1}"),
            false if value == 0.0 || (1e-3..1e6).contains(&value.abs()) => format!("{value:.3}"),
            false => format!("{value:.1e}"),
        }
    }

    /// The name and value of each headline metric for which `value_of` has a value.
    pub fn in_brief(value_of: impl Fn(&str) -> Option<f64>) -> Vec<String> {
        let field = |it: &Self| Some(format!("{} {}", it.brief?, it.show(value_of(it.name)?)));
        MEASURES.iter().filter_map(field).collect()
    }
}
