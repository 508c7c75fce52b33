//! The tuned CPU backend: custom kernels over Candle tensors, with memory planned ahead of the run.

mod arguments;
mod buffer;
mod executable;
mod generation;
mod kernel;
mod lower;
mod operand;
mod pages;
mod quantized;
mod recurrent;
mod scratch;

use std::{collections::HashMap, mem};

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Backend, Feeds, Probe, Program, check_input, ranks::check_mesh};
use crate::{
    comm::World,
    kernels::cpu::{Float, instruction_set, int8::Int8Engine, matmul::MatmulEngine, stay_awake},
};
pub(super) use buffer::{CpuBuffer, borrow};
use executable::{CpuExecutable, RunBuffers};
use ft_graph::{Builder, Composite, Graph, Input, Node, Op, Shape, passes::decompose};
use lower::CpuLowering;

/// The size of a program's working buffers: those on the device, and those offloaded to the host.
#[derive(Clone, Copy, Debug)]
pub struct SlotBytes {
    pub device: usize,
    pub offloaded: usize,
}

/// Runs programs on this machine's CPU.
pub struct Native {
    lowering: CpuLowering,
    world: World,
    /// The kernels' own thread pool, so that a kernel never queues behind tokenisation.
    threads: ThreadPool,
    state: HashMap<String, CpuBuffer>,
    /// The checked state of the program that ran last. Looking it up again would take 7% of a small
    /// model's decoding step. Any change to `state` or to the programs' numbers clears it.
    bound: Option<(usize, Vec<CpuBuffer>)>,
    /// Working buffers, largest first. All programs share them, since only one runs at a time.
    slots: Vec<CpuBuffer>,
    /// Whether the working memory is [lent](Backend::lend_workspace).
    is_lent: bool,
    /// The sizes that `slots` had before `is_lent` last changed, and will have when it changes back.
    other_slots: Vec<usize>,
    programs: Vec<CpuExecutable>,
    /// Whether the weights have been moved into huge pages.
    has_huge_pages: bool,
}

impl Native {
    /// A backend with the best kernels for this CPU, on as many threads as Candle would use.
    pub fn new() -> Result<Self> {
        Self::with(
            MatmulEngine::best(Float::Bf16),
            candle_core::utils::get_num_threads(),
        )
    }

    /// A backend for one rank of a job. The ranks on a machine divide its cores between them,
    /// unless `RAYON_NUM_THREADS` is set.
    pub fn for_rank(world: &World) -> Result<Self> {
        let is_set = std::env::var_os("RAYON_NUM_THREADS").is_some();
        let sharers = if is_set { 1 } else { world.local_size() };
        let threads = (candle_core::utils::get_num_threads() / sharers).max(1);
        Ok(Self::with(MatmulEngine::best(Float::Bf16), threads)?.in_world(world.clone()))
    }

    /// A backend that uses this engine for bf16 matmuls, on this many threads.
    pub fn with(bf16: MatmulEngine, threads: usize) -> Result<Self> {
        let threads = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("kernel-{index}"));
        Ok(Self {
            lowering: CpuLowering { bf16, int8: None },
            world: World::alone(),
            threads: threads
                .build()
                .context("cannot start the kernels' threads")?,
            state: HashMap::new(),
            bound: None,
            slots: Vec::new(),
            is_lent: false,
            other_slots: Vec::new(),
            programs: Vec::new(),
            has_huge_pages: false,
        })
    }

    /// Makes the backend use this engine for int8 matmuls, in place of the fastest.
    pub fn with_int8(mut self, engine: Int8Engine) -> Self {
        self.lowering.int8 = Some(engine);
        self
    }

    /// Runs one op with this CPU's best kernel, on the current thread pool.
    pub fn apply(op: Op, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut g = Builder::default();
        let feed = |(index, input): (usize, &Tensor)| g.feed(&index.to_string(), Shape::of(input));
        let feeds = Vec::from_iter(inputs.iter().enumerate().map(feed));
        let outputs = g.apply_all(op, &feeds);
        let (graph, node) = (&g.graph, &g.graph.nodes[0]);
        let kernel = CpuLowering::best()
            .kernel(graph, node)
            .with_context(|| format!("{node} has no CPU kernel"))?;
        let mut tensors = Vec::new();
        for (index, &output) in outputs.iter().enumerate() {
            let shape = graph.shape(output);
            tensors.push(
                match kernel.in_place.iter().find(|pair| pair.output == index) {
                    Some(pair) => inputs[pair.input]
                        .force_contiguous()?
                        .reshape(&shape.dims[..])?,
                    None => CpuBuffer::zeros(shape)?.tensor().clone(),
                },
            );
        }
        let [reads, writes] = [inputs, &tensors].map(|tensors| {
            tensors
                .iter()
                .map(CpuBuffer::new)
                .collect::<Result<Vec<_>>>()
        });
        let (reads, writes) = (reads?, writes?);
        let [reads, writes] = [&reads, &writes]
            .map(|buffers| Vec::from_iter(buffers.iter().map(|it| it.region(it.len()))));
        kernel.launch(graph, node, &World::alone(), &reads, &writes)?;
        Ok(tensors)
    }

    /// Decomposes the ops of a graph that [`Self::apply`] cannot run.
    pub fn lower(graph: Graph) -> Result<Graph> {
        decompose(graph, |graph, node| {
            CpuLowering::best().tuned(graph, node).is_some()
        })
    }

    /// Makes the backend one rank of a job.
    pub fn in_world(self, world: World) -> Self {
        Self { world, ..self }
    }

    /// The working memory that a graph needs on this backend. Other backends that work in place
    /// need about as much, so the planner uses this as their estimate too.
    pub fn slot_bytes(graph: &Graph) -> Result<SlotBytes> {
        let executable = CpuExecutable::new(graph.clone(), CpuLowering::best())?;
        let device = executable.plan().bytes();
        let offloaded = executable.slot_sizes().sum::<usize>() - device;
        Ok(SlotBytes { device, offloaded })
    }

    /// The ops of a graph that have no tuned kernel, and would run as plain Candle ops.
    pub fn untuned(&self, graph: &Graph) -> Vec<String> {
        let untuned = graph
            .nodes
            .iter()
            .filter(|node| self.lowering.tuned(graph, node).is_none());
        untuned.map(ToString::to_string).collect()
    }

    /// Moves the weights into huge pages when generation begins. Training reads each weight for many rows,
    /// and would gain too little to pay for the copy.
    fn prepare_to_decode(&mut self, graph: &Graph) {
        let attends = |node: &Node| matches!(node.op, Op::Composite(Composite::PagedAttention(_)));
        if self.has_huge_pages || !graph.nodes.iter().any(attends) {
            return;
        }
        self.has_huge_pages = true;
        let is_weight = |input: &&Input| graph.updates.iter().all(|it| it.0 != input.value);
        let weights = graph.state.iter().filter(is_weight);
        let buffers = weights.filter_map(|input| self.state.get(&*input.name));
        pages::make_huge(buffers.map(CpuBuffer::addresses));
    }

    /// Replaces the working buffers with those for a time in which the memory is lent, or is not.
    fn set_lent(&mut self, is_lent: bool) -> Result<()> {
        self.bound = None;
        if mem::replace(&mut self.is_lent, is_lent) == is_lent {
            return Ok(());
        }
        let held = self.slots.iter().map(CpuBuffer::len).collect();
        self.slots.drain(..).for_each(CpuBuffer::release);
        grow_slots(&mut self.slots, mem::replace(&mut self.other_slots, held))
    }

    fn has_bf16(&self) -> bool {
        !matches!(self.lowering.bf16, MatmulEngine::Gemm(_))
    }
}

/// Makes each working buffer at least as large as its entry in `sizes`.
fn grow_slots(slots: &mut Vec<CpuBuffer>, sizes: impl IntoIterator<Item = usize>) -> Result<()> {
    for (index, size) in sizes.into_iter().enumerate() {
        let zeros = || CpuBuffer::zeros(&Shape::new(DType::F32, [size.div_ceil(4)]));
        match slots.get_mut(index) {
            Some(slot) if slot.len() >= size => {}
            Some(slot) => *slot = zeros()?,
            None => slots.push(zeros()?),
        }
    }
    Ok(())
}

impl Backend for Native {
    fn collective_wait(&self) -> Option<std::time::Duration> {
        Some(self.world.collective_time())
    }

    fn describe(&self) -> String {
        let (threads, vectors) = (self.threads.current_num_threads(), instruction_set());
        let plural = if threads == 1 { "" } else { "s" };
        let bf16 = match self.lowering.bf16 {
            #[cfg(target_arch = "x86_64")]
            MatmulEngine::Amx(..) => " BF16 and AMX",
            _ if self.has_bf16() => " BF16",
            _ => "",
        };
        format!("{threads} CPU thread{plural} with {vectors}{bf16}")
    }

    fn fastest_dtype(&self) -> DType {
        if self.has_bf16() {
            DType::BF16
        } else {
            DType::F32
        }
    }

    fn put(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        self.bound = None;
        self.state.insert(name.into(), CpuBuffer::new(&tensor)?);
        Ok(())
    }

    fn put_zeros(&mut self, name: &str, shape: &Shape) -> Result<()> {
        self.bound = None;
        self.state.insert(name.into(), CpuBuffer::zeros(shape)?);
        Ok(())
    }

    fn commits_lazily(&self) -> bool {
        true
    }

    fn lend_workspace(&mut self, state: &[(String, Shape)]) -> Result<()> {
        self.set_lent(true)?;
        (state.iter()).try_for_each(|(name, shape)| self.put_zeros(name, shape))
    }

    fn reclaim_workspace(&mut self, state: &[(String, Shape)]) -> Result<()> {
        let lent = state.iter().filter_map(|it| self.state.remove(&it.0));
        lent.for_each(CpuBuffer::release);
        self.set_lent(false)
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        let buffer = self
            .state
            .get(name)
            .with_context(|| format!("there is no {name}"))?;
        Ok(buffer.tensor().clone())
    }

    fn workspace_bytes(&self, graph: &Graph) -> Result<usize> {
        let slots: usize = CpuExecutable::new(graph.clone(), self.lowering)?
            .slot_sizes()
            .sum();
        Ok(slots + scratch::bytes(graph, self.lowering, self.threads.current_num_threads()))
    }

    fn compile(&mut self, graph: Graph) -> Result<Program> {
        check_mesh(&graph, &self.world)?;
        self.prepare_to_decode(&graph);
        let executable = CpuExecutable::new(graph, self.lowering)?;
        grow_slots(&mut self.slots, executable.slot_sizes())?;
        self.programs.push(executable);
        Ok(Program(self.programs.len() - 1))
    }

    fn unload_from(&mut self, first: Program) -> Result<()> {
        self.bound = None;
        self.programs.truncate(first.0);
        Ok(())
    }

    fn run(&mut self, program: Program, feeds: &Feeds, probe: Probe) -> Result<Vec<Tensor>> {
        let executable = &self.programs[program.0];
        let graph = executable.graph();
        let fed =
            |input: &Input| CpuBuffer::new(check_input(graph, input, feeds.get(&*input.name))?);
        let held = |input: &Input| {
            let buffer = self.state.get(&*input.name);
            check_input(graph, input, buffer.map(CpuBuffer::tensor))?;
            buffer.cloned().context("missing state")
        };
        let state = match self.bound.take() {
            Some((last, state)) if last == program.0 => state,
            _ => {
                // The program may have been compiled while the other set of buffers was in use.
                grow_slots(&mut self.slots, executable.slot_sizes())?;
                graph.state.iter().map(held).collect::<Result<_>>()?
            }
        };
        let (_, state) = self.bound.insert((program.0, state));
        let memory = RunBuffers {
            feeds: graph.feeds.iter().map(fed).collect::<Result<_>>()?,
            state,
            slots: &self.slots,
            world: &self.world,
        };
        self.threads
            .install(|| stay_awake(|| executable.run(&memory, probe)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_runs_again_reads_replaced_state() -> Result<()> {
        let (mut g, shape) = (Builder::default(), Shape::new(DType::F32, [1]));
        let x = g.state("x", shape.clone());
        let sum = g.add(x, x);
        g.graph.outputs.push(sum);
        let mut native = Native::new()?;
        let program = native.compile(g.finish()?)?;
        for value in [1.0, 3.0, 0.0] {
            native.put_filled("x", &shape, value)?;
            let outputs = native.run(program, &Feeds::default(), Probe::None)?;
            assert_eq!(outputs[0].to_vec1::<f32>()?, [2.0 * value as f32]);
        }
        Ok(())
    }

    #[test]
    fn a_dtype_without_kernels_is_refused_and_not_read_as_f32() -> Result<()> {
        let mut g = Builder::default();
        let x = g.feed("x", Shape::new(DType::F16, [4]));
        let sum = g.add(x, x);
        let widened = g.to_f32(sum);
        g.graph.outputs.push(widened);
        let (graph, mut native) = (g.finish()?, Native::new()?);
        assert_eq!(native.untuned(&graph).len(), 2);

        let x = Tensor::new(&[1f32, -2.0, 0.5, 8.0], &candle_core::Device::Cpu)?;
        let feeds = Feeds::from([("x", x.to_dtype(DType::F16)?)]);
        let run =
            (native.compile(graph)).and_then(|program| native.run(program, &feeds, Probe::None));
        assert!(format!("{:#}", run.unwrap_err()).contains("holds only u8, u32, bf16 and f32"));
        Ok(())
    }
}
