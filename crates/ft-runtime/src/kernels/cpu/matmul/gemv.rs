//! Matmuls of a few rows with a weight, as in decoding. They are bound by memory bandwidth, so the weight
//! is read once, in place, without packing. This kernel is for CPUs without bf16 instructions, and for
//! weights that must be computed.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{MatmulEngine, operand::RightOperand};
use crate::kernels::cpu::{
    Element, Float, Matrix, MatrixMut,
    elementwise::{Write, write_serial},
    lanes::{LANES, add_row, load, prefetch, splat, vectorized, write_row},
    parallel::blocks,
    scratch::Scratch,
    with_element,
};

/// With a left operand of up to this many rows, a matmul is bound by reading the right operand, not by
/// arithmetic.
pub const FEW_ROWS: usize = 32;
/// Up to this many rows, the weight is converted to f32 again for each row instead of being buffered.
const VERY_FEW_ROWS: usize = 4;
/// How many rows of the weight are read at once, so that their independent sums hide the latency of an FMA.
const STREAMS: usize = 4;
/// With more than `VERY_FEW_ROWS`, a register tile multiplies `TILE_ROWS` input rows by `TILE_STREAMS` rows
/// of the weight, which fits in sixteen registers.
const TILE_ROWS: usize = 4;
const TILE_STREAMS: usize = 3;

/// Whether this kernel can do the matmul, and beats the blocked one at it.
pub fn suits<'a, R: RightOperand<'a>>(
    engine: MatmulEngine,
    terms: &[(Matrix, R)],
    out: &MatrixMut,
) -> bool {
    let along_rows = |(left, right): &(Matrix, R)| !left.is_transposed() && right.is_transposed();
    // The register tiles compute in f32, so a bf16 engine takes over at fewer rows.
    let most_rows = match engine {
        MatmulEngine::Gemm(Float::F32) => FEW_ROWS,
        _ => VERY_FEW_ROWS,
    };
    out.rows() <= most_rows && terms.iter().all(along_rows)
}

pub fn multiply<'a>(
    terms: &[(Matrix, impl RightOperand<'a>)],
    scale: f32,
    out: MatrixMut,
    mode: Write,
) {
    let mut sum = Scratch::<f32>::zeros(out.rows(), out.columns());
    for &(left, right) in terms {
        let mut x = padded(left.rows(), left.columns());
        let unpadded = x.view_mut().take_columns(left.columns());
        write_serial(left, unpadded, Write::Replace);
        // An outer product, such as that of an int8 head's mean row, has no dot product to vectorise.
        if let Some(weight) = right.in_place().and_then(|it| it.t().column_as_row()) {
            for row in 0..left.rows() {
                let (factor, sum) = (scale * x.row(row)[0], sum.row(row));
                with_element!(weight.float(), T => {
                    vectorized!(simd => add_row(simd, weight.row::<T>(0), factor, sum))
                });
            }
            continue;
        }
        // A weight that must be computed is taken a few rows at a time, which stay in cache.
        let width = right
            .in_place()
            .map_or(STREAMS * TILE_STREAMS, |_| out.columns());
        for columns in blocks(0..out.columns(), width) {
            let (block, mut sum) = (
                right.slice_columns(columns.clone()).unpacked(),
                sum.view_mut(),
            );
            let (x, weight, sum) = (x.view(), block.view().t(), sum.slice_columns(columns));
            with_element!(weight.float(), T => vectorized!(simd => match x.rows() {
                ..=VERY_FEW_ROWS => add_by_rows::<_, T>(simd, x, weight, scale, sum),
                _ => add_by_tiles::<_, T>(simd, x, weight, scale, sum),
            }));
        }
    }
    write_serial(sum.view(), out, mode);
}

/// A zeroed buffer whose rows are an odd number of cache lines long, so that they map to different cache
/// sets.
fn padded(rows: usize, columns: usize) -> Scratch<f32> {
    Scratch::zeros(rows, (columns.div_ceil(LANES) | 1) * LANES)
}

#[simd]
fn add_by_rows<S: Simd, T: Element>(
    simd: S,
    x: Matrix,
    weight: Matrix,
    scale: f32,
    mut sum: MatrixMut,
) {
    let (whole, tail) = (weight.columns() / LANES, weight.columns() / LANES * LANES);
    for first in (0..weight.rows()).step_by(STREAMS) {
        let streams = rows_from::<T, STREAMS>(weight, first);
        let next = streams[0].as_ptr().wrapping_add(STREAMS * weight.stride());
        for row in 0..x.rows() {
            let x = x.row::<f32>(row);
            let mut dots = [splat(simd, 0.0); STREAMS];
            for (at, x) in x.as_chunks().0[..whole].iter().enumerate() {
                // Prefetch as many bytes of the next weight rows as this iteration reads of the current
                // ones.
                let ahead = next.wrapping_add(STREAMS * LANES * at);
                (0..size_of::<T>()).for_each(|line| prefetch(ahead.wrapping_byte_add(64 * line)));
                for (dot, stream) in dots.iter_mut().zip(streams) {
                    let weights = T::widen(simd, &stream.as_chunks().0[at]);
                    *dot = weights.mul_add(f32::widen(simd, x), *dot);
                }
            }
            let sums = sum.row::<f32>(row)[first..].iter_mut();
            for ((sum, mut dot), stream) in sums.zip(dots).zip(streams) {
                if tail < stream.len() {
                    dot = load(simd, stream, tail).mul_add(load(simd, x, tail), dot);
                }
                *sum += scale * dot.reduce_sum();
            }
        }
    }
}

#[simd]
fn add_by_tiles<S: Simd, T: Element>(
    simd: S,
    x: Matrix,
    weight: Matrix,
    scale: f32,
    mut sum: MatrixMut,
) {
    // This loop uses the CPU's native vector width, so that a tile's accumulators fit in registers.
    let (lanes, depth) = (
        size_of::<S::f32s>() / 4,
        weight.columns().next_multiple_of(LANES),
    );
    let mut wide = padded(TILE_STREAMS, depth);
    for first in (0..weight.rows()).step_by(TILE_STREAMS) {
        let stored = rows_from::<T, TILE_STREAMS>(weight, first);
        for (index, stream) in stored.into_iter().enumerate() {
            write_row(simd, stream, 1.0, &mut wide.row(index)[..stream.len()]);
        }
        let streams = rows_from::<f32, TILE_STREAMS>(wide.view(), 0);
        let mut next = stored[0]
            .as_ptr()
            .wrapping_add(TILE_STREAMS * weight.stride());
        // The next rows of the weight are prefetched, `pace` elements in each iteration, while these are
        // multiplied.
        let pace = TILE_STREAMS * lanes / x.rows().div_ceil(TILE_ROWS) + 1;
        for row in (0..x.rows()).step_by(TILE_ROWS) {
            let rows = rows_from::<f32, TILE_ROWS>(x, row);
            let mut dots = [[S::f32s::splat(simd, 0.0); TILE_STREAMS]; TILE_ROWS];
            let vectors = |row| <[f32]>::chunks_exact(row, lanes);
            let ([a, b, c], [p, q, r, s]) = (streams.map(vectors), rows.map(vectors));
            let steps = a.zip(b).zip(c).zip(p.zip(q).zip(r.zip(s)));
            for (((a, b), c), ((p, q), (r, s))) in steps.take(depth / lanes) {
                prefetch(next);
                next = next.wrapping_add(pace);
                let weights = [
                    S::f32s::from_slice(simd, a),
                    S::f32s::from_slice(simd, b),
                    S::f32s::from_slice(simd, c),
                ];
                for (dots, x) in dots.iter_mut().zip([p, q, r, s]) {
                    for (dot, weights) in dots.iter_mut().zip(weights) {
                        *dot = weights.mul_add(S::f32s::from_slice(simd, x), *dot);
                    }
                }
            }
            for (row, dots) in (row..x.rows()).zip(dots) {
                for (sum, dot) in sum.row::<f32>(row)[first..].iter_mut().zip(dots) {
                    *sum += scale * dot.reduce_sum();
                }
            }
        }
    }
}

/// The `N` rows from `first` on. The last row is repeated if the matrix ends sooner.
#[inline(always)]
fn rows_from<T: Element, const N: usize>(matrix: Matrix<'_>, first: usize) -> [&[T]; N] {
    let mut rows = [&[][..]; N];
    for (index, row) in (first..).zip(&mut rows) {
        *row = matrix.row(index.min(matrix.rows() - 1));
    }
    rows
}
