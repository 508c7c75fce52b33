//! bf16 matmuls of a few rows, which read the weight in place.

use std::{arch::x86_64::*, array::from_fn, mem::transmute};

use bytemuck::{cast, cast_slice};
use half::bf16;

use crate::kernels::cpu::{
    Matrix, MatrixMut,
    dots::{DotProduct, Line, STRIP, multiply_strip},
};

/// Adds `scale * x @ weightᵀ` to an f32 `sum`. Both operands are bf16, with rows of whole cache lines.
#[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
pub fn add(x: Matrix, weight: Matrix, scale: f32, mut sum: MatrixMut) {
    for first in (0..weight.rows()).step_by(STRIP) {
        // The last row is repeated if the weight ends within the strip.
        let strip = from_fn(|at| lines(weight, (first + at).min(weight.rows() - 1)));
        let write = |row: usize, found| {
            let (sums, found) = (
                &mut sum.row::<f32>(row)[first..],
                cast::<_, [f32; STRIP]>(found),
            );
            match sums.first_chunk_mut::<STRIP>() {
                Some(sums) => {
                    *sums = cast(_mm512_fmadd_ps(
                        cast(found),
                        _mm512_set1_ps(scale),
                        cast(*sums),
                    ))
                }
                None => (sums.iter_mut().zip(found))
                    .for_each(|(sum, dot)| *sum = dot.mul_add(scale, *sum)),
            }
        };
        // SAFETY: this function enables the instructions.
        unsafe { multiply_strip::<Pairs>(x.rows(), |row| lines(x, row), &strip, write) };
    }
}

#[inline(always)]
fn lines(matrix: Matrix<'_>, row: usize) -> &[Line] {
    cast_slice(matrix.row::<bf16>(row)).as_chunks().0
}

struct Pairs;

impl DotProduct for Pairs {
    #[inline(always)]
    unsafe fn multiply_add(sums: __m512i, weights: __m512i, x: __m512i) -> __m512i {
        // SAFETY: the caller guarantees the instruction, and both vector types are plain bits.
        unsafe {
            let [weights, x] = transmute::<[__m512i; 2], [__m512bh; 2]>([weights, x]);
            cast(_mm512_dpbf16_ps(cast(sums), weights, x))
        }
    }

    #[inline(always)]
    unsafe fn add(a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: the caller guarantees the instruction.
        cast(unsafe { _mm512_add_ps(cast(a), cast(b)) })
    }
}
