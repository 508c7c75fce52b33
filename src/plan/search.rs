//! Picks the size of a micro-batch and how much to recompute, so that a step fits in memory.

use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::{
    lengths::{Lengths, group_size},
    sampling::SamplingLoad,
};
use crate::{
    config::{RematPolicy, Settings, optimizer_step},
    engine::{
        KvBudget, KvCost, ReferenceKind, held_out_rows_at_once,
        micro_batch::BatchShape,
        programs::{self, Task},
        sharded_state::{self, FsdpWeights},
    },
    load::{Memory, MemoryBudget, Model, Purpose, Teacher},
    objectives::{self, Sft},
};
use ft_config::BadConfig;
use ft_graph::{Graph, Shape, passes::StepPosition};
use ft_runtime::backend::{Backend, Native};

/// Tokens in a micro-batch on a CPU, fastest first. Its matmuls gain nothing from more than 1,024 rows.
const CPU_BUDGETS: [usize; 5] = [1024, 768, 512, 256, 128];
/// A CPU loses little speed down to this many tokens in a micro-batch.
const EFFICIENT_BUDGET: usize = 512;
/// On a CPU, activations of more bytes than this make the planner try a smaller micro-batch.
const CPU_ACTIVATION_BYTES: usize = 640 << 20;

/// Tokens in a micro-batch on a GPU or TPU, fastest first.
const ACCELERATOR_BUDGETS: [usize; 7] = [16_384, 8192, 4096, 2048, 1024, 512, 256];
/// Below this many tokens in a micro-batch, an accelerator loses more time than recomputation costs.
const BUSY_BUDGET: usize = 2048;
/// FSDP needs larger micro-batches to stay busy, since its all-gathers cost the same at any size.
const BUSY_FSDP_BUDGET: usize = 4096;

/// No device holds a micro-batch of more tokens.
pub(super) const MAX_TOKENS: usize = 1 << 24;

/// How a training step is cut into micro-batches and recomputed, and the memory that it then takes.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub micro_batch_tokens: usize,
    pub longest_example: usize,
    /// The most tokens that the examples of a micro-batch take from each other.
    pub(super) most_shared: usize,
    pub remat: RematPolicy,
    pub fsdp: FsdpWeights,
    pub memory: Memory,
}

/// One of the programs that make up a step.
pub(super) struct StepProgram {
    pub name: &'static str,
    pub graph: Graph,
    pub runs: usize,
}

impl Plan {
    /// The shape of the largest micro-batch that trains.
    pub fn largest_shape(&self, settings: &Settings, model: &Model) -> BatchShape {
        let group = match settings.trainer.samples() {
            true => settings.num_generations,
            false => group_size(settings),
        };
        let shape = BatchShape::largest_bucket(model, self.micro_batch_tokens).for_groups_of(group);
        let shared = (shape.shared.min(self.most_shared)).next_multiple_of(shape.tokens);
        BatchShape { shared, ..shape }
    }

    /// The program in which the reference model, or the largest teacher, reads that many micro-batches.
    pub(super) fn reference(
        &self,
        settings: &Settings,
        model: &Model,
        runs: usize,
    ) -> Result<Option<StepProgram>> {
        if let Some(teacher) = model.largest_teacher() {
            let graph = self.teacher_graph(settings, model, teacher)?;
            let name = "teacher's micro-batch";
            return Ok(Some(StepProgram { name, graph, runs }));
        }
        let own = objectives::from_settings(settings, model);
        let objective = match own.uses_reference() {
            Some(objective) => objective.scoring(),
            None if settings.trainer.samples() => Arc::new(Sft::default()),
            None => return Ok(None),
        };
        let task = Task::Reference {
            objective,
            adapter: false,
        };
        let graph = self.graph_of(model, &task, self.largest_shape(settings, model))?;
        Ok(Some(StepProgram {
            name: "reference micro-batch",
            graph,
            runs,
        }))
    }

    /// The programs of a step of this many micro-batches, each with the number of its runs.
    pub(super) fn step(
        &self,
        settings: &Settings,
        model: &Model,
        micro_batches: usize,
    ) -> Result<Vec<StepProgram>> {
        let mut programs = Vec::new();
        for (name, index, runs) in [
            ("first micro-batch", 0, usize::from(micro_batches > 1)),
            ("later micro-batches", 1, micro_batches.saturating_sub(2)),
            ("last micro-batch", micro_batches - 1, 1),
        ] {
            if runs > 0 {
                let graph = self.graph(settings, model, StepPosition::of(index, micro_batches))?;
                programs.push(StepProgram { name, graph, runs });
            }
        }
        let graph = optimizer_step(settings).graph(model.trainable(), model.mesh)?;
        programs.push(StepProgram {
            name: "update",
            graph,
            runs: 1,
        });
        Ok(programs)
    }

    /// The program of the largest micro-batch, as the engine will build it.
    pub(super) fn graph(
        &self,
        settings: &Settings,
        model: &Model,
        position: StepPosition,
    ) -> Result<Graph> {
        let task = Task::Train {
            objective: objectives::from_settings(settings, model),
            remat: self.remat,
            position,
        };
        self.graph_of(model, &task, self.largest_shape(settings, model))
    }

    fn teacher_graph(
        &self,
        settings: &Settings,
        model: &Model,
        teacher: &Teacher,
    ) -> Result<Graph> {
        let shape = self.largest_shape(settings, &teacher.model);
        self.graph_of(model, &Task::Teacher(teacher.index), shape)
    }

    /// The workspace that the training program `graph` and the teachers' programs take turns in.
    fn workspace_bytes(
        &self,
        (settings, model): (&Settings, &Model),
        graph: &Graph,
        backend: &dyn Backend,
    ) -> Result<usize> {
        (model.teachers.iter()).try_fold(backend.workspace_bytes(graph)?, |most, teacher| {
            let graph = self.teacher_graph(settings, model, teacher)?;
            Ok(most.max(backend.workspace_bytes(&graph)?))
        })
    }

    fn graph_of(&self, model: &Model, task: &Task, size: BatchShape) -> Result<Graph> {
        let positions = (model.positions_for(self.longest_example)).next_power_of_two();
        programs::graph(
            model,
            task,
            &task.pass(model, size, positions, None),
            self.fsdp,
        )
    }
}

impl MemoryBudget {
    /// The fastest plan that fits, or an error with a remedy.
    pub fn plan(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        lengths: Lengths,
    ) -> Result<Plan> {
        self.check_fits(settings, model, Purpose::Training, backend)?;
        let plan = self.best(settings, model, backend, lengths)?;
        let limit = self.limit(backend);
        if plan.memory.total() <= limit.bytes {
            return Ok(plan);
        }
        let remedy = match plan.remat {
            _ if plan.micro_batch_tokens > lengths.group && settings.micro_batch_tokens.is_some() => {
                "Lower or remove micro_batch_tokens".into()
            }
            _ if settings.reshard_after_forward == Some(false) && model.mesh.has_fsdp() => "Remove reshard_after_forward=false".into(),
            _ if plan.memory.sampling.is_some() && (plan.memory.kv_cache > plan.memory.activations || plan.remat.chunks_ffn()) => {
                format!("A prompt and its completion have up to {} tokens: lower max_completion_length", lengths.example)
            }
            _ if plan.memory.total() - plan.memory.activations > limit.bytes => "Shard it with fsdp_parallelism=-1".into(),
            RematPolicy::Nested | RematPolicy::Offloaded => format!("The longest example has {} tokens: lower max_length", lengths.example),
            _ => "Remove gradient_checkpointing and remat_policy, so that more activations can be recomputed".into(),
        };
        Err(BadConfig::mark(anyhow!(
            "a step is too large for memory: it needs {}, but {}. {remedy}. `ft plan` says what would fit",
            plan.memory,
            limit.reason
        )))
    }

    /// The recomputation policies to try for examples of up to `longest` tokens. The last takes least memory.
    pub(super) fn remat_policies(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        longest: usize,
    ) -> Vec<RematPolicy> {
        let (decoder, dtype) = (&model.decoder, model.precision.compute);
        let per_token =
            decoder.text.layers.len() * decoder.config.hidden_size * dtype.size_in_bytes()
                / model.mesh.context;
        // Half of the host's memory is left for checkpoints and data.
        let can_offload = backend.accelerator().is_some()
            && per_token.saturating_mul(longest) <= self.host_share() / 2;
        settings.remat_policies(can_offload)
    }

    /// The fastest plan that fits or, if none does, the plan that takes least memory.
    pub(super) fn best(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        lengths: Lengths,
    ) -> Result<Plan> {
        let mut plan = self.best_step(settings, model, backend, lengths)?;
        // The step left room to generate one sequence at a time, and more get some of what it did not use.
        let mut free = (self.limit(backend).bytes).saturating_sub(plan.memory.total());
        if settings.trainer.samples() {
            free += plan.memory.activations.max(plan.memory.kv_cache);
        }
        let budget = KvBudget::of_free(settings, backend, free);
        // A power of two seldom changes with the free memory, so a resumed run batches as before.
        let affordable = match settings.kv_cache_size {
            Some(_) => budget.bytes,
            None => (budget.bytes + 1).next_power_of_two() / 2,
        };
        if settings.trainer.samples() {
            let load = SamplingLoad {
                settings,
                model,
                backend,
                lengths,
                fsdp: plan.fsdp,
            };
            plan.memory.kv_cache =
                load.cache_bytes(plan.memory, affordable, self.limit(backend).bytes);
            return Ok(plan);
        }
        let held_out = (self.held_out).min(held_out_rows_at_once(model.most_image_tokens > 0));
        let prompts = held_out.max(settings.sample_prompts.len());
        let wanted = kv_cache_bytes(settings, model, lengths, budget.sequences.min(prompts));
        plan.memory.kv_cache = plan.memory.kv_cache.max(wanted.min(affordable));
        Ok(plan)
    }

    /// As [`Self::best`], with the smallest KV cache.
    fn best_step(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        lengths: Lengths,
    ) -> Result<Plan> {
        let search = |fsdp| self.best_with(settings, model, backend, lengths, fsdp);
        if settings.reshard_after_forward == Some(false) {
            return search(FsdpWeights::Kept);
        }
        let plan = search(FsdpWeights::Resharded)?;
        // FSDP keeps its weights gathered only in memory that the activations have no use for. On a
        // CPU, FSDP is there to be debugged, so it reshards.
        let is_open = settings.reshard_after_forward.is_none() && backend.accelerator().is_some();
        if !is_open || !model.mesh.has_fsdp() {
            return Ok(plan);
        }
        let limit = self.limit(backend).bytes;
        let mut kept = Plan {
            fsdp: FsdpWeights::Kept,
            memory: self.held(settings, model, backend, lengths, FsdpWeights::Kept)?,
            ..plan
        };
        if kept.memory.total() <= limit {
            let graph = kept.graph(settings, model, StepPosition::ONLY)?;
            kept.memory.activations = kept.workspace_bytes((settings, model), &graph, backend)?;
        }
        Ok(if kept.memory.total() <= limit {
            kept
        } else {
            plan
        })
    }

    /// The memory that a rank holds between programs.
    fn held(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        lengths: Lengths,
        fsdp: FsdpWeights,
    ) -> Result<Memory> {
        let bytes =
            |state: Vec<(String, Shape)>| state.iter().map(|it| it.1.bytes()).sum::<usize>();
        let mut memory = Memory::at_rest(settings, model, Purpose::Training, backend, self);
        memory.weights += bytes(sharded_state::gathered_weights(model, fsdp));
        // A run may need a frozen copy of what it trains. One that is synchronised is an optimiser slot.
        if settings.has_reference()
            && ReferenceKind::of(settings, model, true) == ReferenceKind::FrozenCopy
        {
            let shards = memory.gradients * usize::from(!settings.sync_ref_model);
            memory.weights += shards + bytes(sharded_state::gathered_trainable(model, fsdp));
        }
        memory.gradients += bytes(sharded_state::local_gradients(model));
        memory.kv_cache = kv_cache_bytes(settings, model, lengths, 1);
        if settings.trainer.samples() {
            let load = SamplingLoad {
                settings,
                model,
                backend,
                lengths,
                fsdp,
            };
            memory.kv_cache = KvCost::of(model).bytes(1, lengths.example);
            memory.sampling = Some(load.workspace_bytes()?);
            memory.other += load.program_bytes();
        }
        Ok(memory)
    }

    /// As [`Self::best_step`], for one way to treat FSDP's weights.
    fn best_with(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        lengths: Lengths,
        fsdp: FsdpWeights,
    ) -> Result<Plan> {
        let (limit, on_cpu) = (self.limit(backend).bytes, backend.accelerator().is_none());
        let at_rest = self.held(settings, model, backend, lengths, fsdp)?;
        let policies = self.remat_policies(settings, model, backend, lengths.group);
        let mut choices = choices(settings, &policies, model, on_cpu, lengths);
        if at_rest.total() > limit {
            choices.drain(..choices.len() - 1);
        }
        let mut choices = choices.into_iter().peekable();
        loop {
            let (remat, micro_batch_tokens) = choices.next().expect("the last choice is taken");
            let mut plan = Plan {
                micro_batch_tokens,
                longest_example: lengths.example,
                most_shared: lengths.most_shared(settings),
                remat,
                fsdp,
                memory: at_rest,
            };
            let (graph, next) = (
                plan.graph(settings, model, StepPosition::ONLY)?,
                choices.peek(),
            );
            // Asking an accelerator for its workspace may compile for seconds, so a cheap estimate
            // first rules out the choices that cannot fit.
            if !on_cpu && next.is_some() {
                plan.memory.activations = Native::slot_bytes(&graph)?.device;
                if plan.memory.total() > limit {
                    continue;
                }
            }
            plan.memory.activations = plan.workspace_bytes((settings, model), &graph, backend)?;
            let can_shrink =
                next.is_some_and(|&next| next.0 == remat && next.1 >= EFFICIENT_BUDGET);
            let prefers_smaller =
                on_cpu && can_shrink && plan.memory.activations > CPU_ACTIVATION_BYTES;
            if next.is_none() || (plan.memory.total() <= limit && !prefers_smaller) {
                return Ok(plan);
            }
        }
    }
}

/// The KV cache in which a run's samples and answers are generated, up to `most` of them at once.
fn kv_cache_bytes(settings: &Settings, model: &Model, lengths: Lengths, most: usize) -> usize {
    let sequences = match settings.scores_answers() {
        true => most,
        false => most.min(settings.sample_prompts.len()),
    };
    let length = (lengths.example).saturating_add(settings.sample_max_new_tokens);
    usize::from(sequences > 0) * KvCost::of(model).bytes(sequences, length)
}

/// The pairs of recomputation policy and micro-batch tokens that the settings allow, fastest first. The last takes least memory.
fn choices(
    settings: &Settings,
    policies: &[RematPolicy],
    model: &Model,
    on_cpu: bool,
    lengths: Lengths,
) -> Vec<(RematPolicy, usize)> {
    // Examples with an image are long and of similar length, so budgets are rounded up to whole examples.
    let unit = match model.most_image_tokens {
        1.. if lengths.group <= EFFICIENT_BUDGET => lengths.group,
        _ => 1,
    };
    let (usual, busy) = match (on_cpu, model.mesh.has_fsdp()) {
        (true, _) => (
            CPU_BUDGETS
                .map(|budget| budget.next_multiple_of(unit))
                .to_vec(),
            0,
        ),
        (false, false) => (ACCELERATOR_BUDGETS.to_vec(), BUSY_BUDGET),
        (false, true) => (ACCELERATOR_BUDGETS.to_vec(), BUSY_FSDP_BUDGET),
    };
    // The ranks of a context group share a micro-batch's tokens.
    let usual = Vec::from_iter(usual.into_iter().map(|budget| budget * model.mesh.context));
    let busy = busy * model.mesh.context;
    let mut budgets =
        (settings.micro_batch_tokens).map_or(usual, |budget| vec![budget.min(MAX_TOKENS)]);
    // The vision tower's patches share the budget, and a step may have more of them than tokens.
    let vision = model.decoder.config.vision.as_ref();
    let patches = vision.map_or(0, |it| it.patches_per_token() * model.most_image_tokens);
    let examples = lengths.step / lengths.group.max(1);
    let useful = lengths.step.max(patches.saturating_mul(examples));
    (budgets.iter_mut()).for_each(|budget| *budget = (*budget).min(useful).max(lengths.group));
    budgets.dedup();

    // A smaller micro-batch costs less time than recomputing does, while it keeps the device busy.
    let by_policy = |&policy| budgets.iter().map(move |&budget| (policy, budget));
    let mut choices: Vec<_> = policies.iter().flat_map(by_policy).collect();
    // The policies for long rows are slower than any micro-batch size, so they come last.
    let is_for_long_rows = |policy: RematPolicy| policy.chunks_ffn() && policy != policies[0];
    choices
        .retain(|&(policy, budget)| !is_for_long_rows(policy) || Some(&budget) == budgets.last());
    choices.sort_by_key(|&(policy, budget)| (is_for_long_rows(policy), budget < busy));
    choices
}
