//! Which elements of a tensor each rank holds under tensor parallelism and FSDP.

use std::ops::Range;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{Mesh, ProcessGroup, Shape};

/// The division of one axis into `count` equal partitions for tensor parallelism. If there are
/// fewer partitions than ranks, as with few KV heads, consecutive ranks hold the same one. If the
/// length does not divide evenly, the end is padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    pub axis: usize,
    /// The length of the full axis, without padding.
    pub length: usize,
    pub count: usize,
    /// Where the second and the third section start, if the axis holds several, as a fused QKV
    /// projection's does, or else zeros. A partition then holds its part of each section in turn,
    /// and `count` must divide every section.
    pub splits: [usize; 2],
}

impl Partition {
    /// The division of an axis into consecutive ranges.
    pub fn new(axis: usize, length: usize, count: usize) -> Self {
        Self {
            axis,
            length,
            count,
            splits: [0; 2],
        }
    }

    /// The ranges of the padded axis that make up the partition with this index, in order.
    pub fn ranges(self, index: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let [second, third] = self.splits;
        let sections = [0..second, second..third, third..self.length].into_iter();
        sections.filter(|it| !it.is_empty()).map(move |section| {
            let size = section.len().div_ceil(self.count);
            section.start + index * size..section.start + (index + 1) * size
        })
    }

    /// The length of each partition, padding included.
    pub fn size(self) -> usize {
        self.length.div_ceil(self.count)
    }

    /// The same division, applied to another axis.
    pub fn along(self, axis: usize) -> Self {
        Self { axis, ..self }
    }
}

/// How a tensor is distributed over a mesh. Tensor parallelism divides it into partitions, and each
/// partition is divided into shards of consecutive elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    /// The shape of the full, unsharded tensor.
    pub whole: Shape,
    pub partition: Option<Partition>,
    pub mesh: Mesh,
    /// Whether the data axis divides each FSDP shard further, as ZeRO does with master weights and
    /// optimiser state. Otherwise its ranks hold copies.
    pub over_data: bool,
}

/// A range of elements that is contiguous both in the full tensor and in a rank's shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardSegment {
    /// The range in the flattened full tensor.
    pub whole: Range<usize>,
    /// The index of the range's first element in the shard.
    pub at: usize,
}

impl Sharding {
    /// The shape of one tensor-parallel partition, which is what a rank computes with after FSDP's
    /// all-gather.
    pub fn partition_shape(&self) -> Shape {
        let mut shape = self.whole.clone();
        if let Some(partition) = self.partition {
            shape.dims[partition.axis] = partition.size();
        }
        shape
    }

    /// The groups that divide a partition into FSDP's shards, each within the share of the one before.
    pub fn fsdp_stages(&self) -> Vec<ProcessGroup> {
        self.mesh.stages(self.mesh.fsdp_group()).collect()
    }

    /// The groups that divide an FSDP shard further, in the same way.
    pub fn data_stages(&self) -> Vec<ProcessGroup> {
        let stages = self.mesh.stages(self.mesh.data_group());
        stages.filter(|_| self.over_data).collect()
    }

    /// All the groups that divide a partition into shards.
    pub fn stages(&self) -> Vec<ProcessGroup> {
        [self.fsdp_stages(), self.data_stages()].concat()
    }

    /// The number of shards in a partition.
    pub fn shards(&self) -> usize {
        let data = if self.over_data {
            self.mesh.data_group().size
        } else {
            1
        };
        self.mesh.fsdp_group().size * data
    }

    /// The shape of the shard that a rank stores: whole rows if the shards divide them, so that a TPU
    /// need not lay the tensor out anew, and otherwise a vector.
    pub fn local(&self) -> Shape {
        let (mut shape, shards) = (self.partition_shape(), self.shards());
        match shape.dims.first_mut() {
            _ if shards == 1 => {}
            Some(rows) if rows.is_multiple_of(shards) => *rows /= shards,
            _ => shape.dims = vec![shape.elements().div_ceil(shards)],
        }
        shape
    }

    /// The shape of a shard once it is all-gathered over these groups.
    pub fn gathered(&self, groups: &[ProcessGroup]) -> Shape {
        let mut shape = self.local();
        groups.iter().for_each(|group| shape.dims[0] *= group.size);
        shape
    }

    /// The shape of all of a partition's shards together, padding included.
    pub fn padded(&self) -> Shape {
        self.gathered(&self.stages())
    }

    /// The tensor-parallel ranks that hold replicas of the same partition.
    pub fn copies(&self) -> ProcessGroup {
        ProcessGroup::all(self.mesh.tensor / self.partition.map_or(1, |partition| partition.count))
    }

    /// Whether this is the lowest rank that holds its shard. Together, such ranks hold every
    /// element exactly once.
    pub fn is_first_holder(&self, rank: usize) -> bool {
        (self.over_data || self.mesh.data_group().index(rank) == 0)
            && self.copies().index(rank) == 0
    }

    /// The ranges of the full tensor that make up a rank's shard, in order. The rest of the shard
    /// is zero padding.
    pub fn segments(&self, rank: usize) -> Vec<ShardSegment> {
        // View the tensor as lines that each span the partitioned axis and all later axes. A
        // partition takes the same chunks of every line.
        let (elements, dims) = (self.whole.elements(), &self.whole.dims);
        let (partition, inner) = self
            .partition
            .map_or((Partition::new(0, 1, 1), elements), |it| {
                (it, dims[it.axis + 1..].iter().product())
            });
        let (line, taken) = (partition.length * inner, partition.size() * inner);
        let chunks = partition.ranges(self.mesh.tensor_group().index(rank) / self.copies().size);

        let held = self.local().elements();
        let stages = self.stages().into_iter();
        let first = held * stages.fold(0, |index, it| index * it.size + it.index(rank));
        let end = (first + held).min(self.partition_shape().elements());
        let mut segments = Vec::new();
        for index in first / taken.max(1)..end.div_ceil(taken.max(1)) {
            let mut start = index * taken;
            for chunk in chunks.clone() {
                let real = inner * chunk.end.min(partition.length).saturating_sub(chunk.start);
                let (from, to) = (start.max(first), (start + real).min(end));
                let origin = index * line + chunk.start * inner;
                segments.extend((from < to).then(|| ShardSegment {
                    whole: origin + from - start..origin + to - start,
                    at: from - first,
                }));
                start += chunk.len() * inner;
            }
        }
        segments
    }

    /// A rank's shard of the full tensor. It shares the tensor's memory only if it is all of it.
    pub fn cut(&self, rank: usize, whole: &Tensor) -> Result<Tensor> {
        let flat = whole.flatten_all()?;
        self.read(rank, |range| match range.len() == flat.elem_count() {
            true => Ok(flat.clone()),
            false => Ok(flat
                .narrow(0, range.start, range.len())?
                .force_contiguous()?),
        })
    }

    /// Builds a rank's shard. `elements` reads a range of the flattened full tensor, so the full
    /// tensor need never be in memory.
    pub fn read(
        &self,
        rank: usize,
        mut elements: impl FnMut(Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (shape, segments) = (self.local(), self.segments(rank));
        let mut read = |segment: &ShardSegment| {
            anyhow::Ok(elements(segment.whole.clone())?.to_dtype(shape.dtype)?)
        };
        let shard = match &segments[..] {
            [segment] if segment.whole.len() == shape.elements() => read(segment)?,
            segments => {
                let shard = Tensor::zeros(shape.elements(), shape.dtype, &Device::Cpu)?;
                for segment in segments {
                    shard.slice_set(&read(segment)?, 0, segment.at)?;
                }
                shard
            }
        };
        Ok(shard.reshape(shape.dims)?)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::DType;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    impl Sharding {
        /// Rebuilds the full tensor from the shards of all ranks.
        fn join(&self, shards: &[Tensor]) -> Result<Tensor> {
            let whole = Tensor::zeros(self.whole.elements(), shards[0].dtype(), &Device::Cpu)?;
            for rank in (0..self.mesh.ranks()).filter(|&rank| self.is_first_holder(rank)) {
                let shard = shards[rank].flatten_all()?;
                for segment in self.segments(rank) {
                    let part = shard.narrow(0, segment.at, segment.whole.len())?;
                    whole.slice_set(&part, 0, segment.whole.start)?;
                }
            }
            Ok(whole.reshape(&self.whole.dims[..])?)
        }
    }

    fn numbers(tensor: &Tensor) -> Vec<f32> {
        tensor.flatten_all().unwrap().to_vec1().unwrap()
    }

    #[test]
    fn a_fused_partition_holds_its_part_of_each_section() {
        let sharding = Sharding {
            whole: Shape::new(DType::F32, [2, 8]),
            partition: Some(Partition {
                splits: [2, 4],
                ..Partition::new(1, 8, 2)
            }),
            mesh: Mesh {
                data: 1,
                fsdp: 3,
                tensor: 2,
                ..Mesh::ALONE
            },
            over_data: false,
        };
        let whole = Tensor::arange(1_f32, 17.0, &Device::Cpu).unwrap();
        let shards = Vec::from_iter((0..6).map(|rank| sharding.cut(rank, &whole).unwrap()));
        let second = [1, 3, 5].map(|rank| numbers(&shards[rank])).concat();
        assert_eq!(second, [2., 4., 7., 8., 10., 12., 15., 16., 0.]);
        assert_eq!(numbers(&sharding.join(&shards).unwrap()), numbers(&whole));
    }

    #[test]
    fn shards_are_padded_slices_of_partitions_and_join_into_the_full_tensor() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..300 {
            let [data, fsdp, partitions, copies] =
                [2, 4, 4, 2].map(|most| random.random_range(1..=most));
            let dims = [(); 3].map(|()| random.random_range(1..7_usize));
            let (axis, tensor) = (random.random_range(0..3), partitions * copies);
            let sharding = Sharding {
                whole: Shape::new(DType::F32, dims),
                partition: (partitions > 1).then_some(Partition::new(axis, dims[axis], partitions)),
                mesh: Mesh {
                    data,
                    fsdp,
                    tensor,
                    ..Mesh::ALONE
                },
                over_data: random.random(),
            };
            let count = sharding.whole.elements() as f32;
            let whole = Tensor::arange(1.0, count + 1.0, &Device::Cpu).unwrap();
            let whole = whole.reshape(&dims[..]).unwrap();
            let part = |x: &Tensor, axis: usize, parts: usize, index: usize| {
                let length = x.dims()[axis].div_ceil(parts);
                let padded = x.pad_with_zeros(axis, 0, length * parts).unwrap();
                padded.narrow(axis, index * length, length).unwrap()
            };
            let mut shards = Vec::new();
            for rank in 0..sharding.mesh.ranks() {
                let partition = part(&whole, axis, partitions, rank % tensor / copies);
                let ways = if sharding.over_data { data } else { 1 };
                let index = rank / tensor % fsdp * ways + rank / tensor / fsdp % ways;
                let expected = part(&partition.flatten_all().unwrap(), 0, fsdp * ways, index);
                shards.push(sharding.cut(rank, &whole).unwrap());
                assert_eq!(Shape::of(&shards[rank]), sharding.local());
                assert_eq!(numbers(&shards[rank]), numbers(&expected), "{sharding:?}");
            }
            assert_eq!(numbers(&sharding.join(&shards).unwrap()), numbers(&whole));
        }
    }
}
