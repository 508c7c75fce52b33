//! What is measured on held-out rows, in training and in `ft eval` alike.

use anyhow::Result;

use super::{Decoding, Sampling, engine::Engine, learner::Score, programs::Task};
use crate::{
    data::{Dataset, Example, Message, Tokenizer},
    report::Sample,
    settings::Settings,
};

/// Rows of a split read at a time. The engine cuts them by its token budget.
/// With images they are fewer, so that their pixels take little memory.
pub fn rows_at_once(data: &Dataset) -> usize {
    if data.counts().images > 0 { 32 } else { 256 }
}

impl Score {
    /// The sum over a split of what `measure` gives for its examples.
    pub fn over(
        data: &Dataset,
        mut measure: impl FnMut(&[Example]) -> Result<Self>,
    ) -> Result<Self> {
        let mut total = Self::default();
        for batch in data.in_order(rows_at_once(data) * data.share().of) {
            total += measure(&batch?.examples)?;
        }
        Ok(total)
    }
}

impl Engine {
    /// Scores the targets of all ranks' examples, with no dropout and at most `budget` tokens at a time.
    pub fn evaluate(
        &mut self,
        examples: &[Example],
        budget: usize,
        smoothing: f32,
    ) -> Result<Score> {
        let (round, mut outputs) = (self.round(examples, budget)?, Vec::new());
        for batch in &round.micro_batches {
            let (program, feeds) = self.prepare(Task::Evaluate { smoothing }, batch, 0)?;
            outputs.push(self.run(program, &feeds)?);
        }
        self.score(&round, &outputs)
    }

    /// Continues each of `sample_prompts`, as a user's message if the data is chats.
    pub fn samples(
        &mut self,
        tokenizer: &Tokenizer,
        settings: &Settings,
        as_chats: bool,
    ) -> Result<Vec<Sample>> {
        let prompts = &settings.sample_prompts;
        if prompts.is_empty() {
            return Ok(Vec::new());
        }
        let encode = |prompt: &String| match as_chats {
            true => tokenizer
                .chat_prompt(&[Message::new("user", prompt)])
                .map(Into::into),
            false => tokenizer.text_prompt_about(prompt, &[]),
        };
        let ids = prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let decoding = Decoding {
            max_new_tokens: settings.sample_max_new_tokens,
            sampling: match settings.sample_temperature {
                0.0 => Sampling::ArgMax,
                temperature => Sampling::All { temperature },
            },
            seed: settings.seed,
        };
        let texts = self.continuations(tokenizer, &ids, &decoding)?;
        let samples = prompts.iter().cloned().zip(texts);
        Ok(samples
            .map(|(prompt, text)| Sample {
                prompt,
                text,
                ..Sample::default()
            })
            .collect())
    }
}
