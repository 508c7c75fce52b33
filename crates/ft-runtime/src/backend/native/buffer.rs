//! The one place where a Candle tensor's memory is reached through a raw pointer.
#![allow(unsafe_code)]

use std::{cell::Cell, ops::Range, slice};

use anyhow::Result;
use bytemuck::zeroed_vec;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Tensor};
use half::bf16;

use super::pages;
use ft_graph::Shape;

const CACHE_LINE: usize = 64;

/// Raw access to the bytes of a contiguous CPU tensor. The buffer keeps the tensor alive.
#[derive(Clone)]
pub struct CpuBuffer {
    tensor: Tensor,
    start: *mut u8,
    length: usize,
}

// SAFETY: the pointer is into the tensor's storage, which may go to any thread.
unsafe impl Send for CpuBuffer {}
// SAFETY: the bytes are written only inside `borrow`, which one thread calls at a time.
unsafe impl Sync for CpuBuffer {}

impl CpuBuffer {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.to_device(&Device::Cpu)?.contiguous()?;
        let locate = Locate(Cell::new(std::ptr::null_mut()));
        tensor.inplace_op1(&locate)?;
        let length = tensor.elem_count() * tensor.dtype().size_in_bytes();
        Ok(Self {
            tensor,
            start: locate.0.get(),
            length,
        })
    }

    /// A zeroed buffer that is aligned to a cache line. Its pages take no memory until they are
    /// written.
    pub fn zeros(shape: &Shape) -> Result<Self> {
        let (elements, size) = (shape.elements(), shape.dtype.size_in_bytes());
        let length = elements + CACHE_LINE / size;
        let padded = Self::new(&match shape.dtype {
            // Candle would write each bf16 zero, where it leaves the other dtypes to `calloc`.
            DType::BF16 => Tensor::from_vec(zeroed_vec::<bf16>(length), length, &Device::Cpu)?,
            dtype => Tensor::zeros(length, dtype, &Device::Cpu)?,
        })?;
        pages::prefer_huge(padded.addresses());
        let skip = padded.start.align_offset(CACHE_LINE) / size;
        let aligned = padded.tensor.narrow(0, skip, elements)?;
        Self::new(&aligned.reshape(&shape.dims[..])?)
    }

    /// Drops the buffer and returns its pages to the system, which the allocator may not do by itself.
    pub fn release(self) {
        pages::discard(self.addresses());
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn addresses(&self) -> Range<usize> {
        self.region(self.length).addresses()
    }

    /// The region of the buffer's first `length` bytes.
    pub fn region(&self, length: usize) -> Region<'_> {
        assert!(length <= self.length);
        Region {
            buffer: self,
            length,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: these are the tensor's bytes, and they are written only inside `borrow`.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }
}

/// A prefix of a buffer, which [`borrow`] can lend to a kernel.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    buffer: &'a CpuBuffer,
    length: usize,
}

impl Region<'_> {
    fn addresses(self) -> Range<usize> {
        self.buffer.start.addr()..self.buffer.start.addr() + self.length
    }

    pub fn empty(self) -> Self {
        Self { length: 0, ..self }
    }

    fn overlaps(self, other: Self) -> bool {
        let (a, b) = (self.addresses(), other.addresses());
        a.start.max(b.start) < a.end.min(b.end)
    }
}

/// Lends regions to `work` as slices, some to read and some to write. Panics if a region to write
/// overlaps any other, so that a bug in the memory plan cannot become undefined behaviour.
///
/// A backend calls this function only while it is itself borrowed exclusively and holds no other
/// view of the bytes. While a run writes a state tensor, no other thread may read a clone of it.
pub fn borrow<R>(
    reads: &[Region],
    writes: &[Region],
    work: impl FnOnce(Vec<&[u8]>, Vec<&mut [u8]>) -> R,
) -> R {
    for (index, write) in writes.iter().enumerate() {
        let mut others = reads.iter().chain(&writes[..index]);
        assert!(
            !others.any(|&other| write.overlaps(other)),
            "two operands share memory"
        );
    }
    // SAFETY: each region lies in a live buffer, and none of these is written meanwhile.
    let read =
        |region: &Region| unsafe { slice::from_raw_parts(region.buffer.start, region.length) };
    // SAFETY: each region lies in a live buffer whose pointer was taken for writing, and
    // overlaps no other slice.
    let write =
        |region: &Region| unsafe { slice::from_raw_parts_mut(region.buffer.start, region.length) };
    work(
        reads.iter().map(read).collect(),
        writes.iter().map(write).collect(),
    )
}

/// Finds a tensor's first byte. Candle gives mutable access to storage only to an in-place op.
struct Locate(Cell<*mut u8>);

impl InplaceOp1 for Locate {
    fn name(&self) -> &'static str {
        "locate"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let offset = layout.start_offset();
        self.0.set(match storage {
            CpuStorage::U8(data) => data.as_mut_ptr().wrapping_add(offset),
            CpuStorage::U32(data) => data.as_mut_ptr().wrapping_add(offset).cast(),
            CpuStorage::BF16(data) => data.as_mut_ptr().wrapping_add(offset).cast(),
            CpuStorage::F32(data) => data.as_mut_ptr().wrapping_add(offset).cast(),
            _ => candle_core::bail!("the CPU backend holds only u8, u32, bf16 and f32"),
        });
        Ok(())
    }
}
