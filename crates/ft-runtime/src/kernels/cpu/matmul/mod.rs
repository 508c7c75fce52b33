//! Matmuls and fused sums of matmuls, such as `x Wᵀ + u Bᵀ` for LoRA, accumulated in f32.
//!
//! Each matmul of a sum is called a term, and its inner dimension is called its depth. The right operand,
//! usually a weight, is packed a block at a time into cache and multiplied by every row of the left. So no
//! weight has a second, packed copy in memory, and an f32 master weight is rounded to bf16 as it is packed.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod blocked;
mod engine;
mod fallback;
mod gemv;
mod operand;
mod prefetcher;
pub(super) mod small;
#[cfg(target_arch = "x86_64")]
mod strips;
#[cfg(test)]
mod tests;

pub(super) use blocked::matmul_serial;
pub use engine::MatmulEngine;
pub(super) use operand::ALIGNMENT;
pub use operand::{RightOperand, Unpacked};

use super::{
    Float, Matrix, MatrixMut,
    elementwise::{Write, write_serial},
    parallel::{map, shares},
    scratch::Scratch,
};
use gemv::FEW_ROWS;

/// Writes `scale` times the sum of `left @ right` over the terms, using all threads.
pub fn matmul(
    engine: MatmulEngine,
    terms: &[(Matrix, Matrix)],
    scale: f32,
    out: MatrixMut,
    mode: Write,
) {
    // A narrow result with a transposed left operand, such as the gradient of LoRA's B, is cheaper to
    // compute as its transpose: the large operand is then packed without being transposed.
    let narrow = out.columns() <= 128 && out.columns() < out.rows();
    if narrow && terms.iter().all(|(left, _)| left.is_transposed()) {
        let swapped: Vec<_> = terms
            .iter()
            .map(|(left, right)| (right.t(), left.t()))
            .collect();
        return matmul(engine, &swapped, scale, out.t(), mode);
    }

    let threads = threads_for(terms, &out);
    if let [(left, right)] = *terms
        && threads > 1
        && out.rows() <= FEW_ROWS
        && left.is_transposed()
    {
        return split_k(engine, (left, right), scale, out, mode, threads);
    }
    in_tiles(engine, terms, scale, out, mode);
}

/// Like [`matmul`], for any kind of right operand. Each thread computes a rectangle of the result.
pub fn in_tiles<'a>(
    engine: MatmulEngine,
    terms: &[(Matrix<'a>, impl RightOperand<'a>)],
    scale: f32,
    out: MatrixMut,
    mode: Write,
) {
    let threads = threads_for(terms, &out);
    let mut tiles = Vec::with_capacity(threads);
    ThreadTile {
        row: 0,
        column: 0,
        out,
    }
    .bisect(threads, &mut tiles);
    map(tiles, |ThreadTile { row, column, out }| {
        let (rows, columns) = (row..row + out.rows(), column..column + out.columns());
        let terms: Vec<_> = (terms.iter())
            .map(|(left, right)| {
                (
                    left.slice_rows(rows.clone()),
                    right.slice_columns(columns.clone()),
                )
            })
            .collect();
        #[cfg(target_arch = "x86_64")]
        if let Some((cpu, terms)) = for_decoding(engine, &terms, &out) {
            return cpu.decode(&terms, scale, out, mode);
        }
        if gemv::suits(engine, &terms, &out) {
            gemv::multiply(&terms, scale, out, mode);
        } else {
            matmul_serial(engine, &terms, scale, out, mode, None);
        }
    });
}

/// If the bf16 kernel for decoding suits a matmul, each term's activations and its weight as it is stored.
#[cfg(target_arch = "x86_64")]
fn for_decoding<'a>(
    engine: MatmulEngine,
    terms: &[(Matrix<'a>, impl RightOperand<'a>)],
    out: &MatrixMut,
) -> Option<(avx512::Supported, Vec<(Matrix<'a>, Matrix<'a>)>)> {
    // With more rows than these, packing the weight is as fast.
    let (cpu, most_rows) = match engine {
        MatmulEngine::Avx512Bf16(cpu) => (cpu, 96),
        MatmulEngine::Amx(cpu, _) => (cpu, 4),
        MatmulEngine::Gemm(_) => return None,
    };
    if out.rows() > most_rows || out.view().is_transposed() {
        return None;
    }
    let terms = terms.iter().map(|&(left, right)| {
        let weight = right.in_place().filter(|it| it.is_transposed())?.t();
        // An outer product would fill an eighth of each step.
        (!left.is_transposed() && left.columns() > 1).then_some((left, weight))
    });
    Some((cpu, terms.collect::<Option<_>>()?))
}

fn threads_for<R>(terms: &[(Matrix, R)], out: &MatrixMut) -> usize {
    let depth: usize = terms.iter().map(|(left, _)| left.columns()).sum();
    // Reading the right operand costs about as much as multiplying it by 32 more rows.
    let work = (out.rows() + 32) * out.columns() * depth;
    (work >> 19).clamp(1, rayon::current_num_threads())
}

/// An estimate of a matmul's temporary memory: each thread's packed blocks, plus its copy of the left
/// operand if the engine cannot read that in place. `left` is that operand's type and whether it is
/// transposed.
pub fn scratch_bytes(
    engine: MatmulEngine,
    left: (Float, bool),
    rows: usize,
    depth: usize,
    threads: usize,
) -> usize {
    let (blocks, copied_element) = match (engine, left) {
        (MatmulEngine::Gemm(Float::F32), (Float::F32, _)) => (8 << 20, 0),
        (MatmulEngine::Gemm(_), _) => (8 << 20, 4),
        #[cfg(target_arch = "x86_64")]
        (MatmulEngine::Amx(..), _) => (4 << 20, if left == (Float::Bf16, false) { 0 } else { 2 }),
        #[cfg(target_arch = "x86_64")]
        (MatmulEngine::Avx512Bf16(_), _) => {
            (2 << 20, if left == (Float::Bf16, false) { 0 } else { 2 })
        }
    };
    threads * (blocks + rows.min(blocked::MAX_ROWS) * depth * copied_element)
}

/// A split-K matmul: the threads split the inner dimension instead of the result. For a LoRA gradient, each
/// thread then reads whole rows of activations, in order.
fn split_k(
    engine: MatmulEngine,
    (left, right): (Matrix, Matrix),
    scale: f32,
    out: MatrixMut,
    mode: Write,
    threads: usize,
) {
    let shares: Vec<_> = shares(left.columns(), threads.min(8), 2).collect();
    let mut sums: Vec<_> = shares
        .iter()
        .map(|_| Scratch::<f32>::shared(out.rows(), out.columns()))
        .collect();
    map(shares.into_iter().zip(&mut sums), |(share, sum)| {
        let term = (left.slice_columns(share.clone()), right.slice_rows(share));
        matmul_serial(engine, &[term], scale, sum.view_mut(), Write::Replace, None);
    });
    let (total, others) = sums.split_first_mut().expect("the depth is not zero");
    others
        .iter()
        .for_each(|sum| write_serial(sum.view(), total.view_mut(), Write::Add));
    write_serial(total.view(), out, mode);
}

/// One thread's rectangle of the result, and the position of its top-left corner.
struct ThreadTile<'a> {
    row: usize,
    column: usize,
    out: MatrixMut<'a>,
}

impl<'a> ThreadTile<'a> {
    fn bisect(mut self, threads: usize, tiles: &mut Vec<ThreadTile<'a>>) {
        let (rows, columns, first) = (self.out.rows(), self.out.columns(), threads / 2);
        // Threads that share columns would each pack the same block of the right operand, so columns are
        // split first.
        let by_columns = columns >= 64 && (columns >= 192 || rows < 192);
        let (length, unit) = if by_columns {
            (columns, 2 * ALIGNMENT)
        } else {
            (rows, 6)
        };
        let at = (length * first / threads + unit / 2) / unit * unit;
        if at == 0 || at >= length {
            return tiles.push(self);
        }
        let out = if by_columns {
            self.out.take_columns(at)
        } else {
            self.out.take_rows(at)
        };
        ThreadTile { out, ..self }.bisect(first, tiles);
        *(if by_columns {
            &mut self.column
        } else {
            &mut self.row
        }) += at;
        self.bisect(threads - first, tiles);
    }
}
