//! Recognises the attention masks that cuDNN can express.

/// The most sequences in one call, whose starts must fit a kernel's arguments. `ragged.cu` has the
/// same number.
pub const MAX_SEQUENCES: usize = 512;
/// cuDNN gives each sequence tiles of its own, so shorter sequences would leave them mostly empty.
const MIN_MEAN_LENGTH: usize = 128;
/// cuDNN launches blocks for every sequence as if it were the longest. This bounds their number, as
/// a multiple of those that have work.
const MAX_PADDING: usize = 8;

/// Rows that are sequences packed end to end, each of which attends only to itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Sequences {
    /// The first row of each sequence, followed by the number of rows.
    pub starts: Vec<usize>,
    /// Whether a query attends to the keys up to its own, rather than to its whole sequence.
    pub is_causal: bool,
}

impl Sequences {
    /// The sequences whose mask is exactly these spans, or `None` if there are none: if a prefix or
    /// an image is bidirectional among causal tokens, or the keys are not the queries' own rows.
    pub fn of(spans: &[[u32; 3]]) -> Option<Self> {
        let spans = || spans.iter().map(|span| span.map(|key| key as usize));
        let starts = spans().enumerate().filter(|(row, span)| span[0] == *row);
        let starts = Vec::from_iter(starts.map(|(row, _)| row).chain([spans().len()]));
        let is_mask = |&is_causal: &bool| {
            let expected = starts.array_windows().flat_map(|&[first, end]| {
                (first..end).map(move |own| [first, own, if is_causal { own + 1 } else { end }])
            });
            expected.eq(spans())
        };
        let is_causal = [true, false].into_iter().find(is_mask)?;
        Some(Self { starts, is_causal })
    }

    /// The number of sequences and their greatest length. Both are rounded up to a power of two,
    /// since cuDNN compiles its kernels again for each pair.
    pub fn padded_shape(&self) -> [usize; 2] {
        let lengths = self.starts.array_windows().map(|[first, end]| end - first);
        [lengths.len(), lengths.max().unwrap_or(0)].map(usize::next_power_of_two)
    }

    /// Whether the sequences are long enough, and near enough in length, to keep cuDNN's blocks busy.
    pub fn suit_cudnn(&self) -> bool {
        let (count, [batch, longest]) = (self.starts.len() - 1, self.padded_shape());
        let rows = self.starts[count];
        (1..=MAX_SEQUENCES).contains(&count)
            && rows >= count * MIN_MEAN_LENGTH
            && batch * longest <= rows * MAX_PADDING
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exact_mask_is_recognised() {
        let causal = [[0, 0, 1], [0, 1, 2], [0, 2, 3], [3, 3, 4], [3, 4, 5]];
        let full = [[0, 0, 3], [0, 1, 3], [0, 2, 3], [3, 3, 5], [3, 4, 5]];
        for (spans, is_causal) in [(causal, true), (full, false)] {
            let starts = vec![0, 3, 5];
            assert_eq!(Sequences::of(&spans), Some(Sequences { starts, is_causal }));
            // Any other window anchor or last key, for any query, is a mask that cuDNN lacks.
            for (row, column) in (0..5).flat_map(|row| [(row, 1), (row, 2)]) {
                let mut changed = spans;
                changed[row][column] += 1;
                assert_eq!(Sequences::of(&changed), None);
            }
        }
        // A KV cache's spans, and a context-parallel rank's, start at other rows.
        assert_eq!(Sequences::of(&[[0, 7, 8], [0, 8, 9]]), None);
        assert_eq!(Sequences::of(&[[4, 4, 5], [4, 5, 6]]), None);
    }

    #[test]
    fn short_or_very_unequal_sequences_do_not_suit_cudnn() {
        let suit = |lengths: &[usize]| {
            let ends = (0..=lengths.len()).map(|count| lengths[..count].iter().sum());
            let (starts, is_causal) = (ends.collect(), true);
            Sequences { starts, is_causal }.suit_cudnn()
        };
        assert!(suit(&[2047, 2047, 2047, 2047, 4]) && suit(&[256; 512]));
        assert!(!suit(&[]) && !suit(&[100; 8]) && !suit(&[256; 513]));
        assert!(!suit(&[[8192].as_slice(), &[100; 40]].concat()));
    }
}
