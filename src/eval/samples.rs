//! What a model writes for `sample_prompts`.

use anyhow::Result;

use crate::{
    checkpoint::PromptFormat,
    config::Settings,
    engine::Engine,
    generate::{self, SamplingParams},
    report::Sample,
};
use ft_data::Tokenizer;

/// Continues each of `sample_prompts`, in the format of the data.
pub fn samples(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    settings: &Settings,
    format: PromptFormat,
) -> Result<Vec<Sample>> {
    let prompts = &settings.sample_prompts;
    if prompts.is_empty() {
        return Ok(Vec::new());
    }
    let system = settings.system_prompt.as_deref();
    let encode = |prompt: &String| format.prompt(tokenizer, system, prompt, &[]);
    let ids = prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    let params = SamplingParams {
        temperature: settings.sample_temperature,
        seed: settings.seed,
        ..SamplingParams::greedy(settings.sample_max_new_tokens)
    };
    let texts = generate::continuations(engine, tokenizer, &ids, &params)?;
    let samples = prompts.iter().cloned().zip(texts);
    Ok(samples
        .map(|(prompt, text)| Sample {
            prompt,
            text,
            ..Sample::default()
        })
        .collect())
}
