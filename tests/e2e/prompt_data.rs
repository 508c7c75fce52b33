//! `ft data` on prompts to sample from, and prompting a model as its run was.

use serde_json::{Value, json};

use crate::support::Sandbox;

const TEMPLATE: &str = "{% for it in messages %}<{{ it.role }}>{{ it.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}";

const CONFIG: &str = "
trainer: grpo
model_name_or_path: debug:llama
chat_template_path: chat.jinja
dataset_name: sums.csv
system_prompt: Be brief.
chat_template_kwargs: {opening: 'Well, '}
reward_funcs: [numeric_answer]
max_completion_length: 2
max_steps: 1
output_dir: run
";

fn with_sums() -> Sandbox {
    let sandbox = Sandbox::offline();
    sandbox.write("chat.jinja", TEMPLATE);
    sandbox.write("grpo.yaml", CONFIG);
    sandbox.write("sums.csv", "question,answer\nAdd 1 and 2.,3\n");
    sandbox
}

#[test]
fn data_shows_the_prompt_and_the_columns_for_rewards() {
    let sandbox = with_sums();
    let shown = sandbox
        .ft(["data", "--config", "grpo.yaml"])
        .succeeds()
        .stdout;
    for text in ["<system>Be brief.", "<assistant>Well, ", "  answer: 3\n"] {
        assert!(shown.contains(text), "no {text:?} in:\n{shown}");
    }
    let line = sandbox
        .ft(["data", "--config", "grpo.yaml", "--json"])
        .succeeds()
        .stdout;
    let row = &serde_json::from_str::<Value>(&line).unwrap()["row"];
    assert_eq!(
        (&row["answer"], &row["prompt"][1]["content"]),
        (&json!(3), &json!("Add 1 and 2."))
    );

    let line = "data --config grpo.yaml per_device_train_batch_size=16";
    sandbox
        .ft(line.split(' '))
        .fails_with(&["1 training prompts", "takes 2"]);
}

#[test]
fn a_run_is_prompted_as_it_was_sampled_from() {
    let sandbox = with_sums();
    sandbox.ft(["train", "--config", "grpo.yaml"]).succeeds();
    let logprobs = |words: &[&str]| {
        let line = [
            &["generate", "run"],
            words,
            &["--logprobs", "--max-new-tokens", "3"],
        ]
        .concat();
        let answer: Value = serde_json::from_str(&sandbox.ft(line).succeeds().stdout).unwrap();
        assert!(!answer["logprobs"].is_null(), "{answer}");
        answer["logprobs"].clone()
    };
    let line = sandbox
        .ft(["data", "--config", "grpo.yaml", "--json"])
        .succeeds()
        .stdout;
    let ids = &serde_json::from_str::<Value>(&line).unwrap()["input_ids"];
    sandbox.write("ids.jsonl", json!({"input_ids": ids}).to_string());
    let expected = logprobs(&["--input", "ids.jsonl"]);
    assert_eq!(logprobs(&["Add 1 and 2."]), expected);
    assert_eq!(logprobs(&["--input", "sums.csv"]), expected);
    assert_ne!(logprobs(&["Add 1 and 2.", "--system", "Other"]), expected);
}
