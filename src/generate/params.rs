//! How to choose tokens, and when to stop.

use anyhow::{Result, ensure};
pub use candle_transformers::generation::Sampling;
use serde::{Deserialize, Serialize};

/// The most alternatives that a token's log-probability may come with, as in OpenAI's API.
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// How to continue a prompt. The default is greedy decoding of up to 256 tokens.
///
/// Logits are changed in transformers' order: penalties and biases, temperature, top-k, top-p and
/// min-p.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// An answer ends here, if nothing ends it sooner.
    pub max_new_tokens: usize,
    /// Zero takes the likeliest token.
    pub temperature: f64,
    /// Sample from this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Sample from the likeliest tokens that together have this probability.
    pub top_p: f64,
    /// Drop the tokens whose probability is below this share of the likeliest one's.
    pub min_p: f64,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt
    /// and the answer.
    pub repetition_penalty: f64,
    /// Is subtracted from the logit of each token in the answer.
    pub presence_penalty: f64,
    /// Is subtracted from a token's logit for each time that it is in the answer.
    pub frequency_penalty: f64,
    /// Token ids, and what is added to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// The answer ends before the first of these strings.
    pub stop: Vec<String>,
    /// Whether the answer goes on past the model's stop tokens.
    pub ignore_eos: bool,
    /// How many of the likeliest tokens to report beside each token.
    pub top_logprobs: usize,
    /// The random draws depend on this alone, and not on other requests.
    pub seed: u64,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            max_new_tokens: 256,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            stop: Vec::new(),
            ignore_eos: false,
            top_logprobs: 0,
            seed: 0,
        }
    }
}

impl SamplingParams {
    /// Always the likeliest token.
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            ..Self::default()
        }
    }

    /// Refuses a value that is out of range, with a message that starts with its field's name.
    pub fn check(&self) -> Result<()> {
        let biases = (self.logit_bias.iter()).map(|it| ("logit_bias", it.1.into(), -100.0..=100.0));
        let ranges = [
            ("temperature", self.temperature, 0.0..=1e6),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0),
        ];
        for (name, value, range) in ranges.into_iter().chain(biases) {
            let (least, most) = (range.start(), range.end());
            ensure!(
                range.contains(&value),
                "{name} is {value}, but must be from {least} to {most}"
            );
        }
        ensure!(
            self.top_logprobs <= MAX_TOP_LOGPROBS,
            "top_logprobs is {}, but must be at most {MAX_TOP_LOGPROBS}",
            self.top_logprobs
        );
        ensure!(
            self.stop.len() <= MAX_STOP_STRINGS
                && (self.stop.iter()).all(|it| (1..=MAX_STOP_BYTES).contains(&it.len())),
            "stop takes at most {MAX_STOP_STRINGS} strings, each of 1 to {MAX_STOP_BYTES} bytes"
        );
        Ok(())
    }
}

/// A short form of [`SamplingParams`], in terms of Candle's [`Sampling`].
#[derive(Clone, Debug)]
pub struct Decoding {
    /// An answer ends here, if no stop token or the end of the context comes first.
    pub max_new_tokens: usize,
    /// A temperature of zero is greedy.
    pub sampling: Sampling,
    /// The same seed gives the same draws.
    pub seed: u64,
}

impl Decoding {
    /// Always the likeliest token.
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            sampling: Sampling::ArgMax,
            seed: 0,
        }
    }
}

impl From<&Decoding> for SamplingParams {
    fn from(decoding: &Decoding) -> Self {
        let (temperature, top_k, p) = match decoding.sampling {
            Sampling::ArgMax => (0.0, 0, 1.0),
            Sampling::All { temperature } | Sampling::GumbelSoftmax { temperature } => {
                (temperature, 0, 1.0)
            }
            Sampling::TopK { k, temperature } => (temperature, k, 1.0),
            Sampling::TopP { p, temperature } => (temperature, 0, p),
            Sampling::TopKThenTopP { k, p, temperature } => (temperature, k, p),
        };
        Self {
            temperature,
            top_k,
            // Candle keeps every token for a `p` outside this range.
            top_p: if p > 0.0 && p < 1.0 { p } else { 1.0 },
            seed: decoding.seed,
            ..Self::greedy(decoding.max_new_tokens)
        }
    }
}

impl From<&SamplingParams> for SamplingParams {
    fn from(params: &Self) -> Self {
        params.clone()
    }
}
