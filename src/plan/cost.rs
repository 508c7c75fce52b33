//! Estimates a step's collective traffic and its time.

use serde::Serialize;

use super::{hardware::Chip, search::StepProgram};
use crate::engine::inner_dim;
use ft_graph::{Graph, Mesh, Phase, ProcessGroup, passes::overlapped_transfers};

/// The share of its nominal peak that an accelerator is assumed to reach while it computes.
const ACCELERATOR_SHARE: f64 = 0.55;
/// The share of a matmul peak measured on this machine that a step is assumed to reach.
const MEASURED_SHARE: f64 = 0.75;
/// Bytes a second between devices whose links are not known.
const UNKNOWN_LINK: f64 = 10e9;
/// Bytes a second between processes on one CPU.
const LOOPBACK: f64 = 0.3e9;

/// The bytes that each device sends in a step, along each axis of the mesh.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub data: usize,
    pub fsdp: usize,
    pub context: usize,
    pub tensor: usize,
    pub total: usize,
    /// The part of the total that is sent in groups that span nodes or TPU slices.
    pub between_nodes: usize,
}

/// The bytes that one collective of a program has a device send in a step.
struct Transfer {
    bytes: usize,
    group: ProcessGroup,
    /// Whether other blocks compute meanwhile. Otherwise its layer waits for it.
    is_overlapped: bool,
}

fn transfers<'a>(
    step: impl IntoIterator<Item = &'a StepProgram>,
) -> impl Iterator<Item = Transfer> {
    step.into_iter()
        .flat_map(|StepProgram { graph, runs, .. }| {
            let nodes = graph.nodes.iter().zip(overlapped_transfers(graph));
            nodes.filter_map(move |(node, is_overlapped)| {
                let collective = node.collective()?;
                Some(Transfer {
                    bytes: runs.saturating_mul(collective.bytes_sent(graph.shape(node.inputs[0]))),
                    group: collective.group,
                    is_overlapped,
                })
            })
        })
}

impl Traffic {
    pub(super) fn of<'a>(mesh: Mesh, step: impl IntoIterator<Item = &'a StepProgram>) -> Self {
        let mut traffic = Self::default();
        for Transfer {
            bytes,
            group,
            is_overlapped,
        } in transfers(step)
        {
            let span = group.size * group.stride;
            let axis = match span {
                _ if span <= mesh.tensor => &mut traffic.tensor,
                _ if group == mesh.context_group() && !is_overlapped => &mut traffic.context,
                _ if span <= mesh.model_group().size => &mut traffic.fsdp,
                _ => &mut traffic.data,
            };
            let between_nodes = mesh
                .crosses_nodes(group)
                .then_some(&mut traffic.between_nodes);
            for sum in [axis, &mut traffic.total].into_iter().chain(between_nodes) {
                *sum = sum.saturating_add(bytes);
            }
        }
        traffic
    }
}

/// How fast one device computes and sends.
pub enum Speed {
    /// A known accelerator, its peak FLOP/s, and the devices in a node or a TPU slice.
    Nominal(Chip, f64, usize),
    /// The FLOP/s measured on an accelerator that is not in the table of chips.
    Measured(f64),
    /// The FLOP/s measured on a CPU, divided among its processes.
    Cpu(f64),
}

impl Speed {
    /// The seconds that a device takes for `flops` model FLOPs, in a step of these programs.
    pub(super) fn step_time(&self, flops: f64, step: &[StepProgram]) -> f64 {
        let rate = match *self {
            Self::Nominal(_, peak, _) => ACCELERATOR_SHARE * peak,
            Self::Measured(peak) | Self::Cpu(peak) => MEASURED_SHARE * peak,
        };
        let computing = flops * recompute_factor(&step[0].graph) / rate;
        let (mut blocking, mut overlapped) = (0.0, 0.0);
        for Transfer {
            bytes,
            group,
            is_overlapped,
        } in transfers(step)
        {
            let bandwidth = match *self {
                Self::Nominal(chip, _, devices_per_node) => chip.bandwidth(group, devices_per_node),
                Self::Measured(_) => UNKNOWN_LINK,
                Self::Cpu(_) => LOOPBACK,
            };
            let seconds = if is_overlapped {
                &mut overlapped
            } else {
                &mut blocking
            };
            *seconds += bytes as f64 / bandwidth;
        }
        match self {
            Self::Cpu(_) => computing + blocking + overlapped,
            _ => (computing + blocking).max(overlapped),
        }
    }
}

/// A graph's matmul FLOPs with recomputation, divided by those without it.
fn recompute_factor(graph: &Graph) -> f64 {
    let (mut all, mut useful) = (0.0, 0.0);
    for node in &graph.nodes {
        let elements = graph.shape(node.outputs[0]).elements();
        let operations = inner_dim(graph, node).unwrap_or(0) as f64 * elements as f64;
        all += operations;
        if node.origin.phase != Phase::Recompute {
            useful += operations;
        }
    }
    all / useful.max(1.0)
}
