//! Rows with pictures: against the processors and TRL's collator, in every shape, and when faulty.

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, RecordBatch, StringArray, StructArray};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::data::{IGNORED_LABEL, Message, Position};

fn model(name: &str) -> Tokenizer {
    load(&image_fixture(name), None, None).unwrap()
}

/// A folder with some pictures and a file of rows, prepared under `settings`.
fn prepare_folder(
    tokenizer: &Tokenizer,
    name: &str,
    rows: &[u8],
    mut settings: Value,
) -> Result<Vec<Example>> {
    let folder = TempDir::new()?;
    let file = folder.path().join(name);
    fs::create_dir_all(file.parent().unwrap())?;
    for picture in ["wide.png", "wide.jpg", "wide.webp"] {
        fs::copy(image_fixture(picture), file.with_file_name(picture))?;
    }
    fs::write(&file, rows)?;
    settings["model_name_or_path"] = "unused".into();
    settings["dataset_name"] = json!(folder.path());
    let settings = Sources::new()
        .yaml("test", &settings.to_string())?
        .resolve()?;
    let data = Data::prepare(&settings, tokenizer, LIMITS)?;
    let first = data.train.batches(100, Position::default()).next();
    let mut examples = first.unwrap()?.examples;
    examples.sort_by_key(|example| example.origin.line);
    Ok(examples)
}

fn examples(tokenizer: &Tokenizer, rows: Value, settings: Value) -> Result<Vec<Example>> {
    prepare_folder(tokenizer, "rows.jsonl", lines(&rows).as_bytes(), settings)
}

fn pixels(tokenizer: &Tokenizer, name: &str) -> Arc<[f32]> {
    let processor = tokenizer.processor().unwrap().unwrap();
    processor
        .pixels(&fs::read(image_fixture(name)).unwrap())
        .unwrap()
}

fn question(image: impl Into<Value>) -> Value {
    json!({"image": image.into(), "question": "Why?", "multiple_choice_answer": "no"})
}

#[test]
fn tokens_labels_and_masks_are_the_processors() {
    let cases = fs::read_to_string(image_fixture("cases.jsonl")).unwrap();
    for case in cases
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
    {
        let (tokenizer, row) = (model(case["model"].as_str().unwrap()), &case["row"]);
        let example = &examples(&tokenizer, json!([row]), case["settings"].clone()).unwrap()[0];
        let each = |key: &str, test: fn(&Value) -> bool| {
            Vec::from_iter(case[key].as_array().unwrap().iter().map(test))
        };
        assert_eq!(json!(example.input_ids), case["input_ids"], "{row}");
        assert_eq!(
            example.supervised,
            each("labels", |label| label != IGNORED_LABEL),
            "{row}"
        );

        let both_ways = (0..example.input_ids.len())
            .map(|at| example.bidirectional.iter().any(|run| run.contains(&at)));
        let expected = match case["model"] == "paligemma" {
            true => each("token_type_ids", |kind| kind == 0),
            false => each("token_type_ids", |kind| kind == 1),
        };
        assert_eq!(Vec::from_iter(both_ways), expected, "{row}");

        let names = row["images"]
            .as_array()
            .cloned()
            .unwrap_or(vec![json!("wide.png")]);
        let placeholder = tokenizer.processor().unwrap().unwrap().image_token();
        assert_eq!(example.images.len(), names.len());
        for (image, name) in example.images.iter().zip(names) {
            assert_eq!(example.input_ids[image.tokens.clone()], [placeholder; 4]);
            assert_eq!(image.pixels, pixels(&tokenizer, name.as_str().unwrap()));
        }
    }
}

#[test]
fn a_prompt_for_generation_is_the_start_of_its_training_example() {
    let files = vec![image_fixture("wide.png"), image_fixture("wide.jpg")];
    let row = json!([{"images": files, "prompt": "Why?", "completion": "no"}]);
    for tokenizer in ["paligemma", "gemma3"].map(model) {
        let example = &examples(&tokenizer, row.clone(), json!({})).unwrap()[0];
        let prompt = match tokenizer.prompts_are_chats() {
            true => tokenizer.chat_prompt_about(&[(Message::new("user", "Why?"), files.clone())]),
            false => tokenizer.text_prompt_about("Why?", &files),
        };
        let length = example.supervised.iter().position(|&learnt| learnt);
        assert_eq!(prompt.unwrap(), example.prompt(length.unwrap()));
    }
    assert_fails(
        model("paligemma").text_prompt_about("Why?", &[]),
        &["an image with every prompt"],
    );
    assert_fails(
        Tokenizer::byte_level().text_prompt_about("Why?", &files),
        &["reads no images"],
    );
}

#[test]
fn a_picture_is_the_same_however_it_is_stored() {
    let (tokenizer, file) = (
        model("paligemma"),
        fs::read(image_fixture("wide.jpg")).unwrap(),
    );
    let text = |text| Arc::new(StringArray::from(vec![text])) as ArrayRef;
    let bytes = Arc::new(BinaryArray::from(vec![&file[..]])) as ArrayRef;
    let with_path =
        StructArray::try_from(vec![("bytes", bytes.clone()), ("path", text("wide.png"))]);
    let mut stored = Vec::new();
    for image in [bytes, Arc::new(with_path.unwrap())] {
        let columns = [
            ("image", image),
            ("question", text("Why?")),
            ("multiple_choice_answer", text("no")),
        ];
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let mut parquet =
            parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        parquet.write(&batch).unwrap();
        stored.push((
            "data/validation-00000-of-00001.parquet",
            parquet.into_inner().unwrap(),
        ));
        let mut arrow =
            arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
        arrow.write(&batch).unwrap();
        stored.push(("rows.arrow", arrow.into_inner().unwrap()));
    }
    let uri = format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(&file));
    let in_chat = |part: Value| {
        let request = json!([part, {"type": "text", "text": "answer en Why?"}]);
        json!({"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": "no"}]})
    };
    for row in [
        question("wide.jpg"),
        question(json!(image_fixture("wide.jpg"))),
        question(json!({"bytes": null, "path": "./wide.jpg"})),
        question(uri.clone()),
        in_chat(json!({"type": "image", "image": "wide.jpg"})),
        in_chat(json!({"type": "image_url", "image_url": {"url": uri}})),
    ] {
        stored.push(("deep/rows.jsonl", row.to_string().into()));
    }
    let listed =
        json!({"file_name": "wide.jpg", "question": "Why?", "answers": ["no", "so", "so", "no"]});
    stored.push(("train/metadata.jsonl", listed.to_string().into()));
    stored.push((
        "metadata.csv",
        "File Name;Question;Answer\r\n.\\wide.jpg ;Why?;no\r\n".into(),
    ));

    let expected = &examples(&tokenizer, json!([question("wide.jpg")]), json!({})).unwrap()[0];
    assert_eq!(expected.images[0].pixels, pixels(&tokenizer, "wide.jpg"));
    let whole = |example: &Example| example.prompt(example.input_ids.len());
    for (name, rows) in stored {
        let read = prepare_folder(&tokenizer, name, &rows, json!({})).expect(name);
        assert_eq!(whole(&read[0]), whole(expected), "{name}");
    }
}

#[test]
fn a_question_keeps_all_its_answers() {
    let mut row = question("wide.png");
    row["answers"] = json!([{"answer": "yes"}, {"answer": 2}]);
    let read = examples(
        &model("gemma3"),
        json!([row, question("wide.png")]),
        json!({}),
    )
    .unwrap();
    assert_eq!(read[0].answers, ["yes", "2"]);
    assert_eq!(read[1].answers, ["no"]);
    assert_eq!(read[0].input_ids, read[1].input_ids);
}

#[test]
fn a_faulty_picture_is_named_with_its_row_before_any_batch() {
    let cut = fs::read(image_fixture("wide.jpg")).unwrap();
    for (image, words) in [
        (json!("gone.png"), ["gone.png", "No such file"]),
        (
            json!("rows.jsonl"),
            ["the image", "not a JPEG, PNG or WebP"],
        ),
        (json!("."), ["the image", "not a file"]),
        (
            json!(BASE64_STANDARD.encode(&cut[..900])),
            ["in this row", "cut short"],
        ),
        (
            json!("https://example.invalid/a.png"),
            ["`image`", "URLs are not read"],
        ),
        (json!(null), ["`image`", "null"]),
        (json!([]), ["`image`", "no image"]),
    ] {
        let rows = json!([question(json!(image_fixture("wide.png"))), question(image)]);
        let prepared = prepare_with(&model("gemma3"), rows, json!({}));
        assert_fails(prepared, &["rows.jsonl:2", words[0], words[1]]);
    }
}

#[test]
fn pictures_are_never_left_out_unasked() {
    let chat = exchange(&["Why?", "no"]);
    let [text, paligemma, gemma3] = [Tokenizer::byte_level(), model("paligemma"), model("gemma3")];
    let bare = json!([{"role": "user", "content": [{"type": "image"}]}]);
    for (tokenizer, rows, words) in [
        (&text, json!([question("wide.png")]), "the model reads none"),
        (
            &text,
            json!([{"file_name": "wide.png", "text": "a"}]),
            "`file_name`",
        ),
        (
            &text,
            json!([{"messages": chat}, {"messages": chat, "images": ["wide.png"]}]),
            ":2: the row has an image",
        ),
        (&paligemma, json!([{"text": "a"}]), "this row has none"),
        (
            &paligemma,
            json!([{"image": "wide.png", "messages": exchange(&["a", "b", "c", "d"])}]),
            "one answer",
        ),
        (
            &paligemma,
            json!([{"image": "wide.png", "input_ids": [1, 2]}]),
            "cannot have images",
        ),
        (
            &gemma3,
            json!([{"photo": "wide.png", "text": "a"}]),
            "image: photo",
        ),
        (
            &gemma3,
            json!([{"images": ["wide.png", "wide.png"], "messages": bare}]),
            "2 images",
        ),
        (
            &gemma3,
            json!([{"messages": exchange(&["<start_of_image>", "b"])}]),
            "0 images",
        ),
    ] {
        assert_fails(examples(tokenizer, rows, json!({})), &[words]);
    }
    let count = |tokenizer, row, columns| {
        let read = examples(tokenizer, json!([row]), json!({"dataset_columns": columns}));
        read.unwrap()[0].images.len()
    };
    let text_columns = json!({"prompt": "question", "completion": "multiple_choice_answer"});
    assert_eq!(count(&text, question("wide.png"), text_columns.clone()), 0);
    assert_eq!(count(&gemma3, question("wide.png"), text_columns), 1);
    assert_eq!(
        count(
            &gemma3,
            json!({"photo": "wide.png", "text": "a"}),
            json!({"image": "photo"})
        ),
        1
    );
    assert_eq!(
        count(
            &gemma3,
            json!({"file_name": "main.rs", "text": "a"}),
            json!({})
        ),
        0
    );
}

#[test]
fn settings_that_would_spoil_an_image_are_refused() {
    for (key, value) in [
        ("packing_strategy", "wrapped"),
        ("packing_strategy", "bfd_split"),
        ("truncation_mode", "keep_end"),
        ("completion_only_loss", "false"),
    ] {
        let settings = json!({"packing": true, key: value});
        assert_fails(
            examples(&model("paligemma"), json!([question("wide.png")]), settings),
            &[key],
        );
    }
}

#[test]
fn a_cut_keeps_an_image_whole_or_not_at_all() {
    let tokenizer = model("gemma3");
    let rows = json!([{"images": ["wide.png", "wide.jpg"], "text": "a<start_of_image>b<start_of_image>c"}]);
    let whole = examples(&tokenizer, rows.clone(), json!({}))
        .unwrap()
        .remove(0);
    for length in 2..whole.input_ids.len() {
        let inside = whole
            .images
            .iter()
            .find(|image| image.tokens.contains(&length));
        let cut = &examples(&tokenizer, rows.clone(), json!({"max_length": length})).unwrap()[0];
        let kept = inside.map_or(length, |image| image.tokens.start);
        assert_eq!(cut.prompt(cut.input_ids.len()), whole.prompt(kept));
    }
}

#[test]
fn packed_examples_keep_their_pictures_and_differ_by_them() {
    let tokenizer = model("paligemma");
    let rows: Value = ["wide.png", "wide.jpg", "wide.png"]
        .map(|name| question(json!(image_fixture(name))))
        .into();
    let plain = prepare_with(&tokenizer, rows.clone(), json!({}))
        .unwrap()
        .train;
    let packed = prepare_with(&tokenizer, rows, json!({"packing": true}))
        .unwrap()
        .train;
    assert_eq!(
        (
            packed.rows(),
            packed.counts().images,
            packed.counts().duplicated
        ),
        (1, 3, 1)
    );
    let row = packed.in_order(1).next().unwrap().unwrap().examples;
    let images = plain.examples().map(|example| example.unwrap().images);
    assert!(images.eq(row.into_iter().map(|example| example.images)));
}

#[test]
fn pictures_are_found_under_either_name_and_never_passed_over_as_addresses() {
    let row = |key: &str, value: Value| json!({key: value, "prompt": "Why?", "completion": "no"});
    let mixed = json!([
        row("image", json!("wide.png")),
        row("images", json!(["wide.png", "wide.jpg"]))
    ]);
    let read = examples(&model("gemma3"), mixed, json!({})).unwrap();
    assert_eq!(
        Vec::from_iter(read.iter().map(|example| example.images.len())),
        [1, 2]
    );
    let remote = json!([row("image_url", json!("https://example.com/a.jpg"))]);
    let error = examples(&model("gemma3"), remote, json!({}))
        .map(drop)
        .unwrap_err();
    assert!(
        format!("{error:#}").contains("seems to hold images"),
        "{error:#}"
    );
}

#[test]
fn llavas_marker_places_a_picture_for_gemma_3() {
    let tokenizer = model("gemma3");
    let ids = |mut row: Value| {
        row["image"] = "wide.png".into();
        examples(&tokenizer, json!([row]), json!({})).map(|mut it| it.remove(0).input_ids)
    };
    let chat = |content: Value| {
        let turns =
            json!([{"role": "user", "content": content}, {"role": "assistant", "content": "no"}]);
        ids(json!({"messages": turns}))
    };
    let last = json!([{"type": "text", "text": "Why?"}, {"type": "image"}]);
    assert_eq!(
        chat("<image>\nWhy?".into()).unwrap(),
        chat("Why?".into()).unwrap()
    );
    assert_eq!(chat("Why?\n<image>".into()).unwrap(), chat(last).unwrap());
    assert_fails(chat("<image> or <image>".into()), &["2 places"]);
    let text = |text| ids(json!({"text": text})).unwrap();
    assert_eq!(text("a <image> b"), text("a <start_of_image> b"));
}

#[test]
fn a_picture_is_noticed_in_any_row_and_a_null_is_none() {
    let later = json!([{"text": "a"}, {"text": "b", "photo": "wide.png"}]);
    assert_fails(
        examples(&model("gemma3"), later, json!({})),
        &["rows.jsonl:2", "`photo` seems to hold images"],
    );
    let blank = json!({"text": "a", "image": null});
    assert_eq!(
        shown(json!([blank]), json!({})),
        shown(json!([{"text": "a"}]), json!({}))
    );
    assert_fails(
        prepare(
            json!([blank, {"text": "b", "image": "wide.png"}]),
            json!({}),
        ),
        &["rows.jsonl:2", "reads no images"],
    );
}
