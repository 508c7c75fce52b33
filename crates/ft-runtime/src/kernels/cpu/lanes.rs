//! Portable SIMD helpers on sixteen f32 lanes: loads, stores and the elementary functions that kernels
//! share.

use std::{f32::consts::LOG2_E, iter::StepBy, ops::Range};

use fearless_simd::{Level, f32x16, prelude::*, u16x16, u32x16};
use half::bf16;

use super::Float;

pub const LANES: usize = 16;
pub type Lanes<S> = f32x16<S>;

/// Evaluates an expression with a name bound to the token of this CPU's best SIMD instruction set, which is
/// detected at run time.
macro_rules! vectorized {
    ($simd:ident => $body:expr) => {
        fearless_simd::dispatch!(fearless_simd::Level::new(), $simd => $body)
    };
}
pub(super) use vectorized;

/// The name of the instruction set that the elementwise kernels use here.
pub fn instruction_set() -> String {
    let level = format!("{:?}", Level::new());
    level.split('(').next().unwrap_or_default().to_uppercase()
}

/// A storage type, f32 or bf16. Kernels widen it to f32 to compute, and narrow the result.
pub trait Element: bytemuck::Pod + Send + Sync {
    const FLOAT: Float;
    fn from_f32(x: f32) -> Self;
    fn widen<S: Simd>(simd: S, elements: &[Self; LANES]) -> Lanes<S>;
    fn narrow<S: Simd>(lanes: Lanes<S>) -> [Self; LANES];
}

impl Element for f32 {
    const FLOAT: Float = Float::F32;

    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        x
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: &[Self; LANES]) -> Lanes<S> {
        Lanes::from_slice(simd, elements)
    }

    #[inline(always)]
    fn narrow<S: Simd>(lanes: Lanes<S>) -> [Self; LANES] {
        lanes.to_array()
    }
}

impl Element for bf16 {
    const FLOAT: Float = Float::Bf16;

    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        bf16::from_f32(x)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: &[Self; LANES]) -> Lanes<S> {
        let bits = u16x16::from_slice(simd, bytemuck::cast_slice(elements));
        (bits.combine(bits).widen().0 << 16).bitcast()
    }

    /// Rounds f32 to bf16: to the nearest, with ties to even.
    #[inline(always)]
    fn narrow<S: Simd>(lanes: Lanes<S>) -> [Self; LANES] {
        let bits: u32x16<S> = lanes.bitcast();
        let rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
        let nan = u32x16::splat(lanes.simd, bf16::NAN.to_bits().into());
        let rounded = lanes.is_nan().select(nan, rounded);
        bytemuck::cast(rounded.narrow(rounded).split().0.to_array())
    }
}

/// The offset of each vector in a row of this length.
#[inline(always)]
pub fn starts(length: usize) -> StepBy<Range<usize>> {
    (0..length).step_by(LANES)
}

/// Loads the vector at offset `at`, padded with zeros past the row's end.
#[inline(always)]
pub fn load<S: Simd, T: Element>(simd: S, row: &[T], at: usize) -> Lanes<S> {
    match row[at..].first_chunk() {
        Some(whole) => T::widen(simd, whole),
        None => {
            let mut padded = [T::zeroed(); LANES];
            copy_tail(&row[at..], &mut padded);
            T::widen(simd, &padded)
        }
    }
}

/// Like [`load`], with prefetching, for a tensor that is read in order and is unlikely to be in cache.
#[inline(always)]
pub fn load_streaming<S: Simd, T: Element>(simd: S, row: &[T], at: usize) -> Lanes<S> {
    prefetch_next_page(row, at);
    load(simd, row, at)
}

/// Prefetches the cache line at an address, which need not be valid.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the prefetch instruction, which never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Like [`prefetch`], but only into the L2 cache, which can have many more lines on their way from memory.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch_to_l2<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the prefetch instruction, which never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// Prefetches the memory one page past this element, since the CPU's own prefetcher stops at page
/// boundaries.
#[inline(always)]
pub fn prefetch_next_page<T>(row: &[T], at: usize) {
    prefetch(row.as_ptr().wrapping_add(at).wrapping_byte_add(4096));
}

/// Stores a vector at offset `at`, dropping the lanes past the row's end.
#[inline(always)]
pub fn store<S: Simd, T: Element>(lanes: Lanes<S>, row: &mut [T], at: usize) {
    match row[at..].first_chunk_mut() {
        Some(whole) => *whole = T::narrow(lanes),
        None => copy_tail(&T::narrow(lanes), &mut row[at..]),
    }
}

/// Copies fewer than sixteen elements without calling `memcpy`, since a call would make the enclosing loop
/// spill its vector registers.
#[inline(always)]
fn copy_tail<T: Copy>(from: &[T], to: &mut [T]) {
    std::hint::cold_path();
    let (length, mut at) = (from.len().min(to.len()), 0);
    for piece in [8, 4, 2, 1] {
        if length & piece != 0 {
            to[at..at + piece].copy_from_slice(&from[at..at + piece]);
            at += piece;
        }
    }
}

#[inline(always)]
pub fn splat<S: Simd>(simd: S, x: f32) -> Lanes<S> {
    Lanes::splat(simd, x)
}

/// `e^x`, with a relative error below 3e-7. It is 0 for x below -87, saturates at x = 88, and propagates
/// NaN.
#[inline(always)]
pub fn exp<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    /// Adding this constant to a float leaves its rounded value, plus the exponent bias, in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// ln 2 as a sum of two parts, the first of which can be multiplied by an integer without rounding.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.simd_gt(88.0).select(splat(x.simd, 88.0), x);
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    // The Taylor series is evaluated in pairs of terms (Estrin's scheme), which shortens the chain of
    // dependent instructions.
    let square = r * r;
    let high = square.mul_add(1.0 / 720.0, r.mul_add(1.0 / 120.0, 1.0 / 24.0));
    let series = high
        .mul_add(square, r.mul_add(1.0 / 6.0, 0.5))
        .mul_add(square, r + 1.0);
    let power: Lanes<S> = (rounded.bitcast::<u32x16<S>>() << 23).bitcast();
    x.simd_lt(-87.0).select(splat(x.simd, 0.0), series * power)
}

/// The natural logarithm of a positive, normal number, with an error below 3e-7 of the result or of one.
#[inline(always)]
pub fn ln<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    const ROOT_OF_HALF: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    /// The float 2²³, whose low bits hold an integer that is added to it.
    const COUNTER: f32 = (1 << 23) as f32;
    // The offset splits x into a power of two and a mantissa between the roots of 1/2 and of 2.
    let bits = x.bitcast::<u32x16<S>>() + (1_f32.to_bits() - ROOT_OF_HALF);
    let exponent: Lanes<S> = ((bits >> 23) + COUNTER.to_bits()).bitcast();
    let mantissa: Lanes<S> = ((bits & 0x7f_ffff) + ROOT_OF_HALF).bitcast();
    // ln(m) = 2 atanh((m - 1) / (m + 1)).
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let square = s * s;
    let series = (square.mul_add(2.0 / 9.0, 2.0 / 7.0))
        .mul_add(square, 2.0 / 5.0)
        .mul_add(square, 2.0 / 3.0)
        .mul_add(square, 2.0);
    (exponent - (COUNTER + 127.0)).mul_add(std::f32::consts::LN_2, series * s)
}

#[inline(always)]
pub fn sigmoid<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    splat(x.simd, 1.0) / (exp(-x) + 1.0)
}

#[inline(always)]
pub fn tanh<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    // Near zero, `2 sigmoid(2x) - 1` loses precision to cancellation, and a soft cap multiplies that error
    // by up to fifty. A series is used there.
    let square = x * x;
    let series = square
        .mul_add(-17.0 / 315.0, 2.0 / 15.0)
        .mul_add(square, -1.0 / 3.0);
    let near_zero = (series * square).mul_add(x, x);
    square
        .simd_lt(0.03)
        .select(near_zero, sigmoid(x + x).mul_add(2.0, -1.0))
}

/// Gemma's logit soft-capping: `cap * tanh(logits / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(logits: Lanes<S>, cap: f32) -> Lanes<S> {
    tanh(logits * cap.recip()) * cap
}

/// The derivative of [`soft_cap`], computed from its output.
#[inline(always)]
pub fn soft_cap_slope<S: Simd>(capped: Lanes<S>, cap: f32) -> Lanes<S> {
    (capped * capped).mul_add(-(cap * cap).recip(), 1.0)
}

/// Multiplies a row in place.
#[inline(always)]
pub fn scale_row<S: Simd>(simd: S, row: &mut [f32], factor: f32) {
    for at in starts(row.len()) {
        store(load(simd, row, at) * factor, row, at);
    }
}

/// `out = factor * row`.
#[inline(always)]
pub fn write_row<S: Simd, T: Element, U: Element>(simd: S, row: &[T], factor: f32, out: &mut [U]) {
    for at in starts(out.len()) {
        store(load(simd, row, at) * factor, out, at);
    }
}

/// `out += factor * row`.
#[inline(always)]
pub fn add_row<S: Simd, T: Element, U: Element>(simd: S, row: &[T], factor: f32, out: &mut [U]) {
    for at in starts(out.len()) {
        store(
            load(simd, row, at).mul_add(factor, load(simd, out, at)),
            out,
            at,
        );
    }
}

#[inline(always)]
pub fn dot<S: Simd, T: Element, U: Element>(simd: S, a: &[T], b: &[U]) -> f32 {
    let mut sum = splat(simd, 0.0);
    for at in starts(a.len()) {
        sum = load(simd, a, at).mul_add(load(simd, b, at), sum);
    }
    sum.reduce_sum()
}

/// The sums of each two neighbouring lanes: those of `a`, and then those of `b`.
#[inline(always)]
pub fn sum_pairs<S: Simd>(a: Lanes<S>, b: Lanes<S>) -> Lanes<S> {
    let (even, odd) = a.deinterleave(b);
    even + odd
}
