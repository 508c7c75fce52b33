use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use candle_core::DType;

use super::{
    Binary, Collective, CollectiveKind, Compare, Dot, Graph, Input, LocalValue, Node, NodeOrigin,
    Operator, Partition, Placement, Primitive, ProcessGroup, Reduce, Shape, Unary, Value,
};

/// Appends nodes to a graph.
///
/// The methods panic on incompatible shapes. Such a mismatch is a bug in a model's code, since user
/// input has been validated before a graph is built.
pub struct Builder<O> {
    pub graph: Graph<O>,
    /// The origin that each appended node is given.
    pub origin: NodeOrigin,
    named: HashMap<Arc<str>, Value>,
}

impl<O: Operator> Default for Builder<O> {
    fn default() -> Self {
        Self::extending(Graph::default())
    }
}

impl<O: Operator> Builder<O> {
    /// A builder that appends to an existing graph.
    pub fn extending(graph: Graph<O>) -> Self {
        let named = graph
            .inputs()
            .map(|input| (input.name.clone(), input.value))
            .collect();
        Self {
            graph,
            origin: NodeOrigin::default(),
            named,
        }
    }

    /// Returns the graph, after verifying it in a debug build.
    pub fn finish(self) -> Result<Graph<O>> {
        self.graph.checked()
    }

    pub fn shape(&self, value: Value) -> &Shape {
        self.graph.shape(value)
    }

    pub fn dims(&self, value: Value) -> Vec<usize> {
        self.shape(value).dims.clone()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.shape(value).dtype
    }

    /// Declares an input that the caller supplies for each run. Repeating a name returns the same
    /// value.
    pub fn feed(&mut self, name: &str, shape: Shape) -> Value {
        self.input(name, shape, |graph| &mut graph.feeds)
    }

    /// Declares an input that the backend keeps between runs, such as a weight. Repeating a name
    /// returns the same value.
    pub fn state(&mut self, name: &str, shape: Shape) -> Value {
        self.input(name, shape, |graph| &mut graph.state)
    }

    fn input(
        &mut self,
        name: &str,
        shape: Shape,
        list: fn(&mut Graph<O>) -> &mut Vec<Input>,
    ) -> Value {
        if let Some(&value) = self.named.get(name) {
            assert_eq!(self.shape(value), &shape, "{name} has two shapes");
            return value;
        }
        let (name, value) = (Arc::<str>::from(name), self.graph.declare(shape));
        self.named.insert(name.clone(), value);
        list(&mut self.graph).push(Input { name, value });
        value
    }

    /// Makes a state input hold `new` after the run.
    pub fn update(&mut self, state: Value, new: Value) {
        self.graph.updates.push((state, new));
    }

    /// Attributes the nodes that `body` appends to the module at `path`.
    pub fn module<T>(&mut self, path: &str, body: impl FnOnce(&mut Self) -> T) -> T {
        let origin = NodeOrigin {
            path: path.into(),
            ..self.origin.clone()
        };
        self.within(origin, body)
    }

    /// Marks the nodes that `body` appends as the transformer block with this index.
    pub fn block<T>(&mut self, index: usize, body: impl FnOnce(&mut Self) -> T) -> T {
        let origin = NodeOrigin {
            block: Some(index),
            ..self.origin.clone()
        };
        self.within(origin, body)
    }

    /// Runs `body` with `origin` as the origin of the nodes that it appends.
    pub fn within<T>(&mut self, origin: NodeOrigin, body: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.origin, origin);
        let result = body(self);
        self.origin = outer;
        result
    }

    /// Appends an op and returns all its outputs.
    pub fn apply_all(&mut self, op: impl Into<O>, inputs: &[Value]) -> Vec<Value> {
        let (op, origin): (O, _) = (op.into(), self.origin.clone());
        let shapes = (self.graph.infer(&op, inputs))
            .unwrap_or_else(|error| panic!("{op} in `{}`: {error}", origin.path));
        let outputs: Vec<Value> = shapes.into_iter().map(|s| self.graph.declare(s)).collect();
        let node = Node {
            op,
            inputs: inputs.to_vec(),
            outputs: outputs.clone(),
            origin,
        };
        self.graph.nodes.push(node);
        outputs
    }

    /// Appends an op and returns its first output.
    pub fn apply(&mut self, op: impl Into<O>, inputs: &[Value]) -> Value {
        self.apply_all(op, inputs)[0]
    }

    /// Appends an op on this rank's local values, and gives all its outputs the same placement.
    pub fn apply_local(
        &mut self,
        op: impl Into<O>,
        inputs: &[LocalValue],
        placement: Placement,
    ) -> Vec<LocalValue> {
        let outputs = self.apply_all(op, &LocalValue::values(inputs));
        outputs
            .into_iter()
            .map(|value| placement.of(value))
            .collect()
    }

    /// The sharding rule for an op that works on each group of `group_width` columns of its first
    /// input independently, such as each attention head. Applies if that input is sharded by
    /// columns into whole groups and the other inputs are replicated.
    pub fn apply_by_column_groups(
        &mut self,
        op: impl Into<O>,
        inputs: &[LocalValue],
        group_width: usize,
    ) -> Option<Vec<LocalValue>> {
        let (partition, _) = inputs[0].placement.sharded_on(1)?;
        let fits = partition.size().is_multiple_of(group_width)
            && LocalValue::all_replicated(&inputs[1..]);
        fits.then(|| self.apply_local(op, inputs, inputs[0].placement))
    }

    pub fn primitive(&mut self, op: Primitive, inputs: &[Value]) -> Value {
        self.apply(op, inputs)
    }
}

/// Shorthands for primitives. The elementwise ones broadcast their operands as NumPy does. A call
/// that would change nothing, such as a cast to the same dtype, appends no node.
impl<O: Operator> Builder<O> {
    pub fn fill(&mut self, shape: Shape, number: f64) -> Value {
        self.primitive(Primitive::Fill(shape, number), &[])
    }

    /// A scalar constant with the dtype of `like`.
    pub fn constant(&mut self, like: Value, number: f64) -> Value {
        self.fill(Shape::new(self.dtype(like), []), number)
    }

    /// A constant f32 tensor with these elements.
    pub fn table(&mut self, elements: &[f32], dims: &[usize]) -> Value {
        let flat = self.primitive(Primitive::Constant(elements.into()), &[]);
        self.reshape(flat, dims)
    }

    /// The u32 column `0, 1, ..` of this length.
    pub fn column_iota(&mut self, length: usize) -> Value {
        let indices = self.primitive(Primitive::Iota(length), &[]);
        self.reshape(indices, &[length, 1])
    }

    pub fn unary(&mut self, op: Unary, x: Value) -> Value {
        self.primitive(Primitive::Unary(op), &[x])
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Primitive::Binary(Binary::Add), &[a, b])
    }

    pub fn sub(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Primitive::Binary(Binary::Sub), &[a, b])
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Primitive::Binary(Binary::Mul), &[a, b])
    }

    pub fn div(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Primitive::Binary(Binary::Div), &[a, b])
    }

    pub fn equal(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Primitive::Compare(Compare::Equal), &[a, b])
    }

    pub fn less(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Primitive::Compare(Compare::Less), &[a, b])
    }

    pub fn select(&mut self, mask: Value, where_set: Value, elsewhere: Value) -> Value {
        self.elementwise(Primitive::Select, &[mask, where_set, elsewhere])
    }

    /// Replaces the elements of `x` by `number` wherever the mask is set, as torch's `masked_fill`
    /// does.
    pub fn masked_fill(&mut self, x: Value, mask: Value, number: f64) -> Value {
        let number = self.constant(x, number);
        self.select(mask, number, x)
    }

    fn elementwise(&mut self, op: Primitive, inputs: &[Value]) -> Value {
        let rank = inputs.iter().map(|&x| self.shape(x).dims.len()).max();
        let mut dims = vec![1; rank.unwrap_or(0)];
        for &input in inputs {
            for (all, &own) in dims
                .iter_mut()
                .rev()
                .zip(self.shape(input).dims.iter().rev())
            {
                *all = own.max(*all);
            }
        }
        let inputs: Vec<Value> = inputs.iter().map(|&x| self.broadcast(x, &dims)).collect();
        self.primitive(op, &inputs)
    }

    pub fn scale(&mut self, x: Value, factor: f64) -> Value {
        self.unless(factor == 1.0, Primitive::Scale(factor), x)
    }

    /// Adds a constant to every element.
    pub fn shift(&mut self, x: Value, amount: f64) -> Value {
        let amount = self.constant(x, amount);
        self.add(x, amount)
    }

    pub fn convert(&mut self, x: Value, dtype: DType) -> Value {
        self.unless(self.dtype(x) == dtype, Primitive::Convert(dtype), x)
    }

    pub fn to_f32(&mut self, x: Value) -> Value {
        self.convert(x, DType::F32)
    }

    pub fn detach(&mut self, x: Value) -> Value {
        self.primitive(Primitive::Detach, &[x])
    }

    pub fn reshape(&mut self, x: Value, dims: &[usize]) -> Value {
        self.unless(
            self.shape(x).dims == dims,
            Primitive::Reshape(dims.to_vec()),
            x,
        )
    }

    /// Broadcasts to `dims`, with new leading axes where needed.
    pub fn broadcast(&mut self, x: Value, dims: &[usize]) -> Value {
        let own = &self.shape(x).dims;
        if own == dims {
            return x;
        }
        let padded = [&vec![1; dims.len() - own.len()][..], own].concat();
        let x = self.reshape(x, &padded);
        self.unless(padded == dims, Primitive::Broadcast(dims.to_vec()), x)
    }

    pub fn transpose(&mut self, x: Value, a: usize, b: usize) -> Value {
        self.primitive(Primitive::Transpose(a, b), &[x])
    }

    pub fn slice(&mut self, x: Value, axis: usize, start: usize, length: usize) -> Value {
        self.primitive(
            Primitive::Slice {
                axis,
                start,
                length,
            },
            &[x],
        )
    }

    /// Cuts an axis to `length`, or pads it to that length with zeros.
    pub fn resize(&mut self, x: Value, axis: usize, length: usize) -> Value {
        let mut padding = self.shape(x).clone();
        match length.checked_sub(padding.dims[axis]) {
            None => self.slice(x, axis, 0, length),
            Some(0) => x,
            Some(missing) => {
                padding.dims[axis] = missing;
                let zeros = self.fill(padding, 0.0);
                self.concat(&[x, zeros], axis)
            }
        }
    }

    /// Reshapes to `dims`, after cutting the elements to that number or padding them with zeros.
    pub fn repack(&mut self, mut x: Value, dims: &[usize]) -> Value {
        let elements = dims.iter().product();
        if self.shape(x).elements() != elements {
            let flat = self.flatten(x);
            x = self.resize(flat, 0, elements);
        }
        self.reshape(x, dims)
    }

    pub fn flatten(&mut self, x: Value) -> Value {
        self.reshape(x, &[self.shape(x).elements()])
    }

    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Value {
        self.primitive(Primitive::Concat { axis }, parts)
    }

    pub fn reduce(&mut self, op: Reduce, x: Value, axis: usize) -> Value {
        self.primitive(Primitive::Reduce(op, axis), &[x])
    }

    /// The largest magnitude along an axis, which is kept with length one.
    pub fn absmax(&mut self, x: Value, axis: usize) -> Value {
        let magnitudes = self.unary(Unary::Abs, x);
        self.reduce(Reduce::Max, magnitudes, axis)
    }

    /// The sum of all elements, as a scalar.
    pub fn sum_all(&mut self, x: Value) -> Value {
        let flat = self.flatten(x);
        let sum = self.reduce(Reduce::Sum, flat, 0);
        self.reshape(sum, &[])
    }

    pub fn dot(&mut self, dot: Dot, left: Value, right: Value) -> Value {
        self.primitive(Primitive::Dot(dot), &[left, right])
    }

    pub fn collective(&mut self, kind: CollectiveKind, group: ProcessGroup, x: Value) -> Value {
        let collective = Primitive::Collective(Collective { kind, group });
        self.unless(group.size == 1, collective, x)
    }

    /// This rank's index within its group, as a u32 scalar.
    pub fn group_index(&mut self, group: ProcessGroup) -> Value {
        let rank = self.primitive(Primitive::Rank, &[]);
        let [stride, size] = [group.stride, group.size].map(|n| self.constant(rank, n as f64));
        let position = self.div(rank, stride);
        let groups_before = self.div(position, size);
        let first = self.mul(groups_before, size);
        self.sub(position, first)
    }

    /// All-gathers a tensor-parallel partition into the full tensor.
    pub fn gather_partitions(&mut self, partition: Partition, local: Value) -> Value {
        let (group, rows) = (self.graph.mesh.tensor_group(), self.dims(local)[0]);
        let all = self.collective(CollectiveKind::AllGather, group, local);
        let holders = (0..group.size).step_by(group.size / partition.count);
        let parts = Vec::from_iter(holders.map(|at| self.slice(all, 0, at * rows, rows)));
        let (mut pieces, mut start) = (Vec::new(), 0);
        for length in partition.ranges(0).map(|range| range.len()) {
            pieces.extend(parts.iter().map(|&part| match length == partition.size() {
                true => part,
                false => self.slice(part, partition.axis, start, length),
            }));
            start += length;
        }
        let padded = self.concat(&pieces, partition.axis);
        self.slice(padded, partition.axis, 0, partition.length)
    }

    /// Undoes the division of a tensor among each of these groups in turn.
    pub fn all_gather_stages(&mut self, groups: &[ProcessGroup], shard: Value) -> Value {
        let gather = |x, &group| self.collective(CollectiveKind::AllGather, group, x);
        groups.iter().rev().fold(shard, gather)
    }

    /// Sums `x` over the ranks of the group. Every rank gets the sum.
    pub fn all_reduce(&mut self, group: ProcessGroup, x: Value) -> Value {
        self.collective(CollectiveKind::AllReduce(Reduce::Sum), group, x)
    }

    /// Appends `op` on `x`, or returns `x` itself if the op is redundant.
    fn unless(&mut self, redundant: bool, op: Primitive, x: Value) -> Value {
        if redundant {
            x
        } else {
            self.primitive(op, &[x])
        }
    }
}
