//! The bookkeeping for recurrent layers' states.
//!
//! A recurrent state cannot be rewound, so a prefix is reused only from a checkpoint: a state that
//! was kept as it stood after exactly those tokens.

use std::{collections::VecDeque, sync::Arc};

use super::block_pool::TokenKey;

/// The row of the state cache that padding is written to.
pub const SCRATCH_STATE: u32 = 0;

/// A row of the state cache, which is in use while a clone of this exists.
#[derive(Clone)]
pub struct StateRow(Arc<u32>);

impl StateRow {
    pub fn index(&self) -> u32 {
        *self.0
    }

    /// The number of clones outside the pool's own list.
    fn holders(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

struct Checkpoint {
    keys: Vec<TokenKey>,
    state: StateRow,
}

pub struct StatePool {
    rows: Vec<StateRow>,
    /// Least recently used first.
    checkpoints: VecDeque<Checkpoint>,
    /// The rows that the pass being scheduled reads, which it must not also write.
    read: Vec<StateRow>,
    /// The rows that the pass being scheduled writes, which no other sequence in it may read.
    written: Vec<u32>,
}

impl StatePool {
    /// A pool for a cache of this many states. A running sequence holds at most two at a time.
    pub fn new(states: usize) -> Self {
        let rows = (SCRATCH_STATE + 1..states as u32).map(|row| StateRow(row.into()));
        Self {
            rows: rows.collect(),
            checkpoints: VecDeque::new(),
            read: Vec::new(),
            written: Vec::new(),
        }
    }

    /// The longest checkpoint of a prefix of these tokens, and its length.
    pub fn find(&mut self, keys: &[TokenKey]) -> Option<(usize, StateRow)> {
        let checkpoints = self.checkpoints.iter().enumerate();
        let matching = checkpoints.filter(|(_, it)| keys.starts_with(&it.keys));
        let (index, _) = matching.max_by_key(|(_, it)| it.keys.len())?;
        let checkpoint = self.checkpoints.remove(index)?;
        let found = (checkpoint.keys.len(), checkpoint.state.clone());
        self.checkpoints.push_back(checkpoint);
        Some(found)
    }

    /// Whether the pass being scheduled has yet to write this state.
    pub fn is_pending(&self, state: &StateRow) -> bool {
        self.written.contains(&state.index())
    }

    /// Schedules a sequence's next tokens, which go on from `state` or from zeros. Returns the rows
    /// that they read and write: the same one, unless it is shared.
    pub fn advance(&mut self, state: &mut Option<StateRow>) -> [u32; 2] {
        let source = state.as_ref().map_or(u32::MAX, StateRow::index);
        self.read.extend(state.take_if(|it| it.holders() > 1));
        let target = state.get_or_insert_with(|| self.allocate()).index();
        self.written.push(target);
        [source, target]
    }

    /// Keeps `state` as the checkpoint after `keys`, and at most `most` checkpoints in all.
    pub fn checkpoint(&mut self, keys: &[TokenKey], state: StateRow, most: usize) {
        if self.checkpoints.iter().all(|it| it.keys != keys) {
            let keys = keys.to_vec();
            self.checkpoints.push_back(Checkpoint { keys, state });
        }
        (self.checkpoints).drain(..self.checkpoints.len().saturating_sub(most));
    }

    pub fn end_pass(&mut self) {
        self.read.clear();
        self.written.clear();
    }

    /// The lowest free row, so that memory that is committed lazily stays untouched.
    fn allocate(&mut self) -> StateRow {
        loop {
            if let Some(free) = self.rows.iter().find(|row| row.holders() == 0) {
                return free.clone();
            }
            let evicted = self.checkpoints.pop_front();
            evicted.expect("there are two rows for each running sequence");
        }
    }
}
