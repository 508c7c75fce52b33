//! Moves sequences in and out of the KV cache: prefix reuse, and the rows and states that they take.

use std::{mem, ops::Range};

use super::{block_pool::BlockPool, sequence::Sequence, state_pool::StatePool};
use ft_models::nn::KvCache;

/// A checkpoint of the recurrent state is kept from this many tokens before a prompt's end. A chat
/// template may rewrite those, and the answer, once they are history.
const CHECKPOINT_MARGIN: usize = 16;
/// This many checkpoints are kept at least, and otherwise one for each running sequence.
const FEWEST_CHECKPOINTS: usize = 8;
/// A sequence is admitted only if each running one could still take this many blocks, so that it
/// is not preempted at once.
const SPARE_BLOCKS: usize = 2;

/// Whether a waiting sequence can start.
#[derive(PartialEq, Eq)]
pub enum Admission {
    Admitted,
    /// Its prefix's recurrent state is written by the pass being scheduled.
    NextPass,
    CacheIsFull,
}

/// The contents of the KV cache that the backend holds. They are valid until the weights change.
pub struct KvCacheManager {
    pub size: KvCache,
    retained: usize,
    blocks: BlockPool,
    /// `None` for a model without recurrent layers.
    states: Option<StatePool>,
    /// The number of admitted sequences.
    running: usize,
}

impl KvCacheManager {
    /// An empty cache, which will keep about `retained` rows of finished sequences.
    pub fn new(size: KvCache, retained: usize) -> Self {
        Self {
            size,
            retained,
            blocks: BlockPool::new(size.rows, retained),
            states: (size.states > 0).then(|| StatePool::new(size.states)),
            running: 0,
        }
    }

    /// Gives a sequence its longest cached prefix, if the rest of it fits too.
    pub fn admit(&mut self, sequence: &mut Sequence) -> Admission {
        let keys = &sequence.keys[..sequence.needed()];
        let needed = self.blocks.blocks_needed(&sequence.table, keys);
        if needed + SPARE_BLOCKS * self.running > self.blocks.available() {
            if self.running > 0 {
                return Admission::CacheIsFull;
            }
            // Its cached prefix runs through blocks that are mostly empty, and it fits without them.
            *self = Self::new(self.size, self.retained);
        }
        let shared = self.blocks.cached_prefix(&keys[..sequence.reusable()]);
        let mut reused = shared;
        if let Some(states) = &mut self.states {
            let (length, state) = states.find(&keys[..shared]).unzip();
            if state.as_ref().is_some_and(|state| states.is_pending(state)) {
                return Admission::NextPass;
            }
            (reused, sequence.state) = (length.unwrap_or(0), state);
            // Where two prompts part, as after a system message, a third is likely to part too.
            let before_end = sequence.reusable().saturating_sub(CHECKPOINT_MARGIN);
            sequence.checkpoints = vec![shared.min(before_end), before_end];
            (sequence.checkpoints).retain(|&at| at >= reused + CHECKPOINT_MARGIN);
        }
        for &key in &keys[..reused] {
            self.blocks.append(&mut sequence.table, key);
        }
        if !mem::replace(&mut sequence.has_started, true) {
            sequence.unreported.cached_tokens = reused;
        }
        self.running += 1;
        Admission::Admitted
    }

    pub fn fits(&self, sequence: &Sequence, chunk: Range<usize>) -> bool {
        let keys = &sequence.keys[chunk];
        self.blocks.blocks_needed(&sequence.table, keys) <= self.blocks.available()
    }

    /// Allocates for a sequence's next chunk, which must [fit](Self::fits). Returns the row that each
    /// token is written to, and the recurrent states before and after the chunk.
    pub fn extend(&mut self, sequence: &mut Sequence, chunk: Range<usize>) -> (Vec<u32>, [u32; 2]) {
        let keys = sequence.keys[chunk.clone()].iter();
        let rows = Vec::from_iter(keys.map(|&key| self.blocks.append(&mut sequence.table, key)));
        let states = (self.states.as_mut()).map(|states| states.advance(&mut sequence.state));
        let is_passed = |&at: &usize| chunk.start < at && at <= chunk.end;
        if sequence.checkpoints.iter().any(is_passed) {
            self.checkpoint(sequence);
        }
        (rows, states.unwrap_or_default())
    }

    /// Takes an admitted sequence out. Its tokens stay cached for as long as there is room.
    pub fn release(&mut self, sequence: &mut Sequence) {
        self.checkpoint(sequence);
        sequence.state = None;
        self.blocks.release(mem::take(&mut sequence.table));
        self.running -= 1;
    }

    /// Says that the scheduled pass has run.
    pub fn end_pass(&mut self) {
        self.states.iter_mut().for_each(StatePool::end_pass);
    }

    fn checkpoint(&mut self, sequence: &Sequence) {
        if let Some((states, state)) = self.states.as_mut().zip(sequence.state.clone()) {
            let most = self.running.max(FEWEST_CHECKPOINTS);
            states.checkpoint(&sequence.keys[..sequence.cached()], state, most);
        }
    }
}
