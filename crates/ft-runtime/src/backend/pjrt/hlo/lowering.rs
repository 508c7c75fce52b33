//! Lowers the parts of a graph that are not loops, and tracks where each graph value is in the StableHLO
//! function: in its own SSA value, or in one row of a stack over the layers.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::{
    StateBundle, bundle,
    function::{HloFunction, Ssa, stacked},
    in_place, ops,
    primitives::{applies_to_stacks, lower_on_stacks},
    segment::Segment,
    spmd,
};
use ft_graph::{Composite, Graph, Node, Op, Value, ops::StepScope};

/// The position of a value in one of [`HloLowering::stacks`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StackRow {
    pub stack: usize,
    pub index: usize,
}

pub struct HloLowering<'a> {
    pub graph: &'a Graph,
    pub f: HloFunction,
    /// The values that have their own SSA value.
    pub unstacked: HashMap<Value, Ssa>,
    /// The values that are a row of a stack. A value may be in `unstacked` too.
    pub rows: HashMap<Value, StackRow>,
    /// The current SSA value of each stack. A stack of state gets a new one whenever a row is updated.
    pub stacks: Vec<Ssa>,
    /// The updates of stacked state that are not written yet, from the new value to the state that it
    /// replaces.
    pub pending: HashMap<Value, Value>,
    /// For each value, the index of the last node that reads it, or `usize::MAX` if the program returns it.
    pub last_reads: Vec<usize>,
    /// The stacks that are state, or that [`Self::apply_to_stacks`] made from it.
    of_state: HashSet<usize>,
    /// The state that the program replaces.
    updated: HashSet<Value>,
    feeds: Vec<Ssa>,
    bundles: Vec<Argument>,
    /// The results of [`Self::apply_to_stacks`], by inputs and op, so that each is computed once for all
    /// layers.
    stacked_results: HashMap<Vec<Ssa>, Vec<(Op, Vec<usize>)>>,
}

struct Argument {
    bundle: StateBundle,
    members: Vec<Value>,
    given: Ssa,
    stack: Option<usize>,
}

impl<'a> HloLowering<'a> {
    /// Starts a lowering, and declares the graph's feeds and state bundles as the function's arguments.
    pub fn new(graph: &'a Graph, f: HloFunction) -> Self {
        let mut this = Self {
            graph,
            f,
            unstacked: HashMap::new(),
            rows: HashMap::new(),
            stacks: Vec::new(),
            pending: HashMap::new(),
            last_reads: vec![0; graph.value_count()],
            of_state: HashSet::new(),
            updated: graph.updates.iter().map(|&(state, _)| state).collect(),
            feeds: Vec::new(),
            bundles: Vec::new(),
            stacked_results: HashMap::new(),
        };
        for feed in &graph.feeds {
            let (given, value) = this.f.argument(graph.shape(feed.value));
            this.unstacked.insert(feed.value, value);
            this.feeds.push(given);
        }
        for inputs in bundle::group(graph) {
            let members: Vec<Value> = inputs.iter().map(|input| input.value).collect();
            let names = inputs.iter().map(|input| input.name.clone()).collect();
            let bundle = StateBundle {
                names,
                member: graph.shape(members[0]).clone(),
            };
            let (given, value) = this.f.argument(&bundle.shape());
            let stack = (members.len() > 1).then(|| this.add_stack(value, &members));
            this.unstacked
                .extend(stack.is_none().then_some((members[0], value)));
            this.of_state.extend(stack);
            this.bundles.push(Argument {
                bundle,
                members,
                given,
                stack,
            });
        }

        for (index, node) in graph.nodes.iter().enumerate() {
            node.inputs
                .iter()
                .for_each(|input| this.last_reads[input.index()] = index);
        }
        let mut lasting = graph.outputs.clone();
        for &(state, new) in &graph.updates {
            match this.rows.contains_key(&state) && !this.pending.contains_key(&new) {
                true => drop(this.pending.insert(new, state)),
                false => lasting.push(new),
            }
        }
        lasting
            .iter()
            .for_each(|value| this.last_reads[value.index()] = usize::MAX);
        this
    }

    /// Registers a stack whose rows are these values, and returns its index.
    pub fn add_stack(&mut self, stack: Ssa, values: &[Value]) -> usize {
        self.stacks.push(stack);
        let stack = self.stacks.len() - 1;
        for (index, &value) in values.iter().enumerate() {
            self.rows.entry(value).or_insert(StackRow { stack, index });
        }
        stack
    }

    pub fn read(&mut self, value: Value) -> Ssa {
        self.unstacked.get(&value).copied().unwrap_or_else(|| {
            let StackRow { stack, index } = self.rows[&value];
            let (stack, at) = (self.stacks[stack], self.f.index(index));
            match self.updated.contains(&value) {
                true => in_place::read(&mut self.f, stack, at, &[index]),
                false => self.f.row(stack, at),
            }
        })
    }

    /// Records that a stack of state has become `after`, in which each `(state, new)` of `updates` has been
    /// written. Later reads of an old state value still go to the stack as it was before.
    pub fn replaced(&mut self, stack: usize, after: Ssa, updates: &[(Value, Value)]) {
        let before = std::mem::replace(&mut self.stacks[stack], after);
        let before = self.add_stack(before, &[]);
        for &(state, new) in updates {
            let row = self.rows[&state];
            self.rows.insert(
                state,
                StackRow {
                    stack: before,
                    ..row
                },
            );
            self.rows.entry(new).or_insert(row);
            self.pending.remove(&new);
        }
    }

    fn write(&mut self, state: Value, new: Value) {
        let (StackRow { stack, index }, row) = (self.rows[&state], self.read(new));
        let at = self.f.index(index);
        let after = in_place::write(&mut self.f, self.stacks[stack], at, &[index], row);
        self.unstacked.insert(new, row);
        self.replaced(stack, after, &[(state, new)]);
    }

    /// Appends a segment without a loop.
    pub fn unrolled(&mut self, segment: &Segment) -> Result<()> {
        if !segment.is_block() {
            return segment
                .nodes
                .iter()
                .try_for_each(|node| self.between_blocks(node));
        }
        let mut inputs: Vec<Ssa> = segment
            .inputs
            .iter()
            .map(|&input| self.read(input))
            .collect();
        // Without a barrier, XLA would merge the recomputation and the all-gathers with those of the
        // forward pass, and keep their results in memory.
        if segment.is_backward() && !inputs.is_empty() {
            inputs = self.f.barrier(&inputs);
        }
        let outputs = lower_segment(&mut self.f, self.graph, segment, &inputs)?;
        self.unstacked
            .extend(segment.outputs.iter().copied().zip(outputs));
        // Updates are written right away, so that the next loop starts from the updated stack and XLA never
        // copies it.
        for &new in &segment.outputs {
            if let Some(&state) = self.pending.get(&new) {
                self.write(state, new);
            }
        }
        Ok(())
    }

    fn between_blocks(&mut self, node: &Node) -> Result<()> {
        if self.apply_to_stacks(node)? {
            return Ok(());
        }
        let mut inputs = Vec::new();
        let mut singles = node.inputs.clone();
        if let Op::Composite(Composite::GlobalNorm(_)) = node.op {
            for (stack, whole) in self.stacks.iter().enumerate() {
                let index_in = |value: &Value| {
                    self.rows
                        .get(value)
                        .filter(|row| row.stack == stack)
                        .map(|row| row.index)
                };
                let indices: Vec<usize> = singles.iter().filter_map(index_in).collect();
                let distinct = HashSet::<&usize>::from_iter(&indices).len();
                if [indices.len(), distinct] == [self.f.shape(*whole).dims[0]; 2] {
                    singles.retain(|value| index_in(value).is_none());
                    inputs.push(*whole);
                }
            }
        }
        inputs.extend(singles.into_iter().map(|input| self.read(input)));
        let outputs = ops::lower(&mut self.f, self.graph, node, &inputs)?;
        self.unstacked
            .extend(node.outputs.iter().copied().zip(outputs));
        Ok(())
    }

    /// If a node updates, gathers or reduces one layer's tensors, applies it to whole stacks, once for all
    /// layers. Returns whether it did.
    fn apply_to_stacks(&mut self, node: &Node) -> Result<bool> {
        let is_state = |x| (self.rows.get(x)).is_some_and(|row| self.of_state.contains(&row.stack));
        let per_element = match &node.op {
            // Of a stack of activations, the nodes between blocks read only a few rows.
            Op::Primitive(op) if applies_to_stacks(op) && is_state(&node.inputs[0]) => 1,
            op if op.optimizer_step() == Some(StepScope::Elementwise) => node.outputs.len(),
            _ => return Ok(false),
        };
        let (tensors, shared) = node.inputs.split_at(per_element);
        let Some(rows) =
            Option::<Vec<StackRow>>::from_iter(tensors.iter().map(|x| self.rows.get(x).copied()))
        else {
            return Ok(false);
        };
        let place = |row: &StackRow| (row.index, self.f.shape(self.stacks[row.stack]).dims[0]);
        if rows.iter().any(|row| place(row) != place(&rows[0])) {
            return Ok(false);
        }
        let mut inputs: Vec<Ssa> = rows.iter().map(|row| self.stacks[row.stack]).collect();
        inputs.extend(shared.iter().map(|&input| self.read(input)));
        let mut known = self.stacked_results.get(&inputs).into_iter().flatten();
        let stacks = match known.find(|(op, _)| *op == node.op) {
            Some((_, stacks)) => stacks.clone(),
            None => {
                let outputs = match &node.op {
                    Op::Primitive(op) => {
                        let count = self.f.shape(inputs[0]).dims[0];
                        let shape = stacked(self.graph.shape(node.outputs[0]), count);
                        vec![lower_on_stacks(&mut self.f, op, &inputs, shape)?]
                    }
                    op => ops::by_definition(&mut self.f, op, &inputs)?,
                };
                let stacks = Vec::from_iter(outputs.into_iter().map(|it| self.add_stack(it, &[])));
                self.of_state.extend(&stacks);
                let known = self.stacked_results.entry(inputs).or_default();
                known.push((node.op.clone(), stacks.clone()));
                stacks
            }
        };
        for (&output, stack) in node.outputs.iter().zip(stacks) {
            self.rows.insert(output, StackRow { stack, ..rows[0] });
        }
        Ok(true)
    }

    /// Returns the module's text, and its state bundles with whether each is updated.
    pub fn finish(mut self) -> (String, Vec<(StateBundle, bool)>) {
        let graph = self.graph;
        let mut results: Vec<Ssa> = graph
            .outputs
            .iter()
            .map(|&output| self.read(output))
            .collect();
        let mut arguments: Vec<_> = self.feeds.iter().map(|&feed| (feed, None)).collect();
        let updates: HashMap<Value, Value> = graph.updates.iter().copied().collect();
        let mut bundles = Vec::new();
        for Argument {
            bundle,
            members,
            given,
            stack,
        } in std::mem::take(&mut self.bundles)
        {
            let own: Vec<_> = members
                .iter()
                .filter_map(|&state| Some((state, *updates.get(&state)?)))
                .collect();
            arguments.push((given, (!own.is_empty()).then_some(results.len())));
            bundles.push((bundle, !own.is_empty()));
            match (stack, &own[..]) {
                (_, []) => {}
                (None, [(_, new), ..]) => results.push(self.read(*new)),
                (Some(stack), _) => results.push(self.updated(stack, &own)),
            }
        }
        (spmd::module(self.f, &arguments, &results), bundles)
    }

    /// The final value of a stack of state, with all its updates written.
    fn updated(&mut self, stack: usize, updates: &[(Value, Value)]) -> Ssa {
        let count = self.f.shape(self.stacks[stack]).dims[0];
        if let Some(&StackRow { stack: source, .. }) = self.rows.get(&updates[0].1) {
            let is_there = |(index, (_, new)): (usize, &(Value, Value))| {
                self.rows.get(new)
                    == Some(&StackRow {
                        stack: source,
                        index,
                    })
            };
            let counts = [updates.len(), self.f.shape(self.stacks[source]).dims[0]];
            if counts == [count; 2] && updates.iter().enumerate().all(is_there) {
                return self.stacks[source];
            }
        }
        for &(state, new) in updates {
            if self.rows[&state].stack == stack {
                self.write(state, new);
            }
        }
        self.stacks[stack]
    }
}

/// Appends a segment's nodes on these inputs, and returns its outputs.
pub fn lower_segment(
    f: &mut HloFunction,
    graph: &Graph,
    segment: &Segment,
    inputs: &[Ssa],
) -> Result<Vec<Ssa>> {
    let mut values: HashMap<Value, Ssa> = segment
        .inputs
        .iter()
        .copied()
        .zip(inputs.iter().copied())
        .collect();
    for node in segment.nodes {
        let inputs: Vec<Ssa> = node.inputs.iter().map(|input| values[input]).collect();
        values.extend(
            node.outputs
                .iter()
                .copied()
                .zip(ops::lower(f, graph, node, &inputs)?),
        );
    }
    Ok(segment
        .outputs
        .iter()
        .map(|output| values[output])
        .collect())
}
