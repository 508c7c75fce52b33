//! The packed layout of a matmul's right operand, which the AVX-512 and AMX kernels share: strips of
//! sixteen columns, with each pair of rows interleaved into one cache line.

use std::ops::Range;

use half::bf16;

use crate::kernels::cpu::{Matrix, scratch::Scratch};

/// The number of columns in a strip.
pub const STRIP: usize = 16;
/// The number of bf16 elements in an AVX-512 vector, which is also one cache line.
pub const LINE: usize = 32;

/// A row length of an odd number of cache lines, so that successive rows map to different cache sets.
pub fn odd_lines(at_least: usize) -> usize {
    (at_least | 1) * LINE
}

/// A packed right operand. Each strip is one row of the buffer, padded with zeros.
pub struct PackedStrips {
    pub(super) strips: Scratch<bf16>,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl PackedStrips {
    pub fn view(&self) -> Strips<'_> {
        Strips {
            strips: self.strips.view(),
            rows: self.rows,
            columns: self.columns,
        }
    }
}

/// A view of [`PackedStrips`].
///
/// Invariant: `strips` has a row for each strip, with a whole cache line for each pair of the operand's
/// rows.
#[derive(Clone, Copy)]
pub struct Strips<'a> {
    pub(super) strips: Matrix<'a>,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl<'a> Strips<'a> {
    /// The packed buffer, with a row for each strip.
    pub(super) fn lines(self) -> Matrix<'a> {
        self.strips
    }

    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.start.is_multiple_of(STRIP) && range.end <= self.rows);
        let strips = self
            .strips
            .slice_columns(range.start / 2 * LINE..range.end.div_ceil(2) * LINE);
        Self {
            strips,
            rows: range.len(),
            ..self
        }
    }

    pub fn slice_columns(self, range: Range<usize>) -> Self {
        assert!(range.start.is_multiple_of(STRIP) && range.end <= self.columns);
        let strips = self
            .strips
            .slice_rows(range.start / STRIP..range.end.div_ceil(STRIP));
        Self {
            strips,
            columns: range.len(),
            ..self
        }
    }
}
