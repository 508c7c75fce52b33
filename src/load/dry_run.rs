//! What `--dry-run` checks of the model. It makes no request and reads no weights.

use std::path::Path;

use anyhow::{Context, Result};

use super::{debug, scratch};
use crate::config::Settings;
use ft_hub::ModelFiles;
use ft_models::{DecoderConfig, shapes};

/// Refuses a model that is not supported, if its config is built in, in a folder or in the cache.
pub fn check_config_at_hand(settings: &Settings) -> Result<()> {
    let name = &settings.model_name_or_path;
    let at_hand = |name| ModelFiles::config_at_hand(name, settings.model_revision.as_deref());
    let check = || {
        let config = match (settings.scratch_shape(), name.strip_prefix("debug:")) {
            (Some(shape), _) if shapes::named(shape).is_some() || Path::new(shape).is_dir() => {
                Some(scratch::config(settings, shape)?)
            }
            (Some(shape), _) => at_hand(shape)?
                .map(|config| scratch::reshaped(settings, config))
                .transpose()?,
            (None, Some(family)) => Some(debug::describe(family)?.0),
            (None, None) => at_hand(name)?,
        };
        let outputs = settings.trainer.has_score_head().then_some(1);
        let read = |config| DecoderConfig::from_json(config)?.with_head(outputs);
        config.as_ref().map(read).transpose()
    };
    check().with_context(|| format!("model_name_or_path={name}"))?;
    Ok(())
}
