//! Picks the size of a micro-batch and how much to recompute, so that a step fits in memory.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use sysinfo::System;

use super::{
    micro_batch::Size,
    model::{Model, Purpose},
    programs::{self, Task},
};
use crate::{
    backend::Backend,
    nn::Method,
    settings::{RematPolicy, Settings},
};

/// Token budgets, best first. Past the first, a CPU's products gain nothing from more rows.
const BUDGETS: [usize; 5] = [1024, 768, 512, 256, 128];
/// Down to this budget little speed is lost, so it is used rather than hold more than `MODEST`.
const EFFICIENT_BUDGET: usize = 512;
const MODEST: usize = 640 << 20;
/// The compiled programs, the batches read ahead and the allocator's slack.
const OVERHEAD: usize = 96 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub micro_batch_tokens: usize,
    pub longest_example: usize,
    pub remat: RematPolicy,
    pub memory: Memory,
}

impl Model {
    /// The most that goes through it at once, given a budget of tokens. A tower's rows are
    /// patches, and get the same budget.
    pub fn budget(&self, tokens: usize) -> Size {
        let vision = (self.decoder.config.vision.as_ref()).filter(|_| self.most_images > 0);
        let images = vision.map_or(0, |vision| {
            let fitting = (tokens / vision.tower.patches()).max(self.most_images);
            // Pictures come with some text.
            fitting.min((tokens - 1) / vision.tokens())
        });
        Size::new(tokens, images)
    }
}

/// Bytes by category.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub weights: usize,
    /// Gradients and moments.
    pub optimizer: usize,
    pub activations: usize,
}

impl Memory {
    /// What the model takes before any token goes through it.
    fn at_rest(model: &Model, purpose: Purpose) -> Self {
        let trainable: usize = model
            .trainable()
            .map(|parameter| parameter.shape.bytes())
            .sum();
        Self {
            weights: model
                .decoder
                .parameters
                .iter()
                .map(|parameter| parameter.shape.bytes())
                .sum(),
            optimizer: if purpose == Purpose::Training {
                3 * trainable
            } else {
                0
            },
            activations: 0,
        }
    }

    pub fn total(self) -> usize {
        self.weights + self.optimizer + self.activations + OVERHEAD
    }
}

impl std::fmt::Display for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} (weights {}", size(self.total()), size(self.weights))?;
        for (name, bytes) in [
            ("gradients and optimiser", self.optimizer),
            ("activations", self.activations),
        ] {
            if bytes > 0 {
                write!(f, ", {name} {}", size(bytes))?;
            }
        }
        write!(f, ", other {})", size(OVERHEAD))
    }
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

/// The bytes that this process may still take: the machine's, or its container's if fewer.
pub fn free_memory() -> Result<usize> {
    let mut system = System::new()?;
    system.refresh_memory();
    // A container's own figure for free memory leaves out cached files, which can be dropped.
    let container = system
        .cgroup_limits()
        .map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(container.unwrap_or(u64::MAX)) as usize)
}

/// The memory to plan for.
pub struct Room {
    bytes: usize,
    is_setting: bool,
}

impl Room {
    pub fn new(settings: &Settings) -> Result<Self> {
        let bytes = match settings.max_memory {
            Some(limit) => limit.0 as usize,
            None => free_memory().context("cannot tell how much memory is free: set max_memory")?,
        };
        Ok(Self {
            bytes,
            is_setting: settings.max_memory.is_some(),
        })
    }

    /// The part of each of this many ranks on the machine. `max_memory` is a rank's already.
    pub fn shared_by(mut self, ranks: usize) -> Self {
        if !self.is_setting {
            self.bytes /= ranks;
        }
        self
    }

    /// The bytes that a plan leaves unused.
    pub fn left_by(&self, plan: &Plan) -> usize {
        self.bytes.saturating_sub(plan.memory.total())
    }

    /// Refuses a model that could not even be loaded. It needs only the config, so that nothing
    /// is downloaded in vain.
    pub fn admit(&self, model: &Model, purpose: Purpose) -> Result<()> {
        let memory = Memory::at_rest(model, purpose);
        let remedy = match model.method {
            Method::Full => "Train an adapter with use_peft=true, or use a smaller model",
            _ => "Use a smaller model, or a machine with more memory",
        };
        ensure!(
            memory.total() <= self.bytes,
            "the model is too large for memory: it needs {memory}, but {self}. {remedy}"
        );
        Ok(())
    }

    /// The fastest way to train that fits. No example is longer than `longest_example`, and no
    /// step has more than `step_tokens`.
    pub fn plan(
        &self,
        settings: &Settings,
        model: &Model,
        backend: &dyn Backend,
        longest_example: usize,
        step_tokens: usize,
    ) -> Result<Plan> {
        self.admit(model, Purpose::Training)?;
        let every_policy = [
            RematPolicy::None,
            RematPolicy::Minimal,
            RematPolicy::SaveQkvProj,
            RematPolicy::Full,
        ];
        let policies = settings
            .recomputation()
            .map_or(every_policy.to_vec(), |policy| vec![policy]);
        // A picture makes examples long and alike, so a budget is stretched to hold whole ones.
        let unit = match model.most_images {
            1.. if longest_example <= EFFICIENT_BUDGET => longest_example,
            _ => 1,
        };
        let usual = BUDGETS.map(|budget| budget.next_multiple_of(unit));
        let mut budgets = settings
            .micro_batch_tokens
            .map_or(usual.to_vec(), |budget| vec![budget]);
        budgets
            .iter_mut()
            .for_each(|budget| *budget = (*budget).min(step_tokens).max(longest_example));
        budgets.dedup();

        let mut memory = Memory::at_rest(model, Purpose::Training);
        // A smaller micro-batch costs less time than recomputing does.
        for &remat in &policies {
            for (index, &micro_batch_tokens) in budgets.iter().enumerate() {
                let task = Task::Accumulate {
                    smoothing: settings.label_smoothing_factor as f32,
                    remat,
                    last: true,
                };
                let budget = Size {
                    tokens: model.buckets.round(micro_batch_tokens),
                    ..model.budget(micro_batch_tokens)
                };
                let pass = model.pass(task, budget, longest_example, None);
                memory.activations =
                    backend.workspace_bytes(&programs::graph(model, task, &pass)?)?;
                let could_shrink = budgets.get(index + 1) >= Some(&EFFICIENT_BUDGET);
                if memory.total() <= self.bytes && !(could_shrink && memory.activations > MODEST) {
                    return Ok(Plan {
                        micro_batch_tokens,
                        longest_example,
                        remat,
                        memory,
                    });
                }
            }
        }
        let remedy = match (policies.last(), settings.micro_batch_tokens) {
            (_, Some(budget)) if budget > longest_example => "Lower or remove micro_batch_tokens".into(),
            (Some(RematPolicy::Full), _) => format!("The longest example has {longest_example} tokens: lower max_length"),
            _ => "Remove gradient_checkpointing and remat_policy, so that activations can be recomputed".into(),
        };
        bail!("a step is too large for memory: it needs {memory}, but {self}. {remedy}")
    }
}

impl std::fmt::Display for Room {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.is_setting {
            true => write!(f, "max_memory is {}", size(self.bytes)),
            false => write!(f, "{} is free", size(self.bytes)),
        }
    }
}
