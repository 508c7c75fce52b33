//! A micro-batch's shape and feeds. Its examples are packed end to end, with no padding between them.

use std::{iter::repeat_n, ops::Range};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::context::ContextShard;
use crate::{
    load::Model,
    objectives::{Objective, TargetToken, count_targets},
};
use ft_data::{Example, Image, Prompt};
use ft_graph::{Feeds, random};
use ft_models::{
    Decoder, DecoderConfig,
    nn::{RowKind, feed},
    vision::{Bidirectional, TowerImage, VisionConfig},
};
use ft_runtime::backend::Buckets;

/// How many of an example's tokens must go through the model: those before its last target, and any
/// later ones that they attend to.
fn input_length(example: &Example) -> usize {
    let last_target = example.loss_mask.iter().rposition(|&has_loss| has_loss);
    let end = last_target.unwrap_or(0);
    let end = bidirectional_span_at(&example.bidirectional, end).map_or(end, |span| span.end);
    let begun = (example.images.iter()).filter(|image| image.tokens.start < end);
    begun.map(|image| image.tokens.end).fold(end, usize::max)
}

/// The indices of an image's placeholders. Other tokens may lie between them, as Pixtral's row
/// breaks do.
fn placeholders<'a>(ids: &'a [u32], image: &'a Image) -> impl Iterator<Item = usize> + 'a {
    (image.tokens.clone()).filter(move |&at| ids[at] == ids[image.tokens.start])
}

/// The span of bidirectional attention that a cut before token `at` would divide, if any.
fn bidirectional_span_at(bidirectional: &[Range<usize>], at: usize) -> Option<&Range<usize>> {
    (bidirectional.iter()).find(|span| span.start < at && at < span.end)
}

/// The sizes of a micro-batch. Shapes are static, so each distinct one needs its own program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BatchShape {
    pub tokens: usize,
    /// The number of tokens that the images become, which fixes the number of their patches.
    pub image_tokens: usize,
    /// The number of rows that go through the last FFN and the head: the tokens that have a target.
    pub targets: usize,
}

impl BatchShape {
    /// A shape in which every token may have a target.
    pub fn new(tokens: usize, image_tokens: usize) -> Self {
        Self {
            tokens,
            image_tokens,
            targets: tokens,
        }
    }

    /// The largest micro-batch that a budget of tokens allows. The vision tower's patches get the
    /// same budget.
    pub fn largest(model: &Model, tokens: usize) -> Self {
        let vision = (model.decoder.config.vision.as_ref()).filter(|_| model.most_image_tokens > 0);
        let image_tokens = vision.map_or(0, |vision| {
            let fitting = (tokens / vision.patches_per_token()).max(model.most_image_tokens);
            // At least one token is left for text.
            fitting.min(tokens - 1) / vision.fewest_tokens() * vision.fewest_tokens()
        });
        Self::new(tokens, image_tokens)
    }

    fn of(example: &Example) -> Self {
        let tokens = input_length(example);
        let read = (example.images.iter()).filter(|image| image.tokens.start < tokens);
        Self {
            tokens,
            image_tokens: (read.flat_map(|image| placeholders(&example.input_ids, image))).count(),
            targets: count_targets(example),
        }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            tokens: self.tokens + other.tokens,
            image_tokens: self.image_tokens + other.image_tokens,
            targets: self.targets + other.targets,
        }
    }

    /// The shape of these examples packed together.
    pub(super) fn total<'a>(examples: impl IntoIterator<Item = &'a Example>) -> Self {
        let shapes = examples.into_iter().map(Self::of);
        shapes.fold(Self::default(), Self::plus)
    }

    /// The smallest shape that holds each of these.
    pub(super) fn holding(shapes: &[Self]) -> Self {
        let most = |field: fn(&Self) -> usize| shapes.iter().map(field).max().unwrap_or(0);
        Self {
            tokens: most(|shape| shape.tokens),
            image_tokens: most(|shape| shape.image_tokens),
            targets: most(|shape| shape.targets),
        }
    }

    /// The shape of the largest program that a budget of tokens needs.
    pub fn largest_bucket(model: &Model, tokens: usize) -> Self {
        let budget = Self::largest(model, tokens);
        let rounded = budget.bucket(model, budget);
        Self::new(rounded.tokens, rounded.image_tokens)
    }

    /// Rounds the shape up to a bucket, so that few programs are compiled. `budget` is the run's
    /// [largest](Self::largest) micro-batch.
    pub fn bucket(self, model: &Model, budget: Self) -> Self {
        let (rounded, mesh) = (self.bucket_on_one_device(model, budget), model.mesh);
        // Sequence parallelism gives each rank as many rows, and context parallelism two chunks.
        let chunks = if mesh.context > 1 {
            2 * mesh.context
        } else {
            1
        };
        let tokens = rounded.tokens.next_multiple_of(chunks * mesh.tensor);
        let targets = match mesh.context {
            1 if rounded.targets < rounded.tokens => rounded.targets.next_multiple_of(mesh.tensor),
            _ => tokens,
        };
        Self {
            tokens,
            targets,
            ..rounded
        }
    }

    fn bucket_on_one_device(self, model: &Model, budget: Self) -> Self {
        if model.buckets == Buckets::POWERS_OF_TWO {
            return self.fraction_of(budget, model);
        }
        let rounded = self.bucket_without_targets(model);
        // Targets are rounded to eighths of the tokens, since each count needs another program.
        let unit = rounded.tokens.div_ceil(8).next_multiple_of(16);
        let targets = self.targets.max(1).next_multiple_of(unit);
        Self {
            targets: targets.min(rounded.tokens),
            ..rounded
        }
    }

    /// The bucket on a backend that compiles slowly. Buckets are fractions of the budget, which the
    /// planner took from the data, so a full micro-batch is hardly padded. They do not depend on which
    /// programs exist, so a resumed run pads, and rounds, as an unbroken one does.
    fn fraction_of(self, budget: Self, model: &Model) -> Self {
        let multiple = model.buckets.multiple;
        let tokens = match self.tokens {
            // So few tokens leave a TPU waiting for its memory, and padding costs little.
            few if few <= 4 * multiple => few.next_power_of_two(),
            many => round_to_fraction(many, budget.tokens, 4).next_multiple_of(multiple),
        };
        let tokens = tokens.min(budget.tokens.max(self.tokens).next_multiple_of(multiple));
        // The other sizes are fractions of what these tokens allow, so they change when the tokens do.
        let image = (model.decoder.config.vision.as_ref()).map_or(1, VisionConfig::fewest_tokens);
        let images = match self.image_tokens.div_ceil(image) {
            0 => 0,
            count => round_to_fraction(count, budget.image_tokens.min(tokens) / image, 2),
        };
        let targets = round_to_fraction(self.targets.max(tokens / 8), tokens, 1);
        Self {
            tokens,
            image_tokens: images * image,
            targets: targets.next_multiple_of(16).min(tokens),
        }
    }

    /// Rounds the shape up to one of the model's buckets, for a pass in which every token goes through
    /// the last FFN.
    pub fn bucket_without_targets(self, model: &Model) -> Self {
        let (buckets, given) = (model.buckets, self.image_tokens);
        let (tokens, vision) = (buckets.round(self.tokens), &model.decoder.config.vision);
        let Some(vision) = vision.as_ref().filter(|_| given > 0) else {
            return Self::new(tokens, given);
        };
        let unit = (tokens.next_power_of_two() / buckets.per_doubling).max(4);
        let image = vision.fewest_tokens();
        let image_tokens = match buckets {
            Buckets::POWERS_OF_TWO => given.div_ceil(image).next_power_of_two() * image,
            // Images of one size come in few counts, and a blank one would cost as much as a real one.
            _ if vision.fixed_size.is_some() => given,
            _ => given.next_multiple_of(unit).min(tokens.max(given)),
        };
        Self::new(tokens, image_tokens)
    }
}

/// Rounds `count` up to `whole` times a power of two, or to a point between two such numbers that cuts
/// their difference into this many `steps`.
fn round_to_fraction(count: usize, whole: usize, steps: usize) -> usize {
    let mut top = whole.max(1);
    while top < count {
        top *= 2;
    }
    while top > 1 && top.div_ceil(2) >= count {
        top = top.div_ceil(2);
    }
    let parts = 2 * steps;
    let fractions = (steps + 1..=parts).map(|part| (top * part).div_ceil(parts));
    fractions.filter(|&size| size >= count).min().unwrap_or(top)
}

/// Sequences packed end to end, for training, prefill or decoding.
#[derive(Default)]
pub struct PackedTokens {
    ids: Vec<u32>,
    positions: Vec<u32>,
    /// The attention mask, as the span of keys that each token attends to.
    spans: Vec<[u32; 3]>,
    /// The mask of the layers that read [`feed::CAUSAL_SPANS`].
    full_attention_spans: Vec<[u32; 3]>,
    /// Each image, with the number of its placeholders.
    images: Vec<(Image, usize)>,
    /// For each token that is a placeholder, its index among the placeholders of all the images.
    placeholders: Vec<Option<usize>>,
    /// For each token, its position in time, height and width under M-RoPE.
    mrope_positions: Vec<[usize; 3]>,
}

impl PackedTokens {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Appends the tokens `part` of a sequence, whose keys start at row `first_key`. `part` must not
    /// end inside a span of bidirectional attention.
    pub fn push(
        &mut self,
        config: &DecoderConfig,
        sequence: &Prompt,
        part: Range<usize>,
        first_key: usize,
    ) {
        self.push_of_length(config, sequence, part, first_key, sequence.input_ids.len());
    }

    /// As [`push`](Self::push), for the start of a sequence of `whole_length` tokens. The whole
    /// length decides which of LongRoPE's factors apply.
    fn push_of_length(
        &mut self,
        config: &DecoderConfig,
        sequence: &Prompt,
        part: Range<usize>,
        first_key: usize,
        whole_length: usize,
    ) {
        let vision = config.vision.as_ref();
        let bidirectional = vision.map_or(Bidirectional::AllLayers, |it| it.bidirectional);
        let (start, offset) = (self.len(), config.position_offset(whole_length));
        for index in part.clone() {
            let run = (sequence.bidirectional.iter()).find(|run| run.contains(&index));
            let causal = [index, index + 1];
            let span = match (run, bidirectional) {
                (None, _) | (_, Bidirectional::None) => causal,
                (Some(run), Bidirectional::Prefix) => [run.start, run.end],
                (Some(run), Bidirectional::AllLayers | Bidirectional::SlidingLayers) => {
                    [index, run.end]
                }
                (Some(run), Bidirectional::WholeImage { window }) => {
                    [index.min(run.start + window - 1), run.end]
                }
            };
            let keys = |[own, end]: [usize; 2]| [0, own, end].map(|key| (first_key + key) as u32);
            let position = match vision.filter(|vision| vision.mrope) {
                Some(vision) => mrope_position(vision, &sequence.images, index),
                None => [index; 3],
            };
            self.ids.push(sequence.input_ids[index]);
            self.positions.push((offset + position[0]) as u32);
            self.mrope_positions.push(position);
            self.spans.push(keys(span));
            self.full_attention_spans.push(keys(match bidirectional {
                Bidirectional::SlidingLayers => causal,
                _ => span,
            }));
        }
        self.placeholders.resize(self.len(), None);
        for image in &sequence.images {
            // An image that `part` divides is encoded whole, and only some of its rows are read.
            if image.tokens.start.max(part.start) >= image.tokens.end.min(part.end) {
                continue;
            }
            let all = Vec::from_iter(placeholders(&sequence.input_ids, image));
            for (token, index) in (self.size().image_tokens..).zip(&all) {
                if part.contains(index) {
                    // The placeholder's id may be outside the embedding table. Gemma 4's per-layer
                    // embedding reads the padding token in its place.
                    self.ids[start + index - part.start] = config.pad_token_id.unwrap_or(0);
                    self.placeholders[start + index - part.start] = Some(token);
                }
            }
            self.images.push((image.clone(), all.len()));
        }
    }

    /// The shape of the tokens and images pushed so far.
    pub fn size(&self) -> BatchShape {
        BatchShape::new(
            self.len(),
            self.images.iter().map(|(_, tokens)| tokens).sum(),
        )
    }

    /// Pads to `shape` and returns the model's feeds. The padding is blank images and a sequence that
    /// no real token attends to, whose keys start at row `spare_key`.
    pub fn finish(
        mut self,
        decoder: &Decoder,
        shape: BatchShape,
        spare_key: usize,
    ) -> Result<Feeds> {
        let (real, tokens) = (self.len(), shape.tokens);
        let padding = Prompt::from(vec![0; tokens - real]);
        self.push(&decoder.config, &padding, 0..tokens - real, spare_key);
        self.positions[real..].fill(0);
        let mut feeds = Feeds::from([
            (feed::INPUT_IDS, Tensor::new(self.ids, &Device::Cpu)?),
            (
                feed::POSITION_IDS,
                Tensor::new(self.positions, &Device::Cpu)?,
            ),
            (
                RowKind::Tokens.spans(),
                Tensor::from_slice(self.spans.as_flattened(), (tokens, 3), &Device::Cpu)?,
            ),
        ]);
        let spans = Tensor::from_slice(
            self.full_attention_spans.as_flattened(),
            (tokens, 3),
            &Device::Cpu,
        )?;
        feeds.insert(feed::CAUSAL_SPANS, spans);
        if shape.image_tokens > 0 {
            let vision = (decoder.vision.as_ref()).context("this model does not read images")?;
            let images = Vec::from_iter(self.images.iter().map(|(image, tokens)| TowerImage {
                pixels: &image.pixels,
                height: image.height,
                width: image.width,
                tokens: *tokens,
            }));
            feeds.extend(vision.feeds(&images, shape.image_tokens, &self.placeholders)?);
            feeds.extend(decoder.mrope_feeds(&self.mrope_positions)?);
        }
        Ok(feeds)
    }
}

/// The M-RoPE position of token `index`, in time, height and width. An image's tokens count rows and
/// columns from the image's own position, and the text after it goes on from the largest of those.
fn mrope_position(vision: &VisionConfig, images: &[Image], index: usize) -> [usize; 3] {
    let mut skipped = 0;
    for image in images.iter().filter(|image| image.tokens.start <= index) {
        let [rows, columns] = vision
            .grid([image.height, image.width])
            .map(|side| side.max(1));
        if image.tokens.contains(&index) {
            let (first, within) = (image.tokens.start - skipped, index - image.tokens.start);
            return [first, first + within / columns, first + within % columns];
        }
        skipped += image.tokens.len().saturating_sub(rows.max(columns));
    }
    [index - skipped; 3]
}

/// Examples that go through the model together. On a rank that has run out, there are none.
pub struct MicroBatch<'a> {
    pub examples: Vec<&'a Example>,
    /// The shape of the program to run, which is the same on every rank.
    pub shape: BatchShape,
    /// Which of the tokens this rank computes.
    pub context: ContextShard,
}

impl MicroBatch<'_> {
    /// The feeds of the model and of the objective. Dropout is keyed by `step_key`, the example and
    /// the position, so its masks do not depend on how the batch was split.
    pub fn feeds(
        &self,
        decoder: &Decoder,
        objective: &dyn Objective,
        step_key: u32,
    ) -> Result<Feeds> {
        let (shape, mut packed, mut targets) = (self.shape, PackedTokens::default(), Vec::new());
        let (mut token_keys, mut patch_keys, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        let patches = (decoder.config.vision.as_ref()).map_or(0, VisionConfig::patches_per_token);
        let mut image_keys = Vec::new();
        for &example in &self.examples {
            let BatchShape {
                tokens,
                image_tokens,
                ..
            } = BatchShape::of(example);
            packed.push_of_length(
                &decoder.config,
                &example.prompt(tokens),
                0..tokens,
                packed.len(),
                example.input_ids.len(),
            );
            let key = random::key(&[step_key.into(), example.id]);
            let keys = |rows: usize| (0..rows as u32).map(|row| random::fold(key, row));
            token_keys.extend(keys(tokens));
            lengths.extend(repeat_n(example.input_ids.len() as f32, tokens));
            patch_keys.extend(keys(image_tokens * patches));
            image_keys.extend(keys(image_tokens));
            // Each token's row predicts the next token, if the loss mask keeps that one.
            targets.extend((1..=tokens).map(|position| {
                let has_loss = example.loss_mask.get(position) == Some(&true);
                has_loss.then_some(TargetToken { example, position })
            }));
        }
        let mut feeds = packed.finish(decoder, shape, targets.len())?;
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
