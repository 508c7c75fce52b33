//! The reference backend: runs every op by its decomposition, as plain Candle ops on any Candle
//! device.

use std::{collections::HashMap, time::Instant};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};

use super::{
    Accelerator, Backend, Feeds, Probe, Program, check_input, is_finite,
    native::CpuBuffer,
    primitives,
    ranks::{NonFiniteCheck, check_mesh},
};
use crate::comm::World;
use ft_graph::{
    Graph, Op, Primitive, Shape, Value,
    passes::{decompose, last_mentions},
};

/// A slow and simple backend, against which the tuned kernels are tested.
pub struct Reference {
    device: Device,
    accelerator: Option<Accelerator>,
    world: World,
    state: HashMap<String, Tensor>,
    programs: Vec<Graph>,
}

impl Reference {
    /// A reference backend on an accelerator, whose memory the planner then budgets for.
    pub fn on(device: Device, accelerator: Accelerator) -> Self {
        Self {
            accelerator: Some(accelerator),
            ..Self::new(device)
        }
    }

    pub fn new(device: Device) -> Self {
        Self {
            device,
            accelerator: None,
            world: World::alone(),
            state: HashMap::new(),
            programs: Vec::new(),
        }
    }

    /// Makes the backend one rank of a job. Its collectives go through the CPU, whatever its
    /// device.
    pub fn in_world(self, world: World) -> Self {
        Self { world, ..self }
    }

    fn evaluate(&self, primitive: &Primitive, inputs: &[Tensor], shape: &Shape) -> Result<Tensor> {
        Ok(match *primitive {
            Primitive::Rank => Tensor::new(self.world.rank() as u32, &self.device)?,
            Primitive::Collective(collective) => {
                let (input, mut output) = (CpuBuffer::new(&inputs[0])?, vec![0; shape.bytes()]);
                crate::comm::run_collective(
                    &self.world,
                    collective,
                    shape.dtype,
                    input.bytes(),
                    &mut output,
                )?;
                Tensor::from_raw_buffer(&output, shape.dtype, &shape.dims, &self.device)?
            }
            _ => primitives::evaluate(primitive, inputs, &self.device)?,
        })
    }
}

impl Backend for Reference {
    fn collective_wait(&self) -> Option<std::time::Duration> {
        Some(self.world.collective_time())
    }

    fn describe(&self) -> String {
        "plain Candle ops".into()
    }

    fn fastest_dtype(&self) -> DType {
        self.device.bf16_default_to_f32()
    }

    fn accelerator(&self) -> Option<Accelerator> {
        self.accelerator.clone()
    }

    fn put(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        self.state
            .insert(name.into(), tensor.to_device(&self.device)?.contiguous()?);
        Ok(())
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        let tensor = self.state.get(name);
        Ok((tensor.with_context(|| format!("there is no {name}"))?).to_device(&Device::Cpu)?)
    }

    fn workspace_bytes(&self, graph: &Graph) -> Result<usize> {
        let graph = decompose(graph.clone(), |_, _| false)?;
        let (last_uses, mut freed_after) = (last_mentions(&graph), vec![0; graph.nodes.len()]);
        let (mut alive, mut peak) = (0, 0);
        for (index, node) in graph.nodes.iter().enumerate() {
            let bytes = graph.shape(node.outputs[0]).bytes();
            if let Some(freed) = freed_after.get_mut(last_uses[node.outputs[0].index()]) {
                *freed += bytes;
            }
            alive += bytes;
            // A primitive may hold f32 copies of its bf16 inputs while it runs.
            let copies: usize = node
                .inputs
                .iter()
                .map(|&input| 2 * graph.shape(input).bytes())
                .sum();
            peak = peak.max(alive + copies);
            alive -= freed_after[index];
        }
        Ok(peak)
    }

    fn compile(&mut self, graph: Graph) -> Result<Program> {
        check_mesh(&graph, &self.world)?;
        self.programs.push(decompose(graph, |_, _| false)?);
        Ok(Program(self.programs.len() - 1))
    }

    fn unload_from(&mut self, first: Program) -> Result<()> {
        self.programs.truncate(first.0);
        Ok(())
    }

    fn run(&mut self, program: Program, feeds: &Feeds, mut probe: Probe) -> Result<Vec<Tensor>> {
        let graph = &self.programs[program.0];
        let mut values: HashMap<Value, Tensor> = HashMap::new();
        let fed = graph
            .feeds
            .iter()
            .map(|input| (input, feeds.get(&*input.name)));
        let held = graph
            .state
            .iter()
            .map(|input| (input, self.state.get(&*input.name)));
        for (input, tensor) in fed.chain(held) {
            values.insert(
                input.value,
                check_input(graph, input, tensor)?.to_device(&self.device)?,
            );
        }

        let (last_uses, mut check) = (last_mentions(graph), NonFiniteCheck::default());
        for (index, node) in graph.nodes.iter().enumerate() {
            let Op::Primitive(primitive) = &node.op else {
                bail!("{node} was not decomposed")
            };
            let started = Instant::now();
            let inputs: Vec<Tensor> = node
                .inputs
                .iter()
                .map(|input| values[input].clone())
                .collect();
            let output = (self.evaluate(primitive, &inputs, graph.shape(node.outputs[0])))
                .with_context(|| format!("{node} failed"))?;
            match &mut probe {
                Probe::Timing(record) => record(graph, node, started.elapsed()),
                Probe::NonFinite if must_be_finite(primitive) && !is_finite(&output)? => {
                    check.found(graph, node)?
                }
                _ => {}
            }
            values.insert(node.outputs[0], output);
            for input in node
                .inputs
                .iter()
                .filter(|input| last_uses[input.index()] == index)
            {
                values.remove(input);
            }
        }

        check.end()?;

        let updates: HashMap<Value, Value> = graph.updates.iter().copied().collect();
        for input in &graph.state {
            if let Some(new) = updates.get(&input.value) {
                self.state
                    .insert(input.name.to_string(), values[new].clone());
            }
        }
        Ok(graph
            .outputs
            .iter()
            .map(|output| values[output].clone())
            .collect())
    }
}

/// Whether a primitive's output must be finite. Decompositions mask with minus infinity, so the
/// outputs of other primitives may rightly be infinite.
fn must_be_finite(primitive: &Primitive) -> bool {
    matches!(
        primitive,
        Primitive::Dot(_) | Primitive::Gather | Primitive::Unary(_)
    )
}
