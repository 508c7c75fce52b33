//! Samples completions of prompts on the trainer's own engine, with TRL's sampling keys.

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    config::Settings,
    engine::Engine,
    generate::{self, Request, SamplingParams, TokenLogprob, TokenRules},
};
use ft_data::{Example, Tokenizer};
use ft_models::DecoderConfig;

/// Which batch of a run is sampled. With the run's seed and a completion's index, it decides the
/// completion's random draws, so they are the same on any mesh.
pub type BatchKey = [u64; 2];

pub struct CompletionSampler {
    params: SamplingParams,
    rules: TokenRules,
    pad_token: Option<u32>,
    context: usize,
}

impl CompletionSampler {
    pub fn new(settings: &Settings, tokenizer: &Tokenizer, config: &DecoderConfig) -> Self {
        let mut rules = TokenRules::of(tokenizer);
        // The model would read a sampled placeholder as a part of an image that the row does not have.
        (rules.suppressed).extend(config.vision.as_ref().map(|it| it.image_token));
        rules.min_new_tokens = settings.min_completion_length;
        Self {
            params: SamplingParams {
                max_new_tokens: settings.max_completion_length.unwrap_or(usize::MAX),
                temperature: settings.temperature,
                top_k: settings.top_k,
                top_p: settings.top_p,
                min_p: settings.min_p.unwrap_or(0.0),
                repetition_penalty: settings.repetition_penalty,
                seed: settings.seed,
                ..SamplingParams::default()
            },
            rules,
            pad_token: tokenizer.special_id("pad_token"),
            context: config.context,
        }
    }

    /// A completion for each of this rank's pairs of an index in the batch and a prompt. A completion
    /// includes its stop token. Every rank must call it.
    pub fn sample<'a>(
        &self,
        engine: &mut Engine,
        key: BatchKey,
        prompts: impl Iterator<Item = (usize, &'a Example)>,
    ) -> Result<Vec<Vec<TokenLogprob>>> {
        let request = |(index, prompt): (usize, &Example)| {
            let (length, mut params) = (prompt.input_ids.len(), self.params.clone());
            let room = self.context.saturating_sub(length).max(1);
            let words = [params.seed, key[0], key[1], index as u64].map(u64::to_le_bytes);
            params.seed = xxh3_64(words.as_flattened());
            params.max_new_tokens = params.max_new_tokens.min(room);
            Request::new(prompt.prompt(length), params)
        };
        let requests = prompts.map(request).collect();
        let answers = generate::complete_by_rules(engine, self.rules.clone(), requests)?;
        let whole = (answers.into_iter()).map(|it| it.tokens.into_iter().chain(it.stop_token));
        Ok(whole.map(Vec::from_iter).collect())
    }

    /// Whether a completion reached its limit. As in TRL, one that ends with padding did not.
    pub fn is_truncated(&self, completion: &[u32]) -> bool {
        let ends = |last: &u32| self.rules.stop.contains(last) || Some(*last) == self.pad_token;
        !completion.last().is_some_and(ends)
    }
}

/// TRL's `completions/` metrics, from each completion's length and whether it was truncated.
pub fn length_metrics(completions: &[(usize, bool)]) -> Vec<(String, f64)> {
    let lengths = |with_truncated: bool| {
        let kept = completions.iter().filter(|it| with_truncated || !it.1);
        Vec::from_iter(kept.map(|it| it.0))
    };
    let (all, ended) = (lengths(true), lengths(false));
    let clipped = (all.len() - ended.len()) as f64 / all.len() as f64;
    let mut metrics = vec![("completions/clipped_ratio".to_owned(), clipped)];
    for (kind, lengths) in [("", all), ("terminated_", ended)] {
        let mean = lengths.iter().sum::<usize>() as f64 / lengths.len().max(1) as f64;
        let [min, max] = [lengths.iter().min(), lengths.iter().max()]
            .map(|length| length.map_or(0.0, |&it| it as f64));
        for (figure, value) in [("mean", mean), ("min", min), ("max", max)] {
            metrics.push((format!("completions/{figure}_{kind}length"), value));
        }
    }
    metrics
}
