//! The model as an objective sees it: a source of per-token log-probabilities.

use crate::load::Model;
use ft_graph::{
    Builder, Mesh, Shape, Value,
    ops::{LinearCrossEntropy, LinearDivergence, LogitMoments, TokenLogProbs},
};
use ft_models::nn::Pass;

/// A forward pass of the model over one micro-batch, not yet added to the graph.
#[derive(Clone, Copy)]
pub struct ForwardPass<'a> {
    pub(crate) model: &'a Model,
    pub(crate) pass: Pass,
    /// The mesh that the program is for. The pass has one context-parallel rank's tokens.
    pub(crate) mesh: Mesh,
}

impl ForwardPass<'_> {
    /// The number of rows of the log-probabilities, and so of any feed with a value for each row.
    pub fn rows(self) -> usize {
        self.pass.ending().tokens
    }

    /// Appends the model to the graph, and returns each row's log-probability of the token id in
    /// the feed `labels`. The full logits are never materialised.
    pub fn log_probs(self, g: &mut Builder, labels: &str, label_smoothing: f32) -> TokenLogProbs {
        let (decoder, head_pass) = (&self.model.decoder, self.pass.ending());
        let hidden = decoder.hidden(g, &self.pass);
        let labels = head_pass.per_token(g, labels);
        (decoder.head).log_probs(g, &head_pass, hidden, labels, label_smoothing)
    }

    /// As [`Self::log_probs`] without smoothing, with figures about each row's whole distribution.
    pub fn log_probs_and_moments(
        self,
        g: &mut Builder,
        labels: &str,
    ) -> (TokenLogProbs, LogitMoments) {
        self.at_temperature(g, labels, 1.0)
    }

    /// As [`Self::log_probs_and_moments`], with the logits divided by `temperature`.
    pub fn at_temperature(
        self,
        g: &mut Builder,
        labels: &str,
        temperature: f64,
    ) -> (TokenLogProbs, LogitMoments) {
        let (decoder, head_pass) = (&self.model.decoder, self.pass.ending());
        let hidden = decoder.hidden(g, &self.pass);
        let labels = head_pass.per_token(g, labels);
        (decoder.head).log_probs_and_moments(g, &head_pass, hidden, labels, temperature)
    }

    /// Each row's log-probability and entropy at this temperature. Unlike that of
    /// [`Self::at_temperature`], the entropy has a gradient, which costs another sweep of the head.
    pub fn with_entropy(self, g: &mut Builder, labels: &str, temperature: f64) -> [Value; 2] {
        let (decoder, head_pass) = (&self.model.decoder, self.pass.ending());
        let hidden = decoder.hidden(g, &self.pass);
        let labels = head_pass.per_token(g, labels);
        let (tokens, _) =
            (decoder.head).log_probs_and_moments(g, &head_pass, hidden, labels, temperature);

        // The entropy is `log V - KL(p ‖ uniform)`, and a head of zeros gives the uniform distribution.
        let (rows, vocabulary) = (self.rows(), decoder.config.vocab_size);
        let head = (decoder.head).as_matmul(g, &head_pass, hidden);
        let op = LinearDivergence {
            beta: 1.0,
            temperature: temperature as f32,
            soft_caps: [head.soft_cap, None],
            vocabulary,
        };
        let ignored = g.constant(labels, LinearCrossEntropy::IGNORED.into());
        let has_target = g.less(labels, ignored);
        let mask = g.to_f32(has_target);
        let column = g.reshape(mask, &[rows, 1]);
        let [no_hidden, no_weight] =
            [rows, vocabulary].map(|rows| g.fill(Shape::new(head_pass.dtype, [rows, 16]), 0.0));
        let inputs = [head.hidden, head.weight, column, no_hidden, no_weight];
        let divergence = g.apply_all(op, &inputs)[0];
        let divergence = g.reshape(divergence, &[rows]);
        let most = g.scale(mask, (vocabulary as f64).ln());
        [tokens.log_prob, g.sub(most, divergence)]
    }

    /// Appends a model with a score head to the graph, and returns each row's f32 scores.
    pub fn scores(self, g: &mut Builder) -> Value {
        let hidden = self.model.decoder.hidden(g, &self.pass);
        (self.model.decoder.head).logits(g, &self.pass.ending(), hidden)
    }
}
