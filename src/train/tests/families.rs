//! Every family on the tuned backends: no op lacks a kernel, and the emulated GPU agrees with the CPU.
//! `tests/e2e/families.rs` takes the families through the command line.

use std::{collections::BTreeSet, iter, sync::Arc};

use serde_json::json;

use super::{
    case::{Case, Runner},
    programs::{lora, model, one_thread},
    vision::noise_of,
    *,
};
use crate::{
    config::RematPolicy,
    engine::{
        micro_batch::BatchShape,
        programs::{SampleShape, Task, graph},
        sharded_state::FsdpWeights,
    },
    objectives::Sft,
};
use ft_data::Tokenizer;
use ft_graph::passes::StepPosition;
use ft_models::nn::{KvCache, Method};
use ft_runtime::{
    backend::gpu::{self, Gpu},
    kernels::cuda::emulator::{Emulator, chip},
};

/// The smallest published model of each family, from `tests/fixtures/published_configs.jsonl`.
const SMALLEST: [&str; 13] = [
    "gemma-4-12b",
    "gemma-4-e2b",
    "ministral-3-3b",
    "ministral-8b",
    "mistral-7b-v0.1",
    "olmo-3-7b",
    "phi-3.5-mini",
    "phi-4-mini",
    "qwen2.5-vl-3b",
    "qwen3-vl-2b",
    "qwen3.5-0.8b",
    "smollm3-3b",
    "smolvlm-256m",
];

fn published(name: &str) -> Value {
    let text = fs::read_to_string(fixture("../published_configs.jsonl")).unwrap();
    let mut rows = text.lines().map(|line| line.parse::<Value>().unwrap());
    rows.find(|row| row["name"] == name).unwrap()["configs"][0].take()
}

#[test]
fn no_op_of_a_published_model_falls_back_on_the_cpu_or_a_gpu() {
    let train = Task::Train {
        objective: Arc::new(Sft::default()),
        remat: RematPolicy::Full,
        position: StepPosition::ONLY,
    };
    let (cpu, h100, mut untuned) = (one_thread(), chip(90), BTreeSet::new());
    for name in SMALLEST {
        for (method, task) in [
            (lora(0.1), &train),
            (Method::Full, &train),
            (
                Method::Frozen,
                &Task::Decode {
                    keys: 1024,
                    hidden_rows: 512,
                },
            ),
            (
                Method::Frozen,
                &Task::Sample(SampleShape {
                    hidden_rows: 512,
                    entries: 16,
                    vocabulary: 100,
                    returns_logits: false,
                }),
            ),
        ] {
            let model = model(&published(name), method, &[]);
            let shape = BatchShape::new(512, model.most_image_tokens);
            let pass = task.pass(
                &model,
                shape,
                512,
                Some(KvCache {
                    rows: 512,
                    states: 2,
                }),
            );
            let graph = graph(&model, task, &pass, FsdpWeights::Resharded).unwrap();
            let on_cpu = cpu.untuned(&graph).into_iter().take(2);
            untuned.extend(on_cpu.map(|node| format!("{name} on the CPU: {node}")));
            let on_gpu = gpu::untuned(&graph, &h100).unwrap().into_iter();
            untuned.extend(on_gpu.map(|op| format!("{name} on a GPU: {op}")));
        }
    }
    assert!(untuned.is_empty(), "{untuned:#?}");
}

/// Two examples for one micro-batch. The first spans two of DeltaNet's chunks, and the second has an
/// image if the model reads them.
fn examples(model: &Model) -> [Example; 2] {
    let words = |count: u32| (0..count).map(|at| 10 + at * 37 % 300);
    let Some(vision) = &model.decoder.config.vision else {
        return [example(1, words(70)), example(2, words(9))];
    };
    let side = vision.smallest_side();
    let size = [
        side,
        if vision.fixed_size.is_some() {
            side
        } else {
            2 * side
        },
    ];
    let tokens = vision.tokens(size);
    let placeholders = iter::repeat_n(vision.image_token, tokens);
    let with_image = Example {
        loss_mask: (0..tokens + 9).map(|at| at > tokens).collect(),
        images: vec![noise_of(1, size, 0..tokens)],
        bidirectional: iter::once(0..tokens).collect(),
        ..example(2, placeholders.chain(words(9)))
    };
    [example(1, words(70)), with_image]
}

/// A tiny model's loss, gradients and greedy text on a backend.
fn outcome(
    family: &str,
    backend: Box<dyn Backend>,
) -> (f64, HashMap<String, Vec<f32>>, Vec<String>) {
    let mut learner = learner_on(fixture(family), &[], |_| backend);
    let examples = examples(&learner.engine.model);
    let loss = learner.accumulate(1, &examples).unwrap().mean_loss();
    let gradients = gradients(&learner);
    let files = ModelFiles::open(fixture(family).to_str().unwrap(), None).unwrap();
    let tokenizer = Tokenizer::load(&files, None, None).unwrap();
    let prompts = [vec![20, 31, 42, 53, 64], vec![75, 86]];
    let text = crate::generate::answer(&mut learner.engine, &tokenizer, &prompts, 4);
    (loss, gradients, text.unwrap())
}

/// The tiny models that `FT_TEST_FAMILIES` names, or else those of the `sample`. Either may be `all`.
pub fn families(sample: &str) -> BTreeSet<String> {
    let choice = std::env::var("FT_TEST_FAMILIES").unwrap_or(sample.into());
    let folders = fs::read_dir(fixture("")).unwrap().map(Result::unwrap);
    let models = folders.filter(|it| it.path().join("config.json").exists());
    let names = models.map(|it| it.file_name().into_string().unwrap());
    let is_chosen = |name: &String| choice == "all" || choice.split(',').any(|it| it == name);
    let families = BTreeSet::from_iter(names.filter(is_chosen));
    assert!(!families.is_empty(), "FT_TEST_FAMILIES names no family");
    families
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_trains_and_generates_as_the_cpu_does() {
    for family in &families("gemma4,phi3,qwen3_5") {
        let (loss, gradients, text) = outcome(family, Box::new(one_thread()));
        let on_gpu = outcome(family, Box::new(Gpu::new(Emulator::new(90), 0)));
        assert!((on_gpu.0 - loss).abs() < 1e-5, "{family}'s loss");
        assert_eq!(on_gpu.2, text, "{family}");
        let largest = |values: &[f32]| values.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
        // A key bias's gradient is only rounding noise, so the scale has a floor.
        let floor = 1e-2 * largest(&Vec::from_iter(gradients.values().flatten().copied()));
        for (name, expected) in &gradients {
            let bound = 1e-4 * largest(expected).max(floor);
            let mut pairs = on_gpu.1[name].iter().zip(expected);
            assert!(
                pairs.all(|(a, b)| (a - b).abs() <= bound),
                "{family}: {name}"
            );
        }
    }
}

/// Gemma 4 and Qwen3.5 with sizes that are multiples of eight, like their real ones. Only then does a
/// GPU merge projections and, in bf16, use tensor cores.
pub fn aligned_cases() -> [Case; 2] {
    let gemma = json!({"head_dim": 16, "global_head_dim": 512, "hidden_size_per_layer_input": 8});
    let qwen = json!({
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "linear_num_value_heads": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 30, "partial_rotary_factor": 0.5},
    });
    [("gemma4_text", gemma), ("qwen3_5_text", qwen)].map(|(family, sizes)| {
        let mut case = Case::of(family)
            .with("hidden_size", 32)
            .with("intermediate_size", 24);
        for (key, size) in sizes.as_object().unwrap() {
            case.config[key] = size.clone();
        }
        case.deviation /= 2.0;
        case
    })
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_steps_aligned_sizes_as_the_cpu_does() {
    for mut case in aligned_cases() {
        case.runner = Runner::EmulatedGpu;
        case.check(&[[1, 2, 2]]);
        case.adapted().under(RematPolicy::Full).check(&[[1, 1, 1]]);
    }
}
