// Cross-entropy and its gradient, from a chunk of f32 logits.
#include "common.cuh"

constexpr unsigned IGNORE_INDEX = ~0u;

// The four statistics of a row, as ops::VocabParallelLogProbs defines them. `expected` is the
// label-smoothed target logit.
struct RowStats {
    float lse, expected, max_other, target_logit;
};

struct CrossEntropy {
    View logits, d_logits;
    // A RowStats for each row, followed by three moments if `stats_width` has room for them.
    float* stats;
    const unsigned *targets, *first;
    // The gradient of the output: `d_loss` for the summed loss, or else `d_stats` for each row of a
    // vocabulary shard.
    const float *d_loss;
    const float* d_stats;
    int columns, vocabulary, stats_width;
    float cap, smoothing;
};

// Computes one row's statistics in each block, and the gradient of its logits if `d_logits` is given.
KERNEL(cross_entropy, CrossEntropy, 1024, 1) {
    int row = blockIdx.x, stride = blockDim.x * 8;
    unsigned first = a.first ? *a.first : 0;
    bool is_ignored = a.targets[row] == IGNORE_INDEX;
    int target = a.targets[row] - first, real = is_ignored ? 0 : max(0, min(a.columns, a.vocabulary - (int)first));
    const float* logits = a.logits.at<float>(row, 0);
    float inverse_cap = a.cap ? 1.f / a.cap : 0.f;
    auto capped = [&](int column) {
        Vec8 x = load_f32(logits + column, real - column);
        if (a.cap) EACH(i, 8) x[i] = a.cap * quick_tanh(x[i] * inverse_cap);
        return x;
    };

    // The online softmax leaves out the target, so its maximum is the largest other logit, which token
    // accuracy needs.
    float running_max = LOWEST, total = 0, sum = 0, target_logit = 0;
    for (int column = threadIdx.x * 8; column < real; column += stride) {
        Vec8 x = capped(column);
        EACH(i, 8) sum += x[i];
        if (real - column < 8 || (unsigned)(target - column) < 8) {
            EACH(i, 8) {
                if (column + i == target) target_logit = x[i];
                if (column + i == target || column + i >= real) x[i] = minus_infinity();
            }
        }
        float before = running_max;
        EACH(i, 8) running_max = fmaxf(running_max, x[i]);
        total *= quick_exp(before - running_max);
        EACH(i, 8) total += quick_exp(x[i] - running_max);
    }
    float max_other = block_reduce(running_max, Max());
    target_logit = block_reduce(target_logit, Sum());
    bool has_target = target >= 0 && target < real;
    float top = has_target ? fmaxf(max_other, target_logit) : max_other;
    total = block_reduce(total * quick_exp(running_max - top), Sum()) + (has_target ? quick_exp(target_logit - top) : 0.f);
    float lse = real ? top + logf(total) : LOWEST, uniform = a.smoothing / a.vocabulary;
    float expected = (1.f - a.smoothing) * target_logit + (uniform ? uniform * block_reduce(sum, Sum()) : 0.f);
    int at = row * a.stats_width;
    if (a.stats && threadIdx.x == 0) {
        *(RowStats*)(a.stats + at) = is_ignored ? RowStats{} : RowStats{lse, expected, max_other, target_logit};
    }
    if (a.stats && a.stats_width > 4) {
        // The moments take a second pass over the row, so that the loop above stays as short as SFT needs it.
        float weighted = 0, squares = 0;
        for (int column = threadIdx.x * 8; column < real; column += stride) {
            Vec8 x = capped(column);
            EACH(i, 8) {
                float probability = column + i < real ? quick_exp(x[i] - lse) : 0.f;
                weighted += probability * x[i];
                squares += probability * probability;
            }
        }
        weighted = block_reduce(weighted, Sum());
        sum = block_reduce(sum, Sum());
        squares = block_reduce(squares, Sum());
        if (threadIdx.x == 0) {
            a.stats[at + 4] = weighted;
            a.stats[at + 5] = sum / a.vocabulary;
            a.stats[at + 6] = squares;
        }
    }
    if (!a.d_logits) return;

    float d_log_total = a.d_loss ? *a.d_loss : a.d_stats[at];
    float d_expected = a.d_loss ? -d_log_total : a.d_stats[at + 1];
    // This loop starts from the end of the row, which is the most likely part to be still in cache.
    for (int column = (a.columns - 1) / stride * stride + threadIdx.x * 8; column >= 0; column -= stride) {
        Vec8 x = capped(column);
        EACH(i, 8) {
            float share = uniform + (column + i == target ? 1.f - a.smoothing : 0.f), unit = x[i] * inverse_cap;
            float gradient = d_log_total * quick_exp(x[i] - lse) + d_expected * share;
            x[i] = column + i < real ? gradient * (1.f - unit * unit) : 0.f;
        }
        a.d_logits.store(row, column, a.columns - column, x);
    }
}

struct Totals {
    const RowStats* stats;
    float *loss, *correct;
    int rows;
};

KERNEL(loss_totals, Totals, 1024, 1) {
    double loss = 0, correct = 0;
    for (int row = threadIdx.x; row < a.rows; row += blockDim.x) {
        RowStats stats = a.stats[row];
        loss += stats.lse - stats.expected;
        correct += stats.max_other < stats.target_logit;
    }
    loss = block_reduce(loss, Sum());
    correct = block_reduce(correct, Sum());
    if (threadIdx.x == 0) {
        *a.loss = loss;
        *a.correct = correct;
    }
}
