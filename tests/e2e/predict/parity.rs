//! Answers and log-probabilities equal transformers', and do not depend on the other rows or the devices.

use serde_json::{Value, json};

use super::{completions, generate, printed, questions, write_rows, written};
use crate::support::{Sandbox, fixture, json_lines, read_text};

/// The model of a recorded case, with the flag for its kind of prompt.
fn model_of(case: &Value) -> String {
    let raw = if case["raw"] == true { "--raw" } else { "" };
    format!("{} {raw}", case["model"])
}

/// Writes a file in which the case's prompt is the second and the last of several.
fn write_among_others(sandbox: &Sandbox, case: &Value) {
    let mut rows = questions(5);
    for (index, row) in rows.iter_mut().enumerate() {
        if index % 3 == 1 {
            row["prompt"] = case["prompt"].clone();
        }
        if case["image"].is_string() {
            row["image"] = case["image"].clone();
        }
    }
    write_rows(sandbox, "rows.jsonl", &rows);
}

#[track_caller]
fn assert_close(found: &Value, expected: f64) {
    let gap = (found.as_f64().unwrap() - expected).abs();
    assert!(gap < 1e-3, "{found} is not {expected}");
}

#[test]
fn greedy_answers_in_a_file_equal_transformers_for_every_family() {
    let sandbox = Sandbox::offline().with_models();
    let files = ["continuations.jsonl", "picture_continuations.jsonl"];
    let cases = files.map(|file| written(&sandbox, file)).concat();
    assert!(cases.len() > 30);
    let differing = cases.iter().filter(|case| {
        write_among_others(&sandbox, case);
        let line = format!(
            "{} --input rows.jsonl --max-new-tokens {}",
            model_of(case),
            case["tokens"]
        );
        let rows = printed(&sandbox, &line);
        let text = |value: &Value| value.as_str().unwrap().trim().to_owned();
        [1, 4]
            .iter()
            .any(|&row| text(&rows[row]["completion"]) != text(&case["text"]))
    });
    let differing = Vec::from_iter(differing.map(|case| &case["model"]));
    assert!(differing.is_empty(), "{differing:?}");
}

#[test]
fn choices_and_tokens_have_transformers_log_probabilities() {
    let sandbox = Sandbox::offline().with_models();
    for case in json_lines(&read_text(fixture("choices.jsonl"))) {
        write_among_others(&sandbox, &case);
        let image = case["image"]
            .as_str()
            .map_or(String::new(), |it| format!("--image {it}"));
        let alone_and_in_a_file = |flags: &str| {
            let (model, prompt) = (model_of(&case), &case["prompt"]);
            let alone = printed(&sandbox, &format!("{model} {prompt} {image} {flags}"));
            let rows = printed(&sandbox, &format!("{model} --input rows.jsonl {flags}"));
            [alone[0].clone(), rows[4].clone()]
        };

        let choices = case["choices"].as_object().unwrap();
        let list = Vec::from_iter(choices.keys().cloned());
        let total: f64 = choices.values().map(|it| it.as_f64().unwrap().exp()).sum();
        for answer in alone_and_in_a_file(&format!("--choices '{}' --logprobs", list.join(","))) {
            assert_eq!(answer["completion"], list[2]);
            for (choice, logprob) in choices {
                let logprob = logprob.as_f64().unwrap();
                assert_close(&answer[format!("logprob_{choice}")], logprob);
                let probability = answer[format!("probability_{choice}")].as_f64().unwrap();
                assert_close(&json!(probability.ln()), logprob - total.ln());
            }
        }

        let (count, penalty) = (
            case["tokens"].as_array().unwrap().len(),
            &case["repetition_penalty"],
        );
        let flags =
            format!("--max-new-tokens {count} --repetition-penalty {penalty} --top-logprobs 2");
        for answer in alone_and_in_a_file(&flags) {
            let ids = |tokens: &Value| {
                Value::from_iter(tokens.as_array().unwrap().iter().map(|it| it["id"].clone()))
            };
            assert_eq!(
                ids(&answer["logprobs"]),
                case["tokens"],
                "{}",
                case["model"]
            );
            for (at, token) in answer["logprobs"].as_array().unwrap().iter().enumerate() {
                assert_close(&token["logprob"], case["logprobs"][at].as_f64().unwrap());
                assert_eq!(ids(&token["top_logprobs"]), case["likeliest"][at]);
            }
        }
    }
}

#[test]
fn a_stop_string_ends_an_answer_and_min_p_narrows_it() {
    let sandbox = Sandbox::offline().with_models();
    let answer = |flags: &str| {
        let line = format!("llama 'Who hides the acorns?' --raw --max-new-tokens 20 {flags}");
        generate(&sandbox, &line).succeeds()
    };
    let whole = answer("");
    let stop = shlex::try_quote(&whole.stdout[6..9]).unwrap();
    let stopped = answer(&format!("--stop never --stop {stop}"));
    let (before, _) = whole.stdout.split_once(&whole.stdout[6..9]).unwrap();
    assert_eq!(stopped.stdout, format!("{before}\n"));
    assert!(whole.stderr.contains("Cut short") && !stopped.stderr.contains("Cut short"));
    assert_eq!(answer("--min-p 1").stdout, whole.stdout);
    assert_ne!(answer("--min-p 0.01").stdout, whole.stdout);
}

#[test]
fn a_rows_draws_depend_on_the_seed_and_its_index_alone() {
    let sandbox = Sandbox::offline().with_models();
    let mut rows = questions(12);
    rows[1] = rows[0].clone();
    write_rows(&sandbox, "a.jsonl", &rows);
    rows[2]["prompt"] = "Something else".into();
    write_rows(&sandbox, "b.jsonl", &rows[..6]);
    let sample = |flags: &str| {
        printed(
            &sandbox,
            &format!("llama --temperature 1 --max-new-tokens 12 --input {flags}"),
        )
    };
    let all = sample("a.jsonl");
    assert_ne!(all[0], all[1]);
    assert_eq!(sample("b.jsonl max_num_seqs=1")[3..], all[3..6]);
    assert_ne!(sample("a.jsonl seed=43")[0], all[0]);
    for mesh in ["", "tensor_parallelism=2", "fsdp_parallelism=2"] {
        assert_eq!(
            sample(&format!("a.jsonl --devices 2 {mesh}")),
            all,
            "{mesh}"
        );
    }
}

#[test]
fn one_prompt_runs_on_several_devices() {
    let sandbox = Sandbox::offline().with_models();
    let answer = |flags: &str| {
        printed(
            &sandbox,
            &format!("llama Who? --json --max-new-tokens 8 {flags}"),
        )
    };
    assert_eq!(answer("--devices 2 tensor_parallelism=2"), answer(""));
}

#[test]
fn int8_answers_a_row_as_it_answers_that_prompt_alone() {
    let sandbox = Sandbox::offline().with_models();
    let rows = questions(6);
    write_rows(&sandbox, "rows.jsonl", &rows);
    let answers = |prompts: &str, int8: bool| {
        printed(
            &sandbox,
            &format!("llama {prompts} --logprobs --max-new-tokens 4 int8={int8}"),
        )
    };
    let [exact, rounded] = [false, true].map(|int8| answers("--input rows.jsonl", int8));
    let alone = answers(&rows[5]["prompt"].to_string(), true);
    assert_eq!(completions(&rounded[5..]), completions(&alone));
    let first = |row: &Value| row["logprobs"][0]["logprob"].as_f64().unwrap();
    let gaps = exact
        .iter()
        .zip(&rounded)
        .map(|(a, b)| (first(a) - first(b)).abs());
    let largest = gaps.fold(0.0, f64::max);
    assert!(largest > 0.0 && largest < 0.25, "{largest}");
}
