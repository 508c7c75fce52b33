//! Matmuls of a batch of decoding sequences with a weight, which is read in place as it streams from memory.
//!
//! The activations are packed, with eight numbers from each of four rows in a vector. Eight numbers of the
//! weight are broadcast to its four quarters. So the rows are rounded up only to a multiple of four, and each
//! result is the sum of four lanes.

use std::{arch::x86_64::*, mem::transmute};

use bytemuck::{cast, cast_slice_mut};
use half::bf16;

use super::{Epilogue, pack};
use crate::kernels::cpu::{
    Float, Matrix, MatrixMut,
    elementwise::Write,
    lanes::prefetch_to_l2,
    matmul::strips::{LINE, STRIP, odd_lines},
    parallel::blocks,
    scratch::Scratch,
};

/// The rows of activations in a vector.
const GROUP: usize = 4;
/// The numbers that a vector has from each of those rows.
const STEP: usize = LINE / GROUP;
/// A register tile multiplies up to this many groups by half a strip of the weight.
const TILE_GROUPS: usize = 3;
const HALF: usize = STRIP / 2;
/// The least distance in bytes from what is read to what is prefetched.
const AHEAD: usize = 8 << 10;

/// One matmul of the sum.
struct Term<'a> {
    /// A row of vectors for each group of activations.
    packed: Scratch<bf16>,
    /// The weight as it is stored, with a row for each column of the result.
    weight: Matrix<'a>,
    /// Room for a strip that cannot be read in place, because it is f32 or must be padded.
    copy: Scratch<bf16>,
    /// The bytes that each step prefetches.
    pace: usize,
}

/// A term's operands for one strip of the result.
///
/// Invariant: each of the weight's [`STRIP`] rows and each group of activations has `steps` steps.
struct StripTerm {
    packed: *const __m512i,
    group_stride: usize,
    weight: *const bf16,
    /// The distance between the weight's rows, in elements.
    row_stride: usize,
    steps: usize,
    /// The address to prefetch next.
    ahead: *const u8,
    pace: usize,
}

/// Writes `scale` times the sum of `x @ weightᵀ` over the terms. No matrix may be transposed.
#[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
pub fn multiply(terms: &[(Matrix, Matrix)], scale: f32, out: MatrixMut, mode: Write) {
    let (rows, columns) = (out.rows(), out.columns());
    let groups = rows.div_ceil(GROUP);
    let tiles = groups.div_ceil(TILE_GROUPS);
    let mut terms = Vec::from_iter(terms.iter().map(|&(x, weight)| {
        assert_eq!((x.rows(), weight.rows()), (rows, columns));
        Term::new(x, weight, tiles)
    }));
    let (out, mut operands) = (Epilogue::new(out, scale, mode), Vec::new());
    for strip in blocks(0..columns, STRIP) {
        operands.clear();
        operands.extend(terms.iter_mut().map(|term| term.strip(strip.start)));
        for tile in 0..tiles {
            // Tiles are of about equal size, since one of a single group is bound by its loads.
            let (first, end) = (groups * tile / tiles, groups * (tile + 1) / tiles);
            let mut quarters = [[_mm512_setzero_ps(); 4]; TILE_GROUPS];
            for half in 0..strip.len().div_ceil(HALF) {
                let multiply = match end - first {
                    1 => multiply_tile::<1>,
                    2 => multiply_tile::<2>,
                    _ => multiply_tile::<TILE_GROUPS>,
                };
                // SAFETY: the terms outlive their operands, and have the groups up to `end`.
                unsafe { multiply(&mut operands, first, half, &mut quarters) };
            }
            for (group, quarters) in (first..end).zip(quarters) {
                for (row, sums) in (GROUP * group..rows).zip(transpose(quarters)) {
                    // SAFETY: the row and the strip lie in the result.
                    unsafe { out.write([[sums]], row, strip.start / STRIP) }
                }
            }
        }
    }
}

/// Multiplies `G` groups from `first` on by one half of the strip. Each of a group's `quarters` takes the
/// results for four columns.
///
/// # Safety
/// The terms' memory must be alive and have those groups, and `half` must be 0 or 1.
#[inline(never)]
#[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
unsafe fn multiply_tile<const G: usize>(
    terms: &mut [StripTerm],
    first: usize,
    half: usize,
    quarters: &mut [[__m512; 4]; TILE_GROUPS],
) {
    let mut sums = [[_mm512_setzero_ps(); HALF]; G];
    for term in terms {
        let packed = term.packed.wrapping_add(first * term.group_stride);
        let weight = term.weight.wrapping_add(half * HALF * term.row_stride);
        let mut ahead = term.ahead;
        for step in 0..term.steps {
            prefetch_to_l2(ahead);
            prefetch_to_l2(ahead.wrapping_add(64));
            ahead = ahead.wrapping_add(term.pace);
            for column in 0..HALF {
                // SAFETY: the step is in bounds by the term's invariant and the caller's guarantee.
                unsafe {
                    let numbers = weight.add(column * term.row_stride + step * STEP);
                    let numbers = _mm512_broadcast_i32x4(_mm_loadu_si128(numbers.cast()));
                    for (group, sums) in sums.iter_mut().enumerate() {
                        let x = packed.add(group * term.group_stride + step).read();
                        sums[column] = _mm512_dpbf16_ps(sums[column], as_bf16(x), as_bf16(numbers));
                    }
                }
            }
        }
        term.ahead = ahead;
    }
    for (quarters, [a, b, c, d, e, f, g, h]) in quarters.iter_mut().zip(sums) {
        quarters[half % 2 * 2] = sum_pairs(sum_pairs(a, b), sum_pairs(c, d));
        quarters[half % 2 * 2 + 1] = sum_pairs(sum_pairs(e, f), sum_pairs(g, h));
    }
}

impl<'a> Term<'a> {
    #[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
    fn new(x: Matrix, weight: Matrix<'a>, tiles: usize) -> Self {
        assert!(x.columns() == weight.columns() && !weight.is_transposed());
        let lines = x.columns().div_ceil(LINE);
        let mut packed = Scratch::new(x.rows().div_ceil(GROUP), odd_lines(GROUP * lines));
        for (group, first) in (0..x.rows()).step_by(GROUP).enumerate() {
            let squares = cast_slice_mut::<bf16, __m512>(packed.row(group)).as_chunks_mut();
            for (square, at) in squares.0.iter_mut().zip((0..x.columns()).step_by(LINE)) {
                let line = |row: usize| cast(pack::line(x, first + row, at));
                *square = transpose([line(0), line(1), line(2), line(3)]);
            }
        }
        Self {
            packed,
            weight,
            copy: Scratch::new(STRIP, odd_lines(lines)),
            // Prefetches are spread evenly over the tiles, since the CPU drops those that come in a burst.
            pace: (HALF * STEP * weight.float().bytes()).div_ceil(tiles),
        }
    }

    /// The operands for the strip that starts at the weight's row `first`.
    #[inline]
    #[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
    fn strip(&mut self, first: usize) -> StripTerm {
        let (weight, depth) = (self.weight, self.weight.columns());
        let is_whole = first + STRIP <= weight.rows() && depth.is_multiple_of(STEP);
        let strip = if is_whole && weight.float() == Float::Bf16 {
            weight.slice_rows(first..first + STRIP)
        } else {
            for row in 0..STRIP {
                let lines = cast_slice_mut::<bf16, __m512i>(self.copy.row(row));
                for (line, at) in lines.iter_mut().zip((0..depth).step_by(LINE)) {
                    *line = pack::line(weight, first + row, at);
                }
            }
            self.copy.view()
        };
        let row_bytes = weight.stride() * weight.float().bytes();
        let distance = AHEAD.max(STRIP * row_bytes);
        StripTerm {
            packed: self.packed.view().as_ptr().cast(),
            group_stride: self.packed.view().stride() / LINE,
            weight: strip.as_ptr().cast(),
            row_stride: strip.stride(),
            steps: depth.div_ceil(STEP),
            ahead: weight.as_ptr().wrapping_add(first * row_bytes + distance),
            pace: self.pace,
        }
    }
}

#[inline(always)]
fn as_bf16(bits: __m512i) -> __m512bh {
    // SAFETY: both types are plain bits of one size.
    unsafe { transmute(bits) }
}

/// In each quarter, the sums of the neighbouring lanes of `a` and then of `b`.
#[inline]
#[target_feature(enable = "avx512f")]
fn sum_pairs(a: __m512, b: __m512) -> __m512 {
    _mm512_add_ps(
        _mm512_shuffle_ps::<0x88>(a, b),
        _mm512_shuffle_ps::<0xdd>(a, b),
    )
}

/// Transposes a 4 × 4 square of quarters of vectors.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose(mut vectors: [__m512; 4]) -> [__m512; 4] {
    for _ in 0..2 {
        let [a, b, c, d] = vectors;
        vectors = [
            _mm512_shuffle_f32x4::<0x88>(a, b),
            _mm512_shuffle_f32x4::<0x88>(c, d),
            _mm512_shuffle_f32x4::<0xdd>(a, b),
            _mm512_shuffle_f32x4::<0xdd>(c, d),
        ];
    }
    vectors
}
