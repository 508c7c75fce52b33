//! What the page shows beside its charts, arranged for the template.

use bytesize::ByteSize;
use serde::Serialize;

use super::{axis::number, run::ReportedRun};
use crate::report::{
    AnswerScores, ClassResults, ConfusionMatrix, MEASURES, RecordedSetting, RunRecord, Sample,
    history::Curve, record::Comparison, times::clock,
};

/// One run's state and results.
#[derive(Serialize)]
pub struct RunSummary<'a> {
    record: &'a RunRecord,
    step: usize,
    /// The headline figures. Every run has the same labels, so that the runs line up in a table.
    figures: Vec<Figure>,
    /// The scores of each class, for a classifier or if the expected answers are few.
    classes: Option<ClassResults>,
    /// Each phase's name, seconds and percentage.
    phases: Vec<(&'static str, f64, f64)>,
    utilisation: Option<String>,
    collective_wait: Option<String>,
}

#[derive(Serialize)]
struct Figure {
    label: &'static str,
    value: Option<String>,
    note: Option<String>,
}

impl<'a> RunSummary<'a> {
    pub fn of(run: &ReportedRun<'a>) -> Self {
        let ReportedRun {
            record, history, ..
        } = *run;
        let (train, eval, times) = (history.train.as_ref(), history.eval.as_ref(), &record.times);
        let since = |curve: &Curve, unit| match curve.points[..] {
            [first, _, ..] if !curve.is_merged() => Some(format!(
                "from {}{unit} at step {}",
                number(first.mean),
                first.steps[0]
            )),
            [only] => Some(format!("at step {}", only.steps[0])),
            _ => None,
        };
        let percent = |share: f64| format!("{}%", number(100.0 * share));
        let answers = record.answers.as_ref();
        let confusion = answers.and_then(|it| it.confusion.as_ref());
        // The result may be the best checkpoint, and so not the curve's last point.
        let (exact_match, exact_match_note) = match (answers, history.exact_match.points.last()) {
            (
                Some(&AnswerScores {
                    step, exact_match, ..
                }),
                last,
            ) if last.is_none_or(|point| point.steps[1] != step) => {
                (Some(percent(exact_match)), Some(format!("at step {step}")))
            }
            (_, last) => (
                last.map(|point| format!("{}%", number(point.mean))),
                since(&history.exact_match, "%"),
            ),
        };
        let mut figures = vec![
            (
                "Training loss",
                train.map(|row| number(row.loss)),
                since(&history.loss, ""),
            ),
            (
                "Held-out loss",
                eval.map(|row| number(row.eval_loss)),
                since(&history.eval_loss, ""),
            ),
            ("Exact match", exact_match, exact_match_note),
            (
                "VQA accuracy",
                answers.and_then(|it| it.vqa_accuracy).map(percent),
                None,
            ),
            (
                "Stop token ranks first",
                (record.stop_share).map(|stops| match stops.share() {
                    Some(share) => format!("{:.0}%", 100.0 * share),
                    None => "–".into(),
                }),
                (record.stop_share).map(|stops| {
                    format!("{}. {}", stops.counts(), stops.remedy().unwrap_or_default())
                }),
            ),
            (
                "Tokens a second",
                train.map(|row| number(row.tokens_per_second.round())),
                train.map(|row| format!("{} tokens in all", number(row.num_tokens as f64))),
            ),
            (
                "Peak memory",
                train.map(|row| ByteSize(row.peak_memory).to_string()),
                None,
            ),
            (
                "Time",
                Some(times.total()).filter(|&total| total > 0.0).map(clock),
                None,
            ),
        ];
        // The held-out value is the headline, or else the last training row's.
        let own = MEASURES.iter().zip(&history.measures);
        let own = own.filter(|(measure, _)| measure.brief.is_some());
        let own = own.map(|(measure, [training, held_out])| {
            let unit = if measure.is_share { "%" } else { "" };
            let (value, split, curve) = match eval.and_then(|row| row.get(measure.name)) {
                Some(value) => (Some(value), "held-out", held_out),
                None => (
                    train.and_then(|row| row.get(measure.name)),
                    "training",
                    training,
                ),
            };
            let show = |value| {
                if measure.is_share {
                    percent(value)
                } else {
                    number(value)
                }
            };
            let note = since(curve, unit).map_or(split.into(), |it| format!("{split}, {it}"));
            match confusion.filter(|_| measure.name == "macro_f1") {
                Some(matrix) => (measure.title, Some(show(matrix.macro_f1())), None),
                None => (measure.title, value.map(show), Some(note)),
            }
        });
        figures.splice(3..3, own);
        // The reward is the first of the measures, and says more than the loss.
        figures[..=3].rotate_right(1);
        let of_answers = |(it, matrix): (&AnswerScores, &ConfusionMatrix)| ClassResults {
            step: it.step,
            scores: matrix.scores(),
        };
        let phases = times
            .by_phase()
            .map(|(name, seconds)| (name, seconds, times.percent(seconds)));
        Self {
            record,
            step: history.step().max(record.steps_done),
            figures: (figures.into_iter())
                .map(|(label, value, note)| Figure { label, value, note })
                .collect(),
            classes: (answers.zip(confusion).map(of_answers)).or_else(|| record.classes.clone()),
            phases: phases.into_iter().filter(|_| times.total() > 0.0).collect(),
            utilisation: record.utilisation().map(|used| used.to_string()),
            collective_wait: record.collective_wait.map(|wait| wait.to_string()),
        }
    }
}

/// The indices of the figures that any of the runs has.
pub fn measured(runs: &[RunSummary]) -> Vec<usize> {
    let is_measured = |&index: &usize| runs.iter().any(|run| run.figures[index].value.is_some());
    let count = runs.first().map_or(0, |run| run.figures.len());
    (0..count).filter(is_measured).collect()
}

/// A table with a column for each run: its steps and figures, and the settings that differ.
pub fn comparison(runs: &[ReportedRun], names: Vec<String>) -> Vec<Vec<String>> {
    let summaries = Vec::from_iter(runs.iter().map(RunSummary::of));
    let of_each =
        |cell: &dyn Fn(&RunSummary) -> Option<String>| Vec::from_iter(summaries.iter().map(cell));
    let steps = |run: &RunSummary| match run.record.total_steps {
        0 => Some(run.step.to_string()),
        total => Some(format!("{} of {total}", run.step)),
    };
    let mut rows = vec![
        ("Run", names.into_iter().map(Some).collect()),
        ("Steps", of_each(&steps)),
    ];
    rows.extend(measured(&summaries).into_iter().map(|index| {
        let values = of_each(&|run| run.figures[index].value.clone());
        (summaries[0].figures[index].label, values)
    }));
    // The first row names the folders already.
    let different = settings(runs).different.into_iter();
    rows.extend(different.filter(|&(name, _)| name != "output_dir"));
    let row = |(label, cells): (&str, Vec<Option<String>>)| {
        let cells = cells.into_iter().map(|it| it.unwrap_or("–".into()));
        [label.to_owned()].into_iter().chain(cells).collect()
    };
    rows.into_iter().map(row).collect()
}

/// One prompt, and what each run wrote for it.
#[derive(Serialize)]
pub struct PromptSamples<'a> {
    sample: &'a Sample,
    /// Each run's index, and its samples for this prompt.
    runs: Vec<(usize, &'a Comparison)>,
}

pub fn samples<'a>(runs: &[ReportedRun<'a>]) -> Vec<PromptSamples<'a>> {
    let mut prompts: Vec<PromptSamples> = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        for comparison in &run.record.samples {
            let (sample, own) = (&comparison.latest, (index, comparison));
            match prompts
                .iter_mut()
                .find(|known| known.sample.has_prompt_of(sample))
            {
                Some(known) => known.runs.push(own),
                None => prompts.push(PromptSamples {
                    sample,
                    runs: vec![own],
                }),
            }
        }
    }
    prompts
}

/// The settings in three tables: those that differ between runs, other non-defaults, and defaults.
#[derive(Default, Serialize)]
pub struct SettingTables<'a> {
    different: Vec<(&'a str, Vec<Option<String>>)>,
    chosen: Vec<(&'a str, String)>,
    defaults: Vec<(&'a str, String)>,
}

pub fn settings<'a>(runs: &[ReportedRun<'a>]) -> SettingTables<'a> {
    let (mut tables, mut seen) = (SettingTables::default(), std::collections::HashSet::new());
    let all = runs.iter().flat_map(|run| &run.record.settings);
    for setting in all.filter(|setting| seen.insert(&setting.name)) {
        let name = setting.name.as_str();
        let value = |run: &ReportedRun| {
            let mut own = run.record.settings.iter();
            own.find(|setting| setting.name == name)
                .map(RecordedSetting::text)
        };
        let (values, text): (Vec<_>, _) = (runs.iter().map(value).collect(), setting.text());
        if values.iter().flatten().any(|value| *value != text) {
            tables.different.push((name, values));
        } else if setting.is_default {
            tables.defaults.push((name, text));
        } else {
            tables.chosen.push((name, text));
        }
    }
    tables
}
