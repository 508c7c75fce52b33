//! int8 matmuls, as [`QuantizedMatmul`](ft_graph::ops::QuantizedMatmul) defines them.
//!
//! One pass rotates, scales and quantises the activations. The weight is packed into cache a block
//! at a time, and each finished row of int32 sums is scaled, rotated back and added to the result
//! while it is still in cache. The sums are exact, so every engine and thread count gives the same bits.

#[cfg(target_arch = "x86_64")]
mod dots;
mod engine;
#[cfg(target_arch = "x86_64")]
mod gemv;
mod operand;
#[cfg(target_arch = "x86_64")]
mod pack;
mod panel;
mod rotation;
#[cfg(target_arch = "x86_64")]
mod tile;
mod weight;

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

pub use engine::Int8Engine;
pub(super) use operand::{PANEL, QuantizedRows, RowSums};
pub(super) use panel::multiply_panel;
pub(super) use rotation::{BLOCK, rotate_row};
pub use weight::{Int8Weight, QuantizedWeightMut, quantize_weight};

use super::{
    Element, Matrix, MatrixMut,
    elementwise::Write,
    lanes::{LANES, load, store, vectorized},
    parallel::{blocks, map},
    with_element,
};
use rotation::rotate;

/// Up to this many rows, as in decoding, plain loops over the weight in place beat packing it.
const FEW_ROWS: usize = 3;
/// The fewest rows that are worth packing a block of the weight for again, and the most whose
/// partial sums stay in cache.
const TASK_ROWS: Range<usize> = 192..1024;

/// Writes `x @ weight` using all threads. The result's columns are rotated back if `rotates_output`.
pub fn matmul(
    engine: Int8Engine,
    x: Matrix,
    weight: Int8Weight,
    rotates_output: bool,
    mut out: MatrixMut,
    mode: Write,
) {
    let (engine, is_decoding) = match weight.codes {
        #[cfg(target_arch = "x86_64")]
        codes if gemv::suits(engine, x.rows(), codes) => (engine, true),
        codes if codes.transposed && x.rows() <= FEW_ROWS => (Int8Engine::PORTABLE, true),
        _ => (engine, false),
    };
    let (panels, threads) = (out.columns().div_ceil(PANEL), rayon::current_num_threads());
    // A narrow result is also split by rows, so that the threads finish together.
    let wanted = if threads == 1 {
        1
    } else {
        (6 * threads).div_ceil(panels)
    };
    let height = x
        .rows()
        .div_ceil(wanted)
        .clamp(TASK_ROWS.start, TASK_ROWS.end);
    let height = x
        .rows()
        .div_ceil(x.rows().div_ceil(height))
        .next_multiple_of(engine.tile_rows());
    // In decoding each thread streams one contiguous share of the weight, so that no prefetch is wasted.
    let width = match is_decoding {
        true => out.columns().div_ceil(threads).next_multiple_of(BLOCK),
        false => PANEL,
    };

    // Long inputs go in bands, which bounds the memory of their quantised copy.
    for band in blocks(0..x.rows(), height * (TASK_ROWS.end / height).max(wanted)) {
        let left = QuantizedRows::rotating(engine, x.slice_rows(band.clone()), weight.inner_scales);
        let mut tasks = Vec::new();
        for rows in blocks(0..band.len(), height) {
            let mut out = out.take_rows(rows.len());
            for columns in blocks(0..out.columns(), width) {
                tasks.push((rows.clone(), columns.start, out.take_columns(columns.len())));
            }
        }
        map(tasks, |(rows, first, mut out)| {
            #[cfg(target_arch = "x86_64")]
            if gemv::suits(engine, x.rows(), weight.codes) {
                dots::prefetch_start(weight.codes.address(first));
            }
            for panel in blocks(first..first + out.columns(), PANEL) {
                let (start, mut out) = (rows.start, out.take_columns(panel.len()));
                let columns = panel.start..panel.end.next_multiple_of(BLOCK);
                let scales = &weight.outer_scales[columns.clone()];
                let codes = weight.codes.slice_columns(columns);
                multiply_panel(&left, rows.clone(), codes, &mut |sums| {
                    out.view()
                        .prefetch_row(sums.row - start + engine.tile_rows());
                    with_element!(out.float(), T => {
                        vectorized!(simd => write_row::<_, T>(simd, sums, scales, rotates_output, out.row(sums.row - start), mode))
                    })
                });
            }
        });
    }
}

/// An estimate of a matmul's temporary memory, where each row of `x` has `depth` elements.
pub fn scratch_bytes(engine: Int8Engine, rows: usize, depth: usize, threads: usize) -> usize {
    rows.min(TASK_ROWS.end) * depth * size_of::<i32>() / engine.codes_per_word()
        + threads * (1 << 20)
}

#[simd]
fn write_row<S: Simd, T: Element>(
    simd: S,
    sums: RowSums,
    scales: &[f32],
    rotates: bool,
    out: &mut [T],
    mode: Write,
) {
    for start in (0..out.len()).step_by(BLOCK) {
        let mut block = [load(simd, scales, start); BLOCK / LANES];
        for (lanes, at) in block.iter_mut().zip((start..).step_by(LANES)) {
            *lanes = sums.load(simd, at) * load(simd, scales, at);
        }
        let block = if rotates { rotate(block) } else { block };
        for (lanes, at) in block.into_iter().zip((start..out.len()).step_by(LANES)) {
            store(
                if mode == Write::Add {
                    lanes + load(simd, out, at)
                } else {
                    lanes
                },
                out,
                at,
            );
        }
    }
}
