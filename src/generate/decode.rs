//! Generation with a KV cache. Prefill chunks and decode tokens of several sequences share each forward pass.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{Device, Tensor};

use super::{
    kv_cache::{KvSlot, KvSlots, MAX_SEQUENCES, PREFILL_CHUNK, PrefillChunk, Rewind, StateRow},
    ranks::{all_reduce_max, sample_once},
    sampler::{Sampler, Sampling},
};
use crate::engine::{
    Engine,
    micro_batch::{BatchShape, PackedTokens},
    programs::{LOGIT_ROWS, Task},
};
use ft_data::{Prompt, Tokenizer};
use ft_models::nn::{KvCache, feed};
use ft_runtime::backend::Probe;

/// A KV cache slot starts with capacity for this many new tokens, and doubles when it is full.
const INITIAL_NEW_TOKENS: usize = 512;
/// Sequences are batched only while their KV cache slots total at most this many tokens.
const MAX_BATCHED_TOKENS: usize = 8192;
/// Sequences are batched only while their recurrent states total at most this many bytes.
const MAX_STATE_BYTES: usize = 1 << 30;

/// How to choose tokens, and when to stop.
#[derive(Clone, Debug)]
pub struct Decoding {
    /// An answer ends here, if no stop token or the end of the context comes first.
    pub max_new_tokens: usize,
    /// A temperature of zero is greedy.
    pub sampling: Sampling,
    /// The same seed gives the same draws.
    pub seed: u64,
}

impl Decoding {
    /// Always the likeliest token.
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            sampling: Sampling::ArgMax,
            seed: 0,
        }
    }
}

/// A prompt, and how to continue it.
pub struct Request {
    pub prompt: Prompt,
    pub decoding: Decoding,
}

impl Request {
    /// A request for each prompt. Each has its own seed, so its draws do not depend on the batch.
    pub fn all(prompts: &[impl Clone + Into<Prompt>], decoding: &Decoding) -> Vec<Self> {
        let request = |(index, prompt): (u64, Prompt)| Self {
            prompt,
            decoding: Decoding {
                seed: decoding.seed.wrapping_add(index),
                ..decoding.clone()
            },
        };
        (0..)
            .zip(prompts.iter().cloned().map(Into::into))
            .map(request)
            .collect()
    }

    /// The length at which the sequence ends, prompt included.
    fn limit(&self, context: usize) -> usize {
        let length = self.prompt.input_ids.len();
        (length.saturating_add(self.decoding.max_new_tokens)).min(context + 1)
    }
}

/// A sequence being generated.
struct Sequence {
    /// The index of its request.
    request: usize,
    /// The length at which the sequence ends, prompt included.
    limit: usize,
    sampler: Sampler,
}

/// How the KV cache is divided among sequences.
#[derive(Clone, Copy)]
struct SlotLayout {
    slots: usize,
    /// The number of tokens that fit in a slot.
    capacity: usize,
    /// The most padding that a rank adds to match the pass of a rank with other prompts.
    idle_tokens: usize,
}

impl SlotLayout {
    /// A layout that suits every rank's requests. Every rank must call it.
    fn agree(engine: &Engine, requests: &[Request]) -> Result<Self> {
        let context = engine.model.decoder.config.context;
        // A sequence's last token never enters the KV cache. Most answers end long before their limit,
        // so a slot starts smaller than that.
        let first_capacity = requests.iter().map(|request| {
            (request.limit(context) - 1).min(request.prompt.input_ids.len() + INITIAL_NEW_TOKENS)
        });
        let unsplit = requests.iter().flat_map(|Request { prompt, .. }| {
            let images = prompt.images.iter().map(|image| &image.tokens);
            images.chain(&prompt.bidirectional).map(Range::len)
        });
        let own = [
            first_capacity.fold(0, usize::max),
            unsplit.fold(0, usize::max),
            requests.len(),
        ];
        let [capacity, unsplit, count] = all_reduce_max(engine, own)?;
        let capacity = capacity.next_power_of_two();
        let slots = (MAX_BATCHED_TOKENS / capacity)
            .min(MAX_STATE_BYTES / state_bytes(engine).max(1))
            .min(count)
            .clamp(1, MAX_SEQUENCES);
        let idle_tokens = match engine.model.mesh.batch_group().size {
            1 => 0,
            _ => (engine.model.buckets).round(PREFILL_CHUNK.max(unsplit + MAX_SEQUENCES)),
        };
        Ok(Self {
            slots,
            capacity,
            idle_tokens,
        })
    }

    /// The cache with these slots, and with rows for padding tokens to write to. Its recurrent
    /// states are one for each slot, one for padding, and a lone slot's checkpoint.
    fn kv_cache(self, engine: &Engine) -> KvCache {
        let longest_pass = self.capacity.max(PREFILL_CHUNK);
        let padding = engine.model.buckets.round(longest_pass + 1) - longest_pass;
        KvCache {
            rows: self.slots * self.capacity + padding.max(self.idle_tokens),
            states: self.slots + 1 + usize::from(self.slots == 1),
        }
    }

    /// Returns whether the cache already had this size, and so kept its contents.
    fn alloc(self, engine: &mut Engine) -> Result<bool> {
        engine.ensure_rope_tables(self.capacity)?;
        engine.alloc_kv_cache(self.kv_cache(engine))
    }

    fn state_index(self, slot: usize, row: StateRow) -> u32 {
        match row {
            StateRow::Zeros => u32::MAX,
            StateRow::Own => slot as u32,
            StateRow::Checkpoint => self.slots as u32 + 1,
        }
    }
}

/// The tokens of one forward pass.
#[derive(Default)]
struct DecodeBatch {
    tokens: PackedTokens,
    /// The rows of [`feed::STATE_SLOTS`].
    state_slots: Vec<[u32; 2]>,
    /// The tokens whose logits are wanted.
    logit_rows: Vec<u32>,
}

impl DecodeBatch {
    /// The numbers of tokens, image tokens and rows of logits.
    fn sizes(&self) -> [usize; 3] {
        let shape = self.tokens.size();
        [shape.tokens, shape.image_tokens, self.logit_rows.len()]
    }

    /// Appends as many of a slot's uncached tokens as fit.
    fn push(&mut self, engine: &Engine, layout: SlotLayout, slot: usize, kv: &mut KvSlot) {
        let config = &engine.model.decoder.config;
        kv.set_position_offset(config.position_offset(kv.sequence.input_ids.len()));
        let PrefillChunk { tokens, states } = kv.next_chunk(self.tokens.len());
        (self.tokens).push(config, &kv.sequence, tokens, slot * layout.capacity);
        let states = states.map(|row| layout.state_index(slot, row));
        self.state_slots.resize(self.tokens.len(), states);
    }
}

/// The bytes of one sequence's recurrent state, which is zero for a model that has none.
fn state_bytes(engine: &Engine) -> usize {
    let (model, one) = (&engine.model, KvCache { rows: 0, states: 1 });
    let tensors = (model.decoder).kv_cache_state(one, model.precision.compute, model.mesh);
    tensors.map(|(_, sharding)| sharding.local().bytes()).sum()
}

/// Continues each of this rank's prompts, and tells `emit` each new token with its request's index.
/// A stop token ends its sequence and is not emitted. Every rank must call it.
pub fn generate(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    contents: &mut KvSlots,
    requests: &[Request],
    mut emit: impl FnMut(usize, u32) -> Result<()>,
) -> Result<()> {
    let context = engine.model.decoder.config.context;
    (requests.iter()).try_for_each(|request| check_prompt(engine, &request.prompt))?;
    let mut layout = SlotLayout::agree(engine, requests)?;
    let slots = layout.slots;
    let rewind = match (state_bytes(engine), slots) {
        (0, _) => Rewind::Anywhere,
        (_, 1) => Rewind::ToCheckpoint,
        _ => Rewind::Never,
    };
    // The slots are taken out, so that after an error the caller reuses nothing from the KV cache.
    let mut cached = std::mem::take(&mut contents.0);
    if !layout.alloc(engine)? || cached.len() != slots {
        cached = vec![KvSlot::new(rewind); slots];
    }

    let mut waiting = (requests.iter().enumerate())
        .filter(|(_, request)| request.decoding.max_new_tokens > 0)
        .map(|(index, request)| Sequence {
            request: index,
            limit: request.limit(context),
            sampler: Sampler::new(&request.decoding.sampling, request.decoding.seed),
        });
    let mut active: Vec<Option<Sequence>> = (0..slots).map(|_| None).collect();
    let stop_tokens = tokenizer.stop_tokens();
    loop {
        engine.check_stop()?;
        let (mut batch, mut sampled_slots, mut longest) = (DecodeBatch::default(), Vec::new(), 0);
        for (slot, (running, kv)) in active.iter_mut().zip(&mut cached).enumerate() {
            if running.is_none() {
                *running = (waiting.next())
                    .inspect(|next| kv.replace(requests[next.request].prompt.clone()));
            }
            if running.is_none() {
                continue;
            }
            longest = longest.max(kv.sequence.input_ids.len());
            batch.push(engine, layout, slot, kv);
            if kv.is_prefilled() {
                batch.logit_rows.push(batch.tokens.len() as u32 - 1);
                sampled_slots.push(slot);
            }
        }
        let [tokens, image_tokens, rows] = batch.sizes();
        let [longest, sizes @ ..] = all_reduce_max(engine, [longest, tokens, image_tokens, rows])?;
        if longest == 0 {
            contents.0 = cached;
            return Ok(());
        } else if longest > layout.capacity {
            layout.capacity *= 2;
            layout.alloc(engine)?;
            cached.iter_mut().for_each(KvSlot::forget);
            continue;
        }

        // A model's vocabulary may be padded with ids that the tokenizer lacks, which must not be sampled.
        let logits = predict(engine, batch, sizes, layout)?;
        let logits = logits.narrow(1, 0, tokenizer.vocabulary().min(logits.dim(1)?))?;
        let logits = suppress(logits, tokenizer.suppressed_tokens())?;
        let chosen = sample_once(engine, || {
            let choose = |(row, &slot): (usize, &usize)| {
                let sequence = active[slot].as_mut().context("an idle slot has logits")?;
                sequence.sampler.sample(&logits.get(row)?)
            };
            sampled_slots.iter().enumerate().map(choose).collect()
        })?;
        for (slot, token) in sampled_slots.into_iter().zip(chosen) {
            let Some(sequence) = &mut active[slot] else {
                continue;
            };
            let tokens = &mut cached[slot].sequence.input_ids;
            let stops = stop_tokens.contains(&token);
            if !stops {
                emit(sequence.request, token)?;
                tokens.push(token);
            }
            if stops || tokens.len() == sequence.limit {
                active[slot] = None;
            }
        }
    }
}

/// Sets the logits of `tokens` to minus infinity, in every row.
fn suppress(logits: Tensor, tokens: &[u32]) -> Result<Tensor> {
    if tokens.is_empty() {
        return Ok(logits);
    }
    let mut bias = vec![0.0; logits.dim(1)?];
    for &token in tokens {
        if let Some(bias) = bias.get_mut(token as usize) {
            *bias = f32::NEG_INFINITY;
        }
    }
    Ok(logits.broadcast_add(&Tensor::new(bias, &Device::Cpu)?)?)
}

/// The logits that follow each of a sequence's tokens. The KV cache is overwritten.
pub fn logits(engine: &mut Engine, sequence: impl Into<Prompt>) -> Result<Tensor> {
    let sequence = sequence.into();
    check_prompt(engine, &sequence)?;
    let capacity = sequence.input_ids.len().next_power_of_two();
    let layout = SlotLayout {
        slots: 1,
        capacity,
        idle_tokens: 0,
    };
    layout.alloc(engine)?;
    let (mut kv, mut chunks) = (KvSlot::default(), Vec::new());
    kv.replace(sequence);
    while !kv.is_prefilled() {
        let mut batch = DecodeBatch::default();
        batch.push(engine, layout, 0, &mut kv);
        batch.logit_rows.extend(0..batch.tokens.len() as u32);
        let sizes = batch.sizes();
        chunks.push(predict(engine, batch, sizes, layout)?);
    }
    Ok(Tensor::cat(&chunks, 0)?)
}

/// Runs one forward pass that fills the KV cache, and returns the batch's rows of logits. The batch is
/// padded to at least the given [sizes](DecodeBatch::sizes), which are the same on every rank.
fn predict(
    engine: &mut Engine,
    batch: DecodeBatch,
    [tokens, image_tokens, rows]: [usize; 3],
    layout: SlotLayout,
) -> Result<Tensor> {
    let (mut state_slots, mut logit_rows, batch) =
        (batch.state_slots, batch.logit_rows, batch.tokens);
    let padding_row = layout.slots * layout.capacity;
    let (buckets, wanted) = (engine.model.buckets, logit_rows.len());
    let size = BatchShape::new(tokens, image_tokens).bucket_without_targets(&engine.model);
    let mut feeds = batch.finish(&engine.model.decoder, size, padding_row)?;
    let padding = [StateRow::Zeros, StateRow::Own].map(|row| layout.state_index(layout.slots, row));
    state_slots.resize(size.tokens, padding);
    let state_slots =
        Tensor::from_slice(state_slots.as_flattened(), (size.tokens, 2), &Device::Cpu)?;
    feeds.insert(feed::STATE_SLOTS, state_slots);
    logit_rows.resize(buckets.round(rows), 0);
    let program = engine.program(
        Task::Predict {
            rows: logit_rows.len(),
        },
        size,
    )?;
    feeds.insert(LOGIT_ROWS, Tensor::new(logit_rows, &Device::Cpu)?);
    let outputs = engine.run(program, &feeds)?;
    engine.backend.finish()?;
    let logits = outputs[0].to_device(&Device::Cpu)?.narrow(0, 0, wanted)?;
    let is_damaged = !logits.sum_all()?.to_scalar::<f32>()?.is_finite();
    if all_reduce_max(engine, [is_damaged.into()])? != [0] {
        // The program holds collectives, so every rank runs it again.
        let cause = engine.backend.run(program, &feeds, Probe::NonFinite).err();
        let cause = cause.unwrap_or_else(|| anyhow!("they overflowed"));
        return Err(cause.context("the model's logits are not finite, so its weights are damaged"));
    }
    Ok(logits)
}

fn check_prompt(engine: &Engine, prompt: &Prompt) -> Result<()> {
    let (config, ids) = (&engine.model.decoder.config, &prompt.input_ids);
    let (length, context, vocabulary) = (ids.len(), config.context, config.vocab_size);
    ensure!(
        length > 0,
        "the prompt is empty, and this model has no token to begin from"
    );
    ensure!(
        length <= context,
        "the prompt has {length} tokens, but the model's context is {context}: shorten it"
    );
    let (images, runs) = (&prompt.images, &prompt.bidirectional);
    let holds =
        |run: &Range<usize>, inner: &Range<usize>| run.start <= inner.start && inner.end <= run.end;
    ensure!(
        runs.iter().all(|run| holds(&(0..length), run))
            && runs.windows(2).all(|pair| pair[0].end <= pair[1].start)
            && (images.iter()).all(|image| holds(&(0..length), &image.tokens))
            && images.is_sorted_by(|one, next| one.tokens.end <= next.tokens.start),
        "a prompt's images and its `bidirectional` runs must each lie within it, in order"
    );
    let is_text = |at: &usize| !images.iter().any(|image| image.tokens.contains(at));
    let mut text = (0..length).filter(is_text).map(|at| &ids[at]);
    let placeholder = config.vision.as_ref().map(|vision| &vision.image_token);
    ensure!(
        !text.clone().any(|id| Some(id) == placeholder),
        "the prompt has an image's placeholder token, but no image for it"
    );
    let beyond = text.find(|&&id| id as usize >= vocabulary);
    ensure!(
        beyond.is_none(),
        "the prompt has the token {}, but the model's vocabulary has only {vocabulary}",
        beyond.unwrap_or(&0)
    );
    Ok(())
}
