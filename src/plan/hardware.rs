//! The nominal figures of known accelerators, for planning without one attached.

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};

use ft_graph::{Feeds, Graph, ProcessGroup};
use ft_runtime::{
    backend::{Accelerator, Backend, Buckets, Native, Probe, Program, gpu},
    kernels::cuda,
};

const GPUS_IN_A_NODE: usize = 8;
const MAX_DEVICES: usize = 1 << 16;

/// A kind of accelerator, by its nominal figures.
#[derive(Clone, Copy, Debug)]
pub struct Chip {
    pub name: &'static str,
    /// The memory that a program can use. For a TPU it is XLA's limit. For a GPU it is what CUDA
    /// reports, less 0.5 GiB for the context and the 2 GiB that a run leaves free.
    gibibytes: f64,
    /// Peak TFLOP/s of dense matmuls in bf16 and in f32.
    teraflops: [f64; 2],
    /// The GB/s that a device can send within its node or TPU slice, and to other nodes or slices.
    links: [f64; 2],
}

const fn chip(name: &'static str, gibibytes: f64, teraflops: [f64; 2], links: [f64; 2]) -> Chip {
    Chip {
        name,
        gibibytes,
        teraflops,
        links,
    }
}

/// On a TPU, an f32 matmul takes six bf16 passes.
const fn tpu(name: &'static str, gibibytes: f64, teraflops: f64, links: [f64; 2]) -> Chip {
    chip(name, gibibytes, [teraflops, teraflops / 6.0], links)
}

/// A GPU's network is that of NVIDIA's DGX, and an L4's that of Google Cloud's G2. An RTX card is
/// taken to have PCIe within its machine and 10 Gb/s beyond, and its matmuls to sum in f32.
const CHIPS: [Chip; 13] = [
    chip("rtx3090", 21.0, [71.2, 35.6], [32.0, 1.25]),
    chip("rtx4090", 21.0, [165.2, 82.6], [32.0, 1.25]),
    chip("rtx5090", 28.5, [209.5, 104.8], [64.0, 1.25]),
    chip("l4", 19.5, [121.0, 30.3], [32.0, 1.5]),
    chip("a100", 76.5, [312.0, 19.5], [300.0, 25.0]),
    chip("h100", 76.5, [989.0, 67.0], [450.0, 50.0]),
    chip("h200", 137.0, [989.0, 67.0], [450.0, 50.0]),
    chip("b200", 175.5, [2250.0, 75.0], [900.0, 50.0]),
    tpu("v4", 30.75, 275.0, [90.0, 6.25]),
    tpu("v5e", 15.75, 197.0, [90.0, 3.125]),
    tpu("v5p", 95.0, 459.0, [180.0, 6.25]),
    tpu("v6e", 31.25, 918.0, [180.0, 12.5]),
    // Each of a TPU7x's two chiplets is a device, with half of the chip's figures.
    tpu("tpu7x", 94.75, 1153.5, [90.0, 6.25]),
];

/// Google Cloud's machine types, and the gigabytes a second that each GPU can send to other nodes.
const NODES: [(&str, &str, f64); 7] = [
    ("a4", "b200-8", 50.0),
    ("a4-highgpu-8g", "b200-8", 50.0),
    ("a3", "h100-8", 12.5),
    ("a3-high", "h100-8", 12.5),
    ("a3-highgpu-8g", "h100-8", 12.5),
    ("a3-ultra", "h200-8", 50.0),
    ("a3-ultragpu-8g", "h200-8", 50.0),
];

impl Chip {
    /// The chip that a device's own name mentions.
    pub fn named_in(device: &str) -> Option<Self> {
        let device = device
            .to_lowercase()
            .replace("v5 lite", "v5e")
            .replace("v6 lite", "v6e");
        // A suffix such as `Ti` or `Laptop GPU` names another chip.
        if let Some((_, model)) = device.split_once("rtx ") {
            return CHIPS
                .into_iter()
                .find(|chip| chip.name == format!("rtx{model}"));
        }
        // libtpu calls a v5p `TPU v5`.
        let device = if device == "tpu v5" {
            "v5p"
        } else {
            device.as_str()
        };
        let mentioned = |chip: &Self| device.split([' ', '-']).any(|word| word == chip.name);
        CHIPS.into_iter().find(mentioned)
    }

    pub fn is_tpu(self) -> bool {
        self.name.starts_with('v') || self.name.starts_with("tpu")
    }

    /// Peak FLOP/s of matmuls in `dtype`.
    pub fn peak(self, dtype: DType) -> f64 {
        let [bf16, f32] = self.teraflops;
        1e12 * if dtype == DType::BF16 { bf16 } else { f32 }
    }

    /// The devices that share fast links, if a machine or a slice is said to have this many.
    pub fn node_size(self, devices: usize) -> usize {
        let most = if self.is_tpu() {
            devices
        } else {
            GPUS_IN_A_NODE
        };
        (1..=most)
            .rfind(|&size| devices.is_multiple_of(size))
            .unwrap_or(1)
    }

    /// The bytes a second that each member of a group can send, given the devices in a node or slice.
    pub fn bandwidth(self, group: ProcessGroup, devices_per_node: usize) -> f64 {
        let devices_per_node = self.node_size(devices_per_node);
        let [within, beyond] = self.links.map(|gigabytes| gigabytes * 1e9);
        match group.size * group.stride <= devices_per_node {
            true => within,
            // The group's members on one node pool their network cards to reach other nodes.
            false => within.min(beyond * (devices_per_node / group.stride).max(1) as f64),
        }
    }
}

/// A chip, and the number of devices if the topology's name gives one.
pub type Topology = (Chip, Option<usize>);

/// Reads a value of `compile_topology`.
pub fn topology(name: &str) -> Result<Topology> {
    let lower = name
        .trim()
        .to_lowercase()
        .replace("v5litepod", "v5e")
        .replace("v7x", "tpu7x")
        .replace("rtx-", "rtx");
    let plain = lower
        .trim_start_matches("tpu-")
        .trim_start_matches("nvidia-");
    let node = NODES.into_iter().find(|&(node, ..)| node == plain);
    let plain = node.map_or(plain, |(_, gpus, _)| gpus);
    let (kind, count) = plain
        .split_once('-')
        .map_or((plain, None), |(kind, count)| (kind, Some(count)));
    let chip = CHIPS.into_iter().find(|chip| chip.name == kind);
    let read = |mut chip: Chip| {
        if let Some((.., network)) = node {
            chip.links[1] = network;
        }
        let Some(count) = count else {
            return Some((chip, None));
        };
        let mut sides = count.split('x');
        let product = sides.try_fold(1_usize, |all, side| all.checked_mul(side.parse().ok()?))?;
        // TPU v4, v5p and 7x slices are named by their cores, two to a chip, or by their sides in chips.
        let (unit, devices) = match (kind, count.contains('x')) {
            ("v4" | "v5p", false) => (2, product / 2),
            ("tpu7x", false) => (2, product),
            ("tpu7x", true) => (1, product.checked_mul(2)?),
            _ => (1, product),
        };
        let is_whole = product.is_multiple_of(unit) && (1..=MAX_DEVICES).contains(&product);
        is_whole.then_some((chip, Some(devices)))
    };
    chip.and_then(read).with_context(|| {
        format!(
            "compile_topology={name} is not known: give one of {} with a count, as in h100-8 or \
             v5e-256, or one of {}",
            CHIPS.map(|chip| chip.name).join(", "),
            NODES.map(|(node, ..)| node).join(", ")
        )
    })
}

/// A backend that can only say how much memory a program would take.
pub struct PlanOnlyBackend {
    pub device: Accelerator,
    /// Whether programs are laid out as the CUDA backend would. Otherwise they are as on the CPU.
    pub is_gpu: bool,
}

impl From<Chip> for PlanOnlyBackend {
    fn from(chip: Chip) -> Self {
        let (name, buckets) = match chip.is_tpu() {
            true => (
                format!("TPU {}", chip.name.replace("tpu", "v")),
                Buckets::POWERS_OF_TWO,
            ),
            false => (chip.name.to_uppercase(), Buckets::COARSE),
        };
        let device = Accelerator {
            has_fp8: !chip.is_tpu() && !["rtx3090", "a100"].contains(&chip.name),
            name,
            free_bytes: (chip.gibibytes * f64::from(1 << 30)) as usize,
            buckets,
        };
        Self {
            device,
            is_gpu: !chip.is_tpu(),
        }
    }
}

impl PlanOnlyBackend {
    fn absent<T>(&self) -> Result<T> {
        bail!("the {} is only planned for", self.device.name)
    }
}

impl Backend for PlanOnlyBackend {
    fn describe(&self) -> String {
        self.device.name.clone()
    }

    fn fastest_dtype(&self) -> DType {
        DType::BF16
    }

    fn accelerator(&self) -> Option<Accelerator> {
        Some(self.device.clone())
    }

    fn workspace_bytes(&self, graph: &Graph) -> Result<usize> {
        if !self.is_gpu {
            return Ok(Native::slot_bytes(graph)?.device);
        }
        // An H100's figures serve for any GPU, since they size only a few rows of partial sums.
        let chip = cuda::GpuProperties {
            name: self.describe(),
            capability: 90,
            multiprocessors: 132,
            shared_bytes: 227 << 10,
        };
        gpu::workspace_bytes(graph, &chip)
    }

    fn put(&mut self, _: &str, _: Tensor) -> Result<()> {
        self.absent()
    }

    fn get(&self, _: &str) -> Result<Tensor> {
        self.absent()
    }

    fn compile(&mut self, _: Graph) -> Result<Program> {
        self.absent()
    }

    fn run(&mut self, _: Program, _: &Feeds, _: Probe) -> Result<Vec<Tensor>> {
        self.absent()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topology_is_read_as_its_vendor_names_it() {
        let read = |name| topology(name).ok().map(|(chip, count)| (chip.name, count));
        assert_eq!(read("H100"), Some(("h100", None)));
        assert_eq!(read("a4-highgpu-8g"), Some(("b200", Some(8))));
        assert_eq!(read("v5e-256"), Some(("v5e", Some(256))));
        assert_eq!(read("tpu-v5litepod-2x4"), Some(("v5e", Some(8))));
        assert_eq!(read("v5p-128"), read("v5p-4x4x4"));
        assert_eq!(read("tpu7x-128"), Some(("tpu7x", Some(128))));
        assert_eq!(read("tpu7x-128"), read("v7x-4x4x4"));
        for name in [
            "tpu7x-3",
            "",
            "h100-",
            "h100-0",
            "v4-3",
            "v9-8",
            "v5e-99999999999x99999999999",
        ] {
            assert_eq!(read(name), None, "{name}");
        }
        assert_eq!(
            Chip::named_in("NVIDIA H100 80GB HBM3").unwrap().name,
            "h100"
        );
        assert!(Chip::named_in("NVIDIA L40S").is_none());
        assert!(Chip::named_in("NVIDIA GeForce RTX 4090 Laptop GPU").is_none());
        assert_eq!(read("RTX-5090-2"), Some(("rtx5090", Some(2))));
        for (kind, name) in [
            ("TPU v5", "v5p"),
            ("TPU v5 lite", "v5e"),
            ("TPU v6 lite", "v6e"),
            ("TPU7x", "tpu7x"),
            ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ] {
            assert_eq!(Chip::named_in(kind).unwrap().name, name);
        }
    }

    #[test]
    fn a_machine_type_has_its_own_network() {
        let mesh = ft_graph::Mesh {
            data: 2,
            fsdp: 8,
            tensor: 1,
            ..ft_graph::Mesh::ALONE
        };
        let between_nodes = |name| topology(name).unwrap().0.bandwidth(mesh.data_group(), 8);
        assert_eq!(["h100-8", "a3"].map(between_nodes), [50e9, 12.5e9]);
    }
}
