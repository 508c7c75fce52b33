//! Continuous batching: chooses the tokens of each forward pass.
//!
//! Requests start in the order that they came. A pass takes one token from each sequence that is
//! decoding, and fills up with prefill chunks. When the KV cache is full, the newest sequence is
//! preempted, and later prefilled again from whatever is still cached of it.

use std::{collections::VecDeque, mem, ops::Range};

use super::{
    kv_cache::{Admission, KvCacheManager},
    request::{Progress, RequestId},
    sequence::Sequence,
};
use ft_models::DecoderConfig;

/// The sequences in a pass may together attend to this many times the cache's rows. Shared prefixes
/// count for each sequence, so without a limit the table of rows could outgrow the cache itself.
const MAX_SHARING: usize = 4;

/// A pass may have this many image patches for each token of its budget. They take more memory than
/// the image tokens that they become.
const PATCHES_PER_TOKEN: usize = 2;

/// Some consecutive tokens of a running sequence.
pub struct Chunk {
    /// The index in [`Scheduler::running`].
    pub sequence: usize,
    pub tokens: Range<usize>,
    /// The row of the KV cache that each token is written to.
    pub rows: Vec<u32>,
    /// The recurrent states before and after the chunk.
    pub states: [u32; 2],
}

/// A pass that is being scheduled.
#[derive(Default)]
struct Batch {
    chunks: Vec<Chunk>,
    tokens: usize,
    /// The number of image tokens that may still be added.
    image_room: usize,
    /// Whether a prefill had to stop short, so that no other may start.
    is_full: bool,
}

pub struct Scheduler {
    pub cache: KvCacheManager,
    /// Oldest first.
    pub running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// The waiting sequence that did not fit in the cache. No other model's may overtake it.
    blocked: Option<RequestId>,
    /// The most sequences that run at once.
    pub max_running: usize,
    /// The most tokens in a pass, but for an image or a bidirectional span that is longer.
    pub max_tokens: usize,
    /// Sequences that ended without a pass.
    finished: Vec<Sequence>,
}

impl Scheduler {
    pub fn new(cache: KvCacheManager, max_running: usize, max_tokens: usize) -> Self {
        Self {
            cache,
            running: Vec::new(),
            waiting: VecDeque::new(),
            blocked: None,
            max_running,
            max_tokens,
            finished: Vec::new(),
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        match sequence.unreported.finish {
            Some(_) => self.finished.push(sequence),
            None => self.waiting.push_back(sequence),
        }
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.blocked.take_if(|blocked| *blocked == id);
        self.finished.retain(|it| it.id != id);
        if let Some(index) = self.running.iter().position(|it| it.id == id) {
            self.cache.release(&mut self.running.remove(index));
        } else {
            self.waiting.retain(|it| it.id != id);
        }
    }

    /// The unfinished sequences, in the order that they will run.
    pub fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().chain(&self.waiting)
    }

    /// Fails each running sequence for which `reason` gives one.
    pub fn fail(&mut self, reason: impl Fn(&Sequence) -> Option<String>) {
        for sequence in self.running.iter_mut().filter(|it| !it.has_ended()) {
            sequence.failure = reason(sequence);
        }
    }

    /// Moves to a new, empty cache.
    pub fn replace_cache(&mut self, cache: KvCacheManager) {
        (0..self.running.len())
            .rev()
            .for_each(|index| self.preempt(index));
        self.cache = cache;
    }

    /// Chooses the next pass of one model, and counts its tokens as cached.
    pub fn schedule(&mut self, model: usize, config: &DecoderConfig) -> Vec<Chunk> {
        // LongRoPE turns all keys by other factors once a sequence passes the original context.
        for index in (0..self.running.len()).rev() {
            let sequence = &self.running[index];
            if sequence.position_offset != config.position_offset(sequence.len()) {
                self.preempt(index);
            }
        }
        let patches = (config.vision.as_ref()).map_or(1, |vision| vision.patches_per_token());
        let mut batch = Batch {
            image_room: PATCHES_PER_TOKEN * self.max_tokens / patches,
            ..Batch::default()
        };
        let mut index = 0;
        while index < self.running.len() {
            if self.running[index].model == model {
                self.add_chunk(&mut batch, index);
            }
            index += 1;
        }
        let mut keys: usize = self.running.iter().map(Sequence::len).sum();
        while !batch.is_full
            && batch.tokens < self.max_tokens
            && keys <= MAX_SHARING * self.cache.size.rows
            && let Some(sequence) = self.admit(model, config)
        {
            keys += sequence.len();
            self.running.push(sequence);
            self.add_chunk(&mut batch, self.running.len() - 1);
        }
        batch.chunks
    }

    /// Returns what each sequence has produced since the last call, and drops the finished ones.
    pub fn report(&mut self) -> Vec<Progress> {
        self.cache.end_pass();
        let mut finished = Vec::from_iter(self.running.extract_if(.., |it| it.has_ended()));
        finished.iter_mut().for_each(|it| self.cache.release(it));
        finished.append(&mut self.finished);
        let has_news = |it: &&mut Sequence| {
            let news = &it.unreported;
            it.has_ended() || !news.tokens.is_empty() || !news.prompt_logprobs.is_empty()
        };
        let sequences = finished.iter_mut().chain(&mut self.running);
        (sequences.filter(has_news))
            .map(|it| {
                let part = mem::take(&mut it.unreported);
                (it.id, it.failure.take().map_or(Ok(part), Err))
            })
            .collect()
    }

    /// Takes the model's first waiting sequence, if it can start now.
    fn admit(&mut self, model: usize, config: &DecoderConfig) -> Option<Sequence> {
        let index = self.waiting.iter().position(|it| it.model == model)?;
        let is_blocked = |it: &Sequence| Some(it.id) == self.blocked;
        if self.running.len() >= self.max_running || self.waiting.range(..index).any(is_blocked) {
            return None;
        }
        let sequence = &mut self.waiting[index];
        sequence.key_tokens(config.position_offset(sequence.len()));
        match self.cache.admit(sequence) {
            Admission::Admitted => return self.waiting.remove(index),
            Admission::CacheIsFull => self.blocked = Some(sequence.id),
            Admission::NextPass => {}
        }
        None
    }

    /// Adds a running sequence's next tokens to the pass. Newer sequences make room for them, and if
    /// that is not enough the sequence is preempted itself.
    fn add_chunk(&mut self, batch: &mut Batch, index: usize) {
        let is_first_prefill = batch.tokens == batch.chunks.len();
        let room = self.max_tokens.saturating_sub(batch.tokens).max(1);
        let tokens = self.running[index].next_chunk(room, batch.image_room, is_first_prefill);
        batch.is_full |= tokens.is_empty();
        if tokens.is_empty() {
            return;
        }
        while !self.cache.fits(&self.running[index], tokens.clone()) {
            batch.is_full = true;
            self.preempt(self.running.len() - 1);
            if index == self.running.len() {
                return;
            }
        }
        let (rows, states) = self.cache.extend(&mut self.running[index], tokens.clone());
        let images = self.running[index].images_in(tokens.clone());
        batch.image_room = (batch.image_room).saturating_sub(images.map(Range::len).sum());
        batch.tokens += tokens.len();
        batch.chunks.push(Chunk {
            sequence: index,
            tokens,
            rows,
            states,
        });
    }

    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        self.cache.release(&mut sequence);
        self.waiting.push_front(sequence);
    }
}
