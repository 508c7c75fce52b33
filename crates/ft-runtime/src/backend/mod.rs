//! The backends. A backend compiles graphs into programs, runs them, and holds the state that they
//! share.

#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub mod cuda;
#[cfg(test)]
mod generation_tests;
pub mod gpu;
pub mod harness;
mod native;
#[cfg(test)]
mod pass_tests;
#[cfg_attr(not(feature = "pjrt"), path = "pjrt/absent.rs")]
pub mod pjrt;
mod primitives;
mod ranks;
mod reference;

use std::time::Duration;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};

use ft_graph::{Graph, Input, Node, Shape};

pub use ft_graph::Feeds;
pub use native::{Native, SlotBytes};
pub use reference::Reference;

/// A handle to a graph that a backend has compiled.
#[derive(Clone, Copy, Debug)]
pub struct Program(usize);

/// Optional instrumentation of a run. Any probe but `None` slows the run down.
pub enum Probe<'a> {
    None,
    /// Fails with [`NonFinite`] at the first node that gives a NaN or an infinity.
    NonFinite,
    /// Calls the function with the time that each node took.
    Timing(&'a mut (dyn FnMut(&Graph, &Node, Duration) + Send)),
}

/// The error of a run under [`Probe::NonFinite`]. It names the first node that gave a NaN or an
/// infinity.
#[derive(Debug)]
pub struct NonFinite(pub String);

impl std::fmt::Display for NonFinite {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} gave a value that is not finite", self.0)
    }
}

impl std::error::Error for NonFinite {}

/// A GPU or TPU: a device whose memory is separate from the host's.
#[derive(Clone, Debug)]
pub struct Accelerator {
    /// The vendor's name for the device.
    pub name: String,
    /// The device memory that is available for state and programs.
    pub free_bytes: usize,
    pub buckets: Buckets,
    /// Whether it has fp8 matmuls that the backend can use.
    pub has_fp8: bool,
}

/// The shape buckets: the row counts for which programs are compiled. A batch is padded up to the
/// next bucket, so that a run needs few programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buckets {
    /// Each bucket is a multiple of this, or a power of two below it.
    pub multiple: usize,
    /// The largest number of buckets between one power of two and the next.
    pub per_doubling: usize,
}

impl Buckets {
    /// Steps of 16 rows, or of 3% for long batches. For backends that compile in milliseconds.
    pub const FINE: Self = Self::new(16, 32);
    /// Steps of 128 rows, or of 6% for long batches. For GPUs, where each bucket takes a CUDA
    /// graph.
    pub const COARSE: Self = Self::new(128, 16);
    /// Powers of two only. For backends that take seconds to compile a program.
    pub const POWERS_OF_TWO: Self = Self::new(128, 1);

    const fn new(multiple: usize, per_doubling: usize) -> Self {
        Self {
            multiple,
            per_doubling,
        }
    }

    /// Rounds a row count up to its bucket.
    pub fn round(self, rows: usize) -> usize {
        let power = rows.next_power_of_two();
        match rows < self.multiple {
            true => power,
            false => rows.next_multiple_of((power / 2 / self.per_doubling).max(self.multiple)),
        }
    }

    /// As [`Self::round`], for a pass of generation. On a CPU, a batch that shrinks as its sequences end
    /// would otherwise spend a quarter of its time on padding.
    pub fn round_decoding(self, rows: usize) -> usize {
        match self {
            Self::FINE if (4..64).contains(&rows) => rows.next_multiple_of(4),
            _ => self.round(rows),
        }
    }
}

/// Compiles and runs graphs on one kind of hardware, and holds their state tensors by name.
pub trait Backend: Send {
    /// A description of the hardware and kernels, for the log.
    fn describe(&self) -> String;

    /// The fastest dtype to compute in on this hardware.
    fn fastest_dtype(&self) -> DType;

    /// The accelerator that the backend runs on, or `None` for a CPU.
    fn accelerator(&self) -> Option<Accelerator> {
        None
    }

    /// The peak of the backend's accelerator memory in bytes, if the backend tracks it.
    fn peak_memory(&self) -> Option<u64> {
        None
    }

    /// The total time for which finished runs have waited for collectives, if the backend measures
    /// it. A collective counts only while no computation overlaps it.
    fn collective_wait(&self) -> Option<Duration> {
        None
    }

    /// Stores a state tensor under a name. Programs may write to the tensor in place.
    fn put(&mut self, name: &str, tensor: Tensor) -> Result<()>;

    /// Stores a state tensor of zeros under a name.
    fn put_zeros(&mut self, name: &str, shape: &Shape) -> Result<()> {
        self.put(
            name,
            Tensor::zeros(&shape.dims[..], shape.dtype, &Device::Cpu)?,
        )
    }

    /// Whether [`put_zeros`](Self::put_zeros) takes memory only for the pages that are then written.
    fn commits_lazily(&self) -> bool {
        false
    }

    /// Stores state tensors of zeros in the programs' working memory, as a trainer does with its KV
    /// cache. Until that is [reclaimed](Self::reclaim_workspace), programs work in other memory, which
    /// is only as large as those programs need. The default suits a backend that holds no working
    /// memory between runs.
    fn lend_workspace(&mut self, state: &[(String, Shape)]) -> Result<()> {
        (state.iter()).try_for_each(|(name, shape)| self.put_zeros(name, shape))
    }

    /// Gives the memory of these [lent](Self::lend_workspace) tensors back to the programs.
    fn reclaim_workspace(&mut self, state: &[(String, Shape)]) -> Result<()> {
        (state.iter()).try_for_each(|(name, _)| self.put_zeros(name, &Shape::scalar()))
    }

    /// Stores a state tensor with `value` in every element.
    fn put_filled(&mut self, name: &str, shape: &Shape, value: f64) -> Result<()> {
        if value == 0.0 {
            return self.put_zeros(name, shape);
        }
        let filled = Tensor::full(value, &shape.dims[..], &Device::Cpu)?;
        self.put(name, filled.to_dtype(shape.dtype)?.contiguous()?)
    }

    /// Returns a state tensor on the CPU. As with a Candle `Var`, a later run may change it in
    /// place.
    fn get(&self, name: &str) -> Result<Tensor>;

    /// The working memory that this graph would need, in addition to its inputs.
    fn workspace_bytes(&self, graph: &Graph) -> Result<usize>;

    fn compile(&mut self, graph: Graph) -> Result<Program>;

    /// Says that `first`, and every program that was compiled after it, will not run again.
    fn unload_from(&mut self, _first: Program) -> Result<()> {
        Ok(())
    }

    /// Runs a program, applies its state updates and returns its outputs.
    fn run(&mut self, program: Program, feeds: &Feeds, probe: Probe) -> Result<Vec<Tensor>>;

    /// Waits for asynchronous runs to end. If this fails, their outputs are invalid.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// Checks that a tensor was supplied for a graph's input, and that it has the input's shape.
fn check_input<'a>(graph: &Graph, input: &Input, tensor: Option<&'a Tensor>) -> Result<&'a Tensor> {
    let tensor = tensor.with_context(|| format!("the program needs {}", input.name))?;
    let shape = graph.shape(input.value);
    Shape::of(tensor)
        .expect_same(shape)
        .with_context(|| format!("{} has the wrong shape", input.name))?;
    Ok(tensor)
}

/// Whether a tensor has no NaN and no infinity.
fn is_finite(tensor: &Tensor) -> Result<bool> {
    // Zero times a finite number is zero, and zero times an infinity or a NaN is NaN.
    let zeros = (tensor.to_dtype(DType::F32)? * 0.0)?;
    Ok(zeros.sum_all()?.to_scalar::<f32>()? == 0.0)
}
