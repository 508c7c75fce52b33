// The tables that describe a ragged batch to cuDNN.
#include "common.cuh"

constexpr int MAX_SEQUENCES = 512, MAX_TENSORS = 9, PITCH = MAX_SEQUENCES + 2;

// The sequences are kernel arguments, so nothing has to be uploaded or kept for them.
struct RaggedTables {
    long long* offsets;
    int* lengths;
    int strides[MAX_TENSORS];
    int starts[MAX_SEQUENCES + 1];
};

// Writes each sequence's length, and for each tensor the offset in elements at which the sequence starts.
KERNEL(ragged_tables, RaggedTables, 256, 1) {
    int sequence = blockIdx.x * 256 + threadIdx.x;
    if (sequence > MAX_SEQUENCES) return;
    EACH(tensor, MAX_TENSORS) a.offsets[tensor * PITCH + sequence] = (long long)a.starts[sequence] * a.strides[tensor];
    if (sequence < MAX_SEQUENCES) a.lengths[sequence] = a.starts[sequence + 1] - a.starts[sequence];
}
