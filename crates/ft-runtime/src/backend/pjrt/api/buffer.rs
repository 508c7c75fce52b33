//! `PJRT_Buffer`: an array on a device, uploaded from and downloaded to Candle tensors.

use std::{ffi::c_int, sync::Arc};

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Tensor};
use safetensors::View;

use super::{
    Client, Device, DeviceEvent,
    ffi::{self, Extensible, Handle, Versioned},
};
use crate::backend::pjrt::hlo::buffer_shape;
use ft_graph::Shape;

pub struct DeviceBuffer {
    pub(super) client: Arc<Client>,
    pub(super) handle: Handle,
}

// SAFETY: a buffer may be used from several threads at once.
unsafe impl Send for DeviceBuffer {}
// SAFETY: a buffer may be used from several threads at once.
unsafe impl Sync for DeviceBuffer {}

impl DeviceBuffer {
    /// Uploads an array of this shape, whose elements are those of `parts`, concatenated.
    pub fn upload(device: &Device, shape: &Shape, parts: &[Tensor]) -> Result<Self> {
        let mut bytes = Vec::with_capacity(shape.bytes());
        parts
            .iter()
            .for_each(|part| bytes.extend_from_slice(&part.data()));
        ensure!(
            bytes.len() == shape.bytes(),
            "the tensors do not fill {shape}"
        );
        let dims = Vec::from_iter(buffer_shape(shape).dims.iter().map(|&length| length as i64));
        let (client, element) = (device.client.clone(), element_type(shape.dtype)?);
        // SAFETY: the bytes fill the shape, and by default they are read only during the call.
        let made = unsafe {
            client
                .plugin
                .call(|args: &mut ffi::Client_BufferFromHostBuffer| {
                    (args.client, args.device) = (client.handle, device.handle);
                    (args.data, args.r#type) = (bytes.as_ptr(), element);
                    (args.dims, args.num_dims) = (dims.as_ptr(), dims.len());
                })
        }?;
        let buffer = Self {
            client: client.clone(),
            handle: made.buffer,
        };
        DeviceEvent {
            client,
            handle: made.done_with_host_buffer,
        }
        .wait()?;
        Ok(buffer)
    }

    /// Downloads the array, which must have this shape.
    pub fn download(&self, shape: &Shape) -> Result<Tensor> {
        // A TPU chooses its own memory layout and would download in that order, so row-major is requested.
        let row_major: Vec<i64> = (0..buffer_shape(shape).dims.len() as i64).rev().collect();
        let layout = Extensible::new(|layout: &mut ffi::Buffer_MemoryLayout| {
            layout.tiled = Versioned::new(|tiled: &mut ffi::Buffer_MemoryLayout_Tiled| {
                (tiled.minor_to_major, tiled.minor_to_major_size) =
                    (row_major.as_ptr(), row_major.len());
            });
        });
        let (client, mut bytes) = (self.client.clone(), vec![0; shape.bytes()]);
        // SAFETY: the plugin checks that the destination is large enough, and `bytes` is not touched until
        // the copy has ended.
        let copying = unsafe {
            client.plugin.call(|args: &mut ffi::Buffer_ToHostBuffer| {
                (args.src, args.host_layout) = (self.handle, &layout);
                (args.dst, args.dst_size) = (bytes.as_mut_ptr(), bytes.len());
            })
        }?;
        DeviceEvent {
            client,
            handle: copying.event,
        }
        .wait()?;
        Ok(Tensor::from_raw_buffer(
            &bytes,
            shape.dtype,
            &shape.dims,
            &candle_core::Device::Cpu,
        )?)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle, and PJRT keeps the memory until any work that uses it has
        // ended.
        unsafe {
            (self.client.plugin).destroy(|args: &mut ffi::Buffer_Destroy| args.buffer = self.handle)
        };
    }
}

/// The `PJRT_Buffer_Type` of a dtype.
fn element_type(dtype: DType) -> Result<c_int> {
    Ok(match dtype {
        DType::U8 => 6,
        DType::U32 => 8,
        DType::F32 => 11,
        DType::BF16 => 13,
        _ => bail!("{} tensors cannot go to a PJRT device", dtype.as_str()),
    })
}
