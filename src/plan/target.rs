//! The devices that a plan is for: this machine's, or named ones.

use anyhow::{Result, ensure};

use super::{
    cost::Speed,
    hardware::{Chip, PlanOnlyBackend, Topology, topology},
};
use crate::{
    config::{self, Settings},
    engine::measure_peak,
    load::Model,
};
use ft_graph::Mesh;
use ft_runtime::{
    backend::{Backend, cuda, pjrt},
    comm::World,
};

/// The most ranks that can be planned for.
pub(super) const MAX_RANKS: usize = 1 << 20;

/// The options of `ft plan` that are not settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The devices on each node or TPU slice. By default this machine's, or more if the mesh needs more.
    pub devices: Option<usize>,
    /// The nodes or TPU slices. By default, `compile_topology_num_slices`.
    pub nodes: Option<usize>,
    /// Whether to read the data even if it must be downloaded.
    pub read_data: bool,
}

/// The devices and the mesh that a plan is for.
pub(super) struct Target {
    pub backend: Box<dyn Backend>,
    pub chip: Option<Chip>,
    pub mesh: Mesh,
    /// The devices in a node or a slice.
    pub devices_per_node: usize,
    /// Says what is planned for instead, when the settings' backend cannot run on this machine.
    pub note: Option<String>,
}

impl Target {
    pub fn new(settings: &Settings, request: Request) -> Result<Self> {
        let (named, note) = hardware(settings)?;
        let nodes = request
            .nodes
            .unwrap_or(settings.compile_topology_num_slices);
        let needed = settings.named_ranks().min(MAX_RANKS);
        let asked = match request.devices.or(named.and_then(|(_, count)| count)) {
            None => settings.devices_on_each(request.nodes.unwrap_or(1))?,
            count => count,
        };
        let devices_per_node = match asked {
            Some(count) => count,
            None => {
                let here = if named.is_some() {
                    1
                } else {
                    settings.device().local_devices(None)?.count
                };
                // FSDP and tensor parallelism may span GPU nodes, but TPU slices are only data-parallel.
                let spanned = request.nodes.unwrap_or(1).min(MAX_RANKS);
                let mut counts = (here..).step_by(here);
                counts
                    .find(|count| (count * spanned).is_multiple_of(needed))
                    .unwrap_or(needed)
            }
        };
        let ranks = devices_per_node.saturating_mul(nodes);
        ensure!(
            ranks <= MAX_RANKS,
            "{ranks} devices are more than the {MAX_RANKS} that can be planned for"
        );
        let backend: Box<dyn Backend> = match named {
            Some((chip, _)) => Box::new(PlanOnlyBackend::from(chip)),
            None => {
                let own = settings.open_backend(&mut World::alone())?;
                // A backend with one device cannot compile a program for several.
                match own.accelerator().filter(|_| ranks > 1) {
                    Some(device) => Box::new(PlanOnlyBackend {
                        device,
                        is_gpu: settings.device().uses_cuda(),
                    }),
                    None => own,
                }
            }
        };
        let found = || Chip::named_in(&backend.accelerator()?.name);
        let chip = named.map(|(chip, _)| chip).or_else(found);
        let per_node = chip.map_or(devices_per_node, |chip| chip.node_size(devices_per_node));
        Ok(Self {
            chip,
            mesh: Mesh {
                nodes: ranks / per_node,
                ..settings.mesh(ranks)?
            },
            backend,
            devices_per_node,
            note,
        })
    }

    pub fn speed(&self, settings: &Settings, model: &Model) -> Result<Speed> {
        let dtype = model.precision.compute;
        let measure = || measure_peak(&mut *settings.open_backend(&mut World::alone())?, dtype);
        Ok(match (self.chip, self.backend.accelerator()) {
            (Some(chip), _) => Speed::Nominal(chip, chip.peak(dtype), self.devices_per_node),
            (None, Some(_)) => Speed::Measured(measure()?),
            (None, None) => Speed::Cpu(measure()? / self.devices_per_node as f64),
        })
    }
}

/// The topology to plan for, unless it is this machine's, and a note if the backend cannot run here.
fn hardware(settings: &Settings) -> Result<(Option<Topology>, Option<String>)> {
    let named = settings
        .compile_topology
        .as_deref()
        .map(topology)
        .transpose()?;
    let for_tpu = named.is_some_and(|(chip, _)| chip.is_tpu());
    let (unavailable, usual) = match settings.backend {
        config::Backend::Cuda if named.is_none() => {
            (cuda::count().err().map(|error| error.to_string()), "h100")
        }
        // A named topology is compiled for only on request, even on a TPU host.
        config::Backend::Auto if named.is_some() => return Ok((named, None)),
        _ if settings.device().uses_pjrt() => {
            (pjrt::why_unavailable(for_tpu).map(Into::into), "v5e")
        }
        _ => return Ok((named, None)),
    };
    let Some(reason) = unavailable else {
        return Ok((named, None));
    };
    let (planned, figures) = match named {
        Some(named) => (named, ", not XLA's".to_owned()),
        None => (topology(usual)?, format!(" for compile_topology={usual}")),
    };
    Ok((
        Some(planned),
        Some(format!(
            "the figures are ft's estimate{figures}, since {reason}"
        )),
    ))
}
