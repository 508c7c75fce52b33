//! A run that is stopped, killed or damaged resumes to the result of an uninterrupted run.

mod changes;
mod damage;
mod exactness;
mod inputs;
mod progress;
mod released;
mod stopping;

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::support::{Finished, Sandbox, fixture, json_lines, read_text, run};

pub const WEIGHTS: &str = "adapter_model.safetensors";
/// The tests' LoRA config: ten shuffled rows, one a step, for three epochs, with dropout.
const CONFIG: &str = "
model_name_or_path: llama
dataset_name: rows.jsonl
use_peft: true
lora_r: 2
lora_dropout: 0.1
learning_rate: 0.01
per_device_train_batch_size: 1
num_train_epochs: 3
logging_steps: 1
";

pub fn rows(count: usize) -> String {
    let row = |index: usize| {
        format!(
            "{{\"text\": \"{}\"}}\n",
            format!("the {index} otters swim ").repeat(1 + index % 3)
        )
    };
    (0..count).map(row).collect()
}

pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::offline();
    sandbox.copy(fixture("models/llama"), "llama");
    sandbox.write("rows.jsonl", rows(10));
    sandbox.write("config.yaml", CONFIG);
    sandbox
}

pub fn command(sandbox: &Sandbox, output: &str, settings: &str) -> Command {
    let mut command = sandbox.command();
    command.args(["train", "--config", "config.yaml", "--output_dir", output]);
    command.args(settings.split_whitespace());
    command
}

pub fn train(sandbox: &Sandbox, output: &str, settings: &str) -> Finished {
    run(&mut command(sandbox, output, settings))
}

/// Trains under a limit on a file's size, which fails a write partway as a full disk does, and
/// needs no mount.
pub fn with_file_limit(sandbox: &Sandbox, output: &str, settings: &str, bytes: u64) -> Finished {
    let limit = format!("trap '' XFSZ; ulimit -f {}", bytes / 512);
    run(&mut after_shell(
        sandbox,
        &limit,
        command(sandbox, output, settings),
    ))
}

/// Wraps `ft` in a shell that runs `script` and then execs it, so that `ft` inherits the script's
/// limits and traps.
pub fn after_shell(sandbox: &Sandbox, script: &str, ft: Command) -> Command {
    let mut shell = sandbox.enter(Command::new("sh"));
    shell.args(["-c", &format!("{script}; exec \"$0\" \"$@\"")]);
    shell.arg(ft.get_program()).args(ft.get_args());
    shell
}

/// A child process that is killed on drop, so that a failed test leaves none behind.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    #[track_caller]
    pub fn until(&mut self, mut holds: impl FnMut() -> bool) {
        let began = Instant::now();
        while !holds() {
            assert_eq!(self.0.try_wait().unwrap(), None, "it has ended");
            assert!(
                began.elapsed() < Duration::from_secs(120),
                "it takes too long"
            );
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The steps of a run's checkpoints.
pub fn checkpoints(run: &Path) -> Vec<usize> {
    let names = run
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut steps: Vec<_> = names
        .filter_map(|name| name.strip_prefix("checkpoint-")?.parse().ok())
        .collect();
    steps.sort();
    steps
}

/// Copies a finished run as it would be if it had been killed some time after saving `step`.
pub fn rewind(sandbox: &Sandbox, from: &str, to: &str, step: usize) {
    let copy = sandbox.copy(sandbox.path(from), to);
    for later in checkpoints(&copy).into_iter().filter(|&later| later > step) {
        fs::remove_dir_all(copy.join(format!("checkpoint-{later}"))).unwrap();
    }
    for name in [
        WEIGHTS,
        "adapter_config.json",
        "model.safetensors",
        "config.json",
    ] {
        let _ = fs::remove_file(copy.join(name));
    }
}

/// A run's saved weights and its metrics, without the timing and memory fields that vary between
/// runs.
fn result(run: &Path) -> (Vec<u8>, Vec<Value>) {
    let mut rows = json_lines(&read_text(run.join("metrics.jsonl")));
    for row in &mut rows {
        let timed = [
            "step_time",
            "tokens_per_second",
            "peak_memory",
            "mfu",
            "collective_wait",
        ];
        row.as_object_mut()
            .unwrap()
            .retain(|key, _| !timed.contains(&key.as_str()));
    }
    let weights = fs::read(run.join(WEIGHTS)).or(fs::read(run.join("model.safetensors")));
    (weights.unwrap(), rows)
}

#[track_caller]
pub fn assert_same(sandbox: &Sandbox, found: &str, expected: &str) {
    let [found, expected] = [found, expected].map(|run| result(&sandbox.path(run)));
    assert_eq!(found.1, expected.1);
    assert!(found.0 == expected.0, "the weights differ");
}

#[track_caller]
pub fn resumes(sandbox: &Sandbox, output: &str, settings: &str, step: usize) -> String {
    let log = train(sandbox, output, settings).succeeds().stderr;
    let is_it = |line: &str| {
        line.contains("Resuming from") && line.ends_with(&format!("checkpoint-{step}"))
    };
    assert!(log.lines().any(is_it), "{log}");
    log
}

/// Trains into `whole`, and then again with at least this many `kills` at random moments. Asserts that
/// each such run ends as the unbroken one, with the `last` two checkpoints.
pub fn survives_random_kills(sandbox: &Sandbox, settings: &str, kills: usize, last: [usize; 2]) {
    let wanted = std::env::var("FT_TEST_KILLS").map_or(kills, |kills| kills.parse().unwrap());
    let began = Instant::now();
    train(sandbox, "whole", settings).succeeds();
    let (whole, mut random) = (began.elapsed(), rand_chacha::ChaCha8Rng::seed_from_u64(5));

    let (mut kills, mut resumed) = (0, 0);
    for number in 0.. {
        let output = format!("run{number}");
        while kills < wanted || resumed == 0 {
            let had_checkpoint =
                sandbox.path(&output).exists() && !checkpoints(&sandbox.path(&output)).is_empty();
            let mut running = Running::start(&mut command(sandbox, &output, settings));
            std::thread::sleep(whole.mul_f64(random.random_range(0.0..0.8)));
            running.0.kill().unwrap();
            match running.0.wait().unwrap().code() {
                Some(0) => break,
                Some(code) if cfg!(unix) => {
                    panic!("a start failed with {code} after {kills} kills")
                }
                _ => (kills, resumed) = (kills + 1, resumed + usize::from(had_checkpoint)),
            }
        }
        train(sandbox, &output, settings).succeeds();
        assert_same(sandbox, &output, "whole");
        assert_eq!(checkpoints(&sandbox.path(&output)), last);
        if kills >= wanted && resumed > 0 {
            break;
        }
    }
}

/// Sends a signal, such as `TERM`, to a process that the test has started.
#[track_caller]
pub fn signal(process: u32, name: &str) {
    run(Command::new("sh").args(["-c", &format!("kill -{name} {process}")])).succeeds();
}
