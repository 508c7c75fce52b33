//! `ft data`.

use std::collections::BTreeMap;

use anyhow::Result;
use console::Style;
use indicatif::HumanCount;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::data_labels::{LabelView, show_bars};
use super::output::{print, print_json, print_styled};
use super::settings::SettingsArgs;
use crate::{config::Settings, load};
use ft_data::{
    AffectedRows, Counts, Data, DataTask, Dataset, Example, IGNORED_LABEL, ModelLimits, Position,
    Tokenizer,
};

/// How many tokens are shown at each end of a long example.
const SHOWN_TOKENS: usize = 300;
const HISTOGRAM_BARS: usize = 12;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsArgs,

    /// Print every example's `input_ids` and `labels`, one JSON object a line, in file order
    #[arg(long)]
    json: bool,

    /// How many examples to show. A pair counts as one
    #[arg(long, value_name = "N", default_value_t = 3)]
    examples: usize,

    /// Show the evaluation split's examples, whatever `eval_strategy` is
    #[arg(long)]
    eval_split: bool,

    /// Also read a whole epoch and the evaluation split, which finds any fault in token shards
    #[arg(long, conflicts_with = "json")]
    check: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut settings = self.settings.resolve()?;
        settings.eval_on_start |= self.eval_split;
        let (tokenizer, limits) = open_model(&settings)?;
        let config = settings.data_config();
        let data = Data::prepare(&config, &tokenizer, limits).map_err(load::classify_error)?;
        let view = LabelView {
            task: config.task,
            map: data.labels.as_ref(),
        };
        let shown = data
            .eval
            .as_ref()
            .filter(|_| self.eval_split)
            .unwrap_or(&data.train);
        if self.json {
            log::info!("{}", shown.counts());
            return shown
                .examples()
                .try_for_each(|example| print_json(&with_labels(&example?, view)));
        }
        if self.examples > 0 && view.task == DataTask::Prompts {
            print(match settings.trainer.has_rewards() {
                true => {
                    "The model continues each prompt. The columns below it go to the rewards.\n\n"
                }
                false => {
                    "The model continues each prompt, and never sees the columns below it.\n\n"
                }
            })?;
        } else if self.examples > 0 {
            print(match view.task {
                DataTask::LanguageModeling => "Tokens with a loss are ",
                task if task.pools() => "The token that the score is computed from is ",
                _ => "The answers' tokens are ",
            })?;
            show_supervised("shown like this")?;
            print(".\n\n")?;
        }
        let count = self.examples.saturating_mul(shown.examples_per_row());
        for example in shown.examples().take(count) {
            let example = example?;
            if example.label != ft_data::Label::Mismatched {
                show_example(&example, view, &tokenizer)?;
                view.show_columns(&example.label)?;
            }
        }
        show_histogram(&shown.counts().lengths)?;
        show_split("Training split", &data.train, view)?;
        if let Some(eval) = &data.eval {
            show_split("Evaluation split", eval, view)?;
        }
        if self.check {
            let tokens = HumanCount(count_tokens_of_one_epoch(&data, settings.batch_rows())?);
            print(format_args!("\nRead and checked {tokens} tokens.\n"))?;
        }
        Ok(())
    }
}

/// Reads each split once, as training would, so that any corrupt token shard raises its error.
fn count_tokens_of_one_epoch(data: &Data, rows: usize) -> Result<u64> {
    let steps = data.train.rows().div_ceil(rows as u64) as usize;
    let epoch = data.train.batches(rows, Position::default()).take(steps);
    let mut batches = epoch.chain(data.eval.iter().flat_map(|eval| eval.in_order(rows)));
    batches.try_fold(0, |tokens, batch| {
        let examples = batch?.examples.into_iter();
        Ok(examples.fold(tokens, |tokens, it| tokens + it.input_ids.len() as u64))
    })
}

/// Loads the model's tokenizer and limits, without downloading its weights.
pub(super) fn open_model(settings: &Settings) -> Result<(Tokenizer, ModelLimits)> {
    let folder = TempDir::new()?;
    let files = load::open_model(settings, folder.path())?;
    let config = load::model_config(&files)?;
    let (tokenizer, additions) = load::tokenizer(settings, &files)?;
    Ok((tokenizer, load::model_limits(&config, &additions)))
}

fn with_labels(example: &Example, view: LabelView) -> Value {
    let label = |(&id, &has_loss): (&u32, &bool)| if has_loss { id.into() } else { IGNORED_LABEL };
    let labels: Vec<i64> = example
        .input_ids
        .iter()
        .zip(&example.loss_mask)
        .map(label)
        .collect();
    let mut line = json!({"input_ids": example.input_ids});
    match view.task {
        DataTask::Prompts => {}
        task if task.pools() => {
            line["pooled"] = json!(example.loss_mask.iter().position(|&is_pooled| is_pooled))
        }
        _ => line["labels"] = json!(labels),
    }
    view.add_to(&mut line, &example.label);
    line
}

/// Prints supervised tokens in green, and in brackets so that they also show without colour.
fn show_supervised(text: &str) -> Result<()> {
    print_styled(Style::new().green(), format_args!("⟦{text}⟧"))
}

/// Prints an example's text, with the tokens in its loss mask marked.
fn show_example(example: &Example, view: LabelView, tokenizer: &Tokenizer) -> Result<()> {
    let len = example.input_ids.len();
    let is_target = |at: usize| (at > 0 || view.task.pools()) && example.loss_mask[at];
    let targets = (0..len).filter(|&at| is_target(at)).count();
    print_styled(Style::new().bold(), &example.origin)?;
    let label = view.describe(&example.label);
    match view.task {
        DataTask::LanguageModeling => print(format_args!(": {len} tokens, {targets} supervised\n")),
        DataTask::Prompts => print(format_args!(": {len} tokens\n")),
        task if task.pools() => print(format_args!(": {label}, {len} tokens\n")),
        _ => print(format_args!(
            ": {label}, {len} tokens, {targets} in the answer\n"
        )),
    }?;
    // An image's placeholder tokens are shown as the first one, followed by their count.
    let image_at = |at| {
        example
            .images
            .iter()
            .find(|image| image.tokens.contains(&at))
    };
    let shown = Vec::from_iter(
        (0..len).filter(|&at| image_at(at).is_none_or(|image| image.tokens.start == at)),
    );
    let len = shown.len();
    let hidden = len.saturating_sub(2 * SHOWN_TOKENS);
    let end_of_start = if hidden > 0 { SHOWN_TOKENS } else { len };
    for (part, range) in [0..end_of_start, end_of_start + hidden..len]
        .into_iter()
        .enumerate()
    {
        if part > 0 && hidden > 0 {
            let gap = format!("\n… {hidden} more tokens …\n");
            print_styled(Style::new().italic(), gap)?;
        }
        let mut decode = tokenizer.decode_stream();
        for run in shown[range].chunk_by(|&a, &b| is_target(a) == is_target(b)) {
            let words = run.iter().map(|&at| {
                let count = image_at(at).map(|image| format!("×{}", image.tokens.len()));
                Ok(decode(example.input_ids[at])? + &count.unwrap_or_default())
            });
            // Newlines and tabs are trained on like any token, so they are made visible.
            let words = words.collect::<Result<String>>()?;
            let words = words.replace('\n', "↵\n").replace('\t', "\\t");
            match is_target(run[0]) {
                true => show_supervised(&words),
                false => print(words),
            }?;
        }
    }
    print("\n\n")
}

fn show_histogram(lengths: &BTreeMap<usize, u64>) -> Result<()> {
    let (Some(&shortest), Some(&longest)) = (lengths.keys().next(), lengths.keys().next_back())
    else {
        return Ok(());
    };
    let step = (longest + 1 - shortest).div_ceil(HISTOGRAM_BARS);
    let digits = longest.to_string().len();
    let bars = (shortest..=longest).step_by(step).map(|from| {
        let to = longest.min(from + step - 1);
        let count = lengths.range(from..=to).map(|(_, count)| count).sum();
        (format!("{from:>digits$} to {to:>digits$}"), count)
    });
    print_styled(Style::new().bold(), "Examples by length in tokens\n")?;
    show_bars(&Vec::from_iter(bars))
}

fn show_split(title: &str, split: &Dataset, view: LabelView) -> Result<()> {
    show_counts(title, split.counts(), view.task)?;
    view.show_classes(split.counts())
}

fn show_counts(title: &str, counts: &Counts, task: DataTask) -> Result<()> {
    let plain = |count: u64| Some((count, String::new()));
    let affected = |affected: &AffectedRows| {
        let first = affected
            .first
            .as_ref()
            .map(|first| format!("  first at {first}"));
        Some((affected.rows, first.unwrap_or_default()))
    };
    let lines = [
        ("rows", plain(counts.rows)),
        ("packed rows", counts.packed_rows.and_then(plain)),
        ("images", plain(counts.images).filter(|_| counts.images > 0)),
        ("tokens", plain(counts.tokens)),
        (
            "supervised tokens",
            plain(counts.supervised_tokens).filter(|_| !task.pools() && task != DataTask::Prompts),
        ),
        (
            "tokens shared within pairs",
            plain(counts.shared_prefix_tokens).filter(|(it, _)| *it > 0),
        ),
        (
            "rows cut",
            affected(&counts.cut).filter(|_| task != DataTask::Prompts),
        ),
        ("rows dropped", affected(&counts.dropped)),
        (
            "bad rows skipped",
            affected(&counts.skipped).filter(|(rows, _)| *rows > 0),
        ),
        ("rows duplicated", plain(counts.duplicated)),
        ("rows shared between splits", counts.shared.and_then(plain)),
    ];
    let digits = HumanCount(counts.tokens.max(counts.rows)).to_string().len();
    print_styled(Style::new().bold(), format_args!("\n{title}\n"))?;
    // Windows of a token stream are never truncated, dropped or checked for duplicates.
    let known = if counts.are_windows { 5 } else { lines.len() };
    for (name, line) in lines.into_iter().take(known) {
        if let Some((count, note)) = line {
            let count = HumanCount(count).to_string();
            print(format_args!("  {name:<26}  {count:>digits$}{note}\n"))?;
        }
    }
    Ok(())
}
