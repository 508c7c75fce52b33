//! What is known of a labelled row beside its tokens, from reading it until its split is built.

use serde::{Deserialize, Serialize};

use crate::labels::LabelCell;

/// A row's label. `C` stands for a classifier's label cell.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum RowLabel<C = LabelCell> {
    /// The row has a chosen and a rejected answer.
    Pair {
        margin: f32,
    },
    Rating(bool),
    Cell(C),
    /// The row is a prompt, whose columns are stored with its tokens.
    Prompt,
}

impl<C> RowLabel<C> {
    pub fn map_cell<D>(self, convert: impl FnOnce(C) -> D) -> RowLabel<D> {
        match self {
            Self::Pair { margin } => RowLabel::Pair { margin },
            Self::Rating(is_desirable) => RowLabel::Rating(is_desirable),
            Self::Cell(cell) => RowLabel::Cell(convert(cell)),
            Self::Prompt => RowLabel::Prompt,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowNote {
    pub label: RowLabel,
    /// A hash of the prompt and its images. Rows that share it stay in one split.
    pub prompt_hash: u64,
    /// The tokens in the prompt of each of the row's examples.
    pub prompt_lengths: [u32; 2],
    /// The tokens that are stored for each example. KTO stores more than `max_length` keeps, since
    /// the completion may follow a shorter prompt in a mismatched example.
    pub stored_lengths: [u32; 2],
    /// The tokens at the start of a pair that both examples have, up to the first in the second's loss
    /// mask.
    pub shared_prefix: u32,
    pub spreadsheet_row: Option<u32>,
}

impl RowNote {
    /// The number of examples that the row has in the store.
    pub fn examples(&self) -> u64 {
        match self.label {
            RowLabel::Pair { .. } => 2,
            _ => 1,
        }
    }
}
