//! The closed set of ops, and the graph types that hold them.

use std::fmt;

use anyhow::{Result, ensure};
use candle_core::DType;

use crate::{
    graph::{self, Collective, Operator, Primitive, Shape},
    ops::{self, Definition, FusedMatmul, Gradient, StepScope},
};

/// A program: its inputs, its nodes in the order that they run, and its results.
pub type Graph = graph::Graph<Op>;
/// One application of an [`Op`] to values.
pub type Node = graph::Node<Op>;
/// Appends nodes to a [`Graph`], inferring their shapes.
pub type Builder = graph::Builder<Op>;

/// What a node computes. Two ops are equal if they are of one kind and have equal attributes.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Primitive(Primitive),
    Composite(Composite),
    Backward(Backward),
}

/// Declares [`Composite`], with a variant `Name(ops::Name)` for each name.
macro_rules! composite_ops {
    ($($name:ident,)*) => {
        /// An op that is worth a kernel of its own. Each backend matches on this enum exhaustively,
        /// so after a variant is added the compiler lists the lowerings to extend.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Composite {
            $($name(ops::$name),)*
        }

        impl Composite {
            pub(crate) fn definition(&self) -> &dyn Definition<Op> {
                match self {
                    $(Self::$name(op) => op,)*
                }
            }
        }

        $(impl From<ops::$name> for Op {
            fn from(op: ops::$name) -> Self {
                Self::Composite(Composite::$name(op))
            }
        })*
    };
}

composite_ops! {
    Activation,
    AdamW,
    AdamW8bit,
    Attention,
    CausalConv,
    Clamp,
    Dequantize,
    DequantizeMatmul,
    Dropout,
    EmbeddingLookup,
    FusedMatmul,
    GatedDeltaRule,
    GlobalNorm,
    Glu,
    LayerNorm,
    LinearCrossEntropy,
    LinearDivergence,
    PagedAttention,
    Pool,
    QuantizeWeight,
    QuantizedMatmul,
    RmsNorm,
    RmsNormAdd,
    RmsNormRope,
    Rope,
    Sample,
    VocabParallelLogProbs,
}

impl From<Primitive> for Op {
    fn from(op: Primitive) -> Self {
        Self::Primitive(op)
    }
}

/// The backward op of a composite op. Its definition is derived by differentiating the forward op's
/// decomposition, so it is an independent check on a hand-written backward kernel.
///
/// The outputs are one gradient for each entry of `wanted`, followed by the forward op's outputs if
/// [`repeats_forward`](Self::repeats_forward). [`BackwardInputs`] describes the inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Backward {
    pub forward: Composite,
    /// How many inputs the forward op has.
    pub arity: usize,
    pub wanted: Vec<RequestedGradient>,
}

/// An input of the forward op whose gradient is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestedGradient {
    /// The input's index in the forward op.
    pub input: usize,
    /// Whether the gradient is added to a running total, which is then an input of the backward op.
    pub has_total: bool,
    /// The gradient's dtype. It stays f32 when a weight is replaced by a bf16 copy.
    pub dtype: DType,
}

/// The inputs of a [`Backward`] op, in order.
pub struct BackwardInputs<'a, T> {
    /// The forward op's inputs.
    pub inputs: &'a [T],
    /// The forward op's outputs, or nothing if the gradient does not need them.
    pub outputs: &'a [T],
    /// The gradient of the forward op's first output (torch's `grad_output`).
    pub cotangent: &'a T,
    /// The running totals: one for each requested gradient that has one.
    pub totals: &'a [T],
}

impl Backward {
    /// Sorts the op's flat list of inputs (values, shapes or buffers) by role.
    pub fn split<'a, T>(&self, all: &'a [T]) -> BackwardInputs<'a, T> {
        let (rest, totals) = all.split_at(all.len() - self.totals().count());
        let (inputs, outputs) = rest[..rest.len() - 1].split_at(self.arity);
        let cotangent = &rest[rest.len() - 1];
        BackwardInputs {
            inputs,
            outputs,
            cotangent,
            totals,
        }
    }

    /// The indices of the outputs that are added to a running total.
    pub fn totals(&self) -> impl Iterator<Item = usize> {
        (0..self.wanted.len()).filter(|&output| self.wanted[output].has_total)
    }

    /// The index of the output that holds the gradient of this forward input, if it was requested.
    pub fn output_for(&self, input: usize) -> Option<usize> {
        self.wanted.iter().position(|wanted| wanted.input == input)
    }

    /// Whether the backward op also computes the forward op's outputs.
    pub fn repeats_forward(&self) -> bool {
        matches!(self.forward.definition().gradient(), Gradient::WithForward)
    }

    fn shapes(&self, all: &[&Shape]) -> Result<Vec<Shape>> {
        ensure!(
            all.len() > self.arity + self.totals().count(),
            "too few inputs"
        );
        let BackwardInputs {
            inputs,
            cotangent,
            totals,
            ..
        } = self.split(all);
        let outputs = self.forward.definition().shapes(inputs)?;
        cotangent.expect_same(&outputs[0])?;
        let mut shapes: Vec<Shape> = self
            .wanted
            .iter()
            .map(|w| inputs[w.input].with_dtype(w.dtype))
            .collect();
        for (output, total) in self.totals().zip(totals) {
            total.expect_same(&shapes[output])?;
        }
        if self.repeats_forward() {
            shapes.extend(outputs);
        }
        Ok(shapes)
    }
}

impl Operator for Op {
    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        match self {
            Self::Primitive(primitive) => Ok(vec![primitive.shape(inputs)?]),
            Self::Composite(op) => op.definition().shapes(inputs),
            Self::Backward(backward) => backward.shapes(inputs),
        }
    }
}

impl Op {
    /// The composite op of which this is the forward or the backward op.
    pub fn composite(&self) -> Option<&Composite> {
        match self {
            Self::Primitive(_) => None,
            Self::Composite(op) | Self::Backward(Backward { forward: op, .. }) => Some(op),
        }
    }

    pub fn as_matmul(&self) -> Option<&FusedMatmul> {
        match self {
            Self::Composite(Composite::FusedMatmul(op)) => Some(op),
            _ => None,
        }
    }

    /// `Some` if the op is an optimiser's step, whose inputs are [`ops::StepOperands`].
    pub fn optimizer_step(&self) -> Option<StepScope> {
        self.composite()?.definition().optimizer_step()
    }

    /// The op's name in profiles and messages: `Attention`, `Attention backward`.
    pub fn name(&self) -> String {
        match self {
            Self::Primitive(op) => op.name().into(),
            Self::Composite(op) => op.definition().name().into(),
            Self::Backward(op) => format!("{} backward", op.forward.definition().name()),
        }
    }
}

impl Node {
    pub fn collective(&self) -> Option<Collective> {
        match self.op {
            Op::Primitive(Primitive::Collective(collective)) => Some(collective),
            _ => None,
        }
    }

    /// Whether the node is a collective or a host copy, which may overlap with later nodes.
    /// [`awaited_at`](crate::passes::awaited_at) says when it must have finished.
    pub fn is_transfer(&self) -> bool {
        use Primitive::{Collective, Offload, Reload};
        matches!(self.op, Op::Primitive(Collective(_) | Offload | Reload))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Primitive(Primitive::Unary(op)) => write!(f, "{op:?}"),
            Self::Primitive(Primitive::Binary(op)) => write!(f, "{op:?}"),
            Self::Primitive(Primitive::Constant(_)) => f.write_str("Constant"),
            Self::Primitive(op) => write!(f, "{op:?}"),
            Self::Composite(op) => write!(f, "{:?}", op.definition()),
            Self::Backward(backward) => {
                let wanted: Vec<usize> = backward.wanted.iter().map(|w| w.input).collect();
                write!(
                    f,
                    "{:?} backward to {wanted:?}",
                    backward.forward.definition()
                )
            }
        }
    }
}
