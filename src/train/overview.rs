//! What is known of a run before its first step, for the log and for the report.

use std::path::Path;

use anyhow::Result;
use indicatif::HumanCount;

use super::balance::kto_advice;
use crate::{
    config::{Backend, RematPolicy, Settings, TrainerKind},
    engine::measure_peak,
    load::Model,
    plan::{Chip, Plan},
    report::{RecordedSetting, RunRecord, SplitCounts, describe_devices},
};
use ft_data::Data;
use ft_graph::Mesh;
use ft_models::nn::Parameter;
use ft_runtime::{backend::Accelerator, comm::World, kernels::cpu::int8::Int8Engine};

pub struct Overview<'a> {
    pub settings: &'a Settings,
    pub model: &'a Model,
    pub data: &'a Data,
    pub plan: &'a Plan,
    /// A description of one device.
    pub hardware: &'a str,
    pub accelerator: Option<Accelerator>,
    /// Where logs are written. For a run in a bucket, a local folder whose files are uploaded at each
    /// checkpoint and at the end.
    pub folder: &'a Path,
    pub total_steps: usize,
    /// The step of the checkpoint that the run resumes from, or 0.
    pub steps_done: usize,
}

impl Overview<'_> {
    /// Logs what is about to be trained. Call it before the weights load, which may take long.
    pub fn announce(&self) {
        let Self {
            settings,
            model,
            data,
            plan,
            ..
        } = self;
        let all = HumanCount(elements(model.decoder.parameters.iter()));
        let trainable = HumanCount(elements(model.trainable()));
        log::info!(
            "Model: {}, training {trainable} of {all} parameters",
            settings.model_name_or_path
        );
        log::info!("Training data: {}", data.train.counts());
        if let Some(eval) = &data.eval {
            log::info!("Held-out data: {}", eval.counts());
        }
        if settings.trainer.samples() {
            self.announce_sampling();
        }
        if settings.ignores_label_smoothing() {
            log::warn!(
                "label_smoothing has no effect on this loss: for labels that may be wrong, set \
                 loss_type=robust"
            );
        }
        if settings.trainer == TrainerKind::Kto
            && let Some(advice) = kto_advice(settings, &data.train.counts().classes)
        {
            log::warn!("{advice}");
        }
        let recomputing = if plan.remat == RematPolicy::None {
            ""
        } else {
            ", recomputing activations"
        };
        let (dtype, tokens) = (model.precision, plan.micro_batch_tokens);
        let hardware = self.devices();
        log::info!("Compute: {dtype} on {hardware}, up to {tokens} tokens at a time{recomputing}");
        let whose = if model.mesh == Mesh::ALONE {
            ""
        } else {
            " on each device"
        };
        log::info!("Memory{whose}: {}", plan.memory);
        if self.gains_from_int8() {
            log::info!("int8=true would make this run faster");
        }
    }

    fn announce_sampling(&self) {
        let settings = self.settings;
        let (prompts, group) = (settings.prompts_per_generation(), settings.num_generations);
        let limit = (settings.max_completion_length)
            .map_or(String::new(), |most| format!(" of up to {most} tokens"));
        let count = match (prompts, group) {
            (_, 1) => prompts.to_string(),
            (1, _) => format!("1 prompt × {group}"),
            _ => format!("{prompts} prompts × {group}"),
        };
        log::info!(
            "Sampling: {count} completions{limit} at a time, at temperature {}",
            settings.temperature
        );
        let rewards = (settings.reward_model_name_or_path.iter()).chain(&settings.reward_funcs);
        let rewards = rewards.enumerate().map(|(index, name)| {
            let weight = settings.reward_weights.get(index);
            weight.map_or(name.clone(), |weight| format!("{weight} × {name}"))
        });
        if settings.trainer.has_rewards() {
            log::info!("Reward: {}", Vec::from_iter(rewards).join(" + "));
        }
        for teacher in settings.teachers().unwrap_or_default() {
            let id = teacher.id.map_or(String::new(), |id| format!(" for {id}"));
            log::info!("Teacher{id}: {}", teacher.name_or_path);
        }
    }

    /// Whether the layers' matmuls are most of a step, and would run faster in int8. That is known
    /// for x86 CPUs, whose kernels have been timed.
    fn gains_from_int8(&self) -> bool {
        let (model, device) = (self.model, self.settings.device());
        let is_dense = model.precision.eight_bit.is_none() && model.precision.stored.is_none();
        let is_on_cpu = matches!(self.settings.backend, Backend::Auto | Backend::Cpu)
            && !device.uses_cuda()
            && !device.uses_pjrt();
        let is_wide = model.decoder.config.hidden_size >= 512;
        is_dense && is_on_cpu && is_wide && Int8Engine::available()[0] != Int8Engine::PORTABLE
    }

    fn devices(&self) -> String {
        describe_devices(self.model.mesh, self.hardware)
    }

    /// The run's record for the report. The samples and times from before a resume come from `earlier`.
    pub fn record(&self, earlier: RunRecord) -> Result<RunRecord> {
        let Self {
            settings,
            model,
            data,
            ..
        } = self;
        let dtype = model.precision.compute;
        let eval = data.eval.iter().map(|eval| ("held-out", eval));
        let splits = [("training", &data.train)].into_iter().chain(eval);
        let chip = (self.accelerator.as_ref()).and_then(|device| Chip::named_in(&device.name));
        let peak_flops = match settings.backend {
            Backend::Reference => None,
            // Decoding is bound by memory, and the completions without a gradient take no FLOPs.
            _ if settings.trainer.samples() => None,
            // The peak is that of 16-bit or 32-bit matmuls, which 8-bit ones exceed.
            _ if model.precision.eight_bit.is_some() => None,
            _ if chip.is_some() => chip.map(|chip| chip.peak(dtype)),
            // A TPU admits only one client, so a second backend cannot be opened.
            _ if settings.device().uses_pjrt() => None,
            // The peak is measured on a second backend, so that the run's backend keeps none of its memory.
            _ => Some(measure_peak(
                &mut *settings.open_backend(&mut World::alone())?,
                dtype,
            )?),
        };
        Ok(RunRecord {
            model: settings.model_name_or_path.clone(),
            parameters: elements(model.decoder.parameters.iter()),
            trainable_parameters: elements(model.trainable()),
            compute: format!("{} on {}", model.precision, self.devices()),
            total_steps: self.total_steps,
            finished: false,
            settings: RecordedSetting::all(settings)?,
            data: splits
                .map(|(name, split)| SplitCounts::new(name, split.counts()))
                .collect(),
            peak_flops: peak_flops.map(|peak| peak * model.mesh.ranks() as f64),
            is_peak_nominal: chip.is_some(),
            ..earlier
        })
    }
}

fn elements<'a>(parameters: impl Iterator<Item = &'a Parameter>) -> u64 {
    parameters
        .map(|parameter| parameter.shape.elements() as u64)
        .sum()
}
