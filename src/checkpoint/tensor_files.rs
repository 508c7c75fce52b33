//! Reads ranges of tensors from safetensors files in a folder or a bucket, whether each tensor is whole
//! in one file or in pieces in the files of several ranks.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::tensor::Metadata;

use super::{
    piece::{self, Piece},
    storage::RunStorage,
};
use ft_graph::ShardSegment;

/// The limit that the safetensors format sets on a header's bytes.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The most bytes in one read. Nearby ranges are read together, since a request to a bucket is slow.
const READ_BYTES: u64 = 8 << 20;
/// The bytes of the reads that are in memory at once.
const BYTES_AT_ONCE: u64 = 64 << 20;

pub(super) struct TensorFiles {
    storage: Arc<RunStorage>,
    /// This rank's own file if there is one, and then the other files. On the mesh that wrote them,
    /// the own file has all that the rank needs, so the others are not even opened.
    groups: [(Vec<String>, OnceLock<Index>); 2],
}

/// The stored pieces of each tensor, by its name.
type Index = HashMap<String, Vec<StoredPiece>>;

struct StoredPiece {
    file: Arc<str>,
    /// The byte at which the piece's elements start.
    offset: u64,
    dtype: DType,
    piece: Piece,
}

/// One read from a file, and for each of its ranges of bytes, the element of the result that it starts at.
struct Read<'a> {
    file: &'a str,
    bytes: Range<u64>,
    copies: Vec<(Range<u64>, usize)>,
}

impl TensorFiles {
    /// `files` are named from the root of `storage`.
    pub fn new(
        storage: &Arc<RunStorage>,
        files: impl Iterator<Item = String>,
        rank: usize,
    ) -> Self {
        let own = piece::file_name(rank);
        let (own, others) = files.partition(|file: &String| file.ends_with(&own));
        Self {
            storage: storage.clone(),
            groups: [own, others].map(|files| (files, OnceLock::new())),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.iter().all(|(files, _)| files.is_empty())
    }

    pub fn names(&self) -> Result<impl Iterator<Item = &str>> {
        let indices = self.indices().collect::<Result<Vec<_>>>()?;
        Ok(indices
            .into_iter()
            .flat_map(|it| it.keys().map(String::as_str)))
    }

    /// The shape of a whole tensor, if the files have it.
    pub fn shape(&self, name: &str) -> Result<Option<&[usize]>> {
        for index in self.indices() {
            if let Some(pieces) = index?.get(name) {
                return Ok(Some(&pieces[0].piece.shape));
            }
        }
        Ok(None)
    }

    /// A vector of `length` zeros, with the `wanted` segments of a tensor copied into it.
    pub fn read(
        &self,
        name: &str,
        mut wanted: Vec<ShardSegment>,
        length: usize,
        dtype: DType,
    ) -> Result<Tensor> {
        wanted.sort_by_key(|segment| segment.whole.start);
        let result = Tensor::zeros(length, dtype, &Device::Cpu)?;
        let total: usize = wanted.iter().map(|it| it.whole.len()).sum();
        let (mut found, mut indices) = (0, self.indices());
        while found < total
            && let Some(index) = indices.next()
        {
            let pieces = index?.get(name).map_or(&[][..], Vec::as_slice);
            let reads = Vec::from_iter(pieces.iter().flat_map(|it| it.reads(&wanted)));
            if let Some(first) = pieces.first() {
                found += self.copy(&reads, first.dtype, &result)?;
            }
        }
        ensure!(
            found == total,
            "the files hold {found} of its {total} elements"
        );
        Ok(result)
    }

    /// Carries out the reads, and returns the number of elements that they put in `result`.
    fn copy(&self, mut reads: &[Read], stored: DType, result: &Tensor) -> Result<usize> {
        let mut copied = 0;
        while !reads.is_empty() {
            let totals = reads.iter().scan(0, |total, read| {
                *total += read.bytes.end - read.bytes.start;
                (*total <= BYTES_AT_ONCE).then_some(())
            });
            let batch;
            (batch, reads) = reads.split_at(totals.count());
            let ranges = Vec::from_iter(batch.iter().map(|read| (read.file, read.bytes.clone())));
            for (read, bytes) in batch.iter().zip(self.storage.read_ranges(&ranges)?) {
                for (range, at) in &read.copies {
                    let [start, end] =
                        [range.start, range.end].map(|it| (it - read.bytes.start) as usize);
                    let count = (end - start) / stored.size_in_bytes();
                    let values = Tensor::from_raw_buffer(
                        &bytes[start..end],
                        stored,
                        &[count],
                        &Device::Cpu,
                    )?;
                    result.slice_set(&values.to_dtype(result.dtype())?, 0, *at)?;
                    copied += count;
                }
            }
        }
        Ok(copied)
    }

    /// The index of each group of files, which is read when the iterator first reaches it.
    fn indices(&self) -> impl Iterator<Item = Result<&Index>> {
        self.groups.iter().map(|(files, index)| match index.get() {
            Some(index) => Ok(index),
            None => self
                .read_index(files)
                .map(|read| index.get_or_init(|| read)),
        })
    }

    fn read_index(&self, files: &[String]) -> Result<Index> {
        let prefixes = Vec::from_iter(files.iter().map(|file| (file.as_str(), 0..8)));
        let mut headers = Vec::new();
        for (file, prefix) in files.iter().zip(self.storage.read_ranges(&prefixes)?) {
            let length = u64::from_le_bytes(prefix[..].try_into()?);
            ensure!(
                length <= MAX_HEADER_BYTES,
                "{file} is not in safetensors format"
            );
            headers.push((file.as_str(), 8..8 + length));
        }
        let mut index = Index::new();
        for ((file, range), text) in headers.iter().zip(self.storage.read_ranges(&headers)?) {
            let damaged = || format!("the header of {file} is damaged");
            let header: Metadata = serde_json::from_slice(&text).with_context(damaged)?;
            let file: Arc<str> = (*file).into();
            for (name, info) in header.tensors() {
                let piece = match header.metadata().as_ref().and_then(|it| it.get(&name)) {
                    Some(text) => serde_json::from_str(text).with_context(damaged)?,
                    None => Piece::whole(&info.shape),
                };
                index.entry(name).or_default().push(StoredPiece {
                    file: file.clone(),
                    offset: range.end + info.data_offsets.0 as u64,
                    dtype: info.dtype.try_into()?,
                    piece,
                });
            }
        }
        Ok(index)
    }
}

impl StoredPiece {
    /// The reads of this piece's elements within `wanted`, whose segments are in ascending order.
    fn reads(&self, wanted: &[ShardSegment]) -> Vec<Read<'_>> {
        let (width, mut reads) = (self.dtype.size_in_bytes(), Vec::<Read>::new());
        for held in self.piece.segments() {
            let first = wanted.partition_point(|it| it.whole.end <= held.whole.start);
            for segment in wanted[first..]
                .iter()
                .take_while(|it| it.whole.start < held.whole.end)
            {
                let (start, end) = (
                    held.whole.start.max(segment.whole.start),
                    held.whole.end.min(segment.whole.end),
                );
                let (most, byte) = (READ_BYTES as usize / width, |element: usize| {
                    self.offset + ((held.at + element - held.whole.start) * width) as u64
                });
                for start in (start..end).step_by(most) {
                    let bytes = byte(start)..byte(end.min(start + most));
                    let copy = (bytes.clone(), segment.at + start - segment.whole.start);
                    match reads.last_mut() {
                        Some(last) if bytes.end - last.bytes.start <= READ_BYTES => {
                            last.bytes.end = bytes.end;
                            last.copies.push(copy);
                        }
                        _ => reads.push(Read {
                            file: &self.file,
                            bytes,
                            copies: vec![copy],
                        }),
                    }
                }
            }
        }
        reads
    }
}
