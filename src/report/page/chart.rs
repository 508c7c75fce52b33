//! Lays curves out in a box of 100 by 100, which the page stretches to any size.

use std::collections::BTreeSet;

use serde::Serialize;

use super::axis::{ChartAxis, Scale, Tick, number};
use super::run::ReportedRun;
use crate::report::{
    MEASURES,
    history::{Curve, History, Point},
    measures::REWARD,
};

/// A curve with no more points than this has a dot at each.
const FEW_POINTS: usize = 24;

/// A chart's title and y-axis, and which curves of a run it draws.
struct ChartSpec {
    title: String,
    scale: Scale,
    curves: Box<PickCurves>,
}

/// Gives a run's training curve and its held-out one.
type PickCurves = dyn Fn(&History) -> [Option<&Curve>; 2];

/// Every chart that a page may have, in order. The rewards come first, since the loss of a trainer
/// that has them says little, and the trainer's other metrics follow the loss.
fn specs(runs: &[ReportedRun]) -> Vec<ChartSpec> {
    use Scale::{Fitted, FromZero, Linear, Percent};
    let mut specs = vec![
        ChartSpec::new("Loss", Fitted, |h| [Some(&h.loss), Some(&h.eval_loss)]),
        ChartSpec::new("Token accuracy", Percent, |h| {
            [Some(&h.accuracy), Some(&h.eval_accuracy)]
        }),
        ChartSpec::new("Learning rate", FromZero, |h| {
            [Some(&h.learning_rate), None]
        }),
        ChartSpec::new("Gradient norm", Fitted, |h| [Some(&h.grad_norm), None]),
        ChartSpec::new("Tokens a second", FromZero, |h| [Some(&h.speed), None]),
        ChartSpec::new("Exact match", Percent, |h| [None, Some(&h.exact_match)]),
    ];
    let own = MEASURES.iter().enumerate().map(|(index, measure)| {
        let scale = match measure.name {
            REWARD | "reward_std" => Linear,
            _ if measure.is_share => Percent,
            _ => Fitted,
        };
        ChartSpec::new(measure.title, scale, move |h| {
            h.measures[index].each_ref().map(Some)
        })
    });
    let (reward, own): (Vec<_>, Vec<_>) = own.partition(|spec| spec.title == MEASURES[0].title);
    specs.splice(1..1, own);
    let mut titles = BTreeSet::from_iter(runs.iter().flat_map(|run| run.history.parts.keys()));
    // A lone part is the whole.
    if titles.len() == 1 {
        titles.clear();
    }
    let parts = titles.into_iter().map(|title| {
        let key = title.clone();
        ChartSpec::new(title, Linear, move |h| {
            (h.parts.get(&key)).map_or([None, None], |curves| curves.each_ref().map(Some))
        })
    });
    reward.into_iter().chain(parts).chain(specs).collect()
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    unit: &'static str,
    is_logarithmic: bool,
    steps: Vec<Tick>,
    values: Vec<Tick>,
    lines: Vec<Polyline>,
}

#[derive(Serialize)]
struct Polyline {
    /// The index of the curve's run.
    run: usize,
    is_held_out: bool,
    /// The curve as the `points` attribute of an SVG polyline.
    points: String,
    /// Each point as `steps:value`, for the script that shows the value under the pointer.
    readings: String,
    has_dots: bool,
    /// If points were merged, an SVG polygon from each point's minimum to its maximum.
    band: Option<String>,
}

/// The charts that have at least one point. All share one x-axis of steps.
pub fn charts(runs: &[ReportedRun]) -> Vec<Chart> {
    let last = runs.iter().map(|run| run.history.step()).max();
    let steps = ChartAxis::of_steps(last.unwrap_or(0) as f64);
    let chart = |spec: ChartSpec| spec.chart(runs, &steps);
    specs(runs).into_iter().filter_map(chart).collect()
}

impl ChartSpec {
    fn new(
        title: &str,
        scale: Scale,
        curves: impl Fn(&History) -> [Option<&Curve>; 2] + 'static,
    ) -> Self {
        Self {
            title: title.into(),
            scale,
            curves: Box::new(curves),
        }
    }

    fn chart(&self, runs: &[ReportedRun], steps: &ChartAxis) -> Option<Chart> {
        let mut curves = Vec::new();
        for is_held_out in [false, true] {
            for (index, run) in runs.iter().enumerate() {
                let curve = (self.curves)(run.history)[usize::from(is_held_out)];
                curves.extend(curve.map(|curve| (index, is_held_out, curve)));
            }
        }
        curves.retain(|(.., curve)| !curve.points.is_empty());
        let points = || curves.iter().flat_map(|(.., curve)| &curve.points);
        let low = points().map(|point| point.low).reduce(f64::min)?;
        let high = points().map(|point| point.high).reduce(f64::max)?;
        // No ratio is ever clipped in a run that samples anew for each step.
        if self.title.starts_with("Clipped") && high == 0.0 {
            return None;
        }
        let values = ChartAxis::of_values(low, high, self.scale);

        let place =
            |point: &Point, value| format!("{},{}", steps.place(point.step()), values.place(value));
        let lines = curves.iter().map(|&(run, is_held_out, curve)| {
            let points = || curve.points.iter();
            let tops = points().map(|point| place(point, point.high));
            let bottoms = points().rev().map(|point| place(point, point.low));
            Polyline {
                run,
                is_held_out,
                points: joined(points().map(|point| place(point, point.mean))),
                readings: joined(points().map(reading)),
                has_dots: curve.points.len() <= FEW_POINTS,
                band: curve.is_merged().then(|| joined(tops.chain(bottoms))),
            }
        });
        Some(Chart {
            title: self.title.clone(),
            unit: if matches!(self.scale, Scale::Percent) {
                "%"
            } else {
                ""
            },
            lines: lines.collect(),
            is_logarithmic: values.is_logarithmic,
            steps: steps.ticks.clone(),
            values: values.ticks,
        })
    }
}

fn reading(point: &Point) -> String {
    match (point.steps, number(point.mean)) {
        ([first, last], value) if first == last => format!("{last}:{value}"),
        ([first, last], value) => format!("{first}-{last}:{value}"),
    }
}

fn joined(words: impl Iterator<Item = String>) -> String {
    words.collect::<Vec<_>>().join(" ")
}
