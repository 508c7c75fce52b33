//! Distributed training: jobs of several ranks, each a process.

mod batches;
mod checkpoints;
mod data;
mod evaluation;
mod failures;
mod launchers;
mod meshes;
mod network;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::resuming::{Running, WEIGHTS, train};
use crate::support::{Metrics, Sandbox, column, read_text};
use crate::vision::tensors;

/// Settings for comparing runs in f32. `adam_epsilon` is large because Adam's first steps otherwise
/// follow the sign of gradients that may be pure rounding error.
const F32: &str = "bf16=false dtype=float32 adam_epsilon=1e-3";
const ENDLESS: &str = "lr_scheduler_type=constant max_steps=1000000";
/// The last bits of a sum depend on the number of threads.
const ONE_THREAD: (&str, &str) = ("RAYON_NUM_THREADS", "1");
const SECRET: (&str, &str) = ("FT_JOB_SECRET", "made up for a test");

/// Asserts that two runs have the same metrics and final weights, up to rounding.
#[track_caller]
fn assert_alike(sandbox: &Sandbox, found: &str, expected: &str) {
    let close = |what: &str, ours: &[f64], theirs: &[f64], bound: f64| {
        let gaps = ours.iter().zip(theirs).map(|(a, b)| (a - b).abs());
        assert!(
            ours.len() == theirs.len() && gaps.clone().all(|gap| gap <= bound),
            "{what} of {found} has {} values for {}, up to {} away",
            ours.len(),
            theirs.len(),
            gaps.fold(0.0, f64::max)
        );
    };
    let [ours, theirs] = [found, expected].map(|run| Metrics::read(sandbox.path(run)));
    assert!(!theirs.train.is_empty());
    for (key, bound) in [
        ("step", 0.0),
        ("num_tokens", 0.0),
        ("epoch", 0.0),
        ("loss", 1e-4),
        ("grad_norm", 1e-4),
        ("mean_token_accuracy", 1e-9),
        ("eval_loss", 1e-4),
        ("eval_mean_token_accuracy", 1e-9),
    ] {
        let [ours, theirs] = [&ours, &theirs].map(|metrics| match key.starts_with("eval") {
            true => column(&metrics.eval, key),
            false => column(&metrics.train, key),
        });
        close(key, &ours, &theirs, bound);
    }
    let [ours, theirs] = [found, expected].map(|run| {
        let files = [WEIGHTS, "model.safetensors"].map(|name| sandbox.path(run).join(name));
        tensors(files.iter().find(|file| file.exists()).unwrap())
    });
    assert_eq!(ours.len(), theirs.len());
    for (name, theirs) in &theirs {
        let [ours, theirs] =
            [&ours[name], theirs].map(|it| Vec::from_iter(it.iter().map(|&x| f64::from(x))));
        close(name, &ours, &theirs, 1e-4);
    }
}

/// Asserts that two ranks with a batch of 1 match one rank with a batch of 2, with and without
/// FSDP.
#[track_caller]
fn assert_two_ranks_alike(sandbox: &Sandbox, settings: &str) {
    train(
        sandbox,
        "alone",
        &format!("{settings} per_device_train_batch_size=2"),
    )
    .succeeds();
    for (output, mesh) in [("copies", ""), ("shards", "fsdp_parallelism=2")] {
        train(sandbox, output, &format!("{settings} --devices 2 {mesh}")).succeeds();
        assert_alike(sandbox, output, "alone");
    }
}

/// An address on loopback at which nothing listens.
fn free_address() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().to_string()
}

/// Sets up `command` as node `node` of a two-node job.
fn as_node(mut command: Command, node: usize, coordinator: &str) -> Command {
    let node = node.to_string();
    command.args(["--nodes", "2"]);
    command.envs([
        SECRET,
        ONE_THREAD,
        ("FT_NODE_RANK", &node),
        ("FT_COORDINATOR", coordinator),
    ]);
    command
}

/// The number of lines in a run's `metrics.jsonl` so far.
fn logged(run: &Path) -> usize {
    fs::read_to_string(run.join("metrics.jsonl")).map_or(0, |text| text.lines().count())
}

/// An `ft` node that runs in the background, with its standard error saved to `log`.
struct Node {
    running: Running,
    log: PathBuf,
}

impl Node {
    fn start(sandbox: &Sandbox, name: &str, mut command: Command) -> Self {
        let log = sandbox.path(format!("{name}.log"));
        command
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap());
        let running = Running(command.spawn().unwrap());
        Self { running, log }
    }

    fn id(&self) -> u32 {
        self.running.0.id()
    }

    /// The process ids of this node's ranks, in rank order.
    fn ranks(&self) -> Vec<u32> {
        let child = |entry: std::io::Result<fs::DirEntry>| {
            let folder = entry.ok()?.path();
            let status = fs::read_to_string(folder.join("status")).ok()?;
            status
                .contains(&format!("\nPPid:\t{}\n", self.id()))
                .then_some(())?;
            let words = fs::read_to_string(folder.join("cmdline")).ok()?;
            let rank: usize = words.split('\0').nth(2)?.parse().ok()?;
            Some((rank, folder.file_name()?.to_str()?.parse().ok()?))
        };
        let mut ranks: Vec<(usize, u32)> =
            fs::read_dir("/proc").unwrap().filter_map(child).collect();
        ranks.sort_unstable();
        ranks.into_iter().map(|(_, id)| id).collect()
    }

    /// Asserts that the node exits with `status` within a minute and logs `words`, and returns its
    /// log.
    #[track_caller]
    fn ends(mut self, status: i32, words: &[&str]) -> String {
        let ended = within(60, || self.running.0.try_wait().unwrap().is_some());
        let (log, found) = (read_text(&self.log), self.running.0.try_wait().unwrap());
        assert!(
            ended && found.unwrap().code() == Some(status),
            "{found:?}\n{log}"
        );
        for word in words {
            assert!(log.contains(word), "there is no {word:?} in\n{log}");
        }
        log
    }
}

/// Polls `holds`, and returns whether it became true within `seconds`.
fn within(seconds: u64, mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > Duration::from_secs(seconds) {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Whether all these processes have exited. Zombies count, since an orphan may not be reaped for a
/// long time.
fn are_gone(processes: &[u32]) -> bool {
    processes.iter().all(|id| {
        let status = fs::read_to_string(format!("/proc/{id}/status"));
        status.is_err() || status.is_ok_and(|status| status.contains("State:\tZ"))
    })
}
