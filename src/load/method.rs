//! Reads from the settings which weights train (full fine-tuning or LoRA), and in which dtypes.

use std::{collections::HashSet, fmt};

use anyhow::{Result, bail, ensure};
use candle_core::DType;

use crate::config::{Dtype, Settings, Undecayed};
use ft_graph::ops::QuantizedType;
use ft_models::{
    Decoder, DecoderConfig,
    formats::QuantizationConfig,
    nn::{
        LoraConfig, Method, ModelPart, Parameter, ParameterRole,
        layout::HEAD,
        lora_config::{ModelModules, Modules},
    },
};

/// The dtypes that a model is held and run in. Trainable weights are always f32.
#[derive(Clone, Copy, Debug)]
pub struct Precision {
    /// The dtype of activations and of matmul operands.
    pub compute: DType,
    /// The dtype of frozen matrices.
    pub frozen: DType,
    /// The type in which the layers' matmuls run, if that is an 8-bit one.
    pub eight_bit: Option<QuantizedType>,
    /// How frozen linear layers are quantised in the checkpoint, or else as they load.
    pub stored: Option<QuantizationConfig>,
}

impl Precision {
    /// Without quantisation.
    pub fn dense(compute: DType, frozen: DType) -> Self {
        Self {
            compute,
            frozen,
            eight_bit: None,
            stored: None,
        }
    }

    /// `widens` says that the backend upcasts bf16 weights as it reads them. Upcasting is exact, so
    /// a bf16 checkpoint then stays in bf16 even if the settings ask for f32.
    pub fn new(
        settings: &Settings,
        fastest: DType,
        checkpoint: Option<DType>,
        widens: bool,
    ) -> Self {
        let pick = |narrow| if narrow { DType::BF16 } else { DType::F32 };
        let compute = settings.bf16.map_or(fastest, pick);
        let stored_narrow = settings.dtype == Some(Dtype::Bfloat16)
            || (checkpoint == Some(DType::BF16) && (widens || settings.dtype.is_none()));
        // A bf16 matmul rounds its operands, so f32 frozen weights would only waste memory.
        Self::dense(compute, pick(compute == DType::BF16 || stored_narrow))
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let compute = self.compute.as_str();
        match (self.eight_bit, self.stored) {
            (Some(dtype), _) => write!(f, "{} and {compute}", dtype.name()),
            (None, Some(stored)) => write!(f, "{compute} with weights in {stored}"),
            (None, None) => f.write_str(compute),
        }
    }
}

/// The training method that the settings ask for. An existing `adapter` keeps its own LoRA config.
pub fn method(
    settings: &Settings,
    config: &DecoderConfig,
    adapter: Option<&LoraConfig>,
) -> Result<Method> {
    let modules = ModelModules::of(&Decoder::frozen(config.clone()).parameters, config.tied);
    let lora = match adapter {
        Some(adapter) => {
            let own = modules.resolve(adapter.clone())?;
            refuse_contradictions(settings, &own, &modules)?;
            own
        }
        None if settings.use_peft => {
            let new = from_settings(settings, &modules)?;
            modules.resolve(new.excluding(config.layout(), &frozen_parts(settings, config))?)?
        }
        None => return Ok(Method::Full),
    };
    ensure!(
        !lora.dora || lora.adapts(HEAD).is_none(),
        "DoRA (use_dora) on `lm_head` is not supported: remove it from the target modules, or train it with lora_modules_to_save"
    );
    Ok(Method::Lora(lora.into()))
}

/// The parts of this model that the settings freeze.
pub fn frozen_parts(settings: &Settings, config: &DecoderConfig) -> Vec<ModelPart> {
    let has_tower = config.vision.is_some();
    let parts = [
        (settings.freeze_vision_tower && has_tower).then_some(ModelPart::Tower),
        (settings.freeze_projector && has_tower).then_some(ModelPart::Projector),
        settings
            .freeze_language_model
            .then_some(ModelPart::LanguageModel),
    ];
    parts.into_iter().flatten().collect()
}

/// Decides which parameters get weight decay, given `weight_decay_skips`.
pub fn choose_decay(settings: &Settings, parameters: &mut [Parameter]) {
    let biases = (parameters.iter()).filter(|it| it.role == ParameterRole::Bias);
    let with_bias = HashSet::<String>::from_iter(biases.map(|it| it.layer.clone()));
    // transformers knows a LayerNorm by its class, but an RMSNorm only by its name. So it decays
    // those of vision towers that are called `norm1`, `ln_q` or `ln_pre`.
    let is_norm = |module: &str| with_bias.contains(module) || module.ends_with("norm");
    for parameter in parameters {
        let kind = match parameter.role {
            ParameterRole::Bias => Some(Undecayed::Bias),
            ParameterRole::Norm { .. } => is_norm(&parameter.layer).then_some(Undecayed::Norm),
            ParameterRole::Embedding | ParameterRole::TokenRows => Some(Undecayed::Embedding),
            _ if parameter.name.ends_with("bias") => Some(Undecayed::Bias),
            _ => None,
        };
        parameter.decays = kind.is_none_or(|it| !settings.weight_decay_skips.contains(&it));
    }
}

fn from_settings(settings: &Settings, modules: &ModelModules) -> Result<LoraConfig> {
    let targets = settings
        .lora_target_modules
        .as_ref()
        .map(|names| Modules::from_setting(names));
    Ok(LoraConfig {
        rank: settings.lora_r.get(),
        alpha: settings.lora_alpha.get(),
        dropout: settings.lora_dropout.get(),
        rslora: settings.use_rslora.get(),
        dora: settings.use_dora.get(),
        targets: targets
            .transpose()?
            .unwrap_or_else(|| modules.default_targets()),
        modules_to_save: settings
            .lora_modules_to_save
            .iter()
            .flat_map(|names| names.iter().cloned())
            .collect(),
        ..LoraConfig::default()
    })
}

/// Refuses a LoRA setting that differs from the config of the adapter being trained further.
fn refuse_contradictions(
    settings: &Settings,
    adapter: &LoraConfig,
    modules: &ModelModules,
) -> Result<()> {
    fn agree<T: PartialEq + std::fmt::Display>(key: &str, given: Option<T>, own: T) -> Result<()> {
        match given {
            Some(given) if given != own => bail!(
                "{key} is {given}, but the adapter in model_name_or_path has {own}. An adapter \
                 trains on under its own adapter_config.json: remove {key}"
            ),
            _ => Ok(()),
        }
    }
    agree("lora_r", settings.lora_r.given(), adapter.rank)?;
    agree("lora_alpha", settings.lora_alpha.given(), adapter.alpha)?;
    agree(
        "lora_dropout",
        settings.lora_dropout.given(),
        adapter.dropout,
    )?;
    agree("use_rslora", settings.use_rslora.given(), adapter.rslora)?;
    agree("use_dora", settings.use_dora.given(), adapter.dora)?;

    // Different names or patterns may select the same modules, so compare what they select.
    let mut given = from_settings(settings, modules)?;
    if adapter.has_score_head() {
        given = given.for_score_head();
    }
    let LoraConfig {
        targets,
        modules_to_save,
        ..
    } = given;
    let retargeted = LoraConfig {
        targets,
        ..adapter.clone()
    };
    if settings.lora_target_modules.is_some() && !modules.are_selected_alike(&retargeted, adapter) {
        agree(
            "lora_target_modules",
            Some(&retargeted.targets),
            &adapter.targets,
        )?;
    }
    let resaved = LoraConfig {
        modules_to_save,
        ..adapter.clone()
    };
    if settings.lora_modules_to_save.is_some() && !modules.are_selected_alike(&resaved, adapter) {
        let list = |lora: &LoraConfig| format!("{:?}", Vec::from_iter(&lora.modules_to_save));
        agree("lora_modules_to_save", Some(list(&resaved)), list(adapter))?;
    }
    Ok(())
}
