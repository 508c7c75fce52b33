//! Weights whose matmuls run in int8 or fp8. Each tensor-parallel partition is quantised by itself.

use std::any::Any;

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::format::{
    Dense, MatmulTerm, WeightFormat, WeightSource, WeightTensor, partition_dims, per_partition,
};
use ft_graph::{
    Builder, Dot, Mesh, Shape, Sharding, Value,
    ops::{FusedMatmul, QuantizeWeight, QuantizedMatmul, QuantizedScheme},
};

#[derive(Clone, Copy, Debug)]
pub enum EightBit {
    /// Quantised once, as it loads. A head also keeps its dense value, for the targets' logits and
    /// for an embedding that is tied to it.
    Frozen(QuantizedScheme),
    /// Held dense, and quantised by each program that reads it. Its own gradient stays unquantised.
    Trainable(QuantizedScheme),
}

impl EightBit {
    fn scheme(self) -> QuantizedScheme {
        let (Self::Frozen(scheme) | Self::Trainable(scheme)) = self;
        scheme
    }
}

impl dyn WeightFormat {
    pub fn is_eight_bit(&self) -> bool {
        (self as &dyn Any).is::<EightBit>()
    }
}

impl WeightFormat for EightBit {
    fn tensors(&self, name: &str, logical: &Sharding) -> Vec<WeightTensor> {
        let dense = Dense.tensors(name, logical);
        let Self::Frozen(scheme) = self else {
            return dense;
        };
        let parts = ["codes", "row_scales", "column_scales", "mean"].into_iter();
        let quantized =
            (parts.zip(scheme.shapes(partition_dims(logical)))).map(|(part, shape)| WeightTensor {
                name: format!("{name}:{part}"),
                sharding: per_partition(logical, shape),
            });
        (dense.into_iter().filter(|_| scheme.is_head))
            .chain(quantized)
            .collect()
    }

    fn encode(&self, logical: &Sharding, rank: usize, source: WeightSource) -> Result<Vec<Tensor>> {
        let &Self::Frozen(scheme) = self else {
            return Dense.encode(logical, rank, source);
        };
        let tensor = logical.mesh.tensor;
        let partition = Sharding {
            mesh: Mesh {
                tensor,
                ..Mesh::ALONE
            },
            ..logical.clone()
        };
        let partition = partition.read(rank % tensor, source.read)?;
        let quantized = (source.apply)(
            QuantizeWeight(scheme).into(),
            std::slice::from_ref(&partition),
        )?;
        let shard = |whole: Tensor| {
            let sharding = Sharding {
                whole: Shape::of(&whole),
                partition: None,
                ..*logical
            };
            sharding.cut(rank, &whole)
        };
        let dense = scheme.is_head.then_some(partition);
        dense.into_iter().chain(quantized).map(shard).collect()
    }

    fn operands(&self, g: &mut Builder, _: &Sharding, tensors: &[Value]) -> Vec<Value> {
        match *self {
            Self::Frozen(scheme) => tensors[usize::from(scheme.is_head)..].to_vec(),
            Self::Trainable(scheme) => g.apply_all(QuantizeWeight(scheme), tensors),
        }
    }

    fn matmul(
        &self,
        g: &mut Builder,
        logical: &Sharding,
        operands: &[Value],
        term: MatmulTerm,
    ) -> Value {
        let MatmulTerm {
            x,
            transposed,
            mut addend,
            dtype,
            ..
        } = term;
        let dims = partition_dims(logical);
        if let Some(&mean) = operands.get(3) {
            // The mean row's share of the weight is the outer product of a column of ones with it.
            let ones = g.fill(Shape::new(DType::F32, [dims[0], 1]), 1.0);
            let [first, second] = if transposed {
                [mean, ones]
            } else {
                [ones, mean]
            };
            let dot = Dot {
                transposed: [false, transposed],
                precision: DType::F32,
                dtype,
            };
            let column = g.apply(
                FusedMatmul::from(Dot {
                    dtype: DType::F32,
                    ..dot
                }),
                &[x, first],
            );
            let op = FusedMatmul {
                has_addend: addend.is_some(),
                ..dot.into()
            };
            addend = Some(g.apply(op, &[&[column, second], addend.as_slice()].concat()));
        }
        let op = QuantizedMatmul {
            scheme: self.scheme(),
            dims,
            transposed,
            dtype,
        };
        g.apply(op, &[&[x], &operands[..3], addend.as_slice()].concat())
    }
}
