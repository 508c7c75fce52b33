//! Each format in and out, with the rows' own columns and cells unchanged.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::*;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use serde_json::{Value, json};

use super::{completions, generate, printed, write_rows};
use crate::support::{Sandbox, read_json, read_text};

const SHORT: &str = "llama --max-new-tokens 3";

fn convert(sandbox: &Sandbox, input: &str, output: &str, flags: &str) -> String {
    let line = format!("{SHORT} --input {input} --output {output} {flags}");
    generate(sandbox, &line).succeeds().stderr
}

fn parquet_batch(sandbox: &Sandbox, file: &str) -> RecordBatch {
    let reader = ParquetRecordBatchReader::try_new(File::open(sandbox.path(file)).unwrap(), 100);
    reader.unwrap().next().unwrap().unwrap()
}

#[test]
fn every_output_format_is_read_back_with_the_same_cells_and_answers() {
    let sandbox = Sandbox::offline().with_models();
    let rows = [
        json!({"id": "007", "prompt": "a, \"b\"\n\tc é", "note": null}),
        json!({"id": "-1.50", "prompt": "the otter", "note": "late"}),
    ];
    write_rows(&sandbox, "rows.jsonl", &rows);
    let choices = "--choices no,never";
    let expected = printed(&sandbox, &format!("{SHORT} --input rows.jsonl {choices}"));
    for extension in ["jsonl", "json", "csv", "tsv", "parquet", "arrow"] {
        convert(&sandbox, "rows.jsonl", &format!("out.{extension}"), choices);
        let again = printed(
            &sandbox,
            &format!("{SHORT} --input out.{extension} {choices}"),
        );
        assert_eq!(again.len(), 2);
        for (found, expected) in again.iter().zip(&expected) {
            let names = Vec::from_iter(found.as_object().unwrap().keys());
            assert_eq!(
                names[..4],
                ["id", "prompt", "note", "original_completion"],
                "{extension}"
            );
            assert_eq!(found["original_completion"], expected["completion"]);
            for (name, cell) in expected.as_object().unwrap() {
                assert_eq!(&found[name], cell, "{extension}");
            }
        }
    }
    assert_eq!(read_json(sandbox.path("out.json")), json!(expected));
}

#[test]
fn json_cells_keep_their_digits_and_their_structure() {
    let sandbox = Sandbox::offline().with_models();
    let cells =
        r#""price":1.50,"long":123456789012345678901234567890,"tags":[{"a":1},{"b":[true]}]"#;
    let second = r#"{"prompt":"b","price":2,"mixed":"x","tags":null}"#;
    sandbox.write(
        "rows.json",
        format!(
            "[{{\"prompt\":\"a\",{},\"mixed\":[\n 1]}},\n{second}]",
            cells
        ),
    );
    convert(&sandbox, "rows.json", "out.jsonl", "");
    let text = read_text(sandbox.path("out.jsonl"));
    assert!(
        text.starts_with(&format!(
            "{{\"prompt\":\"a\",{cells},\"mixed\":[1],\"completion\":"
        )),
        "{text}"
    );

    convert(&sandbox, "rows.json", "out.parquet", "--top-logprobs 1");
    let batch = parquet_batch(&sandbox, "out.parquet");
    let long = StringArray::from(vec![Some("123456789012345678901234567890"), None]);
    assert_eq!(&*batch["price"], &Float64Array::from(vec![1.5, 2.0]));
    assert_eq!(&*batch["long"], &long);
    assert!(batch["tags"].data_type().is_nested() && batch["logprobs"].data_type().is_nested());
    let again = printed(
        &sandbox,
        &format!("{SHORT} --input out.parquet --top-logprobs 1"),
    );
    assert_eq!(again[0]["tags"], json!([{"a": 1}, {"b": [true]}]));
    assert_eq!(
        [&again[0]["mixed"], &again[1]["mixed"]],
        [&json!([1]), &json!("x")]
    );
    assert_eq!(again[1]["original_logprobs"], again[1]["logprobs"]);
}

#[test]
fn parquet_columns_keep_their_types() {
    let sandbox = Sandbox::offline().with_models();
    let columns: [(&str, ArrayRef); 6] = [
        ("prompt", Arc::new(LargeStringArray::from(vec!["a", "b"]))),
        ("small", Arc::new(UInt8Array::from(vec![Some(1), None]))),
        (
            "at",
            Arc::new(TimestampMillisecondArray::from(vec![1, 2]).with_timezone("+02:00")),
        ),
        ("took", Arc::new(DurationSecondArray::from(vec![3, 4]))),
        (
            "bytes",
            Arc::new(BinaryArray::from(vec![&[0xff][..], b"x"])),
        ),
        (
            "kind",
            Arc::new(DictionaryArray::<Int8Type>::from_iter(["p", "q"])),
        ),
    ];
    let input = RecordBatch::try_from_iter(columns).unwrap();
    let features = HashMap::from([("huggingface".to_owned(), "{}".to_owned())]);
    let schema = (*input.schema()).clone().with_metadata(features);
    let file = File::create(sandbox.path("rows.parquet")).unwrap();
    let mut writer = ArrowWriter::try_new(file, schema.clone().into(), None).unwrap();
    writer.write(&input).unwrap();
    writer.close().unwrap();

    assert!(!convert(&sandbox, "rows.parquet", "out.parquet", "").contains("`took`"));
    let output = parquet_batch(&sandbox, "out.parquet");
    assert_eq!(output.project(&[0, 1, 2, 3, 4, 5]).unwrap(), input);
    let file = File::open(sandbox.path("out.parquet")).unwrap();
    let reader = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
    assert_eq!(reader.schema().metadata, schema.metadata);
    convert(&sandbox, "rows.parquet", "out.arrow", "");
    let arrow = arrow_ipc::reader::FileReader::try_new(
        File::open(sandbox.path("out.arrow")).unwrap(),
        None,
    );
    let arrow = arrow.unwrap().next().unwrap().unwrap();
    assert_eq!(arrow.columns()[..5], input.columns()[..5]);
    assert_eq!(&arrow["completion"], &output["completion"]);
    assert!(convert(&sandbox, "rows.parquet", "out.csv", "").contains("`took`"));
    assert!(read_text(sandbox.path("out.csv")).contains("a,1,1970-01-01 00:00:00.001+00:00,"));
}

#[test]
fn a_spreadsheet_runs_no_cell_as_a_formula() {
    let sandbox = Sandbox::offline().with_models();
    sandbox.write("rows.csv", "text,=head,n,n\n=1+1,@SUM(A1),-5,+2.5\n");
    for (output, separator) in [("out.csv", ","), ("out.tsv", "\t")] {
        let log = convert(&sandbox, "rows.csv", output, "--choices =A1");
        let expected =
            "text,'=head,n,n.1,completion,probability_=A1\n'=1+1,'@SUM(A1),-5,+2.5,'=A1,1.0\n";
        assert_eq!(
            read_text(sandbox.path(output)),
            expected.replace(',', separator)
        );
        assert!(log.contains("4 cells"), "{log}");
    }
    let rows = printed(&sandbox, &format!("{SHORT} --input rows.csv --choices =A1"));
    assert_eq!(
        (&rows[0]["text"], completions(&rows)),
        (&json!("=1+1"), vec![&Value::from("=A1")])
    );
}

#[test]
fn a_sheet_keeps_its_empty_rows_its_separator_and_its_byte_order_mark() {
    let sandbox = Sandbox::offline().with_models();
    for (input, text, output, expected) in [
        (
            "a.csv",
            "id,text\n1,a\n,\n\n2,b\n",
            "csv",
            "id,text,@\n1,a,#\n,,,\n2,b,#\n",
        ),
        (
            "b.csv",
            "text\n\"\"\na\n\nb\n\n",
            "csv",
            "text,@\n,,\na,#\n,,\nb,#\n",
        ),
        (
            "c.tsv",
            "id\tn\ttext\n\t\n1\t2\ta\n",
            "csv",
            "id,n,text,@\n,,,,\n1,2,a,#\n",
        ),
        (
            "d.csv",
            "\u{feff}id;text\r\n1;é\r\n;\r\n",
            "csv",
            "\u{feff}id;text;@\n1;é;#\n;;;\n",
        ),
        (
            "e.csv",
            "\u{feff}id;text\n1;é\n",
            "tsv",
            "\u{feff}id\ttext\t@\n1\té\t#\n",
        ),
    ] {
        sandbox.write(input, text);
        let output = format!("{input}.{output}");
        let separator = expected.split('@').next().unwrap().chars().last().unwrap();
        let expected = (expected.replace('@', &format!("completion{separator}probability_x")))
            .replace('#', &format!("x{separator}1.0"));
        // The second run must recognise the file as its own.
        for _ in 0..2 {
            convert(&sandbox, input, &output, "--choices x");
            assert_eq!(read_text(sandbox.path(&output)), expected);
        }
    }
}
