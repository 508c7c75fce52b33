//! The feeds and the results of the program that samples from the last pass's hidden states.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{request::TokenLogprob, sequence::Sequence};
use crate::engine::programs::{LOGIT_ROWS, sample_feed};
use ft_graph::{Feeds, ops::Sample, random};

/// Dividing logits by a lower temperature would overflow.
const MIN_TEMPERATURE: f64 = 1e-6;
/// The bias that rules a token out.
const SUPPRESSED: f32 = -1e30;

/// One token to be scored or sampled.
pub struct SampleRow {
    /// The index in the pass of the token that predicts it.
    hidden: u32,
    settings: [f32; 4],
    key: u32,
    /// The prompt's own token, if it is only scored.
    target: Option<u32>,
    /// The repetition penalty and the bias of each token that has either.
    adjustments: BTreeMap<u32, [f32; 2]>,
    top_logprobs: usize,
}

impl SampleRow {
    /// The row for the token after `position` in a sequence, which is the pass's token `hidden`.
    pub fn new(sequence: &Sequence, position: usize, hidden: usize, columns: usize) -> Self {
        let params = &sequence.params;
        let target = sequence.tokens.input_ids.get(position + 1).copied();
        let is_greedy = target.is_some() || params.temperature < MIN_TEMPERATURE;
        let temperature = if is_greedy { 0.0 } else { params.temperature };
        let top_k = params.top_k.min(columns) as f64;
        let drawn = sequence.len() - sequence.prompt_length;
        Self {
            hidden: hidden as u32,
            settings: [temperature, top_k, params.top_p, params.min_p].map(|it| it as f32),
            key: random::key(&[params.seed, drawn as u64]),
            target,
            adjustments: match target {
                Some(_) => BTreeMap::new(),
                None => adjustments(sequence, columns),
            },
            top_logprobs: params.top_logprobs,
        }
    }
}

fn adjustments(sequence: &Sequence, columns: usize) -> BTreeMap<u32, [f32; 2]> {
    let params = &sequence.params;
    let penalties = sequence.counts.iter().map(|(&token, &count)| {
        let penalty = params.presence_penalty * f64::from(count.min(1))
            + params.frequency_penalty * f64::from(count);
        (token, [params.repetition_penalty as f32, -penalty as f32])
    });
    let mut adjustments = BTreeMap::from_iter(penalties);
    let rules = &sequence.rules;
    let is_short = sequence.len() - sequence.prompt_length < rules.min_new_tokens;
    let suppressed = (rules.suppressed.iter()).chain(rules.stop.iter().filter(|_| is_short));
    let suppressed = suppressed.map(|&token| (token, SUPPRESSED));
    for (token, bias) in params.logit_bias.iter().copied().chain(suppressed) {
        adjustments.entry(token).or_insert([1.0, 0.0])[1] += bias;
    }
    // An image's placeholder may lie outside the vocabulary.
    adjustments.retain(|&token, _| (token as usize) < columns);
    adjustments
}

/// The number of these rows and of their adjusted logits, and 1 if the host needs their logits.
pub fn sizes(rows: &[SampleRow]) -> [usize; 3] {
    let entries = rows.iter().map(|row| row.adjustments.len()).sum();
    let wants_logits = rows.iter().any(|row| row.top_logprobs > 0);
    [rows.len(), entries, wants_logits.into()]
}

/// The feeds for these rows of logits that are `columns` wide, padded to `length` rows and to a
/// `table` of adjusted logits.
pub fn feeds(rows: &[SampleRow], columns: usize, [length, table]: [usize; 2]) -> Result<Feeds> {
    let cpu = &Device::Cpu;
    let per_row = |number: fn(&SampleRow) -> u32| {
        let mut numbers = Vec::from_iter(rows.iter().map(number));
        numbers.resize(length, 0);
        Tensor::new(numbers, cpu)
    };
    let mut settings = Vec::from_iter(rows.iter().map(|row| row.settings));
    settings.resize(length, [0.0, 0.0, 1.0, 0.0]);
    let (mut entries, mut amounts) = (Vec::new(), Vec::new());
    for (index, row) in rows.iter().enumerate() {
        entries.extend((row.adjustments.keys()).map(|token| (index * columns) as u32 + token));
        amounts.extend(row.adjustments.values());
    }
    entries.resize(table, Sample::NONE);
    amounts.resize(table, [1_f32, 0.0]);
    Ok(Feeds::from([
        (LOGIT_ROWS, per_row(|row| row.hidden)?),
        (sample_feed::KEYS, per_row(|row| row.key)?),
        (
            sample_feed::TARGETS,
            per_row(|row| row.target.unwrap_or(Sample::NONE))?,
        ),
        (
            sample_feed::SETTINGS,
            Tensor::from_slice(settings.as_flattened(), (length, 4), cpu)?,
        ),
        (sample_feed::ENTRIES, Tensor::new(entries, cpu)?),
        (
            sample_feed::AMOUNTS,
            Tensor::from_slice(amounts.as_flattened(), (table, 2), cpu)?,
        ),
    ]))
}

/// Each row's token, from the program's outputs. Alternatives lie below `vocabulary`.
pub fn read(
    rows: &[SampleRow],
    outputs: &[Tensor],
    vocabulary: usize,
) -> Result<Vec<TokenLogprob>> {
    let tokens = outputs[0].to_vec1::<u32>()?;
    let (logprobs, totals) = (outputs[1].to_vec1::<f32>()?, outputs[2].to_vec1::<f32>()?);
    let entropies = outputs[3].to_vec1::<f32>()?;
    let logits = outputs.get(4).map(|it| it.to_device(&Device::Cpu));
    let logits = logits.transpose()?;
    let read = |(index, row): (usize, &SampleRow)| {
        let mut top = Vec::new();
        if let Some(logits) = logits.as_ref().filter(|_| row.top_logprobs > 0) {
            let logits = logits.get(index)?.to_vec1::<f32>()?;
            top = largest(&logits[..vocabulary.min(logits.len())], row.top_logprobs);
            top.iter_mut().for_each(|it| it.1 -= totals[index]);
        }
        Ok(TokenLogprob {
            token: tokens[index],
            logprob: logprobs[index],
            entropy: entropies[index],
            top,
        })
    };
    rows.iter().enumerate().map(read).collect()
}

/// The `count` largest logits with their indices, largest first.
fn largest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (token, &logit) in (0..).zip(logits) {
        if top.len() < count || logit > top[count - 1].1 {
            top.insert(top.partition_point(|it| it.1 >= logit), (token, logit));
            top.truncate(count);
        }
    }
    top
}
