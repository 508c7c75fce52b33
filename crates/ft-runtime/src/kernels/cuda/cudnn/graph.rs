//! A cuDNN operation graph as plain data, and its builder.

use candle_core::DType;

use super::sequences::MAX_SEQUENCES;
use crate::kernels::cuda::View;

/// The most tensors that have ragged offsets of their own. `ragged.cu` has the same number.
pub const MAX_RAGGED_TENSORS: usize = 9;
/// The entries in one tensor's table of offsets, which keeps each table aligned to 16 bytes.
pub const OFFSETS_PITCH: usize = MAX_SEQUENCES + 2;

/// A tensor's index in its graph, which is also its unique id in cuDNN.
pub type TensorId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Bf16,
    F32,
    I32,
    I64,
    Bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// An intermediate value, which fusion keeps out of memory.
    Virtual,
    Device,
    /// A scalar that is passed by value.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorLayout {
    pub element: Element,
    /// Sequences, heads, rows and columns.
    pub dims: [usize; 4],
    pub strides: [usize; 4],
    pub storage: Storage,
    /// For a ragged tensor, the offset at which each sequence starts. It replaces the first stride.
    pub offsets: Option<TensorId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pointwise {
    Identity,
    Exp,
    Mul,
    Sub,
    Less,
    And,
    /// The first input where the third is set, and the second elsewhere.
    Select,
    /// Each element's index along an axis.
    Index(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Pointwise(Pointwise, Vec<TensorId>),
    /// The two factors, and the tensors of lengths that override the sizes m, n and k.
    Matmul([TensorId; 2], [Option<TensorId>; 3]),
    /// A sum over the axes on which the output is smaller. Over heads, it sums each GQA group.
    Sum(TensorId),
    /// A view with the last two axes swapped, which cuDNN calls a reshape.
    Transpose(TensorId),
    /// Keeps the scores where `row >= column` or, given a window, where `column + window > row`.
    BandMask {
        scores: TensorId,
        fill: TensorId,
        window: Option<TensorId>,
    },
    /// The whole forward pass. Keys past a sequence's length are masked.
    Attention {
        qkv: [TensorId; 3],
        scale: TensorId,
        /// The lengths of the queries and of the keys.
        lengths: [TensorId; 2],
        /// The operations that mask the scores, in order, each with its output.
        masks: Vec<(Operation, TensorId)>,
        /// The virtual input and output of the softmax.
        softmax: [TensorId; 2],
        lse: TensorId,
    },
}

/// An option of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Knob {
    TileM,
    TileN,
    KernelConfig,
    StreamK,
    ClusterM,
    Stages,
}

/// One of cuDNN's engines by its global index, with a value for each knob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Engine {
    pub index: usize,
    pub knobs: [(Knob, usize); 6],
}

/// What cuDNN compiles. It holds no address, so one execution plan serves every layer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    pub tensors: Vec<TensorLayout>,
    /// The operations in order, each with its output.
    pub operations: Vec<(Operation, TensorId)>,
    /// The engine that must run the graph, or `None` to leave that to cuDNN's heuristics.
    pub engine: Option<Engine>,
}

#[derive(Clone, Copy, Debug)]
pub enum Binding {
    Address(u64),
    Scalar(f32),
}

/// A graph with the data for each of its tensors that is not virtual.
#[derive(Clone, Debug)]
pub struct Call {
    pub graph: Graph,
    pub bindings: Vec<(TensorId, Binding)>,
    /// Bytes that cuDNN may use as it likes.
    pub workspace: View,
}

/// Builds a call on a ragged batch of `batch` sequences, of at most `longest` rows.
pub struct CallBuilder {
    pub call: Call,
    pub batch: usize,
    pub longest: usize,
    /// The address of the tables of offsets, which lie [`OFFSETS_PITCH`] entries apart.
    pub offsets: u64,
    /// The row stride for which each table must be filled in.
    pub strides: Vec<usize>,
}

impl CallBuilder {
    pub fn layout(&self, tensor: TensorId) -> TensorLayout {
        self.call.graph.tensors[tensor]
    }

    pub fn add(&mut self, layout: TensorLayout, binding: Option<Binding>) -> TensorId {
        let id = self.call.graph.tensors.len();
        self.call.graph.tensors.push(layout);
        self.call.bindings.extend(binding.map(|it| (id, it)));
        id
    }

    pub fn intermediate(&mut self, element: Element, dims: [usize; 4]) -> TensorId {
        self.add(TensorLayout::packed(element, dims, Storage::Virtual), None)
    }

    pub fn scalar(&mut self, value: f32) -> TensorId {
        let layout = TensorLayout::packed(Element::F32, [1; 4], Storage::Host);
        self.add(layout, Some(Binding::Scalar(value)))
    }

    /// A list of integers on the device.
    pub fn list(&mut self, element: Element, length: usize, address: u64) -> TensorId {
        let layout = TensorLayout::packed(element, [length, 1, 1, 1], Storage::Device);
        self.add(layout, Some(Binding::Address(address)))
    }

    /// A matrix with a row for each token and `heads` heads in each row, which is cuDNN's THD layout.
    pub fn ragged(&mut self, view: View, heads: usize) -> TensorId {
        let table = self.offsets + (self.strides.len() * OFFSETS_PITCH * size_of::<i64>()) as u64;
        self.strides.push(view.stride);
        let (offsets, width) = (
            self.list(Element::I64, self.batch + 1, table),
            view.columns / heads,
        );
        let layout = TensorLayout {
            element: match view.dtype {
                DType::BF16 => Element::Bf16,
                _ => Element::F32,
            },
            dims: [self.batch, heads, self.longest, width],
            strides: [self.longest * view.stride, width, view.stride, 1],
            storage: Storage::Device,
            offsets: Some(offsets),
        };
        self.add(layout, Some(Binding::Address(view.address)))
    }

    pub fn apply(&mut self, operation: Operation, output: TensorId) -> TensorId {
        self.call.graph.operations.push((operation, output));
        output
    }

    /// Applies a pointwise operation whose output is virtual, and has its first input's shape.
    pub fn pointwise(&mut self, function: Pointwise, inputs: &[TensorId]) -> TensorId {
        let element = match function {
            Pointwise::Less | Pointwise::And => Element::Bool,
            Pointwise::Index(_) => Element::I32,
            _ => Element::F32,
        };
        let output = self.intermediate(element, self.layout(inputs[0]).dims);
        self.apply(Operation::Pointwise(function, inputs.into()), output)
    }

    /// Applies a causal mask, and then a sliding window if there is one.
    pub fn causal_mask(&mut self, mut scores: TensorId, window: Option<usize>) -> TensorId {
        for window in [None].into_iter().chain(window.map(Some)) {
            let mask = Operation::BandMask {
                scores,
                fill: self.scalar(f32::NEG_INFINITY),
                window: window.map(|keys| self.scalar(keys as f32)),
            };
            let output = self.intermediate(Element::F32, self.layout(scores).dims);
            scores = self.apply(mask, output);
        }
        scores
    }
}

impl TensorLayout {
    fn packed(element: Element, dims: [usize; 4], storage: Storage) -> Self {
        Self {
            element,
            dims,
            strides: [1, 2, 3, 4].map(|axis| dims[axis..].iter().product()),
            storage,
            offsets: None,
        }
    }

    pub fn transposed(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

/// The tensors and the mask that the forward and the backward graph share.
pub struct Operands {
    pub qkv: [TensorId; 3],
    pub out: TensorId,
    pub lse: TensorId,
    pub scale: TensorId,
    /// The lengths of the queries and of the keys.
    pub lengths: [TensorId; 2],
    /// The shape of the scores.
    pub scores: [usize; 4],
    pub is_causal: bool,
    pub window: Option<usize>,
}
