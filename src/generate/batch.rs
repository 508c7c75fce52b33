//! Continues many prompts, and returns their texts.

use anyhow::Result;

use super::{
    decode::{Decoding, Request, generate},
    kv_cache::KvSlots,
    ranks::all_gather,
};
use crate::engine::Engine;
use ft_data::{DataParallelShard, Prompt, Tokenizer};
use ft_models::nn::KvCache;

/// The greedy continuation of each prompt, as text.
#[cfg(test)]
pub fn answer(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    prompts: &[impl Clone + Into<Prompt>],
    max_new_tokens: usize,
) -> Result<Vec<String>> {
    continuations(
        engine,
        tokenizer,
        prompts,
        &Decoding::greedy(max_new_tokens),
    )
}

/// A continuation of each prompt, as text. Every rank must call it with the same prompts, which are
/// divided among the ranks.
pub fn continuations(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    prompts: &[impl Clone + Into<Prompt>],
    decoding: &Decoding,
) -> Result<Vec<String>> {
    let group = engine.model.mesh.batch_group();
    let shard = DataParallelShard {
        rank: group.index(engine.world.rank()),
        size: group.size,
    };
    let requests = Request::all(prompts, decoding);
    let own = shard.select_contiguous(0..requests.len() as u64);
    let texts = complete(
        engine,
        tokenizer,
        &requests[own.start as usize..own.end as usize],
    )?;
    all_gather(engine, texts)
}

/// The text for each of this rank's requests. Every rank must call it, even if it has none.
pub fn complete(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    requests: &[Request],
) -> Result<Vec<String>> {
    let mut answers = vec![Vec::new(); requests.len()];
    let keep = |request: usize, token| {
        answers[request].push(token);
        Ok(())
    };
    generate(engine, tokenizer, &mut KvSlots::default(), requests, keep)?;
    // The KV cache is released, since training's memory plan does not count it.
    engine.alloc_kv_cache(KvCache { rows: 1, states: 1 })?;
    answers.iter().map(|ids| tokenizer.decode(ids)).collect()
}
