//! What a function is given, and the forms that it may take.

use serde_json::json;

use super::{assert_close, grpo, sandbox};
use crate::resuming::command;
use crate::support::{Metrics, column, fixture, json_lines, read_json, read_text, run};

const FORMS: &str = r#"
import asyncio, functools, json, os, sys
import numpy
from helper import HALF

print('{"result": "not a reply"}')
calls = open("calls.jsonl", "a")

def reward(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
    os.write(1, b"noise\n")
    assert sys.stdin.read() == ""
    step = [trainer_state.global_step, trainer_state.max_steps]
    calls.write(json.dumps([step, prompts, completions, completion_ids, columns]) + "\n")
    log_metric("mine/step", numpy.float32(step[0]))
    log_metric("step", 7)
    log_extra("doubled", numpy.array(columns["answer"]) * 2)
    return numpy.array(columns["answer"], dtype=numpy.float32)

def constant(completions, value):
    return (value for _ in completions)

class Odd:
    def __call__(self, tags, **_):
        return [None, *(numpy.bool_(True) for _ in tags[1:])]

half, odd, met = functools.partial(constant, value=HALF), Odd(), []

async def meet(completions, **_):
    met.append(asyncio.get_running_loop())
    while len(met) % 2:
        await asyncio.sleep(0)
    return [len(set(met))] * len(completions)
"#;

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn functions_of_every_form_get_trls_arguments() {
    let sandbox = sandbox(FORMS);
    sandbox.write("elsewhere/helper.py", "HALF = 0.5");
    let functions = "--reward_funcs mine.reward mine.half mine.odd mine.meet mine.meet \
                     mine.constant(value=3,name='three') --log_completions true";
    let mut command = grpo(&sandbox, "run", functions);
    let printed = run(command.env("PYTHONPATH", sandbox.path("elsewhere"))).succeeds();
    for noise in ["noise", "not a reply"] {
        assert!(printed.stderr.contains(noise) && !printed.stdout.contains(noise));
    }

    // The file is never closed, so its lines show that Python exited normally.
    let calls = json_lines(&read_text(sandbox.path("calls.jsonl")));
    let rows = Metrics::read(sandbox.path("run")).train;
    let mean = |name: &str| column(&rows, &format!("rewards/{name}/mean"));
    let mut answers = Vec::new();
    for (step, call) in calls.iter().enumerate() {
        assert_eq!(call[0], json!([step, 3]));
        let given: Vec<u32> = serde_json::from_value(call[4]["answer"].clone()).unwrap();
        assert!(given[0] == given[1] && given[2] == given[3]);
        let prompt = json!([{"role": "user", "content": format!("Say {}", given[2])}]);
        assert_eq!(call[1][2], prompt);
        assert_eq!(call[2][2][0]["role"], "assistant");
        assert!(call[2][2][0]["content"].is_string() && call[3][2][0].is_u64());
        assert_eq!(call[4]["tags"][2], json!({"odd": given[2] % 2 == 1}));
        assert_eq!(call[4].as_object().unwrap().len(), 2);
        answers.push(f64::from(given.iter().sum::<u32>()) / 4.0);
    }
    assert_close(&mean("reward"), &answers);
    assert_close(&column(&rows, "mine/step"), &[0.0, 1.0, 2.0]);
    assert_close(&column(&rows, "logged/step"), &[7.0; 3]);
    let constants = [("constant", 0.5), ("Odd", 1.0), ("three", 3.0)];
    for (name, value) in [("meet", 1.0), ("meet_2", 1.0)]
        .into_iter()
        .chain(constants)
    {
        assert_close(&mean(name), &[value; 3]);
    }
    let table = std::fs::read(sandbox.path("run/completions/completions_00001.parquet")).unwrap();
    assert!(memchr::memmem::find(&table, b"doubled").is_some());
}

#[test]
#[ignore = "needs Python with Pillow and PyTorch at $FT_TEST_PYTHON"]
fn images_arrive_as_pil_images_and_rewards_may_be_tensors() {
    let source = r#"
import json, torch
def reward(prompts, image, **_):
    first, text = prompts[0][0]["content"]
    assert first["image"] is image[0]
    json.dump([image[0].size, image[0].getpixel((0, 0)), text], open("seen.json", "w"))
    return torch.arange(len(prompts), dtype=torch.bfloat16, requires_grad=True)
"#;
    let sandbox = sandbox(source);
    sandbox.copy(fixture("models/smolvlm"), "smolvlm");
    let picture = image::RgbImage::from_pixel(24, 16, image::Rgb([9, 8, 7]));
    picture.save(sandbox.path("a.png")).unwrap();
    let row = json!({"prompt": [{"role": "user", "content": "Which?"}], "image": "a.png"});
    sandbox.write("rows.jsonl", format!("{row}\n{row}\n"));
    let settings = "model_name_or_path=smolvlm max_steps=1";
    run(&mut grpo(&sandbox, "run", settings)).succeeds();
    let expected = json!([[24, 16], [9, 8, 7], {"type": "text", "text": "Which?"}]);
    assert_eq!(read_json(sandbox.path("seen.json")), expected);
    let rows = Metrics::read(sandbox.path("run")).train;
    assert_close(&column(&rows, "reward"), &[1.5]);
}

#[test]
fn only_the_rewards_that_need_python_look_for_it() {
    let sandbox = sandbox("");
    let without = |settings: &str| {
        let mut command = command(&sandbox, "run", settings);
        let command = command.env_remove("VIRTUAL_ENV").env_remove("CONDA_PREFIX");
        run(command.env("PATH", sandbox.path("empty")))
    };
    without("").fails_with(&["mine.reward", "python3", "python=PATH"]);
    without("python=/no/such/python").fails_with(&["/no/such/python"]);
    without("reward_funcs=accuracy_reward").fails_with(&["python3", "numeric_answer"]);
    without("reward_funcs=exact_match(column='gold')").fails_with(&["gold", "answer, tags"]);
    without("reward_funcs=[numeric_answer,valid_json] max_steps=1").succeeds();
}

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn a_parameter_takes_a_column_in_another_spelling() {
    let sandbox = sandbox(
        "def reward(ground_truth, bonus=None, level=0): return [a + b + level for a, b in zip(ground_truth, bonus)]",
    );
    let rows = "Prompt,Ground Truth,Bonus,Level\n".to_owned() + &"the,1,2,9\n".repeat(4);
    sandbox.write("rows.csv", rows);
    let settings = "dataset_name=rows.csv max_steps=1 reward_funcs=mine.reward(level=4)";
    run(&mut grpo(&sandbox, "run", settings)).succeeds();
    let rows = Metrics::read(sandbox.path("run")).train;
    assert_eq!(column(&rows, "reward"), [7.0]);
}
