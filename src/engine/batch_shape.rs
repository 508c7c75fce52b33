//! The sizes of a micro-batch, and the buckets that they are rounded up to.

use serde::{Deserialize, Serialize};

use crate::load::Model;
use ft_models::vision::VisionConfig;
use ft_runtime::backend::Buckets;

/// The sizes of a micro-batch. Shapes are static, so each distinct one needs its own program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BatchShape {
    pub tokens: usize,
    /// The number of tokens that the images become, which fixes the number of their patches.
    pub image_tokens: usize,
    /// The number of rows that go through the last FFN and the head: the tokens that have a target.
    pub targets: usize,
    /// The number of tokens that examples take from an earlier one of their group. They are not
    /// among `tokens`, and only attention and recurrent layers see them a second time.
    pub shared: usize,
}

impl BatchShape {
    /// A shape in which every token may have a target.
    pub fn new(tokens: usize, image_tokens: usize) -> Self {
        Self {
            tokens,
            image_tokens,
            targets: tokens,
            shared: 0,
        }
    }

    /// The same shape, with room for the most that groups of this many examples can share.
    pub fn for_groups_of(self, examples: usize) -> Self {
        let shared = self.tokens * examples.saturating_sub(1);
        Self { shared, ..self }
    }

    /// The number of tokens in the examples, were each written out whole.
    pub fn unrolled(self) -> usize {
        self.tokens + self.shared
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

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            tokens: self.tokens + other.tokens,
            image_tokens: self.image_tokens + other.image_tokens,
            targets: self.targets + other.targets,
            shared: self.shared + other.shared,
        }
    }

    /// The smallest shape that holds each of these.
    pub(super) fn holding(shapes: &[Self]) -> Self {
        let most = |field: fn(&Self) -> usize| shapes.iter().map(field).max().unwrap_or(0);
        Self {
            tokens: most(|shape| shape.tokens),
            image_tokens: most(|shape| shape.image_tokens),
            targets: most(|shape| shape.targets),
            shared: most(|shape| shape.shared),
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
        // A spare row costs only a gather, and each count of them needs another program.
        let unit = match model.buckets {
            Buckets::POWERS_OF_TWO => tokens,
            _ => tokens / 2,
        };
        Self {
            tokens,
            targets,
            shared: self.shared.next_multiple_of(unit.max(1)),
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
            shared: 0,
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

    /// The bucket for a pass of generation.
    pub fn bucket_for_decoding(self, model: &Model) -> Self {
        match self.image_tokens {
            0 => Self::new(model.buckets.round_decoding(self.tokens), 0),
            _ => self.bucket_without_targets(model),
        }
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
