//! What the page shows beside its charts, arranged for the template.

use bytesize::ByteSize;
use serde::Serialize;

use super::{axis::number, run::ReportedRun};
use crate::report::{
    RecordedSetting, RunRecord, Sample, history::Curve, record::Comparison, times::clock,
};

/// One run's state and results.
#[derive(Serialize)]
pub struct RunSummary<'a> {
    record: &'a RunRecord,
    step: usize,
    /// The headline figures. Every run has the same labels, so that the runs line up in a table.
    figures: Vec<Figure>,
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
        let figures = [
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
            (
                "Exact match",
                history
                    .exact_match
                    .points
                    .last()
                    .map(|point| format!("{}%", number(point.mean))),
                since(&history.exact_match, "%"),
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
        let phases = times
            .by_phase()
            .map(|(name, seconds)| (name, seconds, times.percent(seconds)));
        Self {
            record,
            step: history.step().max(record.steps_done),
            figures: figures
                .map(|(label, value, note)| Figure { label, value, note })
                .into(),
            phases: phases.into_iter().filter(|_| times.total() > 0.0).collect(),
            utilisation: record.utilisation().map(|used| used.to_string()),
            collective_wait: record.collective_wait.map(|wait| wait.to_string()),
        }
    }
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
