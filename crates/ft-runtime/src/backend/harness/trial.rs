//! Builds one random trial: a small graph and its inputs.

use std::ops::RangeInclusive;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use ft_graph::{
    Builder, Graph, Shape, Value,
    passes::{Variable, differentiate, fuse},
};

/// The name of the one input that a trial may feed, rather than store.
pub const SPANS: &str = "spans";

pub struct Trial {
    pub g: Builder,
    /// The dtype of activations.
    pub dtype: DType,
    pub random: ChaCha8Rng,
    seed: u64,
    state: Vec<(String, Tensor)>,
}

impl Trial {
    pub fn new(dtype: DType, seed: u64) -> Self {
        Self {
            g: Builder::default(),
            dtype,
            random: ChaCha8Rng::seed_from_u64(seed),
            seed,
            state: Vec::new(),
        }
    }

    pub fn finish(self) -> Result<(Graph, Vec<(String, Tensor)>)> {
        Ok((fuse(self.g.finish()?)?, self.state))
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(0..choices.len())]
    }

    /// Picks by the seed in rotation, so that the first few seeds cover every choice.
    pub fn in_turn<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.seed as usize % choices.len()]
    }

    /// A random size in the range. It is often tiny, or at or next to a multiple of the vector
    /// width.
    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        let (least, most) = (*range.start(), *range.end());
        let any = self.random.random_range(range);
        let (edge, tiny) = (any.next_multiple_of(16), least + any % 5);
        self.pick(&[any, any, tiny, edge.saturating_sub(1), edge, edge + 1])
            .clamp(least, most)
    }

    /// A random dtype for a weight, which may be f32 or bf16 whatever the activations' dtype.
    pub fn weight_dtype(&mut self) -> DType {
        self.pick(&[DType::F32, DType::BF16])
    }

    pub fn input(&mut self, tensor: Tensor) -> Value {
        let name = format!("input {}", self.state.len());
        let value = self.g.state(&name, Shape::of(&tensor));
        self.state.push((name, tensor));
        value
    }

    /// Attention's spans as a feed, which a backend can read on the host.
    pub fn spans_feed(&mut self, spans: Tensor) -> Value {
        let value = self.g.feed(SPANS, Shape::of(&spans));
        self.state.push((SPANS.into(), spans));
        value
    }

    pub fn uniform(
        &mut self,
        dtype: DType,
        dims: &[usize],
        range: RangeInclusive<f32>,
    ) -> Result<Value> {
        let elements = (0..dims.iter().product()).map(|_| self.random.random_range(range.clone()));
        let tensor = Tensor::from_iter(elements, &Device::Cpu)?
            .reshape(dims)?
            .to_dtype(dtype)?;
        Ok(self.input(tensor))
    }

    pub fn activations(&mut self, rows: usize, columns: usize) -> Result<Value> {
        self.uniform(self.dtype, &[rows, columns], -2.0..=2.0)
    }

    pub fn indices(&mut self, indices: Vec<u32>, dims: &[usize]) -> Result<Value> {
        Ok(self.input(Tensor::from_vec(indices, dims, &Device::Cpu)?))
    }

    pub fn indices_below(&mut self, count: usize, limit: usize) -> Result<Value> {
        let indices = (0..count)
            .map(|_| self.random.random_range(0..limit) as u32)
            .collect();
        self.indices(indices, &[count])
    }

    /// Marks for comparison the outputs, and the first output's gradients for a random subset of
    /// the variables.
    pub fn compare(&mut self, outputs: &[Value], variables: &[Value]) -> Result<()> {
        if variables.is_empty() || self.chance(0.15) {
            return self.compare_all(outputs, &[]);
        }
        let certain = self.pick(variables);
        let mut some = variables.to_vec();
        some.retain(|&value| value == certain || self.chance(0.6));
        self.compare_all(outputs, &some)
    }

    /// Marks for comparison the outputs, and the first output's gradients for all the variables.
    pub fn compare_all(&mut self, outputs: &[Value], variables: &[Value]) -> Result<()> {
        self.g.graph.outputs.extend(outputs);
        if variables.is_empty() {
            return Ok(());
        }
        let mut chosen = Vec::new();
        for &value in variables {
            let total = self.chance(0.5).then(|| self.like(value)).transpose()?;
            chosen.push(Variable { value, total });
        }
        let seed = self.like(outputs[0])?;
        let gradients = differentiate(&mut self.g, outputs[0], seed, &chosen)?;
        for (variable, gradient) in chosen.iter().zip(gradients) {
            match variable.total {
                Some(total) => self.g.update(total, gradient),
                None => self.g.graph.outputs.push(gradient),
            }
        }
        Ok(())
    }

    fn like(&mut self, value: Value) -> Result<Value> {
        self.uniform(self.g.dtype(value), &self.g.dims(value), -1.0..=1.0)
    }
}
