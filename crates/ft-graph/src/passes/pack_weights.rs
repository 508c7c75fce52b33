//! Packed weights: matrices that a backend builds from a model's weights and keeps between runs.
//!
//! A weight that the program itself all-gathers does not exist before the run, so the program
//! concatenates such weights instead.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use candle_core::DType;

use crate::{Builder, CollectiveKind, Graph, Op, Primitive, Shape, Value};

/// A matrix of zeros with weights copied into it: stacked projections, LoRA matrices along a block
/// diagonal, or just the bf16 copy of one f32 weight. A program reads it as state named `name`.
#[derive(Clone, Debug)]
pub struct PackedWeight {
    pub name: Arc<str>,
    pub shape: Shape,
    pub blocks: Vec<PackedBlock>,
    /// Whether the matrix is exactly its blocks stacked with no change of dtype. The weights can
    /// then be stored inside it, and it takes no extra memory.
    pub is_stack: bool,
}

/// One weight's place in a [`PackedWeight`].
#[derive(Clone, Debug)]
pub struct PackedBlock {
    /// The name of the state that the block is copied from.
    pub source: Arc<str>,
    /// The row and column at which the block starts.
    pub offset: [usize; 2],
    /// The block's number of rows and columns.
    pub size: [usize; 2],
}

/// Declares the packed weights of one program.
pub struct WeightPacker {
    /// The name and the origin of each weight, by its value.
    weights: HashMap<Value, (Arc<str>, Origin)>,
    declared: HashMap<Arc<str>, PackedWeight>,
    /// The matrices that the program concatenates, by their names and their parts.
    concatenated: HashMap<(Arc<str>, Vec<Value>), Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// State that the program does not update, or a reshape of it.
    ReadOnly,
    /// A cast or a part of such state.
    Shard,
    /// The result of an all-gather of shards.
    Gathered,
    /// A gathered weight that the program leaves in the state of this name.
    Kept,
}

impl WeightPacker {
    pub fn new(graph: &Graph) -> Self {
        let updated: HashSet<Value> = graph.updates.iter().map(|&(state, _)| state).collect();
        let names: HashMap<_, _> = graph.state.iter().map(|it| (it.value, &it.name)).collect();
        let read_only = names.iter().filter(|(value, _)| !updated.contains(value));
        let mut weights: HashMap<_, _> =
            (read_only.map(|(&value, &name)| (value, (name.clone(), Origin::ReadOnly)))).collect();
        for node in &graph.nodes {
            let Some((name, origin)) = node.inputs.first().and_then(|it| weights.get(it)) else {
                continue;
            };
            let origin = match (&node.op, origin) {
                (Op::Primitive(Primitive::Reshape(_)), _) => *origin,
                (
                    Op::Primitive(Primitive::Convert(_) | Primitive::Slice { .. }),
                    Origin::Gathered,
                ) => *origin,
                (Op::Primitive(Primitive::Convert(_)), _) => Origin::Shard,
                (Op::Primitive(Primitive::Collective(it)), _)
                    if it.kind == CollectiveKind::AllGather =>
                {
                    Origin::Gathered
                }
                _ => continue,
            };
            weights.insert(node.outputs[0], (name.clone(), origin));
        }
        weights.retain(|_, (_, origin)| *origin != Origin::Shard);
        for (state, new) in &graph.updates {
            if let Some(weight @ (_, Origin::Gathered)) = weights.get_mut(new) {
                *weight = (names[state].clone(), Origin::Kept);
            }
        }
        Self {
            weights,
            declared: HashMap::new(),
            concatenated: HashMap::new(),
        }
    }

    /// Whether a value is a weight, and so can be part of a packed weight.
    pub(super) fn can_pack(&self, value: Value) -> bool {
        self.weights.contains_key(&value)
    }

    /// The name of the state that a weight comes from.
    pub(super) fn name(&self, value: Value) -> Option<&str> {
        self.weights.get(&value).map(|(name, _)| &**name)
    }

    fn is_from(&self, value: Value, origin: Origin) -> bool {
        self.weights.get(&value).is_some_and(|it| it.1 == origin)
    }

    /// A matrix of zeros with each of these weights at its `[row, column]` offset.
    pub(super) fn pack(
        &mut self,
        g: &mut Builder,
        shape: Shape,
        values: &[(Value, [usize; 2])],
    ) -> Value {
        let packed = self.describe(g, shape, values);
        let [are_read_only, are_kept] = [Origin::ReadOnly, Origin::Kept]
            .map(|origin| values.iter().all(|it| self.is_from(it.0, origin)));
        if are_read_only {
            return self.declare(g, packed);
        }
        let key = (packed.name.clone(), values.iter().map(|it| it.0).collect());
        if let Some(&known) = self.concatenated.get(&key) {
            return known;
        }
        let matrix = self.concatenate(g, &packed.shape, values);
        self.concatenated.insert(key, matrix);
        // The step's later programs read this stack, and its weights live inside it. So the all-gathers
        // write straight into it, and the concatenation has nothing left to copy.
        if are_kept && packed.is_stack {
            let stack = self.declare(g, packed);
            g.update(stack, matrix);
        }
        matrix
    }

    fn describe(&self, g: &Builder, shape: Shape, values: &[(Value, [usize; 2])]) -> PackedWeight {
        let block = |&(value, offset): &(Value, [usize; 2])| PackedBlock {
            source: self.weights[&value].0.clone(),
            offset,
            size: g.shape(value).as_rows(),
        };
        let mut blocks: Vec<PackedBlock> = values.iter().map(block).collect();
        blocks.sort_by_key(|block| block.offset);
        let [rows, columns] = shape.as_rows();
        let is_stack = values
            .iter()
            .all(|&(value, _)| g.dtype(value) == shape.dtype)
            && blocks.iter().all(|block| block.size[1] == columns)
            && blocks.iter().map(|block| block.size[0]).sum::<usize>() == rows;
        let listed: Vec<String> = blocks
            .iter()
            .map(|block| format!("{} at {:?}", block.source, block.offset))
            .collect();
        PackedWeight {
            name: format!("{shape} of {}", listed.join(", ")).into(),
            shape,
            blocks,
            is_stack,
        }
    }

    fn declare(&mut self, g: &mut Builder, packed: PackedWeight) -> Value {
        let value = g.state(&packed.name, packed.shape.clone());
        self.declared.insert(packed.name.clone(), packed);
        value
    }

    /// Builds a packed weight in the program, from bands of rows. Blocks must start on the same row or
    /// share none. The zeros between them are state, so that no run has to write them first.
    fn concatenate(
        &mut self,
        g: &mut Builder,
        shape: &Shape,
        values: &[(Value, [usize; 2])],
    ) -> Value {
        let mut bands: BTreeMap<usize, BTreeMap<usize, Value>> = BTreeMap::new();
        for &(value, [row, column]) in values {
            bands
                .entry(row)
                .or_default()
                .insert(column, g.convert(value, shape.dtype));
        }
        let mut join = |g: &mut Builder, parts: BTreeMap<usize, Value>, axis: usize| {
            let (mut joined, mut end) = (Vec::new(), 0);
            let mut gap = parts
                .values()
                .next()
                .map_or(shape.clone(), |&it| g.shape(it).clone());
            let parts = parts.into_iter().map(|(start, part)| (start, Some(part)));
            for (start, part) in parts.chain([(shape.dims[axis], None)]) {
                gap.dims[axis] = start - end;
                joined.extend((start > end).then(|| self.pack(g, gap.clone(), &[])));
                joined.extend(part);
                end = start + part.map_or(0, |part| g.dims(part)[axis]);
            }
            match joined[..] {
                [only] => only,
                _ => g.concat(&joined, axis),
            }
        };
        let bands = (bands.into_iter()).map(|(row, blocks)| (row, join(g, blocks, 1)));
        let bands = bands.collect();
        join(g, bands, 0)
    }

    /// Declares the bf16 copy of an f32 weight, so that it is rounded once a step and not at each
    /// use. Returns `None` unless `dtype` is bf16 and the value is read-only f32 state.
    pub fn bf16_copy(&mut self, g: &mut Builder, value: Value, dtype: DType) -> Option<Value> {
        let narrows = (g.dtype(value), dtype) == (DType::F32, DType::BF16);
        (narrows && self.is_from(value, Origin::ReadOnly))
            .then(|| self.pack(g, g.shape(value).with_dtype(dtype), &[(value, [0, 0])]))
    }

    /// The declared packed weights that the finished program still reads.
    pub fn used_by(mut self, graph: &Graph) -> Vec<PackedWeight> {
        graph
            .state
            .iter()
            .filter_map(|input| self.declared.remove(&input.name))
            .collect()
    }
}
