//! A classifier's labels, as people save them.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::images::{examples, model};
use super::*;
use crate::ProblemType::{MultiLabel, Regression, SingleLabel};
use crate::source::{Origin, Row};
use crate::{Label, LabelMap, ProblemType, ScoringPrompter};

/// A CSV file with these cells in its label column.
fn sheet(cells: &[&str]) -> String {
    let row = |(at, cell): (usize, &&str)| format!("text {at},\"{}\"\n", cell.replace('"', "\"\""));
    String::from("Text,Label\n") + &String::from_iter(cells.iter().enumerate().map(row))
}

fn classify(tokenizer: &Tokenizer, files: &[(&str, String)], mut settings: Value) -> Result<Data> {
    (settings["trainer"], settings["dataset_name"]) = ("classify".into(), "DIR".into());
    prepare_files(tokenizer, files, &settings)
}

fn of_cells(cells: &[&str], problem: Option<ProblemType>) -> Result<Data> {
    let files = [("train.csv", sheet(cells))];
    classify(&BYTE_LEVEL, &files, json!({"problem_type": problem}))
}

/// The label map and the labels, as in `a b: 0 1 0`.
fn summary(data: &Data) -> String {
    let labels = data
        .train
        .examples()
        .map(|example| match example.unwrap().label {
            Label::Class(class) => class.to_string(),
            Label::Values(values) => Vec::from_iter(values.iter().map(f32::to_string)).join("/"),
            other => panic!("{other:?}"),
        });
    let names = &data.labels.as_ref().unwrap().names;
    format!("{}: {}", names.join(" "), Vec::from_iter(labels).join(" "))
}

#[test]
fn labels_in_a_sheet_give_the_clean_result() {
    let inferred: [(&[&str], _, _); 17] = [
        (
            &["Café", "cafe\u{301}", "Café.", "Ｃａｆé", "Café", "tea"],
            SingleLabel,
            "Café tea: 0 0 0 0 0 1",
        ),
        (
            &["spam", " Ham ", "ham", "HAM", "ham"],
            SingleLabel,
            "ham spam: 1 0 0 0 0",
        ),
        (
            &["10", "2.0", " 2", "-1.00E+00", "10,0"],
            SingleLabel,
            "-1 2 10: 2 1 1 0 2",
        ),
        (
            &["TRUE", "False", "true", "1"],
            SingleLabel,
            "false true: 1 0 1 1",
        ),
        (
            &["Food, drink", "Travel"],
            SingleLabel,
            "Food, drink Travel: 0 1",
        ),
        (&["[spam]", "[ham]"], SingleLabel, "[ham] [spam]: 1 0"),
        (
            &["0.5", "2", "-1e-2", "1.234"],
            Regression,
            "LABEL_0: 0.5 2 -0.01 1.234",
        ),
        (
            &["0,05", "1,234", "1.000,5"],
            Regression,
            "LABEL_0: 0.05 1.234 1000.5",
        ),
        (
            &["1,234.5", "−2", "1 000"],
            Regression,
            "LABEL_0: 1234.5 -2 1000",
        ),
        (
            &["[0.5, 2]", "[1. 3.]"],
            Regression,
            "LABEL_0 LABEL_1: 0.5/2 1/3",
        ),
        (
            &[r#"{"x": 2, "y": 0}"#, r#"{"y": 1, "x": 0}"#],
            Regression,
            "x y: 2/0 0/1",
        ),
        (
            &[r#"["b", "A"]"#, "[]", "['a']", "a"],
            MultiLabel,
            "a b: 1/1 0/0 1/0 1/0",
        ),
        (
            &["['a' \"b's\"]", "[a, c]"],
            MultiLabel,
            "a b's c: 1/1/0 1/0/1",
        ),
        (&["[0, 7]", "[1]"], MultiLabel, "0 1 7: 1/0/1 0/1/0"),
        (
            &["[0, 1, 1]", "[1.0 0.0 0.0]"],
            MultiLabel,
            "LABEL_0 LABEL_1 LABEL_2: 0/1/1 1/0/0",
        ),
        (
            &["[True, False]", "[False, False]"],
            MultiLabel,
            "LABEL_0 LABEL_1: 1/0 0/0",
        ),
        (
            &[r#"{"x": true, "y": 0}"#, r#"{"x": 0, "y": 1}"#],
            MultiLabel,
            "x y: 1/0 0/1",
        ),
    ];
    let given: [(&[&str], _, _); 8] = [
        (
            &["a, b", "", "B,a ", "b"],
            MultiLabel,
            "a b: 1/1 0/0 1/1 0/1",
        ),
        (
            &["x, y; z", "z|w", "x, y"],
            MultiLabel,
            "w x, y z: 0/1/1 1/0/1 0/1/0",
        ),
        (&["1,2", "2"], MultiLabel, "1 2: 1/1 0/1"),
        (
            &["[0.5, 1]", "[0, 0]"],
            MultiLabel,
            "LABEL_0 LABEL_1: 0.5/1 0/0",
        ),
        (&["1,2", "2"], Regression, "LABEL_0: 1.2 2"),
        (&["1", "5"], Regression, "LABEL_0: 1 5"),
        (&["a;b", "1", "3+"], SingleLabel, "1 3+ a;b: 2 0 1"),
        (&["[0, 1]", "[1, 0]"], SingleLabel, "LABEL_0 LABEL_1: 1 0"),
    ];
    for (cases, is_given) in [(&inferred[..], false), (&given, true)] {
        for &(cells, problem, expected) in cases {
            let data = of_cells(cells, is_given.then_some(problem)).expect(expected);
            assert_eq!(summary(&data), expected);
            assert_eq!(data.labels.unwrap().problem_type, problem, "{cells:?}");
        }
    }
}

#[test]
fn ambiguous_and_faulty_labels_are_named_with_their_row() {
    let cases: [(&[&str], _, _); 16] = [
        (&["a", "a, b"], None, "one class or several"),
        (&["a", "b;c"], None, "one class or several"),
        (&["1", "1,2"], None, "decimal comma or a list"),
        (&["0.5", "1,234"], None, "may be 1.234 or 1234"),
        (&["0,5", "1.234"], Some(Regression), "may be 1.234 or 1234"),
        (&["1", "n/a", "0"], None, "is a word"),
        (&["0", "-100", "1"], None, "a row that has none"),
        (&["0", "-1", "1", "2"], None, "a row that has none"),
        (&["a", " ", "b"], None, "blank"),
        (&["a", "NaN", "b"], None, "missing value"),
        (&["1", "high", "2"], Some(Regression), "needs a number"),
        (&["1.5", "1e60", "2"], None, "too large"),
        (&["[0.5, 1]", "[0.5]", "[1, 2]"], None, "1 values"),
        (
            &["a", "['a', 'b']", "b"],
            Some(SingleLabel),
            "exactly one class",
        ),
        (
            &[r#"{"x": 1, "y": 0}"#, r#"{"x": 2, "y": 0}"#],
            Some(MultiLabel),
            "between 0 and 1",
        ),
        (&["a", &"long ".repeat(300)], None, "the limit is 1000"),
    ];
    for (cells, problem, cause) in cases {
        assert_fails(of_cells(cells, problem), &["train.csv:3", cause]);
    }
    assert_fails(
        of_cells(&["a", " A"], None),
        &["train.csv:2", "one class only"],
    );
    assert_fails(of_cells(&["0.5", "0.50"], None), &["the same value"]);
    assert_fails(of_cells(&["[]", "[]"], None), &["no row has a label"]);
    let prices = Vec::from_iter((0..90).map(|row| (row % 30 * 100).to_string()));
    let prices = Vec::from_iter(prices.iter().map(String::as_str));
    assert_fails(
        of_cells(&prices, None),
        &["30 different labels", "problem_type=regression"],
    );
}

#[test]
fn columns_of_flags_are_one_label_each() {
    let files = [(
        "train.csv",
        "Comment;Rude;Off topic\na;1;\nb;;TRUE\n".to_owned(),
    )];
    let mut settings = json!({"dataset_columns": {"text": "comment", "label": "Rude, Off topic"}});
    let read = |settings| classify(&BYTE_LEVEL, &files, settings);
    assert_fails(read(settings.clone()), &["`Off topic`", "blank"]);
    settings["problem_type"] = "multi_label_classification".into();
    assert_eq!(summary(&read(settings).unwrap()), "Rude Off topic: 1/0 0/1");
}

#[test]
fn class_label_columns_keep_their_names_and_order() {
    let read = |name: &str, skips: bool| {
        let settings = json!({
            "trainer": "classify", "dataset_name": fixture(name), "skip_bad_rows": skips,
            "dataset_columns": {"label": "kind"},
        });
        Data::prepare(&config(&settings.to_string())?, &BYTE_LEVEL, LIMITS)
    };
    assert_fails(
        read("class-label.parquet", false),
        &["class-label.parquet:4", "is -1"],
    );
    assert_eq!(
        summary(&read("class-label.parquet", true).unwrap()),
        "otter heron eel: 1 0 1"
    );
    let lists = read("class-labels.parquet", false).unwrap();
    assert_eq!(summary(&lists), "otter heron eel: 1/0/1 0/0/0 0/1/0 1/0/0");
}

#[test]
fn an_evaluation_label_that_training_lacks_is_refused_or_skipped() {
    let test = "text,label\n\"two\nlines\",A\nx,c\n".to_owned();
    let files = [("train.csv", sheet(&["a", "b"])), ("test.csv", test)];
    let read = |skips| {
        let settings = json!({"evaluates": true, "skip_bad_rows": skips});
        classify(&BYTE_LEVEL, &files, settings)
    };
    assert_fails(
        read(false),
        &[
            "test.csv:4 (spreadsheet row 3)",
            "`c` is in no training row",
        ],
    );
    let eval = read(true).unwrap().eval.unwrap();
    assert_eq!(
        (eval.counts().skipped.rows, &eval.counts().classes[..]),
        (1, &[1, 0][..])
    );
}

#[test]
fn a_classifier_keeps_its_label_map() {
    let saved = LabelMap {
        names: ["spam", "Ham", "other"].map(String::from).into(),
        problem_type: SingleLabel,
    };
    let tokenizer = Tokenizer::byte_level().for_score_head(Some(saved), None);
    let read =
        |cells: &[&str], settings| classify(&tokenizer, &[("train.csv", sheet(cells))], settings);
    for cells in [["ham", "spam"], ["1", "0.0"]] {
        assert_eq!(
            summary(&read(&cells, json!({})).unwrap()),
            "spam Ham other: 1 0"
        );
    }
    assert_fails(
        read(&["ham", "eggs"], json!({})),
        &["train.csv:3", "not one of the classifier's"],
    );
    assert_fails(
        read(&["1", "2"], json!({"problem_type": "regression"})),
        &["problem_type"],
    );
}

#[test]
fn any_spelling_order_and_split_of_random_labels_gives_one_map() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let names = ["billing", "Größe", "late delivery", "other", "refund"];
    for seed in 0..40 {
        // The last two classes have one row each, which must not be held out.
        let mut classes = Vec::from_iter((0..30).map(|row| row % 3).chain([3, 4]));
        classes.shuffle(&mut random);
        let is_numeric = seed % 2 == 0;
        let cells = Vec::from_iter(classes.iter().map(|&class| {
            let spellings = match is_numeric {
                true => ["", ".0", ",0", ".00"].map(|zero| format!("{class}{zero}")),
                false => [
                    str::to_owned,
                    str::to_lowercase,
                    |it: &str| it.replace(' ', "\u{a0} "),
                    |it: &str| it.replace('l', "L"),
                ]
                .map(|spell| spell(names[class])),
            };
            let space = " ".repeat(random.random_range(0..3));
            format!("{space}{}{space}", spellings.choose(&mut random).unwrap())
        }));
        let files = [(
            "train.csv",
            sheet(&Vec::from_iter(cells.iter().map(String::as_str))),
        )];
        let settings = json!({"evaluates": true, "test_split_size": 0.5, "seed": seed});
        let data = classify(&BYTE_LEVEL, &files, settings).unwrap();
        let eval = data.eval.unwrap();
        assert_eq!((data.train.rows(), eval.rows()), (16, 16));
        assert!(data.train.counts().classes.iter().all(|&rows| rows > 0));
        for example in data
            .train
            .examples()
            .chain(eval.examples())
            .map(Result::unwrap)
        {
            let class = classes[example.origin.line as usize - 2];
            assert_eq!(example.label, Label::Class(class as u32), "{cells:?}");
        }
    }
}

#[test]
fn random_cells_give_valid_labels_or_an_error_with_a_row() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let pieces = [
        "0", "1", "234", ",", ".", ";", " ", "[", "]", "'", "\"", "é", "-", "e", "true", "{}",
    ];
    let mut accepted = 0;
    for round in 0..400 {
        let cells = [(); 3].map(|()| {
            let length = random.random_range(1..5);
            String::from_iter((0..length).map(|_| *pieces.choose(&mut random).unwrap()))
        });
        let problem = [None, Some(SingleLabel), Some(MultiLabel), Some(Regression)][round % 4];
        match of_cells(&cells.each_ref().map(String::as_str), problem) {
            Err(error) => assert!(
                format!("{error:#}").contains("train.csv:"),
                "{cells:?}: {error:#}"
            ),
            Ok(data) => {
                let count = data.labels.unwrap().names.len();
                for example in data.train.examples() {
                    accepted += 1;
                    match example.unwrap().label {
                        Label::Class(class) => assert!((class as usize) < count),
                        Label::Values(it) => {
                            assert!(it.len() == count && it.iter().all(|it| it.is_finite()))
                        }
                        other => panic!("{other:?}"),
                    }
                }
            }
        }
    }
    assert!(accepted > 100);
}

#[test]
fn rows_to_score_are_mapped_and_laid_out_as_in_training() {
    let tokenizer = model("gemma3");
    let image = image_fixture("wide.png");
    let template = json!({"text": "Ticket: {{ body }}", "label": "kind"});
    for (row, columns, scored) in [
        (
            json!({"body": "Why?"}),
            template.clone(),
            json!({"Body": "Why?"}),
        ),
        (json!({"body": "Why?"}), template, json!({"text": "Why?"})),
        (
            json!({"body": "Why?"}),
            json!({"text": "body", "label": "kind"}),
            json!({"id": 1, "text": "Why?"}),
        ),
        (
            json!({"image": image}),
            json!({"label": "kind"}),
            json!({"image": image}),
        ),
        (
            json!({"image": image, "text": "Why?"}),
            json!({"label": "kind"}),
            json!({"image": image, "text": "Why?"}),
        ),
    ] {
        let rows = ["a", "b"].map(|kind| {
            let mut row = row.clone();
            row["kind"] = kind.into();
            row
        });
        let mut settings = json!({"trainer": "classify", "dataset_columns": columns});
        let trained = examples(&tokenizer, rows.into(), settings.clone())
            .unwrap()
            .remove(0);
        assert_eq!(
            trained.images.len(),
            usize::from(row.get("image").is_some())
        );
        settings["dataset_name"] = "rows".into();
        let first = Row {
            fields: scored.as_object().unwrap().clone(),
            origin: Origin::new("rows".into(), 1),
        };
        let config = config(&settings.to_string()).unwrap();
        let prompter = ScoringPrompter::new(&first, &config, &tokenizer, LIMITS.context).unwrap();
        let input = prompter
            .inputs(first.fields, &|path| Ok(path.into()))
            .unwrap()
            .remove(0);
        assert!(
            input.prompt == trained.prompt(trained.input_ids.len()),
            "{scored}"
        );
        assert!(trained.loss_mask[input.pooled]);
    }
}

#[test]
fn a_pair_of_texts_keeps_the_special_tokens_of_the_tokenizers_template() {
    use tokenizers::processors::template::TemplateProcessing;

    let folder = TempDir::new().unwrap();
    BYTE_LEVEL.save(folder.path()).unwrap();
    let mut inner: tokenizers::Tokenizer = BYTE_LEVEL.as_ref().clone();
    let mut template = TemplateProcessing::builder();
    template
        .try_single("B $A")
        .unwrap()
        .try_pair("B $A E B $B E")
        .unwrap();
    let template = template.special_tokens(vec![("B", 2), ("E", 1)]).build();
    inner.with_post_processor(Some(template.unwrap()));
    inner
        .save(folder.path().join("tokenizer.json"), false)
        .unwrap();
    let rows = json!([{"premise": "abcdef", "hypothesis": "gh", "label": 0}, {"premise": "a", "hypothesis": "b", "label": 1}]);
    let tokenizer = load(folder.path(), None, None).unwrap();
    let data = prepare_with(
        &tokenizer,
        rows,
        json!({"trainer": "classify", "max_length": 9}),
    )
    .unwrap();
    let example = data.train.examples().next().unwrap().unwrap();
    assert_eq!(
        example.input_ids,
        inner.encode(("abc", "gh"), true).unwrap().get_ids()
    );
}
