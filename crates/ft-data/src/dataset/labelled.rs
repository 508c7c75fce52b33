//! The rows of a split whose examples have labels. A row's examples are never parted.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::dp_shard::DataParallelShard;
use crate::disk::DiskList;
use crate::example::Example;
use crate::labels::{LabelCell, LabelScheme};
use crate::shuffle::Shuffle;
use crate::store::{ExampleSpans, TokenSpan, TokenStore};
use crate::task::{DataTask, Label};

/// What a batch size counts: a pair, a rated answer, a text to classify or a prompt.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LabelledRow {
    pub first: TokenSpan,
    /// A pair's rejected example, or the completion of KTO's mismatched one. Otherwise it is empty.
    pub second: TokenSpan,
    /// The tokens of `first` that precede the completion of a mismatched example.
    pub prompt_length: u32,
    /// The bits of a pair's margin, KTO's label, or an index into [`ClassLabels::cells`].
    pub label: u32,
}

impl LabelledRow {
    /// The tokens in each of the row's examples.
    pub fn lengths(&self) -> [u32; 2] {
        [self.first.len, self.prompt_length + self.second.len]
    }
}

/// A classifier's distinct label cells, and what they mean.
pub struct ClassLabels {
    pub scheme: LabelScheme,
    pub cells: Vec<LabelCell>,
}

pub(crate) struct LabelledRows {
    pub store: Arc<TokenStore>,
    pub rows: DiskList<LabelledRow>,
    pub task: DataTask,
    pub examples_per_row: usize,
    pub classes: Option<Arc<ClassLabels>>,
    /// The order that `shuffle_dataset` gives the rows.
    pub shuffle: Option<Shuffle>,
}

impl LabelledRows {
    /// The examples of this rank's share of the rows at `indices`.
    pub fn read(
        &self,
        indices: impl Iterator<Item = u64>,
        shard: DataParallelShard,
    ) -> Result<Vec<Example>> {
        let rows = indices
            .enumerate()
            .map(|(at, index)| Ok((at, self.rows.get(index)?)));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let tokens = |(_, row): &(_, LabelledRow)| row.lengths().map(u64::from).iter().sum();
        let (mut spans, mut labels) = (Vec::new(), Vec::new());
        for (batch_row, row) in shard.select_balanced(rows, tokens) {
            let second = match self.task {
                DataTask::Unpaired => (row.first.part(0..row.prompt_length), Some(row.second)),
                _ => (row.second, None),
            };
            let own: [ExampleSpans; 2] = [(row.first, None), second];
            spans.extend(own.into_iter().take(self.examples_per_row));
            let own = self.labels(row.label)?.map(|label| (batch_row, label));
            labels.extend(own.into_iter().take(self.examples_per_row));
        }
        let examples = self.store.joined_examples(spans).into_iter().zip(labels);
        let labelled = examples.map(|(example, (batch_row, label))| {
            let mut example = example?;
            // A prompt's label is stored with its tokens.
            let label = match self.task {
                DataTask::Prompts => std::mem::take(&mut example.label),
                _ => label,
            };
            Ok(Example {
                // An id is where the example's tokens start, and KTO's examples have at least two.
                id: example.id + u64::from(label == Label::Mismatched),
                label,
                batch_row,
                ..example
            })
        });
        labelled.collect()
    }

    fn labels(&self, stored: u32) -> Result<[Label; 2]> {
        Ok(match (&self.classes, self.task) {
            (Some(it), _) => [it.scheme.label(&it.cells[stored as usize])?, Label::None],
            (_, DataTask::Unpaired) => [Label::Desirable(stored != 0), Label::Mismatched],
            _ => {
                let margin = f32::from_bits(stored);
                [Label::Chosen, Label::Rejected { margin }]
            }
        })
    }
}
