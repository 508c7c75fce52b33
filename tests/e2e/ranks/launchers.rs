//! Ranks started by torchrun, Slurm or a JobSet, and which connections the rendezvous accepts.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use rand::{RngCore, SeedableRng};

use super::{Node, ONE_THREAD, as_node, free_address};
use crate::resuming::{assert_same, command, rewind, rows, sandbox};
use crate::support::{Sandbox, run};

/// In f32, since a bf16 run rounds the gradients that cross machines, and launchers differ in how many
/// machines they report.
const SHORT: &str = "max_steps=3 save_steps=2 fsdp_parallelism=2 bf16=false";

/// Trains as two nodes on this machine, under one supervisor (`--nodes 2 --local`).
fn train_locally(sandbox: &Sandbox, output: &str, settings: &str) {
    let mut command = command(sandbox, output, &format!("{settings} --nodes 2 --local"));
    run(command.envs([ONE_THREAD])).succeeds();
}

#[test]
fn torchrun_slurm_a_jobset_and_local_nodes_give_the_same_run() {
    let sandbox = sandbox();
    train_locally(&sandbox, "local", SHORT);
    let cache = sandbox.path("cache");
    let launchers = [
        (
            "torchrun",
            "RANK={} LOCAL_RANK={} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost",
        ),
        (
            "slurm",
            "SLURM_STEP_ID=0 SLURM_PROCID={} SLURM_NTASKS=2 SLURM_NNODES=1 SLURM_NODELIST=localhost",
        ),
        (
            "jobset",
            "JOB_COMPLETION_INDEX={} NNODES=2 MASTER_ADDR=127.0.0.1 FT_JOB_SECRET=made-up",
        ),
    ];
    for (name, variables) in launchers {
        let address = free_address();
        // Rank 1 starts first, so it must wait for the coordinator to listen.
        let nodes = [1, 0].map(|rank| {
            let (mut command, variables) = (
                command(&sandbox, name, SHORT),
                variables.replace("{}", &rank.to_string()),
            );
            command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
            command.envs([
                ONE_THREAD,
                ("MASTER_PORT", address.rsplit(':').next().unwrap()),
            ]);
            command.env("XDG_CACHE_HOME", &cache);
            Node::start(&sandbox, &format!("{name}{rank}"), command)
        });
        nodes.into_iter().for_each(|node| drop(node.ends(0, &[])));
        assert_same(&sandbox, name, "local");
    }
    let secret = cache.join("ft/job-secret").metadata().unwrap();
    assert_eq!(secret.permissions().mode() & 0o077, 0);
}

#[test]
fn junk_and_a_wrong_secret_change_nothing() {
    let (sandbox, address) = (sandbox(), free_address());
    train_locally(&sandbox, "quiet", SHORT);
    let node = |node| as_node(command(&sandbox, "run", SHORT), node, &address);
    let mut first = Node::start(&sandbox, "first", node(0));
    first.running.until(|| TcpStream::connect(&address).is_ok());

    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    // These junk connections stay open, and the shortest send too few bytes for the handshake to
    // reject them. None may block the real node.
    let _strangers = [0, 7, 64, 100_000].map(|length| {
        let (mut stranger, mut junk) = (TcpStream::connect(&address).unwrap(), vec![0; length]);
        random.fill_bytes(&mut junk);
        let _ = stranger.write_all(&junk);
        stranger
    });
    run(node(1).env("FT_JOB_SECRET", "a guess")).fails_with(&["another secret", "FT_JOB_SECRET"]);
    run(&mut node(1)).succeeds();
    first.ends(0, &[]);
    assert_same(&sandbox, "run", "quiet");
}

#[test]
fn nodes_that_differ_are_refused_on_all_of_them() {
    let (first, second) = (sandbox(), sandbox());
    second.write("rows.jsonl", rows(9));
    for (change, words) in [
        ("seed=7", "rank 0 has `seed: 42`, but rank 1 has `seed: 7`"),
        ("--devices 2", "the same --nodes and --devices"),
        ("", "give every node the same files"),
    ] {
        let address = free_address();
        let nodes = [(&first, 0, ""), (&second, 1, change)].map(|(sandbox, node, change)| {
            Node::start(
                sandbox,
                "node",
                as_node(command(sandbox, "run", change), node, &address),
            )
        });
        nodes
            .into_iter()
            .for_each(|node| drop(node.ends(2, &[words])));
        assert!(!first.path("run").exists());
    }
}

#[test]
fn a_node_that_never_joins_is_named() {
    let sandbox = sandbox();
    for (node, words) in [(0, "rank 1 did not join"), (1, "did not answer")] {
        let command = command(&sandbox, "run", "ddp_timeout=0.5");
        run(&mut as_node(command, node, &free_address())).fails_with(&[words, "ddp_timeout"]);
    }
}

#[test]
fn nodes_that_share_no_folder_save_and_resume() {
    let (first, second) = (sandbox(), sandbox());
    let settings = format!("{SHORT} use_peft=false");
    train_locally(&first, "whole", &settings);
    rewind(&first, "whole", "run", 2);
    let address = free_address();
    let node = |sandbox, node| as_node(command(sandbox, "run", &settings), node, &address);
    let leader = Node::start(&first, "node", node(&first, 0));
    run(&mut node(&second, 1)).succeeds();
    leader.ends(
        0,
        &[
            "Resuming from run/checkpoint-2",
            "Rank 1 cannot write to run",
        ],
    );
    assert_same(&first, "run", "whole");
    assert!(!second.path("run").exists());
}
