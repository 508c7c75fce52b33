//! How the trainers' own metrics are named and written, wherever people read them.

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

const fn share(name: &'static str, title: &'static str, brief: &'static str) -> Measure {
    Measure {
        is_share: true,
        ..number(name, title, Some(brief))
    }
}

/// The metrics that are shown if a row has them, with the most telling first.
pub const MEASURES: &[Measure] = &[
    share("rewards/accuracies", "Reward accuracy", "accuracy"),
    share("accuracy", "Accuracy", "accuracy"),
    share("macro_f1", "Macro F1", "macro F1"),
    share("micro_f1", "Micro F1", "micro F1"),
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
];

impl Measure {
    /// The metrics that progress lines and summaries give.
    pub fn headlines() -> impl Iterator<Item = &'static Self> {
        MEASURES.iter().filter(|measure| measure.brief.is_some())
    }

    /// A value of the metric, as text.
    pub fn show(&self, value: f64) -> String {
        match self.is_share {
            true => format!("{:.1}%", 100.0 * value),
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
