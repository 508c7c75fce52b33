//! Cuts one rank's share of a batch into micro-batches. Programs hold collectives, so every rank
//! must run the same number of micro-batches, with the same shapes.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    sync::Arc,
};

use anyhow::Result;
use candle_core::Tensor;

use super::{
    context::ContextShard,
    micro_batch::{BatchShape, MicroBatch},
    packing::Packing,
};
use crate::{
    load::Model,
    objectives::{ExampleSums, MetricSums, Objective, count_targets},
};
use ft_data::Example;
use ft_graph::Mesh;
use ft_runtime::comm::World;

/// One rank's share of a batch.
pub struct LocalBatch<'a> {
    pub micro_batches: Vec<MicroBatch<'a>>,
    /// The objective's normaliser for the whole batch, over all ranks.
    pub normalizer: usize,
    /// The objective's groups, in the batch's order.
    groups: Vec<&'a [Example]>,
    pub objective: Arc<dyn Objective>,
    world: World,
    mesh: Mesh,
}

impl<'a> LocalBatch<'a> {
    /// Cuts `examples` into micro-batches of at most `budget` tokens. Every rank of `world` must call it.
    pub fn new(
        model: &Model,
        world: &World,
        objective: &Arc<dyn Objective>,
        examples: &'a [Example],
        budget: usize,
    ) -> Result<Self> {
        // A rank that runs a sharded model by itself, as the quantisation check does, takes every token.
        let mesh = if world.size() == 1 {
            Mesh::ALONE
        } else {
            model.mesh
        };
        let (budget, mut groups) = (
            BatchShape::largest(model, budget),
            objective.groups(examples),
        );
        let own = objective.normalizer(examples) * usize::from(is_counted(world, mesh));
        let packing = Packing::of(&model.decoder.config, &**objective);
        if objective.divides_groups() {
            groups =
                Vec::from_iter((groups.iter()).flat_map(|it| packing.divide(it, budget.tokens)));
        }
        let mut parts = split(packing, &groups, budget, 0);
        let (most, normalizer) = world.all_reduce_object((parts.len(), own), |ranks| {
            let most = ranks.iter().map(|&(parts, _)| parts).max().unwrap_or(0);
            Ok((most, ranks.iter().map(|&(_, own)| own).sum()))
        })?;
        if parts.len() < most {
            parts = split(packing, &groups, budget, most);
        }
        let shapes = Vec::from_iter(parts.iter().map(|it| packing.total(it)));
        let shapes = world.all_reduce_object(shapes, |ranks| {
            let count = ranks.iter().map(Vec::len).max().unwrap_or(0);
            let shared = |index: usize| {
                let shapes = (ranks.iter()).map(|it| it.get(index).copied().unwrap_or_default());
                BatchShape::holding(&Vec::from_iter(shapes)).bucket(model, budget)
            };
            Ok(Vec::from_iter((0..count).map(shared)))
        })?;
        parts.resize(shapes.len(), Vec::new());
        let context = ContextShard::of(mesh, world.rank());
        let micro_batch = |(groups, shape)| MicroBatch {
            groups,
            shape,
            context,
        };
        Ok(Self {
            micro_batches: parts.into_iter().zip(shapes).map(micro_batch).collect(),
            normalizer,
            groups,
            objective: objective.clone(),
            world: world.clone(),
            mesh,
        })
    }

    /// The whole batch's loss and metrics, from the outputs of this rank's micro-batches. Every
    /// rank must call it.
    pub fn all_reduce_metrics(&self, outputs: &[Vec<Tensor>]) -> Result<MetricSums> {
        let names = self.objective.metrics();
        let mut sums = vec![0.0; 1 + names.len()];
        for outputs in outputs {
            for (sum, output) in sums.iter_mut().zip(outputs) {
                *sum += f64::from(output.to_scalar::<f32>()?);
            }
        }
        let sums = all_reduce_over_batch(&self.world, self.mesh, &sums)?;
        Ok(MetricSums {
            loss: sums[0],
            metrics: names.iter().copied().zip(sums[1..].to_vec()).collect(),
            normalizer: self.normalizer,
            examples: self.example_sums(outputs, 1 + names.len())?,
            ..MetricSums::default()
        })
    }

    /// All ranks' rows of the objective's table, which is each micro-batch's output at `index`.
    fn example_sums(&self, outputs: &[Vec<Tensor>], index: usize) -> Result<Vec<ExampleSums>> {
        let Some(first) = outputs.first().and_then(|outputs| outputs.get(index)) else {
            return Ok(Vec::new());
        };
        let (zeros, mut sums) = (vec![0.0; first.dim(1)?], HashMap::new());
        for (micro_batch, outputs) in self.micro_batches.iter().zip(outputs) {
            let has_rows = |it: &&Example| self.objective.pools() || count_targets(it) > 0;
            let ids = Vec::from_iter(micro_batch.examples().filter(has_rows).map(|it| it.id));
            let table = outputs[index].narrow(0, 0, ids.len().max(1))?.to_vec2()?;
            sums.extend(ids.into_iter().zip(table));
        }
        let own = (self.groups.iter().copied().flatten())
            .map(|it| ExampleSums::of(it, sums.remove(&it.id).unwrap_or_else(|| zeros.clone())));
        all_gather_examples(&self.world, self.mesh, own.collect())
    }
}

/// Every rank's examples in the batch's order, each once. Every rank must call it.
pub fn all_gather_examples(
    world: &World,
    mesh: Mesh,
    mut own: Vec<ExampleSums>,
) -> Result<Vec<ExampleSums>> {
    if world.size() == 1 {
        return Ok(own);
    }
    own.retain(|_| is_counted(world, mesh));
    // The sums travel as bits, because JSON has no NaN.
    let sent = Vec::from_iter(own.into_iter().map(|it| {
        let bits = Vec::from_iter(it.sums.into_iter().map(f32::to_bits));
        (it.id, it.batch_row, it.label, it.targets, bits)
    }));
    let received = world.all_gather_object(sent)?.into_iter().flatten();
    let mut all = Vec::from_iter(received.map(|(id, batch_row, label, targets, bits)| {
        let sums = bits.into_iter().map(f32::from_bits).collect();
        ExampleSums {
            id,
            batch_row,
            label,
            targets,
            sums,
        }
    }));
    all.sort_by_key(|example| example.batch_row);
    Ok(all)
}

/// Sums figures about each rank's examples over the ranks, counting each example once.
pub fn all_reduce_over_batch(world: &World, mesh: Mesh, own: &[f64]) -> Result<Vec<f64>> {
    // The figures travel as bits, because JSON has no NaN.
    let bits = is_counted(world, mesh).then(|| Vec::from_iter(own.iter().map(|x| x.to_bits())));
    let sums: Vec<u64> = world.all_reduce_object(bits, |ranks| {
        let sum = |index: usize| {
            let column =
                (ranks.iter().flatten()).map(|bits: &Vec<u64>| f64::from_bits(bits[index]));
            column.sum::<f64>().to_bits()
        };
        Ok((0..own.len()).map(sum).collect())
    })?;
    Ok(sums.into_iter().map(f64::from_bits).collect())
}

/// Whether this rank's examples count towards sums over the batch. Of the ranks that take the same
/// examples, only the first counts.
fn is_counted(world: &World, mesh: Mesh) -> bool {
    mesh.example_group().index(world.rank()) == 0
}

/// Packs groups of examples into few, evenly filled micro-batches within the budget: `at_least` of
/// them, if there are that many groups. A group is never divided, so one that exceeds the budget
/// gets a micro-batch to itself. A group with no target is left out.
pub fn split<'a>(
    packing: Packing,
    groups: &[&'a [Example]],
    budget: BatchShape,
    at_least: usize,
) -> Vec<Vec<&'a [Example]>> {
    let mut longest_first: Vec<(BatchShape, &[Example])> = groups
        .iter()
        .map(|&group| (packing.shape(group), group))
        .filter(|(shape, _)| shape.tokens > 0)
        .collect();
    longest_first.sort_by_key(|&(shape, _)| Reverse(shape));
    let shapes = longest_first.iter().map(|&(shape, _)| shape);
    let total = shapes.fold(BatchShape::default(), BatchShape::plus);
    let fewest = (total.tokens.div_ceil(budget.tokens))
        .max(total.image_tokens.div_ceil(budget.image_tokens.max(1)));
    let mut parts = vec![Vec::new(); fewest.max(at_least).min(longest_first.len())];
    let mut lightest: BinaryHeap<_> = (0..parts.len())
        .map(|part| Reverse((BatchShape::default(), part)))
        .collect();
    for (shape, group) in longest_first {
        let fits = |&Reverse((load, _)): &Reverse<(BatchShape, usize)>| {
            let both = load.plus(shape);
            load.tokens == 0
                || (both.tokens <= budget.tokens && both.image_tokens <= budget.image_tokens)
        };
        if !lightest.peek().is_some_and(fits) {
            lightest.push(Reverse((BatchShape::default(), parts.len())));
            parts.push(Vec::new());
        }
        if let Some(mut top) = lightest.peek_mut() {
            let Reverse((load, part)) = &mut *top;
            *load = load.plus(shape);
            parts[*part].push(group);
        }
    }
    parts
}
