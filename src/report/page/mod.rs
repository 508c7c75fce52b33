//! The HTML report: one page that needs no other file and no network.
//!
//! Charts are drawn here, so they show where scripts cannot run. The page's script only adds the
//! values under the pointer.

mod axis;
mod chart;
mod run;
mod tables;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use minijinja::{Environment, context, syntax::SyntaxConfig, value::Serde};

use super::{History, Metrics, RunRecord, record::publish, times::clock};
pub use run::ReportedRun;

/// The page's name in a run's folder.
pub const PAGE: &str = "report.html";
const TEMPLATE: &str = include_str!("page.html");
/// The tag near the start of every report. A file without it is never overwritten.
const SIGNATURE: &str = r#"<meta name="generator" content="ft report">"#;

/// Writes the page of the runs in these folders, which may still be training. Returns the rows of
/// a table that compares them.
pub fn write_report(folders: &[PathBuf], path: &Path) -> Result<Vec<Vec<String>>> {
    let read = |folder: &PathBuf| {
        ensure!(
            folder.join(Metrics::FILE).is_file(),
            "{} has no {}: name the output_dir of a run that has started",
            folder.display(),
            Metrics::FILE
        );
        Ok((
            RunRecord::read(folder)?.unwrap_or_default(),
            History::read(folder)?,
        ))
    };
    let contents = folders.iter().map(read).collect::<Result<Vec<_>>>()?;
    let runs = folders.iter().zip(&contents);
    let runs = runs.map(|(folder, (record, history))| ReportedRun {
        folder,
        record,
        history,
    });
    let runs = Vec::from_iter(runs);
    write_page(&runs, path)?;
    Ok(tables::comparison(&runs, names(&runs)))
}

/// Writes the page of these runs. It replaces an earlier page, and nothing else.
pub fn write_page(runs: &[ReportedRun], path: &Path) -> Result<()> {
    ensure!(
        !path.exists() || is_page(path),
        "{} exists and is not a report by ft, so it is not overwritten: move it, or name another file",
        path.display()
    );
    publish(path, &render(runs)?)
}

fn is_page(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains(SIGNATURE)
}

fn render(runs: &[ReportedRun]) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.add_filter("number", axis::number);
    environment.add_filter("clock", clock);
    environment.add_filter("percent", |share: f64| format!("{:.1}%", 100.0 * share));
    let summaries = Vec::from_iter(runs.iter().map(tables::RunSummary::of));
    let page = context! {
        style => include_str!("page.css"),
        script => include_str!("page.js"),
        version => env!("CARGO_PKG_VERSION"),
        names => names(runs),
        measured => tables::measured(&summaries),
        runs => Serde(&summaries),
        charts => Serde(chart::charts(runs)),
        samples => Serde(tables::samples(runs)),
        settings => Serde(tables::settings(runs)),
    };
    // The `.html` in the template's name turns on minijinja's HTML escaping.
    Ok(environment.render_named_str("page.html", TEMPLATE, page)?)
}

/// A name for each run: the shortest suffix of its path that no other run's path has.
fn names(runs: &[ReportedRun]) -> Vec<String> {
    let whole = |run: &ReportedRun| {
        run.folder
            .canonicalize()
            .unwrap_or_else(|_| run.folder.into())
    };
    let paths: Vec<PathBuf> = runs.iter().map(whole).collect();
    let end = |path: &Path, parts: usize| -> PathBuf {
        let skipped = path.components().count().saturating_sub(parts);
        path.components().skip(skipped).collect()
    };
    let name = |path: &PathBuf| {
        let mut ends = (1..path.components().count()).map(|parts| end(path, parts));
        let is_own = |end: &PathBuf| {
            paths
                .iter()
                .all(|other| other == path || !other.ends_with(end))
        };
        ends.find(is_own)
            .as_ref()
            .unwrap_or(path)
            .display()
            .to_string()
    };
    paths.iter().map(name).collect()
}
