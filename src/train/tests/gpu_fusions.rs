//! The steps that an emulated GPU executes for a micro-batch: sharding costs it no fusion, and adapters
//! take few matmuls, all of them aligned.

use std::collections::BTreeMap;

use candle_core::DType;

use super::{
    case::{Case, Runner, mesh, micro_batch},
    *,
};
use crate::engine::sharded_state::FsdpWeights;
use ft_graph::{CollectiveKind, Mesh, Shape, passes::StepPosition};
use ft_models::nn::{LoraConfig, Method, lora_config::Modules};
use ft_runtime::kernels::cuda::{Matmul, Step, Transfer, emulator::trace};

const HIDDEN: usize = 128;
const INTERMEDIATE: usize = 512;
const LAYERS: usize = 2;

/// Gemma 3, whose norms are fused with RoPE and with the residual, with gradients that are large enough
/// to be zeroed lazily.
fn gemma() -> Case {
    let mut case = Case::of("gemma3_text")
        .with("hidden_size", HIDDEN)
        .with("intermediate_size", INTERMEDIATE)
        .with("head_dim", 16)
        .with("num_hidden_layers", LAYERS);
    case.config["layer_types"] = vec!["full_attention"; LAYERS].into();
    (case.dtype, case.runner, case.deviation) = (DType::BF16, Runner::EmulatedGpu, 0.05);
    case
}

/// The case with LoRA of rank 4 on all seven projections, and no dropout.
fn with_lora(mut case: Case) -> Case {
    let lora = LoraConfig {
        targets: Modules::from_setting(&[".*_proj"]).unwrap(),
        rank: 4,
        dropout: 0.0,
        ..LoraConfig::default()
    };
    case.method = Method::Lora(lora.into());
    case
}

/// Rank 0's steps for the only micro-batch of a step that is not the first.
fn steps(case: &Case, mesh: Mesh) -> Vec<Step> {
    let on_rank = |world| {
        let mut engine = case.engine(mesh, world)?;
        let (size, feeds) = micro_batch(&engine.model, 0, 0)?;
        let program = engine.program(case.task(StepPosition::ONLY), size)?;
        engine.run(program, &feeds)?;
        // This leaves the gradients as an update does.
        for name in Vec::from_iter(engine.model.trainable().map(gradient_name)) {
            let shape = Shape::of(&engine.backend.get(&name)?);
            engine.backend.put_zeros(&name, &shape)?;
        }
        trace(|| engine.run(program, &feeds).map(drop))
    };
    World::on_threads(mesh.ranks(), on_rank).unwrap().remove(0)
}

fn matmuls(steps: &[Step]) -> impl Iterator<Item = &Matmul> {
    steps.iter().filter_map(|step| match step {
        Step::Matmul(matmul) => Some(matmul),
        _ => None,
    })
}

/// How often each shape of matmul, each norm kernel and each large memset runs.
fn census(steps: &[Step]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for step in steps {
        let kind = match step {
            Step::Matmul(it) => format!(
                "{:?}",
                [it.left, it.right].map(|it| [it.view.rows, it.view.columns])
            ),
            Step::Launch(launch) if launch.kernel.contains("norm") => launch.kernel.into(),
            Step::Zero(view) if view.elements() >= HIDDEN * INTERMEDIATE / 2 => {
                "a large memset".into()
            }
            _ => continue,
        };
        *counts.entry(kind).or_default() += 1;
    }
    counts
}

#[test]
#[ignore = "needs g++"]
fn sharding_keeps_every_fusion_and_gathers_weights_where_matmuls_read_them() {
    use FsdpWeights::{Kept, Resharded};
    for case in [gemma(), with_lora(gemma())] {
        let alone = census(&steps(&case, Mesh::ALONE));
        for (axes, fsdp) in [([2, 1, 1], Kept), ([1, 2, 1], Resharded)] {
            let steps = steps(
                &Case {
                    fsdp,
                    ..case.clone()
                },
                mesh(axes),
            );
            assert_eq!(census(&steps), alone, "on {}", mesh(axes));

            let calls = steps.iter().flat_map(|step| match step {
                Step::Start(_, Transfer::Ranks(calls)) => &calls[..],
                _ => &[],
            });
            let gathers = calls.filter(|it| it.collective.kind == CollectiveKind::AllGather);
            let gathered =
                Vec::from_iter(gathers.map(|it| it.to).filter(|it| it.rows == INTERMEDIATE));
            let weights = matmuls(&steps).map(|it| it.right.view);
            let stacks = Vec::from_iter(
                weights.filter(|it| (it.rows, it.columns) == (2 * INTERMEDIATE, HIDDEN)),
            );
            assert_eq!(
                stacks.len(),
                2 * LAYERS,
                "gate and up, forward and backward"
            );
            // Data parallelism gathers only trainable weights.
            if fsdp == Resharded || matches!(case.method, Method::Full) {
                let halves = [0..INTERMEDIATE, INTERMEDIATE..2 * INTERMEDIATE];
                let mut halves = stacks
                    .iter()
                    .flat_map(|it| halves.clone().map(|rows| it.slice_rows(rows)));
                assert!(
                    halves.all(|half| gathered.contains(&half)),
                    "on {}",
                    mesh(axes)
                );
            }
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn adapters_share_their_matmuls_and_keep_them_aligned() {
    let steps = steps(&with_lora(gemma()), Mesh::ALONE);
    let views = |it: &Matmul| [it.left.view, it.right.view];
    let unaligned = matmuls(&steps)
        .flat_map(views)
        .filter(|it| !it.is_aligned_bf16());
    // The head's matmuls have the vocabulary's size, whatever that is.
    assert_eq!(Vec::from_iter(unaligned.filter(|it| it.columns <= 16)), []);
    // Seven adapters make four groups. Each takes two matmuls forward and four backward, and its layers
    // two more. The first layer's input has no gradient, so there Q, K and V take three each, and not
    // five together.
    let first_layer = 3 * 3 - 5;
    let head = 2;
    assert_eq!(
        matmuls(&steps).count(),
        LAYERS * 4 * (6 + 2) + first_layer + head
    );
}

#[test]
#[ignore = "needs g++"]
fn merged_weights_and_adapters_step_as_the_cpu_does_on_every_axis() {
    // Qwen 2 has biases, and its tiny sizes need padding everywhere.
    let qwen = Case {
        runner: Runner::EmulatedGpu,
        ..Case::of("qwen2")
    };
    let context = Mesh {
        context: 2,
        ..Mesh::ALONE
    };
    for case in [with_lora(qwen.clone()), qwen.clone()] {
        case.check_on([mesh([2, 1, 1]), mesh([1, 2, 2]), context]);
    }
    with_lora(qwen.clone()).check(&[[1, 1, 1]]);
    // Between nodes, gradients take an all-to-all in bf16.
    let (dtype, nodes) = (DType::BF16, 2);
    let kept = Case {
        fsdp: FsdpWeights::Kept,
        dtype,
        deviation: 0.1,
        ..qwen
    };
    kept.check_on([Mesh {
        nodes,
        ..mesh([1, 2, 1])
    }]);
}
