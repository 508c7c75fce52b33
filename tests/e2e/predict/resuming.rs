//! A job that is run again goes on where it stopped, and writes over nothing else.

use std::fs::{self, File};
use std::io::Write;

use super::{generate, questions, refuses, words, write_rows};
use crate::resuming::Running;
use crate::support::{Sandbox, read_text};

fn append(sandbox: &Sandbox, file: &str, text: &str) {
    let file = File::options().append(true).open(sandbox.path(file));
    file.unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn a_killed_job_goes_on_to_the_same_file() {
    let sandbox = Sandbox::offline().with_models();
    write_rows(&sandbox, "rows.jsonl", &questions(400));
    for output in ["a.jsonl", "a.csv", "a.parquet"] {
        let line = |output: &str| {
            format!("llama --input rows.jsonl --output {output} --temperature 1 --max-new-tokens 4")
        };
        let journal = format!(".{output}.journal");
        let slowly = words(&(line(output) + " max_num_seqs=1"));
        let mut job = Running::start(sandbox.command().args(slowly));
        job.until(|| {
            fs::read_to_string(sandbox.path(&journal)).is_ok_and(|it| it.lines().count() > 5)
        });
        drop(job);
        append(&sandbox, &journal, "[123,{\"cells\":{\"comple");
        match output {
            "a.parquet" => assert!(!sandbox.path(output).exists()),
            _ => {
                let bytes = fs::read(sandbox.path(output)).unwrap();
                let torn = [&bytes[..bytes.len() - 5], &[0; 9]].concat();
                fs::write(sandbox.path(output), torn).unwrap();
            }
        }

        refuses(
            &sandbox,
            &(line(output) + " seed=1"),
            &["differed in seed", "--overwrite"],
        );
        let log = generate(&sandbox, &line(output)).succeeds().stderr;
        assert!(
            log.contains("Going on after row") && !log.contains("Answered 400"),
            "{log}"
        );
        generate(&sandbox, &line(&format!("whole/{output}"))).succeeds();
        let read = |folder: &str| fs::read(sandbox.path(folder).join(output)).unwrap();
        assert!(read("") == read("whole"), "{output}");
        let log = generate(&sandbox, &line(output)).succeeds().stderr;
        assert!(log.contains("All 400 rows were already answered") && read("") == read("whole"));
    }
}

#[test]
fn another_jobs_answers_or_another_file_are_replaced_only_on_request() {
    let sandbox = Sandbox::offline().with_models();
    let mut rows = questions(4);
    write_rows(&sandbox, "rows.jsonl", &rows);
    let line = "llama --input rows.jsonl --output out.csv --max-new-tokens 3";
    let refused = |line: &str, words: &[&str]| {
        let before = read_text(sandbox.path("out.csv"));
        refuses(&sandbox, line, words);
        assert_eq!(read_text(sandbox.path("out.csv")), before);
    };
    sandbox.write("out.csv", "my notes");
    refused(line, &["out.csv exists", "--overwrite"]);
    generate(&sandbox, &format!("{line} --overwrite")).succeeds();
    let answers = read_text(sandbox.path("out.csv"));

    refused(&format!("{line} --choices a,b"), &["differed in --choices"]);
    refused(&format!("{line} int8=true"), &["differed in int8"]);
    refused(
        &line.replace("llama", "cases/llama_lora/adapter"),
        &["the model"],
    );
    let weights = sandbox.path("llama/model.safetensors");
    let original = fs::read(&weights).unwrap();
    let mut changed = original.clone();
    changed[original.len() / 2] ^= 1;
    fs::write(&weights, changed).unwrap();
    refused(line, &["differed in the model"]);
    fs::write(&weights, original).unwrap();

    append(&sandbox, "out.csv", "my note");
    refused(line, &["has changed"]);
    sandbox.write("out.csv", &answers);

    write_rows(&sandbox, "rows.jsonl", &rows[..3]);
    refused(line, &["another input", "more rows"]);
    rows[2]["id"] = 9.into();
    write_rows(&sandbox, "rows.jsonl", &rows);
    refused(line, &["another input", "row 3"]);
    write_rows(&sandbox, "rows.jsonl", &questions(5));
    sandbox.write("out.csv", answers.replace("hides", "edited"));
    refused(line, &["has changed"]);

    sandbox.write("out.csv", &answers[..answers.len() / 2]);
    let log = generate(&sandbox, line).succeeds().stderr;
    assert!(log.contains("after row 4 of 5"), "{log}");
    assert!(read_text(sandbox.path("out.csv")).starts_with(&answers));

    fs::remove_file(sandbox.path("out.csv")).unwrap();
    let log = generate(&sandbox, &format!("{line} --raw"))
        .succeeds()
        .stderr;
    assert!(log.contains("Answered 5 rows"), "{log}");
}

#[test]
fn rows_may_be_added_after_a_file_that_is_written_whole_unless_it_was_edited() {
    let sandbox = Sandbox::offline().with_models();
    for output in ["a.json", "a.parquet", "a.arrow"] {
        let line = |folder: &str| {
            format!("llama --input rows.jsonl --output {folder}{output} --max-new-tokens 3")
        };
        let read = |folder: &str| fs::read(sandbox.path(folder).join(output)).unwrap();
        for (rows, note) in [
            (2, "Answered 2"),
            (5, "Answered 3"),
            (6, "Answered 1"),
            (6, "All 6"),
        ] {
            write_rows(&sandbox, "rows.jsonl", &questions(rows));
            let log = generate(&sandbox, &line("")).succeeds().stderr;
            assert!(log.contains(note), "{log}");
            assert!(!sandbox.path(format!(".{output}.partial")).exists());
        }
        generate(&sandbox, &line("whole/")).succeeds();
        assert!(read("") == read("whole"), "{output}");

        append(&sandbox, output, "my note");
        write_rows(&sandbox, "rows.jsonl", &questions(7));
        refuses(&sandbox, &line(""), &["has changed", "--overwrite"]);
        assert!(read("").ends_with(b"my note"));
    }
}
