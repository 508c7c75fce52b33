//! What `ft plan` says of a run, from its config alone.

use anyhow::Result;
use serde::Serialize;

use super::{
    aot,
    cost::Traffic,
    lengths::Lengths,
    planner::Planner,
    remedies::{Remedy, remedies},
    sampling::SamplingLoad,
    search::StepProgram,
    target::{Request, Target},
    workload::Workload,
};
use crate::{
    config::Settings,
    engine::{TrainerFlops, sharded_state::FsdpWeights},
    load::{Memory, MemoryBudget, TeacherFiles, model_config, open_config},
};
use ft_graph::{Mesh, passes::StepPosition};
use ft_models::nn::Parameter;
use ft_runtime::backend::{Native, pjrt::AotReport};

/// The plan that training would make, and what it would cost. It loads no weights.
#[derive(Debug, Serialize)]
pub struct Forecast {
    pub model: String,
    pub parameters: usize,
    pub trainable_parameters: usize,
    /// The description of one device.
    pub hardware: String,
    pub devices: usize,
    pub mesh: Mesh,
    pub compute_dtype: &'static str,
    /// Whether the lengths are the data's. Otherwise every row is taken to have `longest_example`.
    pub data_was_read: bool,
    pub longest_example: usize,
    pub rows_per_step: usize,
    pub tokens_per_step: f64,
    /// The part of those tokens that is not computed, since answers share their prompt.
    pub shared_tokens_per_step: f64,
    pub micro_batch_tokens: usize,
    /// The micro-batches that each device runs in a step.
    pub micro_batches_per_step: usize,
    pub remat_policy: String,
    /// Under FSDP, whether each gathered weight is freed after use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reshard_after_forward: Option<bool>,
    /// The model FLOPs of all devices, forward and backward, without recomputation. They include the
    /// forward-only passes that a step makes.
    pub flops_per_step: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<ReferencePass>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampling: Option<SamplingPasses>,
    pub memory_per_device: MemoryWithTotal,
    /// The most bytes that the run may take on a device.
    pub memory_limit: usize,
    /// The host memory that each device's offloaded activations take.
    pub offloaded_per_device: usize,
    /// The bytes that each device sends.
    pub collective_bytes_per_step: Traffic,
    /// Seconds for a step, estimated from peak rates and not measured.
    pub estimated_step_time: f64,
    /// The share of a known accelerator's nominal peak that the model's FLOPs in that time make up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_mfu: Option<f64>,
    pub fits: bool,
    /// For a run that does not fit, changes that would each make it fit.
    pub would_fit: Vec<Remedy>,
    /// What XLA's compiler says, under `backend=pjrt` with a `compile_topology`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compiled: Option<AotReport>,
    /// Says what the figures are for, when the settings' backend cannot run on this machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// What it costs to sample the completions of one step, if each reaches its limit.
#[derive(Debug, Serialize)]
pub struct SamplingPasses {
    /// The completions in a generation batch.
    pub completions: usize,
    /// The most tokens in a completion.
    pub completion_tokens: usize,
    pub flops: f64,
    pub estimated_time: f64,
}

/// What the reference model, or the teacher, costs for the rows of one step.
#[derive(Debug, Serialize)]
pub struct ReferencePass {
    /// Whether each row is scored once before the first step. Otherwise every step includes the pass.
    pub is_precomputed: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_teacher: bool,
    pub flops: f64,
    pub estimated_time: f64,
}

/// Memory by category, with its sum.
#[derive(Debug, Serialize)]
pub struct MemoryWithTotal {
    #[serde(flatten)]
    pub parts: Memory,
    pub total: usize,
}

impl Forecast {
    /// Plans for the hardware in `compile_topology`, or else for this machine's.
    pub fn new(settings: &Settings, request: Request) -> Result<Self> {
        let target = Target::new(settings, request)?;
        let job = settings.for_whole_job(target.mesh.batch_group().size);
        job.check_generation_batch()?;
        let compile_for = aot::topology_in(settings).filter(|_| target.note.is_none());
        let files = open_config(settings, compile_for.is_some())?;
        let config = model_config(&files)?;
        // Free memory is read before the data is prepared, or the data's share would be counted twice.
        let budget = MemoryBudget::new(settings)?.shared_by(target.devices_per_node);
        let workload = Workload::new(settings, &config, request.read_data)?;
        let budget = (workload.data.as_ref()).map_or(budget, |data| {
            budget.for_data(
                data,
                match job.trainer.samples() {
                    true => job.prompts_per_generation(),
                    false => settings.batch_rows(),
                },
            )
        });
        let is_elsewhere =
            settings.compile_topology.is_some() && target.backend.accelerator().is_some();
        let budget = if is_elsewhere {
            budget.on_another_host()
        } else {
            budget
        };
        let budget = budget.with_tokenizer(workload.vocabulary);
        let (mesh, backend) = (target.mesh, &*target.backend);
        let reward_model = crate::rewards::RewardModel::open(settings)?;
        let planner = Planner {
            files: &files,
            reward_model: reward_model.as_ref(),
            teachers: &TeacherFiles::open_configs(settings)?,
            backend,
            workload: &workload,
            budget,
        };
        let (model, plan) = planner.plan(settings, mesh, workload.longest)?;

        let replicas = mesh.batch_group().size;
        let rows_per_step = job.batch_rows();
        let lengths = Lengths::new(&job, &model, [workload.longest, workload.longest_row]);
        let computed = workload.tokens - workload.shared_tokens;
        let rank_tokens =
            (rows_per_step.div_ceil(replicas) as f64 * computed).min(lengths.step as f64);
        let filled_tokens = match workload.data {
            Some(_) => plan.micro_batch_tokens,
            None => plan.micro_batch_tokens / lengths.group * lengths.group,
        };
        let micro_batches = ((rank_tokens / filled_tokens as f64).ceil() as usize).max(1);
        let step = plan.step(settings, &model, micro_batches)?;
        let program = plan.graph(settings, &model, StepPosition::ONLY)?;

        let counter = TrainerFlops::of(&job, &model)?;
        let flops = workload.flops(&job, &counter).times(rows_per_step as f64);
        let (flops_per_step, speed) = (counter.in_steps(flops), target.speed(settings, &model)?);
        let device_flops = flops_per_step / mesh.ranks() as f64;
        let time =
            |flops: f64, programs: &[_]| speed.step_time(flops / mesh.ranks() as f64, programs);
        // KTO's pass for its KL estimate is like the reference model's, and doubles that one's rows.
        let kl_passes = usize::from(flops.kl > 0.0);
        let reference_passes = match settings.trainer.samples() {
            true => usize::from(flops.reference > 0.0),
            false => 1 + kl_passes,
        };
        let forward = |passes: usize| {
            let program = plan.reference(settings, &model, passes * micro_batches)?;
            anyhow::Ok(Vec::from_iter(program.filter(|it| it.runs > 0)))
        };
        let reference = forward(reference_passes)?;
        let reference = (!reference.is_empty()).then(|| ReferencePass {
            is_precomputed: counter.precomputes_reference,
            is_teacher: !model.teachers.is_empty(),
            flops: flops.reference,
            estimated_time: time(flops.reference, &reference),
        });
        let forward =
            forward(kl_passes + reference_passes * usize::from(!counter.precomputes_reference))?;
        let mut step_time = time(flops.training, &step);
        if !forward.is_empty() {
            step_time += time(flops_per_step - flops.training - flops.sampling, &forward);
        }
        let (mut sampling, mut decoding) = (None, Vec::new());
        if let Some([_, completion_tokens]) = workload.sampled {
            let load = SamplingLoad {
                settings,
                model: &model,
                backend,
                lengths,
                fsdp: plan.fsdp,
            };
            let (graph, passes, slowdown) = load.decoding(plan.memory.kv_cache)?;
            let completions = job.generation_batch_size();
            decoding.push(StepProgram {
                name: "decoding",
                graph,
                runs: (passes * rows_per_step).div_ceil(completions * job.num_iterations),
            });
            let estimated_time = time(slowdown * flops.sampling, &decoding);
            step_time += estimated_time;
            sampling = Some(SamplingPasses {
                completions,
                completion_tokens,
                flops: flops.sampling,
                estimated_time,
            });
        }
        let traffic = Traffic::of(mesh, step.iter().chain(&forward).chain(&decoding));
        let compile = |name| {
            aot::compile(
                settings,
                name,
                target.devices_per_node,
                (&model, &plan),
                [step, forward],
            )
        };
        let compiled = compile_for.map(compile).transpose()?;
        let is_refused = compiled
            .as_ref()
            .is_some_and(|report| report.refusal.is_some());
        let fits = planner.fits(&plan) && !is_refused;
        let elements = |parameter: &Parameter| parameter.shape.elements();
        Ok(Self {
            model: settings.model_name_or_path.clone(),
            parameters: model.decoder.parameters.iter().map(elements).sum(),
            trainable_parameters: model.trainable().map(elements).sum(),
            hardware: backend.describe(),
            devices: mesh.ranks(),
            mesh,
            compute_dtype: model.precision.compute.as_str(),
            data_was_read: workload.data.is_some(),
            longest_example: lengths.example,
            rows_per_step,
            tokens_per_step: (rows_per_step as f64 * workload.tokens).round(),
            shared_tokens_per_step: (rows_per_step as f64 * workload.shared_tokens).round(),
            micro_batch_tokens: plan.micro_batch_tokens,
            micro_batches_per_step: micro_batches,
            remat_policy: plan.remat.to_string(),
            reshard_after_forward: mesh
                .has_fsdp()
                .then_some(plan.fsdp == FsdpWeights::Resharded),
            flops_per_step,
            reference,
            sampling,
            memory_per_device: MemoryWithTotal {
                parts: plan.memory,
                total: plan.memory.total(),
            },
            memory_limit: budget.limit(backend).bytes,
            offloaded_per_device: match backend.accelerator() {
                Some(_) => Native::slot_bytes(&program)?.offloaded,
                None => 0,
            },
            collective_bytes_per_step: traffic,
            estimated_step_time: step_time,
            estimated_mfu: (target.chip)
                .map(|chip| device_flops / step_time / chip.peak(model.precision.compute)),
            fits,
            would_fit: if fits {
                Vec::new()
            } else {
                remedies(&planner, settings, &model)
            },
            compiled,
            note: target.note.clone(),
        })
    }
}
