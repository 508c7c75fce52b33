// Tiles of bf16 heads in shared memory, and matmuls of them on tensor cores.
//
// A warpgroup of four warps computes 64 rows. Hopper's wgmma and other GPUs' mma lay out their accumulators
// alike, so the kernels are written once, over `multiply` and `accumulate`.
#pragma once
#include "common.cuh"

// A head is padded to PANELS panels of 64 columns.
constexpr int WIDTH = PANELS * 64;

FN int lane() { return threadIdx.x % 32; }
FN int group() { return threadIdx.x / 128; }

// One thread's fragment of a warpgroup's 64 by N f32 accumulators.
template <int N> struct Accumulators {
    float v[N / 2];
    FN float& operator[](int i) { return v[i]; }

    // A thread holds two rows, called sides, and in each a pair of adjacent columns out of every eight.
    static FN int side(int i) { return i / 2 % 2; }
    static FN int row(int side) { return threadIdx.x % 128 / 32 * 16 + lane() / 4 + side * 8; }
    static FN int column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
};

// Accumulators rounded to bf16 in registers, to be the left operand of the next matmul.
template <int N> struct Bf16Fragment {
    unsigned pairs[N / 4];
    FN Bf16Fragment(Accumulators<N>& sums) { EACH(i, N / 4) pairs[i] = pack_bf16(sums[2 * i], sums[2 * i + 1]); }
};

// A tile in shared memory, stored panel after panel, with each row's eight 16-byte chunks permuted by the
// row's number. That is wgmma's 128-byte swizzle, and it also keeps ldmatrix free of bank conflicts.
template <int ROWS> struct Tile {
    static constexpr int PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;
    // The tile's offset in shared memory, in bytes.
    int start;

    // The sub-tile that starts at this row, a multiple of eight, and at this panel.
    FN Tile from(int row, int panel = 0) const { return {start + row * 128 + panel * PANEL_BYTES}; }

    FN int offset(int row, int chunk) const { return start + chunk / 8 * PANEL_BYTES + row * 128 + ((chunk ^ row) & 7) * 16; }
    FN unsigned address(int row, int chunk) const { return shared_address(shared_memory()) + offset(row, chunk); }

    // Divides the 16-byte chunks of one head among the block's threads, and calls `use` with each chunk's
    // offset in the tile, its address in `x`, and whether it is in bounds.
    template <int THREADS, class Use>
    FN void each_chunk(const View& x, int first, int rows, int head, int head_dim, Use use) const {
        constexpr int CHUNKS = WIDTH / 8, STEP = THREADS / CHUNKS;
        int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        int left = chunk * 8 < head_dim ? rows - first - row : 0;
        unsigned short* place = x.at<unsigned short>(first + row, head * head_dim + chunk * 8);
        EACH(i, ROWS / STEP) {
            use(offset(row + i * STEP % 8, chunk) + i * STEP / 8 * 1024, place, i * STEP < left);
            place += STEP * x.stride;
        }
    }

    // Starts an asynchronous load of the tile. Elements out of bounds become zeros.
    template <int THREADS> FN void load(const View& x, int first, int rows, int head, int head_dim) const {
        each_chunk<THREADS>(x, first, rows, head, head_dim, [](int offset, const void* from, bool is_present) {
            copy_async(shared_address(shared_memory()) + offset, from, is_present);
        });
    }

    // The same load, of the rows of `x` that `listed` names from its element `first` up to `end`.
    template <int THREADS> FN void load_listed(const View& x, const unsigned* listed, int first, int end, int head, int head_dim) const {
        constexpr int CHUNKS = WIDTH / 8, STEP = THREADS / CHUNKS;
        int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        _Pragma("unroll 2") for (; row < ROWS; row += STEP) {
            bool is_present = chunk * 8 < head_dim && first + row < end;
            const void* from = x.at<unsigned short>(is_present ? listed[first + row] : 0, head * head_dim + chunk * 8);
            copy_async(address(row, chunk), from, is_present);
        }
    }

    // Writes a warpgroup's accumulators to the tile as bf16, with a scale for each of the thread's two
    // rows.
    template <int N> FN void put(Accumulators<N>& sums, const float (&scales)[2]) const {
        EACH(i, N / 4) {
            char* chunk = shared_memory() + offset(Accumulators<N>::row(i % 2), i / 2);
            ((unsigned*)chunk)[lane() % 4] = pack_bf16(sums[2 * i] * scales[i % 2], sums[2 * i + 1] * scales[i % 2]);
        }
    }

    template <int THREADS> FN void store(const View& y, int first, int rows, int head, int head_dim) const {
        each_chunk<THREADS>(y, first, rows, head, head_dim, [](int offset, void* to, bool is_present) {
            if (is_present) *(Words*)to = *(const Words*)(shared_memory() + offset);
        });
    }
};

#if HAS_WGMMA

// The wgmma descriptor of a swizzled tile, whose groups of eight rows are 1,024 bytes apart.
template <int ROWS> FN unsigned long long descriptor(Tile<ROWS> tile) {
    constexpr unsigned long long LAYOUT = 1ull << 62 | 64ull << 32 | Tile<ROWS>::PANEL_BYTES / 16 << 16;
    return LAYOUT | tile.address(0, 0) / 16;
}

// Starts the asynchronous matmul sums = (64 rows of a) (N rows of b)^T, plus the old sums if ADDS.
template <bool ADDS = false, int N, int A, int B> FN void multiply(Accumulators<N>& sums, Tile<A> a, Tile<B> b) {
    unsigned long long left = descriptor(a), right = descriptor(b);
    if constexpr (ADDS) {
        EACH(i, N / 2) pin(sums[i]);
    }
    wgmma_begin();
    wgmma_shared<N, ADDS>(sums.v, left, right);
    UNROLL for (int k = 1; k < WIDTH / 16; ++k) {
        wgmma_shared<N, 1>(sums.v, left + k / 4 * a.PANEL_BYTES / 16 + k % 4 * 2, right + k / 4 * b.PANEL_BYTES / 16 + k % 4 * 2);
    }
    wgmma_commit();
}

// Starts the asynchronous matmul sums += a (DEPTH rows and N columns of b).
template <int N, int DEPTH, int B> FN void accumulate(Accumulators<N>& sums, Bf16Fragment<DEPTH> a, Tile<B> b) {
    constexpr int AT_ONCE = N < 128 ? N : 128;
    unsigned long long right = descriptor(b);
    EACH(i, DEPTH / 4) pin(a.pairs[i]);
    EACH(i, N / 2) pin(sums[i]);
    wgmma_begin();
    EACH(k, DEPTH / 16) EACH(part, N / AT_ONCE) {
        wgmma_registers<AT_ONCE>(sums.v + part * 64, a.pairs + 4 * k, right + k * 128 + part * b.PANEL_BYTES / 8);
    }
    wgmma_commit();
}

// Waits for these accumulators, leaving the last LATER matmuls in flight.
template <int LATER = 0, int N> FN void await(Accumulators<N>& sums) {
    wgmma_wait<LATER>();
    EACH(i, N / 2) pin(sums[i]);
}

#else

template <bool ADDS = false, int N, int A, int B> FN void multiply(Accumulators<N>& sums, Tile<A> a, Tile<B> b) {
    if constexpr (!ADDS) sums = {};
    unsigned lefts = a.address(threadIdx.x % 128 / 32 * 16 + lane() % 16, lane() / 16);
    unsigned rights = b.address(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
    EACH(k, WIDTH / 16) {
        unsigned left[4], right[4];
        load_matrices<false>(left, (lefts ^ k % 4 * 32) + k / 4 * a.PANEL_BYTES);
        EACH(n, N / 16) {
            load_matrices<false>(right, (rights ^ k % 4 * 32) + k / 4 * b.PANEL_BYTES + n * 2048);
            EACH(half, 2) mma(sums.v + 8 * n + 4 * half, left, right + 2 * half);
        }
    }
}

template <int N, int DEPTH, int B> FN void accumulate(Accumulators<N>& sums, Bf16Fragment<DEPTH> a, Tile<B> b) {
    unsigned rights = b.address(lane() % 16, lane() / 16);
    EACH(k, DEPTH / 16) EACH(n, N / 16) {
        unsigned right[4];
        load_matrices<true>(right, (rights ^ n % 4 * 32) + n / 4 * b.PANEL_BYTES + k * 2048);
        EACH(half, 2) mma(sums.v + 8 * n + 4 * half, a.pairs + 4 * k, right + 2 * half);
    }
}

template <int LATER = 0, int N> FN void await(Accumulators<N>&) {}

#endif

// A software pipeline of `count` steps. With two STAGES, the next step's tiles load while `use` works on
// the current ones. `load` and `use` are given the step and its stage.
template <class Load, class Use> FN void stream(int count, Load load, Use use) {
    if (STAGES > 1 && count > 0) load(0, 0);
    for (int step = 0; step < count; ++step) {
        if (STAGES == 1) {
            __syncthreads();
            load(step, 0);
        }
        await_copies();
        __syncthreads();
        if (STAGES > 1 && step + 1 < count) load(step + 1, (step + 1) % STAGES);
        use(step, step % STAGES);
    }
    await_copies();
    __syncthreads();
}
