//! Measures the links of a job: each collective inside and between the nodes, and then pairs of devices.

use std::{fs, iter::successors};

use anyhow::{Result, anyhow, ensure};
use tempfile::NamedTempFile;

use super::{
    benchmark::Benchmark,
    measurements::{Measurements, Place},
    nccl_log::NcclTransports,
};
use crate::{config::Settings, plan::Chip};
use ft_config::BadConfig;
use ft_graph::{Collective, CollectiveKind, ProcessGroup, Reduce};
use ft_runtime::comm::{World, log_nccl_to};

/// A message of this size is bound by bandwidth, and not by latency, on any accelerator's links.
const ACCELERATOR_BYTES: usize = 256 << 20;
const CPU_BYTES: usize = 256 << 10;
const KINDS: [CollectiveKind; 4] = [
    CollectiveKind::AllReduce(Reduce::Sum),
    CollectiveKind::AllGather,
    CollectiveKind::ReduceScatter,
    CollectiveKind::AllToAll,
];

/// Every rank must call it, and each gets all the measurements.
pub fn measure_links(settings: &Settings, world: &World) -> Result<Measurements> {
    ensure!(
        world.size() > 1,
        BadConfig::mark(anyhow!(
            "one device has no links to measure: give --devices or --nodes above 1, or run `ft doctor` alone to test its kernels"
        ))
    );
    let (mut world, config) = (world.clone(), settings.device());
    let nccl_log = config.uses_cuda().then(NamedTempFile::new).transpose()?;
    nccl_log.iter().for_each(|file| log_nccl_to(file.path()));
    let backend = settings.open_backend(&mut world)?;
    let (mesh, device) = (settings.mesh_of(&world)?, backend.describe());
    let accelerator = backend.accelerator().filter(|device| device.name != "cpu");
    let bytes = accelerator
        .as_ref()
        .map_or(CPU_BYTES, |_| ACCELERATOR_BYTES);
    let (size, rank, per_node) = (world.size(), world.rank(), world.size() / mesh.nodes);
    log::info!("Measuring the links between {size} devices");
    let mut benchmark = Benchmark::new(backend, &world, mesh, bytes)?;

    let stages = [
        ProcessGroup::all(per_node),
        ProcessGroup::new(mesh.nodes, per_node),
    ];
    let mut groups = Vec::from_iter(stages.into_iter().filter(|group| group.size > 1));
    groups.extend((groups.len() > 1).then_some(ProcessGroup::all(size)));
    let mut collectives = Vec::new();
    for group in groups {
        for kind in KINDS {
            collectives.push(benchmark.time(Collective { kind, group }, true)?);
        }
    }
    let mut pairs = Vec::new();
    for group in pairings(size, per_node) {
        // All the ranks of an XLA program must run it.
        if !config.uses_pjrt() || (0..size).all(|rank| is_paired(group, rank, size, per_node)) {
            let (kind, takes_part) = (
                CollectiveKind::AllGather,
                is_paired(group, rank, size, per_node),
            );
            pairs.push(benchmark.time(Collective { kind, group }, takes_part)?);
        }
    }

    let log = nccl_log.map(|file| fs::read(file.path())).transpose()?;
    let place = Place {
        host: sysinfo::System::host_name().unwrap_or_default(),
        device: world.local_rank(),
        nccl: NcclTransports::read(
            &String::from_utf8_lossy(&log.unwrap_or_default()),
            mesh.nodes > 1,
        ),
    };
    // A PCIe card has neither the links nor the network of the server whose chip it shares.
    let chip = (accelerator.as_ref())
        .filter(|device| !device.name.to_lowercase().contains("pcie"))
        .and_then(|device| Chip::named_in(&device.name));
    Ok(Measurements {
        device,
        has_links: accelerator.is_some(),
        places: world.all_gather_object(place)?,
        per_node,
        nominal: chip.map(|chip| stages.map(|group| chip.bandwidth(group, per_node))),
        collectives,
        pairs,
    })
}

/// Pairs of devices 1, 2, 4... apart inside a node, and then of like devices 1, 2, 4... nodes apart. A device
/// so meets several partners in few rounds, which tells its own fault from a partner's.
pub(super) fn pairings(size: usize, per_node: usize) -> impl Iterator<Item = ProcessGroup> {
    let doubling = |first: usize, end: usize| {
        successors(Some(first), |stride| Some(stride * 2)).take_while(move |&stride| stride < end)
    };
    (doubling(1, per_node).chain(doubling(per_node, size)))
        .map(|stride| ProcessGroup::new(2, stride))
}

/// Whether a rank's partner exists, and is in its node if the pairing is one inside nodes.
pub(super) fn is_paired(group: ProcessGroup, rank: usize, size: usize, per_node: usize) -> bool {
    let is_near = |member: usize| group.stride >= per_node || member / per_node == rank / per_node;
    group
        .members(rank)
        .all(|member| member < size && is_near(member))
}
