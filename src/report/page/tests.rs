use std::fs;

use image::DynamicImage;
use tempfile::TempDir;

use super::*;
use crate::{
    config::Settings,
    report::{
        AnswerScores, ConfusionMatrix, EvalRow, MetricsLine, RecordedGroup, RecordedSetting,
        Sample, SampledBatch, SampledCompletion, Thumbnail, TrainRow,
    },
};

fn row(step: usize, loss: f64) -> MetricsLine {
    MetricsLine::Train(TrainRow {
        step,
        loss,
        ..TrainRow::default()
    })
}

fn history(rows: impl IntoIterator<Item = MetricsLine>) -> History {
    let mut history = History::default();
    rows.into_iter().for_each(|row| history.add(row));
    history
}

fn page(record: &RunRecord, history: &History) -> String {
    let folder = Path::new("run");
    render(&[ReportedRun {
        folder,
        record,
        history,
    }])
    .unwrap()
}

fn record(settings: &Settings) -> RunRecord {
    RunRecord {
        settings: RecordedSetting::all(settings).unwrap(),
        ..RunRecord::default()
    }
}

#[test]
fn a_long_run_gives_a_small_page_that_keeps_its_spike() {
    let loss = |step| if step == 123_457 { 40.0 } else { 3.0 };
    let history = history((1..=500_000).map(|step| row(step, loss(step))));
    let page = page(&record(&Settings::default()), &history);
    assert!(page.len() < 250_000, "{}", page.len());
    assert!(page.contains(">500k</text>") && page.contains(">40</text>"));
}

#[test]
fn no_row_one_row_and_rows_that_are_not_finite_all_render() {
    let record = RunRecord::default();
    assert!(page(&record, &history([])).contains("No metrics"));
    assert!(page(&record, &history([row(1, 2.5)])).contains(r#"data-readings="1:2.5""#));
    let diverged = MetricsLine::Eval(EvalRow::new(2, 0.0, f64::NAN, 0.0));
    let page = page(
        &record,
        &history([row(1, 2.5), row(2, f64::INFINITY), diverged]),
    );
    assert!(page.contains(r#"data-readings="1:2.5""#) && !page.contains(",NaN"));
}

#[test]
fn a_sample_has_its_first_text_its_latest_and_a_small_image() {
    let image = Some(Thumbnail::new(&DynamicImage::new_rgb8(1200, 800)).unwrap());
    let mut record = RunRecord::default();
    for (step, text) in [(0, "first"), (5, "second"), (10, "third")] {
        let (prompt, image) = ("long ".repeat(100_000) + "question", image.clone());
        record.add_samples(
            step,
            &[Sample {
                prompt,
                text: text.into(),
                image,
                ..Sample::default()
            }],
        );
    }
    let page = page(&record, &history([]));
    for part in [
        "Before</h4><pre>first<",
        "After step 10</h4><pre>third<",
        "question</pre>",
    ] {
        assert!(page.contains(part), "{part}");
    }
    assert_eq!(page.matches("data:image/jpeg;base64,").count(), 1);
    assert!(page.len() < 30_000, "{}", page.len());
}

#[test]
fn the_classes_are_those_of_the_result_and_their_names_stay_text() {
    let confusion = ConfusionMatrix {
        classes: vec!["<b>".into(), "no".into()],
        counts: vec![vec![3, 0, 1], vec![2, 2, 0]],
    };
    let record = RunRecord {
        answers: Some(AnswerScores {
            step: 4,
            exact_match: 0.625,
            vqa_accuracy: None,
            confusion: Some(confusion),
        }),
        ..RunRecord::default()
    };
    let later = EvalRow {
        eval_exact_match: Some(0.25),
        ..EvalRow::new(8, 1.0, 2.0, 0.5)
    };
    let page = page(&record, &history([MetricsLine::Eval(later)]));
    for part in [
        "Exact match</dt><dd>62.5%<small>at step 4<",
        r#"<td class="n">60.0%</td><td class="n">75.0%</td><td class="n">66.7%</td>"#,
        r#""count right" style="--share:0.75">3<"#,
        r#""count wrong" style="--share:0.5">2<"#,
        r#"<td class="line">&lt;b&gt;<"#,
    ] {
        assert!(page.contains(part), "{part}");
    }
}

#[test]
fn runs_are_told_apart_by_their_paths_and_their_settings() {
    let history = history([row(1, 2.5)]);
    let records = [1, 2].map(|seed| {
        record(&Settings {
            seed,
            weight_decay: 0.1,
            ..Settings::default()
        })
    });
    let runs =
        [("sweep/a/out", &records[0]), ("sweep/b/out", &records[1])].map(|(folder, record)| {
            ReportedRun {
                folder: Path::new(folder),
                record,
                history: &history,
            }
        });
    assert_eq!(names(&runs), ["a/out", "b/out"]);
    let tables = serde_json::to_value(tables::settings(&runs)).unwrap();
    assert_eq!(
        tables["different"],
        serde_json::json!([["seed", ["1", "2"]]])
    );
    assert_eq!(
        tables["chosen"],
        serde_json::json!([["weight_decay", "0.1"]])
    );
}

#[test]
fn a_page_replaces_only_a_page() {
    let folder = TempDir::new().unwrap();
    let (folders, path) = ([folder.path().to_owned()], folder.path().join(PAGE));
    Metrics::resume(folder.path(), None, drop).unwrap();
    write_report(&folders, &path).unwrap();
    write_report(&folders, &path).unwrap();
    fs::write(&path, "my own").unwrap();
    assert!(write_report(&folders, &path).is_err());
    assert_eq!(fs::read_to_string(path).unwrap(), "my own");
}

#[test]
fn a_record_of_a_later_format_is_refused() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(RunRecord::FILE), r#"{"format": 2}"#).unwrap();
    let error = RunRecord::read(folder.path()).unwrap_err();
    assert!(format!("{error:#}").contains("its format is 2"));
}

#[test]
fn rewards_are_charted_by_function_and_sampled_groups_stay_small_and_text() {
    let metrics = [
        ("reward", 0.75),
        ("rewards/<b>/mean", 0.5),
        ("rewards/short/mean", 0.25),
    ];
    let history = history([MetricsLine::Train(TrainRow {
        step: 1,
        metrics: metrics.map(|(name, value)| (name.into(), value)).into(),
        ..TrainRow::default()
    })]);
    let completion = SampledCompletion {
        row: r#"{"prompt": [{"role": "user", "content": "<img src=x>"}], "answer": 4}"#.into(),
        text: "</pre><script>".to_owned() + &"long ".repeat(1000),
        rewards: vec![Some(0.125), None],
        advantage: Some(-1.5),
        ..SampledCompletion::default()
    };
    let batch = SampledBatch {
        group_size: 16,
        reward_names: vec!["<b>".into(), "short".into()],
        completions: vec![completion; 32],
    };
    let mut record = RunRecord::default();
    for step in 1..=40 {
        (RecordedGroup::of(step, &batch).unwrap()).add_to(&mut record.groups);
    }
    let folder = TempDir::new().unwrap();
    record.write(folder.path()).unwrap();
    let page = page(&RunRecord::read(folder.path()).unwrap().unwrap(), &history);
    let mut rest = page.as_str();
    for part in [
        "Reward</dt><dd>0.75<",
        "<h3>Reward<",
        "<h3>Reward from &lt;b&gt;<",
        "<h3>Reward from short<",
        "<h3>Loss<",
        "<b>Step 40</b>",
        "<pre>&lt;img src=x&gt;</pre>",
        "Expected</h4><pre>4<",
        "Completions: 8 of 16",
        r#"<td class="n">0.125</td><td class="n">–</td>"#,
        r#"advantage wrong">-1.5<"#,
        "<b>Step 1</b>",
    ] {
        rest = rest.split_once(part).expect(part).1;
    }
    assert_eq!(page.matches("<script>").count(), 1);
    assert!(page.len() < 200_000, "{}", page.len());
}
