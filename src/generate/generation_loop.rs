//! One rank's generation loop, in tokens. It runs on any [`Engine`], so a trainer generates with its
//! own weights.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{
    kv_cache::KvCacheManager,
    ranks::{all_reduce_max, all_reduce_min},
    request::{Progress, Request, RequestId},
    runner::{NonFiniteLogits, PassRunner},
    scheduler::Scheduler,
    sequence::{Sequence, TokenRules},
};
use crate::engine::{BLOCK_ROWS, Engine, KvBudget, KvCost};
use ft_models::nn::KvCache;
use ft_runtime::backend::Backend;

/// The most tokens in a pass on a CPU and on an accelerator, unless more sequences run at once.
const CPU_PASS_TOKENS: usize = 512;
const ACCELERATOR_PASS_TOKENS: usize = 2048;
/// Most answers end long before their limit, so the cache is sized for this many more tokens each.
const EXPECTED_NEW_TOKENS: usize = 512;
/// Where memory is committed as it is touched, finished sequences keep only this many rows. The
/// process then grows with its load, and not with the number of requests that it has answered.
const RETAINED_ROWS: usize = 8192;

pub struct GenerationLoop {
    scheduler: Scheduler,
    /// The largest cache that the budget allows.
    capacity: KvCache,
    /// Each model's rules.
    rules: Vec<Arc<TokenRules>>,
}

impl GenerationLoop {
    /// A loop for the engine's models, which allocates nothing until its first step. The cache will
    /// hold a sequence of `longest` tokens, even past the budget. Every rank must call it.
    pub fn new(
        engine: &Engine,
        rules: Vec<TokenRules>,
        budget: KvBudget,
        longest: usize,
    ) -> Result<Self> {
        let own = [budget.bytes, budget.sequences];
        let [bytes, sequences] = all_reduce_min(engine, own)?;
        let budget = KvBudget {
            bytes,
            sequences,
            ..budget
        };
        let (capacity, sequences) = KvCost::of(&engine.model).capacity(budget, longest);
        let tokens = pass_tokens(&*engine.backend, sequences);
        let empty = KvCacheManager::new(KvCache { rows: 0, states: 0 }, 0);
        Ok(Self {
            scheduler: Scheduler::new(empty, sequences, tokens),
            capacity,
            rules: rules.into_iter().map(Arc::new).collect(),
        })
    }

    /// The most sequences that run at once on this rank.
    pub fn max_running(&self) -> usize {
        self.scheduler.max_running
    }

    /// Refuses a request that no step could answer.
    pub fn check(&self, engine: &Engine, request: &Request) -> Result<()> {
        let (index, models) = (request.model, self.rules.len());
        ensure!(index < models, "there is no model {index} among {models}");
        request.check(&engine.served(index).decoder.config)?;
        let (length, most) = (request.prompt.input_ids.len(), self.most_tokens());
        ensure!(length <= most, too_long(length, most));
        Ok(())
    }

    /// Queues a request that has been [checked](Self::check).
    pub fn add(&mut self, engine: &Engine, id: RequestId, request: Request) {
        // A sequence's last token never enters the KV cache.
        let longest = engine.model.decoder.config.context + 1;
        let rules = self.rules[request.model].clone();
        (self.scheduler).add(Sequence::new(id, request, rules, longest));
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
    }

    /// Runs a pass for each model that has work, and returns the new parts of this rank's answers,
    /// without their text. Returns `None` once no rank has a request. Every rank must call it.
    pub fn step(&mut self, engine: &mut Engine) -> Result<Option<Vec<Progress>>> {
        engine.check_stop()?;
        let mut parts = self.scheduler.report();
        if !self.make_room(engine)? {
            let [has_parts] = all_reduce_max(engine, [parts.len()])?;
            return Ok((has_parts > 0).then_some(parts));
        }
        for model in 0..self.rules.len() {
            let chunks = (self.scheduler).schedule(model, &engine.model.decoder.config);
            let mut runner = PassRunner {
                engine,
                model,
                vocabulary: self.rules[model].vocabulary,
                hidden_rows: self.scheduler.max_tokens,
            };
            let damage = match runner.run(&chunks, &mut self.scheduler.running) {
                Err(error) if error.is::<NonFiniteLogits>() => Some(format!("{error:#}")),
                result => result.map(|()| None)?,
            };
            let most = self.most_tokens();
            self.scheduler.fail(|it| match &damage {
                Some(damage) if it.model == model => Some(damage.clone()),
                _ => (it.needed() > most).then(|| too_long(it.needed(), most)),
            });
            parts.extend(self.scheduler.report());
            if damage.is_some() {
                // A NaN in the cache could reach other sequences.
                self.replace_cache(engine, self.scheduler.cache.size)?;
            }
        }
        Ok(Some(parts))
    }

    /// The most tokens that one sequence can have in the cache, whose first block holds none.
    pub fn most_tokens(&self) -> usize {
        self.capacity.rows - BLOCK_ROWS
    }

    /// Grows the cache and the RoPE tables for the sequences that may run next. Returns whether any
    /// rank has one.
    fn make_room(&mut self, engine: &mut Engine) -> Result<bool> {
        let next = || self.scheduler.sequences().take(self.max_running());
        let expected = |it: &Sequence| it.limit.min(it.len() + EXPECTED_NEW_TOKENS);
        let own = [
            next().count(),
            next().map(|it| expected(it) + 2 * BLOCK_ROWS).sum(),
            self.scheduler.sequences().map(expected).fold(0, usize::max),
        ];
        let [sequences, rows, longest] = all_reduce_max(engine, own)?;
        if sequences == 0 {
            return Ok(false);
        }
        engine.ensure_rope_tables(longest.min(engine.model.decoder.config.context))?;

        let (held, most) = (self.scheduler.cache.size, self.capacity);
        let states = KvCost::states(sequences);
        if rows.min(most.rows) > held.rows || states.min(most.states) > held.states {
            // A new cache starts empty, so it is made much larger than it must be.
            let grown = |needed: usize, held: usize| (2 * needed).next_power_of_two().max(held);
            let size = match engine.backend.commits_lazily() {
                true => most,
                false => KvCache {
                    rows: grown(rows, held.rows).min(most.rows),
                    states: grown(states, held.states).min(most.states),
                },
            };
            self.replace_cache(engine, size)?;
        }
        Ok(true)
    }

    fn replace_cache(&mut self, engine: &mut Engine, size: KvCache) -> Result<()> {
        let retained = match engine.backend.commits_lazily() {
            true => RETAINED_ROWS,
            false => size.rows,
        };
        (self.scheduler).replace_cache(KvCacheManager::new(size, retained));
        engine.alloc_kv_cache(size)
    }
}

/// The most tokens in a pass, when this many sequences run at once.
pub fn pass_tokens(backend: &dyn Backend, sequences: usize) -> usize {
    let usual = match backend.accelerator() {
        Some(_) => ACCELERATOR_PASS_TOKENS,
        None => CPU_PASS_TOKENS,
    };
    usual.max(2 * sequences)
}

fn too_long(length: usize, most: usize) -> String {
    format!(
        "there is not enough memory for the keys and values of {length} tokens, since the KV cache \
         holds {most}: use a shorter prompt or fewer new tokens, or raise kv_cache_size or max_memory"
    )
}
