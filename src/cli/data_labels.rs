//! How `ft data` shows the labels of examples, and the columns beside a prompt.

use anyhow::Result;
use console::{Alignment, Style, measure_text_width, pad_str, truncate_str};
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::output::{print, print_styled};
use ft_data::{Counts, DataTask, Label, LabelMap, ProblemType};

const BAR_WIDTH: u64 = 40;
/// The most characters that are shown of a prompt's other columns.
const COLUMN_WIDTH: usize = 100;
/// With more classes than this, only the commonest and the rarest are listed.
const SHOWN_CLASSES: usize = 40;
/// KTO's classes, in the order of [`Counts::classes`].
const RATINGS: [&str; 2] = ["undesirable", "desirable"];

#[derive(Clone, Copy)]
pub(super) struct LabelView<'a> {
    pub task: DataTask,
    pub map: Option<&'a LabelMap>,
}

impl<'a> LabelView<'a> {
    fn name(self, class: usize) -> &'a str {
        self.map
            .map_or_else(|| RATINGS[class], |map| &map.names[class])
    }

    fn is_regression(self) -> bool {
        self.map
            .is_some_and(|map| map.problem_type == ProblemType::Regression)
    }

    /// The label as a person would write it.
    fn value(self, label: &Label) -> Value {
        match label {
            Label::None => Value::Null,
            Label::Prompt(row) => serde_json::from_str(row).unwrap_or_default(),
            Label::Chosen => "chosen".into(),
            Label::Rejected { .. } => "rejected".into(),
            Label::Desirable(is_desirable) => RATINGS[usize::from(*is_desirable)].into(),
            Label::Mismatched => "mismatched".into(),
            Label::Class(class) => self.name(*class as usize).into(),
            Label::Values(values) if self.is_regression() => {
                values.iter().copied().map(number).collect()
            }
            Label::Values(values) => {
                let classes = (0..values.len()).filter(|&at| values[at] > 0.0);
                classes.map(|at| self.name(at)).collect()
            }
        }
    }

    pub fn describe(self, label: &Label) -> String {
        match (label, self.value(label)) {
            (Label::Rejected { margin }, _) if *margin != 0.0 => format!("rejected by {margin}"),
            (Label::Class(_) | Label::Values(_), value) => format!("label {value}"),
            (_, value) => value.as_str().unwrap_or_default().into(),
        }
    }

    /// Adds the label to an example's line of `--json`.
    pub fn add_to(self, line: &mut Value, label: &Label) {
        match label {
            Label::None => {}
            Label::Prompt(_) => line["row"] = self.value(label),
            _ => line["label"] = self.value(label),
        }
        match label {
            Label::Rejected { margin } if self.task.pools() => line["margin"] = number(*margin),
            Label::Class(class) => line["target"] = json!(class),
            Label::Values(values) => line["target"] = values.iter().copied().map(number).collect(),
            _ => {}
        }
    }

    /// Prints the start of each column that the reward functions get beside a prompt.
    pub fn show_columns(self, label: &Label) -> Result<()> {
        let (Label::Prompt(_), Value::Object(row)) = (label, self.value(label)) else {
            return Ok(());
        };
        let columns = Vec::from_iter(row.iter().filter(|(name, _)| *name != "prompt"));
        for (name, cell) in &columns {
            let line = format!("{}: {cell}", name.escape_debug());
            let line = line.replace(char::is_control, " ");
            print_styled(
                Style::new().cyan(),
                format_args!("  {}\n", truncate_str(&line, COLUMN_WIDTH, "…")),
            )?;
        }
        print(if columns.is_empty() { "" } else { "\n" })
    }

    /// Prints how many of a split's rows have each class.
    pub fn show_classes(self, counts: &Counts) -> Result<()> {
        if counts.classes.is_empty() || self.is_regression() {
            return Ok(());
        }
        let named = counts.classes.iter().enumerate();
        let mut bars =
            Vec::from_iter(named.map(|(at, &rows)| (format!("{:.40}", self.name(at)), rows)));
        let mut title = "Rows by label".to_owned();
        if bars.len() > SHOWN_CLASSES {
            title += &format!(", the commonest and the rarest of {}", bars.len());
            bars.sort_by_key(|(_, rows)| std::cmp::Reverse(*rows));
            bars.drain(SHOWN_CLASSES / 2..bars.len() - SHOWN_CLASSES / 2);
        }
        print(format_args!("\n  {title}\n"))?;
        show_bars(&bars)
    }
}

/// An `f32` with its own shortest digits. Widening it would turn 0.1 into 0.10000000149011612.
fn number(value: f32) -> Value {
    json!(value.to_string().parse::<f64>().ok())
}

/// Prints a bar for each name and count.
pub(super) fn show_bars(bars: &[(String, u64)]) -> Result<()> {
    let tallest = bars.iter().map(|(_, count)| *count).fold(1, u64::max);
    let width = bars
        .iter()
        .map(|(name, _)| measure_text_width(name))
        .fold(0, usize::max);
    for (name, count) in bars {
        print(format_args!(
            "  {} │",
            pad_str(name, width, Alignment::Left, None)
        ))?;
        print_styled(
            Style::new().cyan(),
            "█".repeat((count * BAR_WIDTH).div_ceil(tallest) as usize),
        )?;
        print(format_args!(" {}\n", HumanCount(*count)))?;
    }
    Ok(())
}
