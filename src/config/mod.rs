//! Turns YAML files and command-line arguments into checked [`Settings`].
//!
//! Every key of `trl sft`, `dpo`, `kto` and `reward` is supported with TRL's name and meaning, accepted and ignored because it
//! cannot change the result, or refused. `settings.rs` and `ft-data` declare the supported keys,
//! `distributed` translates those of accelerate, DeepSpeed and FSDP, and `unsupported.rs` lists the others.

mod args;
mod check;
mod critical;
mod derived;
mod device;
mod distributed;
mod extends;
mod mesh;
mod metric;
mod optimizer;
mod overrides;
mod paths;
mod per_trainer;
mod preset;
mod print;
mod recipe;
mod reference_slot;
mod settings;
mod sources;
#[cfg(test)]
mod tests;
mod trainer;
mod unknown;
mod unsupported;

use std::sync::LazyLock;

pub use critical::CriticalSettings;
pub use derived::RunPosition;
pub use ft_config::key::Description;
use ft_config::key::Key;
pub use ft_config::value::{Names, OrDefault};
pub use ft_data::{
    DataFiles, DataSettings, DatasetEntry, Packing, ProblemType, Sampling, Truncation,
};
pub use ft_runtime::device::BackendKind as Backend;
pub use metric::Metric;
pub(crate) use optimizer::optimizer_step;
pub use overrides::Overrides;
pub use preset::Preset;
pub use recipe::Recipe;
pub(crate) use reference_slot::REFERENCE_SUFFIX;
pub use settings::{
    Dtype, FourBitType, Interval, Normalization, Optim, RematPolicy, SaveStrategy, Settings,
    Undecayed, UnscaledBatch,
};
pub use sources::Sources;
pub use trainer::{DpoLoss, FDivergence, KtoLoss, LoraTask, TrainerKind};

/// Every supported key, in the order in which they are printed: the data keys follow the model
/// keys.
static KEYS: LazyLock<Vec<Key<Settings>>> = LazyLock::new(|| {
    let mut keys = Settings::keys();
    let after_model = keys.partition_point(|key| matches!(key.section, "Trainer" | "Model"));
    keys.splice(after_model..after_model, DataSettings::keys());
    keys
});

fn supported_key(name: &str) -> Option<&'static Key<Settings>> {
    KEYS.iter().find(|key| key.name == name)
}

fn known_names() -> impl Iterator<Item = &'static str> {
    KEYS.iter()
        .map(|key| key.name)
        .chain(unsupported::names())
        .chain(unsupported::ALIASES)
        .chain(unsupported::TRANSLATED)
        .chain(extends::KEYS)
}

fn is_known(name: &str) -> bool {
    known_names().any(|known| known == name)
}
