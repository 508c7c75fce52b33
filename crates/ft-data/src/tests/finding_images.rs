//! Where a row's images are found, and what is said when they are faulty or would be left out.

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, RecordBatch, StringArray, StructArray};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::images::{examples, model, pixels, prepare_folder, question};
use super::*;

#[test]
fn an_image_is_the_same_however_it_is_stored() {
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
fn a_faulty_image_is_named_with_its_row_before_any_batch() {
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
            ["embedded image", "cut short"],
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
fn images_are_never_left_out_unasked() {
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
fn images_are_found_under_either_name_and_never_passed_over_as_addresses() {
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
fn an_image_is_noticed_in_any_row_and_a_null_is_none() {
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

#[test]
fn a_second_column_of_images_is_refused_unless_it_only_names_the_first() {
    let rows =
        |other| json!([{"image": "wide.png", "after": other, "prompt": "a", "completion": "b"}]);
    let read = |other, settings| examples(&model("gemma3"), rows(other), settings);
    assert_fails(
        read("wide.jpg", json!({})),
        &["`image` and `after`", "image: image"],
    );
    read("wide.jpg", json!({"dataset_columns": {"image": "image"}})).unwrap();
    read("originals/wide.png", json!({})).unwrap();
    read("https://example.com/1.jpg", json!({})).unwrap();
}
