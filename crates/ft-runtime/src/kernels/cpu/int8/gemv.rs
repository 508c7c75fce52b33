//! int8 matmuls of a few rows with AVX-512 VNNI, which read the weight in place.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{
    dots::{STRIP, multiply_strip},
    engine::{Instructions, Int8Engine},
    operand::{Codes, PANEL, QuantizedRows, RowSums},
};
use crate::kernels::cpu::scratch::Scratch;

pub fn suits(engine: Int8Engine, rows: usize, right: Codes) -> bool {
    // With more rows than these, packing the weight costs less than summing each dot product's lanes.
    let most_rows = match engine.0 {
        Instructions::Avx512Vnni => 32,
        Instructions::Amx => 8,
        _ => 0,
    };
    rows <= most_rows && right.transposed && is_x86_feature_detected!("avx512vnni")
}

/// As [`multiply_panel`](super::multiply_panel), for operands that this kernel [`suits`].
pub fn multiply(
    left: &QuantizedRows,
    rows: Range<usize>,
    right: Codes,
    finish: &mut dyn FnMut(RowSums),
) {
    assert!(suits(left.engine, rows.len(), right));
    let mut sums = Scratch::<f32>::new(rows.len(), PANEL);
    let sums: &mut [i32] = cast_slice_mut(sums.elements_mut());
    // SAFETY: `suits` found the instructions.
    unsafe { in_strips(left, rows.clone(), right, sums) };
    (rows.zip(sums.chunks(PANEL))).for_each(|(row, sums)| finish(left.sums(row, sums)));
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn in_strips(left: &QuantizedRows, rows: Range<usize>, right: Codes, sums: &mut [i32]) {
    let (words, stride) = left.words_from(rows.start);
    let x = |row: usize| cast_slice(&words[row * stride..]).as_chunks().0;
    for first in (0..right.columns).step_by(STRIP) {
        let mut strip = [&[][..]; STRIP];
        for (column, lines) in (first..).zip(&mut strip) {
            *lines = cast_slice(right.stored_row(column)).as_chunks().0;
        }
        let write = |row: usize, found| {
            sums[row * PANEL + first..][..STRIP].copy_from_slice(&cast::<_, [i32; STRIP]>(found))
        };
        // SAFETY: this function enables the instructions.
        unsafe { multiply_strip(rows.len(), x, &strip, write) };
    }
}
