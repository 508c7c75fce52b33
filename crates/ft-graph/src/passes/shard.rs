//! Tensor parallelism: rewrites a model's forward pass into the share that one rank runs.
//!
//! Each weight declares its partition, and each op's sharding rule gives the placement of its
//! outputs. A column-parallel matmul leaves its output sharded. A row-parallel matmul leaves each
//! rank with a partial sum, which is all-reduced when an op first needs the full value.
//!
//! The backward pass needs no rules, since it is derived from the sharded forward pass. Each rank
//! computes a partial gradient of a replicated value. So the derivative of an all-reduce is an
//! all-reduce, and a replicated weight's gradient is summed over its replicas, as under data
//! parallelism.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::{prune, sequence_parallel::shard_sequence};
use crate::{
    Binary, Builder, Graph, Mesh, Node, NodeOrigin, Op, Partition, Primitive, Value,
    graph::{LocalValue, Placement},
    ops::EmbeddingLookup,
};

/// Rewrites a forward pass for a mesh. `partition_of` returns the partition of the state with a
/// given name, or `None` if it is replicated. The graph's outputs are replicated on every rank.
/// With `sequence_parallel`, the ranks also share the rows of the residual stream.
pub fn shard(
    mut graph: Graph,
    mesh: Mesh,
    sequence_parallel: bool,
    partition_of: impl Fn(&str) -> Option<Partition>,
) -> Result<Graph> {
    graph.mesh = mesh;
    if mesh.tensor == 1 {
        return Ok(graph);
    }
    let mut pass = ShardPass::default();
    pass.g.graph.mesh = mesh;
    for input in &graph.feeds {
        let feed = pass.g.feed(&input.name, graph.shape(input.value).clone());
        pass.locals
            .insert(input.value, Placement::Replicate.of(feed));
    }
    for input in &graph.state {
        let mut shape = graph.shape(input.value).clone();
        let placement = partition_of(&input.name).map_or(Placement::Replicate, |partition| {
            shape.dims[partition.axis] = partition.size();
            let offset = pass.offset(partition);
            Placement::Shard { partition, offset }
        });
        let state = pass.g.state(&input.name, shape);
        pass.locals.insert(input.value, placement.of(state));
    }
    for node in &graph.nodes {
        (pass.visit(node))
            .with_context(|| format!("{node} does not support tensor parallelism"))?;
    }
    pass.g.graph.outputs = graph.outputs.iter().map(|&x| pass.replicate(x)).collect();
    for (state, new) in &graph.updates {
        let (state, new) = (pass.locals[state], pass.locals[new]);
        ensure!(
            state.placement == new.placement,
            "an update is sharded differently from its state"
        );
        pass.g.update(state.value, new.value);
    }
    prune(&mut pass.g.graph);
    if !sequence_parallel {
        return pass.g.finish();
    }
    let replicated = (pass.locals.values()).filter(|it| it.placement == Placement::Replicate);
    shard_sequence(pass.g.finish()?, &replicated.map(|it| it.value).collect())
}

#[derive(Default)]
struct ShardPass {
    g: Builder,
    /// This rank's local value for each value of the unsharded graph.
    locals: HashMap<Value, LocalValue>,
    /// The origin of each partial sum that has not been all-reduced, to which its all-reduce is
    /// attributed.
    origins: HashMap<Value, NodeOrigin>,
    /// The scalars that [`Self::offset`] has computed, by the size and the number of the
    /// partitions.
    offsets: HashMap<(usize, usize), Value>,
}

impl ShardPass {
    /// A u32 scalar: the index at which this rank's partition starts. It is computed from the rank
    /// at run time, so that all ranks share one graph.
    fn offset(&mut self, partition: Partition) -> Value {
        let (g, key) = (&mut self.g, (partition.size(), partition.count));
        *self.offsets.entry(key).or_insert_with(|| {
            let group = g.graph.mesh.tensor_group();
            let tensor_rank = g.group_index(group);
            let [copies, size] = [group.size / partition.count, partition.size()]
                .map(|n| g.constant(tensor_rank, n as f64));
            let partitions_before = g.div(tensor_rank, copies);
            g.mul(partitions_before, size)
        })
    }

    fn visit(&mut self, node: &Node) -> Option<()> {
        self.g.origin = node.origin.clone();
        // A slice along the sharded axis may span several ranks, so its input is all-gathered
        // first.
        if let Op::Primitive(Primitive::Slice { axis, .. }) = node.op
            && (self.locals[&node.inputs[0]].placement.sharded_on(axis)).is_some()
        {
            let full = self.replicate(node.inputs[0]);
            self.locals
                .insert(node.inputs[0], Placement::Replicate.of(full));
        }
        let mut outputs = self.apply(node);
        if outputs.is_none() {
            node.inputs.iter().for_each(|&x| self.reduce_partial(x));
            outputs = self.apply(node);
        }
        if outputs.is_none() {
            node.inputs.iter().for_each(|&x| self.gather_activation(x));
            outputs = self.apply(node);
        }
        for (&output, local) in node.outputs.iter().zip(outputs?) {
            self.locals.insert(output, local);
            if local.placement == Placement::Partial {
                self.origins.insert(output, node.origin.clone());
            }
        }
        Some(())
    }

    /// Appends the node, or returns `None` if its op has no rule for its inputs' placements.
    fn apply(&mut self, node: &Node) -> Option<Vec<LocalValue>> {
        let mut inputs = Vec::from_iter(node.inputs.iter().map(|input| self.locals[input]));
        match (&node.op, &inputs[..]) {
            (Op::Primitive(Primitive::Reshape(dims)), &[x]) => {
                if let Some(regrouped) = self.regroup_columns(x, dims) {
                    return Some(vec![regrouped]);
                }
            }
            // A row-parallel matmul takes this rank's columns of a replicated input.
            (Op::Primitive(Primitive::Dot(dot)), &[x, weight])
                if dot.transposed == [false, true] && x.placement == Placement::Replicate =>
            {
                if let Some((partition, offset)) = weight.placement.sharded_on(1) {
                    inputs[0] = weight
                        .placement
                        .of(self.own_columns(x.value, partition, offset));
                }
            }
            _ => {}
        }
        let g = &mut self.g;
        match &node.op {
            op if LocalValue::all_replicated(&inputs) => {
                Some(g.apply_local(op.clone(), &inputs, Placement::Replicate))
            }
            Op::Primitive(primitive) => Some(vec![shard_primitive(g, primitive, &inputs)?]),
            Op::Composite(op) => op.definition().shard(g, &inputs),
            Op::Backward(_) => None,
        }
    }

    /// The reshape of a value that is sharded by columns, such as from `[tokens, heads * width]` to
    /// `[tokens, heads, width]` or back, if each rank then holds a whole part of the new axis 1.
    fn regroup_columns(&mut self, x: LocalValue, dims: &[usize]) -> Option<LocalValue> {
        let (old, _) = (x.placement.sharded_on(1)).filter(|(old, _)| old.splits == [0; 2])?;
        let (&[rows, length], _) = dims.split_first_chunk()?;
        let is_even = [old.length, length].map(|it| it.is_multiple_of(old.count)) == [true; 2];
        (is_even && rows == self.g.dims(x.value)[0]).then(|| {
            let partition = Partition { length, ..old };
            let (mut local, offset) = (dims.to_vec(), self.offset(partition));
            local[1] = partition.size();
            Placement::Shard { partition, offset }.of(self.g.reshape(x.value, &local))
        })
    }

    /// This rank's partition of the columns of a replicated matrix. It starts at `offset`, which is
    /// known only at run time, so it is a lookup in a table with one row for each row and partition.
    fn own_columns(&mut self, x: Value, partition: Partition, offset: Value) -> Value {
        let (g, size) = (&mut self.g, partition.size());
        let (rows, dtype) = (g.dims(x)[0], g.dtype(x));
        let padded = g.resize(x, 1, partition.count * size);
        let table = g.reshape(padded, &[rows * partition.count, size]);
        let [size, count] = [size, partition.count].map(|n| g.constant(offset, n as f64));
        let (row, own) = (g.primitive(Primitive::Iota(rows), &[]), g.div(offset, size));
        let first = g.mul(row, count);
        let picks = g.add(first, own);
        g.apply(EmbeddingLookup::plain(dtype), &[table, picks])
    }

    /// All-gathers a sharded activation for an op that needs all of it, such as a norm across
    /// heads. Weights and caches stay sharded.
    fn gather_activation(&mut self, value: Value) {
        let local = self.locals[&value].value;
        if self.g.graph.state.iter().all(|state| state.value != local) {
            let full = self.replicate(value);
            self.locals.insert(value, Placement::Replicate.of(full));
        }
    }

    /// All-reduces a value if it is a partial sum.
    fn reduce_partial(&mut self, value: Value) {
        if let Some(origin) = self.origins.remove(&value) {
            let (group, term) = (self.g.graph.mesh.tensor_group(), self.locals[&value].value);
            let sum = self.g.within(origin, |g| g.all_reduce(group, term));
            self.locals.insert(value, Placement::Replicate.of(sum));
        }
    }

    /// Returns the full value on every rank, by an all-reduce or an all-gather where one is needed.
    fn replicate(&mut self, value: Value) -> Value {
        self.reduce_partial(value);
        let (g, local) = (&mut self.g, self.locals[&value]);
        let Placement::Shard { partition, .. } = local.placement else {
            return local.value;
        };
        g.gather_partitions(partition, local.value)
    }
}

/// The sharding rules of the primitives. Returns `None` if none fits the inputs' placements.
fn shard_primitive(g: &mut Builder, op: &Primitive, inputs: &[LocalValue]) -> Option<LocalValue> {
    use Placement::{Partial, Replicate, Shard};
    let placements: Vec<Placement> = inputs.iter().map(|input| input.placement).collect();
    let alike = placements
        .iter()
        .all(|&placement| placement == placements[0]);
    let mut op = op.clone();
    let placement = match (&mut op, &placements[..]) {
        (Primitive::Scale(_) | Primitive::Binary(Binary::Add), _) if alike => placements[0],
        (
            Primitive::Unary(_)
            | Primitive::Binary(_)
            | Primitive::Compare(_)
            | Primitive::Select
            | Primitive::Convert(_)
            | Primitive::Detach,
            &[sharded @ Shard { .. }, ..],
        ) if alike => sharded,
        (Primitive::Transpose(0, 1), &[sharded @ Shard { partition, .. }]) => {
            sharded.with_axis(partition.axis, 1 - partition.axis)?
        }
        (
            &mut (Primitive::Reduce(_, axis) | Primitive::Slice { axis, .. }),
            &[sharded @ Shard { partition, .. }],
        ) if axis != partition.axis => sharded,
        (&mut Primitive::Concat { axis }, &[sharded @ Shard { partition, .. }, ..])
            if alike && axis != partition.axis =>
        {
            sharded
        }
        // Reshaping a sharded vector into a row, as for a bias, moves the sharding to axis 1.
        (Primitive::Reshape(dims), &[sharded @ Shard { partition, .. }])
            if dims[..] == [1, partition.length] =>
        {
            dims[1] = partition.size();
            sharded.with_axis(0, 1)?
        }
        (Primitive::Scatter, &[table, Replicate, rows]) if table == rows => {
            table.with_axis(1, 1)?
        }
        (Primitive::Dot(_), [Partial, Replicate]) => Partial,
        (Primitive::Dot(dot), &[left, right]) => {
            let depths = [!dot.transposed[0], dot.transposed[1]].map(usize::from);
            match left {
                Replicate => right.with_axis(1 - depths[1], 1)?,
                _ if left.with_axis(depths[0], depths[1]) == Some(right) => Partial,
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(g.apply_local(Op::Primitive(op), inputs, placement)[0])
}
