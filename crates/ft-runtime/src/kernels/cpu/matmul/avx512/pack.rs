//! Packs and transposes operands for the AVX-512 and AMX kernels, rounding f32 to bf16 on the way.
//!
//! Everything here is inlined into the entry points, which enable the AVX-512 target features.

use std::{arch::x86_64::*, marker::PhantomData, mem::transmute};

use crate::kernels::cpu::{
    Element, Float, Matrix, MatrixMut,
    lanes::prefetch,
    matmul::strips::{LINE, STRIP},
    with_element,
};

/// Packs a right operand into strips. `out` needs a row for each strip, rounded up to whole 32 × 32
/// squares.
#[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
pub fn strips(matrix: Matrix, mut out: MatrixMut) {
    let [rows, columns] = [matrix.rows(), matrix.columns()].map(|n| n.next_multiple_of(LINE));
    let out = Lines::new(&mut out, columns / STRIP, rows / 2);
    with_element!(matrix.float(), T => {
        // SAFETY: `out` was just checked to have room for every square of the matrix.
        unsafe {
            if matrix.is_transposed() {
                PaddedRows::<T>::new(matrix.t(), STRIP).strips_from_columns(out);
            } else {
                PaddedRows::<T>::new(matrix, (4096 / columns).max(2)).strips_from_rows(out);
            }
        }
    });
}

/// Writes the transpose of a row-major matrix as bf16. `out` must be rounded up to whole 32 × 32 squares.
#[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
pub fn transpose(matrix: Matrix, mut out: MatrixMut) {
    let out = Lines::new(
        &mut out,
        matrix.columns().next_multiple_of(LINE),
        matrix.rows().div_ceil(LINE),
    );
    // SAFETY: `out` was just checked to have room for every square of the transpose.
    with_element!(matrix.float(), T => unsafe { PaddedRows::<T>::new(matrix, LINE).transpose(out) });
}

/// The 32 elements of a row-major matrix from this one on as bf16, with zeros out of bounds.
#[inline]
#[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
pub fn line(matrix: Matrix, row: usize, column: usize) -> __m512i {
    assert!(column < matrix.columns());
    with_element!(matrix.float(), T => {
        let rows = PaddedRows::<T>::new(matrix, STRIP);
        // SAFETY: the mask is the column's, and this function enables the target features.
        unsafe { rows.load(row, column, rows.present(column)) }
    })
}

/// A destination buffer, addressed by row and cache line.
#[derive(Clone, Copy)]
struct Lines {
    start: *mut u16,
    stride: usize,
}

impl Lines {
    fn new(out: &mut MatrixMut, rows: usize, lines: usize) -> Self {
        assert!(out.float() == Float::Bf16 && !out.view().is_transposed());
        assert!(rows <= out.rows() && lines * LINE <= out.columns());
        Self {
            start: out.as_mut_ptr().cast(),
            stride: out.view().stride(),
        }
    }

    /// # Safety
    /// `row` and `line` must be below the counts that were given to `new`.
    #[inline(always)]
    unsafe fn store(self, row: usize, line: usize, vector: __m512i) {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe {
            _mm512_storeu_si512(
                self.start.add(row * self.stride + line * LINE).cast(),
                vector,
            )
        }
    }
}

/// A row-major source matrix, which reads as zero out of bounds.
#[derive(Clone, Copy)]
struct PaddedRows<'a, T> {
    start: *const T,
    stride: usize,
    rows: usize,
    columns: usize,
    /// The prefetch distance, in elements.
    ahead: usize,
    borrow: PhantomData<&'a T>,
}

/// # Safety
/// Each unsafe method needs the AVX-512 target features, and an `out` of the size that its entry point
/// checks.
impl<'a, T: Element> PaddedRows<'a, T> {
    fn new(matrix: Matrix<'a>, rows_ahead: usize) -> Self {
        assert!(matrix.float() == T::FLOAT && !matrix.is_transposed());
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let ahead = matrix.stride() * rows_ahead;
        Self {
            start: matrix.as_ptr().cast(),
            stride: matrix.stride(),
            rows,
            columns,
            ahead,
            borrow: PhantomData,
        }
    }

    /// A lane mask of which of the 32 columns from `column` on are in bounds.
    #[inline(always)]
    fn present(self, column: usize) -> u32 {
        ((1_u64 << (self.columns - column).min(LINE)) - 1) as u32
    }

    /// Loads 32 elements as bf16. `mask` must be [`Self::present`] for the column.
    #[inline(always)]
    unsafe fn load(self, row: usize, column: usize, mask: u32) -> __m512i {
        let at = self.start.wrapping_add(row * self.stride + column);
        for line in 0..size_of::<T>() / 2 {
            prefetch(at.wrapping_add(self.ahead).wrapping_byte_add(64 * line));
        }
        // SAFETY: the row exists, the mask admits only its elements, and masked lanes are not
        // accessed. The transmutation is between vectors of plain bits.
        unsafe {
            match T::FLOAT {
                _ if row >= self.rows => _mm512_setzero_si512(),
                Float::Bf16 => _mm512_maskz_loadu_epi16(mask, at.cast()),
                Float::F32 => {
                    let low = _mm512_maskz_loadu_ps(mask as u16, at.cast());
                    let high =
                        _mm512_maskz_loadu_ps((mask >> 16) as u16, at.wrapping_add(16).cast());
                    transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low))
                }
            }
        }
    }

    /// Interleaves this row with the next, for the first or second `half` of 32 columns.
    #[inline(always)]
    unsafe fn pairs(self, row: usize, column: usize, mask: u32, half: usize) -> __m512i {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe {
            // In the permutation, indices from 32 on select from the second vector.
            let columns = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let columns = _mm512_add_epi32(columns, _mm512_set1_epi32((half * STRIP) as i32));
            let twice = _mm512_or_si512(columns, _mm512_slli_epi32::<16>(columns));
            let indices = _mm512_add_epi32(twice, _mm512_set1_epi32(32 << 16));
            _mm512_permutex2var_epi16(
                self.load(row, column, mask),
                indices,
                self.load(row + 1, column, mask),
            )
        }
    }

    #[inline(always)]
    unsafe fn strips_from_rows(self, out: Lines) {
        for pair in 0..self.rows.div_ceil(2) {
            for square in 0..self.columns.div_ceil(LINE) {
                let (column, mask) = (square * LINE, self.present(square * LINE));
                // SAFETY: the caller upholds this function's safety contract.
                unsafe {
                    let halves = [
                        self.pairs(2 * pair, column, mask, 0),
                        self.pairs(2 * pair, column, mask, 1),
                    ];
                    out.store(2 * square, pair, halves[0]);
                    out.store(2 * square + 1, pair, halves[1]);
                }
            }
        }
    }

    /// Packs a transposed operand. Each stored row is one of its columns, so the pairs are already adjacent
    /// and only need transposing.
    #[inline(always)]
    unsafe fn strips_from_columns(self, out: Lines) {
        for strip in 0..self.rows.div_ceil(STRIP) {
            for square in 0..self.columns.div_ceil(LINE) {
                let (column, mask) = (square * LINE, self.present(square * LINE));
                // SAFETY: the caller upholds this function's safety contract.
                unsafe {
                    transpose_pairs(
                        #[inline(always)]
                        |index| self.load(strip * STRIP + index, column, mask),
                        #[inline(always)]
                        |index, line| out.store(strip, square * STRIP + index, line),
                    );
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose(self, out: Lines) {
        for line in 0..self.rows.div_ceil(LINE) {
            for strip in 0..self.columns.div_ceil(STRIP) {
                let (column, mask) = (strip / 2 * LINE, self.present(strip / 2 * LINE));
                // SAFETY: the caller upholds this function's safety contract.
                unsafe {
                    transpose_pairs(
                        #[inline(always)]
                        |index| self.pairs(line * LINE + 2 * index, column, mask, strip % 2),
                        #[inline(always)]
                        |index, vector| out.store(strip * STRIP + index, line, vector),
                    );
                }
            }
        }
    }
}

/// Transposes sixteen vectors of sixteen 32-bit elements, in registers.
///
/// # Safety
/// The CPU must have AVX-512.
#[inline(always)]
unsafe fn transpose_pairs(read: impl Fn(usize) -> __m512i, write: impl Fn(usize, __m512i)) {
    // SAFETY: the caller upholds this function's safety contract.
    unsafe {
        // Each group is four rows. The 128-bit lane `l` of its vector `i` holds column `4l + i` of those
        // rows.
        let groups = [
            transpose_lanes(&read, 0),
            transpose_lanes(&read, 4),
            transpose_lanes(&read, 8),
            transpose_lanes(&read, 12),
        ];
        for i in [0, 1, 2, 3] {
            let [a, b, c, d] = [groups[0][i], groups[1][i], groups[2][i], groups[3][i]];
            let (even_ab, odd_ab) = (
                _mm512_shuffle_i32x4::<0x88>(a, b),
                _mm512_shuffle_i32x4::<0xdd>(a, b),
            );
            let (even_cd, odd_cd) = (
                _mm512_shuffle_i32x4::<0x88>(c, d),
                _mm512_shuffle_i32x4::<0xdd>(c, d),
            );
            write(i, _mm512_shuffle_i32x4::<0x88>(even_ab, even_cd));
            write(i + 4, _mm512_shuffle_i32x4::<0x88>(odd_ab, odd_cd));
            write(i + 8, _mm512_shuffle_i32x4::<0xdd>(even_ab, even_cd));
            write(i + 12, _mm512_shuffle_i32x4::<0xdd>(odd_ab, odd_cd));
        }
    }
}

/// Transposes the four by four elements in each 128-bit lane of four vectors.
///
/// # Safety
/// The CPU must have AVX-512.
#[inline(always)]
unsafe fn transpose_lanes(read: &impl Fn(usize) -> __m512i, first: usize) -> [__m512i; 4] {
    let (a, b, c, d) = (
        read(first),
        read(first + 1),
        read(first + 2),
        read(first + 3),
    );
    // SAFETY: the caller upholds this function's safety contract.
    unsafe {
        let (low_ab, high_ab) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
        let (low_cd, high_cd) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
        [
            _mm512_unpacklo_epi64(low_ab, low_cd),
            _mm512_unpackhi_epi64(low_ab, low_cd),
            _mm512_unpacklo_epi64(high_ab, high_cd),
            _mm512_unpackhi_epi64(high_ab, high_cd),
        ]
    }
}
