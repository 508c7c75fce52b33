//! Finds the gradients that need not be zeroed between optimiser steps.
//!
//! An optimiser update is defined to zero each gradient, and the next step reads those zeros to add
//! to them. That is a fifth of the optimiser's memory traffic. So on a GPU the update only marks a
//! large gradient as zero, and the first micro-batch overwrites it instead of adding to it. If
//! anything else reads the gradient first, the zeros are written then.

use std::collections::{HashMap, HashSet};

use ft_graph::{Binary, Composite, Graph, Op, Primitive, Shape, Value};

/// Whether a tensor is large enough to be zeroed lazily. A small one costs less to zero than to
/// track.
pub fn is_worthwhile(shape: &Shape) -> bool {
    shape.elements() >= 1 << 15
}

/// How a program uses lazily zeroed state.
pub struct LazyZeros {
    /// The gradients that the program can overwrite instead of adding to, if they are marked as
    /// zero.
    pub overwritable: HashSet<Value>,
    /// The gradients that the program's optimiser update marks as zero without writing them.
    pub left_unwritten: HashSet<Value>,
    /// The state that the program replaces without reading it, such as a reduced gradient.
    pub replaced: HashSet<Value>,
}

impl LazyZeros {
    pub fn of(graph: &Graph) -> Self {
        let reads = graph.use_counts();
        let large = graph
            .updates
            .iter()
            .filter(|&&(state, _)| is_worthwhile(graph.shape(state)));
        let updates: HashMap<Value, Value> = large.copied().collect();
        let (mut overwritable, mut left_unwritten) = (HashSet::new(), HashSet::new());
        for node in &graph.nodes {
            let accumulates = match &node.op {
                Op::Backward(backward) => {
                    matches!(backward.forward, Composite::LinearCrossEntropy(_))
                        && backward.totals().count() > 0
                }
                Op::Primitive(Primitive::Binary(Binary::Add)) => true,
                op => op.as_matmul().is_some_and(|op| op.has_addend),
            };
            let sum = node
                .inputs
                .last()
                .filter(|sum| accumulates && reads[sum.index()] == 1);
            overwritable.extend(sum.filter(|sum| updates.contains_key(sum)));
            if node.op.optimizer_step().is_some() {
                let (gradient, zeros) = (node.inputs[1], node.outputs[1]);
                left_unwritten.extend(
                    (updates.get(&gradient) == Some(&zeros) && reads[zeros.index()] == 1)
                        .then_some(gradient),
                );
            }
        }
        Self {
            overwritable,
            left_unwritten,
            replaced: (updates.into_keys())
                .filter(|state| reads[state.index()] == 0)
                .collect(),
        }
    }
}
