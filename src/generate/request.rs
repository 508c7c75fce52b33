//! What the engine is asked for, and what it answers.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::params::SamplingParams;
use ft_data::Prompt;
use ft_models::DecoderConfig;

/// A prompt, and how to continue it.
#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Prompt,
    pub params: SamplingParams,
    /// Which of the generator's models answers.
    pub model: usize,
    /// The number of tokens at the prompt's end whose log-probabilities are wanted. With a
    /// `max_new_tokens` of zero, the request only scores them.
    pub scored: usize,
}

/// Identifies a request. Ids increase in the order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A token and its log-probability, before any penalty or temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprob {
    pub token: u32,
    pub logprob: f32,
    /// The entropy of the distribution in its place, at the temperature that it was drawn with, and
    /// before any penalty or filter.
    pub entropy: f32,
    /// The `top_logprobs` likeliest tokens in its place, likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// At a stop token or a stop string.
    Stop,
    /// At `max_new_tokens`, or at the end of the context.
    Length,
}

/// An answer, or the part of one that a step added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub text: String,
    /// The new tokens, without the stop token.
    pub tokens: Vec<TokenLogprob>,
    /// The stop token, if one ended the answer.
    pub stop_token: Option<TokenLogprob>,
    /// The prompt's `scored` tokens.
    pub prompt_logprobs: Vec<TokenLogprob>,
    /// The number of the prompt's tokens that were found in the KV cache.
    pub cached_tokens: usize,
    /// Set in an answer's last part.
    pub finish: Option<FinishReason>,
}

/// What a step did for a request: the next part of its answer, or the reason that it has failed.
pub(super) type Progress = (RequestId, Result<Completion, String>);

impl Completion {
    /// Appends the answer's next part.
    pub fn extend(&mut self, part: Self) {
        self.text += &part.text;
        self.tokens.extend(part.tokens);
        self.prompt_logprobs.extend(part.prompt_logprobs);
        self.cached_tokens += part.cached_tokens;
        self.stop_token = part.stop_token;
        self.finish = part.finish;
    }
}

impl Request {
    /// A request to the generator's first model.
    pub fn new(prompt: impl Into<Prompt>, params: SamplingParams) -> Self {
        Self {
            prompt: prompt.into(),
            params,
            model: 0,
            scored: 0,
        }
    }

    /// Refuses a request that a model with this config cannot answer.
    pub(super) fn check(&self, config: &DecoderConfig) -> Result<()> {
        check_prompt(&self.prompt, config)?;
        self.params.check()?;
        let vocabulary = config.vocab_size;
        let mut biased = self.params.logit_bias.iter().map(|it| it.0);
        if let Some(token) = biased.find(|&token| token as usize >= vocabulary) {
            bail!("logit_bias has the token {token}, but the vocabulary has only {vocabulary}");
        }
        // Nothing predicts the first token, and a token that earlier ones attend to is no prediction.
        let given = unsplit_spans(&self.prompt).map(|span| span.end);
        let predicted = self.prompt.input_ids.len() - given.fold(1, usize::max);
        ensure!(
            self.scored <= predicted,
            "the model predicts only the last {predicted} tokens of this prompt, so {} cannot be scored",
            self.scored
        );
        Ok(())
    }
}

/// The spans that are prefilled in one pass: those with bidirectional attention, which must be, and
/// the images, for each part of which the vision tower would run again.
pub(super) fn unsplit_spans(prompt: &Prompt) -> impl Iterator<Item = &Range<usize>> {
    (prompt.bidirectional.iter()).chain(prompt.images.iter().map(|image| &image.tokens))
}

pub(super) fn check_prompt(prompt: &Prompt, config: &DecoderConfig) -> Result<()> {
    let ids = &prompt.input_ids;
    let (length, context, vocabulary) = (ids.len(), config.context, config.vocab_size);
    ensure!(
        length > 0,
        "the prompt is empty, and this model has no token to begin from"
    );
    ensure!(
        length <= context,
        "the prompt has {length} tokens, but the model's context is {context}: shorten it"
    );
    let (images, runs) = (&prompt.images, &prompt.bidirectional);
    ensure!(
        unsplit_spans(prompt).all(|span| span.start <= span.end && span.end <= length)
            && runs.is_sorted_by(|one, next| one.end <= next.start)
            && images.is_sorted_by(|one, next| one.tokens.end <= next.tokens.start),
        "a prompt's images and its `bidirectional` runs must each lie within it, in order"
    );
    ensure!(
        images.is_empty() || config.vision.is_some(),
        "this model does not read images"
    );
    let is_text = |at: &usize| !images.iter().any(|image| image.tokens.contains(at));
    let mut text = (0..length).filter(is_text).map(|at| &ids[at]);
    let placeholder = config.vision.as_ref().map(|vision| &vision.image_token);
    ensure!(
        !text.clone().any(|id| Some(id) == placeholder),
        "the prompt has an image's placeholder token, but no image for it"
    );
    if let Some(beyond) = text.find(|&&id| id as usize >= vocabulary) {
        bail!(
            "the prompt has the token {beyond}, but the model's vocabulary has only {vocabulary}"
        );
    }
    Ok(())
}
