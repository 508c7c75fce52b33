// The arguments and types that all attention kernels share.
#pragma once
#include "common.cuh"

// A range of keys, such as those that one query attends to.
struct alignas(8) Range {
    int first, end;
    FN bool has(int key) const { return key >= first && key < end; }
    FN bool meets(int key, int count) const { return key < end && key + count > first; }
    FN bool covers(int key, int count) const { return key >= first && key + count <= end; }
};

// For a tile of 64 queries: the keys that any of them attends to, and those that all of them do.
struct alignas(16) TileRange {
    Range any, all;
};

// What the backward pass needs for one query and head: the logsumexp in base 2, and delta = dot(out,
// d_out).
struct alignas(8) QueryStats {
    float lse, delta;
};

struct Attention {
    View q, k, v, out, d_out, dq, dk, dv;
    const unsigned* spans;
    float* lse;
    // Scratch arrays, sized for `padded` queries. `stats` is laid out head by head.
    Range* ranges;
    TileRange* tile_ranges;
    QueryStats* stats;
    // If a GQA group's query heads are split among blocks: each block's term of dk, and then those of dv.
    // If a decode step's keys are split among blocks: each block's output, which goes with its row of `lse`.
    float* terms;
    // With a paged KV cache: the row of k and v that holds each key.
    const unsigned* key_rows;
    // `block_heads` is the number of query heads whose terms of dk and dv one block sums.
    int queries, padded, keys, heads, group, block_heads, head_dim, window;
    float scale, cap;
    // With a paged KV cache: the blocks for each decode step, and the distance for `is_prefill`, or zero.
    int key_splits, prefill_reach;
};

// The keys that a query attends to, after the sliding window.
FN Range keys_of(const Attention& a, int query) {
    const unsigned* span = a.spans + 3 * query;
    return {max((int)span[0], (int)span[1] + 1 - a.window), min((int)span[2], a.keys)};
}

// Whether a query over a paged KV cache shares its keys with enough neighbours to run on tensor cores. Padding
// attends to one key, and is left out so that it does not widen a tile's range.
FN bool is_prefill(const Attention& a, int query) {
    auto shares_keys = [&](int other) { return other >= 0 && other < a.queries && a.spans[3 * other] == a.spans[3 * query]; };
    Range keys = keys_of(a, query);
    return a.prefill_reach && keys.end - keys.first > 1 && (shares_keys(query - a.prefill_reach) || shares_keys(query + a.prefill_reach));
}

// The range of 64-query tiles that holds every query which attends to one of the `count` keys from `key`
// on.
FN Range query_tiles_for_keys(const Attention& a, int key, int count) {
    Range tiles = {a.padded / 64, 0};
    for (int tile = threadIdx.x % 32; tile < a.padded / 64; tile += 32) {
        if (a.tile_ranges[tile].any.meets(key, count)) tiles = {min(tiles.first, tile), tile + 1};
    }
    return {warp_reduce(tiles.first, 32, Min()), warp_reduce(tiles.end, 32, Max())};
}
