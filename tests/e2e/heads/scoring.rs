//! `ft generate` and the library's `Scorer`, with a reward model or a classifier.

use serde_json::{Value, json};

use super::{LORA, assert_near, ft, outputs, sandbox, scored_rows, train_new};
use crate::support::{Metrics, Sandbox, column, json_lines, read_text};

fn write_rows(sandbox: &Sandbox, name: &str, rows: &[Value]) {
    sandbox.write(
        name,
        String::from_iter(rows.iter().map(|row| format!("{row}\n"))),
    );
}

#[test]
fn a_file_keeps_its_own_columns_and_gains_labels_and_probabilities() {
    let sandbox = sandbox();
    sandbox.write(
        "columns.yaml",
        "dataset_columns: {text: body, label: topic}",
    );
    let mapping = "dataset_name=train.csv --config columns.yaml";
    sandbox.write(
        "train.csv",
        "body,topic\nThe wren,bird\nThe lynx,cat\nThe heron,bird\n",
    );
    train_new(&sandbox, "llama", "topics", "run", mapping).succeeds();
    sandbox.write(
        "new.csv",
        "id,body,label,score\n1,The lynx,mine,7\n,,,\n2,The wren,yours,8\n",
    );
    let command = "generate run --input new.csv --output out.jsonl";
    ft(&sandbox, command).succeeds();

    let rows = json_lines(&read_text(sandbox.path("out.jsonl")));
    let names = Vec::from_iter(rows[0].as_object().unwrap().keys());
    let expected = "id body label original_score completion score probability_bird probability_cat";
    assert_eq!(names, Vec::from_iter(expected.split(' ')));
    assert!(rows[1]["completion"].is_null());
    for (row, label, own) in [(&rows[0], "mine", "7"), (&rows[2], "yours", "8")] {
        assert_eq!([&row["label"], &row["original_score"]], [label, own]);
        let [bird, cat] =
            ["bird", "cat"].map(|it| row[format!("probability_{it}")].as_f64().unwrap());
        assert_eq!(row["completion"], if bird > cat { "bird" } else { "cat" });
        assert_near(
            "scores",
            &[bird + cat, bird.max(cat)],
            &[1.0, row["score"].as_f64().unwrap()],
            1e-6,
        );
    }
    assert!(
        ft(&sandbox, command)
            .succeeds()
            .stderr
            .contains("already answered")
    );

    let printed = sandbox.ft(["generate", "run", "The lynx"]).succeeds();
    assert_eq!(printed.stdout.trim(), rows[0]["completion"]);
}

#[test]
fn a_reward_model_of_chats_reads_plain_prompts_and_answers_as_chats() {
    let sandbox = sandbox();
    train_new(&sandbox, "llama", "pairs_of_chats", "run", "").succeeds();
    let (question, answers) = ("Who hides the maps?", ["The newt.", "The lynx does."]);
    let chat = |answer| json!([{"role": "user", "content": question}, {"role": "assistant", "content": answer}]);
    let forms = [
        vec![json!({"chosen": chat(answers[0]), "rejected": chat(answers[1])})],
        vec![json!({"prompt": question, "chosen": answers[0], "rejected": answers[1]})],
        answers.map(|it| json!({"messages": chat(it)})).into(),
        answers
            .map(|it| json!({"Prompt": question, "Completion": it}))
            .into(),
        answers
            .map(|it| json!({"prompt": question, "completion": it}))
            .into(),
    ];
    let scores = forms.map(|rows| {
        write_rows(&sandbox, "rows.jsonl", &rows);
        outputs(&scored_rows(&sandbox, "run", "rows.jsonl", ""))
    });
    assert!((scores[0][0] - scores[0][1]).abs() > 1e-3);
    for found in &scores[1..] {
        assert_near("the same chats", found, &scores[0], 1e-5);
    }
    let one = sandbox.ft([
        "generate",
        "run",
        question,
        "--completion",
        answers[1],
        "bf16=false",
    ]);
    let one: f64 = one.succeeds().stdout.trim().parse().unwrap();
    assert_near("one prompt", &[one], &scores[0][1..], 1e-5);
}

#[test]
fn a_reward_model_of_plain_text_ends_a_single_text_as_it_ends_a_pair() {
    let (sandbox, model) = (sandbox(), "heads/cases/reward_lora/adapter");
    let forms = [
        vec![json!({"prompt": "Who?", "chosen": " The newt.", "rejected": " The lynx."})],
        vec![
            json!({"text": "Who? The newt."}),
            json!({"text": "Who? The lynx."}),
        ],
    ];
    let [pair, texts] = forms.map(|rows| {
        write_rows(&sandbox, "rows.jsonl", &rows);
        outputs(&scored_rows(&sandbox, model, "rows.jsonl", "--raw"))
    });
    assert_near("the same texts", &texts, &pair, 1e-5);
}

#[test]
fn a_reward_model_trains_on_images_and_scores_a_pair_as_it_scores_each_chat() {
    let sandbox = sandbox();
    let settings = format!("dataset_name=data/image_pairs eval_strategy=steps eval_steps=3 {LORA}");
    train_new(&sandbox, "gemma3", "pairs", "run", &settings).succeeds();
    let test = "data/image_pairs/test.jsonl";
    let mut chats = Vec::new();
    for row in json_lines(&read_text(sandbox.path(test))) {
        for side in ["chosen", "rejected"] {
            let turns = ["prompt", side].map(|it| row[it].as_array().unwrap().clone());
            chats.push(json!({"images": row["images"], "messages": turns.concat()}));
        }
    }
    let score = |chats: &[Value]| {
        write_rows(&sandbox, "data/image_pairs/chats.jsonl", chats);
        outputs(&scored_rows(
            &sandbox,
            "run",
            "data/image_pairs/chats.jsonl",
            "",
        ))
    };
    let alone = score(&chats);
    let paired = outputs(&scored_rows(&sandbox, "run", test, ""));
    assert_near("the pairs", &paired, &alone, 1e-5);
    let losses = alone.chunks(2).map(|it| (it[1] - it[0]).exp().ln_1p());
    let logged = column(&Metrics::read(sandbox.path("run")).eval, "eval_loss");
    assert_near("the loss", &logged, &[losses.sum::<f64>() / 6.0], 1e-5);

    chats[0]["images"][0] = "../small_images/1.png".into();
    assert!((score(&chats[..1])[0] - alone[0]).abs() > 1e-4);
}

#[test]
fn an_export_makes_and_cuts_its_texts_as_its_run_does() {
    let sandbox = sandbox();
    let rows = [("wren", "a"), ("lynx", "b")].map(|(animal, label)| {
        json!({"premise": "The otter hides the maps by the mill", "hypothesis": animal, "label": label})
    });
    write_rows(&sandbox, "rows.jsonl", &rows);
    let columns = json!({"dataset_columns": {"text": "{{ premise }}. So: {{ hypothesis }}"}});
    sandbox.write("columns.yaml", columns.to_string());
    let data =
        "--config columns.yaml dataset_name=rows.jsonl max_length=9 truncation_mode=keep_end";
    train_new(
        &sandbox,
        "llama",
        "topics",
        "run",
        &format!("{data} {LORA}"),
    )
    .succeeds();
    ft(&sandbox, "export run exported").succeeds();
    let [run, exported] =
        ["run", "exported"].map(|model| outputs(&scored_rows(&sandbox, model, "rows.jsonl", "")));
    assert!((run[0] - run[2]).abs() > 1e-3, "the texts' ends are kept");
    assert_near("the export", &exported, &run, 1e-4);
}

#[test]
fn a_bad_row_is_named_or_skipped() {
    let sandbox = sandbox();
    let texts = [
        "The wren".into(),
        "The lynx hides. ".repeat(2000),
        "The newt".into(),
    ];
    write_rows(
        &sandbox,
        "rows.jsonl",
        &texts.map(|text: String| json!({"text": text})),
    );
    let model = "heads/cases/reward_lora/adapter";
    let refused = ft(&sandbox, &format!("generate {model} --input rows.jsonl"));
    assert_eq!(refused.code, Some(2));
    refused.fails_with(&["rows.jsonl:2", "skip_bad_rows"]);
    let rows = scored_rows(&sandbox, model, "rows.jsonl", "skip_bad_rows=true");
    let is_scored = Vec::from_iter(rows.iter().map(|row| row["score"].is_number()));
    assert_eq!(is_scored, [true, false, true]);
}

#[test]
fn the_library_scores_answers_together_as_the_command_scores_each() {
    let sandbox = sandbox();
    let texts = ["", " pebbles.", " maps by the mill."].map(|it| format!("The otter hides 3{it}"));
    write_rows(
        &sandbox,
        "rows.jsonl",
        &texts.clone().map(|text| json!({"text": text})),
    );
    let rows = scored_rows(&sandbox, "heads/qwen2_3", "rows.jsonl", "");

    let mut scorer = ft::Scorer::new(&ft::Settings {
        model_name_or_path: sandbox.path("heads/qwen2_3").display().to_string(),
        bf16: Some(false),
        ..ft::Settings::default()
    })
    .unwrap();
    let model = scorer.model().clone();
    let group = texts.map(|text| {
        model
            .input(model.tokenizer.text_prompt(&text).unwrap())
            .unwrap()
    });
    let found = scorer.score(vec![group.into()]).unwrap().concat();
    let found = Vec::from_iter(found.into_iter().map(f64::from));
    assert_near("logits", &found, &outputs(&rows), 1e-5);
}
