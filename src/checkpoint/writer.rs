//! Writing safetensors files, with no second copy of the model in memory.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use super::files::write_json;
use ft_hub::{start_flushing, write_atomically};

const INDEX: &str = "model.safetensors.index.json";
/// The bounds of the limit on the size of a model's files.
const SHARD_BYTES: (usize, usize) = (16_000_000, 5_000_000_000);
/// Elements are converted in chunks this small, so that they are still in cache when written.
const ELEMENTS_AT_ONCE: usize = 1 << 16;
/// The bytes written between two requests that the OS start flushing the file to disk.
const FLUSHED_AT_ONCE: usize = 64 << 20;

/// A tensor that is written a chunk at a time, so it may be computed lazily or gathered from ranks.
pub trait ChunkedTensor: Clone {
    /// The shape of the whole tensor.
    fn dims(&self) -> &[usize];

    /// The dtype that the tensor is written in. Chunks of another dtype are converted.
    fn dtype(&self) -> DType;

    /// Passes all the elements to `take` in row-major order, in any number of chunks.
    fn for_each_chunk(&self, take: impl FnMut(&Tensor) -> Result<()>) -> Result<()>;
}

impl ChunkedTensor for Tensor {
    fn dims(&self) -> &[usize] {
        self.dims()
    }

    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn for_each_chunk(&self, mut take: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        take(self)
    }
}

/// Which of a model's files one of several ranks writes.
#[derive(Clone, Copy)]
pub(super) struct FileShare {
    pub rank: usize,
    pub ranks: usize,
}

impl FileShare {
    pub const ALL: Self = Self { rank: 0, ranks: 1 };

    /// The most bytes in a file. Several ranks write smaller files, so that each has about one.
    pub fn shard_bytes(self, tensors: &[(String, impl ChunkedTensor)]) -> usize {
        let (least, most) = SHARD_BYTES;
        total_bytes(tensors).div_ceil(self.ranks).clamp(least, most)
    }

    /// Whether this rank writes file `index` of `count`. The writers are spread over the nodes.
    fn writes(self, index: usize, count: usize) -> bool {
        index * self.ranks / count == self.rank
    }
}

/// Writes this rank's share of `model.safetensors`, or of shards of at most `shard_bytes` and their
/// index. Returns the names of the files that it wrote.
pub(super) fn write_sharded(
    folder: &Path,
    tensors: &[(String, impl ChunkedTensor)],
    shard_bytes: usize,
    share: FileShare,
) -> Result<Vec<String>> {
    let (mut shards, mut written, mut weight_map) =
        (shards(tensors, shard_bytes), Vec::new(), BTreeMap::new());
    shards.resize(shards.len().max(1), &[]);
    for (index, shard) in shards.iter().enumerate() {
        let file = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        weight_map.extend(shard.iter().map(|(name, _)| (name, file.clone())));
        if share.writes(index, shards.len()) {
            write(&folder.join(&file), shard)?;
            written.push(file);
        }
    }
    if shards.len() > 1 && share.rank == 0 {
        let index =
            json!({"metadata": {"total_size": total_bytes(tensors)}, "weight_map": weight_map});
        write_json(&folder.join(INDEX), &index)?;
        written.push(INDEX.into());
    }
    Ok(written)
}

/// Splits the tensors into shards of at most `shard_bytes`. A larger tensor gets its own shard.
pub(super) fn shards<T: ChunkedTensor>(
    tensors: &[(String, T)],
    shard_bytes: usize,
) -> Vec<&[(String, T)]> {
    let mut shards = Vec::new();
    let (mut start, mut filled) = (0, 0);
    for (index, (_, tensor)) in tensors.iter().enumerate() {
        if index > start && filled + bytes(tensor) > shard_bytes {
            shards.push(&tensors[start..index]);
            (start, filled) = (index, 0);
        }
        filled += bytes(tensor);
    }
    shards.extend(Some(&tensors[start..]).filter(|rest| !rest.is_empty()));
    shards
}

fn total_bytes(tensors: &[(String, impl ChunkedTensor)]) -> usize {
    tensors.iter().map(|(_, tensor)| bytes(tensor)).sum()
}

fn bytes(tensor: &impl ChunkedTensor) -> usize {
    let dtype = tensor.dtype();
    tensor.dims().iter().product::<usize>() * dtype.size_in_bytes()
}

/// Writes one file.
pub(super) fn write(path: &Path, tensors: &[(String, impl ChunkedTensor)]) -> Result<()> {
    write_with_metadata(path, tensors, Vec::new())
}

/// Writes one file, with these keys in its header's metadata.
///
/// The safetensors crate's own writer needs each tensor's bytes whole, cannot report a failed
/// conversion, and leaves a file that only its owner can read.
pub(super) fn write_with_metadata(
    path: &Path,
    tensors: &[(String, impl ChunkedTensor)],
    metadata: Vec<(String, String)>,
) -> Result<()> {
    write_atomically(path, |file| {
        let header = header(tensors, metadata)?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        let mut unflushed = 0;
        let mut append = |bytes: &[u8]| {
            file.write_all(bytes)?;
            unflushed += bytes.len();
            if unflushed >= FLUSHED_AT_ONCE {
                start_flushing(file);
                unflushed = 0;
            }
            Ok(())
        };
        tensors.iter().try_for_each(|(_, tensor)| {
            let dtype = tensor.dtype();
            tensor.for_each_chunk(|chunk| write_converted(chunk, dtype, &mut append))
        })
    })
    .with_context(|| format!("cannot write {}", path.display()))
}

fn header<T: ChunkedTensor>(
    tensors: &[(String, T)],
    metadata: Vec<(String, String)>,
) -> Result<Vec<u8>> {
    let mut end = 0;
    let describe = |(name, tensor): &(String, T)| {
        let start = end;
        end += bytes(tensor);
        (
            name.clone(),
            TensorInfo {
                dtype: tensor.dtype().into(),
                shape: tensor.dims().to_vec(),
                data_offsets: (start, end),
            },
        )
    };
    // transformers 4 refuses a safetensors file whose metadata lacks `format`.
    let format = ("format".to_owned(), "pt".to_owned());
    let mut header = serde_json::to_vec(&Metadata::new(
        Some(HashMap::from_iter(metadata.into_iter().chain([format]))),
        tensors.iter().map(describe).collect(),
    )?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

/// Converts the tensor to `dtype` a chunk at a time, and passes each chunk's bytes to `take`.
fn write_converted(
    tensor: &Tensor,
    dtype: DType,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let values = tensor.flatten_all()?;
    for start in (0..values.elem_count()).step_by(ELEMENTS_AT_ONCE) {
        let chunk = values.narrow(0, start, ELEMENTS_AT_ONCE.min(values.elem_count() - start))?;
        // Moving a view from an accelerator would copy its whole storage, so it is compacted first.
        let chunk = match chunk.device().is_cpu() {
            true => chunk,
            false => chunk
                .force_contiguous()?
                .to_device(&candle_core::Device::Cpu)?,
        };
        take(&chunk.to_dtype(dtype)?.data())?;
    }
    Ok(())
}
