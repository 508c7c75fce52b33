//! Launches of the attention kernels.

use candle_core::DType;

use super::{
    GpuProperties, KernelModule, Steps, View,
    arguments::{KernelArguments, arguments, pointer},
    elementwise,
    step::THREADS,
    tiling::{Tiling, WIDE_BYTES},
};
use ft_graph::ops;

/// The largest supported head size: one warp holds a head, at sixteen elements for each lane.
pub const MAX_HEAD_DIM: usize = 512;
/// Up to this many queries over a KV cache are assumed to be a decode step, in which no two share keys, so
/// they use the row kernel.
const MAX_DECODE_QUERIES: usize = 64;
/// The blocks for each multiprocessor that the kernels of dk and dv should have. A causal mask gives
/// blocks unequal work, and it takes several to even that out.
pub(super) const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// The most blocks among which a GQA group's query heads are split. Each writes a term in f32.
const MAX_SPLITS: usize = 8;

/// The attention op with its inputs and outputs. `lse` is the logsumexp of each query's logits, queries by
/// heads.
#[derive(Clone, Copy)]
pub struct Attention {
    pub op: ops::Attention,
    pub q: View,
    pub k: View,
    pub v: View,
    pub spans: View,
    pub out: View,
    pub lse: View,
}

impl Attention {
    /// Whether every head, of the operands and of the backward pass's gradients, is aligned bf16.
    pub fn is_aligned_bf16(self, gradients: Option<[View; 4]>) -> bool {
        let operands = [self.q, self.k, self.v, self.out].into_iter();
        let mut views = operands.chain(gradients.into_iter().flatten());
        self.op.head_dim.is_multiple_of(8) && views.all(View::is_aligned_bf16)
    }
}

/// The further arguments of the kernels that read a paged KV cache. `attention.cuh` describes them.
#[derive(Clone, Copy)]
pub(super) struct Paging {
    pub key_rows: View,
    pub splits: usize,
    pub prefill_reach: usize,
}

/// The kernel without tensor cores, for heads of this size.
pub(super) fn by_row(op: ops::Attention, aligned_bf16: bool) -> KernelModule {
    KernelModule::AttentionRows {
        aligned_bf16,
        vectors: op.head_dim.div_ceil(256),
    }
}

/// Appends the attention forward pass, on tensor cores where the operands allow it.
pub fn forward(steps: &mut Steps, attention: Attention) {
    let (op, queries, heads) = (attention.op, attention.q.rows, attention.lse.columns);
    let aligned_bf16 = attention.is_aligned_bf16(None);
    let arguments = prepare_mask(steps, attention, None, None, None);
    let is_decoding = queries <= MAX_DECODE_QUERIES && attention.k.rows > queries;
    let (kernel, grid, bytes) = match Tiling::new(steps.chip, op.head_dim) {
        _ if is_decoding || !aligned_bf16 => (
            (by_row(op, aligned_bf16), "attn_fwd_by_row"),
            [queries, heads],
            0,
        ),
        Some(tiling) => (
            (KernelModule::AttentionTiles(tiling), "attn_fwd"),
            [heads, queries.div_ceil(128)],
            tiling.bytes(128),
        ),
        None => (
            (KernelModule::AttentionWide, "attn_wide_fwd"),
            [heads, queries.div_ceil(64)],
            WIDE_BYTES,
        ),
    };
    steps.launch_with_shared_memory(kernel, grid, [THREADS, 1], bytes, arguments);
}

/// Appends the attention backward pass. `gradients` are `[d_out, dq, dk, dv]`: the first is read, and the
/// others are written.
pub fn backward(steps: &mut Steps, attention: Attention, gradients: [View; 4]) {
    let Attention { op, q, k, .. } = attention;
    let [heads, kv_heads] = [q, k].map(|x| x.columns / op.head_dim);
    let aligned_bf16 = attention.is_aligned_bf16(Some(gradients));
    let tiling = Tiling::new(steps.chip, op.head_dim);
    let key_tiles = k.rows.div_ceil(tiling.map_or(64, Tiling::backward_rows));
    let splits = match aligned_bf16 {
        true => splits(steps.chip, heads / kv_heads, kv_heads * key_tiles),
        false => 1,
    };
    let terms = (splits > 1).then(|| steps.scratch(DType::F32, 2 * splits * k.rows, k.columns));
    let arguments = prepare_mask(steps, attention, Some(gradients), terms, None);
    let by_keys = [kv_heads * splits, key_tiles];
    let (module, bytes, launches) = match tiling {
        _ if !aligned_bf16 => (
            by_row(op, aligned_bf16),
            0,
            vec![
                ("attn_bwd_dq_by_row", [q.rows, heads], THREADS),
                ("attn_bwd_dkdv_by_row", [k.rows, kv_heads], THREADS),
            ],
        ),
        Some(tiling) => {
            let rows = tiling.backward_rows();
            (
                KernelModule::AttentionTiles(tiling),
                tiling.backward_bytes(),
                vec![
                    ("attn_bwd_dq", [heads, q.rows.div_ceil(rows)], 2 * rows),
                    ("attn_bwd_dkdv", by_keys, THREADS),
                ],
            )
        }
        // The later kernels read the stats of 128 queries at a time, so the first writes the padding's too.
        None => {
            let queries = 2 * q.rows.div_ceil(128);
            let launches = vec![
                ("attn_wide_bwd_dq", [heads, queries], THREADS),
                ("attn_wide_bwd_dk", by_keys, THREADS),
                ("attn_wide_bwd_dv", by_keys, THREADS),
            ];
            (KernelModule::AttentionWide, WIDE_BYTES, launches)
        }
    };
    for (kernel, grid, threads) in launches {
        steps.launch_with_shared_memory(
            (module, kernel),
            grid,
            [threads, 1],
            bytes,
            arguments.clone(),
        );
    }
    if let Some(terms) = terms {
        let rows = splits * k.rows;
        elementwise::sum_terms(steps, terms.slice_rows(0..rows), gradients[2]);
        elementwise::sum_terms(steps, terms.slice_rows(rows..2 * rows), gradients[3]);
    }
}

/// Among how many blocks each GQA group's query heads are split, given the number of `blocks` without
/// a split. With one KV head, those would leave most of the GPU idle.
fn splits(chip: &GpuProperties, group: usize, blocks: usize) -> usize {
    let mut divisors = (1..=group.min(MAX_SPLITS)).filter(|&splits| group.is_multiple_of(splits));
    let most = divisors.clone().max().unwrap_or(1);
    let wanted = BLOCKS_PER_MULTIPROCESSOR * chip.multiprocessors;
    divisors
        .find(|splits| splits * blocks >= wanted)
        .unwrap_or(most)
}

/// Launches the kernel that turns the spans and the sliding window into each query's range of keys. Returns
/// the argument struct that all attention kernels share.
pub(super) fn prepare_mask(
    steps: &mut Steps,
    attention: Attention,
    gradients: Option<[View; 4]>,
    terms: Option<View>,
    paging: Option<Paging>,
) -> KernelArguments {
    let Attention {
        op,
        q,
        k,
        v,
        spans,
        out,
        lse,
    } = attention;
    let (padded, heads) = (q.rows.next_multiple_of(128), lse.columns);
    let group = q.columns / k.columns;
    let keys = paging.map_or(k.rows, |it| it.key_rows.elements());
    let ranges = steps.scratch(DType::U32, padded, 2);
    let tile_ranges = steps.scratch(DType::U32, padded / 64, 4);
    let query_stats = gradients.map(|_| steps.scratch(DType::F32, heads * padded, 2));
    let [d_out, dq, dk, dv] = gradients.map_or([None; 4], |views| views.map(Some));
    let arguments = arguments![
        q,
        k,
        v,
        out,
        d_out,
        dq,
        dk,
        dv,
        pointer(spans),
        pointer(lse),
        pointer(ranges),
        pointer(tile_ranges),
        pointer(query_stats),
        pointer(terms),
        pointer(paging.map(|it| it.key_rows)),
        q.rows,
        padded,
        keys,
        heads,
        group,
        gradients
            .and(terms)
            .map_or(group, |terms| group * 2 * k.rows / terms.rows),
        op.head_dim,
        op.window.map_or(keys, |window| window.min(keys)),
        op.scale,
        op.soft_cap.unwrap_or(0.0),
        paging.map_or(1, |it| it.splits),
        paging.map_or(0, |it| it.prefill_reach),
    ];
    steps.launch(
        (
            by_row(op, attention.is_aligned_bf16(gradients)),
            "attn_key_ranges",
        ),
        [padded / 64, 1],
        [64, 1],
        arguments.clone(),
    );
    arguments
}
