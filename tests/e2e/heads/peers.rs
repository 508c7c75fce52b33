//! Results with a score head, loaded in transformers and PEFT.

use super::{
    LORA, assert_near, flattened, ft, outputs, sandbox, scored_rows, test_file, tests_all,
    train_new,
};
use crate::card::run_snippet;
use crate::support::{column, json_lines, python, read_json, repository, run};

/// Without `FT_TEST_FAMILIES=all`, the test takes one family in this many.
const SAMPLING: usize = 5;
/// Every family that has a score head, with a data set to train it on.
const FAMILIES: [(&str, &str); 15] = [
    ("gemma", "pairs"),
    ("gemma2", "tags"),
    ("gemma3", "topics_of_pictures"),
    ("gemma3_text", "topics"),
    ("llama", "topics"),
    ("ministral", "numbers"),
    ("ministral3", "pairs_of_chats"),
    ("mistral", "topics_of_chats"),
    ("olmo3", "pairs"),
    ("phi3", "topics"),
    ("qwen2", "pairs"),
    ("qwen3", "tags"),
    ("qwen3_5", "topics"),
    ("qwen3_5_text", "pairs_of_chats"),
    ("smollm3", "numbers"),
];

#[test]
#[ignore = "needs Python"]
fn every_familys_results_give_the_same_scores_in_a_padded_batch() {
    let (sandbox, mut results) = (sandbox(), Vec::new());
    for (index, (family, data)) in FAMILIES.into_iter().enumerate() {
        if index % SAMPLING != 2 && !tests_all("FT_TEST_FAMILIES") {
            continue;
        }
        // Every other family pads with its EOS, as a model without a padding token does.
        let pad = if index % 2 == 0 {
            "pad_token=<eos>"
        } else {
            ""
        };
        let [full, adapter, merged] =
            ["full", "adapter", "merged"].map(|it| format!("{family}-{it}"));
        train_new(&sandbox, family, data, &full, pad).succeeds();
        train_new(&sandbox, family, data, &adapter, &format!("{pad} {LORA}")).succeeds();
        ft(&sandbox, &format!("export {adapter} {merged}")).succeeds();
        results.extend([full, adapter, merged].map(|model| (model, test_file(data))));
    }
    // These start from SFT adapters that have trained token rows, and from new tokens of their own.
    for (run, start, settings) in [
        ("tied", "cases/resized_tied/adapter", String::new()),
        ("untied", "cases/untied_token_rows/adapter", String::new()),
        (
            "grown",
            "gemma2",
            format!("{LORA} additional_special_tokens=[<x>,<y>]"),
        ),
    ] {
        train_new(&sandbox, start, "topics", run, &settings).succeeds();
        results.push((run.into(), test_file("topics")));
    }
    let mut script = sandbox.enter(python());
    script
        .arg(repository("scripts/fixtures/heads.py"))
        .arg("scores");
    script.args(
        results
            .iter()
            .map(|(model, data)| format!("{model}={data}")),
    );
    let peers = json_lines(&run(&mut script).succeeds().stdout);
    assert_eq!(peers.len(), results.len());

    for ((model, data), peer) in results.iter().zip(peers) {
        let rows = scored_rows(&sandbox, model, data, "");
        assert_near(model, &outputs(&rows), &flattened(&peer["scores"]), 1e-4);
        if let (Some(piped), true) = (peer["pipeline"].as_array(), data.contains("topics")) {
            assert_near(
                model,
                &column(&rows, "score"),
                &column(piped, "score"),
                1e-4,
            );
            let mut both = rows.iter().zip(piped);
            assert!(
                both.all(|(ours, theirs)| ours["completion"] == theirs["label"]),
                "{model}"
            );
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn the_cards_snippet_gives_the_commands_scores() {
    let sandbox = sandbox();
    // This base is f32. PEFT would run a bf16 one in bf16.
    train_new(&sandbox, "heads/qwen2_3", "topics", "classifier", LORA).succeeds();
    // Python prints a dict with single quotes.
    let printed = run_snippet(&sandbox, "classifier", "Your prompt", None).replace('\'', "\"");
    let expected = read_json(sandbox.write("printed.json", printed));
    let found = sandbox.ft([
        "generate",
        "classifier",
        "Your text",
        "--json",
        "bf16=false",
    ]);
    let found = json_lines(&found.succeeds().stdout);
    for (label, probability) in expected.as_object().unwrap() {
        let ours = column(&found, &format!("probability_{label}"));
        assert_near(label, &ours, &[probability.as_f64().unwrap()], 1e-4);
    }

    // Each snippet has to start Python, so the second is left to the exhaustive run.
    if !tests_all("FT_TEST_FAMILIES") {
        return;
    }
    train_new(&sandbox, "llama", "pairs_of_chats", "reward", "").succeeds();
    let expected = run_snippet(&sandbox, "reward", "Your prompt", None);
    let words = [
        "generate",
        "reward",
        "Your prompt",
        "--completion",
        "Its answer",
        "bf16=false",
    ];
    let found = sandbox.ft(words).succeeds().stdout;
    let [found, expected] = [found, expected].map(|it| [it.trim().parse().unwrap()]);
    assert_near("reward", &found, &expected, 1e-4);
}
