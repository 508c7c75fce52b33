//! Checkpoints that are damaged, edited, old or too new.

use std::fs;

use super::{WEIGHTS, assert_same, checkpoints, resumes, rewind, sandbox, train, with_file_limit};
use crate::support::{Metrics, Sandbox, column, fixture, read_json};

#[test]
fn any_damage_to_the_newest_checkpoint_falls_back_to_the_previous_one() {
    let (sandbox, settings) = (sandbox(), "max_steps=5 save_steps=2");
    train(&sandbox, "whole", settings).succeeds();
    let manifest = read_json(sandbox.path("whole/checkpoint-4/checkpoint.json"));
    let listed = manifest["files"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|name| *name != "README.md")
        .cloned();
    let files: Vec<_> = listed.chain(["checkpoint.json".into()]).collect();
    assert!(files.len() > 8, "{files:?}");
    let cut: fn(&mut Vec<u8>) = |bytes| bytes.truncate(bytes.len() / 2);
    let flip: fn(&mut Vec<u8>) = |bytes| *bytes.last_mut().unwrap() ^= 1;
    let cases = files
        .iter()
        .map(|file| (file.as_str(), cut))
        .chain([(WEIGHTS, flip)]);
    for (number, (file, damage)) in cases.enumerate() {
        let run = format!("run{number}");
        rewind(&sandbox, "whole", &run, 4);
        let path = sandbox.path(&run).join("checkpoint-4").join(file);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        let log = resumes(&sandbox, &run, settings, 2);
        assert!(
            log.contains("checkpoint-4 is damaged") && log.contains(file),
            "{log}"
        );
        assert_same(&sandbox, &run, "whole");
    }
}

#[test]
#[cfg(unix)]
fn a_full_disk_leaves_the_last_checkpoint_whole_even_with_a_limit_of_one() {
    let sandbox = sandbox();
    let settings = "use_peft=false max_steps=6 save_steps=2 report_to=none";
    train(&sandbox, "whole", settings).succeeds();
    rewind(&sandbox, "whole", "run", 2);
    // The file-size limit lets the weights be written, and fails the optimiser's state, which is
    // twice their size.
    let settings = format!("{settings} save_total_limit=1");
    let weights = sandbox.path("whole/model.safetensors").metadata().unwrap();
    with_file_limit(&sandbox, "run", &settings, weights.len() * 3 / 2).fails_with(&[
        "cannot save run/checkpoint-4",
        "too large",
        "same command",
    ]);
    assert_eq!(checkpoints(&sandbox.path("run")), [2]);

    resumes(&sandbox, "run", &settings, 2);
    assert_same(&sandbox, "run", "whole");
    assert_eq!(checkpoints(&sandbox.path("run")), [6]);
}

#[test]
fn an_edited_card_does_not_spoil_its_checkpoint() {
    let (sandbox, settings) = (sandbox(), "max_steps=5 save_steps=2");
    train(&sandbox, "whole", settings).succeeds();
    rewind(&sandbox, "whole", "run", 4);
    sandbox.write("run/checkpoint-4/README.md", "My own words.");
    resumes(&sandbox, "run", settings, 4);
}

#[test]
fn a_checkpoint_of_format_1_resumes_and_a_newer_one_is_refused() {
    let sandbox = Sandbox::offline();
    sandbox.copy(fixture("checkpoint-format-1"), "");
    let from = "resume_from_checkpoint=checkpoint-3";
    resumes(&sandbox, "run", from, 3);
    let expected = column(&Metrics::read(sandbox.path("")).train, "loss");
    let found = column(&Metrics::read(sandbox.path("run")).train, "loss");
    let is_close = |(found, expected): (&f64, &f64)| (found - expected).abs() < 1e-5 * expected;
    assert!(
        found.len() == 8 && found.iter().zip(&expected).all(is_close),
        "{found:?} against {expected:?}"
    );

    for file in [
        "checkpoint-3/checkpoint.json",
        "run/checkpoint-6/checkpoint.json",
    ] {
        let mut manifest = read_json(sandbox.path(file));
        (manifest["format"], manifest["files"]) = (3.into(), "in another form".into());
        sandbox.write(file, manifest.to_string());
    }
    rewind(&sandbox, "run", "later", 6);
    for (output, settings) in [("new", from), ("later", "")] {
        train(&sandbox, output, settings).fails_with(&["format 3", "upgrade"]);
    }
}
