//! Compares the generation engine with a forward pass that has no cache, under each thing that the
//! scheduler does: batching, chunked prefill, prefix sharing, preemption and growth.

use candle_core::{Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{BACKENDS, edited, elements, fixture, learner, learner_on};
use crate::{
    Settings,
    engine::{Engine, KvBudget, KvCost},
    generate::{self, Completion, FinishReason, Generator, Request, SamplingParams},
};
use ft_data::Tokenizer;
use ft_models::nn::ParameterRole;
use ft_runtime::{
    backend::{Backend, gpu::Gpu},
    kernels::cuda::emulator::Emulator,
};

/// A model with a longer context, whose recurrent heads forget slowly, so that a wrong state shows.
fn engine(family: &str, backend: &str) -> Engine {
    let folder = edited(family, "config.json", |json| {
        json["max_position_embeddings"] = 2048.into()
    });
    let mut engine = learner(&folder, &[backend]).engine;
    let parameters = engine.model.decoder.parameters.iter();
    for rate in parameters.filter(|it| it.role == ParameterRole::LogDecayRate) {
        let slow = Tensor::full(-6_f32, &rate.shape.dims[..], &Device::Cpu).unwrap();
        engine.backend.put(&rate.name, slow).unwrap();
    }
    engine.kv_budget = Default::default();
    engine
}

fn generator(family: &str) -> Generator {
    let settings = Settings {
        model_name_or_path: fixture(family).to_str().unwrap().into(),
        bf16: Some(false),
        ..Settings::default()
    };
    Generator::new(&settings).unwrap()
}

fn tokens(seed: u32, length: u32) -> Vec<u32> {
    (0..length)
        .map(|at| 10 + (at * at + 31 * seed * (at + 1)) % 199)
        .collect()
}

fn greedy(prompt: &[u32], new_tokens: usize) -> Request {
    let params = SamplingParams {
        ignore_eos: true,
        ..SamplingParams::greedy(new_tokens)
    };
    Request::new(prompt.to_vec(), params)
}

fn ids(answer: &Completion) -> Vec<u32> {
    answer.tokens.iter().map(|it| it.token).collect()
}

fn complete(engine: &mut Engine, requests: &[Request]) -> Vec<Completion> {
    generate::complete_tokens(engine, &Tokenizer::byte_level(), requests.to_vec()).unwrap()
}

/// Checks each scored and new token against the `logits` of the prompt and the answer together.
#[track_caller]
fn assert_follows(request: &Request, answer: &Completion, logits: impl FnOnce(Vec<u32>) -> Tensor) {
    let sequence = [request.prompt.input_ids.clone(), ids(answer)].concat();
    let logprobs = candle_nn::ops::log_softmax(&logits(sequence.clone()), 1).unwrap();
    let logprobs = logprobs.to_vec2::<f32>().unwrap();
    assert_eq!(answer.tokens.len(), request.params.max_new_tokens);
    assert_eq!(answer.prompt_logprobs.len(), request.scored);
    let length = request.prompt.input_ids.len();
    let outputs = answer.prompt_logprobs.iter().chain(&answer.tokens);
    for (at, output) in (length - request.scored..).zip(outputs) {
        let row = &logprobs[at - 1];
        let expected = row[sequence[at] as usize];
        assert!((output.logprob - expected).abs() < 1e-4, "at {at}");
        let best = row[..256].iter().copied().fold(f32::MIN, f32::max);
        assert!(at < length || expected > best - 1e-4, "at {at}");
    }
}

#[track_caller]
fn assert_all_follow(engine: &mut Engine, requests: &[Request]) -> Vec<Completion> {
    let answers = complete(engine, requests);
    for (request, answer) in requests.iter().zip(&answers) {
        assert_follows(request, answer, |ids| {
            generate::logits(engine, ids).unwrap()
        });
    }
    answers
}

#[test]
fn a_chunked_prefill_gives_the_log_probabilities_of_one_pass() {
    for (family, backend) in ["qwen3_5_text", "gemma3_text"]
        .into_iter()
        .flat_map(|it| BACKENDS.map(|backend| (it, backend)))
    {
        let request = Request {
            scored: 530,
            ..greedy(&tokens(1, 531), 2)
        };
        assert_all_follow(&mut engine(family, backend), &[request]);
    }
}

/// Checks random requests that share prefixes, in a cache with `room` for that many of the longest.
fn check_random_requests(engine: &mut Engine, count: usize, sequences: usize, room: usize) {
    let mut random = ChaCha8Rng::seed_from_u64(room as u64);
    let requests = Vec::from_iter((0..count).map(|_| {
        let mut prompt = tokens(random.random_range(0..3), random.random_range(1..70));
        let own = random.random_range(0..3_u32).pow(3);
        prompt.extend(tokens(random.random_range(0..9), own));
        let is_scored = random.random_bool(0.3);
        Request {
            scored: usize::from(is_scored) * random.random_range(0..prompt.len()),
            ..greedy(&prompt, random.random_range(0..10_usize).pow(2))
        }
    }));
    let cost = KvCost::of(&engine.model);
    let rows_only = cost.bytes(room, 160) - cost.bytes(room, 0);
    engine.kv_budget = KvBudget {
        bytes: cost.bytes(sequences.min(2 * room + 2), 0) + rows_only,
        sequences,
        ..KvBudget::default()
    };
    assert_all_follow(engine, &requests);
}

#[test]
fn random_requests_are_answered_rightly_in_a_cache_of_any_size() {
    for family in ["qwen3_5_text", "gemma4_text"] {
        let mut engine = engine(family, BACKENDS[0]);
        // The first cache holds every sequence, and in the others sequences preempt each other.
        for (sequences, room) in [(48, 48), (24, 3), (12, 1), (12, 0)] {
            check_random_requests(&mut engine, 48, sequences, room);
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_answers_random_requests() {
    let gpu = |_: &Settings| -> Box<dyn Backend> { Box::new(Gpu::new(Emulator::new(90), 0)) };
    let mut engine = learner_on(fixture("qwen3_5_text"), &[], gpu).engine;
    check_random_requests(&mut engine, 5, 3, 1);
}

#[test]
fn a_prompt_is_prefilled_once_for_all_its_answers() {
    // A recurrent state is kept from 16 tokens before the last one.
    for (family, reused) in [("llama", 99), ("qwen3_5_text", 83)] {
        let requests = vec![greedy(&tokens(1, 100), 3); 4];
        let answers = assert_all_follow(&mut engine(family, BACKENDS[0]), &requests);
        let cached = Vec::from_iter(answers.iter().map(|it| it.cached_tokens));
        assert_eq!(cached, [0, reused, reused, reused]);
    }
}

#[test]
fn recurrent_sequences_come_to_share_a_system_message() {
    let prompt = |seed| [tokens(0, 50), vec![seed; 40]].concat();
    let requests = [11, 12, 13, 14].map(|seed| greedy(&prompt(seed), 2));
    let answers = assert_all_follow(&mut engine("qwen3_5_text", BACKENDS[0]), &requests);
    let cached = Vec::from_iter(answers.iter().map(|it| it.cached_tokens));
    assert_eq!(cached, [0, 0, 50, 50]);
}

#[test]
fn a_chat_goes_on_from_what_is_cached_of_its_history() {
    for family in ["llama", "qwen3_5_text"] {
        let (mut generator, mut prompt) = (generator(family), tokens(0, 70));
        // Each turn drops this many tokens of the history, as a template that rewrites it does.
        for (turn, dropped) in (1..).zip([0, 10, 1, 0, 14]) {
            let request = greedy(&prompt, 6);
            let answer = generator.generate_all([request.clone()]).unwrap().remove(0);
            assert!(turn == 1 || answer.cached_tokens + 48 > prompt.len());
            assert_follows(&request, &answer, |ids| generator.logits(ids).unwrap());
            prompt.extend(ids(&answer));
            prompt.truncate(prompt.len() - dropped);
            prompt.extend(tokens(turn, 10));
        }
    }
}

#[test]
fn a_sequence_is_prefilled_again_when_it_passes_longropes_original_context() {
    let mut generator = generator("phi3");
    // The original context is 192 tokens. The second prompt is a prefix that falls back within it.
    for mut sequence in [tokens(3, 186), tokens(3, 180)] {
        let answer = generator.generate_all([greedy(&sequence, 18)]).unwrap();
        for new in &answer[0].tokens {
            let logits = generator.logits(sequence.clone()).unwrap();
            let logprobs = candle_nn::ops::log_softmax(&logits, 1).unwrap();
            let expected = elements(&logprobs.get(sequence.len() - 1).unwrap())[new.token as usize];
            assert!((new.logprob - expected).abs() < 1e-4, "{}", sequence.len());
            sequence.push(new.token);
        }
        assert!(sequence.len() > 193);
    }
}

#[test]
fn an_answer_goes_on_unchanged_when_the_cache_grows() {
    // The reference backend starts with a small cache, and the long prompt is not yet in sight.
    let mut engine = engine("llama", BACKENDS[1]);
    engine.kv_budget.sequences = 2;
    let requests = [(5, 12), (5, 3), (300, 4)].map(|(length, new)| greedy(&tokens(2, length), new));
    assert!(!engine.backend.commits_lazily());
    assert_all_follow(&mut engine, &requests);
}

#[test]
fn programs_that_were_unloaded_are_compiled_again() {
    let mut engine = engine("llama", BACKENDS[0]);
    for length in [40, 9, 40] {
        assert_all_follow(&mut engine, &[greedy(&tokens(1, length), 3)]);
        engine.limit_programs(2).unwrap();
    }
}

#[test]
fn draws_depend_on_the_seed_and_not_on_other_requests() {
    let request = |seed| {
        let mut request = greedy(&tokens(1, 9), 12);
        (request.params.temperature, request.params.seed) = (1.5, seed);
        request
    };
    let mut generator = generator("llama");
    let together = generator.generate_all((0..40).map(request)).unwrap();
    assert!(together[1..].iter().all(|it| ids(it) != ids(&together[0])));
    for seed in [0, 17, 39] {
        let alone = generator.generate_all([request(seed)]).unwrap();
        assert_eq!(ids(&alone[0]), ids(&together[seed as usize]));
    }
}

#[test]
fn penalties_and_biases_change_the_logits_as_defined() {
    let (mut generator, mut sequence) = (generator("llama"), tokens(4, 30));
    let mut request = greedy(&sequence, 40);
    request.params = SamplingParams {
        repetition_penalty: 1.3,
        presence_penalty: -0.4,
        frequency_penalty: 0.3,
        logit_bias: vec![(40, 2.5), (41, 2.5)],
        top_logprobs: 3,
        ..request.params
    };
    let vocabulary = generator.tokenizer().vocabulary();
    for new in generator.generate_all([request]).unwrap().remove(0).tokens {
        let logits = generator.logits(sequence.clone()).unwrap();
        let logits = elements(&logits.get(sequence.len() - 1).unwrap());
        let adjusted = |&token: &u32| {
            let (x, count) = (
                logits[token as usize],
                sequence[30..].iter().filter(|&&it| it == token).count(),
            );
            let penalty = if sequence.contains(&token) { 1.3 } else { 1.0 };
            let bias = if [40, 41].contains(&token) { 2.5 } else { 0.0 };
            (x * penalty).min(x / penalty) + bias + 0.4 * count.min(1) as f32 - 0.3 * count as f32
        };
        let mut ranked = Vec::from_iter(0..vocabulary as u32);
        ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        assert!(new.top.iter().map(|it| &it.0).eq(&ranked[..3]));
        ranked.sort_by(|a, b| adjusted(b).total_cmp(&adjusted(a)));
        assert_eq!(new.token, ranked[0]);
        sequence.push(new.token);
    }
}

#[test]
fn a_cancelled_request_gives_its_place_to_the_next() {
    let settings = Settings {
        model_name_or_path: fixture("qwen3_5_text").to_str().unwrap().into(),
        max_num_seqs: Some(1),
        ..Settings::default()
    };
    let mut generator = Generator::new(&settings).unwrap();
    let [running, waiting, last] =
        [50, 50, 1].map(|new| generator.submit(greedy(&tokens(1, 9), new)).unwrap());
    assert_eq!(generator.step().unwrap()[0].0, running);
    generator.cancel(running);
    generator.cancel(waiting);
    let parts = generator.step().unwrap();
    let found = Vec::from_iter(
        parts
            .iter()
            .map(|(id, part)| (*id, part.as_ref().unwrap().finish)),
    );
    assert_eq!(found, [(last, Some(FinishReason::Length))]);
    assert_eq!(generator.pending(), 0);
}

#[test]
fn an_answer_that_outgrows_the_whole_cache_fails_and_is_not_cut_short() {
    let settings = Settings {
        model_name_or_path: fixture("llama").to_str().unwrap().into(),
        kv_cache_size: Some(bytesize::ByteSize(1)),
        ..Settings::default()
    };
    let mut generator = Generator::new(&settings).unwrap();
    let fitting = generator.context() + 1 - 9;
    let error = generator.generate_all([greedy(&tokens(1, 9), fitting + 1)]);
    assert!(error.unwrap_err().to_string().contains("kv_cache_size"));
    let answers = generator.generate_all([greedy(&tokens(1, 9), fitting)]);
    assert_eq!(answers.unwrap()[0].tokens.len(), fitting);
}

#[test]
fn a_suppressed_token_gives_way_to_the_next_likeliest() {
    let prompt = tokens(2, 9);
    let mut engine = learner(fixture("llama"), &[]).engine;
    let logits = generate::logits(&mut engine, prompt.clone()).unwrap();
    let logits = elements(&logits.get(8).unwrap());
    let mut ranked = Vec::from_iter(10..320_u32);
    ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let outside = (0..10).chain(320..1000);
    let folder = edited("llama", "config.json", |_| ());
    let config = serde_json::json!({"suppress_tokens": Vec::from_iter(outside.chain([ranked[0]]))});
    std::fs::write(
        folder.path().join("generation_config.json"),
        config.to_string(),
    )
    .unwrap();
    let files = ft_hub::ModelFiles::open(folder.path().to_str().unwrap(), None).unwrap();
    let tokenizer = Tokenizer::load(&files, None, None).unwrap();
    let answer = generate::answer(&mut engine, &tokenizer, &[prompt], 1).unwrap();
    assert_eq!(answer, [tokenizer.decode(&ranked[1..2]).unwrap()]);
}
