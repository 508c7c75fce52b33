//! The expected values of TRL's rewards are those that `scripts/fixtures/rewards.py` recorded.

use std::{env, path::PathBuf};

use serde_json::{Value, json};

use super::{RewardInput, Rewards, RunState, Scored, response_template::ResponseTemplate};
use crate::{
    config::Settings,
    engine::Engine,
    load::{Loader, Purpose},
    test_support::fixture,
};
use ft_config::BadConfig;
use ft_data::Tokenizer;
use ft_hub::ModelFiles;
use ft_runtime::comm::World;

fn recorded(part: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(fixture("../rewards.json")).unwrap();
    read(&serde_json::from_str::<Value>(&text).unwrap()[part])
}

fn read<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn open(entries: &[&str]) -> anyhow::Result<Rewards> {
    Rewards::open(&Settings {
        reward_funcs: entries.iter().map(|&it| it.into()).collect(),
        python: env::var("FT_TEST_PYTHON").ok(),
        ..Settings::default()
    })
}

/// Scores each row's completion, which is a text or its ids.
fn score(rewards: &mut Rewards, cases: impl IntoIterator<Item = (Value, Value)>) -> Scored {
    let tokenizer = Tokenizer::bytes();
    let cases = Vec::from_iter(cases.into_iter().map(|(row, completion)| {
        let encoded = completion.as_str().map(|it| tokenizer.encode(it).unwrap());
        (
            row.to_string(),
            encoded.unwrap_or_else(|| read(&completion)),
        )
    }));
    let inputs = Vec::from_iter(cases.iter().map(|(row, ids)| RewardInput {
        row,
        prompt_ids: &[],
        completion_ids: ids,
    }));
    (rewards.score(&tokenizer, &inputs, RunState::default())).unwrap()
}

/// One reward for a completion whose row has this `answer`.
fn reward(entry: &str, completion: &str, answer: Value) -> Option<f64> {
    let row = json!({"prompt": "?", "answer": answer});
    score(&mut open(&[entry]).unwrap(), [(row, completion.into())]).rewards[0][0]
}

#[track_caller]
fn assert_rewards(scored: &Scored, case: &Value, tolerance: f64) {
    let expected: Vec<Option<f64>> = read(&case["rewards"]);
    assert_eq!(scored.rewards.len(), expected.len());
    for (found, expected) in scored.rewards.iter().zip(expected) {
        let is_close = match (found[0], expected) {
            (Some(found), Some(expected)) => (found - expected).abs() <= tolerance,
            (found, expected) => found == expected,
        };
        assert!(is_close, "{:?} in {case}", scored.rewards);
    }
}

fn check_against_trl(part: &str) {
    for case in recorded(part) {
        let mut rewards = open(&[case["entry"].as_str().unwrap()]).unwrap();
        assert_eq!(rewards.names(), [case["name"].as_str().unwrap()]);
        let completions: Vec<Value> = read(case.get("texts").unwrap_or(&case["ids"]));
        let row = |at: usize| json!({"prompt": [], "solution": case["solutions"][at]});
        let scored = score(&mut rewards, (0..).map(row).zip(completions));
        assert_rewards(&scored, &case, 1e-12);
        assert_eq!(
            &json!(scored.extra),
            case.get("extra").unwrap_or(&json!({}))
        );
    }
}

#[test]
fn trls_format_and_length_rewards_give_its_results() {
    check_against_trl("built_in");
}

#[test]
#[ignore = "needs Python with math-verify at $FT_TEST_PYTHON"]
fn trls_accuracy_rewards_give_its_results() {
    check_against_trl("accuracy");
}

#[test]
fn responses_are_parsed_as_trl_parses_them() {
    let files = ModelFiles::open(fixture("qwen3").to_str().unwrap(), None).unwrap();
    let (tokenizer, _) = Tokenizer::for_settings(&files, &Default::default()).unwrap();
    for case in recorded("responses") {
        let template = ResponseTemplate::new(&case["template"], &tokenizer).unwrap();
        for response in case["responses"].as_array().unwrap() {
            let [prompt, ids]: [Vec<u32>; 2] = ["prompt", "ids"].map(|it| read(&response[it]));
            let input = RewardInput {
                row: r#"{"prompt": []}"#,
                prompt_ids: &prompt,
                completion_ids: &ids,
            };
            let decoded = super::DecodedCompletion::new(&input, &tokenizer, Some(&template));
            assert_eq!(decoded.unwrap().message.unwrap(), response["message"]);
        }
    }
}

#[test]
fn a_reward_model_scores_as_in_trl_on_every_mesh() {
    let name = |path: PathBuf| path.to_str().unwrap().to_owned();
    for (ranks, [fsdp, tensor, context]) in [
        (1, [1, 1, 1]),
        (2, [1, 1, 1]),
        (2, [2, 1, 1]),
        (2, [1, 1, 2]),
        (6, [1, 3, 1]),
    ] {
        // The policy has tensors of the same names as the reward model's.
        let settings = Settings {
            model_name_or_path: name(fixture("qwen2")),
            reward_model_name_or_path: Some(name(fixture("heads/qwen2_1"))),
            bf16: Some(false),
            use_cpu: true,
            fsdp_parallelism: fsdp,
            tensor_parallelism: tensor,
            context_parallelism: context,
            ..Settings::default()
        };
        let check = |mut world: World| {
            let backend = settings.open_backend(&mut world)?;
            let mesh = settings.mesh_of(&world)?;
            let files = ModelFiles::open(&settings.model_name_or_path, None)?;
            let loader = Loader::on(mesh, &settings, &files, Purpose::Generation, &*backend)?;
            let (model, stored) = loader.open()?;
            let parameters = stored.load_shards(&model, 0, world.rank())?;
            let embedding = parameters[0].0.clone();
            let mut engine = Engine::new(model, backend, parameters)?.in_world(&world);
            let policy = |engine: &Engine| {
                crate::test_support::elements(&engine.backend.get(&embedding).unwrap())
            };
            let (before, mut rewards) = (policy(&engine), Rewards::open(&settings)?);
            assert_eq!(rewards.names(), ["qwen2_1"]);
            for mut case in recorded("reward_model") {
                // Each replica's first rank holds some completions, and no two hold as many.
                let is_first = mesh.example_group().index(world.rank()) == 0;
                let held = usize::from(is_first) * (4 - 3 * mesh.batch_group().index(world.rank()));
                for key in ["texts", "rewards"] {
                    case[key].as_array_mut().unwrap().drain(..4 - held);
                }
                let rows = std::iter::repeat(json!({"prompt": case["prompt"]}));
                let mut scored = score(&mut rewards, rows.zip(read::<Vec<Value>>(&case["texts"])));
                rewards.score_model(&mut engine, &mut scored)?;
                assert_rewards(&scored, &case, 1e-5);
            }
            assert_eq!(policy(&engine), before);
            anyhow::Ok(())
        };
        World::on_threads(ranks, check).unwrap();
    }
}

#[test]
fn numbers_are_compared_by_value() {
    let gsm8k = "She sells 16 - 3 = <<16-3=13>>13 eggs.\n#### 1,234";
    let right = [
        ("12 boxes make $1,234.", gsm8k),
        ("#### 1234\nThat took 3 steps", gsm8k),
        ("#### Step 2\nSo it is 1234.00", gsm8k),
        (r"\boxed{\$1{,}234} after 2 days", gsm8k),
        (r"\boxed{5} no, \boxed{x = 1234 \text{ eggs}}", gsm8k),
        ("<answer>1000 + 234 = 1234</answer> 7", gsm8k),
        ("<think>1234?</think>It is 1234", gsm8k),
        ("It falls to −5 degrees", "-5"),
        ("a loss of -$5", "-5.0"),
        ("pages 3-5", "5"),
        ("3/4", "0.75"),
        (r"\boxed{-\dfrac{3}{4}}", "-6/8"),
        (r"\boxed{\frac12}", ".5"),
        ("1 1/2 cups", r"\frac{3}{2}"),
        (r"-2\frac{1}{4}", "-2.25"),
        ("1.5e3", "1500"),
        ("40%", "40"),
        (r"\boxed{90^\circ}", "90"),
    ];
    let wrong = [
        ("1234, or perhaps 99", gsm8k),
        (r"\boxed{1234, 99}", gsm8k),
        (r"\boxed{1234", gsm8k),
        ("<think>It is 1234", gsm8k),
        ("", gsm8k),
        ("5", "-5"),
        ("1/2", "2"),
        ("1/0", "0"),
        ("0.333", "1/3"),
        (r"\boxed{5\pi}", "5"),
        ("9007199254740993", "9007199254740992"),
    ];
    for (cases, expected) in [(&right[..], 1.0), (&wrong[..], 0.0)] {
        for &(completion, answer) in cases {
            let found = reward("numeric_answer", completion, answer.into());
            assert_eq!(found, Some(expected), "{completion} for {answer}");
        }
    }
    let near = "numeric_answer(tolerance=0.001)";
    assert_eq!(reward(near, "0.333", "1/3".into()), Some(1.0));
    assert_eq!(reward(near, "0.33", "1/3".into()), Some(0.0));
    assert_eq!(reward("numeric_answer", "7", json!([3, 7.0])), Some(1.0));
    for answer in [
        json!(null),
        json!(" "),
        json!("(1, 2)"),
        json!(r"2\sqrt{x}"),
    ] {
        assert_eq!(reward("numeric_answer", "2", answer), None);
    }
}

#[test]
fn each_rule_follows_its_options() {
    let tagged = "exact_match(pattern='<a>(.*?)</a>', normalization=case)";
    let keys = "valid_json(keys=['a', \"b\"])";
    for (entry, completion, expected) in [
        ("exact_match", " Paris\n", 1.0),
        ("exact_match", "paris", 0.0),
        ("exact_match", "<think>Rome?</think>\nParis", 1.0),
        (tagged, "<a>Rome</a> no, <a> PARIS</a>", 1.0),
        (tagged, "Paris", 0.0),
        (
            r"regex_match(pattern='\d{2,3} \(\'a\'\)')",
            "x 12 ('a')",
            1.0,
        ),
        (
            r#"regex_match(pattern=r"(?s)^(?!.*no).*yes")"#,
            "a\nyes",
            1.0,
        ),
        (
            r#"regex_match(pattern=r"(?s)^(?!.*no).*yes")"#,
            "yes\nno",
            0.0,
        ),
        ("regex_match(pattern='a|ab', full=True)", "ab", 1.0),
        ("regex_match(pattern='a|ab', full=True)", "abc", 0.0),
        ("valid_json", " [1, {\"a\": null}]\n", 1.0),
        ("valid_json", "{\"a\": 1} and more", 0.0),
        ("valid_json", "{'a': 1}", 0.0),
        ("valid_json", "5", 0.0),
        ("valid_json(scalars=true)", "5", 1.0),
        ("valid_json", "```json\n{}\n```", 0.0),
        ("valid_json(fenced=True)", "```json\n{}\n```", 1.0),
        (keys, r#"{"b": 1, "a": 2, "c": 3}"#, 1.0),
        (keys, r#"{"a": 2}"#, 0.0),
        ("length_reward(target=4)", "éé", 1.0),
        (
            "length_reward(target=4, unit='characters')",
            "éé",
            4.0 / 6.0,
        ),
        ("length_reward(min=1, max=2, unit=words)", "a  b", 1.0),
        ("length_reward(max=2, unit=words)", "a b c d", 0.5),
    ] {
        let found = reward(entry, completion, "Paris".into());
        assert_eq!(found, Some(expected), "{entry} of {completion}");
    }
    let reply = json!([{"role": "assistant", "content": "42"}]);
    for answer in [json!(42), json!(["7", "42"]), reply] {
        assert_eq!(reward("exact_match", "42", answer), Some(1.0));
    }
    assert_eq!(reward("exact_match", "", Value::Null), None);
}

#[test]
fn each_data_set_of_a_mixture_may_name_its_answers_differently() {
    let rows = [
        json!({"answer": 7, "Answer": null, "solution": 8, "label": null}),
        json!({"answer": null, "Answer": 7, "solution": null, "label": null}),
        json!({"answer": null, "Answer": null, "solution": 7, "label": null}),
        json!({"answer": null, "Answer": null, "solution": null, "label": 7}),
    ];
    let mut rewards = open(&["numeric_answer", "exact_match(column='answer')"]).unwrap();
    let scored = score(&mut rewards, rows.map(|row| (row, "7".into())));
    let right = Some(1.0);
    let expected = [[right, right], [right, right], [right, None], [None, None]];
    assert_eq!(scored.rewards, expected);
}

#[test]
fn reasoning_that_the_prompt_opens_must_end_before_an_answer_counts() {
    let (tokenizer, mut rewards) = (Tokenizer::bytes(), open(&["numeric_answer"]).unwrap());
    for (prompt, completion, expected) in [
        ("What is 3 + 4?\n<think>\n", "It may be 7", 0.0),
        ("What is 3 + 4?\n<think>\n", "Easy.</think>7", 1.0),
        ("What is 3 + 4?\n<think>\n\n</think>\n\n", "7", 1.0),
    ] {
        let input = RewardInput {
            row: r#"{"prompt": "?", "answer": 7}"#,
            prompt_ids: &tokenizer.encode(prompt).unwrap(),
            completion_ids: &tokenizer.encode(completion).unwrap(),
        };
        let scored = rewards.score(&tokenizer, &[input], RunState::default());
        assert_eq!(scored.unwrap().rewards, [[Some(expected)]], "{completion}");
    }
}

#[test]
fn rewards_get_distinct_names() {
    let entries = ["valid_json", "valid_json()", "valid_json(name='x')"];
    let rewards = open(&[&entries[..], &["trl.rewards.think_format_reward"]].concat()).unwrap();
    let names = ["valid_json", "valid_json_2", "x", "think_format_reward"];
    assert_eq!(rewards.names(), names);
}

#[test]
fn a_bad_entry_or_a_missing_column_is_refused_with_its_remedy() {
    let row = r#"{"prompt": "?", "Ground Truth": "Paris"}"#;
    open(&["exact_match"]).unwrap().check_rows(&[row]).unwrap();
    for (entry, words) in [
        ("exact_mach", "did you mean `exact_match`"),
        ("rewards.py", "module.function"),
        ("my/rewards.py:f", "module.function"),
        ("Qwen/Qwen2.5-RM", "reward_model_name_or_path"),
        ("exact_match(colum='a')", "did you mean `column`"),
        ("exact_match(column=1)", "the option `column`"),
        ("exact_match(normalization=loose)", "one of none, strip"),
        (
            "exact_match(column='gold')",
            "columns are prompt, Ground Truth",
        ),
        ("numeric_answer", "the first is \"Paris\""),
        ("regex_match", "pattern='...'"),
        ("regex_match(patern='a')", "did you mean `pattern`"),
        ("regex_match(pattern='(')", "not a valid regular expression"),
        ("regex_match(pattern='a", "text in quotes"),
        ("regex_match('a')", "name=value"),
        ("length_reward", "target=40"),
        ("length_reward(target=-1)", "the option `target`"),
        ("length_reward(min=3, max=2)", "not be above"),
        ("length_reward(max=3, max=2)", "twice"),
        ("get_repetition_penalty_reward(ngram_size=0)", "1 or more"),
        ("get_cosine_scaled_reward", "max_len"),
    ] {
        let error = open(&[entry]).and_then(|it| it.check_rows(&[row]));
        let error = error.unwrap_err();
        assert!(error.is::<BadConfig>(), "{entry}");
        assert!(format!("{error:#}").contains(words), "{error:#}");
    }
}
