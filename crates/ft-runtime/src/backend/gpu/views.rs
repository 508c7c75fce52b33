//! Finds the values of a GPU program that are views of another value's buffer.
//!
//! Slices, reshapes and broadcast biases are views of their input, and the inputs of a concatenation
//! are written directly into its output.

use std::collections::HashSet;

use candle_core::DType;

use crate::kernels::cuda::View;
use ft_graph::{CollectiveKind, Composite, Graph, Node, Op, Primitive, Reduce, Shape, Value};

pub fn dense_view(address: u64, shape: &Shape) -> View {
    let [rows, columns] = shape.as_rows();
    View::dense(address, shape.dtype, rows, columns)
}

/// The view of a slice of a tensor, or `None` unless the slice is along the first or the last axis.
pub fn slice_view(
    view: View,
    shape: &Shape,
    axis: usize,
    start: usize,
    length: usize,
) -> Option<View> {
    if axis + 1 == shape.dims.len() {
        return Some(view.slice_columns(start..start + length));
    }
    let rows = view.rows / shape.dims[0].max(1);
    (axis == 0).then(|| view.slice_rows(start * rows..(start + length) * rows))
}

/// Whether a node's output is already in place, so that it needs no step.
pub fn moves_nothing(node: &Node, views: &[(Value, View)]) -> bool {
    let (owner, view) = (
        |it: Value| views[it.index()].0,
        |it: Value| views[it.index()].1,
    );
    // A concatenation that repeats an input, or a slice of one, still has a copy to make.
    let follows = |&[first, second]: &[Value; 2]| {
        let (first, second) = (view(first), view(second));
        let elements = match node.op {
            Op::Primitive(Primitive::Concat { axis: 0 }) => first.rows * first.stride,
            _ => first.columns,
        };
        first.address + first.bytes(elements) as u64 == second.address
    };
    matches!(node.op, Op::Primitive(_))
        && !node.inputs.is_empty()
        && node
            .inputs
            .iter()
            .all(|&it| owner(it) == owner(node.outputs[0]))
        && node.inputs.array_windows().all(follows)
}

/// Computes each value's owner and view. Values that were pruned from the graph get an arbitrary
/// entry.
pub fn views(graph: &Graph) -> Vec<(Value, View)> {
    let whole = |value| (value, dense_view(0, graph.shape(value)));
    let mut views: Vec<Option<(Value, View)>> = vec![None; graph.value_count()];
    let Readers {
        needs_dense,
        takes_broadcast,
        only_summed,
    } = readers(graph);

    // Kernels can write columns of a concatenation, and all-gathers its rows, unless they write state.
    let results: HashSet<Value> = graph.results().collect();
    let mut placeable_along = vec![None; graph.value_count()];
    for node in &graph.nodes {
        if let Op::Primitive(Primitive::Concat { axis }) = node.op
            && let shape @ Shape { dims, .. } = graph.shape(node.outputs[0])
            && dims.len() == 2
        {
            let ((home, view), mut start) = (whole(node.outputs[0]), 0);
            for &input in &node.inputs {
                let length = graph.shape(input).dims[axis];
                if placeable_along[input.index()] == Some(axis) && views[input.index()].is_none() {
                    views[input.index()] =
                        slice_view(view, shape, axis, start, length).map(|it| (home, it));
                }
                start += length;
            }
        }
        for output in node.outputs.iter().filter(|it| !results.contains(it)) {
            placeable_along[output.index()] = match &node.op {
                Op::Primitive(Primitive::Collective(it)) => {
                    (it.kind == CollectiveKind::AllGather).then_some(0)
                }
                Op::Primitive(_) => None,
                _ => (!needs_dense[output.index()]).then_some(1),
            };
        }
    }

    graph
        .inputs()
        .for_each(|input| views[input.value.index()] = Some(whole(input.value)));
    for node in &graph.nodes {
        let output = node.outputs[0];
        if let (Op::Primitive(primitive), &[input]) = (&node.op, &node.inputs[..])
            && let Some((owner, from)) = views[input.index()]
            && views[output.index()].is_none()
        {
            let own = dense_view(from.address, graph.shape(output));
            let view = match *primitive {
                Primitive::Reshape(_) | Primitive::Detach => Some(own),
                Primitive::Slice {
                    axis,
                    start,
                    length,
                } => slice_view(from, graph.shape(input), axis, start, length)
                    .filter(|view| view.is_dense() || !needs_dense[output.index()]),
                Primitive::Broadcast(_)
                    if takes_broadcast[output.index()]
                        && (from.rows, from.columns) == (1, own.columns) =>
                {
                    Some(View { stride: 0, ..own })
                }
                // The sum widens its terms as it reads them.
                Primitive::Convert(DType::F32)
                    if only_summed[output.index()] && from.dtype == DType::BF16 =>
                {
                    Some(from)
                }
                _ => None,
            };
            views[output.index()] = view.map(|view| (owner, view));
        }
        node.outputs
            .iter()
            .for_each(|&output| _ = views[output.index()].get_or_insert(whole(output)));
    }
    let stand_in = views.iter().flatten().next().copied();
    views
        .into_iter()
        .filter_map(|view| view.or(stand_in))
        .collect()
}

/// What the nodes that read each value need of it.
struct Readers {
    needs_dense: Vec<bool>,
    /// Whether a row with a stride of zero would do: it is only a matmul's addend, or the table of an
    /// embedding's backward op.
    takes_broadcast: Vec<bool>,
    /// Whether it is a matrix whose rows are only summed.
    only_summed: Vec<bool>,
}

fn readers(graph: &Graph) -> Readers {
    let [mut needs_dense, mut takes_broadcast, mut only_summed] =
        [false, true, true].map(|initial| vec![initial; graph.value_count()]);
    for result in graph.results().map(Value::index) {
        (
            needs_dense[result],
            takes_broadcast[result],
            only_summed[result],
        ) = (true, false, false);
    }
    for node in &graph.nodes {
        let is_contiguous = match &node.op {
            Op::Primitive(Primitive::Slice { axis, .. } | Primitive::Concat { axis }) => {
                (1..graph.shape(node.outputs[0]).dims.len() - 1).contains(axis)
            }
            Op::Primitive(op) => matches!(
                op,
                Primitive::Reshape(_) | Primitive::Detach | Primitive::Collective(_)
            ),
            op if op.optimizer_step().is_some() => true,
            op => matches!(
                op.composite(),
                Some(Composite::GlobalNorm(_) | Composite::VocabParallelLogProbs(_))
            ),
        };
        for value in node.inputs.iter().chain(&node.outputs) {
            needs_dense[value.index()] |= is_contiguous;
        }
        let broadcast_input = match &node.op {
            Op::Backward(op) if matches!(op.forward, Composite::EmbeddingLookup(_)) => Some(0),
            op => (op.as_matmul().filter(|op| op.has_addend)).map(|_| node.inputs.len() - 1),
        };
        let is_sum = matches!(node.op, Op::Primitive(Primitive::Reduce(Reduce::Sum, 0)));
        for (index, &value) in node.inputs.iter().enumerate() {
            takes_broadcast[value.index()] &= broadcast_input == Some(index);
            only_summed[value.index()] &= is_sum && graph.shape(value).dims.len() == 2;
        }
    }
    Readers {
        needs_dense,
        takes_broadcast,
        only_summed,
    }
}
