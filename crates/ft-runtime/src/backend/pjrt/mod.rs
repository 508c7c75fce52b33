//! TPUs and other XLA devices, through a PJRT plugin that is loaded at run time.
//!
//! One process drives all of a host's devices. Each device is a rank on a thread of its own, and
//! the threads share a client and its executables.

mod aot;
mod api;
mod compiler;
mod device_order;
mod discovery;
mod flags;
mod hlo;
mod host;
mod interface;
mod non_finite;
mod state;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};

use super::{Accelerator, Backend, Buckets, Feeds, NonFinite, Probe, Program, check_input};
use crate::comm::World;
pub use aot::compile_ahead;
use api::{Device, DeviceBuffer, DeviceDescription, ErrorCode, LoadedExecutable};
pub use discovery::{describe_host, tpu_chips, why_unavailable};
use ft_graph::{Graph, Mesh};
use hlo::{HloModule, StateBundle, XlaTarget};
use host::{Host, Started};
pub use interface::{AotProgram, AotReport, CompileTarget, CompilerStats, PjrtOptions};
use state::DeviceState;

/// How often a rank that is waiting for the others checks whether the job has failed.
const POLL: Duration = Duration::from_millis(200);

/// Opens this rank's backend. Every rank must call it, since it renumbers the ranks to follow their
/// devices' coordinates. Devices with no memory of their own divide `host_bytes` among them.
pub fn open(
    options: &PjrtOptions,
    mesh: Mesh,
    host_bytes: usize,
    world: &mut World,
) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Pjrt::new(options, mesh, host_bytes, world)?))
}

/// The StableHLO text of a graph for a platform, such as `tpu`. No plugin is needed.
pub fn stablehlo(graph: &Graph, platform: &str) -> Result<String> {
    Ok(HloModule::new(graph, XlaTarget::of(platform))?.text)
}

struct Pjrt {
    host: Arc<Host>,
    device: Device,
    /// The device of each rank of the job.
    mesh: Vec<DeviceDescription>,
    target: XlaTarget,
    /// The device's free memory before any weights were loaded.
    free_bytes: usize,
    world: World,
    state: DeviceState,
    programs: Vec<Arc<CompiledGraph>>,
}

/// A graph and its XLA executable.
struct CompiledGraph {
    graph: Graph,
    /// The executable's state arguments, each with whether the program updates it.
    bundles: Vec<(StateBundle, bool)>,
    /// Whether the program has several partitions, which the host's ranks must launch together.
    is_shared: bool,
    executable: Arc<LoadedExecutable>,
}

impl Pjrt {
    fn new(
        options: &PjrtOptions,
        mesh: Mesh,
        host_bytes: usize,
        world: &mut World,
    ) -> Result<Self> {
        let host = Host::join(discovery::plugin(options, None)?, options, world)?;
        let device = host.devices[world.local_rank()].clone();
        let devices = world.all_gather_object(device.description.clone())?;
        let order = device_order::order(&devices, mesh);
        world.renumber(&order)?;
        Ok(Self {
            mesh: order
                .into_iter()
                .map(|place| devices[place].clone())
                .collect(),
            target: XlaTarget::of(&host.platform),
            free_bytes: device
                .free_bytes()
                .unwrap_or(host_bytes / world.local_size()),
            host,
            device,
            world: world.clone(),
            state: DeviceState::default(),
            programs: Vec::new(),
        })
    }

    fn prepare(&self, graph: Graph) -> Result<CompiledGraph> {
        let module = HloModule::new(&graph, self.target)?;
        // Compiling is exempt from the timeout, since one host may compile for minutes while another finds
        // the program in its cache.
        let executable =
            (self.world).without_timeout(|| self.host.executable(&module, &self.mesh))?;
        Ok(CompiledGraph {
            graph,
            bundles: module.bundles,
            is_shared: module.partitions > 1,
            executable,
        })
    }

    fn execute(&mut self, program: &CompiledGraph, feeds: &Feeds) -> Result<Vec<Tensor>> {
        let CompiledGraph { graph, bundles, .. } = program;
        let mut arguments = Vec::new();
        for input in &graph.feeds {
            let tensor = check_input(graph, input, feeds.get(&*input.name))?;
            let buffer = DeviceBuffer::upload(
                &self.device,
                graph.shape(input.value),
                std::slice::from_ref(tensor),
            )?;
            arguments.push(Arc::new(buffer));
        }
        for (bundle, _) in bundles {
            arguments.push(self.state.buffer(bundle, &self.device)?);
        }

        let (mut outputs, done) = self.start(program, arguments)?;
        let updated = bundles.iter().filter(|(_, is_updated)| *is_updated);
        for ((bundle, _), buffer) in updated.zip(outputs.split_off(graph.outputs.len())) {
            self.state.replace(bundle, buffer);
        }
        self.world
            .with_timeout(|| done.wait_while(|| self.check_job()))?;
        let shapes = graph.outputs.iter().map(|&output| graph.shape(output));
        outputs
            .iter()
            .zip(shapes)
            .map(|(output, shape)| output.download(shape))
            .collect()
    }

    fn start(&self, program: &CompiledGraph, arguments: Vec<Arc<DeviceBuffer>>) -> Result<Started> {
        if !program.is_shared {
            let mut started = program
                .executable
                .start(&[&arguments], Some(&self.device), 0)?;
            return started.pop().context("the program did not start");
        }
        let started = self
            .host
            .start_together(&self.device, &program.executable, arguments)?;
        self.world.with_timeout(|| {
            loop {
                match started.recv_timeout(POLL) {
                    Ok(started) => return started,
                    Err(_) => self.check_job()?,
                }
            }
        })
    }

    fn check_job(&self) -> Result<()> {
        self.world
            .failure()
            .map_or(Ok(()), |failure| Err(failure.into()))
    }
}

impl Backend for Pjrt {
    fn describe(&self) -> String {
        match self.host.platform.as_str() {
            "cpu" => "XLA on the CPU".into(),
            _ => format!("XLA on {}", self.device.description.kind),
        }
    }

    fn fastest_dtype(&self) -> DType {
        match self.host.platform.as_str() {
            "cpu" => DType::F32,
            _ => DType::BF16,
        }
    }

    fn accelerator(&self) -> Option<Accelerator> {
        Some(Accelerator {
            has_fp8: false,
            name: self.device.description.kind.clone(),
            free_bytes: self.free_bytes,
            buckets: Buckets::POWERS_OF_TWO,
        })
    }

    fn put(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        self.state
            .put(name, tensor.to_device(&candle_core::Device::Cpu)?);
        Ok(())
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        self.state.get(name)
    }

    /// Only XLA knows a program's memory, so this compiles it. The executable is cached for when the graph
    /// is run.
    fn workspace_bytes(&self, graph: &Graph) -> Result<usize> {
        match self.prepare(graph.clone()) {
            Ok(prepared) => Ok(prepared.executable.executable.stats()?.workspace_bytes()),
            // The TPU compiler refuses a program that does not fit, which is reported as needing all the
            // memory.
            Err(error) if ErrorCode::RESOURCE_EXHAUSTED.is_cause_of(&error) => Ok(self.free_bytes),
            Err(error) => Err(error),
        }
    }

    fn compile(&mut self, graph: Graph) -> Result<Program> {
        self.programs.push(Arc::new(self.prepare(graph)?));
        Ok(Program(self.programs.len() - 1))
    }

    fn run(&mut self, program: Program, feeds: &Feeds, probe: Probe) -> Result<Vec<Tensor>> {
        let program = self.programs[program.0].clone();
        match probe {
            Probe::None => self.execute(&program, feeds),
            Probe::NonFinite => {
                let instrumented = self.prepare(non_finite::instrument(program.graph.clone()))?;
                let mut outputs = self.execute(&instrumented, feeds)?;
                let finite_nodes = outputs
                    .remove(program.graph.outputs.len())
                    .to_scalar::<f32>()?;
                match non_finite::checked_nodes(&program.graph).nth(finite_nodes as usize) {
                    Some(node) => bail!(NonFinite(node.to_string())),
                    None => Ok(outputs),
                }
            }
            Probe::Timing(record) if program.graph.nodes.len() == 1 => {
                let started = Instant::now();
                let outputs = self.execute(&program, feeds)?;
                record(&program.graph, &program.graph.nodes[0], started.elapsed());
                Ok(outputs)
            }
            Probe::Timing(_) => bail!(
                "profile=true times each op, but XLA fuses them: remove it, or use another backend"
            ),
        }
    }
}
