use anyhow::{Result, ensure};
use candle_core::DType;

use super::{
    QuantizedMatmul, QuantizedScheme, QuantizedType,
    definition::{Definition, Gradient, expect_at_least, unpack},
    softmax::{log_sum_exp, soft_cap},
};
use crate::graph::{
    Builder, CollectiveKind, Dot, LocalValue, Operator, Placement, Primitive, Reduce, Shape, Unary,
    Value,
};

/// `(hidden, weight, targets, first)`: the softmax statistics of one partition of an LM head. A
/// head is one partition, or is partitioned by vocabulary, between tensor-parallel ranks or into
/// frozen and trainable rows. `weight` holds the head's rows from the u32 scalar `first` on, and rows beyond the
/// vocabulary are padding.
///
/// The op returns four f32 statistics for each row, which are all zero if the row's target is
/// ignored:
///
/// 0. the log of the sum of `exp(logit)`;
/// 1. `(1 - smoothing) * target's logit + smoothing * sum of logits / vocabulary`;
/// 2. the largest logit but the target's, or [`Self::ABSENT`];
/// 3. the target's logit, or zero if it is in another partition.
///
/// With `moments`, three more follow, in which `p` is the softmax over this partition:
///
/// 4. the sum of `p * logit`;
/// 5. the sum of the logits, over `vocabulary`;
/// 6. the sum of `p²`.
///
/// Only the first two statistics are differentiable. [`Self::per_token`] turns the statistics of all
/// partitions into log-probabilities.
///
/// If the outputs of [`QuantizeWeight`](super::QuantizeWeight) for [`Self::INT8`] follow as further
/// inputs, only each target's logit comes from `weight`, which must be frozen, and the others from them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VocabParallelLogProbs {
    pub soft_cap: Option<f32>,
    pub smoothing: f32,
    /// The size of the full vocabulary.
    pub vocabulary: usize,
    /// Whether the op also returns the statistics from which [`Self::moments`] are computed.
    pub moments: bool,
    /// Whether a second output holds, for each row, the f32 sum of the head's rows other than the
    /// target's, weighted by `p` and the soft cap's derivative. The backward op then needs no logits.
    pub saves_weighted_rows: bool,
}

/// Figures about each row's whole distribution, under TRL's names. They are f32 vectors that have no
/// gradient, and are zero where the target is ignored.
#[derive(Clone, Copy, Debug)]
pub struct LogitMoments {
    pub entropy: Value,
    /// The mean of the logits over the vocabulary.
    pub mean_logit: Value,
    /// The log of the sum of the squared probabilities.
    pub log_sum_sq_probs: Value,
}

/// A partition's logits, after any soft cap.
#[derive(Clone, Copy)]
pub(super) struct PartitionLogits {
    /// The logits, with [`VocabParallelLogProbs::ABSENT`] for padding.
    masked: Value,
    /// The logits, with zero for padding.
    summed: Value,
    is_target: Value,
}

/// Two f32 vectors with an element for each row. Both are zero where the target is ignored.
#[derive(Clone, Copy, Debug)]
pub struct TokenLogProbs {
    /// The target's log-probability. With label smoothing, it is the expected log-probability
    /// under the smoothed target distribution.
    pub log_prob: Value,
    /// One if the target has the largest logit, and otherwise zero. It has no gradient.
    pub is_top1: Value,
}

impl VocabParallelLogProbs {
    /// The logit given to padding rows. It is finite so that a partition of nothing but padding
    /// gives no NaN.
    pub const ABSENT: f32 = -1e18;
    pub(super) const IGNORED: u32 = u32::MAX;

    /// The scheme of a head's quantised copy.
    pub const INT8: QuantizedScheme = QuantizedScheme {
        dtype: QuantizedType::Int8,
        is_head: true,
    };

    /// The number of statistics for each row.
    pub fn columns(self) -> usize {
        if self.moments { 7 } else { 4 }
    }

    /// The shape of the second output, for these hidden states.
    pub fn weighted_rows(hidden: &Shape) -> Shape {
        hidden.with_dtype(DType::F32)
    }

    pub(super) fn check_shapes(
        [hidden, weight, targets]: [&Shape; 3],
        quantized: &[&Shape],
    ) -> Result<()> {
        let ((rows, width), dims) = (hidden.matrix()?, weight.matrix()?);
        ensure!(dims.1 == width, "{weight} is not a head for {hidden}");
        ensure!(
            quantized.is_empty()
                || quantized
                    .iter()
                    .copied()
                    .eq(&Self::INT8.shapes(dims.into())),
            "the further inputs are not a quantised copy of {weight}"
        );
        targets.expect(DType::U32, &[rows])
    }

    fn uncapped_logits(
        g: &mut Builder<impl Operator + From<QuantizedMatmul>>,
        [hidden, weight, is_target]: [Value; 3],
        quantized: &[Value],
    ) -> Value {
        let dot = Dot {
            transposed: [false, true],
            precision: g.dtype(hidden),
            dtype: DType::F32,
        };
        let exact = g.dot(dot, hidden, weight);
        let &[codes, row_scales, column_scales, mean] = quantized else {
            return exact;
        };
        let op = QuantizedMatmul {
            scheme: Self::INT8,
            dims: unpack(&g.dims(weight)),
            transposed: true,
            dtype: DType::F32,
        };
        let hidden = g.to_f32(hidden);
        let centred = g.apply(op, &[hidden, codes, row_scales, column_scales]);
        let mean_logit = g.dot(
            Dot {
                precision: DType::F32,
                ..dot
            },
            hidden,
            mean,
        );
        let others = g.add(centred, mean_logit);
        g.select(is_target, exact, others)
    }

    /// The logits of the head's rows that have these vocabulary `ids`. Rows that the `padding` mask
    /// marks are left out.
    pub(super) fn logits(
        &self,
        g: &mut Builder<impl Operator + From<QuantizedMatmul>>,
        [hidden, weight, targets]: [Value; 3],
        quantized: &[Value],
        ids: Value,
        padding: Option<Value>,
    ) -> PartitionLogits {
        let targets = g.reshape(targets, &[g.dims(hidden)[0], 1]);
        let is_target = g.equal(ids, targets);
        let logits = Self::uncapped_logits(g, [hidden, weight, is_target], quantized);
        let logits = soft_cap(g, logits, self.soft_cap);
        let [summed, masked] = [0.0, Self::ABSENT].map(|number| {
            padding.map_or(logits, |padding| {
                g.masked_fill(logits, padding, number.into())
            })
        });
        PartitionLogits {
            masked,
            summed,
            is_target,
        }
    }

    /// The first four statistics of each row.
    pub(super) fn statistics(
        &self,
        g: &mut Builder<impl Operator>,
        logits: PartitionLogits,
    ) -> [Value; 4] {
        let PartitionLogits {
            masked: logits,
            summed,
            is_target,
        } = logits;
        let zero = g.constant(logits, 0.0);
        let target_logit = g.select(is_target, logits, zero);
        let target_logit = g.reduce(Reduce::Sum, target_logit, 1);

        let smoothing = f64::from(self.smoothing);
        let logit_sum = g.reduce(Reduce::Sum, summed, 1);
        let spread = g.scale(logit_sum, smoothing / self.vocabulary as f64);
        let focused = g.scale(target_logit, 1.0 - smoothing);
        let expected = g.add(focused, spread);

        let rivals = g.masked_fill(logits, is_target, Self::ABSENT.into());
        let best_rival = g.reduce(Reduce::Max, rivals, 1);
        [
            log_sum_exp(g, logits, 1),
            expected,
            best_rival,
            target_logit,
        ]
    }

    /// The last three statistics of each row, given its softmax over the partition.
    fn moment_statistics(
        &self,
        g: &mut Builder<impl Operator>,
        logits: Value,
        softmax: Value,
    ) -> [Value; 3] {
        let shares = g.scale(logits, 1.0 / self.vocabulary as f64);
        [g.mul(softmax, logits), shares, g.mul(softmax, softmax)]
            .map(|terms| g.reduce(Reduce::Sum, terms, 1))
    }

    /// The op's second output, as the derivative of the logits' matmul gives it.
    fn weigh_rows(
        &self,
        g: &mut Builder<impl Operator>,
        [hidden, weight, softmax]: [Value; 3],
        logits: PartitionLogits,
    ) -> Value {
        let mut weights = g.masked_fill(softmax, logits.is_target, 0.0);
        if let Some(cap) = self.soft_cap {
            let squares = g.mul(logits.summed, logits.summed);
            let lost = g.scale(squares, -f64::from(cap).powi(-2));
            let slope = g.shift(lost, 1.0);
            weights = g.mul(weights, slope);
        }
        let dot = Dot {
            transposed: [false; 2],
            precision: g.dtype(hidden),
            dtype: DType::F32,
        };
        g.dot(dot, weights, weight)
    }

    /// The summed loss and the number of correct rows, from statistics over the full vocabulary.
    pub(super) fn loss_and_correct(
        g: &mut Builder<impl Operator>,
        statistics: [Value; 4],
        targets: Value,
    ) -> Vec<Value> {
        let by_row = Self::loss_and_correct_by_row(g, statistics, targets);
        by_row.map(|values| g.sum_all(values)).to_vec()
    }

    fn loss_and_correct_by_row(
        g: &mut Builder<impl Operator>,
        statistics: [Value; 4],
        targets: Value,
    ) -> [Value; 2] {
        let [lse, expected, best_rival, target_logit] =
            statistics.map(|values| g.reshape(values, &g.dims(targets)));
        let loss = g.sub(lse, expected);
        let correct = g.less(best_rival, target_logit);
        let correct = g.to_f32(correct);

        let ignored = Self::ignored(g, targets);
        [loss, correct].map(|values| g.masked_fill(values, ignored, 0.0))
    }

    fn ignored(g: &mut Builder<impl Operator>, targets: Value) -> Value {
        let ignored = g.constant(targets, Self::IGNORED.into());
        g.equal(targets, ignored)
    }

    /// The outputs of [`LinearCrossEntropy`](crate::ops::LinearCrossEntropy), given the statistics
    /// of all partitions concatenated along axis 0.
    pub(super) fn combine(
        g: &mut Builder<impl Operator>,
        partitions: Value,
        targets: Value,
    ) -> Vec<Value> {
        let statistics = Self::merge(g, partitions, g.dims(targets)[0]);
        Self::loss_and_correct(g, statistics, targets)
    }

    /// Each target's log-probability, given the statistics of all partitions concatenated along
    /// axis 0.
    pub fn per_token(
        g: &mut Builder<impl Operator>,
        partitions: Value,
        targets: Value,
    ) -> TokenLogProbs {
        let statistics = Self::merge(g, partitions, g.dims(targets)[0]);
        let [loss, is_top1] = Self::loss_and_correct_by_row(g, statistics, targets);
        let log_prob = g.scale(loss, -1.0);
        TokenLogProbs { log_prob, is_top1 }
    }

    /// Each row's moments, given the seven statistics of all partitions concatenated along axis 0.
    pub fn moments(
        g: &mut Builder<impl Operator>,
        partitions: Value,
        targets: Value,
    ) -> LogitMoments {
        let (dims, ignored) = (g.dims(targets), Self::ignored(g, targets));
        let [lse, expected_logit, mean_logit, squares] =
            Self::merge_moments(g, partitions, dims[0]).map(|values| g.reshape(values, &dims));
        // An ignored row's sum of squares is zero, which has no logarithm.
        let squares = g.masked_fill(squares, ignored, 1.0);
        let entropy = g.sub(lse, expected_logit);
        LogitMoments {
            entropy: g.masked_fill(entropy, ignored, 0.0),
            mean_logit,
            log_sum_sq_probs: g.unary(Unary::Log, squares),
        }
    }

    /// One statistic of several partitions, as a matrix with a row for each partition.
    fn column(
        g: &mut Builder<impl Operator>,
        partitions: Value,
        column: usize,
        rows: usize,
    ) -> Value {
        let (count, values) = (
            g.dims(partitions)[0] / rows,
            g.slice(partitions, 1, column, 1),
        );
        g.reshape(values, &[count, rows])
    }

    /// The logsumexp and the last three statistics of the union of several partitions, without a
    /// gradient.
    fn merge_moments(g: &mut Builder<impl Operator>, partitions: Value, rows: usize) -> [Value; 4] {
        let partitions = g.detach(partitions);
        let [lses, expected, means, squares] =
            [0, 4, 5, 6].map(|column| Self::column(g, partitions, column, rows));
        let lse = log_sum_exp(g, lses, 0);
        let log_shares = g.sub(lses, lse);
        let shares = g.unary(Unary::Exp, log_shares);
        let squared_shares = g.mul(shares, shares);
        let terms = [
            g.mul(shares, expected),
            means,
            g.mul(squared_shares, squares),
        ];
        let [expected, mean, squares] = terms.map(|terms| g.reduce(Reduce::Sum, terms, 0));
        [lse, expected, mean, squares]
    }

    /// Reduces the first four statistics of several partitions, each with this many rows, to those of
    /// their union.
    fn merge(g: &mut Builder<impl Operator>, partitions: Value, rows: usize) -> [Value; 4] {
        let [lses, expected, rivals, target_logits] =
            [0, 1, 2, 3].map(|column| Self::column(g, partitions, column, rows));
        let lse = log_sum_exp(g, lses, 0);
        let expected = g.reduce(Reduce::Sum, expected, 0);
        let best_rival = g.reduce(Reduce::Max, rivals, 0);
        let target_logit = g.reduce(Reduce::Sum, target_logits, 0);
        [lse, expected, best_rival, target_logit]
    }
}

impl<O: Operator + From<Self> + From<QuantizedMatmul>> Definition<O> for VocabParallelLogProbs {
    fn name(&self) -> &'static str {
        "VocabParallelLogProbs"
    }

    fn shapes(&self, inputs: &[&Shape]) -> Result<Vec<Shape>> {
        let ([hidden, weight, targets, first], quantized) = expect_at_least(inputs)?;
        Self::check_shapes([hidden, weight, targets], quantized)?;
        first.expect(DType::U32, &[])?;
        let mut shapes = vec![Shape::new(DType::F32, [targets.elements(), self.columns()])];
        shapes.extend((self.saves_weighted_rows).then(|| Self::weighted_rows(hidden)));
        Ok(shapes)
    }

    fn decompose(&self, g: &mut Builder<O>, inputs: &[Value]) -> Vec<Value> {
        let [hidden, weight, targets, first] = unpack(inputs);
        let ids = g.primitive(Primitive::Iota(g.dims(weight)[0]), &[]);
        let ids = g.add(ids, first);
        let last = g.constant(ids, (self.vocabulary - 1) as f64);
        let padding = Some(g.less(last, ids));
        let logits = self.logits(g, [hidden, weight, targets], &inputs[4..], ids, padding);
        let (mut columns, mut weighted_rows) = (self.statistics(g, logits).to_vec(), None);
        if self.moments || self.saves_weighted_rows {
            let log_softmax = g.sub(logits.masked, columns[0]);
            let softmax = g.unary(Unary::Exp, log_softmax);
            if self.moments {
                columns.extend(self.moment_statistics(g, logits.summed, softmax));
            }
            weighted_rows = (self.saves_weighted_rows)
                .then(|| self.weigh_rows(g, [hidden, weight, softmax], logits));
        }
        let values = side_by_side(g, columns);
        let ignored = Self::ignored(g, targets);
        let ignored = g.reshape(ignored, &[g.dims(targets)[0], 1]);
        let outputs = [values].into_iter().chain(weighted_rows);
        outputs.map(|x| g.masked_fill(x, ignored, 0.0)).collect()
    }

    fn gradient(&self) -> Gradient<O> {
        Gradient::FromOutputs
    }

    fn accumulates(&self) -> bool {
        true
    }

    /// Only the last partition of the vocabulary may be sharded further, since sharding pads the
    /// weight, and padding is recognised by its lying beyond the vocabulary.
    fn shard(&self, g: &mut Builder<O>, inputs: &[LocalValue]) -> Option<Vec<LocalValue>> {
        let [hidden, weight, targets, first] = unpack(inputs);
        let (_, skipped) = weight.placement.sharded_on(0)?;
        LocalValue::all_replicated(&[hidden, targets, first]).then(|| {
            let (first, rows) = (g.add(first.value, skipped), g.dims(targets.value)[0]);
            let own = g.apply(*self, &[hidden.value, weight.value, targets.value, first]);
            let all = g.collective(CollectiveKind::AllGather, g.graph.mesh.tensor_group(), own);
            let mut columns = Self::merge(g, all, rows).to_vec();
            if self.moments {
                columns.extend(&Self::merge_moments(g, all, rows)[1..]);
            }
            (columns.iter_mut()).for_each(|values| *values = g.reshape(*values, &[rows, 1]));
            vec![Placement::Replicate.of(side_by_side(g, columns))]
        })
    }
}

/// The op's first output, from a column for each statistic. Only the first two get a gradient.
fn side_by_side(g: &mut Builder<impl Operator>, mut columns: Vec<Value>) -> Value {
    (columns[2..].iter_mut()).for_each(|x| *x = g.detach(*x));
    g.concat(&columns, 1)
}
