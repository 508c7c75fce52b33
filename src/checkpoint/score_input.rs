//! How training made a score head's input from a row. It is saved in `generation_config.json`, so that
//! an export or an upload scores a row as its run does.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::config::{Settings, TrainerKind};
use ft_data::{ColumnSources, DataSettings, Truncation};
use ft_hub::ModelFiles;

#[derive(Clone, Serialize, Deserialize)]
pub struct ScoreInput {
    /// The number of tokens to which a classifier's texts were cut. A reward model's never are.
    pub max_length: Option<usize>,
    keeps_end: bool,
    max_image_tokens: Option<usize>,
    /// The mapping of each of the run's data sets.
    pub dataset_columns: Vec<ColumnSources>,
    pub dataset_text_field: String,
}

impl ScoreInput {
    pub(super) const KEY: &str = "ft_score_input";

    /// The input of a run whose model reads `context` tokens.
    pub fn of_run(settings: &Settings, context: usize) -> Self {
        let data = &settings.data;
        Self {
            max_length: (settings.trainer == TrainerKind::Classify)
                .then(|| data.max_length.unwrap_or(context)),
            keeps_end: data.truncation_mode == Truncation::KeepEnd,
            max_image_tokens: data.max_image_tokens,
            // Preparing the data has refused a mapping that is not valid.
            dataset_columns: settings.data_config().column_mappings().unwrap_or_default(),
            dataset_text_field: data.dataset_text_field.clone(),
        }
    }

    /// What a model's files record, if `ft` trained it.
    pub fn recorded(files: &ModelFiles) -> Result<Option<Self>> {
        let config = files.json("generation_config.json")?.unwrap_or_default();
        Deserialize::deserialize(&config[Self::KEY])
            .with_context(|| format!("`{}` in generation_config.json is not valid", Self::KEY))
    }

    /// Makes `data` cut texts and size images as training did, unless it has limits of its own.
    pub fn limit(&self, data: &mut DataSettings) {
        data.max_length = data.max_length.or(self.max_length);
        data.max_image_tokens = data.max_image_tokens.or(self.max_image_tokens);
        if self.keeps_end {
            data.truncation_mode = Truncation::KeepEnd;
        }
    }
}
