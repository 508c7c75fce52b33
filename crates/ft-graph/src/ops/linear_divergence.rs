use anyhow::{Result, ensure};
use candle_core::DType;

use super::{
    EmbeddingLookup,
    definition::{Definition, Gradient, expect_inputs, unpack},
    softmax::{log_sum_exp, soft_cap},
};
use crate::graph::{
    Builder, CollectiveKind, Dot, LocalValue, Operator, Placement, Primitive, Reduce, Shape, Unary,
    Value,
};

/// `(hidden, weight, mask, teacher's hidden, teacher's weight)`: a student's and a teacher's LM heads,
/// fused with the divergence between their softmaxes, so that a kernel holds only a tile of logits.
///
/// Returns two f32 columns: each row's divergence, and the entropy of the student's softmax. Both
/// are zero where the f32 column `mask` is. The teacher gets no gradient.
///
/// With the student's softmax `p`, the teacher's `q` and `m = (1 - beta) p + beta q`, the divergence
/// is the generalised Jensen-Shannon divergence of Agarwal et al. (arXiv 2306.13649),
/// `beta KL(q ‖ m) + (1 - beta) KL(p ‖ m)`. That vanishes at both ends, so `beta = 0` stands for
/// `KL(q ‖ p)`, and `beta = 1` for `KL(p ‖ q)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearDivergence {
    pub beta: f64,
    /// Divides both models' logits, after any soft cap.
    pub temperature: f32,
    /// The student's soft cap, and the teacher's.
    pub soft_caps: [Option<f32>; 2],
    /// The number of leading rows of each head that count. Any others are padding.
    pub vocabulary: usize,
}

impl LinearDivergence {
    /// The indices among the inputs of the student's hidden states and weight, and of the teacher's.
    pub const HEADS: [[usize; 2]; 2] = [[0, 1], [3, 4]];

    fn log_softmax(
        &self,
        g: &mut Builder<impl Operator>,
        [hidden, weight]: [Value; 2],
        cap: Option<f32>,
    ) -> Value {
        let dot = Dot {
            transposed: [false, true],
            precision: g.dtype(hidden),
            dtype: DType::F32,
        };
        let logits = g.dot(dot, hidden, weight);
        let logits = g.resize(logits, 1, self.vocabulary);
        let logits = soft_cap(g, logits, cap);
        let logits = g.scale(logits, f64::from(self.temperature).recip());
        // Without the peak, the logarithm of the sum is small and loses few digits.
        let fixed = g.detach(logits);
        let peak = g.reduce(Reduce::Max, fixed, 1);
        let shifted = g.sub(logits, peak);
        let log_total = log_sum_exp(g, shifted, 1);
        g.sub(shifted, log_total)
    }

    fn divergence(&self, g: &mut Builder<impl Operator>, student: Value, teacher: Value) -> Value {
        match self.beta {
            0.0 => return kl(g, teacher, student),
            1.0 => return kl(g, student, teacher),
            _ => {}
        }
        let fixed = g.detach(student);
        let is_lower = g.less(fixed, teacher);
        let peak = g.select(is_lower, teacher, fixed);
        let sides = [(student, 1.0 - self.beta), (teacher, self.beta)];
        let [a, b] = sides.map(|(log_probs, share)| {
            let gap = g.sub(log_probs, peak);
            let ratio = g.unary(Unary::Exp, gap);
            g.scale(ratio, share)
        });
        let sum = g.add(a, b);
        let log = g.unary(Unary::Log, sum);
        let mixture = g.add(log, peak);
        let [a, b] = sides.map(|(log_probs, share)| {
            let kl = kl(g, log_probs, mixture);
            g.scale(kl, share)
        });
        g.add(a, b)
    }
}

/// The mean of each row of `x` under the distribution with these log-probabilities.
fn expectation(g: &mut Builder<impl Operator>, log_probs: Value, x: Value) -> Value {
    let probs = g.unary(Unary::Exp, log_probs);
    let terms = g.mul(probs, x);
    g.reduce(Reduce::Sum, terms, 1)
}

/// `KL(a ‖ b)` for each row of two matrices of log-probabilities.
fn kl(g: &mut Builder<impl Operator>, a: Value, b: Value) -> Value {
    let log_ratios = g.sub(a, b);
    expectation(g, a, log_ratios)
}

impl<O: Operator + From<Self> + From<EmbeddingLookup>> Definition<O> for LinearDivergence {
    fn name(&self) -> &'static str {
        "LinearDivergence"
    }

    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        let [hidden, _, mask, ..] = expect_inputs::<5>(inputs)?;
        let rows = hidden.matrix()?.0;
        mask.expect(DType::F32, &[rows, 1])?;
        for [own, weight] in Self::HEADS.map(|head| head.map(|input| inputs[input])) {
            let (entries, width) = weight.matrix()?;
            own.expect(hidden.dtype, &[rows, width])?;
            ensure!(
                entries >= self.vocabulary,
                "{weight} lacks part of the vocabulary"
            );
        }
        Ok(vec![mask.clone(); 2])
    }

    fn decompose(&self, g: &mut Builder<O>, inputs: &[Value]) -> Vec<Value> {
        let [student, teacher] = [0, 1].map(|side| {
            let head = Self::HEADS[side].map(|input| inputs[input]);
            self.log_softmax(g, head, self.soft_caps[side])
        });
        let teacher = g.detach(teacher);
        let divergence = self.divergence(g, student, teacher);
        let negated = expectation(g, student, student);
        let entropy = g.scale(negated, -1.0);
        let zero = g.constant(inputs[2], 0.0);
        let is_skipped = g.equal(inputs[2], zero);
        Vec::from([divergence, entropy].map(|x| g.masked_fill(x, is_skipped, 0.0)))
    }

    fn gradient(&self) -> Gradient<O> {
        Gradient::WithForward
    }

    fn accumulates(&self) -> bool {
        true
    }

    /// The ranks gather both heads and share the rows. Sharing the vocabulary would compute every
    /// logit three times, since the Jensen-Shannon divergence needs both finished softmaxes, and its
    /// gradient the finished divergence.
    fn shard(&self, g: &mut Builder<O>, inputs: &[LocalValue]) -> Option<Vec<LocalValue>> {
        let [hidden, weight, mask, teacher_hidden, teacher_weight] = unpack(inputs);
        let by_row = [hidden, mask, teacher_hidden];
        let weights = [weight, teacher_weight];
        if !LocalValue::all_replicated(&by_row)
            || weights.iter().any(|it| it.placement == Placement::Partial)
        {
            return None;
        }
        let [weight, teacher_weight] = weights.map(|it| match it.placement {
            Placement::Shard { partition, .. } => g.gather_partitions(partition, it.value),
            _ => it.value,
        });
        let (group, rows) = (g.graph.mesh.tensor_group(), g.dims(hidden.value)[0]);
        let (share, index) = (rows.div_ceil(group.size), g.group_index(group));
        let (length, own) = (
            g.constant(index, share as f64),
            g.primitive(Primitive::Iota(share), &[]),
        );
        let first = g.mul(index, length);
        let own = g.add(own, first);
        let [hidden, mask, teacher_hidden] = by_row.map(|it| {
            let padded = g.resize(it.value, 0, share * group.size);
            g.apply(EmbeddingLookup::plain(g.dtype(padded)), &[padded, own])
        });
        let inputs = [hidden, weight, mask, teacher_hidden, teacher_weight];
        let outputs = g.apply_all(*self, &inputs).into_iter().map(|own| {
            let all = g.collective(CollectiveKind::AllGather, group, own);
            Placement::Replicate.of(g.resize(all, 0, rows))
        });
        Some(outputs.collect())
    }
}
