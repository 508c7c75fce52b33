use candle_core::DType;

use super::{EmbeddingConfig, Head, HeadMatmul, Linear, Method, Parallel, Pass, Scope, ShardAxis};
use super::{TokenEmbedding, TokenRows, layout::HEAD};
use ft_graph::{
    Builder, Shape, Value,
    ops::{LogitMoments, TokenLogProbs, VocabParallelLogProbs, soft_cap},
};

/// The language-modelling head: a linear layer with an output for each token of the vocabulary.
/// Under tensor parallelism it is column-parallel.
#[derive(Debug)]
pub struct LmHead {
    /// The weight, without the rows that are in `token_rows`.
    linear: Linear,
    token_rows: Option<TokenRows>,
    /// If set, each logit becomes `soft_cap * tanh(logit / soft_cap)`.
    soft_cap: Option<f32>,
}

impl LmHead {
    /// Declares the head. It shares the weight of `tied_to`, unless the LoRA config unties the two.
    pub fn new(
        scope: Scope,
        config: EmbeddingConfig,
        tied_to: Option<&TokenEmbedding>,
        soft_cap: Option<f32>,
    ) -> Self {
        let (vocab_size, width) = (config.vocab_size, config.hidden_size);
        let unties = matches!(scope.parameters.method, Method::Lora(lora) if lora.unties_head());
        let (linear, token_rows) = match tied_to.filter(|_| !unties) {
            Some(tied) => (
                Linear::with_weight(scope, tied.embedding.table.clone()),
                tied.token_rows.clone(),
            ),
            None => {
                let sizes = [width, vocab_size - TokenRows::ids(&scope).len()];
                let own = Scope::new(scope.parameters, &scope.path);
                let linear = Linear::new(own, sizes, false, Parallel::Column(ShardAxis::Features));
                (linear, TokenRows::declare(scope, [vocab_size, width]))
            }
        };
        Self {
            linear,
            token_rows,
            soft_cap,
        }
    }

    /// A head whose logits are the outputs of `linear`.
    pub(super) fn plain(linear: Linear) -> Self {
        Self {
            linear,
            token_rows: None,
            soft_cap: None,
        }
    }

    /// The softmax statistics of all partitions of the head, and the targets as those number them.
    /// With the temperature `moments_at`, they are those of the logits over it, and have moments.
    fn statistics(
        &self,
        g: &mut Builder,
        pass: &Pass,
        [hidden, targets]: [Value; 2],
        smoothing: f32,
        moments_at: Option<f64>,
    ) -> [Value; 2] {
        // `cap * tanh(z / cap) / t` is the soft cap of `z / t` at `cap / t`.
        let temperature = moments_at.unwrap_or(1.0);
        let hidden = match temperature == 1.0 {
            true => hidden,
            false => g.scale(hidden, temperature.recip()),
        };
        let (hidden, weight) = self.linear.as_one_matmul(g, pass, hidden);
        // Trainable rows and frozen rows are combined like two shards of a vocab-parallel head.
        let (targets, weights) = match &self.token_rows {
            Some(rows) => (
                rows.stacked_rows(g, targets),
                vec![rows.values.value(g), weight],
            ),
            None => (targets, vec![weight]),
        };
        let op = VocabParallelLogProbs {
            soft_cap: self.soft_cap.map(|cap| cap / temperature as f32),
            smoothing,
            vocabulary: weights.iter().map(|&weight| g.dims(weight)[0]).sum(),
            moments: moments_at.is_some(),
            saves_weighted_rows: false,
        };
        let (mut partitions, mut rows_before) = (Vec::new(), 0);
        for weight in weights {
            let first = g.fill(Shape::new(DType::U32, []), rows_before as f64);
            partitions.push(g.apply(op, &[hidden, weight, targets, first]));
            rows_before += g.dims(weight)[0];
        }
        let statistics = match partitions[..] {
            [whole] => whole,
            _ => g.concat(&partitions, 0),
        };
        [statistics, targets]
    }
}

impl Head for LmHead {
    fn logits(&self, g: &mut Builder, pass: &Pass, hidden: Value) -> Value {
        let logits = self.linear.forward_as(g, pass, hidden, DType::F32);
        g.module(HEAD, |g| {
            let rows = self.token_rows.as_ref();
            let logits = rows.map_or(logits, |rows| rows.logits(g, pass, hidden, logits));
            soft_cap(g, logits, self.soft_cap)
        })
    }

    fn log_probs(
        &self,
        g: &mut Builder,
        pass: &Pass,
        hidden: Value,
        targets: Value,
        smoothing: f32,
    ) -> TokenLogProbs {
        g.module(HEAD, |g| {
            let [statistics, targets] =
                self.statistics(g, pass, [hidden, targets], smoothing, None);
            VocabParallelLogProbs::per_token(g, statistics, targets)
        })
    }

    fn log_probs_and_moments(
        &self,
        g: &mut Builder,
        pass: &Pass,
        hidden: Value,
        targets: Value,
        temperature: f64,
    ) -> (TokenLogProbs, LogitMoments) {
        g.module(HEAD, |g| {
            let [statistics, targets] =
                self.statistics(g, pass, [hidden, targets], 0.0, Some(temperature));
            (
                VocabParallelLogProbs::per_token(g, statistics, targets),
                VocabParallelLogProbs::moments(g, statistics, targets),
            )
        })
    }

    fn as_matmul(&self, g: &mut Builder, pass: &Pass, hidden: Value) -> HeadMatmul {
        let (hidden, weight) = self.linear.as_one_matmul(g, pass, hidden);
        let rows = self.token_rows.as_ref();
        HeadMatmul {
            hidden,
            weight: rows.map_or(weight, |rows| rows.whole_table(g, pass, weight)),
            soft_cap: self.soft_cap,
        }
    }

    fn token_rows(&self) -> Option<&TokenRows> {
        self.token_rows.as_ref()
    }
}
