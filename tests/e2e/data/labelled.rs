//! `ft data` on pairs, rated answers and labelled texts.

use serde_json::json;

use crate::support::{Finished, Sandbox, json_lines};

fn data(trainer: &str, sheet: &str, flags: &[&str]) -> Finished {
    let sandbox = Sandbox::offline();
    sandbox.write("rows.csv", sheet);
    let trainer = format!("trainer={trainer}");
    let settings = [
        "data",
        "model_name_or_path=debug:llama",
        "dataset_name=rows.csv",
        &trainer,
    ];
    sandbox.ft(settings.iter().chain(flags))
}

#[test]
fn both_answers_of_a_pair_are_shown() {
    let sheet = "prompt,chosen,rejected,margin\nPeru:,Lima,Quito,0.1\n";
    let shown = data("dpo", sheet, &[]).succeeds().stdout;
    for words in [
        "rows.csv:2: chosen",
        "Peru:⟦Lima",
        "rows.csv:2: rejected",
        "Peru:⟦Quito",
    ] {
        assert!(shown.contains(words), "{shown}");
    }
    let lines = json_lines(&data("reward", sheet, &["--json"]).succeeds().stdout);
    assert_eq!(
        [&lines[0]["label"], &lines[1]["margin"]],
        [&json!("chosen"), &json!(0.1)]
    );
    let shown = data("kto", sheet, &[]).succeeds().stdout;
    assert!(
        shown.contains(": undesirable") && !shown.contains("mismatched"),
        "{shown}"
    );
    data("sft", sheet, &[]).fails_with(&["rows.csv:2", "`ft dpo`"]);
}

#[test]
fn classes_are_counted_and_their_names_stay_text() {
    let sheet = "\u{feff}Tickets\n\nText;Label\nab;Spam\ncd; spam\nef;Spam\ngh;\u{1b}[31mham\n";
    let printed = data("classify", sheet, &[]).succeeds();
    let count = |name: &str| {
        let mut bars = printed.stdout.lines().filter(|line| line.contains('│'));
        bars.find(|line| line.contains(name))?.rsplit(' ').next()
    };
    assert_eq!([count("Spam"), count("ham")], [Some("3"), Some("1")]);
    assert!(printed.stdout.contains("a⟦b⟧") && !printed.stdout.contains('\u{1b}'));
    assert!(
        printed
            .stderr
            .contains("`Spam` and `spam` are read as one class")
    );
    data("classify", "text,label\na,x\nb,X\n", &[]).fails_with(&["rows.csv:2", "one class only"]);
}
