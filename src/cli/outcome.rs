//! Prints the summary of a finished run or an evaluation.

use anyhow::Result;

use super::{
    output::{print, print_labelled},
    table,
};
use crate::{
    config::{TrainerKind, reward_function_of},
    eval::{Evaluation, ExactMatch},
    report::{ClassScore, MEASURES, Measure, PAGE, Sample, StopShare},
    train::Outcome,
};

pub(super) fn show(outcome: &Outcome) -> Result<()> {
    crate::launch::kubernetes::mark_result();
    let accuracy = |share: f64| match outcome.trainer {
        TrainerKind::Sft => format!(", token accuracy {:.1}%", 100.0 * share),
        _ => String::new(),
    };
    // A loss on rewards stays near 0, whatever is learned.
    let shows_loss = !outcome.trainer.has_rewards();
    if let Some(row) = outcome.train.as_ref().filter(|_| shows_loss) {
        let accuracy = accuracy(row.mean_token_accuracy);
        let text = format!("{:.4} at step {}{accuracy}", row.loss, row.step);
        line("Training loss", &text)?;
    }
    if let Some(row) = outcome.eval.as_ref().filter(|_| shows_loss) {
        let (loss, accuracy) = (row.eval_loss, accuracy(row.eval_mean_token_accuracy));
        let first = (outcome.first_eval.as_ref()).filter(|_| outcome.trainer.samples());
        let text = match first.filter(|_| row.step > 0) {
            Some(first) => format!("{:.4} before, {loss:.4} after", first.eval_loss),
            None => format!("{loss:.4}{accuracy}"),
        };
        line("Held-out loss", &text)?;
    }
    if outcome.trainer != TrainerKind::Sft {
        show_measures(outcome)?;
        show_classes(&outcome.classes)?;
    }
    // A peak that was measured on one CPU is too rough for the summary, and stays in the log.
    if let Some(used) = outcome
        .utilisation
        .filter(|it| it.is_nominal || outcome.collective_wait.is_some())
    {
        line("MFU", &used.to_string())?;
    }
    if let Some(wait) = outcome.collective_wait {
        line("Collective wait", &wait.to_string())?;
    }
    show_stop_share(outcome.stop_share)?;
    if let Some([before, after]) = &outcome.exact_match {
        line(
            "Exact match",
            &format!("{} before, {} after", score(before), score(after)),
        )?;
        if let Some((before, after)) = before.macro_f1().zip(after.macro_f1()) {
            let [before, after] = [before, after].map(|share| 100.0 * share);
            line(
                "Macro F1",
                &format!("{before:.1}% before, {after:.1}% after"),
            )?;
        }
        if let Some((before, after)) = before.first.first().zip(after.first.first()) {
            line("Sample prompt", &after.prompt)?;
            line("  before", &before.generated)?;
            line("  after", &after.generated)?;
            line("  expected", &after.expected)?;
        }
    }
    match outcome.trainer.has_reference() || outcome.trainer.samples() {
        true => show_samples(&outcome.samples, &outcome.first_samples)?,
        false => show_samples(&outcome.samples, &[])?,
    }
    line(
        "Report",
        &outcome.output_dir.join(PAGE).display().to_string(),
    )?;
    if outcome.is_unsaved {
        return Ok(());
    }
    let folder = outcome.output_dir.display();
    let image = if outcome.has_images {
        " --image FILE"
    } else {
        ""
    };
    match outcome.output_dir.is_dir() && !outcome.was_finished {
        true if outcome.trainer.has_score_head() => {
            line("Saved", &folder.to_string())?;
            line(
                "Score a file",
                &format!("ft generate {folder} --input FILE --output scores.csv"),
            )
        }
        true => {
            line(
                "Saved",
                &format!("{folder} (try it: ft generate {folder}{image})"),
            )?;
            line(
                "Answer a file",
                &format!("ft generate {folder} --input FILE --output answers.csv"),
            )?;
            line("Serve it", &format!("ft serve {folder}"))
        }
        false => line("Saved", &folder.to_string()),
    }
}

/// Prints the trainer's own metrics: those of the held-out rows, or else of the last training row.
fn show_measures(outcome: &Outcome) -> Result<()> {
    let first = outcome.first_eval.as_ref();
    let last = outcome.eval.as_ref().filter(|row| row.step > 0);
    let parts = reward_functions(outcome.train.iter().flat_map(|row| row.metrics.keys()));
    for (measure, name, title) in with_parts(Measure::headlines(), &parts) {
        let show = |value: Option<f64>| value.map(|value| measure.show(value));
        let [before, after] = [first, last].map(|row| show(row?.get(&name)));
        let training = (outcome.train.as_ref()).and_then(|row| show(row.get(&name)));
        let text = match (before, after, training) {
            (Some(before), Some(after), _) => format!("{before} before, {after} after, held out"),
            (None, Some(after), _) => format!("{after}, held out"),
            (_, None, Some(training)) => format!("{training} in the last training steps"),
            (_, None, None) => continue,
        };
        line(&title, &text)?;
    }
    Ok(())
}

/// The reward functions that have a mean among the metrics `names`, unless one is the whole reward.
fn reward_functions<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    let functions = Vec::from_iter(names.filter_map(|name| reward_function_of(name)));
    if functions.len() > 1 {
        functions
    } else {
        Vec::new()
    }
}

/// Each measure with its metric's name and its title, and after the reward each of its `functions`.
fn with_parts<'a>(
    measures: impl Iterator<Item = &'a Measure>,
    functions: &[&str],
) -> Vec<(&'a Measure, String, String)> {
    let mut lines = Vec::new();
    for measure in measures {
        lines.push((measure, measure.name.into(), measure.title.into()));
        for name in functions.iter().filter(|_| measure.name == "reward") {
            lines.push((measure, format!("rewards/{name}/mean"), format!("  {name}")));
        }
    }
    lines
}

fn show_classes(classes: &[ClassScore]) -> Result<()> {
    match classes {
        [] => Ok(()),
        _ => print(format_args!("\n{}\n", table::classes(classes))),
    }
}

pub(super) fn show_evaluation(evaluation: &Evaluation) -> Result<()> {
    let Evaluation {
        eval_loss,
        rows,
        targets,
        ..
    } = evaluation;
    if !evaluation.metrics.is_empty() {
        line("Loss", &format!("{eval_loss:.4} over {rows} rows"))?;
        let parts = reward_functions(evaluation.metrics.keys());
        for (measure, name, title) in with_parts(MEASURES.iter(), &parts) {
            if let Some(&value) = evaluation.metrics.get(&format!("eval_{name}")) {
                line(&title, &measure.show(value))?;
            }
        }
        return show_classes(&evaluation.classes);
    }
    line(
        "Loss",
        &format!("{eval_loss:.4} over {targets} targets in {rows} rows"),
    )?;
    line("Perplexity", &format!("{:.3}", evaluation.eval_perplexity))?;
    line(
        "Token accuracy",
        &format!("{:.1}%", 100.0 * evaluation.eval_mean_token_accuracy),
    )
}

pub(super) fn show_stop_share(stops: Option<StopShare>) -> Result<()> {
    stops.map_or(Ok(()), |stops| {
        let remedy = stops.remedy().unwrap_or_default();
        line("Stop token", &format!("{stops}\n{remedy}"))
    })
}

pub(super) fn show_generated(matches: Option<&ExactMatch>, samples: &[Sample]) -> Result<()> {
    if let Some(matches) = matches {
        line("Exact match", &score(matches))?;
        if let Some(accuracy) = matches.vqa_accuracy() {
            line("VQA accuracy", &format!("{:.2}%", 100.0 * accuracy))?;
        }
        if let Some(matrix) = &matches.confusion {
            line("Macro F1", &format!("{:.1}%", 100.0 * matrix.macro_f1()))?;
            show_classes(&matrix.scores())?;
        }
        if let Some(answer) = matches.first.first() {
            line("Sample prompt", &answer.prompt)?;
            line("  generated", &answer.generated)?;
            line("  expected", &answer.expected)?;
        }
    }
    show_samples(samples, &[])
}

/// Prints each sample, after the text that `earlier` has for its prompt.
fn show_samples(samples: &[Sample], earlier: &[Sample]) -> Result<()> {
    samples.iter().try_for_each(|sample| {
        line("Sample prompt", &sample.prompt)?;
        match earlier.iter().find(|it| it.prompt == sample.prompt) {
            Some(before) => line("  before", &before.text).and(line("  after", &sample.text)),
            None => line("  continued", &sample.text),
        }
    })
}

fn score(matches: &ExactMatch) -> String {
    let ExactMatch { correct, total, .. } = matches;
    format!("{:.0}% ({correct}/{total})", 100.0 * matches.accuracy())
}

pub(super) fn line(label: &str, text: &str) -> Result<()> {
    let indented = text.trim().replace('\n', &format!("\n{:18}", ""));
    print_labelled(&format!("{label} "), 18, indented + "\n")
}
