//! The model's feeds for sequences that are packed end to end, with no padding between them.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};

use super::batch_shape::BatchShape;
use ft_data::{Image, Prompt};
use ft_graph::Feeds;
use ft_models::{
    Decoder, DecoderConfig,
    nn::{RowKind, feed},
    vision::{Bidirectional, TowerImage, VisionConfig},
};

/// The indices of an image's placeholders. Other tokens may lie between them, as Pixtral's row
/// breaks do.
pub(super) fn placeholders<'a>(
    ids: &'a [u32],
    image: &'a Image,
) -> impl Iterator<Item = usize> + 'a {
    (image.tokens.clone()).filter(move |&at| ids[at] == ids[image.tokens.start])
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
    pub(super) fn push_of_length(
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
