//! Compares generation with a forward pass that has no cache, for the models whose cache cannot be
//! rewound: Qwen3.5's recurrent state, and keys under LongRoPE.

use candle_core::{DType, Device, Tensor};

use super::{BACKENDS, edited, elements, fixture, learner};
use crate::{
    engine::{
        Engine,
        micro_batch::PackedTokens,
        programs::{LOGIT_ROWS, Task},
    },
    generate::{self, Decoding},
};
use ft_data::{Prompt, Tokenizer};
use ft_models::nn::ParameterRole;

/// Qwen3.5 with a longer context, and with heads that forget slowly, so that a wrong state shows.
fn hybrid(backend: &str) -> Engine {
    let folder = edited("qwen3_5_text", "config.json", |json| {
        json["max_position_embeddings"] = 2048.into()
    });
    let mut engine = learner(&folder, &[backend]).engine;
    let parameters = engine.model.decoder.parameters.iter();
    for rate in parameters.filter(|it| it.role == ParameterRole::LogDecayRate) {
        let slow = Tensor::full(-6_f32, &rate.shape.dims[..], &Device::Cpu).unwrap();
        engine.backend.put(&rate.name, slow).unwrap();
    }
    engine
}

fn tokens(seed: u32, length: u32) -> Vec<u32> {
    (0..length)
        .map(|at| 10 + (at * at + 31 * seed * (at + 1)) % 199)
        .collect()
}

/// The logits after each token, from an engine that has never allocated a cache.
fn uncached_logits(engine: &mut Engine, ids: &[u32]) -> Tensor {
    let (decoder, mut packed) = (&engine.model.decoder, PackedTokens::default());
    packed.push(&decoder.config, &ids.to_vec().into(), 0..ids.len(), 0);
    let shape = packed.size().bucket_without_targets(&engine.model);
    let mut feeds = packed.finish(decoder, shape, ids.len()).unwrap();
    let rows = shape.tokens;
    feeds.insert(
        LOGIT_ROWS,
        Tensor::arange(0, rows as u32, &Device::Cpu).unwrap(),
    );
    engine.ensure_rope_tables(rows).unwrap();
    let program = engine.program(Task::Predict { rows }, shape).unwrap();
    let logits = engine.run(program, &feeds).unwrap().remove(0);
    logits.narrow(0, 0, ids.len()).unwrap()
}

fn likeliest(engine: &mut Engine, ids: &[u32]) -> Vec<u32> {
    let logits = uncached_logits(engine, ids).narrow(1, 0, Tokenizer::byte_level().vocabulary());
    logits.unwrap().argmax(1).unwrap().to_vec1().unwrap()
}

/// Each prompt followed by its greedy answer.
fn continued(
    engine: &mut Engine,
    slots: &mut generate::KvSlots,
    prompts: &[Vec<u32>],
    new_tokens: usize,
) -> Vec<Vec<u32>> {
    let (mut sequences, decoding) = (prompts.to_vec(), Decoding::greedy(new_tokens));
    let prompts = Vec::from_iter(prompts.iter().cloned().map(Prompt::from));
    let keep = |prompt: usize, token| {
        sequences[prompt].push(token);
        Ok(())
    };
    generate::generate(
        engine,
        &Tokenizer::byte_level(),
        slots,
        &generate::Request::all(&prompts, &decoding),
        keep,
    )
    .unwrap();
    sequences
}

#[track_caller]
fn assert_is_greedy(oracle: &mut Engine, prompt: &[u32], sequence: &[u32]) {
    let expected = likeliest(oracle, sequence);
    assert_eq!(
        sequence[prompt.len()..],
        expected[prompt.len() - 1..sequence.len() - 1]
    );
}

#[test]
fn a_chunked_prefill_carries_the_recurrent_state() {
    let ids = tokens(1, 531);
    let expected = uncached_logits(&mut hybrid(BACKENDS[0]), &ids);
    for backend in BACKENDS {
        let found = generate::logits(&mut hybrid(backend), ids.clone()).unwrap();
        let errors = (found.to_dtype(DType::F32).unwrap() - &expected).unwrap();
        assert!(
            elements(&errors).iter().all(|error| error.abs() < 1e-4),
            "{backend}"
        );
    }
}

#[test]
fn recurrent_sequences_share_passes_and_reuse_slots() {
    // There are more prompts than slots, their prefills fill several passes, and some share prefixes.
    let prompts = Vec::from_iter((0..40).map(|index| tokens(index % 7, 1 + index * 13 % 47)));
    let sequences = continued(
        &mut hybrid(BACKENDS[0]),
        &mut Default::default(),
        &prompts,
        6,
    );
    let mut oracle = hybrid(BACKENDS[0]);
    for (prompt, sequence) in prompts.iter().zip(&sequences) {
        assert_is_greedy(&mut oracle, prompt, sequence);
    }
    assert!(sequences.concat().len() > prompts.concat().len() + 4 * prompts.len());
}

#[test]
fn a_chat_goes_on_from_the_latest_state_or_the_checkpoint_or_the_start() {
    let (mut engine, mut oracle) = (hybrid(BACKENDS[0]), hybrid(BACKENDS[0]));
    let (mut slots, mut prompt) = (Default::default(), tokens(0, 70));
    // Each turn drops this many tokens of the history. Every turn fits a slot of the same size.
    for (turn, dropped) in (1..).zip([0, 10, 1, 40, 0, 14, 0]) {
        let sequence = continued(&mut engine, &mut slots, &[prompt.clone()], 6).remove(0);
        assert!(sequence.len() > prompt.len() && (65..=128).contains(&sequence.len()));
        assert_is_greedy(&mut oracle, &prompt, &sequence);
        prompt = [&sequence[..sequence.len() - dropped], &tokens(turn, 10)].concat();
    }
}

#[test]
fn a_sequence_is_prefilled_again_when_it_passes_longropes_original_context() {
    let [mut engine, mut oracle] = [(); 2].map(|()| learner(fixture("phi3"), &[]).engine);
    let mut slots = Default::default();
    // The original context is 192 tokens. The second prompt is a prefix that falls back within it.
    for prompt in [tokens(3, 186), tokens(3, 180)] {
        let sequence =
            continued(&mut engine, &mut slots, std::slice::from_ref(&prompt), 18).remove(0);
        assert_eq!(sequence.len(), prompt.len() + 18);
        for length in prompt.len()..sequence.len() {
            let expected = likeliest(&mut oracle, &sequence[..length])[length - 1];
            assert_eq!(sequence[length], expected, "after {length} tokens");
        }
    }
}

#[test]
fn a_suppressed_token_gives_way_to_the_next_likeliest() {
    let prompt = tokens(2, 9);
    let mut engine = learner(fixture("llama"), &[]).engine;
    let logits = elements(&uncached_logits(&mut engine, &prompt).get(8).unwrap());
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
