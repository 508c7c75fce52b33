//! Gathers the ranks' shards into the unsharded tensors that a checkpoint's files hold.
//!
//! The leader writes the files a few megabytes at a time, and requests each chunk from the ranks.
//! So no rank ever holds all of a sharded tensor, and the nodes need not share a file system.

use std::{collections::HashMap, ops::Range};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::View;

use super::ChunkedTensor;
use ft_graph::{ShardSegment, Sharding};
use ft_runtime::comm::{Channel, World};

const ELEMENTS_AT_ONCE: usize = 1 << 22;

/// The leader's request for a range of a named tensor's elements. `None` says that the save is
/// over.
type ChunkRequest = Option<(String, Range<usize>)>;

/// The shards that one rank contributes to a checkpoint or a result.
pub struct SavedShards {
    world: World,
    held: HashMap<String, (Sharding, Tensor)>,
}

/// A tensor that the leader gathers as it writes it.
#[derive(Clone)]
pub struct GatheredTensor<'a> {
    shards: &'a SavedShards,
    name: &'a str,
    sharding: &'a Sharding,
    must_be_finite: bool,
}

impl SavedShards {
    pub fn new(world: &World) -> Self {
        Self {
            world: world.on_channel(Channel::Checkpoint),
            held: HashMap::new(),
        }
    }

    /// Adds the shard that `take` returns, unless a lower rank holds a replica of it. The leader
    /// always adds its own, since that may be the whole tensor.
    pub fn add(
        &mut self,
        name: &str,
        sharding: &Sharding,
        take: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        if self.world.is_leader() || sharding.is_first_holder(self.world.rank()) {
            self.held.insert(name.into(), (sharding.clone(), take()?));
        }
        Ok(())
    }

    /// On the leader, handles that gather these added tensors as they are written. With
    /// `must_be_finite`, writing fails on an infinity or a NaN.
    pub fn gathered(
        &self,
        names: &[String],
        must_be_finite: bool,
    ) -> Result<Vec<(String, GatheredTensor<'_>)>> {
        let handle = |name: &String| {
            let (name, (sharding, _)) = self.entry(name)?;
            Ok((
                name.clone(),
                GatheredTensor {
                    shards: self,
                    name,
                    sharding,
                    must_be_finite,
                },
            ))
        };
        names.iter().map(handle).collect()
    }

    /// On the leader, an added tensor itself, if it is not sharded.
    pub fn whole(&self, name: &str) -> Option<Tensor> {
        let (sharding, tensor) = self.held.get(name)?;
        (sharding.local() == sharding.whole && sharding.is_first_holder(self.world.rank()))
            .then(|| tensor.clone())
    }

    fn entry(&self, name: &str) -> Result<(&String, &(Sharding, Tensor))> {
        (self.held.get_key_value(name)).with_context(|| format!("{name} is not being saved"))
    }

    /// On the leader, runs `write` while the other ranks [serve](Self::serve), and then releases
    /// them.
    pub fn lead<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        let written = self.world.without_timeout(write);
        let end = serde_json::to_vec(&ChunkRequest::None)?;
        let servers = (0..self.world.size()).filter(|&rank| rank != self.world.rank());
        servers.for_each(|rank| self.world.send(rank, &end));
        written
    }

    /// On every rank but the leader, answers the leader's requests until the save is over.
    pub fn serve(&self) -> Result<()> {
        let leader = self.world.leader();
        while let Some((name, range)) =
            serde_json::from_slice::<ChunkRequest>(&self.world.receive(leader)?)?
        {
            self.world.send(leader, &self.bytes(&name, &range)?);
        }
        Ok(())
    }

    /// The bytes that this rank holds of a range of a tensor's elements.
    fn bytes(&self, name: &str, range: &Range<usize>) -> Result<Vec<u8>> {
        let (_, (sharding, shard)) = self.entry(name)?;
        let (shard, mut bytes) = (shard.flatten_all()?, Vec::new());
        for segment in within(&sharding.segments(self.world.rank()), range) {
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

impl GatheredTensor<'_> {
    fn chunk(&self, holders: &[(usize, Vec<ShardSegment>)], range: Range<usize>) -> Result<Tensor> {
        let (world, dtype) = (&self.shards.world, self.dtype());
        let width = dtype.size_in_bytes();
        let holders =
            (holders.iter()).filter(|(_, segments)| within(segments, &range).next().is_some());
        let request = serde_json::to_vec(&ChunkRequest::Some((self.name.into(), range.clone())))?;
        for &(rank, _) in holders.clone().filter(|(rank, _)| *rank != world.rank()) {
            world.send(rank, &request);
        }
        let mut chunk = vec![0; range.len() * width];
        for (rank, segments) in holders {
            let bytes = match *rank == world.rank() {
                true => self.shards.bytes(self.name, &range)?,
                false => world.receive(*rank)?,
            };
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
        let sharding = self.sharding;
        let holders: Vec<_> = (0..self.shards.world.size())
            .filter(|&rank| sharding.is_first_holder(rank))
            .map(|rank| (rank, sharding.segments(rank)))
            .collect();
        let elements = sharding.whole.elements();
        (0..elements)
            .step_by(ELEMENTS_AT_ONCE)
            .try_for_each(|start| {
                let range = start..elements.min(start + ELEMENTS_AT_ONCE);
                take(&self.chunk(&holders, range)?)
            })
    }
}
