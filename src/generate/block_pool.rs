//! The paged KV cache's bookkeeping: which rows hold which tokens, for sequences to share.
//!
//! Rows are allocated in blocks, and the blocks form a prefix tree, as in SGLang's radix cache. A
//! sequence lists its rows token by token, so it can leave a shared block at any row and go on in a
//! block of its own. Prefixes are therefore shared to the token, and nothing is copied.

use std::collections::{BTreeMap, HashMap};

use crate::engine::BLOCK_ROWS;

/// Identifies a token's keys and values among those of all tokens that have the same prefix.
pub type TokenKey = u128;

/// The row that padding is written to. Its block is the tree's root, and holds no token.
pub const SCRATCH_ROW: u32 = 0;

/// A row, and the key of a token that follows it.
type Edge = (u32, TokenKey);

#[derive(Default)]
struct Block {
    /// The keys of the tokens in the block's leading rows.
    keys: Vec<TokenKey>,
    /// The edge that leads to the block's first row.
    edge: Edge,
    /// The number of sequences that have a row in the block.
    users: usize,
    /// The block's entry in [`BlockPool::idle`], if it has no user.
    idle_since: u64,
}

/// The rows of one sequence's tokens, in order.
#[derive(Default)]
pub struct RowTable(Vec<u32>);

impl RowTable {
    pub fn rows(&self) -> &[u32] {
        &self.0
    }

    fn last(&self) -> u32 {
        self.0.last().copied().unwrap_or(SCRATCH_ROW)
    }
}

pub struct BlockPool {
    /// The blocks that have been used so far.
    blocks: Vec<Block>,
    capacity: usize,
    children: HashMap<Edge, usize>,
    /// The blocks without users, least recently used first. A sequence releases its last block
    /// first, so a block is never evicted before its children.
    idle: BTreeMap<u64, usize>,
    /// With this many idle blocks, one is evicted rather than a new one used.
    most_idle: usize,
    clock: u64,
}

impl BlockPool {
    /// A pool for a cache of `rows`, which keeps about `retained` rows that no sequence uses.
    pub fn new(rows: usize, retained: usize) -> Self {
        Self {
            blocks: vec![Block::default()],
            capacity: rows / BLOCK_ROWS,
            children: HashMap::new(),
            idle: BTreeMap::new(),
            most_idle: retained.div_ceil(BLOCK_ROWS).max(1),
            clock: 0,
        }
    }

    /// The number of blocks that no sequence uses.
    pub fn available(&self) -> usize {
        self.capacity.saturating_sub(self.blocks.len()) + self.idle.len()
    }

    /// The length of the longest cached prefix of these tokens.
    pub fn cached_prefix(&self, keys: &[TokenKey]) -> usize {
        self.walk(SCRATCH_ROW, keys).count()
    }

    /// The number of [available](Self::available) blocks that appending these tokens would take.
    pub fn blocks_needed(&self, table: &RowTable, keys: &[TokenKey]) -> usize {
        let (mut last, mut missing, mut revived) = (table.last(), keys.len(), 0);
        for row in self.walk(last, keys) {
            revived += usize::from(starts_block(row) && self.block(row).users == 0);
            (last, missing) = (row, missing - 1);
        }
        revived + (missing.saturating_sub(self.room_after(last))).div_ceil(BLOCK_ROWS)
    }

    /// Gives a sequence's next token a row, and returns where to write its keys and values. That is
    /// the scratch row if they are cached already. Enough blocks must be available.
    pub fn append(&mut self, table: &mut RowTable, key: TokenKey) -> u32 {
        let last = table.last();
        let cached = self.next(last, key);
        let row = cached.unwrap_or_else(|| match self.room_after(last) {
            0 => self.allocate((last, key)),
            _ => last + 1,
        });
        let block = &mut self.blocks[row as usize / BLOCK_ROWS];
        if starts_block(row) {
            block.users += 1;
            self.idle.remove(&block.idle_since);
        }
        table.0.push(row);
        if cached.is_some() {
            return SCRATCH_ROW;
        }
        block.keys.push(key);
        row
    }

    /// Ends a sequence's use of its rows. They stay cached until their blocks are evicted.
    pub fn release(&mut self, table: RowTable) {
        for row in table.0.into_iter().rev().filter(|&row| starts_block(row)) {
            let index = row as usize / BLOCK_ROWS;
            let block = &mut self.blocks[index];
            block.users -= 1;
            if block.users == 0 {
                self.clock += 1;
                block.idle_since = self.clock;
                self.idle.insert(self.clock, index);
            }
        }
    }

    fn block(&self, row: u32) -> &Block {
        &self.blocks[row as usize / BLOCK_ROWS]
    }

    /// The free rows that directly follow `row` in its block.
    fn room_after(&self, row: u32) -> usize {
        let used = row as usize % BLOCK_ROWS + 1;
        match self.block(row).keys.len() == used {
            true => BLOCK_ROWS - used,
            false => 0,
        }
    }

    /// The row that holds this token after `row`, if any does.
    fn next(&self, row: u32, key: TokenKey) -> Option<u32> {
        match self.block(row).keys.get(row as usize % BLOCK_ROWS + 1) {
            Some(&next) if next == key => Some(row + 1),
            _ => (self.children.get(&(row, key))).map(|block| (block * BLOCK_ROWS) as u32),
        }
    }

    /// The rows of as many of these tokens as are cached after `row`.
    fn walk(&self, row: u32, keys: &[TokenKey]) -> impl Iterator<Item = u32> {
        keys.iter().scan(row, |row, &key| {
            *row = self.next(*row, key)?;
            Some(*row)
        })
    }

    /// Puts an empty block at the end of `edge`, and returns its first row.
    fn allocate(&mut self, edge: Edge) -> u32 {
        let index = if self.blocks.len() < self.capacity && self.idle.len() < self.most_idle {
            self.blocks.push(Block::default());
            self.blocks.len() - 1
        } else {
            let (_, index) = self.idle.pop_first().expect("a block is available");
            self.children.remove(&self.blocks[index].edge);
            index
        };
        self.blocks[index].keys.clear();
        self.blocks[index].edge = edge;
        self.children.insert(edge, index);
        (index * BLOCK_ROWS) as u32
    }
}

fn starts_block(row: u32) -> bool {
    (row as usize).is_multiple_of(BLOCK_ROWS)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn fill(pool: &mut BlockPool, keys: &[TokenKey]) -> (RowTable, usize) {
        let mut table = RowTable::default();
        let writes = keys.iter().map(|&key| pool.append(&mut table, key));
        let written = writes.filter(|&row| row != SCRATCH_ROW).count();
        (table, written)
    }

    #[test]
    fn a_row_always_holds_the_prefix_that_its_sequence_expects() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for (rows, retained) in [(400, 400), (4000, 100)] {
            let mut pool = BlockPool::new(rows, retained);
            // Each row of this cache holds the whole prefix that ends with its token.
            let mut cache = vec![Vec::new(); rows];
            let mut sequences = Vec::from_iter((0..6).map(|_| (RowTable::default(), Vec::new())));
            for _ in 0..20_000 {
                let (table, keys) = &mut sequences[random.random_range(0..6)];
                let count = random.random_range(1..25);
                let new = Vec::from_iter((0..count).map(|_| random.random_bool(0.05).into()));
                let (needed, available) = (pool.blocks_needed(table, &new), pool.available());
                if needed > available || random.random_bool(0.15) {
                    pool.release(std::mem::take(table));
                    keys.clear();
                    continue;
                }
                for key in new {
                    keys.push(key);
                    cache[pool.append(table, key) as usize].clone_from(keys);
                }
                assert_eq!(available - pool.available(), needed);
                for (table, keys) in &sequences {
                    assert_eq!(pool.cached_prefix(keys), keys.len());
                    for (index, &row) in table.rows().iter().enumerate() {
                        assert_eq!(cache[row as usize], keys[..=index]);
                    }
                }
            }
            sequences.into_iter().for_each(|it| pool.release(it.0));
            assert_eq!(pool.available(), rows / BLOCK_ROWS - 1);
        }
    }

    #[test]
    fn a_prefix_is_shared_to_the_token() {
        let mut pool = BlockPool::new(1024, 1024);
        let (first, _) = fill(&mut pool, &Vec::from_iter(0..40));
        let (second, written) = fill(&mut pool, &Vec::from_iter((0..21).chain(100..105)));
        assert_eq!((&first.rows()[..21], written), (&second.rows()[..21], 5));
    }

    #[test]
    fn finished_sequences_keep_no_more_rows_than_are_retained() {
        let mut pool = BlockPool::new(1 << 20, 256);
        for first in 0..1000 {
            let (table, _) = fill(&mut pool, &Vec::from_iter(first..first + 64));
            assert!(table.rows().iter().all(|&row| row < 256 + 128));
            pool.release(table);
        }
        assert_eq!(pool.cached_prefix(&Vec::from_iter(998..998 + 64)), 64);
    }
}
