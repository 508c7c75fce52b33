//! Compares labelled examples with what `scripts/fixtures/trl_labelled_data.py` records.

use super::against_trl::python;
use super::*;
use crate::{Label, ScoringPrompter, numpy_shuffle, source::Origin, source::Row};

/// An example as the fixtures write it.
fn recorded(example: &Example, pools: bool) -> Value {
    let mask = &example.loss_mask;
    let first = mask.iter().position(|&it| it).unwrap();
    assert!(mask[first + 1..].iter().all(|&it| it != pools));
    let mut line = json!({"ids": example.input_ids});
    line[if pools { "pooled" } else { "start" }] = first.into();
    match example.label {
        Label::Rejected { margin } if pools => line["margin"] = margin.into(),
        Label::Desirable(is_desirable) => line["desirable"] = is_desirable.into(),
        _ => {}
    }
    line
}

fn check_cases(folder: &Path) {
    let cases = fs::read_to_string(folder.join("labelled_cases.jsonl")).unwrap();
    assert!(cases.lines().count() > 40);
    for case in cases.lines() {
        let case: Value = serde_json::from_str(case).unwrap();
        let mut settings = case["settings"].clone();
        let template = settings["chat_template_path"]
            .as_str()
            .map(|it| folder.join(it));
        let model = folder.join(case["model"].as_str().unwrap());
        let tokenizer = load(&model, template.as_deref(), None).unwrap();
        let name = format!("{} on {} with {settings}", case["trainer"], case["model"]);
        let keys = settings.as_object_mut().unwrap();
        keys.shift_remove("loss_type");
        if let Some(rows) = keys.shift_remove("per_device_train_batch_size") {
            settings["kl_batch_size"] = rows;
        }
        settings["trainer"] = case["trainer"].clone();
        settings["drop_unwritten_reasoning"] = true.into();
        let data = prepare_with(&tokenizer, case["rows"].clone(), settings.clone()).expect(&name);
        let examples = Vec::from_iter(data.train.examples().map(Result::unwrap));
        settings["dataset_name"] = "rows".into();
        let config = config(&settings.to_string()).unwrap();
        let expected = case["examples"].as_array().unwrap();
        assert_eq!(examples.len(), expected.len(), "{name}");
        for (example, expected) in examples.iter().zip(expected) {
            let (origin, text) = (&example.origin, tokenizer.decode(&example.input_ids));
            let made = recorded(example, config.task.pools());
            assert_eq!(
                made.to_string(),
                expected.to_string(),
                "{name}, {origin}: {text:?}"
            );
        }
        if config.task.pools() {
            check_scoring(&case["rows"], &examples, &config, &tokenizer);
        }
    }
}

/// Asserts that the rows, without their labels, are scored on the tokens that they were trained on.
fn check_scoring(rows: &Value, examples: &[Example], config: &DataConfig, tokenizer: &Tokenizer) {
    let row = |line: u64| {
        let mut fields = rows[line as usize - 1].as_object().unwrap().clone();
        fields.retain(|name, _| !["label", "margin"].contains(&name.as_str()));
        let origin = Origin::new("rows".into(), line);
        Row { fields, origin }
    };
    let prompter = ScoringPrompter::new(&row(1), config, tokenizer, LIMITS.context).unwrap();
    for own in examples.chunks(config.examples_per_row()) {
        let inputs = prompter.inputs(row(own[0].origin.line).fields, &|path| Ok(path.into()));
        let inputs = inputs.unwrap();
        assert_eq!(inputs.len(), own.len());
        for (input, example) in inputs.iter().zip(own) {
            assert_eq!(input.prompt.input_ids, example.input_ids);
            assert!(example.loss_mask[input.pooled]);
        }
    }
}

#[test]
fn tokens_masks_and_order_are_trls_and_transformers() {
    check_cases(&fixture(""));
}

#[test]
#[ignore = "needs Python with TRL at $FT_TEST_PYTHON"]
fn real_templates_give_trls_pairs() {
    let folder = TempDir::new().unwrap();
    let script = fixture("../../../scripts/fixtures/trl_labelled_data.py");
    python(&[script.to_str().unwrap(), "--real"], folder.path());
    check_cases(folder.path());
}

#[test]
fn kto_unpairs_and_shuffles_many_rows_as_trl_does() {
    let orders = ft_hub::read_json(&fixture("orders.json")).unwrap();
    for (seed, expected) in orders["permutations"].as_object().unwrap() {
        let mut rows = Vec::from_iter(0..70_000);
        numpy_shuffle::shuffle(&mut rows, seed.parse().unwrap());
        assert_eq!(json!(rows[..12]), *expected, "seed {seed}");
    }
    let pair = |row| json!({"prompt": "a", "chosen": format!(" {row}"), "rejected": format!(" not {row}")});
    let examples = shown((0..1003).map(pair).collect(), json!({"trainer": "kto"}));
    for (example, completion) in examples.iter().zip(orders["unpaired"].as_array().unwrap()) {
        let completion = completion.as_str().unwrap();
        assert!(
            example.contains(&format!("«{completion}<")),
            "{example} is not {completion}"
        );
    }
}
