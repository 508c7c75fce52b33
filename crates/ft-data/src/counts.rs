//! Statistics of a prepared split: its rows and tokens, and the rows that were truncated or
//! dropped.

use std::collections::BTreeMap;
use std::fmt;

use indicatif::HumanCount;

use crate::image::PlacedImage;
use crate::row::Origin;

/// The counts of one split. Displays as one line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    /// Rows read, dropped ones included.
    pub rows: u64,
    /// Tokens in the rows that are kept.
    pub tokens: u64,
    /// Tokens in the loss mask. An example's first token is not counted, since nothing predicts it.
    pub supervised_tokens: u64,
    /// Images in the rows that are kept.
    pub images: u64,
    /// Rows that are kept but were truncated to the length limit.
    pub cut: AffectedRows,
    /// The most [`Image`](crate::Image)s in one row. Each tile of a split image is one.
    pub most_images: usize,
    /// The largest sum of height × width over the [`Image`](crate::Image)s of one row.
    pub most_pixels: usize,
    /// The most image placeholders in one row.
    pub most_image_tokens: usize,
    /// How many [`Image`](crate::Image)s have each height and width.
    pub image_sizes: BTreeMap<[usize; 2], u64>,
    /// Rows that were dropped because no token with a loss, or none of their images, was left.
    pub dropped: AffectedRows,
    /// Rows that `skip_bad_rows` left out. They are not among `rows`.
    pub skipped: AffectedRows,
    /// Rows whose tokens and labels repeat an earlier row's.
    pub duplicated: u64,
    /// Rows that are also in the other split, if there is one.
    pub shared: Option<u64>,
    /// Whether the rows are windows of token data, among which repeats are not looked for.
    pub are_windows: bool,
    /// Whether the rows are prompts to sample from, which have no loss mask and are never cut.
    pub are_prompts: bool,
    /// Rows after packing, if they are packed.
    pub packed_rows: Option<u64>,
    /// How many examples have each length.
    pub lengths: BTreeMap<usize, u64>,
    /// The rows of each class of a classifier, or KTO's undesirable and desirable rows.
    pub classes: Vec<u64>,
    /// The tokens that are computed once for both examples of a pair, summed over the pairs.
    pub shared_prefix_tokens: u64,
    /// The tokens of KTO's mismatched examples, which are not among `tokens` or `lengths`.
    pub mismatched_tokens: u64,
    /// For labelled rows, the most tokens in one example, mismatched ones included, and in one pair.
    pub(crate) longest: [usize; 2],
    /// A hash of the examples in order. Checkpoints store it, so changing how it is computed breaks
    /// resuming.
    pub fingerprint: u64,
}

impl Counts {
    /// Records the lengths of the two examples of a labelled row, of which `together` tokens must be
    /// in one micro-batch.
    pub(crate) fn add_row_lengths(&mut self, [first, second]: [u32; 2], together: u32) {
        let own = [first.max(second), together];
        self.longest = [0, 1].map(|at| self.longest[at].max(own[at] as usize));
    }

    /// Counts the images of one row.
    pub(crate) fn add_images(&mut self, placed: &[PlacedImage]) {
        let (mut images, mut pixels, mut tokens) = (0, 0, 0);
        for PlacedImage { tiling, .. } in placed {
            *self.image_sizes.entry(tiling.size).or_default() += tiling.images() as u64;
            images += tiling.images();
            pixels += tiling.all_pixels();
            tokens += tiling.all_tokens();
        }
        self.images += placed.len() as u64;
        self.most_images = self.most_images.max(images);
        self.most_pixels = self.most_pixels.max(pixels);
        self.most_image_tokens = self.most_image_tokens.max(tokens);
    }
}

/// The rows that were truncated, dropped or skipped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AffectedRows {
    /// The number of such rows.
    pub rows: u64,
    /// The file and line of the first such row.
    pub first: Option<Origin>,
}

impl AffectedRows {
    pub(crate) fn extend(&mut self, later: Self) {
        self.rows += later.rows;
        self.first = self.first.take().or(later.first);
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.are_windows {
            let [rows, targets] = [self.rows, self.supervised_tokens].map(HumanCount);
            return write!(f, "{rows} windows of {targets} tokens in all");
        }
        write!(f, "{} rows", HumanCount(self.rows))?;
        if let Some(packed) = self.packed_rows {
            write!(f, " packed into {}", HumanCount(packed))?;
        }
        if self.images > 0 {
            write!(f, ", {} images", HumanCount(self.images))?;
        }
        write!(f, ", {} tokens", HumanCount(self.tokens))?;
        let [supervised, cut] = [self.supervised_tokens, self.cut.rows].map(HumanCount);
        match self.are_prompts {
            true => write!(f, " in the prompts; "),
            false => write!(f, ", {supervised} supervised; {cut} cut, "),
        }?;
        write!(
            f,
            "{} dropped, {} duplicated",
            HumanCount(self.dropped.rows),
            HumanCount(self.duplicated),
        )?;
        if self.skipped.rows > 0 {
            write!(f, ", {} skipped", HumanCount(self.skipped.rows))?;
        }
        match self.shared {
            Some(shared) => write!(f, ", {} shared between the splits", HumanCount(shared)),
            None => Ok(()),
        }
    }
}
