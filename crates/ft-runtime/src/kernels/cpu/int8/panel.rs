//! Multiplies rows of activations by one panel of a weight, on the calling thread.

use std::{ops::Range, sync::LazyLock};

use bytemuck::cast_slice;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::engine::Int8Engine;
use super::operand::{Codes, PANEL, QuantizedRows, RowSums};
use crate::kernels::cpu::lanes::{prefetch, starts, vectorized};
use ft_graph::random;

/// Calls `finish` with the sums of each of the `rows` of `left @ right`. `right` has at most
/// [`PANEL`] columns.
pub fn multiply_panel(
    left: &QuantizedRows,
    rows: Range<usize>,
    right: Codes,
    finish: &mut dyn FnMut(RowSums),
) {
    assert!(right.columns <= PANEL && right.depth == left.words * left.engine.codes_per_word());
    #[cfg(target_arch = "x86_64")]
    if super::gemv::suits(left.engine, rows.len(), right) {
        return super::gemv::multiply(left, rows, right, finish);
    } else if left.engine != Int8Engine::PORTABLE {
        return packed(left, rows, right, finish);
    }
    for row in rows {
        let (x, mut sums) = (
            cast_slice(&left.words_from(row).0[..left.words]),
            [0; PANEL],
        );
        vectorized!(simd => unpacked(simd, x, right, &mut sums[..right.columns]));
        finish(left.sums(row, &sums));
    }
}

/// Plain loops over the weight in place, which the compiler vectorises.
#[simd]
fn unpacked<S: Simd>(_simd: S, x: &[i16], right: Codes, sums: &mut [i32]) {
    let add = |sum: i32, x: i16, code: i8| sum.wrapping_add(i32::from(x).wrapping_mul(code.into()));
    if right.transposed {
        for (column, sum) in sums.iter_mut().enumerate() {
            let codes = right.stored_row(column);
            let ahead = right.address(column).wrapping_add(4096);
            (0..codes.len())
                .step_by(64)
                .for_each(|at| prefetch(ahead.wrapping_add(at)));
            let mut total = 0;
            for (&x, &code) in x.iter().zip(codes) {
                total = add(total, x, code);
            }
            *sum = total;
        }
    } else {
        for (row, &x) in x.iter().enumerate() {
            for (sum, &code) in sums.iter_mut().zip(right.stored_row(row)) {
                *sum = add(*sum, x, code);
            }
        }
    }
}

/// Packs the panel a block at a time, and runs the engine's register tile over every row.
#[cfg(target_arch = "x86_64")]
fn packed(left: &QuantizedRows, rows: Range<usize>, right: Codes, finish: &mut dyn FnMut(RowSums)) {
    use bytemuck::cast_slice_mut;

    use super::{
        operand::MOST_TILE_ROWS,
        pack::pack,
        tile::{TileRow, column_biases, multiply},
    };
    use crate::kernels::cpu::{parallel::blocks, scratch::Scratch};

    /// The most words in a block, for which it takes 192 KiB of the L2 cache.
    const MOST_WORDS: usize = 384;
    let (engine, per_word) = (left.engine, left.engine.codes_per_word());
    let length = left
        .words
        .div_ceil(left.words.div_ceil(MOST_WORDS))
        .next_multiple_of(16);
    // With one block, each tile's sums are finished at once and share one small buffer.
    let kept_rows = if length < left.words { rows.len() } else { 0 };
    let mut sums = Scratch::<f32>::new(kept_rows + MOST_TILE_ROWS, PANEL);
    let mut block = Scratch::<f32>::new(length, PANEL);
    for words in blocks(0..left.words, length) {
        let block = &mut cast_slice_mut(block.elements_mut())[..words.len() * right.columns];
        pack(
            engine,
            right.slice_depth(words.start * per_word..words.end * per_word),
            block,
        );
        let biases = &column_biases(engine, block, words.len());
        for tile in blocks(rows.clone(), engine.tile_rows()) {
            let first = (tile.start - rows.start) % kept_rows.max(1);
            let sums = &mut cast_slice_mut(sums.elements_mut())[first * PANEL..];
            let (from, stride) = left.words_from(tile.start);
            // The range includes its end, since the row's scale follows its last word.
            for row in engine.tile_rows()..2 * engine.tile_rows() {
                (words.start..=words.end)
                    .step_by(16)
                    .for_each(|word| prefetch(from.as_ptr().wrapping_add(row * stride + word)));
            }
            multiply(
                engine,
                TileRow {
                    left: &from[words.start..],
                    stride,
                    words: words.len(),
                    right: block,
                    sums,
                    accumulates: words.start > 0,
                    biases,
                },
            );
            if words.end == left.words {
                tile.zip(sums.chunks(PANEL))
                    .for_each(|(row, sums)| finish(left.sums(row, sums)));
            }
        }
    }
}

impl Int8Engine {
    /// The engines that this CPU has and that get a known matmul right, fastest first.
    pub fn available() -> &'static [Self] {
        static CHECKED: LazyLock<Vec<Int8Engine>> = LazyLock::new(|| {
            let expected = known_matmuls(Int8Engine::PORTABLE);
            // Once a thread has used AMX, its signal stack has no room to report a stack overflow.
            let is_right = |&engine: &Int8Engine| {
                let found = std::thread::spawn(move || known_matmuls(engine)).join();
                let is_right = found.is_ok_and(|found| found == expected);
                if !is_right {
                    log::warn!(
                        "the {} int8 kernel got a known matmul wrong, and is not used",
                        engine.name()
                    );
                }
                is_right
            };
            Int8Engine::detected().filter(is_right).collect()
        });
        &CHECKED
    }
}

/// The results of a matmul with the extreme codes and several blocks, in both directions.
fn known_matmuls(engine: Int8Engine) -> Vec<f32> {
    const ROWS: usize = 37;
    const DEPTH: usize = 1600;
    let code =
        |index: usize| ((random::fold(0, index as u32) % 300) as i32 - 150).clamp(-127, 127) as i8;
    let mut left = QuantizedRows::new(engine, ROWS, DEPTH);
    for row in 0..ROWS {
        left.set(
            row,
            &Vec::from_iter((0..DEPTH).map(|at| f32::from(code(at * ROWS + row)))),
        );
    }
    let (codes, mut found) = (Vec::from_iter((0..DEPTH * PANEL).map(code)), Vec::new());
    for right in [Codes::new(&codes, PANEL), Codes::new(&codes, DEPTH).t()] {
        multiply_panel(
            &left,
            0..ROWS,
            right,
            &mut |sums| vectorized!(simd => starts(PANEL).for_each(|at| found.extend(sums.load(simd, at).to_array()))),
        );
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An engine that fails its self-test is left out of `available`, so no other test would notice.
    #[test]
    fn every_engine_of_this_cpu_is_exact() {
        let expected = known_matmuls(Int8Engine::PORTABLE);
        assert!(expected.iter().any(|&sum| sum != 0.0));
        for engine in Int8Engine::detected() {
            assert!(known_matmuls(engine) == expected, "{}", engine.name());
        }
    }
}
