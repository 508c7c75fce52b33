//! Sums over the rows of one example, for losses that are written over whole sequences.
//!
//! Every value here keeps an element for each row: a row is given its example's sum, or its pair's
//! two sums. So no shape depends on the number of examples, and context parallelism can cut the
//! feeds anywhere. A loss is counted once by multiplying it by a weight that is 1 on a single row.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::{forward::ForwardPass, objective::TargetToken};
use ft_data::{Example, Label};
use ft_graph::{
    Builder, Feeds, Shape, Unary, Value,
    ops::{EmbeddingLookup, Pool},
};

/// The feeds with an index among the micro-batch's examples: of each row's own, and of its pair's.
const OWN: &str = "example index";
const PAIR: [&str; 2] = ["chosen example index", "rejected example index"];
/// The feed with each row's index among the rows that have a target.
const TARGET: &str = "target index";
const EXAMPLE_WEIGHT: &str = "example weight";
const PAIR_WEIGHT: &str = "pair weight";

/// An f32 feed with `of` for each row that has a target, and 0 for the others.
pub fn row_feed(
    rows: &[Option<TargetToken>],
    mut of: impl FnMut(TargetToken) -> f32,
) -> Result<Tensor> {
    let numbers = rows.iter().map(|row| row.map_or(0.0, &mut of));
    Ok(Tensor::from_iter(numbers, &Device::Cpu)?)
}

/// The examples that have rows, in order. An example's rows are adjacent.
fn examples_of<'a>(rows: &[Option<TargetToken<'a>>]) -> Vec<&'a Example> {
    let mut examples = Vec::from_iter(rows.iter().flatten().map(|row| row.example));
    examples.dedup_by_key(|example| example.id);
    examples
}

/// The feed with the example that `pick` chooses for each row, given the index of the row's own.
/// Padding rows, and rows for which it finds none, get an index that no example has.
fn index_feed(
    rows: &[Option<TargetToken>],
    examples: &[&Example],
    pick: impl Fn(usize) -> Option<usize>,
) -> Result<Tensor> {
    let mut own = 0;
    let indices = rows.iter().map(|row| {
        let picked = row.and_then(|row| {
            own += usize::from(examples[own].id != row.example.id);
            pick(own)
        });
        picked.unwrap_or(rows.len()) as u32
    });
    Ok(Tensor::from_iter(indices, &Device::Cpu)?)
}

/// The feed that is 1 on the first row of each run of rows with the same key.
fn first_rows(rows: &[Option<TargetToken>], key: impl Fn(&Example) -> u64) -> Result<Tensor> {
    let mut previous = None;
    row_feed(rows, |row| {
        let key = Some(key(row.example));
        f32::from(std::mem::replace(&mut previous, key) != key)
    })
}

/// The feeds of [`ForwardPass::per_example`], `example_sum` and `example_weight`.
pub fn sequence_feeds(rows: &[Option<TargetToken>]) -> Result<Feeds> {
    let own = index_feed(rows, &examples_of(rows), Some)?;
    Ok([(OWN, own), (EXAMPLE_WEIGHT, first_rows(rows, |it| it.id)?)].into())
}

/// The feed of [`ForwardPass::per_target`].
pub fn target_feeds(rows: &[Option<TargetToken>]) -> Result<Feeds> {
    let mut counter = 0..;
    let indices = (rows.iter()).map(|row| row.and_then(|_| counter.next()).unwrap_or(rows.len()));
    let indices = Tensor::from_iter(indices.map(|index| index as u32), &Device::Cpu)?;
    Ok([(TARGET, indices)].into())
}

/// [`sequence_feeds`], with those of [`ForwardPass::pair_sums`] and `pair_weight`.
pub fn pair_feeds(rows: &[Option<TargetToken>]) -> Result<Feeds> {
    let (mut feeds, examples) = (sequence_feeds(rows)?, examples_of(rows));
    for (name, is_chosen) in PAIR.into_iter().zip([true, false]) {
        let side = |own: usize| {
            (own.saturating_sub(1)..examples.len().min(own + 2)).find(|&other| {
                examples[other].batch_row == examples[own].batch_row
                    && (examples[other].label == Label::Chosen) == is_chosen
            })
        };
        feeds.insert(name, index_feed(rows, &examples, side)?);
    }
    feeds.insert(PAIR_WEIGHT, first_rows(rows, |it| it.batch_row as u64)?);
    Ok(feeds)
}

impl ForwardPass<'_> {
    /// The table that ends the results of [`Objective::loss`](super::Objective::loss), from f32 values
    /// of the shape `[rows]` or `[rows, columns]`. The engine makes an
    /// [`ExampleSums`](super::ExampleSums) of the sums over each example's rows.
    pub fn per_example(self, g: &mut Builder, columns: &[Value]) -> Value {
        let table = self.side_by_side(g, columns);
        self.local_sums(g, table)
    }

    /// A table with a row for each target of the micro-batch, in order. The rows that other ranks of
    /// the context group have are 0, so the sum over that group is the whole table.
    pub fn per_target(self, g: &mut Builder, columns: &[Value]) -> Value {
        let table = self.side_by_side(g, columns);
        let indices = self.pass.ending().per_token(g, TARGET);
        g.apply(self.pool(), &[table, indices])
    }

    fn side_by_side(self, g: &mut Builder, columns: &[Value]) -> Value {
        let columns = Vec::from_iter(columns.iter().map(|&x| self.as_matrix(g, x)));
        let table = match columns[..] {
            [only] => only,
            _ => g.concat(&columns, 1),
        };
        g.detach(table)
    }

    /// Adds rows into a cell for each row of the whole micro-batch, and a last one for padding.
    fn pool(self) -> Pool {
        Pool {
            cells: self.rows() * self.mesh.context + 1,
            scale: 1.0,
            dtype: DType::F32,
        }
    }

    /// For each row, the sum of `x` over its example's rows.
    pub fn example_sum(self, g: &mut Builder, x: Value) -> Value {
        let [sum] = self.sums(g, x, [OWN]);
        sum
    }

    /// For each row, the sums of `x` over its pair's chosen example and over its rejected one.
    pub fn pair_sums(self, g: &mut Builder, x: Value) -> [Value; 2] {
        self.sums(g, x, PAIR)
    }

    /// The vector that is 1 on one row of each example, and 0 elsewhere.
    pub fn example_weight(self, g: &mut Builder) -> Value {
        g.feed(EXAMPLE_WEIGHT, Shape::new(DType::F32, [self.rows()]))
    }

    /// The vector that is 1 on one row of each pair, and 0 elsewhere.
    pub fn pair_weight(self, g: &mut Builder) -> Value {
        g.feed(PAIR_WEIGHT, Shape::new(DType::F32, [self.rows()]))
    }

    fn as_matrix(self, g: &mut Builder, x: Value) -> Value {
        g.reshape(x, &[self.rows(), g.shape(x).elements() / self.rows()])
    }

    /// Each example's sum over those of its rows that this rank of the context group has.
    fn local_sums(self, g: &mut Builder, matrix: Value) -> Value {
        let (pool, own) = (self.pool(), self.pass.ending().per_token(g, OWN));
        // Added one by one in f32, a long answer's log-probabilities would lose their fourth decimal.
        // Multiples of 1/16 add exactly, and what is left of each number is too small to lose much.
        let sixteenths = g.scale(matrix, 16.0);
        let sixteenths = g.shift(sixteenths, 0.5);
        let sixteenths = g.unary(Unary::Floor, sixteenths);
        let coarse = g.scale(sixteenths, 1.0 / 16.0);
        let coarse = g.detach(coarse);
        let fine = g.sub(matrix, coarse);
        let [coarse, fine] = [coarse, fine].map(|part| g.apply(pool, &[part, own]));
        g.add(coarse, fine)
    }

    fn sums<const N: usize>(self, g: &mut Builder, x: Value, feeds: [&str; N]) -> [Value; N] {
        let matrix = self.as_matrix(g, x);
        let sums = self.local_sums(g, matrix);
        let sums = g.all_reduce(self.mesh.context_group(), sums);
        feeds.map(|name| {
            let indices = self.pass.ending().per_token(g, name);
            let rows = g.apply(EmbeddingLookup::plain(DType::F32), &[sums, indices]);
            g.reshape(rows, &g.dims(x))
        })
    }
}
