//! Merges the linear layers that share an input into one wide matmul: the fused QKV projection, and
//! the fused gate and up projection.
//!
//! In the forward pass the weights are stacked, and each layer's output is a slice of the result.
//! In the backward pass the output gradients are concatenated and multiplied by the same stack.
//!
//! Those layers' LoRA adapters are merged too, in all six of their matmuls, with the B matrices along a
//! block diagonal. Their total rank is padded with zeros to what tensor cores need.

use std::collections::{HashMap, HashSet};

use candle_core::DType;

use super::{
    WeightPacker, prune,
    sibling_matmuls::{Analysis, FORWARDS, Matmul, Siblings, WEIGHT_GRADIENT},
};
use crate::{Binary, Builder, Graph, Node, Op, Primitive, Shape, Value, ops::FusedMatmul};

/// cuBLASLt's fast kernels need rows of a multiple of this many bf16 elements.
const ALIGNMENT: usize = 8;

/// Rewrites the graph to read stacked weights, which it declares with `packer`.
pub fn merge_projections(mut graph: Graph, packer: &mut WeightPacker) -> Graph {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut merger = ProjectionMerger {
        analysis: Analysis::new(&graph, &nodes, packer),
        g: Builder::extending(graph),
        packer,
        emitted: HashSet::new(),
        concatenations: HashMap::new(),
        homes: HashMap::new(),
    };
    nodes.iter().for_each(|node| merger.emit(node));
    prune(&mut merger.g.graph);
    merger.g.graph
}

struct ProjectionMerger<'a> {
    g: Builder,
    packer: &'a mut WeightPacker,
    analysis: Analysis<'a>,
    /// The first output of each node that has been appended.
    emitted: HashSet<Value>,
    concatenations: HashMap<Vec<Value>, Value>,
    /// For each matrix that is some columns of a wider one, that one and the first of the columns.
    homes: HashMap<Value, (Value, usize)>,
}

/// A matrix and a weight, and the first column of the wide result to which their product belongs.
type Product = ([Value; 2], usize);

impl<'a> ProjectionMerger<'a> {
    /// Appends a node, merged with its siblings, after the nodes that produce their inputs.
    fn emit(&mut self, node: &'a Node) {
        if !self.emitted.insert(node.outputs[0]) {
            return;
        }
        let siblings = self.analysis.siblings.remove(&node.outputs[0]);
        let Siblings {
            members,
            cotangents,
        } = siblings.unwrap_or_default();
        self.emitted.extend(members.iter().map(|it| it.output()));
        let inputs = members.iter().flat_map(|it| &it.node.inputs);
        for input in inputs.chain(&node.inputs).chain(&cotangents) {
            if let Some(&producer) = self.analysis.producers.get(input) {
                self.emit(producer);
            }
        }
        self.g.origin = node.origin.clone();
        if let Some((parent, _)) = node
            .origin
            .path
            .rsplit_once('.')
            .filter(|_| members.len() > 1)
        {
            self.g.origin.path = parent.into();
        }
        if !cotangents.is_empty() {
            self.concat_columns(cotangents);
        }
        match (Matmul::of(node), &members[..]) {
            (None, _) => self.g.graph.nodes.push(node.clone()),
            (Some(sum), []) => self.merge_terms(sum),
            (
                Some(Matmul {
                    way: WEIGHT_GRADIENT,
                    ..
                }),
                _,
            ) => self.merge_weight_gradients(&members),
            (Some(_), _) => self.merge_outputs(&members),
        }
    }

    /// Appends one matmul for a group of layers or of low-rank products, and a slice of its result for each.
    fn merge_outputs(&mut self, group: &[Matmul]) {
        let (mut products, mut biases, mut starts, mut width) =
            ([vec![], vec![]], vec![], vec![], 0);
        for member in group {
            for (products, &term) in products.iter_mut().zip(member.terms) {
                products.push((term, width));
            }
            let bias = member
                .addend
                .and_then(|it| self.analysis.bias(&self.g.graph, it, self.packer));
            biases.extend(bias.map(|bias| (bias, [0, width])));
            starts.push(width);
            width += self.g.dims(member.output())[1];
        }
        if (group.iter()).all(|it| self.analysis.low_ranks.contains(&it.output())) {
            width = width.next_multiple_of(ALIGNMENT);
        }

        let first = group[0];
        let terms = products.iter().filter(|products| !products.is_empty());
        let mut inputs =
            Vec::from_iter(terms.flat_map(|products| self.one_term(first, products, width)));
        let op = FusedMatmul {
            transposed: vec![first.way; inputs.len() / 2],
            has_addend: !biases.is_empty(),
            ..first.op.clone()
        };
        if op.has_addend {
            let row = (self.packer).pack(&mut self.g, Shape::new(op.dtype, [1, width]), &biases);
            inputs.push(
                self.g
                    .broadcast(row, &[self.g.dims(first.output())[0], width]),
            );
        }
        if group.len() == 1 && inputs == first.node.inputs {
            return self.g.graph.nodes.push(first.node.clone());
        }
        let wide = self.g.apply(op, &inputs);
        for (member, start) in group.iter().zip(starts) {
            let length = self.g.dims(member.output())[1];
            self.replace(
                member.node,
                Primitive::Slice {
                    axis: 1,
                    start,
                    length,
                },
                vec![wide],
            );
            self.homes.insert(member.output(), (wide, start));
        }
    }

    /// Appends a sum of matmuls with one term for its adapters and, if it is an input gradient
    /// `Σ dyᵢ Wᵢ`, one for its layers.
    fn merge_terms(&mut self, sum: Matmul) {
        let [layers, adapters, rest] = self.analysis.split_terms(&self.g.graph, sum, self.packer);
        let (mut inputs, width) = (rest.concat(), self.g.dims(sum.output())[1]);
        let products = |terms: Vec<_>| Vec::from_iter(terms.into_iter().map(|term| (term, 0)));
        if layers.len() > 1 {
            self.concat_columns(layers.iter().map(|term| term[0]).collect());
            inputs.extend(self.one_term(sum, &products(layers), width));
        } else {
            inputs.extend(layers.concat());
        }
        if !adapters.is_empty() {
            inputs.extend(self.one_term(sum, &products(adapters), width));
        }
        let op = FusedMatmul {
            transposed: vec![sum.way; inputs.len() / 2],
            ..sum.op.clone()
        };
        inputs.extend(sum.addend);
        self.replace(sum.node, op, inputs);
    }

    /// Appends one matmul whose result holds the gradients of several adapters' A or B as blocks.
    fn merge_weight_gradients(&mut self, group: &[Matmul]) {
        let factors = |side: usize| Vec::from_iter(group.iter().map(|it| it.terms[0][side]));
        let [(left, rows), (right, columns)] = [0, 1].map(|side| self.widen(&factors(side)));
        if let [only] = group
            && only.terms == [[left, right]]
        {
            return self.g.graph.nodes.push(only.node.clone());
        }
        let op = FusedMatmul {
            has_addend: false,
            ..group[0].op.clone()
        };
        let wide = self.g.apply(op, &[left, right]);
        for (member, (row, start)) in group.iter().zip(rows.into_iter().zip(columns)) {
            let dims = self.g.dims(member.output());
            let (band, length) = (self.g.slice(wide, 0, row, dims[0]), dims[1]);
            let block = Primitive::Slice {
                axis: 1,
                start,
                length,
            };
            match member.addend {
                Some(total) => {
                    let block = self.g.primitive(block, &[band]);
                    self.replace(
                        member.node,
                        Primitive::Binary(Binary::Add),
                        vec![block, total],
                    );
                }
                None => self.replace(member.node, block, vec![band]),
            }
        }
    }

    /// The matrix and the packed weight whose product, of `width` columns, holds all these products.
    fn one_term(&mut self, like: Matmul, products: &[Product], width: usize) -> [Value; 2] {
        let (left, starts) = self.widen(&Vec::from_iter(products.iter().map(|(term, _)| term[0])));
        let place = |inner, outer| match like.way {
            FORWARDS => [outer, inner],
            _ => [inner, outer],
        };
        let block =
            |(&([_, weight], column), start): (&Product, usize)| (weight, place(start, column));
        let blocks = Vec::from_iter(products.iter().zip(starts).map(block));
        let dims = place(self.g.dims(left)[1], width);
        if let [(weight, _)] = blocks[..]
            && self.g.dims(weight) == dims
        {
            return [left, weight];
        }
        // If the weights are all bf16 the stack is too, even under f32 compute, so that they can live in
        // the stack and are not stored twice.
        let are_narrow = (blocks.iter()).all(|&(weight, _)| self.g.dtype(weight) == DType::BF16);
        let dtype = if are_narrow {
            DType::BF16
        } else {
            like.op.precision
        };
        [
            left,
            self.packer
                .pack(&mut self.g, Shape::new(dtype, dims), &blocks),
        ]
    }

    /// One matrix that has all of these among its columns, and the column at which each starts.
    fn widen(&mut self, parts: &[Value]) -> (Value, Vec<usize>) {
        let is_aligned = self.g.dims(parts[0])[1].is_multiple_of(ALIGNMENT);
        if is_aligned && parts.iter().all(|&part| part == parts[0]) {
            return (parts[0], vec![0; parts.len()]);
        }
        let (mut wholes, mut starts) = (Vec::new(), Vec::new());
        for &part in parts {
            let (whole, start) = self.homes.get(&part).copied().unwrap_or((part, 0));
            let earlier = wholes.iter().take_while(|&&other| other != whole);
            starts.push(start + earlier.map(|&it| self.g.dims(it)[1]).sum::<usize>());
            if !wholes.contains(&whole) {
                wholes.push(whole);
            }
        }
        (self.concat_columns(wholes), starts)
    }

    /// Concatenates matrices along their columns, once, and makes the result their home.
    fn concat_columns(&mut self, parts: Vec<Value>) -> Value {
        if let [only] = parts[..] {
            return only;
        }
        let known = self.concatenations.entry(parts.clone());
        let (wide, mut start) = (*known.or_insert_with(|| self.g.concat(&parts, 1)), 0);
        for part in parts {
            self.homes.insert(part, (wide, start));
            start += self.g.dims(part)[1];
        }
        wide
    }

    /// Appends a node that computes the same value as `node` in another way.
    fn replace(&mut self, node: &Node, op: impl Into<Op>, inputs: Vec<Value>) {
        self.g.graph.nodes.push(Node {
            op: op.into(),
            inputs,
            ..node.clone()
        });
    }
}
