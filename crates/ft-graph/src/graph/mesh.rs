//! The device mesh: how a job's ranks are arranged for data, FSDP, context and tensor parallelism.

use std::{collections::BTreeSet, fmt};

/// The size of each axis of parallelism. The rank at `(d, f, c, t)` is
/// `((d * fsdp + f) * context + c) * tensor + t`, so tensor parallelism, which communicates most,
/// stays within a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Mesh {
    /// Data parallelism: these ranks compute with the same weights and take different examples.
    pub data: usize,
    /// FSDP: these ranks take different examples, and each holds a shard of every parameter.
    pub fsdp: usize,
    /// Context parallelism: these ranks take the same examples, and each computes some of their
    /// tokens. FSDP shards the parameters over them too.
    pub context: usize,
    /// Tensor parallelism: these ranks take the same examples, and each computes a part of every
    /// layer.
    pub tensor: usize,
    /// The number of nodes or TPU slices. Each has as many consecutive ranks, which reach each other
    /// faster than they reach the rest.
    pub nodes: usize,
}

impl Mesh {
    /// The mesh of a job with a single rank.
    pub const ALONE: Self = Self {
        data: 1,
        fsdp: 1,
        context: 1,
        tensor: 1,
        nodes: 1,
    };

    pub fn ranks(self) -> usize {
        self.data * self.fsdp * self.context * self.tensor
    }

    pub fn tensor_group(self) -> ProcessGroup {
        ProcessGroup::all(self.tensor)
    }

    pub fn context_group(self) -> ProcessGroup {
        ProcessGroup::new(self.context, self.tensor)
    }

    /// The FSDP and context axes together: the ranks among which FSDP shards a weight.
    pub fn fsdp_group(self) -> ProcessGroup {
        ProcessGroup::new(self.fsdp * self.context, self.tensor)
    }

    pub fn has_fsdp(self) -> bool {
        self.fsdp_group().size > 1
    }

    pub fn data_group(self) -> ProcessGroup {
        ProcessGroup::new(self.data, self.model_group().size)
    }

    /// The ranks that hold one copy of the frozen weights between them.
    pub fn model_group(self) -> ProcessGroup {
        ProcessGroup::all(self.fsdp_group().size * self.tensor)
    }

    /// The data and FSDP axes together: the ranks over which a batch is divided.
    pub fn batch_group(self) -> ProcessGroup {
        ProcessGroup::new(self.data * self.fsdp, self.example_group().size)
    }

    /// The context and tensor axes together: the ranks that take the same examples.
    pub fn example_group(self) -> ProcessGroup {
        ProcessGroup::all(self.context * self.tensor)
    }

    /// Whether some rank's group has members on several nodes.
    pub fn crosses_nodes(self, group: ProcessGroup) -> bool {
        group.size > 1 && !(self.ranks() / self.nodes).is_multiple_of(group.size * group.stride)
    }

    /// The stages in which a group shards or reduces a tensor: first its members on one node, and
    /// then one of them from each node. A stage of one rank is left out.
    pub fn stages(self, group: ProcessGroup) -> impl Iterator<Item = ProcessGroup> {
        let within = |size| ProcessGroup::new(size, group.stride);
        let fits =
            |&size: &usize| group.size.is_multiple_of(size) && !self.crosses_nodes(within(size));
        let most = group.size.min(self.ranks() / self.nodes / group.stride);
        let local = (1..=most).rfind(fits).unwrap_or(1);
        let across = ProcessGroup::new(group.size / local, group.stride * local);
        [within(local), across]
            .into_iter()
            .filter(|stage| stage.size > 1)
    }

    /// The groups of several ranks on which programs for this mesh run collectives. The ranks that
    /// share a KV head form one more, which depends on the model.
    pub fn groups(self) -> BTreeSet<ProcessGroup> {
        let staged = [self.fsdp_group(), self.data_group()].map(|group| self.stages(group));
        let whole = [
            self.tensor_group(),
            self.context_group(),
            ProcessGroup::all(self.ranks()),
        ];
        let groups = staged.into_iter().flatten().chain(whole);
        groups.filter(|group| group.size > 1).collect()
    }
}

impl Default for Mesh {
    fn default() -> Self {
        Self::ALONE
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "data {} × FSDP {}", self.data, self.fsdp)?;
        if self.context > 1 {
            write!(f, " × context {}", self.context)?;
        }
        write!(f, " × tensor {}", self.tensor)
    }
}

/// The ranks that take part in a collective. Each rank's group is `size` ranks that lie `stride`
/// apart, so one value describes the groups of all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProcessGroup {
    pub size: usize,
    pub stride: usize,
}

impl ProcessGroup {
    pub fn new(size: usize, stride: usize) -> Self {
        Self { size, stride }
    }

    /// Groups of this many consecutive ranks. Given the world size, this is one group of all ranks.
    pub fn all(ranks: usize) -> Self {
        Self::new(ranks, 1)
    }

    /// A rank's index within its group.
    pub fn index(self, rank: usize) -> usize {
        rank / self.stride % self.size
    }

    /// The members of a rank's group, in order, itself included.
    pub fn members(self, rank: usize) -> impl Iterator<Item = usize> + Clone {
        let first = rank - self.index(rank) * self.stride;
        (0..self.size).map(move |index| first + index * self.stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_the_ranks_along_its_axes() {
        let mesh = Mesh {
            data: 2,
            fsdp: 3,
            tensor: 2,
            ..Mesh::ALONE
        };
        let around_nine = |group: ProcessGroup| (group.index(9), Vec::from_iter(group.members(9)));
        assert_eq!(around_nine(mesh.data_group()), (1, vec![3, 9]));
        assert_eq!(around_nine(mesh.fsdp_group()), (1, vec![7, 9, 11]));
        assert_eq!(around_nine(mesh.tensor_group()), (1, vec![8, 9]));
        assert_eq!(
            around_nine(mesh.batch_group()),
            (4, vec![1, 3, 5, 7, 9, 11])
        );
        assert_eq!(around_nine(mesh.model_group()), (3, Vec::from_iter(6..12)));
    }

    #[test]
    fn a_group_is_cut_where_it_leaves_a_node() {
        let stages = |data, tensor, nodes| {
            let mesh = Mesh {
                data,
                tensor,
                nodes,
                ..Mesh::ALONE
            };
            let stage = |it: ProcessGroup| (it.size, it.stride, mesh.crosses_nodes(it));
            Vec::from_iter(mesh.stages(mesh.data_group()).map(stage))
        };
        assert_eq!(stages(8, 1, 1), [(8, 1, false)]);
        assert_eq!(stages(32, 1, 4), [(8, 1, false), (4, 8, true)]);
        assert_eq!(stages(16, 2, 4), [(4, 2, false), (4, 8, true)]);
        assert_eq!(stages(2, 16, 4), [(2, 16, true)]);
        assert_eq!(stages(3, 2, 2), [(3, 2, true)]);
    }
}
