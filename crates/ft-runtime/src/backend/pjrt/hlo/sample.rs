//! Sampling in StableHLO. The op's definition unrolls its two bisections. Here each is a loop, which
//! compiles quickly, and runs no iteration if no row has its filter on.

use anyhow::Result;
use candle_core::DType;

use super::{
    function::{HloFunction, Ssa},
    primitives::{compute, inline},
};
use ft_graph::{
    Reduce,
    ops::{Sample, SampleFilter},
};

/// The bits of an f32 without its sign.
const BITS: i32 = 31;

pub fn lower(f: &mut HloFunction, op: Sample, inputs: &[Ssa]) -> Result<Vec<Ssa>> {
    let mut gaps = inline(f, inputs, |g, x| vec![op.gaps(g, x)])?[0];
    for filter in SampleFilter::ALL {
        gaps = apply(f, filter, gaps, inputs[1])?;
    }
    inline(f, &[&[gaps], inputs].concat(), |g, x| {
        op.draw(g, &x[1..], x[0])
    })
}

/// Returns the gaps that are left after a filter.
fn apply(f: &mut HloFunction, filter: SampleFilter, gaps: Ssa, settings: Ssa) -> Result<Ssa> {
    let [masses, limit, is_off, steps] = compute(f, [gaps, settings], |g, [gaps, settings]| {
        let [masses, limit] = filter.masses(g, gaps, settings);
        let [infinity, all] = [f64::INFINITY, BITS.into()].map(|it| g.constant(limit, it));
        let is_off = g.equal(limit, infinity);
        let steps = g.masked_fill(all, is_off, 0.0);
        let steps = g.reduce(Reduce::Max, steps, 0);
        let steps = g.reshape(steps, &[]);
        [masses, limit, is_off, g.convert(steps, DType::I32)]
    })?;
    // Numbers that are not negative have the same order as their bits.
    let as_gap = |f: &mut HloFunction, bits| f.op("bitcast_convert", &[bits], "", f.shape(limit));
    let shape = f.shape(limit).with_dtype(DType::U32);
    let start = [0.0, 2_f64.powi(BITS - 1)].map(|it| f.fill(shape.clone(), it));
    let bounds = [f.index(0), steps];
    let found = f.between(bounds, &start, |f, _, carried| {
        let raised = f.elementwise("add", carried);
        let inputs = [gaps, masses, limit, as_gap(f, raised), raised, carried[0]];
        let [bits] = compute(f, inputs, |g, [gaps, masses, limit, gap, raised, old]| {
            let is_kept = SampleFilter::keeps(g, gaps, [masses, limit], gap);
            [g.select(is_kept, raised, old)]
        })?;
        Ok(vec![bits, f.with_number("divide", carried[1], 2.0)])
    })?;
    let inputs = [gaps, as_gap(f, found[0]), is_off];
    let [gaps] = compute(f, inputs, |g, [gaps, cutoff, is_off]| {
        let cutoff = g.masked_fill(cutoff, is_off, f64::INFINITY);
        [SampleFilter::cut(g, gaps, cutoff)]
    })?;
    Ok(gaps)
}
