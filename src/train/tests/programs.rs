//! The structure and memory of compiled programs, micro-batching, and generation with the KV cache.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::*;
use crate::{
    config::RematPolicy,
    engine::{
        local_batch::split,
        micro_batch::BatchShape,
        packing::Packing,
        programs::{Task, graph},
        sharded_state::FsdpWeights,
    },
    generate::{Decoding, Generator},
    load::{Model, Precision},
    objectives::{Objective, Sft},
};
use ft_data::Tokenizer;
use ft_graph::{Graph, Phase, passes::StepPosition};
use ft_models::{
    Decoder, DecoderConfig,
    nn::{LoraConfig, Method, ModelPart, lora_config::Modules},
};
use ft_runtime::{
    backend::{Backend, Native},
    kernels::cpu::{Float, matmul},
};

/// The training program of a 24-layer model at its real size, which needs no weights.
fn training_graph(family: &str, method: Method, remat: RematPolicy) -> Graph {
    let json = json!({"model_type": family, "num_hidden_layers": 24});
    training_graph_of(&model(&json, method, &[]), remat)
}

pub fn model(config: &Value, method: Method, frozen_parts: &[ModelPart]) -> Model {
    let precision = Precision {
        eight_bit: None,
        stored: None,
        compute: candle_core::DType::BF16,
        frozen: candle_core::DType::BF16,
    };
    let config = DecoderConfig::from_json(config).unwrap();
    Model {
        labels: None,
        most_image_tokens: config.vision.as_ref().map_or(0, |it| it.usual_tokens()),
        decoder: Decoder::freezing(config, &method, precision.frozen, frozen_parts),
        method,
        precision,
        mesh: Default::default(),
        buckets: ft_runtime::backend::Buckets::FINE,
        teachers: Vec::new(),
    }
}

fn training_graph_of(model: &Model, remat: RematPolicy) -> Graph {
    let task = Task::Train {
        objective: Arc::new(Sft::default()),
        remat,
        position: StepPosition::ONLY,
    };
    let size = BatchShape::new(512, model.most_image_tokens);
    graph(
        model,
        &task,
        &task.pass(model, size, 512, None),
        FsdpWeights::Resharded,
    )
    .unwrap()
}

/// The config of PaliGemma 2 3B at 224 pixels, or of Gemma 3's tower on its default decoder.
fn imaged(family: &str) -> Value {
    let (text, size) = match family {
        "paligemma" => (json!({"model_type": "gemma2", "vocab_size": 257_152}), 224),
        _ => (json!({}), 896),
    };
    json!({
        "model_type": family,
        "projection_dim": 2304,
        "text_config": text,
        "vision_config": {
            "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27,
            "num_attention_heads": 16, "patch_size": 14, "image_size": size, "vision_use_head": false,
        },
    })
}

/// A backend with one thread, since scratch memory grows with the thread count.
pub fn one_thread() -> Native {
    Native::with(matmul::MatmulEngine::best(Float::Bf16), 1).unwrap()
}

pub fn lora(dropout: f64) -> Method {
    Method::Lora(Box::new(LoraConfig {
        targets: Modules::AllLinear,
        dropout,
        ..LoraConfig::default()
    }))
}

#[test]
fn every_op_of_a_training_step_has_a_tuned_kernel() {
    let backend = one_thread();
    for family in ["gemma", "gemma2", "gemma3_text", "llama", "qwen2", "qwen3"] {
        for method in [Method::Full, lora(0.1)] {
            assert_eq!(
                backend.untuned(&training_graph(family, method, RematPolicy::Full)),
                [""; 0],
                "{family}"
            );
        }
    }
    for family in ["paligemma", "gemma3"] {
        for method in [Method::Full, lora(0.1)] {
            let graph = training_graph_of(&model(&imaged(family), method, &[]), RematPolicy::Full);
            assert_eq!(backend.untuned(&graph), [""; 0], "{family}");
        }
    }
}

#[test]
fn paligemma_2_has_its_published_size() {
    let model = model(&imaged("paligemma"), Method::Full, &[]);
    let sizes = model
        .trainable()
        .map(|parameter| parameter.shape.elements());
    assert_eq!(sizes.sum::<usize>(), 3_032_094_960);
}

#[test]
fn a_frozen_tower_is_run_once_and_only_forwards() {
    let phases = |method: &Method, frozen: &[ModelPart]| {
        let model = model(&imaged("paligemma"), method.clone(), frozen);
        let nodes = training_graph_of(&model, RematPolicy::Full).nodes;
        let in_tower = |phase| {
            let mut origins = nodes.iter().map(|node| &node.origin);
            origins.any(|origin| {
                origin.phase == phase && ModelPart::of(&origin.path) == ModelPart::Tower
            })
        };
        [Phase::Forward, Phase::Recompute, Phase::Backward].map(in_tower)
    };
    for method in [Method::Full, lora(0.0)] {
        assert_eq!(phases(&method, &[]), [true; 3]);
        assert_eq!(phases(&method, &[ModelPart::Tower]), [true, false, false]);
    }
}

#[test]
fn a_plan_counts_the_tower_and_its_micro_batches_hold_whole_examples() {
    let settings = crate::Settings {
        max_memory: Some(bytesize::ByteSize::gib(10)),
        ..Default::default()
    };
    let plan = |family, frozen: &[ModelPart]| {
        let model = model(&imaged(family), lora(0.0), frozen);
        let (room, backend) = (MemoryBudget::new(&settings).unwrap(), one_thread());
        let plan = room
            .plan(
                &settings,
                &model,
                &backend,
                crate::plan::Lengths {
                    example: 270,
                    group: 270,
                    step: 16 * 270,
                    ..Default::default()
                },
            )
            .unwrap();
        (
            BatchShape::largest(&model, plan.micro_batch_tokens),
            plan.memory.activations,
        )
    };
    let [trained, frozen] = [&[][..], &[ModelPart::Tower]].map(|parts| plan("paligemma", parts));
    assert_eq!(trained.0, BatchShape::new(540, 512));
    assert!(trained.1 > frozen.1 + (300 << 20));
    // One image of 4,096 patches is already more than the tower's budget.
    assert_eq!(plan("gemma3", &[]).0.image_tokens, 256);
}

/// The PJRT backend can emit the layers as a loop only if few of them have distinct graphs.
#[test]
fn layers_repeat_but_for_the_first_and_the_window() {
    let graph = training_graph("gemma3_text", lora(0.0), RematPolicy::SaveQkvProj);
    let mut blocks: BTreeMap<usize, Vec<String>> = BTreeMap::new();
    for node in &graph.nodes {
        if let Some(block) = node.origin.block {
            let shapes: Vec<_> = node
                .inputs
                .iter()
                .map(|&input| graph.shape(input))
                .collect();
            blocks
                .entry(block)
                .or_default()
                .push(format!("{} {shapes:?}", node.op));
        }
    }
    assert_eq!(
        (blocks.len(), BTreeSet::from_iter(blocks.values()).len()),
        (24, 3)
    );
}

#[test]
fn each_policy_keeps_less_than_the_one_before() {
    let policies = [
        RematPolicy::None,
        RematPolicy::Minimal,
        RematPolicy::SaveQkvProj,
        RematPolicy::Full,
    ];
    // The sizes leave out the kernels' scratch memory, which depends on the CPU and not on the policy.
    let bytes = policies.map(|policy| {
        let slots = Native::slot_bytes(&training_graph("llama", lora(0.0), policy));
        slots.unwrap().device
    });
    assert!(
        bytes.is_sorted_by(|more, less| more > less) && bytes[0] > 8 * bytes[3],
        "{bytes:?}"
    );
}

#[test]
fn a_frozen_weight_has_no_gradient_and_a_trained_one_is_summed_in_place() {
    let backend = one_thread();
    let [adapted, full] =
        [lora(0.0), Method::Full].map(|method| training_graph("llama", method, RematPolicy::Full));
    assert_eq!(adapted.updates.len(), 24 * 7 * 2);
    let smallest_matrix = 4096 * 4096 * 4;
    let [adapted, full] = [adapted, full].map(|graph| backend.workspace_bytes(&graph).unwrap());
    assert!(full < adapted + smallest_matrix, "{full} against {adapted}");
}

#[test]
fn micro_batches_hold_each_example_once_within_the_budget() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let config = DecoderConfig::from_json(&super::case::Case::of("llama").config).unwrap();
    for _ in 0..300 {
        let (count, longest) = (random.random_range(0..40), random.random_range(1..300));
        let examples: Vec<Example> = (0..count)
            .map(|line| example(line, 0..=random.random_range(0..=longest)))
            .collect();
        let budget = random.random_range(longest..4 * longest) as usize;
        let groups = split(
            Packing::of(&config, &Sft::default()),
            &Sft::default().groups(&examples),
            BatchShape::new(budget, 0),
            0,
        );
        let groups = Vec::from_iter(groups.iter().map(|groups| groups.concat()));
        let bucket = |tokens| ft_runtime::backend::Buckets::FINE.round(tokens);
        let mut ids: Vec<u64> = groups.iter().flatten().map(|example| example.id).collect();
        ids.sort_unstable();
        assert_eq!(
            ids,
            Vec::from_iter(
                examples
                    .iter()
                    .filter(|e| e.input_ids.len() > 1)
                    .map(|e| e.id)
            )
        );
        for group in groups {
            let tokens: usize = group
                .iter()
                .map(|example| example.input_ids.len() - 1)
                .sum();
            assert!(
                (1..=budget).contains(&tokens)
                    && (tokens..=bucket(budget)).contains(&bucket(tokens))
            );
        }
    }
}

#[test]
fn an_answer_is_the_same_alone_in_a_batch_and_after_another() {
    let folder = fixture("gemma3_text").to_str().unwrap().to_owned();
    let tokenizer = Tokenizer::load(&ModelFiles::open(&folder, None).unwrap(), None, None).unwrap();
    // The prompts share prefixes, and outnumber the sequences that are decoded together.
    let prompts: Vec<Vec<u32>> = (1..45)
        .map(|length| (10..10 + length).chain([length * 3]).collect())
        .collect();
    let together =
        crate::generate::answer(&mut learner(&folder, &[]).engine, &tokenizer, &prompts, 12)
            .unwrap();
    assert!(BTreeSet::from_iter(&together).len() > 10);

    let settings = crate::Settings {
        model_name_or_path: folder,
        bf16: Some(false),
        ..Default::default()
    };
    let mut generator = Generator::new(&settings).unwrap();
    for (prompt, expected) in prompts.iter().zip(together) {
        assert_eq!(
            generator
                .generate(prompt.clone(), &Decoding::greedy(12), |_| Ok(()))
                .unwrap(),
            expected
        );
    }
}
