//! Turns YAML files and command-line arguments into checked [`Settings`].
//!
//! Every key of TRL's training commands is supported with TRL's name and meaning, accepted and ignored because it
//! cannot change the result, or refused. `settings.rs` and `ft-data` declare the supported keys,
//! `distributed` translates those of accelerate, DeepSpeed and FSDP, and `unsupported.rs` lists the others.

mod args;
mod arguments;
mod calls;
mod check;
mod choices;
mod critical;
mod derived;
mod device;
mod distributed;
mod extends;
mod mesh;
mod metric;
mod names;
mod on_policy;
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

pub use arguments::{Arguments, Bounds, Teachers};
pub use choices::{
    Dtype, FourBitType, Interval, Normalization, Optim, RematPolicy, SaveStrategy, Undecayed,
};
pub use critical::CriticalSettings;
pub use derived::RunPosition;
pub use ft_config::key::Description;
use ft_config::key::Key;
pub use ft_config::value::{Names, OrDefault};
pub use ft_data::{
    DataFiles, DataSettings, DatasetEntry, Packing, ProblemType, Sampling, Truncation,
};
pub use ft_runtime::device::BackendKind as Backend;
pub(crate) use metric::reward_function_of;
pub use metric::{BestMetric, Metric};
pub use on_policy::TeacherSource;
pub(crate) use optimizer::optimizer_step;
pub use overrides::Overrides;
pub use preset::Preset;
pub use recipe::Recipe;
pub(crate) use reference_slot::REFERENCE_SUFFIX;
pub use settings::{Settings, UnscaledBatch};
pub use sources::Sources;
pub use trainer::{
    Aggregation, DpoLoss, FDivergence, GrpoLoss, ImportanceLevel, KtoLoss, LoraTask, RewardScaling,
    TrainerKind,
};

/// Every supported key, in the order in which they are printed: the data keys follow the model
/// keys.
static KEYS: LazyLock<Vec<Key<Settings>>> = LazyLock::new(|| {
    let mut keys = Settings::keys();
    let after_model =
        (keys.iter().rposition(|key| key.section == "Model")).map_or(0, |last| last + 1);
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
