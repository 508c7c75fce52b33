//! Prompts to sample from: their tokens and order against TRL's, and the columns that rewards get.

use rand::{Rng, SeedableRng, seq::IndexedRandom};

use super::*;
use crate::{DataParallelShard, Position};

/// What `scripts/fixtures/trl_prompts.py` records.
static TRL: LazyLock<Value> =
    LazyLock::new(|| ft_hub::read_json(&fixture("prompts.json")).unwrap());

fn grpo(mut settings: Value) -> Value {
    settings["trainer"] = "grpo".into();
    let keys = settings.as_object_mut().unwrap();
    keys.entry("train_batch_size").or_insert(1.into());
    settings
}

fn row_of(example: &Example) -> Value {
    serde_json::from_str(example.label.prompt_row().unwrap()).unwrap()
}

fn rows_of(data: &Dataset) -> Value {
    data.examples().map(|it| row_of(&it.unwrap())).collect()
}

/// The text that the model sees for `row`, and the row that rewards get.
#[track_caller]
fn read(row: Value, settings: Value) -> (String, Value) {
    let data = prepare(json!([row]), grpo(settings)).unwrap();
    (
        show_all(&data.train).remove(0),
        rows_of(&data.train)[0].take(),
    )
}

fn numbered(count: u64) -> Value {
    (0..count)
        .map(|n| json!({"prompt": format!("Row {n}"), "n": n}))
        .collect()
}

#[test]
fn tokens_are_trls() {
    for case in TRL["cases"].as_array().unwrap() {
        let template = case["settings"]["chat_template_path"].as_str().map(fixture);
        let model = fixture(case["model"].as_str().unwrap());
        let tokenizer = (load(&model, template.as_deref(), None).unwrap())
            .with_chat_variables(case["variables"].as_object().unwrap());
        let data = prepare_with(&tokenizer, case["rows"].clone(), grpo(json!({}))).unwrap();
        let expected = case["ids"].as_array().unwrap();
        assert_eq!(data.train.example_count(), expected.len() as u64);
        for (example, ids) in data.train.examples().map(Result::unwrap).zip(expected) {
            let text = tokenizer.decode(&example.input_ids);
            assert_eq!(
                json!(example.input_ids),
                *ids,
                "{}: {text:?}",
                case["model"]
            );
            assert!(!example.loss_mask.contains(&true));
        }
    }
}

#[test]
fn images_are_placed_as_in_trl_and_described_to_rewards() {
    let (case, model) = (&TRL["images"], images::model("gemma3"));
    let examples = images::examples(&model, case["rows"].clone(), grpo(json!({}))).unwrap();
    let ids = Vec::from_iter(examples.iter().map(|it| &it.input_ids));
    assert_eq!(json!(ids), case["ids"]);
    assert_eq!(examples[1].images.len(), 2);
    let path = row_of(&examples[1])["images"][1]["path"].take();
    let path = Path::new(path.as_str().unwrap());
    assert!(path.is_absolute() && path.ends_with("wide.jpg"), "{path:?}");

    let row = json!({"photo": "wide.png", "question": "The otter?", "answer": 3});
    let settings = grpo(json!({"dataset_columns": {"image": "photo"}}));
    let mapped = &images::examples(&model, json!([row]), settings).unwrap()[0];
    assert_eq!(mapped.input_ids, examples[0].input_ids);
    assert!(row_of(mapped)["image"]["path"].is_string());
}

#[test]
fn paligemma_attends_both_ways_over_its_whole_prompt() {
    let (model, rows) = (
        images::model("paligemma"),
        json!([images::question("wide.png")]),
    );
    let whole = &images::examples(&model, rows.clone(), json!({})).unwrap()[0];
    let prompt = &images::examples(&model, rows, grpo(json!({}))).unwrap()[0];
    let length = whole.loss_mask.iter().position(|&it| it).unwrap();
    assert_eq!(prompt.input_ids, whole.input_ids[..length]);
    assert_eq!(prompt.bidirectional, whole.bidirectional);
}

#[test]
fn batches_come_in_the_order_of_trls_repeat_sampler_from_any_position() {
    for case in TRL["orders"].as_array().unwrap() {
        let settings = json!({"seed": case["seed"], "shuffle_dataset": case["shuffle"], "train_batch_size": case["batch"]});
        let data = prepare(numbered(case["rows"].as_u64().unwrap()), grpo(settings));
        let (train, size) = (data.unwrap().train, case["batch"].as_u64().unwrap());
        let numbers = |examples: &[Example]| -> Value {
            examples.iter().map(|it| row_of(it)["n"].take()).collect()
        };
        let mut batches = train.batches(size as usize, Position::default());
        for (epoch, expected) in (0..).zip(case["epochs"].as_array().unwrap()) {
            assert_eq!(train.rows(), expected["rows"]);
            let own = batches.by_ref().take((train.rows() / size) as usize);
            let own = Vec::from_iter(own.map(|it| it.unwrap().examples));
            assert_eq!(numbers(&own[0]), expected["first"], "{case}");
            assert_eq!(numbers(&own[own.len() - 1]), expected["last"], "{case}");

            let row = train.rows() - size;
            let resumed = |shard| {
                let mut batches =
                    (train.clone().shard(shard)).batches(size as usize, Position { epoch, row });
                batches.next().unwrap().unwrap().examples
            };
            let mut shards = [0, 1]
                .map(|rank| resumed(DataParallelShard { rank, size: 2 }))
                .concat();
            shards.sort_by_key(|it| it.batch_row);
            assert_eq!(shards, own[own.len() - 1]);
        }
    }
}

#[test]
fn fewer_prompts_than_one_batch_are_refused_and_evaluation_keeps_every_prompt() {
    let few = prepare(numbered(3), grpo(json!({"train_batch_size": 4})));
    assert_fails(few, &["3 training prompts", "takes 4"]);

    let twice = (0..24).map(|n| json!({"prompt": format!("Row {}", n / 2), "n": n}));
    let settings = json!({"train_batch_size": 4, "evaluates": true, "test_split_size": 6});
    let data = prepare(twice.collect(), grpo(settings)).unwrap();
    let eval = data.eval.unwrap();
    assert_eq!((data.train.rows(), eval.rows()), (16, 6));
    let trained = show_all(&data.train);
    assert!(show_all(&eval).iter().all(|it| !trained.contains(it)));
}

#[test]
fn the_answer_of_a_row_for_sft_goes_to_the_rewards_and_never_to_the_model() {
    let (expected, _) = read(json!({"prompt": exchange(&["Why?"])}), json!({}));
    let reply = json!([{"role": "assistant", "content": "Secret"}]);
    let from = |role, text| json!({"from": role, "value": text});
    let rows = [
        (
            json!({"messages": exchange(&["Why?", "Secret"])}),
            json!({}),
        ),
        (
            json!({"conversations": [from("human", "Why?"), from("gpt", "Secret")]}),
            json!({}),
        ),
        (
            json!({"prompt": exchange(&["Why?"]), "completion": reply}),
            json!({}),
        ),
        (json!({"prompt": "Why?", "completion": reply}), json!({})),
        (
            json!({"instruction": "Why?", "output": "Secret"}),
            json!({}),
        ),
        (
            json!({"Problem": "Why?", "solution": "Secret", "output": "Other"}),
            json!({}),
        ),
        (
            json!({"q": "Why?", "a": "Secret"}),
            json!({"instruction": "q", "output": "a"}),
        ),
        (
            json!({"question": "Why?", "a": "So # Secret"}),
            json!({"solution": "{{ a.split('# ')[-1] }}"}),
        ),
    ];
    for (row, mapping) in rows {
        let (text, columns) = read(row.clone(), json!({"dataset_columns": mapping}));
        assert_eq!(text, expected, "{row}");
        assert_eq!(columns["prompt"], exchange(&["Why?"]), "{row}");
        assert_eq!(columns["solution"], "Secret", "{row}");
    }
    let (text, columns) = read(json!({"prompt": "1 + 1 =", "completion": " 2"}), json!({}));
    assert!(
        text.ends_with("1 + 1 =") && columns["solution"] == " 2",
        "{text}"
    );

    let (text, columns) = read(
        json!({"messages": exchange(&["a", "Seen", "b", "Secret"])}),
        json!({}),
    );
    assert!(text.contains("Seen") && !text.contains("Secret"), "{text}");
    assert_eq!(columns["solution"], "Secret");
}

#[test]
fn a_system_prompt_goes_to_every_prompt_that_has_none() {
    let chat = |system| json!([{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]);
    for (row, system) in [
        (json!({"question": "Why?"}), "Be brief."),
        (json!({"prompt": "Why?"}), "Be brief."),
        (json!({"instruction": "Why?", "system": null}), "Be brief."),
        (json!({"question": "Why?", "system": "Own"}), "Own"),
        (json!({"prompt": chat("Own")}), "Own"),
    ] {
        let (text, columns) = read(row.clone(), json!({"system_prompt": "Be brief."}));
        assert_eq!(columns["prompt"], chat(system), "{row}");
        assert_eq!(text, read(json!({"prompt": chat(system)}), json!({})).0);
    }
    let settings = grpo(json!({"system_prompt": "Be brief."}));
    let base = load(&fixture("qwen2"), None, None).unwrap();
    let data = prepare_with(&base, json!([{"question": "Why?"}]), settings).unwrap();
    assert_eq!(rows_of(&data.train)[0]["prompt"], "Be brief.\n\nWhy?\n");
}

#[test]
fn random_columns_reach_the_rewards_unchanged() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let cells = [
        "1",
        "-7",
        "1.50",
        "1e-05",
        "2E3",
        "\"1.50\"",
        "\"007\"",
        "true",
        "null",
        "\"\"",
        "[]",
        "[1, \"a\", null]",
        "{\"b\": {\"c\": 0.1}}",
        "\"é\\n\"",
    ];
    let (mut text, mut expected) = (String::new(), Vec::new());
    for _ in 0..200 {
        let mut line = String::from("{\"prompt\": \"12\"");
        let mut row = json!({"prompt": "12"});
        for name in ["answer", "Test Cases", "label", "context"] {
            row[name] = Value::Null;
            if let Some(cell) = cells
                .choose(&mut random)
                .filter(|_| random.random_bool(0.8))
            {
                line += &format!(", \"{name}\": {cell}");
                row[name] = serde_json::from_str(cell).unwrap();
            }
        }
        text += &(line + "}\n");
        expected.push(row);
    }
    let data = prepare_files(&BYTE_LEVEL, &[("rows.jsonl", text)], &grpo(json!({})));
    assert_eq!(rows_of(&data.unwrap().train), json!(expected));
}

#[test]
fn a_csv_column_is_numbers_or_booleans_only_if_all_its_cells_are() {
    let text = "prompt,count,size,ok,code,mixed\n1,3,2,True,007,4\n2,,0.50,false,12,four\n";
    let data = prepare_files(&BYTE_LEVEL, &[("rows.csv", text.into())], &grpo(json!({})));
    let expected = json!([
        {"prompt": "1", "count": 3, "size": 2.0, "ok": true, "code": "007", "mixed": "4"},
        {"prompt": "2", "count": null, "size": 0.5, "ok": false, "code": "12", "mixed": "four"},
    ]);
    assert_eq!(rows_of(&data.unwrap().train), expected);
}

#[test]
fn numbers_with_other_marks_stay_as_they_are_written() {
    let text = "prompt;count;size\na;5;0,5\nb;1.210;2\n";
    let data = prepare_files(&BYTE_LEVEL, &[("rows.csv", text.into())], &grpo(json!({})));
    let expected = json!([
        {"prompt": "a", "count": "5", "size": "0,5"},
        {"prompt": "b", "count": "1.210", "size": "2"},
    ]);
    assert_eq!(rows_of(&data.unwrap().train), expected);
}

#[test]
fn a_mixture_gives_every_row_the_columns_of_all() {
    let files = [
        ("a.jsonl", lines(&json!([{"prompt": "a", "answer": 1}]))),
        ("b.jsonl", lines(&json!([{"q": "b", "tests": ["t"]}]))),
    ];
    let members = json!([{"path": "DIR/a.jsonl"}, {"path": "DIR/b.jsonl", "dataset_columns": {"prompt": "q"}}]);
    let data = prepare_files(&BYTE_LEVEL, &files, &grpo(json!({"datasets": members})));
    let expected = json!([
        {"prompt": "a", "answer": 1, "q": null, "tests": null},
        {"prompt": "b", "answer": null, "q": "b", "tests": ["t"]},
    ]);
    assert_eq!(rows_of(&data.unwrap().train), expected);
}

#[test]
fn the_fingerprint_covers_the_columns() {
    let fingerprint = |answer| {
        let data = prepare(json!([{"prompt": "a", "answer": answer}]), grpo(json!({})));
        data.unwrap().train.counts().fingerprint
    };
    assert_eq!(fingerprint(1), fingerprint(1));
    assert_ne!(fingerprint(1), fingerprint(2));
}

#[test]
fn a_long_prompt_is_dropped_and_counted_and_never_cut() {
    let affixes = BYTE_LEVEL.text_prompt("").unwrap().len();
    let of = |lengths: &[usize]| -> Value {
        let rows = lengths.iter();
        rows.map(|tokens| json!({"prompt": "~".repeat(tokens - affixes)}))
            .collect()
    };
    let context = LIMITS.context;
    for (lengths, max_length) in [
        ([context - 1, context, 100 * context], json!(null)),
        ([context - 1, context, context + 1], json!(2 * context)),
        ([10, 11, 500], json!(10)),
    ] {
        let data = prepare(of(&lengths), grpo(json!({"max_length": max_length}))).unwrap();
        let counts = data.train.counts();
        assert_eq!(
            (data.train.rows(), counts.dropped.rows, counts.cut.rows),
            (1, 2, 0)
        );
        assert_eq!(data.train.longest_example(), lengths[0]);
    }
    assert_fails(
        prepare(of(&[context]), grpo(json!({}))),
        &["all 1 training", "context of 4096"],
    );
}

#[test]
fn rows_with_no_usable_prompt_are_named() {
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]});
    for (rows, words) in [
        (json!([{"text": "a"}]), ["`text`", "dataset_columns"]),
        (
            json!([{"prompt": "a"}, {"prompt": " ", "n": 1}]),
            ["rows.jsonl:2", "null or empty"],
        ),
        (
            json!([{"prompt": "a"}, {"question": "b"}]),
            ["rows.jsonl:2", "`prompt` is missing"],
        ),
        (
            json!([{"prompt": {"a": 1}}]),
            ["`prompt`", "found an object"],
        ),
        (
            json!([{"messages": [{"role": "assistant", "content": "a"}]}]),
            ["rows.jsonl:1", "no message to answer"],
        ),
        (
            json!([{"prompt": [{"role": "user", "content": "a"}, call]}]),
            ["rows.jsonl:1", "no text to continue"],
        ),
        (
            json!([{"prompt": "a", "image": "a.png"}]),
            ["`image`", "reads none"],
        ),
    ] {
        assert_fails(prepare(rows, grpo(json!({}))), &words);
    }
}
