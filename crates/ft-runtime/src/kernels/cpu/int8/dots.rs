//! The AVX-512 VNNI loop of int8 matmuls at decoding's sizes. They are bound by memory bandwidth,
//! so the weight is read once, in place, and each result is a dot product along one of its stored rows.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, mem::transmute};

use crate::kernels::cpu::{lanes::prefetch_to_l2, parallel::blocks};

/// The number of the weight's stored rows that are multiplied together, one for each lane of a result.
pub const STRIP: usize = 16;
/// The most rows of activations, and the number of the weight's rows, in a register tile.
const TILE: usize = 4;
/// The least distance in bytes from what is read to what is prefetched.
const AHEAD: usize = 16 << 10;

/// The bytes of one vector.
pub type Line = [u8; 64];

/// Prefetches the start of a thread's share of a weight, which no earlier strip has prefetched.
pub fn prefetch_start<T>(share: *const T) {
    for at in (0..AHEAD).step_by(size_of::<Line>()) {
        prefetch_to_l2(share.wrapping_byte_add(at));
    }
}

/// Calls `write` with the dot products of each of `rows` rows of `x` with a strip of the weight, whose rows
/// are equally long. The next strip is taken to follow it in memory.
///
/// # Safety
/// The caller must enable AVX-512 and VNNI.
#[inline(always)]
pub unsafe fn multiply_strip<'a>(
    rows: usize,
    x: impl Fn(usize) -> &'a [Line],
    strip: &[&[Line]; STRIP],
    mut write: impl FnMut(usize, __m512i),
) {
    // Prefetches are spread evenly over all the tiles, since the CPU drops those that come in a burst.
    let pace = size_of::<Line>().div_ceil(rows.div_ceil(TILE));
    let distance = match rows {
        ..=TILE => TILE * size_of_val(strip[0]),
        _ => STRIP * size_of_val(strip[0]),
    };
    let mut ahead = strip[0].as_ptr().wrapping_byte_add(distance.max(AHEAD));
    for tile in blocks(0..rows, TILE) {
        let (x, write) = (
            |row| x(tile.start + row),
            |row, sums| write(tile.start + row, sums),
        );
        // SAFETY: the caller upholds this function's safety contract.
        ahead = unsafe {
            match tile.len() {
                1 => multiply_tiles::<1>(x, strip, (ahead, pace), write),
                2 => multiply_tiles::<2>(x, strip, (ahead, pace), write),
                3 => multiply_tiles::<3>(x, strip, (ahead, pace), write),
                _ => multiply_tiles::<TILE>(x, strip, (ahead, pace), write),
            }
        };
    }
}

/// Multiplies `R` rows by the strip. It prefetches from `ahead` on, `pace` bytes for each line of the strip,
/// and returns where it stopped.
///
/// # Safety
/// As for [`multiply_strip`].
#[inline(always)]
unsafe fn multiply_tiles<'a, const R: usize>(
    x: impl Fn(usize) -> &'a [Line],
    strip: &[&[Line]; STRIP],
    (mut ahead, pace): (*const Line, usize),
    mut write: impl FnMut(usize, __m512i),
) -> *const Line {
    let (length, mut rows) = (strip[0].len(), [&[][..]; R]);
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &x(index)[..length];
    }
    // SAFETY: the caller guarantees the instructions, and a line has the bits of a vector.
    unsafe {
        let zero = _mm512_setzero_si512();
        let mut quarters = [[zero; STRIP / TILE]; R];
        for (quarter, [a, b, c, d]) in strip.as_chunks::<TILE>().0.iter().enumerate() {
            let columns = [&a[..length], &b[..length], &c[..length], &d[..length]];
            let mut tile = [[zero; TILE]; R];
            for at in 0..length {
                for (column, lines) in columns.iter().enumerate() {
                    prefetch_to_l2(ahead);
                    ahead = ahead.wrapping_byte_add(pace);
                    for (sums, row) in tile.iter_mut().zip(rows) {
                        let [weights, x] =
                            transmute::<[Line; 2], [__m512i; 2]>([lines[at], row[at]]);
                        // The instruction takes its first operand as unsigned.
                        let offset = _mm512_xor_si512(weights, _mm512_set1_epi8(i8::MIN));
                        sums[column] = _mm512_dpbusd_epi32(sums[column], offset, x);
                    }
                }
            }
            for (quarters, sums) in quarters.iter_mut().zip(tile) {
                quarters[quarter] = sum_fours(sums);
            }
        }
        for (row, quarters) in quarters.into_iter().enumerate() {
            write(row, sum_fours(quarters));
        }
    }
    ahead
}

/// The sums of each four neighbouring lanes of four vectors, in order.
///
/// # Safety
/// The CPU must have AVX-512.
#[inline(always)]
unsafe fn sum_fours(mut vectors: [__m512i; 4]) -> __m512i {
    // SAFETY: the caller upholds this function's safety contract.
    unsafe {
        let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
        for pair in [0, 1, 0] {
            let (a, b) = (vectors[2 * pair], vectors[2 * pair + 1]);
            vectors[pair] = _mm512_add_epi32(
                _mm512_permutex2var_epi32(a, even, b),
                _mm512_permutex2var_epi32(a, odd, b),
            );
        }
        vectors[0]
    }
}
