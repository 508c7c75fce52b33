//! The permutations of `torch.randperm` on a CPU generator, with which TRL's `RepeatSampler` orders
//! prompts. With the same seed, a run then sees the prompts that TRL's does at every step.

const WORDS: usize = 624;

/// The order of the rows in each epoch. It is quickest when the epochs are asked for in order.
pub struct EpochOrders {
    rows: u32,
    seed: u32,
    generator: MersenneTwister,
    /// How many permutations `generator` has drawn. `order` is the last of them.
    drawn: u64,
    order: Vec<u32>,
}

impl EpochOrders {
    /// PyTorch's generator reads only the low 32 bits of its seed.
    pub fn new(rows: u32, seed: u64) -> Self {
        Self {
            rows,
            seed: seed as u32,
            generator: MersenneTwister::new(seed as u32),
            drawn: 0,
            order: Vec::new(),
        }
    }

    pub fn of(&mut self, epoch: u64) -> &[u32] {
        if self.drawn > epoch + 1 {
            *self = Self::new(self.rows, self.seed.into());
        }
        while self.drawn <= epoch {
            self.order = Vec::from_iter(0..self.rows);
            for at in 0..self.rows.saturating_sub(1) {
                let other = at + self.generator.draw() % (self.rows - at);
                self.order.swap(at as usize, other as usize);
            }
            self.drawn += 1;
        }
        &self.order
    }
}

/// MT19937, with its state as a ring in which each draw replaces one word.
struct MersenneTwister {
    words: [u32; WORDS],
    next: usize,
}

impl MersenneTwister {
    fn new(seed: u32) -> Self {
        let mut words = [seed; WORDS];
        for at in 1..WORDS {
            let before = words[at - 1] ^ words[at - 1] >> 30;
            words[at] = before.wrapping_mul(1_812_433_253).wrapping_add(at as u32);
        }
        Self { words, next: 0 }
    }

    fn draw(&mut self) -> u32 {
        let ahead = |distance: usize| self.words[(self.next + distance) % WORDS];
        let joined = ahead(0) & 0x8000_0000 | ahead(1) & 0x7fff_ffff;
        let mut word = ahead(397) ^ joined >> 1 ^ ((joined & 1) * 0x9908_b0df);
        self.words[self.next] = word;
        self.next = (self.next + 1) % WORDS;
        word ^= word >> 11;
        word ^= word << 7 & 0x9d2c_5680;
        word ^= word << 15 & 0xefc6_0000;
        word ^ word >> 18
    }
}
