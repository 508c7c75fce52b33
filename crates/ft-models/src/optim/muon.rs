//! Muon, as `torch.optim.Muon` computes it: momentum, orthogonalised by Newton-Schulz iterations.
//!
//! It updates the layers' matrices and LoRA's factors. Embeddings, the head and vectors take AdamW.

use candle_core::DType;

use super::{Optimizer, StateSlot, adamw::for_parameter};
use crate::nn::{Parameter, ParameterRole, layout::HEAD};
use ft_graph::{
    Builder, Dot, Mesh, Primitive, ProcessGroup, Sharding, Value,
    ops::{AdamW, FusedMatmul, GlobalNorm, StepOperands},
};

/// The coefficients of the iteration `X ← aX + (bG + cG²)X`, where `G = XXᵀ`.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
/// The least norm that the momentum is divided by.
const EPSILON: f64 = 1e-7;

#[derive(Clone, Copy, Debug)]
pub struct Muon {
    /// The optimiser of the other parameters. Its weight decay is Muon's too.
    pub adamw: AdamW,
    pub momentum: f64,
    pub nesterov: bool,
    /// The number of Newton-Schulz iterations.
    pub steps: usize,
    pub scale: MuonScale,
    /// The precision of the iterations' matmuls.
    pub precision: DType,
}

/// How the learning rate is scaled for a matrix's shape: torch's `adjust_lr_fn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MuonScale {
    /// By `sqrt(max(1, rows / columns))`.
    Original,
    /// By `0.2 * sqrt(max(rows, columns))`, with which AdamW's learning rate suits Muon too.
    MatchRmsAdamW,
}

fn takes_muon(parameter: &Parameter) -> bool {
    use ParameterRole::{Linear, LoraA, LoraB};
    matches!(parameter.role, Linear | LoraA | LoraB) && parameter.layer != HEAD
}

impl Optimizer for Muon {
    fn slots(&self, parameter: &Parameter, mesh: Mesh) -> Vec<StateSlot> {
        match takes_muon(parameter) {
            true => vec![StateSlot::zeros_like(parameter, "momentum_buffer", mesh)],
            false => self.adamw.slots(parameter, mesh),
        }
    }

    fn scalars(&self, step: usize, learning_rate: f64) -> Vec<f32> {
        self.adamw.scalars(step, learning_rate)
    }

    fn update(
        &self,
        g: &mut Builder,
        parameter: &Parameter,
        step: StepOperands<Value>,
    ) -> Vec<Value> {
        if !takes_muon(parameter) {
            return self.adamw.update(g, parameter, step);
        }
        let blend = |g: &mut Builder, buffer, gradient| {
            let (old, new) = (
                g.scale(buffer, self.momentum),
                g.scale(gradient, 1.0 - self.momentum),
            );
            g.add(old, new)
        };
        let new_weight = |g: &mut Builder, gradient, slots: &[Value]| {
            let sharding = parameter.sharding(g.graph.mesh);
            let update = if self.nesterov {
                blend(g, slots[0], gradient)
            } else {
                slots[0]
            };
            // Every rank orthogonalises the whole matrix, and keeps its own shard of the result.
            let whole = gather(g, &sharding, update);
            let whole = self.orthogonalize(g, whole);
            let direction = own_shard(g, &sharding, whole);

            let [rows, columns] = [0, 1].map(|axis| parameter.shape.dims[axis] as f64);
            let direction = g.scale(
                direction,
                match self.scale {
                    MuonScale::Original => (rows / columns).max(1.0).sqrt(),
                    MuonScale::MatchRmsAdamW => 0.2 * rows.max(columns).sqrt(),
                },
            );
            let decay = g.scale(
                step.weight,
                for_parameter(self.adamw, parameter).weight_decay,
            );
            let (direction, rate) = (g.add(direction, decay), g.slice(step.scalars, 0, 0, 1));
            let change = g.mul(direction, rate);
            g.sub(step.weight, change)
        };
        step.define(
            g,
            |g, gradient| vec![blend(g, step.slots[0], gradient)],
            new_weight,
        )
    }
}

impl Muon {
    fn orthogonalize(&self, g: &mut Builder, x: Value) -> Value {
        let norm = g.apply(GlobalNorm, &[x]);
        let least = g.constant(norm, EPSILON);
        let is_tiny = g.less(norm, least);
        let norm = g.select(is_tiny, least, norm);
        let mut x = g.div(x, norm);

        // A tall matrix is iterated as its transpose would be, so that the Gram matrix is the smaller one.
        let (is_tall, [a, b, c]) = (g.dims(x)[0] > g.dims(x)[1], COEFFICIENTS);
        let matmul = |transposed, scale, has_addend| FusedMatmul {
            scale,
            has_addend,
            ..Dot {
                transposed,
                precision: self.precision,
                dtype: DType::F32,
            }
            .into()
        };
        for _ in 0..self.steps {
            let gram = g.apply(matmul([is_tall, !is_tall], 1.0, false), &[x, x]);
            let (linear, kept) = (g.scale(gram, b), g.scale(x, a));
            let polynomial = g.apply(matmul([false; 2], c, true), &[gram, gram, linear]);
            let [left, right] = if is_tall {
                [x, polynomial]
            } else {
                [polynomial, x]
            };
            x = g.apply(matmul([false; 2], 1.0, true), &[left, right, kept]);
        }
        x
    }
}

/// All-gathers the ranks' shards into the whole matrix.
fn gather(g: &mut Builder, sharding: &Sharding, shard: Value) -> Value {
    let padded = g.all_gather_stages(&sharding.stages(), shard);
    let x = g.repack(padded, &sharding.partition_shape().dims);
    (sharding.partition).map_or(x, |partition| g.gather_partitions(partition, x))
}

/// This rank's shard of a whole matrix.
fn own_shard(g: &mut Builder, sharding: &Sharding, mut x: Value) -> Value {
    /// Cuts `x` into a part for each rank of the group, and returns this rank's.
    fn pick(g: &mut Builder, x: Value, group: ProcessGroup, length: usize) -> Value {
        let flat = g.flatten(x);
        let padded = g.resize(flat, 0, group.size * length);
        let (parts, index) = (
            g.reshape(padded, &[group.size, length]),
            g.group_index(group),
        );
        let index = g.reshape(index, &[1]);
        g.primitive(Primitive::Gather, &[parts, index])
    }

    if let Some(partition) = sharding.partition {
        let (axis, size) = (partition.axis, partition.size());
        let padded = g.resize(x, axis, partition.count * size);
        let parts = Vec::from_iter((0..partition.count).map(|part| {
            let ranges = partition.ranges(part);
            let pieces = Vec::from_iter(ranges.map(|it| g.slice(padded, axis, it.start, it.len())));
            g.concat(&pieces, axis)
        }));
        let (stacked, holders) = (
            g.concat(&parts, 0),
            ProcessGroup::new(partition.count, sharding.copies().size),
        );
        x = pick(g, stacked, holders, sharding.partition_shape().elements());
    }
    let mut length = sharding.padded().elements();
    for group in sharding.stages() {
        length /= group.size;
        x = pick(g, x, group, length);
    }
    g.reshape(x, &sharding.local().dims)
}
