// Attention without tensor cores, with a block for each row and head. It serves f32, unaligned head sizes,
// and decode steps, in which no two queries share keys.
#include "attention.cuh"

// Applies the sliding window to 64 queries' spans, and writes each query's range of keys and the tile's.
KERNEL(attn_key_ranges, Attention, 64, 1) {
    int query = blockIdx.x * 64 + threadIdx.x;
    bool is_real = query < a.queries && (!a.key_rows || is_prefill(a, query));
    Range range = is_real ? keys_of(a, query) : Range{a.keys, 0};
    a.ranges[query] = range;
    TileRange tile_range = {{block_reduce(range.first, Min()), block_reduce(range.end, Max())},
                   {block_reduce(is_real ? range.first : 0, Max()), block_reduce(is_real ? range.end : a.keys, Min())}};
    if (threadIdx.x == 0) a.tile_ranges[blockIdx.x] = tile_range;
}

// The consecutive elements of a head that one lane holds.
constexpr int HELD = 8 * VECTORS;
struct HeadPart {
    Vec8 vectors[VECTORS];
    FN float& operator[](int i) { return vectors[i / 8][i % 8]; }
    FN float operator[](int i) const { return vectors[i / 8][i % 8]; }
};

// A group of lanes that together hold one head, at HELD elements each. The teams of a block take different
// rows.
struct Team {
    int lanes, index, teams, column, count, head_dim;

    FN Team(const Attention& a) : lanes(1), head_dim(a.head_dim) {
        while (lanes * HELD < head_dim) lanes *= 2;
        index = threadIdx.x / lanes;
        teams = blockDim.x / lanes;
        column = threadIdx.x % lanes * HELD;
        count = head_dim - column;
    }

    FN HeadPart load(const View& x, int row, int head, bool is_present = true) const {
        HeadPart part;
        EACH(v, VECTORS) part.vectors[v] = x.load(row, head * head_dim + column + 8 * v, is_present ? count - 8 * v : 0);
        return part;
    }

    FN float dot(const HeadPart& x, const HeadPart& y) const {
        float sum = 0;
        EACH(i, HELD) sum += x[i] * y[i];
        return warp_reduce(sum, lanes, Sum());
    }

    // Sums x over the block's teams, and scales it. Only the first team gets the result.
    FN void sum(HeadPart& x, float scale) const {
        __shared__ HeadPart parts[256];
        __syncthreads();
        parts[threadIdx.x] = x;
        __syncthreads();
        if (index > 0) return;
        for (int team = 1; team < teams; ++team) EACH(i, HELD) x[i] += parts[team * lanes + threadIdx.x][i];
        EACH(i, HELD) x[i] *= scale;
    }

    // Writes that sum to one head of a row.
    FN void store(const View& y, int row, int head, HeadPart x, float scale) const {
        sum(x, scale);
        if (index == 0) EACH(v, VECTORS) y.store(row, head * head_dim + column + 8 * v, count - 8 * v, x.vectors[v]);
    }
};

// A scaled and soft-capped score in base 2, and the soft cap's derivative at it.
struct Score {
    float value, slope;

    FN Score(const Attention& a, float dot_product) {
        float unit = a.cap ? quick_tanh(dot_product * a.scale / a.cap) : 0.f;
        value = (a.cap ? unit * a.cap : dot_product * a.scale) * LOG2_E;
        slope = 1.f - unit * unit;
    }
};

// The online softmax of one query and head, over the keys that one team visits.
struct RowSoftmax {
    HeadPart accumulator = {};
    float running_max = LOWEST, total = 0;

    FN void absorb(const Attention& a, float dot_product, const HeadPart& v, bool is_seen) {
        float score = is_seen ? Score(a, dot_product).value : minus_infinity(), before = running_max;
        running_max = fmaxf(running_max, score);
        float rescale = quick_exp2(before - running_max), weight = quick_exp2(score - running_max);
        total = total * rescale + weight;
        EACH(i, HELD) accumulator[i] = accumulator[i] * rescale + weight * v[i];
    }

    // Brings the teams to one scale and writes the logsumexp. Returns the factor that normalises their sum.
    FN float finish(const Team& team, float* lse) {
        float top = block_reduce(running_max, Max()), rescale = quick_exp2(running_max - top);
        total = block_reduce(total * rescale, Sum()) / team.lanes;
        EACH(i, HELD) accumulator[i] *= rescale;
        if (threadIdx.x == 0) *lse = top * LN_2 + logf(total);
        return total == 0 ? 0.f : 1.f / total;
    }
};

// Divides a range of keys among the block's teams, which each load AT_ONCE of them at a time.
template <int AT_ONCE, class RowOf, class Use>
FN void visit_keys(const Attention& a, const Team& team, Range range, int kv_head, RowOf row_of, Use use) {
    for (int first = range.first; first < range.end; first += AT_ONCE * team.teams) {
        HeadPart k[AT_ONCE], v[AT_ONCE];
        auto key = [&](int j) { return first + j * team.teams + team.index; };
        EACH(j, AT_ONCE) {
            int row = key(j) < range.end ? row_of(key(j)) : 0;
            k[j] = team.load(a.k, row, kv_head, key(j) < range.end);
            v[j] = team.load(a.v, row, kv_head, key(j) < range.end);
        }
        EACH(j, AT_ONCE) use(k[j], v[j], key(j) < range.end);
    }
}

KERNEL(attn_fwd_by_row, Attention, 256, 1) {
    int query = blockIdx.x, head = blockIdx.y;
    Team team(a);
    HeadPart q = team.load(a.q, query, head);
    RowSoftmax softmax;
    auto absorb = [&](const HeadPart& k, const HeadPart& v, bool is_seen) { softmax.absorb(a, team.dot(q, k), v, is_seen); };
    visit_keys<4>(a, team, a.ranges[query], head / a.group, [](int key) { return key; }, absorb);
    float scale = softmax.finish(team, a.lse + (long long)query * a.heads + head);
    team.store(a.out, query, head, softmax.accumulator, scale);
}

// The query heads of a GQA group that one block of attn_decode takes, so that they share its reads of the cache.
constexpr int BLOCK_HEADS = 4 / VECTORS;

// One decode step over a paged KV cache, or over its share of the step's keys.
KERNEL(attn_decode, Attention, 256, 1) {
    int query = blockIdx.x / a.key_splits, group_blocks = (a.group + BLOCK_HEADS - 1) / BLOCK_HEADS;
    if (is_prefill(a, query)) return;
    int kv_head = blockIdx.y / group_blocks, skipped = blockIdx.y % group_blocks * BLOCK_HEADS;
    int first_head = kv_head * a.group + skipped, heads = a.group - skipped;
    Range range = keys_of(a, query);
    int share = (range.end - range.first + a.key_splits - 1) / a.key_splits;
    range.first += blockIdx.x % a.key_splits * share;
    range.end = min(range.end, range.first + share);

    Team team(a);
    HeadPart q[BLOCK_HEADS];
    RowSoftmax softmax[BLOCK_HEADS];
    EACH(h, BLOCK_HEADS) q[h] = team.load(a.q, query, first_head + h, h < heads);
    auto absorb = [&](const HeadPart& k, const HeadPart& v, bool is_seen) {
        EACH(h, BLOCK_HEADS) if (h < heads) softmax[h].absorb(a, team.dot(q[h], k), v, is_seen);
    };
    visit_keys<4 / VECTORS>(a, team, range, kv_head, [&](int key) { return a.key_rows[key]; }, absorb);
    EACH(h, BLOCK_HEADS) {
        if (h >= heads) break;
        long long place = (long long)blockIdx.x * a.heads + first_head + h;
        float scale = softmax[h].finish(team, a.lse + place);
        if (!a.terms) {
            team.store(a.out, query, first_head + h, softmax[h].accumulator, scale);
            continue;
        }
        team.sum(softmax[h].accumulator, scale);
        float* term = a.terms + place * a.head_dim + team.column;
        if (team.index == 0) EACH(v, VECTORS) store_f32(term + 8 * v, team.count - 8 * v, softmax[h].accumulator.vectors[v]);
    }
}

// Averages the outputs of the blocks that split a decode step's keys, each weighted by its share of the softmax.
KERNEL(attn_merge_splits, Attention, 256, 1) {
    int query = blockIdx.x, head = blockIdx.y;
    if (is_prefill(a, query)) return;
    auto place = [&](int split) { return ((long long)query * a.key_splits + split) * a.heads + head; };
    float top = LOWEST;
    for (int split = 0; split < a.key_splits; ++split) top = fmaxf(top, a.lse[place(split)]);
    for (int column = threadIdx.x; column < a.head_dim; column += blockDim.x) {
        float sum = 0, total = 0;
        for (int split = 0; split < a.key_splits; ++split) {
            float weight = quick_exp(a.lse[place(split)] - top);
            sum += weight * a.terms[place(split) * a.head_dim + column];
            total += weight;
        }
        a.out.set(query, head * a.head_dim + column, sum / total);
    }
}

// For one query and key: the softmax weight, and the gradient of their dot product before the softmax
// scale.
struct Pair {
    float weight, gradient;

    FN Pair(const Attention& a, bool is_seen, float dot_product, float d_weight, QueryStats stats) {
        Score score(a, dot_product);
        weight = is_seen ? quick_exp2(score.value - stats.lse) : 0.f;
        gradient = weight * (d_weight - stats.delta) * score.slope;
    }
};

KERNEL(attn_bwd_dq_by_row, Attention, 256, 1) {
    int query = blockIdx.x, head = blockIdx.y;
    Team team(a);
    Range range = a.ranges[query];
    HeadPart q = team.load(a.q, query, head), d_out = team.load(a.d_out, query, head), dq = {};
    QueryStats stats = {a.lse[(long long)query * a.heads + head] * LOG2_E, team.dot(d_out, team.load(a.out, query, head))};
    if (threadIdx.x == 0) a.stats[(long long)head * a.padded + query] = stats;
    for (int first = range.first; first < range.end; first += team.teams) {
        int key = first + team.index;
        bool is_seen = key < range.end;
        HeadPart k = team.load(a.k, key, head / a.group, is_seen), v = team.load(a.v, key, head / a.group, is_seen);
        float dot_product = team.dot(q, k);
        Pair pair(a, is_seen, dot_product, team.dot(d_out, v), stats);
        EACH(i, HELD) dq[i] += pair.gradient * k[i];
    }
    team.store(a.dq, query, head, dq, a.scale);
}

KERNEL(attn_bwd_dkdv_by_row, Attention, 256, 1) {
    int key = blockIdx.x, kv_head = blockIdx.y;
    Team team(a);
    Range tiles = query_tiles_for_keys(a, key, 1);
    HeadPart k = team.load(a.k, key, kv_head), v = team.load(a.v, key, kv_head), dk = {}, dv = {};
    for (int first = tiles.first * 64; first < tiles.end * 64; first += team.teams) {
        int query = first + team.index;
        bool is_seen = query < a.queries && a.ranges[query].has(key);
        for (int head = kv_head * a.group; head < (kv_head + 1) * a.group; ++head) {
            HeadPart q = team.load(a.q, query, head, is_seen), d_out = team.load(a.d_out, query, head, is_seen);
            QueryStats stats = is_seen ? a.stats[(long long)head * a.padded + query] : QueryStats{};
            float dot_product = team.dot(q, k);
            Pair pair(a, is_seen, dot_product, team.dot(d_out, v), stats);
            EACH(i, HELD) {
                dk[i] += pair.gradient * q[i];
                dv[i] += pair.weight * d_out[i];
            }
        }
    }
    team.store(a.dk, key, kv_head, dk, a.scale);
    team.store(a.dv, key, kv_head, dv, 1.f);
}
