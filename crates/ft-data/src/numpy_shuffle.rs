//! The permutation of `numpy.random.default_rng(seed)`, with which TRL shuffles KTO's rows. The order
//! decides which completions make the KL estimate, so another shuffle would give another loss.

/// The multiplier of the 128-bit PCG generator.
const PCG_MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;

/// Reorders `items` as `Generator.shuffle` does. There must be fewer than 2³² of them.
pub fn shuffle<T>(items: &mut [T], seed: u64) {
    let mut draws = pcg64(seed).flat_map(|bits| [bits as u32, (bits >> 32) as u32]);
    for last in (1..items.len()).rev() {
        let mask = (last + 1).next_power_of_two() - 1;
        let mut masked = draws.by_ref().map(|bits| bits as usize & mask);
        items.swap(last, masked.find(|&it| it <= last).unwrap_or(last));
    }
}

/// The endless output of PCG XSL RR 128/64.
fn pcg64(seed: u64) -> impl Iterator<Item = u64> {
    let words = seed_sequence(seed).map(u128::from);
    let [start, stream] = [0, 4]
        .map(|at| words[at + 1] << 96 | words[at] << 64 | words[at + 3] << 32 | words[at + 2]);
    let increment = stream << 1 | 1;
    let step = move |state: u128| state.wrapping_mul(PCG_MULTIPLIER).wrapping_add(increment);
    let mut state = step(increment.wrapping_add(start));
    std::iter::repeat_with(move || {
        state = step(state);
        ((state >> 64) as u64 ^ state as u64).rotate_right((state >> 122) as u32)
    })
}

/// The eight words that NumPy's `SeedSequence` expands a seed to.
fn seed_sequence(seed: u64) -> [u32; 8] {
    let fold = |word: u32| word ^ word >> 16;
    let hasher = |mut constant: u32, multiplier: u32| {
        move |word: u32| {
            let mixed = word ^ constant;
            constant = constant.wrapping_mul(multiplier);
            fold(mixed.wrapping_mul(constant))
        }
    };
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed as u32, (seed >> 32) as u32, 0, 0].map(&mut hash);
    for from in 0..4 {
        for to in (0..4).filter(|&to| to != from) {
            let other = hash(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(other));
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|at| hash(pool[at % 4]))
}
