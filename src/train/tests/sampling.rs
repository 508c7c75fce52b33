//! Compares the completions that a trainer samples with its model's probabilities and with its own
//! log-probabilities, while the KV cache and the activations take turns in one memory.

use std::path::Path;

use super::{BACKENDS, elements, example, fixture, learner, learner_on};
use crate::{
    Settings,
    engine::{Engine, GuestEngine},
    generate::{self, TokenLogprob},
    objectives::{Experience, GenerationBatch, PolicyState, Rollout},
    rollout::CompletionSampler,
    train::learner::Learner,
};
use ft_data::{Example, Tokenizer};
use ft_hub::ModelFiles;
use ft_runtime::{
    backend::{Backend, gpu::Gpu},
    kernels::cuda::emulator::Emulator,
};

const GROUP: usize = 4;
/// With two iterations, the objective keeps the log-probabilities of the weights that sampled.
const GRPO: [&str; 4] = [
    "trainer=grpo",
    "num_generations=4",
    "per_device_train_batch_size=4",
    "num_iterations=2",
];

fn tokenizer(folder: &Path) -> Tokenizer {
    let files = ModelFiles::open(folder.to_str().unwrap(), None).unwrap();
    Tokenizer::load(&files, None, None).unwrap()
}

fn prompt() -> Example {
    let mut prompt = example(0, (0..21).map(|at| 20 + at * at % 97));
    prompt.loss_mask.fill(false);
    prompt
}

fn sample(
    engine: &mut Engine,
    family: &str,
    settings: Settings,
    count: usize,
) -> Vec<Vec<TokenLogprob>> {
    let config = &engine.model.decoder.config;
    let sampler = CompletionSampler::new(&settings, &tokenizer(&fixture(family)), config);
    let prompt = prompt();
    engine.kv_budget.shares_workspace = true;
    let prompts = (0..count).map(|index| (index, &prompt));
    sampler.sample(engine, [0, 0], prompts).unwrap()
}

/// Asserts that Pearson's statistic of the draws is within four standard deviations of its mean. The
/// tokens that are expected fewer than five times count as one.
#[track_caller]
fn assert_drawn_from(draws: &[u32], probabilities: &[f64]) {
    let (mut cells, mut rare) = (Vec::new(), (0.0, 0.0));
    for (token, probability) in (0..).zip(probabilities) {
        let seen = draws.iter().filter(|&&it| it == token).count() as f64;
        match probability * draws.len() as f64 {
            0.0 => assert_eq!(seen, 0.0, "{token} cannot be drawn"),
            expected if expected < 5.0 => rare = (rare.0 + seen, rare.1 + expected),
            expected => cells.push((seen, expected)),
        }
    }
    cells.extend((rare.1 > 0.0).then_some(rare));
    let statistic: f64 = cells.iter().map(|(a, b)| (a - b).powi(2) / b).sum();
    let freedom = (cells.len() - 1) as f64;
    assert!(freedom >= 4.0, "too few tokens are likely");
    assert!(
        statistic < freedom + 4.0 * (2.0 * freedom).sqrt(),
        "{statistic} for {freedom} degrees of freedom"
    );
}

#[test]
fn completions_are_drawn_from_the_models_own_probabilities() {
    let mut engine = learner(fixture("llama"), &[]).engine;
    engine.kv_budget = Default::default();
    let vocabulary = tokenizer(&fixture("llama")).vocabulary();
    for (temperature, top_k) in [(1.0, 0), (0.6, 0), (1.5, 6)] {
        let settings = Settings {
            max_completion_length: Some(2),
            temperature,
            top_k,
            ..Settings::default()
        };
        let completions = sample(&mut engine, "llama", settings, 6000);
        let mut probabilities = |ids: Vec<u32>| {
            let last = ids.len() - 1;
            let logits = generate::logits(&mut engine, ids).unwrap();
            let logits = &elements(&logits.get(last).unwrap())[..vocabulary];
            let weight = |logit: &f32| {
                let rank = logits.iter().filter(|&other| other > logit).count();
                f64::from(top_k == 0 || rank < top_k) * (f64::from(*logit) / temperature).exp()
            };
            let total: f64 = logits.iter().map(weight).sum();
            Vec::from_iter(logits.iter().map(|logit| weight(logit) / total))
        };
        let first = Vec::from_iter(completions.iter().map(|it| it[0].token));
        assert_drawn_from(&first, &probabilities(prompt().input_ids));

        // The second draw is independent of the first, and reads the prompt from the shared cache.
        let count = |token: &u32| first.iter().filter(|&it| it == token).count();
        let common = (0..vocabulary as u32).max_by_key(count).unwrap();
        let continued = completions.iter().filter(|it| it[0].token == common);
        let second = Vec::from_iter(continued.map(|it| it[1].token));
        let ids = [prompt().input_ids, vec![common]].concat();
        assert_drawn_from(&second, &probabilities(ids));
    }
}

/// Samples a group, compares the trainer's log-probabilities with the sampler's, and takes a step.
/// Returns the log-probability of the first completion's first token.
fn sample_and_step(learner: &mut Learner, family: &str, step: usize, length: usize) -> f32 {
    let settings = Settings {
        max_completion_length: Some(length),
        ..Settings::default()
    };
    let completions = sample(&mut learner.engine, family, settings, GROUP);
    let mut rollouts = Vec::from_iter((0..).zip(&completions).map(|(id, tokens)| {
        let mut example = Example { id, ..prompt() };
        example.input_ids.extend(tokens.iter().map(|it| it.token));
        example.loss_mask.resize(example.input_ids.len(), true);
        Rollout {
            example,
            experience: Experience::default(),
        }
    }));
    let batch = GenerationBatch {
        rollouts: &mut rollouts,
        rewards: &[0.0, 1.0, 3.0, 7.0].map(|reward| vec![Some(reward)]),
        reward_names: &["reward".into()],
        num_generations: GROUP,
        is_training: true,
    };
    (learner.engine.assess(&*learner.objective, batch, 128)).unwrap();
    for (rollout, sampled) in rollouts.iter().zip(&completions) {
        let trainers = rollout.experience.old_log_probs.as_ref().unwrap();
        assert_eq!(trainers.len(), sampled.len());
        for (trainers, sampled) in trainers.iter().zip(sampled) {
            assert!((trainers - sampled.logprob).abs() < 1e-4, "{family}");
        }
    }
    let result = learner.step_on_rollouts(step, &rollouts, &mut PolicyState::default(), 0.01);
    assert!(result.unwrap().grad_norm > 0.0);
    completions[0][0].logprob
}

#[test]
fn the_samplers_log_probabilities_are_the_trainers_after_each_update() {
    for (family, variant) in [
        ("llama", "use_peft=true"),
        ("gemma3_text", BACKENDS[1]),
        ("qwen3_5_text", "use_peft=false"),
    ] {
        let mut learner = learner(fixture(family), &[&GRPO[..], &[variant]].concat());
        let first = [1, 2, 3].map(|step| sample_and_step(&mut learner, family, step, 24));
        assert!(first[0] != first[1] && first[1] != first[2]);
    }
}

#[test]
#[ignore = "needs g++"]
fn on_a_gpu_the_kv_cache_takes_no_memory_of_its_own() {
    let peak = |rows: usize| {
        let gpu = |_: &Settings| -> Box<dyn Backend> { Box::new(Gpu::new(Emulator::new(90), 0)) };
        let mut learner = learner_on(fixture("llama"), &GRPO, gpu);
        let engine = &mut learner.engine;
        let before = engine.backend.peak_memory();
        engine.kv_budget.shares_workspace = true;
        (engine.alloc_kv_cache(ft_models::nn::KvCache { rows, states: 0 })).unwrap();
        let has_grown = engine.backend.peak_memory() > before;
        engine.free_kv_cache().unwrap();
        (learner, has_grown)
    };
    assert!(peak(1 << 20).1);
    let (mut learner, has_grown) = peak(1024);
    assert!(!has_grown);
    for step in [1, 2] {
        sample_and_step(&mut learner, "llama", step, 3);
    }
}

#[test]
fn an_images_placeholder_is_never_sampled() {
    let mut engine = learner(fixture("gemma3"), &[]).engine;
    engine.kv_budget = Default::default();
    let placeholder = (engine.model.decoder.config.vision.as_ref().unwrap()).image_token;
    assert!((placeholder as usize) < tokenizer(&fixture("gemma3")).vocabulary());
    // At this temperature each of the few hundred tokens is drawn about ten times.
    let settings = Settings {
        max_completion_length: Some(1),
        temperature: 1000.0,
        ..Settings::default()
    };
    let drawn = sample(&mut engine, "gemma3", settings, 4000).concat();
    let has = |token: u32| drawn.iter().any(|it| it.token == token);
    assert!(has(placeholder - 1) && !has(placeholder));
}

#[test]
fn a_guests_programs_outlast_the_unloading_of_its_hosts() {
    let mut host = learner(fixture("llama"), &[]).engine;
    host.keep_programs();
    let Engine { model, backend, .. } = learner(fixture("qwen3"), &[]).engine;
    let parameters = model.decoder.parameters.iter();
    let parameters = parameters.map(|it| (it.name.clone(), backend.get(&it.name).unwrap()));
    let parameters = parameters.collect();
    let mut guest = GuestEngine::new(&mut host, "guest", model, parameters).unwrap();
    let logits = |engine: &mut Engine| elements(&generate::logits(engine, vec![5, 6, 7]).unwrap());
    let rounds = [(); 2].map(|()| {
        let both = [logits(&mut host), guest.on(&mut host, logits)];
        host.limit_programs(0).unwrap();
        both
    });
    assert_eq!(rounds[0], rounds[1]);
}
