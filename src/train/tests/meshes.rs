//! Compares sharded programs with the same programs on one rank.

use candle_core::DType;

use super::{
    case::{Case, Runner, mesh, micro_batch},
    elements,
};
use crate::{config::RematPolicy, engine::sharded_state::FsdpWeights};
use ft_graph::{Mesh, passes::StepPosition};
use ft_runtime::{
    backend::{NonFinite, Probe},
    comm::World,
};

/// The fixture has six query heads and two KV heads. With three tensor-parallel ranks, one straddles
/// the two groups; with six, the KV heads are replicated.
#[test]
fn an_untied_model_with_biases_steps_alike_on_any_mesh() {
    let meshes = [
        [3, 1, 1],
        [1, 3, 1],
        [1, 1, 2],
        [1, 1, 3],
        [1, 1, 6],
        [2, 2, 2],
    ];
    Case::of("llama").check(&meshes);
    Case::of("llama").adapted().check(&meshes);
}

#[test]
fn a_tied_model_with_one_kv_head_steps_alike_on_any_mesh() {
    let meshes = [[1, 4, 1], [2, 1, 3], [1, 2, 3]];
    Case::of("gemma3_text").check(&meshes);
    Case::of("gemma3_text").adapted().check(&meshes);
}

/// Four ranks each hold one key head's part of the fused projection, with its three value heads.
#[test]
fn gated_delta_net_steps_alike_on_any_mesh() {
    let case = Case::of("qwen3_5_text");
    case.check(&[[1, 3, 2]]);
    let wider = case.with("linear_num_key_heads", 4);
    wider.with("linear_num_value_heads", 12).check(&[[1, 1, 4]]);
}

fn with_context(context: usize, axes: [usize; 3]) -> Mesh {
    Mesh {
        context,
        ..mesh(axes)
    }
}

fn on_nodes(nodes: usize, axes: [usize; 3]) -> Mesh {
    Mesh {
        nodes,
        ..mesh(axes)
    }
}

/// Gemma 3 has a sliding window and one KV head, and PaliGemma 2 has images and a soft cap.
#[test]
fn a_row_that_spans_ranks_steps_alike() {
    let meshes = [
        with_context(4, [1, 1, 1]),
        with_context(2, [1, 2, 2]),
        with_context(2, [2, 1, 1]),
    ];
    Case::of("llama").adapted().check_on(meshes);
    for family in ["gemma3_text", "qwen3_5_text", "paligemma2"] {
        Case::of(family).check_on([meshes[0]]);
        Case::of(family)
            .under(RematPolicy::Full)
            .check_on([meshes[1]]);
    }
}

#[test]
fn shards_that_are_cut_at_the_nodes_step_alike() {
    let meshes = [
        on_nodes(2, [4, 1, 1]),
        on_nodes(3, [1, 6, 1]),
        on_nodes(2, [2, 2, 2]),
    ];
    let (case, dtype) = (Case::of("paligemma2"), DType::BF16);
    case.check_on(meshes);
    Case { dtype, ..case }.check_on(meshes);
}

#[test]
fn fsdp_steps_alike_with_its_weights_kept_gathered() {
    for case in [Case::of("paligemma2"), Case::of("llama").adapted()] {
        let fsdp = FsdpWeights::Kept;
        Case { fsdp, ..case }.check(&[[1, 3, 1], [2, 2, 2]]);
    }
}

#[test]
fn token_rows_step_alike_on_any_mesh() {
    for family in ["llama", "gemma3_text"] {
        let case = Case::of(family).with_token_rows();
        case.check(&[[2, 1, 1], [1, 3, 1], [1, 2, 3]]);
    }
    let case = Case::of("paligemma2").with_token_rows();
    let dtype = DType::BF16;
    Case { dtype, ..case }.check(&[[1, 1, 2]]);
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_steps_token_rows_as_the_cpu_does() {
    for (family, dtype, mesh) in [
        ("llama", DType::F32, [1, 1, 2]),
        ("gemma2", DType::BF16, [1, 1, 1]),
    ] {
        let case = Case {
            runner: Runner::EmulatedGpu,
            dtype,
            ..Case::of(family).with_token_rows()
        };
        case.check(&[mesh]);
    }
}

#[test]
fn ranks_may_share_several_kv_heads_and_hold_only_padding() {
    let case = Case::of("llama")
        .with("num_attention_heads", 12)
        .with("hidden_size", 24);
    let case = case.with("num_key_value_heads", 6).with("vocab_size", 5);
    case.with("intermediate_size", 5).check(&[[1, 1, 4]]);
}

/// Four ranks do not divide the vision tower's heads. The step's last micro-batch has no image.
#[test]
fn paligemma_2_steps_alike_on_any_mesh() {
    let meshes = [[2, 1, 1], [1, 3, 2], [1, 1, 4]];
    Case::of("paligemma2").check(&meshes);
    Case::of("paligemma2").adapted().check(&meshes);
}

#[test]
fn every_policy_steps_alike_on_a_mesh() {
    use RematPolicy::*;
    let kept = Case::of("paligemma2")
        .step(Mesh::ALONE, World::alone())
        .unwrap();
    for remat in [Minimal, SaveQkvProj, QkvProjOffloaded, Full] {
        let case = Case::of("paligemma2").under(remat);
        assert_eq!(
            case.step(Mesh::ALONE, World::alone()).unwrap().norm,
            kept.norm
        );
        case.check(&[[1, 2, 2]]);
    }
}

#[test]
fn the_reference_backend_and_bf16_step_alike_on_a_mesh() {
    let case = Case::of("gemma2").under(RematPolicy::QkvProjOffloaded);
    let (runner, dtype) = (Runner::Reference, DType::BF16);
    Case {
        runner,
        ..case.clone()
    }
    .check(&[[1, 2, 2]]);
    Case { dtype, ..case }.check(&[[1, 2, 2]]);
}

#[test]
fn a_search_for_a_nan_ends_on_every_rank_though_only_one_has_it() {
    let (case, mesh) = (Case::of("llama"), mesh([2, 1, 1]));
    let found = World::on_threads(2, |world| {
        let rank = world.rank();
        let mut engine = case.engine(mesh, world)?;
        let name = "model.layers.1.mlp.up_proj.weight:gathered";
        let (size, feeds) = micro_batch(&engine.model, rank, 0)?;
        let program = engine.program(case.task(StepPosition::of(1, 2)), size)?;
        let factor = [1.0, f64::NAN][rank];
        engine
            .backend
            .put(name, (engine.backend.get(name)? * factor)?)?;
        let error = (engine.backend.run(program, &feeds, Probe::NonFinite)).unwrap_err();
        Ok(error.downcast::<NonFinite>()?.0)
    });
    let found = found.unwrap();
    assert!(found[0].starts_with("Collective"), "{found:?}");
    assert_eq!(found[1], "FusedMatmul in model.layers.1.mlp.up_proj");
}

#[test]
fn any_range_of_fresh_values_is_that_range_of_them_all() {
    let model = Case::of("llama")
        .with("vocab_size", 7000)
        .model(Mesh::ALONE);
    let table = &model.decoder.parameters[0];
    let all = elements(&table.initial(3, 1.0).unwrap());
    assert_ne!(all[..9], all[1 << 16..][..9]);
    let mut draws = table.draws(3, 1.0);
    for range in [
        70_000..140_000,
        140_005..140_010,
        5..9,
        65_536..65_540,
        200_000..210_000,
    ] {
        assert_eq!(elements(&draws(range.clone()).unwrap()), all[range]);
    }
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_steps_as_the_cpu_does_alone_and_on_a_mesh() {
    use RematPolicy::*;
    let on_gpu = |case| Case {
        runner: Runner::EmulatedGpu,
        ..case
    };
    on_gpu(Case::of("llama")).check(&[[1, 1, 1], [2, 1, 2]]);
    on_gpu(Case::of("gemma3_text").under(QkvProjOffloaded)).check(&[[1, 1, 1], [1, 2, 1]]);
    on_gpu(Case::of("paligemma2").adapted().under(Minimal)).check(&[[1, 1, 1], [1, 2, 2]]);
}

/// The CPU and the GPU round to bf16 at different points, so each is compared with f32.
#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_loses_no_more_to_bf16_than_the_cpu_does() {
    let adapted = Case::of("llama").adapted().under(RematPolicy::Full);
    let odd = [adapted, Case::of("gemma3_text"), Case::of("paligemma2")];
    for case in odd.into_iter().chain(super::families::aligned_cases()) {
        let gradients = |runner, dtype| {
            let stepped = Case {
                runner,
                dtype,
                ..case.clone()
            }
            .step(Mesh::ALONE, World::alone());
            Vec::from_iter(stepped.unwrap().gradients.iter().flat_map(elements))
        };
        let exact = gradients(Runner::Native, DType::F32);
        let [cpu, gpu] = [Runner::Native, Runner::EmulatedGpu].map(|runner| {
            let rounded = gradients(runner, DType::BF16);
            rounded
                .iter()
                .zip(&exact)
                .map(|(a, b)| (a - b).powi(2))
                .sum::<f32>()
                .sqrt()
        });
        assert!(gpu < 1.5 * cpu, "{gpu} against {cpu}");
    }
}
