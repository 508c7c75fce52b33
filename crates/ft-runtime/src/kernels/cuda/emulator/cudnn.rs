//! Stands in for cuDNN: evaluates a call's graph as it is described, one sequence at a time.
#![allow(unsafe_code)]

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use half::bf16;

use crate::kernels::cuda::cudnn::{
    Binding, Call, Element, Operation, Pointwise, Storage, TensorId, TensorLayout,
};

pub fn execute(call: &Call) -> Result<()> {
    let (workspace, tensors) = (call.workspace, &call.graph.tensors);
    // SAFETY: the backend keeps the workspace alive. It is overwritten, as cuDNN may overwrite it.
    unsafe { (workspace.address as *mut u8).write_bytes(u8::MAX, workspace.elements()) };
    let lengths =
        (tensors.iter()).position(|it| it.element == Element::I32 && it.storage == Storage::Device);
    let lengths = lengths.context("a ragged batch needs lengths")?;
    for index in 0..tensors[lengths].dims[0] {
        let mut sequence = Sequence {
            call,
            index,
            length: 0,
            values: HashMap::new(),
        };
        sequence.length = sequence.integer(lengths, index)?;
        if sequence.length > 0 {
            sequence.run(&call.graph.operations)?;
        }
    }
    Ok(())
}

/// The evaluation of one sequence. Values are f32, by heads, rows and columns.
struct Sequence<'a> {
    call: &'a Call,
    index: usize,
    length: usize,
    values: HashMap<TensorId, Tensor>,
}

impl Sequence<'_> {
    fn layout(&self, id: TensorId) -> TensorLayout {
        self.call.graph.tensors[id]
    }

    fn binding(&self, id: TensorId) -> Result<Binding> {
        let binding = self.call.bindings.iter().find(|(bound, _)| *bound == id);
        Ok(binding.context("a tensor has no data")?.1)
    }

    fn address(&self, id: TensorId) -> Result<u64> {
        match self.binding(id)? {
            Binding::Address(address) if address.is_multiple_of(16) => Ok(address),
            other => anyhow::bail!("{other:?} is not an aligned address"),
        }
    }

    fn integer(&self, id: TensorId, index: usize) -> Result<usize> {
        let (layout, address) = (self.layout(id), self.address(id)?);
        ensure!(index < layout.dims[0]);
        // SAFETY: the backend keeps the list alive, and the index is within it.
        Ok(unsafe {
            match layout.element {
                Element::I64 => (address as *const i64).add(index).read() as usize,
                _ => (address as *const i32).add(index).read() as usize,
            }
        })
    }

    /// For each element of a ragged tensor that lies within the sequence, its index in the value and
    /// its offset in memory.
    fn elements(&self, id: TensorId) -> Result<Vec<(usize, usize)>> {
        let TensorLayout {
            dims,
            strides,
            offsets,
            ..
        } = self.layout(id);
        let offsets = offsets.context("only ragged tensors are supported")?;
        // A tensor with more heads than the offsets' first user takes a multiple of them.
        let owner = self
            .call
            .graph
            .tensors
            .iter()
            .find(|it| it.offsets == Some(offsets));
        let multiple = dims[1] / owner.context("the offsets have no user")?.dims[1];
        let start = multiple * self.integer(offsets, self.index)?;
        let end = multiple * self.integer(offsets, self.index + 1)?;
        let tokens = if strides[3] > strides[2] { 3 } else { 2 };
        ensure!(self.length <= dims[tokens] && end - start == self.length * strides[tokens]);
        let element = |index: usize| {
            let at = [
                0,
                index / dims[3] / dims[2],
                index / dims[3] % dims[2],
                index % dims[3],
            ];
            let offset: usize = at.iter().zip(strides).map(|(at, stride)| at * stride).sum();
            (at[tokens] < self.length).then_some((index, start + offset))
        };
        Ok((0..dims[1..].iter().product())
            .filter_map(element)
            .collect())
    }

    /// A tensor's value. One in memory is read each time, so that overlapping tensors give wrong results.
    fn get(&self, id: TensorId) -> Result<Tensor> {
        let TensorLayout {
            element,
            dims,
            storage,
            ..
        } = self.layout(id);
        let mut values = vec![0_f32; dims[1..].iter().product()];
        match (storage, element) {
            (Storage::Virtual, _) => {
                return self
                    .values
                    .get(&id)
                    .cloned()
                    .context("a value is read early");
            }
            (Storage::Host, _) => match self.binding(id)? {
                Binding::Scalar(value) => values[0] = value,
                Binding::Address(_) => anyhow::bail!("a scalar is bound to an address"),
            },
            (Storage::Device, Element::I32) => values[0] = self.integer(id, self.index)? as f32,
            (Storage::Device, _) => {
                let address = self.address(id)?;
                for (index, offset) in self.elements(id)? {
                    // SAFETY: the backend keeps the tensor alive, and the offset is within it.
                    values[index] = unsafe {
                        match element {
                            Element::Bf16 => (address as *const bf16).add(offset).read().to_f32(),
                            _ => (address as *const f32).add(offset).read(),
                        }
                    };
                }
            }
        }
        Ok(Tensor::from_vec(values, &dims[1..], &Device::Cpu)?)
    }

    fn set(&mut self, id: TensorId, value: Tensor) -> Result<()> {
        let TensorLayout {
            element,
            dims,
            storage,
            ..
        } = self.layout(id);
        ensure!(
            value.dims() == &dims[1..],
            "{:?} is declared as {dims:?}",
            value.dims()
        );
        if storage == Storage::Virtual {
            self.values.insert(id, value);
            return Ok(());
        }
        let (address, values) = (self.address(id)?, value.flatten_all()?.to_vec1::<f32>()?);
        for (index, offset) in self.elements(id)? {
            // SAFETY: the backend keeps the tensor alive, and the offset is within it.
            unsafe {
                match element {
                    Element::Bf16 => (address as *mut bf16)
                        .add(offset)
                        .write(bf16::from_f32(values[index])),
                    _ => (address as *mut f32).add(offset).write(values[index]),
                }
            }
        }
        Ok(())
    }

    fn run(&mut self, operations: &[(Operation, TensorId)]) -> Result<()> {
        for (operation, output) in operations {
            let value = self.evaluate(operation, self.layout(*output).dims)?;
            self.set(*output, value)?;
        }
        Ok(())
    }

    fn evaluate(&mut self, operation: &Operation, dims: [usize; 4]) -> Result<Tensor> {
        Ok(match *operation {
            Operation::Pointwise(function, ref inputs) => {
                let inputs = inputs
                    .iter()
                    .map(|&id| Ok(self.get(id)?.broadcast_as(&dims[1..])?));
                pointwise(function, &inputs.collect::<Result<Vec<_>>>()?)?
            }
            Operation::Matmul([left, right], _) => matmul(&self.get(left)?, &self.get(right)?)?,
            Operation::Sum(x) if dims[3] == 1 => self.get(x)?.sum_keepdim(2)?,
            Operation::Sum(x) => self
                .get(x)?
                .reshape((dims[1], (), dims[2], dims[3]))?
                .sum(1)?,
            Operation::Transpose(x) => self.get(x)?.t()?,
            Operation::BandMask {
                scores,
                fill,
                window,
            } => {
                let scores = self.get(scores)?;
                let [row, column] = [indices(&scores, 2)?, indices(&scores, 3)?];
                let is_kept = match window {
                    Some(window) => column.broadcast_add(&self.get(window)?)?.gt(&row)?,
                    None => row.ge(&column)?,
                };
                is_kept.where_cond(&scores, &self.get(fill)?.broadcast_as(scores.shape())?)?
            }
            Operation::Attention {
                qkv: [q, k, v],
                scale,
                lengths,
                ref masks,
                lse,
                ..
            } => {
                let mut scores =
                    matmul(&self.get(q)?, &self.get(k)?.t()?)?.broadcast_mul(&self.get(scale)?)?;
                if let [(Operation::BandMask { scores: input, .. }, _), ..] = masks[..] {
                    self.set(input, scores)?;
                    self.run(masks)?;
                    scores = self.get(masks[masks.len() - 1].1)?;
                }
                let keys = self.integer(lengths[1], self.index)?;
                let scores = scores.narrow(2, 0, keys)?;
                let largest = scores.max_keepdim(D::Minus1)?;
                let total = scores
                    .broadcast_sub(&largest)?
                    .exp()?
                    .sum_keepdim(D::Minus1)?;
                let logs = (largest + total.log()?)?;
                let weights = scores.broadcast_sub(&logs)?.exp()?;
                self.set(lse, logs)?;
                matmul(&weights, &self.get(v)?.narrow(1, 0, keys)?)?
            }
        })
    }
}

/// Each element's index along an axis of cuDNN's, whose axis 0 is the batch.
fn indices(like: &Tensor, axis: usize) -> Result<Tensor> {
    let mut dims = [1; 3];
    dims[axis - 1] = like.dim(axis - 1)?;
    let indices = Tensor::arange(0.0, dims[axis - 1] as f32, &Device::Cpu)?;
    Ok(indices.reshape(&dims)?.broadcast_as(like.shape())?)
}

fn pointwise(function: Pointwise, x: &[Tensor]) -> Result<Tensor> {
    Ok(match function {
        Pointwise::Identity => x[0].clone(),
        Pointwise::Exp => x[0].exp()?,
        Pointwise::Mul | Pointwise::And => (&x[0] * &x[1])?,
        Pointwise::Sub => (&x[0] - &x[1])?,
        Pointwise::Less => x[0].lt(&x[1])?.to_dtype(DType::F32)?,
        Pointwise::Select => x[2].ne(0.0)?.where_cond(&x[0], &x[1])?,
        Pointwise::Index(axis) => indices(&x[0], axis)?,
    })
}

/// A matmul for each head of `left`. Consecutive heads share a head of `right` if that has fewer.
fn matmul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let (heads, rows, depth) = left.dims3()?;
    let grouped = left.reshape((right.dim(0)?, (), depth))?;
    Ok(grouped
        .matmul(&right.contiguous()?)?
        .reshape((heads, rows, ()))?)
}
