//! Compares XLA with the native backend, on models deep enough for their layers to become loops.

use std::{collections::BTreeSet, sync::Arc};

use candle_core::DType;
use serde_json::json;

use super::case::{Case, Runner, mesh, micro_batch};
use crate::{
    config::RematPolicy,
    engine::{
        micro_batch::BatchShape,
        programs::{self, Task},
        sharded_state::FsdpWeights,
    },
    objectives::Sft,
};
use ft_graph::{Mesh, passes::StepPosition};
use ft_models::optim::OptimizerStep;
use ft_runtime::{
    backend::{Buckets, NonFinite, Probe, pjrt},
    comm::World,
};

fn on_xla(family: &str, layers: usize) -> Case {
    let mut case = Case::of(family);
    case.runner = Runner::Xla;
    // Deep models get smaller weights, or rounding would put even the reference backend at the tolerance.
    if layers > 2 {
        case.deviation /= 2.0;
    }
    let Some(text) = case.config.get_mut("text_config") else {
        return case.with("num_hidden_layers", layers);
    };
    let kinds = ["sliding_attention", "full_attention"].into_iter().cycle();
    text["layer_types"] = Vec::from_iter(kinds.take(layers)).into();
    text["num_hidden_layers"] = json!(layers);
    case.config["vision_config"]["num_hidden_layers"] = json!(layers);
    case
}

/// A model with this many periods of layers. Each ends in full attention, after layers of the family's
/// other type. The later half of Gemma 4's layers reuse keys and values.
fn patterned(family: &str, period: usize, periods: usize) -> Case {
    let mut case = Case::of(family);
    (case.runner, case.deviation) = (Runner::Xla, case.deviation / 2.0);
    let text = match case.config.get_mut("text_config") {
        Some(text) => text,
        None => &mut case.config,
    };
    let (layers, other) = (period * periods, text["layer_types"][0].clone());
    let kind = |layer: usize| match layer.is_multiple_of(period) {
        true => json!("full_attention"),
        false => other.clone(),
    };
    text["layer_types"] = (1..=layers).map(kind).collect();
    text["num_hidden_layers"] = json!(layers);
    if let Some(sharing) = text.get_mut("num_kv_shared_layers") {
        *sharing = json!(periods.div_ceil(2) * period);
    }
    case
}

/// How many matmuls, collectives, square roots and concatenations a program has.
fn work(text: String) -> [usize; 4] {
    ["dot_general", "channel_handle =", "sqrt", "concatenate"].map(|op| text.matches(op).count())
}

/// The StableHLO of a case's programs on a TPU: a step's only, first and last micro-batch, evaluate,
/// gather and update.
fn programs(case: &Case, mesh: Mesh) -> [String; 6] {
    let model = case.model(mesh);
    let size = BatchShape {
        targets: 16,
        ..BatchShape::new(32, model.most_image_tokens)
    };
    let graph =
        |task: Task| programs::graph(&model, &task, &task.pass(&model, size, 32, None), case.fsdp);
    let adamw = ft_graph::ops::AdamW {
        beta1: 0.9,
        beta2: 0.9,
        epsilon: 1e-8,
        weight_decay: 0.1,
    };
    let update = OptimizerStep {
        optimizer: Box::new(adamw),
        max_grad_norm: None,
    }
    .graph(model.trainable(), mesh);
    [
        graph(case.task(StepPosition::ONLY)),
        graph(case.task(StepPosition::of(0, 2))),
        graph(case.task(StepPosition::of(1, 2))),
        graph(Task::Evaluate(Arc::new(Sft::default()))),
        programs::gather_graph(&model, case.fsdp),
        update,
    ]
    .map(|graph| pjrt::stablehlo(&graph.unwrap(), "tpu").unwrap())
}

/// Gemma's layers differ in window and rotary table, and each adapter's dropout in its salt.
#[test]
fn a_deeper_model_is_no_longer_a_program() {
    use RematPolicy::*;
    for (family, is_adapted, remat, axes) in [
        ("llama", false, None, [1, 1, 1]),
        ("llama", false, QkvProjOffloaded, [2, 2, 2]),
        ("llama", true, Minimal, [1, 2, 3]),
        ("gemma3_text", true, Full, [2, 1, 1]),
        ("paligemma2", false, SaveQkvProj, [2, 2, 2]),
        ("paligemma2", true, None, [1, 1, 1]),
    ] {
        let [shallow, deep] = [6, 12].map(|layers| {
            let case = on_xla(family, layers).under(remat);
            let case = if is_adapted { case.adapted() } else { case };
            programs(&case, mesh(axes)).map(work)
        });
        assert_eq!(shallow, deep, "{family} under {remat:?} on {axes:?}");
    }
}

/// Two nodes of data 2 × FSDP 2, and two of context 2 × tensor 2.
fn on_two_nodes() -> [Mesh; 2] {
    [(1, [2, 2, 1]), (2, [1, 1, 2])].map(|(context, axes)| Mesh {
        context,
        nodes: 2,
        ..mesh(axes)
    })
}

#[test]
fn gathers_and_reductions_between_nodes_stay_in_the_loops() {
    for mesh in on_two_nodes() {
        for fsdp in [FsdpWeights::Resharded, FsdpWeights::Kept] {
            let [shallow, deep] = [6, 12].map(|layers| {
                let case = on_xla("llama", layers).under(RematPolicy::Minimal);
                programs(
                    &Case {
                        fsdp,
                        dtype: DType::BF16,
                        ..case
                    },
                    mesh,
                )
                .map(work)
            });
            assert_eq!(shallow, deep, "{fsdp:?} on {mesh}");
        }
    }
}

/// Gemma 4's shared keys and values and its per-layer embeddings, and Qwen3-VL's DeepStack features, all
/// reach a layer from further away than the layer before.
#[test]
fn more_periods_of_unlike_layers_are_no_longer_a_program() {
    for (family, period, is_adapted, remat) in [
        ("gemma4_text", 5, true, RematPolicy::Full),
        ("gemma4_text", 6, false, RematPolicy::None),
        ("qwen3_5_text", 4, true, RematPolicy::Full),
        ("qwen3_5_text", 4, false, RematPolicy::None),
        ("qwen3_vl", 1, false, RematPolicy::Full),
    ] {
        let [shallow, deep] = [12, 16].map(|periods| {
            let case = patterned(family, period, periods).under(remat);
            let case = if is_adapted { case.adapted() } else { case };
            programs(&case, Mesh::ALONE).map(work)
        });
        assert_eq!(shallow, deep, "{family} under {remat:?}");
    }
}

#[test]
fn a_micro_batch_is_padded_by_at_most_a_quarter_and_a_tile() {
    let mut model = Case::of("llama").model(Mesh::ALONE);
    model.buckets = Buckets::POWERS_OF_TWO;
    let budget = BatchShape::largest(&model, 4432);
    assert_eq!(BatchShape::largest_bucket(&model, 4432).tokens, 4480);
    let mut sizes = BTreeSet::new();
    // An evaluation's example may exceed the budget.
    for tokens in 1..=6000 {
        let given = BatchShape {
            targets: tokens / 3,
            ..BatchShape::new(tokens, 0)
        };
        let padded = given.bucket(&model, budget);
        assert!((given.targets.max(1)..=padded.tokens).contains(&padded.targets));
        assert!((tokens..=512.max(tokens * 5 / 4 + 128)).contains(&padded.tokens));
        sizes.extend((2216..=4432).contains(&tokens).then_some(padded.tokens));
    }
    assert_eq!(Vec::from_iter(sizes), [2304, 2816, 3328, 3968, 4480]);
}

#[test]
fn image_counts_share_programs() {
    let mut model = Case::of("paligemma2").model(Mesh::ALONE);
    model.buckets = Buckets::POWERS_OF_TWO;
    let image = model
        .decoder
        .config
        .vision
        .as_ref()
        .unwrap()
        .fewest_tokens();
    let budget = BatchShape::new(4096, 32 * image);
    let padded = |count| {
        BatchShape::new(4096, count * image)
            .bucket(&model, budget)
            .image_tokens
    };
    assert!((1..=40).all(|count| padded(count) >= count * image));
    let counts = BTreeSet::from_iter((9..=32).map(padded));
    assert_eq!(
        Vec::from_iter(counts),
        [12, 16, 24, 32].map(|count| count * image)
    );
}

#[test]
fn a_block_outside_the_loop_recomputes_behind_a_barrier_and_offloads_to_the_host() {
    let [accumulate, ..] = programs(
        &on_xla("llama", 6).under(RematPolicy::QkvProjOffloaded),
        Mesh::ALONE,
    );
    // Q, K and V are each offloaded twice: in the loop and in the last block.
    assert_eq!(accumulate.matches("\"pinned_host\"").count(), 6);
    assert_eq!(accumulate.matches("optimization_barrier").count(), 1);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn loops_take_the_native_backends_step() {
    on_xla("gemma3_text", 5).adapted().check(&[[1, 1, 1]]);
    on_xla("llama", 4)
        .under(RematPolicy::QkvProjOffloaded)
        .check(&[[2, 2, 2]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn loops_take_the_native_backends_step_with_images() {
    on_xla("paligemma2", 4)
        .under(RematPolicy::Full)
        .check(&[[2, 1, 1]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn loops_over_shared_keys_and_values_take_the_native_backends_step() {
    patterned("gemma4_text", 2, 7).check(&[[1, 1, 1]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn loops_over_unlike_token_mixers_take_the_native_backends_step() {
    patterned("qwen3_5_text", 2, 3)
        .under(RematPolicy::Full)
        .check(&[[1, 1, 1]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn token_rows_take_the_native_backends_step() {
    on_xla("gemma2", 2).with_token_rows().check(&[[1, 2, 2]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn bf16_takes_the_native_backends_step() {
    let mut case = on_xla("gemma2", 2);
    (case.dtype, case.fsdp) = (DType::BF16, FsdpWeights::Kept);
    case.check_on([on_two_nodes()[0]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_row_that_spans_devices_takes_the_native_backends_step() {
    on_xla("gemma3_text", 4).check_on([on_two_nodes()[1]]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn the_first_op_with_a_nan_is_named_though_it_is_in_a_loop() {
    let case = on_xla("llama", 5);
    let mut engine = case.engine(Mesh::ALONE, World::alone()).unwrap();
    let (size, feeds) = micro_batch(&engine.model, 0, 0).unwrap();
    let program = engine
        .program(Task::Evaluate(Arc::new(Sft::default())), size)
        .unwrap();
    assert_eq!(
        engine
            .backend
            .run(program, &feeds, Probe::NonFinite)
            .unwrap()
            .len(),
        2
    );

    let name = "model.layers.2.mlp.up_proj.weight";
    let damaged = (engine.backend.get(name).unwrap() * f64::NAN).unwrap();
    engine.backend.put(name, damaged).unwrap();
    let error = engine
        .backend
        .run(program, &feeds, Probe::NonFinite)
        .unwrap_err();
    assert_eq!(
        error.downcast::<NonFinite>().unwrap().0,
        "FusedMatmul in model.layers.2.mlp.up_proj"
    );
}
