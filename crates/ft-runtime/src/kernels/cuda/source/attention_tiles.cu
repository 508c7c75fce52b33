// Flash attention in bf16 on tensor cores: an online softmax, in memory linear in the sequence length.
//
// The attention backward pass is two kernels, one for dq and one for dk and dv. That computes two of the
// five matmuls twice, but needs no atomics, so results are bitwise reproducible.
#include "attention_softmax.cuh"

// With a head size above 128, shared memory and registers hold only half as many rows of the backward pass.
constexpr bool IS_WIDE = PANELS > 2;
constexpr int BACKWARD_ROWS = IS_WIDE ? 64 : 128;
// Unlike wgmma, mma needs registers for its operands, so its backward pass takes each 64-row tile in two
// slices.
constexpr int SLICE = HAS_WGMMA ? 64 : 32;
constexpr int FORWARD_BLOCKS = PANELS == 1 && HAS_WGMMA ? 2 : 1;

// The queries of one thread block. Under a causal mask the last queries take longest, so they go to the
// first blocks.
template <int ROWS> struct Queries {
    int first, head;
    Range keys;
    // The key ranges of this warpgroup's 64 queries.
    TileRange tile_range;

    FN Queries(const Attention& a) : first((gridDim.y - 1 - blockIdx.y) * ROWS), head(blockIdx.x) {
        Range some = a.tile_ranges[first / 64].any, others = a.tile_ranges[(first + ROWS - 1) / 64].any;
        keys = {min(some.first, others.first), max(some.end, others.end)};
        tile_range = a.tile_ranges[first / 64 + group()];
    }

    FN int row(int side) const { return first + group() * 64 + Accumulators<64>::row(side); }

    // Applies the attention mask: sets the elements of masked keys to `hidden`.
    template <int N> FN void mask(const Attention& a, Accumulators<N>& x, int key, float hidden) const {
        if (tile_range.all.covers(key, N)) return;
        Range ranges[2] = {a.ranges[row(0)], a.ranges[row(1)]};
        EACH(i, N / 2) if (!ranges[x.side(i)].has(key + x.column(i))) x[i] = hidden;
    }

    // Streams the tiles of keys and values through shared memory, and calls `use` on those that are not
    // fully masked for this warpgroup.
    template <int N, bool PAGED = false, class Use> FN void stream_keys(const Attention& a, int start, Use use) const {
        auto tile = [&](int stage, int which) { return Tile<N>{start + (2 * stage + which) * Tile<N>::BYTES}; };
        auto load = [&](int step, int stage) {
            int key = keys.first + step * N, kv_head = head / a.group;
            EACH(which, 2) {
                if constexpr (PAGED) {
                    tile(stage, which).template load_listed<2 * ROWS>(which ? a.v : a.k, a.key_rows, key, keys.end, kv_head, a.head_dim);
                } else {
                    tile(stage, which).template load<2 * ROWS>(which ? a.v : a.k, key, keys.end, kv_head, a.head_dim);
                }
            }
        };
        stream((keys.end - keys.first + N - 1) / N, load, [&](int step, int stage) {
            int key = keys.first + step * N;
            if (tile_range.any.meets(key, N)) use(key, tile(stage, 0), tile(stage, 1));
        });
    }
};

template <bool PAGED> FN void forward(const Attention& a) {
    constexpr int KEYS = 64;
    Queries<128> queries(a);
    if (PAGED && queries.keys.first >= queries.keys.end) return;
    Tile<128> q = {0};
    q.load<256>(a.q, queries.first, a.queries, queries.head, a.head_dim);
    Accumulators<WIDTH> accumulator = {};
    OnlineSoftmax softmax;
    queries.stream_keys<KEYS, PAGED>(a, q.BYTES, [&](int key, Tile<KEYS> k, Tile<KEYS> v) {
        Accumulators<KEYS> scores;
        multiply(scores, q.from(group() * 64), k);
        await(scores);
        if (a.cap) soft_cap(a, scores);
        queries.mask(a, scores, key, minus_infinity());
        softmax.absorb(a, scores, [](float (&)[2]) {});
        softmax.rescale(accumulator);
        accumulate(accumulator, Bf16Fragment<KEYS>(scores), v);
        await(accumulator);
    });

    float scales[2];
    EACH(side, 2) scales[side] = softmax.finish(a, side, queries.row(side), queries.head);
    q.from(group() * 64).put(accumulator, scales);
    __syncthreads();
    q.store<256>(a.out, queries.first, a.queries, queries.head, a.head_dim);
}

KERNEL(attn_fwd, Attention, 256, FORWARD_BLOCKS) { forward<false>(a); }
KERNEL(attn_paged_fwd, Attention, 256, FORWARD_BLOCKS) { forward<true>(a); }

// Computes dq, and writes each query's stats for attn_bwd_dkdv, which must run after it.
KERNEL(attn_bwd_dq, Attention, 2 * BACKWARD_ROWS, 1) {
    constexpr int ROWS = BACKWARD_ROWS;
    Queries<ROWS> queries(a);
    Tile<ROWS> q = {0}, d_out = {q.BYTES};
    q.load<2 * ROWS>(a.q, queries.first, a.queries, queries.head, a.head_dim);
    d_out.load<2 * ROWS>(a.d_out, queries.first, a.queries, queries.head, a.head_dim);
    QueryStats stats[2];
    EACH(side, 2) stats[side] = write_query_stats<WIDTH>(a, queries.row(side), queries.head);

    Accumulators<WIDTH> dq = {};
    queries.stream_keys<64>(a, 2 * q.BYTES, [&](int key, Tile<64> k, Tile<64> v) {
        _Pragma("unroll 1") for (int slice = 0; slice < 64; slice += SLICE) {
            Accumulators<SLICE> weights, gradients;
            multiply(weights, q.from(group() * 64), k.from(slice));
            multiply(gradients, d_out.from(group() * 64), v.from(slice));
            auto mask = [&] { queries.mask(a, weights, key + slice, 0.f); };
            softmax_backward(a, weights, gradients, mask, [&](int i) { return stats[weights.side(i)]; });
            accumulate(dq, Bf16Fragment<SLICE>(gradients), k.from(slice));
            await(dq);
        }
    });
    q.from(group() * 64).put(dq, {a.scale, a.scale});
    __syncthreads();
    q.store<2 * ROWS>(a.dq, queries.first, a.queries, queries.head, a.head_dim);
}

// Computes dk and dv. Its score tiles are transposed: rows are keys and columns are queries. With wide
// heads, both warpgroups take the same keys, and each accumulates half of the head's columns.
KERNEL(attn_bwd_dkdv, Attention, 256, 1) {
    constexpr int ROWS = BACKWARD_ROWS, COLUMNS = IS_WIDE ? WIDTH / 2 : WIDTH;
    int first_head = blockIdx.x * a.block_heads, kv_head = first_head / a.group, first = blockIdx.y * ROWS;
    int row = IS_WIDE ? 0 : group() * 64, panel = IS_WIDE ? group() * PANELS / 2 : 0;
    Tile<ROWS> k = {0}, v = {k.BYTES};
    k.load<256>(a.k, first, a.keys, kv_head, a.head_dim);
    v.load<256>(a.v, first, a.keys, kv_head, a.head_dim);
    auto tile = [&](int stage, int which) { return Tile<64>{2 * k.BYTES + (2 * stage + which) * Tile<64>::BYTES}; };
    auto stats_in = [&](int stage) { return shared_memory() + tile(STAGES, 0).start + stage * 1024; };
    Range tiles = query_tiles_for_keys(a, first, ROWS);

    auto load = [&](int step, int stage) {
        int query = (tiles.first + step / a.block_heads) * 64, head = first_head + step % a.block_heads;
        tile(stage, 0).load<256>(a.q, query, a.queries, head, a.head_dim);
        tile(stage, 1).load<256>(a.d_out, query, a.queries, head, a.head_dim);
        // Each thread copies 16 bytes, which is two queries: the first warp copies their stats, and the
        // second their key ranges.
        if (threadIdx.x < 64) {
            const void* stats = a.stats + (long long)head * a.padded + query + 2 * lane();
            const void* ranges = a.ranges + query + 2 * lane();
            copy_async(shared_address(stats_in(stage)) + threadIdx.x * 16, threadIdx.x < 32 ? stats : ranges, true);
        }
    };
    Accumulators<COLUMNS> dk = {}, dv = {};
    stream((tiles.end - tiles.first) * a.block_heads, load, [&](int step, int stage) {
        TileRange tile_range = a.tile_ranges[tiles.first + step / a.block_heads];
        if (!tile_range.any.meets(first + row, 64)) return;
        _Pragma("unroll 1") for (int slice = 0; slice < 64; slice += SLICE) {
            Tile<64> q = tile(stage, 0).from(slice), d_out = tile(stage, 1).from(slice);
            const QueryStats* stats = (const QueryStats*)stats_in(stage) + slice;
            const Range* ranges = (const Range*)(stats + 64);
            Accumulators<SLICE> weights, gradients;
            multiply(weights, k.from(row), q);
            multiply(gradients, v.from(row), d_out);
            auto mask = [&] {
                if (tile_range.all.covers(first + row, 64)) return;
                EACH(i, SLICE / 2) {
                    if (!ranges[weights.column(i)].has(first + row + weights.row(weights.side(i)))) weights[i] = 0;
                }
            };
            softmax_backward(a, weights, gradients, mask, [&](int i) { return stats[weights.column(i)]; });
            accumulate(dv, Bf16Fragment<SLICE>(weights), d_out.from(0, panel));
            accumulate(dk, Bf16Fragment<SLICE>(gradients), q.from(0, panel));
            await(dv);
            await(dk);
        }
    });
    if (a.terms) {
        store_term(a, 0, dk, first + row, panel * 64, a.scale);
        store_term(a, 1, dv, first + row, panel * 64, 1.f);
        return;
    }
    k.from(row, panel).put(dk, {a.scale, a.scale});
    v.from(row, panel).put(dv, {1.f, 1.f});
    __syncthreads();
    k.store<256>(a.dk, first, a.keys, kv_head, a.head_dim);
    v.store<256>(a.dv, first, a.keys, kv_head, a.head_dim);
}
