//! The choices in the lowering that depend on the XLA platform.

/// The tile sizes and capabilities of an XLA platform.
#[derive(Clone, Copy, Debug)]
pub struct XlaTarget {
    /// The most queries, and keys, in one tile of attention, and the most tokens in one iteration of the
    /// gated delta rule.
    pub attention_block: usize,
    /// The most logits that linear cross-entropy holds at once.
    pub most_logits: usize,
    /// The fewest tokens whose matmul takes longer than adding its result to an f32 gradient in memory.
    pub rows_per_gradient: usize,
    /// Whether each collective must depend on the one before it. XLA's CPU runtime may otherwise start one
    /// while an earlier loop still runs its own, and then devices meet in different orders and hang.
    pub chains_collectives: bool,
    /// Whether the device has its own memory, from which XLA can offload to the host's.
    pub has_host_memory: bool,
}

impl XlaTarget {
    /// The choices for a platform, by its PJRT name.
    pub fn of(platform: &str) -> Self {
        match platform {
            // On the CPU, a tile of attention scores should fit in one core's cache.
            "cpu" => Self {
                attention_block: 128,
                most_logits: 1 << 25,
                rows_per_gradient: 64,
                chains_collectives: true,
                has_host_memory: false,
            },
            _ => Self {
                attention_block: 512,
                most_logits: 1 << 27,
                rows_per_gradient: 1024,
                chains_collectives: false,
                has_host_memory: ["tpu", "cuda", "rocm"].contains(&platform),
            },
        }
    }
}
