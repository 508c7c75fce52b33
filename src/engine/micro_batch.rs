//! A micro-batch's feeds. Its groups of examples are packed end to end, and each group's common
//! prefix only once.

use std::iter::repeat_n;

use anyhow::Result;
use candle_core::{Device, Tensor};

pub use super::batch_shape::BatchShape;
use super::{context::ContextShard, packed_tokens::PackedTokens, packing::Packing};
use crate::objectives::{Objective, count_targets};
use ft_data::Example;
use ft_graph::{Feeds, passes::unrolled_feed, random};
use ft_models::{
    Decoder,
    nn::{RowKind, feed},
    vision::VisionConfig,
};

/// Groups of examples that go through the model together. On a rank that has run out, there are none.
pub struct MicroBatch<'a> {
    pub groups: Vec<&'a [Example]>,
    /// The shape of the program to run, which is the same on every rank.
    pub shape: BatchShape,
    /// Which of the tokens this rank computes.
    pub context: ContextShard,
}

impl<'a> MicroBatch<'a> {
    pub fn examples(&self) -> impl Iterator<Item = &'a Example> {
        self.groups.iter().copied().flatten()
    }

    /// The feeds of the model and of the objective. Dropout is keyed by `step_key`, the example and
    /// the position, so its masks do not depend on how the batch was split. A shared token has the
    /// masks of the first example that holds it.
    pub fn feeds(
        &self,
        decoder: &Decoder,
        objective: &dyn Objective,
        step_key: u32,
    ) -> Result<Feeds> {
        let (shape, mut packed, mut targets) = (self.shape, PackedTokens::default(), Vec::new());
        let (mut token_keys, mut patch_keys, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        let patches = (decoder.config.vision.as_ref()).map_or(0, VisionConfig::patches_per_token);
        let (packing, mut image_keys) = (Packing::of(&decoder.config, objective), Vec::new());
        let mut unrolled = Unrolled::default();
        for group in &self.groups {
            let mut starts = Vec::new();
            for part in packing.lay_out(group) {
                let (example, own, image_tokens) =
                    (part.example, part.own.clone(), part.image_tokens());
                starts.push(unrolled.tokens.len());
                packed.push_of_length(
                    &decoder.config,
                    &example.prompt(own.end),
                    own.clone(),
                    unrolled.tokens.len(),
                    example.input_ids.len(),
                );
                unrolled.push(starts[part.source], own.start, own.len());
                let (prompt_key, prompt, own_key) = dropout_keys(objective, example, step_key);
                let key = |row: usize| if row < prompt { prompt_key } else { own_key };
                token_keys.extend(own.clone().map(|row| random::fold(key(row), row as u32)));
                let keys = |rows: usize| (0..rows as u32).map(|row| random::fold(prompt_key, row));
                lengths.extend(repeat_n(example.input_ids.len() as f32, own.len()));
                patch_keys.extend(keys(image_tokens * patches));
                image_keys.extend(keys(image_tokens));
                targets.extend(own.map(|index| packing.target(example, index)));
            }
        }
        let mut feeds = packed.finish(decoder, shape, unrolled.tokens.len())?;
        if shape.shared > 0 {
            feeds.extend(unrolled.finish(shape)?);
        }
        patch_keys.resize(shape.image_tokens * patches, 0);
        image_keys.resize(shape.image_tokens, 0);
        token_keys.resize(shape.tokens, 0);
        lengths.resize(shape.tokens, 1.0);
        feeds.insert(
            feed::EXAMPLE_LENGTHS,
            Tensor::from_vec(lengths, (shape.tokens, 1), &Device::Cpu)?,
        );
        let mut rows = Vec::from_iter(
            (0..targets.len() as u32).filter(|&row| targets[row as usize].is_some()),
        );
        if shape.targets < shape.tokens {
            targets.retain(Option::is_some);
        }
        targets.resize(shape.targets, None);
        // A padding row has no loss and so no gradient, and may gather any token.
        rows.extend(rows.len() as u32..shape.targets as u32);
        let target_keys = rows.iter().map(|&row| token_keys[row as usize]).collect();
        for (name, numbers) in [
            (feed::TARGET_ROWS, rows),
            (RowKind::Targets.dropout_keys(), target_keys),
            (RowKind::Tokens.dropout_keys(), token_keys),
            (RowKind::Patches.dropout_keys(), patch_keys),
            (RowKind::ImageTokens.dropout_keys(), image_keys),
        ] {
            feeds.insert(name, Tensor::new(numbers, &Device::Cpu)?);
        }
        (self.context).feeds(shape.tokens, feeds, objective.inputs(&targets)?)
    }
}

/// The dropout key of an example's prompt, the number of tokens that take it, and the key of the rest.
///
/// A prompt's sampled completions may be divided in any way, and their ids depend on the mesh. So the
/// prompt is keyed by its place in the batch, and a completion also by its tokens.
fn dropout_keys(objective: &dyn Objective, example: &Example, step_key: u32) -> (u32, usize, u32) {
    if objective.on_policy().is_none() {
        let key = random::key(&[step_key.into(), example.id]);
        return (key, 0, key);
    }
    let key = random::key(&[step_key.into(), example.batch_row as u64]);
    let prompt = (example.input_ids.len() - count_targets(example)).saturating_sub(1);
    let own = example.input_ids.iter().copied().fold(key, random::fold);
    (key, prompt, own)
}

/// A micro-batch's examples written out whole, one after the other, as the token mixers see them.
/// [`unrolled_feed`] describes the fields.
#[derive(Default)]
struct Unrolled {
    tokens: Vec<u32>,
    spans: Vec<[u32; 3]>,
    first_rows: Vec<u32>,
}

impl Unrolled {
    /// Appends a sequence that repeats `shared` rows from the row `source` on, and then has the
    /// micro-batch's next `own` tokens.
    fn push(&mut self, source: usize, shared: usize, own: usize) {
        self.tokens.extend_from_within(source..source + shared);
        for _ in 0..own {
            self.first_rows.push(self.tokens.len() as u32);
            self.tokens.push(self.first_rows.len() as u32 - 1);
        }
        let (first, end) = (self.spans.len() as u32, self.tokens.len() as u32);
        (self.spans).extend((first..end).map(|row| [first, row, row + 1]));
    }

    /// Pads to `shape`, with the padding tokens and then with rows that nothing reads.
    fn finish(mut self, shape: BatchShape) -> Result<Feeds> {
        self.push(0, 0, shape.tokens - self.first_rows.len());
        // The spare rows repeat different ones, since a GPU adds up one token's gradients in sequence.
        while let spare @ 1.. = shape.unrolled() - self.tokens.len() {
            self.push(0, spare.min(shape.tokens), 0);
        }
        let cpu = &Device::Cpu;
        let spans = Tensor::from_slice(self.spans.as_flattened(), (shape.unrolled(), 3), cpu)?;
        Ok(Feeds::from([
            (unrolled_feed::TOKENS, Tensor::new(self.tokens, cpu)?),
            (unrolled_feed::SPANS, spans),
            (
                unrolled_feed::FIRST_ROWS,
                Tensor::new(self.first_rows, cpu)?,
            ),
        ]))
    }
}
