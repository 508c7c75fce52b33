// Draws a token from each row of logits, as ops::Sample defines it. A block takes one row, and a thread
// every blockDim.x-th column of it. No sum uses atomics, so a draw is reproducible.
#include "common.cuh"
#include "random.cuh"

constexpr unsigned NONE = ~0u;
constexpr int INFINITY_BITS = 0x7f800000, EIGHT_BITS = 0x41000000, DOUBLING = 1 << 23;

struct Sample {
    View logits, settings, amounts;
    const unsigned *keys, *targets, *entries;
    unsigned* tokens;
    float *logprobs, *lse, *entropies;
    // A row of `vocabulary` numbers for each row of logits.
    float* scratch;
    int columns, vocabulary, entry_count;
    unsigned salt;
    float floor;
};

// Copies the row's logits to `row`, applies their penalties and biases, and returns the largest.
FN float load_adjusted(const Sample& a, float* row) {
    const float* logits = a.logits.at<float>(blockIdx.x, 0);
    for (int column = threadIdx.x; column < a.vocabulary; column += blockDim.x) row[column] = logits[column];
    unsigned start = blockIdx.x * a.columns;
    int first = 0;
    for (int end = a.entry_count; first < end;) {
        int middle = first + (end - first) / 2;
        if (a.entries[middle] < start) first = middle + 1; else end = middle;
    }
    __syncthreads();
    for (int entry = first + threadIdx.x; entry < a.entry_count; entry += blockDim.x) {
        unsigned column = a.entries[entry] - start;
        if (column >= (unsigned)a.vocabulary) break;
        float x = row[column], penalty = a.amounts.get(entry, 0);
        row[column] = (x < 0 ? x * penalty : x / penalty) + a.amounts.get(entry, 1);
    }
    __syncthreads();
    float peak = minus_infinity();
    for (int column = threadIdx.x; column < a.vocabulary; column += blockDim.x) peak = fmaxf(peak, row[column]);
    return block_reduce(peak, Max());
}

// Applies a SampleFilter to the tokens whose gap is at most `cutoff`, and returns the new cutoff. It bisects
// on the bits of the gap. Each thread overwrites its part of the row with a list of its undecided gaps, which
// soon is short.
template <class Mass, class Limit> FN float filter(const Sample& a, float* row, float cutoff, Mass mass, Limit limit_of) {
    float peak = load_adjusted(a, row), total = 0, ahead = 0;
    int end = threadIdx.x;
    for (int column = threadIdx.x; column < a.vocabulary; column += blockDim.x) {
        float gap = peak - row[column];
        if (!(gap <= cutoff)) continue;
        total += mass(gap);
        row[end] = gap;
        end += blockDim.x;
    }
    float limit = limit_of(block_reduce(total, Sum()));
    int kept = 0, dropped = INFINITY_BITS;
    while (dropped - kept > 1) {
        // Most gaps are tens and most cutoffs are smaller, so the search starts by doubling from eight.
        int pivot = dropped < INFINITY_BITS ? kept + (dropped - kept) / 2 : min(max(kept + DOUBLING, EIGHT_BITS), dropped - 1);
        int listed = end;
        float below = 0;
        end = threadIdx.x;
        for (int at = threadIdx.x; at < listed; at += blockDim.x) {
            float gap = row[at];
            if (gap < __uint_as_float(kept) || gap >= __uint_as_float(dropped)) continue;
            if (gap < __uint_as_float(pivot)) below += mass(gap);
            row[end] = gap;
            end += blockDim.x;
        }
        below = ahead + block_reduce(below, Sum());
        if (below < limit) kept = pivot, ahead = below; else dropped = pivot;
    }
    return fminf(cutoff, __uint_as_float(kept));
}

FN int draw(const Sample& a) {
    float* row = a.scratch + (long long)blockIdx.x * a.vocabulary;
    float temperature = a.settings.get(blockIdx.x, 0), top_k = a.settings.get(blockIdx.x, 1);
    float top_p = a.settings.get(blockIdx.x, 2), min_p = a.settings.get(blockIdx.x, 3);
    bool is_greedy = temperature == 0;
    auto weight = [&](float gap) { return expf(-gap / temperature); };
    float cutoff = is_greedy ? 0.f : -minus_infinity();
    if (!is_greedy && top_k != 0) cutoff = filter(a, row, cutoff, [](float) { return 1.f; }, [&](float) { return top_k; });
    if (!is_greedy && top_p != 1) cutoff = filter(a, row, cutoff, weight, [&](float total) { return top_p * total; });

    float peak = load_adjusted(a, row), best = minus_infinity();
    unsigned key = fold(a.keys[blockIdx.x], a.salt);
    int token = a.vocabulary - 1;
    for (int column = threadIdx.x; column < a.vocabulary; column += blockDim.x) {
        float gap = peak - row[column];
        if (!(gap <= cutoff) || (!is_greedy && weight(gap) < min_p)) continue;
        float score = is_greedy ? 0.f : -gap / temperature - logf(-logf(uniform(key, column) + a.floor));
        if (score > best) best = score, token = column;
    }
    bool is_best = best == block_reduce(best, Max());
    return block_reduce(is_best ? token : a.vocabulary - 1, Min());
}

KERNEL(sample, Sample, 1024, 1) {
    unsigned token = a.targets[blockIdx.x];
    if (token == NONE) token = draw(a);
    const float* logits = a.logits.at<float>(blockIdx.x, 0);
    float peak = minus_infinity(), total = 0;
    for (int column = threadIdx.x; column < a.columns; column += blockDim.x) peak = fmaxf(peak, logits[column]);
    peak = block_reduce(peak, Max());
    float temperature = a.settings.get(blockIdx.x, 0), tempered = 0, sum = 0;
    float inverse = temperature == 0 ? 1.f : 1.f / temperature;
    for (int column = threadIdx.x; column < a.columns; column += blockDim.x) {
        float shifted = logits[column] - peak, weight = expf(shifted * inverse);
        total += expf(shifted);
        tempered += weight;
        if (weight > 0) sum += weight * shifted * inverse;
    }
    float lse = peak + logf(block_reduce(total, Sum()));
    tempered = block_reduce(tempered, Sum());
    sum = block_reduce(sum, Sum());
    if (threadIdx.x > 0) return;
    a.tokens[blockIdx.x] = token;
    a.logprobs[blockIdx.x] = logits[token] - lse;
    a.lse[blockIdx.x] = lse;
    a.entropies[blockIdx.x] = logf(tempered) - sum / tempered;
}
