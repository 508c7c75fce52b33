//! One training example, as a batch holds it.

use std::ops::Range;

use crate::image::{Image, Prompt};
use crate::row::Origin;
use crate::task::Label;

/// A sequence whose tokens attend to each other and to nothing else.
#[derive(Clone, Debug, PartialEq)]
pub struct Example {
    /// The token ids. There is at least one.
    pub input_ids: Vec<u32>,
    /// Whether each token has a loss. The mask is not shifted: nothing predicts the first token, so
    /// its entry has no effect. For a task that [pools](crate::DataTask::pools), it marks only the
    /// token whose hidden state is scored, which may be the first.
    pub loss_mask: Vec<bool>,
    /// The example's images, in order of appearance.
    pub images: Vec<Image>,
    /// Runs of tokens that attend to each other both ways, in order: PaliGemma's prefix, or each
    /// image of a Gemma that attends so.
    pub bidirectional: Vec<Range<usize>>,
    /// The reference answers, if the row is a visual question.
    pub answers: Vec<String>,
    /// What the example is to a preference trainer or a classifier.
    pub label: Label,
    /// For an example with a label, the index of its row in the whole batch, before the batch is
    /// sharded over the ranks. For SFT it is 0.
    pub batch_row: usize,
    /// An id that is unique in the run's data and does not depend on the order or the batch.
    pub id: u64,
    /// The row that the example came from.
    pub origin: Origin,
}

impl Example {
    /// The first `length` tokens as a generation prompt. They must not end inside an image.
    pub fn prompt(&self, length: usize) -> Prompt {
        let images = self
            .images
            .iter()
            .filter(|image| image.tokens.end <= length);
        let runs = self.bidirectional.iter().filter(|run| run.start < length);
        Prompt {
            input_ids: self.input_ids[..length].to_vec(),
            images: images.cloned().collect(),
            bidirectional: runs.map(|run| run.start..run.end.min(length)).collect(),
        }
    }
}
