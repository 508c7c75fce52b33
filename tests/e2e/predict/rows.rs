//! How rows become prompts, and what happens to those that cannot.

use std::fs::File;

use serde_json::json;

use super::{completions, generate, printed, questions, refuses, words, write_rows, written};
use crate::support::{Sandbox, json_lines, read_text, run};

#[test]
fn a_run_is_prompted_through_its_own_columns_and_template() {
    let sandbox = Sandbox::offline().with_models();
    sandbox.write("train.csv", "ticket,label\nthe otter,yes\na newt,no\n");
    sandbox.write(
        "run.yaml",
        "model_name_or_path: llama\ndataset_name: train.csv\noutput_dir: run\nmax_steps: 1\n\
         dataset_columns: {system: \"{{ 'Sort.' }}\", instruction: 'Is {{ ticket }} wet?', output: label}",
    );
    sandbox.ft(["train", "--config", "run.yaml"]).succeeds();
    sandbox.write("new.csv", "id,Ticket\n1,the otter\n2,a newt\n");
    sandbox.write("new.txt", "the otter\na newt\n");
    sandbox.write("other.csv", "id,body\n1,the otter\n2,a newt\n");
    let answers = |line: &str| {
        let rows = printed(&sandbox, &format!("{line} --max-new-tokens 3 --logprobs"));
        Vec::from_iter(
            rows.iter()
                .map(|row| row["logprobs"][2]["logprob"].as_f64().unwrap()),
        )
    };
    let by_hand = answers("run 'Is a newt wet?' --system Sort.")[0];
    for line in [
        "run --input new.csv",
        "run --input train.csv",
        "run/checkpoint-1 --input new.txt",
        "run --input other.csv 'dataset_columns={prompt: \"Is {{ body }} wet?\"}'",
    ] {
        assert!((answers(line)[1] - by_hand).abs() < 1e-4, "{line}");
    }
    assert!((answers("run --input new.csv --system Other.")[1] - by_hand).abs() > 1e-3);
    refuses(
        &sandbox,
        "run --input other.csv --output a.csv",
        &["other.csv:2", "`ticket`", "`body`"],
    );
    assert!(!sandbox.path("a.csv").exists() && !sandbox.path(".a.csv.journal").exists());
}

#[test]
fn piped_lines_are_one_chat_unless_they_are_the_input() {
    let sandbox = Sandbox::offline().with_models();
    let piped = |flags: &str, lines: &str| {
        let mut command = sandbox.command();
        command.args(words(&format!("gemma3_text --max-new-tokens 8 {flags}")));
        run(command.stdin(File::open(sandbox.write("lines", lines)).unwrap())).succeeds()
    };
    let alone = printed(&sandbox, "gemma3_text 'a newt' --max-new-tokens 8 --json");
    let chat = piped("--json", "the otter\na newt\n");
    assert!(chat.stderr.contains("--input -"), "{}", chat.stderr);
    assert_ne!(json_lines(&chat.stdout)[1], alone[0]);
    for (flags, lines) in [
        ("--input -", "the otter\n\na newt\n"),
        (
            "--input - --devices 2",
            "{\"text\": \"the otter\"}\n{\"text\": \"a newt\"}",
        ),
    ] {
        let answered = piped(flags, lines);
        let expected = json!({"text": "a newt", "completion": alone[0]["completion"]});
        assert_eq!(json_lines(&answered.stdout)[1], expected);
        assert!(answered.stderr.contains("2 of 2 answers were cut short"));
    }
}

#[test]
fn a_bad_row_is_named_and_the_rows_before_it_are_kept() {
    let sandbox = Sandbox::offline().with_models();
    let good = questions(6);
    write_rows(&sandbox, "rows.jsonl", &good);
    let line = "llama --input rows.jsonl --max-new-tokens 4";
    let expected = printed(&sandbox, line);
    let mut rows = good.clone();
    rows[3]["prompt"] = "q z ".repeat(400).into();
    write_rows(&sandbox, "rows.jsonl", &rows);
    for output in ["fixed.jsonl", "skipped.jsonl"] {
        let words = ["rows.jsonl:4", "context", "skip_bad_rows", "3 rows before"];
        refuses(&sandbox, &format!("{line} --output {output}"), &words);
        assert_eq!(written(&sandbox, output), expected[..3]);
    }

    let skipping = generate(
        &sandbox,
        &format!("{line} --output skipped.jsonl skip_bad_rows=true"),
    );
    let log = skipping.succeeds().stderr;
    assert!(
        log.contains("after row 3") && log.contains("skipped rows.jsonl:4"),
        "{log}"
    );
    let skipped = written(&sandbox, "skipped.jsonl");
    rows[3]["completion"] = ().into();
    assert_eq!((&skipped[3], &skipped[4..]), (&rows[3], &expected[4..]));

    write_rows(&sandbox, "rows.jsonl", &good);
    let log = generate(&sandbox, &format!("{line} --output fixed.jsonl"))
        .succeeds()
        .stderr;
    assert!(log.contains("Answered 3 rows"), "{log}");
    assert_eq!(written(&sandbox, "fixed.jsonl"), expected);

    sandbox.write(
        "rows.jsonl",
        read_text(sandbox.path("rows.jsonl")) + "{\"prompt\": \n",
    );
    refuses(&sandbox, line, &["rows.jsonl:7", "not a valid JSON object"]);
    assert_eq!(
        printed(&sandbox, &format!("{line} skip_bad_rows=true"))[6],
        json!({"completion": null})
    );
}

#[test]
fn images_are_found_beside_the_file_and_a_broken_one_is_named() {
    let sandbox = Sandbox::offline().with_models();
    sandbox.write("data/broken.png", "not an image");
    sandbox.write(
        "data/new.csv",
        "image,question\npictures/1.png,Who?\nbroken.png,Who?\npictures/2.png,Who?\n",
    );
    let line = "paligemma2 --input data/new.csv --max-new-tokens 6";
    refuses(&sandbox, line, &["data/new.csv:3", "broken.png"]);
    let rows = printed(&sandbox, &format!("{line} skip_bad_rows=true"));
    let alone = "paligemma2 'answer en Who?' --image data/pictures/2.png --max-new-tokens 6 --json";
    assert_eq!(
        completions(&rows[1..]),
        [&json!(null), &printed(&sandbox, alone)[0]["completion"]]
    );
}

#[test]
fn arguments_that_cannot_work_are_refused() {
    let sandbox = Sandbox::offline().with_models();
    write_rows(&sandbox, "rows.jsonl", &questions(2));
    sandbox.write("empty.jsonl", "");
    for (flags, words) in [
        ("--input nothing.csv", "nothing.csv"),
        ("--input empty.jsonl", "no rows"),
        ("--input rows.jsonl --output a.xlsx", ".parquet"),
        (
            "--input rows.jsonl --output ./rows.jsonl --overwrite",
            "also the input",
        ),
        ("hello --input rows.jsonl", "not both"),
        ("hello skip_bad_rows=true", "no effect"),
        ("hello --choices a,b --temperature 1", "cannot be used with"),
        ("hello --min-p 2", "min_p"),
        ("--devices 2", "one device"),
        ("hello tensor_parallelism=2", "--devices"),
    ] {
        refuses(&sandbox, &format!("llama {flags}"), &[words]);
    }
    assert_eq!(written(&sandbox, "rows.jsonl"), questions(2));
}

#[test]
fn a_column_enters_the_prompt_only_if_the_training_data_had_it() {
    let sandbox = Sandbox::offline().with_models();
    sandbox.write("bare.csv", "text,label\nthe otter,yes\na newt,no\n");
    sandbox.write(
        "more.csv",
        "text,input,label\nthe otter,,yes\na newt,wet,no\n",
    );
    let reply = json!([{"role": "assistant", "content": "no"}]);
    let chat = json!({"prompt": [{"role": "user", "content": "a"}], "completion": reply});
    write_rows(&sandbox, "chat.jsonl", &[chat.clone(), chat]);
    let mapping = "dataset_columns={instruction: text, output: label}";
    for (run, data, more) in [
        ("bare", "csv", mapping),
        ("more", "csv", mapping),
        ("chat", "jsonl", "seed=0"),
    ] {
        let [data, folder] = [
            format!("dataset_name={run}.{data}"),
            format!("output_dir={run}"),
        ];
        let arguments = [
            "train",
            "model_name_or_path=llama",
            "max_steps=1",
            &data,
            &folder,
            more,
        ];
        sandbox.ft(arguments).succeeds();
    }
    let answers_as = |line: &str, rows: &str, prompt: &str, note: &str| {
        sandbox.write("new.csv", rows);
        let flags = "--choices yes,no --logprobs";
        let file = generate(&sandbox, &format!("{line} --input new.csv {flags}")).succeeds();
        assert!(file.stderr.contains(note), "{}", file.stderr);
        let run = line.split(' ').next().unwrap();
        let by_hand = printed(&sandbox, &format!("{run} {prompt} {flags}"));
        let [found, expected] = [&json_lines(&file.stdout), &by_hand]
            .map(|rows| rows.last().unwrap()["logprob_no"].as_f64().unwrap());
        assert!(
            (found - expected).abs() < 1e-4,
            "{line}: {found} {expected}"
        );
    };
    let rows = "id,text,Input,system,history,tools\n1,b,,,,\n2,a newt,web,SAP,new,saw\n";
    let note = "from `text`, and not from `Input`, `history`, `system`, `tools`, which";
    answers_as("bare", rows, "'a newt'", note);
    answers_as(
        "more",
        rows,
        "'a newt\n\nweb'",
        "from `Input`, `text`, and not",
    );
    let named = "bare 'dataset_columns={instruction: text, system: system}'";
    answers_as(
        named,
        rows,
        "'a newt' --system SAP",
        "from `system`, `text`, and not",
    );
    let rivals = "prompt,instruction\na newt,call back\n";
    answers_as(
        "chat",
        rivals,
        "'a newt'",
        "from `prompt`, and not from `instruction`",
    );
    answers_as(
        "chat",
        "instruction\na newt\n",
        "'a newt'",
        "from `instruction`\n",
    );

    std::fs::remove_file(sandbox.path("more.csv")).unwrap();
    answers_as(
        "more",
        "text,input\na,web\n",
        "'a\n\nweb'",
        "may not have had `input`",
    );
}

#[test]
fn an_images_marker_with_no_image_is_refused_as_in_training() {
    let sandbox = Sandbox::offline().with_models();
    refuses(&sandbox, "idefics3 'What is <image>?'", &["image"]);
    sandbox.write("rows.csv", "instruction,output\nWhat is <image>?,A tag\n");
    refuses(
        &sandbox,
        "idefics3 --input rows.csv",
        &["rows.csv:2", "image"],
    );
    let training = sandbox.ft([
        "data",
        "model_name_or_path=idefics3",
        "dataset_name=rows.csv",
    ]);
    training.fails_with(&["rows.csv:2", "there are 0 images"]);
}

#[test]
fn the_value_of_a_mistyped_key_is_not_printed() {
    let sandbox = Sandbox::offline().with_models();
    for (line, key) in [
        ("serve llama api_key=SECRET", "`api_key`"),
        ("serve llama --apikey=SECRET", "`--apikey`"),
        ("serve llama --apikey SECRET", "`--apikey`"),
        ("serve llama -api-key=SECRET", "`-api-key`"),
        ("serve llama seed=1 api.key=SECRET", "`api.key`"),
        ("serve api_key=SECRET llama", "`api_key=`"),
        ("generate llama hello hf_tokn=SECRET", "`hf_tokn`"),
    ] {
        let refused = sandbox.ft(line.split(' '));
        assert_eq!(refused.code, Some(2), "{line}");
        assert!(!refused.stderr.contains("SECRET"), "{}", refused.stderr);
        refused.fails_with(&[key]);
    }
}
