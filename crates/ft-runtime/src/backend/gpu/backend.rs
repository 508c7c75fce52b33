//! The GPU backend: compiles programs, binds them to addresses and runs them.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::{
    attention::RaggedMasks,
    bound::BoundProgram,
    executable::{GpuExecutable, LoweredProgram, LoweringContext},
    layout::Addresses,
    lazy_zero_grad,
    store::{DeviceStore, allocate},
};
use crate::{
    backend::{
        Accelerator, Backend, Buckets, Probe, Program, check_input,
        native::{CpuBuffer, borrow},
    },
    kernels::cuda::{Driver, GpuProperties},
};
use ft_graph::{Feeds, Graph, Input, Shape, Value, passes::PackedWeight};

/// Device memory left free for CUDA graphs, and for kernels and buffers that libraries load lazily.
const RESERVE: usize = 2 << 30;
/// The most programs that keep their CUDA graphs, and the most graphs between them. A graph takes device
/// memory for every launch in it, and a run may meet any number of micro-batch sizes. A step that samples
/// goes through about forty programs, and a lower limit would capture each again at every step.
pub(super) const MAX_BOUND_PROGRAMS: usize = 64;
const MAX_CUDA_GRAPHS: usize = 2048;
/// A state tensor in the working memory is aligned as CUDA aligns an allocation.
const LENT_ALIGNMENT: usize = 256;

pub struct Gpu<D: Driver> {
    programs: Vec<CompiledProgram>,
    /// Declared before `driver` so that it is dropped first: a CUDA graph must not outlive the kernels
    /// that it launches.
    pub(super) bound: HashMap<Form, BoundProgram<D>>,
    pub(super) store: DeviceStore,
    /// The working memory on the device. All programs share it, since only one runs at a time.
    /// While the first arena is lent to state tensors, programs work in the second.
    arenas: [Option<Tensor>; 2],
    is_lent: bool,
    /// The address and size of the pinned host memory that programs offload activations to.
    pinned: (u64, usize),
    /// The names of the ops whose kernels failed the self-test, and which run as plain Candle ops.
    pub(super) disabled_ops: BTreeSet<String>,
    /// Whether attention runs through cuDNN where the mask allows.
    pub(super) uses_cudnn: bool,
    /// The ops whose fallback to plain Candle ops has been logged, so that each is logged once.
    pub(super) reported: BTreeSet<String>,
    /// The number of runs of any program so far, which is the clock for evicting CUDA graphs.
    runs: usize,
    rank: usize,
    pub(super) driver: D,
}

/// The result of the self-test.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SelfTestReport {
    /// The ops whose kernels disagreed with the reference backend.
    pub failed_ops: BTreeSet<String>,
    /// Whether cuDNN's attention was wrong, failed to run, or gave other bits the second time.
    pub cudnn_failed: bool,
    /// Whether results are wrong even with those kernels disabled, so that the tuned backend is
    /// unusable.
    pub is_unusable: bool,
}

struct CompiledProgram {
    executable: GpuExecutable,
    /// The feeds that hold the masks of the attention nodes that cuDNN may run.
    spans: Vec<Value>,
}

/// One of the ways in which a program runs, each of which has its own steps and CUDA graphs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub program: usize,
    /// Whether it overwrites lazily zeroed gradients, rather than adding to them.
    overwrites_gradients: bool,
    uses_cudnn: bool,
    /// Whether it works in the second arena.
    is_lent: bool,
}

impl<D: Driver> Gpu<D> {
    pub fn new(driver: D, rank: usize) -> Self {
        Self {
            programs: Vec::new(),
            bound: HashMap::new(),
            uses_cudnn: driver.has_cudnn(),
            store: DeviceStore::default(),
            arenas: [None, None],
            is_lent: false,
            pinned: (0, 0),
            disabled_ops: BTreeSet::new(),
            reported: BTreeSet::new(),
            runs: 0,
            rank,
            driver,
        }
    }

    /// Stops using what failed the self-test, and warns of it.
    pub fn disable_kernels(&mut self, report: &SelfTestReport) {
        self.disabled_ops.clone_from(&report.failed_ops);
        self.uses_cudnn &= !report.cudnn_failed;
        let kernels = report
            .failed_ops
            .iter()
            .map(|op| format!("the kernel for {op}"));
        for culprit in kernels.chain(report.cudnn_failed.then(|| "cuDNN's attention".into())) {
            log::warn!(
                "{culprit} failed its check on this {}, so it will not be used. `ft doctor` shows how",
                self.driver.chip().name
            );
        }
    }

    /// Drops all programs, state and working memory.
    pub(super) fn clear(&mut self) {
        (self.programs, self.bound, self.store, self.arenas) = Default::default();
        self.is_lent = false;
        self.reported.clear();
    }

    fn context(&self, addresses: Addresses) -> LoweringContext<'_> {
        LoweringContext {
            chip: self.driver.chip(),
            rank: self.rank,
            disabled_ops: &self.disabled_ops,
            addresses,
            bf16_copies: HashMap::new(),
            overwrites_gradients: false,
        }
    }

    /// Lowers a program at placeholder addresses, to learn its scratch memory and its fallbacks.
    pub(super) fn dry_run(&self, executable: &GpuExecutable) -> LoweredProgram {
        executable.lower(&self.context(placeholder_addresses(executable)))
    }

    /// Grows an arena to at least this size, and returns its address.
    fn grow_arena(&mut self, index: usize, bytes: usize) -> Result<u64> {
        let (arena, words) = (&mut self.arenas[index], bytes.div_ceil(4));
        if arena.as_ref().is_none_or(|it| it.elem_count() < words) {
            self.store.generation += 1;
            *arena = None;
            self.driver.finish()?;
            *arena = Some(allocate(&self.driver, &Shape::new(DType::F32, [words]))?);
        }
        (self.driver).address(arena.as_ref().context("there is no working memory")?)
    }

    /// Grows the working memory on the device and on the host to at least these sizes. Returns its
    /// address on the device.
    fn reserve(&mut self, device_bytes: usize, host_bytes: usize) -> Result<u64> {
        let address = self.grow_arena(self.is_lent.into(), device_bytes)?;
        if self.pinned.1 < host_bytes {
            self.store.generation += 1;
            self.pinned = (0, 0);
            self.pinned = (self.driver.pin_host_memory(host_bytes)?, host_bytes);
        }
        Ok(address)
    }

    /// Returns whether the program can overwrite its gradients, because all are lazily zeroed.
    /// Writes real zeros to any other lazily zeroed state that the program reads.
    fn prepare_gradients(&mut self, program: Program) -> Result<bool> {
        let executable = &self.programs[program.0].executable;
        let (state, overwritable) = (
            &executable.graph().state,
            &executable.lazy_zeros.overwritable,
        );
        let mut sums = state
            .iter()
            .filter(|input| overwritable.contains(&input.value));
        let overwrites_gradients = !overwritable.is_empty()
            && self.disabled_ops.is_empty()
            && sums.all(|sum| self.store.lazy_zeros.contains(&sum.name));
        let is_unread = |value| {
            executable.lazy_zeros.replaced.contains(&value)
                || overwrites_gradients && overwritable.contains(&value)
        };
        for input in state.iter().filter(|input| !is_unread(input.value)) {
            self.store
                .materialize_zeros(&mut self.driver, &input.name)?;
        }
        Ok(overwrites_gradients)
    }

    /// Makes room for one more bound program with this many CUDA graphs, by dropping the least recently
    /// used.
    fn evict(&mut self, graphs: usize) {
        while let Some((&oldest, _)) = self.bound.iter().min_by_key(|(_, it)| it.last_run) {
            let kept: usize = self.bound.values().map(|it| it.pieces.cuda_graphs()).sum();
            if self.bound.len() < MAX_BOUND_PROGRAMS && kept + graphs <= MAX_CUDA_GRAPHS {
                break;
            }
            self.bound.remove(&oldest);
        }
    }

    fn bind(&mut self, form: Form) -> Result<BoundProgram<D>> {
        let executable = &self.programs[form.program].executable;
        for packed in &executable.prepared.packed_weights {
            self.store.pack(&mut self.driver, packed)?;
        }
        let (layout, scratch) = (&executable.layout, self.dry_run(executable).scratch_bytes);
        let device = self.reserve(layout.device_bytes + scratch, layout.host_bytes)?;

        let executable = &self.programs[form.program].executable;
        let (graph, mut state) = (executable.graph(), Vec::new());
        for input in &graph.state {
            let held = self.store.get(&input.name);
            check_input(graph, input, held.map(|held| &held.tensor))?;
            state.extend(held.map(|held| held.view.address));
        }
        let mut context = self.context(Addresses {
            device,
            host: self.pinned.0,
            state,
        });
        let bf16_copy = |input: &Input| Some((input.value, self.store.bf16_copy(&input.name)?));
        (context.bf16_copies, context.overwrites_gradients) = (
            graph.state.iter().filter_map(bf16_copy).collect(),
            form.overwrites_gradients,
        );
        let lowered = executable.lower(&context);

        let generation = self.store.generation;
        let bound = BoundProgram::new(
            graph,
            lowered,
            context.addresses,
            generation,
            form.uses_cudnn,
        );
        self.evict(bound.pieces.cuda_graphs());
        Ok(bound)
    }
}

impl<D: Driver> Backend for Gpu<D> {
    fn describe(&self) -> String {
        self.driver.chip().name.clone()
    }

    fn fastest_dtype(&self) -> DType {
        DType::BF16
    }

    fn accelerator(&self) -> Option<Accelerator> {
        Some(Accelerator {
            has_fp8: self.driver.chip().capability >= 89,
            name: self.describe(),
            free_bytes: self
                .driver
                .free_bytes()
                .unwrap_or(0)
                .saturating_sub(RESERVE),
            buckets: Buckets::COARSE,
        })
    }

    /// The current total is also the peak, since neither the state nor the working memory ever
    /// shrinks.
    fn peak_memory(&self) -> Option<u64> {
        let arenas = self.arenas.iter().flatten();
        let working: usize = arenas.map(|arena| Shape::of(arena).bytes()).sum();
        Some((self.store.bytes() + working) as u64)
    }

    fn put(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        let view = self
            .store
            .zero(&mut self.driver, name, &Shape::of(&tensor))?;
        self.driver
            .load(CpuBuffer::new(&tensor)?.bytes(), view.address)
    }

    fn put_zeros(&mut self, name: &str, shape: &Shape) -> Result<()> {
        self.store.zero(&mut self.driver, name, shape)?;
        // Mark large tensors as lazily zeroed, so that the first step runs the same kernels as
        // later steps.
        self.store
            .lazy_zeros
            .extend(lazy_zero_grad::is_worthwhile(shape).then(|| name.into()));
        Ok(())
    }

    /// The tensors lie at the same addresses each time, so the programs keep their CUDA graphs.
    fn lend_workspace(&mut self, state: &[(String, Shape)]) -> Result<()> {
        let room = |shape: &Shape| shape.bytes().next_multiple_of(LENT_ALIGNMENT);
        let mut address = self.grow_arena(0, state.iter().map(|it| room(&it.1)).sum())?;
        self.is_lent = true;
        for (name, shape) in state {
            self.store.zero_at(&mut self.driver, name, shape, address)?;
            address += room(shape) as u64;
        }
        Ok(())
    }

    fn reclaim_workspace(&mut self, _: &[(String, Shape)]) -> Result<()> {
        self.is_lent = false;
        Ok(())
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        let held = self
            .store
            .get(name)
            .with_context(|| format!("there is no {name}"))?;
        self.driver.finish()?;
        let zeros = Tensor::zeros(held.tensor.shape(), held.tensor.dtype(), &Device::Cpu)?;
        if self.store.lazy_zeros.contains(name) {
            return Ok(zeros);
        }
        // Download by address. Candle would copy the whole stack that the tensor may live in, or
        // make a second copy on the device, for which the memory plan has no room.
        let copy = CpuBuffer::new(&zeros)?;
        borrow(&[], &[copy.region(copy.len())], |_, mut bytes| {
            self.driver.download(held.view.address, bytes[0])
        })?;
        Ok(copy.tensor().clone())
    }

    fn workspace_bytes(&self, graph: &Graph) -> Result<usize> {
        workspace_bytes(graph, self.driver.chip())
    }

    fn compile(&mut self, graph: Graph) -> Result<Program> {
        let executable = GpuExecutable::new(graph)?;
        let lowered = self.dry_run(&executable);
        for op in fallbacks(&executable, &lowered) {
            if self.reported.insert(op.clone()) {
                log::warn!("{op} fell back to plain Candle ops on the GPU, which is slow");
            }
        }
        // Pack weights at once, before the working memory grows: packing briefly needs a second
        // copy of them.
        let has_sources = |store: &DeviceStore, packed: &PackedWeight| {
            packed
                .blocks
                .iter()
                .all(|block| store.get(&block.source).is_some())
        };
        for packed in &executable.prepared.packed_weights {
            if has_sources(&self.store, packed) {
                self.store.pack(&mut self.driver, packed)?;
            }
        }
        self.reserve(
            executable.layout.device_bytes + lowered.scratch_bytes,
            executable.layout.host_bytes,
        )?;
        let candidates = lowered.groups.iter().filter_map(|group| group.cudnn);
        self.programs.push(CompiledProgram {
            executable,
            spans: candidates.map(|candidate| candidate.spans).collect(),
        });
        Ok(Program(self.programs.len() - 1))
    }

    fn unload_from(&mut self, first: Program) -> Result<()> {
        self.driver.finish()?;
        self.bound.retain(|form, _| form.program < first.0);
        self.programs.truncate(first.0);
        Ok(())
    }

    fn run(&mut self, program: Program, feeds: &Feeds, probe: Probe) -> Result<Vec<Tensor>> {
        let CompiledProgram { executable, spans } = &self.programs[program.0];
        let masks = match self.uses_cudnn {
            true => RaggedMasks::of(executable.graph(), spans, feeds)?,
            false => RaggedMasks::default(),
        };
        let form = Form {
            program: program.0,
            overwrites_gradients: self.prepare_gradients(program)?,
            uses_cudnn: !masks.is_empty(),
            is_lent: self.is_lent,
        };
        let kept = self.bound.remove(&form);
        let current = kept.filter(|bound| bound.generation == self.store.generation);
        let mut bound = current.map_or_else(|| self.bind(form), Ok)?;
        self.runs += 1;
        bound.last_run = self.runs;
        let bound = self.bound.entry(form).or_insert(bound);
        self.store.refresh(&mut self.driver)?;
        let executable = &self.programs[program.0].executable;
        bound.run(
            &mut self.driver,
            executable,
            &mut self.store,
            (feeds, &masks),
            probe,
        )
    }

    fn finish(&self) -> Result<()> {
        self.driver.finish()
    }

    fn collective_wait(&self) -> Option<Duration> {
        self.driver.collective_wait()
    }
}

/// The device memory that a program needs on this chip, in addition to its state. It needs no GPU,
/// so `ft plan` can call it.
pub fn workspace_bytes(graph: &Graph, chip: &GpuProperties) -> Result<usize> {
    let executable = GpuExecutable::new(graph.clone())?;
    let lowered = lower_for(chip, &executable);
    let copies = (executable.prepared.packed_weights.iter()).filter(|packed| !packed.is_stack);
    let copies: usize = copies.map(|packed| packed.shape.bytes()).sum();
    Ok(executable.layout.device_bytes + lowered.scratch_bytes + copies)
}

/// The names of a graph's ops that would run as plain Candle ops on this GPU.
pub fn untuned(graph: &Graph, chip: &GpuProperties) -> Result<BTreeSet<String>> {
    let executable = GpuExecutable::new(graph.clone())?;
    Ok(fallbacks(&executable, &lower_for(chip, &executable)))
}

/// The names of a program's ops that run as plain Candle ops.
fn fallbacks(executable: &GpuExecutable, lowered: &LoweredProgram) -> BTreeSet<String> {
    let nodes = lowered
        .groups
        .iter()
        .filter(|group| group.falls_back)
        .filter_map(|group| group.node);
    nodes
        .map(|node| executable.graph().nodes[node].op.name())
        .collect()
}

fn lower_for(chip: &GpuProperties, executable: &GpuExecutable) -> LoweredProgram {
    executable.lower(&LoweringContext {
        chip,
        rank: 0,
        disabled_ops: &BTreeSet::new(),
        addresses: placeholder_addresses(executable),
        bf16_copies: HashMap::new(),
        overwrites_gradients: false,
    })
}

fn placeholder_addresses(executable: &GpuExecutable) -> Addresses {
    let state = 1..=executable.graph().state.len() as u64;
    Addresses {
        device: 0,
        host: 1 << 62,
        state: state.map(|index| index << 40).collect(),
    }
}
