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
    float* terms;
    // `block_heads` is the number of query heads whose terms of dk and dv one block sums.
    int queries, padded, keys, heads, group, block_heads, head_dim, window;
    float scale, cap;
};

// The range of 64-query tiles that holds every query which attends to one of the `count` keys from `key`
// on.
FN Range query_tiles_for_keys(const Attention& a, int key, int count) {
    Range tiles = {a.padded / 64, 0};
    for (int tile = threadIdx.x % 32; tile < a.padded / 64; tile += 32) {
        if (a.tile_ranges[tile].any.meets(key, count)) tiles = {min(tiles.first, tile), tile + 1};
    }
    return {warp_reduce(tiles.first, 32, Min()), warp_reduce(tiles.end, 32, Max())};
}
