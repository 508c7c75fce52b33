//! `ft doctor` with several devices.

use std::{net::TcpListener, process::Stdio};

use crate::support::Sandbox;

const KINDS: [&str; 4] = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all"];

/// Asserts that a report has a bandwidth for each collective in each scope, and right results.
#[track_caller]
fn assert_measured(report: &str, scopes: &[&str]) {
    for kind in KINDS {
        let lines = Vec::from_iter(report.lines().filter(|line| line.starts_with(kind)));
        assert_eq!(lines.len(), scopes.len(), "{report}");
        for (line, scope) in lines.into_iter().zip(scopes) {
            let bandwidth: f64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
            assert!(
                bandwidth.is_finite() && line.ends_with(&format!("B/s {scope}")),
                "{line}"
            );
        }
    }
    assert!(
        report.contains("every element is right") && !report.contains("FAILED"),
        "{report}"
    );
}

/// Three nodes leave one without a partner in each round of pairs.
#[test]
fn nodes_of_cpu_ranks_measure_each_collective_inside_and_between_them() {
    let sandbox = Sandbox::offline();
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    let nodes = ["0", "1", "2"].map(|node| {
        let mut command = sandbox.command();
        command.args("doctor --devices 2 --nodes 3 backend=cpu fsdp_parallelism=4".split(' '));
        command.envs([
            ("FT_NODE_RANK", node),
            ("FT_COORDINATOR", &address),
            ("FT_JOB_SECRET", "made up for a test"),
            ("RAYON_NUM_THREADS", "1"),
        ]);
        command.stdout(Stdio::piped()).spawn().unwrap()
    });
    let [first, second, third] = nodes.map(|node| node.wait_with_output().unwrap());
    assert!(
        [&first, &second, &third]
            .iter()
            .all(|node| node.status.success())
    );
    assert!(second.stdout.is_empty() && third.stdout.is_empty());
    let report = String::from_utf8(first.stdout).unwrap();
    assert!(report.contains("6, with 2 to a node"), "{report}");
    assert_measured(
        &report,
        &["inside a node", "between nodes", "over all devices"],
    );
}

#[test]
fn one_device_has_no_links() {
    (Sandbox::offline().ft(["doctor", "--devices", "1", "backend=cpu"]))
        .fails_with(&["no links to measure"]);
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn xla_devices_measure_each_collective() {
    let sandbox = Sandbox::offline();
    let arguments = "doctor --devices 4 backend=pjrt compile_cache_dir=compiled";
    let ended = sandbox.ft(arguments.split(' ')).succeeds();
    assert_measured(&ended.stdout, &["inside a node"]);
    assert!(!ended.stderr.contains("Shardy"), "{}", ended.stderr);
}
