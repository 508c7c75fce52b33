//! The AVX-512 BF16 matmul kernel.
//!
//! `vdpbf16ps` multiplies sixteen pairs of bf16 by sixteen pairs, and adds the results to sixteen f32. So
//! the right operand is packed in strips of sixteen columns, with each pair of rows interleaved into one
//! cache line. Pairs of the left operand are broadcast straight from memory.
#![allow(unsafe_code)]

mod decode;
mod output;
mod pack;
mod tile;

use super::{
    operand::{PackedView, Unpacked},
    prefetcher::Prefetcher,
    strips::{LINE, PackedStrips, STRIP, odd_lines},
};
use crate::kernels::cpu::{
    Float, Matrix, MatrixMut,
    elementwise::{Write, write_serial},
    scratch::Scratch,
};
pub(super) use output::Epilogue;

/// A token that exists only if the CPU has AVX-512 BF16, BW and VL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supported(());

impl Supported {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }

    /// Converts a left operand to row-major bf16, unless it already is.
    pub(super) fn left(self, matrix: Matrix) -> Unpacked {
        let (rows, columns) = (matrix.rows(), matrix.columns());
        if matrix.float() == Float::Bf16 && !matrix.is_transposed() {
            return Unpacked::Borrowed(matrix);
        }
        let mut copy = Scratch::new(
            rows.next_multiple_of(LINE),
            odd_lines(columns.div_ceil(LINE)),
        );
        if matrix.is_transposed() {
            // SAFETY: a `Supported` exists only if the CPU has AVX-512 BF16, BW and VL.
            unsafe { pack::transpose(matrix.t(), copy.view_mut()) };
        } else {
            let out = copy.view_mut().take_rows(rows).take_columns(columns);
            write_serial(matrix, out, Write::Replace);
        }
        Unpacked::Narrowed {
            copy,
            rows,
            columns,
        }
    }

    pub(super) fn pack(self, matrix: Matrix) -> PackedStrips {
        let (rows, columns) = (matrix.rows(), matrix.columns());
        // Packing writes whole 32 × 32 squares, so the buffer is rounded up to them.
        let strips = columns.next_multiple_of(LINE) / STRIP;
        let mut strips = Scratch::new(strips, odd_lines(rows.next_multiple_of(LINE) / 2));
        // SAFETY: a `Supported` exists only if the CPU has AVX-512 BF16, BW and VL.
        unsafe { pack::strips(matrix, strips.view_mut()) };
        PackedStrips {
            strips,
            rows,
            columns,
        }
    }

    /// Writes `scale` times the sum of `x @ weightᵀ`, for row-major matrices, reading each weight in place.
    pub(super) fn decode(
        self,
        terms: &[(Matrix, Matrix)],
        scale: f32,
        out: MatrixMut,
        mode: Write,
    ) {
        // SAFETY: a `Supported` exists only if the CPU has AVX-512 BF16, BW and VL.
        unsafe { decode::multiply(terms, scale, out, mode) }
    }

    pub(super) fn multiply(
        self,
        terms: &[(Matrix, PackedView)],
        scale: f32,
        out: MatrixMut,
        mode: Write,
        prefetcher: Prefetcher,
    ) {
        // SAFETY: a `Supported` exists only if the CPU has AVX-512 BF16, BW and VL.
        unsafe { tile::multiply(terms, scale, out, mode, prefetcher) }
    }
}
