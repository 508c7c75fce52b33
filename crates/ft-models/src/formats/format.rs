//! What a weight format declares.

use std::{any::Any, fmt::Debug, ops::Range};

use anyhow::Result;
use candle_core::{DType, Tensor};

use ft_graph::{Builder, Op, Partition, Shape, Sharding, Value};

/// Returns any range of a parameter's elements, in row-major order, as a vector.
pub type ElementReader<'a> = &'a mut dyn FnMut(Range<usize>) -> Result<Tensor>;

/// What a format encodes a parameter from.
pub struct WeightSource<'a> {
    pub read: ElementReader<'a>,
    /// The format's unsharded tensors, if the checkpoint already stores the parameter in it.
    pub encoded: Option<Vec<Tensor>>,
    /// Runs an op's CPU kernel.
    pub apply: fn(Op, &[Tensor]) -> Result<Vec<Tensor>>,
}

/// One of the tensors that hold a parameter on a backend.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightTensor {
    pub name: String,
    /// The tensor's shape and dtype, and how it is sharded over the mesh.
    pub sharding: Sharding,
}

/// `x @ weight + addend`, where the weight may be read transposed.
#[derive(Clone, Copy)]
pub struct MatmulTerm {
    pub x: Value,
    pub transposed: bool,
    pub addend: Option<Value>,
    /// The dtype that a dense matmul would round its operands to.
    pub precision: DType,
    /// The dtype of the result.
    pub dtype: DType,
}

/// A way to store a parameter. Loading, the planner and the engine know a format only by this trait.
///
/// In each method, `logical` describes the parameter as the model sees it: its shape, its dtype and
/// its tensor-parallel split. A parameter that trains or is saved must have its dense tensor alone.
pub trait WeightFormat: Any + Debug + Send + Sync {
    /// The tensors that hold the parameter `name`. One with that very name is its dense value.
    fn tensors(&self, name: &str, logical: &Sharding) -> Vec<WeightTensor>;

    /// Makes a rank's shard of each of those tensors.
    fn encode(&self, logical: &Sharding, rank: usize, source: WeightSource) -> Result<Vec<Tensor>>;

    /// Emits what [`Self::matmul`] reads, given the graph's value for each of the format's tensors.
    /// Returns nothing if matmuls read the dense value. A head's fused loss takes the same operands.
    fn operands(&self, _g: &mut Builder, _logical: &Sharding, _tensors: &[Value]) -> Vec<Value> {
        Vec::new()
    }

    /// Emits a matmul with this rank's partition of the weight.
    fn matmul(
        &self,
        _g: &mut Builder,
        _logical: &Sharding,
        _operands: &[Value],
        _term: MatmulTerm,
    ) -> Value {
        unreachable!("a format without operands has no matmul of its own")
    }
}

/// One tensor with the parameter's own name, shape and dtype.
#[derive(Debug)]
pub struct Dense;

impl WeightFormat for Dense {
    fn tensors(&self, name: &str, logical: &Sharding) -> Vec<WeightTensor> {
        vec![WeightTensor {
            name: name.into(),
            sharding: logical.clone(),
        }]
    }

    fn encode(&self, logical: &Sharding, rank: usize, source: WeightSource) -> Result<Vec<Tensor>> {
        Ok(vec![logical.read(rank, source.read)?])
    }
}

/// The dimensions of the matrix that a rank multiplies by.
pub(super) fn partition_dims(logical: &Sharding) -> [usize; 2] {
    let dims = logical.partition_shape().dims;
    [dims[0], dims[1]]
}

/// The sharding of a tensor of this shape that each tensor-parallel partition of `logical` has for itself.
pub(super) fn per_partition(logical: &Sharding, mut shape: Shape) -> Sharding {
    let partition = logical.partition.map(|Partition { count, .. }| {
        shape.dims[0] *= count;
        Partition::new(0, shape.dims[0], count)
    });
    Sharding {
        whole: shape,
        partition,
        ..*logical
    }
}
