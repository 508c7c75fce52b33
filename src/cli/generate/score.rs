//! `ft generate` with a reward model or a classifier, on a text or on each line of standard input.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::output::{print_data, print_json};
use crate::config::Settings;
use crate::generate::Scorer;
use crate::predict::{Prompting, RowScoring, score_cells};
use ft_config::BadConfig;
use ft_data::PromptRules;
use ft_data::source::{Fields, Origin, Row};

/// Scores texts one at a time, each by itself.
pub(super) struct TextScoring<'a> {
    pub scorer: Scorer,
    pub settings: &'a Settings,
    pub prompting: &'a Prompting,
    pub images: &'a [PathBuf],
    /// The answer that follows each text.
    pub completion: Option<&'a str>,
    pub with_logits: bool,
    pub prints_json: bool,
}

impl TextScoring<'_> {
    pub fn read_lines(&mut self) -> Result<()> {
        if io::stdin().is_terminal() {
            log::info!("Type a text and press Enter to score it. Ctrl-D ends the input.");
        }
        super::lines::Lines::new()?.try_for_each(|line| match line? {
            blank if blank.trim().is_empty() => Ok(()),
            text => self.score(&text),
        })
    }

    pub fn score(&mut self, text: &str) -> Result<()> {
        let (model, row) = (self.scorer.model().clone(), self.row(text));
        // A text cannot fill a mapping that joins several columns, so it then stands for the whole.
        let unmapped = Prompting {
            format: self.prompting.format,
            rules: PromptRules {
                mappings: Vec::new(),
                ..self.prompting.rules.clone()
            },
        };
        let mut settings = self.settings.clone();
        settings.data.dataset_text_field = "text".into();
        let inputs = RowScoring::new(&row, (&settings, self.prompting), &model)
            .or_else(|_| RowScoring::new(&row, (&settings, &unmapped), &model))
            .and_then(|scoring| scoring.inputs(row.fields, &|path: &Path| Ok(path.into())))
            .map_err(BadConfig::mark)?;
        if inputs.iter().any(|input| input.is_truncated) {
            log::warn!("the text is cut to max_length, as in training");
        }
        let outputs = self.scorer.score(vec![inputs])?;
        let cells = score_cells(&model.head, &outputs, self.with_logits);
        match self.prints_json {
            true => print_json(&cells),
            false => show(&cells),
        }
    }

    fn row(&self, text: &str) -> Row {
        let mut fields = match self.completion {
            Some(answer) => Fields::from_iter(
                [("prompt", text), ("completion", answer)]
                    .map(|(name, it)| (name.into(), json!(it))),
            ),
            None => Fields::from_iter([("text".into(), json!(text))]),
        };
        if !self.images.is_empty() {
            let paths = self.images.iter().map(|path| json!(path.to_string_lossy()));
            fields.insert("images".into(), paths.collect());
        }
        let origin = Origin::new("the prompt".into(), 1);
        Row { fields, origin }
    }
}

/// Prints the labels or the scores on one line, and logs each label's probability.
fn show(cells: &Fields) -> Result<()> {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let line = match cells.get("completion") {
        Some(Value::Array(labels)) => Vec::from_iter(labels.iter().map(text)),
        Some(label) => vec![text(label)],
        None => cells.values().map(text).collect(),
    };
    print_data(format_args!("{}\n", line.join(", ")))?;
    for (name, value) in cells {
        if let Some((label, probability)) = name.strip_prefix("probability_").zip(value.as_f64()) {
            log::info!("{:5.1}%  {label}", 100.0 * probability);
        }
    }
    Ok(())
}
