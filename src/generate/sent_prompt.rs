//! A prompt as JSON can carry it from one rank to another.

use std::ops::Range;

use anyhow::Result;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use ft_data::{Image, Prompt};

/// A prompt with each image's pixels in base64.
#[derive(Serialize, Deserialize)]
pub(super) struct SentPrompt {
    input_ids: Vec<u32>,
    images: Vec<(String, [usize; 2], Range<usize>)>,
    bidirectional: Vec<Range<usize>>,
}

impl From<&Prompt> for SentPrompt {
    fn from(prompt: &Prompt) -> Self {
        let image = |it: &Image| {
            let pixels = BASE64_STANDARD.encode(bytemuck::cast_slice::<_, u8>(&it.pixels));
            (pixels, [it.height, it.width], it.tokens.clone())
        };
        Self {
            input_ids: prompt.input_ids.clone(),
            images: prompt.images.iter().map(image).collect(),
            bidirectional: prompt.bidirectional.clone(),
        }
    }
}

impl TryFrom<SentPrompt> for Prompt {
    type Error = anyhow::Error;

    fn try_from(sent: SentPrompt) -> Result<Self> {
        let images = (sent.images.into_iter()).map(|(pixels, [height, width], tokens)| {
            let pixels = bytemuck::pod_collect_to_vec::<u8, f32>(&BASE64_STANDARD.decode(pixels)?);
            Ok(Image {
                pixels: pixels.into(),
                height,
                width,
                tokens,
            })
        });
        Ok(Self {
            input_ids: sent.input_ids,
            images: images.collect::<Result<_>>()?,
            bidirectional: sent.bidirectional,
        })
    }
}
