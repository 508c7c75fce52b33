//! How much memory the KV cache may take, and how many tokens and sequences that holds.

use crate::{config::Settings, load::Model};
use ft_graph::Shape;
use ft_models::nn::KvCache;
use ft_runtime::backend::Backend;

/// The KV cache's rows are allocated this many at a time.
pub const BLOCK_ROWS: usize = 16;
/// The default `max_num_seqs`. A CPU's matmuls gain nothing from more rows.
const CPU_SEQUENCES: usize = 256;
const ACCELERATOR_SEQUENCES: usize = 1024;
/// A pass has a token for each sequence, so more than this would only take memory.
const MAX_SEQUENCES: usize = 8192;

/// How many held-out rows each rank evaluates at a time. With images they are fewer, so that their
/// pixels take little memory.
pub fn held_out_rows_at_once(has_images: bool) -> usize {
    if has_images { 32 } else { 256 }
}

/// The limits of generation on one device.
#[derive(Clone, Copy, Debug)]
pub struct KvBudget {
    pub bytes: usize,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// Whether the cache takes the memory of a training step's activations, which are not needed meanwhile.
    pub shares_workspace: bool,
}

impl Default for KvBudget {
    fn default() -> Self {
        Self {
            bytes: 1 << 30,
            sequences: CPU_SEQUENCES,
            shares_workspace: false,
        }
    }
}

impl KvBudget {
    /// The budget on a device that has `free` bytes beside the model. The rest of them is left for
    /// activations, and on a host for other processes too.
    pub fn of_free(settings: &Settings, backend: &dyn Backend, free: usize) -> Self {
        let (bytes, sequences) = match backend.accelerator() {
            Some(_) => (free / 4 * 3, ACCELERATOR_SEQUENCES),
            None => (free / 2, CPU_SEQUENCES),
        };
        Self {
            bytes: (settings.kv_cache_size).map_or(bytes, |size| free.min(size.0 as usize)),
            sequences: (settings.max_num_seqs.unwrap_or(sequences)).min(MAX_SEQUENCES),
            shares_workspace: false,
        }
    }
}

/// The tensors of a cache on one rank.
pub(super) fn kv_cache_state(model: &Model, size: KvCache) -> Vec<(String, Shape)> {
    let tensors = (model.decoder).kv_cache_state(size, model.precision.compute, model.mesh);
    Vec::from_iter(tensors.map(|(name, sharding)| (name, sharding.local())))
}

/// What a model's cache takes on one rank.
#[derive(Clone, Copy)]
pub struct KvCost {
    /// The bytes of a token's keys and values.
    per_row: usize,
    /// The bytes of a sequence's recurrent state, which is zero for a model that has none.
    per_state: usize,
    /// Kernels index a tensor with 32-bit integers, which limits its rows.
    most_rows: usize,
    context: usize,
}

impl KvCost {
    pub fn of(model: &Model) -> Self {
        let shapes = |rows, states| {
            let tensors = kv_cache_state(model, KvCache { rows, states });
            tensors.into_iter().map(|(_, shape)| shape)
        };
        let widest = shapes(1, 0).map(|it| it.elements()).fold(256, usize::max);
        Self {
            per_row: shapes(1, 0).map(|it| it.bytes()).sum::<usize>().max(1),
            per_state: shapes(0, 1).map(|it| it.bytes()).sum(),
            most_rows: i32::MAX as usize / widest,
            context: model.decoder.config.context,
        }
    }

    /// The recurrent states for this many running sequences: a source and a target for each, one
    /// for padding, and a checkpoint.
    pub fn states(sequences: usize) -> usize {
        2 * sequences + 2
    }

    /// The bytes in which this many sequences of `length` tokens run at once.
    pub fn bytes(self, sequences: usize, length: usize) -> usize {
        (self.rows(sequences, length).saturating_mul(self.per_row))
            .saturating_add(Self::states(sequences).saturating_mul(self.per_state))
    }

    /// The largest cache within a budget, and the number of sequences that it can run at once. Whatever
    /// the budget, it holds one sequence of `longest` tokens.
    pub fn capacity(self, budget: KvBudget, longest: usize) -> (KvCache, usize) {
        let fewest_rows = self.rows(1, longest);
        // Recurrent states take at most half of the budget.
        let for_states = budget.bytes.saturating_sub(fewest_rows * self.per_row);
        let affordable = (for_states.min(budget.bytes / 2).checked_div(self.per_state))
            .map_or(usize::MAX, |states| states.saturating_sub(2) / 2);
        let sequences = budget.sequences.min(affordable).max(1);
        let states = usize::from(self.per_state > 0) * Self::states(sequences);
        let rows = (budget.bytes.saturating_sub(states * self.per_state) / self.per_row)
            .min(self.rows(sequences, self.context))
            .min(self.most_rows);
        let rows = fewest_rows.max(rows / BLOCK_ROWS * BLOCK_ROWS);
        (KvCache { rows, states }, sequences)
    }

    /// The rows for sequences that share nothing, with two spare blocks for each and one for padding.
    fn rows(self, sequences: usize, length: usize) -> usize {
        let blocks = length.min(self.context).div_ceil(BLOCK_ROWS) + 2;
        (sequences.saturating_mul(blocks).saturating_add(1)).saturating_mul(BLOCK_ROWS)
    }
}
