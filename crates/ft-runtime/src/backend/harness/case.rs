//! Runs a trial on a backend and on the reference backend, and compares the results.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::trial::{SPANS, Trial};
use crate::backend::{Backend, Probe, Reference};
use ft_graph::{Feeds, Graph};

/// A named generator of random trials for one kernel.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    build: fn(&mut Trial) -> Result<()>,
    /// The relative error that is allowed at any dtype.
    tolerance: f32,
}

/// The error of a trial that ran, but gave a different result from the reference backend.
#[derive(Debug)]
pub struct Disagreement(String);

impl std::fmt::Display for Disagreement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Disagreement {}

impl Case {
    pub(super) const fn new(name: &'static str, build: fn(&mut Trial) -> Result<()>) -> Self {
        Self {
            name,
            build,
            tolerance: 3e-5,
        }
    }

    /// For a kernel that quantises. A number within an f32 rounding error of the midpoint between two
    /// codes may get either, which moves it by about 1% of its row's largest.
    pub(super) const fn quantizing(self) -> Self {
        Self {
            tolerance: 1e-2,
            ..self
        }
    }

    /// Generates the trial for a seed: its graph and its initial state.
    pub fn trial(self, dtype: DType, seed: u64) -> Result<(Graph, Vec<(String, Tensor)>)> {
        let mut trial = Trial::new(dtype, seed);
        (self.build)(&mut trial)?;
        trial.finish()
    }

    /// Runs one trial with activations of this dtype. Returns the largest error, relative to the
    /// largest element of its tensor, or fails if the error is too large to be rounding.
    pub fn check(self, backend: &mut dyn Backend, dtype: DType, seed: u64) -> Result<f32> {
        // bf16 keeps eight bits, and a kernel may round a few intermediate values.
        let tolerance = if dtype == DType::BF16 {
            2e-2
        } else {
            self.tolerance
        };
        let (graph, state) = self.trial(dtype, seed)?;
        let expected = run(&mut Reference::new(Device::Cpu), &graph, &state)?;
        let found = run(backend, &graph, &state)?;
        let mut worst: f32 = 0.0;
        for (index, (expected, found)) in expected.iter().zip(&found).enumerate() {
            let error = relative_error(expected, found)?;
            ensure!(
                error <= tolerance,
                Disagreement(format!(
                    "{} differs from the reference backend by {error:.1e} in result {index}, with seed {seed}:\n{graph}",
                    self.name
                ))
            );
            worst = worst.max(error);
        }
        Ok(worst)
    }

    /// Fails unless several runs of one trial give the same bits.
    pub fn check_repeats(self, backend: &mut dyn Backend, dtype: DType, seed: u64) -> Result<()> {
        let (graph, state) = self.trial(dtype, seed)?;
        let first = run(backend, &graph, &state)?;
        for _ in 0..2 {
            for (first, again) in first.iter().zip(run(backend, &graph, &state)?) {
                let message = format!(
                    "{} does not repeat bit for bit, with seed {seed}",
                    self.name
                );
                ensure!(relative_error(first, &again)? == 0.0, Disagreement(message));
            }
        }
        Ok(())
    }
}

/// Runs a graph, and returns its outputs followed by all its state.
pub(super) fn run(
    backend: &mut dyn Backend,
    graph: &Graph,
    state: &[(String, Tensor)],
) -> Result<Vec<Tensor>> {
    for (name, tensor) in state {
        backend.put(name, tensor.copy()?)?;
    }
    let program = backend.compile(graph.clone())?;
    let spans = state.iter().filter(|(name, _)| name == SPANS);
    let feeds = Feeds::from_iter(spans.map(|(_, tensor)| (SPANS, tensor.clone())));
    let outputs = backend
        .run(program, &feeds, Probe::None)
        .context("the trial did not run")?;
    let state = state.iter().map(|(name, _)| backend.get(name));
    outputs.into_iter().map(Ok).chain(state).collect()
}

fn relative_error(expected: &Tensor, found: &Tensor) -> Result<f32> {
    let elements = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    let is_index = expected.dtype() == DType::U32;
    let (expected, found) = (elements(expected)?, elements(found)?);
    // Inputs are of order one, so a much smaller result comes from cancellation and cannot be
    // expected to have a small relative error.
    let size = expected.iter().fold(0.25, |size: f32, x| size.max(x.abs()));
    // A neighbouring token is as wrong as any other.
    let size = if is_index { 1.0 } else { size };
    let errors = expected
        .iter()
        .zip(&found)
        .map(|(a, b)| (a - b).abs() / size);
    Ok(errors.max_by(f32::total_cmp).unwrap_or(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nan_is_the_largest_error() {
        let tensor = |x: f32| Tensor::new(&[1.0, x], &Device::Cpu).unwrap();
        assert!(
            relative_error(&tensor(1.0), &tensor(f32::NAN))
                .unwrap()
                .is_nan()
        );
    }
}
