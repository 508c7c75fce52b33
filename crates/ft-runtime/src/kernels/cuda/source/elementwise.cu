// Elementwise kernels: copies, conversions, additions, multiplications, dropout, clamps, and a general kernel
// for the graph's primitives.
#include "common.cuh"
#include "random.cuh"

struct Copy {
    View from, addend, to;
    int rows, columns;
    unsigned first_block;
};

// to = from + addend, for several matrices of any types. With no `from` it writes zeros.
KERNEL(copy, Jobs<Copy>, 256, 1) {
    const Copy& job = a.own();
    Run run(blockIdx.x - job.first_block, job.rows, job.columns);
    Vec8 x = job.from ? run.load(job.from) : Vec8{};
    if (job.addend) {
        Vec8 addend = run.load(job.addend);
        EACH(i, 8) x[i] += addend[i];
    }
    run.store(job.to, x);
}

struct Multiply {
    View x, other, y;
    int rows, columns;
    float factor;
};

// y = x * other * factor, where `other` may be absent.
KERNEL(multiply, Multiply, 256, 1) {
    Run run(blockIdx.x, a.rows, a.columns);
    Vec8 x = run.load(a.x);
    if (a.other) {
        Vec8 other = run.load(a.other);
        EACH(i, 8) x[i] *= other[i];
    }
    EACH(i, 8) x[i] *= a.factor;
    run.store(a.y, x);
}

struct SumTerms {
    View terms, y;
    int rows, columns, count;
};

// y = the sum of `count` matrices, which lie one below another.
KERNEL(sum_terms, SumTerms, 256, 1) {
    Run run(blockIdx.x, a.rows, a.columns);
    Vec8 sum = {};
    for (int term = 0; term < a.count; ++term) {
        Vec8 x = a.terms.load((long long)term * a.rows + run.row, run.column, run.count);
        EACH(i, 8) sum[i] += x[i];
    }
    run.store(a.y, sum);
}

struct Dropout {
    View x, y;
    const unsigned *keys, *first;
    int rows, columns;
    unsigned salt;
    float rate;
};

KERNEL(dropout, Dropout, 256, 1) {
    Run run(blockIdx.x, a.rows, a.columns);
    if (run.count <= 0) return;
    Vec8 x = run.load(a.x);
    unsigned key = fold(a.keys[run.row], a.salt), column = run.column + (a.first ? *a.first : 0);
    float scale = 1.f / (1.f - a.rate);
    EACH(i, 8) x[i] = uniform(key, column + i) < a.rate ? 0.f : x[i] * scale;
    run.store(a.y, x);
}

struct Clamp {
    View x, dy, total, y;
    const float *low, *high;
    int rows, columns;
};

// Limits x to a range. With `dy`, it writes the gradient of x instead, plus any running total.
KERNEL(clamp, Clamp, 256, 1) {
    Run run(blockIdx.x, a.rows, a.columns);
    if (run.count <= 0) return;
    Vec8 x = run.load(a.x);
    float low = *a.low, high = *a.high;
    if (a.dy) {
        Vec8 dy = run.load(a.dy), total = a.total ? run.load(a.total) : Vec8{};
        EACH(i, 8) x[i] = total[i] + (x[i] < low || x[i] > high ? 0.f : dy[i]);
    } else {
        EACH(i, 8) x[i] = x[i] > high ? high : x[i] < low ? low : x[i];
    }
    run.store(a.y, x);
}

// Reads an element as a double, which holds every value of every supported type exactly.
FN double read(const View& x, long long row, int column) {
    switch (x.type) {
        case F32: return *x.at<float>(row, column);
        case BF16: return __uint_as_float((unsigned)*x.at<unsigned short>(row, column) << 16);
        case U32: return *x.at<unsigned>(row, column);
        default: return *x.at<unsigned char>(row, column);
    }
}

FN void write(const View& y, long long row, int column, double value) {
    switch (y.type) {
        case F32: *y.at<float>(row, column) = value; break;
        case BF16: *y.at<unsigned short>(row, column) = pack_bf16(value, 0.f); break;
        case U32: *y.at<unsigned>(row, column) = (long long)value; break;
        default: *y.at<unsigned char>(row, column) = (long long)value;
    }
}

enum Function { FILL, IOTA, SAME, FIRST, TRANSPOSE, UNIFORM, EXP, LOG, SQRT, TANH, ERF, ABS, FLOOR, SCALE, ADD, SUB, MUL, DIV, EQUAL, LESS, SELECT, ROW_SUM, ROW_MAX, COLUMN_SUM, COLUMN_MAX };

struct Primitive {
    View x[3], y;
    // The constant of FILL and SCALE, the salt of UNIFORM, or the length of the axis that a reduction runs over.
    double number;
    int rows, columns;
    Function function;
};

FN double evaluate(const Primitive& a, int row, int column) {
    auto x = [&](int operand) { return read(a.x[operand], row, column); };
    switch (a.function) {
        case FILL: return a.number;
        case IOTA: return column;
        case SAME: return x(0);
        case FIRST: return read(a.x[0], row, 0);
        case TRANSPOSE: return read(a.x[0], column, row);
        case UNIFORM: return uniform(fold(read(a.x[0], 0, row), a.number), column);
        case EXP: return expf(x(0));
        case LOG: return logf(x(0));
        case SQRT: return sqrtf(x(0));
        case TANH: return tanhf(x(0));
        case ERF: return erff(x(0));
        case ABS: return fabsf(x(0));
        case FLOOR: return floorf(x(0));
        case SCALE: return x(0) * a.number;
        case ADD: return x(0) + x(1);
        case SUB: return x(0) - x(1);
        case MUL: return x(0) * x(1);
        case DIV: return x(0) / x(1);
        case EQUAL: return x(0) == x(1);
        case LESS: return x(0) < x(1);
        case SELECT: return x(0) != 0 ? x(1) : x(2);
        default: break;
    }
    bool along_row = a.function <= ROW_MAX, sums = a.function == ROW_SUM || a.function == COLUMN_SUM;
    double total = sums ? 0 : minus_infinity();
    for (int i = 0; i < (int)a.number; ++i) {
        double term = along_row ? read(a.x[0], row, i) : read(a.x[0], i, column);
        total = sums ? total + term : Max()(total, term);
    }
    return total;
}

// Runs any primitive, with a thread for each output element. It is slow, but models use it on only a few
// numbers for each token.
KERNEL(primitive, Primitive, 256, 1) {
    long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    int row = index / a.columns, column = index % a.columns;
    if (row < a.rows) write(a.y, row, column, evaluate(a, row, column));
}
