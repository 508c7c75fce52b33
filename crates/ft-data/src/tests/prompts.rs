//! A row that is answered gets the tokens that it would have been trained on.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::{LIMITS, assert_fails, config, exchange, fixture, load, prepare_with};
use crate::source::{DataSource, Origin, Row, SourceSpec};
use crate::{Data, Example, Prompt, PromptRules, Prompter, TextPrompt, Tokenizer};

fn row(fields: &Value) -> Row {
    Row {
        fields: fields.as_object().unwrap().clone(),
        origin: Origin::new("new.jsonl".into(), 1),
    }
}

/// The prompter of a run that had `settings`, for the rows that start with `first`.
fn prompter<'t>(
    tokenizer: &'t Tokenizer,
    first: &Row,
    settings: &Value,
    text: TextPrompt,
) -> Result<Prompter<'t>> {
    let mut settings = settings.clone();
    settings["dataset_name"] = "rows.jsonl".into();
    let config = config(&settings.to_string())?;
    let rules = PromptRules {
        mappings: config.column_mappings()?,
        may_be_plain: true,
        ..PromptRules::default()
    };
    let style = (text, Some("<turn>assistant".into()));
    Prompter::new(
        first,
        &rules,
        &config.data,
        style,
        tokenizer,
        LIMITS.context,
    )
}

/// The text of a row's prompt, under the built-in tokenizer.
fn prompt_text(fields: Value, settings: Value, text: TextPrompt) -> Result<String> {
    let (tokenizer, row) = (Tokenizer::byte_level(), row(&fields));
    let prompt =
        prompter(&tokenizer, &row, &settings, text)?.prompt(row.fields, &|it| Ok(it.into()));
    tokenizer.decode(&prompt?.input_ids)
}

/// An example's tokens before its last reply, and up to that reply's stop token.
fn as_trained(example: &Example, tokenizer: &Tokenizer) -> [Prompt; 2] {
    let mask = &example.loss_mask;
    let last = mask.iter().rposition(|&has_loss| has_loss).unwrap();
    let start = mask[..last].iter().rposition(|&it| !it).unwrap() + 1;
    let mut reply = example.input_ids[start..].iter();
    let stop = reply.position(|id| tokenizer.stop_tokens().contains(id));
    [start, start + stop.unwrap() + 1].map(|length| example.prompt(length))
}

#[test]
fn a_prompt_and_a_choice_have_the_tokens_of_training_with_or_without_the_label() {
    let [chat, plain] = [Tokenizer::byte_level(), Tokenizer::bytes()];
    let tool = json!({"type": "function", "function": {"name": "look", "parameters": {}}});
    let columns = |columns: Value| json!({"dataset_columns": columns});
    let by_turn = || json!({"assistant_only_loss": true, "drop_unwritten_tools": true});
    let cases = [
        (
            (&chat, TextPrompt::UserTurn),
            json!({"id": 7, "text": "It </turn> broke", "label": "bug"}),
            columns(json!({"instruction": "text", "output": "label", "system": "{{ 'Sort.' }}"})),
        ),
        (
            (&chat, TextPrompt::Unchanged),
            json!({"Ticket": "It broke", "label": "bug"}),
            columns(
                json!({"prompt": "Ticket: {{ ticket }}\nKind:", "completion": " {{ label }}."}),
            ),
        ),
        (
            (&chat, TextPrompt::Unchanged),
            json!({"prompt": "It broke: ", "completion": "bug"}),
            json!({}),
        ),
        (
            (&chat, TextPrompt::UserTurn),
            json!({"instruction": "Sort.", "prompt": "unread", "output": "bug", "history": [["a", "b"]]}),
            json!({}),
        ),
        (
            (&plain, TextPrompt::Alpaca),
            json!({"system": "Be brief.", "instruction": "Sort.", "input": "It broke", "output": "bug"}),
            json!({}),
        ),
        (
            (&chat, TextPrompt::UserTurn),
            json!({"system": "Sort.", "tools": [tool], "messages": exchange(&["a", "b", "c", "bug"])}),
            by_turn(),
        ),
        (
            (&chat, TextPrompt::UserTurn),
            json!({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "bug"}]}),
            by_turn(),
        ),
        (
            (&chat, TextPrompt::UserTurn),
            json!({"prompt": exchange(&["a"]), "completion": [{"role": "assistant", "content": "bug"}]}),
            json!({}),
        ),
    ];
    for ((tokenizer, text), labelled, settings) in cases {
        let data = prepare_with(tokenizer, json!([labelled]), settings.clone()).unwrap();
        let example = data.train.examples().next().unwrap().unwrap();
        let [prompt, answered] = as_trained(&example, tokenizer);
        let mut unlabelled = row(&labelled);
        for (name, value) in &mut unlabelled.fields {
            if ["messages", "conversations"].contains(&name.as_str()) {
                value.as_array_mut().unwrap().pop();
            }
        }
        (unlabelled.fields).retain(|name, _| !["label", "completion", "output"].contains(&&**name));
        for row in [row(&labelled), unlabelled] {
            let prompter = prompter(tokenizer, &row, &settings, text).unwrap();
            let locate = &|path: &Path| Ok(path.into());
            let (choices, length) =
                (prompter.answered(&row.fields, &["bug".into()], locate)).unwrap();
            assert_eq!(
                (&choices[0], length),
                (&answered, prompt.input_ids.len()),
                "{row:?}"
            );
            assert_eq!(
                prompter.prompt(row.fields, locate).unwrap(),
                prompt,
                "{labelled}"
            );
        }
    }
}

#[test]
fn a_row_with_images_has_the_tokens_and_pixels_of_training() {
    let cases = [
        ("paligemma2", "captions", TextPrompt::Unchanged),
        ("gemma3", "captions", TextPrompt::UserTurn),
        ("gemma3", "picture_chats", TextPrompt::UserTurn),
        ("idefics3", "small_image_chats", TextPrompt::UserTurn),
        ("qwen3_vl", "small_image_chats", TextPrompt::UserTurn),
    ];
    for (model, rows, text) in cases {
        let tokenizer = load(&fixture("../models").join(model), None, None).unwrap();
        let file = fixture(&format!("../models/data/{rows}/test.jsonl"));
        let config = config(&json!({"dataset_name": file}).to_string()).unwrap();
        let data = Data::prepare(&config, &tokenizer, LIMITS).unwrap();
        let source = DataSource::resolve(&SourceSpec::new(file.to_str().unwrap(), "train"));
        let chunk = source.unwrap().chunks().next().unwrap().unwrap();
        let locate = &|path: &Path| chunk.locate(path);
        assert!(chunk.row_count() > 1);
        for (row, example) in chunk.rows().zip(data.train.examples()) {
            let (row, [prompt, answered]) =
                (row.unwrap(), as_trained(&example.unwrap(), &tokenizer));
            let prompter = prompter(&tokenizer, &row, &json!({}), text).unwrap();
            let reply = &answered.input_ids[prompt.input_ids.len()..answered.input_ids.len() - 1];
            let reply = [tokenizer.decode(reply).unwrap()];
            let (choices, _) = prompter.answered(&row.fields, &reply, locate).unwrap();
            assert_eq!(choices, [answered], "{model}");
            assert_eq!(
                prompter.prompt(row.fields, locate).unwrap(),
                prompt,
                "{model}"
            );
        }
    }
}

#[test]
fn an_answer_inside_a_text_or_among_tokens_is_left_out() {
    let start = "<turn>user\nHi</turn>\n<turn>assistant\n";
    let rendered = json!({"text": format!("{start}Hello</turn>\n")});
    let text = prompt_text(rendered, json!({}), TextPrompt::UserTurn).unwrap();
    assert!(
        text.ends_with(start) && text.matches("user").count() == 1,
        "{text}"
    );

    let alpaca =
        json!({"instruction": "unread", "text": "### Instruction:\nHi\n\n### Response:\nHello"});
    let text = prompt_text(alpaca, json!({}), TextPrompt::Alpaca).unwrap();
    assert!(
        text.ends_with("### Instruction:\nHi\n\n### Response:\n"),
        "{text}"
    );

    let ids = Tokenizer::byte_level().encode("abc").unwrap();
    let tokens = json!({"input_ids": ids, "labels": [-100, -100, ids[2]]});
    assert_eq!(
        prompt_text(tokens, json!({}), TextPrompt::Unchanged).unwrap(),
        "ab"
    );
}

#[test]
fn rows_that_lack_the_runs_columns_are_refused_unless_their_prompt_is_plain() {
    let template =
        || json!({"dataset_columns": {"prompt": "Q: {{ ticket }}", "completion": "label"}});
    let renamed = json!({"dataset_columns": {"prompt": "ticket", "completion": "label"}});
    let text = |row, settings| prompt_text(row, settings, TextPrompt::Unchanged);
    assert!(
        text(json!({"text": "a line"}), template())
            .unwrap()
            .ends_with("Q: a line")
    );
    assert!(
        text(json!({"prompt": "given"}), renamed)
            .unwrap()
            .ends_with("given")
    );
    assert_fails(
        text(json!({"prompt": "a"}), template()),
        &["`ticket`", "dataset_columns"],
    );
    assert_fails(
        text(json!({"body": "a"}), json!({})),
        &["`body`", "dataset_columns"],
    );
    assert_fails(
        text(json!({"prompt": null, "text": "a"}), json!({})),
        &["`prompt` is null"],
    );
}

#[test]
fn a_pair_is_prompted_with_what_its_answers_start_with() {
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let prompt = [turn("system", "Be brief."), turn("user", "Why?")];
    let [good, bad] =
        ["Because.", "No."].map(|it| json!([prompt[0], prompt[1], turn("assistant", it)]));
    let chat = |row, settings| prompt_text(row, settings, TextPrompt::UserTurn).unwrap();
    let expected = chat(json!({"prompt": prompt}), json!({}));
    assert!(expected.contains("Be brief."));
    let renamed = json!({"dataset_columns": {"chosen": "good", "rejected": "bad"}});
    for (row, settings) in [
        (json!({"chosen": good, "rejected": bad}), json!({})),
        (
            json!({"prompt": "Why?", "chosen": good, "rejected": bad}),
            json!({}),
        ),
        (json!({"good": good, "bad": bad}), renamed),
    ] {
        assert_eq!(chat(row, settings), expected);
    }

    let plain = |row| prompt_text(row, json!({}), TextPrompt::Unchanged);
    let pair = json!({"chosen": "The sky is blue.", "rejected": "The sky is green."});
    assert_eq!(
        plain(pair).unwrap(),
        plain(json!({"prompt": "The sky is"})).unwrap()
    );
    let unrelated = plain(json!({"chosen": "Blue.", "rejected": "Green."}));
    assert_fails(unrelated, &["cannot tell what the prompt is"]);
}
