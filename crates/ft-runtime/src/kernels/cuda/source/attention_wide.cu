// Flash attention in bf16 on tensor cores, for heads whose tiles do not fit shared memory whole.
//
// Every operand passes through shared memory in slabs of 128 columns. A block owns 64 rows, and visits the
// other side 128 rows at a time. Its two warpgroups divide those rows to compute the weights, exchange the
// weights, and then divide each slab's columns to accumulate the result. The output, dq, dk and dv are each
// such a sweep, so there are no atomics.
#define PANELS 2
#define STAGES 2
#include "attention_softmax.cuh"

constexpr int MOST_SLABS = 4, VISIT = 128;
constexpr int STAGE_BYTES = Tile<64>::BYTES + Tile<VISIT>::BYTES;

// Consecutive rows of one head. Those from `end` on are read as zeros.
struct HeadRows {
    const View& x;
    int first, end, head;

    FN View from_slab(const Attention& a, int slab) const { return {(char*)x.at<unsigned short>(0, head * a.head_dim + slab * WIDTH), x.stride, BF16}; }

    template <int ROWS> FN void load(const Attention& a, Tile<ROWS> tile, int slab) const {
        tile.template load<256>(from_slab(a, slab), first, end, 0, a.head_dim - slab * WIDTH);
    }
};

// Consecutive keys of one head of a paged KV cache.
struct PagedRows {
    HeadRows keys;

    template <int ROWS> FN void load(const Attention& a, Tile<ROWS> tile, int slab) const {
        tile.template load_listed<256>(keys.from_slab(a, slab), a.key_rows, keys.first, keys.end, 0, a.head_dim - slab * WIDTH);
    }
};

// The thread that holds the same rows and the same place in the other warpgroup.
FN int twin() { return threadIdx.x ^ 128; }

// Returns the twin's pair of numbers. Another barrier must come before the next call.
FN void swap_with_twin(const float (&own)[2], float (&other)[2]) {
    float* pairs = (float*)(shared_memory() + STAGES * STAGE_BYTES);
    EACH(side, 2) pairs[side * 256 + threadIdx.x] = own[side];
    __syncthreads();
    EACH(side, 2) other[side] = pairs[side * 256 + twin()];
}

// A block's 64 rows of the result. A warpgroup holds one panel of each slab.
struct Result {
    Accumulators<64> slabs[MOST_SLABS] = {};

    FN void store(const Attention& a, const HeadRows& to, const float (&scales)[2]) {
        EACH(slab, MOST_SLABS) EACH(pair, 16) {
            Accumulators<64>& sums = slabs[slab];
            int row = to.first + sums.row(pair % 2), column = slab * WIDTH + group() * 64 + sums.column(2 * pair);
            if (row >= to.end || column >= a.head_dim) continue;
            unsigned rounded = pack_bf16(sums[2 * pair] * scales[pair % 2], sums[2 * pair + 1] * scales[pair % 2]);
            *(unsigned*)to.x.at<unsigned short>(row, to.head * a.head_dim + column) = rounded;
        }
    }
};

// Adds weights (visited rows of operand PRODUCTS) to the result, for each visit. `own(p)` and `visited(visit,
// p)` give the operands of product p. `weigh(visit, tile)` turns the first product into weights. A second product
// is their gradient: element i, less `delta(visit, i)`, multiplies its weight.
template <int PRODUCTS, class Own, class Visited, class Weigh, class Delta = int>
FN void sweep(const Attention& a, Result& result, Range visits, Own own, Visited visited, Weigh weigh, Delta delta = 0) {
    int slabs = (a.head_dim + WIDTH - 1) / WIDTH, stage = 0;
    auto own_tile = [&](int stage) { return Tile<64>{stage * STAGE_BYTES}; };
    auto visited_tile = [&](int stage) { return Tile<VISIT>{stage * STAGE_BYTES + Tile<64>::BYTES}; };
    auto prefetch = [&](int visit, int product, int slab) {
        if (visit >= visits.end) return;
        if (product < PRODUCTS) own(product).load(a, own_tile(stage ^ 1), slab);
        visited(visit, product).load(a, visited_tile(stage ^ 1), slab);
    };
    // Waits for a slab, and starts to load the one after it into the other stage.
    auto advance = [&](int visit, int product, int slab) {
        await_copies();
        __syncthreads();
        stage ^= 1;
        if (slab + 1 < slabs) {
            prefetch(visit, product, slab + 1);
        } else {
            prefetch(visit + product / PRODUCTS, (product + 1) % (PRODUCTS + 1), 0);
        }
    };

    auto dot_products = [&](Accumulators<64>& sums, int visit, int product) {
        sums = {};
        _Pragma("unroll 1") for (int slab = 0; slab < slabs; ++slab) {
            advance(visit, product, slab);
            multiply<true>(sums, own_tile(stage), visited_tile(stage).from(group() * 64));
            await(sums);
        }
    };

    prefetch(visits.first, 0, 0);
    for (int visit = visits.first; visit < visits.end; ++visit) {
        Accumulators<64> sums;
        dot_products(sums, visit, 0);
        weigh(visit, sums);
        // The registers cannot hold both products in f32 beside the result, so the weights wait in bf16.
        Bf16Fragment<64> weights(sums);
        if constexpr (PRODUCTS == 2) {
            dot_products(sums, visit, 1);
            EACH(i, 32) sums[i] = (sums[i] - delta(visit, i)) * unpack_one(weights.pairs[i / 2], i % 2);
            weights = Bf16Fragment<64>(sums);
        }
        Bf16Fragment<64> twins = weights;
        EACH(slab, MOST_SLABS) {
            if (slab >= slabs) break;
            advance(visit, PRODUCTS, slab);
            if (slab == 0) {
                // This stage loads no rows of the block's own, so their tile is free to carry the weights.
                unsigned* pairs = (unsigned*)(shared_memory() + own_tile(stage).start);
                EACH(i, 16) pairs[i * 256 + threadIdx.x] = weights.pairs[i];
                __syncthreads();
                EACH(i, 16) twins.pairs[i] = pairs[i * 256 + twin()];
            }
            accumulate(result.slabs[slab], weights, visited_tile(stage).from(group() * 64, group()));
            await(result.slabs[slab]);
            accumulate(result.slabs[slab], twins, visited_tile(stage).from(64 - group() * 64, group()));
            await(result.slabs[slab]);
        }
    }
}

// A block's 64 queries. Under a causal mask the last take longest, so they go to the first blocks.
struct Queries {
    const Attention& a;
    int first, head;
    Range keys;

    FN Queries(const Attention& a) : a(a), first((gridDim.y - 1 - blockIdx.y) * 64), head(blockIdx.x), keys(a.tile_ranges[first / 64].any) {}

    FN Range visits() const { return {0, (keys.end - keys.first + VISIT - 1) / VISIT}; }
    FN int row(int side) const { return first + Accumulators<64>::row(side); }
    FN HeadRows own(const View& x) const { return {x, first, a.queries, head}; }
    FN HeadRows visited(const View& x, int visit) const { return {x, keys.first + visit * VISIT, keys.end, head / a.group}; }

    FN void mask(Accumulators<64>& x, int visit, float hidden) const {
        int key = keys.first + visit * VISIT + group() * 64;
        if (a.tile_ranges[first / 64].all.covers(key, 64)) return;
        Range ranges[2] = {a.ranges[row(0)], a.ranges[row(1)]};
        EACH(i, 32) if (!ranges[x.side(i)].has(key + x.column(i))) x[i] = hidden;
    }
};

// `Keys` is HeadRows or PagedRows.
template <class Keys> FN void forward(const Attention& a, const Queries& queries) {
    Result out;
    OnlineSoftmax softmax;
    auto own = [&](int) { return queries.own(a.q); };
    auto visited = [&](int visit, int product) { return Keys{queries.visited(product ? a.v : a.k, visit)}; };
    sweep<1>(a, out, queries.visits(), own, visited, [&](int visit, Accumulators<64>& scores) {
        if (a.cap) soft_cap(a, scores);
        queries.mask(scores, visit, minus_infinity());
        softmax.absorb(a, scores, [](float (&tops)[2]) {
            float others[2];
            swap_with_twin(tops, others);
            EACH(side, 2) tops[side] = fmaxf(tops[side], others[side]);
        });
        EACH(slab, MOST_SLABS) softmax.rescale(out.slabs[slab]);
    });
    float others[2], scales[2];
    swap_with_twin(softmax.totals, others);
    EACH(side, 2) {
        softmax.totals[side] += others[side];
        // Only the first warpgroup writes the logsumexp.
        scales[side] = softmax.finish(a, side, group() ? a.queries : queries.row(side), queries.head);
    }
    out.store(a, queries.own(a.out), scales);
}

KERNEL(attn_wide_fwd, Attention, 256, 1) { forward<HeadRows>(a, Queries(a)); }

KERNEL(attn_wide_paged_fwd, Attention, 256, 1) {
    Queries queries(a);
    if (queries.keys.first < queries.keys.end) forward<PagedRows>(a, queries);
}

// Turns dot products into unmasked softmax weights. WITH_SLOPE multiplies them by the soft cap's derivative.
template <bool WITH_SLOPE, class StatsOf> FN void recompute_weights(const Attention& a, Accumulators<64>& x, StatsOf stats_of) {
    if (a.cap) soft_cap(a, x);
    EACH(i, 32) x[i] = (WITH_SLOPE && a.cap ? 1.f - x[i] * x[i] : 1.f) * quick_exp2(x[i] * score_scale(a) - stats_of(i).lse);
}

// Computes dq, and writes each query's stats for the kernels of dk and dv, which must run after it.
KERNEL(attn_wide_bwd_dq, Attention, 256, 1) {
    Queries queries(a);
    write_query_stats<MOST_SLABS * WIDTH>(a, queries.row(group()), queries.head);
    Result dq;
    auto own = [&](int product) { return queries.own(product ? a.d_out : a.q); };
    auto visited = [&](int visit, int product) { return queries.visited(product == 1 ? a.v : a.k, visit); };
    auto stats = [&](int i) { return a.stats[(long long)queries.head * a.padded + queries.row(Accumulators<64>::side(i))]; };
    auto weigh = [&](int visit, Accumulators<64>& weights) {
        recompute_weights<true>(a, weights, stats);
        queries.mask(weights, visit, 0.f);
    };
    sweep<2>(a, dq, queries.visits(), own, visited, weigh, [&](int, int i) { return stats(i).delta; });
    dq.store(a, queries.own(a.dq), {a.scale, a.scale});
}

// Computes dk, which takes two PRODUCTS, or dv, which takes one. Rows are keys and columns are queries.
template <int PRODUCTS> FN void key_gradient(const Attention& a) {
    int first_head = blockIdx.x * a.block_heads, kv_head = first_head / a.group, first = blockIdx.y * 64;
    Range tiles = query_tiles_for_keys(a, first, 64);
    auto first_query = [&](int visit) { return visit / a.block_heads * VISIT; };
    auto head = [&](int visit) { return first_head + visit % a.block_heads; };
    auto own = [&](int product) { return HeadRows{product ? a.v : a.k, first, a.keys, kv_head}; };
    auto visited = [&](int visit, int product) { return HeadRows{product == 1 ? a.d_out : a.q, first_query(visit), a.queries, head(visit)}; };
    Result gradient;
    Range visits = {tiles.first / 2 * a.block_heads, (tiles.end + 1) / 2 * a.block_heads};
    auto own_query = [&](int visit) { return first_query(visit) + group() * 64; };
    auto stats = [&](int visit, int i) -> const QueryStats& { return (a.stats + (long long)head(visit) * a.padded + own_query(visit))[Accumulators<64>::column(i)]; };
    auto weigh = [&](int visit, Accumulators<64>& weights) {
        recompute_weights<PRODUCTS == 2>(a, weights, [&](int i) { return stats(visit, i); });
        if (a.tile_ranges[own_query(visit) / 64].all.covers(first, 64)) return;
        const Range* ranges = a.ranges + own_query(visit);
        EACH(i, 32) if (!ranges[weights.column(i)].has(first + weights.row(weights.side(i)))) weights[i] = 0;
    };
    sweep<PRODUCTS>(a, gradient, visits, own, visited, weigh, [&](int visit, int i) { return stats(visit, i).delta; });
    float scale = PRODUCTS == 2 ? a.scale : 1.f;
    if (a.terms) {
        EACH(slab, MOST_SLABS) store_term(a, 2 - PRODUCTS, gradient.slabs[slab], first, slab * WIDTH + group() * 64, scale);
    } else {
        gradient.store(a, {PRODUCTS == 2 ? a.dk : a.dv, first, a.keys, kv_head}, {scale, scale});
    }
}

// dk and dv do not fit one block's registers together, so each has a kernel.
KERNEL(attn_wide_bwd_dk, Attention, 256, 1) { key_gradient<2>(a); }
KERNEL(attn_wide_bwd_dv, Attention, 256, 1) { key_gradient<1>(a); }
