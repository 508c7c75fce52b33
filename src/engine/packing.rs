//! Decides which of a group's tokens go through the model: none after an example's last row, and only
//! once those with which several examples start.

use std::{ops::Range, sync::Arc};

use super::{batch_shape::BatchShape, packed_tokens::placeholders};
use crate::objectives::{Objective, TargetToken};
use ft_data::{Example, Image};
use ft_models::DecoderConfig;

/// How an objective's groups of examples are packed for a model.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    config: &'a DecoderConfig,
    /// How far a marked token lies after the token whose row stands for it.
    shift: usize,
}

/// One example's part of its packed group.
pub(super) struct PackedExample<'a> {
    pub example: &'a Example,
    /// The tokens that are computed for this example. Those before them are an earlier example's.
    pub own: Range<usize>,
    /// The index in the group of that earlier example.
    pub source: usize,
}

impl<'a> Packing<'a> {
    pub fn of(config: &'a DecoderConfig, objective: &dyn Objective) -> Self {
        let shift = usize::from(!objective.pools());
        Self { config, shift }
    }

    /// The shape of a micro-batch that holds only this group.
    pub fn shape(self, group: &[Example]) -> BatchShape {
        let shapes = self.lay_out(group).into_iter().map(|part| BatchShape {
            tokens: part.own.len(),
            image_tokens: part.image_tokens(),
            targets: self.marked_rows(part.example).count(),
            shared: part.own.start,
        });
        shapes.fold(BatchShape::default(), BatchShape::plus)
    }

    /// The shape of these groups packed together.
    pub fn total(self, groups: &[&[Example]]) -> BatchShape {
        let shapes = groups.iter().map(|group| self.shape(group));
        shapes.fold(BatchShape::default(), BatchShape::plus)
    }

    /// Cuts a group into few parts of at most `budget` tokens, of about the same size. Each part
    /// computes the common prefix again. An example that exceeds the budget is a part by itself.
    pub fn divide(self, group: &[Example], budget: usize) -> Vec<&[Example]> {
        if self.shape(group).tokens <= budget {
            return vec![group];
        }
        // An example shares at least as much with its whole part as with its neighbour.
        let alone = Vec::from_iter(group.iter().map(|example| self.input_length(example)));
        let added = Vec::from_iter(group.windows(2).map(|it| self.lay_out(it)[1].own.len()));
        let cut = |limit: usize| {
            let (mut parts, mut start, mut tokens) = (Vec::new(), 0, alone[0]);
            for (index, added) in (1..).zip(&added) {
                tokens += added;
                if tokens > limit {
                    parts.push(&group[start..index]);
                    (start, tokens) = (index, alone[index]);
                }
            }
            parts.push(&group[start..]);
            parts
        };
        let (fewest, limits) = (cut(budget).len(), Vec::from_iter(0..budget));
        cut(limits.partition_point(|&limit| cut(limit).len() > fewest))
    }

    /// The marked token that the row of an example's token `index` stands for, if any.
    pub(super) fn target(self, example: &Example, index: usize) -> Option<TargetToken<'_>> {
        let position = index + self.shift;
        (example.loss_mask.get(position) == Some(&true))
            .then_some(TargetToken { example, position })
    }

    /// Each example takes its first tokens from the earlier one with which it has most in common.
    pub(super) fn lay_out(self, group: &[Example]) -> Vec<PackedExample<'_>> {
        let mut parts: Vec<PackedExample> = Vec::with_capacity(group.len());
        for example in group {
            let end = self.input_length(example);
            let shared = |earlier: &PackedExample| self.shared_length(earlier, example, end);
            let best = parts.iter().map(shared).zip(0..).max();
            let (start, source) = best.unwrap_or_default();
            parts.push(PackedExample {
                example,
                own: start..end,
                source,
            });
        }
        parts
    }

    /// The indices of the tokens whose rows the objective reads.
    fn marked_rows(self, example: &Example) -> impl Iterator<Item = usize> {
        let marks = example.loss_mask.iter().skip(self.shift).enumerate();
        marks.filter_map(|(index, &is_marked)| is_marked.then_some(index))
    }

    /// How many of an example's tokens must go through the model: those up to its last row, and any
    /// later ones that they attend to.
    fn input_length(self, example: &Example) -> usize {
        let end = self.marked_rows(example).last().map_or(0, |last| last + 1);
        let end = divided_by(&example.bidirectional, end).map_or(end, |span| span.end);
        let begun = (example.images.iter()).filter(|image| image.tokens.start < end);
        begun.map(|image| image.tokens.end).fold(end, usize::max)
    }

    /// How many of an example's first `end` tokens it can take from an `earlier` one.
    fn shared_length(self, earlier: &PackedExample, example: &Example, end: usize) -> usize {
        let pair = [earlier.example, example];
        // LongRoPE rotates a whole sequence by other factors once it is long.
        let [a, b] = pair.map(|it| self.config.position_offset(it.input_ids.len()));
        let common = common_prefix(pair, if a == b { end.min(earlier.own.end) } else { 0 });
        // A row stands for one target, so an example computes those rows itself. That is one token of a
        // prompt, and the other tokens of its bidirectional span may attend to either copy.
        let length = self
            .marked_rows(example)
            .next()
            .map_or(common, |first| first.min(common));
        let images = example.images.iter().map(|image| &image.tokens);
        divided_by(images, length).map_or(length, |image| image.start)
    }
}

impl PackedExample<'_> {
    /// The number of image placeholders among the example's own tokens.
    pub fn image_tokens(&self) -> usize {
        let read = (self.example.images.iter()).filter(|it| self.own.contains(&it.tokens.start));
        (read.flat_map(|image| placeholders(&self.example.input_ids, image))).count()
    }
}

/// The number of leading tokens, at most `limit`, whose hidden states are the same in two examples.
fn common_prefix([a, b]: [&Example; 2], limit: usize) -> usize {
    let ids = a.input_ids[..limit].iter().zip(&b.input_ids);
    let mut length = ids.take_while(|(a, b)| a == b).count();
    for (one, other) in [(a, b), (b, a)] {
        let differs = |image: &&Image| !other.images.iter().any(|it| is_same(it, image));
        let mut begun = one.images.iter().filter(|it| it.tokens.start < length);
        length = begun.find(differs).map_or(length, |it| it.tokens.start);
    }
    // A token of a bidirectional span depends on all of the span.
    for (one, other) in [(a, b), (b, a)] {
        let differs =
            |span: &&Range<usize>| span.end > length || !other.bidirectional.contains(span);
        let mut begun = one.bidirectional.iter().filter(|it| it.start < length);
        length = begun.find(differs).map_or(length, |it| it.start);
    }
    length
}

fn is_same(a: &Image, b: &Image) -> bool {
    (&a.tokens, a.width) == (&b.tokens, b.width)
        && (Arc::ptr_eq(&a.pixels, &b.pixels) || a.pixels == b.pixels)
}

/// The one of these ranges of tokens that a cut before token `at` would divide, if any.
fn divided_by<'a>(
    ranges: impl IntoIterator<Item = &'a Range<usize>>,
    at: usize,
) -> Option<&'a Range<usize>> {
    (ranges.into_iter()).find(|range| range.start < at && at < range.end)
}
