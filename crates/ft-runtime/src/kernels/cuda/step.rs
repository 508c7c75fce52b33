//! The commands that a GPU executes, as plain data.

use candle_core::DType;

use super::{GpuProperties, KernelModule, Matmul, View, arguments::KernelArguments, cudnn};
use ft_graph::Collective;

/// One command on a GPU's stream.
#[derive(Clone, Debug)]
pub enum Step {
    Launch(Launch),
    Matmul(Matmul),
    /// A call that [`Driver::prepare`](super::Driver::prepare) has accepted. It cannot be recorded.
    Cudnn(cudnn::Call),
    Memcpy(Memcpy),
    /// Fills a dense view with zeros.
    Zero(View),
    /// Starts a numbered transfer on a side stream. It waits for the steps before it, and overlaps those
    /// after it.
    Start(usize, Transfer),
    /// Makes later steps wait for the transfer with this number.
    Await(usize),
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub module: KernelModule,
    pub kernel: &'static str,
    pub grid: [u32; 2],
    pub block: [u32; 2],
    pub shared_bytes: u32,
    pub argument: Vec<u8>,
}

/// A `cuMemcpy` between views of the same shape and type. Either may be in pinned host memory.
#[derive(Clone, Copy, Debug)]
pub struct Memcpy {
    pub from: View,
    pub to: View,
}

/// Work that overlaps with compute: an offload to or from the host, or collectives of one process
/// group. Collectives cannot be recorded.
#[derive(Clone, Debug)]
pub enum Transfer {
    Host(Memcpy),
    Ranks(Vec<CollectiveCall>),
}

/// A collective on contiguous views. An all-reduce may be in place.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveCall {
    pub collective: Collective,
    pub from: View,
    pub to: View,
}

/// Collects the steps of one op, and hands out its scratch memory.
pub struct Steps<'a> {
    pub chip: &'a GpuProperties,
    pub list: Vec<Step>,
    scratch: u64,
    /// How many bytes of scratch memory the op has taken.
    pub scratch_bytes: usize,
}

impl<'a> Steps<'a> {
    /// The alignment of device buffers, in bytes, which cuBLASLt's fastest kernels require.
    pub const ALIGNMENT: usize = 256;

    /// An empty list, whose scratch memory starts at this address. The next op reuses that memory.
    pub fn new(chip: &'a GpuProperties, scratch: u64) -> Self {
        Self {
            chip,
            list: Vec::new(),
            scratch,
            scratch_bytes: 0,
        }
    }

    pub fn scratch(&mut self, dtype: DType, rows: usize, columns: usize) -> View {
        let view = View::dense(
            self.scratch + self.scratch_bytes as u64,
            dtype,
            rows,
            columns,
        );
        self.scratch_bytes += view
            .bytes(view.elements())
            .next_multiple_of(Self::ALIGNMENT);
        view
    }

    pub(super) fn launch(
        &mut self,
        kernel: (KernelModule, &'static str),
        grid: [usize; 2],
        block: [usize; 2],
        arguments: KernelArguments,
    ) {
        self.launch_with_shared_memory(kernel, grid, block, 0, arguments);
    }

    /// Appends a launch with `shared_bytes` of dynamic shared memory. An empty grid appends nothing.
    pub(super) fn launch_with_shared_memory(
        &mut self,
        (module, kernel): (KernelModule, &'static str),
        grid: [usize; 2],
        block: [usize; 2],
        shared_bytes: usize,
        arguments: KernelArguments,
    ) {
        if !grid.contains(&0) {
            self.list.push(Step::Launch(Launch {
                module,
                kernel,
                grid: grid.map(|count| count as u32),
                block: block.map(|count| count as u32),
                shared_bytes: shared_bytes as u32,
                argument: arguments.bytes(),
            }));
        }
    }

    /// Appends an elementwise launch, with a thread for every eight elements of `matrix`.
    pub(super) fn launch_over(
        &mut self,
        kernel: (KernelModule, &'static str),
        matrix: View,
        arguments: KernelArguments,
    ) {
        self.launch(kernel, [blocks_over(matrix), 1], [THREADS, 1], arguments);
    }
}

/// The default number of threads in a block.
pub(super) const THREADS: usize = 256;

pub(super) fn blocks_over(matrix: View) -> usize {
    (matrix.rows * matrix.columns.div_ceil(8)).div_ceil(THREADS)
}
