//! What is asked about each prompt, as requests to the engine, and the cells that their results make.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::generate::{Completion, FinishReason, Request, SamplingParams};
use ft_data::source::Fields;
use ft_data::{Prompt, Tokenizer};

pub(super) const COMPLETION: &str = "completion";

/// To write an answer, or to pick one of `choices` if there are any.
#[derive(Serialize, Deserialize)]
pub(crate) struct Task {
    pub params: SamplingParams,
    pub choices: Vec<String>,
    /// Whether an answer comes with log-probabilities.
    pub logprobs: bool,
}

/// The cells that a row gains. A row that has no answer gains none.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub cells: Fields,
    /// Whether the answer ended at `max_new_tokens` or at the context, and not by itself.
    pub is_cut_short: bool,
}

impl Answer {
    pub fn text(&self) -> Option<&str> {
        self.cells.get(COMPLETION)?.as_str()
    }

    /// The probability of one of the choices, among them all.
    pub fn probability(&self, choice: &str) -> Option<f64> {
        self.cells.get(&format!("probability_{choice}"))?.as_f64()
    }
}

impl Task {
    /// The request that writes an answer to `prompt`.
    pub fn request(&self, prompt: Prompt, seed: u64) -> Request {
        let params = SamplingParams {
            seed,
            ..self.params.clone()
        };
        Request::new(prompt, params)
    }

    /// The requests that score the choices, given what [`ft_data::Prompter::answered`] returns.
    pub fn scoring((examples, prompt_length): (Vec<Prompt>, usize)) -> Vec<Request> {
        let params = SamplingParams {
            max_new_tokens: 0,
            ..SamplingParams::default()
        };
        let request = |example: Prompt| Request {
            scored: example.input_ids.len() - prompt_length,
            ..Request::new(example, params.clone())
        };
        examples.into_iter().map(request).collect()
    }

    /// The answer that the results of a prompt's requests make.
    pub fn answer(&self, results: &[Completion], tokenizer: &Tokenizer) -> Result<Answer> {
        if !self.choices.is_empty() {
            let sum = |result: &Completion| -> f64 {
                let tokens = result.prompt_logprobs.iter();
                tokens.map(|token| f64::from(token.logprob)).sum()
            };
            let logprobs = Vec::from_iter(results.iter().map(sum));
            anyhow::ensure!(
                logprobs.iter().all(|logprob| logprob.is_finite()),
                "the model's log-probabilities are not finite, so its weights may be damaged"
            );
            return Ok(Answer {
                cells: self.scores(&logprobs),
                is_cut_short: false,
            });
        }
        let Completion {
            text,
            tokens,
            finish,
            ..
        } = &results[0];
        let describe = |id, logprob: f32| {
            let token = String::from_utf8_lossy(&tokenizer.token_bytes(id)).into_owned();
            token_entry(&token, id, logprob.into())
        };
        let entries = tokens.iter().map(|token| {
            let top = token.top.iter().map(|&(id, logprob)| describe(id, logprob));
            (describe(token.token, token.logprob), top.collect())
        });
        Ok(Answer {
            cells: self.written(text, entries),
            is_cut_short: matches!(finish, Some(FinishReason::Length)),
        })
    }

    /// Cells that have the names and types of every answer's.
    pub(super) fn example(&self) -> Fields {
        let entry = token_entry("", 0, -0.5);
        match self.choices.len() {
            0 => self.written("", [(entry.clone(), json!([entry]))].into_iter()),
            choices => self.scores(&vec![-0.5; choices]),
        }
    }

    /// The cells of a written answer. Each of `tokens` comes with the likeliest tokens in its place.
    fn written(&self, text: &str, tokens: impl Iterator<Item = (Value, Value)>) -> Fields {
        let mut cells = Fields::from_iter([(COMPLETION.into(), text.into())]);
        if self.logprobs {
            let entries = tokens.map(|(mut entry, top)| {
                if self.params.top_logprobs > 0 {
                    entry["top_logprobs"] = top;
                }
                entry
            });
            cells.insert("logprobs".into(), entries.collect());
        }
        cells
    }

    /// The cells for choices that have these log-probabilities. The first wins a tie.
    fn scores(&self, logprobs: &[f64]) -> Fields {
        let most = logprobs.iter().copied().fold(f64::MIN, f64::max);
        let best = logprobs.iter().position(|&it| it == most).unwrap_or(0);
        let total: f64 = logprobs.iter().map(|it| (it - most).exp()).sum();
        let mut cells = Fields::from_iter([(COMPLETION.into(), json!(self.choices[best]))]);
        let each = || self.choices.iter().zip(logprobs);
        cells.extend(each().map(|(choice, logprob)| {
            let probability = (logprob - most).exp() / total;
            (format!("probability_{choice}"), short(probability))
        }));
        if self.logprobs {
            cells.extend(each().map(|(choice, &it)| (format!("logprob_{choice}"), short(it))));
        }
        cells
    }
}

fn token_entry(token: &str, id: u32, logprob: f64) -> Value {
    json!({"token": token, "id": id, "logprob": short(logprob)})
}

/// A number with only the digits that an f32 has, which is what the model computed it in.
pub(super) fn short(number: f64) -> Value {
    json!((number as f32).to_string().parse().unwrap_or(number))
}
