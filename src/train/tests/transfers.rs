//! Which collectives sharded programs run, and what overlaps with them, at real model sizes.

use std::sync::Arc;

use candle_core::DType;
use serde_json::json;

use super::{
    case::mesh,
    programs::{lora, model, one_thread},
};
use crate::{
    config::RematPolicy,
    engine::{
        micro_batch::BatchShape,
        programs::{Task, graph},
        sharded_state::FsdpWeights,
    },
    load::Model,
    objectives::Sft,
};
use ft_graph::{
    CollectiveKind, Graph, Mesh, Node, Op, Phase,
    passes::{MemoryPlan, StepPosition, awaited_at, schedule},
};
use ft_models::nn::Method;
use ft_runtime::backend::{Backend, Native};

const LAYERS: usize = 12;

fn llama(method: Method, axes: [usize; 3]) -> Model {
    let config = json!({"model_type": "llama", "num_hidden_layers": LAYERS});
    let mesh = mesh(axes);
    Model {
        mesh,
        ..model(&config, method, &[])
    }
}

fn program(model: &Model, remat: RematPolicy, position: StepPosition) -> Graph {
    program_with(model, remat, position, FsdpWeights::Resharded)
}

fn program_with(
    model: &Model,
    remat: RematPolicy,
    position: StepPosition,
    fsdp: FsdpWeights,
) -> Graph {
    let task = Task::Train {
        objective: Arc::new(Sft::default()),
        remat,
        position,
    };
    let pass = task.pass(model, BatchShape::new(512, 0), 512, None);
    schedule(graph(model, &task, &pass, fsdp).unwrap())
}

fn kind(node: &Node) -> Option<CollectiveKind> {
    Some(node.collective()?.kind)
}

/// For each transfer of a middle block that `pick` picks, the blocks that compute while it runs.
fn overlaps(graph: &Graph, pick: impl Fn(&Node) -> bool) -> Vec<Vec<usize>> {
    let transfers = graph.nodes.iter().enumerate().zip(awaited_at(graph));
    let picked = transfers.filter(|((_, node), _)| node.origin.block == Some(5) && pick(node));
    let beside = picked.map(|((start, _), end)| {
        let nodes = graph.nodes[start..].iter().take(end.unwrap() - start);
        let computing = nodes.filter(|node| matches!(node.op, Op::Composite(_) | Op::Backward(_)));
        let mut blocks: Vec<usize> = computing.filter_map(|node| node.origin.block).collect();
        blocks.dedup();
        blocks.retain(|&block| block != 5);
        blocks
    });
    beside.collect()
}

#[test]
fn fsdp_gathers_one_block_ahead_and_scatters_beside_the_next() {
    let graph = program(
        &llama(Method::Full, [1, 4, 1]),
        RematPolicy::Full,
        StepPosition::ONLY,
    );
    let gathers = overlaps(&graph, |node| kind(node) == Some(CollectiveKind::AllGather));
    assert_eq!(gathers, [vec![[4]; 9], vec![[6]; 9]].concat());
    let scatters = overlaps(&graph, |node| {
        kind(node) == Some(CollectiveKind::ReduceScatter)
    });
    assert_eq!(scatters, [[4]; 9]);
    // The layers' weight matrices are all-gathered in the compute dtype, which halves the traffic.
    for node in graph
        .nodes
        .iter()
        .filter(|node| node.origin.path.ends_with("_proj"))
    {
        if kind(node) == Some(CollectiveKind::AllGather) {
            assert_eq!(graph.shape(node.inputs[0]).dtype, DType::BF16);
        }
    }
}

#[test]
fn fsdp_holds_a_share_of_the_state_and_as_much_beside_it_at_any_depth() {
    let state = |graph: &Graph| -> usize {
        let shapes = graph.state.iter().map(|input| graph.shape(input.value));
        shapes.map(|shape| shape.bytes()).sum()
    };
    let [alone, sharded] = [1, 4].map(|fsdp| {
        program(
            &llama(Method::Full, [1, fsdp, 1]),
            RematPolicy::Full,
            StepPosition::ONLY,
        )
    });
    assert!(state(&sharded) < state(&alone) / 4 + (1 << 20));

    let config = json!({"model_type": "llama", "num_hidden_layers": 2 * LAYERS});
    let deeper = Model {
        mesh: sharded.mesh,
        ..model(&config, Method::Full, &[])
    };
    let [shallow, deep] = [
        sharded,
        program(&deeper, RematPolicy::Full, StepPosition::ONLY),
    ]
    .map(|graph| one_thread().workspace_bytes(&graph).unwrap());
    assert_eq!(
        deep - shallow,
        LAYERS * 512 * 4096 * 2,
        "each block adds only its input"
    );
}

/// The bytes of working memory that a program's values take at once.
fn slot_bytes(graph: &Graph) -> usize {
    Native::slot_bytes(graph).unwrap().device
}

#[test]
fn data_parallelism_gathers_beside_the_forward_pass_and_reduces_beside_the_backward_pass() {
    use CollectiveKind::*;
    let mut model = llama(Method::Full, [8, 1, 1]);
    model.mesh.nodes = 2;
    let [first, middle, last] =
        [0, 1, 2].map(|index| program(&model, RematPolicy::None, StepPosition::of(index, 3)));
    // Block 5's weights cross the nodes while block 3 computes, and spread within them beside block 4.
    let among = |kind, size| {
        move |node: &Node| {
            node.collective()
                .is_some_and(|it| (it.kind, it.group.size) == (kind, size))
        }
    };
    assert_eq!(overlaps(&first, among(AllGather, 2)), [[3]; 9]);
    assert_eq!(overlaps(&first, among(AllGather, 4)), [[4]; 9]);
    assert!(
        first
            .nodes
            .iter()
            .filter_map(kind)
            .all(|it| it == AllGather)
    );
    assert!(!middle.nodes.iter().any(Node::is_transfer));
    // Its gradients are summed within each node beside block 4, and cross the nodes beside block 3.
    assert_eq!(overlaps(&last, among(ReduceScatter, 4)), [[4]; 9]);
    assert_eq!(overlaps(&last, among(AllToAll, 2)), [[3]; 9]);
    assert!(!last.nodes.iter().filter_map(kind).any(|it| it == AllGather));

    // Gathered weights and local gradients are written straight into their state.
    let layer = 4 * (4 * 4096 + 3 * 11008) * 4096;
    assert!(slot_bytes(&first) < slot_bytes(&middle) + layer / 2);
    assert!(slot_bytes(&last) < slot_bytes(&middle) + layer);
}

#[test]
fn only_norms_cross_nodes_in_f32_under_bf16() {
    for axes in [[8, 1, 1], [1, 8, 1], [2, 4, 1]] {
        let mut model = llama(Method::Full, axes);
        model.mesh.nodes = 2;
        let graph = program(&model, RematPolicy::Full, StepPosition::ONLY);
        let crosses = |node: &&Node| {
            node.collective()
                .is_some_and(|it| model.mesh.crosses_nodes(it.group))
        };
        let (narrow, wide): (Vec<_>, Vec<_>) = (graph.nodes.iter().filter(crosses))
            .partition(|node| graph.shape(node.inputs[0]).dtype == DType::BF16);
        assert!(narrow.len() >= 2 * 7 * LAYERS);
        assert!(
            wide.iter().all(|it| it.origin.path.ends_with("norm")
                && kind(it) == Some(CollectiveKind::AllGather))
        );
    }
}

#[test]
fn fsdp_gathers_once_a_step_if_it_keeps_its_weights() {
    let model = llama(Method::Full, [1, 4, 1]);
    let gathers = [0, 1].map(|index| {
        let graph = program_with(
            &model,
            RematPolicy::Full,
            StepPosition::of(index, 2),
            FsdpWeights::Kept,
        );
        graph
            .nodes
            .iter()
            .filter(|it| kind(it) == Some(CollectiveKind::AllGather))
            .count()
    });
    assert_eq!(gathers, [model.trainable().count(), 0]);
}

#[test]
fn a_tensor_parallel_block_gathers_and_scatters_twice_in_each_direction_with_an_adapter_too() {
    use CollectiveKind::{AllGather, ReduceScatter};
    for method in [Method::Full, lora(0.1)] {
        let graph = program(
            &llama(method, [1, 1, 4]),
            RematPolicy::None,
            StepPosition::of(0, 2),
        );
        for phase in [Phase::Forward, Phase::Backward] {
            let own = graph
                .nodes
                .iter()
                .filter(|it| (it.origin.block, it.origin.phase) == (Some(5), phase));
            assert_eq!(
                Vec::from_iter(own.filter_map(kind)),
                [AllGather, ReduceScatter].repeat(2)
            );
        }
    }
}

#[test]
fn the_ranks_that_share_a_row_share_each_blocks_saved_input() {
    let saved = |mesh: Mesh, remat| {
        let [shallow, deep] = [LAYERS, 2 * LAYERS].map(|layers| {
            let config = json!({"model_type": "llama", "num_hidden_layers": layers});
            let model = Model {
                mesh,
                ..model(&config, lora(0.0), &[])
            };
            slot_bytes(&program(&model, remat, StepPosition::of(1, 3)))
        });
        (deep - shallow) / LAYERS
    };
    let whole = 512 * 4096 * 2;
    for remat in [RematPolicy::Full, RematPolicy::Chunked] {
        assert_eq!(saved(mesh([1, 1, 4]), remat), whole / 4);
        assert_eq!(
            saved(
                Mesh {
                    context: 4,
                    ..mesh([1, 1, 2])
                },
                remat
            ),
            whole / 8
        );
    }
}

#[test]
fn offloading_moves_queries_keys_and_values_off_the_device_beside_other_blocks() {
    let model = llama(Method::Full, [1, 1, 1]);
    let [kept, offloaded] = [RematPolicy::SaveQkvProj, RematPolicy::QkvProjOffloaded]
        .map(|remat| program(&model, remat, StepPosition::ONLY));
    assert_eq!(overlaps(&offloaded, Node::is_transfer), [[6]; 6]);
    let [kept, offloaded] =
        [kept, offloaded].map(|graph| MemoryPlan::new(&graph, |_| &[]).unwrap());
    assert_eq!(
        offloaded.on_host.iter().filter(|&&on_host| on_host).count(),
        3 * LAYERS
    );
    assert!(kept.bytes() >= offloaded.bytes() + (LAYERS - 3) * 3 * 512 * 4096 * 2);
}
