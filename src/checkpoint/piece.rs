//! Which of a tensor's elements a rank's file holds.
//!
//! A rank's file is in the safetensors format. It stores the rank's elements of each tensor as a
//! vector, and under the same name in its metadata, the [`Piece`] that says where they belong. So
//! reading it needs no knowledge of the mesh that wrote it.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::{ChunkedTensor, writer};
use ft_graph::{ShardSegment, Sharding};

/// The name of a rank's file.
pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

/// The place of some elements in a whole tensor. Its field names are part of the stored format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Piece {
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    /// Each `[start, length, stride, count]` stands for `count` ranges of the flattened tensor.
    ranges: Vec<[usize; 4]>,
}

impl Piece {
    pub fn whole(shape: &[usize]) -> Self {
        Self {
            shape: shape.into(),
            ranges: vec![[0, shape.iter().product(), 0, 1]],
        }
    }

    fn of(shape: &[usize], segments: &[ShardSegment]) -> Self {
        let mut ranges: Vec<[usize; 4]> = Vec::new();
        for ShardSegment { whole, .. } in segments {
            match ranges.last_mut() {
                Some([start, length, stride, count @ 1])
                    if *length == whole.len() && *start < whole.start =>
                {
                    (*stride, *count) = (whole.start - *start, 2);
                }
                Some([start, length, stride, count])
                    if *length == whole.len() && *start + *stride * *count == whole.start =>
                {
                    *count += 1;
                }
                _ => ranges.push([whole.start, whole.len(), 0, 1]),
            }
        }
        Self {
            shape: shape.into(),
            ranges,
        }
    }

    /// The piece's ranges of the whole tensor, each with its place in the stored vector.
    pub fn segments(&self) -> impl Iterator<Item = ShardSegment> {
        let ranges = self
            .ranges
            .iter()
            .flat_map(|&[start, length, stride, count]| {
                (0..count).map(move |index| start + index * stride..start + index * stride + length)
            });
        ranges.scan(0, |next, whole| {
            let at = std::mem::replace(next, *next + whole.len());
            Some(ShardSegment { whole, at })
        })
    }
}

/// A rank's shard without its padding, as a vector.
#[derive(Clone)]
struct Unpadded<'a> {
    shard: &'a Tensor,
    segments: Vec<ShardSegment>,
    length: [usize; 1],
}

impl ChunkedTensor for Unpadded<'_> {
    fn dims(&self) -> &[usize] {
        &self.length
    }

    fn dtype(&self) -> DType {
        self.shard.dtype()
    }

    fn for_each_chunk(&self, mut take: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let flat = self.shard.flatten_all()?;
        let adjoins = |one: &ShardSegment, next: &ShardSegment| one.at + one.whole.len() == next.at;
        self.segments.chunk_by(adjoins).try_for_each(|run| {
            take(&flat.narrow(0, run[0].at, run.iter().map(|it| it.whole.len()).sum())?)
        })
    }
}

/// Writes a rank's shards of the named tensors.
pub(super) fn write_shards(
    path: &Path,
    rank: usize,
    shards: &[(&String, &Sharding, &Tensor)],
) -> Result<()> {
    let (mut tensors, mut metadata) = (Vec::new(), Vec::new());
    for &(name, sharding, shard) in shards {
        let segments = sharding.segments(rank);
        let piece = Piece::of(&sharding.whole.dims, &segments);
        metadata.push((name.clone(), serde_json::to_string(&piece)?));
        let length = [segments.iter().map(|it| it.whole.len()).sum()];
        tensors.push((
            name.clone(),
            Unpadded {
                shard,
                segments,
                length,
            },
        ));
    }
    // Wider dtypes come first, so that every tensor is aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size_in_bytes()));
    writer::write_with_metadata(path, &tensors, metadata)
}
