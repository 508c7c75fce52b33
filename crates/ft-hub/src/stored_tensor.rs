//! One tensor of a safetensors file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::blocks::Blocks;
use crate::hints::zeros_to_fill;
use ft_models::formats::BlockwiseFormat;

pub const COMPARISON_CHUNK: usize = 1 << 17;

#[derive(Debug, Clone)]
pub struct StoredTensor {
    pub file: Arc<Path>,
    pub offset: u64,
    /// The dtype in the file.
    pub stored_as: Dtype,
    /// The dtype that the values are read as: `U8` for any 8-bit type, and f32 if they are dequantised.
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether this is the tied head's name for the embedding, which a model need not ask for.
    pub is_alias: bool,
    pub blocks: Arc<Blocks>,
    /// Whether the tensor's bytes are hashed as they are read.
    pub is_hashing: bool,
    pub quantized: Option<Arc<Quantized>>,
    /// Whether the tensor only describes a quantised weight, as its scales do.
    pub is_auxiliary: bool,
    /// Whether no layer reads the tensor, so that it only goes into a saved model.
    pub is_carried: bool,
    /// The file, if it is read through one handle and not opened by its path each time.
    pub held_open: Option<Arc<File>>,
}

/// How a quantised weight's bytes are read.
#[derive(Debug)]
pub struct Quantized {
    pub format: BlockwiseFormat,
    /// The format's tensors after the first, which is the stored bytes.
    pub scales: Vec<Tensor>,
}

impl StoredTensor {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_copy_of(&self, other: &Self) -> Result<bool> {
        if self.offset == other.offset && self.file.canonicalize()? == other.file.canonicalize()? {
            return Ok(true);
        }
        let is_quantized = self.quantized.is_some() || other.quantized.is_some();
        if is_quantized || (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        let mut files = [self.open_at(0)?, other.open_at(0)?];
        let (bytes, mut parts) = (self.len() * self.dtype.size_in_bytes(), [vec![], vec![]]);
        for start in (0..bytes).step_by(COMPARISON_CHUNK) {
            for (file, part) in files.iter_mut().zip(&mut parts) {
                part.resize(COMPARISON_CHUNK.min(bytes - start), 0);
                file.read_exact(part)?;
            }
            if parts[0] != parts[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn open_at(&self, skipped: usize) -> Result<File> {
        let held = self.held_open.as_deref();
        let mut file = held.map_or_else(|| File::open(&self.file), File::try_clone)?;
        file.seek(SeekFrom::Start(self.offset + skipped as u64))?;
        Ok(file)
    }

    pub fn read_whole(&self) -> Result<Tensor> {
        Ok(self.read(0..self.len())?.reshape(self.shape.as_slice())?)
    }

    pub fn read(&self, elements: Range<usize>) -> Result<Tensor> {
        if let Some(Quantized { format, scales }) = self.quantized.as_deref() {
            return format.dequantize(&mut |bytes| self.bytes(bytes), scales, elements);
        }
        match self.dtype {
            DType::U8 => self.read_as::<u8>(elements),
            DType::BF16 => self.read_as::<bf16>(elements),
            DType::F16 => self.read_as::<f16>(elements),
            DType::F32 => self.read_as::<f32>(elements),
            _ => self.read_as::<f64>(elements),
        }
        .with_context(|| format!("cannot read {}", self.file.display()))
    }

    /// A range of the bytes that the file holds for the tensor, whatever its dtype.
    pub fn bytes(&self, range: Range<usize>) -> Result<Tensor> {
        let file = self.file.display();
        let bytes = self
            .read_as::<u8>(range)
            .with_context(|| format!("cannot read {file}"))?;
        // E4M3 is the only codebook with NaNs, which are the codes whose last seven bits are set.
        let has_nan = self.stored_as == Dtype::F8_E4M3
            && bytes
                .to_vec1::<u8>()?
                .iter()
                .fold(false, |any, code| any | (code & 0x7f == 0x7f));
        ensure!(
            !has_nan,
            "an FP8 weight in {file} is damaged: some of its values are not finite"
        );
        Ok(bytes)
    }

    /// Reads the file's bytes straight into the vector that the tensor will own, so nothing is
    /// copied.
    fn read_as<T: WithDType + bytemuck::Pod>(&self, elements: Range<usize>) -> Result<Tensor> {
        let mut values = zeros_to_fill::<T>(elements.len());
        let bytes = bytemuck::cast_slice_mut(&mut values);
        match self.is_hashing {
            true => self.blocks.read(elements.start * size_of::<T>(), bytes)?,
            false => self
                .open_at(elements.start * size_of::<T>())?
                .read_exact(bytes)?,
        }
        Ok(Tensor::from_vec(values, elements.len(), &Device::Cpu)?)
    }
}
