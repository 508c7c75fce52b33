//! A reward that cannot start is refused, and one that fails later leaves a checkpoint.

use super::{grpo, sandbox};
use crate::resuming::{assert_same, checkpoints};
use crate::support::run;

/// A reward that draws random numbers, and runs `FAULT` when the run is at step 2.
const FAULTY: &str = r#"
import asyncio, os, random, re, signal, sys, time
def stumble(): return 1 / 0
async def wait():
    await asyncio.sleep(1000)
def reward(completions, trainer_state, **_):
    rewards = [random.random() for _ in completions]
    if trainer_state.global_step == 2:
        FAULT
    return rewards
"#;

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn a_failure_leaves_a_checkpoint_from_which_the_mended_reward_resumes() {
    let sandbox = sandbox(&FAULTY.replace("FAULT", "pass"));
    run(&mut grpo(&sandbox, "unbroken", "")).succeeds();
    let faults: [(&str, &[&str]); 12] = [
        ("stumble()", &["line 9, in reward", "ZeroDivisionError"]),
        ("sys.exit(0)", &["line 9, in reward", "SystemExit"]),
        ("os._exit(3)", &["exited with status 3"]),
        ("signal.raise_signal(11)", &["SIGSEGV", "line 9 in reward"]),
        ("rewards[1] = float('nan')", &["nan for completion 1"]),
        ("rewards[3] = -1e39", &["completion 3", "finite"]),
        ("rewards[0] = '1'", &["'1' for completion 0", "mine.py"]),
        ("rewards.pop()", &["3 rewards for 4 completions"]),
        ("return 1.0", &["must return a list"]),
        ("time.sleep(1000)", &["reward_timeout", "line 9 in reward"]),
        ("re.match('(a+)+b', 'a' * 99)", &["line 9 in reward"]),
        ("return wait()", &["reward_timeout", "line 5, in wait"]),
    ];
    for (fault, words) in faults {
        sandbox.write("mine.py", FAULTY.replace("FAULT", fault));
        // The first run takes two steps, and the others resume at the fault.
        let hangs = ["time.", "re.", "return wait"]
            .iter()
            .any(|it| fault.starts_with(it));
        let limit = if hangs { "reward_timeout=1" } else { "" };
        let printed = run(&mut grpo(&sandbox, "run", limit))
            .fails_with(&[&["the reward `reward` failed"], words].concat());
        assert!(!printed.stderr.contains("<ft "), "{}", printed.stderr);
        assert_eq!(checkpoints(&sandbox.path("run")), [2], "{fault}");
    }
    sandbox.write("mine.py", FAULTY.replace("FAULT", "pass"));
    let log = run(&mut grpo(&sandbox, "run", "")).succeeds().stderr;
    assert!(log.contains("module `mine` has changed"), "{log}");
    assert_same(&sandbox, "run", "unbroken");
}

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn a_failure_on_one_node_stops_all_of_them_with_a_checkpoint() {
    let fault = "trainer_state.is_world_process_zero or stumble()";
    let sandbox = sandbox(&FAULTY.replace("FAULT", fault));
    let nodes = "--nodes 2 --local per_device_train_batch_size=2";
    run(&mut grpo(&sandbox, "run", nodes)).fails_with(&["`reward` failed", "in stumble"]);
    assert_eq!(checkpoints(&sandbox.path("run")), [2]);
    sandbox.write("mine.py", FAULTY.replace("FAULT", "pass"));
    let log = run(&mut grpo(&sandbox, "run", nodes)).succeeds().stderr;
    assert!(log.contains("Resuming from"), "{log}");
}

#[test]
#[ignore = "needs Python at $FT_TEST_PYTHON"]
fn what_cannot_be_imported_or_called_is_refused_before_the_weights_are_read() {
    let sandbox = sandbox("def reward(completions, solution, **_): pass");
    sandbox.write("llama/model.safetensors", "damaged");
    sandbox.write("needy.py", "import no_such_package");
    sandbox.write("unparsed.py", "def reward(:");
    sandbox.write("hidden/math_verify.py", "raise ImportError('not here')");
    let cases: [(&str, &[&str]); 7] = [
        ("missing.reward", &["no module `missing`", "PYTHONPATH"]),
        ("mine.rewrd", &["no function `rewrd`", "it defines reward"]),
        ("mine.reward", &["parameter `solution`", "answer, tags"]),
        ("needy.reward", &["needy.py\", line 1", "python=PATH"]),
        ("unparsed.reward", &["unparsed.py\", line 1", "SyntaxError"]),
        ("os.path.join(x=1)", &["no parameter `x`"]),
        (
            "accuracy_reward",
            &["install math-verify", "numeric_answer"],
        ),
    ];
    for (entry, words) in cases {
        let mut command = grpo(&sandbox, "run", &format!("reward_funcs={entry}"));
        let finished = run(command.env("PYTHONPATH", "hidden"));
        assert_eq!(finished.code, Some(2), "{}", finished.stderr);
        finished.fails_with(words);
    }
}
