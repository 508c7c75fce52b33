//! Finds the matmuls that [`merge_projections`](super::merge_projections) computes together.

use std::collections::{HashMap, HashSet};

use super::WeightPacker;
use crate::{Graph, Node, Op, Primitive, Value, ops::FusedMatmul};

/// The transposition of a linear layer's forward matmul, `x Wᵀ`.
pub const FORWARDS: [bool; 2] = [false, true];
/// The transposition of the matmul that gives a linear layer's input gradient, `dy W`.
pub const BACKWARDS: [bool; 2] = [false, false];
/// The transposition of the matmul that gives a weight's gradient, `dyᵀ x`.
pub const WEIGHT_GRADIENT: [bool; 2] = [true, false];

/// A fused matmul whose terms are all transposed in the same way.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub node: &'a Node,
    pub op: &'a FusedMatmul,
    pub way: [bool; 2],
    pub terms: &'a [[Value; 2]],
    pub addend: Option<Value>,
}

impl<'a> Matmul<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        let op = node.op.as_matmul()?;
        let (way, (operands, addend)) =
            (op.transposed[0], node.inputs.split_at(op.operand_count()));
        (op.transposed.iter().all(|&other| other == way)).then(|| Self {
            node,
            op,
            way,
            terms: operands.as_chunks().0,
            addend: addend.first().copied(),
        })
    }

    pub fn output(self) -> Value {
        self.node.outputs[0]
    }
}

/// Matmuls that become one.
#[derive(Clone, Default)]
pub struct Siblings<'a> {
    pub members: Vec<Matmul<'a>>,
    /// The output gradients of merged layers, of whose concatenation the members read parts.
    pub cotangents: Vec<Value>,
}

/// What siblings have in common.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    /// Layers' input, and whether their outputs are read by matmuls. LoRA's A matmul has the same input
    /// as its layer, but the layer's matmul depends on its result. So they are grouped apart.
    Input(Value, bool),
    /// The input gradient to which the adapters' `dy B` contribute.
    InputGradient(Value),
    /// For the gradients of adapters' weights, the first of each factor's siblings.
    Factors([Value; 2]),
}

pub struct Analysis<'a> {
    pub producers: HashMap<Value, &'a Node>,
    /// The products of one matrix and one weight that other matmuls read: LoRA's `x Aᵀ` and `dy B`.
    pub low_ranks: HashSet<Value>,
    /// For each output of a matmul that is to be rewritten, the group that it belongs to.
    pub siblings: HashMap<Value, Siblings<'a>>,
}

impl<'a> Analysis<'a> {
    /// `graph` has the shapes of the nodes' values.
    pub fn new(graph: &Graph, nodes: &'a [Node], packer: &WeightPacker) -> Self {
        let matmuls = Vec::from_iter(nodes.iter().filter_map(Matmul::of));
        let lefts = matmuls
            .iter()
            .flat_map(|it| it.terms)
            .map(|&[left, _]| left);
        let awaited: HashSet<Value> = lefts.collect();
        let is_low_rank = |it: &&Matmul| {
            let is_product = matches!(it.terms, &[[_, weight]] if packer.can_pack(weight));
            is_product && !it.way[0] && it.addend.is_none() && awaited.contains(&it.output())
        };
        let outputs =
            (nodes.iter()).flat_map(|node| node.outputs.iter().map(move |&it| (it, node)));
        let mut analysis = Self {
            producers: outputs.collect(),
            low_ranks: matmuls
                .iter()
                .filter(is_low_rank)
                .map(|it| it.output())
                .collect(),
            siblings: HashMap::new(),
        };

        // For each operand of a merged input gradient: that gradient, and its layers' cotangents.
        let mut merged = HashMap::new();
        for &matmul in &matmuls {
            let layers = analysis.split_terms(graph, matmul, packer)[0].clone();
            if layers.len() > 1 {
                let sum = (
                    matmul.output(),
                    Vec::from_iter(layers.iter().map(|term| term[0])),
                );
                merged.extend(matmul.terms.iter().map(|term| (term[0], sum.clone())));
            }
        }
        analysis.group(&matmuls, packer, |analysis, it| {
            let (output, left) = (it.output(), it.terms[0][0]);
            let is_layer = it.way == FORWARDS
                && it.terms.len() <= 2
                && it.terms.iter().all(|term| packer.can_pack(term[1]))
                && it
                    .addend
                    .is_none_or(|it| analysis.bias(graph, it, packer).is_some());
            if is_layer {
                return Some((Shared::Input(left, awaited.contains(&output)), Vec::new()));
            }
            let alone = (output, Vec::new());
            let sum = merged.get(&output).filter(|(_, all)| all.contains(&left));
            let (sum, cotangents) = sum.cloned().unwrap_or(alone);
            (analysis.low_ranks.contains(&output))
                .then_some((Shared::InputGradient(sum), cotangents))
        });
        analysis.group(&matmuls, packer, |analysis, it| {
            let (&[[left, right]], WEIGHT_GRADIENT) = (it.terms, it.way) else {
                return None;
            };
            let first_sibling = |x: Value| {
                let siblings = analysis
                    .siblings
                    .get(&x)
                    .filter(|_| analysis.low_ranks.contains(&x));
                siblings.map(|siblings| siblings.members[0].output())
            };
            if let Some(first) = first_sibling(left) {
                return Some((Shared::Factors([first, right]), Vec::new()));
            }
            let cotangents = merged.get(&left).map_or(vec![left], |(_, all)| all.clone());
            Some((
                Shared::Factors([cotangents[0], first_sibling(right)?]),
                cotangents,
            ))
        });
        analysis
    }

    /// Groups the matmuls of one kind and stage for which `shared` gives the same key.
    fn group(
        &mut self,
        matmuls: &[Matmul<'a>],
        packer: &WeightPacker,
        shared: impl Fn(&Self, Matmul<'a>) -> Option<(Shared, Vec<Value>)>,
    ) {
        let mut groups: HashMap<_, Siblings> = HashMap::new();
        for &matmul in matmuls {
            if let Some((shared, cotangents)) = shared(self, matmul) {
                let (op, origin) = (matmul.op, &matmul.node.origin);
                let kind = (op.precision, op.dtype, op.scale.to_bits(), matmul.way);
                let group = groups
                    .entry((shared, kind, origin.block, origin.phase as u8))
                    .or_default();
                group.members.push(matmul);
                group.cotangents = cotangents;
            }
        }
        for mut group in groups.into_values() {
            // Weights are stacked in the order of their names, so that all programs share one stack.
            group.members.sort_by_key(|it| packer.name(it.terms[0][1]));
            let first = group.members[0];
            if group.members.len() == 1 {
                group.cotangents.clear();
            }
            // A lone adapter's matmuls may still need padding.
            if group.members.len() > 1
                || first.way == WEIGHT_GRADIENT
                || self.low_ranks.contains(&first.output())
            {
                self.siblings
                    .extend(group.members.iter().map(|it| (it.output(), group.clone())));
            }
        }
    }

    /// The bias, a weight of one row, of which `value` is a broadcast or a cast.
    pub fn bias(&self, graph: &Graph, value: Value, packer: &WeightPacker) -> Option<Value> {
        match self
            .producers
            .get(&value)
            .map(|node| (&node.op, &node.inputs))
        {
            Some((Op::Primitive(Primitive::Broadcast(_) | Primitive::Convert(_)), inputs)) => {
                self.bias(graph, inputs[0], packer)
            }
            _ => (packer.can_pack(value) && graph.shape(value).dims[0] == 1).then_some(value),
        }
    }

    /// A sum's terms in three lists: those of an input gradient's layers, those of adapters, and the rest.
    /// Each of the first two can become one term.
    pub fn split_terms(
        &self,
        graph: &Graph,
        sum: Matmul,
        packer: &WeightPacker,
    ) -> [Vec<[Value; 2]>; 3] {
        let mut lists = [const { Vec::new() }; 3];
        for &[left, weight] in sum.terms {
            let fits = !sum.way[0]
                && packer.can_pack(weight)
                && graph.shape(left).dtype == sum.op.precision
                && sum.terms.iter().filter(|term| term[0] == left).count() == 1;
            let list = match (fits, self.low_ranks.contains(&left), sum.way) {
                (true, false, BACKWARDS) => 0,
                (true, true, _) => 1,
                _ => 2,
            };
            lists[list].push([left, weight]);
        }
        (lists[..2].iter_mut()).for_each(|list| list.sort_by_key(|term| packer.name(term[1])));
        lists
    }
}
