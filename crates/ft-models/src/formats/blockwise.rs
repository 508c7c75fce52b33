//! Frozen weights in blockwise quantised codes: bitsandbytes' NF4, FP4 and int8, and FP8 checkpoints.
//!
//! The blocks run over the whole flattened weight, so its values are the same on every mesh.

use std::{any::Any, iter::repeat_n, ops::Range};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::format::{
    ElementReader, MatmulTerm, WeightFormat, WeightSource, WeightTensor, partition_dims,
};
use ft_graph::{
    Builder, Partition, Shape, Sharding, Value,
    ops::{Blockwise, Codebook, Dequantize, DequantizeMatmul},
};

/// Its tensors are the codes and the f32 scales. If it is `nested`, the scales are quantised too
/// (QLoRA's double quantisation), and are stored as their codes, their scales and their mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockwiseFormat {
    pub layout: Blockwise,
    pub nested: bool,
}

impl BlockwiseFormat {
    /// How nested scales are quantised.
    pub const NESTED: Blockwise = Blockwise {
        codebook: Codebook::Dynamic,
        block: 256,
    };

    /// The shapes of the tensors of an unsharded weight with this many elements.
    pub fn shapes(self, elements: usize) -> Vec<Shape> {
        let [codes, scales] = self.layout.shapes(elements);
        if !self.nested {
            return vec![codes, scales];
        }
        let [scale_codes, scale_scales] = Self::NESTED.shapes(scales.elements());
        vec![
            codes,
            scale_codes,
            scale_scales,
            Shape::new(DType::F32, [1]),
        ]
    }

    /// A range of the weight's values. `codes` reads a range of its first tensor, and `scales` are the others.
    pub fn dequantize(
        self,
        codes: ElementReader,
        scales: &[Tensor],
        range: Range<usize>,
    ) -> Result<Tensor> {
        let Blockwise { codebook, block } = self.layout;
        let (first, per_byte) = (range.start / block, codebook.codes_per_byte());
        let scales = self.scales(scales, first..range.end.div_ceil(block))?;
        let codes = codes(first * block / per_byte..range.end.div_ceil(per_byte))?.to_vec1()?;
        let mut values = vec![0.0; range.len()];
        self.layout
            .dequantize(&codes, &scales, range.start % block, &mut values);
        Ok(Tensor::new(values, &Device::Cpu)?)
    }

    /// The scales of a range of blocks, from the tensors that store them.
    pub fn scales(self, stored: &[Tensor], blocks: Range<usize>) -> Result<Vec<f32>> {
        if !self.nested {
            return Ok(part(&stored[0], blocks)?.to_vec1()?);
        }
        let inner = Self {
            layout: Self::NESTED,
            nested: false,
        };
        let centred =
            inner.dequantize(&mut |range| part(&stored[0], range), &stored[1..], blocks)?;
        Ok(centred.broadcast_add(&stored[2])?.to_vec1()?)
    }

    /// Quantises a whole weight, reading a part of it at a time.
    fn quantize(self, elements: usize, read: ElementReader) -> Result<Vec<Tensor>> {
        let Blockwise { codebook, block } = self.layout;
        let [codes, scales] = self.layout.shapes(elements).map(|shape| shape.elements());
        let (mut codes, mut scales) = (vec![0; codes], vec![0.0; scales]);
        let length = (1_usize << 16).next_multiple_of(block);
        for start in (0..elements).step_by(length) {
            let values = read(start..elements.min(start + length))?
                .to_dtype(DType::F32)?
                .to_vec1()?;
            (self.layout).quantize(
                &values,
                &mut codes[start / codebook.codes_per_byte()..],
                &mut scales[start / block..],
            );
        }
        let mean = scales.iter().map(|&scale| f64::from(scale)).sum::<f64>() / scales.len() as f64;
        ensure!(mean.is_finite(), "it has values that are not finite");
        let (codes, scales) = (
            Tensor::new(codes, &Device::Cpu)?,
            Tensor::new(scales, &Device::Cpu)?,
        );
        if !self.nested {
            return Ok(vec![codes, scales]);
        }
        let (inner, mean) = (
            Self {
                layout: Self::NESTED,
                nested: false,
            },
            Tensor::new(&[mean as f32], &Device::Cpu)?,
        );
        let centred = scales.broadcast_sub(&mean)?;
        let nested = inner.quantize(centred.elem_count(), &mut |range| part(&centred, range))?;
        Ok([vec![codes], nested, vec![mean]].concat())
    }

    /// The format of a tensor-parallel partition. Its blocks are shortened until none crosses the
    /// partition's edge, and its scales are held in f32.
    fn of_partition(self, logical: &Sharding) -> Self {
        if logical.partition.is_none() {
            return self;
        }
        let lengths = [
            self.layout.block,
            logical.whole.dims[1],
            partition_dims(logical)[1],
        ];
        let block = (1..=lengths[0])
            .rfind(|&block| lengths.iter().all(|length| length.is_multiple_of(block)));
        Self {
            layout: Blockwise {
                block: block.unwrap_or(1),
                ..self.layout
            },
            nested: false,
        }
    }

    fn shardings(self, logical: &Sharding) -> Vec<Sharding> {
        let Sharding {
            whole, partition, ..
        } = logical;
        let Some(partition) = *partition else {
            let shapes = self.shapes(whole.elements()).into_iter();
            return shapes
                .map(|whole| Sharding {
                    whole,
                    partition: None,
                    ..*logical
                })
                .collect();
        };
        let Blockwise { codebook, block } = self.of_partition(logical).layout;
        let coarser = |(dtype, per_element): (DType, usize)| {
            let dims = [whole.dims[0], whole.dims[1] / per_element];
            let partition = Partition {
                length: dims[partition.axis],
                ..partition
            };
            Sharding {
                whole: Shape::new(dtype, dims),
                partition: Some(partition),
                ..*logical
            }
        };
        [(DType::U8, codebook.codes_per_byte()), (DType::F32, block)]
            .map(coarser)
            .into()
    }
}

impl dyn WeightFormat {
    /// The format, if it is a blockwise one, whose values are not those that were encoded.
    pub fn as_blockwise(&self) -> Option<BlockwiseFormat> {
        (self as &dyn Any).downcast_ref().copied()
    }
}

/// An unsharded weight on the host, either dense or in blockwise codes.
#[derive(Clone)]
pub struct HeldWeight {
    format: Option<BlockwiseFormat>,
    tensors: Vec<Tensor>,
    columns: usize,
}

impl HeldWeight {
    /// `tensors` are those of the blockwise `format`, or else the dense value alone.
    pub fn new(format: Option<BlockwiseFormat>, shape: &Shape, tensors: Vec<Tensor>) -> Self {
        Self {
            format,
            tensors,
            columns: shape.as_rows()[1],
        }
    }

    /// The values of a range of the first axis.
    pub fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let Some(format) = self.format else {
            return part(&self.tensors[0], rows);
        };
        let (codes, scales) = (&self.tensors[0], &self.tensors[1..]);
        let values = format.dequantize(
            &mut |range| part(codes, range),
            scales,
            rows.start * self.columns..rows.end * self.columns,
        )?;
        Ok(values.reshape((rows.len(), self.columns))?)
    }
}

fn part(vector: &Tensor, range: Range<usize>) -> Result<Tensor> {
    Ok(vector.narrow(0, range.start, range.len())?)
}

impl WeightFormat for BlockwiseFormat {
    fn tensors(&self, name: &str, logical: &Sharding) -> Vec<WeightTensor> {
        let parts = ["codes", "scales", "nested_scales", "mean_scale"].into_iter();
        (parts.zip(self.shardings(logical)))
            .map(|(part, sharding)| WeightTensor {
                name: format!("{name}:{part}"),
                sharding,
            })
            .collect()
    }

    fn encode(&self, logical: &Sharding, rank: usize, source: WeightSource) -> Result<Vec<Tensor>> {
        let elements = logical.whole.elements();
        let mut whole = source
            .encoded
            .map_or_else(|| self.quantize(elements, source.read), Ok)?;
        if logical.partition.is_some() {
            let Blockwise { codebook, block } = self.of_partition(logical).layout;
            ensure!(
                block.is_multiple_of(codebook.codes_per_byte()),
                "tensor_parallelism={} leaves a rank an odd number of its columns, which 4-bit codes cannot hold: use fsdp_parallelism",
                logical.mesh.tensor
            );
            let scales = self
                .scales(&whole[1..], 0..elements.div_ceil(self.layout.block))?
                .into_iter();
            let repeated = scales.flat_map(|scale| repeat_n(scale, self.layout.block / block));
            whole = vec![
                whole[0].clone(),
                Tensor::from_iter(repeated.take(elements / block), &Device::Cpu)?,
            ];
        }
        (self.shardings(logical).iter().zip(&whole))
            .map(|(sharding, whole)| sharding.cut(rank, whole))
            .collect()
    }

    fn operands(&self, g: &mut Builder, logical: &Sharding, tensors: &[Value]) -> Vec<Value> {
        if !self.of_partition(logical).nested {
            return tensors.to_vec();
        }
        let dims = [1, g.shape(tensors[1]).elements()];
        let scales = g.apply(
            Dequantize {
                layout: Self::NESTED,
                dims,
                dtype: DType::F32,
            },
            &tensors[1..],
        );
        vec![tensors[0], scales]
    }

    fn matmul(
        &self,
        g: &mut Builder,
        logical: &Sharding,
        operands: &[Value],
        term: MatmulTerm,
    ) -> Value {
        let weight = Dequantize {
            layout: self.of_partition(logical).layout,
            dims: partition_dims(logical),
            dtype: term.precision,
        };
        let op = DequantizeMatmul {
            weight,
            transposed: term.transposed,
            dtype: term.dtype,
        };
        g.apply(op, &[&[term.x], operands, term.addend.as_slice()].concat())
    }
}
