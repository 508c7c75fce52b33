//! The state tensors on the device, and the packed weights that are built from them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use candle_core::{DType, Device, Tensor};

use super::views::dense_view;
use crate::kernels::cuda::{
    Driver, Steps, View,
    elementwise::{self, Assignment},
};
use ft_graph::{Shape, passes::PackedWeight};

/// Stands for the programs' working memory, where a tensor's stack is named.
const WORKSPACE: &str = "working memory";

#[derive(Default)]
pub struct DeviceStore {
    held: HashMap<Arc<str>, DeviceTensor>,
    /// For each state tensor, its copies inside packed weights.
    copies: HashMap<Arc<str>, Vec<PackedCopy>>,
    /// The out-of-date copies: for each state tensor, indices into its list in `copies`.
    stale: BTreeMap<Arc<str>, Vec<usize>>,
    /// The state that counts as zeros whatever its memory holds. See [`super::lazy_zero_grad`].
    pub lazy_zeros: HashSet<Arc<str>>,
    /// A counter that grows whenever an address changes or a copy is added, which invalidates all
    /// lowered steps.
    pub generation: usize,
}

pub struct DeviceTensor {
    pub tensor: Tensor,
    pub view: View,
    /// The packed weight in whose memory this tensor lives, if any, or else [`WORKSPACE`].
    stack: Option<Arc<str>>,
}

struct PackedCopy {
    packed: Arc<str>,
    view: View,
}

/// Allocates zeros on the device. If memory runs out, the error says which settings would help.
pub fn allocate(driver: &impl Driver, shape: &Shape) -> Result<Tensor> {
    Tensor::zeros(&shape.dims[..], shape.dtype, driver.device()).with_context(|| {
        format!(
            "the {} is out of memory: {} more is needed, and {} is free. If no other process holds any (see nvidia-smi), \
             lower micro_batch_tokens, set gradient_checkpointing=true, or spread the model with fsdp_parallelism",
            driver.chip().name,
            ByteSize(shape.bytes() as u64),
            ByteSize(driver.free_bytes().unwrap_or(0) as u64)
        )
    })
}

/// Issues the steps that `build` appends. They must need no scratch memory.
pub fn issue_steps(driver: &mut impl Driver, build: impl FnOnce(&mut Steps)) -> Result<()> {
    let mut steps = Steps::new(driver.chip(), 0);
    build(&mut steps);
    let list = steps.list;
    driver.issue(&list)
}

impl DeviceStore {
    pub fn get(&self, name: &str) -> Option<&DeviceTensor> {
        self.held.get(name)
    }

    pub fn bytes(&self) -> usize {
        let own = self.held.values().filter(|held| held.stack.is_none());
        own.map(|held| held.view.bytes(held.view.elements())).sum()
    }

    /// Sets the named state to zeros of this shape. It keeps its address if its shape is unchanged.
    pub fn zero(&mut self, driver: &mut impl Driver, name: &str, shape: &Shape) -> Result<View> {
        self.lazy_zeros.remove(name);
        if let Some(held) = self
            .held
            .get(name)
            .filter(|held| Shape::of(&held.tensor) == *shape)
        {
            let view = held.view;
            issue_steps(driver, |steps| elementwise::copy_or_zero(steps, None, view))?;
            self.mark_written(name, false);
            return Ok(view);
        }
        self.forget(name);
        self.hold(driver, name.into(), allocate(driver, shape)?, None)
    }

    /// Sets the named state to zeros at an address in the working memory. If it was there before, the
    /// programs that are bound to it stay valid.
    pub fn zero_at(
        &mut self,
        driver: &mut impl Driver,
        name: &str,
        shape: &Shape,
        address: u64,
    ) -> Result<()> {
        let view = dense_view(address, shape);
        let is_there = |held: &DeviceTensor| held.view == view && Shape::of(&held.tensor) == *shape;
        if !self.held.get(name).is_some_and(is_there) {
            // Only the tensor's shape is read, so it need not own any elements.
            let one = Tensor::zeros((), shape.dtype, &Device::Cpu)?;
            let held = DeviceTensor {
                tensor: one.broadcast_as(&shape.dims[..])?,
                view,
                stack: Some(WORKSPACE.into()),
            };
            self.held.insert(name.into(), held);
            self.generation += 1;
        }
        self.lazy_zeros.remove(name);
        issue_steps(driver, |steps| elementwise::copy_or_zero(steps, None, view))
    }

    /// If the named state is lazily zeroed, writes the zeros to its memory.
    pub fn materialize_zeros(&mut self, driver: &mut impl Driver, name: &str) -> Result<()> {
        if !self.lazy_zeros.remove(name) {
            return Ok(());
        }
        issue_steps(driver, |steps| {
            elementwise::copy_or_zero(steps, None, self.held[name].view)
        })
    }

    fn hold(
        &mut self,
        driver: &impl Driver,
        name: Arc<str>,
        tensor: Tensor,
        stack: Option<Arc<str>>,
    ) -> Result<View> {
        let view = dense_view(driver.address(&tensor)?, &Shape::of(&tensor));
        self.held.insert(
            name,
            DeviceTensor {
                tensor,
                view,
                stack,
            },
        );
        self.generation += 1;
        Ok(view)
    }

    /// Drops a state tensor and the packed weights that contain it. The other tensors of its stack
    /// keep their addresses.
    fn forget(&mut self, name: &str) {
        let Some(held) = self.held.remove(name) else {
            return;
        };
        let copies = self
            .copies
            .remove(name)
            .into_iter()
            .flatten()
            .map(|copy| copy.packed);
        for packed in copies.chain(held.stack) {
            self.held.remove(&packed);
            self.copies
                .values_mut()
                .for_each(|copies| copies.retain(|copy| copy.packed != packed));
            self.held
                .values_mut()
                .for_each(|held| _ = held.stack.take_if(|stack| *stack == packed));
        }
        self.stale = self
            .copies
            .iter()
            .map(|(name, copies)| (name.clone(), (0..copies.len()).collect()))
            .collect();
    }

    /// Builds a packed weight, unless it exists. The weights of a plain stack move into it, so it
    /// takes no extra memory.
    pub fn pack(&mut self, driver: &mut impl Driver, packed: &PackedWeight) -> Result<()> {
        let PackedWeight {
            name,
            shape,
            blocks,
            is_stack,
        } = packed;
        if self.held.contains_key(name) {
            return Ok(());
        }
        let sources = blocks.iter().map(|block| {
            self.get(&block.source)
                .with_context(|| format!("the program needs {}", block.source))
        });
        let sources = sources.collect::<Result<Vec<_>>>()?;
        for (block, source) in blocks.iter().zip(&sources) {
            let fits = source.view.elements() == block.size[0] * block.size[1];
            anyhow::ensure!(fits, "{} has the wrong shape", block.source);
        }
        let moves_in = *is_stack
            && sources
                .iter()
                .all(|source| source.stack.is_none() && source.view.dtype == shape.dtype);
        let tensor = allocate(driver, shape)?;
        let whole = self.hold(driver, name.clone(), tensor.clone(), None)?;
        for block in blocks {
            let [rows, columns] =
                [0, 1].map(|axis| block.offset[axis]..block.offset[axis] + block.size[axis]);
            let (source, view) = (
                block.source.clone(),
                whole.slice_rows(rows).slice_columns(columns),
            );
            if moves_in {
                self.materialize_zeros(driver, &source)?;
                let old = &self.held[&source];
                issue_steps(driver, |steps| elementwise::copy(steps, old.view, view))?;
                let new = tensor
                    .narrow(0, block.offset[0], view.rows)?
                    .reshape(old.tensor.shape())?;
                self.hold(driver, source, new, Some(name.clone()))?;
            } else {
                let copies = self.copies.entry(source.clone()).or_default();
                self.stale.entry(source).or_default().push(copies.len());
                copies.push(PackedCopy {
                    packed: name.clone(),
                    view,
                });
            }
        }
        Ok(())
    }

    /// A weight's contiguous bf16 copy, if it has one. The optimiser's kernel can write that as it
    /// updates the weight.
    pub fn bf16_copy(&self, name: &str) -> Option<View> {
        let mut views = self.copies.get(name)?.iter().map(|copy| copy.view);
        views.find(|view| view.dtype == DType::BF16 && view.is_dense())
    }

    /// Marks the copies of a state tensor as stale after a write, except for its bf16 copy if that
    /// was written too.
    pub fn mark_written(&mut self, name: &str, with_bf16_copy: bool) {
        let Some((name, copies)) = self.copies.get_key_value(name) else {
            return;
        };
        let bf16_copy = self.bf16_copy(name).filter(|_| with_bf16_copy);
        let stale = (0..copies.len()).filter(|&index| Some(copies[index].view) != bf16_copy);
        self.stale.insert(name.clone(), stale.collect());
    }

    /// Rewrites every stale copy from its source.
    pub fn refresh(&mut self, driver: &mut impl Driver) -> Result<()> {
        let mut assignments = Vec::new();
        for (name, stale) in std::mem::take(&mut self.stale) {
            self.materialize_zeros(driver, &name)?;
            let source = self.held[&name].view;
            assignments.extend(stale.into_iter().map(|index| {
                let to = self.copies[&name][index].view;
                Assignment {
                    from: Some(View::dense(
                        source.address,
                        source.dtype,
                        to.rows,
                        to.columns,
                    )),
                    addend: None,
                    to,
                }
            }));
        }
        issue_steps(driver, |steps| elementwise::assign(steps, &assignments))
    }
}
