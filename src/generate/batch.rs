//! Continues a list of prompts on a trainer's or an evaluator's own engine.

use anyhow::{Error, Result};

use super::{
    generation_loop::GenerationLoop,
    params::SamplingParams,
    ranks::{all_gather, all_reduce_max},
    request::{Completion, Request, RequestId},
    sequence::TokenRules,
};
use crate::engine::{Engine, KvBudget};
use ft_data::{DataParallelShard, Prompt, Tokenizer};

/// The greedy continuation of each prompt, as text.
#[cfg(test)]
pub fn answer(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    prompts: &[impl Clone + Into<Prompt>],
    max_new_tokens: usize,
) -> Result<Vec<String>> {
    let params = SamplingParams::greedy(max_new_tokens);
    continuations(engine, tokenizer, prompts, &params)
}

/// A continuation of each prompt, as text, each with a seed of its own. Every rank must call it with
/// the same prompts, which are divided among the ranks.
pub fn continuations(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    prompts: &[impl Clone + Into<Prompt>],
    params: &SamplingParams,
) -> Result<Vec<String>> {
    let group = engine.model.mesh.batch_group();
    let shard = DataParallelShard {
        rank: group.index(engine.world.rank()),
        size: group.size,
    };
    let request = |index: u64| {
        let params = SamplingParams {
            seed: params.seed.wrapping_add(index),
            ..params.clone()
        };
        Request::new(prompts[index as usize].clone(), params)
    };
    let own = shard.select_contiguous(0..prompts.len() as u64);
    let texts = complete(engine, tokenizer, own.map(request).collect())?;
    all_gather(engine, texts)
}

/// The text for each of this rank's requests. Every rank must call it, even if it has none.
pub fn complete(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    requests: Vec<Request>,
) -> Result<Vec<String>> {
    let text = |answer: &Completion| {
        tokenizer.decode(&Vec::from_iter(answer.tokens.iter().map(|it| it.token)))
    };
    let answers = complete_tokens(engine, tokenizer, requests)?;
    answers.iter().map(text).collect()
}

/// The tokens for each of this rank's requests, whose stop strings are not applied.
pub fn complete_tokens(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    requests: Vec<Request>,
) -> Result<Vec<Completion>> {
    complete_by_rules(engine, TokenRules::of(tokenizer), requests)
}

/// As [`complete_tokens`], with other rules than the tokenizer's.
pub fn complete_by_rules(
    engine: &mut Engine,
    rules: TokenRules,
    requests: Vec<Request>,
) -> Result<Vec<Completion>> {
    let context = engine.model.decoder.config.context;
    let length =
        |it: &Request| (it.prompt.input_ids.len()).saturating_add(it.params.max_new_tokens);
    let longest = requests.iter().map(length).fold(1, usize::max).min(context);
    let [count, longest] = all_reduce_max(engine, [requests.len(), longest])?;
    let budget = KvBudget {
        sequences: engine.kv_budget.sequences.min(count),
        ..engine.kv_budget
    };
    let mut generation = GenerationLoop::new(engine, vec![rules], budget, longest)?;
    let mut answers = vec![Completion::default(); requests.len()];
    for (index, request) in (0..).zip(requests) {
        generation.check(engine, &request)?;
        generation.add(engine, RequestId(index), request);
    }
    while let Some(parts) = generation.step(engine)? {
        for (RequestId(index), part) in parts {
            answers[index as usize].extend(part.map_err(Error::msg)?);
        }
    }
    // The next weights would make the cache's contents stale anyway.
    engine.free_kv_cache()?;
    Ok(answers)
}
