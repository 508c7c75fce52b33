//! Finds changes that would make a run fit, by planning each.

use serde::Serialize;

use super::{planner::Planner, target::MAX_RANKS};
use crate::{
    config::{Optim, Settings},
    load::Model,
};
use ft_graph::Mesh;
use ft_models::nn::Method;

/// No shorter `max_length` is worth suggesting.
const SHORTEST: usize = 128;

/// A change, and the memory that a device would then take.
#[derive(Debug, Serialize)]
pub struct Remedy {
    pub change: String,
    pub memory_per_device: usize,
}

/// The smallest change of each kind that makes the run fit.
pub(super) fn remedies(planner: &Planner, settings: &Settings, model: &Model) -> Vec<Remedy> {
    let (mesh, longest) = (model.mesh, planner.workload.longest);
    let tried = |change: String, settings: &Settings, mesh, longest| {
        let fitting = |settings: &Settings| {
            let (_, plan) = planner.plan(settings, mesh, longest).ok()?;
            planner.fits(&plan).then_some(plan)
        };
        // Most changes are not enough. Trying the plan that takes least memory first shows that quickly.
        fitting(&Settings {
            remat_policy: (planner.budget)
                .remat_policies(settings, model, planner.backend, longest)
                .pop(),
            micro_batch_tokens: settings.micro_batch_tokens.or(Some(1)),
            ..settings.clone()
        })?;
        fitting(settings).map(|plan| Remedy {
            change,
            memory_per_device: plan.memory.total(),
        })
    };
    let mut remedies = Vec::new();

    let chosen = [
        settings.micro_batch_tokens.map(|_| "micro_batch_tokens"),
        settings.remat_policy.map(|_| "remat_policy"),
        settings
            .gradient_checkpointing
            .map(|_| "gradient_checkpointing"),
        settings
            .reshard_after_forward
            .map(|_| "reshard_after_forward"),
    ];
    let chosen = Vec::from_iter(chosen.into_iter().flatten()).join(" and ");
    if !chosen.is_empty() {
        let open = Settings {
            micro_batch_tokens: None,
            remat_policy: None,
            gradient_checkpointing: None,
            reshard_after_forward: None,
            ..settings.clone()
        };
        remedies.extend(tried(format!("leave {chosen} unset"), &open, mesh, longest));
    }

    // FSDP takes over the data axis. If that is not enough, context parallelism takes its devices from
    // the data axis first, and then from FSDP.
    let replicas = mesh.batch_group().size;
    let sharded = (mesh.data > 1).then(|| {
        let sharded = Mesh {
            data: 1,
            fsdp: replicas,
            ..mesh
        };
        (format!("fsdp_parallelism={replicas}"), sharded)
    });
    let spanned = (1..=replicas.trailing_zeros()).map(|power| {
        let (context, replicas) = (mesh.context << power, replicas >> power);
        let fsdp = if replicas.is_multiple_of(mesh.fsdp) {
            mesh.fsdp
        } else {
            replicas
        };
        let rest = (fsdp != mesh.fsdp).then(|| format!(" fsdp_parallelism={fsdp}"));
        let change = format!("context_parallelism={context}{}", rest.unwrap_or_default());
        (
            change,
            Mesh {
                data: replicas / fsdp,
                fsdp,
                context,
                ..mesh
            },
        )
    });
    let mut meshes = sharded.into_iter().chain(spanned);
    remedies.extend(meshes.find_map(|(change, mesh)| tried(change, settings, mesh, longest)));

    let halves = (0..longest.next_power_of_two().ilog2())
        .rev()
        .map(|power| 1 << power);
    // Only an assumed row is known to have one image, and so to shrink by as much as it does.
    let is_resizable =
        (model.decoder.config.vision.as_ref()).is_some_and(|it| it.fixed_size.is_none());
    if is_resizable && planner.workload.data.is_none() && settings.data.max_length.is_none() {
        let image = model.most_image_tokens;
        let mut bounds = (halves.clone()).filter(|&tokens| (SHORTEST..image).contains(&tokens));
        remedies.extend(bounds.find_map(|tokens| {
            let shorter = longest - (image - tokens);
            tried(
                format!("max_image_tokens={tokens}"),
                settings,
                mesh,
                shorter,
            )
        }));
    }
    if let Some([_, completion]) = planner.workload.sampled {
        let shorter = (SHORTEST.ilog2()..completion.next_power_of_two().ilog2()).rev();
        remedies.extend(shorter.map(|power| 1 << power).find_map(|length| {
            let limited = Settings {
                max_completion_length: Some(length),
                ..settings.clone()
            };
            tried(
                format!("max_completion_length={length}"),
                &limited,
                mesh,
                longest,
            )
        }));
    }
    let mut lengths =
        halves.take_while(|&length| length >= SHORTEST && length > model.most_image_tokens);
    remedies.extend(
        lengths.find_map(|length| tried(format!("max_length={length}"), settings, mesh, length)),
    );

    if matches!(model.method, Method::Full) && settings.scratch_shape().is_none() {
        let adapted = Settings {
            use_peft: true,
            ..settings.clone()
        };
        remedies.extend(tried("use_peft=true".into(), &adapted, mesh, longest));
    }

    // Only frozen weights are held in fewer bits, so a full fine-tune must become LoRA too.
    let is_full = matches!(model.method, Method::Full);
    if model.precision.stored.is_none() && settings.scratch_shape().is_none() {
        let lora = if is_full { "use_peft=true " } else { "" };
        let frozen = Settings {
            use_peft: settings.use_peft || is_full,
            int8: false,
            fp8: false,
            ..settings.clone()
        };
        let int8 = Settings {
            int8: true,
            ..frozen.clone()
        };
        remedies.extend(tried(format!("{lora}int8=true"), &int8, mesh, longest));
        let instead = model
            .precision
            .eight_bit
            .map(|dtype| format!(" {}=false", dtype.name()));
        let change = format!("{lora}load_in_4bit=true{}", instead.unwrap_or_default());
        remedies.extend(tried(
            change,
            &Settings {
                load_in_4bit: true.into(),
                ..frozen
            },
            mesh,
            longest,
        ));
    }
    if settings.optim == Optim::AdamW && is_full {
        let quantized = Settings {
            optim: Optim::AdamW8bit,
            ..settings.clone()
        };
        remedies.extend(tried("optim=adamw_8bit".into(), &quantized, mesh, longest));
    }

    // More devices come with more hosts, so the memory budget of each device stays the same.
    let doubled = std::iter::successors(Some(2 * mesh.ranks()), |ranks| Some(2 * ranks));
    let larger = doubled.take_while(|&ranks| ranks <= MAX_RANKS).find_map(|ranks| {
        let splits = (0..4).map(|doublings| mesh.tensor << doublings);
        splits.filter(|&tensor| ranks.is_multiple_of(tensor * mesh.context)).find_map(|tensor| {
            let (fsdp, nodes) = (ranks / tensor / mesh.context, mesh.nodes * ranks / mesh.ranks());
            let change = format!("{ranks} such devices, with fsdp_parallelism={fsdp} tensor_parallelism={tensor}");
            tried(change, settings, Mesh { data: 1, fsdp, tensor, nodes, ..mesh }, longest)
        })
    });
    remedies.extend(larger);
    remedies
}
