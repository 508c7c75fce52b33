//! The diagnosis of made-up clusters, each with a known fault.

use super::{
    benchmark::is_correct,
    diagnose,
    links::{is_paired, pairings},
    measurements::{Measurements, Place, Sample, Timing},
    nccl_log::NcclTransports,
};
use ft_graph::{Collective, CollectiveKind, ProcessGroup, Reduce};

/// Nodes of H100s, in which `share` gives the part of its usual speed that a pair of ranks has.
fn cluster(nodes: usize, per_node: usize, share: impl Fn(usize, usize) -> f64) -> Measurements {
    let size = nodes * per_node;
    let time = |group: ProcessGroup| {
        let usual = if group.stride < per_node { 350e9 } else { 45e9 };
        let sample = |rank: usize| {
            let others = group.members(rank).filter(|&other| other != rank);
            let share = others.map(|other| share(rank, other).min(share(other, rank)));
            let noise = 1.0 - (rank * 7 % 10) as f64 / 100.0;
            (group.size != 2 || is_paired(group, rank, size, per_node)).then(|| Sample {
                bandwidth: usual * noise * share.fold(1.0, f64::min),
                is_correct: true,
            })
        };
        let kind = CollectiveKind::AllGather;
        Timing {
            collective: Collective { kind, group },
            samples: (0..size).map(sample).collect(),
        }
    };
    let place = |rank: usize| Place {
        host: format!("host-{}", rank / per_node),
        device: rank % per_node,
        ..Place::default()
    };
    let stages = [
        ProcessGroup::all(per_node),
        ProcessGroup::new(nodes, per_node),
    ];
    Measurements {
        device: "NVIDIA H100".into(),
        has_links: true,
        places: (0..size).map(place).collect(),
        per_node,
        nominal: Some([450e9, 50e9]),
        collectives: (stages.into_iter().filter(|group| group.size > 1).map(time)).collect(),
        pairs: pairings(size, per_node).map(time).collect(),
    }
}

fn faults(measured: &Measurements) -> Vec<String> {
    let findings = diagnose(measured).into_iter();
    findings
        .filter_map(|it| Some(it.result.err()?.to_string()))
        .collect()
}

#[track_caller]
fn assert_one_fault(measured: &Measurements, start: &str) {
    let found = faults(measured);
    assert!(
        found.len() == 1 && found[0].starts_with(start),
        "{found:#?}"
    );
}

fn half_if(is_slow: bool) -> f64 {
    if is_slow { 0.5 } else { 1.0 }
}

#[test]
fn a_sound_cluster_of_any_size_has_no_fault() {
    for (nodes, per_node) in [(1, 2), (1, 8), (2, 1), (3, 3), (4, 8), (5, 6), (64, 8)] {
        assert_eq!(faults(&cluster(nodes, per_node, |_, _| 1.0)), [""; 0]);
    }
}

#[test]
fn a_slow_network_card_is_named_whichever_it_is() {
    for rank in 0..32 {
        let measured = cluster(4, 8, |a, b| half_if(a == rank && b / 8 != a / 8));
        let (device, node) = (rank % 8, rank / 8);
        let named = format!(
            "device {device} of node {node} (host-{node}) is slow on all its links to other nodes"
        );
        assert_one_fault(&measured, &named);
    }
}

#[test]
fn a_slow_node_is_named_and_not_its_partners() {
    for (nodes, node) in [(4, 0), (4, 2), (6, 5), (8, 0)] {
        let measured = cluster(nodes, 8, |a, b| half_if(a / 8 == node && b / 8 != node));
        assert_one_fault(
            &measured,
            &format!("node {node} (host-{node}) is slow on all its links to other"),
        );
    }
    let measured = cluster(2, 8, |a, b| half_if(a / 8 == 1 && b / 8 == 1));
    assert_one_fault(&measured, "node 1 (host-1) is slow on all its links inside");
}

#[test]
fn a_slow_gpu_is_named_inside_its_node() {
    let measured = cluster(1, 8, |a, _| half_if(a == 5));
    assert_one_fault(
        &measured,
        "device 5 of node 0 (host-0) is slow on all its links inside",
    );
}

#[test]
fn both_ends_are_named_if_either_may_be_at_fault() {
    let measured = cluster(2, 8, |a, b| half_if((a, b) == (3, 11)));
    assert_one_fault(
        &measured,
        "between device 3 of node 0 (host-0) and device 3 of node 1 (host-1): 21 GB/s",
    );
}

#[test]
fn a_network_that_is_slow_throughout_is_held_against_its_nominal_speed() {
    let mut measured = cluster(2, 8, |a, b| if a / 8 == b / 8 { 1.0 } else { 0.05 });
    assert_one_fault(&measured, "every link between nodes is slow: 2.");
    measured.has_links = false;
    assert_eq!(faults(&measured), [""; 0]);
}

#[test]
fn a_wrong_result_is_named_even_on_cpu_ranks() {
    let mut measured = cluster(2, 2, |_, _| 1.0);
    measured.has_links = false;
    measured.pairs[1].samples[3].as_mut().unwrap().is_correct = false;
    assert_one_fault(
        &measured,
        "all-gather gave wrong numbers on device 1 of node 1 (host-1)",
    );
}

#[test]
fn one_wrong_element_makes_a_result_wrong() {
    // Rank 3 is the second of the ranks 1 and 3, whose inputs count up from 2 and from 4.
    let group = ProcessGroup::new(2, 2);
    for (kind, right) in [
        (
            CollectiveKind::AllReduce(Reduce::Sum),
            &[6., 8., 10., 12.][..],
        ),
        (CollectiveKind::ReduceScatter, &[10., 12.]),
        (CollectiveKind::AllGather, &[2., 3., 4., 5.]),
        (CollectiveKind::AllToAll, &[4., 5., 6., 7.]),
    ] {
        assert!(is_correct(Collective { kind, group }, 3, right), "{kind:?}");
        let wrong = [&right[..right.len() - 1], &[0.]].concat();
        assert!(!is_correct(Collective { kind, group }, 3, &wrong));
    }
}

/// A log with these messages, in the formats of NCCL's `init.cc` and `transport` folder.
fn log(messages: &[&str]) -> String {
    String::from_iter(
        messages
            .iter()
            .map(|it| format!("host:71:71 [0] NCCL INFO {it}\n")),
    )
}

#[test]
fn a_fall_back_to_sockets_is_named_with_the_reason_that_nccl_gives() {
    let fallen = log(&["NET/IB : No device found.", "Using network Socket"]);
    let mut measured = cluster(2, 2, |_, _| 1.0);
    measured.places[2].nccl = NcclTransports::read(&fallen, true);
    assert_one_fault(
        &measured,
        "it fell back to TCP sockets on node 1 (host-1). NCCL said `NET/IB : No device found.`",
    );

    // On one node, NCCL names a network that it may never use.
    assert!(!NcclTransports::read(&fallen, false).uses_sockets());
    let used = log(&[
        "Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0",
        "Using network Socket",
    ]);
    assert!(NcclTransports::read(&used, false).uses_sockets());
}

#[test]
fn a_fast_network_is_reported() {
    let fast = log(&[
        "Using network gIB",
        "Channel 00/0 : 0[0] -> 8[0] [send] via NET/gIB/0/GDRDMA",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
    ]);
    let mut measured = cluster(2, 2, |_, _| 1.0);
    measured.places[0].nccl = NcclTransports::read(&fast, true);
    let finding = diagnose(&measured).remove(1).result.unwrap();
    assert_eq!(finding, "uses the network gIB, with GPUDirect RDMA");
}
