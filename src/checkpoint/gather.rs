//! Gathers the ranks' shards into the unsharded tensors that a model's files hold.
//!
//! A file is written a few megabytes at a time, and each chunk is requested from the ranks or read from
//! their files. So no rank ever holds all of a sharded tensor.

use std::{collections::HashMap, ops::Range};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::View;

use super::{ChunkedTensor, requests, tensor_files::TensorFiles};
use ft_graph::{ShardSegment, Sharding};
use ft_runtime::comm::{Channel, World};

const ELEMENTS_AT_ONCE: usize = 1 << 22;
/// A bucket serves many reads at once, so chunks that come from files are larger.
const ELEMENTS_READ_AT_ONCE: usize = 1 << 24;

/// The leader's request for a range of a named tensor's elements.
pub(super) type ChunkRequest = (String, Range<usize>);

/// The shards that one rank contributes to a checkpoint or a result.
pub struct SavedShards {
    world: World,
    /// Every tensor, with this rank's shard if no lower rank holds a replica of it.
    tensors: HashMap<String, (Sharding, Option<Tensor>)>,
}

/// A tensor that is gathered as it is written.
#[derive(Clone)]
pub struct GatheredTensor<'a> {
    shards: &'a SavedShards,
    name: &'a str,
    sharding: &'a Sharding,
    must_be_finite: bool,
    /// The files that hold the shards. Without them, the leader asks the ranks.
    files: Option<&'a TensorFiles>,
}

impl SavedShards {
    pub fn new(world: &World) -> Self {
        Self {
            world: world.on_channel(Channel::Checkpoint),
            tensors: HashMap::new(),
        }
    }

    pub(super) fn world(&self) -> &World {
        &self.world
    }

    /// Adds a tensor, with the shard that `take` returns unless a lower rank holds a replica of it.
    pub fn add(
        &mut self,
        name: &str,
        sharding: &Sharding,
        take: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        let shard = sharding.is_first_holder(self.world.rank()).then(take);
        self.tensors
            .insert(name.into(), (sharding.clone(), shard.transpose()?));
        Ok(())
    }

    /// Handles that gather these added tensors as they are written. With `must_be_finite`, writing
    /// fails on an infinity or a NaN.
    pub fn gathered(
        &self,
        names: &[String],
        must_be_finite: bool,
    ) -> Result<Vec<(String, GatheredTensor<'_>)>> {
        let handle = |name: &String| {
            let (name, (sharding, _)) = (self.tensors.get_key_value(name))
                .with_context(|| format!("{name} is not being saved"))?;
            let tensor = GatheredTensor {
                shards: self,
                name,
                sharding,
                must_be_finite,
                files: None,
            };
            Ok((name.clone(), tensor))
        };
        names.iter().map(handle).collect()
    }

    /// An added tensor itself, if this rank holds all of it.
    pub fn whole(&self, name: &str) -> Option<Tensor> {
        let (_, sharding, shard) = self.held(name)?;
        (sharding.local() == sharding.whole).then(|| shard.clone())
    }

    /// This rank's shard of a tensor, if it has added one.
    pub(super) fn held(&self, name: &str) -> Option<(&String, &Sharding, &Tensor)> {
        let (name, (sharding, shard)) = self.tensors.get_key_value(name)?;
        Some((name, sharding, shard.as_ref()?))
    }

    /// On the leader, runs `write` while the other ranks [serve](Self::serve), and then releases
    /// them.
    pub fn lead<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        requests::lead(&self.world, write)
    }

    /// On every rank but the leader, answers the leader's requests until the save is over.
    pub fn serve(&self) -> Result<()> {
        requests::serve(&self.world, |request| self.answer(request))
    }

    /// The bytes that this rank holds of a range of a tensor's elements.
    pub(super) fn answer(&self, (name, range): ChunkRequest) -> Result<Vec<u8>> {
        let (_, sharding, shard) = self
            .held(&name)
            .with_context(|| format!("{name} is not held"))?;
        let (shard, mut bytes) = (shard.flatten_all()?, Vec::new());
        for segment in within(&sharding.segments(self.world.rank()), &range) {
            bytes.extend_from_slice(&shard.narrow(0, segment.at, segment.whole.len())?.data());
        }
        Ok(bytes)
    }
}

/// Clips a shard's contiguous segments to a range of the whole tensor's elements.
fn within(segments: &[ShardSegment], range: &Range<usize>) -> impl Iterator<Item = ShardSegment> {
    segments.iter().filter_map(|segment| {
        let whole = segment.whole.start.max(range.start)..segment.whole.end.min(range.end);
        let at = segment.at + whole.start - segment.whole.start;
        (!whole.is_empty()).then_some(ShardSegment { whole, at })
    })
}

impl<'a> GatheredTensor<'a> {
    /// Reads the tensor from the ranks' files, which any rank can do.
    pub(super) fn read_from(self, files: &'a TensorFiles) -> Self {
        Self {
            files: Some(files),
            ..self
        }
    }

    fn chunk(&self, holders: &[(usize, Vec<ShardSegment>)], range: Range<usize>) -> Result<Tensor> {
        let (world, dtype) = (&self.shards.world, self.dtype());
        let width = dtype.size_in_bytes();
        let holders =
            (holders.iter()).filter(|(_, segments)| within(segments, &range).next().is_some());
        let asked = holders
            .clone()
            .map(|(rank, _)| (*rank, (self.name.into(), range.clone())));
        let replies = requests::ask(world, asked.collect(), |request| {
            self.shards.answer(request)
        })?;
        let mut chunk = vec![0; range.len() * width];
        for ((rank, segments), bytes) in holders.zip(replies) {
            let bytes = bytes?;
            let mut rest = &bytes[..];
            for ShardSegment { whole, .. } in within(segments, &range) {
                let own = (rest.split_off(..whole.len() * width))
                    .with_context(|| format!("rank {rank} sent too little of {}", self.name))?;
                chunk[(whole.start - range.start) * width..][..own.len()].copy_from_slice(own);
            }
        }
        Ok(Tensor::from_raw_buffer(
            &chunk,
            dtype,
            &[range.len()],
            &Device::Cpu,
        )?)
    }
}

impl ChunkedTensor for GatheredTensor<'_> {
    fn dims(&self) -> &[usize] {
        &self.sharding.whole.dims
    }

    fn dtype(&self) -> DType {
        self.sharding.whole.dtype
    }

    fn for_each_chunk(&self, mut take: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let mut take = |chunk: &Tensor| {
            ensure!(
                // The only scalars are clipping bounds, which never train and may be infinite.
                !self.must_be_finite
                    || self.dims().is_empty()
                    || (chunk.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?).is_finite(),
                "the last update left {} not finite, so the model is not saved: lower learning_rate",
                self.name
            );
            take(chunk)
        };
        if let Some(whole) = self.shards.whole(self.name) {
            return take(&whole);
        }
        let (sharding, elements) = (self.sharding, self.sharding.whole.elements());
        let chunks = |size| {
            (0..elements)
                .step_by(size)
                .map(move |start| start..elements.min(start + size))
        };
        if let Some(files) = self.files {
            return chunks(ELEMENTS_READ_AT_ONCE).try_for_each(|whole| {
                let (length, wanted) = (whole.len(), vec![ShardSegment { whole, at: 0 }]);
                let chunk = files.read(self.name, wanted, length, self.dtype());
                take(&chunk.with_context(|| format!("cannot join the shards of {}", self.name))?)
            });
        }
        let holders: Vec<_> = (0..self.shards.world.size())
            .filter(|&rank| sharding.is_first_holder(rank))
            .map(|rank| (rank, sharding.segments(rank)))
            .collect();
        chunks(ELEMENTS_AT_ONCE).try_for_each(|range| take(&self.chunk(&holders, range)?))
    }
}
