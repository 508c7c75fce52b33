//! What it takes to sample a trainer's completions: the KV cache, the working memory and the passes.

use anyhow::Result;

use super::lengths::Lengths;
use crate::{
    config::Settings,
    engine::{
        KvBudget, KvCost,
        micro_batch::BatchShape,
        programs::{self, Task},
        sharded_state::FsdpWeights,
    },
    generate::{MAX_LOGITS, pass_tokens},
    load::{Memory, Model},
};
use ft_graph::Graph;
use ft_runtime::backend::{Backend, Native};

/// A decoding pass waits for memory, and so takes as long as one of this many tokens would at least.
const CPU_DECODE_ROWS: usize = 16;
const ACCELERATOR_DECODE_ROWS: usize = 256;
/// The bytes, for each layer, of the programs that a run compiles as it meets completions of many lengths.
const PROGRAM_BYTES_PER_LAYER: usize = 4 << 20;

/// How one device samples its share of a generation batch.
pub(super) struct SamplingLoad<'a> {
    pub settings: &'a Settings,
    pub model: &'a Model,
    pub backend: &'a dyn Backend,
    pub lengths: Lengths,
    pub fsdp: FsdpWeights,
}

impl SamplingLoad<'_> {
    /// The sequences that run at once, if the KV cache has room for them.
    fn sequences(&self) -> usize {
        let most = KvBudget::of_free(self.settings, self.backend, 0).sequences;
        self.lengths.sampled.clamp(1, most.max(1))
    }

    /// The KV cache of a run that takes `memory` with the smallest one, and may take `limit`. Besides what
    /// is `affordable`, the cache may have the memory of the activations.
    pub fn cache_bytes(&self, memory: Memory, affordable: usize, limit: usize) -> usize {
        let sampling = memory.sampling.unwrap_or(0);
        // In this cache no sequence waits for another, even if all reach their limit.
        let full = KvCost::of(self.model).bytes(self.sequences(), self.lengths.example);
        // Memory that the activations have anyway lets more held-out prompts be answered at once.
        let shared = match self.settings.kv_cache_size {
            Some(_) => 0,
            None => memory.activations.saturating_sub(sampling),
        };
        let fits = |&kv_cache: &usize| {
            let mut memory = memory;
            memory.kv_cache = kv_cache;
            memory.total() <= limit
        };
        let bytes = full.min(affordable).max(shared);
        let mut choices = [bytes, bytes.saturating_sub(sampling)].into_iter();
        choices.find(fits).unwrap_or(0).max(memory.kv_cache)
    }

    /// The device's memory that compiled programs take. An accelerator's lie on its host.
    pub fn program_bytes(&self) -> usize {
        let layers = self.model.decoder.text.layers.len();
        usize::from(self.backend.accelerator().is_none()) * layers * PROGRAM_BYTES_PER_LAYER
    }

    /// The working memory of the largest pass, or of its logits.
    pub fn workspace_bytes(&self) -> Result<usize> {
        let (sequences, lengths) = (self.sequences(), self.lengths);
        // An image is never divided between passes.
        let tokens = pass_tokens(self.backend, sequences)
            .min(sequences.saturating_mul(lengths.example))
            .max(self.model.most_image_tokens + 1);
        let graph = self.graph(BatchShape::largest(self.model, tokens))?;
        let logits = (sequences * self.model.decoder.config.vocab_size).min(MAX_LOGITS);
        Ok((Native::slot_bytes(&graph)?.device).max(2 * logits * size_of::<f32>()))
    }

    /// The program of one decoding pass, the number of those passes for a generation batch in a cache of
    /// this size, and how many times longer they take than their FLOPs would.
    pub fn decoding(&self, cache_bytes: usize) -> Result<(Graph, usize, f64)> {
        let (cost, lengths) = (KvCost::of(self.model), self.lengths);
        let fits = |count: &usize| cost.bytes(*count, lengths.example) <= cache_bytes;
        let at_once = (1..=self.sequences()).rfind(fits).unwrap_or(1);
        let passes = lengths.sampled.div_ceil(at_once) * (lengths.example - lengths.prompt);
        let fewest = match self.backend.accelerator() {
            Some(_) => ACCELERATOR_DECODE_ROWS,
            None => CPU_DECODE_ROWS,
        };
        let slowdown = (fewest as f64 / at_once as f64).max(1.0);
        Ok((self.graph(BatchShape::new(at_once, 0))?, passes, slowdown))
    }

    fn graph(&self, shape: BatchShape) -> Result<Graph> {
        let (model, longest) = (self.model, self.lengths.example);
        let shape = shape.bucket_without_targets(model);
        let budget = KvBudget {
            bytes: 0,
            ..KvBudget::default()
        };
        let (cache, _) = KvCost::of(model).capacity(budget, longest);
        let task = Task::Decode {
            keys: cache.rows + shape.tokens,
            hidden_rows: shape.tokens,
        };
        let positions = longest + model.decoder.config.position_offset(longest);
        let pass = task.pass(model, shape, positions, Some(cache));
        programs::graph(model, &task, &pass, self.fsdp)
    }
}
