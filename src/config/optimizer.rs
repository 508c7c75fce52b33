//! The one place that picks an optimiser.

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;

use super::{Optim, Settings, reference_slot::WithReferenceSlot};
use ft_graph::ops::{AdamW, AdamW8bit};
use ft_models::optim::{Muon, MuonScale, Optimizer, OptimizerStep};

/// The optimiser and the gradient clipping that checked settings describe.
pub fn optimizer_step(settings: &Settings) -> OptimizerStep {
    let optimizer = optimizer(settings).expect("the settings were checked");
    OptimizerStep {
        optimizer: match settings.sync_ref_model {
            true => Box::new(WithReferenceSlot(optimizer)),
            false => optimizer,
        },
        max_grad_norm: Some(settings.max_grad_norm).filter(|&norm| norm > 0.0),
    }
}

pub(super) fn optimizer(settings: &Settings) -> Result<Box<dyn Optimizer>> {
    let adamw = AdamW {
        beta1: settings.adam_beta1,
        beta2: settings.adam_beta2,
        epsilon: settings.adam_epsilon,
        weight_decay: settings.weight_decay,
    };
    let arguments = settings
        .optim_args
        .as_deref()
        .unwrap_or_default()
        .replace(' ', "");
    ensure!(
        arguments.is_empty() || settings.optim == Optim::Muon,
        "optim_args is not supported with AdamW, which is set by the `adam_*` keys: remove it"
    );
    Ok(match settings.optim {
        Optim::AdamW => Box::new(adamw),
        Optim::AdamW8bit => Box::new(AdamW8bit(adamw)),
        Optim::Muon => {
            let precision = if settings.bf16 == Some(false) {
                DType::F32
            } else {
                DType::BF16
            };
            let mut muon = Muon {
                adamw,
                momentum: 0.95,
                nesterov: true,
                steps: 5,
                scale: MuonScale::MatchRmsAdamW,
                precision,
            };
            for argument in arguments.split_terminator(',') {
                set(&mut muon, &argument.to_lowercase())
                    .with_context(|| format!("optim_args cannot have `{argument}`"))?;
            }
            Box::new(muon)
        }
    })
}

/// Applies one of `torch.optim.Muon`'s arguments, given as `name=value`.
fn set(muon: &mut Muon, argument: &str) -> Result<()> {
    match argument.split_once('=').unwrap_or_default() {
        ("momentum", value) => muon.momentum = value.parse()?,
        ("nesterov", value) => muon.nesterov = value.parse()?,
        ("ns_steps", value) => muon.steps = value.parse()?,
        ("adjust_lr_fn", "original" | "none") => muon.scale = MuonScale::Original,
        ("adjust_lr_fn", "match_rms_adamw") => muon.scale = MuonScale::MatchRmsAdamW,
        _ => bail!(
            "Muon takes momentum, nesterov, ns_steps, and adjust_lr_fn as original or match_rms_adamw"
        ),
    }
    ensure!(
        (0.0..1.0).contains(&muon.momentum),
        "momentum must be at least 0 and below 1"
    );
    ensure!(
        (1..100).contains(&muon.steps),
        "ns_steps must be from 1 to 99"
    );
    Ok(())
}
