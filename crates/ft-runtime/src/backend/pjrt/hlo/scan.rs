//! Rolls repeating segments into one while loop, like `jax.lax.scan`. An iteration is one layer, or one
//! period of a pattern of unlike layers.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::{
    function::{HloFunction, Ssa, stacked},
    in_place,
    lowering::{HloLowering, StackRow, lower_segment},
    segment::{Run, Segment, runs},
};
use ft_graph::{Graph, Value};

/// Appends the segments, in loops where they repeat with a period of at most `max_period`.
pub fn lower_in_loops<'a>(
    lowering: &mut HloLowering<'a>,
    segments: &'a [Segment<'a>],
    max_period: usize,
) -> Result<()> {
    for run in runs(segments, max_period) {
        match Scan::over(lowering, run) {
            Some(scan) => scan.lower(lowering)?,
            None if run.period > 1 => lower_in_loops(lowering, run.segments, 1)?,
            None => run
                .segments
                .iter()
                .try_for_each(|segment| lowering.unrolled(segment))?,
        }
    }
    Ok(())
}

struct Scan<'a> {
    iterations: Vec<Segment<'a>>,
    /// The layers of the first iteration.
    body: &'a [Segment<'a>],
    /// The loop-carried values, as `(input, output)` indices: that input is that output of the previous
    /// iteration.
    carries: Vec<(usize, usize)>,
    /// The outputs that update a stack of state in place, each with the row that every iteration writes.
    writes: Vec<(usize, StackRows)>,
    /// The distinct stacks that those outputs update.
    written: Vec<usize>,
}

/// One stack, and the row of it that each iteration uses.
#[derive(PartialEq)]
struct StackRows {
    stack: usize,
    indices: Vec<usize>,
}

impl StackRows {
    /// The rows that hold these values, if all are in the same stack.
    fn of(lowering: &HloLowering, values: &[Value]) -> Option<Self> {
        let rows: Vec<&StackRow> = values
            .iter()
            .map(|value| lowering.rows.get(value))
            .collect::<Option<_>>()?;
        let (stack, indices) = (rows[0].stack, rows.iter().map(|row| row.index).collect());
        rows.iter()
            .all(|row| row.stack == stack)
            .then_some(Self { stack, indices })
    }
}

/// Where an iteration finds one of its inputs.
enum ScanInput {
    /// The same value in every iteration.
    Fixed(Ssa),
    /// The carried value with this index.
    Carried(usize),
    /// A row of a stack, with the row's index for each iteration.
    Stacked(Ssa, Vec<usize>),
    /// The row that the write with this index is about to overwrite.
    Replaced(usize),
}

/// One of a segment's inputs or outputs, by index, which has a different value in each iteration.
#[derive(Clone, Copy)]
enum ScanValue {
    Input(usize),
    Output(usize),
}

impl<'a> Scan<'a> {
    /// Plans a loop over a run. Returns `None` if it has only one iteration, if the iterations are wired
    /// differently, or if one reads anything from the others except outputs of the one just before.
    fn over(lowering: &HloLowering<'a>, run: Run<'a>) -> Option<Self> {
        let mut this = Self {
            iterations: run.iterations(lowering.graph)?,
            body: &run.segments[..run.period],
            carries: Vec::new(),
            writes: Vec::new(),
            written: Vec::new(),
        };
        let iterations = &this.iterations;
        let [first, second, ..] = &iterations[..] else {
            return None;
        };
        let inside: HashSet<&Value> = iterations
            .iter()
            .flat_map(|iteration| &iteration.outputs)
            .collect();
        for input in 0..first.inputs.len() {
            let values = this.values(ScanValue::Input(input));
            if values.iter().any(|value| inside.contains(value)) {
                let output = first
                    .outputs
                    .iter()
                    .position(|&output| output == second.inputs[input])?;
                if values[1..] != this.values(ScanValue::Output(output))[..iterations.len() - 1] {
                    return None;
                }
                this.carries.push((input, output));
            }
        }
        for output in 0..first.outputs.len() {
            let values = this.values(ScanValue::Output(output));
            let states = Option::<Vec<Value>>::from_iter(
                values.iter().map(|new| lowering.pending.get(new).copied()),
            );
            let rows = states.and_then(|states| StackRows::of(lowering, &states));
            if let Some(rows) = rows {
                if !this.written.contains(&rows.stack) {
                    this.written.push(rows.stack);
                }
                this.writes.push((output, rows));
            }
        }
        Some(this)
    }

    /// The graph value that an input or output is in each iteration.
    fn values(&self, which: ScanValue) -> Vec<Value> {
        let value = |iteration: &Segment| match which {
            ScanValue::Input(at) => iteration.inputs[at],
            ScanValue::Output(at) => iteration.outputs[at],
        };
        self.iterations.iter().map(value).collect()
    }

    /// The values that are read after the loop, such as activations saved for the backward pass, which the
    /// loop must collect in new stacks.
    fn kept(&self, lowering: &HloLowering) -> Vec<ScanValue> {
        let (count, end) = (
            self.iterations.len(),
            self.iterations[self.iterations.len() - 1].range.end,
        );
        let is_needed = |value: &Value| {
            lowering.last_reads[value.index()] >= end || lowering.pending.contains_key(value)
        };
        let keep = |output: usize| {
            let values = self.values(ScanValue::Output(output));
            // A carried value is saved as each iteration's input rather than as its output, so that the
            // stack includes the first layer's input.
            match self.carries.iter().find(|carry| carry.1 == output) {
                _ if self.writes.iter().any(|write| write.0 == output) => None,
                Some(&(input, _)) => values[..count - 1]
                    .iter()
                    .any(is_needed)
                    .then_some(ScanValue::Input(input)),
                None => values
                    .iter()
                    .any(is_needed)
                    .then_some(ScanValue::Output(output)),
            }
        };
        (0..self.iterations[0].outputs.len())
            .filter_map(keep)
            .collect()
    }

    fn source(&self, lowering: &mut HloLowering, input: usize) -> ScanInput {
        let values = self.values(ScanValue::Input(input));
        if let Some(carried) = self.carries.iter().position(|carry| carry.0 == input) {
            return ScanInput::Carried(carried);
        }
        if values.iter().all(|&value| value == values[0]) {
            return ScanInput::Fixed(lowering.read(values[0]));
        }
        if let Some(rows) = StackRows::of(lowering, &values) {
            return match self.writes.iter().position(|write| write.1 == rows) {
                Some(write) => ScanInput::Replaced(write),
                None => ScanInput::Stacked(lowering.stacks[rows.stack], rows.indices),
            };
        }
        // The inputs are separate values that layers choose between, such as RoPE tables, so the distinct
        // ones are stacked here.
        let mut distinct = Vec::new();
        let index = |value: &Value| {
            distinct
                .iter()
                .position(|known| known == value)
                .unwrap_or_else(|| {
                    distinct.push(*value);
                    distinct.len() - 1
                })
        };
        let indices = values.iter().map(index).collect();
        let rows: Vec<Ssa> = distinct
            .into_iter()
            .map(|value| lowering.read(value))
            .collect();
        ScanInput::Stacked(lowering.f.stack(&rows), indices)
    }

    /// Appends the loop. Its state is the carried values, then the stacks that it updates, then the stacks
    /// that it fills.
    fn lower(&self, lowering: &mut HloLowering) -> Result<()> {
        let (graph, first, count) = (lowering.graph, &self.iterations[0], self.iterations.len());
        let sources: Vec<ScanInput> = (0..first.inputs.len())
            .map(|input| self.source(lowering, input))
            .collect();
        let kept = self.kept(lowering);
        let mut start: Vec<Ssa> = self
            .carries
            .iter()
            .map(|carry| lowering.read(first.inputs[carry.0]))
            .collect();
        start.extend(self.written.iter().map(|&stack| lowering.stacks[stack]));
        for &kept in &kept {
            start.push(
                lowering
                    .f
                    .fill(stacked(graph.shape(self.values(kept)[0]), count), 0.0),
            );
        }

        let ends = lowering.f.times(count, &start, |f, iteration, carried| {
            let mut next = carried.to_vec();
            let values = self.iterate(f, graph, &sources, iteration, &mut next)?;
            for (carry, next) in self.carries.iter().zip(&mut next) {
                *next = values[&first.outputs[carry.1]];
            }
            let filled = &mut next[self.carries.len() + self.written.len()..];
            for (&kept, stack) in kept.iter().zip(filled) {
                *stack = f.with_row(*stack, iteration, values[&self.values(kept)[0]]);
            }
            Ok(next)
        })?;

        let mut ends = ends.into_iter();
        for (&(_, output), end) in self.carries.iter().zip(&mut ends) {
            lowering
                .unstacked
                .insert(self.iterations[count - 1].outputs[output], end);
        }
        for (&stack, end) in self.written.iter().zip(&mut ends) {
            let updates: Vec<_> = (self.writes.iter())
                .filter(|(_, rows)| rows.stack == stack)
                .flat_map(|&(output, _)| self.values(ScanValue::Output(output)))
                .map(|new| (lowering.pending[&new], new))
                .collect();
            lowering.replaced(stack, end, &updates);
        }
        for (&kept, end) in kept.iter().zip(ends) {
            lowering.add_stack(end, &self.values(kept));
        }
        Ok(())
    }

    /// Appends one iteration, and updates the stacks in the loop's `state`. Returns what each value of the
    /// first iteration stands for.
    ///
    /// Each layer writes its rows before the next reads its own, so that XLA updates a stack in place.
    fn iterate(
        &self,
        f: &mut HloFunction,
        graph: &Graph,
        sources: &[ScanInput],
        iteration: Ssa,
        state: &mut [Ssa],
    ) -> Result<HashMap<Value, Ssa>> {
        let (first, mut values) = (&self.iterations[0], HashMap::new());
        let place = |rows: &StackRows| {
            let written = self
                .written
                .iter()
                .take_while(|&&stack| stack != rows.stack);
            self.carries.len() + written.count()
        };
        for layer in self.body {
            let is_own =
                |write: usize| layer.outputs.contains(&first.outputs[self.writes[write].0]);
            for (&input, source) in first.inputs.iter().zip(sources) {
                // A row is read before it is overwritten, even if only a later layer needs it.
                let is_due = layer.inputs.contains(&input)
                    || matches!(*source, ScanInput::Replaced(write) if is_own(write));
                if !is_due || values.contains_key(&input) {
                    continue;
                }
                let value = match *source {
                    ScanInput::Fixed(value) => value,
                    ScanInput::Carried(at) => state[at],
                    ScanInput::Stacked(stack, ref indices) => {
                        let index = f.look_up(indices, iteration);
                        f.row(stack, index)
                    }
                    ScanInput::Replaced(write) => {
                        let rows = &self.writes[write].1;
                        let index = f.look_up(&rows.indices, iteration);
                        in_place::read(f, state[place(rows)], index, &rows.indices)
                    }
                };
                values.insert(input, value);
            }
            let mut inputs: Vec<Ssa> = layer.inputs.iter().map(|input| values[input]).collect();
            // Without a barrier, XLA could recompute all the layers of a period at once.
            if self.body.len() > 1 && layer.is_backward() {
                inputs = f.barrier(&inputs);
            }
            let outputs = lower_segment(f, graph, layer, &inputs)?;
            values.extend(layer.outputs.iter().copied().zip(outputs));
            for write in (0..self.writes.len()).filter(|&write| is_own(write)) {
                let (output, rows) = &self.writes[write];
                let (index, at) = (f.look_up(&rows.indices, iteration), place(rows));
                let row = values[&first.outputs[*output]];
                state[at] = in_place::write(f, state[at], index, &rows.indices, row);
            }
        }
        Ok(values)
    }
}
