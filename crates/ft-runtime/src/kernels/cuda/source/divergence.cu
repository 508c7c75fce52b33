// The divergence between a student's and a teacher's softmax, and its gradient, from chunks of f32 logits.
#include "common.cuh"

struct Divergence {
    View student, teacher, d_logits;
    // Columns with an element for each row. `cotangent` is absent if `d_logits` is.
    View mask, cotangent, divergence, entropy;
    // `d_logits` has `columns` columns, and those beyond the vocabulary are zeroed.
    int columns, vocabulary;
    // The student's and the teacher's shares of the mixture: `1 - beta` and `beta`.
    float of_student, of_teacher;
    float inverse_temperature, student_cap, teacher_cap;
};

// One row's softmax, of which a block's threads each read a part.
struct Softmax {
    const float* logits;
    int count;
    float cap, scale, peak, log_total;

    FN Softmax(const float* logits, int count, float cap, float scale) : logits(logits), count(count), cap(cap), scale(scale) {
        float running_max = LOWEST, total = 0;
        for (int column = threadIdx.x * 8; column < count; column += blockDim.x * 8) {
            Vec8 x = tempered(column);
            float before = running_max;
            EACH(i, 8) running_max = fmaxf(running_max, x[i]);
            total *= quick_exp(before - running_max);
            EACH(i, 8) total += quick_exp(x[i] - running_max);
        }
        peak = block_reduce(running_max, Max());
        log_total = logf(block_reduce(total * quick_exp(running_max - peak), Sum()));
    }

    // Eight logits after the soft cap and the temperature. Those past the row's end have no probability.
    FN Vec8 tempered(int column) const {
        Vec8 x = load_f32(logits + column, count - column);
        if (cap) EACH(i, 8) x[i] = cap * quick_tanh(x[i] / cap);
        EACH(i, 8) x[i] = column + i < count ? x[i] * scale : LOWEST;
        return x;
    }

    FN float log_prob(float logit) const { return logit - peak - log_total; }
};

// The logarithm of the student's probability over the mixture's, given that over the teacher's. The
// mixture is taken relative to the larger of the two, so that nothing underflows.
FN float log_over_mixture(float gap, float of_student, float of_teacher) {
    if (!of_student) return gap;
    float ratio = quick_exp(-fabsf(gap));
    return gap < 0 ? gap - logf(of_student * ratio + of_teacher) : -logf(of_student + of_teacher * ratio);
}

// Computes one row's divergence and entropy in each block, and the gradient of the student's logits if
// `d_logits` is given.
KERNEL(divergence, Divergence, 512, 1) {
    int row = blockIdx.x, stride = blockDim.x * 8, count = a.mask.get(row, 0) != 0 ? a.vocabulary : 0;
    Softmax student(a.student.at<float>(row, 0), count, a.student_cap, a.inverse_temperature);
    Softmax teacher(a.teacher.at<float>(row, 0), count, a.teacher_cap, a.inverse_temperature);
    bool is_forward = !a.of_teacher, is_reverse = !a.of_student;

    float student_kl = 0, teacher_kl = 0, entropy = 0;
    for (int column = threadIdx.x * 8; column < count; column += stride) {
        Vec8 x = student.tempered(column), y = teacher.tempered(column);
        EACH(i, 8) {
            float log_p = student.log_prob(x[i]), log_q = teacher.log_prob(y[i]), p = quick_exp(log_p), gap = log_p - log_q;
            entropy -= p * log_p;
            if (!is_forward) student_kl += p * log_over_mixture(gap, a.of_student, a.of_teacher);
            if (!is_reverse) teacher_kl += quick_exp(log_q) * log_over_mixture(-gap, a.of_teacher, a.of_student);
        }
    }
    student_kl = block_reduce(student_kl, Sum());
    teacher_kl = block_reduce(teacher_kl, Sum());
    entropy = block_reduce(entropy, Sum());
    float student_share = is_reverse ? 1.f : a.of_student, teacher_share = is_forward ? 1.f : a.of_teacher;
    if (threadIdx.x == 0) {
        a.divergence.set(row, 0, student_share * student_kl + teacher_share * teacher_kl);
        a.entropy.set(row, 0, entropy);
    }
    if (!a.d_logits) return;

    float factor = a.cotangent.get(row, 0) * a.inverse_temperature;
    float inverse_cap = a.student_cap ? 1.f / (a.student_cap * a.inverse_temperature) : 0.f;
    for (int column = threadIdx.x * 8; column < a.columns; column += stride) {
        Vec8 x = student.tempered(column), y = teacher.tempered(column);
        EACH(i, 8) {
            float log_p = student.log_prob(x[i]), log_q = teacher.log_prob(y[i]), p = quick_exp(log_p), unit = x[i] * inverse_cap;
            float slope = is_forward ? p - quick_exp(log_q)
                                     : student_share * p * (log_over_mixture(log_p - log_q, a.of_student, a.of_teacher) - student_kl);
            x[i] = column + i < count ? factor * slope * (1.f - unit * unit) : 0.f;
        }
        a.d_logits.store(row, column, a.columns - column, x);
    }
}
