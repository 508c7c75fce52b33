// The softmax of a tile of attention scores in tensor-core accumulators, and its backward pass.
#pragma once
#include "attention.cuh"
#include "tiles.cuh"

// The factor that turns a dot product, or its tanh under a soft cap, into a score in base 2.
FN float score_scale(const Attention& a) { return (a.cap ? a.cap : a.scale) * LOG2_E; }

template <int N> FN void soft_cap(const Attention& a, Accumulators<N>& scores) {
    float factor = a.scale * quick_inverse(a.cap);
    EACH(i, N / 2) scores[i] = rough_tanh(scores[i] * factor);
}

// Scores within this bound, in base 2, need no maximum subtracted. f32 and bf16 both hold their powers, with
// room for a sum over any number of keys.
constexpr float SAFE_SCORE = 80;
// A row's running maximum is raised only when a score passes it by this much, which is seldom after the first
// tile. The result does not depend on which number is subtracted.
constexpr float MAX_SLACK = 8;

// The online softmax of a thread's two rows. Each total covers only the thread's own columns.
struct OnlineSoftmax {
    float running_maxes[2] = {LOWEST, LOWEST}, totals[2] = {}, rescales[2] = {1.f, 1.f};

    // Turns masked dot products into unnormalised weights. `widen` may raise each row's largest, so that
    // several tiles share it.
    template <int N, class Widen> FN void absorb(const Attention& a, Accumulators<N>& scores, Widen widen) {
        float factor = score_scale(a);
        if (a.cap && factor <= SAFE_SCORE) {
            EACH(side, 2) running_maxes[side] = 0;
        } else {
            float tops[2] = {minus_infinity(), minus_infinity()};
            EACH(i, N / 2) tops[scores.side(i)] = fmaxf(tops[scores.side(i)], scores[i]);
            widen(tops);
            EACH(side, 2) {
                float top = warp_reduce(tops[side], 4, Max()) * factor;
                bool is_raised = top > running_maxes[side] + MAX_SLACK;
                rescales[side] = is_raised ? quick_exp2(running_maxes[side] - top) : 1.f;
                totals[side] *= rescales[side];
                if (is_raised) running_maxes[side] = top;
            }
        }
        EACH(i, N / 2) {
            scores[i] = quick_exp2(scores[i] * factor - running_maxes[scores.side(i)]);
            totals[scores.side(i)] += scores[i];
        }
    }

    // Brings sums over the earlier tiles to the scale of the latest weights. The whole warp must call it.
    template <int N> FN void rescale(Accumulators<N>& sums) const {
        if (ballot(rescales[0] != 1.f || rescales[1] != 1.f)) EACH(i, N / 2) sums[i] *= rescales[sums.side(i)];
    }

    // Writes a row's logsumexp unless the row is padding, and returns the factor that normalises its output.
    FN float finish(const Attention& a, int side, int row, int head) const {
        float total = warp_reduce(totals[side], 4, Sum());
        if (lane() % 4 == 0 && row < a.queries) a.lse[(long long)row * a.heads + head] = running_maxes[side] * LN_2 + logf(total);
        return quick_inverse(total);
    }
};

// Computes, writes and returns the stats of a query whose head has at most COLUMNS columns. The four lanes
// that hold the query's row call it together.
template <int COLUMNS> FN QueryStats write_query_stats(const Attention& a, int row, int head) {
    float delta = 0;
    EACH(part, COLUMNS / 32) {
        int column = part * 32 + lane() % 4 * 8, count = row < a.queries ? a.head_dim - column : 0;
        Vec8 out = a.out.load(row, head * a.head_dim + column, count);
        Vec8 gradient = a.d_out.load(row, head * a.head_dim + column, count);
        EACH(i, 8) delta += out[i] * gradient[i];
    }
    float lse = row < a.queries ? a.lse[(long long)row * a.heads + head] : 0.f;
    QueryStats stats = {lse * LOG2_E, warp_reduce(delta, 4, Sum())};
    if (lane() % 4 == 0) a.stats[(long long)head * a.padded + row] = stats;
    return stats;
}

// Turns `weights` from dot products into softmax weights, and `gradients` from the weights' gradients into
// the dot products' gradients, before the softmax scale.
template <int N, class Mask, class StatsOf>
FN void softmax_backward(const Attention& a, Accumulators<N>& weights, Accumulators<N>& gradients, Mask mask, StatsOf stats_of) {
    float factor = score_scale(a);
    // The weights' special functions overlap with the matmul that gives the gradients.
    await<1>(weights);
    if (a.cap) {
        soft_cap(a, weights);
        await(gradients);
        EACH(i, N / 2) {
            gradients[i] = (gradients[i] - stats_of(i).delta) * (1.f - weights[i] * weights[i]);
            weights[i] = quick_exp2(weights[i] * factor - stats_of(i).lse);
        }
    } else {
        EACH(i, N / 2) weights[i] = quick_exp2(weights[i] * factor - stats_of(i).lse);
        await(gradients);
        EACH(i, N / 2) gradients[i] -= stats_of(i).delta;
    }
    mask();
    EACH(i, N / 2) gradients[i] *= weights[i];
}

// Writes a block's f32 term of dk (`which` is 0) or of dv (1), for the keys and the head's columns from these on.
template <int N> FN void store_term(const Attention& a, int which, Accumulators<N>& sums, int key, int first_column, float scale) {
    struct alignas(8) Floats {
        float first, second;
    };
    int splits = a.group / a.block_heads, width = a.heads / a.group * a.head_dim;
    float* term = a.terms + (long long)(which * splits + blockIdx.x % splits) * a.keys * width + blockIdx.x / splits * a.head_dim;
    EACH(pair, N / 4) {
        int row = key + sums.row(pair % 2), column = first_column + sums.column(2 * pair);
        if (row >= a.keys || column >= a.head_dim) continue;
        *(Floats*)(term + (long long)row * width + column) = {sums[2 * pair] * scale, sums[2 * pair + 1] * scale};
    }
}
