//! A model loaded on a backend, with its programs compiled as they are first needed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;

use super::{
    adapter::Adapter,
    halt::Halt,
    kv_budget::{KvBudget, kv_cache_state},
    local_batch::LocalBatch,
    micro_batch::BatchShape,
    profile::Profile,
    programs::{self, Task},
    reference::{ReferenceKind, ReferenceModel},
    sharded_state::{self, FsdpWeights},
};
use crate::{
    load::{Model, classify_error},
    objectives::Objective,
};
use ft_config::BadConfig;
use ft_data::Example;
use ft_graph::Feeds;
use ft_models::{
    Rope,
    nn::{KvCache, Pass},
};
use ft_runtime::{
    backend::{Backend, Probe, Program},
    comm::World,
};

/// One rank's model, the backend that holds its tensors, and the programs compiled so far.
pub struct Engine {
    pub model: Model,
    pub backend: Box<dyn Backend>,
    /// The ranks of the model's mesh.
    pub world: World,
    /// If set, every op is timed and recorded here.
    pub profile: Option<Profile>,
    /// The flag that asks a training run to stop. Evaluation and generation within the run check
    /// it too. It is `None` outside training.
    pub stop: Option<Arc<AtomicBool>>,
    /// The limits within which the engine generates.
    pub kv_budget: KvBudget,
    /// What DPO and KTO compare the model with.
    pub reference: ReferenceModel,
    /// The models after the first, which share its base and only generate.
    adapters: Vec<Adapter>,
    /// Each program, with the index of its model.
    programs: Vec<(usize, Task, Pass, Program)>,
    /// The number of those that are never unloaded.
    kept_programs: usize,
    /// How often programs have been unloaded.
    pub(super) unloads: usize,
    fsdp: FsdpWeights,
    /// Set at the first task: the program that fills the weights that are kept gathered, if any are.
    gather: Option<Option<Program>>,
    /// Whether those weights may be older than their shards.
    is_stale: bool,
    /// The length of the RoPE tables that the backend holds.
    positions: usize,
    /// The capacity of the KV cache that the backend holds.
    kv_cache: Option<KvCache>,
    /// The rows of [`programs::HIDDEN_STATES`] that the backend holds.
    hidden_rows: usize,
}

impl Engine {
    /// Moves the parameters to the backend. The engine runs alone unless [`Self::in_world`] follows.
    pub fn new(
        model: Model,
        mut backend: Box<dyn Backend>,
        parameters: Vec<(String, Tensor)>,
    ) -> Result<Self> {
        parameters
            .into_iter()
            .try_for_each(|(name, tensor)| backend.put(&name, tensor))?;
        Ok(Self {
            model,
            backend,
            world: World::alone(),
            profile: None,
            stop: None,
            kv_budget: KvBudget::default(),
            reference: ReferenceModel::default(),
            adapters: Vec::new(),
            programs: Vec::new(),
            kept_programs: 0,
            unloads: 0,
            fsdp: FsdpWeights::Resharded,
            gather: None,
            is_stale: true,
            positions: 0,
            kv_cache: None,
            hidden_rows: 0,
        })
    }

    /// Makes the engine one rank of a distributed job.
    pub fn in_world(mut self, world: &World) -> Self {
        self.world = world.clone();
        self
    }

    /// Allocates the gradients that a rank accumulates by itself, and says what FSDP keeps. It must
    /// come before the first program.
    pub fn for_training(mut self, fsdp: FsdpWeights) -> Result<Self> {
        self.fsdp = fsdp;
        for (name, shape) in sharded_state::local_gradients(&self.model) {
            self.backend.put_zeros(&name, &shape)?;
        }
        Ok(self)
    }

    /// Adds a model that has the first one's weights, but for these `own` tensors. Every rank must call it.
    pub fn add_adapter(&mut self, model: Model, own: Vec<(String, Tensor)>) -> Result<()> {
        let index = 1 + self.adapters.len();
        let adapter = Adapter::load(&mut *self.backend, index, model, own)?;
        self.adapters.push(adapter);
        Ok(())
    }

    /// As [`Self::add_adapter`], for the reference model of an engine that does not train.
    pub fn add_reference(&mut self, model: Model, own: Vec<(String, Tensor)>) -> Result<()> {
        self.add_adapter(model, own)?;
        self.reference.kind = ReferenceKind::FrozenCopy;
        self.reference.served = self.adapters.len();
        Ok(())
    }

    /// Makes the weights as they are now those of the reference model. Every rank must call it.
    pub fn freeze_reference(&mut self, kind: ReferenceKind) -> Result<()> {
        self.ensure_gathered_weights()?;
        self.reference = ReferenceModel::new(kind, &self.model, self.fsdp, &mut *self.backend)?;
        Ok(())
    }

    /// The first model for index 0, and then those of [`Self::add_adapter`].
    pub fn served(&self, index: usize) -> &Model {
        (index.checked_sub(1)).map_or(&self.model, |index| &self.adapters[index].model)
    }

    /// Says that weights were put into the backend, so that what was gathered from the earlier ones is
    /// not used again. Every rank must call it.
    pub fn weights_changed(&mut self) {
        self.is_stale = true;
        self.reference.equals_policy = false;
    }

    /// Brings the weights that are kept gathered up to date for a task.
    fn gather_for(&mut self, task: &Task) -> Result<()> {
        self.ensure_gathered_weights()?;
        match task {
            // A step gathers the trainable weights itself, beside its forward pass, and then changes them.
            Task::Train { .. } => self.is_stale = true,
            // The reference model and a teacher read no weight that changes.
            Task::Reference { .. } | Task::Teacher(_) => {}
            _ if self.is_stale => self.gather_weights()?,
            _ => {}
        }
        Ok(())
    }

    fn gather_weights(&mut self) -> Result<()> {
        self.is_stale = false;
        if let Some(program) = self.gather.flatten() {
            self.run(program, &Feeds::new())?;
        }
        Ok(())
    }

    /// The first time, allocates and fills the weights that are kept gathered, if there are any.
    fn ensure_gathered_weights(&mut self) -> Result<()> {
        if self.gather.is_some() {
            return Ok(());
        }
        let state = sharded_state::gathered_weights(&self.model, self.fsdp);
        for (name, shape) in &state {
            self.backend.put_zeros(name, shape)?;
        }
        let compile = || {
            self.backend
                .compile(programs::gather_graph(&self.model, self.fsdp)?)
        };
        self.gather = Some((!state.is_empty()).then(compile).transpose()?);
        self.gather_weights()
    }

    /// Prepares for examples of up to `longest` tokens, or fails if the model's RoPE cannot take them.
    pub fn admit_length(&mut self, longest: usize) -> Result<()> {
        let (config, ropes) = (&self.model.decoder.config, &self.model.decoder.text.ropes);
        ensure!(
            longest <= config.context || !ropes.iter().any(Rope::is_dynamic),
            "an example has {longest} tokens, and dynamic `rope_scaling` past the model's context is not supported: set max_length={}",
            config.context
        );
        self.ensure_rope_tables(longest)
    }

    /// Grows the RoPE tables, if need be, to cover every sequence of up to `longest` tokens.
    pub fn ensure_rope_tables(&mut self, longest: usize) -> Result<()> {
        let positions = self.model.positions_for(longest);
        if positions > self.positions {
            self.positions = positions.next_power_of_two();
            for (name, table) in self.model.decoder.rope_tables(self.positions)? {
                self.backend.put(&name, table)?;
            }
            for teacher in &self.model.teachers {
                for (name, table) in teacher.model.decoder.rope_tables(self.positions)? {
                    self.backend.put(&teacher.own_name(&name), table)?;
                }
            }
        }
        Ok(())
    }

    /// Replaces the KV cache with a zeroed one of this capacity.
    pub fn alloc_kv_cache(&mut self, kv_cache: KvCache) -> Result<()> {
        self.kv_cache = None;
        let state = kv_cache_state(&self.model, kv_cache);
        let stored = match self.kv_budget.shares_workspace {
            true => self.backend.lend_workspace(&state),
            false => (state.iter()).try_for_each(|it| self.backend.put_zeros(&it.0, &it.1)),
        };
        stored.with_context(|| {
            let rows = kv_cache.rows;
            format!("cannot allocate a KV cache of {rows} tokens: lower kv_cache_size")
        })?;
        self.kv_cache = Some(kv_cache);
        Ok(())
    }

    pub fn free_kv_cache(&mut self) -> Result<()> {
        if !self.kv_budget.shares_workspace {
            return self.alloc_kv_cache(KvCache { rows: 1, states: 1 });
        }
        let held = (self.kv_cache.take()).map(|it| kv_cache_state(&self.model, it));
        self.backend.reclaim_workspace(&held.unwrap_or_default())
    }

    /// Grows [`programs::HIDDEN_STATES`], if need be, for a pass of this many tokens. Returns its rows.
    pub fn ensure_hidden_states(&mut self, tokens: usize) -> Result<usize> {
        if tokens > self.hidden_rows {
            self.hidden_rows = tokens.next_power_of_two();
            let shape = programs::hidden_shape(&self.model, self.hidden_rows);
            self.backend.put_zeros(programs::HIDDEN_STATES, &shape)?;
        }
        Ok(self.hidden_rows)
    }

    /// The program that does `task` on a micro-batch of this shape, compiled on first use. Run it
    /// before the weights next change. Every rank must call it.
    pub fn program(&mut self, task: Task, shape: BatchShape) -> Result<Program> {
        let index = match task {
            Task::Reference { .. } => self.reference.served,
            _ => 0,
        };
        self.program_of(index, task, shape)
    }

    /// As [`Self::program`], for the [model](Self::served) with this index.
    pub fn program_of(
        &mut self,
        index: usize,
        mut task: Task,
        shape: BatchShape,
    ) -> Result<Program> {
        self.gather_for(&task)?;
        if let Task::Train { position, .. } = &mut task {
            // Where the position makes no difference, one program serves all.
            let mesh = self.model.mesh;
            let has_data = mesh.data > 1;
            position.is_first &= has_data || (mesh.has_fsdp() && self.fsdp == FsdpWeights::Kept);
            position.is_last &= has_data || mesh.tensor > 1;
        }
        let model = self.served(index);
        let pass = task.pass(model, shape, self.positions, self.kv_cache);
        let mut compiled = self.programs.iter();
        if let Some(&(.., program)) =
            compiled.find(|it| (it.0, it.2) == (index, pass) && it.1 == task)
        {
            return Ok(program);
        }
        let mut graph = programs::graph(model, &task, &pass, self.fsdp)?;
        if let Some(index) = index.checked_sub(1) {
            self.adapters[index].state.rename(&mut graph);
        } else if let (Task::Reference { .. }, Some(copy)) = (&task, &self.reference.copy) {
            copy.rename(&mut graph);
        }
        let program = self.backend.compile(graph)?;
        self.programs.push((index, task, pass, program));
        Ok(program)
    }

    /// Exempts the programs so far, and all that others have compiled, from [`Self::limit_programs`].
    pub fn keep_programs(&mut self) {
        self.kept_programs = self.programs.len();
    }

    /// Unloads the programs that are not [kept](Self::keep_programs), if there are more than `most`. They
    /// are compiled again as they are needed. Others may not have compiled one since the first of them.
    pub fn limit_programs(&mut self, most: usize) -> Result<()> {
        let kept = self.kept_programs;
        if self.programs.len() - kept > most {
            self.backend.unload_from(self.programs[kept].3)?;
            self.programs.truncate(kept);
            self.unloads += 1;
        }
        Ok(())
    }

    /// Forgets every program, since the engine that owns the backend may have unloaded them.
    pub(super) fn forget_programs(&mut self) {
        self.programs.clear();
        self.gather = None;
    }

    /// Launches a program. On an accelerator it may still be running when this returns.
    pub fn run(&mut self, program: Program, feeds: &Feeds) -> Result<Vec<Tensor>> {
        match &mut self.profile {
            Some(profile) => {
                let probe =
                    Probe::Timing(&mut |graph, node, time| profile.record(graph, node, time));
                self.backend.run(program, feeds, probe)
            }
            None => self.backend.run(program, feeds, Probe::None),
        }
    }

    /// Cuts this rank's examples into micro-batches of at most `budget` tokens. Every rank must call it.
    pub fn split<'a>(
        &self,
        objective: &Arc<dyn Objective>,
        examples: &'a [Example],
        budget: usize,
    ) -> Result<LocalBatch<'a>> {
        LocalBatch::new(&self.model, &self.world, objective, examples, budget)
    }

    /// In a training run, fails with [`Halt`] on every rank if any rank has been asked to stop.
    /// Every rank must call it.
    pub fn check_stop(&self) -> Result<()> {
        let Some(stop) = &self.stop else {
            return Ok(());
        };
        let own = stop.load(Ordering::SeqCst).then_some(Halt::StopRequested);
        Halt::all_reduce(&self.world, own)
    }

    /// Passes on the result of reading data. In a training run, fails with [`Halt`] on every rank
    /// if any rank's read failed. Every rank must call it.
    pub fn check_read<T>(&self, rows: Result<T>) -> Result<T> {
        if self.stop.is_none() {
            return rows;
        }
        let rows = rows.map_err(classify_error);
        let own = rows.as_ref().err().map(|error| Halt::UnreadableData {
            cause: format!("{error:#}"),
            is_bad_config: error.is::<BadConfig>(),
        });
        Halt::all_reduce(&self.world, own)?;
        rows
    }
}
