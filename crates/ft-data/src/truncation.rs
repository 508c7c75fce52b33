//! Which of a row's tokens a length limit keeps.

use std::ops::Range;

use crate::image::PlacedImage;
use crate::limits::LengthLimit;
use crate::settings::Truncation;
use crate::token_list::LabelledToken;

/// The part of a row of `len` tokens that `limit` keeps. It is empty if none of the row's images is left.
pub fn kept_range(len: usize, placed: &[PlacedImage], limit: LengthLimit) -> Range<usize> {
    let length = limit.length.min(len);
    let start = match limit.keep {
        Truncation::KeepStart => 0,
        Truncation::KeepEnd => len - length,
    };
    // An image that does not fit is left out whole, with all its tiles.
    let parted = placed.iter().find(|image| image.tokens.contains(&length));
    let length = parted.map_or(length, |image| image.tokens.start);
    let loses_images = (placed.first()).is_some_and(|image| image.tokens.end > length);
    start..start + if loses_images { 0 } else { length }
}

/// An example of a labelled row, after truncation.
pub struct TruncatedExample {
    /// The tokens to store. Those past `kept` are only for KTO's mismatched examples.
    pub tokens: Vec<LabelledToken>,
    pub kept: usize,
    /// How many tokens the example had before any were cut off.
    pub full_len: usize,
    pub placed: Vec<PlacedImage>,
}

impl TruncatedExample {
    pub fn drop_tokens(&mut self) {
        self.tokens.clear();
        self.kept = 0;
    }
}
