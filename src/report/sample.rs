//! Text that a model wrote, and the image that it was shown.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::{DynamicImage, codecs::jpeg::JpegEncoder};
use serde::{Deserialize, Serialize};

use super::secrets::without_secrets;

/// What a model wrote for a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The prompt, as text.
    pub prompt: String,
    /// The generated text.
    pub text: String,
    /// The right answer, if the prompt is a held-out row's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected: Option<String>,
    /// Whether the generated text matches `expected`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_right: Option<bool>,
    /// The prompt's image, which `report.json` stores under the key `picture`.
    #[serde(default, rename = "picture", skip_serializing_if = "Option::is_none")]
    pub image: Option<Thumbnail>,
}

impl Sample {
    /// Whether both samples answer the same prompt, so that a report shows them side by side.
    pub(super) fn has_prompt_of(&self, other: &Self) -> bool {
        (&self.prompt, &self.expected, &self.image)
            == (&other.prompt, &other.expected, &other.image)
    }
}

/// An image that is small enough to embed in a page: a JPEG, in base64.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thumbnail(String);

impl Thumbnail {
    /// The most pixels on a thumbnail's longer side.
    const SIZE: u32 = 224;
    const QUALITY: u8 = 80;

    /// Shrinks an image, keeping its proportions.
    pub fn new(image: &DynamicImage) -> Result<Self> {
        let size = image.width().max(image.height()).min(Self::SIZE);
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, Self::QUALITY)
            .encode_image(&image.thumbnail(size, size).into_rgb8())?;
        Ok(Self(BASE64_STANDARD.encode(jpeg)))
    }
}

/// Shortens a long text to its start and its end, since a prompt's question is often at the end.
pub(super) fn abridged(text: &str, longest: usize) -> String {
    let characters: Vec<char> = without_secrets(text).chars().collect();
    let half = longest / 2;
    match characters.len().saturating_sub(longest) {
        0 => String::from_iter(characters),
        left_out => {
            let [start, end] =
                [&characters[..half], &characters[half + left_out..]].map(String::from_iter);
            format!("{start}\n[{left_out} characters left out]\n{end}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_record_keeps_its_thumbnails() {
        let released = r#"{"prompt":"caption en","text":"a cat","picture":"/9j/4AAQ"}"#;
        let sample: Sample = serde_json::from_str(released).unwrap();
        assert_eq!(sample.image, Some(Thumbnail("/9j/4AAQ".into())));
        assert_eq!(serde_json::to_string(&sample).unwrap(), released);
    }
}
