//! Turns the measurements of a job's links into findings that name what is slow or wrong.

use std::collections::BTreeSet;

use anyhow::anyhow;

use super::{
    finding::Finding,
    measurements::{Measurements, Timing},
};
use ft_graph::{CollectiveKind, ProcessGroup};

/// A link is slow below this share of the best link of its kind. One that runs at half its width is.
const SLOW_BESIDE_PEERS: f64 = 0.7;
/// All links are slow below this share of their nominal bandwidth. Protocols and cheaper networks of the
/// same chip take much of the rest.
const SLOW_BESIDE_NOMINAL: f64 = 0.2;
/// The most places that a finding names, and the most slow links that are listed.
const MOST_NAMED: usize = 8;

pub fn diagnose(measured: &Measurements) -> Vec<Finding> {
    let (size, per_node) = (measured.places.len(), measured.per_node);
    let job = format!("{size}, with {per_node} to a node: {}", measured.device);
    let mut findings = vec![fact("devices", job)];
    findings.extend(measured.transports());
    findings.extend(measured.collectives.iter().map(|it| measured.bandwidth(it)));
    findings.push(measured.results());
    if !measured.has_links {
        findings.push(fact(
            "links",
            "not judged, since CPU ranks have no links of their own".into(),
        ));
        return findings;
    }
    let slow = [measured.below_nominal(), measured.below_peers()].concat();
    if slow.is_empty() {
        findings.push(fact("links", "none is slow".into()));
    }
    findings.extend(slow.into_iter().map(|text| fault("slow link", text)));
    findings
}

fn fact(subject: &str, text: String) -> Finding {
    Finding {
        subject: subject.into(),
        result: Ok(text),
    }
}

fn fault(subject: &str, text: String) -> Finding {
    Finding {
        subject: subject.into(),
        result: Err(anyhow!(text)),
    }
}

fn rate(bandwidth: f64) -> String {
    match bandwidth / 1e9 {
        fast @ 10.0.. => format!("{fast:.0} GB/s"),
        slow @ 0.1.. => format!("{slow:.1} GB/s"),
        slower => format!("{:.1} MB/s", slower * 1e3),
    }
}

fn list(names: impl IntoIterator<Item = String>) -> String {
    let names = Vec::from_iter(names);
    let shown = names[..names.len().min(MOST_NAMED)].join(", ");
    match names.len().saturating_sub(MOST_NAMED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Two devices, and their bandwidth beside the best of their kind.
struct Link {
    ends: [usize; 2],
    bandwidth: f64,
    best: f64,
}

impl Link {
    fn is_slow(&self) -> bool {
        self.bandwidth < SLOW_BESIDE_PEERS * self.best
    }

    fn speeds(&self) -> String {
        format!(
            "{}, where others reach {}",
            rate(self.bandwidth),
            rate(self.best)
        )
    }
}

impl Measurements {
    fn name_node(&self, node: usize) -> String {
        format!("node {node} ({})", self.places[node * self.per_node].host)
    }

    fn name_device(&self, rank: usize) -> String {
        let (place, node) = (&self.places[rank], rank / self.per_node);
        format!("device {} of node {node} ({})", place.device, place.host)
    }

    fn is_inside_nodes(&self, group: ProcessGroup) -> bool {
        group.stride < self.per_node && group.size <= self.per_node
    }

    fn scope(&self, group: ProcessGroup) -> &'static str {
        match self.is_inside_nodes(group) {
            true => "inside a node",
            false if group.stride == self.per_node => "between nodes",
            false => "over all devices",
        }
    }

    /// What NCCL sends through, if it is used.
    fn transports(&self) -> Option<Finding> {
        let all = || self.places.iter().map(|place| &place.nccl);
        let on_sockets = Vec::from_iter(all().enumerate().filter(|(_, it)| it.uses_sockets()));
        if let Some((_, first)) = on_sockets.first() {
            let nodes =
                BTreeSet::from_iter(on_sockets.iter().map(|(rank, _)| rank / self.per_node));
            let nodes = list(nodes.into_iter().map(|node| self.name_node(node)));
            let reasons =
                String::from_iter(first.reasons.iter().map(|it| format!(" NCCL said `{it}`.")));
            return Some(fault(
                "NCCL",
                format!(
                    "it fell back to TCP sockets on {nodes}.{reasons} Check that the job sees the RDMA devices, \
                     and that the cluster's NCCL plugin is on LD_LIBRARY_PATH"
                ),
            ));
        }
        let networks = BTreeSet::from_iter(all().filter_map(|it| it.network.clone()));
        let with = if all().any(|it| it.uses_gpu_direct) {
            "with"
        } else {
            "without"
        };
        let parts = [
            (!networks.is_empty())
                .then(|| format!("the network {}, {with} GPUDirect RDMA", list(networks))),
            (all().any(|it| it.uses_shared_memory))
                .then(|| "the host's memory between some GPUs of a node".into()),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        (!parts.is_empty()).then(|| fact("NCCL", format!("uses {}", parts.join(", and "))))
    }

    fn bandwidth(&self, timing: &Timing) -> Finding {
        let [slowest, fastest] = timing.range().map(rate);
        let speed = match slowest == fastest {
            true => slowest,
            false => format!("{slowest} to {fastest}"),
        };
        fact(
            name(timing),
            format!("{speed} {}", self.scope(timing.collective.group)),
        )
    }

    fn results(&self) -> Finding {
        let (mut kinds, mut ranks) = (BTreeSet::new(), BTreeSet::new());
        for timing in self.collectives.iter().chain(&self.pairs) {
            for (rank, sample) in timing.samples.iter().enumerate() {
                if sample.is_some_and(|sample| !sample.is_correct) {
                    kinds.insert(name(timing).to_owned());
                    ranks.insert(rank);
                }
            }
        }
        if ranks.is_empty() {
            return fact("results", "every element is right on every device".into());
        }
        let devices = list(ranks.into_iter().map(|rank| self.name_device(rank)));
        fault(
            "results",
            format!(
                "{} gave wrong numbers on {devices}. Do not train on these devices",
                list(kinds)
            ),
        )
    }

    /// Finds the fault that no comparison among devices shows: all links of a kind are slow.
    fn below_nominal(&self) -> Vec<String> {
        let check = |timing: &Timing| {
            let ([inside, between], group) = (self.nominal?, timing.collective.group);
            let (nominal, advice) = match self.is_inside_nodes(group) {
                true => (
                    inside,
                    "the devices' own links; for GPUs, with `nvidia-smi topo -m`",
                ),
                false if group.stride == self.per_node => {
                    (between, "the network, and that the job has all its cards")
                }
                false => return None,
            };
            let [_, fastest] = timing.range();
            (fastest < SLOW_BESIDE_NOMINAL * nominal).then(|| {
                let (scope, fastest, nominal) = (self.scope(group), rate(fastest), rate(nominal));
                format!("every link {scope} is slow: {fastest} at best, where `ft plan` assumes {nominal}. Check {advice}")
            })
        };
        let gathers =
            (self.collectives.iter()).filter(|it| it.collective.kind == CollectiveKind::AllGather);
        gathers.filter_map(check).collect()
    }

    /// Compares pairs of devices. Inside a node, only pairs at one distance are alike, since farther ones
    /// may cross more switches or more links of a torus. Between nodes, all are.
    fn below_peers(&self) -> Vec<String> {
        let (inside, between): (Vec<_>, Vec<_>) =
            (self.pairs.iter()).partition(|it| self.is_inside_nodes(it.collective.group));
        let links = |timings: &[&Timing]| {
            let best = timings.iter().map(|it| it.range()[1]).fold(0.0, f64::max);
            Vec::from_iter(timings.iter().flat_map(|it| it.groups()).map(|pair| Link {
                ends: [pair.ranks[0], pair.ranks[1]],
                bandwidth: pair.bandwidth,
                best,
            }))
        };
        let inside = inside.chunks(1).flat_map(links).collect();
        [
            self.blame(inside, "inside the node"),
            self.blame(links(&between), "to other nodes"),
        ]
        .concat()
    }

    /// Names the nodes, and then the devices, whose links are all slow, and then any other slow link.
    fn blame(&self, mut links: Vec<Link>, direction: &str) -> Vec<String> {
        let (mut found, size) = (Vec::new(), self.places.len());
        let name_node: fn(&Self, usize) -> String = Self::name_node;
        for (ranks, name) in [(self.per_node, name_node), (1, Self::name_device)] {
            for suspect in 0..size / ranks {
                let touches = |link: &Link| link.ends.iter().any(|end| end / ranks == suspect);
                let own = Vec::from_iter(links.iter().filter(|link| touches(link)));
                // With only one partner, either end may be at fault.
                let ends = BTreeSet::from_iter(
                    own.iter().flat_map(|link| link.ends.map(|end| end / ranks)),
                );
                if ends.len() != 2 && own.len() > 1 && own.iter().all(|link| link.is_slow()) {
                    let (suspect, speeds) = (name(self, suspect), own[0].speeds());
                    found.push(format!(
                        "{suspect} is slow on all its links {direction}: {speeds}"
                    ));
                    links.retain(|link| !touches(link));
                }
            }
        }
        links.retain(Link::is_slow);
        found.extend(links.iter().take(MOST_NAMED).map(|link| {
            let [one, other] = link.ends.map(|rank| self.name_device(rank));
            format!("between {one} and {other}: {}", link.speeds())
        }));
        found.extend(
            (links.len() > MOST_NAMED)
                .then(|| format!("and {} more {direction}", links.len() - MOST_NAMED)),
        );
        found
    }
}

fn name(timing: &Timing) -> &'static str {
    match timing.collective.kind {
        CollectiveKind::AllReduce(_) => "all-reduce",
        CollectiveKind::AllGather => "all-gather",
        CollectiveKind::ReduceScatter => "reduce-scatter",
        CollectiveKind::AllToAll => "all-to-all",
    }
}
