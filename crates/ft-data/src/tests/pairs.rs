//! The formats, faults, splits and batches of DPO, KTO and reward models.

use std::collections::{BTreeMap, BTreeSet};

use rand::{Rng, SeedableRng};

use super::images::{examples, model};
use super::*;
use crate::{DataParallelShard, Label, Position};

fn trainer(name: &str) -> Value {
    json!({"trainer": name})
}

fn pair(prompt: &str, chosen: &str, rejected: &str) -> Value {
    json!({"prompt": prompt, "chosen": chosen, "rejected": rejected})
}

fn reply(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

#[test]
fn other_tools_forms_of_a_pair_give_the_same_examples() {
    let asked = exchange(&["Hi", "Hello", "Capital of Peru?"]);
    let whole = |last| exchange(&["Hi", "Hello", "Capital of Peru?", last]);
    let said = |from, value| json!({"from": from, "value": value});
    let [good, bad] = ["Lima.", "Quito."];
    let sharegpt = [
        ("human", "Hi"),
        ("gpt", "Hello"),
        ("human", "Capital of Peru?"),
    ];
    let sharegpt = sharegpt.map(|(from, value)| said(from, value));
    let forms = [
        json!({"chosen": whole(good), "rejected": whole(bad)}),
        json!({"prompt": asked, "chosen": good, "rejected": bad}),
        json!({"prompt": asked, "chosen": whole(good), "rejected": whole(bad)}),
        json!({"prompt": "Hi", "chosen": whole(good), "rejected": whole(bad), "messages": whole(good)}),
        json!({"messages": whole(good), "chosen": whole(good), "rejected": whole(bad)}),
        json!({"conversations": sharegpt, "chosen": said("gpt", good), "rejected": said("gpt", bad)}),
        json!({"Prompt": asked.to_string(), "CHOSEN": reply(good).to_string(), "Rejected": bad}),
        json!({"instruction": "Capital of Peru?", "input": "", "history": [["Hi", "Hello"]], "chosen": good, "rejected": bad}),
        json!({"input": {"messages": asked}, "preferred_output": [reply(good)], "non_preferred_output": [reply(bad)]}),
    ];
    let plainest = json!([{"prompt": asked, "chosen": [reply(good)], "rejected": [reply(bad)]}]);
    assert!(shown(plainest.clone(), trainer("dpo"))[1].ends_with("assistant\n«Quito.</turn>\n»"));
    for name in ["dpo", "kto", "reward"] {
        let expected = shown(plainest.clone(), trainer(name));
        for form in &forms {
            assert_eq!(
                shown(json!([form]), trainer(name)),
                expected,
                "{name}: {form}"
            );
        }
        let columns = json!({"prompt": "q", "chosen": "good", "rejected": "{{ bad }}."});
        let rows = json!([{"q": asked, "good": good, "bad": "Quito"}]);
        assert_eq!(
            shown(rows, json!({"trainer": name, "dataset_columns": columns})),
            expected
        );
    }
}

#[test]
fn other_tools_forms_of_a_rated_answer_give_the_same_example() {
    let chat = exchange(&["Capital of Peru?", "Quito."]);
    let read = |row: Value| {
        let data = prepare(json!([row]), trainer("kto")).unwrap();
        data.train.examples().next().unwrap().unwrap()
    };
    let expected = read(json!({"prompt": [chat[0]], "completion": [chat[1]], "label": false}));
    assert_eq!(expected.label, Label::Desirable(false));
    for row in [
        json!({"messages": chat, "label": " FALSE "}),
        json!({"conversations": chat, "kto_tag": 0.0}),
        json!({"instruction": "Capital of Peru?", "output": "Quito.", "kto_tag": "No"}),
    ] {
        let example = read(row);
        assert_eq!(
            (show(&example), example.label),
            (show(&expected), expected.label.clone())
        );
    }
}

#[test]
fn texts_that_differ_at_once_have_no_prompt_even_if_one_ends_in_a_space() {
    let examples = shown(
        json!([{"chosen": "Yes ", "rejected": "No"}]),
        trainer("dpo"),
    );
    assert!(
        examples[0].contains("«Yes <") && examples[1].contains("«No<"),
        "{examples:?}"
    );
}

#[test]
fn faults_are_named_with_their_row_and_can_be_skipped() {
    let good = pair("a", "b", "c");
    let chats = [["a", "b"], ["c", "d"]].map(|turns| exchange(&turns));
    for (name, bad, cause) in [
        ("dpo", pair("a", "same", "same"), "identical, so"),
        ("kto", pair("a", "same", "same"), "identical, so"),
        ("reward", pair("a", "same", "same"), "identical, so"),
        (
            "dpo",
            pair("a", &"b".repeat(90), &"b".repeat(91)),
            "truncation makes them identical",
        ),
        (
            "kto",
            pair("a", &"b".repeat(90), &"b".repeat(91)),
            "raise max_length",
        ),
        (
            "dpo",
            json!({"prompt": "a", "chosen": "b", "rejected": null}),
            "`rejected` is null",
        ),
        (
            "dpo",
            json!({"prompt": "z", "chosen": chats[0], "rejected": exchange(&["a", "c"])}),
            "not in them",
        ),
        (
            "dpo",
            json!({"prompt": chats[0], "chosen": "b", "rejected": "c"}),
            "end with one of the answers",
        ),
        (
            "dpo",
            json!({"prompt": "a", "chosen": exchange(&["b"]), "rejected": "c"}),
            "no assistant turn",
        ),
        (
            "dpo",
            json!({"prompt": "a", "chosen": "b", "rejected": "c", "system": "Be brief"}),
            "without the row's `system`",
        ),
        (
            "reward",
            json!({"prompt": "a", "chosen": "b", "rejected": "c", "margin": "1,234"}),
            "may be 1.234 or 1234",
        ),
    ] {
        let (rows, mut settings) = (
            json!([good, bad]),
            json!({"trainer": name, "max_length": 80}),
        );
        assert_fails(
            prepare(rows.clone(), settings.clone()),
            &["rows.jsonl:2", cause],
        );
        settings["skip_bad_rows"] = true.into();
        assert_eq!(
            prepare(rows, settings).unwrap().train.counts().skipped.rows,
            1
        );
    }
    for (row, cause) in [
        (
            json!({"chosen": chats[0], "rejected": chats[1]}),
            "no prompt",
        ),
        (
            json!({"question": "Why?", "chosen": "b", "rejected": "c"}),
            "{instruction: question}",
        ),
    ] {
        assert_fails(
            prepare(json!([row]), trainer("dpo")),
            &["rows.jsonl:1", cause],
        );
    }
}

#[test]
fn data_for_another_trainer_names_its_command() {
    let rated = json!({"prompt": "a", "completion": "b", "label": true});
    for (name, row, command) in [
        ("sft", pair("a", "b", "c"), "`ft dpo`"),
        (
            "sft",
            json!({"review": "a", "label": "good"}),
            "`ft classify`",
        ),
        (
            "sft",
            json!({"prompt": "a", "completion": "b", "label": false}),
            "`ft kto`",
        ),
        ("dpo", rated, "`ft kto`"),
        (
            "dpo",
            json!({"chosen_ids": [1], "rejected_ids": [2]}),
            "`ft reward`",
        ),
        ("reward", json!({"text": "a", "label": 3}), "`ft classify`"),
        (
            "kto",
            json!({"prompt": "a", "completion": "b", "label": 3}),
            "`ft classify`",
        ),
        (
            "kto",
            json!({"prompt": "a", "completion": "b"}),
            "`ft train`",
        ),
        ("classify", pair("a", "b", "c"), "`ft reward`"),
    ] {
        assert_fails(
            prepare(json!([row]), trainer(name)),
            &["rows.jsonl:1", command],
        );
    }
}

#[test]
fn settings_without_a_meaning_for_the_trainer_are_refused_by_name() {
    for (name, key, value) in [
        ("dpo", "packing", json!(true)),
        ("classify", "eval_packing", json!(true)),
        ("reward", "token_stream", json!(true)),
        ("kto", "completion_only_loss", json!(false)),
        ("classify", "assistant_only_loss", json!(true)),
        ("kto", "truncation_mode", json!("keep_end")),
        ("reward", "truncation_mode", json!("keep_end")),
        ("dpo", "eval_max_length", json!(5)),
    ] {
        let settings = json!({"trainer": name, key: value, "evaluates": true});
        assert_fails(
            prepare(json!([pair("a", "b", "c")]), settings),
            &[key, name],
        );
    }
}

#[test]
fn a_mixture_takes_whole_pairs_of_each_format() {
    let pairs = (0..6)
        .map(|row| pair("a", "b", &format!("c{row}")))
        .collect();
    let rated = (0..6).map(|row| json!({"messages": exchange(&["q", "r"]), "label": row < 1}));
    let files = [
        ("a.jsonl", lines(&pairs)),
        ("b.jsonl", lines(&rated.collect())),
    ];
    let members =
        json!([{"path": "DIR/a.jsonl", "fraction": 1}, {"path": "DIR/b.jsonl", "fraction": 2}]);
    let settings = json!({"trainer": "kto", "datasets": members});
    let data = prepare_files(&BYTE_LEVEL, &files, &settings).unwrap();
    assert_eq!(data.train.counts().classes, [3 + 5, 3 + 1]);
}

#[test]
fn the_fingerprint_changes_with_a_label_a_margin_or_the_kl_pairing() {
    let rated = |label| json!([{"prompt": "a", "completion": "b", "label": label}]);
    let by = |margin| json!([{"chosen": "a", "rejected": "b", "margin": margin}]);
    let texts = |labels: [&str; 2]| labels.map(|it| json!({"text": "a", "label": it})).into();
    let runs = [
        (rated(true), trainer("kto")),
        (rated(false), trainer("kto")),
        (rated(true), json!({"trainer": "kto", "kl_batch_size": 2})),
        (rated(true), json!({"trainer": "kto", "kl_batch_size": 3})),
        (by(1), trainer("reward")),
        (by(2), trainer("reward")),
        (texts(["x", "y"]), trainer("classify")),
        (texts(["y", "x"]), trainer("classify")),
        (texts(["x", "z"]), trainer("classify")),
    ];
    let count = runs.len();
    let hashes = runs.map(|(rows, it)| prepare(rows, it).unwrap().train.counts().fingerprint);
    assert_eq!(BTreeSet::from(hashes).len(), count);
}

#[test]
fn each_answer_about_an_image_is_the_example_that_sft_makes_of_it() {
    let about = |image: &str, mut row: Value| {
        (row["image"], row["prompt"]) = (image.into(), exchange(&["Why?"]));
        row
    };
    for tokenizer in ["paligemma", "gemma3"].map(model) {
        let read =
            |rows: Vec<Value>, settings| examples(&tokenizer, rows.into(), settings).unwrap();
        let sft = |image, text| {
            read(
                vec![about(image, json!({"completion": [reply(text)]}))],
                json!({}),
            )
            .remove(0)
        };
        let parts = |it: &Example| (it.prompt(it.input_ids.len()), it.loss_mask.clone());
        let row = about(
            "wide.png",
            json!({"chosen": [reply("no")], "rejected": [reply("so so")]}),
        );
        let pair = read(vec![row.clone()], trainer("dpo"));
        assert!(
            pair.iter()
                .map(parts)
                .eq([sft("wide.png", "no"), sft("wide.png", "so so")]
                    .iter()
                    .map(parts))
        );

        let rated = [("wide.png", "no"), ("wide.jpg", "so so")]
            .map(|(image, text)| about(image, json!({"completion": [reply(text)], "label": true})));
        let kto = read(rated.into(), json!({"trainer": "kto", "kl_batch_size": 2}));
        assert_eq!(kto[1].label, Label::Mismatched);
        assert!(parts(&kto[1]) == parts(&sft("wide.png", "so so")));

        match examples(&tokenizer, json!([row]), trainer("reward")) {
            Ok(ranked) => assert!(parts(&ranked[0]).0 == parts(&pair[0]).0),
            refused => assert_fails(refused, &["PaliGemma"]),
        }
    }
}

#[test]
fn random_pairs_stay_whole_in_every_split_rank_and_resumed_batch() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    for round in 0..45 {
        let name = ["dpo", "kto", "reward"][round % 3];
        let rows = (0..random.random_range(20..50)).map(|row| {
            let prompt = format!("{}:", random.random_range(10..22));
            let [good, bad] =
                ["+", "-"].map(|it| format!("{it}{row}").repeat(random.random_range(1..4)));
            pair(&prompt, &good, &bad)
        });
        let rows: Value = rows.collect();
        let (size, ranks) = (random.random_range(1..9), random.random_range(1..5));
        let settings = json!({
            "trainer": name, "kl_batch_size": random.random_range(2..5), "max_length": 14, "seed": round,
            "evaluates": true, "test_split_size": 6, "shuffle_dataset": random.random::<bool>(),
        });
        let Data { train, eval, .. } = prepare(rows.clone(), settings).unwrap();
        let eval = eval.unwrap();
        let all = |split: &Dataset| Vec::from_iter(split.examples().map(Result::unwrap));
        let prompts =
            |split| BTreeSet::from_iter(all(split).iter().map(|it| it.input_ids[..3].to_vec()));
        assert!(prompts(&train).is_disjoint(&prompts(&eval)));
        let answers = if name == "kto" { 2 } else { 1 };
        assert_eq!(
            train.counts().rows + eval.counts().rows,
            answers * rows.as_array().unwrap().len() as u64
        );
        let by_id = BTreeMap::from_iter(
            [&train, &eval]
                .into_iter()
                .flat_map(all)
                .map(|it| (it.id, show(&it))),
        );
        assert_eq!(
            by_id.len() as u64,
            train.example_count() + eval.example_count()
        );
        assert!(
            train
                .examples_in(3..6)
                .map(|it| it.unwrap().id)
                .eq(all(&train)[3..6].iter().map(|it| it.id))
        );

        let (mut position, mut seen) = (Position::default(), Vec::new());
        for batch in train
            .batches(size, position)
            .take(train.rows().div_ceil(size as u64) as usize)
        {
            let (batch, mut gathered) = (batch.unwrap(), Vec::new());
            for rank in 0..ranks {
                let shard = train.clone().shard(DataParallelShard { rank, size: ranks });
                let own = shard
                    .batches(size, position)
                    .next()
                    .unwrap()
                    .unwrap()
                    .examples;
                for row in own.chunks(2) {
                    assert!(matches!(
                        [&row[0].label, &row[1].label],
                        [Label::Chosen, Label::Rejected { .. }]
                            | [Label::Desirable(_), Label::Mismatched]
                    ));
                    assert!(
                        row[0].origin == row[1].origin
                            && row[0].input_ids[..3] == row[1].input_ids[..3]
                    );
                }
                gathered.extend(own);
            }
            gathered.sort_by_key(|example| example.batch_row);
            assert_eq!(gathered, batch.examples);
            for example in gathered {
                assert!(example.input_ids.len() <= train.longest_example().min(14));
                assert_eq!(by_id[&example.id], show(&example));
                seen.push(example.id);
            }
            position = batch.next;
        }
        assert_eq!(
            BTreeSet::from_iter(&seen).len() as u64,
            train.example_count()
        );
        assert_eq!(position, Position { epoch: 1, row: 0 });
    }
}
