//! `ft plan`.

use std::num::NonZeroUsize;

use anyhow::Result;
use bytesize::ByteSize;
use console::Style;
use indicatif::HumanCount;

use super::{
    output::{print, print_json, print_labelled, print_styled},
    settings::SettingsArgs,
};
use crate::{
    config::TrainerKind,
    plan::{Forecast, Request},
};
use ft_runtime::backend::pjrt::AotReport;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsArgs,

    /// Print the plan as one JSON object
    #[arg(long)]
    json: bool,

    /// Devices on each node. Defaults to this machine's, or to as many as the mesh needs
    #[arg(long, value_name = "N")]
    devices: Option<NonZeroUsize>,

    /// Nodes, or TPU slices
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroUsize>,

    /// Take the rows' lengths from the data even if it must be downloaded
    #[arg(long)]
    read_data: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let settings = match self.read_data {
            true => self.settings.resolve(),
            false => self.settings.resolve_without_data(),
        }?;
        let request = Request {
            devices: self.devices.map(NonZeroUsize::get),
            nodes: self.nodes.map(NonZeroUsize::get),
            read_data: self.read_data,
        };
        let forecast = Forecast::new(&settings, request)?;
        match self.json {
            true => print_json(&forecast),
            false => show(&forecast, settings.trainer),
        }
    }
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

fn show(plan: &Forecast, trainer: TrainerKind) -> Result<()> {
    let count = |n: usize| HumanCount(n as u64);
    let (all, trainable) = (count(plan.parameters), count(plan.trainable_parameters));
    let (longest, tokens) = (
        count(plan.longest_example),
        count(plan.tokens_per_step as usize),
    );
    let mut rows = vec![
        (
            "Model",
            format!("{}, training {trainable} of {all} parameters", plan.model),
        ),
        (
            "Hardware",
            match plan.devices {
                1 => format!("{}, in {}", plan.hardware, plan.compute_dtype),
                devices => format!(
                    "{devices} × {}, in {}: {}",
                    plan.hardware, plan.compute_dtype, plan.mesh
                ),
            },
        ),
        (
            "Rows",
            match plan.data_was_read {
                true => format!("up to {longest} tokens in an example"),
                false => {
                    format!(
                        "taken to be {longest} tokens each, since the data was not read (see --read-data)"
                    )
                }
            },
        ),
        (
            "Step",
            format!(
                "{} rows, {tokens} tokens, {:.3e} operations",
                count(plan.rows_per_step),
                plan.flops_per_step
            ),
        ),
        (
            "Micro-batches",
            format!(
                "{} on each device, of up to {} tokens, with remat_policy={}{}",
                plan.micro_batches_per_step,
                count(plan.micro_batch_tokens),
                plan.remat_policy,
                match plan.reshard_after_forward {
                    Some(false) => " and the weights kept gathered",
                    _ => "",
                }
            ),
        ),
    ];
    if trainer != TrainerKind::Sft {
        rows.insert(1, ("Trainer", trainer.to_string()));
    }
    if plan.shared_tokens_per_step > 0.0 {
        let shared = count(plan.shared_tokens_per_step as usize);
        rows.push((
            "Shared prompts",
            format!("{shared} of a step's tokens are not computed again"),
        ));
    }
    rows.extend(plan.sampling.as_ref().map(|passes| {
        let (completions, tokens) = (count(passes.completions), count(passes.completion_tokens));
        let (flops, seconds) = (passes.flops, passes.estimated_time);
        (
            "Sampling",
            format!(
                "{completions} completions at once: {flops:.3e} operations and {seconds:.3} s of each step, if all have {tokens} tokens"
            ),
        )
    }));
    rows.extend(plan.reference.as_ref().map(|pass| {
        let when = match pass.is_precomputed {
            true => "for each step's rows, once, before step 1",
            false => "of each step",
        };
        let (flops, seconds) = (pass.flops, pass.estimated_time);
        (
            if pass.is_teacher {
                "Teacher"
            } else {
                "Reference"
            },
            format!("{flops:.3e} operations and {seconds:.3} s {when}"),
        )
    }));
    let (memory, sent) = (plan.memory_per_device.parts, plan.collective_bytes_per_step);
    let mut sizes = |heading, text, parts: &[(&'static str, usize)]| {
        rows.push((heading, text));
        let parts = parts.iter().filter(|&&(_, bytes)| bytes > 0);
        rows.extend(parts.map(|&(name, bytes)| (name, size(bytes).to_string())));
    };
    sizes(
        "Memory",
        format!(
            "{} on each device, of {}{}",
            size(memory.total()),
            size(plan.memory_limit),
            memory
                .sampling
                .map_or("", |_| ". Activations and the KV cache take turns"),
        ),
        &[
            ("  weights", memory.weights),
            ("  gradients", memory.gradients),
            ("  optimiser", memory.optimizer),
            ("  activations", memory.activations),
            ("  KV cache", memory.kv_cache),
            ("  sampling", memory.sampling.unwrap_or(0)),
            ("  other", memory.other),
            ("On the host", plan.offloaded_per_device),
        ],
    );
    if sent.total > 0 {
        sizes(
            "Collectives",
            format!("{} sent by each device in a step", size(sent.total)),
            &[
                ("  data", sent.data),
                ("  FSDP", sent.fsdp),
                ("  context", sent.context),
                ("  tensor", sent.tensor),
                ("Between nodes", sent.between_nodes),
            ],
        );
    }
    let (seconds, rate) = (
        plan.estimated_step_time,
        plan.tokens_per_step / plan.estimated_step_time,
    );
    let digits = if seconds < 1.0 { 3 } else { 1 };
    let mfu =
        (plan.estimated_mfu).map_or(String::new(), |it| format!(" and {:.0}% MFU", 100.0 * it));
    rows.push((
        "Step time",
        format!(
            "{seconds:.digits$} s, or {} tokens/s{mfu} (an estimate, not a measurement)",
            count(rate as usize)
        ),
    ));

    rows.extend(plan.compiled.iter().flat_map(compiler_rows));
    rows.extend(plan.note.iter().map(|note| ("Note", note.clone())));

    for (name, value) in rows {
        print_labelled(name, 15, value + "\n")?;
    }
    let verdict = match (plan.fits, plan.would_fit.is_empty()) {
        (true, _) => "It fits.",
        (false, false) => "It does not fit. It would with any one of these:",
        (false, true) => {
            "It does not fit, and no one change is enough: it needs devices with more memory."
        }
    };
    let colour = if plan.fits { Style::green } else { Style::red };
    print_styled(colour(Style::new()), format_args!("\n{verdict}\n"))?;
    plan.would_fit.iter().try_for_each(|remedy| {
        let memory = size(remedy.memory_per_device);
        print(format_args!("  {} ({memory})\n", remedy.change))
    })
}

/// The rows that show XLA's memory and cost analysis of each compiled program.
fn compiler_rows(ahead: &AotReport) -> Vec<(&'static str, String)> {
    let mut rows = vec![("Compiled for", ahead.compiled_for.clone())];
    for program in &ahead.programs {
        let figures = &program.figures;
        let [arguments, workspace, host] = [
            figures.argument_bytes,
            figures.workspace_bytes(),
            figures.host_bytes,
        ]
        .map(size);
        rows.push((
            "Program",
            format!("{}, in {:.1} s", program.name, program.seconds),
        ));
        rows.push((
            "  memory",
            format!("{arguments} of arguments, {workspace} of temporaries, {host} on the host"),
        ));
        if let (Some(flops), Some(bytes)) = (figures.flops, figures.bytes_accessed) {
            let cost = format!(
                "{flops:.3e} operations, {} accessed (each loop counted once)",
                size(bytes as usize)
            );
            rows.push(("  cost", cost));
        }
        rows.extend(
            program
                .saved
                .iter()
                .map(|file| ("  saved as", file.display().to_string())),
        );
    }
    rows.extend(
        ahead
            .refusal
            .iter()
            .map(|refusal| ("Refused", refusal.clone())),
    );
    rows
}
