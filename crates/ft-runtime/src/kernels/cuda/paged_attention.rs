//! Launches of the kernels that attend over a paged KV cache. They all read the cache in place.
//!
//! Which queries are prefill and which are decode steps is data, so each launch covers them all, and
//! a block leaves at once if its queries belong to the other kernel.

use candle_core::DType;

use super::{
    KernelModule, Steps, View,
    attention::{Attention, BLOCKS_PER_MULTIPROCESSOR, Paging, by_row, prepare_mask},
    step::THREADS,
    tiling::{Tiling, WIDE_BYTES},
};
use ft_graph::ops::PagedAttention;

/// A query runs on tensor cores if the one this far before or after it is of the same sequence.
const PREFILL_REACH: usize = 8;
/// The most blocks among which one query's keys are split, and the fewest keys that are worth a block.
const MAX_SPLITS: usize = 16;
const MIN_SPLIT_KEYS: usize = 256;

/// Appends the op, given its inputs in order.
pub fn forward(steps: &mut Steps, PagedAttention(op): PagedAttention, x: [View; 5], out: View) {
    let [q, k, v, spans, key_rows] = x;
    let (queries, heads) = (q.rows, q.columns / op.head_dim);
    let kv_heads = k.columns / op.head_dim;
    // This is `BLOCK_HEADS` of `attention_rows.cu`.
    let block_heads = 4 / op.head_dim.div_ceil(256);
    let head_blocks = kv_heads * (heads / kv_heads).div_ceil(block_heads);
    // With few sequences, whole queries would leave most of the GPU idle (flash-decoding).
    let wanted = BLOCKS_PER_MULTIPROCESSOR * steps.chip.multiprocessors;
    let splits = (wanted / (queries * head_blocks))
        .min(key_rows.elements() / MIN_SPLIT_KEYS)
        .clamp(1, MAX_SPLITS);
    let lse = steps.scratch(DType::F32, queries * splits, heads);
    let attention = Attention {
        op,
        q,
        k,
        v,
        spans,
        out,
        lse,
    };
    let aligned_bf16 = attention.is_aligned_bf16(None);
    let has_tiles = aligned_bf16 && queries > PREFILL_REACH;
    let paging = Paging {
        key_rows,
        splits,
        prefill_reach: if has_tiles { PREFILL_REACH } else { 0 },
    };
    let terms = (splits > 1).then(|| steps.scratch(DType::F32, queries * splits, q.columns));
    let arguments = prepare_mask(steps, attention, None, terms, Some(paging));

    // A tile also writes rows for the decode steps among its queries, so it must run first.
    let tiles = match Tiling::new(steps.chip, op.head_dim) {
        Some(tiling) => (
            (KernelModule::AttentionTiles(tiling), "attn_paged_fwd"),
            [heads, queries.div_ceil(128)],
            tiling.bytes(128),
        ),
        None => (
            (KernelModule::AttentionWide, "attn_wide_paged_fwd"),
            [heads, queries.div_ceil(64)],
            WIDE_BYTES,
        ),
    };
    let rows = by_row(op, aligned_bf16);
    let launches = [
        has_tiles.then_some(tiles),
        Some(((rows, "attn_decode"), [queries * splits, head_blocks], 0)),
        terms.map(|_| ((rows, "attn_merge_splits"), [queries, heads], 0)),
    ];
    for (kernel, grid, bytes) in launches.into_iter().flatten() {
        steps.launch_with_shared_memory(kernel, grid, [THREADS, 1], bytes, arguments.clone());
    }
}
