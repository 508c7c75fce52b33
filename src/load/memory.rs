//! The memory that a device needs, and the memory that it has.

use std::fmt;

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use serde::Serialize;

use super::model::{Model, Purpose};
use crate::config::{Settings, optimizer_step};
use ft_config::BadConfig;
use ft_data::{
    Data,
    memory::{Rlimit, free_on_host},
};
use ft_models::nn::{Method, Parameter};
use ft_runtime::backend::Backend;

/// Bytes for the executable, its compiled graphs, the batches read ahead and the allocator's slack.
const PROCESS: usize = 40 << 20;
/// The bytes that a tokenizer takes for each entry of its vocabulary.
const TOKENIZER_ENTRY: usize = 400;
/// Bytes for the workspaces of an accelerator's libraries, such as cuBLAS and NCCL.
const LIBRARIES: usize = 512 << 20;

/// The bytes on one device, by category.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Memory {
    pub weights: usize,
    pub gradients: usize,
    /// The optimiser's state slots.
    pub optimizer: usize,
    /// Activations, the kernels' scratch memory, and FSDP's all-gather and reduce-scatter buffers.
    pub activations: usize,
    /// The most that generation takes during a run, for completions, samples and exact match.
    pub kv_cache: usize,
    /// The working memory of the passes that sample a trainer's completions. Such a trainer's KV cache
    /// takes the place of the activations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampling: Option<usize>,
    pub other: usize,
    /// Whether the device is a CPU, so that these bytes come out of the host's memory.
    #[serde(skip)]
    on_host: bool,
}

impl Memory {
    /// The memory that the model takes with no activations: weights, gradients and optimiser state.
    pub fn at_rest(
        settings: &Settings,
        model: &Model,
        purpose: Purpose,
        backend: &dyn Backend,
        budget: &MemoryBudget,
    ) -> Self {
        let held = |parameter: &Parameter| parameter.bytes_per_rank(model.mesh);
        let trained = || model.trainable().filter(|_| purpose == Purpose::Training);
        let on_host = backend.accelerator().is_none();
        let teachers = model.teacher_parameters().map(|it| it.1);
        Self {
            weights: model
                .decoder
                .parameters
                .iter()
                .chain(teachers)
                .map(held)
                .sum::<usize>()
                + budget.reward_model,
            gradients: trained().map(held).sum(),
            optimizer: optimizer_step(settings).state_bytes(trained(), model.mesh),
            activations: 0,
            kv_cache: 0,
            sampling: None,
            other: match on_host {
                true => {
                    PROCESS
                        + TOKENIZER_ENTRY * budget.vocabulary
                        + budget.images
                        + teacher_states(settings, model)
                }
                false => LIBRARIES,
            },
            on_host,
        }
    }

    pub fn total(self) -> usize {
        let parameters = self.weights + self.gradients + self.optimizer;
        let working = match (self.sampling, self.on_host) {
            (None, _) => self.activations + self.kv_cache,
            (Some(sampling), true) => self.activations.max(self.kv_cache + sampling),
            // A GPU keeps that memory throughout, so that its CUDA graphs stay valid.
            (Some(sampling), false) => self.activations.max(self.kv_cache) + sampling,
        };
        parameters + working + self.other
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} (weights {}", size(self.total()), size(self.weights))?;
        let cache = match self.sampling {
            Some(_) => "in their place a KV cache of",
            None => "KV cache",
        };
        for (name, bytes) in [
            ("gradients and optimiser", self.gradients + self.optimizer),
            ("activations", self.activations),
            (cache, self.kv_cache),
            ("sampling", self.sampling.unwrap_or(0)),
        ] {
            if bytes > 0 {
                write!(f, ", {name} {}", size(bytes))?;
            }
        }
        write!(f, ", other {})", size(self.other))
    }
}

/// The most bytes of the teachers' hidden states that a rank holds for a step, first in f32 and then
/// in the compute dtype.
fn teacher_states(settings: &Settings, model: &Model) -> usize {
    let widths = model
        .teachers
        .iter()
        .map(|it| it.model.decoder.config.hidden_size);
    let length =
        (settings.max_completion_length.unwrap_or(usize::MAX)).min(model.decoder.config.context);
    let completions = settings
        .batch_rows()
        .div_ceil(model.mesh.batch_group().size);
    let per_number = size_of::<f32>() + model.precision.compute.size_in_bytes();
    (widths.max().unwrap_or(0) * length * per_number).saturating_mul(completions)
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

/// The memory that a rank may use, and what the tokenizer and images take out of it.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    /// The `max_memory` setting, in bytes for each device.
    setting: Option<usize>,
    /// The free bytes on the host.
    host: usize,
    /// The tightest rlimit. It applies to each process, so the ranks do not share it.
    rlimit: Option<Rlimit>,
    /// The number of ranks that share the host's memory.
    ranks: usize,
    /// The vocabulary size of the tokenizer that each rank holds.
    vocabulary: usize,
    /// The bytes that each rank takes to decode images and prefetch them for the next steps.
    images: usize,
    /// The number of held-out examples, which is the most that a run answers at once.
    pub held_out: usize,
    /// The bytes that a reward model takes on each device.
    reward_model: usize,
}

/// The most memory that one device may use.
pub struct MemoryLimit {
    pub bytes: usize,
    /// Where the limit comes from, as a clause for a message: "max_memory is 8 GiB".
    pub reason: String,
}

impl MemoryBudget {
    pub fn new(settings: &Settings) -> Result<Self> {
        let setting = settings.max_memory.map(|limit| limit.0 as usize);
        let host = free_on_host().or_else(|error| setting.ok_or(error));
        Ok(Self {
            setting,
            host: host.context("cannot tell how much memory is free: set max_memory")?,
            rlimit: Rlimit::tightest(),
            ranks: 1,
            vocabulary: 0,
            images: 0,
            held_out: usize::MAX,
            reward_model: 0,
        })
    }

    pub fn with_reward_model(self, reward_model: usize) -> Self {
        Self {
            reward_model,
            ..self
        }
    }

    /// Divides the host's free memory among this many ranks.
    pub fn shared_by(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// For planning on another machine's accelerators, whose host is taken to have enough memory.
    pub fn on_another_host(self) -> Self {
        Self {
            host: usize::MAX,
            ..self
        }
    }

    /// The free bytes on the host for each rank.
    pub fn host_share(&self) -> usize {
        self.host / self.ranks
    }

    /// Reserves memory for a tokenizer with this many entries.
    pub fn with_tokenizer(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    /// Reserves memory for the images of batches of this many rows, and notes the held-out rows.
    pub fn for_data(self, data: &Data, batch_rows: usize) -> Self {
        Self {
            images: data.image_memory(batch_rows),
            held_out: (data.eval.as_ref()).map_or(0, |split| split.example_count() as usize),
            ..self
        }
    }

    pub fn limit(&self, backend: &dyn Backend) -> MemoryLimit {
        let device = backend.accelerator();
        let free = (device.as_ref()).map_or(self.host_share(), |device| device.free_bytes);
        let bytes = self.setting.unwrap_or(free);
        if let Some(rlimit) = self.rlimit.filter(|it| device.is_none() && it.left < bytes) {
            let (bytes, reason) = (rlimit.left, rlimit.to_string());
            return MemoryLimit { bytes, reason };
        }
        let reason = match (self.setting, device, self.ranks) {
            (Some(_), ..) => format!("max_memory is {}", size(bytes)),
            (_, Some(device), _) => format!("{} is free on each {}", size(bytes), device.name),
            (.., 1) => format!("{} is free", size(bytes)),
            (.., ranks) => format!("{} is free for each of {ranks} processes", size(bytes)),
        };
        MemoryLimit { bytes, reason }
    }

    /// The bytes of host memory that this rank has left once `planned` is allocated.
    pub fn left_by(&self, planned: Memory) -> usize {
        let free = self.host_share();
        let most = self.rlimit.map_or(usize::MAX, |rlimit| rlimit.left);
        match planned.on_host {
            true => (self.setting.unwrap_or(free).min(most)).saturating_sub(planned.total()),
            false => free.min(most),
        }
    }

    /// The bytes that a device will have left once a model is loaded on it to generate.
    pub fn free_beside(&self, settings: &Settings, model: &Model, backend: &dyn Backend) -> usize {
        let held = Memory::at_rest(settings, model, Purpose::Generation, backend, self);
        self.limit(backend).bytes.saturating_sub(held.total())
    }

    /// Refuses a model that does not fit even with no activations. The check needs only the config,
    /// so it runs before the weights are downloaded.
    pub fn check_fits(
        &self,
        settings: &Settings,
        model: &Model,
        purpose: Purpose,
        backend: &dyn Backend,
    ) -> Result<()> {
        let (memory, MemoryLimit { bytes, reason }) = (
            Memory::at_rest(settings, model, purpose, backend, self),
            self.limit(backend),
        );
        if memory.total() <= bytes {
            return Ok(());
        }
        let remedy = match (purpose, &model.method) {
            (Purpose::Generation, _) => {
                "Set int8=true or load_in_4bit=true, or use a smaller model"
            }
            _ if !model.teachers.is_empty() => {
                "The weights include the teacher's: use a smaller teacher or a 4-bit checkpoint of it, or shard both with fsdp_parallelism=-1. `ft plan` says what would fit"
            }
            _ if model.mesh.data > 1 => {
                "Shard it with fsdp_parallelism=-1. `ft plan` says what would fit"
            }
            (_, Method::Full) => {
                "Train an adapter with use_peft=true, or use a smaller model. `ft plan` says what would fit"
            }
            _ => {
                "Set int8=true or load_in_4bit=true, or use a smaller model. `ft plan` says what would fit"
            }
        };
        Err(BadConfig::mark(anyhow!(
            "the model is too large for memory: it needs {memory}, but {reason}. {remedy}"
        )))
    }
}
