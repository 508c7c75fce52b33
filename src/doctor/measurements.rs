//! What a job's ranks measured of their links. A bandwidth is the bytes a second that one device sends,
//! which nccl-tests calls the bus bandwidth.

use serde::{Deserialize, Serialize};

use super::nccl_log::NcclTransports;
use ft_graph::Collective;

pub struct Measurements {
    /// The backend's description of a device.
    pub device: String,
    /// Whether the devices are accelerators. CPU ranks send every byte through node 0.
    pub has_links: bool,
    /// The device of each rank.
    pub places: Vec<Place>,
    /// The number of consecutive ranks in a node, or in a TPU slice.
    pub per_node: usize,
    /// The nominal bandwidths inside a node and between nodes, if the chip is a known one.
    pub nominal: Option<[f64; 2]>,
    /// Each kind of collective inside the nodes, between them, and over all devices.
    pub collectives: Vec<Timing>,
    /// All-gathers between pairs of devices, at each distance.
    pub pairs: Vec<Timing>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Place {
    pub host: String,
    /// The device's index on its host.
    pub device: usize,
    pub nccl: NcclTransports,
}

/// One collective, which all its process groups ran at once.
pub struct Timing {
    pub collective: Collective,
    /// Each rank's sample, or `None` if it took no part.
    pub samples: Vec<Option<Sample>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub bandwidth: f64,
    pub is_correct: bool,
}

/// One process group's bandwidth, which is that of its slowest rank.
pub struct GroupSpeed {
    pub ranks: Vec<usize>,
    pub bandwidth: f64,
}

impl Timing {
    pub fn groups(&self) -> impl Iterator<Item = GroupSpeed> {
        let group = self.collective.group;
        let firsts = (0..self.samples.len()).filter(move |&rank| group.index(rank) == 0);
        firsts.filter_map(move |first| {
            let ranks = Vec::from_iter(group.members(first));
            let bandwidth = ranks.iter().try_fold(f64::INFINITY, |least, &rank| {
                Some(least.min((*self.samples.get(rank)?)?.bandwidth))
            })?;
            Some(GroupSpeed { ranks, bandwidth })
        })
    }

    /// The bandwidths of the slowest and the fastest group.
    pub fn range(&self) -> [f64; 2] {
        let widen = |[least, most]: [f64; 2], group: GroupSpeed| {
            [least.min(group.bandwidth), most.max(group.bandwidth)]
        };
        self.groups().fold([f64::INFINITY, 0.0], widen)
    }
}
